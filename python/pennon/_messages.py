"""Builds the parts of requests from users' arguments, and reads replies into plain values."""

from collections.abc import Callable, Iterable, Mapping, MutableSequence
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from google.protobuf.message import Message

from . import _ipc, _values
from ._errors import InvalidInput
from .v1 import pennon_pb2 as pb

Names = str | Iterable[str]
Params = Mapping[str, Any]
Duration = timedelta | float
"""A number is in seconds."""
At = int | str
"""A version, or a tag."""
_Built = TypeVar("_Built")

_STEPS = pa.schema(
    {
        "segment": pa.string(),
        "operation": pa.string(),
        "index": pa.string(),
        "rows_in": pa.uint64(),
        "rows_out": pa.uint64(),
        "seconds": pa.float64(),
    }
)


def build(message: Callable[..., _Built], **fields: Any) -> _Built:
    """A message of these fields, or an error that names the one that does not fit."""
    try:
        return message(**fields)
    except (TypeError, ValueError):
        for name, value in fields.items():
            try:
                message(**{name: value})
            except (TypeError, ValueError) as error:
                raise InvalidInput(f"{name} cannot be {value!r:.200}: {error}") from None
        raise


def field_header(number: int, length: int) -> bytes:
    """What precedes `length` bytes of a field. Messages can be joined, which saves copying those bytes in and out."""
    header = [number << 3 | 2]
    while length > 0x7F:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes((*header, length))


def names(given: Names | None) -> Iterable[str] | None:
    return [given] if isinstance(given, str) else given


def columns(given: Names | None) -> pb.Columns | None:
    return None if given is None else build(pb.Columns, names=names(given))


def at(point: At | None, fresh: bool = False) -> pb.At | None:
    if point is None:
        return pb.At(fresh=True) if fresh else None
    if fresh:
        raise InvalidInput("a read takes at or fresh, and not both")
    return pb.At(tag=point) if isinstance(point, str) else build(pb.At, version=point)


def seconds(duration: Duration | None) -> float | None:
    # True would pass for one second.
    if isinstance(duration, bool):
        raise InvalidInput(f"a length of time is a timedelta or a number of seconds, not {duration}")
    return duration.total_seconds() if isinstance(duration, timedelta) else duration


def settings(
    feed: Duration | None, feed_previous: Names | None, wal_gap: Duration | None, deleted_keys: Duration | None
) -> pb.StreamSettings:
    return build(
        pb.StreamSettings,
        feed_seconds=seconds(feed),
        feed_previous=columns(feed_previous),
        wal_gap_seconds=seconds(wal_gap),
        deleted_keys_seconds=seconds(deleted_keys),
    )


def plain_settings(stored: pb.StreamSettings) -> dict[str, Any]:
    """Settings by the names that `configure` takes."""
    named = {name.removesuffix("_seconds"): value for name, value in plain(stored).items()}
    return named | {"feed_previous": list(stored.feed_previous.names)}


def predicate(where: str | None, params: Params | None) -> pb.Filter | None:
    if where is None:
        if params:
            raise InvalidInput("params needs a filter in where")
        return None
    if not params:
        return build(pb.Filter, sql=where)
    row = pa.table({name: _parameter(name, value) for name, value in params.items()})
    return build(pb.Filter, sql=where, parameters=bytes(_ipc.write(row)))


def _parameter(name: str, value: Any) -> pa.Array:
    try:
        return pa.array([value], pa.uint64() if isinstance(value, int) and value >= 2**63 else None)
    except _values.CONVERSION_ERRORS as error:
        raise InvalidInput(f"the parameter '{name}' has no Arrow type: {error}") from None


def vector_query(vector: Any, **options: Any) -> pb.VectorQuery:
    try:
        values = np.asarray(vector.values if isinstance(vector, pa.Scalar) else vector, "<f4")
    except (AttributeError, TypeError, ValueError) as error:
        raise InvalidInput(f"vector must be a list of numbers: {error}") from None
    if values.ndim != 1 and values.shape[:-1] != (1,):
        raise InvalidInput(f"vector must be one list of numbers, but has the shape {values.shape}")
    query = build(pb.VectorQuery, **options)
    query.MergeFromString(field_header(pb.VectorQuery.VALUES_FIELD_NUMBER, values.nbytes) + values.tobytes())
    return query


def plain(value: Any) -> Any:
    """A message as dicts and lists, with every field, zero or not."""
    if isinstance(value, Message):
        return {field.name: plain(getattr(value, field.name)) for field in value.DESCRIPTOR.fields}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, MutableSequence):
        return [plain(item) for item in value]
    return value


def steps(done: Iterable[pb.Step]) -> pa.Table:
    return pa.Table.from_pylist([plain(step) for step in done], _STEPS)
