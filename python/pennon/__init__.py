"""The client for Pennon, a write node for Lance tables. `connect` is the way in."""

from ._acknowledged import Acknowledged
from ._blobs import blob_field
from ._changes import Delete, Patch, Replace, Upsert
from ._database import AsyncDatabase, Database, connect, connect_async
from ._errors import (
    AlreadyExists,
    CursorExpired,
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
from ._table import AsyncTable, Changes, Cursors, Table, Version

__all__ = [
    "Acknowledged",
    "AlreadyExists",
    "AsyncDatabase",
    "AsyncTable",
    "BTree",
    "Changes",
    "CursorExpired",
    "Cursors",
    "Damaged",
    "Database",
    "Delete",
    "Denied",
    "Error",
    "Fenced",
    "Internal",
    "InvalidInput",
    "LocalDatabase",
    "NotFound",
    "Patch",
    "Replace",
    "Table",
    "Text",
    "Timeout",
    "TooLarge",
    "Unavailable",
    "Upsert",
    "Vector",
    "Version",
    "blob_field",
    "connect",
    "connect_async",
    "local",
]
