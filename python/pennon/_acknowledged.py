"""What a write did."""

from dataclasses import dataclass, replace

import pyarrow as pa

from . import _ipc
from .v1 import pennon_pb2 as pb


@dataclass(frozen=True)
class Acknowledged:
    """How much of a write or a stream is durable and searchable, counted from its start."""

    batches: int = 0
    """Whole batches, as the caller passed them."""
    rows: int = 0
    """Rows or keys sent, with those of a large batch's first parts: `applied + skipped + duplicates`."""
    applied: int = 0
    skipped: int = 0
    """Lost to a greater sequence, or left out by the write's condition."""
    duplicates: int = 0
    """Dealt with when they were sent before."""
    deleted: int = 0
    """Rows that matched `where` and were deleted."""
    keys: pa.Table | None = None
    """With `return_keys`: the key columns of the rows that were not skipped."""


class Tally:
    """Adds up acknowledgements."""

    def __init__(self) -> None:
        self.counts = Acknowledged()
        self._keys: list[pa.Table] = []

    def add(self, ack: pb.WriteAck, ends_batch: bool) -> None:
        before = self.counts
        self.counts = Acknowledged(
            before.batches + ends_batch,
            before.rows + ack.rows,
            before.applied + ack.applied,
            before.skipped + ack.skipped,
            before.duplicates + ack.duplicates,
            before.deleted + ack.deleted,
        )
        if ack.keys:
            self._keys.append(_ipc.read(ack.keys))

    def with_keys(self) -> Acknowledged:
        return replace(self.counts, keys=pa.concat_tables(self._keys)) if self._keys else self.counts
