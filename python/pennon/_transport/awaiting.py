"""The connection of the asyncio client."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message import Message

from .._twins import finish
from .blocking import BlockingDuplex
from .connection import Connection, Duplex, Mailbox, Replies
from .link import Link

_T = TypeVar("_T")


class _Mailbox(Generic[_T]):
    def __init__(self) -> None:
        self._items: asyncio.Queue[_T] = asyncio.Queue()

    def put(self, item: _T) -> None:
        self._items.put_nowait(item)

    async def get(self, timeout: float | None) -> _T | None:
        try:
            return await asyncio.wait_for(self._items.get(), timeout)
        except asyncio.TimeoutError:
            return None


class _Replies:
    def __init__(self, call: Any, link: Link) -> None:
        self._call = call
        self._link = link

    async def next(self) -> Any:
        try:
            reply = await self._call.read()
        except grpc.RpcError as error:
            raise self._link.failure(error) from None
        return reply if isinstance(reply, Message) else None

    def cancel(self) -> None:
        self._call.cancel()


class _Duplex:
    """A blocking call, read on a thread of its own.

    If a call of `grpc.aio` ends while a request is being sent, its status is replaced by "Internal error from Core".
    That would hide whether to fix the batch or to send it again.
    """

    def __init__(self, call: Duplex) -> None:
        self._call = call
        self._reader = ThreadPoolExecutor(1, "pennon")

    def is_over(self) -> bool:
        return self._call.is_over()

    def send(self, request: bytes | None) -> None:
        self._call.send(request)

    async def next(self) -> Any:
        return await asyncio.wrap_future(self._reader.submit(lambda: finish(self._call.next())))

    def cancel(self) -> None:
        self._call.cancel()


def _start(link: Link, shape: str, method: str, request: object, timeout: float | None) -> Any:
    return link.stub(grpc.aio, shape, method)(request, timeout=timeout, metadata=link.metadata)


class AwaitingConnection(Connection):
    async def _call(self, link: Link, method: str, request: Message | bytes, timeout: float | None) -> Any:
        try:
            return await _start(link, "unary_unary", method, request, timeout)
        except grpc.RpcError as error:
            raise link.failure(error) from None

    async def _chunks(self, link: Link, method: str, request: Message, timeout: float | None) -> list[Any]:
        try:
            return [chunk async for chunk in _start(link, "unary_stream", method, request, timeout)]
        except grpc.RpcError as error:
            raise link.failure(error) from None

    def replies(self, link: Link, method: str, request: Message, timeout: float | None) -> Replies:
        return _Replies(_start(link, "unary_stream", method, request, timeout), link)

    def duplex(self, link: Link, method: str) -> Duplex:
        return _Duplex(BlockingDuplex(link, method))

    def mailbox(self) -> Mailbox[Any]:
        return _Mailbox()

    def spawn(self, work: Coroutine[Any, Any, None]) -> Callable[[], Awaitable[object]]:
        task = asyncio.create_task(work)
        return lambda: task

    async def compute(self, function: Callable[..., _T], *arguments: Any) -> _T:
        return await asyncio.to_thread(function, *arguments)

    async def each(self, items: Iterable[_T] | AsyncIterable[_T]) -> AsyncIterator[_T]:
        if isinstance(items, AsyncIterable):
            async for item in items:
                yield item
        else:
            for item in items:
                yield item
