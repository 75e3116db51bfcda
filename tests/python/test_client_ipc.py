"""The client's short cuts through Arrow IPC agree with pyarrow."""

import pyarrow as pa
import pytest

from pennon import _ipc

TEXTS = [letter * length for length in [*range(20), 300] for letter in "a\0é"]
KEYS = {
    pa.string(): TEXTS,
    pa.large_string(): TEXTS,
    pa.int8(): [0, -128, 127],
    pa.int32(): [1, -1, 2**31 - 1],
    pa.int64(): [-(2**63), 0, 2**63 - 1],
    pa.uint16(): [0, 2**16 - 1],
    pa.uint64(): [0, 2**64 - 1],
}


@pytest.mark.parametrize("kind", KEYS, ids=str)
def test_one_key_is_written_as_pyarrow_writes_it(kind):
    writer = _ipc.KeyWriter(pa.schema({"id": kind}))
    for key in KEYS[kind] * 2:
        assert writer.one(key) == bytes(_ipc.write(pa.table({"id": pa.array([key], kind)})))


def test_a_key_that_needs_checking_is_left_to_the_general_path():
    for kind, key in [
        (pa.uint8(), 256),
        (pa.uint8(), -1),
        (pa.int8(), True),
        (pa.int8(), "1"),
        (pa.string(), "\ud800"),
    ]:
        assert _ipc.KeyWriter(pa.schema({"id": kind})).one(key) is None
    assert _ipc.KeyWriter(pa.schema({"a": pa.int8(), "b": pa.int8()})).one(1) is None


@pytest.mark.parametrize("batches", [0, 1, 2])
@pytest.mark.parametrize(
    "column", [pa.array([1, None]), pa.array(["a", "b"]).dictionary_encode(), pa.nulls(2), pa.array([], pa.string())]
)
def test_a_reply_is_read_whole(column, batches):
    batch = pa.record_batch({"c": column}, metadata={"key": "value"})
    table = pa.Table.from_batches([batch] * batches, batch.schema)
    assert _ipc.read(bytes(_ipc.write(table))).equals(table, check_metadata=True)
