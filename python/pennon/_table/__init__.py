"""The calls on one table. Each is written once, in the file for its topic, and serves both clients."""

import io
from collections.abc import AsyncGenerator
from typing import Any

import pyarrow as pa

from .._blobs import BlobFile, Descriptor, to_message
from .._reader import ScanReader, awaited_batches
from .._transport import Replies
from .._twins import Awaiting, Blocking
from .blobs import Blobs
from .columns import Columns
from .feed import Changes, Cursors, Feed
from .history import History, Version
from .jobs import Jobs
from .reads import Reads
from .writes import WRITE_TIMEOUT, Writes

__all__ = ["WRITE_TIMEOUT", "AsyncTable", "Changes", "Cursors", "Table", "Version"]


class _Calls(
    Blobs,
    Columns,
    Feed,
    History,
    Jobs,
    Writes,
):
    pass


class Table(Reads[pa.RecordBatchReader], _Calls, Blocking):
    """A table on a node. Threads may share it. Every `timeout` is in seconds, and None is no limit."""

    async def _batches(self, chunks: Replies) -> pa.RecordBatchReader:
        return ScanReader(chunks)

    def open_blob(self, blob: Descriptor) -> io.BufferedReader:
        """A value of a blob column as a binary file that can seek, and reads only the ranges that are asked for."""
        file = BlobFile(to_message(blob).size, lambda offset, length: self.read_blob(blob, offset, length))
        return io.BufferedReader(file, 1 << 18)

    def __arrow_c_schema__(self) -> Any:
        return self.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        """A new scan of the whole table, for DuckDB, Polars and others that take an Arrow stream."""
        return self.scan_batches().__arrow_c_stream__(requested_schema)


class AsyncTable(Reads[AsyncGenerator[pa.RecordBatch, None]], _Calls, Awaiting):
    """A `Table` whose calls are awaited. The tasks of one event loop may share it."""

    async def _batches(self, chunks: Replies) -> AsyncGenerator[pa.RecordBatch, None]:
        return awaited_batches(chunks)
