"""Keys and tiny tables for the tests of a table's life cycle."""

from pathlib import Path

import lance
import pyarrow as pa

ADMIN, TEAM, READER = "admin-key-0123456789", "team-key-0123456789", "reader-key-0123456789"
KEYS = {"PENNON_KEYS": f"{ADMIN} admin\n{TEAM} admin:team/*\n{READER} read"}


def rows(ids, text="old"):
    return pa.table({"id": pa.array(ids, pa.int64()), "text": [text] * len(ids)})


def create(db, name, ids=(1, 2), text="old", **options):
    return db.create_table(name, rows=rows(ids, text), key="id", **options)


def held(table):
    found = table.to_table() if isinstance(table, lance.LanceDataset) else table.scan()
    return sorted(zip(found["id"].to_pylist(), found["text"].to_pylist(), strict=True))


def data_files(location):
    return list(Path(location).glob("data/*"))
