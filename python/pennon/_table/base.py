"""What every call on a table needs."""

from collections import deque

import pyarrow as pa

from .. import _indexes, _messages
from .._producer import Producer
from .._rows import Encoder
from .._shares import Splitter
from .._transport import Connection
from ..v1 import pennon_pb2 as pb


class Base:
    def __init__(self, connection: Connection, info: pb.TableInfo) -> None:
        self._connection = connection
        self._idle_producers: deque[Producer] = deque()
        self._describe(info)

    def __repr__(self) -> str:
        return f"<pennon.{type(self).__name__} {self.name!r} at {self._connection.address}>"

    def _describe(self, info: pb.TableInfo) -> None:
        self.name: str = info.table
        self.schema: pa.Schema = pa.ipc.open_stream(info.schema).schema
        self.key: list[str] = list(info.key)
        self.shards: int = info.shards
        self.shard_by: str | None = info.shard_by or None
        self.indexes = [(index.column, _indexes.from_message(index)) for index in info.indexes]
        self.index_names: list[str] = list(info.index_names)
        self.sequence: str | None = info.sequence or None
        self.settings = _messages.plain_settings(info.settings)
        self._encoder = Encoder(self.schema, self.key)
        self._splitter = Splitter(self.schema, self.key, self.sequence)

    async def _refresh(self, timeout: float | None) -> None:
        self._describe(await self._connection.call("OpenTable", pb.OpenTableRequest(table=self.name), timeout))
