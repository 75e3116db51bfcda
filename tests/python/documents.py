"""A small table with all three kinds of index, whose rows follow from their number and version."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

import pennon

WIDTH = 16
SCHEMA = pa.schema(
    {"id": pa.int64(), "version": pa.int32(), "text": pa.string(), "vector": pa.list_(pa.float32(), WIDTH)}
)
INDEXES = {"vector": pennon.Vector("cosine"), "text": pennon.Text(), "version": pennon.BTree()}


def create(db: pennon.Database, shards: int = 1, name: str = "docs") -> pennon.Table:
    return db.create_table(name, SCHEMA, key="id", shards=shards, indexes=INDEXES)


def vector(key: int, version: int = 0) -> np.ndarray:
    return np.random.default_rng([key, version]).standard_normal(WIDTH, np.float32)


def word(key: int, version: int = 0) -> str:
    """A word that only this version of this row has."""
    return f"k{key}v{version}"


def row(key: int, version: int = 0) -> dict:
    text = f"quick brown fox {word(key, version)}"
    return {"id": key, "version": version, "text": text, "vector": vector(key, version).tolist()}


def rows(keys: Iterable[int], version: int = 0) -> pa.Table:
    return pa.Table.from_pylist([row(key, version) for key in keys], SCHEMA)


def ids(found: pa.Table) -> list[int]:
    return found["id"].to_pylist()


def extent(done: pennon.Acknowledged) -> tuple[int, int]:
    return done.batches, done.rows


def versions(found: pa.Table) -> dict[int, int]:
    """Each key's version, having checked that no key repeats and that every row is whole."""
    by_key = {stored["id"]: stored["version"] for stored in found.to_pylist()}
    assert found.select(SCHEMA.names).to_pylist() == [row(key, version) for key, version in by_key.items()]
    return by_key


def assert_holds(docs: pennon.Table, expected: dict[int, int]) -> None:
    """The table has exactly these versions, and a sample of them is found in every way."""
    assert versions(docs.scan()) == expected
    assert docs.count() == len(expected)
    for key, version in sorted(expected.items())[:: 1 + len(expected) // 20]:
        assert docs.get([key]).to_pylist() == [row(key, version)]
        assert ids(docs.search(text=word(key, version))) == [key]
        assert ids(docs.search(vector=vector(key, version), limit=1, ef=500)) == [key]
        assert docs.count(f"version = {version}") == list(expected.values()).count(version)
