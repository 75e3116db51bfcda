"""A real Kubernetes API server on loopback, with its etcd. It has no kubelet, so it admits pods and runs none."""

import json
import os
import subprocess
import time
import uuid
from pathlib import Path

from harness import free_port

START_SECONDS = 240


def tool(name: str) -> str:
    folder = os.environ.get("DEPLOY_TOOLS")
    assert folder, "set DEPLOY_TOOLS to the folder that has helm and the other tools, or run scripts/test"
    return f"{folder}/{name}"


class ApiServer:
    def __init__(self, folder: Path) -> None:
        token, port = uuid.uuid4().hex, free_port()
        etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        subprocess.run(["openssl", "genrsa", "-out", folder / "signing.key", "2048"], check=True, capture_output=True)
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": f"{folder}/apiserver.crt"}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "config").write_text(json.dumps(config))
        # Nothing of the user's, so that no tool can find another cluster.
        self._env = {"HOME": str(folder), "KUBECONFIG": str(folder / "config")}
        commands = {
            "etcd": {
                "data-dir": folder / "etcd",
                "listen-client-urls": etcd,
                "advertise-client-urls": etcd,
                "listen-peer-urls": peer,
                "initial-advertise-peer-urls": peer,
                "initial-cluster": f"default={peer}",
            },
            "kube-apiserver": {
                "etcd-servers": etcd,
                "bind-address": "127.0.0.1",
                "advertise-address": "127.0.0.1",
                "endpoint-reconciler-type": "none",
                "secure-port": port,
                "cert-dir": folder,
                "token-auth-file": folder / "tokens",
                "authorization-mode": "RBAC",
                "service-cluster-ip-range": "10.0.0.0/24",
                "service-account-issuer": "https://127.0.0.1",
                "service-account-key-file": folder / "signing.key",
                "service-account-signing-key-file": folder / "signing.key",
            },
        }
        self._log, self._processes = folder / "log", []
        with self._log.open("w") as log:
            for name, flags in commands.items():
                command = [tool(name), *(f"--{flag}={value}" for flag, value in flags.items())]
                self._processes.append(subprocess.Popen(command, env=self._env, stdout=log, stderr=log))

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while "Serving securely" not in self._log.read_text() or self.run("kubectl get --raw /readyz").returncode:
            is_running = all(process.poll() is None for process in self._processes)
            assert is_running and time.monotonic() < deadline, self._log.read_text()[-4000:]
            time.sleep(0.5)

    def run(self, command: str, *arguments: str | Path, stdin: str = "") -> subprocess.CompletedProcess[str]:
        """`command` is `helm` or `kubectl`, and its first words."""
        name, *words = command.split()
        whole = [tool(name), *words, *arguments]
        return subprocess.run(whole, env=self._env, input=stdin, capture_output=True, text=True)

    def stop(self) -> None:
        for process in self._processes:
            process.kill()
            process.wait()
