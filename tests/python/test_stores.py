"""One suite for every kind of store, and how a node finds its credentials and keeps them to itself.

Every node here is given keys and an endpoint on loopback, so none looks for a cloud's metadata service.
"""

import json
import urllib.parse

import lance
import numpy as np
import pyarrow as pa
import pytest

import documents
import pennon
from cluster import Cluster
from documents import rows
from harness import Store
from stores import Azurite, StandIn

SECRET, TOKEN = "wJalr/very+secret", "IQoJb3/session+token"


@pytest.fixture(scope="module")
def azurite(tmp_path_factory):
    server = Azurite(tmp_path_factory.mktemp("azurite"))
    yield server
    server.stop()


@pytest.fixture(params=["folder", "minio", "azurite"])
def store(request, folder):
    return (
        Store(f"file://{folder}") if request.param == "folder" else request.getfixturevalue(request.param).new_store()
    )


@pytest.fixture
def stand_in():
    with StandIn() as server:
        yield server
        server.shutdown()


def options(**pairs):
    return [f"--storage-option={key}={value}" for key, value in pairs.items()]


def on_s3(stand_in, **env):
    env |= {"AWS_ENDPOINT": stand_in.endpoint, "AWS_ALLOW_HTTP": "true", "AWS_EC2_METADATA_DISABLED": "true"}
    return Store("s3://bucket/tables", env)


def with_keys(stand_in):
    return on_s3(stand_in, AWS_ACCESS_KEY_ID="AKIDVARIABLE", AWS_SECRET_ACCESS_KEY=SECRET, AWS_SESSION_TOKEN=TOKEN)


def refusal(start_node, *arguments, **how):
    with pytest.raises(AssertionError, match="the node did not start") as raised:
        start_node(*arguments, **how)
    return str(raised.value)


def test_a_table_goes_through_every_stage_and_stock_lance_reads_it(start_node, store):
    node = start_node(store=store)
    docs, expected = documents.create(node.db), {}
    for version, stage in enumerate([docs.compact, docs.compact, docs.flush, node.restart]):
        keys = range(30 * version, 30 * version + 50)
        docs.upsert(rows(keys, version))
        docs.delete([keys[1]])
        expected |= dict.fromkeys(keys, version)
        del expected[keys[1]]
        stage()
    assert documents.versions(docs.scan()) == expected
    assert docs.optimize(older_than=0)["versions_removed"] > 0
    documents.assert_holds(docs, expected)
    assert docs.verify()["problems"] == []
    stock = lance.dataset(store.table("docs"), storage_options=store.storage_options)
    assert documents.versions(stock.to_table()) == expected

    assert node.db.list_tables() == ["docs"]
    node.db.drop_table("docs")
    assert node.db.list_tables() == []


def test_a_containers_shared_access_signature_serves_every_stage(start_node, azurite):
    test_a_table_goes_through_every_stage_and_stock_lance_reads_it(start_node, azurite.new_store(with_sas=True))


def test_a_second_node_shares_a_table_and_outlives_the_first(start_node, store):
    cluster = Cluster(lambda: start_node(store=store), size=2)
    first, second = cluster.nodes
    cluster.spread(documents.create(first.db, shards=2)).upsert(rows(range(10)))
    first.kill()
    assert documents.versions(second.db.open_table("docs").scan()) == dict.fromkeys(range(10), 0)


def test_a_file_of_several_parts_is_read_back_in_ranges(start_node, store):
    node = start_node(store=store)
    blobs = pa.table({"id": range(120), "bytes": [np.random.default_rng(key).bytes(100_000) for key in range(120)]})
    table = node.db.create_table("blobs", blobs.schema, key="id")
    table.upsert(blobs)
    table.compact()
    node.restart()
    assert table.get([0, 57, 119]).to_pylist() == blobs.take([0, 57, 119]).to_pylist()


def test_storage_options_stand_in_for_the_variables(start_node, minio, azurite):
    s3, azure = minio.new_store(), azurite.new_store()
    key = options(account_name="pennon", account_key=azurite.key, endpoint=azurite.endpoint, allow_http="true")
    for store, given, overridden in [
        (s3, options(**s3.storage_options), {"AWS_SESSION_TOKEN": "of other keys", "AWS_SECRET_ACCESS_KEY": "wrong"}),
        (azure, key, {"AZURE_STORAGE_TOKEN": "wrong"}),
    ]:
        node = start_node(*given, store=Store(store.location, overridden))
        documents.create(node.db).upsert(rows([1]))
        node.stop()
        assert documents.versions(start_node(store=store).db.open_table("docs").scan()) == {1: 0}


@pytest.mark.parametrize("source", ["variables", "default profile", "named profile", "credential process"])
def test_aws_credentials_are_found_where_amazons_tools_keep_them(start_node, stand_in, tmp_path, source):
    (tmp_path / ".aws").mkdir()
    keys = "[{}]\naws_access_key_id = {}\naws_secret_access_key = secret\n"
    (tmp_path / ".aws/credentials").write_text(keys.format("default", "AKIDDEFAULT") + keys.format("work", "AKIDWORK"))
    (tmp_path / "keys").write_text(json.dumps({"Version": 1, "AccessKeyId": "AKIDTOOL", "SecretAccessKey": "secret"}))
    (tmp_path / ".aws/config").write_text(
        f'[profile work]\nregion = eu-west-3\n[profile tool]\ncredential_process = cat "{tmp_path}/keys"\n'
    )
    store, key, region = {
        "variables": (with_keys(stand_in), "AKIDVARIABLE", "us-east-1"),
        "default profile": (on_s3(stand_in), "AKIDDEFAULT", "us-east-1"),
        "named profile": (on_s3(stand_in, AWS_PROFILE="work"), "AKIDWORK", "eu-west-3"),
        "credential process": (on_s3(stand_in, AWS_PROFILE="tool"), "AKIDTOOL", "us-east-1"),
    }[source]
    start_node(store=store, env={"HOME": str(tmp_path)})
    signers = {tuple(request["Authorization"].split("=")[1].split("/")[0:3:2]) for request in stand_in.requests}
    assert signers == {(key, region)}


def test_google_cloud_storage_gets_its_token_and_conditional_puts(start_node, stand_in):
    given = options(google_storage_token=TOKEN, google_base_url=stand_in.endpoint, allow_http="true")
    start_node(*given, *options(disable_bulk_delete="true"), store=Store("gs://bucket/tables"))
    assert {request["Authorization"] for request in stand_in.requests} == {f"Bearer {TOKEN}"}
    assert stand_in.requests[0]["x-goog-if-generation-match"] == "0"


def test_a_store_that_ignores_conditional_puts_is_refused(start_node, stand_in):
    stand_in.honours_conditions = False
    assert "s3://bucket/tables: it ignores conditional puts" in refusal(start_node, store=with_keys(stand_in))
    assert stand_in.objects == {}


def test_a_misspelt_option_is_refused(start_node, stand_in):
    said = refusal(start_node, *options(aws_endpont="x"), store=with_keys(stand_in))
    assert "'aws_endpont' is not a storage option" in said


def assert_keeps_secrets(said):
    assert [part for part in ["wJalr", "IQoJb3", "hunter2"] if part in said] == []


def test_a_store_that_quotes_requests_gets_no_secret_into_errors_status_or_logs(start_node, stand_in):
    given = options(aws_endpoint=stand_in.endpoint.replace("//", "//user:hunter2@"), **{"headers.x-pass": SECRET})
    node = start_node(*given, store=with_keys(stand_in), env={"PENNON_LOG": "debug"})
    docs = documents.create(node.db)
    stand_in.refuses = True
    with pytest.raises(pennon.Unavailable, match=r"x-amz-security-token: \[hidden\]") as raised:
        docs.upsert(rows([1]))
    stand_in.refuses = False
    assert_keeps_secrets(f"{raised.value} {docs.status()} {node.log.read_text()}")


def test_a_node_that_cannot_start_shows_no_secret(start_node, stand_in):
    stand_in.refuses = True
    sas = urllib.parse.urlencode({"sv": "2019-12-12", "sig": SECRET})
    azure = options(account_name="a", sas_token=sas, endpoint=stand_in.endpoint, allow_http="true")
    keys = with_keys(stand_in).env
    for arguments, store, reason in [
        (azure, Store("az://tables/a"), "403"),
        ([], Store("s3://key:hunter2@bucket/tables", keys), "give credentials and endpoints as storage options"),
        ([], Store(f"s3://key:{SECRET}@bucket/tables", keys), "a store is a folder"),
        ([], Store(f"s3://bucket/tables?{sas}", keys), "give credentials and endpoints as storage options"),
        (["--storage-option", "hunter2"], with_keys(stand_in), "KEY=VALUE"),
    ]:
        said = refusal(start_node, *arguments, store=store)
        assert reason in said
        assert_keeps_secrets(said)
