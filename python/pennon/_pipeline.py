"""Sends writes without waiting for each, sends them again after a break, and keeps count of what is acknowledged.

The caller's iterator runs on the caller's thread, since many sources are tied to theirs. A second thread, or task,
owns the call, so that acknowledgements are heard and a break is mended even while the source has nothing to give.
"""

import threading
from collections import deque
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from ._errors import Error, Timeout, Unavailable
from ._transport import Connection, Duplex, Mailbox, pauses

# Enough in flight to cover a slow store's put.
_WINDOW_BYTES = 64 << 20
_WINDOW_PARTS = 4096


class Acknowledged(NamedTuple):
    """How much of a stream is durable and searchable, counted from its start."""

    batches: int
    """Whole batches, as the caller passed them."""
    rows: int
    """Rows, which include those of a large batch's first parts."""


class _Part(NamedTuple):
    request: bytes
    total: Acknowledged


class Pipeline:
    def __init__(
        self, connection: Connection, progress: Callable[[Acknowledged], object] | None, timeout: float | None
    ) -> None:
        self._connection = connection
        self._progress = progress
        self._timeout = timeout
        # The caller's count of the window, which it brings up to date from `_freed` only when it must wait.
        self._window_bytes = self._window_parts = 0
        self._freed: Mailbox[int] = connection.mailbox()
        self._stop: Mailbox[bool] = connection.mailbox()
        self._acknowledged = Acknowledged(0, 0)
        self._last_break: Unavailable | None = None
        self._failure: BaseException | None = None
        # Guards the fields below it, and is never held across a wait.
        self._lock = threading.Lock()
        self._unacknowledged: deque[_Part] = deque()
        self._call: Duplex | None = None
        self._stopped = False

    async def run(self, feed: Callable[[], Awaitable[None]]) -> Acknowledged:
        """Runs `feed`, which calls `send`, and waits until all that it sent is acknowledged."""
        joined = self._connection.spawn(self._keep_calling())
        try:
            try:
                await feed()
            except Exception:
                # The batches before a faulty one are good, so see them through.
                await self._wait_until(lambda: not self._window_parts)
                raise
            await self._wait_until(lambda: not self._window_parts)
            return self._acknowledged
        except Error as error:
            error.acknowledged = self._acknowledged
            raise
        finally:
            with self._lock:
                self._stopped = True
                self._hang_up()
            self._stop.put(True)
            await joined()

    async def send(self, request: bytes, total: Acknowledged) -> None:
        """Queues a request. `total` is how far the stream has come once it is acknowledged."""
        await self._wait_until(self._has_room)
        self._window_bytes += len(request)
        self._window_parts += 1
        with self._lock:
            self._unacknowledged.append(_Part(request, total))
            if self._call is not None:
                self._call.send(request)

    def _has_room(self) -> bool:
        return self._failure is None and self._window_bytes < _WINDOW_BYTES and self._window_parts < _WINDOW_PARTS

    async def _wait_until(self, ready: Callable[[], bool]) -> None:
        """Each acknowledgement starts the timeout afresh."""
        while not ready():
            size = await self._freed.get(self._timeout if self._failure is None else 0)
            if size:
                self._window_bytes -= size
                self._window_parts -= 1
                continue
            if self._failure is None:
                cause = self._last_break or f"the node at {self._connection.address} did not answer"
                self._failure = Timeout(f"nothing was acknowledged for {self._timeout} seconds: {cause}")
            raise self._failure

    def _hang_up(self) -> None:
        if self._call is not None:
            self._call.cancel()

    async def _keep_calling(self) -> None:
        try:
            waits = pauses()
            while (call := self._dial()) is not None:
                try:
                    while await call.next() is not None:
                        self._count()
                        waits = pauses()
                    raise Unavailable(f"the node at {self._connection.address} ended the stream")
                except Unavailable as error:
                    if not self._connection.resend:
                        raise
                    self._last_break = error
                await self._stop.get(next(waits))
        except BaseException as error:
            self._failure = self._failure or error
            self._freed.put(0)

    def _dial(self) -> Duplex | None:
        """A new call that starts with every unacknowledged request, or None once the stream is over."""
        with self._lock:
            if self._stopped:
                return None
            self._hang_up()
            self._call = self._connection.duplex("WriteStream")
            for part in self._unacknowledged:
                self._call.send(part.request)
            return self._call

    def _count(self) -> None:
        with self._lock:
            request, self._acknowledged = self._unacknowledged.popleft()
        self._last_break = None
        if self._progress is not None:
            self._progress(self._acknowledged)
        self._freed.put(len(request))
