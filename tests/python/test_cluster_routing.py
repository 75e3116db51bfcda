"""Clients send rows straight to their owners, and nothing else changes for that."""

import asyncio
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import grpc
import pyarrow as pa
import pytest

import documents
import pennon
import wire
from cluster import Cluster, owners, routed
from command_line import Cli
from documents import SCHEMA, WIDTH, ids, row, rows
from pennon import Delete, Patch, Replace, Upsert, _steering
from pennon._buckets import buckets
from pennon._transport.blocking import BlockingDuplex
from pennon.v1 import pennon_pb2 as pb
from relay import Relay

KEY = "0123456789abcdef"


@pytest.fixture
def db(cluster):
    """It is given one address, and learns the others."""
    with pennon.connect(cluster.nodes[0].address) as db:
        yield db
        for name in db.list_tables():
            db.drop_table(name)


@pytest.fixture
def docs(cluster, db):
    return routed(cluster.spread(documents.create(db, shards=6)))


@pytest.fixture
def sent(monkeypatch):
    """The address and the content of each request of a stream. Even small batches are split."""
    seen, send = [], BlockingDuplex.send

    def spy(call, request):
        seen.append((call._link.address, pb.WriteRequest.FromString(request)))
        send(call, request)

    monkeypatch.setattr(BlockingDuplex, "send", spy)
    monkeypatch.setattr(_steering, "_LEAST_MEAN_BYTES", 0)
    return seen


def assert_direct(sent, table):
    placed = owners(table)
    assert {address for address, _ in sent} == set(placed)
    assert all({placed[shard] for shard in request.shards} == {address} for address, request in sent)


def some_keys(kind, chance):
    if pa.types.is_boolean(kind):
        return [False, True]
    if pa.types.is_integer(kind):
        least = -(1 << kind.bit_width - 1) if pa.types.is_signed_integer(kind) else 0
        most = least + (1 << kind.bit_width) - 1
        return list({least, most, 0, *(chance.randint(least, most) for _ in range(200))})
    lengths = [*range(14), 300] * 10
    if kind in (pa.string(), pa.large_string()):
        return list({"".join(chance.choices("az09\0é€🙂", k=length)) for length in lengths})
    return list({chance.randbytes(length) for length in lengths})


INTEGERS = [f"{sign}int{bits}" for sign in ["", "u"] for bits in [8, 16, 32, 64]]


def test_the_client_puts_every_type_of_key_in_the_shard_that_a_node_does(cluster):
    print(f"seed {(seed := random.randrange(1 << 32))}")
    db, chance = cluster.nodes[0].db, random.Random(seed)
    for name in [*INTEGERS, "bool", "string", "large_string", "binary", "large_binary"]:
        kind = pa.type_for_alias(name)
        keys = pa.array(some_keys(kind, chance), kind)
        table = cluster.spread(db.create_table(name, pa.schema({"id": kind}), key="id", shards=3, feed=60))
        table.upsert(pa.table({"id": keys}))
        stored = {
            key: shard
            for shard in range(3)
            for batch in table.changes(*table.cursors(), shard=shard)
            for key in batch.rows["id"].to_pylist()
        }
        assert dict(zip(keys.to_pylist(), buckets(keys, 3).tolist(), strict=True)) == stored, name
        assert buckets(keys[1:], 3).tolist() == buckets(keys, 3).tolist()[1:], name
        assert buckets(keys[:0], 3).tolist() == [], name
        db.drop_table(name)


@pytest.mark.parametrize("awaited", [False, True], ids=["blocking", "asyncio"])
def test_upserts_patches_and_deletes_go_to_their_owners_in_order(db, docs, sent, awaited):
    changes = [Upsert(rows(range(60))), Delete(range(20)), Patch(rows(range(10, 40), 1)), Upsert([])]
    changes.append(Upsert(rows([0, 59], 2), if_absent=True))

    async def main():
        async with pennon.connect_async(db.address) as other:
            table = await other.open_table("docs")
            await asyncio.to_thread(wire.eventually, lambda: table._connection.nodes.route("docs"))
            return await table.write_stream(changes, return_keys=True)

    done = asyncio.run(main()) if awaited else docs.write_stream(changes, return_keys=True)
    assert (done.batches, done.rows, done.applied, done.skipped, len(done.keys)) == (5, 112, 101, 11, 101)
    assert_direct(sent, docs)
    documents.assert_holds(docs, {0: 2} | {key: int(key < 40) for key in range(20, 60)})


def test_keys_are_hashed_in_the_type_that_the_node_casts_them_to(docs, sent):
    loose = rows(range(100)).cast(
        pa.schema(
            {"id": pa.uint8(), "version": pa.int64(), "text": pa.large_string(), "vector": pa.list_(pa.float64())}
        )
    )
    docs.upsert_stream(loose)
    assert_direct(sent, docs)
    # A type that the client does not judge.
    docs.upsert_stream(rows(range(50), 1).set_column(0, "id", pa.array(range(50), pa.float64())))
    assert not sent[-1][1].shards
    documents.assert_holds(docs, {key: int(key < 50) for key in range(100)})


def test_a_write_with_a_filter_keeps_its_place_among_those_that_are_split(docs, sent):
    changes = [Upsert(rows(range(90), version)) for version in range(10)]
    changes += [Delete(where="id < 60"), Upsert(rows(range(30), 10)), Replace(rows([89], 11), "id >= 80")]
    assert docs.write_stream(changes).duplicates == 0
    assert [bool(request.shards) for _, request in sent] == [True] * 30 + [False] * 3
    documents.assert_holds(docs, dict.fromkeys(range(30), 10) | dict.fromkeys(range(60, 80), 9) | {89: 11})


def test_a_batch_with_one_bad_row_is_refused_whole_and_so_are_those_behind_it(docs, sent):
    good = rows(range(30))

    def spoilt(name, last, kind=None):
        return good.set_column(SCHEMA.get_field_index(name), name, pa.array([*good[name].to_pylist()[:-1], last], kind))

    for named, batch in [
        ("id", spoilt("id", None)),
        ("id", spoilt("id", 1 << 63, pa.uint64())),
        ("version", spoilt("version", 1 << 40)),
        ("version", spoilt("version", 0.5)),
        ("vector", spoilt("vector", [1.0])),
        ("vector", spoilt("vector", [None] * WIDTH, SCHEMA.field("vector").type)),
        ("vector", spoilt("vector", [1e300] * WIDTH)),
    ]:
        with pytest.raises(pennon.InvalidInput, match=f"'{named}', row 29") as raised:
            docs.upsert_stream([rows(range(100, 130)), batch, rows(range(200, 230))])
        assert documents.extent(raised.value.acknowledged) == (1, 30)
        assert sorted(ids(docs.scan())) == list(range(100, 130))
    assert sent[0][1].shards


def test_a_named_batch_in_parts_reaches_every_shard_and_is_applied_once(cluster, db, sent):
    schema = pa.schema({"name": pa.string(), "bytes": pa.binary()})
    table = routed(cluster.spread(db.create_table("t", schema, key="name", shards=3)))
    large = {"name": [f"key {number}" for number in range(40)], "bytes": [bytes(1 << 18)] * 40}
    done = table.upsert_stream([large, [{"name": "alone"}]], producer="job", number=1)
    assert (done.batches, done.applied, table.last_applied("job"), len(sent)) == (2, 41, 2, 9)
    assert table.upsert(large, producer="job", number=1).duplicates == 40
    assert_direct(sent, table)
    assert cluster.nodes[1].db.open_table("t").upsert(large, producer="job", number=1).duplicates == 40
    with pytest.raises(pennon.TooLarge, match="4096"):
        table.upsert_stream([{"name": [*"abcdefgh", "x" * 5000]}])
    assert table.count() == 41


def test_a_client_that_knows_an_older_table_of_the_name_still_writes_to_the_right_shards(cluster, db, sent):
    stale = routed(cluster.spread(db.create_table("t", pa.schema({"id": pa.int32()}), key="id", shards=3)))
    for shards in [3, 4]:
        new = db.create_table("t", pa.schema({"id": pa.int64()}), key="id", shards=shards, mode="overwrite")
        done = stale.upsert_stream([{"id": range(start, start + 50)} for start in range(0, 500, 50)])
        assert (done.rows, len(new.get(range(500)))) == (500, 500)


@pytest.mark.parametrize("change", ["column", "type"])
def test_no_shard_counts_a_batch_that_was_split_by_another_hash(db, sent, monkeypatch, change):
    def schema(kind):
        return pa.schema({"tenant": kind, "id": pa.int64()})

    stale = db.create_table("t", schema(pa.int32()), key=["tenant", "id"], shards=3)
    route = routed(stale)._connection.nodes.route("t")
    monkeypatch.setattr(stale._connection.nodes, "route", lambda _: route)
    if change == "column":
        stale.reshard(3, shard_by="id")
    else:
        db.create_table("t", schema(pa.int64()), key=["tenant", "id"], shards=3, mode="overwrite")
    # A batch of one tenant leaves two of its shares empty, so that they hold no stray row.
    for tenant in range(6):
        stale.upsert_stream([{"tenant": [tenant] * 30, "id": range(30)}], producer="job", number=tenant)
    assert sent[0][1].shards and stale.count() == 180


def calls(cluster, method):
    return [wire.metrics(node).get(("call_seconds_count", method), 0) for node in cluster.nodes]


def called_since(before, cluster, method):
    now = calls(cluster, method)
    return {node.address for node, old, new in zip(cluster.nodes, before, now, strict=True) if new > old}


def test_one_row_and_all_of_a_table_with_one_owner_go_to_that_owner(cluster, db, docs):
    for key, bucket in enumerate(buckets(pa.array(range(6)), 6)):
        before = calls(cluster, "Write")
        docs.upsert([row(key)])
        assert called_since(before, cluster, "Write") == {owners(docs)[bucket]}
    for name in "abc":
        table, before = routed(documents.create(db, name=name)), calls(cluster, "Get")
        table.get([1])
        assert called_since(before, cluster, "Get") == set(owners(table))


def test_the_command_line_goes_to_the_owners(cluster, db, tmp_path):
    schema = pa.schema([("id", pa.string()), pa.field("n", pa.int64(), nullable=False)])
    table = cluster.spread(db.create_table("t", schema, key="id", shards=6))
    before, written = calls(cluster, "WriteStream"), 0
    upsert = Cli(db.address, tmp_path).start("upsert", "t", "-")

    def batch(numbers):
        return pa.record_batch([[f"key {written + at}" for at in range(len(numbers))], numbers], schema)

    with pa.ipc.new_stream(upsert.stdin, schema) as stream:

        def has_called_all():
            nonlocal written
            stream.write_batch(batch([1] * 100))
            upsert.stdin.flush()
            written += 100
            return len(called_since(before, cluster, "WriteStream")) == 3

        wire.eventually(has_called_all)
    assert upsert.communicate() and upsert.returncode == 0
    assert table.count() == written


def test_no_key_and_no_row_go_to_a_stranger_at_an_advertised_address(start_node, tmp_path, sent):
    heard = []

    class Stranger(grpc.GenericRpcHandler):
        def service(self, call):
            heard.append((call.method.rpartition("/")[2], dict(call.invocation_metadata).get("authorization")))
            return grpc.unary_unary_rpc_method_handler(lambda *_: pb.NodeIdentity(id="other").SerializeToString())

    stranger = grpc.server(ThreadPoolExecutor(2), [Stranger()])
    port = stranger.add_insecure_port("127.0.0.1:0")
    stranger.start()
    relays = [Relay(), Relay()]

    def start(unused=iter(relays)):  # noqa: B008
        relay = next(unused)
        node = start_node("--advertise", relay.address, env={"PENNON_KEYS": KEY})
        relay.target = node.address
        return node

    cluster = Cluster(start, size=2)
    with pennon.connect(cluster.addresses, api_key=KEY, resend=False) as db:
        cluster.spread(documents.create(db, shards=2)).upsert(rows(range(10)))
    # The nodes open their connections to each other in turn, and keep them.
    for node, _ in itertools.product(cluster.nodes, range(20)):
        with pennon.connect(node.address, api_key=KEY, resend=False) as db:
            db.open_table("docs").count()
    for relay in relays:
        relay.target = f"127.0.0.1:{port}"

    with pennon.connect(cluster.addresses, api_key=KEY) as db:
        docs = db.open_table("docs")
        wire.eventually(lambda: docs.count() and len(heard) >= 2)
        docs.upsert_stream([rows(range(10), 1)])
        assert {address for address, _ in sent} <= set(cluster.addresses.split(","))
        feed, heard_before = Cli(cluster.addresses, tmp_path), len(heard)
        docs.configure(feed=60)
        with feed.start("--api-key", KEY, "changes", "docs", "--follow") as following:
            wire.eventually(lambda: len(heard) >= heard_before + 2)
            following.terminate()
        documents.assert_holds(docs, dict.fromkeys(range(10), 1))
    assert set(heard) == {("Identify", None)}
    for end in relays:
        end.close()
    stranger.stop(0)


def test_a_node_refuses_a_call_that_is_meant_for_another(cluster):
    with wire.channel(cluster.nodes[0]) as channel, pytest.raises(grpc.RpcError) as raised:
        channel.unary_unary("/pennon.v1.Pennon/ListTables")(b"", metadata=[("pennon-node", "another")])
    assert raised.value.code() is grpc.StatusCode.UNAVAILABLE
