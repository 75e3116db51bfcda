"""Checks that each module of `src/` uses only those that `src/lib.rs` lists after it."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src"


def first_names(code: str) -> Iterator[str]:
    """The first name of the path that `code` starts with, or of each path if it starts with a `{...}` group."""
    depth, at_start = 0, True
    for token in re.finditer(r"\w+|\S", code):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if at_start and token[0].isidentifier():
            yield token[0]
        if depth <= 0:
            return
        at_start = depth == 1 and token[0] in "{,"


def upward_uses(file: Path, layers: list[str]) -> Iterator[str]:
    module = [part for part in file.relative_to(SOURCE).with_suffix("").parts if part != "mod"]
    if module[0] not in layers:
        return
    above = layers[: layers.index(module[0])]
    code = re.sub(r"(?m)(^|\s)//.*", r"\1", file.read_text())
    for root in re.finditer(rf"\bcrate::|\b(super::){{{len(module)},}}", code):
        for name in first_names(code[root.end() :]):
            if name in above:
                line = code.count("\n", 0, root.start()) + 1
                yield f"{file.relative_to(SOURCE.parent)}:{line}: `{module[0]}` uses `{name}`, which is above it"


if __name__ == "__main__":
    layers = re.findall(r"(?m)^(?:pub\S* )?mod (\w+);", (SOURCE / "lib.rs").read_text())
    assert layers, "src/lib.rs lists no modules"
    problems = [problem for file in sorted(SOURCE.rglob("*.rs")) for problem in upward_uses(file, layers)]
    sys.exit("\n".join(problems) or None)
