"""The base table that merges leave is an ordinary Lance table, which stock Lance may also write to."""

import contextlib
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import lance
import pyarrow as pa
import pytest

import pennon
from harness import Node, Store
from stock import INDEXES, SCHEMA, age, assert_both_read, expected, files, rows, texts, unindexed_rows
from wire import eventually

ALL_INDEXED = {"vector_idx": 0, "text_idx": 0, "price_idx": 0}


@pytest.fixture
def docs(db: pennon.Database) -> pennon.Table:
    """Keys 0 to 299, merged."""
    docs = db.create_table("docs", SCHEMA, key="id", shards=2, indexes=INDEXES)
    docs.upsert(rows(range(300), "red"))
    docs.compact()
    return docs


@pytest.fixture
def path(folder: Path) -> Path:
    return folder / "docs.lance"


def test_stock_lance_reads_merged_rows_through_their_indexes(start_node: Callable[..., Node], store: Store) -> None:
    docs = start_node(store=store).db.create_table("docs", SCHEMA, key="id", shards=2, indexes=INDEXES)
    docs.upsert(rows(range(300), "red"))
    docs.compact()
    docs.upsert(rows(range(200, 400), "green"))
    docs.flush()
    docs.upsert(rows(range(350, 400), "blue"))
    docs.delete([*range(100), 399])
    docs.compact()

    dataset = lance.dataset(store.table("docs"), storage_options=store.storage_options)
    assert_both_read(docs, dataset, red=range(100, 200), green=range(200, 350), blue=range(350, 399))
    assert unindexed_rows(dataset) == ALL_INDEXED
    disk = docs.status(disk=True)["disk_bytes"]
    assert min(disk["data"], disk["indexes"], disk["history"]) > 0


def test_a_merge_finds_a_key_that_is_not_the_first_column(db: pennon.Database, path: Path) -> None:
    def some(keys: range, text: str) -> pa.Table:
        return pa.table({"empty": pa.nulls(len(keys), pa.int32()), "text": [text] * len(keys), "id": keys})

    docs = db.create_table("docs", some(range(1), "").schema, key="id", indexes={"id": pennon.BTree()})
    docs.upsert(some(range(64), "old"))
    docs.compact()
    docs.upsert(some(range(0, 64, 4), "new"))
    assert docs.compact()["rows_merged"] == 16
    assert texts(lance.dataset(path).to_table()) == expected(new=range(0, 64, 4), old=(k for k in range(64) if k % 4))


@pytest.mark.parametrize("nullable", [True, False])
@pytest.mark.parametrize("mode", ["reencode", "try_binary_copy"])
def test_stock_lance_compacts_and_extends_merged_fragments(
    db: pennon.Database, path: Path, nullable: bool, mode: str
) -> None:
    docs = db.create_table("docs", pa.schema(field.with_nullable(nullable) for field in SCHEMA), key="id")
    for start in (0, 10):
        docs.upsert(rows(range(start, start + 10), "red"))
        if not nullable:
            docs.delete([start + 20])
        docs.compact()

    dataset = lance.dataset(path)
    # This column takes the field id that `_tombstone` has in the merged files.
    dataset.add_columns(pa.field("extra", pa.bool_()))
    assert dataset.to_table()["extra"].null_count == 20
    dataset.drop_columns(["extra"])
    assert dataset.optimize.compact_files(compaction_mode=mode).fragments_removed == 2
    assert dataset.to_table().to_pylist() == rows(range(20), "red").to_pylist()


def test_a_table_with_no_key_is_merged_in_order(db: pennon.Database, path: Path) -> None:
    log = db.create_table("docs", SCHEMA, indexes=INDEXES)
    for text in ("red", "blue"):
        log.upsert(rows(range(5), text))
        log.flush()
    log.compact()
    assert lance.dataset(path).to_table()["text"].to_pylist() == ["red"] * 5 + ["blue"] * 5


def test_rows_reach_the_base_table_by_themselves(docs: pennon.Table, path: Path) -> None:
    docs.upsert(rows([300], "blue"))
    eventually(lambda: lance.dataset(path).count_rows() == 301, seconds=120)


def test_a_table_at_rest_gets_no_commit(docs: pennon.Table, node: Node, path: Path) -> None:
    docs.optimize(0)
    version = lance.dataset(path).version
    node.restart()
    docs.compact()
    docs.optimize(0)
    assert lance.dataset(path).version == version


def test_the_node_follows_appends_deletes_and_updates(docs: pennon.Table, path: Path) -> None:
    docs.upsert(rows([295], "green"))
    dataset = lance.write_dataset(rows(range(290, 320), "blue"), path, mode="append")
    dataset.delete("id < 10")
    dataset.update({"price": "price"}, where="id = 20")
    eventually(lambda: docs.count() == 310 and unindexed_rows(lance.dataset(path)) == ALL_INDEXED, seconds=120)
    assert texts(docs.get([5, 20, 290, 295, 319])) == expected(red=[20], blue=[290, 319], green=[295])

    docs.compact()
    blue = [key for key in range(290, 320) if key != 295]
    assert_both_read(docs, lance.dataset(path), red=range(10, 290), blue=blue, green=[295])


@pytest.mark.parametrize("defer", [False, True])
def test_the_node_follows_a_stock_compaction_and_cleanup(docs: pennon.Table, path: Path, defer: bool) -> None:
    docs.delete(range(100))
    docs.compact()
    dataset = lance.dataset(path)
    assert dataset.optimize.compact_files(defer_index_remap=defer).fragments_removed > 0
    dataset.cleanup_old_versions(timedelta(0))

    docs.upsert(rows(range(250, 350), "blue"))
    docs.compact()
    assert_both_read(docs, lance.dataset(path), red=range(100, 250), blue=range(250, 350))
    assert unindexed_rows(lance.dataset(path)) == ALL_INDEXED


def test_the_node_follows_indexes_that_are_added_replaced_and_dropped(
    docs: pennon.Table, node: Node, path: Path
) -> None:
    dataset = lance.dataset(path)
    dataset.drop_index("price_idx")
    dataset.create_scalar_index("id", "BTREE")
    dataset.create_scalar_index("text", "BITMAP", name="tags")
    dataset.create_scalar_index("text", "INVERTED", name="text_idx", stem=False, replace=True)
    dataset.create_index("vector", "IVF_FLAT", name="vector_idx", num_partitions=2, replace=True)

    for text in ("green", "blue"):
        docs.upsert(rows(range(250, 350), text))
        docs.compact()
        assert unindexed_rows(lance.dataset(path)) == {"id_idx": 0, "tags": 0, "text_idx": 0, "vector_idx": 0}
        assert_both_read(docs, lance.dataset(path), red=range(250), **{text: range(250, 350)})
        node.restart()


def test_racing_stock_writers_lose_nothing(docs: pennon.Table, path: Path) -> None:
    def write_outside() -> None:
        for key in range(1000, 1020):
            lance.write_dataset(rows([key, key + 100], "green"), path, mode="append").delete(f"id = {key + 100}")
            # These two may lose to a merge, and then fail as they would against any writer.
            with contextlib.suppress(OSError, RuntimeError):
                upkeep = lance.dataset(path).optimize
                upkeep.compact_files() if key % 2 else upkeep.optimize_indices()

    with ThreadPoolExecutor(1) as pool:
        outside, rewritten = pool.submit(write_outside), 0
        while rewritten == 0 or (not outside.done() and rewritten < 290):
            docs.upsert(rows(range(rewritten, rewritten + 5), "blue"))
            rewritten += 5
            with contextlib.suppress(pennon.Unavailable):
                docs.compact()
        outside.result()
    docs.compact()
    assert_both_read(
        docs, lance.dataset(path), blue=range(rewritten), red=range(rewritten, 300), green=range(1000, 1020)
    )
    assert docs.verify()["problems"] == []


def test_the_node_follows_a_restore_and_an_overwrite(docs: pennon.Table, node: Node, path: Path) -> None:
    first = lance.dataset(path)
    docs.upsert(rows(range(100), "blue"))
    docs.optimize()
    first.restore()
    docs.upsert(rows([0], "green"))
    docs.compact()
    assert_both_read(docs, lance.dataset(path), green=[0], red=range(1, 300))

    # This drops the indexes and the key's declaration, which the next open puts back.
    lance.write_dataset(rows(range(9), "blue"), path, mode="overwrite")
    docs.upsert(rows([0], "green"))
    with pytest.raises(pennon.InvalidInput, match="another program has changed the key"):
        docs.compact()
    node.restart()
    docs.compact()
    assert_both_read(docs, lance.dataset(path), green=[0], blue=range(1, 9))


def test_an_emptied_table_keeps_its_indexes(docs: pennon.Table, path: Path) -> None:
    docs.delete(range(300))
    docs.optimize(older_than=0)
    assert (lance.dataset(path).get_fragments(), unindexed_rows(lance.dataset(path))) == ([], ALL_INDEXED)
    docs.upsert(rows(range(5), "blue"))
    docs.compact()
    assert_both_read(docs, lance.dataset(path), blue=range(5))


def test_a_column_that_stock_lance_adds_survives(docs: pennon.Table, path: Path) -> None:
    dataset = lance.dataset(path)
    dataset.add_columns(pa.field("note", pa.string()))
    dataset.update({"note": "'kept'"}, where="id = 7")
    docs.upsert(rows([8], "blue"))
    docs.optimize(0)
    assert lance.dataset(path).to_table(["id"], filter="note = 'kept'")["id"].to_pylist() == [7]


def test_a_dropped_columns_values_never_show_in_the_column_that_gets_its_id(
    start_node: Callable[..., Node], folder: Path
) -> None:
    db = start_node(env={"PENNON_MAINTENANCE": "off"}).db
    table = db.create_table("t", pa.schema({"id": pa.int64(), "old": pa.string()}), key="id")
    table.upsert([{"id": 1, "old": "secret"}])
    dataset = lance.dataset(folder / "t.lance")
    dataset.drop_columns(["old"])
    dataset.add_columns(pa.field("new", pa.string()))
    with pytest.raises(pennon.InvalidInput, match="replaced column 'old'"):
        table.compact()
    assert lance.dataset(folder / "t.lance").count_rows("new IS NOT NULL") == 0


def replace_price(path: Path, how: str) -> None:
    dataset = lance.dataset(path)
    if how == "add again":
        dataset.drop_columns(["price"])
        dataset.add_columns(pa.field("price", pa.int64()))
    elif how == "cast":
        # Lance refuses a cast until the MemWAL index is gone.
        for index in ("__lance_mem_wal", "price_idx"):
            dataset.drop_index(index)
        dataset.alter_columns({"path": "price", "data_type": pa.int32()})
    else:
        lance.write_dataset(dataset.to_table(["price", "id", "text", "vector"]), path, mode="overwrite")


@pytest.mark.parametrize("how", ["add again", "cast", "reorder"])
def test_a_replaced_column_loses_no_acknowledged_value(start_node: Callable[..., Node], how: str) -> None:
    node = start_node(env={"PENNON_MAINTENANCE": "off"})
    docs = node.db.create_table("docs", SCHEMA, key="id", shards=2, indexes=INDEXES)
    path = Path(node.store.table("docs"))
    for key, job in enumerate([docs.compact, docs.flush, docs.count]):
        docs.upsert(rows([key], "red"))
        job()
    before = lance.dataset(path)
    replace_price(path, how)
    for step in (docs.compact, lambda: docs.upsert(rows([3], "red"))):
        with pytest.raises(pennon.InvalidInput, match="has replaced column"):
            step()
    node.restart()
    with pytest.raises(pennon.InvalidInput, match="has replaced column"):
        docs.count()

    before.restore()
    docs.compact()
    assert lance.dataset(path).to_table().sort_by("id")["price"].to_pylist() == [0, 1, 2]
    node.stop()
    replace_price(path, how)
    node.start()
    docs = node.db.open_table("docs")
    docs.upsert([{"id": key, "price": 7} for key in range(4)])
    docs.compact()
    assert lance.dataset(path).to_table()["price"].to_pylist() == [7] * 4


@pytest.mark.parametrize("restart", [False, True])
def test_a_required_column_that_stock_lance_adds_takes_nulls(
    docs: pennon.Table, node: Node, path: Path, restart: bool
) -> None:
    docs.upsert(rows([300], "blue"))
    if restart:
        node.kill()
    schema = pa.schema([("id", pa.int64()), pa.field("rank", pa.int64(), nullable=False)])
    lance.dataset(path).merge(pa.table([range(301)] * 2, schema=schema), "id")
    if restart:
        node.start()
    docs.optimize()
    assert lance.dataset(path).to_table().sort_by("id")["rank"].to_pylist() == [*range(300), None]


def test_cleanup_keeps_every_file_in_use(docs: pennon.Table, node: Node, path: Path) -> None:
    dataset = lance.dataset(path)
    dataset.tags.create("first", dataset.version)
    dataset.merge_insert("id").when_matched_update_all().execute(pa.table({"id": [2], "price": [2]}))
    dataset.create_branch("side", dataset.version)
    docs.upsert(rows([1], "green"))
    docs.delete([0])
    docs.compact()
    docs.upsert(rows([1], "blue"))
    abandoned, pending = (path / "data" / f"{uuid.uuid4()}.lance" for _ in range(2))
    abandoned.touch()
    age(path, days=30)
    pending.touch()

    assert docs.optimize()["versions_removed"] > 0
    node.restart()
    assert (abandoned.exists(), pending.exists()) == (False, True)
    assert_both_read(docs, lance.dataset(path), red=range(2, 300), blue=[1])
    for old in (lance.dataset(path, version="first"), dataset.checkout_version(("side", None))):
        assert texts(old.to_table(full_text_query="red", limit=300)) == expected(red=range(300))
    assert docs.verify()["problems"] == []


def test_history_stays_for_a_week_unless_told_otherwise(docs: pennon.Table, path: Path) -> None:
    docs.upsert(rows(range(300), "blue"))
    docs.compact()
    age(path, days=6)
    assert docs.optimize()["versions_removed"] == 0

    before = docs.status(disk=True)["disk_bytes"]
    report = docs.optimize(older_than=0)
    assert report["bytes_removed"] >= before["history"] > 0
    assert docs.status(disk=True)["disk_bytes"]["history"] == 0
    assert len(lance.dataset(path).versions()) == 1
    assert all(any(index.iterdir()) for index in (path / "_indices").iterdir())


def test_cleanup_removes_the_puts_that_a_crash_cut_short(docs: pennon.Table, path: Path) -> None:
    ours = [path / "data" / "0.pennon.lance#1", path / "_keys" / str(uuid.uuid4()) / "page_data.lance#1"]
    theirs = path / "data" / "0.lance#1"
    for staged in (*ours, theirs):
        staged.parent.mkdir(exist_ok=True)
        staged.touch()
    docs.optimize()
    assert [leftover.exists() for leftover in (*ours, ours[1].parent, theirs)] == [False, False, False, True]


def test_a_dropped_table_leaves_only_its_fences(docs: pennon.Table, db: pennon.Database, path: Path) -> None:
    assert db.drop_table("docs")["bytes_removed"] > 0
    assert {file.parent.name for file in files(path) if file.stem != "purged"} <= {"wal", "manifest"}
    assert db.create_table("docs", SCHEMA, key="id").count() == 0


def test_verify_does_not_take_a_pruned_version_for_damage(start_node, folder):
    table = start_node(env={"PENNON_MAINTENANCE": "off"}).db.create_table("docs", SCHEMA, key="id")
    table.upsert(rows(range(10), "red"))
    table.compact()
    dataset = lance.dataset(folder / "docs.lance")
    dataset.delete("id = 0")
    assert dataset.cleanup_old_versions(timedelta(0)).old_versions > 0
    assert table.verify()["problems"] == []
