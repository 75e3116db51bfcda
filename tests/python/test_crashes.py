"""The real binary under load, while it is killed or stalled and its store fills up or goes away.

`PENNON_KILLS` is the number of kills on each kind of store, and `PENNON_OUTAGE_SECONDS` the length of the outage.
"""

import collections
import errno
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import lance
import pytest

import documents
import pennon
import wire
from cluster import owners
from harness import Store
from load import WAIT_SECONDS, Load, check

KILLS = int(os.environ.get("PENNON_KILLS", "4"))
OUTAGE_SECONDS = float(os.environ.get("PENNON_OUTAGE_SECONDS", "2"))
# How the stages of a job begin. The empty one is any moment.
STAGES = ["flushing", "merging", "cleaning", "rewriting", "building", ""]
# On a busy machine jobs are slow, and a kill then lands wherever they have got to.
AIM_SECONDS = 2


@pytest.fixture
def chance():
    seed = random.randrange(1 << 32)
    print(f"seed {seed}")
    return random.Random(seed)


def assert_sound(docs, store, *loads):
    """Every kind of read, `verify` and stock Lance agree with what was acknowledged."""
    stored = check(docs, *loads)
    documents.assert_holds(docs, stored)
    docs.optimize(older_than=0)
    assert docs.verify()["problems"] == []
    stock = lance.dataset(store.table("docs"), storage_options=store.storage_options)
    assert documents.versions(stock.to_table()) == stored


def assert_heals(node, docs, load):
    """The same process takes writes and runs jobs again, and its background work stops failing."""
    with load.running(docs):
        load.wait_for_writes()
        assert load.jobs.comes_to("cleaning")
    deadline = time.monotonic() + WAIT_SECONDS
    while error := docs.status()["error"]:
        assert time.monotonic() < deadline, error
        time.sleep(0.1)
    assert node.process.poll() is None


@pytest.mark.timeout(600 + 30 * KILLS)
def test_kills_under_load_lose_no_acknowledged_write_and_repeat_no_key(start_node, store, chance):
    node = start_node(store=store)
    docs, load, landed = documents.create(node.db, shards=2), Load(), collections.Counter()
    for kill in range(KILLS):
        with load.running(docs, pennon.Unavailable):
            load.wait_for_writes(chance.randint(1, 10))
            load.jobs.comes_to(STAGES[kill % len(STAGES)], AIM_SECONDS)
            time.sleep(chance.choice([0, 0.002, 0.02]) * chance.random())
            node.kill()
            landed[load.jobs.stage.partition(" ")[0]] += 1
        if chance.random() < 0.2:
            # A node that has just begun to listen is claiming and replaying.
            node.launch()
            time.sleep(0.02 * chance.random())
            node.kill()
            landed["replaying"] += 1
        node.start()
        check(docs, load)
    print(f"kills by stage: {dict(landed)}; batches: {sum(writer.acknowledged for writer in load.writers)}")
    assert_sound(docs, store, load)


def test_an_owner_that_was_stopped_under_load_harms_nothing_when_it_wakes(start_node, store, chance):
    old = start_node(store=store)
    old_docs, old_load, new_load = documents.create(old.db, shards=2), Load(), Load(first_writer=2)
    with old_load.running(old_docs, pennon.Unavailable):
        old_load.wait_for_writes()
        old_load.jobs.comes_to(chance.choice(STAGES), AIM_SECONDS)
        with old.paused():
            new = start_node(store=store)
            docs = new.db.open_table("docs")
            with new_load.running(docs):
                new_load.wait_for_writes()
                assert new_load.jobs.comes_to("cleaning")
        with new_load.running(docs, pennon.Unavailable):
            wire.eventually(lambda: old.address in owners(docs))
        # The move may have ended those streams.
        with new_load.running(docs, pennon.Unavailable):
            new_load.wait_for_writes()
    assert check(docs, old_load, new_load) == check(old_docs, old_load, new_load)
    old.kill()
    new.restart()
    assert_sound(docs, store, old_load, new_load)


def test_the_node_heals_after_its_store_was_down(start_node, minio):
    # The S3 client's own retries would hide a short outage.
    store = minio.new_store()
    node = start_node(store=store, env={"OBJECT_STORE_CLIENT_MAX_RETRIES": "0"} if OUTAGE_SECONDS < 30 else {})
    docs, load = documents.create(node.db, shards=2), Load()
    with load.running(docs, pennon.Unavailable):
        load.wait_for_writes()
        load.jobs.comes_to("merging", AIM_SECONDS)
        minio.stop()
        try:
            time.sleep(OUTAGE_SECONDS)
            # The lease has run out, and there may be a new owner.
            with pytest.raises(pennon.Unavailable):
                docs.count()
        finally:
            minio.start()
    assert_heals(node, docs, load)
    check(docs, load)
    node.restart()
    assert_sound(docs, store, load)


def fill(ballast: Path, spare: int) -> None:
    """Takes all but `spare` bytes of what is free on the file's disk."""
    with ballast.open("ab", buffering=0) as file, pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        while True:
            file.write(bytes(1 << 20))
    os.truncate(ballast, ballast.stat().st_size - spare)


@pytest.mark.skipif(sys.platform != "linux", reason="mount namespaces are Linux's")
def test_the_node_heals_after_its_disk_was_full(start_node, tmp_path, chance):
    # The mount is the node's alone, and ends with it. Only root can do without a user namespace.
    disk = tmp_path / "disk"
    disk.mkdir()
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    assert subprocess.run([*unshare, "true"]).returncode == 0, "run as root, or allow unprivileged user namespaces"
    mount = ["sh", "-c", 'mount -t tmpfs -o size=48m tmpfs "$0" && exec "$@"', str(disk)]
    node = start_node(store=Store(str(disk / "store")), under=[*unshare, *mount])
    inside = Path(f"/proc/{node.process.pid}/root{disk}")

    docs, load = documents.create(node.db, shards=2), Load()
    for spare in [0, chance.randrange(300_000)]:
        with load.running(docs, pennon.Unavailable):
            load.wait_for_writes()
            fill(inside / "ballast", spare)
            # Cleanup makes room, which is taken away again.
            while not all(stream.done() for stream in load.streams):
                time.sleep(0.3)
                fill(inside / "ballast", 0)
            assert all(os.strerror(errno.ENOSPC) in str(error) for error in load.errors())
        check(docs, load)
        (inside / "ballast").unlink()
        assert_heals(node, docs, load)
        check(docs, load)

    copy = Store(str(tmp_path / "copy"))
    with node.paused():
        shutil.copytree(inside / "store", copy.location)
    assert_sound(start_node(store=copy).db.open_table("docs"), copy, load)
