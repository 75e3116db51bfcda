"""Names and numbers batches, which is how the node tells a resend from a new write."""

import os
import uuid
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from . import _ipc
from ._changes import Encoded
from ._errors import InvalidInput
from ._messages import build, field_header
from ._rows import MAX_ROWS, size, split
from .v1 import pennon_pb2 as pb

# Parts this large fill a WAL entry well, and leave the node room for many at once.
PART_BYTES = 8 << 20


class Part(NamedTuple):
    """A batch, or as much of it as goes in one request."""

    request: bytes
    """A serialised `WriteRequest`, which the other fields describe."""
    ends_batch: bool
    head: bytes
    """The request without its rows."""
    field: int
    rows: pa.Table | None


def with_rows(head: bytes, field: int, rows: pa.Table) -> bytes:
    arrow = _ipc.write(rows)
    return b"".join((head, field_header(field, len(arrow)), arrow))


def fits(change: Encoded, limit: int) -> bool:
    """Whether a change goes as one request. A replace always does, since its parts would delete each other."""
    if change.rows is None or change.options.HasField("replace"):
        return True
    return size(change.rows) <= limit and len(change.rows) <= MAX_ROWS


class Producer:
    """The batches of one caller, who sends them to one table in order."""

    def __init__(self, table: str, name: str | None = None, round: tuple[str, int] | None = None) -> None:
        if name == "":
            raise InvalidInput("a producer's name cannot be empty")
        self.process = os.getpid()
        self._head = build(pb.WriteRequest, table=table, producer=name or uuid.uuid4().hex, anonymous=name is None)
        if round is not None:
            self._head.round.CopyFrom(build(pb.Round, name=round[0], number=round[1]))
        self._last: int | None = 0 if name is None else None

    def parts(self, change: Encoded, number: int | None, *, whole: bool) -> Iterator[Part]:
        """The next batch."""
        request = build(pb.WriteRequest, number=self._next(number))
        self._last = request.number
        request.MergeFrom(self._head)
        request.MergeFrom(change.options)
        if change.rows is None:
            head = request.SerializeToString()
            yield Part(head, True, head, change.field, None)
            return
        for part in [change.rows] if whole else split(change.rows, PART_BYTES):
            # Parts are numbered by their last rows, so that one cut elsewhere is not taken for a part already applied.
            request.part += len(part)
            request.more = request.part < len(change.rows)
            head = request.SerializeToString()
            yield Part(with_rows(head, change.field, part), not request.more, head, change.field, part)

    def _next(self, number: int | None) -> int:
        if number is None:
            if self._last is None:
                raise InvalidInput("a producer's first batch needs a number")
            return self._last + 1
        if self._head.anonymous:
            raise InvalidInput("number needs a producer")
        if self._last is not None and number <= self._last:
            raise InvalidInput(f"a producer's numbers must rise, but {number} follows {self._last}")
        return number
