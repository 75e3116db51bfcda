"""Several real nodes on one store."""

from collections.abc import Callable
from pathlib import Path

import pennon
import wire
from harness import Node


class Cluster:
    def __init__(self, start: Callable[[], Node], size: int = 3, authority: Path | None = None) -> None:
        self._authority = authority
        self.nodes = [start() for _ in range(size)]
        self.addresses = ",".join(node.address for node in self.nodes)
        for node in self.nodes:
            self.wait_for(node)

    def wait_for(self, node: Node) -> None:
        wire.eventually(lambda: wire.request(node, "/readyz", authority=self._authority).status == 200)

    def rejoin(self, node: Node) -> None:
        """Starts a stopped node again."""
        node.launch()
        self.wait_for(node)

    def at(self, address: str) -> Node:
        return next(node for node in self.nodes if node.address == address)

    def spread(self, table: pennon.Table) -> pennon.Table:
        """Waits until as many nodes as can have a shard of the table."""
        wire.eventually(lambda: len(set(owners(table))) == min(len(self.nodes), table.shards))
        return table


def owners(table: pennon.Table) -> list[str]:
    """The address of each shard's owner."""
    return [shard["node"] for shard in table.status()["shards"]]


def routed(table: pennon.Table) -> pennon.Table:
    """Waits until the table's client has found its present owners, which it does beside its calls."""

    def is_known() -> bool:
        route = table._connection.nodes.route(table.name)
        return route is not None and [link.address for link in route.owners] == owners(table)

    wire.eventually(is_known)
    return table
