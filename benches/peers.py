"""The peers, each in process, on the settings that suit it best. Stock Lance and its MemWAL do not fsync."""

import uuid
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa
import qdrant_edge as qdrant

import workloads
from measure import Figures, Setup, VectorTrial, p50_ms, seconds
from workloads import TOP, Workload

# Stock Lance is timed at the first of these `ef` that reaches the wanted recall.
EFFORTS = (20, 24, 32, 48, 64, 96, 128, 192, 256, 512, 1024)

_SHARD = str(uuid.UUID(int=1))
_left_open = []


def indexed(rows: pa.Table, folder: Path, *, key_index: bool, positions: bool = False) -> lance.LanceDataset:
    table = lance.write_dataset(rows, folder / "docs.lance")
    table.create_index("vector", "IVF_HNSW_SQ", metric="cosine", num_partitions=1, m=16, ef_construction=100)
    table.create_scalar_index("text", "INVERTED", with_position=positions)
    for column in ["rank", "id"] if key_index else ["rank"]:
        table.create_scalar_index(column, "BTREE")
    return table


def vector_search(table: lance.LanceDataset, where: str | None = None):
    def search(query: np.ndarray, ef: int) -> pa.Table:
        nearest = {"column": "vector", "q": query, "k": TOP, "ef": ef, "refine_factor": 2}
        return table.to_table(columns=["id", "_distance"], nearest=nearest, filter=where, prefilter=where is not None)

    return search


def text_search(table: lance.LanceDataset):
    return lambda query: table.to_table(columns=["id", "_score"], full_text_query=query, limit=TOP)


def reads(table: lance.LanceDataset, workload: Workload) -> Figures:
    return VectorTrial(workload).run(vector_search(table), EFFORTS) | {
        "text_ms": p50_ms(text_search(table), workload.text_queries()),
        "get_ms": p50_ms(lambda key: table.to_table(filter=f"id = '{key}'"), workload.some_keys()),
    }


def stock_lance(setup: Setup) -> Figures:
    """Reads of the standard stream's live rows, in one fragment and freshly indexed. The table is left at "uri"."""
    workload = setup.standard()
    table = indexed(workload.live, setup.new_folder(), key_index=True)
    return reads(table, workload) | {"uri": table.uri}


def _memwal_writer(table: lance.LanceDataset):
    # The default timer would add 100 ms to every batch.
    return table.mem_wal_writer(_SHARD, max_wal_flush_interval_ms=1)


def _memwal_table(setup: Setup, workload: Workload) -> tuple[lance.LanceDataset, list[pa.Table]]:
    # Lance cannot index an empty table. The stream replaces all of these rows.
    table = indexed(workload.live.slice(0, 500), setup.new_folder(), key_index=False)
    table.initialize_mem_wal()
    # Copies, since the memtable would charge a slice for all of the buffers that it shares.
    return table, [batch.take(np.arange(len(batch))) for batch in workload.batches()]


def memwal_ingest(setup: Setup) -> Figures:
    table, batches = _memwal_table(setup, setup.standard())
    writer = _memwal_writer(table)
    return {"ingest": setup.writes / seconds(lambda: [*map(writer.put, batches), writer.close()])}


def memwal_crashed(setup: Setup, writes: int) -> Figures:
    """Leaves a table at "uri" with that many rows in its WAL."""
    table, batches = _memwal_table(setup, workloads.standard(setup.passages, writes))
    writer = _memwal_writer(table)
    # The process ends with the writer neither closed nor dropped.
    _left_open.append(writer)
    for batch in batches:
        writer.put(batch)
    return {"uri": table.uri}


def memwal_reopen(_: Setup, uri: str) -> Figures:
    """Only until the writer is open, since pylance has no search of a memtable."""
    return {"seconds": seconds(lambda: _left_open.append(_memwal_writer(lance.dataset(uri))))}


def qdrant_ingest(setup: Setup) -> Figures:
    """Qdrant's engine takes every write, then builds its graph once, on 8-bit codes."""
    workload = setup.standard()
    shard = qdrant.EdgeShard.create(
        str(setup.new_folder()),
        qdrant.EdgeConfig(
            vectors=qdrant.EdgeVectorParams(workload.writes["vector"].type.list_size, qdrant.Distance.Cosine),
            hnsw_config=qdrant.HnswIndexConfig(m=16, ef_construct=100, full_scan_threshold=1000, payload_m=0),
            quantization_config=qdrant.ScalarQuantizationConfig(qdrant.ScalarType.Int8, always_ram=True),
        ),
    )
    for column, kind in {"text": qdrant.PayloadSchemaType.Text, "rank": qdrant.PayloadSchemaType.Integer}.items():
        shard.update(qdrant.UpdateOperation.create_field_index(column, kind))

    def upsert(batch: pa.Table):
        numbers = map(workloads.key_number, batch["id"].to_pylist())
        payloads = batch.drop_columns("vector").to_pylist()
        points = map(qdrant.Point, numbers, workloads.vectors_of(batch).tolist(), payloads)
        return qdrant.UpdateOperation.upsert_points(list(points))

    updates = [upsert(batch) for batch in workload.batches()]
    took = seconds(lambda: [*map(shard.update, updates), shard.optimize(), shard.flush()])
    shard.close()
    return {"ingest": setup.writes / took}
