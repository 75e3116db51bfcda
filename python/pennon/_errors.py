"""Errors, sorted by what the caller does next."""

from __future__ import annotations

from typing import TYPE_CHECKING

import grpc

if TYPE_CHECKING:
    from ._acknowledged import Acknowledged


class Error(Exception):
    """The base of every error that Pennon raises."""

    acknowledged: Acknowledged | None = None
    """From a stream, or a batch that went in parts: how much of it is durable. Send the rest again."""

    def __str__(self) -> str:
        if self.acknowledged is None:
            return super().__str__()
        batches, rows = self.acknowledged.batches, self.acknowledged.rows
        return f"{super().__str__()} (acknowledged before this: {batches} batches, {rows} rows)"


class InvalidInput(Error, ValueError):
    """Fix the request. Nothing of it was stored."""


class TooLarge(InvalidInput):
    """The request is past a limit, which the message names."""


class NotFound(Error):
    """There is no such table."""


class AlreadyExists(Error):
    """There is a table of that name."""


class CursorExpired(Error):
    """The change feed cannot go on from the cursor without a gap. Start again from a snapshot."""


class Denied(Error):
    """Use an API key that has the right to do this."""


class Unavailable(Error):
    """Send the request again. A write may or may not have been stored."""


class Timeout(Unavailable):
    """The call's time ran out."""


class Fenced(Error):
    """Another program has taken the table's shards over."""


class Damaged(Error):
    """A stored object is damaged. The message names it."""


class Internal(Error):
    """A bug in Pennon."""


_KINDS: dict[grpc.StatusCode, type[Error]] = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidInput,
    grpc.StatusCode.OUT_OF_RANGE: TooLarge,
    grpc.StatusCode.RESOURCE_EXHAUSTED: TooLarge,
    grpc.StatusCode.NOT_FOUND: NotFound,
    grpc.StatusCode.ALREADY_EXISTS: AlreadyExists,
    grpc.StatusCode.UNAUTHENTICATED: Denied,
    grpc.StatusCode.PERMISSION_DENIED: Denied,
    grpc.StatusCode.UNAVAILABLE: Unavailable,
    # gRPC uses these two as well for a connection that breaks during a call.
    grpc.StatusCode.CANCELLED: Unavailable,
    grpc.StatusCode.UNKNOWN: Unavailable,
    grpc.StatusCode.DEADLINE_EXCEEDED: Timeout,
    grpc.StatusCode.FAILED_PRECONDITION: Fenced,
    grpc.StatusCode.DATA_LOSS: Damaged,
}


def translate(code: grpc.StatusCode, details: str | None, address: str) -> Error:
    """Pennon's error for a failed call to the node at `address`."""
    message = details or code.name
    kind = _KINDS.get(code, Internal)
    return kind(
        f"the node at {address} did not complete the call: {message}" if issubclass(kind, Unavailable) else message
    )
