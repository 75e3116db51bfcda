"""Upserts, patches, replacements and deletes, one at a time or as a stream."""

import os
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable
from typing import Any

from .._acknowledged import Acknowledged, Tally
from .._changes import Change, Delete, Encoded, Patch, Replace, Upsert
from .._errors import InvalidInput
from .._messages import Params, build
from .._pipeline import Pipeline
from .._producer import PART_BYTES, Part, Producer, fits
from .._rows import Keys, Rows, each_batch
from .._steering import Steering
from .._twins import operation
from ..v1 import pennon_pb2 as pb
from .base import Base

# A node slows a writer that outruns it, so a write is given long enough to sit out a merge.
WRITE_TIMEOUT = 120.0
_ATOMIC_BYTES = 64 << 20
# A smaller batch is forwarded in less time than it takes to open a stream to each owner.
_LEAST_SPLIT_BYTES = 1 << 20

_Progress = Callable[[Acknowledged], object] | None


class Writes(Base):
    @operation
    async def upsert(
        self,
        rows: Rows,
        *,
        if_absent: bool = False,
        skip_unchanged: str | None = None,
        return_keys: bool = False,
        producer: str | None = None,
        number: int | None = None,
        timeout: float | None = WRITE_TIMEOUT,
    ) -> Acknowledged:
        """Writes whole rows, and returns once they are durable and searchable. Where a key repeats, the later row wins.

        Up to 64 MiB is atomic in each shard, and more goes in parts. `if_absent` skips the rows whose keys exist, and
        `skip_unchanged` those whose value in that column equals the stored one.

        With a `producer` and a `number`, the batch is applied only if the number is above that producer's last.
        """
        change = Upsert(rows, if_absent=if_absent, skip_unchanged=skip_unchanged, number=number)
        return await self._write(change, producer, return_keys, timeout)

    @operation
    async def patch(
        self,
        rows: Rows,
        *,
        skip_unchanged: str | None = None,
        return_keys: bool = False,
        producer: str | None = None,
        number: int | None = None,
        timeout: float | None = WRITE_TIMEOUT,
    ) -> Acknowledged:
        """Like `upsert`, for the key and some columns. The others keep their values, and a missing key is skipped."""
        change = Patch(rows, skip_unchanged=skip_unchanged, number=number)
        return await self._write(change, producer, return_keys, timeout)

    @operation
    async def replace(
        self,
        rows: Rows,
        where: str,
        *,
        params: Params | None = None,
        skip_unchanged: str | None = None,
        return_keys: bool = False,
        producer: str | None = None,
        number: int | None = None,
        timeout: float | None = WRITE_TIMEOUT,
    ) -> Acknowledged:
        """Upserts `rows`, and deletes the other rows that match `where`. This is one request, atomic in each shard."""
        change = Replace(rows, where, params=params, skip_unchanged=skip_unchanged, number=number)
        return await self._write(change, producer, return_keys, timeout)

    @operation
    async def delete(
        self,
        keys: Keys = None,
        *,
        where: str | None = None,
        params: Params | None = None,
        return_keys: bool = False,
        producer: str | None = None,
        number: int | None = None,
        timeout: float | None = None,
    ) -> Acknowledged:
        """Deletes the rows of `keys`, or those that match `where`, however many. A missing key is no error.

        Rows given as `keys` may also hold the table's sequence column.
        """
        change = Delete(keys, where=where, params=params, number=number)
        return await self._write(change, producer, return_keys, timeout)

    @operation
    async def upsert_stream(
        self,
        batches: Iterable[Rows] | AsyncIterable[Rows] | Rows,
        *,
        if_absent: bool = False,
        skip_unchanged: str | None = None,
        return_keys: bool = False,
        producer: str | None = None,
        number: int | None = None,
        progress: _Progress = None,
        timeout: float | None = WRITE_TIMEOUT,
    ) -> Acknowledged:
        """`write_stream` for upserts alone. `number` is that of the first batch."""

        async def upserts(number: int | None) -> AsyncIterator[Change]:
            async for rows in self._connection.each(each_batch(batches)):
                yield Upsert(rows, if_absent=if_absent, skip_unchanged=skip_unchanged, number=number)
                number = None

        return await self._stream(upserts(number), Producer(self.name, producer), return_keys, progress, timeout)

    @operation
    async def write_stream(
        self,
        changes: Iterable[Change] | AsyncIterable[Change],
        *,
        return_keys: bool = False,
        producer: str | None = None,
        round: tuple[str, int] | None = None,
        progress: _Progress = None,
        timeout: float | None = WRITE_TIMEOUT,
    ) -> Acknowledged:
        """Applies changes in order without waiting between them, and returns once all are acknowledged.

        A batch over 8 MiB goes in parts, each atomic by itself. `progress` hears of each acknowledgement, on
        another thread or task. `timeout` bounds the wait for the next one, not the whole stream. A `pennon.Error` says
        how far the stream got in `acknowledged`. An error from `changes` is raised as itself, once the changes before
        it are acknowledged.

        With a `producer`, the first change needs a number, and one without follows the one before. A `round` is a name
        and a number for work that may be done again in other batches: a row sent before in that round is a duplicate.
        """
        sender = Producer(self.name, producer, round)
        return await self._stream(self._connection.each(changes), sender, return_keys, progress, timeout)

    @operation
    async def last_applied(self, producer: str, *, timeout: float | None = None) -> int | None:
        """The producer's highest number whose batch every shard has applied, if the table remembers one."""
        request = build(pb.LastAppliedRequest, table=self.name, producer=producer)
        reply: pb.LastAppliedResponse = await self._connection.insist("LastApplied", request, timeout)
        return reply.number if reply.HasField("number") else None

    async def _encoded(self, change: Any, return_keys: bool) -> Encoded:
        if not isinstance(change, Change):
            raise InvalidInput(f"a change is an Upsert, Patch, Replace or Delete, not {type(change).__name__}")
        encoded = await self._connection.compute(change._encode, self._encoder)
        encoded.options.return_keys = bool(return_keys)
        return encoded

    async def _write(self, change: Change, name: str | None, return_keys: bool, timeout: float | None) -> Acknowledged:
        encoded = await self._encoded(change, return_keys)
        producer = self._idle_producer() if name is None else Producer(self.name, name)
        if not fits(encoded, _ATOMIC_BYTES):
            return await self._pipe(producer.parts(encoded, change.number, whole=False), timeout)
        [part] = producer.parts(encoded, change.number, whole=True)
        route = self._connection.nodes.route(self.name)
        if route is not None and len(route.shards) > 1 and len(part.request) >= _LEAST_SPLIT_BYTES:
            done = await self._pipe([part], timeout)
        else:
            tally, owner = Tally(), None if route is None else self._splitter.owner(part, route)
            tally.add(await self._connection.insist("Write", part.request, timeout, owner), True)
            done = tally.with_keys()
        # A failed write may still be on its way, so only this path lets the producer be used again.
        if name is None:
            self._idle_producers.append(producer)
        return done

    def _pipeline(self, progress: _Progress, timeout: float | None) -> Pipeline:
        return Pipeline(self._connection, Steering(self._connection, self.name, self._splitter), progress, timeout)

    async def _pipe(self, parts: Iterable[Part], timeout: float | None) -> Acknowledged:
        pipeline = self._pipeline(None, timeout)
        return await pipeline.run(pipeline.send(parts))

    def _idle_producer(self) -> Producer:
        """Calls that overlap must not share a producer, nor may a forked process use its parent's."""
        try:
            producer = self._idle_producers.pop()
        except IndexError:
            return Producer(self.name)
        return producer if producer.process == os.getpid() else Producer(self.name)

    async def _stream(
        self,
        changes: AsyncIterator[Change],
        producer: Producer,
        return_keys: bool,
        progress: _Progress,
        timeout: float | None,
    ) -> Acknowledged:
        pipeline = self._pipeline(progress, timeout)

        async def feed() -> None:
            async for change in changes:
                encoded = await self._encoded(change, return_keys)
                await pipeline.send(producer.parts(encoded, change.number, whole=fits(encoded, PART_BYTES)))

        return await pipeline.run(feed())
