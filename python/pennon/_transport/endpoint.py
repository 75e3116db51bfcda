"""Where the given nodes are, and how a channel or a socket to a node is secured."""

import os
import re
import socket
import ssl
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import grpc

from .._errors import InvalidInput

Addresses = str | Iterable[str] | None
"""HOST:PORT, or several in a list or with commas between."""
Tls = bool | str | os.PathLike[str] | None
"""Whether to use TLS, or the file of the authorities to trust."""

_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|\[::1\]):\d+")
_OPTIONS = [
    # The keys that a write returns are one message, as large as the request's.
    ("grpc.max_receive_message_length", -1),
    # The retry layer holds a copy of each request, and there is no policy for it to follow.
    ("grpc.enable_retries", 0),
    # A node that restarts is found again quickly, and a new connection does not inherit an old one's wait.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.http2.max_pings_without_data", 0),
]
# A call without a deadline still ends if the node's machine vanishes. With nowhere else to go, there is no hurry.
PATIENT_SECONDS = 80.0
_PATIENT = [("grpc.keepalive_time_ms", 60_000)]
# A frozen node is left in about the time that the others need to take its shards over.
WATCHFUL_SECONDS = 5.0
_WATCHFUL = [
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 3000),
    ("grpc.http2.ping_timeout_ms", 3000),
    # In spite of its name, this is the time allowed for connecting.
    ("grpc.min_reconnect_backoff_ms", 3000),
    # An address that is no longer called is no longer dialled.
    ("grpc.client_idle_timeout_ms", 30_000),
]


class Endpoint:
    """The arguments of `connect`, checked, with the environment's defaults. It can be pickled."""

    def __init__(self, address: Addresses, api_key: str | None, tls: Tls) -> None:
        given = os.environ.get("PENNON_SERVER", "127.0.0.1:7433") if address is None else address
        self.address = (
            ",".join(map(str, given)) if isinstance(given, Iterable) and not isinstance(given, str) else str(given)
        )
        parsed = [_parse(part.strip()) for part in self.address.split(",")]
        self.targets = list(dict.fromkeys(target for _, target in parsed))
        if len(schemes := {scheme for scheme, _ in parsed if scheme}) > 1:
            raise InvalidInput("addresses cannot mix http:// and https://")
        self._secure, self._authorities = _security(tls, next(iter(schemes), None))

        key = os.environ.get("PENNON_API_KEY") if api_key is None else api_key
        # gRPC's own complaint about a header would quote it.
        if key and not (isinstance(key, str) and re.fullmatch(r"[!-~]+", key)):
            raise InvalidInput("the API key must be a string of ASCII characters, without spaces or line breaks")
        self.metadata = (("authorization", f"Bearer {key}"),) if key else None

    def allows(self, target: str) -> bool:
        """Whether a learned address is as safe as those given. Plain text to loopback may be a tunnel's near end."""
        return self._secure or bool(_LOOPBACK.fullmatch(target)) or not all(map(_LOOPBACK.fullmatch, self.targets))

    def has_proxy(self, target: str) -> bool:
        return not _LOOPBACK.fullmatch(target) and any(map(os.environ.get, ["grpc_proxy", "https_proxy", "http_proxy"]))

    def channel(self, api: Any, target: str, *, watchful: bool) -> Any:
        """A channel from `grpc` or `grpc.aio`."""
        settings: list[tuple[str, int | str]] = [*_OPTIONS, *(_WATCHFUL if watchful else _PATIENT)]
        settings.append(("grpc.enable_http_proxy", int(self.has_proxy(target))))
        if api is grpc:
            # Replies are read on the calling thread, instead of on one that is started for each call.
            settings.append(("SingleThreadedUnaryStream", 1))
        if not self._secure:
            return api.insecure_channel(target, settings)
        if target not in self.targets:
            settings.append(("grpc.ssl_target_name_override", self._certified_host(target)))
        return api.secure_channel(target, grpc.ssl_channel_credentials(self._authorities), settings)

    def dial(self, target: str, timeout: float) -> socket.socket:
        host, _, port = target.rpartition(":")
        context = _tls_context(self._authorities) if self._secure else None
        opened = socket.create_connection((host.strip("[]"), int(port)), timeout)
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if context is None:
            return opened
        return context.wrap_socket(opened, server_hostname=self._certified_host(target).strip("[]"))

    def _certified_host(self, target: str) -> str:
        """Anyone can get a certificate for a name of their own, so only one that the user gave proves anything."""
        return (target if target in self.targets else self.targets[0]).rpartition(":")[0]


@cache
def _tls_context(authorities: bytes | None) -> ssl.SSLContext:
    if authorities is None:
        return ssl.create_default_context(cafile=os.environ.get("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=authorities.decode("ascii", "ignore"))
    return context


def _parse(address: str) -> tuple[str | None, str]:
    """The scheme, and HOST:PORT."""
    if (parts := re.fullmatch(r"(?:(https?)://)?([^/@\s]+:\d+)/?", address)) is None:
        # Whatever precedes an @ is likely to be a secret.
        raise InvalidInput(f"a node's address is HOST:PORT, not {address.rpartition('@')[2]!r}")
    return parts[1], parts[2]


def _security(tls: Tls, scheme: str | None) -> tuple[bool, bytes | None]:
    """Whether to use TLS, and whom to trust if not gRPC's own authorities."""
    if tls is not None and scheme is not None and (tls is False) != (scheme == "http"):
        raise InvalidInput(f"tls={tls!r} contradicts an address that starts with {scheme}://")
    if tls is False or scheme == "http":
        return False, None
    authorities = os.environ.get("PENNON_TLS_CA") or None if tls is None or tls is True else tls
    if authorities is None:
        return bool(tls) or scheme == "https", None
    try:
        return True, Path(authorities).read_bytes()
    except OSError as error:
        raise InvalidInput(f"cannot read the certificate authorities: {error}") from None
