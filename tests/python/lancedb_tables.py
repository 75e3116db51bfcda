"""Rows and comparisons for the tests that run one `lancedb` script in two places."""

import numpy as np
import pyarrow as pa
import pytest

WORDS = ["red", "green", "blue", "fox", "dog", "quick", "lazy", "river", "stone", "cloud", "amber"]
QUERY = [0.3, 0.1, 0.4, 0.1]


def rows(ids, tag="old"):
    """Each row's vector and text length are its own, so that no ranking has a tie."""
    ids = list(ids)
    vectors = np.array([np.random.default_rng([key, len(tag)]).random(4) for key in ids], np.float32).reshape(-1)
    return pa.table(
        {
            "id": pa.array(ids, pa.int64()),
            "n": pa.array([key % 7 for key in ids], pa.int32()),
            "tag": pa.array([tag] * len(ids), pa.string()),
            "text": pa.array(
                [" ".join(WORDS[at * (key % 5 + 1) % 11] for at in range(key + 2)) for key in ids], "string"
            ),
            "vector": pa.FixedSizeListArray.from_arrays(vectors, 4),
        }
    )


def plain(value, number=float):
    """Lists and dicts, with `number` applied to each float."""
    if isinstance(value, pa.Table):
        return [value.column_names, plain(value.to_pylist(), number)]
    if isinstance(value, dict):
        return {name: plain(item, number) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, number) for item in value]
    return number(value) if isinstance(value, float) else value


def nearly(value):
    return plain(value, lambda number: pytest.approx(number, rel=1e-4, abs=1e-6))


def everything(table):
    return table.search().limit(None).to_arrow().sort_by([("id", "ascending"), ("tag", "ascending")])


def counts(result):
    return result.num_inserted_rows, result.num_updated_rows, result.num_deleted_rows


def upsert(table, new, on="id"):
    return counts(table.merge_insert(on).when_matched_update_all().when_not_matched_insert_all().execute(new))
