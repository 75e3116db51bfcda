"""Text search gives the rows and scores that stock Lance gives on a fresh table of just the live rows."""

import random
import time
from collections.abc import Callable, Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

import lance
import pyarrow as pa
import pytest
from lance.query import FullTextOperator, FullTextQuery, MatchQuery, MultiMatchQuery, PhraseQuery

import pennon
from harness import Node

SEED = 11
WORDS = ["the", "red", "fox", "of", "Foxes", "running", "runs", "café", "cafe", "Straße"] + [
    f"w{n}" for n in range(500)
]
ZIPF = list(accumulate(1 / rank for rank in range(1, len(WORDS) + 1)))
COLUMNS = ["title", "body", "tags"]
SCHEMA = pa.schema({"id": pa.int64(), "title": pa.string(), "body": pa.large_string(), "tags": pa.list_(pa.string())})
NO_MAINTENANCE = {"PENNON_MAINTENANCE": "off"}


class Corpus:
    """Random rows, and the last one written of each key."""

    def __init__(self) -> None:
        print("seed", SEED)
        self.random = random.Random(SEED)
        self.live: dict[int, dict[str, Any]] = {}

    def words(self, least: int, most: int) -> str:
        return " ".join(self.random.choices(WORDS, cum_weights=ZIPF, k=self.random.randint(least, most)))

    def rows(self, keys: list[int]) -> pa.Table:
        def or_null(value: object) -> object:
            return value if self.random.random() < 0.9 else None

        for key in keys:
            tags = [or_null(self.words(0, 2)) for _ in range(self.random.randint(0, 3))]
            values = [self.words(0, 5), self.words(0, 40), tags]
            self.live[key] = {"id": key} | dict(zip(COLUMNS, map(or_null, values), strict=True))
        return pa.Table.from_pylist([self.live[key] for key in keys], SCHEMA)

    def churn(self, table: pennon.Table) -> None:
        for _ in range(3):
            table.upsert(self.rows(self.random.sample(range(900), 150)))
        gone = self.random.sample(sorted(self.live), 40)
        table.delete(gone)
        for key in gone:
            del self.live[key]

    def in_stock_lance(self, options: dict[str, Any], uri: object = "memory://", **build: Any) -> lance.LanceDataset:
        rows = pa.Table.from_pylist(list(self.live.values()), SCHEMA)
        dataset = lance.write_dataset(rows, str(uri), max_rows_per_file=len(rows) // 3 + 1)
        for column in COLUMNS:
            dataset.create_scalar_index(column, "INVERTED", **options, **build)
        return dataset

    def queries(self, phrases: bool) -> Iterator[tuple[dict[str, Any], FullTextQuery]]:
        """Pennon's arguments, and the same query for Lance."""
        every = FullTextOperator.AND
        for column in COLUMNS * 2:
            words, phrase = f"fox {self.words(0, 2)}", f"red {self.words(1, 2)}"
            loose, quoted = MatchQuery(words, column), PhraseQuery(phrase, column)
            ours: dict[str, Any] = {"text_columns": column}
            yield ours | {"text": words}, loose
            yield ours | {"text": words, "all_words": True}, MatchQuery(words, column, operator=every)
            yield {"text": words}, MultiMatchQuery(words, COLUMNS)
            yield {"text": words, "all_words": True}, MultiMatchQuery(words, COLUMNS, operator=every)
            if phrases:
                both = f'{words} "{phrase}"'
                yield ours | {"text": f'"{phrase}"'}, quoted
                yield ours | {"text": both}, loose | quoted
                yield ours | {"text": both, "all_words": True}, MatchQuery(words, column, operator=every) & quoted

    def check(self, table: pennon.Table, stock: lance.LanceDataset, phrases: bool = True) -> None:
        matches = 0
        for arguments, query in self.queries(phrases):
            expected = scores(stock.to_table(["id", "_score"], full_text_query=query, limit=100_000))
            found = table.search(**arguments, columns=["id"], limit=100_000)
            assert scores(found) == pytest.approx(expected, rel=1e-3), arguments
            assert table.search(**arguments, columns=["id"], limit=5, offset=2) == found.slice(2, 5), arguments
            matches += len(found)
        assert matches > 100


def scores(found: pa.Table) -> dict[int, float]:
    by_key = dict(zip(found["id"].to_pylist(), found["_score"].to_pylist(), strict=True))
    assert len(by_key) == len(found)
    return by_key


@pytest.mark.parametrize(
    "options",
    [
        {"with_position": True},
        {"with_position": True, "base_tokenizer": "whitespace", "stem": False, "custom_stop_words": ["w1", "of"]},
        {"with_position": False, "base_tokenizer": "ngram", "min_ngram_length": 2},
    ],
    ids=["default", "whitespace", "ngram"],
)
def test_every_layer_and_shard_scores_as_one_stock_table(
    start_node: Callable[..., Node], folder: Path, options: dict[str, Any]
) -> None:
    node, corpus, phrases = start_node(env=NO_MAINTENANCE), Corpus(), options["with_position"]
    table = node.db.create_table("docs", SCHEMA, "id", 3, dict.fromkeys(COLUMNS, pennon.Text(**options)))
    for move_down in [table.compact, table.compact, table.flush, node.restart]:
        corpus.churn(table)
        move_down()
    corpus.churn(table)
    stock = corpus.in_stock_lance(options)
    corpus.check(table, stock, phrases)

    # Stock Lance counts deleted rows until they are rewritten, so only its matches agree before that.
    table.compact()
    merged = lance.dataset(folder / "docs.lance")
    for _, query in corpus.queries(phrases):
        ours, theirs = (t.to_table(["id", "_score"], full_text_query=query, limit=100_000) for t in (merged, stock))
        assert scores(ours).keys() == scores(theirs).keys()
    table.optimize()
    corpus.check(table, stock, phrases)
    corpus.check(table, lance.dataset(folder / "docs.lance"), phrases)


def test_stock_lance_answers_from_the_index_of_a_generation(start_node: Callable[..., Node], folder: Path) -> None:
    node, corpus = start_node(env=NO_MAINTENANCE), Corpus()
    table = node.db.create_table("docs", SCHEMA, "id", indexes=dict.fromkeys(COLUMNS, pennon.Text()))
    corpus.churn(table)
    table.flush()
    [generation] = map(lance.dataset, folder.glob("docs.lance/_mem_wal/*/*_gen_1"))
    assert "Flat" not in generation.scanner(full_text_query=MatchQuery("fox", "body")).explain_plan()
    corpus.check(table, generation)


@pytest.mark.parametrize("with_position", [True, False])
def test_an_adopted_index_is_searched_and_kept_up(node: Node, folder: Path, with_position: bool) -> None:
    corpus, uri = Corpus(), folder / "docs.lance"
    corpus.rows(list(range(900)))
    corpus.in_stock_lance({"with_position": with_position}, uri)
    dataset = lance.write_dataset(corpus.rows(list(range(900, 1200))), uri, mode="append")
    dataset.optimize.optimize_indices()
    table = node.db.open_table("docs", key="id")
    steps = table.search(text="fox", text_columns="body", explain=True)
    assert {step["index"] for step in steps.to_pylist() if step["operation"] == "text search"} == {"body_idx"}

    corpus.churn(table)
    table.compact()
    lance.write_dataset(corpus.rows(list(range(1200, 1300))), uri, mode="append")
    while table.count() < len(corpus.live):
        time.sleep(0.05)
    corpus.check(table, corpus.in_stock_lance({"with_position": True}))
    table.optimize()
    corpus.check(table, lance.dataset(uri), with_position)


def test_a_stock_index_of_many_partitions_is_one_corpus(db: pennon.Database, folder: Path) -> None:
    corpus, uri = Corpus(), folder / "docs.lance"
    corpus.rows(list(range(3000)))
    for key, row in corpus.live.items():
        row["body"] = f"{row['body']} " + " ".join(f"only{key}x{n}" for n in range(5))
    stock = corpus.in_stock_lance({"with_position": True}, uri, memory_limit=1, num_workers=2)
    assert any(len(list(index.glob("part_*_docs.lance"))) > 2 for index in uri.glob("_indices/*"))
    corpus.check(db.open_table("docs", key="id"), stock)


def test_a_filter_narrows_the_rows_but_not_the_statistics(db: pennon.Database) -> None:
    table = db.create_table("docs", SCHEMA, "id", 2, {"body": pennon.Text()})
    Corpus().churn(table)
    everything = scores(table.search(text="red w7", limit=1000))
    expected = sorted((score for key, score in everything.items() if key < 100), reverse=True)[:10]
    assert table.search(text="red w7", where="id < 100")["_score"].to_pylist() == expected
    assert len(expected) == 10


def test_bad_text_requests_name_their_cause(db: pennon.Database) -> None:
    with pytest.raises(pennon.InvalidInput, match="'id'.*strings"):
        db.create_table("docs", SCHEMA, "id", indexes={"id": pennon.Text()})
    with pytest.raises(pennon.InvalidInput, match="no tokenizer 'jieba/default'"):
        db.create_table("docs", SCHEMA, "id", indexes={"body": pennon.Text(base_tokenizer="jieba/default")})
    with pytest.raises(pennon.InvalidInput, match="no text index"):
        db.create_table("plain", SCHEMA, "id").search(text="fox")
    table = db.create_table("docs", SCHEMA, "id", indexes={"body": pennon.Text()})
    with pytest.raises(pennon.InvalidInput, match="'title' has no text index"):
        table.search(text="fox", text_columns="title")
    with pytest.raises(pennon.TooLarge, match="16384"):
        table.search(text="fox " * 100_000)
    assert table.search(text="").num_rows == 0
