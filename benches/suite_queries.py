"""Filtered, phrase and hybrid search, other kinds of vector, and searches during a stream."""

import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial

import lance
import numpy as np
import pyarrow as pa
from lance.query import PhraseQuery

import ours
import peers
import pennon
import workloads
from measure import (
    Figures,
    Result,
    Run,
    Setup,
    VectorTrial,
    against,
    at_most,
    half_of_stock,
    own_process,
    p50_ms,
    recall_result,
    seconds,
    show,
)
from workloads import BATCH_ROWS, Workload

# `rank` and `topic` both run from 0 to 9,999, so these bounds pass from 0.01% to 50% of the rows.
BOUNDS = (1, 10, 100, 1000, 5000)
FILTERED_QUERIES = 100
STARTS = range(0, 9600, 24)
ARRIVAL_RATE = 10_000


def with_topic(workload: Workload) -> Workload:
    """Adds `topic`, which grows with a row's distance from one passage. Most queries lie far from the lowest."""
    nearness = workloads.vectors_of(workload.values) @ workload.vector_queries()[-1]
    topic = np.argsort(np.argsort(-nearness)) * 10_000 // len(nearness)
    return Workload(workload.keys, workload.values.append_column("topic", pa.array(topic)), workload.unseen)


def filter_trials(workload: Workload, columns: list[str]) -> dict[str, VectorTrial]:
    return {
        f"{column} < {bound}": VectorTrial(workload, FILTERED_QUERIES, workload.values[column].to_numpy() < bound)
        for column, bound in itertools.product(columns, BOUNDS)
    }


def other_reads(workload: Workload, phrase: Callable, hybrid: Callable, count: Callable, scan: Callable) -> Figures:
    ranks = workload.live["rank"].to_numpy()
    assert count("rank < 100") == len(scan("rank < 100")) == np.sum(ranks < 100)
    pairs = list(zip(workload.vector_queries(), workload.text_queries(), strict=True))
    return {
        "Phrase search": p50_ms(phrase, workload.phrases()),
        "Hybrid search": p50_ms(lambda pair: hybrid(*pair), pairs),
        "Count of 1% of the rows": p50_ms(count, [f"rank >= {at} AND rank < {at + 100}" for at in STARTS]),
        "Scan of 0.01% of the rows": p50_ms(scan, [f"rank = {at}" for at in STARTS]),
    }


def measure_filters(setup: Setup) -> Figures:
    workload = with_topic(setup.stream())
    trials = filter_trials(workload, ["rank", "topic"])
    with ours.running(setup) as node:
        table = ours.create(node, workload)
        table.upsert_stream(workload.batches())
        ours.wait_until_linked(table)
        figures = {"fresh": {where: trial.run(ours.vector_search(table, where)) for where, trial in trials.items()}}
        table.compact()
        figures["merged"] = {where: trial.run(ours.vector_search(table, where)) for where, trial in trials.items()}
        figures["reads"] = other_reads(
            workload,
            lambda words: table.search(text=f'"{words}"', columns=["id"]),
            lambda vector, words: table.search(vector=vector, text=words, columns=["id"]),
            table.count,
            table.scan,
        )
        return figures


def measure_stock_filters(setup: Setup, uri: str, ef: int) -> Figures:
    workload, table = setup.stream(), lance.dataset(uri)
    table.create_scalar_index("text", "INVERTED", with_position=True, replace=True)
    figures = other_reads(
        workload,
        lambda words: peers.text_search(table)(PhraseQuery(words, "text")),
        peers.hybrid_search(table, ef),
        table.count_rows,
        lambda where: table.to_table(filter=where),
    )
    for where, trial in filter_trials(workload, ["rank"]).items():
        found = trial.run(peers.vector_search(table, where), peers.EFFORTS)
        figures |= {where: found["vector_ms"], f"recall {where}": found["recall"]}
    return figures


def filters(run: Run) -> Iterator[Result]:
    figures, built = run.pennon(measure_filters), run.peer(peers.stock_lance)
    stock = run.peer(measure_stock_filters, built["uri"], built["effort"])
    states = [figures["fresh"], figures["merged"]]
    for (column, kind), bound in itertools.product({"rank": "unrelated", "topic": "related"}.items(), BOUNDS):
        recall = min(state[f"{column} < {bound}"]["recall"] for state in states)
        yield recall_result(f"Recall@10, {kind} filter passing {bound / 100:g}%, worse of fresh and merged", recall)
    short = sum(trial["short"] for state in states for trial in state.values())
    yield at_most("Filtered searches with too few rows", short, 0)
    for bound in BOUNDS:
        where = f"rank < {bound}"
        measure = f"Filtered search p50, {bound / 100:g}% (peer's recall@10 {show(stock[f'recall {where}'])})"
        yield half_of_stock(measure, figures["merged"][where]["vector_ms"], stock[where])
    for read, milliseconds in figures["reads"].items():
        yield half_of_stock(f"{read}, p50", milliseconds, stock[read])


def measure_recall(setup: Setup, load: Callable[..., Workload]) -> Figures:
    workload = load(setup.passages, setup.writes)
    trial = VectorTrial(workload, 200)
    with ours.running(setup) as node:
        table = ours.create(node, workload)
        table.upsert_stream(workload.batches())
        ours.wait_until_linked(table)
        fresh = trial.run(ours.vector_search(table))
        table.compact()
        return {"fresh": fresh, "merged": trial.run(ours.vector_search(table))}


def vectors(run: Run) -> Iterator[Result]:
    for name, load in {
        "dot products of unequal lengths": workloads.unequal_lengths,
        "float16 at 1,536 dimensions": workloads.wide_halves,
    }.items():
        for state, figures in run.pennon(measure_recall, load).items():
            measure = f"Recall@10 on {name}, {state} (p50 {show(figures['vector_ms'], 'ms')})"
            yield recall_result(measure, figures["recall"])


def write_steadily(setup: Setup, address: str) -> float:
    """Sends the standard stream again, under new keys, and returns the rate that it kept up."""
    workload = setup.stream()
    batches = Workload(workload.keys + setup.writes, workload.values, workload.unseen).batches()
    started = time.perf_counter()

    def paced() -> Iterator[pa.Table]:
        for number, batch in enumerate(batches, 1):
            yield batch
            time.sleep(max(0, started + number * BATCH_ROWS / ARRIVAL_RATE - time.perf_counter()))

    with pennon.connect(address) as db:
        return db.open_table("docs").upsert_stream(paced()).rows / (time.perf_counter() - started)


def p99s_ms(table: pennon.Table, workload: Workload, done: Callable[[], bool]) -> Figures:
    """Searches of each kind in turn, a few hundred a second, so that the searcher does not take a core to itself."""
    searches = {"Vector": ours.vector_search(table), "Text": ours.text_search(table)}
    times = {kind: [] for kind in searches}
    for queries in itertools.cycle(zip(workload.vector_queries(), workload.text_queries(), strict=True)):
        for (kind, search), query in zip(searches.items(), queries, strict=True):
            times[kind].append(seconds(partial(search, query)))
            time.sleep(0.002)
        if done():
            break
    return {kind: 1000 * float(np.percentile(taken, 99)) for kind, taken in times.items()}


def measure_busy(setup: Setup) -> Figures:
    workload = setup.stream()
    with ours.running(setup) as node, own_process() as writer:
        table = ours.create(node, workload)
        table.upsert_stream(workload.batches())
        table.compact()
        ours.reads(table, workload, VectorTrial(workload))
        until = time.perf_counter() + 5
        idle = p99s_ms(table, workload, lambda: time.perf_counter() > until)
        writing = writer.submit(write_steadily, setup, node.address)
        while not writing.done() and table.count() == len(workload.live):
            time.sleep(0.02)
        return {"idle": idle, "busy": p99s_ms(table, workload, writing.done), "rate": writing.result()}


def busy(run: Run) -> Iterator[Result]:
    figures = run.pennon(measure_busy)
    yield against("Rows taken during the searches", figures["rate"], "offered", ARRIVAL_RATE, "rows/s", "≥", 0.95)
    for kind, limit in {"Vector": 10, "Text": 20}.items():
        measure = f"{kind} search p99 while {ARRIVAL_RATE:,} rows a second arrive"
        yield at_most(measure, figures["busy"][kind], limit, "ms")
        yield against(measure, figures["busy"][kind], "idle", figures["idle"][kind], "ms", "≤", 5)


PARTS = [filters, vectors, busy]
