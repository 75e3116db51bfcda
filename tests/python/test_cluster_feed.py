"""The change feed of a table that is spread over nodes, and its resharding."""

import pytest

import documents
import pennon
from cluster import Cluster, owners
from documents import rows

KEYS = range(24)


def take(feed, count) -> list[tuple]:
    """The next changes, by key and then in their order."""
    seen = []
    while len(seen) < count:
        seen += [(row["id"], row["_change"], row["version"]) for row in next(feed).rows.to_pylist()]
    return sorted(seen, key=lambda change: change[0])


def read(table, after, until, **options) -> list[tuple]:
    batches = table.changes(after, until, columns=["version"], **options)
    seen = [(row["id"], row["_change"], row["version"]) for batch in batches for row in batch.rows.to_pylist()]
    return sorted(seen, key=lambda change: change[0])


def each(keys, *changes) -> list[tuple]:
    return [(key, *change) for key in keys for change in changes]


def create(cluster, db, shards):
    docs = documents.create(db, shards=shards)
    docs.configure(feed=3600)
    return cluster.spread(docs)


def test_every_node_gives_the_whole_feed_its_shards_and_snapshots(start_node):
    cluster = Cluster(start_node)
    docs = create(cluster, cluster.nodes[0].db, shards=2)
    docs.upsert(rows(KEYS))
    docs.compact()
    first, middle = docs.cursors()
    docs.upsert(rows(KEYS[12:], 1))
    last = docs.cursors().latest
    history = each(KEYS[:12], ("insert", 0)) + each(KEYS[12:], ("insert", 0), ("update", 1))
    for node in cluster.nodes:
        table = node.db.open_table("docs")
        assert table.cursors() == (first, last) and read(table, first, last) == history
        assert read(table, None, last, snapshot=True) == each(KEYS[:12], ("insert", 0)) + each(KEYS[12:], ("insert", 1))
        for shards in (2, 3):
            shares = [{"shard": shard, "shards": shards} for shard in range(shards)]
            assert sorted(change for share in shares for change in read(table, first, last, **share)) == history
            snapshots = [read(table, middle, middle, snapshot=True, **share) for share in shares]
            assert sorted(change for snapshot in snapshots for change in snapshot) == each(KEYS[:12], ("insert", 0))

    docs.configure(feed=0)
    for node in cluster.nodes:
        with pytest.raises(pennon.InvalidInput, match="no change feed"):
            node.db.open_table("docs").cursors()
    docs.configure(feed=60)
    cluster.spread(docs)
    for node in cluster.nodes:
        with pytest.raises(pennon.CursorExpired):
            read(node.db.open_table("docs"), last, None)


def test_waiting_readers_and_producers_go_on_through_a_resharding_a_drain_and_a_kill(start_node):
    cluster = Cluster(start_node)
    with pennon.connect(cluster.addresses) as db:
        docs = create(cluster, db, shards=3)
        feeds = [docs.changes(columns=["version"], shard=shard, timeout=120) for shard in (None, 0, 1, 2)]
        assert all(next(feed).cursor for feed in feeds)
        first = docs.cursors().latest
        docs.upsert(rows(KEYS), producer="p", number=0)
        shares = [[key for key, *_ in read(docs, first, docs.cursors().latest, shard=shard)] for shard in range(3)]

        def reshard():
            docs.reshard(4)
            cluster.spread(docs)

        events = [reshard, lambda: cluster.at(owners(docs)[0]).stop(), lambda: cluster.at(owners(docs)[-1]).kill()]
        for version, event in enumerate(events):
            for feed, keys in zip(feeds, [KEYS, *shares], strict=True):
                assert take(feed, len(keys)) == each(keys, ("update" if version else "insert", version))
            event()
            assert docs.last_applied("p") == version
            assert docs.upsert(rows(KEYS, version), producer="p", number=version).duplicates == len(KEYS)
            docs.upsert(rows(KEYS, version + 1), producer="p", number=version + 1)
        for feed, keys in zip(feeds, [KEYS, *shares], strict=True):
            assert take(feed, len(keys)) == each(keys, ("update", 3))
            feed.close()
        docs.optimize()
        documents.assert_holds(docs, dict.fromkeys(KEYS, 3))
