"""Who may join a cluster, and what callers may do through it."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import documents
import pennon
import wire
from cluster import Cluster, owners, routed
from command_line import Cli
from documents import rows
from relay import Relay
from test_tls import certify

ADMIN, WRITER, READER = (letter * 16 for letter in "awr")
KEYS = f"{ADMIN} admin\n{WRITER} write:docs\n{READER} read:docs"


def test_rights_hold_through_every_node_of_a_cluster_that_uses_tls(start_node, tmp_path):
    authority = certify(tmp_path) / "ca.pem"
    tls = ["--tls-cert", str(tmp_path / "node.pem"), "--tls-key", str(tmp_path / "node.key")]
    cluster = Cluster(
        lambda: start_node(*tls, env={"PENNON_KEYS": KEYS, "PENNON_TLS_CA": str(authority)}), authority=authority
    )

    with pennon.connect(cluster.nodes[0].address, api_key=ADMIN, tls=authority) as db:
        routed(cluster.spread(documents.create(db, shards=2))).upsert(rows(range(10)))
        documents.create(db, name="secret")
    for version, node in enumerate(cluster.nodes, 1):
        with pennon.connect(node.address, api_key=WRITER, tls=authority, resend=False) as db:
            db.open_table("docs").upsert(rows(range(10), version))
            for call in [lambda db: db.open_table("secret"), lambda db: db.drop_table("docs")]:
                with pytest.raises(pennon.Denied):
                    call(db)
        with pennon.connect(node.address, api_key=READER, tls=authority, resend=False) as db:
            assert documents.versions(db.open_table("docs").scan()) == dict.fromkeys(range(10), version)
            with pytest.raises(pennon.Denied):
                db.open_table("docs").delete([1])
    cli = Cli(cluster.addresses, tmp_path)
    assert cli.ids("--api-key", READER, "--tls-ca", str(authority), "get", "docs", "1") == [1]


def test_only_an_admin_may_make_the_calls_of_a_node(start_node):
    with wire.channel(start_node(env={"PENNON_KEYS": KEYS})) as channel:
        refusals = [wire.call(channel, "Peer", b"", key=key)[0].name for key in [None, READER, WRITER]]
    assert refusals == ["UNAUTHENTICATED", "PERMISSION_DENIED", "PERMISSION_DENIED"]


def test_whoever_gets_a_members_address_learns_no_key(start_node):
    heard, relays = {}, {}

    class Stranger(grpc.GenericRpcHandler):
        def service(self, call):
            heard[call.method.rsplit("/")[-1]] = dict(call.invocation_metadata)["authorization"].split()[1]

    def start():
        relay = Relay()
        node = start_node("--advertise", relay.address, env={"PENNON_KEYS": KEYS})
        relay.target, relays[relay.address] = node.address, relay
        return node

    nodes, stranger = Cluster(start, size=2).nodes, grpc.server(ThreadPoolExecutor(1), [Stranger()])
    with pennon.connect(nodes[0].address, api_key=ADMIN) as db:
        way = relays[owners(documents.create(db))[0]]
    other = next(node for node in nodes if node.address != way.target)
    with pennon.connect(other.address, api_key=READER, resend=False) as db:
        docs = db.open_table("docs")
        way.target = f"127.0.0.1:{stranger.add_insecure_port('127.0.0.1:0')}"
        stranger.start()
        way.cut()
        with pytest.raises(pennon.Error):
            docs.count()
    wire.eventually(lambda: {"Count", "Peer"} <= heard.keys())
    stranger.stop(None)
    with wire.channel(other) as channel:
        for sent in heard.values():
            assert wire.call(channel, "ListTables", b"", key=sent)[0].name == "UNAUTHENTICATED"
    for relay in relays.values():
        relay.close()


def test_a_node_that_the_others_cannot_reach_takes_no_shards_until_they_can(start_node):
    cluster, relay = Cluster(start_node, size=1), Relay()
    docs = documents.create(cluster.nodes[0].db, shards=4)
    # At first its address leads to another node.
    relay.target = cluster.nodes[0].address
    newcomer = start_node("--advertise", relay.address)
    wire.eventually(lambda: relay.address in wire.request(newcomer, "/readyz").body.decode())
    docs.upsert(rows(range(20)))
    assert (wire.request(newcomer, "/readyz").status, set(owners(docs))) == (503, {cluster.nodes[0].address})

    relay.target = newcomer.address
    wire.eventually(lambda: owners(docs).count(relay.address) == 2)
    documents.assert_holds(newcomer.db.open_table("docs"), dict.fromkeys(range(20), 0))
    relay.close()
