"""The Flink example, on a real Flink."""

import json
import os
import random
import subprocess
from pathlib import Path

import pyarrow as pa

import pennon
from harness import program

ROOT = Path(__file__).parents[2]
SEED = 5


def test_events_take_effect_once_though_the_node_dies_and_flink_restarts(node, tmp_path):
    chance, events = random.Random(SEED), []
    for lsn in range(12_000):
        change = {"deleted": True} if chance.random() < 0.2 else {"text": f"version {lsn}"}
        events.append({"id": chance.randrange(4000), "lsn": lsn} | change)
    expected = {event["id"]: event for event in events}
    delivered = chance.sample(events * 2, 2 * len(events))
    (tmp_path / "events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in delivered))
    schema = pa.schema({"id": pa.int64(), "lsn": pa.int64(), "text": pa.string()})
    table = node.db.create_table("events", schema, key="id", shards=2, sequence="lsn", feed=3600)
    start = table.cursors().latest

    command = [program("FLINK_PYTHON"), ROOT / "examples/flink/job.py", tmp_path / "events.jsonl", "--timeout=3"]
    # If a Python task fails while Flink cancels it for another's failure, PyFlink can close it twice, which is fatal.
    command.append("--parallelism=1")
    logs = tmp_path / "logs"
    env = {
        "PYTHONPATH": str(Path(pennon.__file__).parents[1]),
        "PENNON_SERVER": node.address,
        "FLINK_LOG_DIR": str(logs),
    }
    with subprocess.Popen(command, env=os.environ | env) as job:
        try:
            wait_for(job, table.count)
            node.kill()
            wait_for(job, lambda: any("RUNNING to RESTARTING" in log.read_text() for log in logs.iterdir()))
            node.start()
            assert job.wait(240) == 0
        finally:
            job.kill()

    assert {row["id"]: row for row in table.scan().to_pylist()} == {
        key: event for key, event in expected.items() if "text" in event
    }
    changes = [row for batch in table.changes(start, table.cursors().latest) for row in batch.rows.to_pylist()]
    assert len({row["lsn"] for row in changes}) == len(changes)


def wait_for(job, condition):
    while not condition():
        try:
            raise AssertionError(f"the job ended too soon, with status {job.wait(0.02)}")
        except subprocess.TimeoutExpired:
            pass
