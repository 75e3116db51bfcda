"""Where a node is, and how a channel to it is secured."""

import os
import re
from pathlib import Path
from typing import Any

import grpc

from .._errors import InvalidInput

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
    # A call without a deadline still ends if the node's machine vanishes.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
]


class Endpoint:
    """The arguments of `connect`, checked, with the environment's defaults. It can be pickled."""

    def __init__(self, address: str | None, api_key: str | None, tls: Tls) -> None:
        self.address = os.environ.get("PENNON_SERVER", "127.0.0.1:7433") if address is None else address
        parts = re.fullmatch(r"(?:(https?)://)?([^/@\s]+:\d+)/?", self.address)
        if parts is None:
            # Whatever precedes an @ is likely to be a secret.
            raise InvalidInput(f"a node's address is HOST:PORT, not {self.address.rpartition('@')[2]!r}")
        scheme, self._target = parts.groups()
        self._secure, self._authorities = _security(tls, scheme)

        key = os.environ.get("PENNON_API_KEY") if api_key is None else api_key
        # gRPC's own complaint about a header would quote it.
        if key and not (isinstance(key, str) and re.fullmatch(r"[!-~]+", key)):
            raise InvalidInput("the API key must be a string of ASCII characters, without spaces or line breaks")
        self.metadata = (("authorization", f"Bearer {key}"),) if key else None

    def channel(self, api: Any, *options: tuple[str, int]) -> Any:
        """A channel from `grpc` or `grpc.aio`."""
        settings = [*_OPTIONS, *options, ("grpc.enable_http_proxy", int(not _LOOPBACK.fullmatch(self._target)))]
        if not self._secure:
            return api.insecure_channel(self._target, settings)
        return api.secure_channel(self._target, grpc.ssl_channel_credentials(self._authorities), settings)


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
