"""A table's upkeep, and its status."""

from typing import Any

from .. import _messages
from .._messages import Duration, build, seconds
from .._transport import Progress
from .._twins import operation
from ..v1 import pennon_pb2 as pb
from .base import Base


class Jobs(Base):
    @operation
    async def flush(self, *, progress: Progress | None = None, timeout: float | None = None) -> dict[str, Any]:
        """Writes the memtables out as generations.

        Like the other jobs, it calls `progress(stage, report)` as it goes, returns a report of what it did, and
        goes on if the caller stops waiting.
        """
        return await self._connection.job("Flush", pb.JobRequest(table=self.name), progress, timeout)

    @operation
    async def compact(self, *, progress: Progress | None = None, timeout: float | None = None) -> dict[str, Any]:
        """Flushes, then merges the generations into the base table, where stock Lance reads them."""
        return await self._connection.job("Compact", pb.JobRequest(table=self.name), progress, timeout)

    @operation
    async def optimize(
        self,
        older_than: Duration | None = None,
        *,
        retention: Duration | None = None,
        progress: Progress | None = None,
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """Compacts, then rewrites the base table's fragments and indexes and prunes old versions.

        `older_than` says which versions are old this once, and `retention` from now on. A number is in seconds.
        """
        request = build(
            pb.OptimizeRequest,
            table=self.name,
            older_than_seconds=seconds(older_than),
            retention_seconds=seconds(retention),
        )
        return await self._connection.job("Optimize", request, progress, timeout)

    @operation
    async def verify(self, *, progress: Progress | None = None, timeout: float | None = None) -> dict[str, Any]:
        """Checks checksums, key uniqueness and index coverage. The report lists what is wrong under "problems"."""
        return await self._connection.job("Verify", pb.JobRequest(table=self.name), progress, timeout)

    @operation
    async def status(self, *, disk: bool = False, timeout: float | None = None) -> dict[str, Any]:
        """The table's rows in each layer. `disk` also lists the store, to give its bytes by kind."""
        reply = await self._connection.call("Status", build(pb.StatusRequest, table=self.name, disk=disk), timeout)
        return dict(_messages.plain(reply.tables[0]))
