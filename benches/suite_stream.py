"""The standard stream: ingest, reads from Python and inside the engine, one-row writes, and reopening after a crash."""

import json
import math
import os
import statistics
import subprocess
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pyarrow as pa

import ours
import peers
import pennon
import plots
import rivals
from harness import Store, program
from measure import (
    RECALL,
    Figures,
    Plot,
    Point,
    Result,
    Run,
    Setup,
    VectorTrial,
    against,
    at_most,
    cheapest,
    recall_result,
    seconds,
    show,
)
from workloads import Workload
from writers import writers

EFFORTS = (10, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384)


def ingest_rate(table: pennon.Table, workload: Workload) -> float:
    batches = workload.batches()
    rate = len(workload.keys) / seconds(lambda: [table.upsert_stream(batches), table.flush()])
    assert table.count() == len(workload.live)
    return rate


def inside_engine(setup: Setup, store: Store, workload: Workload, trial: VectorTrial) -> Figures:
    """Searches of a stopped node's table by benches/engine.rs. Like the peers' here, they only rank."""
    count, path = len(trial.queries), setup.new_folder() / "queries.arrow"
    queries = workload.unseen[:count].select(["vector"]).append_column("text", [workload.text_queries()[:count]])
    with pa.ipc.new_file(path, queries.schema) as file:
        file.write_table(queries.combine_chunks())
    printed = subprocess.check_output([program("ENGINE_BENCH"), store.location, "docs", path, *map(str, EFFORTS)])
    lines = list(map(json.loads, printed.splitlines()))
    default, *curve = (
        Point(it["ef"], trial.exact.recall([pa.table({"id": keys}) for keys in it["keys"]]), it["ranking_p50_ms"])
        for it in lines
        if it["kind"] == "vector"
    )
    [text_ms] = (it["ranking_p50_ms"] for it in lines if it["kind"] == "text")
    return {"default": default, "curve": curve, "text_ms": text_ms}


def measure_flushed(setup: Setup) -> Figures:
    workload = setup.stream()
    trial = VectorTrial(workload)
    with ours.running(setup, store=(store := Store(str(setup.new_folder())))) as node:
        table = ours.create(node, workload)
        figures = {"ingest": ingest_rate(table, workload), "after a flush": ours.reads(table, workload, trial)}
        table.compact()
        figures["after a merge"] = ours.reads(table, workload, trial)
        search = ours.vector_search(table)
        figures |= {"curve": trial.curve(lambda pair: search(*pair), EFFORTS), "peak_mib": ours.peak_mib(node)}
    return figures | {"engine": inside_engine(setup, store, workload, trial)}


def measure_unflushed(setup: Setup) -> Figures:
    workload = setup.stream()
    trial = VectorTrial(workload)
    with ours.running(setup) as node:
        table = ours.create(node, workload)
        batches = workload.batches()
        # The stream may end just as a memtable fills. Its last quarter, sent again, leaves the same rows live.
        table.upsert_stream(batches + batches[-len(batches) // 4 :])
        ours.wait_until_idle(node)
        return ours.reads(table, workload, trial) | {"memtable_rows": ours.shard_total(table, "memtable_rows")}


def measure_lighter(setup: Setup, has_text_index: bool) -> Figures:
    workload, indexes = setup.stream(), {"text": pennon.Text()} if has_text_index else {}
    with ours.running(setup) as node:
        table = node.db.create_table("docs", workload.writes.schema, key="id", indexes=indexes)
        return {"ingest": ingest_rate(table, workload)}


# The cost of fresh pages swings a short ingest threefold, so those take several turns.
TURNS = 3
# How many turns each side takes, Pennon's measurement, and each peer's with the factor that is wanted over it.
INGESTS = {
    "Ingest with all three indexes": (
        1,
        [measure_flushed],
        {
            "stock MemWAL": (peers.memwal_ingest, 10),
            "Qdrant": (rivals.qdrant_engine, 4),
            "faiss": (rivals.faiss_graph, 3),
        },
    ),
    "Ingest with only a text index": (TURNS, [measure_lighter, True], {"tantivy": (rivals.tantivy_index, 4)}),
    "Ingest with no index": (TURNS, [measure_lighter, False], {"stock MemWAL": (peers.memwal_plain_ingest, 1)}),
}


def ingest(run: Run) -> Iterator[Result | Plot]:
    groups = {}
    for measure, (turns, own, others) in INGESTS.items():
        taken = [
            {"Pennon": turn.pennon(*own)} | {name: turn.peer(peer) for name, (peer, _) in others.items()}
            for turn in run.turns(turns)
        ]
        rates = groups[measure] = {name: statistics.median(it[name]["ingest"] for it in taken) for name in taken[0]}
        for name, (_, factor) in others.items():
            yield against(measure, rates["Pennon"], name, rates[name], "rows/s", "≥", factor)
    yield at_most("Peak memory of the node", run.pennon(measure_flushed)["peak_mib"], 1024, "MiB")
    yield Plot("ingest", "Ingest beside the peers", partial(plots.ingest, groups))


def engine(run: Run) -> Iterator[Result | Plot]:
    flushed, others = run.pennon(measure_flushed), {"faiss": rivals.faiss_graph, "Qdrant": rivals.qdrant_engine}
    own, curves = flushed["engine"], {name: run.peer(measurement)["curve"] for name, measurement in others.items()}
    best = cheapest(point for curve in curves.values() for point in curve) if run.with_peers else None
    peer = next((f"{name} at recall {best.recall:.3f}" for name in curves if best and best in curves[name]), "faiss")
    for setting, point in {"at the default `ef`": own["default"], "at the least `ef`": cheapest(own["curve"])}.items():
        measure = f"Vector search p50 inside the engine, {setting} (recall {point.recall:.3f})"
        result = against(measure, 1000 * point.ms, peer, 1000 * best.ms if best else math.nan, "µs", "≤", 0.5)
        yield result if point.recall >= RECALL else result._replace(met=False)
    tantivy_us = 1000 * min(turn.peer(rivals.tantivy_index)["text_ms"] for turn in run.turns(TURNS))
    yield against("Text search p50 inside the engine", 1000 * own["text_ms"], "tantivy", tantivy_us, "µs", "≤", 0.5)
    groups = {"Inside the engine": {"Pennon": own["curve"]} | curves}
    groups["From Python"] = {"Pennon": flushed["curve"], "stock Lance": run.peer(peers.stock_lance)["curve"]}
    yield Plot("recall", "Recall against latency beside the peers", partial(plots.recall, groups))


def reads(run: Run) -> Iterator[Result]:
    unflushed, flushed, stock = run.pennon(measure_unflushed), run.pennon(measure_flushed), run.peer(peers.stock_lance)
    states = {f"before a flush ({unflushed['memtable_rows']:,} rows in memtables)": unflushed}
    states |= {state: flushed[state] for state in ["after a flush", "after a merge"]}
    for read, figure in {"Vector search": "vector_ms", "Text search": "text_ms", "Get": "get_ms"}.items():
        for state, figures in states.items():
            measure = f"{read} p50 from Python, {state}"
            yield against(measure, figures[figure], "stock Lance", stock[figure], "ms", "≤", 0.25)
    for state, figures in states.items():
        yield recall_result(f"Recall@10 {state}", figures["recall"])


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
    workload, folder = setup.stream(500), setup.new_folder()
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


def measure_reopening(setup: Setup) -> Figures:
    workload = setup.stream(setup.reopened_rows())
    trial = VectorTrial(workload)
    with ours.running(setup) as node:
        table = ours.create(node, workload)
        table.upsert_stream(workload.batches())
        ours.wait_until_linked(table)
        search = ours.vector_search(table)
        figures = {"before": trial.run(search)["recall"], "writes": len(workload.keys)}
        node.kill()
        started = time.perf_counter()
        node.start()
        search(trial.queries[0])
        figures["first_search"] = time.perf_counter() - started
        ours.wait_until_linked(table)
        figures["linked"] = time.perf_counter() - started
        return figures | {"after": trial.run(search)["recall"], "replayed": ours.shard_total(table, "replayed_rows")}


def reopen(run: Run) -> Iterator[Result]:
    figures = run.pennon(measure_reopening)
    theirs = run.peer(peers.memwal_reopen, run.peer(peers.memwal_ingest)["crashed"])["seconds"]
    reopening, taken = f"Reopening with {figures['replayed']:,} rows in the WAL", figures["first_search"]
    result = against(f"{reopening}, until the first search returns", taken, "stock MemWAL", theirs, "s", "≤", 0.2)
    # A node that had flushed some rows by itself had less to do than was asked, so it can only miss.
    is_met = taken <= 1 and result.met is not False and (figures["replayed"] == figures["writes"] or None)
    yield result._replace(target=f"≤ 1 s, and {result.target}", met=is_met)
    yield Result("The same, until all are linked", show(figures["linked"], "s"))
    yield recall_result("Recall@10 before that crash", figures["before"])
    yield recall_result("Recall@10 after it", figures["after"])


PARTS = [ingest, engine, reads, writers, ack, reopen]
