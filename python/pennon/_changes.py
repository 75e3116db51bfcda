"""The kinds of write. Each knows its part of a `WriteRequest`."""

from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import pyarrow as pa

from . import _ipc
from ._errors import InvalidInput
from ._messages import Params, build, predicate
from ._rows import Encoder, Keys, Rows
from .v1 import pennon_pb2 as pb


class Encoded(NamedTuple):
    options: pb.WriteRequest
    rows: pa.Table | None = None
    field: int = pb.WriteRequest.UPSERT_FIELD_NUMBER
    """The field that takes the rows."""


@dataclass(frozen=True)
class Upsert:
    """A batch for `write_stream`, with the arguments of `Table.upsert`."""

    rows: Rows
    _: KW_ONLY
    if_absent: bool = False
    skip_unchanged: str | None = None
    number: int | None = None

    def _encode(self, encoder: Encoder) -> Encoded:
        options = build(pb.WriteRequest, if_absent=self.if_absent, skip_unchanged=self.skip_unchanged)
        return Encoded(options, encoder.table(self.rows))


@dataclass(frozen=True)
class Patch:
    """A batch for `write_stream`, with the arguments of `Table.patch`."""

    rows: Rows
    _: KW_ONLY
    skip_unchanged: str | None = None
    number: int | None = None

    def _encode(self, encoder: Encoder) -> Encoded:
        options = build(pb.WriteRequest, skip_unchanged=self.skip_unchanged)
        return Encoded(options, encoder.table(self.rows, partial=True), pb.WriteRequest.PATCH_FIELD_NUMBER)


@dataclass(frozen=True)
class Replace:
    """A batch for `write_stream`, with the arguments of `Table.replace`."""

    rows: Rows
    where: str
    _: KW_ONLY
    params: Params | None = None
    skip_unchanged: str | None = None
    number: int | None = None

    def _encode(self, encoder: Encoder) -> Encoded:
        if (replaced := predicate(self.where, self.params)) is None:
            raise InvalidInput("replace needs a filter in where")
        options = build(pb.WriteRequest, replace=replaced, skip_unchanged=self.skip_unchanged)
        return Encoded(options, encoder.table(self.rows))


@dataclass(frozen=True)
class Delete:
    """A batch for `write_stream`, with the arguments of `Table.delete`."""

    keys: Keys = None
    _: KW_ONLY
    where: str | None = None
    params: Params | None = None
    number: int | None = None

    def _encode(self, encoder: Encoder) -> Encoded:
        if (self.keys is None) == (self.where is None):
            raise InvalidInput("delete takes either keys or where")
        if isinstance(self.keys, str):
            # LanceDB takes a filter here, which as a key would delete nothing and report no error.
            raise InvalidInput("a string alone could be a key or a filter: use delete([key]) or delete(where=sql)")
        if (deleted := predicate(self.where, self.params)) is not None:
            return Encoded(pb.WriteRequest(delete_where=deleted))
        return Encoded(pb.WriteRequest(), _ipc.read(encoder.keys(self.keys)), pb.WriteRequest.DELETE_FIELD_NUMBER)


Change = Upsert | Patch | Replace | Delete
