"""The change feed, and the settings and shards that govern streams."""

import time
from collections.abc import AsyncGenerator
from typing import NamedTuple

import pyarrow as pa

from .. import _ipc, _messages
from .._errors import CursorExpired, InvalidInput, Timeout, TooLarge, Unavailable
from .._messages import Duration, Names, build
from .._transport import Outage
from .._twins import iteration, operation
from ..v1 import pennon_pb2 as pb
from .base import Base


class Changes(NamedTuple):
    """A batch of the change feed."""

    rows: pa.Table
    """The columns asked for, then `_change`, `_order` and, if asked for, `_previous`."""
    cursor: str | None
    """Where to resume after this batch. None while a snapshot is unfinished."""


class Cursors(NamedTuple):
    earliest: str
    """Before the oldest change that is kept."""
    latest: str
    """After every write that was acknowledged before the call."""


class Feed(Base):
    @operation
    async def configure(
        self,
        *,
        feed: Duration | None = None,
        feed_previous: Names | None = None,
        wal_gap: Duration | None = None,
        deleted_keys: Duration | None = None,
        timeout: float | None = None,
    ) -> None:
        """Changes the settings that are given. They are as for `create_table`, and `feed=0` turns the feed off."""
        settings = _messages.settings(feed, feed_previous, wal_gap, deleted_keys)
        request = pb.ConfigureRequest(table=self.name, settings=settings)
        self._describe(await self._connection.call("Configure", request, timeout))

    @operation
    async def reshard(self, shards: int, *, shard_by: str | None = None, timeout: float | None = None) -> None:
        """Moves the table to a new set of shards. Writers wait for a moment, and producers and cursors go on.

        `shard_by` is the key column whose hash picks a row's shard, by default the one that does now.
        """
        request = build(pb.ReshardRequest, table=self.name, shards=shards, shard_by=shard_by)
        self._describe(await self._connection.call("Reshard", request, timeout))

    @operation
    async def cursors(self, *, timeout: float | None = None) -> Cursors:
        """The two ends of the change feed."""
        reply = await self._connection.insist("Cursors", pb.CursorsRequest(table=self.name), timeout)
        return Cursors(reply.earliest, reply.latest)

    @iteration
    async def changes(
        self,
        after: str | None = None,
        until: str | None = None,
        *,
        snapshot: bool = False,
        columns: Names | None = None,
        previous: Names | None = None,
        shard: int | None = None,
        shards: int | None = None,
        timeout: float | None = None,
    ) -> AsyncGenerator[Changes, None]:
        """Inserts, updates and deletes, in order for each key. The first batch is empty, and gives the schema.

        It starts `after` a cursor, by default at the present, and ends at `until` or else waits for more. With
        `snapshot` it first gives every row as an insert. `previous` names columns whose earlier values to give.
        `shard` reads one share of the keys, out of `shards`, which is by default the table's number.
        After a break it resumes by itself, unless that would repeat part of a snapshot.
        """
        if "" in (after, until):
            # The node would take it for no cursor, and start at the present.
            raise InvalidInput("a cursor cannot be empty")
        request = build(
            pb.ChangesRequest,
            table=self.name,
            after=after,
            until=until,
            snapshot=snapshot,
            shard=shard,
            shards=shards,
            columns=_messages.columns(columns),
            previous=_messages.names(previous),
        )
        deadline = None if timeout is None else time.monotonic() + timeout
        outage, resumable = Outage(self._connection.resend, timeout), True
        while True:
            left = None if deadline is None else deadline - time.monotonic()
            chunks, arrow = (
                self._connection.replies(self._connection.nodes.pick(self.name), "Changes", request, left),
                [],
            )
            try:
                while (chunk := await chunks.next()) is not None:
                    arrow.append(chunk.arrow)
                    if chunk.more:
                        continue
                    batch, arrow = Changes(_ipc.read(b"".join(arrow)), chunk.cursor or None), []
                    outage.end()
                    if batch.cursor is not None:
                        request.after, request.snapshot, resumable = batch.cursor, False, True
                    elif len(batch.rows):
                        resumable = False
                    yield batch
                return
            except TooLarge as error:
                raise (CursorExpired(str(error)) if "cursor" in str(error) else error) from None
            except Unavailable as error:
                if not resumable or isinstance(error, Timeout):
                    raise
                await self._connection.sleep(outage.pause_after(error))
            finally:
                chunks.cancel()
