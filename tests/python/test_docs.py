"""Follows the README and the manual word for word, in an empty home folder, against the real binary.

A page's `sh` blocks run in one shell and its `python` blocks in one interpreter, in the page's order. A block whose
opening line also says `no-run` is left out. A `text output` block must appear in what the block before it printed,
with `…` for anything.
"""

import os
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import pytest

from harness import program

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("examples/**/README.md"))]
DEFAULT_PORT = "7433"
REACHES_OUT = re.compile(r"\b(s3|gs|az|abfss)://|\b(pip|cargo) install\b|0\.0\.0\.0")

# Each reads the names of files on standard input, runs them, and writes a line to the descriptor $DONE after each.
INTERPRETERS = {
    "sh": [
        "bash",
        "-eo",
        "pipefail",
        "-c",
        'while read -r block; do source "$block" < /dev/null; echo >&"$DONE"; done',
    ],
    "python": [
        sys.executable,
        "-uc",
        "import os, sys\nnames = {'__name__': '__main__'}\nfor block in map(str.strip, sys.stdin):\n"
        "    exec(compile(open(block).read(), block, 'exec'), names)\n    os.write(int(os.environ['DONE']), b'\\n')",
    ],
}

# The manual leaves the address to its default, and a test must use a port that is its own.
SERVE_ON_OWN_PORT = """#!/bin/sh
case " $* " in *" --listen"*) ;; " serve "*) exec "$PENNON_BIN" "$@" --listen "$PENNON_SERVER" ;; esac
exec "$PENNON_BIN" "$@"
"""


class Block(NamedTuple):
    line: int
    kind: str
    text: str


def blocks(page: Path) -> list[Block]:
    text = page.read_text()
    found = re.finditer(r"^( *)```(.*)\n((?:.*\n)*?)\1```$", text, re.MULTILINE)
    return [Block(text.count("\n", 0, it.start()) + 1, it[2], re.sub(f"(?m)^{it[1]}", "", it[3])) for it in found]


def name(page: Path) -> str:
    return str(page.relative_to(ROOT))


@contextmanager
def interpreter(kind: str, home: Path, env: dict[str, str], log: Path) -> Iterator:
    """Gives a function that runs a file, and says whether it succeeded."""
    done, report = os.pipe()
    with log.open("a") as out, open(done) as reports:
        options = {"stdin": subprocess.PIPE, "stdout": out, "stderr": out, "pass_fds": [report], "text": True}
        env = env | {"DONE": str(report)}
        with subprocess.Popen(INTERPRETERS[kind], cwd=home, env=env, start_new_session=True, **options) as process:
            os.close(report)

            def run(file: Path) -> bool:
                print(file, file=process.stdin, flush=True)
                # What the page started in the background holds the pipe open, so its end tells nothing.
                while not select.select([reports], [], [], 0.1)[0]:
                    if process.poll() is not None:
                        return False
                return bool(reports.readline())

            try:
                yield run
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize("page", [p for p in PAGES if any(b.kind in INTERPRETERS for b in blocks(p))], ids=name)
@pytest.mark.timeout(120)
def test_the_examples_work(page: Path, tmp_path: Path, start_node) -> None:
    for line, kind, text in blocks(page):
        assert kind not in INTERPRETERS or not REACHES_OUT.search(text), f"mark {name(page)}:{line} as no-run"
    if any(block.kind == "sh" and "pennon serve" in block.text for block in blocks(page)):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
    else:
        address = start_node().address
    home, programs, log = tmp_path / "home", tmp_path / "bin", tmp_path / "printed"
    shutil.copytree(ROOT / "examples", home / "examples")
    programs.mkdir()
    (programs / "pennon").write_text(SERVE_ON_OWN_PORT)
    (programs / "pennon").chmod(0o755)
    env = {
        "HOME": str(home),
        "LANG": "C.UTF-8",
        "PATH": os.pathsep.join([str(programs), str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PENNON_BIN": os.path.abspath(program("PENNON_BIN")),
        "PENNON_SERVER": address,
        "PYTHONPATH": str(ROOT / "python"),
    }
    with ExitStack() as stack:
        run = {kind: stack.enter_context(interpreter(kind, home, env, log)) for kind in INTERPRETERS}
        printed = ""
        for line, kind, text in blocks(page):
            text = text.replace(f":{DEFAULT_PORT}", address[address.index(":") :])
            if kind in run:
                (file := tmp_path / f"line-{line}").write_text(text)
                before = log.stat().st_size
                succeeded = run[kind](file)
                printed = log.read_bytes()[before:].decode()
                assert succeeded, f"{name(page)}:{line} failed:\n{printed}"
            elif kind == "text output":
                pattern = ".*?".join(map(re.escape, text.strip().split("…")))
                assert re.search(pattern, printed, re.DOTALL), f"{name(page)}:{line} is not in:\n{printed}"
    assert "panicked at" not in log.read_text()


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_the_links_lead_somewhere(page: Path) -> None:
    def prose(file: Path) -> str:
        return re.sub(r"(?ms)^ *```.*?^ *```$", "", file.read_text())

    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", re.sub("`.*?`", "", prose(page))):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", prose(target))
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], path


def test_the_index_names_every_page() -> None:
    linked = re.findall(r"\]\(([\w-]+\.md)\)", (ROOT / "docs/README.md").read_text())
    assert {page.name for page in ROOT.glob("docs/*.md")} == {"README.md", *linked}
