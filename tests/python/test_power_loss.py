"""A power cut, played from a trace of the node's system calls: whatever it had not synced is lost."""

import re
import shutil
import sys
import time
from pathlib import Path

import pyarrow as pa
import pytest

import pennon

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="strace is a Linux program")

CALLS = "/^(mkdir|open|link|rename|unlink|rmdir|write|pwrite|copy_file_range|fsync|fdatasync)"
SCHEMA = pa.schema({"id": pa.int64(), "text": pa.string(), "vector": pa.list_(pa.float32(), 2)})
INDEXES = {"vector": pennon.Vector(), "text": pennon.Text(), "id": pennon.BTree()}


def unsynced(trace, root):
    """The names whose folder was not synced after they were made, and the files not synced after a write."""
    files, new_names, dirty = {}, set(), set()
    for line in trace:
        call = re.match(r"\d+ +(\w+)\((.*)\) += ", line)
        paths = [Path(path) for path in re.findall(rf'["<]({re.escape(str(root))}[^">]*)', call[2])] if call else []
        if not paths:
            continue
        name, first, last = call[1], paths[0], paths[-1]
        if name.startswith("mkdir") or (name.startswith("open") and "O_CREAT" in line):
            files[last] = object()
            new_names.add(last)
        elif name.startswith(("link", "rename")):
            files[last] = files[first]
            new_names.add(last)
        elif "write" in name or name == "copy_file_range":
            dirty.add(files[last])
        elif "sync" in name:
            dirty.discard(files.get(last))
            new_names -= {path for path in new_names if path.parent == last}
    return new_names, {path for path, file in files.items() if file in dirty}


def cut_power(trace, root):
    new_names, dirty = unsynced(trace, root)
    for path in dirty:
        if path.exists():
            path.write_bytes(b"")
    for path in new_names:
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


@pytest.mark.parametrize("job", [None, "flush", "compact", "optimize"])
def test_acknowledged_rows_survive_a_power_cut(job, start_node, folder, tmp_path):
    log = tmp_path / "trace"
    strace = ["strace", "-D", "-f", "-y", "-z", "-s0", "-e", f"trace={CALLS}", "-o", str(log)]
    node = start_node(env={"PENNON_MAINTENANCE": "off"}, under=strace)

    docs = node.db.create_table("docs", SCHEMA, key="id", shards=2, indexes=INDEXES)
    for start in range(0, 100, 25):
        docs.upsert([{"id": n, "text": "red", "vector": [n, 0]} for n in range(max(start - 5, 0), start + 25)])
        if job:
            getattr(docs, job)(**({"older_than": 0} if job == "optimize" else {}))
    node.kill()
    while not re.search(rf"^{node.process.pid} +\+\+\+ killed", log.read_text(), re.MULTILINE):
        time.sleep(0.02)

    trace, root = log.read_text().splitlines(), folder.resolve()
    never_synced, _ = unsynced([line for line in trace if "sync(" not in line], root)
    assert never_synced >= set(root.rglob("*")), "the trace must show every file being made"
    cut_power(trace, root)

    node.start()
    assert sorted(docs.scan(columns=["id"])["id"].to_pylist()) == list(range(100))
    assert len(docs.search(text="red", limit=200)) == len(docs.search(vector=[0, 0], limit=200)) == 100
    assert docs.verify()["problems"] == []
