"""Backfills, changes of schema under a stream of writes, and a blob that is larger than the node's memory."""

import os
import threading
import time
import zlib
from collections.abc import Iterator

import lance
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import ours
import pennon
from measure import Figures, Result, Run, Setup, against, at_most, p50_ms, seconds, show

MIB = 1 << 20
BLOB_BYTES = 1 << 30
BATCH_ROWS = 1000


def second_embeddings(rows: pa.Table, order: np.ndarray) -> list[pa.Table]:
    values = rows.select(["id", "vector"]).rename_columns(["id", "second"]).take(order)
    return [values.slice(at, BATCH_ROWS) for at in range(0, len(values), BATCH_ROWS)]


def measure_backfill(setup: Setup, shuffled: bool, memory: str | None) -> Figures:
    rows = setup.stream().live
    with ours.running(setup, *(["--memory", memory] if memory else [])) as node:
        table = node.db.create_table("docs", rows.schema, key="id")
        table.upsert(rows)
        table.optimize(older_than=0)
        table.add_columns({"second": rows["vector"].type})
        scanned = pc.index_in(table.scan(columns=["id"])["id"], rows["id"]).to_numpy()
        batches = second_embeddings(rows, np.random.default_rng(0).permutation(scanned) if shuffled else scanned)
        column_bytes = len(rows) * rows["vector"].type.list_size * 4
        before, started = ours.process_figure(node, "io", "wchar"), time.perf_counter()
        report = table.backfill("second", batches)
        taken = time.perf_counter() - started
        written = ours.process_figure(node, "io", "wchar") - before
        assert report["filled"] == len(rows) and table.count("second IS NULL") == 0
        return {"seconds": taken, "store": report["bytes_written"] / column_bytes, "all": written / column_bytes}


def measure_stock_backfill(setup: Setup) -> Figures:
    rows = setup.stream().live
    dataset = lance.write_dataset(rows, setup.new_folder() / "docs.lance")
    values = pa.concat_tables(second_embeddings(rows, np.random.default_rng(0).permutation(len(rows))))
    return {"seconds": seconds(lambda: [dataset.merge(values, "id"), os.sync()])}


def backfill(run: Run) -> Iterator[Result]:
    for order, shuffled, memory in [
        ("keys shuffled", True, None),
        ("keys as scanned, `--memory 512MiB`", False, "512MiB"),
        ("keys shuffled, `--memory 512MiB`", True, "512MiB"),
    ]:
        figures = run.pennon(measure_backfill, shuffled, memory)
        yield at_most(f"Bytes written to the store per byte backfilled, {order}", figures["store"], 1.5)
        yield at_most(f"The same with temporary files, {order}", figures["all"], 1.5)
    taken, stock = run.pennon(measure_backfill, True, None)["seconds"], run.peer(measure_stock_backfill)["seconds"]
    yield against("Backfilling an embedding, keys shuffled", taken, "stock `merge`", stock, "s", "≤", 0.5)


def measure_change(setup: Setup) -> Figures:
    """The longest that a writer of 10,000 rows a second and a reader wait while columns come and go."""
    workload, waits, is_over = setup.stream(), {"write": [], "read": []}, threading.Event()
    with ours.running(setup) as node:
        table, batches = ours.create(node, workload), workload.batches()
        admin, half = node.db.open_table("docs"), len(batches) // 2
        table.upsert_stream(batches[:half])
        ours.wait_until_idle(node)

        def repeat(kind: str, call, arguments, every: float) -> None:
            for argument in arguments:
                waits[kind].append(seconds(lambda argument=argument: call(argument)))
                if is_over.wait(max(0, every - waits[kind][-1])):
                    return

        users = [
            threading.Thread(target=repeat, args=["write", table.upsert, batches[half:], len(batches[0]) / 10_000]),
            threading.Thread(target=repeat, args=["read", table.get, workload.some_keys() * 1000, 0.002]),
        ]
        for user in users:
            user.start()
        figures = {
            "Adding a column of nulls": seconds(lambda: admin.add_columns({"a": pa.int64()})),
            "Adding a computed column": seconds(lambda: admin.add_columns({"b": "length(text)"})),
            "Dropping both": seconds(lambda: admin.drop_columns(["a", "b"])),
        }
        is_over.set()
        for user in users:
            user.join()
        return figures | {f"The longest {kind} meanwhile": max(times) for kind, times in waits.items()}


def change(run: Run) -> Iterator[Result]:
    for measure, taken in run.pennon(measure_change).items():
        yield Result(f"{measure}, under 10,000 writes a second", show(1000 * taken, "ms"))


def measure_blob(setup: Setup) -> Figures:
    path, size, block = setup.new_folder() / "blob", setup.scaled(BLOB_BYTES), np.random.default_rng(0).bytes(MIB)
    with path.open("wb") as file:
        sent = 0
        for start in range(0, size, MIB):
            chunk = (start.to_bytes(8, "little") + block)[: min(MIB, size - start)]
            sent = zlib.crc32(chunk, sent)
            file.write(chunk)
    os.sync()
    with ours.running(setup, "--memory", "512MiB") as node:
        table = node.db.create_table("files", pa.schema([("id", pa.int64()), pennon.blob_field("file")]), key="id")
        figures = {"in": size / MIB / seconds(lambda: table.upsert([{"id": 1, "file": table.upload_blob(path)}]))}
        table.optimize(older_than=0)
        blob, received, started = table.get(1)["file"][0].as_py(), 0, time.perf_counter()
        for chunk in table.blob_chunks(blob):
            received = zlib.crc32(chunk, received)
        figures["out"] = size / MIB / (time.perf_counter() - started)
        assert received == sent
        offsets = np.random.default_rng(1).integers(size - 4096, size=300).tolist()
        figures["range_ms"] = p50_ms(lambda offset: table.read_blob(blob, offset, 4096), offsets)
        return figures | {"peak_mib": ours.peak_mib(node), "mib": size / MIB}


def blob(run: Run) -> Iterator[Result]:
    figures = run.pennon(measure_blob)
    measure = f"Peak resident memory for a blob of {figures['mib']:,.0f} MiB in and out, `--memory 512MiB`"
    yield at_most(measure, figures["peak_mib"], 512, "MiB")
    yield Result("The blob in, until it is durable", show(figures["in"], "MiB/s"))
    yield Result("The blob out", show(figures["out"], "MiB/s"))
    yield Result("A range of 4 KiB of it, p50", show(figures["range_ms"], "ms"))


PARTS = [backfill, change, blob]
