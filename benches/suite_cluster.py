"""Three nodes on one machine: how soon writes resume, and what many writers, nodes and shards cost."""

import itertools
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import lance
import numpy as np
import pyarrow as pa

import ours
import pennon
from cluster import Cluster, owners, routed
from harness import Store
from measure import Figures, Result, Run, Setup, against, at_most, show
from workloads import BATCH_ROWS, Workload

SHARDS = 6
ROWS_PER_SECOND = 5000
WRITERS = 64
SMALL_ROWS = 10
SMALL_SECONDS = 20
MANY_SHARDS = 64
WINDOW_SECONDS = 10


def duration(setup: Setup, full_seconds: int) -> int:
    return max(2, setup.scaled(full_seconds))


@contextmanager
def spread_table(
    setup: Setup, workload: Workload, nodes: int, shards: int, store: Store | None = None
) -> Iterator[tuple[Cluster, pennon.Table]]:
    """The table's client is given every node."""
    store = store or Store(str(setup.new_folder()))
    with ExitStack() as stack:
        cluster = Cluster(lambda: stack.enter_context(ours.running(setup, store=store)), nodes)
        cluster.spread(ours.create(cluster.nodes[0], workload, shards=shards))
        table = stack.enter_context(pennon.connect(cluster.addresses)).open_table("docs")
        yield cluster, routed(table) if nodes > 1 else table


@contextmanager
def beside(*works: Callable[[threading.Event], object]) -> Iterator[None]:
    """Each work runs until its event is set."""
    stop = threading.Event()
    with ThreadPoolExecutor(len(works)) as pool:
        calls = [pool.submit(work, stop) for work in works]
        try:
            yield
        finally:
            stop.set()
        for call in calls:
            call.result()


def write_steadily(table: pennon.Table, workload: Workload, stop: threading.Event) -> None:
    def paced() -> Iterator[pa.Table]:
        started = time.perf_counter()
        for number, batch in enumerate(itertools.cycle(workload.batches())):
            if stop.wait(started + number * BATCH_ROWS / ROWS_PER_SECOND - time.perf_counter()):
                return
            yield batch

    table.upsert_stream(paced())


def measure_pauses(setup: Setup) -> Figures:
    """The longest wait of a writer whose every batch reaches every shard, while each node in turn goes."""
    workload, waits, figures = setup.stream(), [], {}
    everywhere = workload.live.slice(0, 100)
    with ours.on_minio(setup) as store, spread_table(setup, workload, 3, SHARDS, store) as (cluster, table):
        stepped = threading.Semaphore(0)

        def probe(stop: threading.Event) -> None:
            while not stop.wait(0.02):
                started = time.perf_counter()
                table.upsert(everywhere)
                waits.append(time.perf_counter() - started)
                stepped.release()

        def resumes() -> None:
            goal = len(waits) + 5
            while len(waits) < goal:
                assert stepped.acquire(timeout=120), "writes have stopped"

        with beside(probe, lambda stop: write_steadily(table, workload, stop)):
            for how, node in itertools.product(["kill", "freeze", "drain"], cluster.nodes):
                # So that there is a log to replay.
                time.sleep(duration(setup, 8))
                assert node.address in owners(cluster.spread(table))
                first = len(waits)
                with ExitStack() as stack:
                    if how == "freeze":
                        stack.enter_context(node.paused())
                    else:
                        node.stop(signal.SIGKILL if how == "kill" else signal.SIGTERM)
                    resumes()
                figures[how] = max(figures.get(how, 0), *waits[first:])
                first = len(waits)
                if how != "freeze":
                    cluster.rejoin(node)
                cluster.spread(table)
                resumes()
                figures["join"] = max(figures.get("join", 0), *waits[first:])
    return figures


def failover(run: Run) -> Iterator[Result]:
    figures = run.pennon(measure_pauses)
    yield at_most(
        "Writes resume after a kill that the others can see on their host, worst of 3", figures["kill"], 10, "s"
    )
    yield at_most("Writes resume after `SIGSTOP`, as when a machine is lost, worst of 3", figures["freeze"], 10, "s")
    yield at_most("Writes resume after a drain, worst of 3", figures["drain"], 2, "s")
    yield Result("Longest wait of a write while a node comes back", show(figures["join"], "s"))


def batches_per_second(setup: Setup, workload: Workload, writers: int, write: Callable[[pa.Table], object]) -> float:
    """Each writer has keys of its own, and waits for each batch."""
    rows, ends, seconds = workload.live, [], duration(setup, SMALL_SECONDS)

    def keep_writing(writer: int) -> Callable[[threading.Event], None]:
        starts = itertools.cycle(range(writer * SMALL_ROWS, len(rows), writers * SMALL_ROWS))

        def work(stop: threading.Event) -> None:
            while not stop.is_set():
                write(rows.slice(next(starts), SMALL_ROWS))
                ends.append(time.perf_counter())

        return work

    started = time.perf_counter()
    with beside(*map(keep_writing, range(writers))):
        time.sleep(seconds)
    return sum(end <= started + seconds for end in ends) / seconds


def measure_small_batches(setup: Setup, nodes: int, shards: int) -> Figures:
    workload = setup.stream()
    with ours.on_minio(setup, slow=True) as store, spread_table(setup, workload, nodes, shards, store) as (_, table):
        return {"rate": batches_per_second(setup, workload, WRITERS, table.upsert)}


def stock_small_batches(setup: Setup, writers: int) -> Figures:
    """Writers conflict at every commit, so one alone may do better than many. It keeps no index up to date."""
    workload = setup.stream()
    with ours.on_minio(setup, slow=True) as store:
        uri, options, own = store.table("docs"), store.storage_options, threading.local()
        lance.write_dataset(workload.live.slice(0, SMALL_ROWS), uri, storage_options=options)

        def merge(rows: pa.Table) -> None:
            if not hasattr(own, "table"):
                own.table = lance.dataset(uri, storage_options=options)
            merging = own.table.merge_insert("id").when_matched_update_all().when_not_matched_insert_all()
            # One that gives up does so after the end, and is not counted.
            patience, started = duration(setup, SMALL_SECONDS), time.perf_counter()
            try:
                merging.conflict_retries(1000).retry_timeout(timedelta(seconds=patience)).execute(rows)
            except OSError:
                if time.perf_counter() - started < patience:
                    raise

        return {"rate": batches_per_second(setup, workload, writers, merge)}


def small_batches(run: Run) -> Iterator[Result]:
    stock = {writers: run.peer(stock_small_batches, writers)["rate"] for writers in [1, WRITERS]}
    best, put_ms = max(stock, key=stock.__getitem__), 1000 * ours.SLOW_PUT_SECONDS
    peer = f"stock `merge_insert`, at its best with {best} writing"
    for name, nodes, shards in [("one node", 1, 1), (f"three nodes and {SHARDS} shards", 3, SHARDS)]:
        rate = run.pennon(measure_small_batches, nodes, shards)["rate"]
        measure = f"Batches of {SMALL_ROWS} rows from {WRITERS} writers at {put_ms:g} ms a put, {name}"
        yield Result(measure, show(rate, "a second"), "", "≥ 500 a second", rate >= 500)
        yield against("The same, beside stock Lance", rate, peer, stock[best], "a second", "≥", 50)


def measure_cpu(setup: Setup, nodes: int) -> Figures:
    """From the first row until all are in the base table."""
    workload = setup.stream()
    batches = workload.batches()
    with spread_table(setup, workload, nodes, SHARDS) as (cluster, table):

        def spent() -> np.ndarray:
            return np.array([sum(map(ours.cpu_seconds, cluster.nodes)), time.process_time()])

        before = spent()
        table.upsert_stream(batches)
        table.compact()
        in_nodes, in_client = 1e6 * (spent() - before) / setup.writes
        assert table.count() == len(workload.live)
        return {"nodes": in_nodes, "all": in_nodes + in_client}


def cpu(run: Run) -> Iterator[Result]:
    one, three = run.pennon(measure_cpu, 1), run.pennon(measure_cpu, 3)
    for name, figure in [("", "nodes"), (", with the Python client's", "all")]:
        yield against(f"CPU time per row on three nodes{name}", three[figure], "one node", one[figure], "µs", "≤", 1.2)


def measure_commits(setup: Setup) -> Figures:
    """Long enough for each memtable to be flushed for its age three times."""
    workload = setup.stream()
    with spread_table(setup, workload, 3, MANY_SHARDS) as (_, table):
        first, started = table.versions()[-1].version, time.perf_counter()
        with beside(lambda stop: write_steadily(table, workload, stop)):
            time.sleep(duration(setup, 100))
        table.compact()
        seconds, versions = time.perf_counter() - started, [it for it in table.versions() if it.version > first]
    assert len(versions) == versions[-1].version - first, "versions were pruned"
    times = np.array([version.time.timestamp() for version in versions])
    busiest = (np.searchsorted(times, times + WINDOW_SECONDS) - np.arange(len(times))).max()
    return {"mean": len(times) / seconds, "peak": busiest / WINDOW_SECONDS}


def commits(run: Run) -> Iterator[Result]:
    figures = run.pennon(measure_commits)
    yield Result(f"Base commits with {MANY_SHARDS} shards on three nodes", show(figures["mean"], "a second"))
    yield at_most(f"The same, in the busiest {WINDOW_SECONDS} s", figures["peak"], 2.5, "a second")


PARTS = [failover, small_batches, cpu, commits]
