"""Real processes for the tests: Pennon nodes, and the MinIO that they may store to."""

from __future__ import annotations

import json
import os
import shutil
import signal
import socket
import subprocess
import time
import urllib.parse
import urllib.request
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from pyarrow import fs

import pennon

START_SECONDS = 60


def program(variable: str, name: str | None = None) -> str:
    path = os.environ.get(variable) or (name and shutil.which(name))
    assert path and os.access(path, os.X_OK), f"set {variable} to the program's path, or run scripts/test"
    return path


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def walk(folder: Path, pattern: str = "*") -> list[Path]:
    """As `folder.rglob(pattern)`, which fails if a running node removes a folder meanwhile."""
    paths = (Path(parent, name) for parent, folders, files in os.walk(folder) for name in folders + files)
    return [path for path in paths if path.match(pattern)]


def wal_entries(folder: Path) -> list[Path]:
    """The WAL entries in a store, by position."""
    return sorted(folder.glob("*.lance/*_mem_wal/*/wal/*.arrow"), key=lambda path: int(path.stem[::-1], 2))


@dataclass(frozen=True)
class Store:
    """What `--store` names, and the environment that reaches it."""

    location: str
    env: dict[str, str] = field(default_factory=dict)

    def table(self, name: str) -> str:
        return f"{self.location}/{name}.lance"

    @property
    def storage_options(self) -> dict[str, str] | None:
        """For `lance.dataset`."""
        return {name.lower(): value for name, value in self.env.items() if "METADATA" not in name} or None


class Node:
    """A `pennon serve` process. It keeps its address over restarts, so its tables stay usable."""

    def __init__(
        self, store: Store, arguments: tuple[str, ...], env: dict[str, str], log: Path, under: Sequence[str] = ()
    ) -> None:
        """`under` is a command that runs the node in its own process, such as `unshare`."""
        self.store = store
        self.address = "127.0.0.1:0"
        self.log = log
        self._arguments = arguments
        self._env = env
        self._under = under
        self.launch()
        # A test that stops the node wants to hear of it at once.
        self.db = pennon.connect(self.address, resend=False)

    def launch(self) -> None:
        """Returns as soon as the node listens."""
        command = [program("PENNON_BIN"), "serve", "--store", self.store.location, "--listen", self.address]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        inherited["XDG_CACHE_HOME"] = str(self.log.parent / "caches")
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [*self._under, *command, *self._arguments],
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=inherited | self.store.env | self._env,
            )
        line = self.process.stdout.readline()
        if not line.startswith("listening on "):
            self.kill()
            raise AssertionError(f"the node did not start: {line}{self.log.read_text()}")
        self.address = line.split()[2]

    def start(self) -> None:
        """Starts the stopped node again, and waits until `db` has found it."""
        self.launch()
        deadline = time.monotonic() + START_SECONDS
        while True:
            try:
                self.db.list_tables(timeout=START_SECONDS)
                return
            except pennon.Unavailable:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.02)

    def kill(self) -> None:
        """`kill -9`."""
        self.stop(signal.SIGKILL)

    def stop(self, how: signal.Signals = signal.SIGTERM) -> int:
        """Signals the node, and returns its exit status."""
        self.process.send_signal(how)
        return self.wait()

    def wait(self) -> int:
        status = self.process.wait(START_SECONDS)
        self.process.stdout.close()
        return status

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stalls the whole process, as a long pause of its machine would."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def restart(self) -> None:
        """A crash, then a start on the same store."""
        self.kill()
        self.start()


class Minio:
    """A MinIO server on loopback, with one bucket."""

    def __init__(self, folder: Path) -> None:
        address = f"127.0.0.1:{free_port()}"
        user, password = "pennon", uuid.uuid4().hex
        self._env = {
            "AWS_ACCESS_KEY_ID": user,
            "AWS_SECRET_ACCESS_KEY": password,
            "AWS_ENDPOINT": f"http://{address}",
            "AWS_REGION": "us-east-1",
            "AWS_ALLOW_HTTP": "true",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        settings = {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password}
        settings |= dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
        # MinIO keeps a bucket as a folder, and serves those that it finds.
        (folder / "data/bucket").mkdir(parents=True)
        command = [program("MINIO_BIN", "minio"), "server", folder / "data", "--address", address, "--quiet"]
        self._command, self._settings = [*command, "--certs-dir", folder / "certs"], settings
        self.start()

    def start(self) -> None:
        self._process = subprocess.Popen(self._command, env=os.environ | self._settings)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        deadline = time.monotonic() + START_SECONDS
        while True:
            try:
                direct.open(f"{self._env['AWS_ENDPOINT']}/minio/health/cluster", timeout=START_SECONDS).close()
                return
            except OSError:
                if self._process.poll() is not None or time.monotonic() > deadline:
                    self.stop()
                    raise
                time.sleep(0.1)

    def new_store(self) -> Store:
        return Store(f"s3://bucket/{uuid.uuid4().hex}", self._env)

    def read_only(self, store: Store) -> Store:
        """The same store, with temporary keys that may only get and list objects."""
        allowed = {"Effect": "Allow", "Action": ["s3:GetObject", "s3:ListBucket"], "Resource": ["arn:aws:s3:::*"]}
        policy = json.dumps({"Version": "2012-10-17", "Statement": [allowed]})
        form = urllib.parse.urlencode({"Action": "AssumeRole", "Version": "2011-06-15", "Policy": policy})
        user = f"{self._env['AWS_ACCESS_KEY_ID']}:{self._env['AWS_SECRET_ACCESS_KEY']}"
        signed = ["curl", "-sS", "--noproxy", "*", "--aws-sigv4", "aws:amz:us-east-1:sts", "--user", user]
        reply = ElementTree.fromstring(subprocess.check_output([*signed, "-d", form, f"{self._env['AWS_ENDPOINT']}/"]))
        names = {
            "AccessKeyId": "ACCESS_KEY_ID",
            "SecretAccessKey": "SECRET_ACCESS_KEY",
            "SessionToken": "SESSION_TOKEN",
        }
        keys = {f"AWS_{name}": reply.find(f".//{{*}}{tag}").text for tag, name in names.items()}
        return Store(store.location, store.env | keys)

    def upload(self, folder: Path, store: Store) -> None:
        """Copies a folder's files into one of this server's stores."""
        # Amazon's library may ask the machine's metadata service for a region even when it is given one.
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
        bucket = fs.S3FileSystem(
            access_key=self._env["AWS_ACCESS_KEY_ID"],
            secret_key=self._env["AWS_SECRET_ACCESS_KEY"],
            region=self._env["AWS_REGION"],
            endpoint_override=self._env["AWS_ENDPOINT"],
        )
        # File by file, since copying the tree would add an object for each folder.
        for path in filter(Path.is_file, folder.rglob("*")):
            name = f"{store.location.removeprefix('s3://')}/{path.relative_to(folder)}"
            with path.open("rb") as source, bucket.open_output_stream(name, compression=None) as target:
                shutil.copyfileobj(source, target, 8 << 20)

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
