"""Pennon as the benchmarks drive it: the real binary on default settings, from the Python client."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pennon
from harness import Node, Store
from measure import Figures, Setup, VectorTrial, p50_ms
from workloads import Workload

INDEXES = {"text": pennon.Text(), "rank": pennon.BTree(), "topic": pennon.BTree()}


@contextmanager
def running(setup: Setup, *arguments: str, store: Store | None = None, env: dict | None = None) -> Iterator[Node]:
    """A node on `store`, or else on a new folder."""
    node = Node(store or Store(str(setup.new_folder())), arguments, env or {}, setup.new_folder() / "log")
    try:
        yield node
        node.stop()
    except Exception as error:
        raise RuntimeError(f"the node's log ends with:\n{node.log.read_text()[-4000:]}") from error
    finally:
        node.kill()


def create(node: Node, workload: Workload, **options) -> pennon.Table:
    schema = workload.writes.schema
    indexes = {"vector": pennon.Vector(workload.metric)} | {c: INDEXES[c] for c in schema.names if c in INDEXES}
    return node.db.create_table("docs", schema, key="id", indexes=indexes, **options)


def shard_total(table: pennon.Table, figure: str) -> int:
    return sum(shard[figure] for shard in table.status()["shards"])


def wait_until_linked(table: pennon.Table) -> None:
    while shard_total(table, "unlinked_rows"):
        time.sleep(0.02)


def cpu_seconds(node: Node) -> float:
    ticks = Path(f"/proc/{node.process.pid}/stat").read_text().split()[13:15]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def wait_until_idle(node: Node) -> None:
    """Until linking, flushing and merging have nothing to do for a second."""
    busy = True
    while busy:
        before = cpu_seconds(node)
        time.sleep(1)
        busy = cpu_seconds(node) - before > 0.035


def process_figure(node: Node, file: str, name: str) -> int:
    return int(re.search(rf"{name}:\s*(\d+)", Path(f"/proc/{node.process.pid}/{file}").read_text())[1])


def peak_mib(node: Node) -> float:
    return process_figure(node, "status", "VmHWM") / 1024


def vector_search(table: pennon.Table, where: str | None = None):
    return lambda query, ef=None: table.search(vector=query, where=where, columns=["id"], ef=ef)


def text_search(table: pennon.Table):
    return lambda words: table.search(text=words, columns=["id"])


def reads(table: pennon.Table, workload: Workload, trial: VectorTrial, efforts: Sequence = (None,)) -> Figures:
    return trial.run(vector_search(table), efforts) | {
        "text_ms": p50_ms(text_search(table), workload.text_queries()),
        "get_ms": p50_ms(lambda key: table.get([key]), workload.some_keys()),
    }
