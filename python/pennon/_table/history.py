"""A table's versions and tags."""

from datetime import datetime, timezone
from typing import NamedTuple

from .. import _messages
from .._messages import At, build
from .._twins import operation
from ..v1 import pennon_pb2 as pb
from .base import Base


class Version(NamedTuple):
    """A version of the base table. It lacks the writes that were not yet merged at its time."""

    version: int
    time: datetime


class History(Base):
    @operation
    async def versions(self, *, timeout: float | None = None) -> list[Version]:
        """Oldest first."""
        reply = await self._connection.call("ListVersions", pb.HistoryRequest(table=self.name), timeout)
        return [
            Version(it.version, datetime.fromtimestamp(it.unix_micros / 1e6, timezone.utc)) for it in reply.versions
        ]

    @operation
    async def tags(self, *, timeout: float | None = None) -> dict[str, int]:
        """The version of each tag."""
        reply = await self._connection.call("ListTags", pb.HistoryRequest(table=self.name), timeout)
        return {tag.name: tag.version for tag in reply.tags}

    @operation
    async def tag(
        self, name: str, version: int | None = None, *, replace: bool = False, timeout: float | None = None
    ) -> int:
        """Names a version, by default one with every acknowledged write, and keeps it from cleanup. Returns it."""
        request = build(pb.CreateTagRequest, table=self.name, name=name, version=version, replace=replace)
        return int((await self._connection.call("CreateTag", request, timeout)).version)

    @operation
    async def delete_tag(self, name: str, *, timeout: float | None = None) -> None:
        await self._connection.call("DeleteTag", build(pb.DeleteTagRequest, table=self.name, name=name), timeout)

    @operation
    async def restore(self, at: At, *, timeout: float | None = None) -> int:
        """Makes the rows, columns and indexes those of a version or a tag, in a new version, which it returns."""
        reply = await self._connection.call("Restore", pb.RestoreRequest(table=self.name, at=_messages.at(at)), timeout)
        await self._refresh(timeout)
        return int(reply.version)
