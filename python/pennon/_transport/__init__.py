"""How calls reach a node: `endpoint` says where, `connection` has what both clients share, and the rest wait."""

from .awaiting import AwaitingConnection
from .blocking import BlockingConnection
from .connection import Connection, Duplex, Mailbox, Progress, Replies
from .endpoint import Endpoint, Tls
from .outage import Outage

__all__ = [
    "AwaitingConnection",
    "BlockingConnection",
    "Connection",
    "Duplex",
    "Endpoint",
    "Mailbox",
    "Outage",
    "Progress",
    "Replies",
    "Tls",
]
