"""Stores that earlier versions wrote still open whole, and files of a later format are refused."""

import json
import tarfile
import zlib

import lance
import pyarrow as pa
import pytest

import documents
import pennon
from format_fixtures import FIXTURES, answers
from harness import wal_entries

QUIET = {"PENNON_MAINTENANCE": "off"}
NAMES = sorted(path.name for path in FIXTURES.glob("*.tar.gz"))
assert NAMES


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_fixture_gives_its_answers_before_and_after_it_is_merged(start_node, folder, name):
    with tarfile.open(FIXTURES / name) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder.parent)
    recorded = json.loads((folder.parent / "answers.json").read_text())
    db = start_node(env=QUIET).db
    assert answers(db) == recorded
    for table in map(db.open_table, db.list_tables()):
        shards = table.status()["shards"]
        assert all(shard["generations"] > 0 and shard["replayed_rows"] > 0 for shard in shards)
        assert table.verify()["problems"] == []
        table.optimize()
    assert answers(db) == recorded


def crc(data):
    return zlib.crc32(data).to_bytes(4, "little")


def newer_entry(folder):
    sink = pa.BufferOutputStream()
    pa.ipc.new_stream(sink, pa.schema([], {"writer_epoch": "1", "pennon_format": "2"})).close()
    stream, path = sink.getvalue().to_pybytes(), wal_entries(folder)[-1]
    path.write_bytes(stream + b"PNW1" + crc(stream))
    return path


def newer_shard_manifest(folder):
    path = max(folder.glob("docs.lance/_mem_wal/*/manifest/*.binpb"), key=lambda path: path.stem[::-1])
    stored = path.read_bytes()
    # Field 1010 is 2.
    body = b"\x90\x3f\x02" + stored[6:]
    path.write_bytes(stored[:2] + crc(body) + body)
    return path


def newer_table(folder):
    lance.dataset(folder / "docs.lance").update_config({"pennon.format": "2"})
    return min(folder.glob("docs.lance/_versions/*.manifest"))


def newer_lance_file(folder):
    [path] = folder.glob("docs.lance/data/*")
    stored = path.read_bytes()
    path.write_bytes(stored[:-52] + b"PENNCRC3" + crc(b"PENNCRC3" + stored[-40:]) + stored[-40:])
    return path


def newer_catalog_record(folder):
    [path] = folder.glob(".catalog/*/docs")
    record = path.read_text().split("\n", 1)[1]
    path.write_text(f"pennon-catalog-2 {zlib.crc32(f'pennon-catalog-2{record}'.encode()):08x}\n{record}")
    return path


@pytest.mark.parametrize(
    "upgrade", [newer_entry, newer_shard_manifest, newer_table, newer_lance_file, newer_catalog_record]
)
def test_a_newer_format_is_refused_and_not_taken_for_damage(start_node, folder, upgrade):
    node = start_node(env=QUIET)
    docs = node.db.create_table("docs", documents.SCHEMA, key="id", properties={"owner": "search"})
    docs.upsert(documents.rows([1]))
    docs.compact()
    docs.upsert(documents.rows([2]))
    node.stop()
    path = upgrade(folder)
    stored = path.read_bytes()
    node.start()
    for call in docs.scan, lambda: node.db.repair_table("docs"):
        with pytest.raises(pennon.InvalidInput, match=f"{path.name} is in a newer format .* upgrade Pennon"):
            call()
    assert path.read_bytes() == stored


def test_a_column_of_an_unknown_type_is_refused_by_name(start_node, folder):
    node = start_node(env=QUIET)
    docs = documents.create(node.db)
    node.stop()
    [path] = folder.glob("docs.lance/_versions/*.manifest")
    rest = path.read_bytes()[12:].replace(b"int32", b"int99")
    path.write_bytes(b"PENNON\0\1" + crc(rest) + rest)
    node.start()
    with pytest.raises(pennon.InvalidInput, match='column "version" has the unknown type "int99"'):
        docs.count()
