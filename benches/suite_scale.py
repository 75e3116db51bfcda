"""A table far larger than the node's memory, on default maintenance."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import ours
import peers
import workloads
from harness import Minio, Store
from measure import (
    RECALL,
    Figures,
    Result,
    Run,
    Setup,
    VectorTrial,
    against,
    at_most,
    half_of_stock,
    p50_ms,
    seconds,
    show,
    timed,
)

WRITES = 2_000_000
REWRITES = 10_000
# None is the default. The others are tried only if it falls short of the wanted recall.
EFFORTS = (None, 128, 192, 256, 384, 512, 768, 1024, 2048)
MIB = 1 << 20


def folder_bytes(folder: Path | str) -> int:
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def load(setup: Setup):
    workload = workloads.blended(setup.passages, setup.scaled(WRITES))
    return workload, workloads.rewrites(setup.passages, workload, setup.scaled(REWRITES))


def measure_pennon(setup: Setup) -> Figures:
    """Leaves its store at "folder"."""
    workload, rewrites = load(setup)
    batches, trial, folder = workload.batches(), VectorTrial(workload), setup.new_folder()
    with ours.running(setup, "--memory", "1GiB", store=Store(str(folder))) as node:
        table = ours.create(node, workload)
        marks = [(0, time.perf_counter())]
        table.upsert_stream(batches, progress=lambda so_far: marks.append((so_far.rows, time.perf_counter())))
        rows, times = np.transpose(marks)
        tenths = rows[-1] / 10 / np.diff(np.interp(np.linspace(0, rows[-1], 11), rows, times))
        figures = {"tenths": tenths.round().tolist(), "settle_seconds": seconds(table.compact)}
        # Besides files, this counts only the few bytes of each acknowledgement.
        figures["written"] = ours.process_figure(node, "io", "wchar") / workload.writes.nbytes
        figures["right after the stream"] = ours.reads(table, workload, trial, EFFORTS)
        ours.wait_until_idle(node)
        figures["once maintenance is idle"] = ours.reads(table, workload, trial, EFFORTS)
        figures["optimize_seconds"] = seconds(lambda: table.optimize(older_than=0))
        figures["store_mib"] = folder_bytes(folder) / MIB
        figures["after `optimize`"] = ours.reads(table, workload, trial, EFFORTS)
        figures["merge_seconds"] = seconds(lambda: [table.upsert(rewrites), table.compact()])
        assert table.count() == len(np.unique(workload.keys))
        figures["index_bytes"] = table.status(disk=True)["disk_bytes"]["indexes"]
        return figures | {"peak_mib": ours.peak_mib(node), "folder": folder}


def measure_stock(setup: Setup) -> Figures:
    workload, rewrites = load(setup)
    # Pennon's text index has positions by default.
    table = peers.indexed(workload.live, setup.new_folder(), key_index=True, positions=True)
    figures = peers.reads(table, workload) | {"store_mib": folder_bytes(table.uri) / MIB}
    merging = seconds(lambda: [peers.upsert(table, rewrites), table.optimize.optimize_indices()])
    return figures | {"merge_seconds": merging}


def ingest(run: Run) -> Iterator[Result]:
    figures, memwal = run.pennon(measure_pennon), run.peer(peers.memwal_ingest)["ingest"]
    first, *_, last = figures["tenths"]
    yield at_most("Peak resident memory", figures["peak_mib"], 1280, "MiB")
    yield against("Ingest over the last tenth", last, "its own first tenth", first, "rows/s", "≥", 0.5)
    yield against("Ingest over the last tenth", last, "stock MemWAL, standard stream", memwal, "rows/s", "≥", 3)
    yield Result("Bytes written per byte ingested", show(figures["written"]))
    yield Result("`compact` at the end of the stream", show(figures["settle_seconds"], "s"))
    yield Result("`optimize`", show(figures["optimize_seconds"], "s"))


def table(run: Run) -> Iterator[Result]:
    figures, stock = run.pennon(measure_pennon), run.peer(measure_stock)
    for state in ["right after the stream", "once maintenance is idle", "after `optimize`"]:
        reads = figures[state]
        recalls = (
            f"recall@10 {reads['recall']:.3f}, `ef` {reads['effort'] or 'default'}; peer's {show(stock['recall'])}"
        )
        result = half_of_stock(f"Vector search p50 {state} ({recalls})", reads["vector_ms"], stock["vector_ms"])
        yield result if reads["recall"] >= RECALL else result._replace(met=False)
        yield half_of_stock(f"Text search p50 {state}", reads["text_ms"], stock["text_ms"])
    for measure, figure, unit, factor in [
        ("Store size after `optimize --older-than 0`", "store_mib", "MiB", 1.2),
        (f"Writing and merging {run.setup.scaled(REWRITES):,} rewrites, indexes included", "merge_seconds", "s", 0.2),
    ]:
        yield against(measure, figures[figure], "stock Lance", stock[figure], unit, "≤", factor)


def measure_on_s3(setup: Setup, folder: Path, memory_mib: int) -> Figures:
    queries = setup.stream()
    minio = Minio(setup.new_folder())
    try:
        store = minio.new_store()
        minio.upload(folder, store)
        os.sync()
        figures = {}
        for kind, searcher, arguments in [
            ("Vector", ours.vector_search, queries.vector_queries()),
            ("Text", ours.text_search, queries.text_queries()),
        ]:
            with ours.running(setup, "--memory", f"{memory_mib}MiB", store=store) as node:
                search = searcher(node.db.open_table("docs"))
                figures[f"{kind} search, the first after a start"] = timed(search, arguments[:1]).p50_ms
                figures[f"{kind} search p50, new queries on a warm node"] = p50_ms(search, arguments, 20)
                figures[f"{kind} search p50, a repeated query"] = p50_ms(search, arguments[:1] * 10, 5)
        return figures
    finally:
        minio.stop()


def s3(run: Run) -> Iterator[Result]:
    built = run.pennon(measure_pennon)
    index_mib = built["index_bytes"] // MIB
    # The floor is for small trial runs.
    memory_mib = max(index_mib // 5, 64)
    for measure, milliseconds in run.pennon(measure_on_s3, built["folder"], memory_mib).items():
        setting = f"MinIO, {index_mib:,} MiB of indexes, `--memory {memory_mib}MiB`"
        yield Result(f"{measure} ({setting})", show(milliseconds, "ms"))


PARTS = [ingest, table, s3]
