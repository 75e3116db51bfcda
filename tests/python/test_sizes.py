"""Row counts at which a file changes its layout, read back by a node with nothing cached, and by stock Lance."""

import lance
import numpy as np
import pyarrow as pa
import pytest

from documents import INDEXES, ids

WIDTH = 64


def rows(count):
    vectors = np.random.default_rng(count).standard_normal(count * WIDTH, np.float32)
    texts = [f"fox k{key}" for key in range(count)]
    columns = {"id": range(count), "version": np.arange(count) % 2, "text": texts}
    return pa.table(columns | {"vector": pa.FixedSizeListArray.from_arrays(vectors, WIDTH)})


def assert_stored(node, expected):
    node.restart()
    docs, stock = node.db.open_table("docs"), lance.dataset(node.store.table("docs"))
    assert docs.verify()["problems"] == []
    assert docs.scan().sort_by("id").columns == stock.to_table().sort_by("id").columns == expected.columns
    odd = expected["version"].to_numpy().sum()
    assert docs.count("version = 1") == stock.count_rows("version = 1") == odd
    assert sorted(ids(stock.to_table(["id"], full_text_query="fox"))) == ids(expected)
    for row in expected.take([0, len(expected) - 1]).to_pylist():
        assert docs.get([row["id"]]).to_pylist() == [row]
        assert ids(docs.search(text=f"fox k{row['id']}", limit=1)) == [row["id"]]
        assert ids(docs.search(vector=row["vector"], limit=1, ef=500)) == [row["id"]]


@pytest.mark.parametrize("count", [128, 256, 1024, 2048, 4095, 4096, 4097, 8192, 16_384, 32_768, 65_536])
def test_that_many_rows(node, count):
    written = rows(count)
    docs = node.db.create_table("docs", written.schema, key="id", indexes=INDEXES)
    docs.upsert(written)
    docs.compact()
    assert_stored(node, written)


@pytest.mark.parametrize("count", [4095, 4096, 4097])
@pytest.mark.parametrize("is_merged", [False, True], ids=["from a memtable", "from the base table"])
def test_that_many_deletions(node, count, is_merged):
    written = rows(50_000)
    docs = node.db.create_table("docs", written.schema, key="id", indexes=INDEXES)
    docs.upsert(written)
    if is_merged:
        docs.compact()
    docs.delete(range(count))
    docs.compact()
    assert_stored(node, written.slice(count))
