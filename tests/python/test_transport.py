"""Bad input gets an error that names its cause and leaves nothing behind, and plain gRPC clients are served."""

import struct

import grpc
import numpy as np
import pyarrow as pa
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import documents
import pennon
from documents import SCHEMA, WIDTH, row, rows
from harness import wal_entries, walk
from pennon.v1 import pennon_pb2 as pb

GOOD = rows(range(10, 20))


@pytest.fixture
def channel(node):
    """A channel with gRPC's default limits."""
    with grpc.insecure_channel(node.address, [("grpc.enable_http_proxy", 0)]) as opened:
        yield opened


def ipc(table):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def with_column(name, values):
    return GOOD.set_column(SCHEMA.get_field_index(name), name, [values])


BAD_BATCHES = {
    "wrong type": (with_column("version", ["one"] * 10), "'version'"),
    "fraction": (with_column("version", [0] * 9 + [0.5]), "'version'"),
    "overflow": (with_column("version", [0] * 9 + [2**40]), "'version'"),
    "narrow vectors": (with_column("vector", pa.array([[1, 2, 3]] * 10, pa.list_(pa.float32(), 3))), "'vector'"),
    "one narrow vector": (with_column("vector", [[1.0] * WIDTH] * 9 + [[1.0] * 3]), "'vector'"),
    "null key": (with_column("id", [*range(10, 19), None]), "'id'"),
    "no key": (GOOD.drop_columns("id"), "'id'"),
    "unknown column": (GOOD.append_column("txet", GOOD["text"]), "'txet'"),
    "repeated column": (GOOD.append_column("text", GOOD["text"]), "'text'"),
    "tombstone column": (GOOD.append_column("_tombstone", [[True] * 10]), "'_tombstone'"),
}


def test_a_bad_batch_is_refused_whole_and_never_logged(node, folder):
    docs = documents.create(node.db, shards=2)
    docs.upsert(rows(range(5)))
    logged = wal_entries(folder)
    for name, (batch, named) in BAD_BATCHES.items():
        with pytest.raises(pennon.InvalidInput, match=named):
            docs.upsert(batch)
        assert wal_entries(folder) == logged, name
    with pytest.raises(pennon.InvalidInput, match="'id'"):
        docs.delete([1, None])
    with pytest.raises(pennon.InvalidInput, match="'version'"):
        node.db.create_table("other", SCHEMA, key="id", indexes={"version": pennon.Text()})

    docs.upsert([row(5)])
    node.restart()
    assert node.db.list_tables() == ["docs"]
    documents.assert_holds(docs, dict.fromkeys(range(6), 0))


def test_another_order_lossless_casts_and_float64_lists_just_work(db):
    docs = documents.create(db)
    loose = {
        "vector": pa.array(GOOD["vector"].to_pylist(), pa.list_(pa.float64())),
        "text": GOOD["text"].cast(pa.large_string()).dictionary_encode(),
        "version": GOOD["version"].cast(pa.int64()),
        "id": GOOD["id"].cast(pa.uint8()),
    }
    docs.upsert(pa.table(loose))
    documents.assert_holds(docs, dict.fromkeys(range(10, 20), 0))


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"key": "di"}, "'di'"),
        ({"key": "vector"}, "'vector'"),
        ({"key": "id", "shards": 0}, "shard"),
        ({"key": "id", "shards": 100_000}, "shard"),
        ({"indexes": {"text": pennon.Vector()}}, "'text'"),
        ({"indexes": {"vector": pennon.Vector("manhattan")}}, "manhattan"),
        ({"indexes": {"text": "text"}}, "'text'"),
    ],
)
def test_a_bad_table_is_refused_and_leaves_its_name_free(db, arguments, named):
    with pytest.raises(pennon.InvalidInput, match=named):
        db.create_table("docs", SCHEMA, **arguments)
    assert db.list_tables() == []
    assert documents.create(db).count() == 0


def test_a_name_that_is_a_path_is_refused(db, folder, tmp_path):
    def files():
        return {path for path in walk(tmp_path) if "_cluster" not in path.parts}

    before = files()
    for name in [
        "",
        ".",
        "..",
        "../docs",
        "a//b",
        "a/../b",
        "a.lance/b",
        "a\\b",
        str(tmp_path / "docs"),
        "a\0b",
        "x" * 100_000,
    ]:
        for call in [lambda name: documents.create(db, name=name), db.open_table, db.drop_table]:
            with pytest.raises(pennon.InvalidInput, match="name"):
                call(name)
    assert files() == before


def test_a_search_may_name_its_ranking_column(db):
    docs = documents.create(db)
    docs.upsert(rows([1]))
    assert docs.search(text="fox", columns=["id", "_score"]).column_names == ["id", "_score"]
    assert docs.search(vector=row(1)["vector"], columns=["id", "_distance"]).column_names == ["id", "_distance"]


def test_opening_with_another_shard_count_is_refused(db):
    documents.create(db, shards=2)
    with pytest.raises(pennon.InvalidInput, match="has 2 shards, not 5"):
        db.open_table("docs", shards=5)


def test_a_string_compared_with_a_date_gets_advice(db):
    days = db.create_table("days", pa.schema({"day": pa.date32()}))
    with pytest.raises(pennon.InvalidInput, match="write date '"):
        days.count("day = '2024-01-01'")


def test_an_unknown_table_is_named(db):
    for call in [db.open_table, db.drop_table]:
        with pytest.raises(pennon.NotFound, match="nowhere"):
            call("nowhere")


def test_an_error_about_a_long_input_still_arrives(db):
    docs, long = documents.create(db), "é" * 50_000
    calls = [
        lambda: docs.count(f"{long} ="),
        lambda: docs.count(f"version = '{long}'"),
        lambda: docs.scan(columns=[long]),
        lambda: docs.search(vector=[1] * WIDTH, metric=long),
        lambda: docs.upsert(with_column("version", [long] * 10)),
    ]
    for call in calls:
        with pytest.raises(pennon.InvalidInput) as raised:
            call()
        # gRPC turns a message that overflows its headers into an error about sizes.
        assert not isinstance(raised.value, pennon.TooLarge)


def with_body_length(stream, length):
    """An IPC stream whose first batch claims a body of `length` bytes."""
    reader = pa.ipc.MessageReader.open_stream(stream)
    reader.read_next_message()
    batch = reader.read_next_message()
    metadata = batch.metadata.to_pybytes()
    lying = metadata.replace(struct.pack("<q", batch.body.size), struct.pack("<q", length), 1)
    assert lying != metadata
    return stream.replace(metadata, lying, 1)


def damaged_streams(stream):
    return {
        "huge body": with_body_length(stream, 2**60),
        "negative body": with_body_length(stream, -1),
        "huge header": stream[:4] + struct.pack("<i", 2**31 - 1) + stream[8:],
        "cut in the body": stream[:-100],
        "cut in the schema": stream[:50],
        "empty": b"",
        "not Arrow": b"id,text\n1,a\n",
    }


def test_a_lying_or_cut_off_message_is_refused(node, channel):
    docs = documents.create(node.db)
    write = channel.unary_unary("/pennon.v1.Pennon/Write", pb.WriteRequest.SerializeToString)
    get = channel.unary_stream("/pennon.v1.Pennon/Get", pb.GetRequest.SerializeToString)
    calls = [
        (GOOD, lambda arrow: write(pb.WriteRequest(table="docs", upsert=arrow))),
        (pa.table({"id": range(99)}), lambda arrow: write(pb.WriteRequest(table="docs", delete=arrow))),
        (pa.table({"id": range(99)}), lambda arrow: list(get(pb.GetRequest(table="docs", keys=arrow)))),
    ]
    for table, call in calls:
        for name, arrow in damaged_streams(ipc(table)).items():
            with pytest.raises(grpc.RpcError) as raised:
                call(arrow)
            assert raised.value.code() is grpc.StatusCode.INVALID_ARGUMENT, name
    with pytest.raises(grpc.RpcError) as raised:
        write(pb.WriteRequest(table="docs"))
    assert raised.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    docs.upsert([row(1)])
    documents.assert_holds(docs, {1: 0})


def test_a_damaged_wal_entry_is_named_and_other_tables_are_served(node, folder):
    docs = documents.create(node.db)
    docs.upsert(GOOD)
    entry = wal_entries(folder)[-1]
    other = documents.create(node.db, name="other")
    node.kill()
    intact = entry.read_bytes()
    for damaged in [*damaged_streams(intact).values(), intact.replace(b"brown", b"crown", 1)]:
        entry.write_bytes(damaged)
        node.start()
        with pytest.raises(pennon.Damaged, match=entry.name):
            docs.count()
        assert other.count() == 0
        node.kill()
    entry.write_bytes(intact)
    node.start()
    documents.assert_holds(docs, dict.fromkeys(range(10, 20), 0))


def test_a_reply_over_4_mib_reaches_a_client_with_default_limits(db, channel):
    schema = pa.schema({"id": pa.int64(), "vector": pa.list_(pa.float32(), 768), "blob": pa.binary()})
    table = db.create_table("wide", schema, key="id")
    vectors = np.random.default_rng(1).random((2000, 768), np.float32)
    blobs = [b"x" * (5 << 20)] + [None] * 1999
    table.upsert({"id": range(2000), "vector": vectors, "blob": blobs})

    scan = channel.unary_stream("/pennon.v1.Pennon/Scan", pb.ScanRequest.SerializeToString, pb.RowChunk.FromString)
    scanned = pa.ipc.open_stream(b"".join(chunk.arrow for chunk in scan(pb.ScanRequest(table="wide")))).read_all()
    for found in [scanned, table.get(range(2000)), table.search(vector=vectors[0], limit=2000)]:
        assert found.sort_by("id")["blob"].to_pylist() == blobs
        assert np.array_equal(np.stack(found.sort_by("id")["vector"].to_numpy()), vectors)


def test_a_write_over_the_limit_names_it_and_applies_nothing(db):
    table = db.create_table("t", pa.schema({"id": pa.int64(), "blob": pa.binary()}), key="id")
    with pytest.raises(pennon.TooLarge, match=f"256 MiB|{256 << 20}"):
        table.upsert([{"id": 1, "blob": bytes(257 << 20)}])
    assert table.count() == 0


def test_health_says_serving(channel):
    for service in ["", "pennon.v1.Pennon"]:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
        assert reply.status == health_pb2.HealthCheckResponse.SERVING


def test_reflection_describes_the_api(channel):
    ask = reflection_pb2.ServerReflectionRequest
    requests = iter([ask(list_services=""), ask(file_containing_symbol="pennon.v1.Pennon")])
    listed, described = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(requests)
    assert "pennon.v1.Pennon" in [service.name for service in listed.list_services_response.service]
    (service,) = FileDescriptorProto.FromString(described.file_descriptor_response.file_descriptor_proto[0]).service
    assert [method.name for method in service.method] == list(pb.DESCRIPTOR.services_by_name["Pennon"].methods_by_name)
