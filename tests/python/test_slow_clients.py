"""A slow or silent client holds up nobody."""

import threading
from contextlib import ExitStack, suppress

import pyarrow as pa
import pytest

import documents
import pennon
import wire
from pennon.v1 import pennon_pb2 as pb

BLOBS = pa.schema({"id": pa.int64(), "blob": pa.binary()})


def megabytes(count):
    return {"id": range(count), "blob": [bytes(1 << 20)] * count}


def reserved_mib(node):
    return wire.request(node, "/status").json["memory_reserved_bytes"] >> 20


def test_idle_and_half_spoken_connections_give_way_to_a_new_one(start_node):
    node = start_node("--max-connections", "4")
    documents.create(node.db)
    with ExitStack() as stack:
        writer = stack.enter_context(wire.Http2(node))
        stream = writer.open("/pennon.v1.Pennon/WriteStream")
        writer.begun(stream)
        silent = [stack.enter_context(wire.connect(node)) for _ in range(21)]
        for opened, start in zip(
            silent, [b"", b"GET /status HTTP/1.1\r\nhost", b"PRI * HTTP/2.0\r\n"] * 7, strict=True
        ):
            with suppress(ConnectionError):
                opened.sendall(start)
        assert wire.request(node, "/status").status == 200
        with suppress(ConnectionResetError):
            assert silent[0].recv(1) == b""
        request = pb.WriteRequest(table="docs", upsert=wire.ipc(documents.rows([1])))
        writer.send(stream, wire.framed(request.SerializeToString()), end=True)
        assert writer.ended(stream)["grpc-status"] == "0"
    with pennon.connect(node.address) as db:
        assert db.open_table("docs").count() == 1


def test_a_claimed_length_takes_no_memory_from_others(start_node):
    node = start_node("--memory", "64MiB")
    table = node.db.create_table("big", BLOBS, key="id")
    with ExitStack() as stack:
        claims = [stack.enter_context(wire.begin_post(node, 256 << 20, b"{")) for _ in range(20)]
        assert reserved_mib(node) == 0
        table.upsert(megabytes(8))
        for opened in claims:
            opened.setblocking(False)
            with pytest.raises(BlockingIOError):
                opened.recv(1)


@pytest.mark.parametrize("trickles", [False, True])
def test_a_half_sent_request_is_counted_and_loses_its_memory_to_one_that_waits(start_node, trickles):
    node = start_node("--memory", "64MiB")
    table = node.db.create_table("big", BLOBS, key="id")
    with wire.begin_post(node, 100 << 20, bytes(30 << 20)) as stalled:
        wire.eventually(lambda: reserved_mib(node) >= 30)
        table.upsert([{"id": 99}])
        assert reserved_mib(node) >= 30, "a small request needs none of that memory"
        done = threading.Event()

        def trickle():
            with suppress(ConnectionError):
                while trickles and not done.wait(0.05):
                    stalled.send(b" ")

        sender = threading.Thread(target=trickle)
        sender.start()
        try:
            table.upsert(megabytes(2), timeout=30)
        finally:
            done.set()
            sender.join()
        refusal = wire.read_reply(stalled)
    assert (refusal.status, table.count()) == (408, 3)
    assert "too slowly" in refusal.json["error"]


def test_only_so_many_requests_wait_for_memory(start_node):
    node = start_node("--memory", "64MiB")
    table = node.db.create_table("big", BLOBS, key="id")
    with ExitStack() as stack:
        begun = [stack.enter_context(wire.begin_post(node, 4 << 20, bytes(65 << 10))) for _ in range(600)]
        replies = (wire.read_reply(opened) for opened in wire.as_they_answer(begun))
        refusal = next(reply for reply in replies if reply.status != 408)
        assert refusal.status == 503 and "limit of 256 large requests" in refusal.json["error"]
        assert table.upsert([{"id": 1}]).rows == 1


def test_a_stream_that_idles_after_a_large_message_holds_nothing(start_node):
    node = start_node("--memory", "128MiB")
    table = node.db.create_table("big", BLOBS, key="id")
    request = wire.framed(pb.WriteRequest(table="big", upsert=wire.ipc(pa.table(megabytes(20)))).SerializeToString())
    with wire.Http2(node) as client:
        stream = client.open("/pennon.v1.Pennon/WriteStream")
        client.send(stream, request)
        wire.eventually(lambda: table.count() == 20)
        table.upsert(megabytes(2), timeout=30)
        client.send(stream, request, end=True)
        assert client.ended(stream)["grpc-status"] == "0"


def test_a_connection_that_piles_up_unread_replies_is_closed(start_node):
    node = start_node("--memory", "256MiB")
    table = node.db.create_table("big", BLOBS, key="id")
    table.upsert(megabytes(4))
    paused = table.scan_batches()
    with wire.Http2(node) as client:
        for _ in range(100):
            request = pb.GetRequest(table="big", keys=wire.ipc(pa.table({"id": [0]})))
            client.send(client.open("/pennon.v1.Pennon/Get"), wire.framed(request.SerializeToString()), end=True)
        with pytest.raises(ConnectionError):
            while True:
                client.receive()
    wire.eventually(lambda: reserved_mib(node) < 20)
    assert len(paused.read_all()) == 4


def test_silent_connections_do_not_keep_a_node_from_stopping(start_node):
    node = start_node("--grace", "1h")
    with wire.connect(node) as half, wire.Http2(node) as idle:
        half.sendall(b"GET /status HTTP/1.1\r\nhost")
        idle.ended(idle.open("/status", "GET", end=True))
        assert node.stop() == 0
