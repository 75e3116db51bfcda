"""Keeps docs/performance.md current.

A suite's tables stand between `<!-- SUITE -->` and `<!-- end -->`, and what is outside those marks is left as it is.
A cell in bold misses its target, and the list of losses is made from the rows that have one.
"""

import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from measure import Grid, Plot, Result, markdown

PAGE = Path(__file__).parents[1] / "docs/performance.md"
LOSSES = "losses"
_BLOCK = re.compile(r"(?ms)^<!-- (\w+) -->\n(.*?)^<!-- end -->$")


def suites() -> list[str]:
    return [name for name, _ in _BLOCK.findall(PAGE.read_text()) if name != LOSSES]


def stamp() -> str:
    commit = subprocess.check_output(["git", "log", "-1", "--format=%h", "--abbrev=7"], cwd=PAGE.parent, text=True)
    processor = re.search(r"(?m)^model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    cores = f"{len(os.sched_getaffinity(0))} cores ({processor[1] if processor else os.uname().machine})"
    return f"Measured at `{commit.strip()}`, on {cores} with {memory:.0f} GiB."


def _replaced(text: str, name: str, content: str) -> str:
    return _BLOCK.sub(lambda it: f"<!-- {name} -->\n\n{content}\n\n<!-- end -->" if it[1] == name else it[0], text)


def _misses(table: str) -> list[str]:
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split(" | ")] for line in table.splitlines())
    found = []
    for row in rows:
        columns = [name for name, cell in zip(header, row, strict=True) if cell.startswith("**")]
        if columns == ["Met"]:
            peer = row[header.index("Peer")].rpartition(":")[0]
            found.append(f"{row[0]}, beside {peer}" if peer else row[0])
        elif columns:
            found.append(f"{row[0]} ({'; '.join(columns)})")
    return found


def losses(text: str) -> str:
    lines = []
    for block in _BLOCK.finditer(text):
        misses = [miss for table in re.findall(r"(?m)(?:^\|.*\n)+", block[2]) for miss in _misses(table)]
        if misses:
            heading = re.findall(r"(?m)^#+ (.*)", text[: block.start()])[-1]
            anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
            lines += [f"- [{heading}](#{anchor})", *(f"  - {miss}" for miss in misses)]
    return "\n".join(lines) or "Every row meets its target."


def update(suite: str, results: Sequence[Result | Grid | Plot], caveat: str) -> None:
    parts = [f"`benches/run {suite}`. {stamp()} {caveat}".strip(), markdown(results)]
    for plot in (it for it in results if isinstance(it, Plot)):
        plot.draw(PAGE.parent / (file := f"performance-{suite}-{plot.name}.svg"))
        parts.append(f"![{plot.caption}]({file})")
    text = _replaced(PAGE.read_text(), suite, "\n\n".join(parts))
    PAGE.write_text(_replaced(text, LOSSES, losses(text)))
