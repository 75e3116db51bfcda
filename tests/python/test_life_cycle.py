"""Namespaces, the modes of create, tables outside the store, and a remote catalog."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import lance
import pyarrow as pa
import pytest

import pennon
from harness import Store

ADMIN, TEAM, READER = "admin-key-0123456789", "team-key-0123456789", "reader-key-0123456789"
KEYS = {"PENNON_KEYS": f"{ADMIN} admin\n{TEAM} admin:team/*\n{READER} read"}


def rows(ids, text="old"):
    return pa.table({"id": pa.array(ids, pa.int64()), "text": [text] * len(ids)})


def create(db, name, ids=(1, 2), text="old", **options):
    return db.create_table(name, rows=rows(ids, text), key="id", **options)


def held(table):
    found = table.to_table() if isinstance(table, lance.LanceDataset) else table.scan()
    return sorted(zip(found["id"].to_pylist(), found["text"].to_pylist(), strict=True))


def data_files(location):
    return list(Path(location).glob("data/*"))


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


def test_an_external_table_keeps_its_rows_until_it_is_purged(node, tmp_path):
    db, location = node.db, tmp_path / "elsewhere/docs"
    create(db, "docs", location=location)
    node.restart()
    assert db.list_tables() == ["docs"]
    assert db.describe_table("docs")["external"]
    db.drop_table("docs")
    assert held(lance.dataset(location)) == [(1, "old"), (2, "old")]
    with pytest.raises(pennon.AlreadyExists):
        create(db, "docs", location=location)

    db.register_table("again", location).upsert(rows([2], "new"))
    assert held(db.open_table("again")) == [(1, "old"), (2, "new")]
    assert db.drop_table("again", purge=True)["bytes_removed"] > 0
    assert not data_files(location)
    assert held(create(db, "docs", [3], location=location)) == [(3, "old")]


def test_a_dataset_is_registered_in_place_and_deregistered(node, tmp_path):
    db, first, second = node.db, tmp_path / "first.lance", tmp_path / "second.lance"
    lance.write_dataset(rows([1, 1]), first)
    lance.write_dataset(rows([7]), second)
    with pytest.raises(pennon.InvalidInput, match="repeat a key"):
        db.register_table("docs", first, key="id")
    with pytest.raises(pennon.InvalidInput, match="no Lance table"):
        db.register_table("docs", tmp_path / "nothing.lance")
    assert db.describe_namespace()["tables"] == []

    db.register_table("docs", first, key="id", repeated_keys="keep_last").upsert(rows([2], "new"))
    with pytest.raises(pennon.AlreadyExists):
        db.register_table("docs", second, key="id")
    assert held(db.register_table("docs", second, key="id", mode="overwrite")) == [(7, "old")]
    assert held(lance.dataset(first)) == [(1, "old"), (2, "new")]
    assert db.deregister_table("docs")["location"] == str(second)
    assert db.list_tables() == []
    assert held(lance.dataset(second)) == [(7, "old")]


def test_a_table_registered_under_a_new_name_loses_its_old_one(node):
    db = node.db
    create(db, "old")
    with pytest.raises(pennon.AlreadyExists, match="location of table 'old'"):
        db.register_table("new", "old.lance")
    db.register_table("new", db.deregister_table("old")["location"]).upsert(rows([3]))
    node.restart()
    assert db.list_tables() == db.describe_namespace()["tables"] == ["new"]
    with pytest.raises(pennon.NotFound):
        db.open_table("old", key="id")
    with pytest.raises(pennon.AlreadyExists, match="location of table 'new'"):
        create(db, "old", mode="overwrite")
    assert db.open_table("new").count() == 3


def test_a_location_whose_purge_would_take_other_files_is_refused(db, folder, tmp_path):
    create(db, "docs")
    create(db, "outside", location=tmp_path / "outside")
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/cat.jpg").write_text("cat")
    (tmp_path / "link").symlink_to(tmp_path / "outside")
    for location, reason in [
        (tmp_path / "photos", "holds other files"),
        (folder, "holds the node's store"),
        (folder / "docs.lance/inner.lance", "inside the table"),
        (tmp_path / "outside/inner", "inside the table"),
        (tmp_path / "link", "location of table 'outside'"),
        (folder / ".catalog/new", "NAME.lance"),
    ]:
        with pytest.raises((pennon.InvalidInput, pennon.AlreadyExists), match=reason):
            create(db, "new", location=location)
    assert db.list_tables() == ["docs", "outside"]


def test_a_purge_never_takes_a_table_that_lies_inside_the_folder(db, tmp_path):
    for early in ["first", "second"]:
        lance.write_dataset(rows([1]), tmp_path / early)
    lance.write_dataset(rows([7]), tmp_path / "first/inner.lance")
    with pytest.raises(pennon.InvalidInput, match="holds another table.*inner.lance"):
        db.register_table("outer", tmp_path / "first")

    lance.dataset(tmp_path / "second").create_branch("draft")
    outer = db.register_table("outer", tmp_path / "second", key="id")
    inner = lance.write_dataset(rows([7]), tmp_path / "second/data/later")
    for purge in [
        lambda: db.drop_table("outer", purge=True),
        lambda: create(db, "outer", location=tmp_path / "second", mode="overwrite"),
    ]:
        with pytest.raises(pennon.InvalidInput, match="holds another table.*data/later"):
            purge()
    outer.upsert(rows([2]))
    assert (outer.count(), held(lance.dataset(inner.uri))) == (2, [(7, "old")])


def test_files_that_a_drop_kept_at_home_come_back_under_no_create(node, folder):
    db, home = node.db, folder / "docs.lance"
    create(db, "docs", location=home)
    db.drop_table("docs")
    for mode in ["create", "exist_ok", "overwrite"]:
        with pytest.raises(pennon.AlreadyExists, match="kept its files"):
            create(db, "docs", [3], location=home, mode=mode)
        assert db.describe_namespace()["tables"] == []

    create(db, "docs", [4], location=folder.parent / "elsewhere")
    with pytest.raises(pennon.AlreadyExists, match="kept its files"):
        create(db, "docs", [3], mode="overwrite")
    assert held(db.open_table("docs")) == [(4, "old")]
    assert held(lance.dataset(home)) == [(1, "old"), (2, "old")]


def test_a_damaged_entry_is_not_believed(node, folder, tmp_path):
    create(node.db, "docs", location=tmp_path / "docs1")
    entry = folder / ".catalog/tables/docs"
    entry.write_text(entry.read_text().replace("docs1", "docs2"))
    node.restart()
    with pytest.raises(pennon.Error, match=r"\.catalog/tables/docs is damaged"):
        node.db.drop_table("docs", purge=True)


def test_a_secret_reaches_the_bucket_and_neither_the_store_nor_a_reader(start_node, minio, folder):
    bucket = minio.new_store()
    options, secret = bucket.storage_options, bucket.env["AWS_SECRET_ACCESS_KEY"]
    node = start_node(env={"PENNON_SECRET_ID": options["aws_access_key_id"], "PENNON_SECRET_KEY": secret})
    named = options | {"aws_access_key_id": "env:PENNON_SECRET_ID", "aws_secret_access_key": "env:PENNON_SECRET_KEY"}
    for refused, reason in [
        (options, "may be a secret"),
        (named | {"aws_secret_access_key": "env:PATH"}, "starts with"),
    ]:
        with pytest.raises(pennon.InvalidInput, match=reason) as error:
            create(node.db, "docs", location=bucket.table("docs"), storage_options=refused)
        assert secret not in str(error.value)

    create(node.db, "docs", location=bucket.table("docs"), storage_options=named)
    node.restart()
    assert set(node.db.describe_table("docs")["storage_options"]) == {"aws_endpoint", "aws_region", "aws_allow_http"}
    assert not any(secret.encode() in path.read_bytes() for path in folder.rglob("*") if path.is_file())
    node.db.drop_table("docs")
    assert held(lance.dataset(bucket.table("docs"), storage_options=options)) == [(1, "old"), (2, "old")]


def test_only_an_admin_of_every_table_names_a_location(start_node, tmp_path, monkeypatch):
    monkeypatch.setenv("PENNON_API_KEY", ADMIN)
    node = start_node(env=KEYS)
    node.db.create_namespace("other")
    lance.write_dataset(rows([1]), tmp_path / "theirs")
    with pennon.connect(node.address, api_key=TEAM) as team, pennon.connect(node.address, api_key=READER) as reader:
        team.create_namespace("team")
        create(team, "team/docs")
        for call in [
            lambda: create(team, "team/new", location=tmp_path / "new"),
            lambda: create(team, "team/new", properties={"location": str(tmp_path / "new")}),
            lambda: team.register_table("team/new", tmp_path / "theirs"),
            lambda: team.drop_namespace("other"),
            lambda: team.describe_namespace("other"),
            lambda: reader.create_namespace("mine"),
            lambda: reader.deregister_table("team/docs"),
        ]:
            with pytest.raises(pennon.Denied):
                call()
        assert team.describe_namespace()["namespaces"] == ["team"]
        assert reader.describe_namespace()["namespaces"] == ["other", "team"]


def test_a_node_takes_its_locations_from_another_catalog(start_node, tmp_path, monkeypatch):
    monkeypatch.setenv("PENNON_API_KEY", ADMIN)
    keeper = start_node(store=Store(str(tmp_path / "keeper")), env=KEYS)
    node = start_node("--catalog", f"http://{keeper.address}", env={"PENNON_CATALOG_KEY": ADMIN})
    db = node.db
    db.create_namespace("team", {"owner": "ana"})
    create(db, "team/docs")
    lance.write_dataset(rows([7]), tmp_path / "stock")
    db.register_table("team/stock", tmp_path / "stock", key="id")
    keeper.restart()
    db.open_table("team/docs").upsert(rows([2], "new"))
    node.restart()

    location = keeper.store.table("team/docs")
    assert db.describe_table("team/docs")["location"] == keeper.db.describe_table("team/docs")["location"] == location
    assert db.describe_namespace("team") == keeper.db.describe_namespace("team")
    assert (db.list_tables(), keeper.db.list_tables()) == (["team/docs", "team/stock"], [])
    assert held(db.open_table("team/docs")) == [(1, "old"), (2, "new")]
    with pytest.raises(pennon.NotFound):
        db.open_table("team/none")

    db.drop_namespace("team", cascade=True)
    assert keeper.db.describe_namespace()["namespaces"] == db.list_tables() == []
    assert not data_files(location)
    assert held(lance.dataset(tmp_path / "stock")) == [(7, "old")]


@pytest.fixture
def careless_catalog():
    """A catalog that checks nothing: its address, the location that it gives each name, and the names that it has."""
    locations, names = {}, set()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            name, action = self.path.split("/")[-2:]
            {"declare": names.add, "deregister": names.discard}.get(action, str)(name)
            is_missing = action == "describe" and name not in names
            self.send_response(404 if is_missing else 200)
            self.end_headers()
            self.wfile.write(json.dumps({"error": "none"} if is_missing else {"location": locations[name]}).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}", locations, names
        server.shutdown()


def test_a_catalog_s_locations_are_checked_as_an_admin_s_are(start_node, careless_catalog, folder, tmp_path):
    address, locations, names = careless_catalog
    db = start_node("--catalog", address).db
    locations["docs"] = f"file://{tmp_path}/docs/"
    docs = create(db, "docs")
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/cat.jpg").write_text("cat")
    for location, reason in [
        (tmp_path / "photos", "holds other files"),
        (tmp_path / "docs/inner", "inside the table"),
        (tmp_path / "docs", "location of table 'docs'"),
        (folder, "holds the node's store"),
    ]:
        locations["new"] = locations["declared"] = str(location)
        names.add("declared")
        for name in ["new", "declared"]:
            with pytest.raises((pennon.InvalidInput, pennon.AlreadyExists), match=f"{reason}|already exists"):
                create(db, name)
        assert names == {"docs", "declared"}

    locations["declared"] = str(tmp_path / "docs")
    for call in [lambda: db.open_table("declared", key="id"), lambda: db.drop_table("declared", purge=True)]:
        with pytest.raises(pennon.AlreadyExists, match="location of table 'docs'"):
            call()
    docs.upsert(rows([3]))
    assert docs.count() == 3


def test_open_tables_outlast_their_catalog(start_node, tmp_path):
    keeper = start_node(store=Store(str(tmp_path / "keeper")))
    node = start_node("--catalog", f"http://{keeper.address}")
    docs = create(node.db, "docs")
    keeper.kill()
    docs.upsert(rows([3]))
    assert docs.count() == 3
    with pytest.raises(pennon.Unavailable, match="the catalog does not answer"):
        create(node.db, "new")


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
