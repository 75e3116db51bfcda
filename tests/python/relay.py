"""A port on loopback that passes connections on to another."""

import socket
import threading
import time
from contextlib import suppress


class Relay:
    """New connections go to `target`, and are closed at once if it is None. Each HTTP/1.1 PUT waits `put_seconds`."""

    def __init__(self, target: str | None = None, put_seconds: float = 0) -> None:
        self.target = target
        self._put_seconds = put_seconds
        self._open: set[socket.socket] = set()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def cut(self) -> None:
        """Breaks the connections that are open."""
        for far in list(self._open):
            with suppress(OSError):
                far.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[self._listener.accept()[0]], daemon=True).start()

    def _serve(self, near: socket.socket) -> None:
        with near, suppress(OSError):
            if (target := self.target) is None:
                return
            host, port = target.split(":")
            with socket.create_connection((host, int(port))) as far:
                self._open.add(far)
                # A change of target and a cut may both have come while it connected.
                if self.target != target:
                    far.shutdown(socket.SHUT_RDWR)
                replies = threading.Thread(target=_copy, args=[far, near, 0], daemon=True)
                replies.start()
                _copy(near, far, self._put_seconds)
                replies.join()
                self._open.discard(far)


def _copy(source: socket.socket, sink: socket.socket, put_seconds: float) -> None:
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A client waits for each answer, so every request begins a read.
        while data := source.recv(1 << 20):
            if put_seconds and data.startswith(b"PUT /"):
                time.sleep(put_seconds)
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
