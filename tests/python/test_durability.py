"""What is acknowledged outlives the process, on a folder and on S3."""

import itertools
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pyarrow.compute as pc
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


def test_a_node_that_wakes_after_another_took_over_answers_for_the_tables_as_they_now_are(start_node, store):
    first = start_node(store=store)
    old, dropped = documents.create(first.db, shards=2), documents.create(first.db, name="dropped")
    old.upsert(rows(range(20)))
    dropped.upsert([row(1)])
    expected = {key: int(key < 10) for key in range(20)}

    with ThreadPoolExecutor(6) as pool:
        with first.paused():
            second = start_node(store=store)
            new = second.db.open_table("docs")
            new.upsert(rows(range(10), 1))
            second.db.drop_table("dropped")
            anew = documents.create(second.db, name="dropped")
            anew.upsert([row(2)])
            # These wait in its socket, so they come before it can have heard any news.
            reads = [lambda: old.get(range(20)), old.scan, lambda: old.search(text="fox", limit=30)]
            answers = [pool.submit(read) for read in reads]
            writes = [pool.submit(table.upsert, [row(30)]) for table in [old, dropped]]
        for answer in answers:
            with suppress(pennon.Unavailable):
                assert documents.versions(answer.result().filter(pc.field("id") < 30)) == expected
        for table, write in zip([new, anew], writes, strict=True):
            with suppress(pennon.Unavailable):
                write.result()
                assert table.get([30]).to_pylist() == [row(30)]

    first.kill()
    second.restart()
    for table, held in [(new, expected), (anew, {2: 0})]:
        table.delete([30])
        documents.assert_holds(table, held)
