"""Changing the shard count through the real binary, under writers and readers, with stock Lance beside it."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import lance
import pytest

import documents
import pennon
from documents import rows
from test_stock_lance import read_all_layers
from wire import eventually

LAST = 10**6


def test_writers_and_readers_of_the_feed_go_on_through_reshardings(db):
    docs, done, versions = documents.create(db, shards=2), Event(), [0]
    docs.configure(feed=3600)
    first = docs.cursors().latest

    def batches():
        for version in itertools.takewhile(lambda _: not done.wait(0.005), itertools.count()):
            versions[0] = version
            yield rows(range(20), version)

    def follow(changes):
        seen = {}
        for batch in changes:
            for change in batch.rows.to_pylist():
                if change["version"] == LAST:
                    return seen
                seen.setdefault(change["id"], []).append(change["version"])

    with ThreadPoolExecutor() as pool:
        feeds = [docs.changes(first, columns=["version"], shard=shard, timeout=60) for shard in (None, 0, 1)]
        assert all(next(feed).cursor for feed in feeds)
        readers = [pool.submit(follow, feed) for feed in feeds]
        writer = pool.submit(docs.upsert_stream, batches())
        try:
            for shards in (5, 1, 3):
                before = versions[0]
                docs.reshard(shards)
                eventually(lambda before=before: versions[0] > before + 5, seconds=120)
        finally:
            done.set()
        writer.result()
        documents.assert_holds(docs, dict.fromkeys(range(20), versions[0]))
        docs.upsert(rows(range(20), LAST))
        whole, even, odd = (reader.result() for reader in readers)
    history = list(range(versions[0] + 1))
    assert not even.keys() & odd.keys() and even | odd == dict.fromkeys(range(20), history)
    assert whole.keys() == set(range(20)) and all(seen == history[: len(seen)] for seen in whole.values())
    assert docs.shards == 3


def test_stock_lance_finds_the_new_shards_and_cannot_write_to_the_old(node, folder):
    docs = documents.create(node.db, shards=2)
    docs.upsert(rows(range(10)))
    old = [shard["id"] for shard in docs.status()["shards"]]
    docs.reshard(3)
    docs.upsert(rows(range(5, 15), 1))
    node.stop()

    dataset = lance.dataset(folder / "docs.lance")
    assert dataset.count_rows() == 10 and dataset.mem_wal_index_details()["num_shards"] == 3
    with pytest.raises(Exception, match="(?i)sealed"):
        dataset.mem_wal_writer(old[0])
    assert read_all_layers(folder, but=old) == dict.fromkeys(range(5), 0) | dict.fromkeys(range(5, 15), 1)


def test_a_restore_by_stock_lance_leaves_the_table_its_shards(node, folder):
    docs = documents.create(node.db, shards=2)
    docs.upsert(rows(range(10)))
    docs.compact()
    past = lance.dataset(folder / "docs.lance")
    docs.reshard(3)
    docs.upsert(rows(range(5), 1))
    past.restore()
    docs.compact()
    docs.upsert(rows([9], 2))
    node.restart()
    docs = node.db.open_table("docs")
    assert docs.shards == 3
    documents.assert_holds(docs, dict.fromkeys(range(10), 0) | dict.fromkeys(range(5), 1) | {9: 2})


def test_repair_sets_aside_the_damaged_notes_of_an_old_shard(node, folder):
    docs = documents.create(node.db)
    docs.upsert(rows([1]), producer="p", number=1)
    docs.reshard(2)
    (notes,) = folder.glob("docs.lance/_mem_wal/*/notes/*")
    notes.write_bytes(bytes(notes.stat().st_size))
    with pytest.raises(pennon.Error, match=notes.name):
        docs.upsert(rows([2]), producer="p", number=2)
    assert "producers" in node.db.repair_table("docs")["losses"][0]
    assert docs.upsert(rows([2]), producer="p", number=2).applied == 1


def test_another_key_column_can_route_the_rows_and_a_mistake_is_named(db):
    table = db.create_table("t", rows=[{"a": a, "b": 0, "c": 0} for a in range(9)], key=["a", "b"], shards=2)
    for shards, column, message in [(0, None, "1 to 1024 shards"), (2, "c", "not a key column")]:
        with pytest.raises(pennon.InvalidInput, match=message):
            table.reshard(shards, shard_by=column)
    table.reshard(2, shard_by="b")
    table.upsert([{"a": a, "b": 0, "c": 1} for a in range(9)])
    assert sorted(shard["memtable_rows"] for shard in table.status()["shards"]) == [0, 9]
    table.optimize()
    assert table.shard_by == "b" and table.scan()["c"].to_pylist() == [1] * 9
    with pytest.raises(pennon.InvalidInput, match="no key"):
        db.create_table("log", rows=[{"a": 1}]).reshard(2)
