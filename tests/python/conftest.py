"""Fixtures that run the real binary, from `PENNON_BIN`, on a folder or on a real MinIO."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pytest

import pennon
from cluster import Cluster
from command_line import Cli
from harness import Minio, Node, Store


@pytest.fixture(scope="session")
def minio(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Minio]:
    server = Minio(tmp_path_factory.mktemp("minio"))
    yield server
    server.stop()


@pytest.fixture
def folder(tmp_path: Path) -> Path:
    """The folder that `node` stores to."""
    path = tmp_path / "store"
    path.mkdir()
    return path


@pytest.fixture(params=["folder", "s3"])
def store(request: pytest.FixtureRequest, folder: Path) -> Store:
    """An empty store of each kind in turn."""
    return Store(str(folder)) if request.param == "folder" else request.getfixturevalue("minio").new_store()


@contextmanager
def starter(folder: Path, logs: Path) -> Iterator[Callable[..., Node]]:
    nodes: list[Node] = []

    def start(
        *arguments: str, store: Store | None = None, env: dict[str, str] | None = None, under: Sequence[str] = ()
    ) -> Node:
        nodes.append(Node(store or Store(str(folder)), arguments, env or {}, logs / f"node-{len(nodes)}.log", under))
        return nodes[-1]

    try:
        yield start
    finally:
        for node in nodes:
            node.db.close()
            node.kill()
    said = "".join(node.log.read_text(errors="replace") for node in nodes)
    print(said)
    assert "panicked at" not in said


@pytest.fixture
def start_node(folder: Path, tmp_path: Path) -> Iterator[Callable[..., Node]]:
    """Starts nodes, with more arguments for `pennon serve`. The test fails if one of them panics."""
    with starter(folder, tmp_path) as start:
        yield start


@pytest.fixture(scope="module")
def cluster(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Cluster]:
    """Three nodes on a folder, for tests that harm none of them and drop their tables."""
    with starter(tmp_path_factory.mktemp("store"), tmp_path_factory.mktemp("logs")) as start:
        yield Cluster(start)


@pytest.fixture
def node(start_node: Callable[..., Node]) -> Node:
    return start_node()


@pytest.fixture
def db(node: Node) -> pennon.Database:
    return node.db


@pytest.fixture
def cli(node: Node, tmp_path: Path) -> Cli:
    return Cli(node.address, tmp_path)
