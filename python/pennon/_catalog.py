"""Namespaces, and where tables lie."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from ._errors import InvalidInput
from ._messages import build, plain
from ._transport import Connection
from ._twins import operation
from .v1 import pennon_pb2 as pb

Mode = Literal["create", "exist_ok", "overwrite"]
Strings = Mapping[str, str]
_MODES = {"create": pb.MODE_CREATE, "exist_ok": pb.MODE_EXIST_OK, "overwrite": pb.MODE_OVERWRITE}


def mode_message(mode: Mode) -> pb.Mode:
    if mode not in _MODES:
        raise InvalidInput(f"mode must be one of {', '.join(_MODES)}, not {mode!r}")
    return _MODES[mode]


def placement(location: object, storage_options: Strings | None, properties: Strings | None) -> pb.Placement:
    location = None if location is None else str(location)
    return build(pb.Placement, location=location, storage_options=storage_options, properties=properties)


class CatalogCalls:
    _connection: Connection

    @operation
    async def describe_table(self, name: str, *, timeout: float | None = None) -> dict[str, Any]:
        """A table's `location`, `properties` and harmless `storage_options`, and whether it is `external`."""
        return dict(plain(await self._connection.call("DescribeTable", build(pb.TableRequest, table=name), timeout)))

    @operation
    async def deregister_table(self, name: str, *, timeout: float | None = None) -> dict[str, Any]:
        """Merges every row into the base table, frees the name, and describes the table that it leaves behind."""
        return dict(plain(await self._connection.call("DeregisterTable", build(pb.TableRequest, table=name), timeout)))

    @operation
    async def create_namespace(
        self, name: str, properties: Strings | None = None, *, mode: Mode = "create", timeout: float | None = None
    ) -> None:
        """Creates a namespace, whose tables are then named `name/table`. Only an empty one can be overwritten."""
        request = build(pb.CreateNamespaceRequest, namespace=name, properties=properties, mode=mode_message(mode))
        await self._connection.call("CreateNamespace", request, timeout)

    @operation
    async def describe_namespace(self, name: str = "", *, timeout: float | None = None) -> dict[str, Any]:
        """A namespace's `properties`, `namespaces` and `tables`, by default the root's."""
        request = build(pb.NamespaceRequest, namespace=name)
        return dict(plain(await self._connection.call("DescribeNamespace", request, timeout)))

    @operation
    async def drop_namespace(self, name: str, *, cascade: bool = False, timeout: float | None = None) -> None:
        """Drops a namespace, and with `cascade` all that it holds. External tables keep their files."""
        request = build(pb.DropNamespaceRequest, namespace=name, cascade=cascade)
        await self._connection.call("DropNamespace", request, timeout)
