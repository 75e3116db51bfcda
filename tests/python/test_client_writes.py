"""The forms that rows may take, and how a stream of them ends."""

import datetime as dt
import json
import threading
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import documents
import pennon
from documents import SCHEMA, extent, row, rows
from harness import wal_entries


class Exporter:
    """Another library's table, known only by Arrow's C interface."""

    def __init__(self, table):
        self._table = table

    def __arrow_c_stream__(self, requested_schema=None):
        return self._table.__arrow_c_stream__(requested_schema)


FORMS = {
    "batch": lambda table: table.to_batches()[0],
    "batches": lambda table: table.to_batches(2),
    "reader": lambda table: table.to_reader(2),
    "exporter": Exporter,
    "frame": lambda table: table.to_pandas(),
    "frame with the key as its index": lambda table: table.to_pandas().set_index("id"),
    "reordered frame": lambda table: table.to_pandas().iloc[[2, 0, 4, 1, 3]],
    "dicts": lambda table: table.to_pylist(),
    "generator of dicts": lambda table: iter(table.to_pylist()),
    "columns": lambda table: table.to_pydict(),
    "matrix": lambda table: table.to_pydict() | {"vector": np.array(table["vector"].to_pylist())},
}


def test_rows_come_in_many_forms(db):
    docs = documents.create(db)
    for version, (name, form) in enumerate(FORMS.items()):
        assert docs.upsert(form(rows(range(5), version))).rows == 5, name
        assert documents.versions(docs.scan()) == dict.fromkeys(range(5), version), name
    assert docs.upsert([]).rows == docs.upsert(SCHEMA.empty_table()).rows == 0


def test_python_values_take_the_types_of_the_table(db):
    columns = {
        "id": (pa.uint64(), 2**64 - 1),
        "whole": (pa.int8(), 2.0),
        "price": (pa.decimal128(6, 2), Decimal("1.50")),
        "at": (pa.timestamp("s"), dt.datetime(2020, 1, 2, 3, 4, 5)),
        "tags": (pa.list_(pa.string()), []),
        "place": (pa.struct({"x": pa.float32(), "name": pa.string()}), {"x": 0.5, "name": None}),
    }
    table = db.create_table("t", pa.schema({name: kind for name, (kind, _) in columns.items()}), key="id")
    full = {name: value for name, (_, value) in columns.items()}
    table.upsert([{"id": 1}, full])
    assert table.get([1, 2**64 - 1]).to_pylist() == [dict.fromkeys(columns) | {"id": 1}, full]


LOSSES = [
    (pa.int64(), 1.5),
    (pa.int64(), np.float32(1.5)),
    (pa.int64(), Decimal("1.5")),
    (pa.int8(), 300),
    (pa.timestamp("us", "UTC"), dt.datetime(2020, 1, 2)),
    (pa.timestamp("us"), 1700000000),
    (pa.int64(), "1"),
    (pa.float32(), 1e300),
    (pa.decimal128(6, 2), Decimal("1.505")),
    (pa.date32(), dt.datetime(2020, 1, 2, 3)),
    (pa.timestamp("ms"), dt.datetime(2020, 1, 2, microsecond=1)),
    (pa.timestamp("us"), pd.Timestamp("2020-01-02 00:00:00.000000001")),
    (pa.duration("s"), dt.timedelta(milliseconds=1500)),
    (pa.list_(pa.string()), "tag"),
    (pa.list_(pa.int32()), [1, 2.5]),
    (pa.list_(pa.float32(), 2), [1.0]),
    (pa.list_(pa.float32(), 2), np.ones(3)),
    (pa.list_(pa.float32(), 2), np.ones((2, 2))),
    (pa.list_(pa.float32(), 2), np.array(["1", "2"])),
    (pa.list_(pa.float32(), 2), np.array([1.0, 1e300])),
    (pa.list_(pa.float32(), 2), [1.0, 1e300]),
    (pa.list_(pa.float32(), 2), [1.0, "2"]),
    (pa.struct({"x": pa.int32()}), {"x": 1, "y": 2}),
    (pa.list_(pa.struct({"x": pa.int32()})), [{"x": 0.5}]),
]


def test_a_value_that_would_lose_something_is_refused_by_its_column(db):
    kinds = {f"c{number}": kind for number, (kind, _) in enumerate(LOSSES)}
    table = db.create_table("t", pa.schema({"id": pa.int64()} | kinds), key="id")
    for name, (_, value) in zip(kinds, LOSSES, strict=True):
        with pytest.raises(pennon.InvalidInput, match=f"column '{name}'"):
            table.upsert([{"id": 1, name: value}])
    assert table.count() == 0


def test_a_key_that_only_a_later_dict_has_is_not_dropped(db):
    docs = documents.create(db)
    with pytest.raises(pennon.InvalidInput, match="'txet'.*'text'"):
        docs.upsert([row(1), row(2) | {"txet": "a"}])
    with pytest.raises(pennon.InvalidInput, match="one row"):
        docs.upsert(row(1))
    assert docs.count() == 0


def test_a_stream_applies_its_batches_in_order(db):
    docs = documents.create(db, shards=3)
    heard, threads = [], set()

    def batches():
        for version in range(200):
            threads.add(threading.current_thread())
            yield rows(range(6), version)

    assert extent(docs.upsert_stream(batches(), progress=heard.append)) == (200, 1200)
    assert list(map(extent, heard)) == [(count, 6 * count) for count in range(1, 201)]
    assert threads == {threading.current_thread()}
    documents.assert_holds(docs, dict.fromkeys(range(6), 199))
    assert extent(docs.upsert_stream([])) == (0, 0)
    assert extent(docs.upsert_stream([[], [row(9)], []])) == (3, 1)
    assert docs.upsert_stream(Exporter(rows(range(10, 15)))).rows == 5


def test_a_stream_does_not_wait_between_batches(node):
    docs = documents.create(node.db)

    def batches():
        with node.paused():
            yield from ([row(key)] for key in range(50))

    assert extent(docs.upsert_stream(batches(), timeout=30)) == (50, 50)


@pytest.mark.parametrize("kind", [pa.string(), pa.string_view()], ids=str)
def test_a_stream_splits_a_large_batch(db, kind):
    table = db.create_table("t", pa.schema({"id": pa.int64(), "text": pa.string()}), key="id")
    heard = []
    large = pa.table({"id": range(3000), "text": pa.array([f"{key:10000}" for key in range(3000)], kind)})
    assert extent(table.upsert_stream(large, progress=heard.append)) == (1, 3000)
    assert list(map(extent, heard)) == [(0, 750), (0, 1500), (0, 2250), (1, 3000)]
    assert table.get([2999])["text"].to_pylist() == [f"{2999:10000}"]


@pytest.mark.parametrize("kind", ["int8", "int32"])
def test_a_small_batch_with_more_rows_than_a_request_takes_goes_in_parts(db, kind):
    table = db.create_table("t", pa.schema({"n": kind}))
    assert extent(table.upsert({"n": np.zeros(4_000_001, kind)})) == (1, 4_000_001)


@pytest.mark.parametrize("bad", [rows([50]).append_column("extra", [[1]]), [{"id": 0.5}]], ids=["node", "client"])
def test_a_refused_batch_ends_the_stream_and_says_how_far_it_got(db, bad):
    docs = documents.create(db, shards=2)
    with pytest.raises(pennon.InvalidInput, match="2 batches, 20 rows") as raised:
        docs.upsert_stream([rows(range(10)), rows(range(10, 20)), bad, rows(range(30), 1)])
    assert extent(raised.value.acknowledged) == (2, 20)
    documents.assert_holds(docs, dict.fromkeys(range(20), 0))


def test_an_error_of_the_callers_own_is_raised_as_itself(db):
    docs = documents.create(db)

    def batches():
        yield rows(range(10))
        raise LookupError("the source failed")

    with pytest.raises(LookupError, match="the source failed"):
        docs.upsert_stream(batches())
    assert docs.count() == 10
    with pytest.raises(ZeroDivisionError):
        docs.upsert_stream([rows([1])], progress=lambda _: 1 / 0)


def test_a_stream_times_out_when_nothing_is_acknowledged(node):
    docs = documents.create(node.db)
    with node.paused(), pytest.raises(pennon.Timeout) as raised:
        docs.upsert_stream([rows([1])], timeout=0.1)
    assert extent(raised.value.acknowledged) == (0, 0)


def test_each_write_is_logged_with_its_producer_and_number(start_node, folder):
    docs = documents.create(start_node(env={"PENNON_MAINTENANCE": "off"}).db)

    def batches():
        for key in range(3):
            docs.upsert([row(key)])
            yield [row(key)]

    docs.upsert_stream(batches())
    docs.delete([0])
    numbers = {}
    for entry in wal_entries(folder):
        metadata = pa.ipc.open_stream(entry.read_bytes()).schema.metadata
        for origin in json.loads(metadata.get(b"pennon_batches", "[]")):
            numbers.setdefault(origin["producer"], []).append(origin["number"])
    assert list(numbers.values()) == [[1, 2, 3, 4], [1, 2, 3]]
