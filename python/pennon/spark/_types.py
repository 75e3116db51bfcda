"""Gives a read's columns the types that Spark has."""

from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.errors import PySparkTypeError
from pyspark.sql.pandas.types import from_arrow_type, to_arrow_schema
from pyspark.sql.types import StructField, StructType

from .._errors import InvalidInput

_STAND_INS = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20),
    pa.float16(): pa.float32(),
    pa.date64(): pa.date32(),
}


class Shape:
    """The schema that Spark was told, or else the one for the columns that `find` gives."""

    def __init__(self, schema: StructType | None, find: Callable[[], pa.Schema]) -> None:
        self.schema = StructType([_spark_field(field) for field in find()]) if schema is None else schema
        self._arrow = to_arrow_schema(self.schema, timezone="UTC")

    def fit(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        # Spark counts time in microseconds. Any other loss is an error.
        casts = [pc.CastOptions(field.type, allow_time_truncate=True) for field in self._arrow]
        columns = [pc.cast(rows[name], options=cast) for name, cast in zip(self._arrow.names, casts, strict=True)]
        return pa.RecordBatch.from_arrays(columns, schema=self._arrow)


def _spark_field(field: pa.Field) -> StructField:
    try:
        return StructField(field.name, from_arrow_type(_stand_in(field.type)))
    except PySparkTypeError:
        advice = "leave it out with the option columns"
        raise InvalidInput(f"Spark has no type for column '{field.name}', which is {field.type}: {advice}") from None


def _stand_in(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.BaseExtensionType):
        return _stand_in(kind.storage_type)
    if isinstance(kind, pa.MapType):
        return pa.map_(_stand_in(kind.key_type), _stand_in(kind.item_type))
    if isinstance(kind, (pa.ListType, pa.LargeListType, pa.FixedSizeListType)):
        return pa.list_(_stand_in(kind.value_type))
    if isinstance(kind, pa.StructType):
        return pa.struct({field.name: _stand_in(field.type) for field in kind})
    return _STAND_INS.get(kind, kind)
