"""Tables, streams and stores of awkward shapes beside the standard one, and what ten times the rows cost the node."""

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

import ours
import pennon
import workloads
from measure import Figures, Grid, Run, Setup, growth, marked, p50_ms, show
from workloads import Workload, cut

WRITES = 100_000
QUERIES = 100
# A shape may cost this many times what the standard one does, and more in proportion if its rows are larger.
FLOOR = 2
STANDARD = "The standard stream"


class Shape(NamedTuple):
    load: Callable[[Path, int], Workload] = workloads.standard
    writes: int = WRITES
    shards: int = 1
    tables: int = 1
    clients: int = 1
    batch_rows: int = workloads.BATCH_ROWS
    has_slow_store: bool = False


SHAPES = {
    STANDARD: Shape(),
    "1,536 dimensions": Shape(workloads.wide_vectors, WRITES // 2),
    "Documents of 50 passages": Shape(workloads.long_documents, WRITES // 5),
    "200 columns": Shape(workloads.many_columns),
    "90% rewrites": Shape(lambda path, writes: workloads.standard(path, writes, rewritten=0.9)),
    "One hot key in half of the writes": Shape(workloads.hot_key),
    "64 shards": Shape(shards=64),
    "200 tables": Shape(tables=200, batch_rows=50),
    "64 clients, batches of 100": Shape(clients=64, batch_rows=100),
    "MinIO at 50 ms a put": Shape(has_slow_store=True),
}


def measure_shape(setup: Setup, name: str, divisor: int) -> Figures:
    shape = SHAPES[name]
    workload = shape.load(setup.passages, setup.scaled(shape.writes) // divisor)
    # Tables are filled alike, so a tenth of the rows goes into a tenth of them.
    names = [f"docs-{number}" for number in range(max(1, shape.tables // divisor))]
    batches, senders = cut(workload.writes, shape.batch_rows), max(shape.clients, len(names))
    with ExitStack() as stack:
        store = stack.enter_context(ours.on_minio(setup, slow=True)) if shape.has_slow_store else None
        node = stack.enter_context(ours.running(setup, store=store))
        tables = [ours.create(node, workload, name, shards=shape.shards) for name in names]
        others = [stack.enter_context(pennon.connect(node.address)) for _ in range(shape.clients - 1)]
        handles = tables + [db.open_table(names[0]) for db in others]
        pool = stack.enter_context(ThreadPoolExecutor(64))

        def ingest() -> None:
            list(pool.map(lambda at: handles[at].upsert_stream(batches[at::senders]), range(senders)))
            list(pool.map(lambda table: table.compact(), tables))

        figures = {"ingest": ours.spent(node, ingest), "writes": len(workload.keys)}
        assert shape.tables > 1 or tables[0].count() == len(np.unique(workload.keys))
        if divisor == 1:
            ours.wait_until_idle(node, 0.2)
            turns = itertools.cycle(tables)
            for read, call, arguments in [
                ("Vector search", lambda query: ours.vector_search(next(turns))(query), workload.vector_queries()),
                ("Text search", lambda query: ours.text_search(next(turns))(query), workload.text_queries()),
                ("Get", lambda key: next(turns).get([key]), workload.some_keys()),
            ]:
                figures[read] = p50_ms(call, arguments, max(QUERIES, len(tables)))
        return figures | {"row_bytes": workload.writes.nbytes / len(workload.keys), "peak_mib": ours.peak_mib(node)}


def shapes(run: Run) -> Iterator[Grid]:
    reads = ["Vector search", "Text search", "Get"]
    standard = run.pennon(measure_shape, STANDARD, 1)

    def cpu_us(figures: Figures) -> float:
        return 1e6 * figures["ingest"].cpu / figures["writes"]

    def row(name: str) -> list[str]:
        tenth, whole = run.pennon(measure_shape, name, 10), run.pennon(measure_shape, name, 1)
        allowed = FLOOR * max(1, whole["row_bytes"] / standard["row_bytes"])
        return [
            name,
            f"{whole['writes']:,} of {show(whole['row_bytes'] / 1000, 'kB')}",
            show(whole["writes"] / whole["ingest"].seconds),
            marked(show(cpu_us(whole)), cpu_us(whole) > allowed * cpu_us(standard)),
            growth(tenth["ingest"].cpu, whole["ingest"].cpu),
            *(marked(show(whole[read]), whole[read] > allowed * standard[read]) for read in reads),
            show(whole["peak_mib"]),
        ]

    header = ["Shape", "Writes", "Rows/s, until merged", "CPU a row, µs", "CPU for 10 × the rows"]
    yield Grid([*header, *(f"{read} p50, ms" for read in reads), "Peak MiB"], [row(name) for name in SHAPES])


PARTS = [shapes]
