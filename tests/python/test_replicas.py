"""`pennon serve --replica`, on stores that really refuse its writes."""

import os
import threading
from pathlib import Path

import lance
import pyarrow as pa
import pytest

import documents
import pennon
import wire
from cluster import Cluster
from command_line import DENIED, Cli
from harness import Store


@pytest.fixture
def start_replica(start_node, request):
    """Starts a replica that has the folder on a read-only mount, or the bucket under a read-only policy."""

    def start(store: Store, *arguments: str):
        if store.location.startswith("s3://"):
            return start_node(*arguments, store=request.getfixturevalue("minio").read_only(store))
        unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
        mount = ["sh", "-c", 'mount --bind "$0" "$0" && mount -o remount,bind,ro "$0" && exec "$@"', store.location]
        return start_node(*arguments, store=store, under=[*unshare, *mount])

    return start


def assert_follows(copy: pennon.Table, expected: dict[int, int]) -> None:
    assert copy.count(fresh=True) == len(expected)
    documents.assert_holds(copy, expected)


def test_those_stores_refuse_a_write(folder, minio, start_replica):
    with pytest.raises(AssertionError, match=r"(?s)cannot write to.*403"):
        start_replica(minio.new_store())
    replica = start_replica(Store(str(folder)), "--replica")
    with pytest.raises(OSError, match="Read-only file system"):
        Path(f"/proc/{replica.process.pid}/root{folder}/file").touch()


def test_a_replica_follows_with_no_right_to_write(store, start_node, start_replica):
    writer = start_node(store=store)
    docs = documents.create(writer.db, shards=2)
    docs.upsert(documents.rows(range(100)))
    replica = start_replica(store, "--replica")
    copy, expected = replica.db.open_table("docs"), dict.fromkeys(range(100), 0)
    documents.assert_holds(copy, expected)
    steps = [docs.flush, docs.compact, writer.restart, lambda: docs.reshard(3), lambda: docs.optimize(older_than=0)]
    for version, step in enumerate(steps, 1):
        docs.upsert(documents.rows(range(20 * version, 20 * version + 40), version))
        docs.delete([version])
        expected |= dict.fromkeys(range(20 * version, 20 * version + 40), version)
        del expected[version]
        step()
        docs.upsert(documents.rows([99], version))
        expected[99] = version
        assert_follows(copy, expected)

    docs.upsert(documents.rows([500]))
    wire.eventually(lambda: len(copy.get([500])) == 1)
    writer.kill()
    replica.restart()
    documents.assert_holds(copy, expected | {500: 0})
    assert replica.stop() == 0 and "WARN" not in replica.log.read_text()


def test_reads_under_writes_and_merges_never_fail_or_go_back(store, start_node, start_replica):
    docs = documents.create(start_node(store=store).db, shards=2)
    docs.upsert(documents.rows(range(40)))
    copy, acknowledged = start_replica(store, "--replica").db.open_table("docs"), [0]

    def write() -> None:
        for version in range(1, 17):
            docs.upsert(documents.rows(range(40), version))
            acknowledged[0] = version
            if version % 4 == 0:
                (docs.compact if version % 8 == 0 else docs.flush)()

    writing, seen = threading.Thread(target=write), dict.fromkeys(range(40), 0)
    writing.start()
    while set(seen.values()) != {16}:
        is_writing = writing.is_alive()
        for fresh in [False, False, True]:
            least = acknowledged[0] if fresh else 0
            now = documents.versions(copy.scan(fresh=fresh))
            assert all(now[key] >= max(seen[key], least) for key in seen) and len(set(now.values())) <= 2
            assert len(copy.search(text="fox", vector=documents.vector(1), limit=40)) == 40
            seen = now
        assert is_writing or set(seen.values()) == {16}
    writing.join()


def test_a_replica_follows_columns_restores_drops_and_new_tables(node, start_replica):
    replica = start_replica(node.store, "--replica").db
    docs = documents.create(node.db, shards=2)
    docs.upsert(documents.rows(range(10)))
    copy = replica.open_table("docs")
    docs.tag("ten")

    docs.add_columns({"double": "id * 2"})
    docs.upsert([documents.row(10) | {"double": -1}])
    assert copy.get([3, 10], ["double"], fresh=True)["double"].to_pylist() == [6, -1]
    assert (copy.get([3, 10], at="ten").to_pylist(), copy.tags()) == ([documents.row(3)], docs.tags())
    docs.restore("ten")
    docs.upsert(documents.rows([11]))
    assert_follows(copy, dict.fromkeys([*range(10), 11], 0))

    node.db.drop_table("docs")
    documents.create(node.db, shards=3).upsert(documents.rows([20]))
    assert_follows(copy, {20: 0})
    node.db.drop_table("docs")
    with pytest.raises(pennon.NotFound):
        copy.count(fresh=True)
    assert replica.list_tables() == []

    log = node.db.create_table("log", pa.schema({"line": pa.string()}))
    copy = replica.open_table("log")
    for lines, step in enumerate([log.flush, log.status, log.compact, log.status], 1):
        log.upsert([{"line": "the same"}])
        step()
        assert copy.count(fresh=True) == lines


def test_a_replica_follows_shards_from_node_to_node(start_node, start_replica):
    cluster = Cluster(start_node, 2)
    first, second = cluster.nodes
    # A write that meets a moving shard has to be sent again.
    with pennon.connect(first.address) as db:
        docs = cluster.spread(documents.create(db, shards=4))
        copy = start_replica(first.store, "--replica").db.open_table("docs")
        for version, step in enumerate(
            [docs.flush, docs.compact, lambda: docs.create_index("id", pennon.BTree()), second.stop]
        ):
            docs.upsert(documents.rows(range(30), version))
            step()
            docs.upsert(documents.rows(range(30, 60), version))
            assert_follows(copy, dict.fromkeys(range(60), version))


def test_another_programs_commit_shows_once_a_writing_node_has_taken_it_in(node, start_replica):
    docs = documents.create(node.db)
    docs.upsert(documents.rows(range(10)))
    docs.compact()
    node.stop()
    stored = lance.dataset(node.store.table("docs"))
    version = lance.write_dataset(documents.rows([9, 10], 1).cast(stored.schema), stored.uri, mode="append").version

    copy = start_replica(node.store, "--replica").db.open_table("docs")
    assert_follows(copy, dict.fromkeys(range(10), 0))
    with pytest.raises(pennon.Error, match="read replica"):
        copy.count(at=version)
    node.start()
    assert docs.count() == 11
    assert_follows(copy, dict.fromkeys(range(9), 0) | {9: 1, 10: 1})


def test_a_replica_reads_blobs_and_tables_at_other_locations(node, start_replica, tmp_path):
    schema = pa.schema([pa.field("id", pa.int64()), lance.blob_field("body")])
    files = node.db.create_table("files", schema, key="id", location=str(tmp_path / "elsewhere/files.lance"))
    files.upsert([{"id": 1, "body": b"bytes"}])
    copy = start_replica(node.store, "--replica").db.open_table("files")
    assert copy.read_blob(copy.get([1])["body"][0].as_py()) == b"bytes"


def test_every_front_refuses_writes_takes_fresh_reads_and_shows_the_lag(node, start_node, tmp_path):
    docs = documents.create(node.db)
    docs.configure(feed=60)
    replica = start_node(env={"PENNON_REPLICA": "true"})
    copy, cli = replica.db.open_table("docs"), Cli(replica.address, tmp_path)
    for refused in [
        lambda: copy.upsert(documents.rows([1])),
        lambda: copy.upsert_stream([documents.rows([1])]),
        lambda: copy.tag("now"),
        lambda: copy.drop_columns(["text"]),
        lambda: copy.last_applied("producer"),
        lambda: replica.db.drop_table("docs"),
        lambda: documents.create(replica.db, name="other"),
        copy.cursors,
        copy.compact,
    ]:
        with pytest.raises(pennon.Error, match="read replica; send this call to a writing node"):
            refused()
    assert "writing node" in cli.run("delete", "docs", "1", status=DENIED)[1]

    assert wire.request(replica, "/v1/table/docs/delete", {"predicate": "id = 1"}).status == 403
    docs.upsert(documents.rows([1]))
    assert wire.request(replica, "/v1/table/docs/count_rows", {"fresh": True}).body == b"1"
    docs.upsert(documents.rows([2]))
    assert cli.ids("get", "docs", "2", "--fresh") == [2]
    assert docs.count(fresh=True) == 2
    with pytest.raises(pennon.InvalidInput, match="not both"):
        copy.count(at=1, fresh=True)

    assert copy.status()["replica_lag_seconds"] > 0 and docs.status()["replica_lag_seconds"] == 0
    assert wire.metrics(replica)["replica_lag_seconds", "docs"] > 0 and (
        "replica_lag_seconds",
        "docs",
    ) not in wire.metrics(node)
    assert "docs: this replica lags" in cli.run("status")[0]
    assert wire.request(replica, "/readyz").status == 200


def test_a_replica_makes_no_folder(start_node, tmp_path):
    with pytest.raises(AssertionError, match="cannot open the store"):
        start_node("--replica", store=Store(str(tmp_path / "mistyped")))
    assert not (tmp_path / "mistyped").exists()
