"""Holds docs/commands.md to the program's own help. `PENNON_UPDATE_DOCS=1` writes it anew."""

import os
import re
import shlex
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest

from harness import program

PAGE = Path(__file__).parents[2] / "docs/commands.md"
INTRODUCTION = """# Commands

This page is the output of `pennon COMMAND -h`, and a test keeps it so. Each client command also takes the client
options of the first section. [The command line](cli.md) has what the commands share.
"""


def pennon(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([program("PENNON_BIN"), *arguments], capture_output=True, text=True, env={}, check=False)


def helps(*command: str) -> Iterator[tuple[str, str]]:
    text = pennon(*command, "-h").stdout
    yield " ".join(["pennon", *command]), re.sub(r"\nClient options:\n(.+\n)+", "", text) if command else text
    for listing in re.findall(r"\nCommands:\n((?:.+\n)+)", text):
        for name in re.findall(r"(?m)^  (?!help )(\S+)", listing):
            yield from helps(*command, name)


@pytest.fixture(scope="module")
def commands() -> dict[str, str]:
    return dict(helps())


def test_the_reference_is_the_help(commands: dict[str, str]) -> None:
    sections = [f"\n## {name}\n\n```text\n{text.strip()}\n```\n" for name, text in commands.items()]
    page = re.sub(r"(?m) +$", "", INTRODUCTION + "".join(sections))
    if os.environ.get("PENNON_UPDATE_DOCS"):
        PAGE.write_text(page)
    assert PAGE.read_text() == page, "run this test again with PENNON_UPDATE_DOCS=1"


def test_every_command_has_examples_that_it_accepts(commands: dict[str, str]) -> None:
    for name, text in commands.items():
        examples = re.findall(r"(?m)^  (?:.* )?pennon (.*)", text.partition("\nExample")[2])
        assert examples or "\nCommands:" in text, f"`{name} --help` has no example"
        for example in examples:
            words = shlex.split(re.split(r" (?:>+|#|\|) ", example)[0])
            # A client whose arguments are in order gets as far as the address. The other two would start a node.
            if words[0] not in ["serve", "demo"]:
                assert "--server" not in example
                assert "is not an address" in pennon("--server", "nowhere", *words).stderr, example
