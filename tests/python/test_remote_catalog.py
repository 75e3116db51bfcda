"""A node that takes its names and locations from another catalog."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import lance
import pytest

import pennon
from harness import Store
from life_cycle import ADMIN, KEYS, create, data_files, held, rows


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
