"""The real node under a small `--memory`."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import pennon

WIDTH = 1024
SCHEMA = pa.schema({"id": pa.int64(), "vector": pa.list_(pa.float32(), WIDTH)})


def rows(start, count):
    """About 4 KiB each."""
    return {"id": np.arange(start, start + count), "vector": np.ones((count, WIDTH), np.float32)}


def test_a_write_that_would_outgrow_the_budget_is_refused_with_the_size_that_fits(start_node):
    docs = start_node("--memory", "64MiB").db.create_table("docs", SCHEMA, key="id")
    docs.upsert(rows(0, 10))
    # The keys are small, but each row has room for a vector.
    with pytest.raises(pennon.TooLarge, match="limit is 16.0 MiB") as refused:
        docs.upsert({"id": np.arange(10_000)})
    assert docs.count() == 10
    fitting = int(re.search(r"at most (\d+)", str(refused.value))[1])
    docs.upsert({"id": np.arange(fitting)})
    assert docs.count() == fitting


def test_paused_scans_give_way_to_writers(start_node):
    node = start_node("--memory", "128MiB", env={"PENNON_MAINTENANCE": "off"})
    docs = node.db.create_table("docs", SCHEMA, key="id")
    paused = []
    # Each scan holds a memtable of 20 MiB, and five of them are all that writers may have.
    for number in range(7):
        docs.upsert(rows(number * 4800, 4800), timeout=60)
        db = pennon.connect(node.address)
        paused.append((db, db.open_table("docs").scan_batches()))
        paused[-1][1].read_next_batch()
        docs.flush()
    assert docs.count() == 7 * 4800

    failures = []
    for number, (db, scan) in enumerate(paused):
        try:
            assert len(scan.read_all()) > number * 4800
        except pennon.Unavailable as error:
            failures.append(str(error))
        db.close()
    assert failures and all("left unread" in failure for failure in failures)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_table_many_times_the_budget_goes_through(start_node):
    node = start_node("--memory", "64MiB")
    docs = node.db.create_table("docs", SCHEMA, key="id")
    docs.upsert_stream(rows(start, 500) for start in range(0, 150_000, 500))
    docs.compact()
    assert sum(len(batch) for batch in docs.scan_batches()) == 150_000
    status = Path(f"/proc/{node.process.pid}/status").read_text()
    peak_kib, program_kib = (int(re.search(rf"{name}:\s*(\d+)", status)[1]) for name in ["VmHWM", "RssFile"])
    # The rows are 586 MiB. Upload and socket buffers come on top of so small a budget.
    assert peak_kib - program_kib < 350 << 10


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_many_shards_share_a_few_threads(start_node):
    """Each thread costs megabytes that no budget counts."""
    node = start_node()
    docs = node.db.create_table("docs", SCHEMA, key="id", shards=64)
    docs.upsert(rows(0, 2000))
    docs.flush()
    names = []
    for thread in Path(f"/proc/{node.process.pid}/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            names.append((thread / "comm").read_text())
    assert max(map(names.count, names)) <= 12 * max(2, len(os.sched_getaffinity(0)))
