"""The shapes of call made on a node, and all the waiting that an operation may do."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from functools import cache
from typing import Any, Protocol, TypeVar

from google.protobuf.message import Message

from .._errors import InvalidInput, Timeout, Unavailable
from .._messages import plain
from ..v1 import pennon_pb2 as pb
from .endpoint import Endpoint
from .outage import Outage

Progress = Callable[[str, dict[str, Any]], object]
"""Hears a job's stage, and its report so far."""

_T = TypeVar("_T")
_SERVICE = pb.DESCRIPTOR.services_by_name["Pennon"]


class Mailbox(Protocol[_T]):
    """A queue without a bound."""

    def put(self, item: _T) -> None: ...

    async def get(self, timeout: float | None) -> _T | None:
        """The next item, or None if the time runs out."""


class Replies(Protocol):
    """A call under way. Whoever starts one cancels it in the end."""

    async def next(self) -> Any:
        """The next reply, or None after the last."""

    def cancel(self) -> object: ...


class Duplex(Replies, Protocol):
    def send(self, request: bytes | None) -> None:
        """Queues a request, without waiting. None says that no more will come."""


class Connection(ABC):
    """A request is a message, or one that is serialised already. A failed call raises a `pennon.Error`."""

    def __init__(self, endpoint: Endpoint, resend: bool) -> None:
        self.address = endpoint.address
        self.resend = resend
        self._endpoint = endpoint
        self._channel: Any = None
        self._closed = False
        self._stub = cache(self._new_stub)

    @abstractmethod
    def _open(self) -> Any:
        """The channel."""

    def _new_stub(self, shape: str, method: str) -> Any:
        if self._closed:
            raise InvalidInput(f"the connection to {self.address} is closed")
        parse = getattr(pb, _SERVICE.methods_by_name[method].output_type.name).FromString
        return getattr(self._open(), shape)(f"/{_SERVICE.full_name}/{method}", _serialised, parse)

    async def close(self) -> None:
        self._closed = True
        self._stub.cache_clear()

    @abstractmethod
    async def call(self, method: str, request: Message | bytes, timeout: float | None) -> Any:
        """The one reply of a call."""

    @abstractmethod
    async def chunks(self, method: str, request: Message, timeout: float | None) -> list[Any]:
        """All the replies of a call."""

    @abstractmethod
    def replies(self, method: str, request: Message, timeout: float | None) -> Replies:
        """Starts a call with many replies. Unlike `chunks`, it can be cancelled part-way and leave nothing behind."""

    @abstractmethod
    def duplex(self, method: str) -> Duplex:
        """Starts a call with many requests and replies."""

    @abstractmethod
    def mailbox(self) -> Mailbox[Any]: ...

    @abstractmethod
    def spawn(self, work: Coroutine[Any, Any, None]) -> Callable[[], Awaitable[object]]:
        """Starts `work` beside the caller, and returns a way to wait for its end."""

    @abstractmethod
    async def compute(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Calls a function that may take long, without holding up an event loop."""

    @abstractmethod
    def each(self, items: Iterable[_T] | AsyncIterable[_T]) -> AsyncIterator[_T]:
        """The items of a user's iterable."""

    async def job(
        self, method: str, request: Message, progress: Progress | None, timeout: float | None
    ) -> dict[str, Any]:
        updates = self.replies(method, request, timeout)
        report: dict[str, Any] = {}
        try:
            while (update := await updates.next()) is not None:
                report = plain(update.report)
                if progress is not None:
                    progress(update.stage, report)
        finally:
            updates.cancel()
        return report

    async def insist(self, method: str, request: Message | bytes, timeout: float | None) -> Any:
        """Like `call`, for a request that is safe to repeat: it is sent until it is answered or its time is up."""
        started, left, outage = time.monotonic(), timeout, Outage(self.resend, timeout)
        while True:
            try:
                return await self.call(method, request, left)
            except Unavailable as error:
                pause = outage.pause_after(error)
                if timeout is not None and (left := timeout - (time.monotonic() - started) - pause) <= 0:
                    raise Timeout(f"gave up after {timeout} seconds: {error}") from None
            await self.sleep(pause)

    async def sleep(self, seconds: float) -> None:
        await self.mailbox().get(seconds)


def _serialised(request: Message | bytes) -> bytes:
    return request if isinstance(request, bytes) else request.SerializeToString()
