"""Measures Pennon beside its peers, and prints a Markdown table for each suite."""

import argparse
import importlib
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

import page
from measure import Result, Run, Setup, markdown
from workloads import STREAM_WRITES

SUITES = sorted(path.stem.removeprefix("suite_") for path in Path(__file__).parent.glob("suite_*.py"))
# What benches/run provides, and the suites or parts that need it.
NEEDS = {
    "engine": {"stream.ingest", "stream.engine", "stream.reads", "fashion.ingest", "fashion.engine", "fashion.reads"},
    "fashion": {"fashion"},
    "graph": {"graph"},
    "java": {"spark", "clients"},
    "minio": {"cache", "capacity", "cluster.failover", "cluster.small_batches", "replica.s3", "scale.s3", "shapes"},
    "postgres": {"stream.writers", "fashion.writers"},
}
MIN_ROWS = 2000


def all_parts() -> dict[str, Callable]:
    """Imported only here, since each measurement's process imports this file too."""
    modules = {suite: importlib.import_module(f"suite_{suite}") for suite in SUITES}
    return {f"{suite}.{part.__name__}": part for suite, module in modules.items() for part in module.PARTS}


def parse_arguments(parts: Collection[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benches/run", description=__doc__)
    choices = f"all (those on the page), {', '.join(SUITES)}, or a part of one: {', '.join(parts)}"
    parser.add_argument("suites", nargs="*", default=["stream"], help=f"{choices} (default: stream)")
    rows = "writes in the standard stream, with the other workloads in proportion (default: %(default)s)"
    parser.add_argument("--rows", type=int, default=STREAM_WRITES, help=rows)
    parser.add_argument("--minutes", type=float, default=30, help="the length of the soak (default: %(default)s)")
    parser.add_argument("--no-peers", action="store_true", help="measure Pennon alone")
    parser.add_argument("--page", action="store_true", help="put these suites' results in docs/performance.md")
    parser.add_argument("--cache", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--print-needs", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if "all" in arguments.suites:
        arguments.suites = page.suites()
    if unknown := set(arguments.suites) - {*SUITES, *parts}:
        parser.error(f"there is no suite {unknown.pop()}; choose from {choices}")
    if not MIN_ROWS <= arguments.rows <= STREAM_WRITES:
        parser.error(f"--rows must be from {MIN_ROWS} to {STREAM_WRITES}")
    if arguments.page and (arguments.no_peers or not set(arguments.suites) <= set(page.suites())):
        parser.error(f"--page needs the peers, and whole suites from among {', '.join(page.suites())}")
    return arguments


def is_among(part: str, names: Iterable[str]) -> bool:
    return not {part, part.split(".")[0]}.isdisjoint(names)


def main() -> int:
    arguments = parse_arguments(parts := all_parts())
    chosen = list(dict.fromkeys(part for name in arguments.suites for part in parts if is_among(part, [name])))
    data = arguments.cache / "gcide.arrow"
    if arguments.print_needs:
        needs = [need for need, names in NEEDS.items() if any(is_among(part, names) for part in chosen)]
        print(*([] if data.exists() else ["passages"]), *needs)
        return 0
    if not data.exists():
        import passages

        print(f"Building {data}, which takes some minutes", file=sys.stderr)
        passages.build(data)

    failed = False
    # Not in the system's temporary folder, which may be in memory, where a sync costs nothing.
    with tempfile.TemporaryDirectory(prefix="bench-", dir=arguments.cache) as scratch:
        run = Run(Setup(data, Path(scratch), arguments.rows, arguments.minutes), with_peers=not arguments.no_peers)
        for suite in dict.fromkeys(name.split(".")[0] for name in chosen):
            results = []
            for name in (name for name in chosen if is_among(name, [suite])):
                try:
                    results += parts[name](run)
                except Exception:
                    traceback.print_exc()
                    results.append(Result(name, "failed", target="", met=False))
                    failed = True
            heading = f"## {suite} (`--rows {arguments.rows}`, {len(os.sched_getaffinity(0))} cores)"
            print(f"\n{heading}\n\n{markdown(results)}", flush=True)
            if arguments.page:
                page.update(
                    suite, results, "" if arguments.rows == STREAM_WRITES else f"With `--rows {arguments.rows}`."
                )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
