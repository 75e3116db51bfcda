"""The Spark connector. After `register(spark)`, `format("pennon")` reads and writes tables."""

import os

from pyspark.sql import SparkSession
from pyspark.sql.datasource import DataSource, DataSourceReader, DataSourceStreamReader
from pyspark.sql.types import StructType

from .._errors import InvalidInput
from .._transport import Addresses, Endpoint, Tls
from ._feed import FeedReader
from ._options import Options
from ._read import ScanReader, SearchReader
from ._write import BatchWriter, StreamWriter

__all__ = ["register"]

# PySpark starts Java by a fork that closes every file, and gRPC's fork handlers then abort it now and then, if this
# process has a connection open. gRPC reads this when it makes its first.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")


def register(spark: SparkSession, address: Addresses = None, *, api_key: str | None = None, tls: Tls = None) -> None:
    """Makes `format("pennon")` known to a session. The other arguments are as for `pennon.connect`."""
    # Spark plans and runs jobs in other processes, which need not have this one's environment.
    endpoint = Endpoint(address, api_key, tls)

    class Source(_Source):
        default = endpoint

    spark.dataSource.register(Source)


class _Source(DataSource):
    default: Endpoint

    @classmethod
    def name(cls) -> str:
        return "pennon"

    def _reader(self, schema: StructType | None) -> FeedReader | ScanReader | SearchReader:
        options = Options(self.options, self.default)
        if "changes" in self.options:
            return FeedReader(options, schema)
        if "text" in self.options or "vector" in self.options:
            return SearchReader(options, schema)
        return ScanReader(options, schema)

    def schema(self) -> StructType:
        return self._reader(None).shape.schema

    def reader(self, schema: StructType) -> DataSourceReader:
        if not isinstance(reader := self._reader(schema), DataSourceReader):
            raise InvalidInput("the change feed is read with readStream")
        return reader

    def streamReader(self, schema: StructType) -> DataSourceStreamReader:
        if not isinstance(reader := self._reader(schema), DataSourceStreamReader):
            raise InvalidInput("readStream needs the option changes: snapshot, earliest, latest or a cursor")
        return reader

    def writer(self, schema: StructType, overwrite: bool) -> BatchWriter:
        return BatchWriter(Options(self.options, self.default), overwrite)

    def streamWriter(self, schema: StructType, overwrite: bool) -> StreamWriter:
        return StreamWriter(Options(self.options, self.default), overwrite)
