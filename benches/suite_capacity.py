"""What a row, a batch and a fragment cost on MinIO, and what follows from that for tables that no test can hold."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

import pyarrow as pa

import ours
import pennon
import workloads
from harness import Minio, Node, Store
from measure import Figures, Result, Run, Setup, show
from wire import metrics

MIB, GIB = 1 << 20, 1 << 30
MONTH, WEEK, HOUR = 30 * 86400, 7 * 86400, 3600
SEARCHES, BATCHES, MERGES, IDLE_SECONDS = 20, 100, 8, 5
UNMAINTAINED = {"PENNON_MAINTENANCE": "off"}

# Rows a second, and live rows.
SCENARIOS = [(10_000, 10**8), (10_000, 10**10), (1_000_000, 10**10)]
# What docs/capacity.md assumes.
NODE_CORES, NODE_MEMORY, LEAST_NODES, BUSY_SHARE = 16, 64 * GIB, 2, 0.5
SHARD_ROWS_PER_SECOND, PUT_SECONDS = 10_000, 0.05
PUT_DOLLARS, GET_DOLLARS, GIB_MONTH_DOLLARS = 0.005 / 1000, 0.0004 / 1000, 0.023
# The node's own rules.
MEMTABLE_BYTES, MEMTABLE_SECONDS, PART_BYTES, FRAGMENT_BYTES, TIER = 256 * MIB, 30, 5 * MIB, 32 * GIB, 8
BLOOM_BYTES, MASK_BYTES = 2, 1 / 8


def cost(node: Node, work: Callable[[], object], count: float) -> Figures:
    """What `work` takes, for each of `count`. `puts` are the requests that S3 bills so, apart from listings."""

    def totals() -> Counter:
        figures, total = metrics(node), Counter(cpu=ours.cpu_seconds(node))
        for (name, *labels), value in figures.items():
            if name == "store_requests_total":
                total["gets" if labels[0] in ("GET", "HEAD") else "puts"] += value
        total["sent"] = figures["store_sent_bytes_total",]
        return total

    before = totals()
    work()
    return {name: (value - before[name]) / count for name, value in totals().items()}


def stream_costs(setup: Setup, store: Store) -> Figures:
    workload = setup.stream()
    with ours.running(setup, store=store) as node:
        table = ours.create(node, workload)
        figures = {"idle": cost(node, lambda: time.sleep(IDLE_SECONDS), IDLE_SECONDS)}
        written = len(workload.writes)
        figures["write"] = cost(node, lambda: [table.upsert_stream(workload.batches()), table.compact()], written)
        rows = table.count()
        figures["rewrite"] = cost(node, lambda: table.optimize(older_than=0), rows)
        stored = table.status(disk=True)["disk_bytes"]
        figures |= {"data_bytes": stored["data"] / rows, "index_bytes": stored["indexes"] / rows}
    # The graphs do not fit in half of this, as they do not in any large table.
    with ours.running(setup, f"--memory={max(rows * 800, 16 * MIB)}", "--cache-size=0", store=store) as node:
        table = node.db.open_table("docs")
        kinds = [
            ("vector", ours.vector_search(table), workload.vector_queries()),
            ("text", ours.text_search(table), workload.text_queries()),
        ]
        for _, search, queries in kinds:
            search(queries[-1])
        figures["search_memory"] = metrics(node)["memory_bytes", "cached"] / rows
        for kind, search, queries in kinds:
            figures[kind] = cost(node, partial(list, map(search, queries[:SEARCHES])), SEARCHES)
    return figures


def merge_singly(table: pennon.Table, rows: pa.Table) -> None:
    for number in range(len(rows)):
        table.upsert(rows[number : number + 1])
        table.compact()


def small_costs(setup: Setup, store: Store) -> Figures:
    """Of batches of one row, and of generations that are so small that only their fixed costs show."""
    workload = workloads.standard(setup.passages, setup.scaled(30_000) + 2 * BATCHES)
    rows = [workload.live[number : number + 1] for number in range(BATCHES)]
    with ours.running(setup, store=store, env=UNMAINTAINED) as node:
        table = ours.create(node, workload)
        figures = {
            "merge": cost(node, lambda: merge_singly(table, workload.live[-MERGES:]), MERGES),
            "batch": cost(node, lambda: [table.upsert(row) for row in rows], BATCHES),
        }
        table.upsert_stream(workload.batches())
        ours.wait_until_linked(table)
        memtable_bytes, memtable_rows = (ours.shard_total(table, f"memtable_{unit}") for unit in ["bytes", "rows"])
        return figures | {"memtable_bytes": memtable_bytes / memtable_rows}


def measure(setup: Setup) -> Figures:
    minio, folder = Minio(setup.new_folder()), setup.new_folder()
    try:
        figures = stream_costs(setup, minio.new_store()) | small_costs(setup, minio.new_store())
    finally:
        minio.stop()
    with ours.running(setup, store=Store(str(folder)), env=UNMAINTAINED) as node:
        workload = workloads.standard(setup.passages, 2 * MERGES)
        merge_singly(ours.create(node, workload), workload.live[:MERGES])
    # The newest version sorts first, and each of the last merges added one fragment.
    sizes = [path.stat().st_size for path in sorted(folder.glob("docs.lance/_versions/*.manifest"))]
    return figures | {"manifest_bytes": (sizes[0] - sizes[MERGES - 1]) / (MERGES - 1)}


def units(run: Run) -> Iterator[Result]:
    unit = run.pennon(measure)

    def requests(of: Figures, count: int = 1) -> str:
        return f"{show(of['puts'] * count)} puts, {show(of['gets'] * count)} gets"

    yield Result("CPU to write, flush and merge a row", show(unit["write"]["cpu"] * 1e6, "µs"))
    yield Result("CPU to compact a row once", show(unit["rewrite"]["cpu"] * 1e6, "µs"))
    yield Result("Bytes sent to write, flush and merge a row", show(unit["write"]["sent"]))
    yield Result("Requests to write, flush and merge 1,000 rows", requests(unit["write"], 1000))
    yield Result("Requests to acknowledge a batch", requests(unit["batch"]))
    yield Result("Requests to flush and merge a small generation", requests(unit["merge"]))
    yield Result("Requests of an idle node in a second", requests(unit["idle"]))
    yield Result("Stored bytes a row", f"{show(unit['data_bytes'])} of data, {show(unit['index_bytes'])} of indexes")
    yield Result("Memory a row, in a memtable", show(unit["memtable_bytes"], "bytes"))
    yield Result("Memory a stored row, for vector and text search", show(unit["search_memory"], "bytes"))
    for kind in ["vector", "text"]:
        yield Result(f"Gets for a {kind} search with no disk cache", show(unit[kind]["gets"]))
    yield Result("Manifest bytes a fragment, with its three index segments", show(unit["manifest_bytes"]))


def extrapolate(unit: Figures, rate: int, rows: int) -> dict[str, str]:
    row_bytes = unit["data_bytes"] + unit["index_bytes"]
    memory = rows * (unit["search_memory"] + BLOOM_BYTES + MASK_BYTES)
    nodes = max(LEAST_NODES, math.ceil(memory / (NODE_MEMORY * BUSY_SHARE)))
    while True:
        shards = max(nodes, math.ceil(rate / SHARD_ROWS_PER_SECOND))
        generation_rows = min(MEMTABLE_BYTES / unit["memtable_bytes"], rate / shards * MEMTABLE_SECONDS)
        fragment_rows = min(FRAGMENT_BYTES / unit["data_bytes"], rows / shards)
        rewrites = math.log(fragment_rows / generation_rows, TIER)
        cores = rate * (unit["write"]["cpu"] + rewrites * unit["rewrite"]["cpu"])
        if cores <= nodes * NODE_CORES * BUSY_SHARE:
            break
        nodes += 1
    # On average the largest fragments are half full, and so is each tier below them.
    fragments = 2 * rows / fragment_rows + shards * rewrites * (TIER - 1) / 2
    generations, manifest = rate / generation_rows, fragments * unit["manifest_bytes"]
    written = rate * row_bytes * (1 + rewrites)
    # Keys are overwritten at random, so each merge writes a deletion file for every fragment of its shard.
    history = written + min(generations, 1) * manifest + generations * rows / shards * MASK_BYTES
    puts = generations * (unit["merge"]["puts"] + fragments / shards) + written / PART_BYTES
    puts += nodes * unit["idle"]["puts"]
    # Compaction reads from the disk cache.
    gets = generations * unit["merge"]["gets"] + nodes * unit["idle"]["gets"]

    def logging(seconds_apart: float) -> str:
        logged = shards / seconds_apart
        all_puts, all_gets = puts + logged * unit["batch"]["puts"], gets + logged * unit["batch"]["gets"]
        dollars = MONTH * (all_puts * PUT_DOLLARS + all_gets * GET_DOLLARS)
        return f"{show(all_puts)} puts/s, ${dollars:,.0f}"

    def stored(size: float) -> str:
        return f"{show(size / GIB / 1024, 'TiB')}, ${size / GIB * GIB_MONTH_DOLLARS:,.0f}"

    return {
        "Nodes": show(nodes),
        "Shards": show(shards),
        "Cores busy with writes": show(cores),
        "Memory for searches": show(memory / GIB, "GiB"),
        "Disk cache a node": show(rows * row_bytes / nodes / GIB, "GiB"),
        "Times a row is compacted": show(rewrites),
        "Fragments": show(round(fragments)),
        "A manifest": show(manifest / MIB, "MiB"),
        "Requests": logging(PUT_SECONDS),
        "Requests with `wal_gap` 1 s": logging(1),
        "Live rows in the store": stored(rows * row_bytes),
        "History, kept for 7 days": stored(history * WEEK),
        "History, kept for 1 hour": stored(history * HOUR),
    }


def computed(run: Run) -> Iterator[Result]:
    """Dollars are for 30 days."""
    tables = [extrapolate(run.pennon(measure), *scenario) for scenario in SCENARIOS]
    yield Result("Computed, for rows/s and rows", " ; ".join(f"{rate:,} and {rows:,}" for rate, rows in SCENARIOS))
    for name in tables[0]:
        yield Result(name, " ; ".join(table[name] for table in tables))


PARTS = [units, computed]
