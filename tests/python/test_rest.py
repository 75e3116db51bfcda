"""The Lance Namespace REST API, through `lance-namespace`, pylance and plain HTTP."""

import http.client
import inspect
import json
import re

import lance
import lance_namespace as spec
import lance_namespace_urllib3_client as generated
import pyarrow as pa
import pytest
from lance_namespace import errors

import pennon
from stock_clients import connect_lancedb, connect_namespace

DOCS = ["team", "docs"]
ADMIN, WRITER, READER, OTHER = (f"{name}-key-0123456789" for name in ["admin", "writer", "reader", "other"])
KEYS = {"PENNON_KEYS": f"{ADMIN} admin\n{WRITER} write\n{READER} read\n{OTHER} admin:other*"}


def rows(ids, text="old"):
    vectors = pa.array([[key, 0] for key in ids], pa.list_(pa.float32(), 2))
    return pa.table({"id": pa.array(ids, pa.int64()), "text": pa.array([text] * len(ids), "string"), "vector": vectors})


def stream(table):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def send(node, path, body=None, method="POST", key="unused", headers=()):
    connection = http.client.HTTPConnection(node.address)
    body = json.dumps(body) if isinstance(body, dict) else body
    connection.request(method, path, body, {"x-api-key": key, **dict(headers)})
    response = connection.getresponse()
    content = response.read()
    connection.close()
    return response.status, json.loads(content) if "json" in response.getheader("content-type", "") else content


def spec_routes():
    """Every method and path in the specification, from the client that is generated from it."""
    source = "".join(inspect.getsource(api) for name, api in vars(generated).items() if name.endswith("Api"))
    return sorted(set(re.findall(r"method='(\w+)',\s+resource_path='([^']+)'", source)))


@pytest.fixture
def client(node):
    client = connect_namespace(node)
    client.create_namespace(spec.CreateNamespaceRequest(id=["team"], properties={"owner": "ana"}))
    return client


def test_namespaces_have_the_specified_modes_pages_and_errors(client):
    for name in "cab":
        client.create_namespace(spec.CreateNamespaceRequest(id=["team", name]))
    first = client.list_namespaces(spec.ListNamespacesRequest(id=["team"], limit=2))
    rest = client.list_namespaces(spec.ListNamespacesRequest(id=["team"], page_token=first.page_token))
    assert (first.namespaces, rest.namespaces, rest.page_token) == (["a", "b"], ["c"], None)
    with pytest.raises(errors.NamespaceAlreadyExistsError):
        client.create_namespace(spec.CreateNamespaceRequest(id=["team"]))
    kept = client.create_namespace(spec.CreateNamespaceRequest(id=["team"], mode="ExistOk"))
    assert kept.properties == {"owner": "ana"}
    with pytest.raises(errors.NamespaceNotEmptyError):
        client.drop_namespace(spec.DropNamespaceRequest(id=["team"]))
    client.drop_namespace(spec.DropNamespaceRequest(id=["team"], behavior="Cascade"))
    client.drop_namespace(spec.DropNamespaceRequest(id=["team"], mode="Skip"))
    with pytest.raises(errors.NamespaceNotFoundError):
        client.namespace_exists(spec.NamespaceExistsRequest(id=["team"]))
    with pytest.raises(errors.NamespaceNotFoundError):
        client.create_table(spec.CreateTableRequest(id=DOCS), stream(rows([1])))


def test_rows_are_written_and_read(node, client):
    client.create_table(spec.CreateTableRequest(id=DOCS), stream(rows([1, 2])))
    with pytest.raises(errors.TableAlreadyExistsError):
        client.create_table(spec.CreateTableRequest(id=DOCS), stream(rows([1])))
    assert client.insert_into_table(spec.InsertIntoTableRequest(id=DOCS), stream(rows([3]))).num_inserted_rows == 1
    merge = spec.MergeInsertIntoTableRequest(
        id=DOCS, on=["id", "text"], when_matched_update_all=True, when_not_matched_insert_all=True
    )
    merged = client.merge_insert_into_table(merge, stream(rows([3, 4])))
    assert (merged.num_inserted_rows, merged.num_updated_rows) == (1, 1)
    update = spec.UpdateTableRequest(id=DOCS, predicate="id = 1", updates=[["vector", "[9, 0]"]])
    assert client.update_table(update).updated_rows == 1
    client.delete_from_table(spec.DeleteFromTableRequest(id=DOCS, predicate="id = 2"))
    client.create_table_index(spec.CreateTableIndexRequest(id=DOCS, column="text", index_type="FTS"))
    assert client.count_table_rows(spec.CountTableRowsRequest(id=DOCS, predicate="id > 1")).count == 2

    def query(**options):
        request = {"id": DOCS, "k": 2, "vector": {}, "columns": {"column_names": ["id"]}} | options
        reply = client.query_table(spec.QueryTableRequest.from_dict(request))
        return pa.ipc.open_file(reply.data).read_all().to_pydict()

    assert query(vector={"single_vector": [8, 0]}) == {"id": [1, 4], "_distance": [1, 16]}
    assert query(filter="id = 4", columns={"column_aliases": {"key": "id"}}) == {"key": [4]}
    assert query(full_text_query={"string_query": {"query": "old"}}, filter="id = 3")["id"] == [3]
    described = client.describe_table(spec.DescribeTableRequest(id=DOCS, load_detailed_metadata=True))
    assert [field.type.type for field in described.var_schema.fields] == ["int64", "utf8", "fixed_size_list"]
    assert (described.namespace, described.location) == (["team"], node.store.table("team/docs"))
    assert client.list_all_tables(spec.ListTablesRequest()).tables == ["team$docs"]


def test_every_reply_fits_the_specification_s_model(node, client):
    client.create_table(spec.CreateTableRequest(id=DOCS), stream(rows([1, 2])))
    calls = [
        ("create_scalar_index", {"column": "id", "index_type": "BTREE"}, "CreateTableScalarIndexResponse"),
        ("index/list", {}, "ListTableIndicesResponse"),
        ("index/id_idx/stats", {}, "DescribeTableIndexStatsResponse"),
        ("index/id_idx/drop", None, "DropTableIndexResponse"),
        ("add_columns", {"new_columns": [{"name": "n", "expression": "id + 1"}]}, "AlterTableAddColumnsResponse"),
        ("alter_columns", {"alterations": [{"path": "n", "rename": "m"}]}, "AlterTableAlterColumnsResponse"),
        ("drop_columns", {"columns": ["m"]}, "AlterTableDropColumnsResponse"),
        ("version/list?descending=true&limit=1", None, "ListTableVersionsResponse"),
        ("version/describe", {"version": 1}, "DescribeTableVersionResponse"),
        ("tags/create", {"tag": "empty", "version": 1}, "CreateTableTagResponse"),
        ("tags/list", None, "ListTableTagsResponse"),
        ("tags/version", {"tag": "empty"}, "GetTableTagVersionResponse"),
        ("describe", {"tag": "empty"}, "DescribeTableResponse"),
        ("stats", {}, "GetTableStatsResponse"),
        ("restore", {"version": 1}, "RestoreTableResponse"),
        ("deregister", {}, "DeregisterTableResponse"),
    ]
    for action, body, model in calls:
        status, reply = send(node, f"/v1/table/team%24docs/{action}", body)
        assert status == 200, reply
        getattr(generated, model).from_dict(reply)
    assert lance.dataset(reply["location"]).count_rows() == 0


def test_each_missing_thing_has_its_own_code(node, client):
    client.create_table(spec.CreateTableRequest(id=DOCS), stream(rows([1])))
    send(node, "/v1/table/team$docs/tags/create", {"tag": "a", "version": 1})
    send(node, "/v1/table/team$docs/create_index", {"column": "id", "index_type": "BTREE"})
    for path, body, expected in [
        ("none/describe", {}, (404, 4)),
        ("team$docs/index/none/stats", {}, (404, 6)),
        ("team$docs/create_index", {"column": "id", "index_type": "BTREE"}, (409, 7)),
        ("team$docs/tags/version", {"tag": "none"}, (404, 8)),
        ("team$docs/tags/update", {"tag": "none", "version": 1}, (404, 8)),
        ("team$docs/tags/create", {"tag": "a", "version": 1}, (409, 9)),
        ("team$docs/count_rows", {"version": 999}, (404, 11)),
        ("team$docs/count_rows", {"id": ["team", "other"]}, (400, 13)),
        ("team$docs/count_rows", b"{", (400, 13)),
        ("team$docs/query", {"k": -1}, (400, 13)),
        ("team$docs/insert", stream(rows([2]))[:-8], (400, 13)),
        ("team$docs/count_rows", {"branch": "draft"}, (406, 0)),
        ("team.docs/query?delimiter=.", {"k": 1, "search_effort": 1}, (406, 0)),
    ]:
        status, reply = send(node, f"/v1/table/{path}", body)
        assert (status, reply["code"]) == expected, (path, reply)
    assert node.db.open_table("team/docs").count() == 1


def test_no_route_passes_over_an_option_or_serves_a_stranger(start_node):
    node = start_node(env=KEYS)
    assert send(node, "/v1/table/docs/create", stream(rows([1])), key=ADMIN)[0] == 200
    needed = {"column": "id", "index_type": "BTREE", "k": 1, "predicate": "true", "tag": "a", "version": 1}
    routes = spec_routes()
    assert len(routes) > 45
    for method, route in routes:
        path = route.replace("{id}", "$" if "namespace" in route else "docs").replace("{index_name}", "id_idx")
        status, reply = send(node, f"{path}?unheard_of=1", needed, method, ADMIN)
        assert (status, reply["code"]) in [(406, 0), (400, 13)], (route, reply)
        if "{id}" in route:
            status, _ = send(node, route.replace("{id}", "docs").replace("{index_name}", "i"), needed, method, OTHER)
            assert status in (403, 406), route
    assert connect_lancedb(node, READER).open_table("docs").count_rows() == 1


def test_rights_are_those_of_the_other_calls(start_node, tmp_path):
    node = start_node(env=KEYS)
    connect_lancedb(node, ADMIN).create_table("docs", rows([1]))
    reader, writer = (connect_lancedb(node, key).open_table("docs") for key in [READER, WRITER])
    writer.add(rows([2]))
    for call in [
        lambda: reader.add(rows([3])),
        lambda: reader.delete("true"),
        lambda: writer.drop_columns(["text"]),
        lambda: writer.merge_insert("id").when_not_matched_insert_all().execute(rows([3])),
    ]:
        with pytest.raises(Exception, match="lacks the"):
            call()
    assert reader.count_rows() == 2
    assert connect_lancedb(node, OTHER).list_tables().tables == []
    with pytest.raises(errors.UnauthenticatedError):
        connect_namespace(node).list_tables(spec.ListTablesRequest(id=[]))
    with pytest.raises(errors.PermissionDeniedError):
        connect_namespace(node, OTHER).declare_table(spec.DeclareTableRequest(id=["other"], location=str(tmp_path)))
    gravitino = {"x-lance-table-location": str(tmp_path / "new")}
    assert send(node, "/v1/table/other/create", stream(rows([1])), key=OTHER, headers=gravitino)[0] == 403
    assert send(node, "/v1/table/other/create", stream(rows([1])), key=ADMIN, headers=gravitino)[0] == 200
    assert send(node, "/v1/table/other/drop", key=OTHER)[0] == 200
    assert lance.dataset(tmp_path / "new").count_rows() == 1


def test_pylance_writes_and_reads_through_the_namespace(start_node, store):
    node = start_node(store=store)
    client = connect_namespace(node)
    named = {"namespace_client": client, "table_id": ["docs"], "storage_options": store.storage_options}
    lance.write_dataset(rows([1, 2]), **named)
    lance.write_dataset(rows([3]), mode="append", **named)
    with pytest.raises(errors.TableAlreadyExistsError):
        lance.write_dataset(rows([9]), **named)

    table = connect_lancedb(node).open_table("docs")
    table.merge_insert("id").when_matched_update_all().execute(rows([3], "new"))
    assert lance.dataset(**named).to_table()["text"].to_pylist() == ["old"] * 3
    table.compact_rte()
    assert lance.dataset(**named).to_table().sort_by("id")["text"].to_pylist() == ["old", "old", "new"]

    client.drop_table(spec.DropTableRequest(id=["docs"]))
    lance.write_dataset(rows([7]), **named)
    assert node.db.open_table("docs").scan()["id"].to_pylist() == [7]


def test_a_declared_table_is_listed_and_can_be_created(client):
    client.declare_table(spec.DeclareTableRequest(id=DOCS, properties={"owner": "bo"}))
    assert client.describe_table(spec.DescribeTableRequest(id=DOCS, check_declared=True)).is_only_declared
    listed = [client.list_tables(spec.ListTablesRequest(id=["team"], include_declared=it)) for it in (True, False)]
    assert [listing.tables for listing in listed] == [["docs"], []]
    assert client.create_table(spec.CreateTableRequest(id=DOCS), stream(rows([1]))).properties == {"owner": "bo"}


def test_a_keyless_table_takes_a_delete_from_the_native_client(node):
    log = node.db.create_table("log", rows=rows([1, 1, 2]))
    assert log.delete(where="id = 1").deleted == 2
    log.upsert(rows([1]))
    node.restart()
    assert sorted(log.scan()["id"].to_pylist()) == [1, 2]

    # Sent again, the delete must not take the row that followed it.
    for _ in range(2):
        writes = [pennon.Delete(where="id = 2", number=1), pennon.Upsert(rows([2], "new"), number=2)]
        log.write_stream(writes, producer="loader")
    assert log.scan("id = 2")["text"].to_pylist() == ["new"]


def test_an_overwrite_in_parts_is_refused_where_sequences_would_drop_its_later_rows(start_node):
    node = start_node("--memory", "128MiB")
    old = pa.table({"id": range(20), "seq": [0] * 20, "text": ["old"] * 20})
    table = node.db.create_table("t", rows=old, key="id", sequence="seq")
    new = pa.table({"id": range(20), "seq": range(20, 0, -1), "text": ["x" * (1 << 20)] * 20})

    status, body = send(node, "/v1/table/t/insert?mode=overwrite", stream(new))
    assert (status, table.count(), table.count("text = 'old'")) == (413, 20, 20)
    assert "sequence" in body["error"]


def in_parts(last):
    """More than one write takes under `--memory 128MiB`, and then `last`."""
    wide = [rows([key], "x" * (1 << 20)) for key in range(10, 50)]
    return stream(pa.concat_tables([*wide, last]))


@pytest.mark.parametrize("action", ["create", "insert"])
@pytest.mark.parametrize("flaw", ["cut off", "too large a row"])
def test_an_overwrite_whose_last_part_is_bad_loses_nothing(start_node, action, flaw):
    node = start_node("--memory", "128MiB")
    node.db.create_table("t", rows=rows([1, 2]), key="id")
    bad = in_parts(rows([3]))[:-20] if flaw == "cut off" else in_parts(rows([3], "x" * (33 << 20)))
    status, reply = send(node, f"/v1/table/t/{action}?mode=overwrite", bad)
    assert status in (400, 413), reply
    assert sorted(node.db.open_table("t").scan()["id"].to_pylist()) == [1, 2]

    assert send(node, f"/v1/table/t/{action}?mode=overwrite", in_parts(rows([3])))[0] == 200
    assert sorted(node.db.open_table("t").scan()["id"].to_pylist()) == [3, *range(10, 50)]
