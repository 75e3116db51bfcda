"""Builds Arrow arrays from Python values without losing anything unnoticed.

Given a type, pyarrow cuts off fractions, drops a dict's unknown keys, reads a string as a list of
letters, and guesses a time's zone or a number's unit. Those cases are refused here first. Rounding
to a narrower float is allowed.
"""

import datetime as dt
import math
import struct
from collections.abc import Mapping, Sequence
from decimal import Decimal
from itertools import count, starmap
from typing import Any

import numpy as np
import pyarrow as pa

from ._errors import InvalidInput

CONVERSION_ERRORS = (pa.ArrowException, TypeError, ValueError, ArithmeticError)

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
# pyarrow itself refuses whatever these cannot hold.
_LOSSLESS = {kind.id for kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary(), pa.bool_())}
_FRACTIONAL = (float, np.floating, Decimal)
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_LARGEST_FLOAT = {pa.float16().id: float(np.finfo(np.float16).max), pa.float32().id: float(np.finfo(np.float32).max)}


def array(name: str, values: Sequence[Any], kind: pa.DataType | None) -> pa.Array:
    """The column `name`, of the type `kind`, or else of the type that the values suggest."""
    try:
        return _inferred(values) if kind is None else _typed(values, kind)
    except CONVERSION_ERRORS as error:
        if kind is not None and (misfit := _first_misfit(values, kind)):
            raise InvalidInput(f"column '{name}', row {misfit[0]}: not a value of type {kind}: {misfit[1]}") from None
        raise InvalidInput(f"column '{name}' cannot hold these values: {error}") from None


def _inferred(values: Sequence[Any]) -> pa.Array:
    built = pa.array(values)
    if not isinstance(values, list):
        return built
    # pyarrow takes a time's type from the first value, and forces the others into it.
    _refuse_loss(values, built.type)
    # It also gives decimals just the digits that these have, which would leave no room for a later, larger one.
    return built.cast(pa.decimal128(38, built.type.scale)) if pa.types.is_decimal128(built.type) else built


def _typed(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    if kind.id in _LOSSLESS:
        return pa.array(values, kind)
    if (vectors := _vectors(values, kind)) is not None:
        return vectors
    _refuse_loss(values, kind)
    built = pa.array(values, kind)
    # pyarrow turns a float that is too large into infinity.
    has_floats = isinstance(kind, _LISTS) and pa.types.is_floating(kind.value_type)
    if has_floats and np.isinf(built.flatten().to_numpy(zero_copy_only=False)).any():
        _refuse_loss([item for value in _present(values) for item in value], kind.value_type)
    return built


def _first_misfit(values: Sequence[Any], kind: pa.DataType) -> tuple[int, Exception] | None:
    """The first row that fails by itself, and why. pyarrow's errors name no row."""
    start, end = 0, len(values)
    while start < end:
        middle = (start + end + 1) // 2
        try:
            _typed(values[start:middle], kind)
            start = middle
        except CONVERSION_ERRORS as error:
            if middle == start + 1:
                return start, error
            end = middle
    return None


def _vectors(values: Sequence[Any], kind: pa.DataType | None) -> pa.Array | None:
    """A column of whole vectors, built faster than pyarrow does it. None if it is anything else, or has a flaw."""
    if not (isinstance(kind, pa.FixedSizeListType) and pa.types.is_floating(kind.value_type)):
        return None
    number, forms = np.dtype(f"f{kind.value_type.byte_width}"), set(map(type, values))
    if forms not in ({list}, {np.ndarray}) or set(map(len, values)) != {kind.list_size}:
        return None
    # Arrow's pool keeps its pages, where a large allocation of Python's would fault them in afresh.
    flat = np.frombuffer(pa.allocate_buffer(len(values) * kind.list_size * number.itemsize), number)
    try:
        if forms == {list}:
            row, target = struct.Struct(f"={kind.list_size}{number.char}"), flat.view(np.uint8).data
            for start, packed in zip(count(0, row.size), starmap(row.pack, values)):
                target[start : start + len(packed)] = packed
        else:
            with np.errstate(over="raise"):
                np.concatenate(values, out=flat)
    except (struct.error, TypeError):
        return None
    return pa.FixedSizeListArray.from_arrays(flat, type=kind)


def _refuse_loss(values: Sequence[Any], kind: pa.DataType) -> None:
    if isinstance(kind, pa.MapType):
        maps = (value.items() if isinstance(value, Mapping) else value for value in _present(values))
        pairs = [pair for entries in maps for pair in entries if isinstance(pair, tuple)]
        _refuse_loss([key for key, _ in pairs], kind.key_type)
        _refuse_loss([item for _, item in pairs], kind.item_type)
    elif isinstance(kind, _LISTS):
        for value in values:
            if isinstance(value, (str, bytes, dict)):
                raise TypeError(f"got a {type(value).__name__} in place of a list")
        # Looking at each number of each vector would take longer than storing them.
        if not pa.types.is_floating(kind.value_type):
            _refuse_loss([item for value in _present(values) for item in value], kind.value_type)
    elif isinstance(kind, pa.StructType):
        _refuse_lost_fields(_present(values), kind)
    elif isinstance(kind, pa.DictionaryType):
        _refuse_loss(values, kind.value_type)
    elif isinstance(kind, pa.BaseExtensionType):
        _refuse_loss(values, kind.storage_type)
    elif pa.types.is_integer(kind):
        for value in () if set(map(type, values)) <= {int, type(None)} else values:
            if isinstance(value, _FRACTIONAL) and value % 1 != 0:
                raise ValueError(f"{value!r} would be cut short")
    elif pa.types.is_temporal(kind):
        for value in values:
            _refuse_guessed_time(value, kind)
            if _is_cut_short(value, kind):
                raise ValueError(f"{value!r} would be cut short")
    elif (largest := _LARGEST_FLOAT.get(kind.id)) is not None:
        for value in values:
            if isinstance(value, (float, np.floating)) and largest < abs(float(value)) < math.inf:
                raise ValueError(f"{value!r} is out of range")


def _present(values: Sequence[Any]) -> list[Any]:
    return [value for value in values if value is not None and not isinstance(value, pa.Scalar)]


def _refuse_lost_fields(values: Sequence[Any], kind: pa.StructType) -> None:
    names = [field.name for field in kind]
    records = [value if isinstance(value, Mapping) else dict(zip(names, value, strict=True)) for value in values]
    if unknown := {name for record in records for name in record}.difference(names):
        raise ValueError(f"there is no field {unknown.pop()!r}")
    for field in kind:
        _refuse_loss([record.get(field.name) for record in records], field.type)


def _refuse_guessed_time(value: Any, kind: pa.DataType) -> None:
    if isinstance(value, str):
        raise TypeError(f"{value!r:.80} is a string: parse it with the datetime module first")
    if isinstance(value, (int, np.integer, *_FRACTIONAL)) and not isinstance(value, np.timedelta64):
        raise TypeError(f"{value!r} is a plain number, which has no unit")
    if isinstance(value, (dt.datetime, dt.time)):
        needs_zone = pa.types.is_timestamp(kind) and kind.tz is not None
        if needs_zone == (value.tzinfo is None):
            raise TypeError(f"{value!r} has {'no' if needs_zone else 'a'} time zone")


def _is_cut_short(value: Any, kind: pa.DataType) -> bool:
    if isinstance(value, dt.datetime) and pa.types.is_date(kind):
        return value.time() != dt.time()
    if isinstance(value, dt.timedelta):
        nanoseconds = 1000 * value.microseconds + getattr(value, "nanoseconds", 0)
    elif isinstance(value, (dt.datetime, dt.time)):
        nanoseconds = 1000 * value.microsecond + getattr(value, "nanosecond", 0)
    else:
        return False
    return nanoseconds % _NANOSECONDS[getattr(kind, "unit", "ns")] != 0
