"""Stock Lance and its MemWAL, in this process, on the settings that suit them best. They do not fsync."""

import os
import shutil
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa

from measure import Figures, Setup, VectorTrial, p50_ms, seconds
from workloads import BATCH_ROWS, TOP, Workload

# Stock Lance is timed at the first of these `ef` that reaches the wanted recall.
EFFORTS = (20, 24, 32, 48, 64, 96, 128, 192, 256, 512, 1024)

_left_open = []


def indexed(
    rows: pa.Table, folder: Path, *, key_index: bool, positions: bool = False, metric: str = "cosine"
) -> lance.LanceDataset:
    table = lance.write_dataset(rows, folder / "docs.lance")
    table.create_index("vector", "IVF_HNSW_SQ", metric=metric, num_partitions=1, m=16, ef_construction=100)
    table.create_scalar_index("text", "INVERTED", with_position=positions)
    for column in ["rank", "id"] if key_index else ["rank"]:
        table.create_scalar_index(column, "BTREE")
    return table


def with_btrees(rows: pa.Table, uri: str | Path) -> lance.LanceDataset:
    table = lance.write_dataset(rows, uri)
    for column in ["id", "rank"]:
        table.create_scalar_index(column, "BTREE")
    return table


def upsert(table: lance.LanceDataset, rows: pa.Table) -> None:
    table.merge_insert("id").when_matched_update_all().when_not_matched_insert_all().execute(rows)


def vector_search(table: lance.LanceDataset, where: str | None = None, limit: int = TOP):
    def search(query: np.ndarray, ef: int) -> pa.Table:
        nearest = {"column": "vector", "q": query, "k": limit, "ef": max(ef, 2 * limit), "refine_factor": 2}
        return table.to_table(columns=["id", "_distance"], nearest=nearest, filter=where, prefilter=where is not None)

    return search


def text_search(table: lance.LanceDataset, limit: int = TOP):
    return lambda query: table.to_table(columns=["id", "_score"], full_text_query=query, limit=limit)


def hybrid_search(table: lance.LanceDataset, ef: int, limit: int = TOP):
    """pylance has no hybrid search, so its users fuse the ranks themselves."""
    nearest, matches = vector_search(table, limit=limit), text_search(table, limit)

    def search(vector: np.ndarray, words: str) -> list:
        scores = Counter()
        for ranking in [nearest(vector, ef), matches(words)]:
            scores.update({key: 1 / (60 + rank) for rank, key in enumerate(ranking["id"].to_pylist())})
        return scores.most_common(limit)

    return search


def reads(table: lance.LanceDataset, workload: Workload) -> Figures:
    return VectorTrial(workload).run(vector_search(table), EFFORTS) | {
        "text_ms": p50_ms(text_search(table), workload.text_queries()),
        "get_ms": p50_ms(lambda key: table.to_table(filter=f"id = '{key}'"), workload.some_keys()),
    }


def stock_lance(setup: Setup) -> Figures:
    """Reads of the stream's live rows, in one fragment and freshly indexed. The table is left at "uri"."""
    workload = setup.stream()
    table = indexed(workload.live, setup.new_folder(), key_index=True, metric=workload.metric)
    figures, search = reads(table, workload), vector_search(table)
    return figures | {"uri": table.uri, "curve": VectorTrial(workload).curve(lambda pair: search(*pair), EFFORTS)}


def _memwal_writer(table: lance.LanceDataset, shard: int = 0):
    # The default timer would add 100 ms to every batch.
    return table.mem_wal_writer(str(uuid.UUID(int=shard + 1)), max_wal_flush_interval_ms=1)


def _share(workload: Workload, shard: int, shards: int) -> list[pa.Table]:
    # Copies, since the memtable would charge a slice for all of the buffers that it shares.
    starts = range(0, len(workload.keys), BATCH_ROWS)
    owned = (start + np.flatnonzero(workload.keys[start : start + BATCH_ROWS] % shards == shard) for start in starts)
    return list(map(workload.writes.take, owned))


def memwal_ingest(setup: Setup) -> Figures:
    """On the way, leaves a table at "crashed" as a crash would, with the rows of `reopened_rows` in its WAL."""
    workload, crashed = setup.stream(), setup.new_folder() / "docs.lance"
    # Lance cannot index an empty table. The stream replaces all of these rows.
    table = indexed(workload.live.slice(0, 500), setup.new_folder(), key_index=False, metric=workload.metric)
    table.initialize_mem_wal()
    writer, batches = _memwal_writer(table), _share(workload, 0, 1)
    logged = setup.reopened_rows() // BATCH_ROWS
    took = seconds(lambda: list(map(writer.put, batches[:logged])))
    shutil.copytree(table.uri, crashed, copy_function=os.link)
    took += seconds(lambda: [*map(writer.put, batches[logged:]), writer.close()])
    return {"ingest": len(workload.keys) / took, "crashed": crashed}


def memwal_plain_ingest(setup: Setup) -> Figures:
    """With no index, in one shard or in two with a thread each, whichever is quicker."""
    workload = setup.stream()

    def took(shards: int) -> float:
        table = lance.write_dataset(workload.live.slice(0, 1), setup.new_folder() / "docs.lance")
        table.initialize_mem_wal()
        writers = [_memwal_writer(table, shard) for shard in range(shards)]
        shares = [_share(workload, shard, shards) for shard in range(shards)]
        os.sync()
        with ThreadPoolExecutor(shards) as pool:
            taken = seconds(lambda: [*pool.map(lambda it, rows: [*map(it.put, rows), it.close()], writers, shares)])
        shutil.rmtree(table.uri)
        return taken

    return {"ingest": len(workload.keys) / min(took(1), took(2))}


def memwal_reopen(_: Setup, crashed: Path) -> Figures:
    """Only until the writer is open, since pylance has no search of a memtable."""
    # The process ends with the writer neither closed nor dropped, either of which would flush.
    return {"seconds": seconds(lambda: _left_open.append(_memwal_writer(lance.dataset(crashed))))}
