"""Stock `lancedb` against a node. Most tests run one script there and on a local table, and compare what it saw."""

import datetime as dt
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import lance
import lancedb
import numpy as np
import pyarrow as pa
import pytest
from lancedb.index import FTS, BTree, IvfFlat, LabelList
from lancedb.query import BoostQuery, ColumnOrdering, FullTextOperator, MatchQuery, MultiMatchQuery, PhraseQuery

from lancedb_tables import QUERY, counts, everything, nearly, plain, rows, upsert
from stock_clients import connect_lancedb, lancedb_options


@pytest.fixture
def remote(node):
    return connect_lancedb(node)


@pytest.fixture
def compare(remote, tmp_path):
    def run(script):
        local = script(lancedb.connect(tmp_path / "local"))
        for step, (ours, theirs) in enumerate(zip(script(remote), local, strict=True)):
            assert plain(ours) == nearly(theirs), f"step {step}"

    return run


def test_tables_come_and_go_as_local_ones_do(compare):
    def script(db):
        db.create_table("b", rows(range(3)))
        db.create_table("a", schema=rows([]).schema)
        yield db.list_tables().tables
        yield db.list_tables(limit=1).tables
        with pytest.raises(ValueError, match="already exists"):
            db.create_table("b", rows([9]))
        yield everything(db.create_table("b", rows([9]), exist_ok=True))
        with pytest.raises(Exception, match="schema"):
            db.create_table("b", pa.table({"other": [1]}), exist_ok=True)
        yield everything(db.create_table("b", rows([9]), mode="overwrite"))
        yield everything(db.open_table("a"))
        db.drop_table("a")
        with pytest.raises(ValueError, match="not found"):
            db.open_table("a")
        db.create_namespace(["team"])
        db.create_table("a", rows([4]), namespace_path=["team"])
        yield db.list_namespaces().namespaces, db.list_tables(["team"]).tables, db.list_tables().tables
        yield everything(db.open_table("a", namespace_path=["team"]))

    compare(script)


@pytest.mark.parametrize("keyed", [False, True])
def test_updates_and_deletes_give_what_they_do_locally(compare, keyed):
    def script(db):
        schema = rows([]).schema.set(0, pa.field("id", pa.int64(), nullable=False))
        table = db.create_table("docs", rows(range(10)).cast(schema))
        if keyed:
            table.set_unenforced_primary_key("id")
        for column, index in [("n", BTree()), ("tag", FTS()), ("vector", IvfFlat(num_partitions=1))]:
            table.create_index(column, config=index)
        table.add(rows(range(10, 20)))
        yield table.update(where="n = 3", values={"tag": "it's", "vector": QUERY}).rows_updated
        yield table.search("old").limit(99).to_arrow().select(["id"]).sort_by("id")
        yield table.update(values_sql={"n": "n + id", "tag": "concat(tag, '!')"}).rows_updated
        yield table.update(where="n < 0", values={"n": 0}).rows_updated
        table.add(rows([20, 21]))
        yield table.delete("n > 15 OR id = 21").num_deleted_rows
        yield table.count_rows(), table.count_rows("n = 6")
        yield everything(table)
        yield table.search(QUERY).limit(1).select(["tag", "_distance"]).to_arrow()
        table.add(rows([5, 30], "new"), mode="overwrite")
        yield everything(table)

    compare(script)


def test_merge_insert_gives_what_it_does_locally(compare):
    def script(db):
        table = db.create_table("docs", rows(range(10)))
        table.add(rows(range(10, 14)))
        merge = lambda: table.merge_insert("id")  # noqa: E731
        yield upsert(table, rows([9, 10, 20], "upsert"))
        yield counts(merge().when_not_matched_insert_all().execute(rows([0, 21], "absent")))
        yield counts(merge().when_matched_update_all().execute(rows([1, 22], "present")))
        yield counts(merge().when_matched_update_all().execute(rows([2, 3], "part").select(["id", "tag"])))
        newer = merge().when_matched_update_all(where="target.tag < source.tag")
        yield counts(newer.execute(rows([4, 9], "prefer")))
        replace = merge().when_matched_update_all().when_not_matched_insert_all()
        yield counts(replace.when_not_matched_by_source_delete("n = 6").execute(rows([6, 27], "replace")))
        yield everything(table)
        yield counts(merge().when_not_matched_by_source_delete().execute(rows([0, 1, 99])))
        yield everything(table)

    compare(script)


def test_reads_give_what_they_do_locally(compare):
    def script(db):
        table = db.create_table("docs", rows(range(40)))
        table.add(rows(range(40, 60)))
        near = lambda: table.search(QUERY)  # noqa: E731
        yield near().to_arrow()
        yield near().where("n = 2").offset(2).limit(3).select(["id", "_distance"]).to_arrow()
        yield near().where("n = 2", prefilter=False).limit(20).to_arrow()
        yield near().distance_type("cosine").distance_range(0.02, 0.1).limit(100).to_arrow()
        yield near().select({"twice": "id * 2", "label": "tag", "_distance": "_distance"}).to_arrow()
        yield table.search([QUERY, QUERY[::-1]]).limit(2).to_arrow().sort_by([("query_index", "ascending")])
        yield table.search().where("id >= 35").offset(3).limit(4).select(["id"]).to_arrow()
        by = [ColumnOrdering(column_name="n", ascending=False), ColumnOrdering(column_name="id")]
        yield table.search().order_by(by).offset(1).limit(9).select(["id"]).to_arrow()

        table.create_index("vector", config=IvfFlat(num_partitions=1, distance_type="cosine"))
        for column in ["text", "tag"]:
            table.create_index(column, config=FTS(with_position=True))
        yield sorted((index.name, index.columns) for index in table.list_indices())
        statistics = table.index_stats("vector_idx")
        yield statistics.distance_type, statistics.num_indexed_rows, statistics.num_unindexed_rows
        yield near().nprobes(30).refine_factor(3).to_arrow()
        both = MatchQuery("amber cloud", "text", operator=FullTextOperator.AND)
        for query in [MatchQuery('fox "lazy', "text"), both, PhraseQuery("fox lazy", "text")]:
            yield table.search(query).limit(100).select(["id", "_score"]).to_arrow().sort_by("id")
        yield table.search(MultiMatchQuery("old stone", ["text", "tag"])).limit(100).to_arrow().sort_by("id")
        hybrid = table.search(query_type="hybrid", fts_columns="text").vector(QUERY).text("amber")
        yield hybrid.limit(60).to_arrow().select(["id"]).sort_by("id")
        table.drop_index("tag_idx")
        yield len(table.list_indices()), table.index_stats("tag_idx"), table.stats()["num_rows"]

    compare(script)


def test_columns_change_as_local_ones_do(compare):
    def script(db):
        table = db.create_table("docs", rows(range(3)))
        table.add(rows([3]))
        table.add_columns({"twice": "id * 2"})
        table.add_columns(pa.field("seen", pa.timestamp("ms", "UTC")))
        table.alter_columns({"path": "n", "rename": "rank"})
        table.drop_columns(["text"])
        yield [(field.name, field.type) for field in table.schema]
        yield everything(table)

    compare(script)


def test_a_version_holds_the_writes_before_it(compare):
    def script(db):
        table = db.create_table("docs", rows([0]))
        created = table.version
        table.add(rows([1]))
        added = table.version
        table.tags.create("added", added)
        table.add(rows([2]))
        yield {created, added} <= {version["version"] for version in table.list_versions()}
        yield table.tags.list()["added"]["version"] == table.tags.get_version("added") == added
        for point in [created, "added"]:
            table.checkout(point)
            yield everything(table)
        table.restore()
        table.add(rows([3]))
        yield everything(table)
        table.tags.update("added", created)
        yield table.tags.get_version("added") == created
        table.tags.delete("added")
        yield table.tags.list()

    compare(script)


def test_types_survive_the_journey(compare):
    columns = {
        "id": pa.array([1]),
        "tag": pa.array(["a"], pa.large_string()),
        "at": pa.array([dt.datetime(2024, 1, 2, tzinfo=dt.UTC)], pa.timestamp("ms", "UTC")),
        "day": pa.array([dt.date(2024, 1, 2)]),
        "price": pa.array([Decimal("1.25")], pa.decimal128(9, 2)),
        "bytes": pa.array([b"ab"], pa.binary(2)),
        "nested": pa.array([{"tags": ["x"], "flag": True}]),
    }

    def script(db):
        table = db.create_table("docs", pa.table(columns))
        table.add(pa.table(columns | {"id": [2]}))
        table.update(where="id = 2", values={"day": dt.date(2025, 3, 4), "price": 2.5})
        yield [(field.name, field.type) for field in db.open_table("docs").schema]
        yield everything(table)

    compare(script)


def test_the_first_merge_insert_makes_a_key_and_goes_through_the_wal(node, remote):
    table = remote.create_table("docs", rows([1, 2]))
    table.create_index("text", config=FTS())
    table.add(rows([2], "again"))
    with pytest.raises(Exception, match=r"repeat a key, such as \(2\)"):
        upsert(table, rows([3]))
    table.delete("tag = 'again'")
    with pytest.raises(Exception, match="column 'id'"):
        upsert(table, pa.table({"id": pa.array([None], pa.int64())}), "id")
    assert "primary-key" not in str(remote.open_table("docs").schema.field("id").metadata)

    assert upsert(table, rows([2, 3], "new")) == (1, 1, 0)
    with pytest.raises(Exception, match="whose key is"):
        upsert(table, rows([4]), on="tag")
    assert lance.dataset(node.store.table("docs")).count_rows() == 2
    node.restart()
    docs = node.db.open_table("docs")
    assert docs.get([1, 2, 3])["tag"].to_pylist() == ["old", "new", "new"]
    assert docs.search(text="red").num_rows == 3
    assert docs.verify()["problems"] == []
    remote.drop_table("docs")
    assert not list(Path(node.store.table("docs")).glob("data/*"))


def test_writers_that_race_lose_nothing_before_or_after_the_key(remote):
    remote.create_table("docs", rows([0]))

    def work(number):
        table = remote.open_table("docs")
        for key in range(number * 4 + 1, number * 4 + 5):
            table.update(where="id = 0", values_sql={"n": "n + 1"})
            (table.add if key % 4 != 3 else lambda new: upsert(table, new))(rows([key]))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    found = everything(remote.open_table("docs"))
    assert (found["id"].to_pylist(), found["n"][0].as_py()) == (list(range(17)), 16)


def test_the_memwal_calls(node, remote):
    table = remote.create_table("docs", rows(range(20)))
    table.add(rows(range(20, 30)))
    table.set_unenforced_primary_key("id")
    table.enable_rte(lancedb.RTEWriteSpec.bucket("id", 3))
    spec = table.get_rte_spec()
    assert (spec.column, spec.num_buckets) == ("id", 3)
    assert upsert(table, rows(range(10, 40), "new")) == (10, 20, 0)
    assert table.search().use_rte(False).limit(None).to_arrow().num_rows == 30

    table.flush_rte()
    shards = table.get_rte_stats(include_sstable_rows=True)["table_shards"]
    assert len(shards) == 3
    assert sum(generation["rows"] for shard in shards for generation in shard["sstables"]) == 30
    table.compact_rte()
    table.checkpoint_rte()
    tags = lance.dataset(node.store.table("docs")).to_table().sort_by("id")["tag"].to_pylist()
    assert tags == ["old"] * 10 + ["new"] * 30


def test_what_is_not_supported_is_refused(remote):
    table = remote.create_table("docs", rows(range(5)))
    table.create_index("text", config=FTS())
    fox = MatchQuery("fox", "text")
    for call in [
        table.search(MatchQuery("fix", "text", fuzziness=1)).to_arrow,
        table.search(PhraseQuery("red fox", "text", slop=1)).to_arrow,
        table.search(BoostQuery(fox, fox)).to_arrow,
        table.search(fox & fox).to_arrow,
        table.search(QUERY).minimum_nprobes(1).maximum_nprobes(2).to_arrow,
        lambda: table.create_index("tag", config=LabelList()),
        lambda: table.branches.create("draft"),
        lambda: table.alter_columns({"path": "n", "data_type": pa.int64()}),
        lambda: table.update_field_metadata({"path": "n", "metadata": {"unit": "m"}}),
        lambda: table.enable_rte(lancedb.RTEWriteSpec.identity("tag")),
        table.disable_rte,
        lambda: remote.rename_table("docs", "other"),
    ]:
        with pytest.raises(Exception, match="Pennon does not support"):
            call()


def test_a_local_database_is_served_by_changing_the_address(node, folder, remote):
    lancedb.connect(folder).create_table("docs", rows(range(3))).create_index("text", config=FTS())
    assert remote.list_tables().tables == ["docs"]
    table = remote.open_table("docs")
    assert upsert(table, rows([2, 3], "new")) == (1, 1, 0)
    assert table.search("red").to_arrow().num_rows == 4
    remote.drop_table("docs")
    assert remote.list_tables().tables == []
    assert everything(lancedb.connect(folder).open_table("docs"))["tag"].to_pylist() == ["old", "old", "new", "new"]


def test_a_stream_longer_than_one_write_is_stored(start_node):
    remote = connect_lancedb(start_node("--memory", "64MiB"))
    blob = np.random.default_rng(0).bytes(1 << 20)
    batches = [pa.record_batch({"id": range(at, at + 10), "blob": [blob] * 10}) for at in range(0, 30, 10)]
    table = remote.create_table("docs", pa.Table.from_batches(batches))
    assert table.search().limit(None).to_arrow().sort_by("id") == pa.Table.from_batches(batches)


def test_the_node_client_sees_what_it_does_locally(node, tmp_path):
    script = Path(__file__).with_name("lancedb_script.cjs")
    env = os.environ | {"NODE_PATH": os.environ["LANCEDB_NODE_MODULES"]}
    given = lancedb_options(node)
    options = {"apiKey": given["api_key"], "hostOverride": given["host_override"]}
    ours, theirs = (
        json.loads(subprocess.check_output(["node", script, uri, json.dumps(extra)], env=env, timeout=120))
        for uri, extra in [("db://pennon", options), (tmp_path / "local", {})]
    )
    assert len(theirs) == 8
    assert ours == nearly(theirs)
