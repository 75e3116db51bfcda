"""What docs/guarantees.md tells an operator to do works: a backup of a table in use, and the least IAM policy."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import documents
from documents import rows
from harness import Store

PAGE = Path(__file__).parents[2] / "docs/guarantees.md"


def test_a_copy_in_two_passes_restores_a_table_that_was_in_use(node, folder, start_node, tmp_path):
    docs, live, backup = documents.create(node.db, shards=2), folder / "docs.lance", tmp_path / "backup/docs.lance"
    for start in (0, 100):
        docs.upsert(rows(range(start, start + 200), start))
        docs.compact()
    shutil.copytree(live / "_versions", backup / "_versions")
    docs.upsert(rows(range(250), 7))
    docs.optimize()
    shutil.copytree(live, backup, ignore=shutil.ignore_patterns("_versions", "*_mem_wal", "_keys"), dirs_exist_ok=True)

    restored = start_node(store=Store(str(backup.parent))).db.open_table("docs")
    expected = {key: 100 * (key >= 100) for key in range(300)}
    documents.assert_holds(restored, expected)
    restored.upsert(rows(range(50, 150), 8))
    restored.compact()
    assert restored.verify()["problems"] == []
    documents.assert_holds(restored, expected | dict.fromkeys(range(50, 150), 8))


def restricted(store: Store) -> Store:
    """The store, with keys from MinIO's token service that are good for the page's policy alone."""
    bucket, prefix = store.location.removeprefix("s3://").split("/")
    policy = re.search(r"```json\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
    policy = json.dumps(json.loads(policy.replace("BUCKET", bucket).replace("PREFIX", prefix)))
    env = store.env
    curl = ["curl", "-fsS", "--noproxy", "*", "--aws-sigv4", f"aws:amz:{env['AWS_REGION']}:sts"]
    curl += ["--user", f"{env['AWS_ACCESS_KEY_ID']}:{env['AWS_SECRET_ACCESS_KEY']}", f"{env['AWS_ENDPOINT']}/"]
    curl += ["--data", "Action=AssumeRole&Version=2011-06-15", "--data-urlencode", f"Policy={policy}"]
    reply = subprocess.check_output(curl, text=True)
    tags = {
        "AWS_ACCESS_KEY_ID": "AccessKeyId",
        "AWS_SECRET_ACCESS_KEY": "SecretAccessKey",
        "AWS_SESSION_TOKEN": "SessionToken",
    }
    return Store(store.location, env | {name: re.search(f"<{tag}>(.*?)<", reply)[1] for name, tag in tags.items()})


def test_the_least_policy_allows_a_whole_life_and_no_other_prefix(start_node, minio):
    store = restricted(minio.new_store())
    node = start_node(store=store)
    docs = documents.create(node.db)
    for version in range(2):
        docs.upsert(rows(range(100), version))
        docs.compact()
    # Enough for a multipart upload.
    blobs = pa.table({"id": range(12), "bytes": [np.random.default_rng(key).bytes(1 << 20) for key in range(12)]})
    large = node.db.create_table("large", blobs.schema, key="id")
    large.upsert(blobs)
    node.restart()
    for table in (docs, large):
        table.optimize(older_than=0)
        assert table.verify()["problems"] == []
    documents.assert_holds(docs, dict.fromkeys(range(100), 1))
    node.db.drop_table("docs")
    assert node.db.list_tables() == ["large"]

    with pytest.raises(AssertionError, match="Access Denied"):
        start_node(store=Store(minio.new_store().location, store.env))
