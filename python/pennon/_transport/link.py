"""The way to one node."""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import grpc
from google.protobuf.message import Message

from .._errors import Error, InvalidInput, Unavailable, translate
from ..v1 import pennon_pb2 as pb
from .endpoint import Endpoint

_SERVICE = pb.DESCRIPTOR.services_by_name["Pennon"]


class Link:
    def __init__(self, endpoint: Endpoint, address: str, on_break: Callable[[str], None], *, watchful: bool) -> None:
        self.address = address
        self.metadata: tuple[tuple[str, str], ...] | None = endpoint.metadata
        self._endpoint = endpoint
        self._on_break = on_break
        self._watchful = watchful
        # By `grpc` or `grpc.aio`. The latter's belongs to the event loop that runs when it is made.
        self._channels: dict[Any, Any] = {}
        self._opening = threading.Lock()
        self._closed = False
        self.stub = cache(self._new_stub)

    def _new_stub(self, api: Any, shape: str, method: str) -> Any:
        with self._opening:
            if self._closed:
                raise InvalidInput(f"the connection to {self._endpoint.address} is closed")
            if api not in self._channels:
                self._channels[api] = self._endpoint.channel(api, self.address, watchful=self._watchful)
        parse = getattr(pb, _SERVICE.methods_by_name[method].output_type.name).FromString
        return getattr(self._channels[api], shape)(f"/{_SERVICE.full_name}/{method}", _serialised, parse)

    def failure(self, error: grpc.RpcError) -> Error:
        """Pennon's error for a failed call. If it is a passing one, later calls prefer another node."""
        translated = translate(error, self.address)
        if isinstance(translated, Unavailable):
            self._on_break(self.address)
        return translated

    async def close(self) -> None:
        with self._opening:
            self._closed = True
        self.stub.cache_clear()
        for api, channel in self._channels.items():
            closing = channel.close()
            if api is grpc.aio:
                await closing


def _serialised(request: Message | bytes) -> bytes:
    return request if isinstance(request, bytes) else request.SerializeToString()
