"""Reads a scan's reply as it arrives."""

import io
from typing import Any

import pyarrow as pa

from ._connection import Connection


class _Chunks(io.RawIOBase):
    """A call's chunks as one file. Closing or dropping it cancels the call."""

    def __init__(self, connection: Connection, call: Any) -> None:
        self._call = call
        self._chunks = connection.replies(call)
        self._rest = memoryview(b"")
        self._failure: Exception | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        # Arrow takes a short read for the end of the stream, so fill the buffer, and go on failing once failed.
        if self._failure is not None:
            raise self._failure
        target, filled = memoryview(buffer), 0
        while filled < len(target) and (self._rest or self._fetch()):
            count = min(len(self._rest), len(target) - filled)
            target[filled : filled + count] = self._rest[:count]
            self._rest = self._rest[count:]
            filled += count
        return filled

    def _fetch(self) -> bool:
        try:
            self._rest = memoryview(next(filter(None, (chunk.arrow for chunk in self._chunks)), b""))
        except Exception as error:
            self._failure = error
            raise
        return bool(self._rest)

    def close(self) -> None:
        self._call.cancel()
        self._failure = ValueError("the scan is closed")
        super().close()


class ScanReader(pa.ipc.RecordBatchStreamReader):  # type: ignore[misc]
    def __init__(self, connection: Connection, call: Any) -> None:
        self._chunks = _Chunks(connection, call)
        super().__init__(self._chunks)

    def close(self) -> None:
        self._chunks.close()
        super().close()
