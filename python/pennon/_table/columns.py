"""Changes of a table's columns and indexes, and the filling of a column. Writes may go on during each."""

from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import pyarrow as pa

from .. import _indexes, _ipc, _messages
from .._errors import Error, InvalidInput
from .._exchange import Exchange
from .._messages import Names, build
from .._rows import Rows, each_batch, split
from .._transport import Progress
from .._twins import operation
from ..v1 import pennon_pb2 as pb
from .base import Base

_PART_BYTES = 4 << 20


class Columns(Base):
    @operation
    async def refresh(self, *, timeout: float | None = None) -> None:
        """Reads `schema`, `key` and `indexes` again, after someone else has changed them."""
        await self._refresh(timeout)

    @operation
    async def add_columns(
        self,
        columns: Mapping[str, pa.DataType | str] | pa.Field | Iterable[pa.Field],
        *,
        progress: Progress | None = None,
        timeout: float | None = None,
    ) -> None:
        """Adds columns, all or none. One that is given a type or a field is null in every row.

        One that is given a SQL expression has its value in the rows that exist. Later writes bring their own.
        """
        if isinstance(columns, Mapping):
            alterations = [_new_column(name, value) for name, value in columns.items()]
        else:
            alterations = [_null_column(field) for field in ([columns] if isinstance(columns, pa.Field) else columns)]
        await self._alter(alterations, progress, timeout)

    @operation
    async def rename_columns(self, names: Mapping[str, str], *, timeout: float | None = None) -> None:
        """Gives each column a new name, in order."""
        renames = [pb.Alteration(rename=build(pb.Rename, column=old, name=new)) for old, new in names.items()]
        await self._alter(renames, None, timeout)

    @operation
    async def drop_columns(self, columns: Names, *, timeout: float | None = None) -> None:
        """Drops columns with their indexes. The version before still has them."""
        await self._alter([build(pb.Alteration, drop=name) for name in _messages.names(columns) or ()], None, timeout)

    @operation
    async def allow_nulls(self, columns: Names, *, timeout: float | None = None) -> None:
        """Makes columns nullable."""
        loosened = [build(pb.Alteration, allow_nulls=name) for name in _messages.names(columns) or ()]
        await self._alter(loosened, None, timeout)

    @operation
    async def create_index(
        self,
        column: str,
        index: _indexes.Index,
        *,
        name: str | None = None,
        replace: bool = False,
        progress: Progress | None = None,
        timeout: float | None = None,
    ) -> None:
        """Returns once the index covers every row. With `replace` it takes the place of one of its name or kind."""
        request = build(pb.CreateIndex, index=_indexes.to_message(column, index), name=name, replace=replace)
        await self._alter([pb.Alteration(create_index=request)], progress, timeout)

    @operation
    async def drop_index(self, name: str, *, timeout: float | None = None) -> None:
        """Drops one of `index_names`."""
        await self._alter([build(pb.Alteration, drop_index=name)], None, timeout)

    @operation
    async def backfill(
        self,
        column: str,
        batches: Iterable[Rows] | AsyncIterable[Rows] | Rows,
        *,
        progress: Callable[[dict[str, Any]], object] | None = None,
    ) -> dict[str, Any]:
        """Fills the nulls of one column from rows of the key and that column, and writes nothing else.

        A row that is written once this has begun keeps what it was given. So let `batches` be a generator that
        reads the rows and computes their values. After an error, what was sent is kept, and a second call does the
        rest. The result counts the rows `received`, `filled` and `skipped`, and the `bytes_written`.
        """
        source = each_batch(batches)
        hear = None if progress is None else lambda update: progress(_messages.plain(update))
        with Exchange(self._connection, await self._connection.answering(), "Backfill", hear) as call:
            await call.send(build(pb.BackfillRequest, table=self.name, column=column))
            await call.wait()
            try:
                async for batch in self._connection.each(source):
                    rows = await self._connection.compute(self._encoder.table, batch)
                    for part in split(rows, _PART_BYTES) if len(rows) else ():
                        await call.send(pb.BackfillRequest(rows=bytes(_ipc.write(part))))
            except Exception:
                # The batches before a faulty one are good, so see them through.
                with suppress(Error):
                    await call.finish()
                raise
            return dict(_messages.plain(await call.finish()))

    async def _alter(self, alterations: list[pb.Alteration], progress: Progress | None, timeout: float | None) -> None:
        await self._connection.job(
            "Alter", pb.AlterRequest(table=self.name, alterations=alterations), progress, timeout
        )
        await self._refresh(timeout)


def _new_column(name: str, value: pa.DataType | str) -> pb.Alteration:
    if isinstance(value, pa.DataType):
        return _null_column(pa.field(name, value))
    return pb.Alteration(compute=build(pb.ComputedColumn, name=name, sql=value))


def _null_column(field: pa.Field) -> pb.Alteration:
    if not isinstance(field, pa.Field):
        raise InvalidInput(f"expected fields, or a dict of names with types or SQL, and not {field!r:.200}")
    return pb.Alteration(add=bytes(_ipc.write(pa.Table.from_batches([], pa.schema([field])))))
