"""Pennon takes over tables that stock Lance wrote, or says why not and changes nothing."""

import os
import subprocess
import sys
import uuid
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import lance
import pyarrow as pa
import pytest

import pennon
from harness import Node, Store
from stock import SCHEMA, age, assert_both_read, expected, files, rows, texts, unindexed_rows

KEYED = SCHEMA.set(0, pa.field("id", pa.int64(), False, {"lance-schema:unenforced-primary-key": "true"}))


@pytest.fixture
def path(folder: Path) -> Path:
    return folder / "docs.lance"


def write(path: Path, *batches: pa.Table, **options: Any) -> lance.LanceDataset:
    """One version, and one fragment, for each batch."""
    for batch in batches:
        dataset = lance.write_dataset(batch, path, mode="append" if path.exists() else "create", **options)
    return dataset


@pytest.mark.parametrize(
    ("kind", "options"), [("IVF_PQ", {"num_sub_vectors": 4}), ("IVF_FLAT", {}), ("IVF_HNSW_SQ", {})]
)
def test_stock_indexes_are_searched_and_kept_up(
    db: pennon.Database, path: Path, kind: str, options: dict[str, Any]
) -> None:
    dataset = write(path, rows(range(300), "red"), rows(range(300, 600), "red"))
    dataset.create_index("vector", kind, num_partitions=2, **options)
    dataset.create_scalar_index("text", "INVERTED", with_position=True)
    dataset.create_scalar_index("price", "BTREE")
    dataset.create_scalar_index("id", "BITMAP")
    write(path, rows(range(600, 610), "green"))

    docs = db.open_table("docs", key="id", shards=2)
    assert_both_read(docs, lance.dataset(path), red=range(600), green=range(600, 610))
    docs.upsert(rows(range(550, 605), "blue"))
    docs.delete(range(50))
    for job in (docs.compact, docs.optimize):
        job()
        dataset = lance.dataset(path)
        assert_both_read(docs, dataset, red=range(50, 550), blue=range(550, 605), green=range(605, 610))
        assert unindexed_rows(dataset) == {"vector_idx": 0, "text_idx": 0, "price_idx": 0, "id_idx": 0}
        assert dataset.stats.index_stats("vector_idx")["index_type"] == kind


@pytest.mark.parametrize(
    "options", [{"data_storage_version": version} for version in ("2.0", "2.1")] + [{"enable_v2_manifest_paths": False}]
)
def test_older_formats_are_kept(db: pennon.Database, path: Path, options: dict[str, Any]) -> None:
    version = write(path, rows(range(5), "red"), **options).data_storage_version
    docs = db.open_table("docs", key="id")
    docs.upsert(rows(range(3, 8), "blue"))
    docs.delete([0])
    docs.compact()
    dataset = write(path, rows([9], "green"))
    assert dataset.data_storage_version == version
    assert texts(dataset.to_table()) == expected(red=[1, 2], blue=range(3, 8), green=[9])


def test_indexes_that_were_never_trained_are_built(db: pennon.Database, path: Path) -> None:
    dataset = write(path, rows([], "red"))
    dataset.create_index("vector", "IVF_PQ", num_partitions=2, num_sub_vectors=4, train=False)
    dataset.create_scalar_index("text", "INVERTED", train=False)
    docs = db.open_table("docs", key="id")
    for count in (5, 900):
        docs.upsert(rows(range(count), "red"))
        docs.compact()
    assert_both_read(docs, lance.dataset(path), red=range(900))
    assert unindexed_rows(lance.dataset(path)) == {"vector_idx": 0, "text_idx": 0}


def test_indexes_that_only_lance_writes_are_kept_up(db: pennon.Database, path: Path) -> None:
    def some(keys: range) -> pa.Table:
        return pa.Table.from_pylist([{"id": k, "tags": [f"t{k}"], "s": {"x": k}, "t": f"word{k}."} for k in keys])

    dataset = write(path, some(range(50)))
    for column, kind in [("tags", "LABEL_LIST"), ("s.x", "BTREE"), ("t", "NGRAM"), ("id", "BLOOMFILTER")]:
        dataset.create_scalar_index(column, kind)
    docs = db.open_table("docs", key="id")
    for start in range(40, 100, 10):
        docs.upsert(some(range(start, start + 20)))
        docs.compact()
    for job in (docs.compact, docs.optimize):
        job()
        dataset = lance.dataset(path)
        assert list(unindexed_rows(dataset).values()) == [0] * 4
        for where in ("array_has_any(tags, ['t55'])", "s.x = 55", "contains(t, 'word55.')", "id = 55"):
            assert dataset.to_table(filter=where)["id"].to_pylist() == docs.scan(where=where)["id"].to_pylist() == [55]
    assert [len(index.segments) for index in dataset.describe_indices() if not index.name.startswith("__")] == [1] * 4


def test_a_table_on_any_store_is_adopted(start_node: Callable[..., Node], store: Store) -> None:
    dataset = lance.write_dataset(rows(range(5), "red"), store.table("docs"), storage_options=store.storage_options)
    dataset.create_scalar_index("text", "BITMAP")
    docs = start_node(store=store).db.open_table("docs", key="id")
    docs.upsert(rows([4], "blue"))
    docs.optimize(older_than=0)
    dataset = lance.dataset(store.table("docs"), storage_options=store.storage_options)
    assert texts(dataset.to_table(filter="text IN ('red', 'blue')")) == expected(red=range(4), blue=[4])
    assert (unindexed_rows(dataset), len(dataset.versions())) == ({"text_idx": 0}, 1)


def test_history_and_files_are_kept(db: pennon.Database, node: Node, path: Path) -> None:
    write(path, *(rows([key], "red") for key in range(3)))
    age(path, days=30)
    original = {file for file in files(path) if file.suffix != ".json"}
    docs = db.open_table("docs", key="id")
    docs.upsert(rows(range(3), "green"))
    docs.optimize()
    assert [lance.dataset(path, version=version).to_table().num_rows for version in (1, 2, 3)] == [1, 2, 3]

    docs.upsert(rows([0], "blue"))
    db.drop_table("docs")
    assert original <= files(path)
    assert texts(lance.dataset(path).to_table()) == expected(blue=[0], green=[1, 2])
    node.restart()
    assert db.list_tables() == []
    with pytest.raises(pennon.NotFound, match="was dropped"):
        db.open_table("docs")

    docs = db.open_table("docs", key="id")
    assert docs.optimize(retention=timedelta(days=7))["versions_removed"] == 2
    db.drop_table("docs", purge=True)
    assert not original & files(path)


@pytest.mark.parametrize(
    ("keep", "kept"),
    [("keep_first", expected(red=[1, 2], green=[3])), ("keep_last", expected(red=[1], blue=[2, 3]))],
)
def test_repeated_keys_are_resolved_only_on_request(
    db: pennon.Database, path: Path, keep: Any, kept: list[tuple[int, str]]
) -> None:
    write(path, rows([1, 2], "red"), pa.concat_tables([rows([3], "green"), rows([2, 3], "blue")]))
    before = files(path)
    with pytest.raises(pennon.InvalidInput, match=r"2 of its rows repeat a key, such as \(2\), \(3\)"):
        db.open_table("docs", key="id")
    assert files(path) == before
    assert texts(db.open_table("docs", key="id", repeated_keys=keep).scan()) == kept
    assert texts(lance.dataset(path).to_table()) == kept


def test_a_null_key_is_refused_unless_its_row_is_deleted(db: pennon.Database, path: Path) -> None:
    dataset = write(path, pa.table({"id": [1, None, 2], "text": ["red"] * 3}))
    with pytest.raises(pennon.InvalidInput, match="'id' is null in 1 of its rows"):
        db.open_table("docs", key="id")
    dataset.delete("id IS NULL")
    docs = db.open_table("docs", key="id")
    docs.upsert([{"id": 2, "text": "blue"}])
    docs.compact()
    assert texts(docs.scan()) == texts(lance.dataset(path).to_table()) == expected(red=[1], blue=[2])
    docs.optimize()
    assert texts(docs.get([1, 2])) == expected(red=[1], blue=[2])


@pytest.mark.parametrize(
    ("options", "key", "reason"),
    [
        ({"enable_stable_row_ids": True}, "id", "stable row ids"),
        ({}, None, "declares no key"),
        ({}, "idd", "the nearest is 'id'"),
        ({}, "vector", "a key is an integer"),
        ({}, ["id", "id"], "in the key twice"),
        ({"schema": KEYED}, "price", r"its key is \(id\)"),
    ],
)
def test_a_refusal_changes_nothing(
    db: pennon.Database, path: Path, options: dict[str, Any], key: Any, reason: str
) -> None:
    write(path, rows(range(3), "red", options.get("schema", SCHEMA)), **options)
    before = files(path)
    with pytest.raises(pennon.InvalidInput, match=reason):
        db.open_table("docs", key=key)
    assert (files(path), db.list_tables()) == (before, [])


@pytest.mark.parametrize("key", [None, "n"])
def test_a_key_inside_a_struct_is_refused(db: pennon.Database, path: Path, key: str | None) -> None:
    inner = pa.field("id", pa.int64(), False, {"lance-schema:unenforced-primary-key": "true"})
    schema = pa.schema([pa.field("meta", pa.struct([inner]), False), ("n", pa.int64())])
    write(path, pa.table({"meta": [{"id": 1}], "n": [1]}, schema))
    with pytest.raises(pennon.InvalidInput, match="the nested field 'id' as a key"):
        db.open_table("docs", key=key)


def test_a_nesting_that_cannot_be_read_is_refused(db: pennon.Database, path: Path) -> None:
    lines = pa.array([[[{"x": 1}, {"x": 2}]]], pa.list_(pa.list_(pa.struct({"x": pa.int32()}), 2)))
    write(path, pa.table({"id": [1], "lines": lines}), data_storage_version="2.2")
    with pytest.raises(pennon.InvalidInput, match="'lines', which has a fixed-size list of structs"):
        db.open_table("docs", key="id")


@pytest.mark.parametrize("keys", [pa.int8(), pa.uint16(), pa.int32()])
def test_a_dictionary_needs_keys_that_cannot_overflow(db: pennon.Database, path: Path, keys: pa.DataType) -> None:
    def some(ids: range) -> pa.Table:
        return pa.table({"id": ids, "text": pa.array(map(str, ids)).cast(pa.dictionary(keys, pa.string()))})

    write(path, some(range(100)))
    if keys != pa.int32():
        with pytest.raises(pennon.InvalidInput, match="keys of under 32 bits in column 'text'"):
            db.open_table("docs", key="id")
        return
    docs = db.open_table("docs", key="id")
    docs.upsert(some(range(100, 200)))
    docs.upsert(some(range(200, 300)))
    docs.optimize()
    assert texts(docs.scan()) == texts(lance.dataset(path).to_table()) == [(key, str(key)) for key in range(300)]


def test_a_table_under_a_dropped_name_is_adopted(db: pennon.Database, path: Path) -> None:
    db.create_table("docs", SCHEMA, key="id", shards=2).upsert(rows(range(9), "red"))
    db.drop_table("docs")
    lance.write_dataset(rows(range(3), "green"), path)
    docs = db.open_table("docs", key="id")
    docs.upsert(rows([2], "blue"))
    docs.compact()
    assert texts(docs.scan()) == texts(lance.dataset(path).to_table()) == expected(green=[0, 1], blue=[2])


def test_a_composite_key_and_no_key(db: pennon.Database, folder: Path) -> None:
    for name in ("pairs", "log"):
        write(folder / f"{name}.lance", rows([1, 2], "red"), rows([1], "blue"))
    pairs, log = db.open_table("pairs", key=["text", "id"], shards=3), db.open_table("log", shards=1)
    for table in (pairs, log):
        table.upsert(rows([1, 3], "blue"))
        table.compact()
    assert texts(pairs.scan()) == expected(red=[1, 2], blue=[1, 3])
    assert texts(log.scan()) == expected(red=[1, 2], blue=[1, 1, 3])


def write_shards(path, **routing):
    """A table with one flushed shard, and one with rows in its WAL, whose writer is returned."""
    dataset = write(path, rows(range(300), "red", KEYED))
    dataset.create_index("vector", "IVF_HNSW_SQ", num_partitions=1)
    dataset.create_scalar_index("text", "INVERTED")
    dataset.initialize_mem_wal(**routing)
    with dataset.mem_wal_writer(str(uuid.uuid4())) as flushed:
        flushed.put(rows(range(280, 310), "green", KEYED))
        flushed.delete(pa.table({"id": [0]}))
    logged = dataset.mem_wal_writer(str(uuid.uuid4()), durable_write=True)
    logged.put(rows([400, 401], "blue", KEYED))
    logged.delete(pa.table({"id": [1]}))
    return logged


def test_shards_of_pylance_14_are_drained(node, path):
    script = "from test_adoption import *; writer = write_shards(Path(sys.argv[1])); "
    script += "os._exit(not lance.__version__.startswith('14.'))"
    modules = os.pathsep.join([os.environ["PYLANCE_14"], *sys.path])
    subprocess.run([sys.executable, "-c", script, path], env=os.environ | {"PYTHONPATH": modules}, check=True)
    assert len(list(path.glob("_mem_wal/*/wal"))) == 2
    docs = node.db.open_table("docs")
    assert_both_read(docs, lance.dataset(path), red=range(2, 280), green=range(280, 310), blue=[400, 401])


@pytest.mark.parametrize(
    ("routing", "shards"),
    [
        ({}, 1),
        ({"unsharded": True}, 1),
        ({"bucket_column": "id", "num_buckets": 3}, 3),
        ({"identity_column": "text"}, 1),
    ],
)
def test_stock_shards_are_drained(node: Node, path: Path, routing: dict[str, Any], shards: int) -> None:
    logged = write_shards(path, **routing)
    dataset = lance.dataset(path)
    dir_id = dataset.mem_wal_index_details()["dir_id"]

    docs = node.db.open_table("docs")
    assert len(docs.status()["shards"]) == shards
    assert_both_read(docs, lance.dataset(path), red=range(2, 280), green=range(280, 310), blue=[400, 401])
    with pytest.raises(OSError, match=r"(?i)fenced"):
        logged.put(rows([402], "blue", KEYED))

    # These make every kind of commit that Pennon has.
    write(path, rows([2], "red", KEYED))
    docs.upsert(rows([280, 400], "blue"))
    docs.optimize(retention=timedelta(days=1))
    docs.upsert(rows([402], "blue"))
    node.restart()
    assert texts(docs.scan()) == expected(red=range(2, 280), green=range(281, 310), blue=[280, 400, 401, 402])
    node.db.drop_table("docs")
    for version in range(dataset.version, lance.dataset(path).version + 1):
        assert lance.dataset(path, version=version).mem_wal_index_details()["dir_id"] == dir_id
    assert [root.name for root in path.glob("*mem_wal")] == [f"_{dir_id}_mem_wal"]
