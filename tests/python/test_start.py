"""What a node does between its start and its first answer."""

import sys

import lance
import pytest

import documents
import wire


@pytest.mark.skipif(sys.platform != "linux", reason="uses strace")
def test_a_start_reads_a_tables_manifest_once_before_its_claim_once_after_and_once_after_its_replay(
    start_node, folder, tmp_path
):
    first = start_node()
    documents.create(first.db)
    first.stop()
    lance.write_dataset(documents.rows([1]), folder / "stock.lance")
    calls = tmp_path / "calls"
    node = start_node(under=["strace", "-Df", "-e", "openat", "-o", calls], env={"PENNON_MAINTENANCE": "off"})
    wire.eventually(lambda: wire.request(node, "/readyz").status == 200)
    opened = [line for line in calls.read_text().splitlines() if ".manifest" in line]
    assert [sum(f"{name}.lance/_versions" in line for line in opened) for name in ["docs", "stock"]] == [3, 1]
    assert (node.db.list_tables(), "ERROR" in node.log.read_text()) == (["docs"], False)
