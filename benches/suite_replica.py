"""How far a read replica lags behind a node that takes the standard stream at 10,000 rows a second."""

import itertools
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pyarrow as pa

import ours
import pennon
from harness import Minio, Store
from measure import Figures, Result, Run, Setup, at_most, seconds, show

ROWS_PER_SECOND = 10_000
BATCH_ROWS = 500
# A minute, which takes in several flushes and merges.
WRITTEN_ROWS = 600_000
MARKER = "marker"


def write_steadily(table: pennon.Table, writes: pa.Table, batches: int) -> list[float]:
    """Gives the time of each batch's acknowledgement. Each batch also sets the marker's rank to its number."""
    marker, acknowledged, started = writes.slice(0, 1).to_pylist()[0] | {"id": MARKER}, [], time.perf_counter()

    def paced() -> Iterator[pa.Table]:
        for number, start in zip(range(batches), itertools.cycle(range(0, len(writes), BATCH_ROWS))):
            mark = pa.Table.from_pylist([marker | {"rank": number}], writes.schema)
            time.sleep(max(0, started + number * BATCH_ROWS / ROWS_PER_SECOND - time.perf_counter()))
            yield pa.concat_tables([writes.slice(start, BATCH_ROWS), mark])

    def note(done: pennon.Acknowledged) -> None:
        acknowledged.extend([time.perf_counter()] * (done.batches - len(acknowledged)))

    table.upsert_stream(paced(), progress=note)
    return acknowledged


def measure_lag(setup: Setup, on_minio: bool) -> Figures:
    workload, batches = setup.stream(), setup.scaled(WRITTEN_ROWS) // BATCH_ROWS
    with ExitStack() as stack:
        store = read_only = Store(str(setup.new_folder()))
        if on_minio:
            minio = Minio(setup.new_folder())
            stack.callback(minio.stop)
            read_only = minio.read_only(store := minio.new_store())
        table = ours.create(stack.enter_context(ours.running(setup, store=store)), workload)
        replica = stack.enter_context(ours.running(setup, "--replica", store=read_only))
        copy, shown, started = replica.db.open_table("docs"), [], time.perf_counter()
        writing = stack.enter_context(ThreadPoolExecutor()).submit(write_steadily, table, workload.writes, batches)
        while len(shown) < batches and not (writing.done() and writing.exception()):
            # Unlike a get, a scan waits for the masks, as a search does.
            for number in copy.scan(f"id = '{MARKER}'", ["rank"])["rank"].to_pylist():
                shown += [time.perf_counter()] * (number + 1 - len(shown))
            time.sleep(0.01)
        acknowledged = np.array(writing.result())
        assert copy.count(fresh=True) == table.count()
        lags = np.maximum(0, np.array(shown) - acknowledged)
        peak_mib = ours.peak_mib(replica)
        ours.wait_until_idle(replica)
        return {
            "rate": batches * BATCH_ROWS / float(acknowledged[-1] - started),
            "lag": dict(zip(["p50", "p99", "max"], np.percentile(lags, [50, 99, 100]).tolist(), strict=True)),
            "fresh_ms": 1000 * float(np.median([seconds(lambda: copy.get([MARKER], fresh=True)) for _ in range(50)])),
            "peak_mib": peak_mib,
        }


def report(figures: Figures, store: str) -> Iterator[Result]:
    lag, name = figures["lag"], f"Replica lag on {store} at {figures['rate']:,.0f} rows/s"
    result = at_most(f"{name}, p99", lag["p99"], 1, "s")
    # A writer that fell short gave the replica less to do, so there is no verdict.
    yield result if figures["rate"] >= 0.98 * ROWS_PER_SECOND else result._replace(met=None)
    yield Result(f"{name}, p50 and longest", f"{show(lag['p50'], 's')} and {show(lag['max'], 's')}")
    yield Result(f"A fresh get on {store} once the writes have ended, p50", show(figures["fresh_ms"], "ms"))
    yield Result(f"Peak memory of the replica on {store}", show(figures["peak_mib"], "MiB"))


def folder(run: Run) -> Iterator[Result]:
    return report(run.pennon(measure_lag, False), "a folder")


def s3(run: Run) -> Iterator[Result]:
    return report(run.pennon(measure_lag, True), "MinIO")


PARTS = [folder, s3]
