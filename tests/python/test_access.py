"""API keys and their rights, over gRPC and HTTP, and what a node without keys lets in."""

import os
import subprocess

import grpc
import lance
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc

import documents
import pennon
import wire
from harness import program
from pennon.v1 import pennon_pb2 as pb

ADMIN, READER, WRITER, OWNER, TEAM = (
    f"{name}-0123456789abcdef" for name in ["admin", "reader", "writer", "owner", "team"]
)
KEYS = f"""
# The operator
{ADMIN} admin
{READER} read:docs read:docs/*
{WRITER}\twrite:docs write:docs/*\r
{OWNER} admin:docs admin:docs/* ; {TEAM} write:docs_* read:other
"""
METHODS = pb.DESCRIPTOR.services_by_name["Pennon"].methods_by_name
# Every other call needs the admin right, so a new one must be added here before a lesser key can make it.
READS = {"OpenTable", "Get", "Scan", "Count", "Search", "Status", "Changes", "Cursors", "LastApplied"}
READS |= {"DescribeTable", "DescribeNamespace", "ListVersions", "ListTags", "ReadBlob", "Routing"}
WRITES = {"Write", "WriteStream", "Backfill", "UploadBlob", "Flush", "Compact"}
LISTINGS = {"ListTables"}


@pytest.fixture
def node(start_node, tmp_path):
    (tmp_path / "keys").write_text(KEYS)
    started = start_node("--keys", str(tmp_path / "keys"), env={"PENNON_LOG": "info,pennon=trace"})
    with pennon.connect(started.address, api_key=ADMIN) as db:
        for name in ["docs", "docs_new", "other"]:
            documents.create(db, name=name).upsert(documents.rows([1]))
    yield started
    assert "0123456789abcdef" not in started.log.read_text()


def answer(opened, method, key, table="docs"):
    request = getattr(pb, METHODS[method].input_type.name)()
    for field in {"table", "namespace"} & set(request.DESCRIPTOR.fields_by_name):
        setattr(request, field, table)
    return wire.call(opened, method, request.SerializeToString(), key=key)[0]


def test_every_call_needs_a_key_with_its_right_on_its_table(node):
    with wire.channel(node) as opened:
        assert answer(opened, "Identify", None) is StatusCode.OK
        for key in [READER, OWNER]:
            assert answer(opened, "Peer", key) is StatusCode.PERMISSION_DENIED
        for method in [method for method in METHODS if method != "Identify"]:
            for key in [None, "short", ADMIN + "x", ADMIN[:-1], ADMIN.upper()]:
                assert answer(opened, method, key) is StatusCode.UNAUTHENTICATED, method
            if method in LISTINGS | {"Peer"}:
                continue
            *lacking, least = [TEAM, READER, WRITER, OWNER][: 2 if method in READS else 3 if method in WRITES else 4]
            for key in lacking:
                assert answer(opened, method, key) is StatusCode.PERMISSION_DENIED, (method, key)
            for table in ["other", "docs_new", "nowhere"]:
                assert answer(opened, method, OWNER, table) is StatusCode.PERMISSION_DENIED, (method, table)
            assert answer(opened, method, least) not in {StatusCode.PERMISSION_DENIED, StatusCode.UNIMPLEMENTED}, method


def test_listings_show_only_what_a_key_may_read(node):
    for key, visible in [(ADMIN, ["docs", "docs_new", "other"]), (READER, ["docs"]), (TEAM, ["docs_new", "other"])]:
        with pennon.connect(node.address, api_key=key) as db:
            assert db.list_tables() == visible
            for status in [db.status(), wire.request(node, "/status", headers={"x-api-key": key}).json]:
                assert [table["table"] for table in status["tables"]] == visible


def test_each_message_of_a_write_stream_is_checked(node):
    rows = wire.ipc(documents.rows([2]))
    requests = [pb.WriteRequest(table=name, upsert=rows).SerializeToString() for name in ["docs_new", "other"]]
    with wire.channel(node) as opened, pennon.connect(node.address, api_key=ADMIN) as db:
        refusal = wire.call(opened, "WriteStream", *requests, key=TEAM)
        assert refusal == (StatusCode.PERMISSION_DENIED, "this API key lacks the write right on table 'other'")
        assert (db.open_table("docs_new").count(), db.open_table("other").count()) == (2, 1)


def test_a_prefix_cannot_be_left_by_a_path(start_node):
    node = start_node(env={"PENNON_KEYS": f"{ADMIN} admin; {TEAM} admin:team*"})
    with pennon.connect(node.address, api_key=ADMIN) as db, wire.channel(node) as opened:
        documents.create(db)
        for name in ["team/../docs", "team.lance/../docs", "team/%2e%2e/docs", "team\\..\\docs"]:
            assert answer(opened, "Count", TEAM, name) is StatusCode.INVALID_ARGUMENT, name


def test_only_an_admin_adopts_a_table(node, folder):
    lance.write_dataset(documents.rows([1]), folder / "docs_stock.lance")
    with pennon.connect(node.address, api_key=TEAM) as db, pytest.raises(pennon.NotFound):
        db.open_table("docs_stock", key="id")
    assert lance.dataset(folder / "docs_stock.lance").version == 1


def test_http_takes_a_key_in_either_header_and_checks_the_same_rights(node):
    for headers in [
        {"authorization": f"Bearer {READER}"},
        {"authorization": f"bearer  {READER}"},
        {"x-api-key": READER},
    ]:
        assert wire.request(node, "/status/search", {"table": "docs"}, headers).status == 200
        assert wire.request(node, "/status/search", {"table": "other"}, headers).status == 403
        assert wire.request(node, "/metrics", headers=headers).status == 403
    for headers in [{}, {"authorization": READER}, {"authorization": f"Basic {READER}"}, {"x-api-key": ""}]:
        for path in [
            "/status",
            "/metrics",
            "/v1/table/docs/describe",
            "/nowhere",
            "/healthz/../status",
            f"/status?key={READER}",
        ]:
            reply = wire.request(node, path, headers=headers)
            assert (reply.status, reply.headers["www-authenticate"], reply.json["code"]) == (401, "Bearer", 16), path


def test_a_client_that_sends_a_large_body_first_still_hears_that_its_key_is_wrong(node):
    assert wire.request(node, "/status/search", bytes(8 << 20), {"x-api-key": "wrong"}).status == 401


def test_health_checks_need_no_key_and_reflection_does(node):
    assert wire.request(node, "/healthz").status == 200
    with wire.channel(node) as opened:
        assert health_pb2_grpc.HealthStub(opened).Check(health_pb2.HealthCheckRequest()).status == 1
        with pytest.raises(grpc.RpcError, match="needs an API key"):
            list(opened.stream_stream("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo")(iter([])))


def test_clients_take_the_key_from_the_environment(node, monkeypatch):
    command = [program("PENNON_BIN"), "--server", node.address, "count", "docs"]
    refused = subprocess.run(command, capture_output=True, text=True)
    assert refused.returncode != 0 and "API key" in refused.stderr
    with pytest.raises(pennon.Denied, match="API key"):
        node.db.list_tables()

    monkeypatch.setenv("PENNON_API_KEY", READER)
    assert subprocess.check_output(command, text=True).split()[0] == "1"
    with pennon.connect(node.address) as db:
        assert db.open_table("docs").count() == 1
        with pytest.raises(pennon.Denied, match="write right"):
            db.open_table("docs").upsert_stream([documents.rows([2])])


def test_a_lone_key_has_every_right(start_node):
    with pennon.connect(start_node(env={"PENNON_KEYS": ADMIN}).address, api_key=ADMIN) as db:
        assert documents.create(db).count() == 0


def test_a_node_without_keys_ignores_any_key(start_node):
    node = start_node()
    with pennon.connect(node.address, api_key="anything") as db:
        assert documents.create(db).count() == 0
    assert wire.request(node, "/status", headers={"x-api-key": "anything"}).status == 200


# No machine has this address, so a node that passes the check then fails to bind it.
EXPOSED = ["--listen", "192.0.2.1:7433"]


@pytest.mark.parametrize(
    ("arguments", "keys", "named"),
    [
        (EXPOSED, None, "--no-keys"),
        ([*EXPOSED, "--no-keys"], None, "cannot listen"),
        (EXPOSED, ADMIN, "cannot listen"),
        (["--no-keys"], ADMIN, "so were API keys"),
        (["--keys", ADMIN], None, "cannot read the file"),
        (["--keys", "keys"], ADMIN, "not both"),
        ([], "", "there is no key"),
        ([], "short admin", "at least 16"),
        ([], f"admin {ADMIN}", "starts with its key"),
        ([], f"{ADMIN} admin\n{READER}", "line 2: a key needs a right"),
        ([], f"{ADMIN} {READER}", "read, write or admin"),
        ([], f"{ADMIN} read:a,b", "names one table"),
        ([], f"{ADMIN} read:*a", "names one table"),
        ([], f"{ADMIN} read:", "names one table"),
        ([], f"{ADMIN} read; {ADMIN} admin", "twice"),
    ],
)
def test_a_node_does_not_start_on_doubtful_access_settings(tmp_path, arguments, keys, named):
    command = [program("PENNON_BIN"), "serve", "--store", tmp_path / "store", *arguments]
    command += [] if "--listen" in arguments else ["--listen", "127.0.0.1:0"]
    env = os.environ | ({} if keys is None else {"PENNON_KEYS": keys})
    ended = subprocess.run(command, env=env, capture_output=True, text=True, timeout=wire.SECONDS)
    assert ended.returncode != 0 and named in ended.stderr
    assert "0123456789abcdef" not in ended.stderr and not (tmp_path / "store").exists()


def test_a_node_without_keys_refuses_other_sites_and_other_names(start_node):
    node = start_node("--allow-host", "pennon.test")
    port = node.address.split(":")[1]
    refused = [
        {"origin": "http://other.test"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site"},
        {"host": f"other.test:{port}"},
        {"host": f"other.test:{port}", "origin": f"http://other.test:{port}"},
        {"host": "localhost.other.test"},
        {"host": "127.0.0.1.other.test"},
    ]
    allowed = [
        {"origin": f"http://{node.address}", "sec-fetch-site": "same-origin"},
        *({"host": f"{host}:{port}"} for host in ["localhost", "[::1]", "Pennon.test"]),
    ]
    for headers in refused + allowed:
        assert wire.request(node, "/status", headers=headers).status == (403 if headers in refused else 200), headers

    as_grpc = {"content-type": "application/grpc", "host": "other.test"}
    for origin, code in [({}, None), ({"origin": "http://other.test"}, "7")]:
        reply = wire.request(node, "/pennon.v1.Pennon/ListTables", wire.framed(b""), as_grpc | origin)
        assert reply.headers["grpc-status"] == code
