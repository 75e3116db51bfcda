"""Sends batches without waiting for each, and keeps count of what is acknowledged.

The caller's iterator runs on the caller's thread, since many sources are tied to theirs. A second
thread reads the acknowledgements.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from queue import SimpleQueue
from typing import NamedTuple

import pyarrow as pa

from . import _ipc
from ._connection import Connection
from ._errors import Error, Timeout, Unavailable
from ._messages import Producer
from ._rows import split
from .v1 import pennon_pb2 as pb

# Parts this large fill a WAL entry well, and leave the node room for many at once.
_PART_BYTES = 8 << 20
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
    size: int
    total: Acknowledged


class UpsertStream:
    def __init__(
        self,
        connection: Connection,
        table: str,
        progress: Callable[[Acknowledged], object] | None,
        timeout: float | None,
    ) -> None:
        self._connection = connection
        self._table = table
        self._progress = progress
        self._timeout = timeout
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._call = connection.stream("WriteStream", iter(self._outbox.get, None), None)
        # Guards the fields below it.
        self._changed = threading.Condition()
        self._in_flight: deque[_Part] = deque()
        self._in_flight_bytes = 0
        self._acknowledged = Acknowledged(0, 0)
        self._failure: BaseException | None = None

    def run(self, batches: Iterable[pa.Table]) -> Acknowledged:
        reader = threading.Thread(target=self._read_acknowledgements, name="pennon-acks", daemon=True)
        reader.start()
        try:
            try:
                self._send(batches)
            except Exception:
                # The batches before a faulty one are good, so see them through.
                self._wait_until(lambda: not self._in_flight)
                raise
            self._wait_until(lambda: not self._in_flight)
            self._outbox.put(None)
            reader.join(self._timeout)
            if self._failure is not None and not isinstance(self._failure, Error):
                raise self._failure
            return self._acknowledged
        except Error as error:
            error.acknowledged = self._acknowledged
            raise
        finally:
            self._call.cancel()
            self._outbox.put(None)
            reader.join()

    def _send(self, batches: Iterable[pa.Table]) -> None:
        producer, rows = Producer(), 0
        for number, batch in enumerate(batches):
            end = rows + len(batch)
            for part in split(batch, _PART_BYTES):
                rows += len(part)
                request = producer.request(self._table, pb.WriteRequest.UPSERT_FIELD_NUMBER, _ipc.write(part))
                self._wait_until(self._has_room)
                with self._changed:
                    self._in_flight.append(_Part(len(request), Acknowledged(number + (rows == end), rows)))
                    self._in_flight_bytes += len(request)
                self._outbox.put(request)

    def _has_room(self) -> bool:
        return self._failure is None and self._in_flight_bytes < _WINDOW_BYTES and len(self._in_flight) < _WINDOW_PARTS

    def _wait_until(self, ready: Callable[[], bool]) -> None:
        """Each acknowledgement starts the timeout afresh."""
        with self._changed:
            while not ready():
                if self._failure is not None:
                    raise self._failure
                if not self._changed.wait(self._timeout):
                    address = self._connection.address
                    self._failure = Timeout(f"the node at {address} acknowledged nothing for {self._timeout} seconds")

    def _read_acknowledgements(self) -> None:
        failure: BaseException = Unavailable(f"the node at {self._connection.address} ended the stream")
        try:
            for _ in self._connection.replies(self._call):
                with self._changed:
                    size, self._acknowledged = self._in_flight.popleft()
                    self._in_flight_bytes -= size
                    self._changed.notify()
                if self._progress is not None:
                    self._progress(self._acknowledged)
        except BaseException as error:
            failure = error
        with self._changed:
            self._failure = self._failure or failure
            self._changed.notify()
