"""How the benchmarks time calls, keep engines apart, and judge and print the results."""

import math
import multiprocessing
import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

import workloads
from workloads import Nearest

RECALL = 0.95
# Where a curve of recall against latency ends.
CURVE_RECALL = 0.995
# Sorting and linking grow a little faster than their input, and a larger one leaves the caches.
GROWTH_LIMIT, GROWTH_LEAST_SECONDS = 15, 0.05
REOPENED_ROWS = 90_000
Figures = dict[str, Any]


@dataclass(frozen=True)
class Setup:
    passages: Path
    scratch: Path
    writes: int
    """The length of the standard stream. The other workloads are in proportion."""
    soak_minutes: float
    load: Callable[[Path, int], workloads.Workload] = workloads.standard

    def scaled(self, full_size: int) -> int:
        return full_size * self.writes // workloads.STREAM_WRITES

    def stream(self, writes: int | None = None) -> workloads.Workload:
        """The standard stream, unless the run is `of` another data set."""
        return self.load(self.passages, writes or self.writes)

    def reopened_rows(self) -> int:
        """In whole batches."""
        return max(1, self.scaled(REOPENED_ROWS) // workloads.BATCH_ROWS) * workloads.BATCH_ROWS

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))


def own_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


@dataclass(frozen=True)
class Run:
    """Takes each measurement in a process of its own, one at a time, and only once."""

    setup: Setup
    with_peers: bool
    turn: int = 0
    _taken: dict[tuple, Figures] = field(default_factory=dict)

    def of(self, load: Callable[[Path, int], workloads.Workload]) -> "Run":
        return replace(self, setup=replace(self.setup, load=load))

    def turns(self, count: int) -> list["Run"]:
        """Runs that each take a measurement anew. The first is this one."""
        return [replace(self, turn=turn) for turn in range(count)]

    def pennon(self, measurement: Callable[..., Figures], *arguments: Any) -> Figures:
        if (key := (measurement, self.setup, self.turn, *arguments)) not in self._taken:
            # What the last engine left unsynced must not be written on this one's time.
            os.sync()
            started = time.perf_counter()
            with own_process() as process:
                self._taken[key] = process.submit(measurement, self.setup, *arguments).result()
            name, seconds = f"{measurement.__module__}.{measurement.__name__}", time.perf_counter() - started
            print(f"{name} took {seconds:.0f} s: {self._taken[key]}", file=sys.stderr)
        return self._taken[key]

    def peer(self, measurement: Callable[..., Figures], *arguments: Any) -> Figures:
        """In a run without peers, every figure is NaN."""
        return self.pennon(measurement, *arguments) if self.with_peers else defaultdict(lambda: math.nan)


def seconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


class Timed(NamedTuple):
    answers: list
    p50_ms: float


def timed(call: Callable[[Any], Any], arguments: Sequence, warm_up: Iterable = ()) -> Timed:
    """Calls one at a time. The warm-up has arguments of its own, so that no answer is simply remembered."""
    for argument in warm_up:
        call(argument)
    answers, times = [], []
    for argument in arguments:
        started = time.perf_counter()
        answers.append(call(argument))
        times.append(time.perf_counter() - started)
    return Timed(answers, 1000 * float(np.median(times)))


def p50_ms(call: Callable[[Any], Any], arguments: Sequence, count: int = 200) -> float:
    return timed(call, arguments[:count], arguments[count : 2 * count]).p50_ms


class Point(NamedTuple):
    effort: int | None
    recall: float
    ms: float


def cheapest(curve: Iterable[Point]) -> Point:
    """The quickest point that reaches the wanted recall, or else the one that comes nearest."""
    return min(curve, key=lambda point: (-min(point.recall, RECALL), point.ms))


def _pair(query: np.ndarray, effort: int | None) -> tuple:
    return query, effort


def _same(answer: pa.Table) -> pa.Table:
    return answer


class VectorTrial:
    """Some of a workload's vector queries, with their exact answers."""

    def __init__(self, workload: workloads.Workload, count: int = 300, passes: np.ndarray | None = None) -> None:
        queries = workload.vector_queries()
        self.queries, self._warm_up = queries[:count], queries[count : 2 * count]
        self.exact = Nearest(workload, self.queries, passes)

    def run(self, search: Callable[[np.ndarray, Any], pa.Table], efforts: Sequence = (None,)) -> Figures:
        """The figures at the first effort that reaches the wanted recall, or else at the last."""
        *_, (point, found) = self._climb(lambda pair: search(*pair), efforts, RECALL)
        short = sum(len(rows) < self.exact.expected for rows in found)
        return {"vector_ms": point.ms, "recall": point.recall, "effort": point.effort, "short": short}

    def curve(
        self, search: Callable, efforts: Sequence, request: Callable = _pair, rows: Callable = _same
    ) -> list[Point]:
        """Only `search` is timed. It takes the `request` of a query and an effort, and its answer holds `rows`."""
        return [point for point, _ in self._climb(search, efforts, CURVE_RECALL, request, rows)]

    def _climb(
        self, search: Callable, efforts: Sequence, enough: float, request: Callable = _pair, rows: Callable = _same
    ) -> Iterator[tuple[Point, list[pa.Table]]]:
        for effort in efforts:
            warm_up = [request(query, effort) for query in self._warm_up] if effort == efforts[0] else ()
            answers, p50 = timed(search, [request(query, effort) for query in self.queries], warm_up)
            found = list(map(rows, answers))
            yield (point := Point(effort, self.exact.recall(found), p50)), found
            if point.recall >= enough:
                return


def show(value: float, unit: str = "") -> str:
    if math.isnan(value):
        return "not run"
    return f"{value:,.0f} {unit}".strip() if abs(value) >= 100 else f"{value:.3g} {unit}".strip()


class Result(NamedTuple):
    measure: str
    pennon: str
    peer: str = ""
    target: str = "report"
    met: bool | None = None


def at_most(measure: str, ours: float, limit: float, unit: str = "") -> Result:
    return Result(measure, show(ours, unit), "", f"≤ {show(limit, unit)}", ours <= limit)


def recall_result(measure: str, recall: float) -> Result:
    return Result(measure, f"{recall:.3f}", "", f"≥ {RECALL}", recall >= RECALL)


def against(measure: str, ours: float, peer: str, theirs: float, unit: str, sign: str, factor: float) -> Result:
    """Compares with `factor` times the peer's figure. `sign` is "≤" or "≥"."""
    if math.isnan(theirs):
        return Result(measure, show(ours, unit), f"{peer}: not run", f"{sign} {factor:g} ×")
    met = ours <= factor * theirs if sign == "≤" else ours >= factor * theirs
    ours_shown = f"{show(ours, unit)} ({ours / theirs:.2f} ×)"
    return Result(measure, ours_shown, f"{peer}: {show(theirs, unit)}", f"{sign} {factor:g} ×", met)


def half_of_stock(measure: str, ours_ms: float, stock_ms: float) -> Result:
    return against(measure, ours_ms, "stock Lance", stock_ms, "ms", "≤", 0.5)


class Grid(NamedTuple):
    """A table with columns of its own, whose cells are `marked`."""

    header: list[str]
    rows: list[list[str]]


class Plot(NamedTuple):
    name: str
    caption: str
    draw: Callable[[Path], None]


def marked(cell: str, misses: bool) -> str:
    return f"**{cell}**" if misses else cell


def growth(tenth_cpu: float, whole_cpu: float) -> str:
    """What ten times the input cost, unless the whole took too little to tell."""
    ratio = whole_cpu / tenth_cpu
    return marked(f"{ratio:.1f} ×", ratio > GROWTH_LIMIT) if whole_cpu >= GROWTH_LEAST_SECONDS else ""


def markdown(results: Iterable[Result | Grid | Plot]) -> str:
    results, verdicts = list(results), {True: "yes", False: "**no**", None: ""}
    rows = [[*it[:4], verdicts[it.met]] for it in results if isinstance(it, Result)]
    grids = [
        Grid(["Measure", "Pennon", "Peer", "Target", "Met"], rows),
        *(it for it in results if isinstance(it, Grid)),
    ]
    tables = [[grid.header, ["---"] * len(grid.header), *grid.rows] for grid in grids if grid.rows]
    return "\n\n".join("\n".join(f"| {' | '.join(row)} |" for row in table) for table in tables)
