"""Writers that know what they were told is stored, and a loop of jobs, to run while a node is mistreated."""

import itertools
import random
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import documents
import pennon

WRITER_KEYS = 800
BATCH_KEYS = 30
BATCH_PAUSE_SECONDS = 0.005
UNACKNOWLEDGED = 8
WAIT_SECONDS = 120


class Writer:
    """Upserts and deletes keys of its own. A row's version is the number of its batch."""

    def __init__(self, number: int) -> None:
        self.keys = range(number * WRITER_KEYS, (number + 1) * WRITER_KEYS)
        self.sent = self.acknowledged = 0
        self._versions: dict[int, int | None] = {}
        self._progressed = threading.Condition()

    def _batch(self, number: int) -> dict[int, int | None]:
        chance = random.Random(f"{self.keys} {number}")
        # Some keys are rewritten all the time. Others last, and leave compaction something to do.
        keys = (self.keys[int(WRITER_KEYS * chance.random() ** 6)] for _ in range(BATCH_KEYS))
        return dict.fromkeys(keys, number if chance.random() < 0.8 else None)

    def stream(self, docs: pennon.Table, stop: threading.Event) -> None:
        """Goes on from the first batch that was not acknowledged."""
        first = self.acknowledged

        def changes() -> Iterator[pennon.Upsert | pennon.Delete]:
            for number in itertools.count(first):
                # Otherwise the client reads far ahead, and almost any version might be stored.
                with self._progressed:
                    self._progressed.wait_for(lambda: self.sent < self.acknowledged + UNACKNOWLEDGED, 0.2)
                if stop.wait(BATCH_PAUSE_SECONDS):
                    return
                batch, self.sent = self._batch(number), max(self.sent, number + 1)
                yield (
                    pennon.Delete(list(batch))
                    if None in batch.values()
                    else pennon.Upsert(documents.rows(batch, number))
                )

        def on_acknowledged(so_far: pennon.Acknowledged) -> None:
            with self._progressed:
                while self.acknowledged < first + so_far.batches:
                    self._versions |= self._batch(self.acknowledged)
                    self.acknowledged += 1
                self._progressed.notify_all()

        docs.write_stream(changes(), progress=on_acknowledged)

    def wait_for(self, batches: int) -> None:
        """Until this many more are acknowledged."""
        with self._progressed:
            wanted = self.acknowledged + batches
            assert self._progressed.wait_for(lambda: self.acknowledged >= wanted, WAIT_SECONDS), "writes have stopped"

    def check(self, stored: dict[int, int]) -> None:
        """Each key is as its last acknowledged batch left it, or as one that was sent later did."""
        unsure = [self._batch(number) for number in range(self.acknowledged, self.sent)]
        for key in self.keys:
            allowed = {self._versions.get(key), *(batch[key] for batch in unsure if key in batch)}
            assert stored.get(key) in allowed, f"key {key}, with batches up to {self.acknowledged} acknowledged"


class Jobs:
    """Runs one job after another, and tells of their stages."""

    def __init__(self) -> None:
        self.stage = ""
        self._seen: list[str] = []
        self._changed = threading.Condition()

    def run(self, docs: pennon.Table, writer: Writer, stop: threading.Event) -> None:
        jobs, done = itertools.cycle([partial(docs.optimize, older_than=0), docs.compact]), writer.acknowledged
        while not stop.wait(0.01):
            # With no new rows a job has no stages.
            if done != (done := writer.acknowledged):
                next(jobs)(progress=self._on_progress)

    def _on_progress(self, stage: str, _: dict) -> None:
        with self._changed:
            self.stage = stage
            self._seen.append(stage)
            self._changed.notify_all()

    def comes_to(self, stage: str, seconds: float = WAIT_SECONDS) -> bool:
        """Waits until a job next reports a stage that begins so, and says whether one did."""
        with self._changed:
            self._seen.clear()
            return self._changed.wait_for(lambda: any(seen.startswith(stage) for seen in self._seen), seconds)


class Load:
    def __init__(self, first_writer: int = 0) -> None:
        self.writers = [Writer(first_writer), Writer(first_writer + 1)]

    @contextmanager
    def running(self, docs: pennon.Table, *expected: type[pennon.Error]) -> Iterator[None]:
        """Writes and runs jobs meanwhile. Each ends at its first error, which must be an expected one."""
        stop, self.jobs = threading.Event(), Jobs()
        with ThreadPoolExecutor(1 + len(self.writers)) as pool:
            self.streams = [pool.submit(writer.stream, docs, stop) for writer in self.writers]
            calls = [*self.streams, pool.submit(self.jobs.run, docs, self.writers[0], stop)]
            try:
                yield
            finally:
                stop.set()
                for call in calls:
                    if not isinstance(call.exception(), expected):
                        call.result()

    def wait_for_writes(self, batches: int = 3) -> None:
        for writer in self.writers:
            writer.wait_for(batches)

    def errors(self) -> list[BaseException | None]:
        """Waits until the writers have ended."""
        return [call.exception(WAIT_SECONDS) for call in self.streams]


def check(docs: pennon.Table, *loads: Load) -> dict[int, int]:
    """No acknowledged write is lost, no key is there twice, and every row is whole. Returns each key's version."""
    stored = documents.versions(docs.scan())
    for load in loads:
        for writer in load.writers:
            writer.check(stored)
    return stored
