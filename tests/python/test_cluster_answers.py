"""Through each node of a cluster, every kind of request gets the answer that a lone node gives."""

import itertools

import pyarrow as pa
import pytest

import documents
import pennon
from documents import INDEXES, SCHEMA, rows, vector
from lancedb_tables import QUERY, counts, everything, nearly, plain, upsert
from lancedb_tables import rows as lancedb_rows
from pennon import Delete, Patch, Upsert
from stock_clients import connect_lancedb

# So of three nodes one leads the table, one has a shard besides, and one has none.
SHARDS = 2


def texts(keys, version=0):
    """Words of all frequencies in texts of all lengths, so that scores rest on the whole table and never tie."""
    words = [" ".join(f"w{at * at % (key % 13 + 2)}" for at in range(key + 1)) for key in keys]
    return rows(keys, version).set_column(2, "text", [words])


def by_id(found):
    return found.sort_by("id")


def outcome(done):
    return done.applied, done.skipped, done.duplicates, done.deleted, done.keys and by_id(done.keys)


def refusal(call):
    with pytest.raises(pennon.Error) as raised:
        call()
    return type(raised.value), str(raised.value)


def reads(docs, **options):
    """`docs` gives the table on the next node each time."""
    query = vector(1000)
    yield docs().get([70, 3, 999, 41, 3], **options)
    yield by_id(docs().scan("version > 0 OR id < $id", ["id", "text"], params={"id": 30}, **options))
    yield len(docs().scan(limit=33, **options)), docs().count(**options), docs().count("version = 1", **options)
    yield docs().search(text="w0 w3 w9", columns=["id"], **options)
    yield docs().search(text='"w1 w4" w2', all_words=True, where="id > 20", offset=2, limit=5, **options)
    yield docs().search(vector=query, ef=200, limit=15, columns=["id"], **options)
    yield docs().search(vector=query, exact=True, where="version = 1", max_distance=1.0, offset=1, **options)
    yield by_id(docs().search(vector=query, text="w3", ef=200, limit=200, columns=["id"], **options))


def grpc_script(node, placed):
    """`node` gives the next one each time, and `placed` waits until a table is spread."""

    def db():
        return node().db

    def docs():
        return db().open_table("docs")

    placed(db().create_table("docs", SCHEMA, key="id", shards=SHARDS, indexes=INDEXES, feed=60))
    yield outcome(docs().upsert(texts(range(100)), producer="job", number=1))
    yield outcome(docs().upsert(texts(range(100)), producer="job", number=1)), docs().last_applied("job")
    docs().compact()
    changes = [Upsert(texts(range(60, 120), 1)), Delete(range(0, 100, 9)), Patch({"id": [1, 9], "version": [5, 5]})]
    yield outcome(docs().write_stream(changes, return_keys=True))
    docs().flush()
    yield outcome(docs().upsert(texts(range(115, 130), 2), if_absent=True))
    yield outcome(docs().replace(texts([11, 12], 3), "id >= 10 AND id < 20"))
    yield outcome(docs().delete(where="id % 10 = 7"))
    yield from reads(docs)
    table = docs()
    fed = pa.concat_tables(batch.rows for batch in table.changes(*docs().cursors(), columns=["version"]))
    yield fed.sort_by([("id", "ascending"), ("_order", "ascending")]).drop_columns("_order")
    yield refusal(lambda: docs().upsert({"id": [200, 201, None]})), refusal(lambda: docs().count("nothing = 1"))

    docs().tag("before")
    docs().add_columns({"stars": pa.int32()})
    docs().add_columns({"twice": "id * 2"})
    docs().rename_columns({"twice": "doubled"})
    yield docs().backfill("stars", {"id": range(50), "stars": range(50)})["filled"]
    docs().create_index("stars", pennon.BTree())
    placed(docs())
    docs().add_columns(pennon.blob_field("file"))
    uploaded = docs().upload_blob(b"uploaded" * 1000)
    yield outcome(docs().patch([{"id": 1, "file": b"inline"}, *({"id": key, "file": uploaded} for key in range(2, 6))]))
    yield [docs().read_blob(blob, 2, 9) for blob in docs().get(range(1, 6))["file"]]
    docs().drop_columns("file")
    placed(docs())
    yield docs().schema.names, docs().index_names, list(docs().tags()), docs().count("stars > 20 AND doubled < 90")
    yield from reads(docs, at="before")
    docs().restore("before")
    placed(docs())
    yield from reads(docs)
    docs().optimize()
    yield (
        docs().verify()["problems"],
        docs().status()["rows"],
        db().list_tables(),
        db().describe_table("docs")["external"],
    )

    yield refusal(lambda: documents.create(db()))
    db().drop_table("docs")
    yield refusal(docs), refusal(table.count), db().list_tables()
    placed(db().create_table("docs", pa.schema({"id": pa.string()}), key="id", shards=2))
    docs().upsert([{"id": "new"}])
    yield docs().scan()


def lancedb_script(node, placed):
    def table():
        return connect_lancedb(node()).open_table("t")

    indexes = {"text": pennon.Text(), "n": pennon.BTree()}
    placed(node().db.create_table("t", lancedb_rows([]).schema, key="id", shards=SHARDS, indexes=indexes))
    table().add(lancedb_rows(range(30)))
    yield upsert(table(), lancedb_rows(range(20, 40), "newer"))
    yield counts(table().merge_insert("id").when_not_matched_by_source_delete("n = 3").execute(lancedb_rows([3])))
    yield table().update("id < 10", values_sql={"n": "n + 100"}).rows_updated
    table().delete("n = 5")
    yield table().count_rows(), table().count_rows("n > 50"), everything(table())
    yield table().search(QUERY).where("n < 50").limit(7).to_arrow()
    yield table().search("fox amber", query_type="fts").limit(7).to_arrow()
    table().add_columns({"next": "id + 1"})
    yield everything(table()), list(connect_lancedb(node()).list_tables().tables)
    connect_lancedb(node()).drop_table("t")
    connect_lancedb(node()).create_table("t", lancedb_rows([1]))
    yield everything(table())


@pytest.mark.parametrize("script", [grpc_script, lancedb_script])
def test_every_node_answers_as_a_lone_one_does(node, cluster, script):
    expected = nearly(list(script(lambda: node, lambda _: None)))
    for first in range(len(cluster.nodes)):
        turns = itertools.islice(itertools.cycle(cluster.nodes), first, None)
        try:
            for step, answer in enumerate(script(turns.__next__, cluster.spread)):
                assert plain(answer) == expected[step], f"step {step}, starting at node {first}"
        finally:
            for name in cluster.nodes[0].db.list_tables():
                cluster.nodes[0].db.drop_table(name)
