"""The same operations through each client, and through stock Lance.

A method does beforehand what its user would have at hand, such as a file or a DataFrame, and returns the call to time.
A read's call returns how many rows it got. A client that does not offer an operation lacks the method.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import lance
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import peers
import wire
from command_line import Cli
from harness import Node
from pennon.v1 import pennon_pb2 as pb
from stock_clients import connect_lancedb
from workloads import cut

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

Call = Callable[[], object]
MESSAGE_ROWS = 20_000


def key_filter(rows: pa.Table) -> str:
    return f"id IN ({', '.join(map(repr, rows['id'].to_pylist()))})"


class Python:
    def __init__(self, node: Node, table: str) -> None:
        self._db, self._table = node.db, node.db.open_table(table)

    def nothing(self, _: pa.Table) -> Call:
        return self._db.list_tables

    def upsert(self, rows: pa.Table) -> Call:
        return lambda: self._table.upsert(rows)

    def patch(self, rows: pa.Table) -> Call:
        return lambda: self._table.patch(rows)

    def delete(self, keys: pa.Table) -> Call:
        return lambda: self._table.delete(keys)

    def delete_where(self, where: str) -> Call:
        return lambda: self._table.delete(where=where)

    def get(self, keys: pa.Table) -> Call:
        return lambda: len(self._table.get(keys))

    def scan(self, where: str) -> Call:
        return lambda: len(self._table.scan(where))

    def count(self, where: str) -> Call:
        return lambda: self._table.count(where)

    def search(self, limit: int, vector: np.ndarray | None = None, text: str | None = None) -> Call:
        return lambda: len(self._table.search(vector=vector, text=text, limit=limit, columns=["id"]))


class Grpc:
    """Plain `grpcio` with the generated messages, as a client in another language would be written."""

    def __init__(self, node: Node, table: str) -> None:
        self._channel, self._table = wire.channel(node), table

    def _method(self, shape: str, name: str, reply: type) -> Callable:
        encode = lambda request: request.SerializeToString()  # noqa: E731
        return getattr(self._channel, shape)(f"/pennon.v1.Pennon/{name}", encode, reply.FromString)

    def _write(self, change: str, rows: pa.Table) -> Call:
        def request(part: pa.Table) -> pb.WriteRequest:
            return pb.WriteRequest(table=self._table, **{change: wire.ipc(part)})

        if len(rows) <= MESSAGE_ROWS:
            return lambda: self._method("unary_unary", "Write", pb.WriteAck)(request(rows))
        stream = self._method("stream_stream", "WriteStream", pb.WriteAck)
        return lambda: list(stream(map(request, cut(rows, MESSAGE_ROWS))))

    def _read(self, name: str, request: object) -> int:
        chunks = self._method("unary_stream", name, pb.RowChunk)(request)
        return len(pa.ipc.open_stream(b"".join(chunk.arrow for chunk in chunks)).read_all())

    def nothing(self, _: pa.Table) -> Call:
        return lambda: self._method("unary_unary", "ListTables", pb.ListTablesResponse)(pb.ListTablesRequest())

    def upsert(self, rows: pa.Table) -> Call:
        return self._write("upsert", rows)

    def patch(self, rows: pa.Table) -> Call:
        return self._write("patch", rows)

    def delete(self, keys: pa.Table) -> Call:
        return self._write("delete", keys)

    def delete_where(self, where: str) -> Call:
        request = pb.WriteRequest(table=self._table, delete_where={"sql": where})
        return lambda: self._method("unary_unary", "Write", pb.WriteAck)(request)

    def get(self, keys: pa.Table) -> Call:
        return lambda: self._read("Get", pb.GetRequest(table=self._table, keys=wire.ipc(keys)))

    def scan(self, where: str) -> Call:
        return lambda: self._read("Scan", pb.ScanRequest(table=self._table, filter={"sql": where}))

    def count(self, where: str) -> Call:
        request = pb.CountRequest(table=self._table, filter={"sql": where})
        return lambda: self._method("unary_unary", "Count", pb.CountResponse)(request).rows

    def search(self, limit: int, vector: np.ndarray | None = None, text: str | None = None) -> Call:
        query = {"vector": None if vector is None else {"values": vector.tolist()}, "text": text and {"query": text}}
        request = {"table": self._table, "limit": limit, "columns": {"names": ["id"]}} | query
        return lambda: self._read("Search", pb.SearchRequest(**request))


class Rest:
    """Stock `lancedb`, which names keys in a filter."""

    def __init__(self, node: Node, table: str) -> None:
        self._db = connect_lancedb(node)
        self._table = self._db.open_table(table)

    def nothing(self, _: pa.Table) -> Call:
        return self._db.list_tables

    def upsert(self, rows: pa.Table) -> Call:
        return lambda: self._table.add(rows)

    def patch(self, rows: pa.Table) -> Call:
        return lambda: self._table.merge_insert("id").when_matched_update_all().execute(rows)

    def delete(self, keys: pa.Table) -> Call:
        return self.delete_where(key_filter(keys))

    def delete_where(self, where: str) -> Call:
        return lambda: self._table.delete(where)

    def get(self, keys: pa.Table) -> Call:
        return self.scan(key_filter(keys))

    def scan(self, where: str) -> Call:
        return lambda: len(self._table.search().where(where).to_arrow())

    def count(self, where: str) -> Call:
        return lambda: self._table.count_rows(where)

    def search(self, limit: int, vector: np.ndarray | None = None, text: str | None = None) -> Call:
        def query():
            if vector is None:
                return self._table.search(text, query_type="fts", fts_columns="text")
            if text is None:
                return self._table.search(vector, "vector")
            return self._table.search(None, "vector", "hybrid", fts_columns="text").vector(vector).text(text)

        return lambda: len(query().select(["id"]).limit(limit).to_arrow())


class CommandLine:
    """A whole process for each call. Rows go in from Parquet, and come out as JSON Lines or, from a scan, as Arrow."""

    def __init__(self, node: Node, table: str, folder: Path) -> None:
        self._cli, self._table = Cli(node.address, folder), table

    def _command(self, name: str, *arguments: str) -> Call:
        return lambda: self._cli.run("--json", name, self._table, *arguments)[0].count("\n")

    def _file(self, rows: pa.Table) -> str:
        pq.write_table(rows, path := self._cli.folder / "rows.parquet")
        return str(path)

    def nothing(self, _: pa.Table) -> Call:
        return lambda: self._cli.run("tables")

    def upsert(self, rows: pa.Table) -> Call:
        return self._command("upsert", self._file(rows))

    def patch(self, rows: pa.Table) -> Call:
        return self._command("patch", self._file(rows))

    def delete(self, keys: pa.Table) -> Call:
        return self._command("delete", "--from", self._file(keys))

    def delete_where(self, where: str) -> Call:
        return self._command("delete", "--where", where, "--yes")

    def get(self, keys: pa.Table) -> Call:
        return self._command("get", *keys["id"].to_pylist())

    def scan(self, where: str) -> Call:
        path = str(self._cli.folder / "rows.arrow")
        export = self._command("export", path, "--where", where, "--yes")
        return lambda: [export(), len(pa.ipc.open_file(pa.memory_map(path)).read_all())][1]

    def count(self, where: str) -> Call:
        return lambda: int(self._cli.run("count", self._table, "--where", where)[0])

    def search(self, limit: int, vector: np.ndarray | None = None, text: str | None = None) -> Call:
        query = [] if vector is None else ["--vector", json.dumps(vector.tolist())]
        return self._command("search", "--limit", str(limit), "--columns", "id", *query, *["--text", text] * bool(text))


class Spark:
    """A whole job for each call. Rows go in from Parquet."""

    def __init__(self, spark: "SparkSession", table: str, folder: Path) -> None:
        self._spark, self._table, self._folder = spark, table, folder

    def _frame(self, rows: pa.Table) -> "DataFrame":
        pq.write_table(rows, path := self._folder / "rows.parquet", row_group_size=MESSAGE_ROWS)
        return self._spark.read.parquet(str(path))

    def _write(self, mode: str, rows: pa.Table) -> Call:
        job = self._frame(rows).write.format("pennon").mode("append").option("mode", mode)
        return lambda: job.save(self._table)

    def _read(self, **options: object) -> Call:
        return lambda: self._spark.read.format("pennon").options(**options).load(self._table).count()

    def nothing(self, rows: pa.Table) -> Call:
        """Any connector in Python pays for passing the rows through a Python worker."""
        frame = self._frame(rows)
        return frame.mapInArrow(lambda batches: batches, frame.schema).write.format("noop").mode("append").save

    def upsert(self, rows: pa.Table) -> Call:
        return self._write("upsert", rows)

    def patch(self, rows: pa.Table) -> Call:
        return self._write("patch", rows)

    def delete(self, keys: pa.Table) -> Call:
        return self._write("delete", keys)

    def scan(self, where: str) -> Call:
        return self._read(where=where)

    def search(self, limit: int, vector: np.ndarray | None = None, text: str | None = None) -> Call:
        query = {} if vector is None else {"vector": json.dumps(vector.tolist())}
        return self._read(limit=limit, columns="id", **query, **{"text": text} if text else {})


class Stock:
    """pylance in this process. Its first write also builds its BTrees, and later ones leave them behind."""

    def __init__(self, uri: str | Path, ef: int = 0) -> None:
        self._uri, self._ef = uri, ef
        self._table = lance.dataset(uri) if Path(uri).exists() else None

    def _load(self, rows: pa.Table) -> None:
        self._table = peers.with_btrees(rows, self._uri)

    def upsert(self, rows: pa.Table) -> Call:
        if self._table is None:
            return lambda: self._load(rows)
        return lambda: peers.upsert(self._table, rows)

    def patch(self, rows: pa.Table) -> Call:
        return lambda: self._table.merge_insert("id").when_matched_update_all().execute(rows)

    def delete(self, keys: pa.Table) -> Call:
        return self.delete_where(key_filter(keys))

    def delete_where(self, where: str) -> Call:
        return lambda: self._table.delete(where)

    def get(self, keys: pa.Table) -> Call:
        return self.scan(key_filter(keys))

    def scan(self, where: str) -> Call:
        return lambda: len(self._table.to_table(filter=where))

    def count(self, where: str) -> Call:
        return lambda: self._table.count_rows(where)

    def search(self, limit: int, vector: np.ndarray | None = None, text: str | None = None) -> Call:
        if vector is None:
            return lambda: len(peers.text_search(self._table, limit)(text))
        if text is None:
            return lambda: len(peers.vector_search(self._table, limit=limit)(vector, self._ef))
        return lambda: len(peers.hybrid_search(self._table, self._ef, limit)(vector, text))
