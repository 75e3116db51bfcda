"""Blob columns, as a user and stock Lance see them."""

import hashlib
import io
import re
import zipfile
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa
import pytest

import pennon
from command_line import BAD_INPUT
from harness import walk
from wire import eventually

MIB = 1 << 20
SCHEMA = pa.schema([("id", pa.int64()), ("title", pa.string()), pennon.blob_field("file")])


def noise(size, seed=0):
    return np.random.default_rng([size, seed]).bytes(size)


def ours(table, **options):
    found = table.scan(columns=["id", "file"], **options).to_pylist()
    return {row["id"]: row["file"] and table.read_blob(row["file"]) for row in found}


def theirs(dataset):
    dataset.validate()
    ids = dataset.to_table(columns=["id"])["id"].to_pylist()
    files = dataset.take_blobs("file", indices=list(range(len(ids))))
    return {key: None if file is None else file.read() for key, file in zip(ids, files, strict=True)}


def test_blobs_of_any_size_survive_every_layer_and_stock_lance_reads_them(start_node, store):
    node = start_node(store=store)
    table = node.db.create_table("t", SCHEMA, key="id", shards=2)
    values = {0: None, 1: b"", 2: b"x", 3: noise(65_536), 4: noise(200_001), 5: noise(12 * MIB + 5), 6: b""}
    uploaded = {key: table.upload_blob(values[key]) for key in [5, 6]}
    table.upsert([{"id": key, "file": uploaded.get(key, value)} for key, value in values.items()])
    assert sum(shard["memtable_bytes"] for shard in table.status()["shards"]) < 100_000
    node.restart()
    table = node.db.open_table("t")

    for job in [table.status, table.flush, table.compact, lambda: table.optimize(older_than=0)]:
        job()
        assert ours(table) == values
        table.patch([{"id": 5, "title": "large"}])
    assert table.scan("file.size > 1000000")["title"].to_pylist() == ["large"]
    assert theirs(lance.dataset(store.table("t"), storage_options=store.storage_options)) == values
    assert table.verify()["problems"] == []
    assert table.status(disk=True)["disk_bytes"]["blobs"] < 13 * MIB

    table.delete([5])
    table.optimize(older_than=0)
    assert table.status(disk=True)["disk_bytes"]["blobs"] < MIB


def test_any_range_of_a_blob_can_be_read(db):
    table, value = db.create_table("t", SCHEMA, key="id"), noise(5 * MIB)
    table.upsert({"id": [0, 1], "file": [b"before", value]})
    blob = table.get(1)["file"][0]
    random = np.random.default_rng(0)
    edges = [0, 1, 65_529, 65_530, 2 * MIB - 6, len(value) - 1, len(value), len(value) + 9]
    for offset in [*edges, *random.integers(len(value), size=5).tolist()]:
        for length in [0, 1, 70_000, 3 * MIB]:
            assert table.read_blob(blob, offset, length) == value[offset : offset + length]
    assert b"".join(table.blob_chunks(blob, 7)) == value[7:]

    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as files:
        files.writestr("large", value)
        files.writestr("small", "hello")
    assert zipfile.ZipFile(table.open_blob(table.upload_blob(archive.getvalue()))).read("small") == b"hello"


def test_a_blob_larger_than_the_nodes_memory_goes_in_and_out(start_node):
    node = start_node("--memory", "128MiB")
    table, block, sent = node.db.create_table("t", SCHEMA, key="id"), noise(2 * MIB), hashlib.md5()

    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{node.process.pid}/status").read_text())[1]) << 10

    class Source:
        left = 200

        def read(self, _):
            self.left -= 1
            chunk = block[self.left :] if self.left > 0 else b""
            sent.update(chunk)
            return chunk

    before, received = peak(), hashlib.md5()
    table.upsert([{"id": 1, "file": table.upload_blob(Source())}])
    for chunk in table.blob_chunks(table.get(1)["file"][0]):
        received.update(chunk)
    assert received.digest() == sent.digest() and peak() - before < 128 * MIB


def test_a_broken_upload_and_a_bad_value_leave_nothing(db, folder):
    table, other = (db.create_table(name, SCHEMA, key="id") for name in ["t", "other"])

    class Failing(io.BytesIO):
        def read(self, size):
            return super().read(size) or 1 / 0

    with pytest.raises(ZeroDivisionError):
        table.upload_blob(Failing(noise(12 * MIB)))
    for value, expected in [
        ("text", "takes bytes"),
        ({"uri": "file:///elsewhere"}, "fetches no URI"),
        (other.upload_blob(b"x"), "has no blob"),
        ({"blob_uri": "_versions/1.manifest", "position": 0, "size": 1}, "own folder"),
    ]:
        with pytest.raises(pennon.InvalidInput, match=expected):
            table.upsert([{"id": 1, "file": b"fine"}, {"id": 2, "file": value}])
    with pytest.raises(pennon.InvalidInput, match="own folder"):
        table.read_blob({"blob_uri": "_blobs/../../other.lance/_blobs/x.blob", "position": 0, "size": 1})
    assert table.count() == 0
    eventually(lambda: not walk(folder, "t.lance/_blobs/*"), seconds=120)


def test_damage_to_a_blob_is_an_error_that_names_it(db, folder):
    table = db.create_table("t", SCHEMA, key="id")
    table.upsert([{"id": 1, "file": noise(200_000)}])
    table.compact()
    (path,) = folder.glob("t.lance/_blobs/*")
    stored = bytearray(path.read_bytes())
    stored[150_000] ^= 1
    path.write_bytes(stored)
    blob = table.get(1)["file"][0]
    assert table.read_blob(blob, 0, 100_000) == noise(200_000)[:100_000]
    with pytest.raises(pennon.Damaged, match=path.name):
        table.read_blob(blob)
    assert [path.name in problem for problem in table.verify()["problems"]] == [True]


def test_a_stock_table_with_blobs_of_each_kind_is_adopted_and_no_cleanup_loses_one(start_node, store):
    # Lance keeps these in the data file, in a shared file beside it, and in a file of their own.
    values = {0: None, 1: b"", 2: noise(100), 3: noise(100_000), 4: noise(5 * MIB), 5: noise(100, 1)}
    schema = pa.schema([("id", pa.int64()), ("title", pa.string()), lance.blob_field("file")])
    rows = pa.table([list(values), [None] * 6, lance.blob_array(list(values.values()))], schema=schema)
    options = {"storage_options": store.storage_options}
    lance.write_dataset(rows, store.table("t"), data_storage_version="2.2", **options)
    table = start_node(store=store).db.open_table("t", key="id")
    assert ours(table) == ours(table, at=1) == values and table.verify()["problems"] == []

    table.patch([{"id": key, "title": "patched"} for key in [2, 3]])
    table.upsert(pa.table({"id": [6], "file": lance.blob_array([b"new"])}))
    values[6] = b"new"
    table.optimize(older_than=0)
    dataset = lance.dataset(store.table("t"), **options)
    dataset.cleanup_old_versions(retain_versions=1, delete_unverified=True)
    assert ours(table) == theirs(dataset) == values


def test_a_blob_column_is_added_and_backfilled(db, folder):
    table = db.create_table("t", SCHEMA.remove(2), key="id")
    table.upsert({"id": [1, 2, 3]})
    table.add_columns(lance.blob_field("file"))
    table.backfill("file", [{"id": [2, 1], "file": [b"two", table.upload_blob(b"one")]}])
    table.optimize(older_than=0)
    assert ours(table) == theirs(lance.dataset(folder / "t.lance")) == {1: b"one", 2: b"two", 3: None}


def test_the_command_line_puts_and_gets_a_blob(cli, tmp_path):
    cli.load("t", pa.table({"id": [1, 2]}), "--key", "id")
    assert "Blob" in cli.run("alter", "t", "--add", "file:blob")[0]
    value = noise(3 * MIB).hex()
    (tmp_path / "value").write_text(value)
    cli.run("put-blob", "t", "1", "file", "value")
    cli.run("tag", "t", "first")
    cli.run("put-blob", "t", "1", "file", "-", stdin=b"piped")
    assert cli.run("get-blob", "t", "1", "file", "--offset", "1", "--length", "3")[0] == "ipe"
    assert cli.run("get-blob", "t", "1", "file", "--tag", "first")[0] == value
    assert "null" in cli.run("get-blob", "t", "2", "file", status=BAD_INPUT)[1]
    assert "no row" in cli.run("put-blob", "t", "3", "file", "value", status=BAD_INPUT)[1]
    assert "does not hold blobs" in cli.run("get-blob", "t", "1", "id", status=BAD_INPUT)[1]


def test_the_blobs_of_a_dropped_column_stay_once_a_restore_has_brought_it_back(node):
    table = node.db.create_table("t", SCHEMA.append(pennon.blob_field("cover")), key="id")
    table.upsert([{"id": 1, "file": table.upload_blob(b"film"), "cover": table.upload_blob(b"picture")}])
    whole = table.tag("whole")
    table.drop_columns("file")
    table.tag("without")
    table.restore(whole)
    table.delete_tag("whole")
    table.optimize(older_than=0)

    node.restart()
    table = node.db.open_table("t")
    table.optimize(older_than=0)
    assert ours(table) == {1: b"film"}


def test_a_keyless_table_keeps_its_blobs_through_a_delete_and_a_repair_finds_nothing_to_do(db, cli):
    table = db.create_table("t", SCHEMA)
    table.upsert({"id": [1, 2], "file": [b"one", b"two"]})
    table.delete(where="id = 1")
    table.upsert({"id": [3], "file": [b"three"]})
    table.flush()
    cli.run("repair", "t", "--yes")
    table.optimize(older_than=0)
    assert ours(table) == {2: b"two", 3: b"three"}


@pytest.mark.parametrize("kind", [pennon.Upsert, pennon.Patch])
def test_a_round_knows_a_row_by_its_blob_s_bytes(db, kind):
    table = db.create_table("t", SCHEMA, key="id", shards=2, feed=3600, rows=[{"id": key} for key in range(4)])
    files = [{"id": key, "file": file} for key, file in enumerate([b"", b"same", b"same", None])]
    assert table.write_stream([kind(files)], round=("job", 1)).duplicates == 0
    again = [kind(files[:1:-1]), kind([{"id": 1, "file": b"else"}, files[0]])]
    assert table.write_stream(again, round=("job", 1)).duplicates == 3
    assert ours(table) == {0: b"", 1: b"else", 2: b"same", 3: None}
    assert sum(len(batch.rows) for batch in table.changes(*table.cursors())) == 4 + 4 + 1


def test_a_file_past_the_limit_is_refused_before_it_is_sent(cli, db, folder):
    table = db.create_table("t", SCHEMA, key="id", rows=[{"id": 1}])
    with (cli.folder / "huge").open("wb") as file:
        file.truncate((2 << 30) + 1)
    with pytest.raises(pennon.Error, match="2.0 GiB, and this one has 2147483649"):
        table.upload_blob(cli.folder / "huge")
    assert "this one has 2147483649" in cli.run("put-blob", "t", "1", "file", "huge", status=BAD_INPUT)[1]
    assert not list(folder.glob("t.lance/_blobs/*"))
