"""Plain clients of a node's port, for what Pennon's own clients would never send."""

import http.client
import json
import selectors
import socket
import ssl
import struct
import time
from typing import NamedTuple
from urllib.parse import unquote

import grpc
import h2.connection
import h2.events
import pyarrow as pa
from prometheus_client.parser import text_string_to_metric_families

SECONDS = 60


def ipc(table, compression=None):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def channel(node):
    """With gRPC's default limits, and a connection of its own."""
    return grpc.insecure_channel(node.address, [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)])


def call(opened, method, *messages, key=None):
    """Calls a method of any shape with encoded messages. Returns the status code and its message."""
    metadata = [("authorization", f"Bearer {key}")] if key else None
    replies = opened.stream_stream(f"/pennon.v1.Pennon/{method}")(iter(messages), SECONDS, metadata)
    try:
        list(replies)
    except grpc.RpcError as error:
        return error.code(), error.details()
    return grpc.StatusCode.OK, ""


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


def connect(node):
    host, port = node.address.split(":")
    return socket.create_connection((host, int(port)), SECONDS)


def read_reply(opened):
    response = http.client.HTTPResponse(opened)
    response.begin()
    return Reply(response.status, response.headers, response.read())


def request(node, path, body=None, headers=None, authority=None):
    """HTTP/1.1: a GET, or a POST of bytes or JSON. With the file of an `authority` to trust, over TLS."""
    if authority:
        context = ssl.create_default_context(cafile=authority)
        connection = http.client.HTTPSConnection(node.address, timeout=SECONDS, context=context)
    else:
        connection = http.client.HTTPConnection(node.address, timeout=SECONDS)
    try:
        headers = {"content-type": "application/json"} | (headers or {})
        connection.request(
            "GET" if body is None else "POST", path, json.dumps(body) if isinstance(body, dict) else body, headers
        )
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())
    finally:
        connection.close()


def metrics(node):
    """By name, without `pennon_`, and then the values of the labels."""
    families = text_string_to_metric_families(request(node, "/metrics").body.decode())
    samples = (sample for family in families for sample in family.samples)
    return {(sample.name.removeprefix("pennon_"), *sample.labels.values()): sample.value for sample in samples}


def begin_post(node, length, sent=b"", path="/v1/table/big/merge_insert?on=id&when_not_matched_insert_all=true"):
    """A socket on which a request has been sent only this far."""
    opened = connect(node)
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\ncontent-length: {length}"
    opened.sendall(f"{head}\r\n\r\n".encode() + sent)
    return opened


def as_they_answer(sockets):
    with selectors.DefaultSelector() as selector:
        for opened in sockets:
            selector.register(opened, selectors.EVENT_READ)
        while ready := selector.select(SECONDS):
            yield selector.unregister(ready[0][0].fileobj).fileobj


def framed(message, length=None):
    return struct.pack(">BI", 0, len(message) if length is None else length) + message


class Http2:
    """One HTTP/2 connection, which sends and reads only when told to."""

    def __init__(self, node, opened=None):
        self.socket = opened or connect(node)
        self._address = node.address
        self.state = h2.connection.H2Connection()
        self.state.initiate_connection()
        self.headers, self._ended = {}, set()
        self._flush()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def open(self, path, method="POST", kind="application/grpc", end=False, **more):
        stream = self.state.get_next_available_stream_id()
        start = {":method": method, ":scheme": "http", ":authority": self._address, ":path": path}
        self.state.send_headers(stream, (start | {"content-type": kind} | more).items(), end_stream=end)
        self.headers[stream] = {}
        self._flush()
        return stream

    def send(self, stream, data, end=False):
        data = memoryview(data)
        while data and stream not in self._ended:
            size = min(len(data), self.state.local_flow_control_window(stream), self.state.max_outbound_frame_size)
            if size == 0:
                self.receive()
                continue
            self.state.send_data(stream, bytes(data[:size]), end_stream=end and size == len(data))
            data = data[size:]
            self._flush()

    def receive(self):
        """Takes in what has come, but makes no room for more of any reply."""
        received = self.socket.recv(1 << 20)
        if not received:
            raise ConnectionResetError
        for event in self.state.receive_data(received):
            if isinstance(event, h2.events.ResponseReceived | h2.events.TrailersReceived):
                self.headers[event.stream_id] |= {name.decode(): unquote(value) for name, value in event.headers}
            elif isinstance(event, h2.events.StreamEnded | h2.events.StreamReset):
                self._ended.add(event.stream_id)
        self._flush()

    def begun(self, stream):
        """The reply's headers."""
        while not self.headers[stream]:
            self.receive()
        return self.headers[stream]

    def ended(self, stream):
        """The headers and trailers of a short reply."""
        while stream not in self._ended:
            self.receive()
        return self.headers[stream]

    def _flush(self):
        self.socket.sendall(self.state.data_to_send())


def eventually(condition, seconds=SECONDS):
    """Waits for background work that nothing announces."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value
