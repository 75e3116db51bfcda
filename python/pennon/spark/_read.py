"""Reads a table or a search as a DataFrame.

Filters reach the node by the option `where`, and never by `pushFilters`. Spark keeps one reader for all the queries on
a loaded DataFrame, so a filter that one query pushed down would silently drop rows from the others.
"""

import json
from collections.abc import Iterator

import pyarrow as pa
from pyspark.sql.datasource import DataSourceReader, InputPartition
from pyspark.sql.types import StructType

from ._options import Options, flag, names
from ._types import Shape


class ScanReader(DataSourceReader):
    """One task reads the table, since that is what gives one snapshot."""

    def __init__(self, options: Options, schema: StructType | None) -> None:
        self._target = options.target
        self._scan = options.take(where=str, params=json.loads, columns=names)
        options.finish()
        self.shape = Shape(schema, self._schema)
        self._scan["columns"] = self.shape.schema.names

    def _schema(self) -> pa.Schema:
        with self._target.opened(wait=False) as table:
            return table.scan(**self._scan, limit=0).schema

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        with self._target.opened() as table:
            yield from map(self.shape.fit, table.scan_batches(**self._scan))


class SearchReader(DataSourceReader):
    def __init__(self, options: Options, schema: StructType | None) -> None:
        self._target = options.target
        self._search = options.take(
            text=str,
            vector=json.loads,
            where=str,
            params=json.loads,
            columns=names,
            limit=int,
            offset=int,
            vector_column=str,
            metric=str,
            ef=int,
            exact=flag,
            min_distance=float,
            max_distance=float,
            text_columns=names,
            all_words=flag,
        )
        options.finish()
        self.shape = Shape(schema, self._schema)

    def _schema(self) -> pa.Schema:
        first = self._search.copy()
        first["limit"] = 1
        with self._target.opened(wait=False) as table:
            return table.search(**first).schema

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        with self._target.opened() as table:
            return map(self.shape.fit, table.search(**self._search).to_batches())
