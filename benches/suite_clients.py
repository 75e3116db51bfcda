"""Every read and write through every client, on one row and on many, beside stock Lance."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

import clients
import ours
import peers
import pennon
import workloads
from measure import Figures, Grid, Run, Setup, marked, seconds, show
from workloads import TOP, rank_filter

MANY = 1_000_000
SEARCHED_WRITES = 50_000
MANY_FOUND = 1000
# A call on one row is repeated this often, or for this long.
REPEATS, REPEAT_SECONDS = 40, 0.5
PEER, NOTHING = "Stock Lance", "An empty call"


class Operation(NamedTuple):
    method: str
    argument: Callable[[pa.Table], Any]
    share: float = 1
    """Of the table, when it is done to many rows."""
    leaves: tuple[str, int] | None = None
    """For a write: a condition, and whether all of its rows (1) or none (0) then meet it."""


def keys(rows: pa.Table) -> pa.Table:
    return rows.select(["id"])


def patches(rows: pa.Table) -> pa.Table:
    return keys(rows).append_column("source", pa.repeat("patched", len(rows)))


OPERATIONS = {
    NOTHING: Operation("nothing", lambda rows: rows),
    "Upsert": Operation("upsert", lambda rows: rows, leaves=("true", 1)),
    "Get": Operation("get", keys, 0.01),
    "Scan by filter": Operation("scan", rank_filter),
    "Count by filter": Operation("count", rank_filter, 0.5),
    "Patch": Operation("patch", patches, 0.25, leaves=("source = 'patched'", 1)),
    "Delete by key": Operation("delete", keys, 0.01, leaves=("true", 0)),
    "Delete by filter": Operation("delete_where", rank_filter, 0.5, leaves=("true", 0)),
}
SEARCHES = {"Vector search": ["vector"], "Text search": ["text"], "Hybrid search": ["vector", "text"]}


def median_ms(times: Iterator[float]) -> float:
    """The first call is a warm-up."""
    next(times)
    taken = []
    while len(taken) < REPEATS and sum(taken) < REPEAT_SECONDS:
        taken.append(next(times))
    return 1000 * statistics.median(taken)


def time_operations(client: Any, rows: pa.Table, count: Callable[[str], int], settle: Callable[[], object]) -> Figures:
    def once(operation: Operation, part: pa.Table) -> float:
        call, answers = getattr(client, operation.method)(operation.argument(part)), []
        taken = seconds(lambda: answers.append(call()))
        if operation.leaves:
            condition, share = operation.leaves
            assert count(f"{rank_filter(part)} AND {condition}") == share * len(part), operation.method
        elif operation.method != "nothing":
            assert answers == [len(part)], operation.method
        return taken

    # Calls on many rows take them from the front, and those on one row from the back.
    singles = (rows.take([at]) for at in reversed(range(len(rows))))
    figures = {}
    for name, operation in OPERATIONS.items():
        if hasattr(client, operation.method):
            if name == NOTHING:
                once(operation, rows[:1])
            figures[name, "many"] = 1000 * once(operation, rows[: int(operation.share * len(rows))])
            settle()
            figures[name, "one"] = median_ms(map(partial(once, operation), singles))
            settle()
    return figures


def time_searches(client: Any, workload: workloads.Workload) -> Figures:
    def once(kinds: list[str], limit: int, query: tuple) -> float:
        given = {kind: value for kind, value in zip(["vector", "text"], query, strict=True) if kind in kinds}
        call, answers = client.search(limit, **given), []
        taken = seconds(lambda: answers.append(call()))
        assert answers == [limit] or kinds == ["text"]
        return taken

    queries = zip(workload.vector_queries(), workload.text_queries(), strict=True)
    return {
        (name, size): median_ms(map(partial(once, kinds, limit), queries))
        for name, kinds in SEARCHES.items()
        for size, limit in {"one": TOP, "many": min(MANY_FOUND, len(workload.live) // 2)}.items()
    }


def load(setup: Setup) -> tuple[pa.Table, workloads.Workload]:
    searched = workloads.standard(setup.passages, setup.scaled(SEARCHED_WRITES))
    return workloads.ranked(setup.passages, setup.scaled(MANY)), searched


def measure_client(setup: Setup, name: str) -> Figures:
    rows, searched = load(setup)
    with ours.running(setup) as node, ExitStack() as stack:
        if name == "Spark":
            import spark_session

            spark = stack.enter_context(spark_session.start(setup.new_folder()))
            pennon.spark.register(spark, node.address)
        connect = {
            "gRPC": lambda table: clients.Grpc(node, table),
            "Python": lambda table: clients.Python(node, table),
            "REST": lambda table: clients.Rest(node, table),
            "CLI": lambda table: clients.CommandLine(node, table, setup.new_folder()),
            "Spark": lambda table: clients.Spark(spark, table, setup.new_folder()),
        }[name]
        docs = ours.create(node, searched)
        docs.upsert_stream(searched.batches())
        docs.compact()
        figures = time_searches(connect("docs"), searched)
        table = node.db.create_table("rows", rows.schema, key="id", indexes={"rank": pennon.BTree()})
        return figures | time_operations(connect("rows"), rows, table.count, table.compact)


def measure_stock(setup: Setup) -> Figures:
    rows, searched = load(setup)
    docs = peers.indexed(searched.live, setup.new_folder(), key_index=False)
    ef = peers.reads(docs, searched)["effort"]
    client = clients.Stock(setup.new_folder() / "rows.lance")
    figures = time_operations(client, rows, lambda where: client.count(where)(), settle=lambda: None)
    return figures | time_searches(clients.Stock(docs.uri, ef), searched)


def operations(run: Run) -> Iterator[Grid]:
    """A cell misses if it is longer than stock Lance's time and that client's empty call together."""
    measured = {name: run.pennon(measure_client, name) for name in ["gRPC", "Python", "REST", "CLI", "Spark"]}
    stock, many = defaultdict(lambda: math.nan, run.peer(measure_stock)), run.setup.scaled(MANY)

    def row(name: str, size: str, label: str) -> list[str]:
        cells = []
        for figures in measured.values():
            one, all_rows = figures[NOTHING, "one"], figures[NOTHING, "many"]
            share = OPERATIONS[name].share if size == "many" and name in OPERATIONS else 0
            limit = stock[name, size] + one + share * max(0, all_rows - one)
            taken = figures.get((name, size))
            cells.append("" if taken is None else marked(show(taken), taken > limit))
        return [label, *cells, "" if name == NOTHING else show(stock[name, size])]

    yield Grid(
        ["One row, p50 in ms", *measured, PEER],
        [row(name, "one", name) for name in OPERATIONS] + [row(name, "one", f"{name}, top {TOP}") for name in SEARCHES],
    )
    yield Grid(
        ["Many rows, in ms", *measured, PEER],
        [row(name, "many", f"{name}, {int(it.share * many):,} rows") for name, it in OPERATIONS.items()]
        + [row(name, "many", f"{name}, top {MANY_FOUND:,}") for name in SEARCHES],
    )


PARTS = [operations]
