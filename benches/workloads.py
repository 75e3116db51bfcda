"""What is written and asked in each benchmark, and the exact answers. All of it follows from fixed seeds."""

import gzip
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

STREAM_WRITES = 200_000
QUERY_PASSAGES = 1000
BATCH_ROWS = 1000
TOP = 10
KEY = pa.field("id", pa.string(), nullable=False, metadata={"lance-schema:unenforced-primary-key": "true"})
FASHION = Path("/usr/share/datasets/fashion-mnist")
WORDNET = Path("/usr/share/wordnet")


def key_names(numbers: np.ndarray) -> pa.Array:
    return pc.binary_join_element_wise("doc-", pc.utf8_lpad(pa.array(numbers).cast(pa.string()), 8, "0"), "")


def keyed(numbers: Sequence[int] | np.ndarray) -> pa.Table:
    return pa.table({"id": key_names(np.asarray(numbers))})


def key_number(name: str) -> int:
    return int(name.removeprefix("doc-"))


def vector_column(vectors: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(vectors.reshape(-1), vectors.shape[1])


def vectors_of(rows: pa.Table) -> np.ndarray:
    column = rows["vector"]
    whole = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return whole.flatten().to_numpy().reshape(len(rows), -1)


def cut(rows: pa.Table, size: int = BATCH_ROWS) -> list[pa.Table]:
    return [rows.slice(start, size) for start in range(0, len(rows), size)]


def last_of_each(keys: np.ndarray) -> np.ndarray:
    """The position of each key's last occurrence, ascending."""
    return np.sort(len(keys) - 1 - np.unique(keys[::-1], return_index=True)[1])


@dataclass
class Workload:
    keys: np.ndarray
    """The key's number for each write."""
    values: pa.Table
    """The other columns of each write."""
    unseen: pa.Table
    """Rows that are never written, to make queries from."""
    metric: str = "cosine"

    @cached_property
    def writes(self) -> pa.Table:
        return self.values.add_column(0, KEY, key_names(self.keys))

    @cached_property
    def live(self) -> pa.Table:
        return self.writes.take(last_of_each(self.keys))

    def batches(self) -> list[pa.Table]:
        return cut(self.writes)

    def vector_queries(self) -> list[np.ndarray]:
        return list(vectors_of(self.unseen).astype(np.float32))

    def text_queries(self) -> list[str]:
        """Three words from the middle of each unseen passage, be they rare or common."""
        queries = []
        for passage in self.unseen["text"].to_pylist():
            words = [word for word in passage.lower().split() if word.isalpha()]
            queries.append(" ".join(words[len(words) // 2 :][:3]) or "the")
        return queries

    def phrases(self) -> list[str]:
        """Two longer words that stand side by side in a written passage."""
        found = []
        for passage in self.live["text"][:2000].to_pylist():
            words = passage.lower().split()
            pairs = [pair for pair in zip(words, words[1:], strict=False) if all(w.isalpha() and w[3:] for w in pair)]
            found += [" ".join(pair) for pair in pairs[len(pairs) // 2 :][:1]]
        return found

    def some_keys(self) -> list[str]:
        return key_names(np.random.default_rng(3).choice(np.unique(self.keys), 1000)).to_pylist()


class Nearest:
    """The exact nearest rows to some queries, among the live rows that `passes` allows."""

    def __init__(self, workload: Workload, queries: list[np.ndarray], passes: np.ndarray | None = None) -> None:
        rows = last_of_each(workload.keys)
        rows = rows if passes is None else rows[passes[rows]]
        self.expected = min(TOP, len(rows))
        self._row_of = dict(zip(workload.keys[rows].tolist(), rows.tolist(), strict=True))
        self._vectors, self._metric, self._queries = vectors_of(workload.values), workload.metric, np.array(queries)
        best = np.empty((len(queries), 0), int)
        for part in np.array_split(rows, 1 + len(rows) // 50_000):
            distances = self._distances(self._queries, part, np.float32)
            kept = min(TOP, len(part))
            best = np.hstack([best, part[np.argpartition(distances, kept - 1)[:, :kept]]]) if kept else best
        self._limits = [
            self._exact(at, candidates)[: self.expected].max(initial=-np.inf) for at, candidates in enumerate(best)
        ]

    def _distances(self, queries: np.ndarray, rows: np.ndarray, precision: type) -> np.ndarray:
        """Numbers that are in the same order as the distances from each query."""
        vectors = self._vectors[rows].astype(precision, copy=False)
        products = queries.astype(precision) @ vectors.T
        squares = np.einsum("ij,ij->i", vectors, vectors)
        if self._metric == "l2":
            return squares - 2 * products
        return -products / np.sqrt(squares) if self._metric == "cosine" else -products

    def _exact(self, query: int, rows: np.ndarray) -> np.ndarray:
        return np.sort(self._distances(self._queries[query][None], rows, np.float64)[0])

    def recall(self, found: list[pa.Table]) -> float:
        """The share of the nearest rows that was found. A row as near as the last of them counts."""
        hits = 0
        for query, (table, limit) in enumerate(zip(found, self._limits, strict=True)):
            numbers = set(map(key_number, table["id"][:TOP].to_pylist())) & self._row_of.keys()
            rows = np.array([self._row_of[number] for number in numbers], int)
            hits += int(np.sum(self._exact(query, rows) <= limit + 1e-6))
        return hits / (self.expected * len(found)) if self.expected else 1.0


def _passages(path: Path) -> tuple[pa.Table, pa.Table]:
    """Those that may be written, and those that are kept for queries."""
    rows = pa.ipc.open_file(pa.memory_map(str(path))).read_all().drop_columns("id")
    return rows.slice(0, len(rows) - QUERY_PASSAGES), rows.slice(len(rows) - QUERY_PASSAGES)


def _stream_keys(writes: int, rewritten: float = 0.2) -> np.ndarray:
    """That share of the writes has the key of an earlier one."""
    random, keys = np.random.default_rng(2), np.arange(writes)
    for rewrite in np.flatnonzero(random.random(writes) < rewritten):
        keys[rewrite] = keys[random.integers(0, rewrite or 1)]
    return keys


def standard(path: Path, writes: int, rewritten: float = 0.2) -> Workload:
    """The standard stream: passages in order, a fifth of them under the key of an earlier write."""
    passages, unseen = _passages(path)
    return Workload(_stream_keys(writes, rewritten), passages.take(np.arange(writes)), unseen)


def fashion(_: Path, writes: int) -> Workload:
    """Fashion-MNIST's 60,000 training images by L2, each beside an unrelated gloss of WordNet. Keys are as above."""

    def images(name: str) -> np.ndarray:
        pixels = gzip.decompress((FASHION / f"{name}-images-idx3-ubyte.gz").read_bytes())
        return np.frombuffer(pixels, np.uint8, offset=16).reshape(-1, 28 * 28)

    written, random = images("train")[:writes], np.random.default_rng(7)
    vectors = np.vstack([written, images("t10k")[:QUERY_PASSAGES]]).astype(np.float32)
    lines = (line for path in sorted(WORDNET.glob("data.*")) for line in path.read_text().splitlines())
    glosses = [line.partition(" | ")[2].strip() for line in lines if " | " in line]
    columns = {"source": [f"source-{number:03}" for number in random.integers(0, 1000, len(vectors))]}
    columns["rank"] = random.integers(0, 10_000, len(vectors))
    columns["text"] = [glosses[at] for at in random.permutation(len(glosses))[: len(vectors)]]
    rows = pa.table(columns | {"vector": vector_column(vectors)})
    return Workload(_stream_keys(len(written)), rows[: len(written)], rows[len(written) :], "l2")


def _blends(passages: pa.Table, count: int, random: np.random.Generator) -> pa.Table:
    """Random passages, each with a unit vector that lies between its own and another's."""
    own, other = random.integers(0, len(passages), (2, count))
    shares = random.uniform(0.25, 0.75, (count, 1)).astype(np.float32)
    originals = vectors_of(passages)
    vectors = np.empty((count, originals.shape[1]), np.float32)
    for start in range(0, count, BATCH_ROWS):
        part = slice(start, start + BATCH_ROWS)
        blend = shares[part] * originals[own[part]] + (1 - shares[part]) * originals[other[part]]
        vectors[part] = blend / np.sqrt(np.einsum("ij,ij->i", blend, blend))[:, None]
    return passages.drop_columns("vector").take(own).append_column("vector", vector_column(vectors))


def blended(path: Path, writes: int) -> Workload:
    """A stream of any length, in which exactly a quarter of the writes replace an earlier key."""
    passages, unseen = _passages(path)
    random = np.random.default_rng(4)
    is_new = np.ones(writes, bool)
    is_new[1 + random.choice(writes - 1, writes // 4, replace=False)] = False
    keys_so_far = np.cumsum(is_new)
    keys = np.where(is_new, keys_so_far - 1, random.integers(0, keys_so_far))
    return Workload(keys, _blends(passages, writes, random), unseen)


def rewrites(path: Path, workload: Workload, count: int) -> pa.Table:
    """New rows for `count` of the workload's keys."""
    random = np.random.default_rng(5)
    keys = random.choice(np.unique(workload.keys), count, replace=False)
    return _blends(_passages(path)[0], count, random).add_column(0, KEY, key_names(keys))


def _vectors_only(written: np.ndarray, queries: np.ndarray, metric: str) -> Workload:
    values, unseen = (pa.table({"vector": vector_column(vectors)}) for vectors in (written, queries))
    return Workload(np.arange(len(written)), values, unseen, metric)


def unequal_lengths(path: Path, writes: int) -> Workload:
    """The passages' vectors by dot product, stretched to log-normal lengths: nine in ten lie between 0.44 and 2.3."""
    passages, unseen = _passages(path)
    lengths = np.random.default_rng(6).lognormal(0, 0.5, (writes, 1)).astype(np.float32)
    return _vectors_only(vectors_of(passages)[:writes] * lengths, vectors_of(unseen), "dot")


def wide_halves(path: Path, writes: int) -> Workload:
    """Four passages' vectors joined into one, as float16."""
    passages, unseen = _passages(path)
    written, queries = vectors_of(passages)[: writes // 4 * 4], vectors_of(unseen)
    return _vectors_only(*(v.reshape(len(v) // 4, -1).astype(np.float16) for v in (written, queries)), "cosine")


def _replaced(rows: pa.Table, column: str, values: pa.Array) -> pa.Table:
    return rows.set_column(rows.schema.get_field_index(column), column, values)


def wide_vectors(path: Path, writes: int) -> Workload:
    """The standard stream with its vectors turned into 1,536 dimensions, which keeps the distances between them."""
    stream = standard(path, writes)
    rotation = np.linalg.qr(np.random.default_rng(8).normal(size=(1536, 384)))[0].T.astype(np.float32)
    wide = (_replaced(it, "vector", vector_column(vectors_of(it) @ rotation)) for it in (stream.values, stream.unseen))
    return Workload(stream.keys, *wide)


def long_documents(path: Path, writes: int) -> Workload:
    """The standard stream with 50 random passages in each row."""
    stream, texts = standard(path, writes), _passages(path)[0]["text"]
    parts = [texts.take(picks) for picks in np.random.default_rng(9).integers(0, len(texts), (50, writes))]
    return Workload(
        stream.keys, _replaced(stream.values, "text", pc.binary_join_element_wise(*parts, " ")), stream.unseen
    )


def many_columns(path: Path, writes: int) -> Workload:
    """The standard stream with integers, floats and short strings that make 200 columns."""
    stream, random = standard(path, writes), np.random.default_rng(10)
    values, types = stream.values, [pa.int64(), pa.float64(), pa.string()]
    for number in range(200 - len(stream.writes.schema)):
        values = values.append_column(f"c{number}", pa.array(random.integers(0, 10**6, writes)).cast(types[number % 3]))
    return Workload(stream.keys, values, stream.unseen)


def hot_key(path: Path, writes: int) -> Workload:
    """The standard stream with every other write under one key."""
    stream = standard(path, writes)
    return Workload(np.where(np.arange(writes) % 2, stream.keys, 0), stream.values, stream.unseen)


def ranked(path: Path, count: int) -> pa.Table:
    """Random passages without their vectors, under shuffled keys. `rank` numbers the rows."""
    passages, random = _passages(path)[0].drop_columns("vector"), np.random.default_rng(11)
    rows = _replaced(passages.take(random.integers(0, len(passages), count)), "rank", pa.array(np.arange(count)))
    return rows.add_column(0, KEY, key_names(random.permutation(count)))


def rank_filter(rows: pa.Table) -> str:
    """Passes exactly this slice of `ranked` rows."""
    return f"rank >= {rows['rank'][0]} AND rank <= {rows['rank'][-1]}"
