"""Sends writes without waiting for each, sends them again after a break, and keeps count of what is acknowledged.

The caller's iterator runs on the caller's thread, since many sources are tied to theirs. A second thread, or task,
reads the calls, so that acknowledgements are heard and a break is mended even while the source has nothing to give.

A shard takes a batch that has been overtaken for a duplicate, so all that is in flight to it must be in one call. The
way changes only when nothing is in flight, or after a failure, when all of that is sent again whole through one node.
"""

import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field

from ._acknowledged import Acknowledged, Tally
from ._errors import Error, Timeout, Unavailable
from ._producer import Part
from ._shares import Shares
from ._steering import Steering
from ._transport import Connection, Duplex, Link, Mailbox, Outage, Route
from .v1 import pennon_pb2 as pb

# Enough in flight to cover a slow store's put.
_WINDOW_BYTES = 64 << 20
_WINDOW_PARTS = 4096


@dataclass
class _Sent:
    request: bytes
    ends_batch: bool
    calls: list[Duplex] = field(default_factory=list)
    """Each owes it an acknowledgement."""


class Pipeline:
    def __init__(
        self,
        connection: Connection,
        steering: Steering,
        progress: Callable[[Acknowledged], object] | None,
        timeout: float | None,
    ) -> None:
        self._connection = connection
        self._steering = steering
        self._progress = progress
        self._timeout = timeout
        # The caller's count of the window, which it brings up to date from `_freed` only when it must wait.
        self._window_bytes = self._window_parts = 0
        self._freed: Mailbox[int] = connection.mailbox()
        self._awaited: Mailbox[_Sent | None] = connection.mailbox()
        self._stop: Mailbox[bool] = connection.mailbox()
        self._tally = Tally()
        self._last_break: Unavailable | None = None
        self._failure: BaseException | None = None
        # Guards the fields below it, and is never held across a wait.
        self._lock = threading.Lock()
        self._unacknowledged: deque[_Sent] = deque()
        self._way: Route | Link = connection.nodes.pick()
        self._calls: dict[Link, Duplex] = {}
        self._stopped = False

    async def run(self, feed: Awaitable[None]) -> Acknowledged:
        """Runs `feed`, which calls `send`, and waits until all that it sent is acknowledged."""
        joined = self._connection.spawn(self._listen())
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
            self._awaited.put(None)
            await joined()

    async def send(self, parts: Iterable[Part]) -> None:
        for part in parts:
            await self._wait_until(self._has_room)
            way, shares = await self._steering.steer(part)
            if way is None and isinstance(self._way, Route):
                way = self._connection.nodes.pick()
            if way is not None and way is not self._way:
                await self._wait_until(lambda: not self._window_parts)
            self._window_bytes += len(part.request)
            self._window_parts += 1
            sent = _Sent(part.request, part.ends_batch)
            with self._lock:
                if not self._unacknowledged:
                    self._start_afresh(way or self._way)
                self._unacknowledged.append(sent)
                self._dispatch(sent, shares)
            self._awaited.put(sent)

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
        while self._calls:
            self._calls.popitem()[1].cancel()

    def _start_afresh(self, way: Route | Link) -> None:
        """A call that has ended while there was nothing to send is no failure."""
        if way is not self._way or any(call.is_over() for call in self._calls.values()):
            self._hang_up()
        self._way = way

    def _dispatch(self, sent: _Sent, shares: Shares | None) -> None:
        """Shares are ignored if a failure has ended their route meanwhile."""
        sent.calls = []
        for link, request in [(self._way, sent.request)] if isinstance(self._way, Link) else shares or ():
            if link not in self._calls:
                self._calls[link] = self._connection.duplex(link, "WriteStream")
            self._calls[link].send(request)
            sent.calls.append(self._calls[link])

    async def _listen(self) -> None:
        try:
            outage = Outage(self._connection.resend, self._timeout)
            while (sent := await self._awaited.get(None)) is not None:
                while (acks := await self._acknowledgements(sent, outage)) is None:
                    if not self._send_again():
                        return
                self._count(sent, acks)
                outage.end()
        except BaseException as error:
            self._failure = self._failure or error
            self._freed.put(0)

    async def _acknowledgements(self, sent: _Sent, outage: Outage) -> list[pb.WriteAck] | None:
        """None, after a pause, if it has to be sent again."""
        try:
            acks = [await call.next() for call in sent.calls]
            if any(ack is None for ack in acks):
                raise Unavailable(f"the node at {self._connection.address} ended the stream")
            return acks
        except Unavailable as error:
            self._last_break = error
            await self._stop.get(outage.pause_after(error))
        except Error:
            if isinstance(self._way, Link):
                raise
            # The table may not be as this client knows it, so one node gets to judge the whole batch.
            self._steering.may_split = False
        return None

    def _send_again(self) -> bool:
        """False once the stream is over."""
        with self._lock:
            if not self._stopped:
                self._hang_up()
                self._way = self._connection.nodes.pick()
                for sent in self._unacknowledged:
                    self._dispatch(sent, None)
            return not self._stopped

    def _count(self, sent: _Sent, acks: list[pb.WriteAck]) -> None:
        with self._lock:
            self._unacknowledged.popleft()
        for ack in acks:
            self._tally.add(ack, sent.ends_batch and ack is acks[-1])
        self._last_break = None
        if self._progress is not None:
            self._progress(self._tally.counts)
        self._freed.put(len(sent.request))
