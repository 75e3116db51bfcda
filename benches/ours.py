"""Pennon as the benchmarks drive it: the real binary on default settings, from the Python client."""

import ctypes
import re
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import pennon
from harness import Minio, Node, Store
from measure import Figures, Setup, VectorTrial, own_process, p50_ms, seconds
from relay import Relay
from workloads import Workload

INDEXES = {"text": pennon.Text(), "rank": pennon.BTree(), "topic": pennon.BTree()}
SLOW_PUT_SECONDS = 0.05


@contextmanager
def running(setup: Setup, *arguments: str, store: Store | None = None, env: dict | None = None) -> Iterator[Node]:
    """A node on `store`, or else on a folder that goes with it."""
    folder = setup.new_folder()
    node = Node(store or Store(str(folder)), arguments, env or {}, setup.new_folder() / "log")
    try:
        yield node
        node.stop()
    except Exception as error:
        raise RuntimeError(f"the node's log ends with:\n{node.log.read_text()[-4000:]}") from error
    finally:
        node.kill()
        shutil.rmtree(folder)


def relay_slowly(target: str) -> str:
    return Relay(target, SLOW_PUT_SECONDS).address


@contextmanager
def on_minio(setup: Setup, *, slow: bool = False) -> Iterator[Store]:
    with ExitStack() as stack:
        minio = Minio(setup.new_folder())
        stack.callback(minio.stop)
        store = minio.new_store()
        if slow:
            # In a process of its own, so that it does not wait for the writers' interpreter.
            target = store.env["AWS_ENDPOINT"].removeprefix("http://")
            address = stack.enter_context(own_process()).submit(relay_slowly, target).result()
            store = Store(store.location, store.env | {"AWS_ENDPOINT": f"http://{address}"})
        yield store


def create(node: Node, workload: Workload, name: str = "docs", **options) -> pennon.Table:
    schema = workload.writes.schema
    indexes = {"vector": pennon.Vector(workload.metric)} | {c: INDEXES[c] for c in schema.names if c in INDEXES}
    return node.db.create_table(name, schema, key="id", indexes=indexes, **options)


def shard_total(table: pennon.Table, figure: str) -> int:
    return sum(shard[figure] for shard in table.status()["shards"])


def wait_until_linked(table: pennon.Table) -> None:
    while shard_total(table, "unlinked_rows"):
        time.sleep(0.02)


def cpu_seconds(node: Node) -> float:
    clock = ctypes.c_int()
    assert ctypes.CDLL(None).clock_getcpuclockid(node.process.pid, ctypes.byref(clock)) == 0
    return time.clock_gettime(clock.value)


class Spent(NamedTuple):
    seconds: float
    cpu: float


def spent(node: Node, call: Callable[[], object]) -> Spent:
    before = cpu_seconds(node)
    return Spent(seconds(call), cpu_seconds(node) - before)


def wait_until_idle(node: Node, quiet_seconds: float = 1) -> None:
    """Until linking, flushing and merging have nothing to do for that long."""
    while spent(node, lambda: time.sleep(quiet_seconds)).cpu > 0.035 * quiet_seconds:
        pass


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
