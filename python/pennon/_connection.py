"""The gRPC channel to one node, and the shapes of call made on it."""

import re
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import grpc
import pyarrow as pa
from google.protobuf.message import Message

from ._errors import InvalidInput, translate
from ._messages import Producer, plain
from .v1 import pennon_pb2 as pb

Progress = Callable[[str, dict[str, Any]], object]
"""Hears a job's stage, and its report so far."""

_SERVICE = pb.DESCRIPTOR.services_by_name["Pennon"]
_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|\[::1\]):\d+")
_OPTIONS = [
    # Replies are read on the calling thread, instead of on one that is started for each call.
    ("SingleThreadedUnaryStream", 1),
    # The retry layer holds a copy of each request, and there is no policy for it to follow.
    ("grpc.enable_retries", 0),
    # A node that restarts is found again quickly, and a new connection does not inherit an old one's wait.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    # A call without a deadline still ends if the node's machine vanishes.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
]


class Connection:
    def __init__(self, address: str) -> None:
        self.address = address
        target = address.removeprefix("http://").removesuffix("/")
        if not re.fullmatch(r"[^/\s]+:\d+", target):
            raise InvalidInput(f"a node's address is HOST:PORT, not {address!r}")
        proxy = ("grpc.enable_http_proxy", int(not _LOOPBACK.fullmatch(target)))
        self._channel = grpc.insecure_channel(target, [*_OPTIONS, proxy])
        self._idle_producers: deque[Producer] = deque()
        self._calls: dict[str, Any] = {}
        self._streams: dict[str, Any] = {}
        for method in _SERVICE.methods:
            path = f"/{_SERVICE.full_name}/{method.name}"
            parse = getattr(pb, method.output_type.name).FromString
            streams = method.output_type.name in ("RowChunk", "JobUpdate")
            shape = self._channel.unary_stream if streams else self._channel.unary_unary
            self._calls[method.name] = shape(path, None, parse)
            self._streams[method.name] = self._channel.stream_stream(path, None, parse)

    def close(self) -> None:
        self._channel.close()

    def call(self, method: str, request: Message, timeout: float | None) -> Any:
        """The one reply of a call."""
        try:
            return self._calls[method](request.SerializeToString(), timeout)
        except grpc.RpcError as error:
            raise translate(error, self.address) from None

    def chunks(self, method: str, request: Message, timeout: float | None) -> list[pb.RowChunk]:
        """The whole reply of a read."""
        try:
            return list(self._calls[method](request.SerializeToString(), timeout))
        except grpc.RpcError as error:
            raise translate(error, self.address) from None

    def write(self, table: str, change: int, arrow: bytes | pa.Buffer, timeout: float | None) -> int:
        try:
            producer = self._idle_producers.pop()
        except IndexError:
            producer = Producer()
        try:
            ack: pb.WriteAck = self._calls["Write"](producer.request(table, change, arrow), timeout)
        except grpc.RpcError as error:
            raise translate(error, self.address) from None
        # A failed write may still be on its way, so its producer is not used again.
        self._idle_producers.append(producer)
        return ack.rows

    def stream(self, method: str, requests: Iterator[bytes], timeout: float | None) -> Any:
        """A call that yields replies. Unlike those above, it can be cancelled part-way and leave nothing behind."""
        return self._streams[method](requests, timeout)

    def job(self, method: str, request: Message, progress: Progress | None, timeout: float | None) -> dict[str, Any]:
        updates = self.stream(method, iter([request.SerializeToString()]), timeout)
        report: dict[str, Any] = {}
        try:
            for update in self.replies(updates):
                report = plain(update.report)
                if progress is not None:
                    progress(update.stage, report)
        finally:
            updates.cancel()
        return report

    def replies(self, call: Any) -> Iterator[Any]:
        try:
            yield from call
        except grpc.RpcError as error:
            raise translate(error, self.address) from None
