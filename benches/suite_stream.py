"""The standard stream: ingest, reads, one row's acknowledgement, and reopening after a crash."""

import os
import statistics
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import ours
import peers
import workloads
from measure import (
    Figures,
    Result,
    Run,
    Setup,
    VectorTrial,
    against,
    at_most,
    half_of_stock,
    recall_result,
    seconds,
    show,
)

REOPENED_ROWS = 90_000


def measure_flushed(setup: Setup) -> Figures:
    workload = setup.standard()
    batches, trial = workload.batches(), VectorTrial(workload)
    with ours.running(setup) as node:
        table = ours.create(node, workload)
        figures = {"ingest": setup.writes / seconds(lambda: [table.upsert_stream(batches), table.flush()])}
        figures["after a flush"] = ours.reads(table, workload, trial)
        table.compact()
        figures["after a merge"] = ours.reads(table, workload, trial)
        assert table.count() == len(workload.live)
        return figures | {"peak_mib": ours.peak_mib(node)}


def measure_unflushed(setup: Setup) -> Figures:
    workload = setup.standard()
    trial = VectorTrial(workload)
    with ours.running(setup) as node:
        table = ours.create(node, workload)
        batches = workload.batches()
        # The stream may end just as a memtable fills. Its last quarter, sent again, leaves the same rows live.
        table.upsert_stream(batches + batches[-len(batches) // 4 :])
        ours.wait_until_idle(node)
        return ours.reads(table, workload, trial) | {"memtable_rows": ours.shard_total(table, "memtable_rows")}


def ingest(run: Run) -> Iterator[Result]:
    figures = run.pennon(measure_flushed)
    for peer, measurement, factor in [("stock MemWAL", peers.memwal_ingest, 5), ("Qdrant", peers.qdrant_ingest, 2)]:
        theirs = run.peer(measurement)["ingest"]
        yield against("Ingest, until `flush()` returns", figures["ingest"], peer, theirs, "rows/s", "≥", factor)
    yield at_most("Peak memory of the node", figures["peak_mib"], 1024, "MiB")


def reads(run: Run) -> Iterator[Result]:
    unflushed, flushed, stock = run.pennon(measure_unflushed), run.pennon(measure_flushed), run.peer(peers.stock_lance)
    states = {f"before a flush ({unflushed['memtable_rows']:,} rows in memtables)": unflushed}
    for state, figures in (states | {state: flushed[state] for state in ["after a flush", "after a merge"]}).items():
        yield recall_result(f"Recall@10 {state}", figures["recall"])
        for read, figure in {"Vector search": "vector_ms", "Text search": "text_ms", "Get": "get_ms"}.items():
            yield half_of_stock(f"{read} p50 {state}", figures[figure], stock[figure])


def durable_put(path: Path, data: bytes) -> None:
    """The least that a create-only put on a disk takes: write, sync, link, and sync the folder."""
    file = os.open(f"{path}.staged", os.O_WRONLY | os.O_CREAT)
    os.write(file, data)
    os.fsync(file)
    os.close(file)
    os.link(f"{path}.staged", path)
    folder = os.open(path.parent, os.O_RDONLY)
    os.fsync(folder)
    os.close(folder)


def measure_acknowledgement(setup: Setup) -> Figures:
    workload, folder = workloads.standard(setup.passages, 500), setup.new_folder()
    puts, acknowledgements = [], []
    with ours.running(setup) as node:
        table = ours.create(node, workload)
        # In turns, so that both meet the disk in the same state.
        for number in range(len(workload.writes)):
            puts.append(seconds(partial(durable_put, folder / str(number), bytes(2048))))
            acknowledgements.append(seconds(partial(table.upsert, workload.writes.take([number]))))
    return {"put_ms": 1000 * statistics.median(puts), "ack_ms": 1000 * statistics.median(acknowledgements)}


def ack(run: Run) -> Iterator[Result]:
    figures = run.pennon(measure_acknowledgement)
    yield against("Acknowledging one row, p50", figures["ack_ms"], "one durable put", figures["put_ms"], "ms", "≤", 2)


def measure_reopening(setup: Setup, writes: int) -> Figures:
    workload = workloads.standard(setup.passages, writes)
    trial = VectorTrial(workload)
    with ours.running(setup) as node:
        table = ours.create(node, workload)
        table.upsert_stream(workload.batches())
        ours.wait_until_linked(table)
        search = ours.vector_search(table)
        figures = {"before": trial.run(search)["recall"], "memtable_rows": ours.shard_total(table, "memtable_rows")}
        node.kill()
        started = time.perf_counter()
        node.start()
        search(trial.queries[0])
        figures["first_search"] = time.perf_counter() - started
        ours.wait_until_linked(table)
        figures["linked"] = time.perf_counter() - started
        return figures | {"after": trial.run(search)["recall"], "replayed": ours.shard_total(table, "replayed_rows")}


def reopen(run: Run) -> Iterator[Result]:
    writes = run.setup.scaled(REOPENED_ROWS)
    figures = run.pennon(measure_reopening, writes)
    theirs = run.peer(peers.memwal_reopen, run.peer(peers.memwal_crashed, writes)["uri"])["seconds"]
    yield recall_result(
        f"Recall@10 with {figures['memtable_rows']:,} of {writes:,} rows in memtables", figures["before"]
    )
    yield recall_result("Recall@10 after a restart", figures["after"])
    reopening = f"Reopening with {figures['replayed']:,} of {writes:,} rows in the WAL"
    first_search = f"{reopening}, until the first search"
    result = against(first_search, figures["first_search"], "stock MemWAL", theirs, "s", "≤", 0.2)
    # A node that had flushed some rows by itself had less to do than the peer, so there is no verdict.
    yield result if figures["replayed"] == writes else result._replace(met=None)
    yield Result(f"{reopening}, until all are linked", show(figures["linked"], "s"))


PARTS = [ingest, reads, ack, reopen]
