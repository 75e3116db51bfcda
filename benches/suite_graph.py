"""Pennon's graph beside that of `hnsw_rs`, as benches/graph.rs measures them."""

import re
import subprocess
from collections.abc import Iterator

from harness import program
from measure import Grid, Run, show

ROWS = 20_000
EFFORTS = (64, 128)


def linking(run: Run) -> Iterator[Grid]:
    count = run.setup.scaled(ROWS)
    printed = subprocess.check_output([program("GRAPH_BENCH"), run.setup.passages, str(count)], text=True)
    rows = []
    for name, rate, searches in re.findall(r"(\S+) links (\d+) rows/s.*\n((?: .*\n)+)", printed):
        found = (re.search(rf"ef {ef} +recall@10 (\S+), (p50 .*)", searches) for ef in EFFORTS)
        rows.append([f"`{name}`", show(int(rate)), *(", ".join(it.groups()) for it in found)])
    assert len(rows) == 2, printed
    yield Grid([f"{count:,} rows", "Rows linked a second", *(f"Recall@10 at `ef` {ef}" for ef in EFFORTS)], rows)


PARTS = [linking]
