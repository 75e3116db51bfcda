"""The Spark connector, on one real Spark."""

import datetime as dt
import os
import re
import signal
import time
from collections import Counter
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark import TaskContext
from pyspark.errors import StreamingQueryException
from pyspark.sql.datasource import CaseInsensitiveDict

import documents
import pennon
import spark_session
from documents import SCHEMA, rows, vector, word
from pennon.spark import _Source

pytestmark = pytest.mark.filterwarnings("ignore:PySpark does not yet fully support pandas")

COLUMNS = "id long, version int, text string, vector array<float>"


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    settings = {
        "spark.sql.execution.arrow.maxRecordsPerBatch": "100",
        # These jobs are over before Java's optimising compiler would pay for itself.
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
    }
    session = spark_session.start(tmp_path_factory.mktemp("spark"), **settings)
    yield session
    session.stop()


@pytest.fixture
def to(spark, node):
    """Points a reader or a writer at the node."""
    pennon.spark.register(spark, node.address)
    return lambda job, **options: job.format("pennon").options(**options)


def create(db, **options):
    return db.create_table("docs", SCHEMA, key="id", shards=2, indexes=documents.INDEXES, feed=3600, **options)


def unregistered(node, **options):
    """The source as Spark makes it, for what needs no Java."""
    source = _Source(CaseInsensitiveDict(options, table="docs", server=node.address))
    source.default = None
    return source


def feed(docs):
    batches = docs.changes(*docs.cursors(), columns=["id", "version"])
    return [(row["_change"], row["id"], row["version"]) for batch in batches for row in batch.rows.to_pylist()]


def test_a_job_upserts_patches_and_deletes(spark, to, db):
    docs = create(db)
    frame = spark.createDataFrame(rows(range(300)).to_pylist(), COLUMNS)
    to(frame.write).mode("append").save("docs")
    documents.assert_holds(docs, dict.fromkeys(range(300), 0))
    to(spark.range(290, 310).selectExpr("id", "7 AS version").write, mode="patch").mode("append").save("docs")
    to(frame.filter("id < 289").write, mode="delete", table="docs").mode("append").save()
    assert docs.scan().sort_by("id").to_pylist() == [
        documents.row(key) | {"version": 7 * (key >= 290)} for key in range(289, 300)
    ]


def test_a_retried_task_that_meets_other_rows_in_another_order_loses_and_repeats_none(spark, to, node):
    docs, address, everything = create(node.db), node.address, rows(range(3000))
    plain = everything.set_column(3, "vector", everything["vector"].cast(pa.list_(pa.float32())))

    def attempt(_):
        if TaskContext.get().attemptNumber() > 0:
            yield from plain.take(list(reversed(range(3000)))).to_batches(70)
            return
        yield from plain.slice(0, 2000).to_batches(100)
        while not pennon.connect(address).open_table("docs").count():
            time.sleep(0.05)
        raise RuntimeError("a planned failure")

    to(spark.range(1, numPartitions=1).mapInArrow(attempt, COLUMNS).write).mode("append").save("docs")
    changes = feed(docs)
    assert sorted(changes) == [("insert", key, 0) for key in range(3000)]
    assert changes[0][1] < 2000, "the first attempt wrote nothing"


def test_a_retried_task_repeats_no_row_that_holds_a_blob(node):
    schema = pa.schema([("id", pa.int64()), ("version", pa.int32()), pennon.blob_field("file")])
    docs = node.db.create_table("docs", schema, key="id", feed=3600)
    files, job = pa.table({"id": [1, 2], "file": [b"one", b"two"]}), unregistered(node).writer(None, False)
    for attempt in [files[:1], files.take([1, 0])]:
        job.write(iter(attempt.to_batches()))
    assert feed(docs) == [("insert", 1, None), ("insert", 2, None)]


def test_a_stream_is_exact_through_a_killed_node_and_restarts_with_other_partitions(spark, to, node, tmp_path):
    docs, pid = create(node.db, sequence="version"), node.process.pid
    source, checkpoint = tmp_path / "source", tmp_path / "checkpoint"
    source.mkdir()

    def arrives(number):
        """Each key comes in two versions, which overlap the keys of the file before."""
        keys = range(500 * number, 500 * number + 1000)
        pq.write_table(pa.concat_tables([rows(keys, 2 * number), rows(keys, 2 * number + 1)]), source / str(number))

    def start(partitions, through=None):
        stream = spark.readStream.schema(COLUMNS).parquet(str(source))
        # A key's two versions are in two partitions.
        stream = stream.repartitionById(partitions, (stream.id + stream.version).cast("int"))
        stream = stream.mapInArrow(through, COLUMNS) if through else stream
        return to(stream.writeStream, checkpointLocation=checkpoint).trigger(availableNow=True).start("docs")

    address, killed = node.address, tmp_path / "killed"

    def kills_the_node_and_fails(batches):
        """One partition is written as the node dies. The other never is, and fails the job."""
        if TaskContext.get().partitionId() == 0:
            yield from batches
            return
        if not killed.exists():
            while not pennon.connect(address).open_table("docs").count("version >= 2"):
                time.sleep(0.02)
            killed.touch()
            os.kill(pid, signal.SIGKILL)
        raise RuntimeError("a planned failure")

    arrives(0)
    start(2).awaitTermination()
    arrives(1)
    query = start(2, kills_the_node_and_fails)
    node.process.wait()
    node.start()
    with pytest.raises(StreamingQueryException, match="planned"):
        query.awaitTermination()
    arrives(2)
    start(3).awaitTermination()
    # As if the driver had died between a micro-batch's writes and its commit.
    before = feed(docs)
    for commit in checkpoint.glob("commits/*2*"):
        commit.unlink()
    replay = start(1)
    replay.awaitTermination()
    assert replay.lastProgress.numInputRows >= 2000

    documents.assert_holds(docs, {key: 2 * min(key // 500, 2) + 1 for key in range(2000)})
    assert feed(docs) == before
    assert set(Counter(change[1:] for change in before).values()) == {1}


def test_a_table_and_a_search_are_read(spark, to, db):
    docs = documents.create(db)
    docs.upsert(rows(range(50)))
    frame = to(spark.read).load("docs")
    assert frame.filter("id = 7").toArrow().to_pylist() == [documents.row(7)]
    # Spark would give the second query the first one's filter, had that been pushed down.
    assert frame.count() == 50
    some = to(spark.read, where="id < $end", params='{"end": 3}', columns="id, text").load("docs")
    assert sorted(some.collect()) == [(key, documents.row(key)["text"]) for key in range(3)]
    found = to(spark.read, text=word(9), vector=str(vector(9).tolist()), limit=4, columns="id").load("docs")
    expected = docs.search(text=word(9), vector=vector(9), limit=4, columns="id")
    assert [row.asDict() for row in found.collect()] == expected.to_pylist()


def test_types_that_spark_lacks_are_read_and_written_back(spark, to, db):
    when = dt.datetime(2020, 1, 2, 3, 4, 5)
    columns = {
        "id": (pa.uint64(), 2**64 - 1),
        "small": (pa.uint8(), 255),
        "half": (pa.list_(pa.float16(), 2), [0.5, 2.0]),
        "zoned": (pa.timestamp("s", "Europe/Paris"), when.replace(tzinfo=dt.timezone.utc)),
        "local": (pa.timestamp("ns"), when),
        "price": (pa.decimal128(6, 2), Decimal("1.50")),
        "hash": (pa.binary(2), b"ab"),
        "place": (pa.struct({"n": pa.uint32(), "tags": pa.large_list(pa.large_string())}), {"n": 1, "tags": ["a"]}),
    }
    schema = pa.schema({name: kind for name, (kind, _) in columns.items()})
    source, copy = (db.create_table(name, schema, key="id") for name in ["source", "copy"])
    source.upsert([{name: value for name, (_, value) in columns.items()}, {"id": 1}])
    to(to(spark.read).load("source").write).mode("append").save("copy")
    assert copy.scan().sort_by("id") == source.scan().sort_by("id")


def test_the_feed_is_a_stream_that_starts_from_a_snapshot_and_resumes(spark, to, db, tmp_path):
    docs = create(db)

    def catch_up():
        changes = to(spark.readStream, changes="snapshot", columns="id, version").load("docs")
        job = changes.writeStream.option("checkpointLocation", str(tmp_path / "checkpoint")).trigger(availableNow=True)
        job.start(str(tmp_path / "out"), format="parquet").awaitTermination()
        seen = pq.read_table(tmp_path / "out").sort_by("_order").to_pylist()
        return sorted(((row["id"], row["_change"], row["version"]) for row in seen), key=lambda change: change[0])

    docs.upsert(rows([1, 2]))
    docs.upsert(rows([2], 1))
    assert catch_up() == [(1, "insert", 0), (2, "insert", 1)]
    docs.write_stream([pennon.Upsert(rows([1, 3], 2)), pennon.Delete([1])])
    assert catch_up() == [(1, "insert", 0), (1, "update", 2), (1, "delete", None), (2, "insert", 1), (3, "insert", 2)]


@pytest.mark.parametrize(("start", "expected"), [("earliest", [1, 2, 3]), ("cursor", [2, 3]), ("latest", [3])])
def test_a_stream_starts_where_it_first_did_though_its_first_micro_batch_is_repeated(node, start, expected):
    docs = create(node.db)
    docs.upsert(rows([1]))
    source = unregistered(node, changes=docs.cursors().latest if start == "cursor" else start)
    docs.upsert(rows([2]))
    first = source.streamReader(source.schema()).latestOffset({}, None)
    docs.reshard(docs.shards + 1)
    docs.upsert(rows([3]))

    reader = source.streamReader(source.schema())
    parts = reader.partitions(reader.initialOffset(), first) + reader.partitions(
        first, reader.latestOffset(first, None)
    )
    assert sorted(key for part in parts for batch in reader.read(part) for key in documents.ids(batch)) == expected


def test_a_key_reaches_the_node_and_stays_out_of_plans(spark, start_node):
    key = "hunter2-hunter2-hunter2"
    node = start_node(env={"PENNON_KEYS": key})
    docs = documents.create(pennon.connect(node.address, api_key=key))
    pennon.spark.register(spark, node.address, api_key=key)
    spark.range(3).write.format("pennon").mode("append").save("docs")
    frame = spark.read.format("pennon").options(server=node.address, token=key).load("docs")
    assert frame.count() == docs.count() == 3
    assert key not in frame._jdf.queryExecution().toString()
    with pytest.raises(Exception, match="Denied"):
        spark.read.format("pennon").option("server", node.address).load("docs")


def test_the_manual_s_examples_run(spark, node, tmp_path, monkeypatch):
    """They are here, and not with the other pages', to share this Spark."""
    monkeypatch.setenv("PENNON_SERVER", node.address)
    manual = (Path(__file__).parents[2] / "docs/spark.md").read_text()
    manual = manual.replace("checkpoints/", f"{tmp_path}/").replace('.start("notes")', '.start("notes"); query.stop()')
    names = {}
    for example in re.findall(r"```python no-run\n(.*?)```", manual, re.DOTALL):
        exec(example, names)

    notes, events = node.db.open_table("notes"), spark.sql("VALUES (-1L, 'new'), (2L, NULL) AS events(id, text)")
    names["apply"](events, 5)
    assert notes.get([-1, 2])["text"].to_pylist() == ["new"]
    notes.upsert([{"id": 2, "text": "later"}])
    names["apply"](events, 5)
    assert notes.get([-1, 2])["text"].to_pylist() == ["new", "later"]


@pytest.mark.parametrize(
    ("options", "use", "named"),
    [
        ({"skip_unchaged": "text"}, lambda source: source.writer(None, False), "skip_unchaged.*skip_unchanged"),
        ({"mode": "delete", "if_absent": "true"}, lambda source: source.writer(None, False), "if_absent"),
        ({"mode": "merge"}, lambda source: source.streamWriter(None, False), "upsert, patch, delete"),
        ({"round": "a"}, lambda source: source.writer(None, False), "round_number"),
        ({}, lambda source: source.writer(None, True), "append"),
        ({"text": "fox", "limit": "ten"}, _Source.schema, "limit"),
        ({"limit": "10"}, _Source.schema, "limit"),
    ],
)
def test_a_bad_option_is_named(node, options, use, named):
    with pytest.raises(pennon.InvalidInput, match=named):
        use(unregistered(node, **options))
