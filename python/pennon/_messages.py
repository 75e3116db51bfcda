"""Builds the parts of requests from users' arguments, and reads replies into plain values."""

import uuid
from collections.abc import Callable, Iterable, Mapping, MutableSequence
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from google.protobuf.message import Message

from . import _ipc, _values
from ._errors import InvalidInput
from .v1 import pennon_pb2 as pb

Names = str | Iterable[str]
Params = Mapping[str, Any]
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


def _field_header(number: int, length: int) -> bytes:
    """What precedes `length` bytes of a field. Messages can be joined, which saves copying those bytes in and out."""
    header = [number << 3 | 2]
    while length > 0x7F:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes((*header, length))


class Producer:
    """Numbers the writes of one caller, who sends them in order."""

    def __init__(self) -> None:
        self._id = uuid.uuid4().hex
        self._number = 0

    def request(self, table: str, change: int, arrow: bytes | pa.Buffer) -> bytes:
        """The next `WriteRequest`, serialised, with `arrow` in the field numbered `change`."""
        self._number += 1
        head = pb.WriteRequest(table=table, producer=self._id, number=self._number).SerializeToString()
        return b"".join((head, _field_header(change, len(arrow)), arrow))


def names(given: Names | None) -> Iterable[str] | None:
    return [given] if isinstance(given, str) else given


def columns(given: Names | None) -> pb.Columns | None:
    return None if given is None else build(pb.Columns, names=names(given))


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
    query.MergeFromString(_field_header(pb.VectorQuery.VALUES_FIELD_NUMBER, values.nbytes) + values.tobytes())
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
