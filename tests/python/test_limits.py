"""Past each stated limit comes a refusal that names it, and the node goes on serving."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pyarrow as pa
import pytest

import documents
import excesses
import wire
from pennon.v1 import pennon_pb2 as pb


@pytest.mark.parametrize("limit", excesses.EXCESSES)
def test_a_request_past_a_limit_is_refused_by_name(start_node, limit):
    node = start_node(*excesses.ARGUMENTS)
    excesses.prepare(node)
    named, build = excesses.EXCESSES[limit]
    assert named in build()(node)
    excesses.assert_serves(node)


@pytest.mark.parametrize("path", ["/status/search", "/v1/table/docs/query"])
def test_a_body_of_unstated_length_is_refused_once_it_passes_the_limit(node, path):
    documents.create(node.db)
    with wire.Http2(node) as client:
        stream = client.open(path, kind="application/json")
        client.send(stream, bytes((8 << 20) + 1), end=True)
        assert client.ended(stream)[":status"] == "413"


def test_clients_are_told_how_many_streams_a_connection_takes(node):
    with wire.Http2(node) as client:
        client.ended(client.open("/healthz", "GET", end=True))
        assert client.state.remote_settings.max_concurrent_streams == 256


def test_a_message_with_just_as_many_fields_as_allowed_reaches_its_handler(node):
    def scan(fields):
        request = pb.ScanRequest(table="nowhere", columns=pb.Columns(names=["id"] * (fields - 2)))
        with wire.channel(node) as opened:
            return wire.call(opened, "Scan", request.SerializeToString())[0]

    assert (scan(100_000), scan(100_001)) == (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.OUT_OF_RANGE)


def test_messages_are_read_alike_however_frames_cut_them(node):
    docs = documents.create(node.db)
    batches = [range(1), range(1, 3000), range(3000, 3002), range(3002, 6000)]
    requests = [pb.WriteRequest(table="docs", upsert=wire.ipc(documents.rows(keys))) for keys in batches]
    messages = [wire.framed(request.SerializeToString()) for request in requests]
    sent, starts = b"".join(messages), np.cumsum([0, *map(len, messages[:-1])])
    cuts = [0, *(start + offset for start in starts for offset in [1, 4, 5, 6, 14, 15]), len(sent)]
    with wire.Http2(node) as client:
        stream = client.open("/pennon.v1.Pennon/WriteStream")
        for start, end in zip(cuts, cuts[1:], strict=False):
            client.send(stream, sent[start:end], end=end == len(sent))
        assert client.ended(stream)["grpc-status"] == "0"
    assert docs.count() == 6000


@pytest.mark.parametrize("sent", ["whole", "compressed", "compressed, over HTTP", "without its vectors"])
def test_many_large_requests_at_once_take_turns_within_the_budget(start_node, sent):
    node = start_node("--memory", "64MiB")
    vector = pa.list_(pa.float32(), 1 << 16)
    table = node.db.create_table("big", pa.schema({"id": pa.int64(), "vector": vector}), key="id")
    rows = pa.table(
        {"id": range(48), "vector": pa.FixedSizeListArray.from_arrays(np.ones(48 << 16, "f4"), type=vector)}
    )
    arrow = wire.ipc(rows.select(["id"]) if "without" in sent else rows, "zstd" if "compressed" in sent else None)
    request = pb.WriteRequest(table="big", upsert=arrow).SerializeToString()

    def send(opened):
        if "HTTP" in sent:
            assert wire.request(node, "/v1/table/big/insert", arrow).status == 200
        else:
            assert wire.call(opened, "Write", request) == (grpc.StatusCode.OK, "")

    with wire.channel(node) as first, wire.channel(node) as second, ThreadPoolExecutor(40) as pool:
        list(pool.map(send, [first, second] * 20))
    assert table.count() == 48
    status = Path(f"/proc/{node.process.pid}/status").read_text()
    peak_kib, program_kib = (int(re.search(rf"{name}:\s*(\d+)", status)[1]) for name in ["VmHWM", "RssFile"])
    # Together they are 480 MiB.
    assert peak_kib - program_kib < 350 << 10
