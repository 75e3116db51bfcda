"""How soon a node refuses what is past each stated limit."""

import resource
import time
from collections.abc import Iterator

import excesses
import ours
from measure import Figures, Result, Run, Setup, seconds, show

# Of address space that the node may write to, most of which is its allocator's arenas and its threads' stacks.
DATA_CAP = 2 << 30
CPU_SECONDS_CAP = 10
PEAK_MIB = 256


def measure_refusals(setup: Setup) -> Figures:
    """Each on a node of its own, which the system stops if it passes a cap."""
    figures = {}
    for limit, (named, build) in excesses.EXCESSES.items():
        send = build()
        with ours.running(setup, *excesses.ARGUMENTS) as node:
            for kind, cap in [(resource.RLIMIT_DATA, DATA_CAP), (resource.RLIMIT_CPU, CPU_SECONDS_CAP)]:
                resource.prlimit(node.process.pid, kind, (cap, cap))
            excesses.prepare(node)
            started = time.perf_counter()
            refusal = send(node)
            refused_ms = 1000 * (time.perf_counter() - started)
            assert named in refusal, refusal
            next_ms = 1000 * seconds(lambda node=node: excesses.assert_serves(node))
            figures[limit] = (refused_ms, next_ms, ours.peak_mib(node))
    return figures


def refusals(run: Run) -> Iterator[Result]:
    for limit, (refused_ms, next_ms, peak_mib) in run.pennon(measure_refusals).items():
        shown = (
            f"refused in {show(refused_ms, 'ms')}, next served in {show(next_ms, 'ms')}, peak {show(peak_mib, 'MiB')}"
        )
        met = max(refused_ms, next_ms) <= 1000 and peak_mib <= PEAK_MIB
        yield Result(f"Past the limit on {limit}", shown, "", f"≤ 1 s each, ≤ {PEAK_MIB} MiB", met)


PARTS = [refusals]
