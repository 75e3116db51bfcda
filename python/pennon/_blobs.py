"""Blob columns: how one is declared, and the values that it takes and gives."""

import io
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import pyarrow as pa

from . import _values
from ._errors import InvalidInput
from ._messages import build
from .v1 import pennon_pb2 as pb

Descriptor: TypeAlias = Mapping[str, Any] | pa.StructScalar
"""Where a blob's bytes lie, as a read of its column or `upload_blob` gives it."""

_MARK = b"lance-encoding:blob"
_MANAGED = 4
_SENT = pa.struct({"data": pa.large_binary(), "blob_uri": pa.string(), "position": pa.uint64(), "size": pa.uint64()})


def blob_field(name: str, nullable: bool = True) -> pa.Field:
    """A column of large values, each stored apart from its row. Lance's own `blob_field` does as well."""
    return pa.field(name, pa.large_binary(), nullable, {_MARK: b"true"})


def is_blob(field: pa.Field) -> bool:
    return _MARK in (field.metadata or {})


def array(name: str, values: Iterable[Any]) -> pa.Array:
    """A column of bytes and descriptors."""

    def sent(value: Any) -> dict[str, Any] | None:
        value = value.as_py() if isinstance(value, pa.Scalar) else value
        if isinstance(value, Mapping):
            return {field: value.get(field) for field in _SENT.names}
        if isinstance(value, (bytes, bytearray, memoryview)):
            return {"data": value}
        if value is not None:
            raise InvalidInput(f"column '{name}' takes bytes or what upload_blob returns, not {type(value).__name__}")
        return None

    return _values.array(name, [sent(value) for value in values], _SENT)


def to_message(blob: Descriptor) -> pb.Blob:
    given = blob.as_py() if isinstance(blob, pa.Scalar) else blob
    if not isinstance(given, Mapping) or not {"blob_uri", "position", "size"} <= given.keys():
        raise InvalidInput(f"expected a value of a blob column, not {given!r:.200}")
    return build(pb.Blob, uri=given["blob_uri"], position=given["position"], size=given["size"])


def from_message(blob: pb.Blob) -> dict[str, Any]:
    return {"kind": _MANAGED, "position": blob.position, "size": blob.size, "blob_id": 0, "blob_uri": blob.uri}


class BlobFile(io.RawIOBase):
    """A blob as a file that can seek. `read` takes an offset and a length."""

    def __init__(self, size: int, read: Callable[[int, int], bytes]) -> None:
        self._size = size
        self._read = read
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        if position < 0:
            raise ValueError(f"negative seek position {position}")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        found = self._take(len(target))
        target[: len(found)] = found
        return len(found)

    def readall(self) -> bytes:
        return self._take(self._size)

    def _take(self, length: int) -> bytes:
        found = self._read(self._position, length)
        self._position += len(found)
        return found
