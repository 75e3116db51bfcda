"""The command line: loading Parquet, parsing text, and how soon a process answers."""

import json
import os
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq

import ours
import workloads
from command_line import Cli
from measure import Figures, Result, Run, Setup, against, at_most, p50_ms, seconds

ORDERS = 2_000_000
PASSAGES_WITH_VECTORS = 50_000
# The command line parses on no more.
THREADS = min(len(os.sched_getaffinity(0)), 8)


def measure_parquet(setup: Setup) -> Figures:
    workload, folder = setup.stream(), setup.new_folder()
    pq.write_table(workload.writes, folder / "rows.parquet")
    times: dict[str, list[float]] = {"arrow": [], "parquet": []}
    for source in ["arrow", "parquet", "parquet", "arrow"]:
        with ours.running(setup) as node:
            table = ours.create(node, workload)
            from_arrow = partial(table.upsert_stream, workload.batches())
            from_parquet = partial(Cli(node.address, folder).run, "upsert", "docs", "rows.parquet")
            times[source].append(seconds(from_arrow if source == "arrow" else from_parquet) + seconds(table.flush))
            assert table.count() == len(workload.live)
    return {source: setup.writes / min(taken) for source, taken in times.items()}


def parquet(run: Run) -> Iterator[Result]:
    rates = run.pennon(measure_parquet)
    yield against("`pennon upsert` from Parquet", rates["parquet"], "Arrow batches", rates["arrow"], "rows/s", "≥", 0.9)


def orders(setup: Setup) -> pa.Table:
    """Short cells of many types, where the passages have a few long ones."""
    count, random = setup.scaled(ORDERS), np.random.default_rng(7)
    return pa.table(
        {
            "id": workloads.key_names(np.arange(count)),
            "customer": random.integers(0, 10**7, count),
            "country": pa.array(["DE", "FR", "GB", "JP", "US"]).take(random.integers(0, 5, count)),
            "price": random.integers(1, 10**6, count) / 100,
            "weight": random.random(count),
            "paid": random.random(count) < 0.5,
            "placed": random.integers(16 * 10**8, 17 * 10**8, count).astype("datetime64[s]"),
        }
    )


SHAPES: dict[str, Callable[[Setup], pa.Table]] = {
    "orders": orders,
    # Five times over, to be about as large as the orders.
    "passages": lambda setup: pa.concat_tables([setup.stream().writes.drop_columns("vector")] * 5),
    "passages with vectors": lambda setup: setup.stream().writes[: setup.scaled(PASSAGES_WITH_VECTORS)],
}


def save(rows: pa.Table, path: Path) -> Callable[[], pa.Table]:
    """Returns pyarrow's reading of the file, which is told the types as Pennon is."""
    if path.suffix == ".csv":
        pyarrow.csv.write_csv(rows, path)
        types = pyarrow.csv.ConvertOptions(column_types=rows.schema)
        return partial(pyarrow.csv.read_csv, path, convert_options=types)
    with path.open("w") as file:
        for batch in rows.to_batches(1000):
            file.writelines(json.dumps(row, default=str) + "\n" for row in batch.to_pylist())
    # It has no lists of a fixed size in JSON.
    schema = pa.schema(f.with_type(pa.list_(pa.float32())) if f.name == "vector" else f for f in rows.schema)
    return partial(pyarrow.json.read_json, path, parse_options=pyarrow.json.ParseOptions(explicit_schema=schema))


def measure_parsing(setup: Setup, shape: str, extension: str) -> Figures:
    rows, path = SHAPES[shape](setup), setup.new_folder() / f"rows.{extension}"
    read = save(rows, path)
    pa.set_cpu_count(THREADS)
    assert len(read()) == len(rows)
    own, theirs = [], []
    with ours.running(setup) as node:
        node.db.create_table("docs", rows.schema, key="id")
        for _ in range(5):
            [checked] = Cli(node.address, path.parent).json("upsert", "docs", path.name, "--dry-run")
            assert checked["rows"] == len(rows)
            own.append(checked["seconds"])
            theirs.append(seconds(read))
    megabytes = path.stat().st_size / 1e6
    path.unlink()
    return {"pennon": megabytes / min(own), "pyarrow": megabytes / min(theirs)}


def parsing(run: Run) -> Iterator[Result]:
    # pyarrow reads no lists from CSV.
    for name, extension, shapes in [("CSV", "csv", ["orders", "passages"]), ("JSON Lines", "jsonl", SHAPES)]:
        for shape in shapes:
            rates = run.pennon(measure_parsing, shape, extension)
            measure = f"Parsing {shape} from {name}, on {THREADS} threads"
            yield against(measure, rates["pennon"], "pyarrow", rates["pyarrow"], "MB/s", "≥", 1)


def measure_get(setup: Setup) -> Figures:
    workload = workloads.standard(setup.passages, setup.writes // 10)
    with ours.running(setup) as node:
        table, cli = ours.create(node, workload), Cli(node.address, setup.new_folder())
        table.upsert_stream(workload.batches())
        table.compact()

        def get(key: str) -> None:
            assert key in cli.run("get", "docs", key)[0]

        return {"ms": p50_ms(get, workload.some_keys(), 50)}


def measure_start(setup: Setup) -> Figures:
    times = []
    for _ in range(9):
        started = time.perf_counter()
        with ours.running(setup) as node:
            assert node.db.list_tables() == []
            times.append(time.perf_counter() - started)
    return {"ms": 1000 * statistics.median(times)}


def processes(run: Run) -> Iterator[Result]:
    yield at_most("`pennon get` as a whole process, p50", run.pennon(measure_get)["ms"], 30, "ms")
    yield at_most("From `pennon serve` to its first answer, p50", run.pennon(measure_start)["ms"], 200, "ms")


PARTS = [parquet, parsing, processes]
