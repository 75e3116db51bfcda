"""Every operation on a whole table, beside stock Lance, and what ten times the rows cost the node."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator

import pyarrow as pa

import ours
import peers
import pennon
import workloads
from measure import Figures, Grid, Run, Setup, growth, marked, seconds, show
from workloads import cut, rank_filter

ROWS = 1_000_000
# A job that stock Lance lacks may take as long as its load of the table.
LOAD = "Load, until merged"


def extra(rows: pa.Table) -> pa.Table:
    return rows.select(["id", "rank"]).rename_columns(["id", "extra"])


def drain(changes: Iterator) -> int:
    return sum(len(batch.rows) for batch in changes)


def rewrite(table: pennon.Table, rows: pa.Table) -> None:
    table.configure(feed=3600)
    table.upsert(rows)
    table.compact()


def read_feed(table: pennon.Table, rows: pa.Table) -> None:
    earliest, latest = table.cursors()
    assert drain(table.changes(after=earliest, until=latest)) == len(rows)


def replace_half(table: pennon.Table, rows: pa.Table) -> None:
    half = rows[: len(rows) // 2]
    assert table.replace(half[: len(half) // 2], rank_filter(half)).deleted == len(half) - len(half) // 2


def stock_replace_half(table, rows: pa.Table) -> None:
    half = rows[: len(rows) // 2]
    merge = table.merge_insert("id").when_matched_update_all().when_not_matched_insert_all()
    merge.when_not_matched_by_source_delete(rank_filter(half)).execute(half[: len(half) // 2])


# In order, on one table. Each has Pennon's call and stock Lance's, of the table and its rows.
JOBS: dict[str, tuple[Callable, Callable | None]] = {
    "Get every key": (lambda t, rows: t.get(rows["id"]), None),
    "Scan every row": (lambda t, _: t.scan(), lambda t, _: t.to_table()),
    "Count by a filter with no index": (
        lambda t, _: t.count("text LIKE '%horse%'"),
        lambda t, _: t.count_rows("text LIKE '%horse%'"),
    ),
    "Upsert `if_absent`, all present": (
        lambda t, rows: t.upsert(rows, if_absent=True),
        lambda t, rows: t.merge_insert("id").when_not_matched_insert_all().execute(rows),
    ),
    "Tag": (lambda t, _: t.tag("loaded"), lambda t, _: t.tags.create("loaded", t.version)),
    "Rewrite every row, until merged": (
        rewrite,
        lambda t, rows: [peers.upsert(t, rows), t.optimize.optimize_indices()],
    ),
    "Read those changes from the feed": (read_feed, None),
    "Add a column of nulls": (
        lambda t, _: t.add_columns({"extra": pa.int64()}),
        lambda t, _: t.add_columns(pa.field("nulls", pa.int64())),
    ),
    "Backfill it": (
        lambda t, rows: t.backfill("extra", cut(extra(rows), 50_000)),
        lambda t, rows: t.merge(extra(rows), "id"),
    ),
    "Add a computed column": (lambda t, _: t.add_columns({"size": "length(text)"}),) * 2,
    "Rename it": (
        lambda t, _: t.rename_columns({"size": "length"}),
        lambda t, _: t.alter_columns({"path": "size", "name": "length"}),
    ),
    "Build a BTree": (
        lambda t, _: t.create_index("length", pennon.BTree()),
        lambda t, _: t.create_scalar_index("length", "BTREE"),
    ),
    "Build a text index": (
        lambda t, _: t.create_index("text", pennon.Text()),
        lambda t, _: t.create_scalar_index("text", "INVERTED", with_position=True),
    ),
    "Drop two columns": (lambda t, _: t.drop_columns(["extra", "length"]),) * 2,
    "List the versions": (lambda t, _: t.versions(),) * 2,
    "Restore the tag": (
        lambda t, _: t.restore("loaded"),
        lambda t, _: [t.checkout_version("loaded").restore(), t.checkout_latest()],
    ),
    "Replace half of the rows by half as many": (replace_half, stock_replace_half),
    "Optimize": (
        lambda t, _: t.optimize(older_than=0),
        lambda t, _: [t.optimize.compact_files(), t.optimize.optimize_indices()],
    ),
    "Verify": (lambda t, _: t.verify(), None),
    "Status, with a listing of the store": (lambda t, _: t.status(disk=True), None),
    "Reshard into four": (lambda t, _: t.reshard(4), None),
    "Delete every key, until merged": (
        lambda t, rows: [t.delete(rows.select(["id"])), t.compact()],
        lambda t, rows: t.merge_insert("id").when_matched_delete().execute(rows.select(["id"])),
    ),
}


def measure_jobs(setup: Setup, count: int) -> Figures:
    rows = workloads.ranked(setup.passages, count)
    with ours.running(setup) as node:
        table = node.db.create_table("rows", rows.schema, key="id", indexes={"rank": pennon.BTree()})
        figures = {LOAD: ours.spent(node, lambda: [table.upsert(rows), table.compact()])}
        for name, (job, _) in JOBS.items():
            ours.wait_until_idle(node, 0.1)
            figures[name] = ours.spent(node, lambda job=job: job(table, rows))
        assert table.count() == 0
        return figures


def measure_stock(setup: Setup, count: int) -> Figures:
    rows, made = workloads.ranked(setup.passages, count), []
    figures = {LOAD: seconds(lambda: made.append(peers.with_btrees(rows, setup.new_folder() / "rows.lance")))}
    return figures | {name: seconds(lambda job=job: job(*made, rows)) for name, (_, job) in JOBS.items() if job}


def tables(run: Run) -> Iterator[Grid]:
    count = run.setup.scaled(ROWS)
    tenth, whole = run.pennon(measure_jobs, count // 10), run.pennon(measure_jobs, count)
    stock = defaultdict(lambda: math.nan, run.peer(measure_stock, count))

    def row(name: str) -> list[str]:
        is_offered = name == LOAD or JOBS[name][1]
        spent, theirs = whole[name], stock[name if is_offered else LOAD]
        taken = marked(show(1000 * spent.seconds), spent.seconds > theirs)
        cells = [show(1000 * theirs) if is_offered else "", show(1000 * spent.cpu), growth(tenth[name].cpu, spent.cpu)]
        return [name, taken, *cells]

    header = [f"On {count:,} rows", "Pennon, ms", "Stock Lance, ms", "The node's CPU, ms", "CPU for 10 × the rows"]
    yield Grid(header, [row(name) for name in whole])


PARTS = [tables]
