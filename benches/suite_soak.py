"""A steady mixed load on a fixed set of keys, under which nothing may keep growing."""

import itertools
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import ours
import pennon
import workloads
from harness import Node
from measure import Figures, Result, Run, Setup, seconds, show

WRITES_PER_SECOND = 10_000
BATCH_ROWS = 500
DELETE_EVERY = 10
READS_PER_SECOND = 40
SAMPLE_SECONDS = 2
# A week of this load's history would fill any disk.
RETENTION_SECONDS = 30
# Each figure's unit, and how many times its value in the middle third of the run it may reach in the last.
GAUGES = {"Memory": ("MiB", 1.1), "Open files": ("", 1.25), "Segments": ("", 1.25), "Store": ("MiB", 1.25)}
LATENCY_GROWTH = 1.5


class Soak:
    def __init__(self, setup: Setup, node: Node) -> None:
        self.workload = setup.stream()
        self.node, self.table = node, ours.create(node, self.workload)
        self.table.optimize(retention=RETENTION_SECONDS)
        self.is_live = np.zeros(setup.writes, bool)
        self.started, self.length = time.monotonic(), 60 * setup.soak_minutes
        self.failed = threading.Event()
        self.thirds: dict[str, tuple[list, ...]] = defaultdict(lambda: ([], [], []))

    def note(self, figure: str, value: float) -> None:
        self.thirds[figure][min(2, int(3 * (time.monotonic() - self.started) / self.length))].append(value)

    def beats(self, per_second: float) -> Iterator[int]:
        """Keeps to the schedule until the run's end, catching up after a delay."""
        for beat in itertools.count():
            wait = self.started + beat / per_second - time.monotonic()
            if self.failed.wait(max(wait, 0)) or time.monotonic() >= self.started + self.length:
                return
            yield beat

    def write(self) -> int:
        random, sent_at = np.random.default_rng(7), []

        def changes() -> Iterator[pennon.Upsert | pennon.Delete]:
            for beat in self.beats(WRITES_PER_SECOND / BATCH_ROWS):
                keys, is_delete = random.integers(0, len(self.is_live), BATCH_ROWS), beat % DELETE_EVERY == 1
                self.is_live[keys] = not is_delete
                names = workloads.key_names(keys)
                values = self.workload.values.slice(random.integers(len(self.is_live) - BATCH_ROWS), BATCH_ROWS)
                sent_at.append(time.monotonic())
                yield pennon.Delete(names) if is_delete else pennon.Upsert(values.add_column(0, workloads.KEY, names))

        def on_acknowledged(so_far: pennon.Acknowledged) -> None:
            self.note("Acknowledgement", 1000 * (time.monotonic() - sent_at[so_far.batches - 1]))

        return self.table.write_stream(changes(), progress=on_acknowledged).rows

    def read(self) -> None:
        reads = [
            ("Vector search", ours.vector_search(self.table), self.workload.vector_queries()),
            ("Text search", ours.text_search(self.table), self.workload.text_queries()),
            ("Get", lambda key: self.table.get([key]), self.workload.some_keys()),
            ("Count with a filter", self.table.count, [f"rank < {bound}" for bound in range(1, 100)]),
        ]
        for beat in self.beats(READS_PER_SECOND / len(reads)):
            for name, read, arguments in reads:
                self.note(name, 1000 * seconds(partial(read, arguments[beat % len(arguments)])))

    def sample(self) -> None:
        for beat in self.beats(1 / SAMPLE_SECONDS):
            status = self.table.status(disk=True)
            assert not status["error"], status["error"]
            sample = {
                "Memory": ours.process_figure(self.node, "status", "VmRSS") / 1024,
                "Open files": len(os.listdir(f"/proc/{self.node.process.pid}/fd")),
                "Segments": status["base_fragments"] + sum(1 + shard["generations"] for shard in status["shards"]),
                "Store": sum(status["disk_bytes"].values()) / (1 << 20),
            }
            for figure, value in sample.items():
                self.note(figure, value)
            if beat * SAMPLE_SECONDS % 60 == 0:
                shown = ", ".join(f"{figure} {show(value, GAUGES[figure][0])}" for figure, value in sample.items())
                print(f"minute {beat * SAMPLE_SECONDS // 60}: {shown}", file=sys.stderr)


def measure_soak(setup: Setup) -> Figures:
    with ours.running(setup, "--memory", "2GiB") as node, ThreadPoolExecutor(3) as pool:
        soak = Soak(setup, node)
        calls = [pool.submit(call) for call in (soak.write, soak.read, soak.sample)]
        for call in calls:
            call.add_done_callback(lambda call: call.exception() and soak.failed.set())
        written, _, _ = (call.result() for call in calls)
        figures: Figures = {"rate": written / (time.monotonic() - soak.started)}
        stored = soak.table.scan(columns=["id"]).sort_by("id")["id"].combine_chunks()
        assert stored.equals(workloads.key_names(np.flatnonzero(soak.is_live))), "the table has other keys"
    for name, thirds in soak.thirds.items():
        figures[name] = [float(np.mean(third) if name in GAUGES else np.percentile(third, 99)) for third in thirds]
    return figures


def mixed(run: Run) -> Iterator[Result]:
    figures = dict(run.pennon(measure_soak))
    rate, least = figures.pop("rate"), 0.99 * WRITES_PER_SECOND
    measure = f"Writes for {run.setup.soak_minutes:g} minutes to {run.setup.writes:,} keys"
    yield Result(measure, show(rate, "rows/s"), "", f"≥ {show(least, 'rows/s')}", rate >= least)
    for name, thirds in sorted(figures.items(), key=lambda figure: (figure[0] not in GAUGES, figure[0])):
        unit, growth = GAUGES.get(name, ("ms", LATENCY_GROWTH))
        measure = f"{name}, {'mean' if name in GAUGES else 'p99'} in each third"
        shown = " / ".join(show(value, unit) for value in thirds)
        yield Result(measure, shown, "", f"last ≤ {growth:g} × middle", thirds[2] <= growth * thirds[1])


PARTS = [mixed]
