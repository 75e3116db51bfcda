"""The connection of the asyncio client."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message import Message

from .._errors import translate
from .._twins import finish
from .blocking import BlockingConnection
from .connection import Connection, Duplex, Mailbox, Replies
from .endpoint import Endpoint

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
    def __init__(self, call: Any, address: str) -> None:
        self._call = call
        self._address = address

    async def next(self) -> Any:
        try:
            reply = await self._call.read()
        except grpc.RpcError as error:
            raise translate(error, self._address) from None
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

    def send(self, request: bytes | None) -> None:
        self._call.send(request)

    async def next(self) -> Any:
        return await asyncio.wrap_future(self._reader.submit(lambda: finish(self._call.next())))

    def cancel(self) -> None:
        self._call.cancel()


class AwaitingConnection(Connection):
    def __init__(self, endpoint: Endpoint, resend: bool) -> None:
        super().__init__(endpoint, resend)
        self._blocking = BlockingConnection(endpoint, resend)

    def _open(self) -> Any:
        # A channel belongs to the event loop that runs when it is made, so it waits for the first call.
        if self._channel is None:
            self._channel = self._endpoint.channel(grpc.aio)
        return self._channel

    async def close(self) -> None:
        await super().close()
        await self._blocking.close()
        if self._channel is not None:
            await self._channel.close()

    def _start(self, shape: str, method: str, request: object, timeout: float | None) -> Any:
        return self._stub(shape, method)(request, timeout=timeout, metadata=self._endpoint.metadata)

    async def call(self, method: str, request: Message | bytes, timeout: float | None) -> Any:
        try:
            return await self._start("unary_unary", method, request, timeout)
        except grpc.RpcError as error:
            raise translate(error, self.address) from None

    async def chunks(self, method: str, request: Message, timeout: float | None) -> list[Any]:
        try:
            return [chunk async for chunk in self._start("unary_stream", method, request, timeout)]
        except grpc.RpcError as error:
            raise translate(error, self.address) from None

    def replies(self, method: str, request: Message, timeout: float | None) -> Replies:
        return _Replies(self._start("unary_stream", method, request, timeout), self.address)

    def duplex(self, method: str) -> Duplex:
        return _Duplex(self._blocking.duplex(method))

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
