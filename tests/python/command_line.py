"""The real `pennon` command, pointed at one node."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from harness import program

BAD_INPUT, TRY_AGAIN, DENIED = 2, 3, 4
EXAMPLES = Path(__file__).parents[2] / "examples"


class Cli:
    def __init__(self, address: str, folder: Path) -> None:
        self.folder = folder
        self.env = os.environ | {"PENNON_SERVER": address}

    def start(self, *arguments: str, **streams: int) -> subprocess.Popen[bytes]:
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE) | streams
        return subprocess.Popen([program("PENNON_BIN"), *arguments], env=self.env, cwd=self.folder, **streams)

    def run(self, *arguments: str, stdin: bytes = b"", status: int = 0) -> tuple[str, str]:
        process = self.start(*arguments)
        out, err = process.communicate(stdin, timeout=120)
        assert process.returncode == status, err.decode()
        return out.decode(), err.decode()

    def json(self, *arguments: str, stdin: bytes = b"") -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.run("--json", *arguments, stdin=stdin)[0].splitlines()]

    def ids(self, *arguments: str) -> list[Any]:
        return [row["id"] for row in self.json(*arguments)]

    def load(self, table: str, rows: pa.Table, *options: str) -> None:
        pq.write_table(rows, self.folder / "rows.parquet")
        self.run("create", table, "--like", "rows.parquet", *options)
        self.run("upsert", table, "rows.parquet")
