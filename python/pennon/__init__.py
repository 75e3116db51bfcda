"""The client for Pennon, a write node for Lance tables. `connect` is the way in."""

from ._database import AsyncDatabase, Database, connect, connect_async
from ._errors import (
    AlreadyExists,
    Damaged,
    Denied,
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
from ._local import LocalDatabase, local
from ._pipeline import Acknowledged
from ._table import AsyncTable, Table

__all__ = [
    "Acknowledged",
    "AlreadyExists",
    "AsyncDatabase",
    "AsyncTable",
    "BTree",
    "Damaged",
    "Database",
    "Denied",
    "Error",
    "Fenced",
    "Internal",
    "InvalidInput",
    "LocalDatabase",
    "NotFound",
    "Table",
    "Text",
    "Timeout",
    "TooLarge",
    "Unavailable",
    "Vector",
    "connect",
    "connect_async",
    "local",
]
