"""How the benchmarks time calls, keep engines apart, and judge and print the results."""

import math
import multiprocessing
import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

import workloads
from workloads import Nearest

RECALL = 0.95
Figures = dict[str, Any]


@dataclass(frozen=True)
class Setup:
    passages: Path
    scratch: Path
    writes: int
    """The length of the standard stream. The other workloads are in proportion."""
    soak_minutes: float

    def scaled(self, full_size: int) -> int:
        return full_size * self.writes // workloads.STREAM_WRITES

    def standard(self) -> workloads.Workload:
        return workloads.standard(self.passages, self.writes)

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))


def own_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


class Run:
    """Takes each measurement in a process of its own, one at a time, and only once."""

    def __init__(self, setup: Setup, with_peers: bool) -> None:
        self.setup = setup
        self._with_peers = with_peers
        self._taken: dict[tuple, Figures] = {}

    def pennon(self, measurement: Callable[..., Figures], *arguments: Any) -> Figures:
        if (key := (measurement, *arguments)) not in self._taken:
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
        return self.pennon(measurement, *arguments) if self._with_peers else defaultdict(lambda: math.nan)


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


class VectorTrial:
    """Some of a workload's vector queries, with their exact answers."""

    def __init__(self, workload: workloads.Workload, count: int = 300, passes: np.ndarray | None = None) -> None:
        queries = workload.vector_queries()
        self.queries, self._warm_up = queries[:count], queries[count : 2 * count]
        self.exact = Nearest(workload, self.queries, passes)

    def run(self, search: Callable[[np.ndarray, Any], pa.Table], efforts: Sequence = (None,)) -> Figures:
        """The figures at the first effort that reaches the wanted recall, or else at the last."""
        for effort in efforts:
            warm_up = self._warm_up if effort == efforts[0] else ()
            found, p50 = timed(lambda query, effort=effort: search(query, effort), self.queries, warm_up)
            if (recall := self.exact.recall(found)) >= RECALL:
                break
        short = sum(len(rows) < self.exact.expected for rows in found)
        return {"vector_ms": p50, "recall": recall, "effort": effort, "short": short}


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


def markdown(results: Iterable[Result]) -> str:
    verdicts = {True: "yes", False: "**no**", None: ""}
    rows = [("Measure", "Pennon", "Peer", "Target", "Met"), ("---",) * 5]
    rows += [(*result[:4], verdicts[result.met]) for result in results]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
