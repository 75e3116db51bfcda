"""Reads a scan's reply as it arrives."""

import asyncio
import io
import sys
from collections.abc import AsyncGenerator, Callable
from typing import Any

import pyarrow as pa

from . import _ipc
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

    def read(self, size: int = sys.maxsize) -> Any:
        """Copies only what spans chunks, since Arrow takes any buffer."""
        # Arrow takes a short read for the end of the stream, so give all it asks, and go on failing once failed.
        if self._failure is not None:
            raise self._failure
        parts = []
        while size and (self._rest or self._fetch()):
            parts.append(self._rest[:size])
            self._rest, size = self._rest[size:], size - len(parts[-1])
        return parts[0] if len(parts) == 1 else b"".join(parts)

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


def joined(chunks: list[Any]) -> pa.Table:
    """Empties the list as it goes, so that the rows take the memory of the chunks before them."""
    if len(chunks) == 1:
        return _ipc.read(chunks[0].arrow)
    chunks.append(None)
    chunks.reverse()
    return pa.ipc.open_stream(_Chunks(chunks.pop, lambda: None)).read_all()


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
