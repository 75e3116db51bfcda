"""The client among Python's data libraries: inferred schemas, large batches, Arrow streams and a local node."""

import datetime as dt
import json
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import documents
import pennon
from documents import rows

COLUMNS = {
    "id": ["007", "b"],
    "stars": [None, 4.5],
    "tags": [[], ["x"]],
    "place": [[51.123456789, 0.1], [1.0, 2.0]],
    "unindexed": [[0.5] * 8] * 2,
    "vector": [[1, 0], [0, 1]],
}
FORMS = {
    "columns": dict,
    "dicts": lambda columns: pa.table(columns).to_pylist(),
    "arrow": pa.table,
    "pandas": pd.DataFrame,
    "polars": pl.DataFrame,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_library_s_rows_give_the_same_table(db, form):
    table = db.create_table("t", rows=FORMS[form](COLUMNS), key="id", indexes={"vector": pennon.Vector()})
    vectors = [pa.list_(pa.float32(), 8), pa.list_(pa.float32(), 2)]
    assert table.schema.types == [pa.string(), pa.float64(), pa.list_(pa.string()), pa.list_(pa.float64()), *vectors]
    assert table.get(["007", "b"]).to_pydict() == COLUMNS
    assert table.upsert_stream([FORMS[form](COLUMNS)]).rows == 2


def test_short_vectors_are_known_by_the_names_that_the_command_line_knows(db, cli):
    names = ["vector", "TitleEmbedding", "text_emb", "vec2", "member_scores", "place"]
    row = {"id": 1, "vec_of_integers": [1, 2]} | dict.fromkeys(names, [0.5, 1.5])
    cli.run("create", "like", "--like", "-", "--key", "id", stdin=json.dumps(row).encode())
    types = db.create_table("inferred", rows=[row], key="id").schema.types
    assert types == db.open_table("like").schema.types
    assert types[2:] == [pa.list_(pa.float32(), 2)] * 4 + [pa.list_(pa.float64())] * 2


def test_a_structured_array_is_rows(db):
    records = np.array([(1, "a", [1, 2]), (2, "bc", [3, 4])], [("id", "i4"), ("name", "U2"), ("vector", "f4", 2)])
    table = db.create_table("t", rows=records, key="id")
    assert table.get(records["id"]).to_pydict() == {"id": [1, 2], "name": ["a", "bc"], "vector": [[1, 2], [3, 4]]}


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({}, "needs a schema"),
        ({"rows": []}, "no rows"),
        ({"schema": [{"id": 1}]}, "rows="),
        ({"rows": [{"id": 1, "note": None}]}, "'note'"),
        ({"rows": [{"id": 1}, {"id": "a"}]}, "'id'"),
        ({"rows": {"t": [dt.date(2024, 1, 1), dt.datetime(2024, 1, 1, 12)]}}, "'t'.*cut short"),
        ({"rows": {"t": [dt.datetime(2024, 1, 1), dt.datetime(2024, 1, 1, tzinfo=dt.timezone.utc)]}}, "'t'.*time zone"),
        ({"rows": {"t": [dt.datetime(2024, 1, 1), 5]}}, "'t'.*no unit"),
        ({"rows": {"v": [[1.0], [1.0, 2.0]]}, "indexes": {"v": pennon.Vector()}}, "'v'.*1 to 2"),
    ],
)
def test_rows_that_do_not_settle_a_schema_create_nothing(db, arguments, named):
    with pytest.raises(pennon.InvalidInput, match=named):
        db.create_table("t", **arguments)
    assert db.list_tables() == []


def test_an_inferred_decimal_has_room_for_larger_values(db):
    table = db.create_table("t", rows=[{"id": 1, "price": Decimal("1.50")}], key="id")
    table.upsert([{"id": 2, "price": Decimal("1234.25")}])
    assert table.get([1, 2])["price"].to_pylist() == [Decimal("1.50"), Decimal("1234.25")]


@pytest.mark.parametrize("row", [0, 77, 99])
@pytest.mark.parametrize(
    ("column", "value", "cause"),
    [("v", [1.0], "expected 2"), ("v", (1e300, 1.0), "out of range"), ("day", "2024-01-01", "is a string")],
)
def test_a_bad_value_is_named_by_its_row(db, row, column, value, cause):
    table = db.create_table("t", pa.schema({"v": pa.list_(pa.float32(), 2), "day": pa.date32()}))
    batch = [{"v": [1.0, 2.0], "day": None} for _ in range(100)]
    batch[row][column] = batch[-1][column] = value
    with pytest.raises(pennon.InvalidInput, match=f"column '{column}', row {row}: .*{cause}"):
        table.upsert(batch)


def test_a_column_may_have_several_indexes(db):
    indexes = {"text": [pennon.Text(), pennon.BTree()]}
    table = db.create_table("t", rows={"id": [1, 2], "text": ["red fox", "dog"]}, key="id", indexes=indexes)
    table.compact()
    assert [type(index) for _, index in table.indexes] == [pennon.Text, pennon.BTree]
    assert table.search(text="fox")["id"].to_pylist() == [1]
    assert any(table.scan("text = 'dog'", explain=True)["index"].to_pylist())
    assert db.create_table("copy", table.schema, indexes=table.indexes).indexes == table.indexes


def test_a_batch_past_the_size_of_a_request_is_split(db):
    table = db.create_table("t", pa.schema({"id": pa.int64(), "blob": pa.binary()}), key="id")
    assert table.upsert({"id": [*range(259), 0], "blob": [bytes(1 << 20)] * 259 + [b"last"]}).rows == 260
    assert (table.count(), table.get(0)["blob"].to_pylist()) == (259, [b"last"])


def test_duckdb_and_polars_query_a_table_or_a_scan(db):
    docs = documents.create(db)
    docs.upsert(rows(range(100)))
    assert duckdb.sql("SELECT sum(a.id) FROM docs a JOIN docs b USING (id)").fetchall() == [(4950,)]
    assert duckdb.from_arrow(docs.scan_batches("id < 10", ["id"])).sum("id").fetchall() == [(45,)]
    assert pl.DataFrame(docs)["id"].sum() == 4950
    assert pl.DataFrame(docs.scan_batches("id < 10"))["id"].sum() == 45


def test_a_local_node_keeps_its_folder_and_stops_when_closed(folder):
    with pennon.local(folder, memory="256MiB") as db:
        documents.create(db).upsert(rows(range(3)))
        assert db.status()["memory_limit_bytes"] == 256 << 20
        other = pennon.connect(db.address, api_key=db.api_key)
        assert other.list_tables() == ["docs"]
    with pytest.raises(pennon.Unavailable):
        other.list_tables()
    with pytest.raises(pennon.InvalidInput, match="closed"):
        db.list_tables()
    # The table alone keeps its node alive.
    assert pennon.local(folder).open_table("docs").count() == 3
    with pytest.raises(pennon.Unavailable, match="lots"):
        pennon.local(memory="lots")


def test_a_local_node_ends_with_a_python_that_is_killed(folder):
    script = f"import pennon; db = pennon.local({str(folder)!r}); print(db.address, db.api_key, flush=True); input()"
    package = Path(pennon.__file__).parents[1]
    with subprocess.Popen([sys.executable, "-c", script], stdin=-1, stdout=-1, text=True, cwd=package) as python:
        address, key = python.stdout.readline().split()
        db = pennon.connect(address, api_key=key)
        assert db.list_tables() == []
        python.kill()
    with pytest.raises(pennon.Unavailable):
        for _ in range(100_000):
            db.list_tables()


def test_a_key_never_shows_in_a_repr_or_an_error(node):
    db = pennon.connect(node.address, api_key="hunter2-hunter2-hunter2")
    assert "hunter2" not in repr(db) + repr(documents.create(db))
    for arguments in [{"api_key": "hunter2\n"}, {"api_key": "hunter2é"}, {"address": "me:hunter2@host:1"}]:
        with pytest.raises(pennon.InvalidInput) as raised:
            pennon.connect(**arguments)
        assert "hunter2" not in str(raised.value)
