"""Small tables for tests in which stock Lance and Pennon share a base table."""

import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import lance
import numpy as np
import pyarrow as pa

import pennon
from harness import walk

WIDTH = 16
SCHEMA = pa.schema(
    [("id", pa.int64()), ("price", pa.int64()), ("text", pa.string()), ("vector", pa.list_(pa.float32(), WIDTH))]
)
INDEXES: dict[str, Any] = {"vector": pennon.Vector(metric="l2"), "text": pennon.Text(), "price": pennon.BTree()}


def vector(key: int, text: str) -> np.ndarray:
    return np.random.default_rng([key, *text.encode()]).standard_normal(WIDTH, dtype=np.float32)


def rows(keys: Iterable[int], text: str, schema: pa.Schema = SCHEMA) -> pa.Table:
    """Rows priced at their key, with a vector that depends on the key and the text."""
    keys = list(keys)
    return pa.table([keys, keys, [text] * len(keys), [vector(key, text) for key in keys]], schema=schema)


def texts(table: pa.Table) -> list[tuple[int, str]]:
    return sorted(zip(table["id"].to_pylist(), table["text"].to_pylist(), strict=True))


def expected(**keys: Iterable[int]) -> list[tuple[int, str]]:
    """What `texts` gives for the keys that have each text."""
    return sorted((key, text) for text, some in keys.items() for key in some)


def unindexed_rows(dataset: lance.LanceDataset) -> dict[str, int]:
    names = {index.name for index in dataset.describe_indices() if not index.name.startswith("__")}
    return {name: dataset.stats.index_stats(name)["num_unindexed_rows"] for name in names}


def assert_both_read(table: pennon.Table, dataset: lance.LanceDataset, **keys: Iterable[int]) -> None:
    """Pennon and stock Lance each find just these rows by scan, filter, words and vector."""
    dataset.validate()
    wanted = expected(**keys)
    assert texts(table.scan()) == texts(dataset.to_table()) == wanted
    where = f"price <= {wanted[len(wanted) // 2][0]}"
    assert texts(table.scan(where=where)) == texts(dataset.to_table(filter=where)) == wanted[: len(wanted) // 2 + 1]
    for text, some in keys.items():
        matching = expected(**{text: some})
        assert texts(table.search(text=text, limit=len(wanted))) == matching
        assert texts(dataset.to_table(full_text_query=text, limit=len(wanted))) == matching
        query = vector(*matching[-1])
        nearest = {"column": "vector", "q": query, "k": 1, "ef": 200, "refine_factor": 30, "nprobes": 16}
        assert texts(table.search(vector=query, limit=1)) == texts(dataset.to_table(nearest=nearest)) == matching[-1:]


def age(folder: Path, days: int) -> None:
    then = time.time() - days * 86400
    for path in folder.rglob("*"):
        os.utime(path, (then, then))


def files(folder: Path) -> set[Path]:
    return {path for path in walk(folder) if path.is_file()}
