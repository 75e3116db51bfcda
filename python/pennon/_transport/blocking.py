"""The connection of the blocking client. None of its coroutines ever suspends."""

import queue
import threading
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Iterator
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message import Message

from .._errors import InvalidInput, translate
from .._twins import finish
from .connection import Connection, Duplex, Mailbox, Replies
from .endpoint import Endpoint

_T = TypeVar("_T")


class _Mailbox(Generic[_T]):
    def __init__(self) -> None:
        self._items: queue.SimpleQueue[_T] = queue.SimpleQueue()

    def put(self, item: _T) -> None:
        self._items.put(item)

    async def get(self, timeout: float | None) -> _T | None:
        try:
            return self._items.get(timeout=timeout)
        except queue.Empty:
            return None


class _Replies:
    def __init__(self, call: Any, address: str) -> None:
        self._call = call
        self._address = address

    async def next(self) -> Any:
        try:
            return next(self._call, None)
        except grpc.RpcError as error:
            raise translate(error, self._address) from None

    def cancel(self) -> None:
        self._call.cancel()


class _Duplex(_Replies):
    def __init__(self, call: Any, address: str, outbox: queue.SimpleQueue[bytes | None]) -> None:
        super().__init__(call, address)
        self._outbox = outbox

    def send(self, request: bytes | None) -> None:
        self._outbox.put(request)

    def cancel(self) -> None:
        super().cancel()
        self._outbox.put(None)


class BlockingConnection(Connection):
    def __init__(self, endpoint: Endpoint, resend: bool) -> None:
        super().__init__(endpoint, resend)
        # Replies are read on the calling thread, instead of on one that is started for each call.
        self._channel = endpoint.channel(grpc, ("SingleThreadedUnaryStream", 1))

    def _open(self) -> Any:
        return self._channel

    async def close(self) -> None:
        await super().close()
        self._channel.close()

    async def call(self, method: str, request: Message | bytes, timeout: float | None) -> Any:
        try:
            return self._stub("unary_unary", method)(request, timeout, self._endpoint.metadata)
        except grpc.RpcError as error:
            raise translate(error, self.address) from None

    async def chunks(self, method: str, request: Message, timeout: float | None) -> list[Any]:
        try:
            return list(self._stub("unary_stream", method)(request, timeout, self._endpoint.metadata))
        except grpc.RpcError as error:
            raise translate(error, self.address) from None

    def replies(self, method: str, request: Message, timeout: float | None) -> Replies:
        return _Replies(self._stream(method, iter([request]), timeout), self.address)

    def duplex(self, method: str) -> Duplex:
        outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        return _Duplex(self._stream(method, iter(outbox.get, None), None), self.address, outbox)

    def _stream(self, method: str, requests: Iterator[Any], timeout: float | None) -> Any:
        return self._stub("stream_stream", method)(requests, timeout, self._endpoint.metadata)

    def mailbox(self) -> Mailbox[Any]:
        return _Mailbox()

    def spawn(self, work: Coroutine[Any, Any, None]) -> Callable[[], Awaitable[object]]:
        thread = threading.Thread(target=finish, args=[work], name="pennon", daemon=True)
        thread.start()
        return lambda: self.compute(thread.join)

    async def compute(self, function: Callable[..., _T], *arguments: Any) -> _T:
        return function(*arguments)

    async def each(self, items: Iterable[_T] | AsyncIterable[_T]) -> AsyncIterator[_T]:
        if not isinstance(items, Iterable):
            raise InvalidInput("an asynchronous iterable needs the client of pennon.connect_async")
        for item in items:
            yield item
