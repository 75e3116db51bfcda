"""Stock Lance reads what Pennon writes: its WAL, its generations and its base table."""

import re
from pathlib import Path

import lance
import numpy as np
import pytest
from lance.mem_wal import LsmScanner, ShardSnapshot
from lance.query import PhraseQuery

import documents
from documents import ids, rows, vector, word

EXPECTED = {key: int(key < 100) for key in range(600) if not 80 <= key < 120}


@pytest.fixture
def node(start_node):
    """A node that leaves its WAL and generations where they are."""
    return start_node(env={"PENNON_MAINTENANCE": "off"})


def write(docs, between=lambda: None):
    docs.upsert(rows(range(600)))
    between()
    docs.upsert(rows(range(100), 1))
    docs.delete(range(80, 120))


def shard_folders(folder: Path) -> list[Path]:
    return sorted(folder.glob("docs.lance/*_mem_wal/*-*"))


def generations(shard: Path) -> dict[int, Path]:
    return dict(sorted((int(path.name.rsplit("_", 1)[1]), path) for path in shard.glob("*_gen_*")))


def read_all_layers(folder: Path, but=()) -> dict[int, int]:
    """Takes over each shard with the stock writer, which replays the WAL and flushes it when closed."""
    table = lance.dataset(folder / "docs.lance")
    snapshots = []
    for shard in shard_folders(folder):
        if shard.name in but:
            continue
        table.mem_wal_writer(shard.name).close()
        snapshot = ShardSnapshot(shard.name)
        for number, path in generations(shard).items():
            snapshot = snapshot.with_sstable(number, path.name)
        snapshots.append(snapshot)
    return documents.versions(LsmScanner.from_snapshots(table, snapshots).to_table())


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("flushed", [False, True], ids=["wal", "wal over a generation"])
def test_stock_lance_replays_the_wal_and_pennon_takes_it_back(node, folder, shards, flushed):
    docs = documents.create(node.db, shards)
    write(docs, docs.flush if flushed else lambda: None)
    node.kill()
    assert len(shard_folders(folder)) == shards
    assert read_all_layers(folder) == EXPECTED
    node.start()
    documents.assert_holds(docs, EXPECTED)


def answer(table, uses, **query):
    """The rows of a query whose plan has the node `uses`, and no step for rows outside the index."""
    scanner = table.scanner(**query)
    plan = scanner.explain_plan()
    assert uses in plan
    assert not re.search("Flat(Match|Phrase)|UnionExec", plan), plan
    return scanner.to_table()


def assert_indexes_answer(table):
    keys = np.array(list(EXPECTED))
    vectors = np.array([vector(key, version) for key, version in EXPECTED.items()])
    hits = 0
    for query in map(vector, range(1000, 1030)):
        nearest = {"column": "vector", "q": query, "k": 10, "ef": 200, "refine_factor": 3}
        exact = keys[np.argsort(-vectors @ query / np.linalg.norm(vectors, axis=1))[:10]]
        hits += len(set(exact) & set(ids(answer(table, "ANNSubIndex", nearest=nearest))))
    assert hits >= 0.95 * 300

    words = f"{word(5, 1)} {word(6, 0)} {word(90, 1)} {word(110, 0)} {word(500, 0)}"
    assert sorted(ids(answer(table, "MatchQuery", full_text_query=words))) == [5, 500]
    assert ids(answer(table, "PhraseQuery", full_text_query=PhraseQuery(f"fox {word(7, 1)}", "text"))) == [7]
    assert sorted(ids(answer(table, "ScalarIndexQuery", filter="version = 1"))) == list(range(80))


def test_stock_lance_opens_a_generation_and_answers_from_its_three_indexes(node, folder):
    docs = documents.create(node.db)
    write(docs)
    docs.flush()
    node.kill()
    (shard,) = shard_folders(folder)
    (path,) = generations(shard).values()
    generation = lance.dataset(path)
    generation.validate()
    assert documents.versions(generation.to_table(filter="NOT _tombstone")) == EXPECTED
    assert sorted(ids(generation.to_table(filter="_tombstone"))) == list(range(80, 120))
    assert_indexes_answer(generation)


def test_stock_lance_alone_reads_the_table_after_compact(start_node, store):
    docs = documents.create(start_node(store=store).db, shards=2)
    write(docs, docs.compact)
    docs.compact()
    table = lance.dataset(store.table("docs"), storage_options=store.storage_options)
    table.validate()
    assert documents.versions(table.to_table()) == EXPECTED
    assert_indexes_answer(table)
