"""What the Python client adds when rows come as a DataFrame or as dicts, and not as Arrow."""

import time
from collections.abc import Callable, Iterator

import pyarrow as pa

import ours
from measure import Figures, Result, Run, Setup, against, seconds
from pennon._rows import Encoder

# As Python floats, a row's vector takes 12 KB.
DICT_ROWS = 20_000


def measure_ingest(setup: Setup, from_data_frame: bool) -> Figures:
    workload = setup.stream()
    rows = workload.writes.to_pandas() if from_data_frame else workload.batches()
    with ours.running(setup) as node:
        table = ours.create(node, workload)
        write = table.upsert if from_data_frame else table.upsert_stream
        ingest = setup.writes / seconds(lambda: [write(rows), table.flush()])
        assert table.count() == len(workload.live)
    return {"ingest": ingest}


def data_frame(run: Run) -> Iterator[Result]:
    frame, arrow = (run.pennon(measure_ingest, from_data_frame)["ingest"] for from_data_frame in (True, False))
    yield against("Ingest of one DataFrame, until `flush()` returns", frame, "Arrow batches", arrow, "rows/s", "≥", 0.9)


def cpu_seconds(call: Callable[[], object]) -> float:
    started = time.process_time()
    call()
    return time.process_time() - started


def measure_parsing(setup: Setup, with_vectors: bool) -> Figures:
    rows = setup.stream().writes.slice(0, DICT_ROWS)
    rows = rows if with_vectors else rows.drop_columns("vector")
    dicts, encoder = rows.to_pylist(), Encoder(rows.schema, ["id"])
    parsers = {"ours": lambda: encoder.table(dicts), "pyarrow": lambda: pa.Table.from_pylist(dicts, rows.schema)}
    assert parsers["ours"]().columns == parsers["pyarrow"]().columns
    turns = [{name: cpu_seconds(parse) for name, parse in parsers.items()} for _ in range(7)]
    return {name: len(dicts) / min(turn[name] for turn in turns) for name in parsers}


def dicts(run: Run) -> Iterator[Result]:
    for kind, with_vectors in {"with": True, "without": False}.items():
        rates = run.pennon(measure_parsing, with_vectors)
        measure = f"Parsing a list of dicts {kind} vectors, on one thread"
        yield against(measure, rates["ours"], "pyarrow", rates["pyarrow"], "rows/s", "≥", 1)


PARTS = [data_frame, dicts]
