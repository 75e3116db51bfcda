"""Filters give stock Lance's answers, wherever the rows live and whatever is indexed."""

import random
from collections.abc import Callable
from datetime import date, datetime, timedelta
from decimal import Decimal
from math import inf, nan
from pathlib import Path
from typing import Any

import lance
import pyarrow as pa
import pytest

import pennon
from harness import Node

MOMENTS = [datetime(2024, 2, 28, 23) + timedelta(minutes=45 * step) for step in range(6)]
STRINGS = ["", "a", "ab", "abc", "a%", "a_c", "b", "it's", "Ab", "é", "éa", "日本"]
FLOATS = [-inf, -2.5, -0.0, 0.0, 0.1, 0.5, 3.0, 1e30, inf, nan, -nan]
NUMBERS = ["0", "1", "-3", "127", "128", "-129", "1.5", "2.0", "-0.5", "9007199254740993", "18446744073709551615"]
REALS = ["0", "-0.0", "0.1", "0.5", "-2.5", "3", "1e39", "CAST('NaN' AS double)"]
TEXTS = ["'" + text.replace("'", "''") + "'" for text in [*STRINGS, "aa"]]
TIMES = [f"timestamp '{moment}'" for moment in MOMENTS] + ["date '2024-02-29'"]
PATTERNS = ["'a%'", "'ab%'", "'%b'", "'a_c'", "'a%c'", "'%'", "'é%'", "'a\\%'", "'ab'"]

# For each column: its type, the values that it holds besides null, and literals to compare it with.
SCALARS: dict[str, tuple[pa.DataType, list[Any], list[str]]] = {
    "tiny": (pa.int8(), [-128, -3, 0, 1, 2, 127], NUMBERS),
    "big": (pa.int64(), [-(2**63), -3, 0, 2, 2**53, 2**53 + 1, 2**63 - 1], NUMBERS),
    "unsigned": (pa.uint64(), [0, 1, 2, 2**63, 2**64 - 1], NUMBERS),
    "single": (pa.float32(), FLOATS, REALS),
    "wide": (pa.float64(), FLOATS, REALS),
    "price": (pa.decimal128(5, 2), [*map(Decimal, ["-0.5", "0.1", "1.5", "2"])], [*NUMBERS, "0.1", "0.105", "-0.499"]),
    "flag": (pa.bool_(), [False, True], ["false", "true"]),
    "tag": (pa.string(), STRINGS, TEXTS),
    "long_tag": (pa.large_string(), STRINGS, TEXTS),
    "raw": (pa.binary(), [b"", b"\0", b"\0\xff", b"a"], ["X'00'", "X'00FF'", "X'61'", "X'62'"]),
    "day": (pa.date32(), [date(2024, 2, 28), date(2024, 2, 29), date(2024, 3, 1)], TIMES),
    "millis": (pa.timestamp("ms"), MOMENTS, TIMES),
    "nanos": (pa.timestamp("ns"), MOMENTS, TIMES),
    "zoned": (pa.timestamp("us", "Europe/Oslo"), MOMENTS, TIMES),
}
LITERALS = {name: literals for name, (_, _, literals) in SCALARS.items()}
LITERALS |= {"id": ["0", "7", "8", "150", "-1", "2.5"], "meta.size": NUMBERS, "meta.place.name": TEXTS}
META = pa.struct([("size", pa.int32()), ("place", pa.struct([("name", pa.string())]))])
SCHEMA = pa.schema(
    [
        pa.field("id", pa.int64(), nullable=False),
        *[(name, data_type) for name, (data_type, _, _) in SCALARS.items()],
        ("meta", META),
        ("labels", pa.list_(pa.string())),
    ]
)
COMPUTED = [
    "flag",
    "flag IS NOT TRUE",
    "tiny % 2 = 0",
    "tiny + id > 100",
    "single > wide",
    "lower(tag) = 'ab'",
    "tag ILIKE 'a%'",
    "starts_with(tag, 'a_')",
    "regexp_like(tag, '^a.')",
    "(tiny < 1.5) IS NOT FALSE",
    "meta IS NULL",
    "labels IS NULL",
    "array_has(labels, 'a')",
    "array_has_any(labels, ['b', 'é'])",
    "array_has_all(labels, ['a', 'b'])",
    "labels[1] = 'a'",
    "date_part('day', millis) = 29",
    "nanos < now()",
]


@pytest.fixture
def rng() -> random.Random:
    seed = random.randrange(2**32)
    print(f"seed {seed}")
    return random.Random(seed)


def random_rows(rng: random.Random, keys: list[int]) -> pa.Table:
    def pick(values: list[Any]) -> Any:
        return None if rng.random() < 0.15 else rng.choice(values)

    def row(key: int) -> dict[str, Any]:
        meta = {"size": pick([0, 1, 2]), "place": pick([{"name": pick(STRINGS)}])}
        labels = [pick(["a", "b", "é"]) for _ in range(rng.randrange(4))]
        scalars = {name: pick(values) for name, (_, values, _) in SCALARS.items()}
        return {"id": key, "meta": pick([meta]), "labels": pick([labels]), **scalars}

    return pa.Table.from_pylist([row(key) for key in keys], SCHEMA)


def random_filter(rng: random.Random, depth: int = 2) -> str:
    column = rng.choice(list(LITERALS))
    first, second, *more = rng.choices([*LITERALS[column] * 3, "NULL"], k=12)
    operator, maybe_not = rng.choice(["=", "!=", "<", "<=", ">", ">="]), rng.choice(["", "NOT "])
    if depth > 0 and rng.random() < 0.6:
        left, right = random_filter(rng, depth - 1), random_filter(rng, depth - 1)
        return rng.choice([f"{left} AND {maybe_not}{right}", f"{left} OR {right}", f"{maybe_not}({left})"])
    return rng.choice(
        [
            f"{column} {operator} {first}",
            f"{column} {operator} {first}",
            f"{first} {operator} {column}",
            f"{column} {maybe_not}IN ({', '.join(more[: rng.choice([1, 2, 10])])})",
            f"{column} {maybe_not}BETWEEN {first} AND {second}",
            f"{column} IS {maybe_not}NULL",
            f"{rng.choice(['tag', 'long_tag'])} {maybe_not}LIKE {rng.choice(PATTERNS)}",
            rng.choice(COMPUTED),
        ]
    )


def ids(rows: pa.Table) -> list[int]:
    return sorted(rows["id"].to_pylist())


def stock_table(rows: pa.Table, path: Path) -> lance.LanceDataset:
    return lance.write_dataset(rows, path, data_storage_version="2.2")


def check_random_filters(rng: random.Random, stock: lance.LanceDataset, *tables: pennon.Table, count: int) -> None:
    for _ in range(count):
        where = random_filter(rng)
        # DataFusion merges two lists of one column as if nothing were null.
        if where.count("IN (") > 1:
            continue
        expected = ids(stock.to_table(["id"], filter=where))
        for table in tables:
            assert ids(table.scan(where, ["id"])) == expected, where
            assert table.count(where) == len(expected), where


def test_random_filters_match_stock_lance_in_every_layer(
    start_node: Callable[..., Node], rng: random.Random, tmp_path: Path
) -> None:
    db = start_node(env={"PENNON_MAINTENANCE": "off"}).db
    indexed = db.create_table("indexed", SCHEMA, "id", 3, {name: pennon.BTree() for name in SCALARS})
    plain = db.create_table("plain", SCHEMA, "id", 2)
    live: dict[int, pa.Table] = {}
    for job in ["compact", "compact", "flush", "flush", None]:
        rows, deleted = random_rows(rng, rng.choices(range(300), k=120)), rng.sample(range(300), 15)
        for table in (indexed, plain):
            table.upsert(rows)
            table.delete(deleted)
            if job:
                getattr(table, job)()
        live |= {key: rows.slice(at, 1) for at, key in enumerate(rows["id"].to_pylist())}
        live = {key: row for key, row in live.items() if key not in deleted}
    status = indexed.status()
    assert status["base_fragments"] > 1
    assert all(shard["generations"] == 2 and shard["memtable_rows"] for shard in status["shards"])

    stock = stock_table(pa.concat_tables(live.values()).combine_chunks(), tmp_path / "stock")
    check_random_filters(rng, stock, indexed, plain, count=250)
    indexed.optimize()
    check_random_filters(rng, stock, indexed, count=60)


def test_stock_lance_answers_from_an_index_of_several_segments(
    start_node: Callable[..., Node], folder: Path, rng: random.Random
) -> None:
    schema = pa.schema([("id", pa.int64()), ("rank", pa.int32()), ("tag", pa.string())])
    db = start_node(env={"PENNON_MAINTENANCE": "off"}).db
    table = db.create_table("docs", schema, "id", indexes={"rank": pennon.BTree(), "tag": pennon.BTree()})
    for _ in range(3):
        ranks = rng.choices([None, *range(20)], k=9000)
        tags = [rank and f"tag {rank}" for rank in ranks]
        table.upsert(pa.table([rng.choices(range(30_000), k=9000), ranks, [tag or None for tag in tags]], schema))
        table.delete(rng.sample(range(30_000), 500))
        table.compact()

    base = lance.dataset(folder / "docs.lance")
    assert base.stats.index_stats("rank_idx")["num_indices"] > 1
    for where in [
        "rank = 0",
        "rank > 17",
        "rank IS NULL",
        "NOT rank <= 3",
        "tag IN ('tag 1', 'x')",
        "tag LIKE 'tag 1%'",
    ]:
        scanner = base.scanner(["id"], filter=where)
        assert "ScalarIndexQuery" in scanner.explain_plan()
        expected = ids(base.to_table(["id"], filter=where, use_scalar_index=False))
        assert expected and ids(scanner.to_table()) == ids(table.scan(where, ["id"])) == expected, where


def test_an_adopted_table_answers_whatever_indexes_stock_lance_gave_it(
    db: pennon.Database, folder: Path, rng: random.Random, tmp_path: Path
) -> None:
    adopted = stock_table(random_rows(rng, list(range(200))), folder / "docs.lance")
    for column in ["big", "single", "tag", "price", "nanos", "meta.size"]:
        adopted.create_scalar_index(column, "BTREE")
    adopted.create_scalar_index("tiny", "BITMAP")
    adopted.create_scalar_index("labels", "LABEL_LIST")
    adopted.insert(random_rows(rng, list(range(200, 300))))
    adopted.delete("id % 7 = 0")
    stock = stock_table(adopted.to_table(), tmp_path / "stock")

    table = db.open_table("docs", key="id")
    assert "big_idx" in table.count("big = 2", explain=True)["index"].to_pylist()
    check_random_filters(rng, stock, table, count=100)


def test_parameters_mean_what_their_literals_do(db: pennon.Database, rng: random.Random) -> None:
    table = db.create_table("docs", SCHEMA, "id", indexes={"tag": pennon.BTree()})
    table.upsert(random_rows(rng, list(range(300))))
    cases: list[tuple[str, Any, str]] = [
        ("tag = {}", "it's", "'it''s'"),
        ("tag LIKE {}", "%b", "'%b'"),
        ("tag IN {}", ["a", "é"], "('a', 'é')"),
        ("lower(tag) NOT IN {}", ["ab", "b"], "('ab', 'b')"),
        ("id IN {}", [3, 5, 10**12], "(3, 5)"),
        ("tiny < {}", 1.5, "1.5"),
        ("single = {}", 0.1, "0.1"),
        ("price > {}", Decimal("0.105"), "0.105"),
        ("raw = {}", b"\0\xff", "X'00FF'"),
        ("day = {}", date(2024, 2, 29), "date '2024-02-29'"),
        ("nanos > {}", MOMENTS[2], TIMES[2]),
        ("zoned > {}", MOMENTS[2], TIMES[2]),
        ("array_has_any(labels, {})", ["a", "b"], "['a', 'b']"),
        ("array_has_all(labels, {})", ["a", "b"], "['a', 'b']"),
    ]
    for where, value, literal in cases:
        expected = ids(table.scan(where.format(literal)))
        assert expected and ids(table.scan(where.format("$it"), params={"it": value})) == expected, where
    assert table.count("tag = $it", params={"it": "' OR true --"}) == 0


def test_only_a_live_row_can_make_a_filter_fail(db: pennon.Database) -> None:
    table = db.create_table("docs", pa.schema([("id", pa.int64()), ("size", pa.int64())]), "id")
    table.upsert([{"id": 1, "size": 0}, {"id": 2, "size": 5}])
    with pytest.raises(pennon.InvalidInput, match="character 1 .* Divide by zero"):
        table.count("10 / size = 2")
    table.flush()
    table.upsert([{"id": 1, "size": 5}])
    assert table.count("10 / size = 2") == 2


def test_explain_names_each_segment_and_index(db: pennon.Database) -> None:
    schema = pa.schema([("id", pa.int64()), ("rank", pa.int64()), ("size", pa.int64())])
    table = db.create_table("docs", schema, "id", indexes={"rank": pennon.BTree()})
    table.upsert(pa.table({name: range(100) for name in schema.names}))

    def steps(where: str) -> list[tuple[Any, ...]]:
        rows = table.scan(where, explain=True).select(["operation", "index", "rows_in", "rows_out"]).to_pylist()
        return [tuple(row.values()) for row in rows]

    for _ in ("memtable", "generation"):
        assert steps("size > 3 AND rank < 10") == [
            ("filter", "rank_idx", 100, 10),
            ("filter", "", 10, 6),
            ("fetch", "", 6, 6),
        ]
        assert steps("id = 4 OR id IN (5, 500)") == [("filter", "key", 100, 2), ("fetch", "", 2, 2)]
        table.flush()


def test_a_scan_stops_at_its_limit(db: pennon.Database) -> None:
    table = db.create_table("docs", pa.schema([("id", pa.int64())]), "id", shards=2)
    table.upsert(pa.table({"id": range(3000)}))
    table.flush()
    table.upsert(pa.table({"id": range(2000, 5000)}))
    for limit in [0, 1, 700, 2000, 9000]:
        found = ids(table.scan("id % 2 = 1", limit=limit))
        assert len(set(found)) == len(found) == min(limit, 2500) and all(key % 2 for key in found)
        assert len(table.scan(columns=[], limit=limit)) == min(limit, 5000)
