"""The way to one node."""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import grpc
from google.protobuf.message import Message

from .._errors import Error, InvalidInput, Unavailable, translate
from .endpoint import PATIENT_SECONDS, WATCHFUL_SECONDS, Endpoint
from .methods import method_named
from .sockets import Failed, Metadata, Sockets


class Link:
    def __init__(self, endpoint: Endpoint, address: str, on_break: Callable[[str], None], *, watchful: bool) -> None:
        self.address = address
        self.metadata: Metadata = endpoint.metadata
        self._endpoint = endpoint
        self._on_break = on_break
        self._watchful = watchful
        # By `grpc` or `grpc.aio`. The latter's belongs to the event loop that runs when it is made.
        self._channels: dict[Any, Any] = {}
        self._opening = threading.Lock()
        self._closed = False
        self.stub = cache(self._new_stub)
        self.sockets = Sockets(endpoint, address, WATCHFUL_SECONDS if watchful else PATIENT_SECONDS)

    def _new_stub(self, api: Any, shape: str, method: str) -> Any:
        with self._opening:
            if self._closed:
                raise InvalidInput(f"the connection to {self._endpoint.address} is closed")
            if api not in self._channels:
                self._channels[api] = self._endpoint.channel(api, self.address, watchful=self._watchful)
        path, parse = method_named(method)
        return getattr(self._channels[api], shape)(path, serialised, parse)

    def failure(self, error: grpc.RpcError | Failed) -> Error:
        """Pennon's error for a failed call. If it is a passing one, later calls prefer another node."""
        translated = translate(error.code(), error.details(), self.address)
        if isinstance(translated, Unavailable):
            self._on_break(self.address)
        return translated

    async def close(self) -> None:
        with self._opening:
            self._closed = True
        self.stub.cache_clear()
        self.sockets.close()
        for api, channel in self._channels.items():
            closing = channel.close()
            if api is grpc.aio:
                await closing


def serialised(request: Message | bytes) -> bytes:
    return request if isinstance(request, bytes) else request.SerializeToString()
