"""Durable upserts of one row each from many clients, beside PostgreSQL with pgvector and the same indexes."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pyarrow as pa

import ours
import pennon
import postgres
from measure import Figures, Result, Run, Setup, against, seconds
from workloads import Workload

CLIENTS = 64
# The first half is in the table and its indexes before the clock starts.
WRITES = 16_000


def halves(setup: Setup) -> tuple[Workload, pa.Table, pa.Table]:
    workload = setup.stream(max(setup.scaled(WRITES), 20 * CLIENTS))
    return workload, workload.writes[: len(workload.keys) // 2], workload.writes[len(workload.keys) // 2 :]


def rate(writers: list[Callable], rows: Sequence, finish: Callable[[], object] = lambda: None) -> float:
    """Each client has a thread and a connection, and waits for a row's acknowledgement before it sends its next."""

    def write(client: int) -> None:
        for row in rows[client::CLIENTS]:
            writers[client](row)

    with ThreadPoolExecutor(CLIENTS) as pool:
        return len(rows) / seconds(lambda: [*pool.map(write, range(CLIENTS)), finish()])


def measure_pennon(setup: Setup) -> Figures:
    workload, loaded, timed = halves(setup)
    with ours.running(setup) as node, ExitStack() as stack:
        table = ours.create(node, workload)
        table.upsert(loaded)
        table.compact()
        writers = [stack.enter_context(pennon.connect(node.address)).open_table("docs").upsert for _ in range(CLIENTS)]
        rows = [timed.take([at]) for at in range(len(timed))]
        figures = {"rate": rate(writers, rows, lambda: ours.wait_until_linked(table))}
        assert table.count() == len(np.unique(workload.keys))
        return figures


def measure_postgres(setup: Setup) -> Figures:
    workload, loaded, timed = halves(setup)
    with postgres.running() as address, ExitStack() as stack:
        connections = [stack.enter_context(postgres.connect(address)) for _ in range(CLIENTS)]
        postgres.create(connections[0], loaded, workload.metric)
        writers = [lambda row, it=it: it.execute(postgres.UPSERT, row, prepare=True) for it in connections]
        figures = {"rate": rate(writers, postgres.parameters(timed))}
        checks = "SELECT count(*), current_setting('fsync'), current_setting('synchronous_commit') FROM docs"
        assert connections[0].execute(checks).fetchone() == (len(np.unique(workload.keys)), "on", "on")
        return figures


def writers(run: Run) -> Iterator[Result]:
    own, theirs = run.pennon(measure_pennon)["rate"], run.peer(measure_postgres)["rate"]
    yield against(f"Durable one-row upserts from {CLIENTS} clients", own, "pgvector", theirs, "rows/s", "≥", 2)
