"""The shapes of call made on a node, which of them are tried again, and all the waiting that an operation may do."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from typing import Any, Protocol, TypeVar

from google.protobuf.message import Message

from .._errors import Timeout, Unavailable
from .._messages import plain
from ..v1 import pennon_pb2 as pb
from .endpoint import Endpoint
from .link import Link
from .nodes import Nodes
from .outage import Outage

Progress = Callable[[str, dict[str, Any]], object]
"""Hears a job's stage, and its report so far."""

_T = TypeVar("_T")
_Attempt = Callable[[Link, str, Any, float | None], Awaitable[_T]]
_ROUTED = {"Get", "Scan", "Count", "Search"}
_LOOKUPS = {"OpenTable", "ListTables", "DescribeTable", "DescribeNamespace", "Status", "ListVersions", "ListTags"}
_JOBS = {"Flush", "Compact", "Optimize", "Verify"}
_REPEATABLE = {*_ROUTED, *_LOOKUPS, *_JOBS, "ReadBlob", "Reshard"}
# Longer than a node holds a call while shards move.
_WORKING_SECONDS = 30.0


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
    def is_over(self) -> bool: ...

    def send(self, request: bytes | None) -> None:
        """Queues a request, without waiting. None says that no more will come."""


class _Begun:
    """A call whose first reply has been taken."""

    def __init__(self, first: Any, rest: Replies) -> None:
        self._first = [first]
        self._rest = rest

    async def next(self) -> Any:
        return self._first.pop() if self._first else await self._rest.next()

    def cancel(self) -> object:
        return self._rest.cancel()


class Connection(ABC):
    """A request is a message, or one that is serialised already. A failed call raises a `pennon.Error`.

    Where there are several nodes, a call that is safe to repeat goes on through another.
    """

    def __init__(self, endpoint: Endpoint, resend: bool) -> None:
        self.address = endpoint.address
        self.resend = resend
        self.nodes = Nodes(endpoint, learns=resend)
        self._is_unproven = self.nodes.several

    async def close(self) -> None:
        await self.nodes.close()

    @abstractmethod
    async def _call(self, link: Link, method: str, request: Message | bytes, timeout: float | None) -> Any: ...

    @abstractmethod
    async def _chunks(self, link: Link, method: str, request: Message, timeout: float | None) -> list[Any]: ...

    @abstractmethod
    def replies(self, link: Link, method: str, request: Message, timeout: float | None) -> Replies:
        """Starts a call with many replies, on one node."""

    @abstractmethod
    def duplex(self, link: Link, method: str) -> Duplex:
        """Starts a call with many requests and replies, on one node."""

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

    async def call(self, method: str, request: Message, timeout: float | None) -> Any:
        """The one reply of a call."""
        return await self._send(self._call, method, request, timeout)

    async def chunks(self, method: str, request: Message, timeout: float | None) -> list[Any]:
        """All the replies of a call."""
        return await self._send(self._chunks, method, request, timeout)

    async def stream(self, method: str, request: Message, timeout: float | None) -> Replies:
        """Returns at a call's first reply. Unlike `chunks`, it can be cancelled part-way and leave nothing behind."""
        return await self._send(self._begin, method, request, timeout)

    async def job(
        self, method: str, request: Message, progress: Progress | None, timeout: float | None
    ) -> dict[str, Any]:
        async def follow(link: Link, method: str, request: Message, timeout: float | None) -> dict[str, Any]:
            updates = self.replies(link, method, request, timeout)
            report: dict[str, Any] = {}
            try:
                while (update := await updates.next()) is not None:
                    report = plain(update.report)
                    if progress is not None:
                        progress(update.stage, report)
            finally:
                updates.cancel()
            return report

        return await self._send(follow, method, request, timeout)

    async def insist(self, method: str, request: Message | bytes, timeout: float | None, to: Link | None = None) -> Any:
        """Like `call`, but even a lone node is tried until it answers or the time is up. `to` is tried first."""
        return await self._repeat(self._call, method, request, timeout, to or self.nodes.pick())

    async def answering(self, timeout: float | None = None) -> Link:
        """The node for a call that cannot be repeated. Of several, it is one that has just answered."""
        if not self.nodes.several:
            return self.nodes.pick()
        started, failures = time.monotonic(), []
        for link in self.nodes.candidates():
            try:
                await self._call(link, "Identify", pb.IdentifyRequest(), _left(timeout, started))
            except Timeout:
                raise
            except Unavailable as error:
                failures.append(str(error))
            else:
                self._is_unproven = False
                return link
        raise Unavailable("; ".join(failures))

    async def sleep(self, seconds: float) -> None:
        await self.mailbox().get(seconds)

    async def _begin(self, link: Link, method: str, request: Message, timeout: float | None) -> Replies:
        replies = self.replies(link, method, request, timeout)
        try:
            return _Begun(await replies.next(), replies)
        except BaseException:
            replies.cancel()
            raise

    async def _send(self, attempt: _Attempt[_T], method: str, request: Any, timeout: float | None) -> _T:
        # Addresses that are all wrong are reported at once, and not waited for as nodes that have answered would be.
        if self._is_unproven or method not in _REPEATABLE:
            started = time.monotonic()
            link = await self.answering(timeout)
            timeout = _left(timeout, started)
        else:
            link = self.nodes.pick(request.table if method in _ROUTED else None)
        if self.nodes.several and method in _REPEATABLE:
            return await self._repeat(attempt, method, request, timeout, link)
        return await attempt(link, method, request, timeout)

    async def _repeat(self, attempt: _Attempt[_T], method: str, request: Any, timeout: float | None, link: Link) -> _T:
        started, left, outage = time.monotonic(), timeout, Outage(self.resend, timeout)
        while True:
            tried = time.monotonic()
            try:
                return await attempt(link, method, request, left)
            except Unavailable as error:
                # A job that ran for hours on its second node is not one long outage.
                if method in _JOBS and time.monotonic() - tried > _WORKING_SECONDS:
                    outage.end()
                pause = outage.pause_after(error)
                if (left := _left(timeout, started - pause)) == 0:
                    raise Timeout(f"gave up after {timeout} seconds: {error}") from None
            await self.sleep(pause)
            link = self.nodes.pick()


def _left(timeout: float | None, started: float) -> float | None:
    return None if timeout is None else max(0.0, timeout - (time.monotonic() - started))
