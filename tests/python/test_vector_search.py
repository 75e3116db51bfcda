"""Pennon searches the vector indexes of stock Lance, and stock Lance searches Pennon's."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import lance
import numpy as np
import pyarrow as pa
import pytest

import pennon
from harness import Node

WIDTH = 32
METRICS = ["l2", "cosine", "dot"]


def clustered(count: int, seed: int, kind: type = np.float32) -> np.ndarray:
    """Vectors of unequal lengths around 200 centres."""
    centres, random = np.random.default_rng(0).normal(size=(200, WIDTH)), np.random.default_rng(seed)
    vectors = centres[random.integers(0, 200, count)] + random.normal(size=(count, WIDTH)) * 0.6
    return (vectors * random.uniform(0.7, 1.4, (count, 1))).astype(kind)


def rows(vectors: np.ndarray) -> pa.Table:
    column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), WIDTH)
    return pa.table({"id": np.arange(len(vectors)), "vector": column})


def recall(
    search: Callable[[np.ndarray], pa.Table], vectors: np.ndarray, metric: str, allowed: np.ndarray | None = None
) -> float:
    exact, found = vectors.astype(np.float64), 0
    if metric == "cosine":
        exact /= np.linalg.norm(exact, axis=1, keepdims=True)
    for query in clustered(30, 1, vectors.dtype.type):
        distances = ((exact - query) ** 2).sum(axis=1) if metric == "l2" else -(exact @ query.astype(np.float64))
        if allowed is not None:
            distances[~allowed] = np.inf
        keys = search(query)["id"].to_numpy()
        assert len(set(keys)) == 10 and np.isfinite(distances[keys]).all()
        found += np.isin(keys, np.argsort(distances)[:10]).sum()
    return found / 300


def stock_search(path: Path) -> Callable[[np.ndarray], pa.Table]:
    dataset = lance.dataset(path)
    assert dataset.stats.index_stats("vector_idx")["num_unindexed_rows"] == 0
    return lambda query: dataset.to_table(nearest={"column": "vector", "q": query, "ef": 200, "refine_factor": 3})


@pytest.mark.parametrize(
    ("kind", "metric", "options", "operation"),
    [
        *[("IVF_PQ", metric, {"num_sub_vectors": 8}, "vector code scan") for metric in METRICS],
        ("IVF_PQ", "l2", {"num_sub_vectors": 16, "num_bits": 4}, "vector code scan"),
        ("IVF_FLAT", "cosine", {"num_partitions": 40}, "vector code scan"),
        ("IVF_SQ", "dot", {}, "vector code scan"),
        ("IVF_HNSW_SQ", "cosine", {"num_partitions": 1, "ef_construction": 50}, "vector graph"),
        ("IVF_HNSW_FLAT", "l2", {"num_partitions": 1, "ef_construction": 50}, "vector graph"),
        ("IVF_HNSW_PQ", "l2", {"num_sub_vectors": 8, "ef_construction": 50}, "vector code scan"),
        ("IVF_RQ", "l2", {}, "vector exact scan"),
    ],
)
def test_an_adopted_index_is_searched_under_the_mask(
    db: pennon.Database, folder: Path, kind: str, metric: str, options: dict[str, Any], operation: str
) -> None:
    vectors = clustered(10_000, 2)
    dataset = lance.write_dataset(rows(vectors), folder / "docs.lance", max_rows_per_file=4000)
    dataset.create_index("vector", kind, metric=metric, **{"num_partitions": 8, **options})
    docs = db.open_table("docs", key="id")
    keys = np.arange(len(vectors))
    docs.delete(keys[::9].tolist())

    steps = docs.search(vector=vectors[1], explain=True)
    assert operation in steps["operation"].to_pylist()
    assert recall(lambda query: docs.search(vector=query), vectors, metric, keys % 9 > 0) >= 0.95
    few = (keys % 9 > 0) & (keys < 300)
    assert recall(lambda query: docs.search(vector=query, where="id < 300"), vectors, metric, few) >= 0.95


@pytest.mark.parametrize(("metric", "kind"), [("l2", np.float16), ("cosine", np.float32), ("dot", np.float32)])
def test_stock_lance_answers_from_promoted_and_from_partitioned_indexes(
    start_node: Callable[..., Node], folder: Path, metric: str, kind: type
) -> None:
    # So little memory that a rebuild of these rows has several partitions.
    docs = start_node("--memory", "32MiB").db.create_table(
        "docs", rows(clustered(1, 0, kind)).schema, key="id", indexes={"vector": pennon.Vector(metric=metric)}
    )
    vectors, path = clustered(30_000, 3, kind), folder / "docs.lance"
    for batch in rows(vectors).to_batches(6000):
        docs.upsert(batch)
        docs.compact()
    keys = np.arange(len(vectors))
    docs.delete(keys[::3].tolist())
    for job in (docs.compact, docs.optimize):
        job()
        assert recall(stock_search(path), vectors, metric, keys % 3 > 0) >= 0.95
        assert recall(lambda query: docs.search(vector=query), vectors, metric, keys % 3 > 0) >= 0.95
    assert max(index["num_partitions"] for index in lance.dataset(path).stats.index_stats("vector_idx")["indices"]) > 1


def test_an_outlier_blinds_neither_pennon_nor_stock_lance(node: Node, folder: Path) -> None:
    vectors = clustered(8000, 4)
    vectors[5] *= 1e6
    docs = node.db.create_table("docs", rows(vectors).schema, key="id", indexes={"vector": pennon.Vector(metric="l2")})
    docs.upsert(rows(vectors))
    docs.compact()
    node.restart()
    assert recall(stock_search(folder / "docs.lance"), vectors, "l2") >= 0.95
    assert recall(lambda query: docs.search(vector=query), vectors, "l2") >= 0.95
    assert docs.search(vector=vectors[5], limit=1)["id"].to_pylist() == [5]


def test_stock_lance_opens_an_index_of_no_vectors(db: pennon.Database, folder: Path) -> None:
    schema, query = rows(clustered(1, 0)).schema, clustered(1, 1)[0]
    docs = db.create_table("docs", schema, key="id", indexes={"vector": pennon.Vector(metric="cosine")})
    docs.upsert([{"id": 1, "vector": None}, {"id": 2, "vector": [0.0] * WIDTH}])
    docs.compact()
    assert len(docs.search(vector=query)) == len(stock_search(folder / "docs.lance")(query)) == 0
    docs.upsert([{"id": 3, "vector": query.tolist()}])
    docs.compact()
    assert stock_search(folder / "docs.lance")(query)["id"].to_pylist() == [3]
