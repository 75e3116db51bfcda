"""The client's side of exactly once, of conditional writes and of the change feed."""

import asyncio
import datetime as dt
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

import documents
import pennon
from documents import SCHEMA, ids, row, rows
from pennon import Delete, Patch, Replace, Upsert


@pytest.fixture
def patient(node):
    """A client that resends, as one does by default."""
    with pennon.connect(node.address) as db:
        yield db


def create(db, **options):
    return db.create_table("docs", SCHEMA, key="id", shards=2, feed=dt.timedelta(hours=1), **options)


def counts(done):
    return done.applied, done.skipped, done.duplicates, done.deleted


def test_a_write_whose_acknowledgement_is_lost_is_applied_once(patient, monkeypatch):
    log = patient.create_table("log", SCHEMA)
    call, losses = log._connection._call, iter([True, True, False] * 2)

    async def loses_replies(*arguments):
        reply = await call(*arguments)
        if next(losses, False):
            raise pennon.Unavailable("the connection broke")
        return reply

    monkeypatch.setattr(log._connection, "_call", loses_replies)
    assert [counts(log.upsert(rows([1, 2]))) for _ in range(2)] == [(0, 0, 2, 0)] * 2
    assert sorted(ids(log.scan())) == [1, 1, 2, 2]


@pytest.mark.parametrize("awaited", [False, True], ids=["blocking", "asyncio"])
def test_a_stream_rides_out_crashes_and_repeats_nothing(node, patient, awaited):
    # In a table without a key, a batch that was applied twice would show.
    log = patient.create_table("log", pa.schema({"id": pa.int64()}))

    def batches():
        for number in range(600):
            if number % 200 == 100:
                node.restart()
            yield {"id": range(10 * number, 10 * number + 10)}

    async def main():
        async with pennon.connect_async(node.address) as db:
            return await (await db.open_table("log")).upsert_stream(batches())

    done = asyncio.run(main()) if awaited else log.upsert_stream(batches())
    assert (done.batches, done.applied + done.duplicates) == (600, 6000)
    assert sorted(ids(log.scan())) == list(range(6000))


def test_a_break_is_mended_while_the_source_has_nothing_to_give(node, patient):
    docs, heard = create(patient), threading.Event()

    def batches():
        node.kill()
        yield [row(1)]
        node.start()
        assert heard.wait(60)

    assert docs.upsert_stream(batches(), progress=lambda _: heard.set()).applied == 1


def test_a_write_waits_for_the_node_until_its_timeout(node, patient):
    docs = create(patient)
    node.kill()
    for write in [docs.upsert, lambda batch, timeout: docs.upsert_stream([batch], timeout=timeout)]:
        with pytest.raises(pennon.Timeout, match=node.address):
            write([row(1)], timeout=0.2)
    with ThreadPoolExecutor(2) as pool:
        written, opened = pool.submit(docs.upsert, [row(2)]), pool.submit(patient.open_table, "docs", wait=True)
        node.start()
        assert (written.result().applied, opened.result().key) == (1, ["id"])
    assert ids(docs.scan()) == [2]


def test_a_named_producer_resumes_from_its_last_batch(node):
    docs = create(node.db)
    assert docs.last_applied("job") is None
    docs.upsert_stream([rows([1], version) for version in range(3)], producer="job", number=0)
    node.restart()
    assert docs.last_applied("job") == 2
    again = docs.upsert_stream([rows([1], version) for version in range(1, 5)], producer="job", number=1)
    assert counts(again) == (2, 0, 2, 0)
    assert docs.delete([1], producer="job", number=4).duplicates == 1
    docs.write_stream([Upsert(rows([2]), number=70), Delete([2])], producer="job")
    assert (docs.last_applied("job"), documents.versions(docs.scan())) == (71, {1: 4})


def test_a_named_batch_that_was_cut_off_is_finished_however_it_is_sent_again(node):
    table = node.db.create_table("t", pa.schema({"id": pa.int64(), "n": pa.int8(), "blob": pa.binary()}), key="id")
    large = {"id": range(20), "n": [1] * 20, "blob": [bytes(1 << 20)] * 20}
    with pytest.raises(pennon.InvalidInput, match="'n'") as raised:
        table.upsert_stream(pa.table(large | {"n": [1] * 19 + [999]}), producer="job", number=1)
    assert (raised.value.acknowledged.rows, table.last_applied("job")) == (15, None)
    table.upsert(large, producer="job", number=1)
    assert (table.count(), table.last_applied("job")) == (20, 1)
    assert table.upsert_stream(large, producer="job", number=1).duplicates == 20


@pytest.mark.parametrize(
    ("write", "named"),
    [
        (lambda docs: docs.upsert([row(1)], producer="job"), "needs a number"),
        (lambda docs: docs.upsert([row(1)], number=1), "needs a producer"),
        (lambda docs: docs.upsert([row(1)], producer="job", number=-1), "number"),
        (lambda docs: docs.write_stream([Delete([1], number=2), Delete([1], number=2)], producer="job"), "rise"),
        (lambda docs: docs.write_stream([[row(1)]]), "Upsert"),
        (lambda docs: docs.delete(), "either"),
        (lambda docs: docs.delete([0], where="true"), "either"),
        (lambda docs: docs.replace([row(1)], where=None), "where"),
        (lambda docs: docs.patch([{"id": 0, "text": "a"}, {"id": 0, "version": 1}]), "'version'"),
        (lambda docs: docs.configure(feed=True), "timedelta"),
    ],
)
def test_a_write_whose_meaning_is_unclear_is_refused(db, write, named):
    docs = create(db)
    docs.upsert([row(0)])
    with pytest.raises(pennon.InvalidInput, match=named):
        write(docs)
    assert documents.versions(docs.scan()) == {0: 0}


def test_conditional_writes_count_their_rows_and_return_their_keys(db):
    docs = create(db)
    docs.upsert(rows(range(4)))
    absent = docs.upsert(rows([3, 4], 1), if_absent=True, return_keys=True)
    assert (counts(absent), absent.keys.to_pydict()) == ((1, 1, 0, 0), {"id": [4]})
    assert counts(docs.upsert([row(0), row(1, 1)], skip_unchanged="text")) == (1, 1, 0, 0)
    assert counts(docs.patch([row(2, 2), row(9, 2)])) == (1, 1, 0, 0)
    assert counts(docs.replace(rows([0], 3), "id IN $ids", params={"ids": [0, 3]})) == (1, 0, 0, 1)
    assert docs.delete(where="id > $last", params={"last": 2}).deleted == 1
    assert documents.versions(docs.scan()) == {0: 3, 1: 1, 2: 2}


def test_a_stream_mixes_its_changes_in_order(db):
    docs = create(db)
    changes = [Upsert(rows(range(5))), Delete([0, 1]), Patch(rows([1, 2], 1)), Upsert(rows([0], 2))]
    done = docs.write_stream(changes, return_keys=True)
    assert sorted(ids(done.keys)) == [0, 0, 0, 1, 1, 2, 2, 3, 4]
    assert docs.write_stream([Replace(rows([5]), "id >= 4"), Delete(where="id = 3")]).deleted == 2
    assert documents.versions(docs.scan()) == {0: 2, 2: 1, 5: 0}


def test_settings_are_given_read_back_and_changed(db):
    docs = create(db, sequence="version", feed_previous="text", deleted_keys=60)
    docs.configure(wal_gap=dt.timedelta(milliseconds=5))
    settings = {"feed": 3600, "feed_previous": ["text"], "wal_gap": 0.005, "deleted_keys": 60}
    for table in [docs, db.open_table("docs")]:
        assert (table.sequence, table.settings) == ("version", settings)
    docs.upsert(rows([1], 5))
    assert docs.delete([{"id": 1, "version": 4}]).skipped == 1


def test_a_reader_of_the_feed_resumes_after_a_crash_with_no_gap_or_repeat(node, patient):
    docs = create(patient)
    docs.upsert([row(0)])
    feed = (change for batch in docs.changes(snapshot=True) for change in batch.rows.to_pylist())
    assert next(feed)["id"] == 0
    for version in range(1, 4):
        docs.upsert([row(0, version)])
        assert next(feed)["version"] == version
        node.restart()


def test_the_feed_is_awaited_and_ends_at_its_timeout(node):
    async def main():
        async with pennon.connect_async(node.address) as db:
            docs = await create(db)
            feed = docs.changes(columns="id")
            assert len((await anext(feed)).rows) == 0
            await docs.upsert([row(1)])
            assert ids((await anext(feed)).rows) == [1]
            await feed.aclose()
            with pytest.raises(pennon.Timeout):
                [batch async for batch in docs.changes(timeout=0.2)]

    asyncio.run(main())


def test_a_cursor_from_before_a_gap_has_its_own_error(db):
    docs = create(db)
    cursor = docs.cursors().latest
    docs.configure(feed=0)
    docs.upsert([row(1)])
    docs.configure(feed=60)
    with pytest.raises(pennon.CursorExpired):
        list(docs.changes(cursor, docs.cursors().latest))
