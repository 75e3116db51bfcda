"""Arrow IPC streams, with short cuts for the small ones, where pyarrow's set-up is a third of a call's time."""

from functools import lru_cache

import pyarrow as pa

END_OF_STREAM = b"\xff\xff\xff\xff\x00\x00\x00\x00"

# A message is a marker and a length, of four bytes each, then that much metadata, then a body.
_PREFIX_BYTES = 8
_LONGEST_REMEMBERED_KEY = 256
# Without these, pyarrow looks its defaults up in the environment for each stream.
_OPTIONS = pa.ipc.IpcWriteOptions()


def write(rows: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema, options=_OPTIONS) as writer:
        writer.write_table(rows)
    return sink.getvalue()


def read(stream: bytes) -> pa.Table:
    buffer = pa.py_buffer(stream)
    schema_end = _metadata_end(stream, 0)
    body_bytes = len(stream) - _metadata_end(stream, schema_end) - len(END_OF_STREAM)
    if body_bytes > 0:
        message = pa.ipc.read_message(buffer.slice(schema_end))
        if message.body.size == body_bytes:
            # One batch and no dictionaries, as in most replies.
            return pa.Table.from_batches([pa.ipc.read_record_batch(message, _schema(stream[:schema_end]))])
    return pa.ipc.open_stream(buffer).read_all()


def _metadata_end(stream: bytes, start: int) -> int:
    return start + _PREFIX_BYTES + int.from_bytes(stream[start + 4 : start + _PREFIX_BYTES], "little")


@lru_cache(256)
def _schema(message: bytes) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(message))


class KeyWriter:
    """Writes the keys of one table."""

    def __init__(self, schema: pa.Schema) -> None:
        self._schema = schema
        self._header = schema.serialize().to_pybytes()
        kind = schema.types[0] if len(schema) == 1 else pa.null()
        self._is_text = kind in (pa.string(), pa.large_string())
        self._integer_bytes = kind.bit_width // 8 if pa.types.is_integer(kind) else 0
        self._signed = pa.types.is_signed_integer(kind)
        self._starts: dict[int, bytes] = {}

    def columns(self, arrays: list[pa.Array]) -> bytes:
        batch = pa.RecordBatch.from_arrays(arrays, schema=self._schema)
        return b"".join((self._header, batch.serialize(), END_OF_STREAM))

    def one(self, key: object) -> bytes | None:
        """The stream of one plain string or integer of the key's type, or None for anything else.

        Such a stream ends with the key's bytes, and all before them depends only on their number.
        """
        try:
            if type(key) is str and self._is_text:
                value = key.encode()
            elif type(key) is int and self._integer_bytes:
                value = key.to_bytes(self._integer_bytes, "little", signed=self._signed)
            else:
                return None
        except (OverflowError, UnicodeError):
            return None
        end = value + bytes(-len(value) % 8) + END_OF_STREAM
        if (start := self._starts.get(len(value))) is not None:
            return start + end
        stream = self.columns([pa.array([key], self._schema.types[0])])
        if len(value) <= _LONGEST_REMEMBERED_KEY and stream.endswith(end):
            self._starts[len(value)] = stream[: -len(end)]
        return stream
