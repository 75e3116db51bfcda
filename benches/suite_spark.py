"""Structured Streaming into an indexed table, with Spark and the node on the same cores."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

import ours
import workloads
from measure import Figures, Result, Run, Setup, seconds, show

TABLE_ROWS = 1_000_000
FILE_ROWS = 25_000
FILES_AT_ONCE = 2
TARGET = 10_000


def measure_streaming(setup: Setup) -> Figures:
    import pennon.spark
    import spark_session

    stored, workload = workloads.blended(setup.passages, setup.scaled(TABLE_ROWS)), setup.stream()
    source = setup.new_folder()

    def arrives(rows: pa.Table, name: str) -> None:
        for start in range(0, len(rows), FILE_ROWS):
            pq.write_table(rows.slice(start, FILE_ROWS), source / f"{name}-{start:09}", use_dictionary=False)

    with ours.running(setup) as node, spark_session.start(setup.new_folder()) as spark:
        pennon.spark.register(spark, node.address)
        table = ours.create(node, stored)
        table.upsert_stream(stored.batches())
        # A stream runs for days, so Java's and Python's start-up is left out.
        arrives(workload.unseen.add_column(0, "id", pa.array(map(str, range(len(workload.unseen))))), "warm-up")
        files = spark.readStream.schema(spark.read.parquet(str(source)).schema)
        stream = files.option("maxFilesPerTrigger", FILES_AT_ONCE).parquet(str(source))
        job = stream.writeStream.format("pennon").options(checkpointLocation=setup.new_folder())
        job.trigger(availableNow=True).start("docs").awaitTermination()
        table.compact()
        ours.wait_until_idle(node)

        arrives(workload.writes, "stream")
        taken = seconds(lambda: [job.start("docs").awaitTermination(), table.flush()])
        assert len(table.get(workload.live["id"], "id")) == len(workload.live)
        return {"ingest": setup.writes / taken, "stored": len(stored.live)}


def streaming(run: Run) -> Iterator[Result]:
    figures = run.pennon(measure_streaming)
    measure = f"Structured Streaming into an indexed table of {figures['stored']:,} rows, until `flush()` returns"
    yield Result(measure, show(figures["ingest"], "rows/s"), "", f"≥ {TARGET:,} rows/s", figures["ingest"] >= TARGET)


PARTS = [streaming]
