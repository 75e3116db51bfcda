"""Streams the values of blob columns in and out."""

import io
import os
from collections.abc import AsyncGenerator
from contextlib import ExitStack
from typing import Any, BinaryIO

from .. import _blobs
from .._blobs import Descriptor
from .._errors import InvalidInput
from .._exchange import Exchange
from .._messages import build
from .._twins import iteration, operation
from ..v1 import pennon_pb2 as pb
from .base import Base

_CHUNK_BYTES = 2 << 20


class Blobs(Base):
    @operation
    async def upload_blob(self, source: bytes | str | os.PathLike[str] | BinaryIO) -> dict[str, Any]:
        """Stores bytes, the file at a path, or the rest of an open file, and returns the value for a blob column.

        Write a row with that value within an hour, or the blob is removed.
        """
        link = await self._connection.answering()
        with ExitStack() as files, Exchange(self._connection, link, "UploadBlob") as call:
            file: Any = io.BytesIO(source) if isinstance(source, (bytes, bytearray, memoryview)) else source
            size = memoryview(source).nbytes if isinstance(source, (bytes, bytearray, memoryview)) else 0
            if isinstance(source, (str, os.PathLike)):
                file = files.enter_context(await self._connection.compute(open, source, "rb"))
                size = os.fstat(file.fileno()).st_size
            if not hasattr(file, "read"):
                raise InvalidInput(f"expected bytes, a path or a binary file, not {type(source).__name__}")
            await call.send(pb.UploadBlobRequest(table=self.name, size=size))
            while chunk := await self._connection.compute(file.read, _CHUNK_BYTES):
                await call.send(build(pb.UploadBlobRequest, bytes=chunk))
            await call.send(pb.UploadBlobRequest(last=True))
            return _blobs.from_message((await call.wait()).blob)

    @operation
    async def read_blob(
        self, blob: Descriptor, offset: int = 0, length: int | None = None, *, timeout: float | None = None
    ) -> bytes:
        """The bytes of a value of a blob column, or a range of them, which stops at their end."""
        chunks = await self._connection.chunks("ReadBlob", self._range(blob, offset, length), timeout)
        return b"".join([chunk.bytes for chunk in chunks])

    @iteration
    async def blob_chunks(
        self, blob: Descriptor, offset: int = 0, length: int | None = None, *, timeout: float | None = None
    ) -> AsyncGenerator[bytes, None]:
        """Like `read_blob`, but streamed in bounded memory."""
        chunks = await self._connection.stream("ReadBlob", self._range(blob, offset, length), timeout)
        try:
            while (chunk := await chunks.next()) is not None:
                yield chunk.bytes
        finally:
            chunks.cancel()

    def _range(self, blob: Descriptor, offset: int, length: int | None) -> pb.ReadBlobRequest:
        return build(pb.ReadBlobRequest, table=self.name, blob=_blobs.to_message(blob), offset=offset, length=length)
