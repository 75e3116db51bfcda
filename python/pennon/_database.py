"""The calls on a node as a whole."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, Literal

import pyarrow as pa

from . import _indexes, _messages
from ._connection import Connection
from ._errors import InvalidInput
from ._indexes import Index
from ._ipc import END_OF_STREAM
from ._messages import Names, build
from ._table import Table
from ._values import CONVERSION_ERRORS
from .v1 import pennon_pb2 as pb

_REPEATED_KEYS = {
    "refuse": pb.OpenTableRequest.REPEATED_KEYS_REFUSE,
    "keep_first": pb.OpenTableRequest.REPEATED_KEYS_KEEP_FIRST,
    "keep_last": pb.OpenTableRequest.REPEATED_KEYS_KEEP_LAST,
}


def connect(address: str | None = None) -> Database:
    """The node at HOST:PORT, by default `PENNON_SERVER` or 127.0.0.1:7433. The first call opens the connection."""
    return Database(os.environ.get("PENNON_SERVER", "127.0.0.1:7433") if address is None else address)


class Database:
    """The tables of one node. Threads may share it. Every `timeout` is in seconds, and None is no limit."""

    def __init__(self, address: str) -> None:
        self._connection = Connection(address)

    def __repr__(self) -> str:
        return f"<pennon.Database at {self._connection.address}>"

    def __enter__(self) -> Database:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the connection, and any call that is under way on it."""
        self._connection.close()

    def create_table(
        self,
        name: str,
        schema: pa.Schema,
        key: Names | None = None,
        shards: int | None = None,
        indexes: Mapping[str, Index] | None = None,
        *,
        shard_by: str | None = None,
        timeout: float | None = None,
    ) -> Table:
        """Creates an empty table, with one shard by default.

        Without `key`, the key is what the schema marks as Lance's primary key. A table with none is append-only.
        `shard_by` is the key column whose hash picks a row's shard, by default the first.
        """
        try:
            columns = pa.schema(schema).serialize().to_pybytes()
        except CONVERSION_ERRORS as error:
            raise InvalidInput(f"schema must be an Arrow schema: {error}") from None
        request = build(
            pb.CreateTableRequest,
            table=name,
            schema=columns + END_OF_STREAM,
            key=_messages.names(key),
            shards=shards,
            shard_by=shard_by,
            indexes=[_indexes.to_message(column, index) for column, index in (indexes or {}).items()],
        )
        return Table(self._connection, self._connection.call("CreateTable", request, timeout))

    def open_table(
        self,
        name: str,
        key: Names | None = None,
        *,
        shards: int | None = None,
        repeated_keys: Literal["refuse", "keep_first", "keep_last"] = "refuse",
        timeout: float | None = None,
    ) -> Table:
        """Opens a table. A Lance table in the store that Pennon has not served yet is adopted.

        For adoption, `key` and `shards` apply if the table declares none, and `repeated_keys` says what to do
        about a key that it holds more than once.
        """
        if repeated_keys not in _REPEATED_KEYS:
            raise InvalidInput(f"repeated_keys must be one of {', '.join(_REPEATED_KEYS)}, not {repeated_keys!r}")
        repeated = _REPEATED_KEYS[repeated_keys]
        request = build(
            pb.OpenTableRequest, table=name, key=_messages.names(key), shards=shards, repeated_keys=repeated
        )
        return Table(self._connection, self._connection.call("OpenTable", request, timeout))

    def list_tables(self, *, timeout: float | None = None) -> list[str]:
        return list(self._connection.call("ListTables", pb.ListTablesRequest(), timeout).tables)

    def drop_table(self, name: str, *, purge: bool = False, timeout: float | None = None) -> dict[str, Any]:
        """Drops a table, and reports what was removed. An adopted table keeps its files unless `purge` is set."""
        request = build(pb.DropTableRequest, table=name, purge=purge)
        return dict(_messages.plain(self._connection.call("DropTable", request, timeout)))

    def status(self, *, disk: bool = False, timeout: float | None = None) -> dict[str, Any]:
        """The node's version and memory, and each table's `status`."""
        return dict(_messages.plain(self._connection.call("Status", build(pb.StatusRequest, disk=disk), timeout)))
