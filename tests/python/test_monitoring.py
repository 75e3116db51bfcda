"""What an operator's tools see: status figures, metrics, readiness and the log."""

import json
import os
import sys

import lance
import pytest

import documents
import pennon
import wire
from harness import wal_entries
from wire import metrics


def test_ingest_rate_and_merge_lag_follow_the_writes(start_node):
    node = start_node(env={"PENNON_MAINTENANCE": "off"})
    docs = documents.create(node.db, shards=2)

    def figures():
        return docs.status()["ingest_rows_per_second"], docs.status()["merge_lag_seconds"]

    assert figures() == (0, 0)
    docs.upsert(documents.rows(range(500)))
    rate, lag = figures()
    assert rate == pytest.approx(50) and lag > 0
    docs.flush()
    assert figures()[1] > lag
    docs.compact()
    assert figures()[1] == 0

    docs.upsert(documents.rows(range(500)))
    node.restart()
    rate, lag = figures()
    assert rate == 0 and lag > 0, "replayed rows are not new, and still wait to be merged"


def test_metrics_count_what_happened(start_node, minio):
    store = minio.new_store()
    node = start_node(store=store, env={"PENNON_MAINTENANCE": "off"})
    docs = documents.create(node.db)
    before = metrics(node)
    docs.upsert(documents.rows(range(10)))
    docs.upsert_stream([documents.rows(range(5)), documents.rows(range(20))])
    docs.search(text="fox")
    wire.request(node, "/status", headers={"origin": "http://other.test"})
    after = metrics(node)
    expected = {
        ("rows", "docs"): 20,
        ("written_rows_total", "docs"): 35,
        ("acknowledgement_seconds_count",): 3,
        ("call_seconds_count", "Search"): 1,
        ("call_seconds_count", "/metrics"): 1,
        ("refusals_total", "PermissionDenied"): 1,
        ("fenced", "docs"): 0,
        ("fencings_total",): 0,
    }
    assert {name: after[name] for name in expected} == expected
    for grown in [
        ("store_requests_total", "PUT", "200"),
        ("store_request_seconds_count", "PUT"),
        ("store_sent_bytes_total",),
        ("unflushed_bytes", "docs"),
        ("merge_lag_seconds", "docs"),
        ("memory_bytes", "reserved"),
    ]:
        assert after[grown] > before[grown], grown
    assert after["store_received_bytes_total",] > 0
    assert sys.platform != "linux" or after["memory_bytes", "resident"] > 1 << 20

    dataset = lance.dataset(store.table("docs"), storage_options=store.storage_options)
    dataset.mem_wal_writer(docs.status()["shards"][0]["id"]).close()
    with pytest.raises(pennon.Fenced):
        docs.upsert(documents.rows([1]))
    assert metrics(node)["fenced", "docs"] == metrics(node)["fencings_total",] == 1


def test_a_client_cannot_add_labels_by_how_it_spells_a_path(node):
    docs = documents.create(node.db)
    for action in [
        "%63ount_rows",
        "c%6Funt_rows",
        "c%6funt_rows",
        "count_rows%2F",
        f"index/{docs.index_names[0]}%2Fstats",
    ]:
        assert wire.request(node, f"/v1/table/docs/{action}", b"{}").status == 200
    calls = {name[1]: count for name, count in metrics(node).items() if name[0] == "call_seconds_count"}
    assert {call: count for call, count in calls.items() if call.startswith("/")} == {"/other": 5}


def test_a_node_is_ready_once_it_has_replayed(node, folder, tmp_path):
    documents.create(node.db).upsert(documents.rows([1]))
    node.kill()
    # Opening a pipe waits for a writer, so the replay stops at this entry.
    entry, pipe = wal_entries(folder)[-1], tmp_path / "pipe"
    saved = entry.rename(tmp_path / "entry")
    os.mkfifo(pipe)
    entry.hardlink_to(pipe)
    node.launch()
    wire.eventually(lambda: wire.request(node, "/readyz").body != b"joining\n")
    reply = wire.request(node, "/readyz")
    assert (reply.status, reply.body, wire.request(node, "/healthz").status) == (503, b"replaying\n", 200)
    assert ("rows", "docs") not in metrics(node)
    saved.replace(entry)
    with pipe.open("r+b", buffering=0):
        wire.eventually(lambda: wire.request(node, "/readyz").status == 200)


def test_the_log_can_be_json(start_node):
    node = start_node("--log-format", "json")
    node.stop()
    events = [json.loads(line) for line in node.log.read_text().splitlines()]
    assert ("INFO", "stopping") in [(event["level"], event["message"]) for event in events]
