"""Reads the change feed as a stream. An offset is a cursor, and a micro-batch has a task for each shard.

Spark does not keep the initial offset, and asks for it again if it must repeat the first micro-batch. So that offset is
empty, and the first micro-batch only reaches the starting cursor, by way of a snapshot if one is wanted.
"""

from collections.abc import Iterator
from contextlib import closing

import pyarrow as pa
from pyspark.sql.datasource import DataSourceStreamReader, InputPartition
from pyspark.sql.streaming.datasource import ReadLimit, SupportsTriggerAvailableNow
from pyspark.sql.types import StructType

from ._options import Options, names
from ._types import Shape

_Offset = dict[str, str]


class FeedReader(DataSourceStreamReader, SupportsTriggerAvailableNow):
    def __init__(self, options: Options, schema: StructType | None) -> None:
        self._target = options.target
        self._start: str = options.take(changes=str)["changes"]
        self._wanted = options.take(columns=names, previous=names)
        options.finish()
        self._last: str | None = None
        self.shape = Shape(schema, self._schema)

    def _schema(self) -> pa.Schema:
        with self._target.opened(wait=False) as table, closing(table.changes(**self._wanted)) as changes:
            return next(changes).rows.schema

    def initialOffset(self) -> _Offset:
        return {}

    def prepareForTriggerAvailableNow(self) -> None:
        with self._target.opened() as table:
            self._last = table.cursors().latest

    def latestOffset(self, start: _Offset, limit: ReadLimit) -> _Offset:
        with self._target.opened() as table:
            earliest, latest = table.cursors()
        latest = self._last or latest
        first = {"snapshot": latest, "latest": latest, "earliest": earliest}.get(self._start, self._start)
        return {"cursor": latest if start else first}

    def partitions(self, start: _Offset, end: _Offset) -> list[InputPartition]:
        if start == end or (not start and self._start != "snapshot"):
            return []
        span = {"after": (start or end)["cursor"], "until": end["cursor"], "snapshot": not start}
        with self._target.opened() as table:
            return [InputPartition(span | {"shard": shard, "shards": table.shards}) for shard in range(table.shards)]

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        with self._target.opened() as table:
            for changes in table.changes(**partition.value, **self._wanted):
                yield from map(self.shape.fit, changes.rows.to_batches())
