"""Reads a scan's reply as it arrives."""

import asyncio
import io
from collections.abc import AsyncGenerator, Callable
from typing import Any

import pyarrow as pa

from ._transport import Replies
from ._twins import finish


class _Chunks(io.RawIOBase):
    """A call's chunks as one file. Closing or dropping it cancels the call."""

    def __init__(self, fetch: Callable[[], Any], cancel: Callable[[], object]) -> None:
        self._chunks = iter(fetch, None)
        self._cancel = cancel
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
        self._cancel()
        self._failure = ValueError("the scan is closed")
        super().close()


class ScanReader(pa.ipc.RecordBatchStreamReader):  # type: ignore[misc]
    def __init__(self, replies: Replies) -> None:
        self._chunks = _Chunks(lambda: finish(replies.next()), replies.cancel)
        super().__init__(self._chunks)

    def close(self) -> None:
        self._chunks.close()
        super().close()


async def awaited_batches(replies: Replies) -> AsyncGenerator[pa.RecordBatch, None]:
    """Arrow's reader pulls its bytes, so it runs on a thread that asks the event loop for them."""
    loop = asyncio.get_running_loop()
    chunks = _Chunks(lambda: asyncio.run_coroutine_threadsafe(replies.next(), loop).result(), lambda: None)
    try:
        reader = iter(await asyncio.to_thread(pa.ipc.open_stream, chunks))
        while (batch := await asyncio.to_thread(next, reader, None)) is not None:
            yield batch
    finally:
        replies.cancel()
