"""Small calls go over HTTP/1.1 sockets of the client's own, and keep the promises of those through grpcio."""

import functools
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pyarrow as pa
import pytest

import documents
import pennon
import wire
from documents import rows
from pennon.v1 import pennon_pb2 as pb
from test_tls import certify

KEY = "0123456789abcdef"
PULSE = b"\x80\0\0\0\0"


def sockets(table):
    return table._connection.nodes.pick().sockets


def with_socket(table):
    wire.eventually(lambda: table.count() is not None and sockets(table)._idle)
    return table


def forbid_grpcio(table, monkeypatch):
    stub = functools.cache(lambda *_: pytest.fail("the call went through grpcio"))
    monkeypatch.setattr(table._connection.nodes.pick(), "stub", stub)


@pytest.mark.parametrize("secure", [False, True])
def test_reads_writes_and_errors_need_no_grpcio(start_node, tmp_path, monkeypatch, secure):
    authority = secure and certify(tmp_path) / "ca.pem"
    tls = ["--tls-cert", str(tmp_path / "node.pem"), "--tls-key", str(tmp_path / "node.key")] if secure else []
    node = start_node(*tls, env={"PENNON_KEYS": KEY})
    with pennon.connect(node.address, api_key=KEY, tls=authority, resend=False) as db:
        table = db.create_table("t", pa.schema({"id": pa.int64(), "data": pa.binary()}), key="id")
        large = bytes(range(256)) * 20_000
        table.upsert([{"id": 1, "data": large}])
        forbid_grpcio(with_socket(table), monkeypatch)
        assert table.count("id = 2") == 0
        assert table.upsert([{"id": 2, "data": b"two"}], return_keys=True).keys.to_pylist() == [{"id": 2}]
        assert table.get([2, 1])["data"].to_pylist() == [b"two", large]
        with pytest.raises(pennon.InvalidInput, match="'é 100%'"):
            table.scan(columns=["é 100%"])
        assert table.count() == 2
        table._connection.nodes.pick().metadata = None
        with pytest.raises(pennon.Denied):
            table.count()


def test_a_node_that_another_authority_signed_gets_no_socket(start_node, tmp_path, tmp_path_factory):
    certify(tmp_path)
    node = start_node("--tls-cert", str(tmp_path / "node.pem"), "--tls-key", str(tmp_path / "node.key"))
    by_name = node.address.replace("127.0.0.1", "localhost")
    stranger = certify(tmp_path_factory.mktemp("stranger")) / "ca.pem"
    for address, tls in [(node.address, stranger), (node.address, True), (by_name, tmp_path / "ca.pem")]:
        with pennon.connect(address, tls=tls) as db, pytest.raises(OSError, match="CERTIFICATE_VERIFY_FAILED"):
            db._connection.nodes._endpoint.dial(address, wire.SECONDS)


def test_threads_each_get_their_own_answers(db):
    docs = documents.create(db)

    def work(key):
        docs.upsert(rows([key]))
        return documents.ids(docs.get([key]))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(200))) == [[key] for key in range(200)]
    assert len(sockets(docs)._idle) <= 8


def test_a_socket_that_the_node_has_closed_fails_no_call(node):
    docs = with_socket(documents.create(node.db))
    node.restart()
    assert docs.upsert(rows([1])).applied == 1


def test_a_late_reply_goes_to_no_later_call(node):
    docs = documents.create(node.db)
    docs.upsert(rows(range(3)))
    with_socket(docs)
    with node.paused(), pytest.raises(pennon.Timeout):
        docs.get([0], timeout=0.05)
    assert documents.ids(docs.get([1])) == [1]


def when_called(monkeypatch, table, action):
    """Runs `action` in the table's next call, between its request and the reply."""
    (opened,) = sockets(table)._idle
    reply = opened._reply
    monkeypatch.setattr(opened, "_reply", lambda *arguments: (action(), reply(*arguments))[1])


def test_an_interrupted_call_leaves_no_reply_behind(db, monkeypatch):
    docs = documents.create(db)
    docs.upsert(rows(range(3)))
    when_called(monkeypatch, with_socket(docs), lambda: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        docs.get([0])
    assert documents.ids(docs.get([1])) == [1]


def test_closing_ends_a_call_that_waits(node, monkeypatch):
    docs, is_sent = with_socket(documents.create(node.db)), threading.Event()
    when_called(monkeypatch, docs, is_sent.set)
    with ThreadPoolExecutor(1) as pool, node.paused():
        waiting = pool.submit(docs.count)
        assert is_sent.wait(wire.SECONDS)
        node.db.close()
        assert isinstance(waiting.exception(wire.SECONDS), pennon.Unavailable)
    with pytest.raises(pennon.InvalidInput, match="closed"):
        docs.count()


def test_a_call_without_a_timeout_gives_a_frozen_node_up(node):
    docs = with_socket(documents.create(node.db))
    sockets(docs)._idle[0]._silence = 0.05
    with node.paused(), pytest.raises(pennon.Unavailable, match="timed out"):
        docs.count()


def test_a_reply_that_is_long_in_coming_has_pulses(node):
    request = wire.framed(pb.IdentifyRequest().SerializeToString())
    head = "POST /pennon.v1.Pennon/Identify HTTP/1.1\r\ncontent-type: application/grpc\r\nte: trailers\r\n"
    with wire.connect(node) as opened, opened.makefile("rb") as reply:
        opened.sendall(f"{head}connection: close\r\ncontent-length: {len(request)}\r\n\r\n".encode())
        assert PULSE + b"\r\n" in iter(reply.readline, b"")
        opened.sendall(request)
        assert reply.read().endswith(b"\r\n0\r\ngrpc-status: 0\r\n\r\n")


def test_pulses_are_no_replies(db, monkeypatch):
    docs = with_socket(documents.create(db))
    (opened,) = sockets(docs)._idle
    sent = opened._socket

    class Slow:
        """Keeps the end of a request back until a pulse has come."""

        def __getattr__(self, name):
            return getattr(sent, name)

        def sendall(self, request):
            sent.sendall(request[:-1])
            sent.recv(1, socket.MSG_PEEK)
            sent.sendall(request[-1:])

    monkeypatch.setattr(opened, "_socket", Slow())
    assert docs.upsert(rows([1])).applied == 1


def test_grpcio_carries_every_call_where_only_http2_gets_through(node):
    documents.create(node.db).upsert(rows([1]))

    with wire.channel(node) as channel:

        class Balancer(grpc.GenericRpcHandler):
            def service(self, call):
                return grpc.unary_unary_rpc_method_handler(lambda request, _: channel.unary_unary(call.method)(request))

        balancer = grpc.server(ThreadPoolExecutor(1), [Balancer()])
        port = balancer.add_insecure_port("127.0.0.1:0")
        balancer.start()
        with pennon.connect(f"127.0.0.1:{port}", resend=False) as db:
            docs = db.open_table("docs")
            assert [docs.count(), docs.count(), len(sockets(docs)._idle)] == [1, 1, 0]
        balancer.stop(None)


def test_no_socket_goes_around_a_proxy(monkeypatch):
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:1")
    with pennon.connect("node.invalid:7433") as db:
        monkeypatch.setattr(db._connection.nodes._endpoint, "dial", lambda *_: pytest.fail("it dialled"))
        db._connection.nodes.pick().sockets.add(None)
