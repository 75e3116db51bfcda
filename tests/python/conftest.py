"""Fixtures that run the real binary, from `PENNON_BIN`, on a folder or on a real MinIO."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import pytest

import pennon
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


@pytest.fixture
def start_node(folder: Path, tmp_path: Path) -> Iterator[Callable[..., Node]]:
    """Starts nodes, with more arguments for `pennon serve`. The test fails if one of them panics."""
    nodes: list[Node] = []

    def start(
        *arguments: str, store: Store | None = None, env: dict[str, str] | None = None, under: Sequence[str] = ()
    ) -> Node:
        nodes.append(
            Node(store or Store(str(folder)), arguments, env or {}, tmp_path / f"node-{len(nodes)}.log", under)
        )
        return nodes[-1]

    yield start
    for node in nodes:
        node.db.close()
        node.kill()
    logs = "".join(node.log.read_text(errors="replace") for node in nodes)
    print(logs)
    assert "panicked at" not in logs


@pytest.fixture
def node(start_node: Callable[..., Node]) -> Node:
    return start_node()


@pytest.fixture
def db(node: Node) -> pennon.Database:
    return node.db


@pytest.fixture
def cli(node: Node, tmp_path: Path) -> Cli:
    return Cli(node.address, tmp_path)
