"""The disk cache saves requests, stays within its size, and never changes an answer."""

import base64
import os
import shutil
import stat
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa
import pytest

import pennon
from harness import Minio, Store, walk
from stores import Azurite
from wire import eventually, metrics

QUIET = {"PENNON_MAINTENANCE": "off"}
WIDTH = 256
SCHEMA = pa.schema(
    [pa.field("id", pa.int64(), False), ("text", pa.string()), ("vector", pa.list_(pa.float32(), WIDTH))]
)


def rows(count, seed=0):
    """A KiB each."""
    values = np.random.default_rng(seed).standard_normal(count * WIDTH, np.float32)
    texts = [f"row w{key}" for key in range(count)]
    return pa.table([range(count), texts, pa.FixedSizeListArray.from_arrays(values, WIDTH)], SCHEMA)


ROWS = rows(1000)


def fill(node, written=ROWS, name="docs", indexes=None):
    docs = node.db.create_table(name, SCHEMA, key="id", indexes=indexes)
    docs.upsert(written)
    docs.compact()
    return docs


def assert_holds(docs, written=ROWS):
    keys = list(range(0, len(written), 97))
    assert docs.get(keys).sort_by("id").equals(written.take(keys))
    assert docs.scan().sort_by("id").equals(written)


def figure(node, name):
    return metrics(node)[f"disk_cache_{name}",]


def copies(folder, pattern="*"):
    return [path for root in folder.glob("pennon-cache-*/*") for path in walk(root, pattern) if path.is_file()]


def warm(node, docs, written=ROWS):
    """Reads until that takes nothing from the store."""

    def is_warm():
        before = figure(node, "misses_total")
        assert_holds(docs, written)
        return figure(node, "misses_total") == before

    eventually(is_warm)


def stock_table(store, written):
    return lance.write_dataset(written, store.table("docs"), storage_options=store.storage_options)


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def bucket(minio):
    return minio.new_store()


@pytest.fixture
def start(start_node, bucket, cache):
    def start(*arguments, store=bucket, folder=cache, **more):
        return start_node("--cache-dir", str(folder), *arguments, store=store, env=QUIET, **more)

    return start


@pytest.fixture(params=["minio", "azurite"])
def any_bucket(request, tmp_path):
    if request.param == "minio":
        yield request.getfixturevalue("bucket")
        return
    server = Azurite(tmp_path)
    yield server.new_store()
    server.stop()


def test_what_a_node_writes_and_merges_is_warm_even_after_a_crash(start, any_bucket, cache):
    # Enough for an upload in parts.
    node, written = start(store=any_bucket), rows(7000)
    docs = fill(node, written, indexes={"text": pennon.Text()})
    for _ in range(2):
        assert_holds(docs, written)
        assert docs.search(text="w77")["id"].to_pylist() == [77]
        assert figure(node, "hits_total") > 0
        assert [figure(node, f"{name}_total") for name in ["misses", "fetched_bytes", "failures"]] == [0, 0, 0]
        node.kill()
        (draft := cache / "pennon-cache-0/.tmpCutOff").write_bytes(b"half")
        node.start()
        assert not draft.exists()


@pytest.mark.parametrize("writer", ["pennon", "stock"])
def test_a_copy_is_fetched_and_whatever_befalls_it_changes_no_answer(start, bucket, cache, tmp_path, writer):
    if writer == "pennon":
        fill(other := start(folder=tmp_path / "other"))
        other.stop()
    else:
        stock_table(bucket, ROWS)
    node = start()
    docs = node.db.open_table("docs", key="id")

    def overwrite(path, share):
        with path.open("r+b") as file:
            file.seek(int(path.stat().st_size * share))
            file.write(os.urandom(2048))

    for is_running, harm in [
        (True, lambda path: overwrite(path, 0.5)),
        (True, lambda path: os.truncate(path, 5000)),
        # Among its checksums.
        (False, lambda path: overwrite(path, 0.997)),
        (False, lambda path: path.write_bytes(bytes(path.stat().st_size))),
    ]:
        assert_holds(docs)
        (copy,) = eventually(lambda: copies(cache, "docs.lance/data/*"))
        assert_holds(docs)
        assert figure(node, "failures_total") == 0
        harm(copy)
        if not is_running:
            node.stop()
            node.start()
        assert_holds(docs)
        assert figure(node, "failures_total") > 0
        node.stop()
        shutil.rmtree(cache)
        node.start()


def test_a_copy_in_the_place_of_another_is_not_read(start, cache):
    node, other = start(), rows(len(ROWS), seed=1)
    docs, _ = fill(node), fill(node, other, "other")
    node.stop()
    (ours,), (theirs,) = (copies(cache, f"{name}.lance/data/*") for name in ["docs", "other"])
    assert ours.stat().st_size == theirs.stat().st_size
    shutil.copyfile(theirs, ours)
    node.start()
    assert_holds(docs)


def test_an_object_that_is_replaced_under_its_name_is_read_afresh(start, minio, bucket, tmp_path):
    """With the same size and the same end, as a restored backup might have."""
    table = tmp_path / "local/docs.lance"
    lance.write_dataset(ROWS, table)
    minio.upload(table.parent, bucket)
    node = start()
    warm(node, docs := node.db.open_table("docs", key="id"))
    node.stop()
    (data,) = table.glob("data/*")
    old = ROWS["vector"][0].values.to_numpy()
    data.write_bytes(data.read_bytes().replace(old.tobytes(), (-old).tobytes()))
    minio.upload(table.parent, bucket)
    node.start()
    assert docs.get([0])["vector"][0].as_py() == (-old).tolist()


def test_verify_reads_the_store_and_not_the_copy(start, minio, bucket, cache, tmp_path):
    docs = fill(start())
    (copy,) = copies(cache, "docs.lance/data/*")
    (damaged := tmp_path / "damaged/docs.lance/data" / copy.stem).parent.mkdir(parents=True)
    sound = copy.read_bytes()
    damaged.write_bytes(sound[:5000] + bytes(100) + sound[5100:])
    minio.upload(tmp_path / "damaged", bucket)
    assert any(copy.stem in problem for problem in docs.verify()["problems"])


def test_the_folder_can_be_deleted_under_a_running_node(start, cache):
    node = start()
    docs = fill(node)
    shutil.rmtree(cache)
    assert_holds(docs)
    docs.upsert(other := rows(len(ROWS), seed=1))
    docs.optimize(older_than=0)
    warm(node, docs, other)
    assert copies(cache) and stat.S_IMODE((cache / "pennon-cache-0").stat().st_mode) == 0o700


def test_the_cache_keeps_to_its_size(start, cache):
    def size():
        sizes = {}
        for path in copies(cache):
            # A fetch that a read has left running may evict it.
            with suppress(FileNotFoundError):
                found = path.stat()
                sizes[found.st_ino] = found.st_size
        return sum(sizes.values())

    node = start("--cache-size", "3MiB")
    tables = [fill(node, name=f"docs{number}") for number in range(4)]
    large = fill(node, rows(4000), "large")
    for docs in tables:
        assert_holds(docs)
    assert_holds(large, rows(4000))
    assert eventually(lambda: (now := size()) > ROWS.nbytes and now) <= 3 << 20
    assert figure(node, "evictions_total") > 0
    assert figure(node, "bytes") <= figure(node, "limit_bytes") == 3 << 20
    node.stop()
    start("--cache-size", "500KiB")
    assert size() <= 500 << 10


@pytest.mark.skipif(sys.platform != "linux", reason="mount namespaces are Linux's")
def test_a_full_disk_fails_no_call(start, cache):
    cache.mkdir()
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    mount = ["sh", "-c", 'mount -t tmpfs -o size=3m tmpfs "$0" && exec "$@"', str(cache)]
    node = start("--cache-size", "1GiB", under=[*unshare, *mount])
    inside = Path(f"/proc/{node.process.pid}/root{cache}")
    for number in range(4):
        assert_holds(fill(node, name=f"docs{number}"))
    assert figure(node, "evictions_total") > 0 and shutil.disk_usage(inside).free > 0
    assert subprocess.run(["dd", "if=/dev/zero", f"of={inside}/ballast", "bs=4k"], capture_output=True).returncode
    assert_holds(fill(node, rows(4000)), rows(4000))


def test_a_dropped_table_leaves_nothing_behind(start, cache, tmp_path):
    node = start()
    fill(node), fill(node, name="other")
    node.db.drop_table("docs")
    assert not walk(cache, "docs.lance") and copies(cache)
    node.stop()
    start(folder=tmp_path / "elsewhere").db.drop_table("other")
    node.launch()
    eventually(lambda: not copies(cache))


def test_nodes_and_stores_can_share_a_folder(start, minio, cache):
    cache.mkdir()
    (cache / "precious").write_text("not the node's")
    nodes = [start(store=minio.new_store()) for _ in range(2)]
    written = [rows(len(ROWS), seed) for seed in range(2)]
    tables = [fill(node, its) for node, its in zip(nodes, written, strict=True)]
    assert sorted(path.name for path in cache.iterdir()) == ["pennon-cache-0", "pennon-cache-1", "precious"]
    for node in nodes:
        node.stop()
    # Each now finds the other's copies.
    for node, docs, its in reversed(list(zip(nodes, tables, written, strict=True))):
        node.start()
        assert_holds(docs, its)


def test_by_default_a_bucket_has_a_private_cache_and_a_folder_has_none(start_node, bucket, tmp_path):
    home = {"XDG_CACHE_HOME": str(tmp_path / "home")}
    fill(start_node(env=home))
    fill(start_node(store=bucket, env=home | {"PENNON_CACHE_SIZE": "0"}), name="other")
    assert not (tmp_path / "home").exists()
    fill(start_node(store=Store(f"{bucket.location}-2", bucket.env), env=home))
    assert copies(tmp_path / "home/pennon")
    assert not [path for path in (tmp_path / "home").rglob("*") if path.stat().st_mode & 0o077]


def test_an_encrypted_bucket_is_copied_only_to_a_named_folder(start_node, start, cache, tmp_path, monkeypatch):
    monkeypatch.setenv("MINIO_KMS_SECRET_KEY", f"key:{base64.b64encode(os.urandom(32)).decode()}")
    minio = Minio(tmp_path / "minio")
    try:
        encrypted = "--storage-option=aws_server_side_encryption=AES256"
        fill(start_node(encrypted, store=minio.new_store(), env={"XDG_CACHE_HOME": str(tmp_path / "home")}))
        assert not (tmp_path / "home").exists()
        assert_holds(fill(node := start(encrypted, store=minio.new_store())))
        assert copies(cache) and figure(node, "misses_total") == 0
    finally:
        minio.stop()


def test_a_folder_that_cannot_be_used_stops_the_node_only_if_it_was_named(start_node, start, bucket, tmp_path):
    (file := tmp_path / "file").touch()
    with pytest.raises(AssertionError, match=f"cannot keep the disk cache in {file}"):
        start(folder=file)
    node = start_node(store=bucket, env={"XDG_CACHE_HOME": str(file)})
    assert_holds(fill(node))
    assert "the disk cache is off" in node.log.read_text()
