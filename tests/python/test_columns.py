"""Changes of columns and indexes, backfills and history, as a user and stock Lance see them."""

import asyncio
import threading
from datetime import datetime, timedelta, timezone

import lance
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pennon
import stock
from command_line import BAD_INPUT
from stock import INDEXES, SCHEMA, WIDTH, rows
from wire import eventually

LAST = 10**6
VECTOR = pa.list_(pa.float32(), WIDTH)


@pytest.fixture
def docs(db):
    """Keys 0 to 299 in the base table, a generation and the log."""
    table = db.create_table("docs", SCHEMA, key="id", shards=2, indexes=INDEXES)
    for first, job in [(0, table.compact), (100, table.flush), (200, table.status)]:
        table.upsert(rows(range(first, first + 100), "red"))
        job()
    return table


@pytest.fixture
def base(folder):
    def newest(**options):
        dataset = lance.dataset(folder / "docs.lance", **options)
        dataset.validate()
        return dataset

    return newest


def by_id(table):
    return table.sort_by("id").to_pylist()


def second(keys):
    return {"id": list(keys), "second": [stock.vector(key, "second") for key in keys]}


def test_computed_columns_are_what_stock_lance_computes(docs, base, tmp_path):
    expressions = {
        "twice": "price * 2",
        "loud": "upper(text) || '!'",
        "half": "CAST(price AS DOUBLE) / 2",
        "cheap": "price < 10",
        "constant": "'x'",
        "nothing": "CAST(NULL AS STRING)",
        "copy": "vector",
    }
    docs.add_columns(expressions)
    theirs = lance.write_dataset(rows(range(300), "red"), tmp_path / "theirs.lance")
    theirs.add_columns(expressions)
    assert docs.schema.types == theirs.schema.types
    assert by_id(docs.scan()) == by_id(base().to_table()) == by_id(theirs.to_table())


def test_stock_lance_reads_and_writes_the_table_after_each_change(docs, base, node):
    docs.add_columns({"note": pa.string(), "place": pa.struct({"x": pa.int32()}), "rank": "price + 1"})
    docs.rename_columns({"id": "key", "text": "body"})
    docs.drop_columns(["price", "rank"])
    docs.create_index("note", pennon.Text())
    docs.upsert([{"key": 1, "note": "fresh", "place": {"x": 3}}])
    assert docs.key == ["key"] and docs.index_names == ["vector_idx", "text_idx", "note_idx"]
    assert docs.search(text="fresh")["key"].to_pylist() == [1]
    docs.compact()
    assert base().to_table(full_text_query="fresh")["place"].to_pylist() == [{"x": 3}]
    assert stock.unindexed_rows(base()) == dict.fromkeys(docs.index_names, 0)

    base().delete("key >= 2")
    node.restart()
    found = node.db.open_table("docs").scan(columns=["key", "body", "place"]).sort_by("key")
    assert found.to_pydict() == {"key": [0, 1], "body": ["red", None], "place": [None, {"x": 3}]}


def test_a_column_and_an_index_that_stock_lance_adds_are_served_with_no_restart(docs, base):
    docs.compact()
    base().add_columns(pa.field("note", pa.string()))
    base().create_scalar_index("note", "INVERTED")
    eventually(lambda: docs.refresh() or "note_idx" in docs.index_names and len(docs.indexes) == 4, seconds=120)
    docs.upsert([{"id": 1, "note": "fresh"}])
    steps = docs.search(text="fresh", text_columns="note", explain=True).to_pylist()
    assert any("memtable" in step["segment"] and step["index"] == "note_idx" for step in steps)


def test_a_stream_of_writes_and_a_feed_reader_go_on_through_changes(db, node):
    docs = db.create_table("docs", SCHEMA, key="id", shards=2, indexes=INDEXES, feed=3600)
    admin, start, stop, sent = db.open_table("docs"), docs.cursors().latest, threading.Event(), []

    def change():
        try:
            admin.add_columns({"a": pa.int64()})
            admin.create_index("a", pennon.BTree())
            admin.rename_columns({"a": "b"})
            admin.drop_columns("b")
        finally:
            stop.set()

    def batches():
        while not stop.wait(0.01):
            sent.append(len(sent))
            yield rows(sent[-1:], "red")
        yield rows([LAST], "red")

    def follow():
        for batch in docs.changes(after=start, columns=["id"], timeout=60):
            seen.extend(batch.rows["id"].to_pylist())
            if len(seen) == len(sent) + 1 and LAST in seen:
                return

    seen = []
    threads = [threading.Thread(target=change), threading.Thread(target=follow)]
    for thread in threads:
        thread.start()
    assert docs.upsert_stream(batches()).applied == len(sent) + 1 == docs.count()
    for thread in threads:
        thread.join()
    assert sorted(seen) == [*sent, LAST]
    assert admin.schema.names == SCHEMA.names and len(admin.versions()) > 4


def test_a_sequence_column_stays_and_a_restore_leaves_no_silent_gap_in_the_feed(db):
    table = db.create_table("t", pa.schema({"id": pa.int64(), "lsn": pa.int64()}), key="id", sequence="lsn", feed=3600)
    table.upsert([{"id": 1, "lsn": 10}])
    table.tag("first")
    with pytest.raises(pennon.InvalidInput, match="sequence"):
        table.drop_columns("lsn")
    table.rename_columns({"lsn": "position"})
    assert table.upsert([{"id": 1, "position": 5}, {"id": 2, "position": 5}]).applied == 1
    cursor = table.cursors().latest
    table.restore("first")
    assert table.scan().to_pylist() == [{"id": 1, "lsn": 10}] and table.sequence == "lsn"
    with pytest.raises(pennon.CursorExpired):
        list(table.changes(after=cursor, until=table.cursors().latest))


def test_a_backfill_writes_only_its_column_and_its_index_finds_the_values(docs, base, folder):
    docs.add_columns({"second": VECTOR})
    docs.create_index("second", pennon.Vector())
    before = stock.files(folder / "docs.lance" / "data")
    keys = np.random.default_rng(0).permutation(310).tolist()
    report = docs.backfill("second", (second(keys[at : at + 50]) for at in range(0, 310, 50)))

    assert (report["filled"], report["skipped"]) == (300, 10)
    after = stock.files(folder / "docs.lance" / "data")
    assert before < after and report["bytes_written"] <= 1.5 * 300 * WIDTH * 4
    assert stock.unindexed_rows(base())["second_idx"] == 0 and docs.verify()["problems"] == []
    for key in [0, 150, 299]:
        query = stock.vector(key, "second")
        assert docs.search(vector=query, vector_column="second", limit=1)["id"].to_pylist() == [key]
        nearest = {"column": "second", "q": query, "k": 1, "ef": 200, "refine_factor": 30}
        assert base().to_table(nearest=nearest)["id"].to_pylist() == [key]
    assert by_id(docs.scan()) == by_id(base().to_table())


def test_a_backfill_keeps_what_came_before_an_error_and_a_second_does_the_rest(docs):
    docs.add_columns({"second": VECTOR})

    def failing():
        yield second(range(10))
        raise OSError("the model is down")

    with pytest.raises(OSError, match="model"):
        docs.backfill("second", failing())
    with pytest.raises(pennon.InvalidInput, match="just the columns"):
        docs.backfill("second", [second(range(10, 20)), {"id": [20], "price": [1]}])
    assert docs.count("second IS NULL") == 280

    def missing():
        for batch in docs.scan_batches("second IS NULL", ["id"]):
            docs.upsert(rows([299], "blue"))
            yield second(batch["id"].to_pylist())

    docs.backfill("second", missing())
    assert docs.scan("second IS NULL")["id"].to_pylist() == [299]


def test_every_read_works_at_a_tag_and_stock_lance_shares_the_tags(docs, base):
    version = docs.tag("red")
    docs.upsert(rows(range(250), "blue"))
    docs.delete(range(250, 300))
    docs.rename_columns({"text": "body"})
    docs.optimize(older_than=0)

    for at in ["red", version]:
        assert docs.count(at=at) == 300 and docs.count("id = 299", at=at) == 1
        assert docs.get([299, 0], ["text"], at=at)["text"].to_pylist() == ["red", "red"]
        assert len(docs.search(text="red", limit=999, at=at)) == len(docs.scan_batches(at=at).read_all()) == 300
        assert docs.search(vector=stock.vector(7, "red"), limit=1, at=at)["_distance"].to_pylist() == [0]
    assert base(version="red").count_rows() == 300
    base().tags.create("blue", base().version)
    assert docs.tags() == {name: tag["version"] for name, tag in base().tags.list().items()}
    assert [it.version for it in docs.versions()] == [it["version"] for it in base().versions()]
    assert abs(docs.versions()[-1].time - datetime.now(timezone.utc)) < timedelta(minutes=5)

    assert docs.restore("red") == base().version
    stock.assert_both_read(docs, base(), red=range(300))
    assert docs.count("body = 'blue'", at="blue") == 250


def test_a_bad_tag_or_version_is_refused(docs):
    docs.tag("v1.0")
    for call, error in [
        (lambda: docs.tag("v1.0"), pennon.AlreadyExists),
        (lambda: docs.tag("../x"), pennon.InvalidInput),
        (lambda: docs.tag("x", 10**6), pennon.NotFound),
        (lambda: docs.delete_tag("x"), pennon.NotFound),
        (lambda: docs.count(at="x"), pennon.NotFound),
        (lambda: docs.count(at=-1), pennon.InvalidInput),
        (lambda: docs.restore(2**64 - 1), pennon.NotFound),
    ]:
        with pytest.raises(error):
            call()
    assert docs.tag("v1.0", 1, replace=True) == 1 and docs.count(at="v1.0") == 0


def test_the_asyncio_client_alters_and_backfills(docs, node):
    async def run():
        async with pennon.connect_async(node.address) as db:
            table = await db.open_table("docs")
            await table.add_columns({"second": VECTOR})
            return await table.backfill("second", second(range(300)))

    assert asyncio.run(run())["filled"] == 300


def test_the_command_line_alters_backfills_tags_and_restores(docs, cli, tmp_path):
    (tagged,) = cli.json("tag", "docs", "start")
    options = ["--add", f"second:vector({WIDTH})", "--vector", "second:cosine", "--compute", "twice=price * 2"]
    (table,) = cli.json("alter", "docs", *options, "--rename", "text=body", "--drop-index", "price_idx")
    assert table["index_names"] == ["vector_idx", "text_idx", "second_idx"]
    pq.write_table(pa.table(second(range(200))), tmp_path / "second.parquet")
    assert cli.json("backfill", "docs", "second", "second.parquet")[0]["filled"] == 200
    assert cli.json("count", "docs", "--where", "second IS NULL AND twice < 500") == [{"rows": 50}]

    assert "--yes" in cli.run("alter", "docs", "--drop", "body", status=BAD_INPUT)[1]
    assert "no column 'nope'" in cli.run("backfill", "docs", "nope", "second.parquet", status=BAD_INPUT)[1]
    assert cli.json("get", "docs", "1", "--tag", "start", "--columns", "text") == [{"text": "red"}]
    assert cli.json("count", "docs", "--version", "1") == [{"rows": 0}]
    assert [(it["version"], it["tags"]) for it in cli.json("versions", "docs", "--tagged")] == [
        (tagged["version"], ["start"])
    ]
    cli.run("restore", "docs", "--tag", "start", "--yes")
    cli.run("tag", "docs", "start", "--delete")
    docs.refresh()
    assert docs.schema.names == SCHEMA.names and docs.tags() == {}
