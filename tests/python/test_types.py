"""Every key type and column type, through every layer, as Pennon and stock Lance read it."""

import datetime as dt
import random
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

import lance
import numpy as np
import pyarrow as pa
import pytest

import pennon
from harness import Node, Store

SEED = 1
WORDS = ["", "fox", "é", "\0", "日本語", "the quick brown fox " * 20]

INTEGERS = [pa.int8(), pa.int16(), pa.int32(), pa.int64(), pa.uint8(), pa.uint16(), pa.uint32(), pa.uint64()]
STRINGS = [pa.string(), pa.large_string(), pa.binary(), pa.large_binary()]
POINT = pa.struct([("x", pa.float64()), ("name", pa.string())])
REQUIRED = pa.struct([pa.field("x", pa.int32(), nullable=False), pa.field("name", pa.string(), nullable=False)])
COLUMNS = [
    *INTEGERS,
    *STRINGS,
    *[pa.null(), pa.bool_(), pa.float16(), pa.float32(), pa.float64(), pa.binary(5), pa.binary(300)],
    *[pa.date32(), pa.date64(), pa.time32("s"), pa.time32("ms"), pa.time64("us"), pa.time64("ns"), pa.duration("ms")],
    *[pa.timestamp("s"), pa.timestamp("us", "UTC"), pa.timestamp("ns", "+05:30")],
    *[pa.decimal128(38, 4), pa.decimal256(76, 0)],
    *[pa.list_(pa.float32(), 3), pa.list_(pa.float32(), 100), pa.list_(pa.float16(), 128), pa.list_(pa.bool_(), 9)],
    *[pa.list_(pa.list_(pa.int8(), 2), 3), pa.list_(pa.binary(4), 2), pa.list_(POINT, 2)],
    *[pa.list_(pa.int32()), pa.large_list(pa.string()), pa.list_(pa.list_(pa.binary())), pa.list_(pa.null())],
    *[pa.list_(pa.list_(pa.float32(), 64)), pa.list_(POINT), pa.list_(REQUIRED), pa.list_(pa.bool_())],
    *[POINT, REQUIRED, pa.struct([("point", POINT), ("tags", pa.list_(pa.string())), ("nothing", pa.null())])],
    *[pa.struct([("vector", pa.list_(pa.float32(), 64))]), pa.list_(pa.field("item", pa.int64(), nullable=False))],
    *[pa.map_(pa.string(), pa.int64()), pa.map_(pa.int32(), pa.list_(POINT)), pa.list_(pa.map_(pa.string(), POINT))],
]

Row = dict[str, Any]


def value(rng: random.Random, field: pa.Field, nulls: float) -> Any:
    """A random value, which is null with this probability at each level that allows it."""
    kind, types = field.type, pa.types
    if types.is_null(kind) or (field.nullable and rng.random() < nulls):
        return None
    if types.is_struct(kind):
        return {child.name: value(rng, child, nulls) for child in kind}
    if types.is_map(kind):
        keys = {value(rng, kind.key_field, 0) for _ in range(rng.randrange(4))}
        return [(key, value(rng, kind.item_field, nulls)) for key in sorted(keys)]
    if types.is_fixed_size_list(kind):
        # A vector is null as a whole or not at all.
        nulls = 0 if types.is_floating(kind.value_type) else nulls / kind.list_size
        return [value(rng, kind.value_field, nulls) for _ in range(kind.list_size)]
    if types.is_nested(kind):
        return [value(rng, kind.value_field, nulls) for _ in range(rng.randrange(4))]
    if types.is_boolean(kind):
        return rng.random() < 0.5
    if types.is_integer(kind):
        limits = np.iinfo(kind.to_pandas_dtype())
        return rng.choice([limits.min, limits.max, 0, *(rng.randint(limits.min, limits.max) for _ in range(9))])
    if types.is_floating(kind):
        return rng.choice([float("inf"), *(rng.randint(-999, 999) / 8 for _ in range(9))])
    if types.is_decimal(kind):
        return Decimal(f"{rng.randint(1 - 10**kind.precision, 10**kind.precision - 1)}e-{kind.scale}")
    if types.is_date(kind):
        return dt.date(1900, 1, 1) + dt.timedelta(rng.randrange(100_000))
    if types.is_temporal(kind):
        return rng.randrange(86_400) * 1000 if kind != pa.time32("s") else rng.randrange(86_400)
    if types.is_fixed_size_binary(kind):
        return rng.randbytes(kind.byte_width)
    text = "".join(rng.choices(WORDS, k=rng.randrange(5)))
    return text if kind in STRINGS[:2] else text.encode() + rng.randbytes(rng.randrange(2))


class Model:
    """A table on a node, and the rows that it should hold."""

    def __init__(self, node: Node, fields: list[pa.Field], key: list[str], **options: Any) -> None:
        print(f"seed {SEED}")
        self.node, self.key, self.rng = node, key, random.Random(SEED)
        # Rows are told apart by this number, which also sorts them.
        self.schema = pa.schema([*fields, pa.field("serial", pa.int64())])
        self.table = node.db.create_table("t", self.schema, key=key or None, **options)
        self.rows: dict[tuple[Any, ...], Row] = {}
        self.deleted: list[tuple[Any, ...]] = []
        self.written = 0

    def upsert(self, count: int, nulls: float = 0.2) -> None:
        """Writes rows, a third of them over earlier ones."""
        rows = []
        for _ in range(count):
            row = {field.name: value(self.rng, field, 0 if field.name in self.key else nulls) for field in self.schema}
            if self.key and self.rows and self.rng.random() < 1 / 3:
                row.update(zip(self.key, self.rng.choice(list(self.rows)), strict=True))
            row["serial"] = self.written = self.written + 1
            self.rows[tuple(row[name] for name in self.key or ["serial"])] = row
            rows.append(row)
        self.table.upsert(pa.Table.from_pylist(rows, self.schema))

    def delete(self, count: int) -> None:
        if self.key:
            keys = self.rng.sample(list(self.rows), min(count, len(self.rows) - 1))
            self.table.delete(keys)
            self.deleted += keys
            self.rows = {key: row for key, row in self.rows.items() if key not in keys}

    def assert_same(self, read: pa.Table, stage: str) -> None:
        expected = pa.Table.from_pylist(sorted(self.rows.values(), key=lambda row: row["serial"]), self.schema)
        order = np.argsort(read["serial"].to_numpy())
        for field in self.schema:
            assert read[field.name].type == field.type, stage
            values = read[field.name].to_pylist()
            assert [values[at] for at in order] == expected[field.name].to_pylist(), f"{field.type} {stage}"

    def check(self, stage: str) -> None:
        assert self.table.count() == len(self.rows), stage
        self.assert_same(self.table.scan(), f"scanned {stage}")
        if self.key:
            self.assert_same(self.table.get([*self.rows, *self.deleted]), f"by key {stage}")

    def check_stock(self, stage: str) -> None:
        stock = lance.dataset(self.node.store.table("t"))
        stock.validate()
        self.assert_same(stock.to_table(), f"by stock Lance {stage}")

    def every_layer(self) -> Iterator[str]:
        """Moves rows from the WAL to an optimised base table, and stops to name each stage."""
        self.upsert(1)
        self.upsert(120)
        self.delete(10)
        yield "in the memtable"
        self.node.restart()
        yield "after replay"
        self.table.flush()
        yield "in a generation"
        self.delete(5)
        self.table.flush()
        self.upsert(30, nulls=1)
        self.table.flush()
        self.upsert(60, nulls=0)
        yield "in several layers"
        self.table.compact()
        self.check_stock("after compact")
        yield "after compact"
        self.upsert(20)
        self.delete(10)
        self.table.optimize(older_than=0)
        self.check_stock("after optimize")
        self.node.restart()
        yield "after optimize"
        assert self.table.verify()["problems"] == []

    def check_every_layer(self) -> None:
        for stage in self.every_layer():
            self.check(stage)


@pytest.fixture
def node(start_node: Callable[..., Node]) -> Node:
    """Rows stay in their layer until a test moves them."""
    return start_node(env={"PENNON_MAINTENANCE": "off"})


@pytest.mark.parametrize("nullable", [True, False], ids=["nullable", "required"])
def test_every_column_type_survives_every_layer(node: Node, nullable: bool) -> None:
    fields = [pa.field(f"c{n}", kind, nullable or kind == pa.null()) for n, kind in enumerate(COLUMNS)]
    Model(node, [pa.field("id", pa.int64()), *fields], ["id"]).check_every_layer()


@pytest.mark.parametrize("kind", [*INTEGERS, pa.bool_(), *STRINGS], ids=str)
def test_every_key_type_finds_its_latest_row(node: Node, kind: pa.DataType) -> None:
    Model(node, [pa.field("text", pa.string()), pa.field("id", kind)], ["id"], shards=2).check_every_layer()


@pytest.mark.parametrize(
    "kinds",
    [(pa.string(), pa.int32()), (pa.binary(), pa.large_binary()), (pa.bool_(), pa.uint64(), pa.large_string())],
    ids=lambda kinds: "-".join(map(str, kinds)),
)
def test_a_composite_key_finds_its_latest_row(node: Node, kinds: tuple[pa.DataType, ...]) -> None:
    fields = [pa.field(f"k{n}", kind) for n, kind in enumerate(kinds)]
    Model(node, fields[::-1], [field.name for field in fields], shards=3).check_every_layer()


def test_a_table_with_no_key_keeps_every_row_and_is_searchable(node: Node) -> None:
    fields = [pa.field("text", pa.string()), pa.field("rank", pa.int8())]
    model = Model(node, fields, [], indexes={"rank": pennon.BTree(), "text": pennon.Text()})
    for stage in model.every_layer():
        model.check(stage)
        rows = model.rows.values()
        assert model.table.count("rank = 0") == sum(row["rank"] == 0 for row in rows), stage
        found = model.table.search(text="quick", limit=1000)["serial"].to_pylist()
        assert sorted(found) == [row["serial"] for row in rows if "quick" in (row["text"] or "")], stage


def test_stock_lance_compacts_a_table_whose_required_column_had_deletes(node: Node) -> None:
    model = Model(node, [pa.field("id", pa.int64()), pa.field("price", pa.int32(), nullable=False)], ["id"])
    for _ in range(2):
        model.upsert(50)
        model.delete(3)
        model.table.compact()
    lance.dataset(node.store.table("t")).optimize.compact_files()
    model.check_stock("after its own compaction")


def test_very_long_values_and_runs_of_nulls_survive_in_files_of_many_parts(
    start_node: Callable[..., Node], store: Store
) -> None:
    """Lance has layouts of their own for these, and a file over 5 MiB is uploaded in parts."""
    rng, gap = np.random.default_rng(SEED), [None] * 40_000
    vectors = rng.random((len(gap) + 3) * 64, np.float32)
    columns = {
        "id": range(len(gap) + 3),
        "vector": pa.FixedSizeListArray.from_arrays(vectors, 64, mask=pa.array(rng.random(len(gap) + 3) < 0.1)),
        "blob": [rng.bytes(3 << 20), *gap, b"", rng.bytes(9)],
        "flags": [[True], *gap, [None, True, False] * 30_000, []],
        "tags": [["a"], *[[]] * len(gap), [None] * 70_000, None],
        "same": ["x" * 100] * (len(gap) + 3),
    }
    rows = pa.table(columns)
    table = start_node(store=store).db.create_table("t", rows.schema, key="id")
    for half in rows.slice(0, 20_000), rows.slice(20_000):
        table.upsert(half)
        table.flush()
    assert table.optimize(older_than=0)["rows_rewritten"] == len(rows)
    some = [0, 777, len(rows) - 2, len(rows) - 1]
    assert table.get(some).to_pylist() == rows.take(some).to_pylist()
    assert table.scan().sort_by("id").columns == rows.columns
    assert lance.dataset(store.table("t"), storage_options=store.storage_options).to_table().columns == rows.columns
    report = table.verify()
    assert (report["problems"], report["rows_checked"]) == ([], len(rows))
    assert report["bytes_checked"] > 10 << 20


def test_a_delete_in_the_last_page_of_structs_that_begin_with_a_list(node: Node) -> None:
    """A delete is a row of nulls, so that page alone has a null struct."""
    count = 100_000
    lists = pa.ListArray.from_arrays(np.arange(count + 1) * 10, np.arange(count * 10))
    rows = pa.table({"id": range(count), "answers": pa.StructArray.from_arrays([lists], ["starts"])})
    table = node.db.create_table("t", rows.schema, key="id")
    table.upsert(rows)
    table.delete([0])
    for step in table.flush, table.compact, table.optimize:
        step()
        assert table.scan().sort_by("id").columns == rows.slice(1).columns
        assert table.get([1, count - 1]).to_pylist() == rows.take([1, count - 1]).to_pylist()
    assert lance.dataset(node.store.table("t")).to_table().columns == rows.slice(1).columns
