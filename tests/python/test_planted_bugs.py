"""The patches that scripts/plant-bugs applies keep up with the code."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_every_planted_bug_still_applies():
    patches = sorted(ROOT.glob("tests/planted/*.patch"))
    assert patches
    subprocess.run(["git", "apply", "--check", *patches], cwd=ROOT, check=True)
