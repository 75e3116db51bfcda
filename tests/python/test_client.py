"""The Python client's tables, reads and jobs, against a real node."""

import datetime as dt
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import documents
import pennon
from documents import SCHEMA, ids, row, rows, vector, word


@pytest.fixture
def docs(db):
    table = documents.create(db, shards=2)
    table.upsert(rows(range(100)))
    return table


def cosine_order(query, keys):
    distances = {key: 1 - vector(key) @ query / np.linalg.norm(vector(key)) / np.linalg.norm(query) for key in keys}
    return dict(sorted(distances.items(), key=lambda item: item[1]))


def test_tables_are_created_listed_opened_and_dropped(db):
    indexes = {"vector": pennon.Vector("dot"), "text": pennon.Text(stem=False), "version": pennon.BTree()}
    db.create_table("b", SCHEMA, key="id", shards=3, indexes=indexes).upsert([row(1)])
    documents.create(db, name="a")
    assert db.list_tables() == ["a", "b"]
    with pytest.raises(pennon.AlreadyExists, match="b"):
        documents.create(db, name="b")

    table = db.open_table("b")
    assert (table.name, table.key, table.shards, table.schema.types) == ("b", ["id"], 3, SCHEMA.types)
    opened = dict(table.indexes)
    assert (opened["vector"], opened["text"].stem, opened["version"]) == (pennon.Vector("dot"), False, pennon.BTree())

    db.drop_table("b")
    assert db.list_tables() == ["a"]
    with pytest.raises(pennon.NotFound):
        table.count()
    assert documents.create(db, name="b").count() == 0


def test_connect_takes_its_default_from_the_environment(node, docs, monkeypatch):
    monkeypatch.setenv("PENNON_SERVER", node.address)
    with pennon.connect() as db:
        assert db.list_tables() == ["docs"]


def test_a_proxy_is_not_used_for_loopback(node, docs, minio, monkeypatch):
    monkeypatch.setenv("grpc_proxy", minio.new_store().env["AWS_ENDPOINT"])
    monkeypatch.setenv("no_grpc_proxy", "")
    with pennon.connect(node.address) as db:
        assert db.list_tables(timeout=30) == ["docs"]


def test_a_stopped_node_is_unavailable_and_named(node, docs):
    node.kill()
    for call in [docs.count, docs.scan, docs.scan_batches, docs.flush, lambda: docs.upsert([row(1)])]:
        with pytest.raises(pennon.Unavailable, match=node.address):
            call()


def test_a_call_ends_at_its_timeout(node, docs):
    with node.paused():
        for call in [docs.count, docs.scan, docs.scan_batches, docs.flush, docs.status]:
            with pytest.raises(pennon.Timeout):
                call(timeout=0.05)
        with pytest.raises(pennon.Timeout):
            docs.upsert([row(1)], timeout=0.05)
    assert docs.count() == 100


def test_get_keeps_the_order_asked_and_leaves_out_missing_keys(docs):
    assert docs.get([7, 500, 3, 99]).to_pylist() == [row(7), row(3), row(99)]
    assert docs.get([3], columns=["text", "id"]).column_names == ["text", "id"]
    assert docs.get([3], columns="text").column_names == ["text"]
    assert docs.get([]).schema.names == SCHEMA.names
    assert len(docs.get([])) == len(docs.get([500])) == 0


def test_keys_come_as_values_tuples_or_a_table(docs):
    for keys in [(5, 2), np.array([5, 2]), pa.array([5, 2]), [(5,), (2,)], pa.table({"id": [5, 2]}), iter([5, 2])]:
        assert ids(docs.get(keys)) == [5, 2]
    assert ids(docs.get([{"id": 5}])) == ids(docs.get(5)) == [5]
    with pytest.raises(pennon.InvalidInput, match="'id'"):
        docs.delete([5.5])


def test_composite_keys_are_tuples_and_a_string_is_one_key(db):
    schema = pa.schema({"chunk": pa.int8(), "source": pa.string()})
    chunks = db.create_table("chunks", schema, key=["source", "chunk"])
    chunks.upsert({"source": ["ab", "ab", "c"], "chunk": [0, 1, 0]})
    chunks.delete(("ab", 0))
    assert chunks.get([("c", 0), ("ab", 0), ("ab", 1)]).to_pydict() == {"chunk": [0, 1], "source": ["c", "ab"]}
    with pytest.raises(pennon.InvalidInput, match=r"\(source, chunk\)"):
        chunks.get(["ab"])

    files = db.create_table("files", schema, key="source")
    files.upsert({"source": ["ab", "a", "b"], "chunk": [0, 1, 2]})
    with pytest.raises(pennon.InvalidInput, match="a key or a filter"):
        files.delete("chunk = 0")
    files.delete(["ab"])
    assert sorted(files.scan()["source"].to_pylist()) == ["a", "b"]


def test_rows_are_sharded_by_a_key_column_and_no_other(db):
    schema = pa.schema({"chunk": pa.int8(), "source": pa.string(), "region": pa.string()})
    key = ["chunk", "source"]
    with pytest.raises(pennon.InvalidInput, match="region"):
        db.create_table("chunks", schema, key=key, shards=4, shard_by="region")
    db.create_table("chunks", schema, key=key, shards=4, shard_by="source")
    chunks = db.open_table("chunks")
    chunks.upsert({"chunk": range(40), "source": ["a.pdf"] * 40})
    assert chunks.shard_by == "source"
    assert sorted(shard["memtable_rows"] for shard in chunks.status()["shards"]) == [0, 0, 0, 40]


def test_the_latest_write_wins_in_every_read(docs):
    assert docs.upsert(pa.concat_tables([rows(range(50), 1), rows(range(10), 2)])).rows == 60
    docs.delete([*range(40, 60), 1000])
    documents.assert_holds(docs, {key: (key < 10) + (key < 50) for key in range(100) if not 40 <= key < 60})
    assert len(docs.search(text=f"{word(5, 0)} {word(5, 1)} {word(45, 1)}")) == 0


def test_scan_and_count_take_filters_with_parameters(docs):
    hostile = "x' OR '1' = '1"
    docs.upsert([row(7) | {"text": hostile}])
    assert ids(docs.scan("text = $text", params={"text": hostile})) == [7]
    assert docs.count("id >= $low AND id < $high", params={"low": 10, "high": 25}) == 15
    assert docs.scan(columns=["id"], limit=7).shape == (7, 1)
    assert len(docs.scan(limit=0)) == 0


def test_vector_search_ranks_pages_and_bounds_distances(docs):
    query = vector(1000)
    best = cosine_order(query, range(100))
    keys, distances = list(best), list(best.values())
    for form in [query, query.tolist(), query.astype(float), query[None], pa.array(query), np.repeat(query, 2)[::2]]:
        assert ids(docs.search(vector=form, exact=True)) == keys[:10]
    found = docs.search(vector=query, limit=5, offset=3, ef=200, columns=["id"])
    assert found.to_pydict() == {"id": keys[3:8], "_distance": pytest.approx(distances[3:8], abs=1e-5)}
    low, high = np.mean(distances[1:3]), np.mean(distances[5:7])
    assert ids(docs.search(vector=query, min_distance=low, max_distance=high)) == keys[2:6]
    assert ids(docs.search(vector=query, where="id < 4")) == list(cosine_order(query, range(4)))


def test_text_search_takes_any_word_all_words_or_a_phrase(docs):
    assert sorted(ids(docs.search(text=f"{word(1)} {word(2)}"))) == [1, 2]
    assert ids(docs.search(text=f"fox {word(2)}", all_words=True, text_columns="text")) == [2]
    assert len(docs.search(text='"brown fox"', limit=200)) == 100
    assert len(docs.search(text='"fox brown"')) == 0
    found = docs.search(text=word(1), columns=["id"])
    assert found.to_pydict() == {"id": [1], "_score": [pytest.approx(math.log(1 + 99.5 / 1.5), rel=0.01)]}


def test_hybrid_search_puts_first_what_both_halves_find(docs):
    found = docs.search(vector=vector(9), text=word(9), columns=["id"])
    assert (ids(found)[0], len(found)) == (9, 10)
    assert "_relevance_score" in found.column_names


def test_explain_returns_the_steps_and_their_indexes(docs):
    explained = [
        docs.scan("version = 1", explain=True),
        docs.count("version = 1", explain=True),
        docs.search(text="fox", explain=True),
    ]
    for steps, index in zip(explained, ["version_idx", "version_idx", "text_idx"], strict=True):
        assert steps.column_names == ["segment", "operation", "index", "rows_in", "rows_out", "seconds"]
        assert index in steps["index"].to_pylist()


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({}, "vector"),
        ({"text": "fox", "limit": -1}, "limit"),
        ({"text": "fox", "ef": 10}, "ef"),
        ({"text": "fox", "params": {"a": 1}}, "where"),
        ({"text": "fox", "columns": ["txet"]}, "'text'"),
        ({"vector": "fox"}, "vector"),
        ({"vector": np.ones((2, 8))}, "shape"),
        ({"vector": [1.0, 2.0]}, "16"),
    ],
)
def test_a_bad_search_names_what_to_fix(docs, arguments, named):
    with pytest.raises(pennon.InvalidInput, match=named):
        docs.search(**arguments)


@pytest.fixture
def large(db):
    """A table that is far larger than the buffers between a node and its reader."""
    table = db.create_table("large", pa.schema({"id": pa.int64(), "blob": pa.binary()}), key="id")
    table.upsert_stream({"id": range(at, at + 40), "blob": [bytes(100_000)] * 40} for at in range(0, 1000, 40))
    return table


def test_a_streamed_scan_reads_one_snapshot(large):
    with large.scan_batches() as reader:
        assert isinstance(reader, pa.RecordBatchReader)
        first = reader.read_next_batch()
        large.delete(range(1000))
        assert sorted(ids(first) + ids(reader.read_all())) == list(range(1000))


def test_a_streamed_scan_that_is_cut_off_or_closed_never_looks_complete(node, large):
    with large.scan_batches() as closed:
        closed.read_next_batch()
    with pytest.raises(ValueError, match="closed"):
        closed.read_all()

    reader = large.scan_batches()
    node.kill()
    for _ in range(2):
        with pytest.raises(pennon.Unavailable):
            reader.read_all()


def test_jobs_report_progress_and_what_they_did(db, docs):
    heard = []
    report = docs.flush(progress=lambda stage, so_far: heard.append(so_far))
    assert (report["rows_flushed"], heard[-1]) == (100, report)
    assert docs.flush()["rows_flushed"] == 0
    docs.compact()
    assert docs.optimize(older_than=dt.timedelta(0))["versions_removed"] > 0
    verified = docs.verify()
    assert verified["problems"] == []
    assert verified["bytes_checked"] > 0

    status = docs.status(disk=True)
    assert (status["rows"], status["base_rows"], len(status["shards"])) == (100, 100, 2)
    assert status["disk_bytes"]["data"] > 0
    assert [table["table"] for table in db.status()["tables"]] == ["docs"]
    documents.assert_holds(docs, dict.fromkeys(range(100), 0))


def test_threads_share_a_table(docs):
    def write_and_read(key):
        docs.upsert([row(key, 1)])
        return docs.get([key]).to_pylist()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(write_and_read, range(200))) == [[row(key, 1)] for key in range(200)]


def test_every_row_is_found_at_once_without_a_flush(db):
    docs = documents.create(db)
    for key in range(1000):
        docs.upsert([row(key)])
        assert ids(docs.search(text=word(key), columns=["id"])) == [key]


def test_the_manual_s_first_example_runs(node, capsys):
    manual = (Path(__file__).parents[2] / "docs/python.md").read_text()
    example = manual.split("```python")[1].split("```")[0]
    exec(example.replace("127.0.0.1:7433", node.address), {})
    assert 'id: [["a","b"]]' in capsys.readouterr().out
