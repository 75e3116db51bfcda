"""What one node passes on to another reaches that very node, and waits for nobody else's reader."""

import pyarrow as pa
import pytest

import pennon
import wire
from cluster import Cluster, owners
from harness import Store
from pennon.v1 import pennon_pb2 as pb
from relay import Relay

SCHEMA = pa.schema({"id": pa.int64(), "bytes": pa.binary()})


def test_scans_that_nobody_reads_hold_up_no_other_call(start_node):
    cluster = Cluster(start_node, size=2)
    table = cluster.nodes[0].db.create_table("t", SCHEMA, key="id")
    table.upsert({"id": range(512), "bytes": [bytes(1 << 16)] * 512})
    other = next(node for node in cluster.nodes if node.address not in owners(table))
    channels = [wire.channel(other) for _ in range(40)]
    try:
        request = pb.ScanRequest(table="t").SerializeToString()
        scans = []
        for channel in channels:
            scans.append(channel.unary_stream("/pennon.v1.Pennon/Scan")(request, timeout=120))
            assert next(scans[-1])
        passed_on = other.db.open_table("t")
        assert [len(passed_on.get([key], timeout=60)) for key in range(16)] == [1] * 16
    finally:
        for channel in channels:
            channel.close()


def test_a_node_of_another_store_takes_no_write_at_the_address_of_a_member(start_node, tmp_path):
    relays = {}

    def start():
        relay = Relay()
        node = start_node("--advertise", relay.address)
        relay.target, relays[relay.address] = node.address, relay
        return node

    cluster, stranger = Cluster(start, size=2), start_node(store=Store(str(tmp_path / "other")))
    table, theirs = (node.db.create_table("t", SCHEMA, key="id") for node in (cluster.nodes[0], stranger))
    way = relays[owners(table)[0]]
    other = next(node for node in cluster.nodes if node.address != way.target)
    passed_on = other.db.open_table("t")
    owner, way.target = way.target, stranger.address
    way.cut()
    with pytest.raises(pennon.Unavailable):
        passed_on.upsert([{"id": 1}], timeout=1)
    way.target = owner
    way.cut()
    # The node may learn of the cut only by passing this on, and a default client then sends it again.
    with pennon.connect(other.address) as db:
        db.open_table("t").upsert([{"id": 2}])
    assert (len(table.get([2])), theirs.count()) == (1, 0)
    for relay in relays.values():
        relay.close()
