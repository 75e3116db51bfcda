"""Makes small calls over HTTP/1.1 on the caller's thread, since grpcio takes several times as long as the node does.

The messages and the port are those of gRPC, and `src/server/gate/http1.rs` describes the reply. A socket is opened only
after a call through grpcio has succeeded, and is kept only if a node answers on it. So grpcio still reports what is
wrong with an address, and carries all calls where something on the way passes nothing but HTTP/2.
"""

import math
import os
import selectors
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any
from urllib.parse import unquote_to_bytes

from google.protobuf.message import DecodeError
from grpc import StatusCode

from .endpoint import Endpoint
from .methods import Method, method_named

Metadata = tuple[tuple[str, str], ...] | None

# The node reads this much at once, even when it is short of memory.
_REQUEST_BYTES = 64 << 10
# Any more calls at a time share grpcio's connection.
_MOST_SOCKETS = 64
_OPENING_SECONDS = 1.0
# Half the time after which the node closes an idle socket, so that no request crosses that on its way.
_IDLE_SECONDS = 60.0
# `grpc-timeout` has eight digits.
_LONGEST_TIMEOUT = 99_999
_PREFIX_BYTES = 5
_LINE_BYTES = 16 << 10
_CODES = {str(code.value[0]).encode(): code for code in StatusCode}
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class Failed(Exception):
    """Reads like grpcio's error."""

    def __init__(self, code: StatusCode, details: str) -> None:
        self.code = lambda: code
        self.details = lambda: details


class _Socket:
    def __init__(self, opened: socket.socket, address: str, silence: float) -> None:
        self._socket = opened
        self._file = opened.makefile("rb", 64 << 10)
        files = ExitStack()
        files.enter_context(opened)
        files.enter_context(self._file)
        self._changes = _Selector()
        self._changes.register(opened, selectors.EVENT_READ)
        self._headers = f"HTTP/1.1\r\nhost: {address}\r\ncontent-type: application/grpc\r\nte: trailers\r\n"
        self._silence = silence
        self._used = time.monotonic()
        self.close = weakref.finalize(self, files.close)

    def is_usable(self) -> bool:
        """All that can arrive between calls is the end."""
        return time.monotonic() - self._used < _IDLE_SECONDS and not self._changes.select(0)

    def interrupt(self) -> None:
        with suppress(OSError):
            # That of a TLS socket would let another thread go on in plain text.
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def call(self, method: Method, request: bytes, metadata: Metadata, timeout: float | None) -> list[Any]:
        """Closes the socket unless the node ends the call."""
        self._used = time.monotonic()
        head = f"POST {method.path} {self._headers}content-length: {_PREFIX_BYTES + len(request)}\r\n"
        for name, value in metadata or ():
            head += f"{name}: {value}\r\n"
        deadline = None
        if timeout is not None:
            deadline = self._used + timeout
            head += f"grpc-timeout: {int(1000 * timeout)}m\r\n"
        try:
            self._wait_until(deadline)
            self._socket.sendall(b"%b\r\n\0%b%b" % (head.encode(), len(request).to_bytes(4, "big"), request))
            replies, trailers = self._reply(method.parse, deadline)
            code = _CODES[trailers[b"grpc-status"]]
        except BaseException as error:
            self.close()
            if isinstance(error, TimeoutError) and deadline is not None and time.monotonic() >= deadline:
                raise Failed(StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded") from None
            if isinstance(error, (OSError, ValueError, KeyError, DecodeError)):
                raise Failed(StatusCode.UNAVAILABLE, f"the connection broke: {error}") from None
            raise
        if code is not StatusCode.OK:
            raise Failed(code, unquote_to_bytes(trailers.get(b"grpc-message", b"")).decode(errors="replace"))
        return replies

    def _wait_until(self, deadline: float | None) -> None:
        seconds = self._silence if deadline is None else min(self._silence, deadline - time.monotonic())
        if seconds <= 0:
            raise TimeoutError
        if seconds != self._socket.gettimeout():
            self._socket.settimeout(seconds)

    def _reply(self, parse: Callable[[bytes], Any], deadline: float | None) -> tuple[list[Any], dict[bytes, bytes]]:
        file, replies, rest = self._file, [], b""
        if b"transfer-encoding" not in self._fields():
            raise ValueError("the reply is not a node's")
        while size := int(self._line(), 16):
            chunk, start = rest + file.read(size), 0
            file.read(2)
            while len(chunk) >= (end := _message_end(chunk, start)):
                # A pulse has a flag.
                if not chunk[start]:
                    replies.append(parse(chunk[start + _PREFIX_BYTES : end]))
                start = end
            rest = chunk[start:]
            self._wait_until(deadline)
        return replies, self._fields()

    def _fields(self) -> dict[bytes, bytes]:
        """Headers or trailers."""
        fields = {}
        while line := self._line():
            name, _, value = line.partition(b": ")
            fields[name] = value
        return fields

    def _line(self) -> bytes:
        if (line := self._file.readline(_LINE_BYTES))[-2:] != b"\r\n":
            raise ValueError("the reply is cut off")
        return line[:-2]


def _message_end(chunk: bytes, start: int) -> int:
    return start + _PREFIX_BYTES + int.from_bytes(chunk[start + 1 : start + _PREFIX_BYTES], "big")


class Sockets:
    """Those to one node. Each carries one call at a time."""

    def __init__(self, endpoint: Endpoint, address: str, silence: float) -> None:
        self._endpoint = endpoint
        self._address = address
        self._silence = silence
        self._process = os.getpid()
        self._idle: deque[_Socket] = deque()
        # Guards the fields below it.
        self._lock = threading.Lock()
        self._all: list[_Socket] = []
        self._next_try = math.inf if endpoint.has_proxy(address) else 0.0
        self._pause = _OPENING_SECONDS

    def suit(self, request: bytes, timeout: float | None) -> bool:
        is_in_range = timeout is None or 0 < timeout < _LONGEST_TIMEOUT
        return is_in_range and len(request) < _REQUEST_BYTES and os.getpid() == self._process

    def call(self, method: Method, request: bytes, metadata: Metadata, timeout: float | None) -> list[Any] | None:
        """The replies, or None if no socket is free."""
        while True:
            try:
                taken = self._idle.pop()
            except IndexError:
                return None
            if taken.is_usable():
                break
            taken.close()
        try:
            return taken.call(method, request, metadata, timeout)
        finally:
            if taken.close.alive:
                self._idle.append(taken)

    def add(self, timeout: float | None) -> None:
        """Tries to open one more, less often after each failure."""
        if time.monotonic() < self._next_try or not self._lock.acquire(blocking=False):
            return
        try:
            self._all = [opened for opened in self._all if opened.close.alive]
            if len(self._all) < _MOST_SOCKETS and self._next_try < math.inf:
                self._open(min(_OPENING_SECONDS, timeout or math.inf))
                self._pause = _OPENING_SECONDS
        except (OSError, ValueError, Failed):
            self._next_try = time.monotonic() + self._pause
            self._pause *= 2
        finally:
            self._lock.release()

    def _open(self, timeout: float) -> None:
        opened = _Socket(self._endpoint.dial(self._address, timeout), self._address, self._silence)
        opened.call(method_named("Identify"), b"", None, timeout)
        self._all.append(opened)
        self._idle.append(opened)

    def close(self) -> None:
        """Also ends the calls that other threads are making."""
        if os.getpid() == self._process:
            with self._lock:
                self._next_try = math.inf
                for opened in self._all:
                    opened.interrupt()
                self._all.clear()
                self._idle.clear()
