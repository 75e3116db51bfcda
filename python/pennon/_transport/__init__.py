"""How calls reach a node.

`endpoint` has what the user gave, `nodes` chooses among the `link`s, `connection` has what both clients share, and the
rest wait.
"""

from .awaiting import AwaitingConnection
from .blocking import BlockingConnection
from .connection import Connection, Duplex, Mailbox, Progress, Replies
from .endpoint import Addresses, Endpoint, Tls
from .link import Link
from .nodes import Route
from .outage import Outage

__all__ = [
    "Addresses",
    "AwaitingConnection",
    "BlockingConnection",
    "Connection",
    "Duplex",
    "Endpoint",
    "Link",
    "Mailbox",
    "Outage",
    "Progress",
    "Replies",
    "Route",
    "Tls",
]
