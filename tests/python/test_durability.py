"""What is acknowledged outlives the process, on a folder and on S3."""

import itertools
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

import documents
import pennon
from documents import ids, row, rows, vector, word
from harness import Store

BATCH_ROWS = 40


def batch_keys(number):
    """Half of a batch rewrites the batch before it."""
    return range(number * BATCH_ROWS // 2, number * BATCH_ROWS // 2 + BATCH_ROWS)


def stream_until(docs, first, stop_after, stop):
    """Streams batches from number `first` on, calls `stop` in mid-flow, and returns how many were acknowledged."""

    def on_acknowledged(so_far):
        if so_far.batches == stop_after:
            stop()

    batches = (rows(batch_keys(number), number) for number in itertools.count(first))
    with pytest.raises(pennon.Unavailable) as raised:
        docs.upsert_stream(batches, progress=on_acknowledged)
    assert raised.value.acknowledged.batches >= stop_after
    return raised.value.acknowledged.batches


def assert_has_batches(docs, count):
    """Every row of the first `count` batches is there, unless a later batch has replaced it."""
    stored = documents.versions(docs.scan())
    acknowledged = {key: number for number in range(count) for key in batch_keys(number)}
    assert {key: version for key, version in acknowledged.items() if stored.get(key, -1) < version} == {}
    documents.assert_holds(docs, stored)


@pytest.mark.parametrize("shards", [1, 3])
def test_kill_during_a_stream_loses_no_acknowledged_row(start_node, store, shards):
    node = start_node(store=store)
    docs = documents.create(node.db, shards)
    done = 0
    for stop_after, then in [(7, None), (30, docs.flush), (1, docs.compact), (15, None)]:
        done += stream_until(docs, done, stop_after, node.kill)
        node.start()
        assert_has_batches(docs, done)
        if then:
            then()


def test_kill_during_a_job_loses_nothing_and_revives_nothing(start_node, store):
    node = start_node(store=store)
    docs = documents.create(node.db, shards=2)
    expected = {}
    # The delays spread the kills over a job's steps. Wherever one lands, the answers are the same.
    for version, delay in enumerate([0, 0.005, 0.02, 0.05, 0.15]):
        written, deleted = range(100 * version, 100 * version + 300), range(version, 100 * version, 7)
        docs.upsert(rows(written, version))
        docs.delete(deleted)
        expected = {key: kept for key, kept in expected.items() if key not in deleted} | dict.fromkeys(written, version)
        with ThreadPoolExecutor(1) as pool:
            job = pool.submit(docs.optimize, older_than=0)
            time.sleep(delay)
            node.kill()
            assert isinstance(job.exception(), pennon.Unavailable | None)
        node.start()
        documents.assert_holds(docs, expected)
    docs.compact()
    assert docs.verify()["problems"] == []
    documents.assert_holds(docs, expected)


def test_replay_is_idempotent(node, start_node, tmp_path):
    docs = documents.create(node.db)
    steady = documents.create(start_node(store=Store(str(tmp_path / "steady"))).db)
    steady.upsert(rows(range(8)))
    docs.upsert(rows(range(5)))
    for key in range(5, 8):
        node.restart()
        docs.upsert([row(key)])

    for search in [{"text": f"fox {word(6)}"}, {"vector": vector(100)}]:
        found, expected = (table.search(**search, limit=20).sort_by("id") for table in (docs, steady))
        assert ids(found) == list(range(8))
        assert found.columns[-1].to_pylist() == pytest.approx(expected.columns[-1].to_pylist())

    docs.compact()
    node.restart()
    assert docs.count() == 8
    assert docs.status()["shards"][0]["replayed_rows"] == 0


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT], ids=lambda how: how.name)
def test_a_signal_during_a_stream_stops_the_node_cleanly(start_node, store, how):
    node = start_node("--grace", "1", store=store)
    docs = documents.create(node.db, shards=2)
    done = stream_until(docs, 0, 10, lambda: node.process.send_signal(how))
    assert node.wait() == 0
    node.start()
    assert_has_batches(docs, done)


def test_idle_peers_do_not_keep_the_node_from_stopping(start_node):
    node = start_node("--grace", "2")
    docs = documents.create(node.db)
    opened, release = threading.Event(), threading.Event()

    def one_batch_then_idle():
        yield [row(0)]
        release.wait()

    host, port = node.address.split(":")
    with socket.create_connection((host, port)), pennon.connect(node.address) as other, ThreadPoolExecutor(1) as pool:
        try:
            pool.submit(other.open_table("docs").upsert_stream, one_batch_then_idle(), progress=lambda _: opened.set())
            assert opened.wait(60)
            docs.upsert(rows(range(10)))
            assert node.stop() == 0
        finally:
            release.set()
    node.start()
    documents.assert_holds(docs, dict.fromkeys(range(10), 0))


@pytest.mark.parametrize("stalled", [False, True], ids=["running", "stalled"])
def test_a_second_node_fences_the_first_which_serves_nothing_stale(start_node, store, stalled):
    first = start_node(store=store)
    old = documents.create(first.db, shards=2)
    old.upsert(rows(range(20)))

    with first.paused() if stalled else nullcontext():
        second = start_node(store=store)
        new = second.db.open_table("docs")
        new.upsert(rows(range(10), 1))

    reads = [lambda: old.get([0]), old.scan, old.count, lambda: old.search(text="fox")]
    for call in [*reads, lambda: old.upsert(rows(range(100), 2)), lambda: old.delete(range(20))]:
        with pytest.raises(pennon.Fenced):
            call()

    first.kill()
    second.restart()
    documents.assert_holds(new, {key: int(key < 10) for key in range(20)})


def test_a_writer_from_before_a_drop_cannot_write_to_the_new_table(start_node, store):
    first = start_node(store=store)
    old = documents.create(first.db)
    old.upsert([row(1)])
    with first.paused():
        second = start_node(store=store)
        second.db.drop_table("docs")
        new = documents.create(second.db)
        new.upsert([row(2)])
    with pytest.raises(pennon.Fenced):
        old.upsert([row(3)])
    first.kill()
    second.restart()
    documents.assert_holds(new, {2: 0})
