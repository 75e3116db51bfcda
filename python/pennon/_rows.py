"""Turns the rows and keys that users pass into Arrow IPC streams.

Python values are built in the table's types. Data that has types already is sent as it is, and
the node checks and casts it.
"""

import sys
from collections.abc import AsyncIterable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from . import _blobs, _ipc, _values
from ._errors import InvalidInput

Rows: TypeAlias = Any
"""Arrow data of any library, a pandas DataFrame, a structured NumPy array, a list of dicts or a dict of columns."""

Keys: TypeAlias = Any
"""One key or a list of them, each a tuple if the key is composite, or rows that hold the key columns."""

MAX_ROWS = 4_000_000
"""The most that a node takes in one request."""

_WITHOUT_VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


def split(rows: pa.Table, limit: int) -> Iterator[pa.Table]:
    """`rows` in order, in parts of at most `limit` bytes where rows are small enough for that."""
    whole = size(rows)
    if (whole <= limit and len(rows) <= MAX_ROWS) or len(rows) == 1:
        yield rows
        return
    # A slice of a view column still carries all of its bytes.
    plain = pa.schema(field.with_type(_WITHOUT_VIEWS.get(field.type, field.type)) for field in rows.schema)
    rows = rows if plain == rows.schema else rows.cast(plain)
    halves = rows.slice(0, len(rows) // 2), rows.slice(len(rows) // 2)
    if min(map(size, halves)) > 0.9 * whole:
        # Views nested in other types: each part would be as large as the whole.
        yield rows
        return
    for half in halves:
        yield from split(half, limit)


def size(rows: pa.Table) -> int:
    return sum(map(pa.ipc.get_record_batch_size, rows.to_batches()))


def _is_data_frame(rows: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(rows, pandas.DataFrame)


def _is_structured(rows: object) -> bool:
    return isinstance(rows, np.ndarray) and rows.dtype.names is not None


def _is_table(rows: object) -> bool:
    return isinstance(rows, (pa.Table, pa.RecordBatch, Mapping)) or _is_data_frame(rows) or _is_structured(rows)


def each_batch(batches: Iterable[Rows] | AsyncIterable[Rows] | Rows) -> Iterable[Rows] | AsyncIterable[Rows]:
    """The batches of a stream. A single table counts as a stream of one."""
    if _is_table(batches):
        return [batches]
    if hasattr(batches, "__arrow_c_stream__") and not isinstance(batches, pa.RecordBatchReader):
        batches = pa.RecordBatchReader.from_stream(batches)
    if not isinstance(batches, (Iterable, AsyncIterable)):
        raise InvalidInput(f"expected an iterable of batches, not {type(batches).__name__}")
    return batches


class Encoder:
    """Knows one table's types and key."""

    def __init__(self, schema: pa.Schema, key: Sequence[str]) -> None:
        self._types = {field.name: field.type for field in schema}
        self._blobs = {field.name for field in schema if _blobs.is_blob(field)}
        self._key = key
        self._key_writer = _ipc.KeyWriter(pa.schema((name, self._types[name]) for name in key))

    def table(self, rows: Rows, *, partial: bool = False) -> pa.Table:
        """With `partial`, a column that is left out means something other than null, so all dicts must agree."""
        if isinstance(rows, pa.Table):
            return rows
        if type(rows) is list:
            return self._from_list(rows, partial)
        if isinstance(rows, pa.RecordBatchReader):
            return rows.read_all()
        if _is_data_frame(rows):
            return self._from_data_frame(rows)
        if isinstance(rows, Mapping):
            return self._from_columns(rows.items())
        if _is_structured(rows):
            return self._from_columns((name, rows[name]) for name in rows.dtype.names)
        if hasattr(rows, "__arrow_c_stream__") or hasattr(rows, "__arrow_c_array__"):
            return _checked(pa.table, rows)
        if isinstance(rows, Iterable) and not isinstance(rows, (str, bytes)):
            return self._from_list(list(rows), partial)
        raise InvalidInput(f"rows must be Arrow data, a DataFrame or a list of dicts, not {type(rows).__name__}")

    def keys(self, keys: Keys) -> bytes:
        if stream := self._key_writer.one(keys[0] if type(keys) is list and len(keys) == 1 else keys):
            return stream
        if not self._key:
            raise InvalidInput("the table has no key")
        if type(keys) is not list:
            if _is_table(keys) or hasattr(keys, "schema"):
                return bytes(_ipc.write(self.table(keys)))
            keys = self._key_list(keys)
        if keys and isinstance(keys[0], dict):
            return bytes(_ipc.write(self.table(keys)))
        if len(self._key) == 1 and not (keys and isinstance(keys[0], tuple)):
            columns = [keys]
        elif all(isinstance(key, (tuple, list)) and len(key) == len(self._key) for key in keys):
            columns = [[key[position] for key in keys] for position in range(len(self._key))]
        else:
            raise InvalidInput(f"each key must be a tuple of ({', '.join(self._key)})")
        arrays = [_values.array(name, part, self._types[name]) for name, part in zip(self._key, columns, strict=True)]
        return self._key_writer.columns(arrays)

    def _key_list(self, keys: Keys) -> list[Any]:
        if isinstance(keys, (pa.Array, pa.ChunkedArray)):
            return list(keys.to_pylist())
        one_tuple = isinstance(keys, tuple) and len(self._key) > 1 and not any(isinstance(k, tuple) for k in keys)
        if one_tuple or isinstance(keys, (str, bytes, bytearray)) or not isinstance(keys, Iterable):
            return [keys]
        return list(keys)

    def _from_list(self, rows: list[Any], partial: bool) -> pa.Table:
        if not rows:
            return pa.schema(self._types.items()).empty_table()
        if (columns := _uniform_columns(rows)) is not None:
            return self._from_columns(columns)
        if all(isinstance(row, Mapping) for row in rows):
            names = dict.fromkeys(name for row in rows for name in row) or self._types
            if partial and (short := next((row for row in rows if len(row) < len(names)), None)) is not None:
                missing = next(name for name in names if name not in short)
                raise InvalidInput(f"only some rows of the patch have the column '{missing}': patch those apart")
            return self._from_columns((name, [row.get(name) for row in rows]) for name in names)
        if all(isinstance(batch, pa.RecordBatch) for batch in rows):
            return _checked(pa.Table.from_batches, rows)
        raise InvalidInput("a list of rows must hold only dicts, or only record batches")

    def _from_data_frame(self, frame: Any) -> pa.Table:
        if named := [name for name in frame.index.names if name is not None and name not in frame.columns]:
            frame = frame.reset_index(named)
        return self._from_columns(
            (name, series.where(series.notna(), None).tolist() if series.dtype == object else series)
            for name, series in frame.items()
        )

    def _from_columns(self, columns: Iterable[tuple[Any, Any]]) -> pa.Table:
        named = [(str(name), values) for name, values in columns]
        arrays = [self._column(name, values) for name, values in named]
        return _checked(pa.Table.from_arrays, arrays, [name for name, _ in named])

    def _column(self, name: str, values: Any) -> pa.Array:
        if type(values) is list and name not in self._blobs:
            # A column that the table lacks is sent too, for the node to refuse by name.
            return _values.array(name, values, self._types.get(name))
        if isinstance(values, (pa.Array, pa.ChunkedArray)):
            return values
        if isinstance(values, (str, bytes, Mapping)) or not isinstance(values, Iterable):
            raise InvalidInput(f"column '{name}' is not a list: a dict holds columns, and one row is [{{...}}]")
        if name in self._blobs:
            return _blobs.array(name, values)
        if isinstance(values, np.ndarray) and values.ndim == 2:
            flat = _values.array(name, values.ravel(), None)  # type: ignore[arg-type]
            return pa.FixedSizeListArray.from_arrays(flat, values.shape[1])
        if getattr(values, "dtype", "O") != "O":
            return _values.array(name, values, None)  # type: ignore[arg-type]
        return self._column(name, list(values))


def _uniform_columns(rows: list[Any]) -> list[tuple[Any, list[Any]]] | None:
    """The columns of plain dicts that all have the same keys, as most lists of rows are."""
    if set(map(type, rows)) != {dict} or sum(map(len, rows)) != len(rows) * len(rows[0]) or not rows[0]:
        return None
    try:
        return [(name, [row[name] for row in rows]) for name in rows[0]]
    except KeyError:
        return None


def _checked(build: Any, *arguments: Any) -> pa.Table:
    try:
        return build(*arguments)
    except _values.CONVERSION_ERRORS as error:
        raise InvalidInput(f"the rows do not form a table: {error}") from None
