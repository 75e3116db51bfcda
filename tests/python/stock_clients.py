"""Lance's own clients, pointed at a node."""

import lance_namespace
import lancedb

from harness import Node


def lancedb_options(node: Node, key: str = "unused") -> dict[str, str]:
    # Without the last of these, calls that use SQL would go to the next port up, which is not the node's.
    address = f"http://{node.address}"
    return {"api_key": key, "host_override": address, "sql_host_override": address}


def connect_lancedb(node: Node, key: str = "unused") -> lancedb.DBConnection:
    return lancedb.connect("db://pennon", **lancedb_options(node, key))


def connect_namespace(node: Node, key: str = "unused") -> lance_namespace.LanceNamespace:
    return lance_namespace.connect("rest", {"uri": f"http://{node.address}", "header.Authorization": f"Bearer {key}"})
