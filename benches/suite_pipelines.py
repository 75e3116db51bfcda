"""What stream processors do to a large table that is mostly merged: conditional writes, deletes and the change feed."""

import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

import lance
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import ours
import pennon
import workloads
from harness import Node
from measure import Figures, Result, Run, Setup, against, at_most, seconds, show
from workloads import cut

TABLE_ROWS = 1_000_000
INGESTED = 100_000
PATCHED = 50_000
DELETED = 200_000
DELETE_BATCH = 10_000
FEED_WRITES = 1000


@dataclass
class Pipeline:
    """A table's rows, and changes to random keys of it."""

    setup: Setup

    def __post_init__(self) -> None:
        count = self.setup.scaled(TABLE_ROWS)
        blended = workloads.blended(self.setup.passages, count)
        self.workload = workloads.Workload(np.arange(count), self._stamped(blended.values, 0), blended.unseen)

    def _stamped(self, values: pa.Table, lsn: int) -> pa.Table:
        digits = np.random.default_rng(lsn).bytes(16 * len(values)).hex().encode()
        hashes = pa.array(np.frombuffer(digits, "S32"), pa.binary()).cast(pa.string())
        return values.append_column("lsn", pa.array(np.full(len(values), lsn))).append_column("hash", hashes)

    def _keys(self, full_size: int, seed: int) -> np.ndarray:
        return np.random.default_rng(seed).choice(len(self.workload.keys), self.setup.scaled(full_size), replace=False)

    def rewrites(self, lsn: int) -> list[pa.Table]:
        """Every row has a greater sequence and another hash, so every row is looked up and then written."""
        keys = self._keys(INGESTED, lsn)
        values = self.workload.values.drop_columns(["lsn", "hash"]).slice(lsn * len(keys), len(keys))
        return workloads.Workload(keys, self._stamped(values, lsn), values).batches()

    def patches(self) -> list[pa.Table]:
        keys = self._keys(PATCHED, 10)
        ranks = pa.array(keys % 100).cast(self.workload.values.schema.field("rank").type)
        return cut(pa.table([workloads.key_names(keys), ranks], pa.schema([workloads.KEY, ("rank", ranks.type)])))

    def deletes(self) -> list[pa.Table]:
        return cut(pa.table([workloads.key_names(self._keys(DELETED, 11))], pa.schema([workloads.KEY])), DELETE_BATCH)


def loaded(node: Node, pipeline: Pipeline, indexed: bool = True, **options) -> pennon.Table:
    if indexed:
        table = ours.create(node, pipeline.workload, **options)
    else:
        table = node.db.create_table("docs", pipeline.workload.writes.schema, key="id", **options)
    table.upsert_stream(pipeline.workload.batches())
    settle(node, table)
    return table


def settle(node: Node, table: pennon.Table) -> None:
    table.compact()
    ours.wait_until_idle(node)


def ingest_rate(node: Node, table: pennon.Table, batches: list[pa.Table], kind=pennon.Upsert, **options) -> float:
    """Until a flush returns, so that the rows are indexed too."""
    rows = sum(map(len, batches))
    started = time.perf_counter()
    applied = table.write_stream(kind(batch, **options) for batch in batches).applied
    table.flush()
    rate = rows / (time.perf_counter() - started)
    assert applied == rows
    settle(node, table)
    return rate


def measure_plain(setup: Setup, indexed: bool = True) -> Figures:
    pipeline = Pipeline(setup)
    patches, deletes = pipeline.patches(), pipeline.deletes()
    with ours.running(setup) as node:
        table = loaded(node, pipeline, indexed)
        figures = {"plain": ingest_rate(node, table, pipeline.rewrites(1))}
        figures["unchanged"] = ingest_rate(node, table, pipeline.rewrites(2), skip_unchanged="hash")
        figures["patch"] = ingest_rate(node, table, patches, pennon.Patch)
        started, deleted = time.perf_counter(), sum(map(len, deletes))
        table.write_stream(map(pennon.Delete, deletes))
        assert table.count() == len(pipeline.workload.keys) - deleted
        figures["delete"] = deleted / (time.perf_counter() - started)
        settle(node, table)
        started = time.perf_counter()
        deleted = table.delete(where="rank >= 0").deleted
        assert table.count("rank >= 0") == 0
        return figures | {"delete_where": deleted / (time.perf_counter() - started)}


def measure_sequenced(setup: Setup) -> Figures:
    pipeline = Pipeline(setup)
    with ours.running(setup) as node:
        table = loaded(node, pipeline, sequence="lsn")
        figures = {"sequence": ingest_rate(node, table, pipeline.rewrites(1))}
        table.configure(feed=3600, feed_previous=["hash"])
        return figures | {"feed_ms": feed_delay_ms(table, pa.concat_tables(pipeline.rewrites(2)))}


def feed_delay_ms(table: pennon.Table, rows: pa.Table) -> float:
    """The p99 from a batch's acknowledgement to its arrival at a reader, which may be the earlier of the two."""
    batches, acknowledged, arrived = cut(rows, max(1, len(rows) // FEED_WRITES)), [], [(0, 0.0)]
    changes = table.changes(previous=["hash"])
    next(changes)

    def follow() -> None:
        while arrived[-1][0] < len(rows):
            count = len(next(changes).rows)
            arrived.append((arrived[-1][0] + count, time.perf_counter()))

    reader = threading.Thread(target=follow, daemon=True)
    reader.start()
    for batch in batches:
        table.upsert(batch)
        acknowledged.append(time.perf_counter())
    reader.join()
    counts, times = np.transpose(arrived)
    delays = times[np.searchsorted(counts, np.cumsum([len(batch) for batch in batches]))] - acknowledged
    return 1000 * float(np.quantile(delays.clip(0), 0.99))


def measure_stock(setup: Setup) -> Figures:
    """With an index on the key, and none that it would have to keep up."""
    pipeline = Pipeline(setup)
    patches, deletes = pipeline.patches(), pipeline.deletes()
    table = lance.write_dataset(pipeline.workload.writes, setup.new_folder() / "docs.lance")
    table.create_scalar_index("id", "BTREE")

    def delete_rate(delete) -> float:
        started, deleted = time.perf_counter(), sum(map(len, deletes))
        for keys in deletes:
            delete(keys)
        assert table.count_rows() == len(pipeline.workload.keys) - deleted
        rate = deleted / (time.perf_counter() - started)
        table.checkout_version(version).restore()
        table.checkout_latest()
        return rate

    version = table.version
    by_join = delete_rate(lambda keys: table.merge_insert("id").when_matched_delete().execute(keys))
    by_filter = delete_rate(lambda keys: table.delete(pc.field("id").isin(keys["id"])))
    patching = seconds(lambda: [table.merge_insert("id").when_matched_update_all().execute(rows) for rows in patches])
    return {"patch": sum(map(len, patches)) / patching, "delete": max(by_join, by_filter)}


def ingest(run: Run) -> Iterator[Result]:
    figures = run.pennon(measure_plain) | run.pennon(measure_sequenced)
    for measure, figure in [("with a sequence column", "sequence"), ("that skips unchanged rows", "unchanged")]:
        yield against(f"Ingest {measure}", figures[figure], "plain ingest", figures["plain"], "rows/s", "≥", 0.7)


def patch(run: Run) -> Iterator[Result]:
    """A patched row is written and indexed again whole, so the table's indexes decide the rate."""
    stock = run.peer(measure_stock)["patch"]
    for table, figures in [("with", run.pennon(measure_plain)), ("without", run.pennon(measure_plain, False))]:
        measure = f"Patching one scalar column, {table} vector and text indexes"
        yield against(measure, figures["patch"], "stock `merge_insert`", stock, "rows/s", "≥", 3)


def delete(run: Run) -> Iterator[Result]:
    figures, measure = run.pennon(measure_plain), "Deletes by key, until `count` shows them"
    yield Result(measure, show(figures["delete"], "rows/s"), "", "≥ 100,000 rows/s", figures["delete"] >= 100_000)
    yield against(measure, figures["delete"], "stock Lance", run.peer(measure_stock)["delete"], "rows/s", "≥", 5)
    yield Result("Deleting the other rows by filter", show(figures["delete_where"], "rows/s"))


def feed(run: Run) -> Iterator[Result]:
    yield at_most(
        "From acknowledgement to a waiting feed reader, p99", run.pennon(measure_sequenced)["feed_ms"], 50, "ms"
    )


def measure_reshard(setup: Setup, remembered: int) -> Figures:
    """The longest that a writer of 10,000 rows a second waits while 2 shards become 8, and then 3."""
    schema, waits, is_over = pa.schema({"id": pa.int64(), "lsn": pa.int64()}), [], threading.Event()
    with ours.running(setup) as node:
        table = node.db.create_table("docs", schema, key="id", sequence="lsn", shards=2, feed=3600)
        keys = np.arange(remembered)
        table.write_stream(map(pennon.Delete, cut(pa.table([keys, keys], schema), 100_000)))
        settle(node, table)

        def write() -> None:
            while not is_over.wait(0.01):
                keys = np.arange(100) + remembered + 100 * len(waits)
                waits.append(seconds(lambda keys=keys: table.upsert(pa.table([keys, keys], schema))))

        writer = threading.Thread(target=write)
        writer.start()
        for shards in (8, 3):
            node.db.open_table("docs").reshard(shards)
            time.sleep(1)
        is_over.set()
        writer.join()
        assert table.count() == 100 * len(waits) and table.upsert([{"id": 1, "lsn": 0}]).skipped == 1
        return {"wait_ms": 1000 * max(waits)}


def reshard(run: Run) -> Iterator[Result]:
    for remembered in (1000, run.setup.scaled(10 * TABLE_ROWS)):
        wait = run.pennon(measure_reshard, remembered)["wait_ms"]
        yield Result(f"The longest write during a resharding, {remembered:,} deleted keys remembered", show(wait, "ms"))


PARTS = [ingest, patch, delete, feed, reshard]
