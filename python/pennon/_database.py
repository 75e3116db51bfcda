"""The calls on a node as a whole."""

from __future__ import annotations

from os import PathLike
from typing import Any, Generic, Literal, TypeVar

import pyarrow as pa

from . import _indexes, _inference, _ipc, _messages
from ._catalog import CatalogCalls, Mode, Strings, mode_message, placement
from ._changes import Upsert
from ._errors import InvalidInput
from ._indexes import Indexes, Vector
from ._messages import Duration, Names, build
from ._producer import PART_BYTES
from ._rows import Encoder, Rows, split
from ._table import WRITE_TIMEOUT, AsyncTable, Table
from ._transport import Addresses, AwaitingConnection, BlockingConnection, Connection, Endpoint, Progress, Tls
from ._twins import Awaiting, Blocking, operation
from ._values import CONVERSION_ERRORS
from .v1 import pennon_pb2 as pb

_Table = TypeVar("_Table", bound=Table | AsyncTable)
_Self = TypeVar("_Self")
_REPEATED_KEYS = {
    "refuse": pb.OpenTableRequest.REPEATED_KEYS_REFUSE,
    "keep_first": pb.OpenTableRequest.REPEATED_KEYS_KEEP_FIRST,
    "keep_last": pb.OpenTableRequest.REPEATED_KEYS_KEEP_LAST,
}


def connect(address: Addresses = None, *, api_key: str | None = None, tls: Tls = None, resend: bool = True) -> Database:
    """The node at HOST:PORT, by default `PENNON_SERVER` or 127.0.0.1:7433. The first call opens the connection.

    Several nodes of a cluster go in a list, or have commas between. Calls go on through another when one fails.

    `api_key` defaults to `PENNON_API_KEY`. `tls` is True, or the file of the certificate authorities to trust, which
    defaults to `PENNON_TLS_CA`. Unless `resend` is False, a write that finds the node unavailable is sent again until
    its timeout, and is applied once. Only then does the client learn of other nodes, and call a table's owners.
    """
    return Database(BlockingConnection(Endpoint(address, api_key, tls), resend))


def connect_async(
    address: Addresses = None, *, api_key: str | None = None, tls: Tls = None, resend: bool = True
) -> AsyncDatabase:
    """Like `connect`, for asyncio."""
    return AsyncDatabase(AwaitingConnection(Endpoint(address, api_key, tls), resend))


def _adoption(
    name: str, key: Names | None, shards: int | None, sequence: str | None, repeated_keys: str
) -> pb.OpenTableRequest:
    if repeated_keys not in _REPEATED_KEYS:
        raise InvalidInput(f"repeated_keys must be one of {', '.join(_REPEATED_KEYS)}, not {repeated_keys!r}")
    fields = {"key": _messages.names(key), "shards": shards, "sequence": sequence}
    return build(pb.OpenTableRequest, table=name, repeated_keys=_REPEATED_KEYS[repeated_keys], **fields)


class _Calls(CatalogCalls, Generic[_Table]):
    _table: type[_Table]

    def __init__(self, connection: Connection) -> None:
        self.address = connection.address
        self._connection = connection

    def __repr__(self) -> str:
        return f"<pennon.{type(self).__name__} at {self.address}>"

    @operation
    async def close(self) -> None:
        """Ends the connection, and any call that is under way on it."""
        await self._connection.close()

    @operation
    async def create_table(
        self,
        name: str,
        schema: pa.Schema | None = None,
        key: Names | None = None,
        shards: int | None = None,
        indexes: Indexes | None = None,
        *,
        rows: Rows | None = None,
        shard_by: str | None = None,
        sequence: str | None = None,
        feed: Duration | None = None,
        feed_previous: Names | None = None,
        wal_gap: Duration | None = None,
        deleted_keys: Duration | None = None,
        mode: Mode = "create",
        location: str | PathLike[str] | None = None,
        storage_options: Strings | None = None,
        properties: Strings | None = None,
        timeout: float | None = None,
    ) -> _Table:
        """Creates a table, with one shard by default, and writes `rows` to it. Without `schema`, they give the types.

        Without `key`, the key is what the schema marks as Lance's primary key. With none, an upsert only adds rows.
        `shard_by` is the key column whose hash picks a row's shard, by default the first.

        For each key, the greatest value in the `sequence` column wins, and a deleted key's is remembered for
        `deleted_keys`. `feed` is how long the change feed keeps a change, and `feed_previous` the columns whose earlier
        values it records. `wal_gap` is the least time between a shard's puts.

        If the name is taken, `mode="exist_ok"` opens that table and writes nothing, and `"overwrite"` drops it once
        `rows` are known to fit the new one. A table with a `location` is external, so a drop keeps its files.
        """
        indexed = _indexes.pairs(indexes)
        if schema is None and rows is None:
            raise InvalidInput("a table needs a schema, or rows to take one from")
        if schema is None:
            vectors = [column for column, index in indexed if isinstance(index, Vector)]
            schema, rows = await self._connection.compute(_inference.infer, rows, vectors)
        try:
            columns = pa.schema(schema).serialize().to_pybytes()
        except CONVERSION_ERRORS as error:
            raise InvalidInput(f"schema must be an Arrow schema, or pass rows= to infer one: {error}") from None
        request = build(
            pb.CreateTableRequest,
            table=name,
            schema=columns + _ipc.END_OF_STREAM,
            key=_messages.names(key),
            shards=shards,
            shard_by=shard_by,
            mode=mode_message(mode),
            placement=placement(location, storage_options, properties),
            sequence=sequence,
            settings=_messages.settings(feed, feed_previous, wal_gap, deleted_keys),
            indexes=[_indexes.to_message(column, index) for column, index in indexed],
        )
        if rows is not None and request.mode == pb.MODE_OVERWRITE:
            rows = await self._tried(request, rows, timeout)
        info = await self._connection.call("CreateTable", request, timeout)
        table = self._table(self._connection, info)
        if rows is not None and info.is_new:
            await table._write(Upsert(rows), None, False, WRITE_TIMEOUT if timeout is None else timeout)
        return table

    async def _tried(self, request: pb.CreateTableRequest, rows: Rows, timeout: float | None) -> pa.Table:
        """`rows` as Arrow, once the node has said that the new table would take them all."""
        trial = pb.CreateTableRequest(trial=b"")
        trial.MergeFrom(request)
        schema = pa.ipc.open_stream((await self._connection.call("CreateTable", trial, timeout)).schema).schema
        encoded = await self._connection.compute(Encoder(schema, []).table, rows)
        for part in split(encoded, PART_BYTES):
            trial.trial = bytes(_ipc.write(part))
            await self._connection.call("CreateTable", trial, timeout)
        return encoded

    @operation
    async def open_table(
        self,
        name: str,
        key: Names | None = None,
        *,
        shards: int | None = None,
        sequence: str | None = None,
        repeated_keys: Literal["refuse", "keep_first", "keep_last"] = "refuse",
        wait: bool = False,
        timeout: float | None = None,
    ) -> _Table:
        """Opens a table. A Lance table in the store that Pennon has not served yet is adopted.

        For adoption, `key` and `shards` apply if the table declares none, and `repeated_keys` says what to do
        about a key that it holds more than once. With a `sequence` column, the greatest value is kept.

        With `wait`, a node that is unavailable is tried again, as it is for a write.
        """
        request = _adoption(name, key, shards, sequence, repeated_keys)
        send = self._connection.insist if wait else self._connection.call
        return self._table(self._connection, await send("OpenTable", request, timeout))

    @operation
    async def register_table(
        self,
        name: str,
        location: str | PathLike[str],
        key: Names | None = None,
        *,
        mode: Mode = "create",
        storage_options: Strings | None = None,
        properties: Strings | None = None,
        shards: int | None = None,
        sequence: str | None = None,
        repeated_keys: Literal["refuse", "keep_first", "keep_last"] = "refuse",
        timeout: float | None = None,
    ) -> _Table:
        """Adopts the Lance table at `location` where it lies, as `open_table` does one in the store.

        Write a secret among `storage_options` as `env:PENNON_SECRET_NAME`, a variable of the node's.
        """
        request = build(
            pb.RegisterTableRequest,
            table=name,
            mode=mode_message(mode),
            placement=placement(location, storage_options, properties),
            adoption=_adoption(name, key, shards, sequence, repeated_keys),
        )
        return self._table(self._connection, await self._connection.call("RegisterTable", request, timeout))

    @operation
    async def list_tables(self, *, timeout: float | None = None) -> list[str]:
        return list((await self._connection.call("ListTables", pb.ListTablesRequest(), timeout)).tables)

    @operation
    async def drop_table(self, name: str, *, purge: bool = False, timeout: float | None = None) -> dict[str, Any]:
        """Drops a table, and reports what was removed. An external table keeps its files unless `purge` is set."""
        request = build(pb.DropTableRequest, table=name, purge=purge)
        return dict(_messages.plain(await self._connection.call("DropTable", request, timeout)))

    @operation
    async def repair_table(
        self, name: str, *, progress: Progress | None = None, timeout: float | None = None
    ) -> dict[str, Any]:
        """Sets a table's damaged files aside and rebuilds what it can, even if the table cannot be opened.

        The report has the "problems" found, the "repairs" made, the "losses", and the folder that they were
        "set_aside" in.
        """
        return await self._connection.job("Repair", build(pb.JobRequest, table=name), progress, timeout)

    @operation
    async def status(self, *, disk: bool = False, timeout: float | None = None) -> dict[str, Any]:
        """The node's version and memory, and each table's `status`."""
        return dict(_messages.plain(await self._connection.call("Status", build(pb.StatusRequest, disk=disk), timeout)))


class Database(_Calls[Table], Blocking):
    """The tables of a node or a cluster. Threads may share it. Every `timeout` is in seconds, and None is no limit."""

    _table = Table

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncDatabase(_Calls[AsyncTable], Awaiting):
    """A `Database` whose calls are awaited. The tasks of one event loop may share it."""

    _table = AsyncTable

    async def __aenter__(self) -> AsyncDatabase:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
