"""A Flink job that applies a database's change events to a Pennon table, each with effect once.

Events wait in Flink's state until the node has acknowledged them, so a checkpoint loses none. After a failure Flink
replays some. The table's sequence column makes an older event lose, and `skip_unchanged` drops the latest one's repeat.
"""

import argparse
import json
import sys
from pathlib import Path

import pyarrow as pa
from pyflink.common import Configuration, Types, WatermarkStrategy
from pyflink.datastream import KeyedProcessFunction, RuntimeContext, StreamExecutionEnvironment
from pyflink.datastream.connectors.file_system import FileSource, StreamFormat
from pyflink.datastream.state import ListStateDescriptor, ValueStateDescriptor

import pennon

SCHEMA = pa.schema({"id": pa.int64(), "lsn": pa.int64(), "text": pa.string()})
BATCH_EVENTS = 1000
LINGER_MS = 200
# State belongs to a key, so events are keyed by a few buckets, each of which fills its own batches.
BUCKETS = 8
END_OF_INPUT = 2**63 - 1


class WriteToPennon(KeyedProcessFunction):
    def __init__(self, server: str, table: str, timeout: float) -> None:
        self._server, self._name, self._timeout = server, table, timeout

    def open(self, runtime_context: RuntimeContext) -> None:
        self._waiting = runtime_context.get_list_state(ListStateDescriptor("waiting", Types.STRING()))
        self._count = runtime_context.get_state(ValueStateDescriptor("count", Types.INT()))
        self._db = pennon.connect(self._server)
        self._table = self._db.open_table(self._name, wait=True)

    def close(self) -> None:
        self._db.close()

    def process_element(self, value: str, ctx: KeyedProcessFunction.Context) -> None:
        count = (self._count.value() or 0) + 1
        self._count.update(count)
        self._waiting.add(value)
        if count == 1:
            timers = ctx.timer_service()
            timers.register_processing_time_timer(timers.current_processing_time() + LINGER_MS)
            # Flink drops processing-time timers when its input ends.
            timers.register_event_time_timer(END_OF_INPUT)
        elif count == BATCH_EVENTS:
            self._write()

    def on_timer(self, timestamp: int, ctx: KeyedProcessFunction.OnTimerContext) -> list[None]:
        self._write()
        return []  # PyFlink wants the timer's output, even if there is none.

    def _write(self) -> None:
        events = sorted(map(json.loads, self._waiting.get()), key=lambda event: event["lsn"])
        latest = {event["id"]: event for event in events}.values()
        rows = [{name: event[name] for name in SCHEMA.names} for event in latest if not event.get("deleted")]
        keys = [{"id": event["id"], "lsn": event["lsn"]} for event in latest if event.get("deleted")]
        if rows:
            self._table.upsert(rows, skip_unchanged="lsn", timeout=self._timeout)
        if keys:
            self._table.delete(keys, timeout=self._timeout)
        self._waiting.clear()
        self._count.clear()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("events", type=Path, help="a file or folder of JSON Lines")
    parser.add_argument("--server", help="the node (default: PENNON_SERVER, or else 127.0.0.1:7433)")
    parser.add_argument("--table", default="events", help="(default: %(default)s)")
    parser.add_argument("--timeout", type=float, default=120, help="seconds until a write fails and the job restarts")
    parser.add_argument("--parallelism", type=int, help="(default: Flink's)")
    arguments = parser.parse_args()

    with pennon.connect(arguments.server) as db:
        db.create_table(
            arguments.table, SCHEMA, key="id", sequence="lsn", indexes={"text": pennon.Text()}, mode="exist_ok"
        )

    settings = Configuration()
    settings.set_string("python.executable", sys.executable)
    settings.set_string("execution.checkpointing.interval", "1 s")
    settings.set_string("restart-strategy.type", "fixed-delay")
    settings.set_string("restart-strategy.fixed-delay.attempts", "5")
    flink = StreamExecutionEnvironment.get_execution_environment(settings)
    if arguments.parallelism:
        flink.set_parallelism(arguments.parallelism)
    source = FileSource.for_record_stream_format(StreamFormat.text_line_format(), str(arguments.events.resolve()))
    events = flink.from_source(source.build(), WatermarkStrategy.no_watermarks(), "events")
    buckets = events.key_by(lambda line: json.loads(line)["id"] % BUCKETS, Types.INT())
    buckets.process(WriteToPennon(db.address, arguments.table, arguments.timeout))
    flink.execute("write to Pennon")


if __name__ == "__main__":
    main()
