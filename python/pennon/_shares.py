"""Splits a batch among the owners of a table's shards.

A node refuses a bad batch whole, but each owner sees only its share. So a batch is split only if every row is sure to
fit the table. Any other goes to one node, which judges it.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ._blobs import is_blob
from ._buckets import buckets
from ._producer import Part, with_rows
from ._transport import Link, Route
from .v1 import pennon_pb2 as pb

Shares = list[tuple[Link, bytes]]

_MAX_KEY_BYTES = 4096
_ALIKE = [{pa.string(), pa.large_string()}, {pa.binary(), pa.large_binary()}]
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


class Splitter:
    """Knows one table's types and key."""

    def __init__(self, schema: pa.Schema, key: Sequence[str], sequence: str | None) -> None:
        self._key = set(key)
        strict = {*key, sequence}
        self._fields = {field.name: field.with_nullable(False) if field.name in strict else field for field in schema}
        self._required = {field.name for field in self._fields.values() if not field.nullable}

    def owner(self, part: Part, route: Route) -> Link:
        """Where to send a part whole."""
        is_one_row = len(route.shards) > 1 and part.rows is not None and len(part.rows) == 1
        found = self._buckets(part.rows, route) if is_one_row else None
        return route.entry if found is None else route.owners[int(found[0])]

    def split(self, part: Part, route: Route) -> Shares | None:
        """A request for each owner that must hear of the part, or None if it has to go whole."""
        rows, head = part.rows, pb.WriteRequest.FromString(part.head)
        required = self._required if part.field == pb.WriteRequest.UPSERT_FIELD_NUMBER else self._key
        if rows is None or head.HasField("replace") or not self._fit(rows, required):
            return None
        if (found := self._buckets(rows, route)) is None:
            return None
        places = {owner: place for place, owner in enumerate(route.shards)}
        chosen = np.array([places[owner] for owner in route.owners])[found]
        shares = []
        for owner, place in places.items():
            share = np.flatnonzero(chosen == place)
            # Every shard counts a named producer's batches. An empty batch needs an answer too.
            if len(share) or not head.anonymous or not len(rows):
                scope = pb.WriteRequest(
                    shards=route.shards[owner],
                    shard_count=len(route.owners),
                    shard_by=route.shard_by,
                    hashed_64_bits=self._fields[route.shard_by].type in (pa.int64(), pa.uint64()),
                )
                taken = rows if len(share) == len(rows) else rows.take(share)
                shares.append((owner, with_rows(part.head + scope.SerializeToString(), part.field, taken)))
        return shares

    def _fit(self, rows: pa.Table, required: set[str]) -> bool:
        names = rows.column_names
        if len(set(names)) < len(names) or not required <= set(names) <= self._fields.keys():
            return False
        if not all(_fits(values, self._fields[name]) for name, values in zip(names, rows.columns, strict=True)):
            return False
        strings = [rows[name] for name in self._key if any(rows[name].type in kinds for kinds in _ALIKE)]
        return all((pc.max(pc.binary_length(values)).as_py() or 0) <= _MAX_KEY_BYTES for values in strings)

    def _buckets(self, rows: pa.Table, route: Route) -> np.ndarray | None:
        if route.shard_by not in self._key or (position := rows.schema.get_field_index(route.shard_by)) < 0:
            return None
        keys, field = rows.column(position), self._fields[route.shard_by]
        # An integer's hash depends on its width.
        return buckets(keys.cast(field.type).combine_chunks(), len(route.owners)) if _fits(keys, field) else None


def _fits(values: pa.ChunkedArray, field: pa.Field) -> bool:
    """True only if the node is sure to take every value."""
    given, wanted = values.type, field.type
    if is_blob(field) or isinstance(wanted, pa.BaseExtensionType) or b"ARROW:extension:name" in (field.metadata or {}):
        return False
    if values.null_count and not field.nullable:
        return False
    if isinstance(wanted, _LISTS):
        return isinstance(given, _LISTS) and _lists_fit(values, wanted)
    if isinstance(wanted, pa.StructType):
        if not isinstance(given, pa.StructType) or [part.name for part in given] != [part.name for part in wanted]:
            return False
        return all(map(_fits, values.flatten(), wanted))
    if given == wanted:
        return not (pa.types.is_nested(wanted) or pa.types.is_dictionary(wanted))
    if pa.types.is_null(given) or any({given, wanted} <= kinds for kinds in _ALIKE):
        return True
    if {given, wanted} == {pa.float32(), pa.float64()}:
        ends = pc.min_max(values).as_py().values()
        return all(end is None or abs(end) <= float(np.finfo(np.float32).max) for end in ends)
    are_times = pa.types.is_timestamp(given) and pa.types.is_timestamp(wanted) and given.tz == wanted.tz
    if not (are_times or (pa.types.is_integer(given) and pa.types.is_integer(wanted))):
        return False
    try:
        values.cast(wanted)
    except pa.ArrowInvalid:
        return False
    return True


def _lists_fit(values: pa.ChunkedArray, wanted: pa.DataType) -> bool:
    item = wanted.value_field
    if isinstance(wanted, pa.FixedSizeListType):
        if not set(pc.min_max(pc.list_value_length(values)).as_py().values()) <= {wanted.list_size, None}:
            return False
        item = item.with_nullable(False)
    return _fits(pc.list_flatten(values), item)
