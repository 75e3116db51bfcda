"""Lance's bucket transform, which picks a key's shard.

It is Murmur3 (x86, 32 bits, seed 0) as Spark computes it: each of the last `len % 4` bytes is sign-extended and mixed
as a whole block. Every step is taken for all keys at once.
"""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_Words = NDArray[np.uint32]


def buckets(keys: pa.Array, count: int) -> _Words:
    """The bucket of each key. The keys have their column's own type, and none is null."""
    is_number = pa.types.is_integer(keys.type) or pa.types.is_boolean(keys.type)
    state = _of_numbers(keys) if is_number else _of_strings(keys.cast(pa.large_binary()))
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        state ^= state >> np.uint32(shift)
        state *= np.uint32(factor)
    return ((state ^ state >> np.uint32(16)) & np.uint32(0x7FFFFFFF)) % np.uint32(count)


def _of_numbers(keys: pa.Array) -> _Words:
    numbers = keys.to_numpy(zero_copy_only=False)
    width = max(numbers.itemsize, 4)
    state: _Words = np.zeros(len(keys), np.uint32)
    for blocks in numbers.astype(f"<i{width}").view("<u4").reshape(-1, width // 4).T:
        state = _mix(state, blocks)
    return state ^ np.uint32(width)


def _of_strings(keys: pa.Array) -> _Words:
    _, offsets, data = keys.buffers()
    bounds = np.frombuffer(offsets, np.int64)[keys.offset : keys.offset + len(keys) + 1]
    starts, lengths = bounds[:-1], np.diff(bounds)
    single = np.frombuffer(data or b"", np.int8)
    # The four bytes from each position on.
    quadruple: _Words = np.ndarray(max(len(single) - 3, 0), "<u4", single, strides=(1,))
    state, rests = np.zeros(len(keys), np.uint32), lengths & 3
    for source, positions, counts, step in (quadruple, starts, lengths >> 2, 4), (single, bounds[1:] - rests, rests, 1):
        in_all = counts.min(initial=np.iinfo(np.int64).max)
        for block in range(counts.max(initial=0)):
            rows = slice(None) if block < in_all else np.flatnonzero(counts > block)
            state[rows] = _mix(state[rows], source[positions[rows] + step * block].astype(np.uint32, copy=False))
    return state ^ lengths.astype(np.uint32)


def _mix(state: _Words, blocks: _Words) -> _Words:
    mixed = _rotate(blocks * np.uint32(0xCC9E2D51), 15) * np.uint32(0x1B873593)
    return _rotate(state ^ mixed, 13) * np.uint32(5) + np.uint32(0xE6546B64)


def _rotate(words: _Words, bits: int) -> _Words:
    return words << np.uint32(bits) | words >> np.uint32(32 - bits)
