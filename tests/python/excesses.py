"""A request just past each stated limit, for the tests and the benchmarks.

Each function builds its request, and returns a call that sends it to a node and gives back the refusal.
"""

from contextlib import ExitStack

import grpc
import numpy as np
import pyarrow as pa

import documents
import pennon
import wire
from pennon.v1 import pennon_pb2 as pb

ARGUMENTS = ("--memory", "256MiB", "--max-connections", "16")
"""For the node, which also needs the table of `prepare`."""

EXCESSES = {}
"""By the limit's name: what the refusal must say, and the function."""


def prepare(node):
    documents.create(node.db).upsert(documents.rows(range(10)))
    columns = [("id", pa.string()), ("vector", pa.list_(pa.float32(), 1024)), pennon.blob_field("file")]
    node.db.create_table("named", pa.schema(columns), key="id")


def assert_serves(node):
    # The node may not yet have seen the excess connections close.
    wire.eventually(lambda: wire.request(node, "/status").status == 200)
    with pennon.connect(node.address) as db:
        assert (db.open_table("docs").count(), db.list_tables()) == (10, ["docs", "named"])


def excess(named):
    return lambda build: EXCESSES.update({build.__name__.replace("_", " "): (named, build)})


def rpc(method, request, code=grpc.StatusCode.OUT_OF_RANGE):
    encoded = request if isinstance(request, bytes) else request.SerializeToString()

    def send(node):
        with wire.channel(node) as opened:
            found, message = wire.call(opened, method, encoded)
        assert found is code, (found, message)
        return message

    return send


def write(table="docs", **change):
    return rpc("Write", pb.WriteRequest(table=table, **change))


def count(sql, parameters=b""):
    return rpc("Count", pb.CountRequest(table="docs", filter=pb.Filter(sql=sql, parameters=parameters)))


def search(words, **more):
    return rpc("Search", pb.SearchRequest(table="docs", text=pb.TextQuery(query=words), **more))


def create(columns, code=grpc.StatusCode.OUT_OF_RANGE, table="new", **more):
    schema = wire.ipc(pa.schema(columns).empty_table())
    return rpc("CreateTable", pb.CreateTableRequest(table=table, schema=schema, **more), code)


def http_refusal(reply, status):
    assert reply.status == status
    return reply.json["error"]


@excess("limit of 256 MiB")
def size_of_a_message():
    def send(node):
        with wire.Http2(node) as client:
            stream = client.open("/pennon.v1.Pennon/Write")
            client.send(stream, wire.framed(bytes(1000), (256 << 20) + 1))
            return client.ended(stream)["grpc-message"]

    return send


@excess("limit of 256 MiB")
def size_of_an_HTTP_body():
    def send(node):
        with wire.begin_post(node, (256 << 20) + 1) as opened:
            return http_refusal(wire.read_reply(opened), 413)

    return send


@excess("limit of 8 MiB")
def size_of_a_JSON_body():
    body = b"[" + b"0," * (4 << 20) + b"0]"
    return lambda node: http_refusal(wire.request(node, "/v1/table/docs/query", body), 413)


@excess("limit of 4 KiB")
def size_of_a_request_without_a_key():
    def send(node):
        with wire.channel(node) as opened:
            return opened.unary_unary("/grpc.health.v1.Health/Check").future(bytes(4097), wire.SECONDS).details()

    return send


@excess("431")
def size_of_headers():
    def send(node):
        with wire.connect(node) as opened:
            opened.sendall(b"GET /status HTTP/1.1\r\nx: ".ljust(64 << 10, b"x"))
            return opened.recv(1000).decode()

    return send


@excess("at most 100000 fields")
def fields_in_a_message():
    # Ten million empty column names, in `columns`.
    return rpc("Scan", b"\x1a\x80\xda\xc4\x09" + b"\x0a\x00" * 10_000_000)


@excess("limit of 256.0 MiB")
def decompressed_size():
    megabyte = pa.table({"id": [1], "text": ["x" * (1 << 20)]})
    return write(upsert=wire.ipc(pa.concat_tables([megabyte] * 257), "zstd"))


@excess("limit of 4000000 rows")
def rows_in_a_batch():
    return write(delete=wire.ipc(pa.table({"id": np.zeros(4_000_001, np.int8)})))


@excess("limit is 64.0 MiB")
def memory_of_a_write():
    return write("named", upsert=wire.ipc(pa.table({"id": ["a"] * 100_000})))


@excess("limit is 4096")
def size_of_a_key():
    return write("named", upsert=wire.ipc(pa.table({"id": ["a" * 4097]})))


@excess("256 bytes")
def size_of_a_producer_id():
    return write(upsert=wire.ipc(documents.rows([1])), producer="p" * 257, number=1)


@excess("limited to 2.0 GiB")
def size_of_a_blob():
    return rpc("UploadBlob", pb.UploadBlobRequest(table="named", size=(2 << 30) + 1))


@excess("2048 columns")
def columns():
    return create({f"c{number}": pa.int8() for number in range(2049)})


@excess("16 levels")
def nesting_of_a_column():
    kind = pa.int8()
    for _ in range(17):
        kind = pa.list_(kind)
    return create({"deep": kind})


@excess("255 bytes")
def size_of_a_column_name():
    return create({"c" * 256: pa.int8()})


@excess("1048576 bytes")
def size_of_a_fixed_size_value():
    return create({"wide": pa.binary((1 << 20) + 1)})


@excess("limit is 16")
def columns_in_a_key():
    names = [f"c{number}" for number in range(17)]
    return create(dict.fromkeys(names, pa.int32()), key=names)


@excess("1 to 1024 shards")
def shards():
    return create(documents.SCHEMA, grpc.StatusCode.INVALID_ARGUMENT, key=["id"], shards=1025)


@excess("200")
def size_of_a_table_name():
    return create(documents.SCHEMA, grpc.StatusCode.INVALID_ARGUMENT, table="t" * 201)


@excess("at most 4096 dimensions")
def dimensions_of_an_index():
    index = pb.Index(column="vector", vector=pb.VectorIndex())
    return create({"vector": pa.list_(pa.float32(), 4097)}, grpc.StatusCode.INVALID_ARGUMENT, indexes=[index])


@excess("at most 4194304")
def size_of_a_filter():
    return count("id = 1".ljust((4 << 20) + 1))


@excess("at most 64 deep")
def nesting_of_a_filter():
    return count("(" * 65 + "id = 1" + ")" * 65)


@excess("at most 100000 conditions")
def conditions_in_a_filter():
    return count(" or ".join(["id = 1"] * 100_001))


@excess("at most 64 words and operators")
def size_of_a_computed_condition():
    return count("id" + " + 1" * 100 + " = 0")


@excess("at most 33554432 bytes")
def size_of_parameters():
    return count(" or ".join(["text = $long"] * 33), wire.ipc(pa.table({"long": ["x" * (1 << 20)]})))


@excess("at most 100000")
def limit_and_offset():
    return search("fox", limit=100_000, offset=1)


@excess("limit is 16384")
def size_of_a_text_query():
    return search("x" * 16_385)


@excess("at most 4096 terms")
def terms_in_a_text_query():
    return search('"' + "x " * 4097 + '"')


def open_streams(stack, node, count):
    client = stack.enter_context(wire.Http2(node))
    return [client.begun(client.open("/pennon.v1.Pennon/WriteStream")) for _ in range(count)]


@excess("limit of 64 calls")
def calls():
    def send(node):
        with ExitStack() as stack:
            *taken, refused = open_streams(stack, node, 65)
        assert not any("grpc-status" in headers for headers in taken)
        return refused["grpc-message"]

    return send


@excess("limit of 16 connections")
def connections():
    def send(node):
        with ExitStack() as stack:
            *taken, refused = (open_streams(stack, node, 1)[0] for _ in range(17))
            assert not any("grpc-status" in headers for headers in taken)
            assert http_refusal(wire.request(node, "/status"), 503) == refused["grpc-message"]
        return refused["grpc-message"]

    return send
