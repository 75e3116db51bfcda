"""Runs a node for this process alone."""

from __future__ import annotations

import os
import secrets
import shutil
import subprocess
import sysconfig
import tempfile
import weakref
from contextlib import ExitStack

from ._database import Database
from ._errors import InvalidInput, Unavailable
from ._transport import BlockingConnection, Endpoint

# The shell becomes the node. Its child stops the node when standard input closes, so even a Python that is killed,
# as a notebook's is on a restart, leaves none behind.
_TETHER = 'exec 3<&0; (read -r _ <&3; kill 0) > /dev/null 2>&1 & exec "$@"'


def local(store: str | os.PathLike[str] | None = None, *, memory: str | None = None) -> LocalDatabase:
    """Starts a private node on `store`, or else on a temporary folder. `memory` is its budget, such as "2GiB".

    The node stops when the database is closed, or when Python ends. Its program is `PENNON_BIN`, or else the `pennon`
    beside this Python or on the PATH.
    """
    folders = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    program = os.environ.get("PENNON_BIN") or shutil.which("pennon", path=folders)
    if program is None:
        raise InvalidInput("a local node needs the pennon program: install it, or set PENNON_BIN to its path")
    api_key = secrets.token_urlsafe()
    with ExitStack() as cleanup:
        if store is None:
            store = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="pennon-"))
        log = cleanup.enter_context(tempfile.TemporaryFile())
        command = [program, "serve", f"--store={os.fspath(store)}", "--listen=127.0.0.1:0"]
        node = subprocess.Popen(
            ["/bin/sh", "-c", _TETHER, "sh", *command, *([] if memory is None else [f"--memory={memory}"])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env=os.environ | {"PENNON_KEYS": api_key},
            # Interrupting a notebook's cell signals its whole process group.
            start_new_session=True,
        )
        cleanup.enter_context(node)
        cleanup.callback(node.terminate)
        assert node.stdout is not None
        if not (line := node.stdout.readline()).startswith("listening on "):
            log.seek(0)
            raise Unavailable(f"the local node did not start: {log.read().decode(errors='replace').strip()}")
        return LocalDatabase(_Owning(line.split()[2], api_key, cleanup.pop_all()), api_key)


class _Owning(BlockingConnection):
    """Holds the node, which so lives for as long as any of its tables is in use."""

    def __init__(self, address: str, api_key: str, node: ExitStack) -> None:
        # Nothing would start this node again, so there is no point in waiting for it.
        super().__init__(Endpoint(address, api_key, False), resend=False)
        self._stop = weakref.finalize(self, _stop, node, os.getpid())

    async def close(self) -> None:
        await super().close()
        self._stop()


def _stop(node: ExitStack, parent: int) -> None:
    if os.getpid() == parent:
        node.close()


class LocalDatabase(Database):
    """A `Database` on a node of its own. Other clients reach it with `address` and `api_key`."""

    def __init__(self, connection: BlockingConnection, api_key: str) -> None:
        super().__init__(connection)
        self.api_key = api_key
