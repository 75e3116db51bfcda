"""Upserts and deletes."""

from collections.abc import AsyncIterable, Callable, Iterable

import pyarrow as pa

from .. import _ipc
from .._messages import Producer
from .._pipeline import Acknowledged, Pipeline
from .._rows import Keys, Rows, each_batch, size, split
from .._twins import operation
from ..v1 import pennon_pb2 as pb
from .base import Base

# A node slows a writer that outruns it, so a write is given long enough to sit out a merge.
WRITE_TIMEOUT = 120.0
_ATOMIC_BYTES = 64 << 20
# Parts this large fill a WAL entry well, and leave the node room for many at once.
_PART_BYTES = 8 << 20


class Writes(Base):
    @operation
    async def upsert(self, rows: Rows, *, timeout: float | None = WRITE_TIMEOUT) -> int:
        """Writes whole rows, and returns their number once they are durable and searchable.

        Up to 64 MiB is atomic in each shard, and more goes in parts. Where a key repeats, the later row wins.
        """
        return await self._upsert(rows, timeout)

    async def _upsert(self, rows: Rows, timeout: float | None) -> int:
        table = await self._connection.compute(self._encoder.table, rows)
        if size(table) > _ATOMIC_BYTES:
            return (await self._stream([table], None, timeout)).rows
        return await self._write(pb.WriteRequest.UPSERT_FIELD_NUMBER, _ipc.write(table), timeout)

    @operation
    async def upsert_stream(
        self,
        batches: Iterable[Rows] | AsyncIterable[Rows] | Rows,
        *,
        progress: Callable[[Acknowledged], object] | None = None,
        timeout: float | None = WRITE_TIMEOUT,
    ) -> Acknowledged:
        """Writes batches in order without waiting between them, and returns once all are acknowledged.

        A batch over 8 MiB goes in parts, each atomic by itself. `progress` hears of each acknowledgement, on
        another thread. `timeout` bounds the wait for the next one, not the whole stream. A `pennon.Error` says how
        far the stream got in `acknowledged`. An error from `batches` is raised as itself, once the batches before
        it are acknowledged.
        """
        return await self._stream(each_batch(batches), progress, timeout)

    @operation
    async def delete(self, keys: Keys, *, timeout: float | None = WRITE_TIMEOUT) -> None:
        """Deletes the rows of these keys. A missing key is no error."""
        await self._write(pb.WriteRequest.DELETE_FIELD_NUMBER, self._encoder.keys(keys), timeout)

    async def _write(self, change: int, arrow: bytes | pa.Buffer, timeout: float | None) -> int:
        try:
            producer = self._idle_producers.pop()
        except IndexError:
            producer = Producer()
        ack: pb.WriteAck = await self._connection.insist("Write", producer.request(self.name, change, arrow), timeout)
        # A failed write may still be on its way, so its producer is not used again.
        self._idle_producers.append(producer)
        return ack.rows

    async def _stream(
        self,
        batches: Iterable[Rows] | AsyncIterable[Rows],
        progress: Callable[[Acknowledged], object] | None,
        timeout: float | None,
    ) -> Acknowledged:
        pipeline, producer = Pipeline(self._connection, progress, timeout), Producer()

        async def feed() -> None:
            number = rows = 0
            async for batch in self._connection.each(batches):
                table = await self._connection.compute(self._encoder.table, batch)
                end = rows + len(table)
                for part in split(table, _PART_BYTES):
                    rows += len(part)
                    request = producer.request(self.name, pb.WriteRequest.UPSERT_FIELD_NUMBER, _ipc.write(part))
                    await pipeline.send(request, Acknowledged(number + (rows == end), rows))
                number += 1

        return await pipeline.run(feed)
