"""The calls on one table."""

from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import Any, Literal, overload

import pyarrow as pa

from . import _indexes, _ipc, _messages
from ._connection import Connection, Progress
from ._errors import InvalidInput
from ._messages import Names, build
from ._reader import ScanReader
from ._rows import Encoder, Keys, Rows, each_batch
from ._stream import Acknowledged, UpsertStream
from .v1 import pennon_pb2 as pb

Params = Mapping[str, Any]

# A node slows a writer that outruns it, so a write is given long enough to sit out a merge.
WRITE_TIMEOUT = 120.0


class Table:
    """A table on a node. Threads may share it. Every `timeout` is in seconds, and None is no limit."""

    def __init__(self, connection: Connection, info: pb.TableInfo) -> None:
        self.name: str = info.table
        self.schema: pa.Schema = pa.ipc.open_stream(info.schema).schema
        self.key: list[str] = list(info.key)
        self.shards: int = info.shards
        self.shard_by: str | None = info.shard_by or None
        self.indexes = [(index.column, _indexes.from_message(index)) for index in info.indexes]
        self._connection = connection
        self._encoder = Encoder(self.schema, self.key)

    def __repr__(self) -> str:
        return f"<pennon.Table {self.name!r} at {self._connection.address}>"

    def upsert(self, rows: Rows, *, timeout: float | None = WRITE_TIMEOUT) -> int:
        """Writes whole rows, and returns their number once they are durable and searchable.

        This is one request of at most 256 MiB, atomic in each shard. Where a key repeats, the later row wins.
        """
        arrow = _ipc.write(self._encoder.table(rows))
        return self._connection.write(self.name, pb.WriteRequest.UPSERT_FIELD_NUMBER, arrow, timeout)

    def upsert_stream(
        self,
        batches: Iterable[Rows] | Rows,
        *,
        progress: Callable[[Acknowledged], object] | None = None,
        timeout: float | None = WRITE_TIMEOUT,
    ) -> Acknowledged:
        """Writes batches in order without waiting between them, and returns once all are acknowledged.

        A batch over 8 MiB goes in parts, each atomic by itself. `progress` hears of each acknowledgement, on
        another thread. `timeout` bounds the wait for the next one, not the whole stream. A `pennon.Error` says how
        far the stream got in `acknowledged`. An error from `batches` is raised as itself, once the batches before
        it are acknowledged.
        """
        tables = map(self._encoder.table, each_batch(batches))
        return UpsertStream(self._connection, self.name, progress, timeout).run(tables)

    def delete(self, keys: Keys, *, timeout: float | None = WRITE_TIMEOUT) -> None:
        """Deletes the rows of these keys. A missing key is no error."""
        self._connection.write(self.name, pb.WriteRequest.DELETE_FIELD_NUMBER, self._encoder.keys(keys), timeout)

    def get(self, keys: Keys, columns: Names | None = None, *, timeout: float | None = None) -> pa.Table:
        """The rows of these keys, in the order asked. Missing keys are left out."""
        request = pb.GetRequest(table=self.name, keys=self._encoder.keys(keys), columns=_messages.columns(columns))
        return self._read("Get", request, False, timeout)

    def scan(
        self,
        where: str | None = None,
        columns: Names | None = None,
        limit: int | None = None,
        *,
        params: Params | None = None,
        explain: bool = False,
        timeout: float | None = None,
    ) -> pa.Table:
        """The matching rows, in no particular order. `$name` in `where` stands for `params["name"]`.

        With `explain`, this runs the read and returns the steps that it took in place of its rows.
        """
        return self._read("Scan", self._scan_request(where, columns, limit, params, explain), explain, timeout)

    def scan_batches(
        self,
        where: str | None = None,
        columns: Names | None = None,
        limit: int | None = None,
        *,
        params: Params | None = None,
        timeout: float | None = None,
    ) -> pa.RecordBatchReader:
        """Like `scan`, but streamed from one snapshot in bounded memory. Closing the reader cancels the scan."""
        request = self._scan_request(where, columns, limit, params, False).SerializeToString()
        return ScanReader(self._connection, self._connection.stream("Scan", iter([request]), timeout))

    @overload
    def count(
        self,
        where: str | None = None,
        *,
        params: Params | None = None,
        explain: Literal[False] = False,
        timeout: float | None = None,
    ) -> int: ...

    @overload
    def count(
        self,
        where: str | None = None,
        *,
        params: Params | None = None,
        explain: Literal[True],
        timeout: float | None = None,
    ) -> pa.Table: ...

    def count(
        self,
        where: str | None = None,
        *,
        params: Params | None = None,
        explain: bool = False,
        timeout: float | None = None,
    ) -> int | pa.Table:
        """The number of matching rows. The arguments are as for `scan`."""
        request = build(pb.CountRequest, table=self.name, filter=_messages.predicate(where, params), explain=explain)
        reply = self._connection.call("Count", request, timeout)
        return _messages.steps(reply.steps) if explain else reply.rows

    def search(
        self,
        *,
        vector: Any = None,
        text: str | None = None,
        where: str | None = None,
        params: Params | None = None,
        limit: int = 10,
        offset: int = 0,
        columns: Names | None = None,
        vector_column: str | None = None,
        metric: str | None = None,
        ef: int | None = None,
        exact: bool = False,
        min_distance: float | None = None,
        max_distance: float | None = None,
        text_columns: Names | None = None,
        all_words: bool = False,
        explain: bool = False,
        timeout: float | None = None,
    ) -> pa.Table:
        """The best rows first, with `_distance` (vector), `_score` (text) or `_relevance_score` (both).

        `where` is applied before ranking. It, `params` and `explain` are as for `scan`.

        For `vector`: `ef` is how many candidates the graph search keeps, `exact` compares with every row instead,
        and rows are kept if `min_distance <= _distance < max_distance`. `vector_column` is needed only if there
        are several, and `metric` only if the column has no index.

        For `text`: words in double quotes are a phrase, `all_words` asks for every word instead of any, and
        `text_columns` defaults to all those with a text index.
        """
        nearest = words = None
        if vector is not None:
            nearest = _messages.vector_query(
                vector,
                column=vector_column,
                metric=metric,
                ef=ef,
                exact=exact,
                min_distance=min_distance,
                max_distance=max_distance,
            )
        elif exact or (vector_column, metric, ef, min_distance, max_distance) != (None,) * 5:
            raise InvalidInput("vector_column, metric, ef, exact and the distance range need a vector")
        if text is not None:
            words = build(pb.TextQuery, query=text, columns=_messages.names(text_columns), all_words=all_words)
        elif all_words or text_columns is not None:
            raise InvalidInput("text_columns and all_words need a text")
        request = build(
            pb.SearchRequest,
            table=self.name,
            vector=nearest,
            text=words,
            filter=_messages.predicate(where, params),
            columns=_messages.columns(columns),
            limit=limit,
            offset=offset,
            explain=explain,
        )
        return self._read("Search", request, explain, timeout)

    def flush(self, *, progress: Progress | None = None, timeout: float | None = None) -> dict[str, Any]:
        """Writes the memtables out as generations.

        Like the other jobs, it calls `progress(stage, report)` as it goes, returns a report of what it did, and
        goes on if the caller stops waiting.
        """
        return self._connection.job("Flush", pb.JobRequest(table=self.name), progress, timeout)

    def compact(self, *, progress: Progress | None = None, timeout: float | None = None) -> dict[str, Any]:
        """Flushes, then merges the generations into the base table, where stock Lance reads them."""
        return self._connection.job("Compact", pb.JobRequest(table=self.name), progress, timeout)

    def optimize(
        self,
        older_than: timedelta | float | None = None,
        *,
        retention: timedelta | float | None = None,
        progress: Progress | None = None,
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """Compacts, then rewrites the base table's fragments and indexes and prunes old versions.

        `older_than` says which versions are old this once, and `retention` from now on. A number is in seconds.
        """
        ages = {"older_than_seconds": older_than, "retention_seconds": retention}
        seconds = {name: age.total_seconds() if isinstance(age, timedelta) else age for name, age in ages.items()}
        return self._connection.job(
            "Optimize", build(pb.OptimizeRequest, table=self.name, **seconds), progress, timeout
        )

    def verify(self, *, progress: Progress | None = None, timeout: float | None = None) -> dict[str, Any]:
        """Checks checksums, key uniqueness and index coverage. The report lists what is wrong under "problems"."""
        return self._connection.job("Verify", pb.JobRequest(table=self.name), progress, timeout)

    def status(self, *, disk: bool = False, timeout: float | None = None) -> dict[str, Any]:
        """The table's rows in each layer. `disk` also lists the store, to give its bytes by kind."""
        reply = self._connection.call("Status", build(pb.StatusRequest, table=self.name, disk=disk), timeout)
        return dict(_messages.plain(reply.tables[0]))

    def _scan_request(
        self, where: str | None, columns: Names | None, limit: int | None, params: Params | None, explain: bool
    ) -> pb.ScanRequest:
        predicate, wanted = _messages.predicate(where, params), _messages.columns(columns)
        return build(pb.ScanRequest, table=self.name, filter=predicate, columns=wanted, limit=limit, explain=explain)

    def _read(self, method: str, request: Any, explain: bool, timeout: float | None) -> pa.Table:
        chunks = self._connection.chunks(method, request, timeout)
        if explain:
            return _messages.steps(chunks[-1].steps)
        return _ipc.read(b"".join([chunk.arrow for chunk in chunks]))
