"""Three real nodes under writes and searches, while they are killed, frozen and restarted."""

import asyncio
import itertools
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import lance
import pytest

import documents
import pennon
import wire
from cluster import Cluster, owners, routed
from command_line import TRY_AGAIN, Cli
from documents import ids, row, rows, vector, word
from load import Load, check
from pennon import _steering

PROBED = range(10_000, 10_008)
FIRST_ADDED = 100_000
FIRST_PIPED = 1_000_000
ADDED_ROWS = 20


class Traffic:
    """Every kind of client at once. Each fails at any error, and counts its steps."""

    def __init__(self, cluster: Cluster, cli: Cli) -> None:
        self._addresses, self._cli = cluster.addresses, cli
        self.load = Load()
        self.steps = dict.fromkeys(["probed", "added", "followed", "piped"], 0)
        self._stop = threading.Event()

    @contextmanager
    def running(self, docs: pennon.Table):
        cursor = docs.cursors().latest
        with ThreadPoolExecutor(8) as pool:
            self._calls = [pool.submit(writer.stream, docs, self._stop) for writer in self.load.writers]
            self._calls += [pool.submit(work, docs) for work in [self._probe, self._add, self._compact, self._pipe]]
            self._calls.append(pool.submit(self._follow, docs, cursor))
            try:
                yield
            finally:
                self._stop.set()
            for call in self._calls:
                call.result()

    def goes_on(self) -> None:
        """Waits until every client has taken whole steps."""

        def counts():
            for call in filter(lambda call: call.done(), self._calls):
                call.result()
            return self.steps | {writer.keys: writer.acknowledged for writer in self.load.writers}

        before = counts()
        try:
            wire.eventually(lambda: all(now >= before[name] + 2 for name, now in counts().items()))
        finally:
            print(time.strftime("%X"), before, self.steps)

    def _probe(self, docs):
        """What one client has written, another reads at once."""

        async def main():
            async with pennon.connect_async(self._addresses.split(",")[::-1]) as db:
                other = await db.open_table("docs")
                for version in itertools.takewhile(lambda _: not self._stop.wait(0.02), itertools.count(1)):
                    docs.upsert(rows(PROBED, version))
                    key, where = PROBED[version % len(PROBED)], f"id >= {PROBED.start} AND id < {PROBED.stop}"
                    assert documents.versions(await other.get(PROBED)) == dict.fromkeys(PROBED, version)
                    found = await other.search(text=f"{word(key, version)} {word(key, version - 1)}")
                    assert documents.versions(found) == {key: version}
                    found = await other.search(vector=vector(key, version), where=where)
                    assert (ids(found)[0], documents.versions(found)) == (key, dict.fromkeys(PROBED, version))
                    assert await other.count(f"{where} AND version = {version}") == len(PROBED)
                    self.steps["probed"] = version

        asyncio.run(main())

    def _add(self, docs):
        """No later batch covers up the loss of one of these."""

        def batches():
            for number in itertools.takewhile(lambda _: not self._stop.wait(0.05), itertools.count()):
                yield rows(range(FIRST_ADDED + number * ADDED_ROWS, FIRST_ADDED + (number + 1) * ADDED_ROWS))

        docs.upsert_stream(
            batches(), producer="adder", number=1, progress=lambda done: self.steps.update(added=done.batches)
        )

    def _pipe(self, docs):
        """The same through the command line."""
        with self._cli.start("upsert", "docs", "-") as upsert:
            written = 0
            while not self._stop.wait(0.05) and upsert.poll() is None:
                upsert.stdin.writelines(f"{json.dumps(row(FIRST_PIPED + written + at))}\n".encode() for at in range(5))
                upsert.stdin.flush()
                written += 5
                self.steps["piped"] = docs.count(f"id >= {FIRST_PIPED}")
            _, complaint = upsert.communicate()
        assert (upsert.returncode, docs.count(f"id >= {FIRST_PIPED}")) == (0, written), complaint

    def _compact(self, docs):
        """Nothing waits for it, since it runs at a low priority."""
        while not self._stop.wait(2):
            docs.compact()

    def _follow(self, docs, cursor):
        """The feed has each version of a key once."""
        for batch in docs.changes(cursor, columns=["version"]):
            for change in batch.rows.to_pylist():
                if change["id"] == PROBED[0]:
                    assert change["version"] == self.steps["followed"] + 1
                    self.steps["followed"] += 1
                elif change["id"] == PROBED.stop:
                    return
            if self._stop.is_set():
                docs.upsert([row(PROBED.stop)])


def test_no_write_is_lost_no_read_is_stale_and_no_call_fails(start_node, minio, tmp_path, monkeypatch):
    monkeypatch.setattr(_steering, "_LEAST_MEAN_BYTES", 0)
    monkeypatch.setattr("load.BATCH_PAUSE_SECONDS", 0.05)
    store = minio.new_store()
    cluster = Cluster(lambda: start_node(store=store))
    traffic = Traffic(cluster, Cli(cluster.addresses, tmp_path))
    with pennon.connect(cluster.addresses) as db:
        docs = documents.create(db, shards=4)
        docs.configure(feed=3600)

        def settles():
            traffic.goes_on()
            cluster.spread(docs)

        with traffic.running(cluster.spread(docs)):
            settles()
            # The first shard's owner also commits to the base table.
            for shard in [0, -1]:
                (node := cluster.at(owners(docs)[shard])).kill()
                traffic.goes_on()
                cluster.rejoin(node)
                settles()
            with cluster.nodes[0].paused():
                traffic.goes_on()
            settles()
            docs.reshard(5)
            settles()
            for node in cluster.nodes:
                assert node.stop() == 0
                cluster.rejoin(node)
            settles()

        stored = check(docs, traffic.load)
        added = range(FIRST_ADDED, FIRST_ADDED + traffic.steps["added"] * ADDED_ROWS)
        assert sorted(key for key in stored if FIRST_ADDED <= key < FIRST_PIPED) == list(added)
        assert docs.last_applied("adder") == traffic.steps["added"]
        documents.assert_holds(docs, stored)
        docs.optimize()
        assert docs.verify()["problems"] == []
    stock = lance.dataset(store.table("docs"), storage_options=store.storage_options)
    assert documents.versions(stock.to_table()) == stored


def test_a_new_client_passes_over_a_node_that_is_down(start_node, tmp_path):
    cluster = Cluster(start_node, size=2)
    cluster.nodes[0].kill()
    cli = Cli(cluster.addresses, tmp_path)
    with pennon.connect(cluster.addresses) as db:
        documents.create(db).upsert([row(1)])
    cli.load("other", rows([2]), "--key", "id")
    assert (cli.ids("get", "docs", "1"), cli.ids("get", "other", "2")) == ([1], [2])

    cluster.nodes[1].kill()
    with pennon.connect(cluster.addresses) as db, pytest.raises(pennon.Unavailable) as raised:
        db.list_tables()
    assert all(node.address in str(raised.value) for node in cluster.nodes)
    cli.run("--retry-for", "0s", "tables", status=TRY_AGAIN)


def test_a_client_that_was_given_one_node_goes_on_through_those_that_it_has_learned_of(start_node):
    cluster = Cluster(start_node, size=2)
    first = cluster.nodes[0]
    with pennon.connect(first.address) as db:
        docs = cluster.spread(documents.create(db, shards=2))
        impatient = first.db.open_table("docs")
        routed(docs).upsert(rows(range(10)))
        first.kill()
        assert sum(map(len, docs.scan_batches())) == 10
        docs.upsert(rows(range(10), 1))
        assert docs.tag("after") and docs.count("version = 1") == 10
        with pytest.raises(pennon.Unavailable):
            impatient.count()


@pytest.mark.parametrize(
    ("addresses", "named"),
    [("127.0.0.1:1,", "HOST:PORT"), ([], "HOST:PORT"), ("https://127.0.0.1:1,http://127.0.0.1:2", "mix")],
)
def test_a_list_of_addresses_is_checked(addresses, named):
    with pytest.raises(pennon.InvalidInput, match=named):
        pennon.connect(addresses)
