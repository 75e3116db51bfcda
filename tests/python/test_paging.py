"""Hybrid search, and pages of every kind of search."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pytest

import pennon
from harness import Node

ROWS, WIDTH = 12_000, 48
SCHEMA = pa.schema([("id", pa.int64()), ("text", pa.string()), ("vector", pa.list_(pa.float32(), WIDTH))])
VECTOR, TEXT = [1.0] * WIDTH, "word1 word2"


@pytest.fixture
def docs(start_node: Callable[..., Node]) -> pennon.Table:
    """Rows in the base table and in generations. Random vectors make the graphs miss, and short texts make ties."""
    seed = np.random.SeedSequence().entropy
    print(f"seed {seed}")
    rng = np.random.default_rng(seed)
    db = start_node(env={"PENNON_MAINTENANCE": "off"}).db
    table = db.create_table("docs", SCHEMA, "id", 2, {"vector": pennon.Vector(), "text": pennon.Text()})
    for keys, job in [(range(ROWS), table.compact), (range(0, ROWS, 10), table.flush)]:
        texts = [" ".join(f"word{word}" for word in words) for words in rng.integers(0, 30, (len(keys), 4))]
        vectors = pa.FixedSizeListArray.from_arrays(rng.standard_normal(len(keys) * WIDTH, np.float32), WIDTH)
        table.upsert(pa.table([keys, texts, vectors], SCHEMA))
        job()
    return table


def ids(table: pennon.Table, **query: Any) -> list[int]:
    return list(table.search(columns=["id"], **query)["id"].to_pylist())


def test_pages_of_any_size_have_no_gaps_and_no_repeats(docs: pennon.Table) -> None:
    queries: list[dict[str, Any]] = [
        {"vector": VECTOR, "ef": 10},
        {"vector": VECTOR, "exact": True},
        {"text": TEXT},
        {"vector": VECTOR, "text": TEXT, "ef": 10},
        {"vector": VECTOR, "text": TEXT, "where": "id % 3 = 0"},
    ]
    for query in queries:
        paged: list[int] = []
        for limit in [3, 7, 10, 75, 10, 200, 195]:
            paged += ids(docs, limit=limit, offset=len(paged), **query)
        whole = ids(docs, limit=500, **query)
        assert len(set(paged)) == 500 and set(paged) == set(whole), query
        # Only an approximate ranking by distance alone is sorted page by page.
        assert paged == whole or query is queries[0]


def test_the_last_page_ends_with_the_last_match(docs: pennon.Table) -> None:
    query: dict[str, Any] = {"vector": VECTOR, "text": TEXT, "where": "id < 130", "limit": 50}
    pages = [ids(docs, offset=offset, **query) for offset in (0, 50, 100, 150)]
    assert sorted(key for page in pages for key in page) == list(range(130))
    with pytest.raises(pennon.TooLarge, match="100000"):
        docs.search(text=TEXT, offset=100_000)


def test_hybrid_search_adds_up_reciprocal_ranks_under_the_filter(docs: pennon.Table) -> None:
    where = "id % 20 = 0"
    scores: Counter[int] = Counter()
    for half in ({"vector": VECTOR, "exact": True}, {"text": TEXT}):
        scores.update({key: 1 / (60 + rank) for rank, key in enumerate(ids(docs, where=where, limit=100, **half), 1)})
    found = docs.search(vector=VECTOR, exact=True, text=TEXT, where=where, limit=30, columns=["id"])
    assert found.column_names == ["id", "_relevance_score"]
    relevance = found["_relevance_score"].to_pylist()
    assert relevance == pytest.approx([score for _, score in scores.most_common(30)])
    assert relevance == pytest.approx([scores[key] for key in found["id"].to_pylist()])
    assert all(key % 20 == 0 for key in scores)
