"""Searches of a table larger than memory on MinIO, with and without the disk cache, beside those of a local folder."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

import ours
import workloads
from harness import Minio, Store
from measure import Figures, Result, Run, Setup, against, p50_ms, show
from wire import metrics

WRITES = 600_000
QUERIES = 200
MIB = 1 << 20
WARMING_SECONDS = 60


def build(setup: Setup) -> Figures:
    workload, folder = workloads.blended(setup.passages, setup.scaled(WRITES)), setup.new_folder()
    with ours.running(setup, "--memory", "1GiB", store=Store(str(folder))) as node:
        table = ours.create(node, workload)
        table.upsert_stream(workload.batches())
        table.compact()
        ours.wait_until_idle(node)
        return {"folder": folder, "index_mib": table.status(disk=True)["disk_bytes"]["indexes"] // MIB}


def searches(setup: Setup, store: Store, *arguments: str, fills_cache: bool = False, count: int = QUERIES) -> Figures:
    queries = workloads.standard(setup.passages, 1)
    with ours.running(setup, *arguments, store=store) as node:
        table, figures = node.db.open_table("docs"), {}
        kinds = {
            "Vector": (ours.vector_search(table), queries.vector_queries()),
            "Text": (ours.text_search(table), queries.text_queries()),
        }
        if fills_cache:
            # With queries that are not timed, until ten of each kind in a row need nothing from the store.
            started, asked, misses = time.perf_counter(), 0, None
            while misses != (misses := metrics(node)["disk_cache_misses_total",]):
                assert time.perf_counter() - started < WARMING_SECONDS, "the cache does not fill"
                for search, all_queries in kinds.values():
                    for number in range(asked, asked + 10):
                        search(all_queries[2 * count + number % (len(all_queries) - 2 * count)])
                asked += 10
            figures = {"warming_seconds": time.perf_counter() - started, "warming_queries": 2 * asked}
            os.sync()
        return figures | {kind: p50_ms(search, all_queries, count) for kind, (search, all_queries) in kinds.items()}


def measure(setup: Setup, folder: Path, memory_mib: int) -> Figures:
    minio, memory = Minio(setup.new_folder()), f"--memory={memory_mib}MiB"
    try:
        store = minio.new_store()
        minio.upload(folder, store)
        os.sync()
        return {
            "uncached": searches(setup, store, memory, "--cache-size=0", count=QUERIES // 10),
            "cached": searches(setup, store, memory, fills_cache=True),
            "local": searches(setup, Store(str(folder)), memory),
        }
    finally:
        minio.stop()


def search(run: Run) -> Iterator[Result]:
    built = run.pennon(build)
    for thirds in [1, 2]:
        # The floor is for small trial runs.
        yield from search_within(run, built, max(built["index_mib"] * thirds // 3, 32))


def search_within(run: Run, built: Figures, memory_mib: int) -> Iterator[Result]:
    figures = run.pennon(measure, built["folder"], memory_mib)
    cached, setting = figures["cached"], f"{built['index_mib']:,} MiB of indexes, `--memory {memory_mib}MiB`"
    for kind in ["Vector", "Text"]:
        name = f"{kind} search p50 on MinIO, new queries"
        yield against(f"{name} ({setting})", cached[kind], "a local folder", figures["local"][kind], "ms", "≤", 1.5)
        yield Result(f"{name}, with `--cache-size 0`", show(figures["uncached"][kind], "ms"))
    warming = f"{show(cached['warming_seconds'], 's')}, {cached['warming_queries']} searches"
    yield Result("From an empty disk cache to a warm one", warming)


PARTS = [search]
