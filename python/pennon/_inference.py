"""Chooses a table's types from its first rows."""

import re
from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

from ._errors import InvalidInput
from ._rows import Encoder, Rows

# Shorter lists of floats are more often coordinates or readings, whose digits matter, unless their name says otherwise.
# A short form counts only as a word, or `member_scores` would. `pennon create` agrees on both.
_SHORTEST_GUESSED_VECTOR = 8
_VECTOR_NAME = re.compile(r"vector|embed|(?<![^\W\d_])(vec|emb)s?(?![^\W\d_])", re.IGNORECASE)
_LISTS = (pa.ListType, pa.LargeListType, pa.ListViewType, pa.LargeListViewType)
# How a library happened to hold its strings should not decide how a table stores them.
_PLAIN = {
    pa.large_string(): pa.string(),
    pa.string_view(): pa.string(),
    pa.large_binary(): pa.binary(),
    pa.binary_view(): pa.binary(),
}


def infer(rows: Rows, vectors: Collection[str]) -> tuple[pa.Schema, pa.Table]:
    """The schema for `rows`, and the rows as Arrow. The columns named in `vectors` are known to be vectors."""
    table = Encoder(pa.schema([]), []).table(rows)
    if not table.num_columns:
        raise InvalidInput("there are no rows to take a schema from")
    fields = []
    for field, values in zip(table.schema, table.columns, strict=True):
        vector = _vector_type(field.name, values, field.name in vectors)
        fields.append(field.with_type(vector or _plain(field.name, field.type)))
    return pa.schema(fields), table


def _vector_type(name: str, values: pa.ChunkedArray, is_vector: bool) -> pa.DataType | None:
    if not isinstance(values.type, (*_LISTS, pa.FixedSizeListType)):
        return None
    item = values.type.value_type
    if not (pa.types.is_floating(item) or (is_vector and pa.types.is_integer(item))):
        return None
    lengths = pc.min_max(pc.list_value_length(values)).as_py()
    shortest, longest = lengths["min"], lengths["max"]
    if shortest != longest and is_vector:
        raise InvalidInput(f"column '{name}' has a vector index, but holds from {shortest} to {longest} numbers a row")
    if (
        shortest == longest
        and longest
        and (is_vector or longest >= _SHORTEST_GUESSED_VECTOR or _VECTOR_NAME.search(name))
    ):
        return pa.list_(item if item == pa.float16() else pa.float32(), longest)
    return None


def _plain(name: str, kind: pa.DataType) -> pa.DataType:
    if pa.types.is_null(kind):
        raise InvalidInput(f"column '{name}' has no values to take a type from: pass a schema")
    if isinstance(kind, pa.DictionaryType):
        return _plain(name, kind.value_type)
    if isinstance(kind, _LISTS):
        return pa.list_(_plain(name, kind.value_type))
    if isinstance(kind, pa.StructType):
        return pa.struct(field.with_type(_plain(f"{name}.{field.name}", field.type)) for field in kind)
    return _PLAIN.get(kind, kind)
