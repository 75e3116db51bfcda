"""Sequences, conditional writes and the change feed through the real binary, with stock Lance beside it."""

import datetime as dt

import lance
import pyarrow as pa
import pytest

import documents
import pennon
from documents import rows
from harness import wal_entries
from test_stock_lance import read_all_layers


def changes(table, after, **options) -> list[dict]:
    batches = table.changes(after, table.cursors().latest, **options)
    return [change for batch in batches for change in batch.rows.to_pylist()]


def test_an_acknowledgement_counts_its_rows_and_names_the_applied_keys(db):
    docs = documents.create(db, shards=3)
    docs.upsert(rows(range(10)))
    mixed = pa.concat_tables([rows(range(5)), rows(range(5, 12), 1)])
    for options, keys in [({"if_absent": True}, [10, 11]), ({"skip_unchanged": "text"}, [5, 6, 7, 8, 9])]:
        done = docs.upsert(mixed, return_keys=True, **options)
        assert (done.applied, done.skipped, sorted(documents.ids(done.keys))) == (len(keys), 12 - len(keys), keys)
    done = docs.replace(rows([3, 20], 2), where="id < $end", params={"end": 5})
    assert (done.applied, done.deleted) == (2, 4)
    assert docs.delete(where="version = 1 AND id > 6").deleted == 5
    documents.assert_holds(docs, {3: 2, 20: 2, 5: 1, 6: 1})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda docs: docs.patch([{"version": 1}]), "'id'.*missing"),
        (lambda docs: docs.patch([{"id": 1, "versoin": 1}]), "the nearest is 'version'"),
        (lambda docs: docs.patch([{"id": 1, "version": 1}], skip_unchanged="text"), "'text'.*compared"),
        (lambda docs: docs.upsert(rows([1]), if_absent=True, skip_unchanged="text"), "not both"),
        (lambda docs: docs.configure(feed_previous=["text"]), "no retention"),
        (lambda docs: docs.cursors(), "no change feed"),
        (lambda docs: next(docs.changes("")), "cursor cannot be empty"),
    ],
)
def test_a_mistake_is_named(db, call, message):
    with pytest.raises(pennon.InvalidInput, match=message):
        call(documents.create(db))


@pytest.mark.parametrize(
    ("kind", "low", "high"),
    [
        (pa.int8(), -128, 127),
        (pa.uint64(), 1, 2**64 - 1),
        (pa.timestamp("ns", "Asia/Tokyo"), *(dt.datetime(year, 1, 1, tzinfo=dt.UTC) for year in (1960, 2030))),
    ],
    ids=str,
)
def test_a_sequence_may_be_any_integer_or_timestamp(db, kind, low, high):
    schema = pa.schema({"id": pa.string(), "at": kind})
    table = db.create_table("t", schema, key="id", sequence="at", feed=60)
    table.upsert(pa.table({"id": ["a", "a", "b"], "at": [high, low, high]}, schema))
    table.delete(["b"])
    assert table.upsert(pa.table({"id": ["a", "b"], "at": [low, low]}, schema)).skipped == 2
    seen = [(change["_change"], change["id"], change["at"]) for change in changes(table, table.cursors().earliest)]
    assert seen == [("insert", "a", high), ("insert", "b", high), ("delete", "b", high)]
    with pytest.raises(pennon.InvalidInput, match="cannot be the sequence: it is in the key"):
        db.create_table("u", schema, key="id", sequence="id")


def test_adoption_keeps_the_greatest_sequence_of_each_key(db, folder):
    stored = pa.table({"id": [1, 1, 2, 2, 3], "lsn": [9, 4, 5, 5, 1], "text": list("abcde")})
    lance.write_dataset(stored, folder / "cdc.lance", max_rows_per_file=2)
    lance.write_dataset(stored.set_column(1, "lsn", pa.array([1, None, 1, 1, 1])), folder / "nulls.lance")
    with pytest.raises(pennon.InvalidInput, match="sequence column 'lsn' is null in 1 of its rows"):
        db.open_table("nulls", key="id", sequence="lsn")
    cdc = db.open_table("cdc", key="id", sequence="lsn")
    assert cdc.upsert([{"id": 1, "lsn": 8, "text": "late"}]).skipped == 1
    assert sorted(cdc.scan()["text"].to_pylist()) == ["a", "d", "e"]
    with pytest.raises(pennon.InvalidInput, match="not the sequence"):
        db.open_table("cdc", sequence="id")


def test_rounds_patches_and_previous_values_take_nested_columns(db):
    kinds = {
        "tags": (pa.list_(pa.string()), ["a", None], ["a"]),
        "point": (pa.struct({"x": pa.float64(), "on": pa.bool_()}), {"x": 1.0, "on": True}, {"x": 1.0, "on": None}),
        "vector": (pa.list_(pa.float32(), 2), [1.0, 2.0], [1.0, 3.0]),
        "counts": (pa.map_(pa.string(), pa.int8()), [("a", 1)], [("a", 2)]),
        "blob": (pa.large_binary(), b"", None),
    }
    schema = pa.schema({"id": pa.int64()} | {name: kind for name, (kind, _, _) in kinds.items()})
    table = db.create_table("t", schema, key="id", feed=60, feed_previous=list(kinds))
    first = {"id": 1} | {name: value for name, (_, value, _) in kinds.items()}
    variants = pa.Table.from_pylist([first | {name: other} for name, (_, _, other) in kinds.items()] + [first], schema)
    assert table.write_stream([pennon.Upsert(variants)], round=("job", 0)).applied == 6
    assert table.write_stream([pennon.Upsert(variants.slice(at, 1)) for at in range(6)], round=("job", 0)).applied == 0
    table.compact()
    for name, (_, value, other) in kinds.items():
        cursor = table.cursors().latest
        patch = pa.Table.from_pylist([first, first | {name: other}, first], schema).select(["id", name])
        assert table.patch(patch, skip_unchanged=name).applied == 2
        seen = [(change[name], change["_previous"][name]) for change in changes(table, cursor, previous=[name])]
        assert seen == [(other, value), (value, other)]
    assert table.scan().to_pylist() == [first]


def test_the_feed_goes_on_through_a_crash_and_carries_large_rows(start_node, store):
    node = start_node(store=store)
    table = node.db.create_table("t", pa.schema({"id": pa.int64(), "text": pa.string()}), key="id", shards=2, feed=60)
    reader = table.changes()
    next(reader)
    table.upsert([{"id": 1, "text": "x" * 5_000_000}])
    batch = next(batch for batch in reader if len(batch.rows))
    assert len(batch.rows["text"][0].as_py()) == 5_000_000
    table.delete([1, 2])
    table.optimize(older_than=0)
    node.kill()
    node.start()
    assert [(change["_change"], change["id"]) for change in changes(table, batch.cursor)] == [("delete", 1)]


def test_stock_lance_replays_entries_with_notes_and_its_takeover_expires_cursors(start_node, folder):
    node = start_node(env={"PENNON_MAINTENANCE": "off"})
    options = {"key": "id", "sequence": "version", "feed": 60, "feed_previous": ["vector"]}
    docs = node.db.create_table("docs", documents.SCHEMA, **options)
    cursor = docs.cursors().latest
    docs.upsert(rows(range(10), 1))
    assert docs.upsert(rows(range(10), 0)).skipped == 10
    docs.delete(range(5))
    node.kill()
    assert read_all_layers(folder) == dict.fromkeys(range(5, 10), 1)
    node.start()
    assert documents.versions(docs.scan()) == dict.fromkeys(range(5, 10), 1)
    with pytest.raises(pennon.CursorExpired):
        changes(docs, cursor)


def test_deletes_and_patches_of_any_size_fit_a_small_budget(start_node):
    schema = pa.schema({"id": pa.int64(), "rank": pa.int64(), "vector": pa.list_(pa.float32(), 1024)})
    docs = start_node("--memory", "64MiB").db.create_table("docs", schema, key="id")
    docs.upsert_stream({"id": range(start, start + 2000)} for start in range(0, 10_000, 2000))
    assert docs.patch({"id": range(10_000), "rank": range(10_000)}).applied == 10_000
    assert docs.delete(where="rank >= 100").deleted == 9900
    assert docs.delete(range(50, 300_000)).applied == 299_950
    assert docs.count() == 50


def test_writes_are_cut_by_the_stored_values_that_they_copy_however_well_those_compress(start_node, folder):
    schema = pa.schema({"id": pa.int64(), "rank": pa.int64(), "text": pa.string()})
    docs = start_node("--memory", "64MiB").db.create_table("docs", schema, key="id", feed=600, feed_previous=["text"])
    docs.upsert_stream({"id": range(at, at + 200), "text": ["x" * 4000] * 200} for at in range(0, 10_000, 200))
    for write in (
        lambda: docs.delete(range(5000)).applied,
        lambda: docs.patch({"id": range(5000, 10_000), "rank": range(5000)}).applied,
        lambda: docs.delete(where="id >= 0").deleted,
    ):
        docs.optimize()
        assert write() == 5000
        assert max(entry.stat().st_size for entry in wal_entries(folder)) < 16 << 20


def test_a_delete_whose_sequence_is_misspelt_is_refused(db):
    table = db.create_table("t", pa.schema({"id": pa.int64(), "lsn": pa.int64()}), key="id", sequence="lsn")
    table.upsert([{"id": 1, "lsn": 20}])
    with pytest.raises(pennon.InvalidInput, match="the nearest is 'lsn'"):
        table.delete([{"id": 1, "lns": 5}])
    assert table.count() == 1
    assert table.delete([{"id": 1, "_score": 0.5}]).applied == 1
