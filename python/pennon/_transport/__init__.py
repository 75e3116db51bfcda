"""How calls reach a node: `endpoint` says where, `connection` has what both clients share, and the rest wait."""

from .awaiting import AwaitingConnection
from .blocking import BlockingConnection
from .connection import Connection, Duplex, Mailbox, Progress, Replies, pauses
from .endpoint import Endpoint, Tls

__all__ = [
    "AwaitingConnection",
    "BlockingConnection",
    "Connection",
    "Duplex",
    "Endpoint",
    "Mailbox",
    "Progress",
    "Replies",
    "Tls",
    "pauses",
]
