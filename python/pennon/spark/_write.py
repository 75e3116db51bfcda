"""Writes a job's or a micro-batch's rows exactly once.

Numbering batches cannot do that here. Work that is done again may meet its rows in another order, in other partitions
or with other rows among them, so a number says nothing about which rows it stood for. All the attempts at one piece of
work therefore share a round, within which the node knows each row by its content. Each attempt is a producer of its
own, and nothing is left to commit.
"""

import uuid
from collections.abc import Callable, Iterator

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql.datasource import DataSourceArrowWriter, DataSourceStreamArrowWriter, WriterCommitMessage

from .._changes import Change, Delete, Patch, Upsert
from .._errors import InvalidInput
from .._table import WRITE_TIMEOUT, Table
from ._options import Options, flag

_CONDITIONS: dict[str, dict[str, Callable[[str], object]]] = {
    "upsert": {"if_absent": flag, "skip_unchanged": str},
    "patch": {"skip_unchanged": str},
    "delete": {},
}


class _Sink:
    def __init__(self, options: Options, overwrite: bool) -> None:
        if overwrite:
            raise InvalidInput("a table is changed by key, and never overwritten: use the mode append")
        self._target = options.target
        found = options.take(mode=str.lower, timeout=float)
        self._mode, self._timeout = found.get("mode", "upsert"), found.get("timeout", WRITE_TIMEOUT)
        if self._mode not in _CONDITIONS:
            raise InvalidInput(f"the option mode must be one of {', '.join(_CONDITIONS)}, not {self._mode!r}")
        self._conditions = options.take(**_CONDITIONS[self._mode])
        options.finish()

    def _send(self, batches: Iterator[pa.RecordBatch], round: tuple[str, int]) -> WriterCommitMessage:
        with self._target.opened(timeout=self._timeout) as table:
            if not table.key:
                raise InvalidInput(f"the table '{table.name}' has no key, so a retried task could repeat rows in it")
            table.write_stream((self._change(table, batch) for batch in batches), round=round, timeout=self._timeout)
        return WriterCommitMessage()

    def _change(self, table: Table, batch: pa.RecordBatch) -> Change:
        if self._mode == "delete":
            return Delete(batch.select([name for name in batch.column_names if name in (*table.key, table.sequence)]))
        return (Patch if self._mode == "patch" else Upsert)(batch, **self._conditions)


class BatchWriter(_Sink, DataSourceArrowWriter):
    def __init__(self, options: Options, overwrite: bool) -> None:
        named = options.take(round=str, round_number=int)
        if len(named) == 1:
            raise InvalidInput("the options round and round_number go together")
        # Spark makes the writer once for a job, on the driver, and gives each attempt a copy.
        self._round = (named["round"], named["round_number"]) if named else (f"spark-{uuid.uuid4()}", 0)
        super().__init__(options, overwrite)
        with self._target.opened(wait=False):
            pass

    def write(self, iterator: Iterator[pa.RecordBatch]) -> WriterCommitMessage:
        return self._send(iterator, self._round)


class StreamWriter(_Sink, DataSourceStreamArrowWriter):
    def write(self, iterator: Iterator[pa.RecordBatch]) -> WriterCommitMessage:
        # Both are kept in the checkpoint, so a restarted query repeats them.
        task = TaskContext.get()
        query = task and task.getLocalProperty("sql.streaming.queryId")
        number = task and task.getLocalProperty("streaming.sql.batchId")
        if not query or not number:
            raise InvalidInput("exactly-once writes need a query that runs in micro-batches")
        return self._send(iterator, (f"spark-{query}", int(number)))
