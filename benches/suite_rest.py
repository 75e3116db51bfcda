"""Stock `lancedb` through the REST API, beside the same code on a local table, and REST beside gRPC."""

import http.client
import json
import statistics
from collections.abc import Callable, Iterator
from functools import partial

import lancedb
import numpy as np
import pyarrow as pa
from lancedb.index import FTS, BTree, HnswSq

import ours
from measure import Figures, Result, Run, Setup, against, seconds, show
from stock_clients import connect_lancedb

SEARCHES = 500
REST_MARGIN_MS = 0.3


def merge_rate(db: lancedb.DBConnection, setup: Setup, catch_up: Callable[[lancedb.table.Table], object]) -> Figures:
    """Half of the standard stream is in the table and its indexes. The other half is merged in, and then indexed."""
    workload = setup.stream()
    batches = workload.batches()
    loaded, timed = pa.concat_tables(batches[: len(batches) // 2]), batches[len(batches) // 2 :]
    # A local merge refuses a batch that has a key twice.
    timed = [last_of_each_key(batch) for batch in timed]
    table = db.create_table("docs", last_of_each_key(loaded))
    indexes = {"id": BTree(), "vector": HnswSq(workload.metric), "text": FTS()}
    for column, index in indexes.items():
        table.create_index(column, config=index)

    def merge_all() -> None:
        for batch in timed:
            table.merge_insert("id").when_matched_update_all().when_not_matched_insert_all().execute(batch)

    merging, indexing = seconds(merge_all), seconds(partial(catch_up, table))
    assert table.count_rows() == len(workload.live)
    assert all(table.index_stats(f"{column}_idx").num_unindexed_rows == 0 for column in indexes)
    return {"rate": sum(map(len, timed)) / (merging + indexing), "merging": merging, "indexing": indexing}


def last_of_each_key(rows: pa.Table) -> pa.Table:
    numbered = pa.table({"id": rows["id"], "row": np.arange(len(rows))})
    return rows.take(numbered.group_by("id").aggregate([("row", "max")])["row_max"]).combine_chunks()


def measure_merges(setup: Setup) -> Figures:
    with ours.running(setup) as node:
        return merge_rate(connect_lancedb(node), setup, lambda table: table.compact_rte())


def local_merges(setup: Setup) -> Figures:
    def catch_up(table: lancedb.table.Table) -> None:
        # LanceDB's own `optimize` would also rewrite the fragments, which Pennon is not asked to do here.
        table.to_lance().optimize.optimize_indices()
        table.checkout_latest()

    return merge_rate(lancedb.connect(setup.new_folder()), setup, catch_up)


def merge_insert(run: Run) -> Iterator[Result]:
    rates = run.pennon(measure_merges)["rate"], run.peer(local_merges)["rate"]
    measure = "Stock `merge_insert` in batches of 1,000, until the base table's indexes have every row"
    yield against(measure, rates[0], "a local table", rates[1], "rows/s", "≥", 3)


def encode(query: np.ndarray) -> bytes:
    return json.dumps({"vector": query.tolist(), "k": 10, "columns": ["id"]}).encode()


def measure_searches(setup: Setup) -> Figures:
    workload = setup.stream()
    with ours.running(setup) as node:
        table = ours.create(node, workload)
        table.upsert_stream(workload.batches())
        table.compact()
        ours.wait_until_idle(node)
        connection = http.client.HTTPConnection(node.address)

        def through_rest(query: np.ndarray) -> pa.Table:
            connection.request("POST", "/v1/table/docs/query", encode(query), {"content-type": "application/json"})
            return pa.ipc.open_file(connection.getresponse().read()).read_all()

        queries = workload.vector_queries()[:SEARCHES]
        calls = {"grpc": ours.vector_search(table), "rest": through_rest, "encoding": encode}
        assert through_rest(queries[0]) == calls["grpc"](queries[0])
        times = {name: [] for name in calls}
        # In turns, and with different queries, so that neither warms the caches for the other.
        for number in range(2 * len(queries)):
            for shift, (name, call) in enumerate(calls.items()):
                times[name].append(seconds(partial(call, queries[(number + shift * len(queries) // 3) % len(queries)])))
        return {name: 1000 * statistics.median(taken) for name, taken in times.items()}


def search(run: Run) -> Iterator[Result]:
    figures = run.pennon(measure_searches)
    rest, grpc = figures["rest"], figures["grpc"]
    target = f"≤ gRPC + {REST_MARGIN_MS} ms"
    yield Result(
        "Vector search p50 through REST",
        show(rest, "ms"),
        f"gRPC: {show(grpc, 'ms')}",
        target,
        rest <= grpc + REST_MARGIN_MS,
    )
    yield Result("Of that, the client's `json.dumps` of the query", show(figures["encoding"], "ms"))


PARTS = [merge_insert, search]
