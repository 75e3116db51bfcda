"""Sends writes without waiting for each, sends them again after a break, and keeps count of what is acknowledged.

The caller's iterator runs on the caller's thread, since many sources are tied to theirs. A second thread, or task,
owns the call, so that acknowledgements are heard and a break is mended even while the source has nothing to give.
"""

import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterable

from ._acknowledged import Acknowledged, Tally
from ._errors import Error, Timeout, Unavailable
from ._transport import Connection, Duplex, Mailbox, Outage
from .v1 import pennon_pb2 as pb

# Enough in flight to cover a slow store's put.
_WINDOW_BYTES = 64 << 20
_WINDOW_PARTS = 4096
_IDLE_PAUSE = 0.1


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
        self._tally = Tally()
        self._last_break: Unavailable | None = None
        self._failure: BaseException | None = None
        # Guards the fields below it, and is never held across a wait.
        self._lock = threading.Lock()
        self._unacknowledged: deque[tuple[bytes, bool]] = deque()
        self._call: Duplex | None = None
        self._stopped = False

    async def run(self, feed: Awaitable[None]) -> Acknowledged:
        """Runs `feed`, which calls `send`, and waits until all that it sent is acknowledged."""
        joined = self._connection.spawn(self._keep_calling())
        try:
            try:
                await feed
            except Exception:
                # The batches before a faulty one are good, so see them through.
                await self._wait_until(lambda: not self._window_parts)
                raise
            await self._wait_until(lambda: not self._window_parts)
            return self._tally.with_keys()
        except Error as error:
            error.acknowledged = self._tally.with_keys()
            raise
        finally:
            with self._lock:
                self._stopped = True
                self._hang_up()
            self._stop.put(True)
            await joined()

    async def send(self, requests: Iterable[tuple[bytes, bool]]) -> None:
        """Queues requests, each with whether it ends a batch."""
        for request, ends_batch in requests:
            await self._wait_until(self._has_room)
            self._window_bytes += len(request)
            self._window_parts += 1
            with self._lock:
                self._unacknowledged.append((request, ends_batch))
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
            outage = Outage(self._connection.resend, self._timeout)
            while (call := self._dial()) is not None:
                try:
                    while (ack := await call.next()) is not None:
                        self._count(ack)
                        outage.end()
                    raise Unavailable(f"the node at {self._connection.address} ended the stream")
                except Unavailable as error:
                    self._last_break = error
                    # An outage matters only while there is something to send.
                    pause = outage.pause_after(error) if self._unacknowledged else _IDLE_PAUSE
                await self._stop.get(pause)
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
            for request, _ in self._unacknowledged:
                self._call.send(request)
            return self._call

    def _count(self, ack: pb.WriteAck) -> None:
        with self._lock:
            request, ends_batch = self._unacknowledged.popleft()
        self._tally.add(ack, ends_batch)
        self._last_break = None
        if self._progress is not None:
            self._progress(self._tally.counts)
        self._freed.put(len(request))
