"""Namespaces, and the modes of create."""

import re

import lance
import pyarrow as pa
import pytest

import pennon
from life_cycle import create, data_files, held, rows


def test_tables_of_one_name_in_two_namespaces_are_apart(start_node, store):
    node = start_node(store=store)
    db = node.db
    with pytest.raises(pennon.NotFound, match="no namespace 'team'"):
        create(db, "team/docs")
    with pytest.raises(pennon.NotFound, match="no namespace 'team'"):
        db.create_namespace("team/search")
    db.create_namespace("team", {"owner": "ana"})
    db.create_namespace("team/search")
    for name in ["docs", "team/docs", "team/search/docs"]:
        create(db, name, [1], name)
    node.restart()

    assert db.list_tables() == ["docs", "team/docs", "team/search/docs"]
    assert [held(db.open_table(name)) for name in db.list_tables()] == [[(1, name)] for name in db.list_tables()]
    assert db.describe_namespace("team") == {
        "namespace": "team",
        "properties": {"owner": "ana"},
        "namespaces": ["team/search"],
        "tables": ["team/docs"],
    }
    assert db.describe_table("team/docs")["location"] == store.table("team/docs")


def test_a_namespace_goes_only_when_empty_or_by_cascade(db, folder, tmp_path):
    db.create_namespace("team", {"owner": "ana"})
    db.create_namespace("team/search")
    create(db, "team/search/own").compact()
    create(db, "team/outside", location=tmp_path / "outside")
    with pytest.raises(pennon.AlreadyExists):
        db.create_namespace("team")
    db.create_namespace("team", {"owner": "bo"}, mode="exist_ok")
    for call in [lambda: db.drop_namespace("team"), lambda: db.create_namespace("team", mode="overwrite")]:
        with pytest.raises(pennon.InvalidInput, match="not empty"):
            call()
    assert db.describe_namespace("team")["properties"] == {"owner": "ana"}

    db.drop_namespace("team", cascade=True)
    assert db.list_tables() == db.describe_namespace()["namespaces"] == []
    assert not data_files(folder / "team/search/own.lance")
    assert held(lance.dataset(tmp_path / "outside")) == [(1, "old"), (2, "old")]


def test_the_modes_of_create(node):
    db = node.db
    create(db, "docs", properties={"owner": "ana"})
    with pytest.raises(pennon.AlreadyExists):
        create(db, "docs")
    assert held(create(db, "docs", [3], "new", mode="exist_ok")) == [(1, "old"), (2, "old")]
    with pytest.raises(pennon.AlreadyExists, match="with the key"):
        db.create_table("docs", rows([]).schema.set(1, pa.field("text", pa.string())), "text", mode="exist_ok")
    with pytest.raises(pennon.InvalidInput, match="no column 'idd'"):
        db.create_table("docs", rows([1]).schema, key="idd", mode="overwrite")
    assert db.open_table("docs").count() == 2
    assert db.describe_table("docs")["properties"] == {"owner": "ana"}

    create(db, "docs", [3], "new", mode="overwrite")
    node.restart()
    assert held(db.open_table("docs")) == [(3, "new")]
    assert db.describe_table("docs")["properties"] == {}


def test_an_overwrite_with_rows_that_are_refused_loses_nothing(db):
    schema = pa.schema([("id", pa.int64()), ("lsn", pa.int64()), pennon.blob_field("file")])
    docs = db.create_table("docs", schema, key="id", rows=[{"id": 1, "lsn": 1, "file": b"only copy"}])
    for bad, reason in [
        ([{"id": 2, "lsn": 1}, {"id": "two", "lsn": 1}], "not a value of type"),
        ([{"id": 2, "lsn": 1}, {"id": None, "lsn": 1}], "null"),
        ([{"id": 2, "lsn": None}], "sequence cannot be null"),
        (docs.scan(), "a new table has no stored blobs"),
    ]:
        with pytest.raises(pennon.InvalidInput, match=reason):
            db.create_table("docs", schema, key="id", sequence="lsn", rows=bad, mode="overwrite")
        assert docs.read_blob(docs.get(1)["file"][0]) == b"only copy"

    once = iter([{"id": 2, "file": b"new"}])
    docs = db.create_table("docs", schema, key="id", rows=once, mode="overwrite")
    assert [docs.read_blob(file) for file in docs.scan()["file"]] == [b"new"]


def test_the_command_line_has_the_life_cycle(cli, tmp_path):
    location = str(tmp_path / "outside")
    cli.run("namespace", "create", "team", "--property", "owner=ana")
    cli.load("team/docs", rows([1]), "--key", "id", "--location", location)
    cli.load("team/docs", rows([2]), "--key", "id", "--mode", "exist-ok")
    assert cli.run("locate", "team/docs")[0] == f"{location}\n"
    cli.run("deregister", "team/docs")
    cli.run("register", "team/again", location)
    assert sorted(cli.ids("scan", "team/again")) == [1, 2]
    assert re.fullmatch(r"team/\s+owner = ana\s+team/again\s+", cli.run("namespace", "show", "team")[0])
    cli.run("namespace", "drop", "team", "--cascade", "--yes")
    assert cli.json("namespace", "show")[0]["namespaces"] == []
