"""The connection of the blocking client. None of its coroutines ever suspends."""

import queue
import threading
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Iterator
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message import Message

from .._errors import InvalidInput, Unavailable
from .._twins import finish
from .connection import Connection, Duplex, Mailbox, Replies
from .link import Link, serialised
from .methods import method_named
from .sockets import Failed

_T = TypeVar("_T")
_FREQUENT = {"Get", "Scan", "Count", "Search", "Write"}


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
    def __init__(self, link: Link, method: str, requests: Iterator[Any], timeout: float | None) -> None:
        self._call = link.stub(grpc, "stream_stream", method)(requests, timeout, link.metadata)
        self._link = link
        self._is_cancelled = False

    async def next(self) -> Any:
        try:
            return next(self._call, None)
        except grpc.RpcError as error:
            raise Unavailable("the call was cancelled") if self._is_cancelled else self._link.failure(error) from None

    def cancel(self) -> None:
        self._is_cancelled = True
        self._call.cancel()


class BlockingDuplex(_Replies):
    def __init__(self, link: Link, method: str) -> None:
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        super().__init__(link, method, iter(self._outbox.get, None), None)

    def is_over(self) -> bool:
        return bool(self._call.done())

    def send(self, request: bytes | None) -> None:
        self._outbox.put(request)

    def cancel(self) -> None:
        super().cancel()
        self._outbox.put(None)


def _replies(link: Link, shape: str, method: str, request: bytes, timeout: float | None) -> list[Any]:
    sockets = link.sockets if method in _FREQUENT and link.sockets.suit(request, timeout) else None
    try:
        if sockets and (replies := sockets.call(method_named(method), request, link.metadata, timeout)) is not None:
            return replies
        answer = link.stub(grpc, shape, method)(request, timeout, link.metadata)
        replies = [answer] if shape == "unary_unary" else list(answer)
    except (grpc.RpcError, Failed) as error:
        raise link.failure(error) from None
    if sockets:
        sockets.add(timeout)
    return replies


class BlockingConnection(Connection):
    async def _call(self, link: Link, method: str, request: Message | bytes, timeout: float | None) -> Any:
        return _replies(link, "unary_unary", method, serialised(request), timeout)[0]

    async def _chunks(self, link: Link, method: str, request: Message, timeout: float | None) -> list[Any]:
        return _replies(link, "unary_stream", method, serialised(request), timeout)

    def replies(self, link: Link, method: str, request: Message, timeout: float | None) -> Replies:
        return _Replies(link, method, iter([request]), timeout)

    def duplex(self, link: Link, method: str) -> Duplex:
        return BlockingDuplex(link, method)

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
