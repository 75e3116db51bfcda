"""The client for Pennon, a write node for Lance tables. `connect` is the way in."""

from ._database import Database, connect
from ._errors import (
    AlreadyExists,
    Damaged,
    Error,
    Fenced,
    Internal,
    InvalidInput,
    NotFound,
    Timeout,
    TooLarge,
    Unavailable,
)
from ._indexes import BTree, Text, Vector
from ._stream import Acknowledged
from ._table import Table

__all__ = [
    "Acknowledged",
    "AlreadyExists",
    "BTree",
    "Damaged",
    "Database",
    "Error",
    "Fenced",
    "Internal",
    "InvalidInput",
    "NotFound",
    "Table",
    "Text",
    "Timeout",
    "TooLarge",
    "Unavailable",
    "Vector",
    "connect",
]
