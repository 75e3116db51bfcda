"""Makes a fixture: a small store in the current format. `scripts/make-fixtures` runs this.

A fixture records the answers that its tables gave, so that checking it needs nothing of how it was made.
"""

import json
import sys
import tarfile
import tempfile
from datetime import timedelta
from pathlib import Path

import pyarrow as pa

import documents
import pennon
from documents import rows, vector, word
from harness import Node, Store

FIXTURES = Path(__file__).parents[1] / "fixtures"
FOR_EVER = timedelta(days=100 * 365)
COLUMNS = {"docs": None, "cdc": None, "log": None, "team/evolved": ["id", "title", "double", "filled"]}


def answers(db: pennon.Database) -> dict:
    """What must not change, as plain JSON values. It may read a table only if every fixture has it."""

    def ordered(found: pa.Table) -> list[dict]:
        return sorted(found.to_pylist(), key=lambda row: row["id"])

    docs, cdc, evolved = (db.open_table(name) for name in ("docs", "cdc", "team/evolved"))
    cursors = cdc.cursors()
    changes = cdc.changes(cursors.earliest, cursors.latest, previous=["value"])
    found = {
        "tables": {name: ordered(db.open_table(name).scan(columns=columns)) for name, columns in COLUMNS.items()},
        "get": docs.get([0, 3, 45, 85, 125]).to_pylist(),
        "filter": [docs.count(f"version = {version}") for version in range(4)],
        "text": sorted(documents.ids(docs.search(text=f'{word(0)} "fox {word(45, 1)}" {word(85, 2)} {word(125, 3)}'))),
        "vector": [documents.ids(docs.search(vector=vector(key, key // 40), limit=1, ef=500)) for key in (0, 45, 85)],
        "changes": [row for batch in changes for row in batch.rows.to_pylist()],
        "tag": ordered(evolved.scan(at="before")),
        "new index": evolved.count("double > 4"),
        "blobs": [evolved.read_blob(blob).decode() for blob in evolved.get([1, 9])["file"].to_pylist()],
    }
    # Only the shard's notes know that this key was deleted later.
    found["late write"] = cdc.upsert([{"id": 2, "lsn": 15, "value": "late"}]).skipped
    return json.loads(json.dumps(found, default=str))


def fill(db: pennon.Database) -> None:
    """Leaves each table with rows in its base table, in a generation and in the log."""
    docs = documents.create(db, shards=2)
    for version, job in enumerate([docs.compact, docs.compact, docs.flush, docs.status]):
        docs.upsert(rows(range(40 * version, 40 * version + 50), version))
        docs.delete([3 + version])
        job()

    schema = pa.schema({"id": pa.int64(), "lsn": pa.int64(), "value": pa.string()})
    cdc = db.create_table(
        "cdc", schema, key="id", sequence="lsn", feed=FOR_EVER, feed_previous=["value"], deleted_keys=FOR_EVER
    )
    cdc.upsert([{"id": key, "lsn": 10, "value": "first"} for key in range(4)], producer="source", number=1)
    cdc.delete(pa.table({"id": [2], "lsn": [20]}))
    cdc.compact()
    cdc.upsert([{"id": 1, "lsn": 30, "value": "flushed"}])
    cdc.flush()
    cdc.upsert([{"id": 3, "lsn": 40, "value": "logged"}])

    log = db.create_table("log", pa.schema({"id": pa.int64()}))
    for job in log.compact, log.flush, log.status:
        log.upsert([{"id": 1}, {"id": 2}])
        job()

    db.create_namespace("team")
    columns = [("id", pa.int64()), ("name", pa.string()), ("dropped", pa.int32())]
    evolved = db.create_table("team/evolved", pa.schema(columns), key="id", properties={"owner": "search"})
    evolved.upsert([{"id": key, "name": f"row {key}", "dropped": key} for key in range(5)])
    evolved.tag("before")
    evolved.rename_columns({"name": "title"})
    evolved.drop_columns("dropped")
    evolved.add_columns({"double": "id * 2", "filled": pa.string()})
    evolved.add_columns(pennon.blob_field("file"))
    evolved.backfill("filled", pa.table({"id": [0, 2], "filled": ["zero", "two"]}))
    evolved.create_index("double", pennon.BTree())
    evolved.upsert([{"id": 1, "title": "flushed", "file": b"sent with its row"}])
    evolved.flush()
    evolved.upsert([{"id": 9, "title": "logged", "double": 18, "file": evolved.upload_blob(b"uploaded")}])


def anonymous(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    return entry


def main(name: str) -> None:
    FIXTURES.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        store, recorded = Path(scratch, "store"), Path(scratch, "answers.json")
        node = Node(Store(str(store)), (), {"PENNON_MAINTENANCE": "off"}, Path(scratch, "log"))
        try:
            fill(node.db)
            recorded.write_text(json.dumps(answers(node.db)))
        finally:
            node.db.close()
            node.kill()
        with tarfile.open(FIXTURES / f"{name}.tar.gz", "x:gz") as archive:
            for path in store, recorded:
                archive.add(path, path.name, filter=anonymous)


if __name__ == "__main__":
    main(sys.argv[1])
