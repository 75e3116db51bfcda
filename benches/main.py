"""Measures Pennon beside its peers, and prints a Markdown table for each suite."""

import argparse
import os
import sys
import tempfile
import traceback
from pathlib import Path

import suite_cache
import suite_capacity
import suite_cli
import suite_cluster
import suite_columns
import suite_limits
import suite_pipelines
import suite_python
import suite_queries
import suite_replica
import suite_rest
import suite_scale
import suite_soak
import suite_spark
import suite_stream
from measure import Result, Run, Setup, markdown
from workloads import STREAM_WRITES

SUITES = {
    "stream": suite_stream.PARTS,
    "scale": suite_scale.PARTS,
    "cache": suite_cache.PARTS,
    "capacity": suite_capacity.PARTS,
    "queries": suite_queries.PARTS,
    "cli": suite_cli.PARTS,
    "cluster": suite_cluster.PARTS,
    "limits": suite_limits.PARTS,
    "pipelines": suite_pipelines.PARTS,
    "columns": suite_columns.PARTS,
    "python": suite_python.PARTS,
    "replica": suite_replica.PARTS,
    "rest": suite_rest.PARTS,
    "soak": suite_soak.PARTS,
    "spark": suite_spark.PARTS,
}
PARTS = {f"{suite}.{part.__name__}": part for suite, parts in SUITES.items() for part in parts}
NEEDS = {"scale.s3": "minio", "queries.vectors": "fashion", "spark.streaming": "java"}
NEEDS |= dict.fromkeys(["cluster.failover", "cluster.small_batches", "replica.s3"], "minio")
NEEDS |= {name: "minio" for name in PARTS if name.startswith(("cache.", "capacity."))}
MIN_ROWS = 2000


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benches/run", description=__doc__)
    choices = f"{', '.join(SUITES)}, or a part of one: {', '.join(PARTS)}"
    parser.add_argument("suites", nargs="*", default=["stream"], help=f"{choices} (default: stream)")
    rows = "writes in the standard stream, with the other workloads in proportion (default: %(default)s)"
    parser.add_argument("--rows", type=int, default=STREAM_WRITES, help=rows)
    parser.add_argument("--minutes", type=float, default=30, help="the length of the soak (default: %(default)s)")
    parser.add_argument("--no-peers", action="store_true", help="measure Pennon alone")
    parser.add_argument("--cache", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--print-needs", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - SUITES.keys() - PARTS.keys():
        parser.error(f"there is no suite {unknown.pop()}; choose from {choices}")
    if not MIN_ROWS <= arguments.rows <= STREAM_WRITES:
        parser.error(f"--rows must be from {MIN_ROWS} to {STREAM_WRITES}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    chosen = [name for name in PARTS if {name, name.split(".")[0]} & set(arguments.suites)]
    data = arguments.cache / "gcide.arrow"
    if arguments.print_needs:
        print(*([] if data.exists() else ["passages"]), *(NEEDS[name] for name in chosen if name in NEEDS))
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
            for name in (name for name in chosen if name.startswith(suite)):
                try:
                    results += PARTS[name](run)
                except Exception:
                    traceback.print_exc()
                    results.append(Result(name, "failed", target="", met=False))
                    failed = True
            heading = f"## {suite} (`--rows {arguments.rows}`, {len(os.sched_getaffinity(0))} cores)"
            print(f"\n{heading}\n\n{markdown(results)}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
