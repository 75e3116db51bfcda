"""Each file of deploy/ passes its real tool, and the command line in it starts a real node."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

import documents
import pennon
import wire
from harness import free_port, program
from kubernetes import ApiServer, tool
from test_tls import certify

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="systemd and the API server are Linux's")

ROOT = Path(__file__).parents[2]
DEPLOY, CHART = ROOT / "deploy", ROOT / "deploy/helm/pennon"
KEY = "0123456789abcdef"
REQUIRED = {"image": "registry.test/pennon:1", "store": "s3://bucket/tables", "keysSecret": "keys"}


def succeeded(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


def at_free_port():
    """Stands for a node in `wire`."""
    return SimpleNamespace(address=f"127.0.0.1:{free_port()}")


@contextmanager
def serving(folder, command, env):
    """Runs a deployment's command with its paths under `folder`, on a free port of loopback.

    The address that it would advertise is left in the file `advertised`, since nothing here answers at it.
    """
    node = at_free_port()
    (folder / "etc/pennon/keys").mkdir(parents=True, exist_ok=True)
    (folder / "etc/pennon/keys/keys").write_text(KEY)
    (folder / "var/cache/pennon").mkdir(parents=True, exist_ok=True)
    script = f'echo "$PENNON_ADVERTISE" > advertised; unset PENNON_ADVERTISE; exec {program("PENNON_BIN")} "$@"'
    (folder / "pennon").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "pennon").chmod(0o755)

    def moved(text):
        return re.sub(r"(?<![^=])(?=/etc/|/var/)", str(folder), text)

    command = [re.sub(r"(0\.0\.0\.0|127\.0\.0\.1):7433", node.address, moved(word)) for word in command]
    env = {name: moved(value) for name, value in env.items()} | {"PATH": f"{folder}:{os.environ['PATH']}"}
    with subprocess.Popen(command, env=env, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline().startswith("listening on ")
            yield node
            process.terminate()
            assert process.wait(wire.SECONDS) == 0
        finally:
            process.kill()


def assert_takes_writes(node):
    with pennon.connect(node.address, api_key=KEY) as db:
        documents.create(db).upsert(documents.rows([1]))
    assert wire.request(node, "/status").status == 401


def test_the_dockerfile_passes_hadolint_and_its_command_starts_a_node(tmp_path):
    succeeded(run(Path(sys.executable).with_name("hadolint"), "--failure-threshold=style", DEPLOY / "Dockerfile"))
    lines = re.findall(r"(?m)^(?:ENTRYPOINT|CMD) (.*)", (DEPLOY / "Dockerfile").read_text())
    with serving(tmp_path, [word for line in lines for word in json.loads(line)], {"PENNON_KEYS": KEY}) as node:
        assert_takes_writes(node)


def test_the_image_is_built_from_all_that_cargo_needs(tmp_path):
    for pattern in re.findall(r"(?m)^!(.*)", (DEPLOY / "Dockerfile.dockerignore").read_text()):
        for path in ROOT.glob(pattern):
            (copy := tmp_path / path.relative_to(ROOT)).parent.mkdir(exist_ok=True)
            (shutil.copytree if path.is_dir() else shutil.copy)(path, copy)
    described = succeeded(run("cargo", "metadata", "--no-deps", "--offline", "--format-version=1", cwd=tmp_path))
    targets = [target for package in json.loads(described)["packages"] for target in package["targets"]]
    assert "pennon" in [target["name"] for target in targets]
    assert all(Path(target["src_path"]).exists() for target in targets)


def test_the_compose_file_needs_its_secrets_and_starts_a_node(tmp_path, minio):
    # `config` reads files, and calls no engine.
    command = [tool("docker-compose"), "--file", DEPLOY / "compose.yaml", "config", "--format=json"]
    env = {"HOME": str(tmp_path), "DOCKER_HOST": f"unix://{tmp_path}/none", "MINIO_PASSWORD": "password"}
    assert "PENNON_API_KEY" in run(*command, env=env).stderr
    services = json.loads(succeeded(run(*command, env=env | {"PENNON_API_KEY": KEY})))["services"]
    assert {port["host_ip"] for service in services.values() for port in service["ports"]} == {"127.0.0.1"}
    del services["minio"]
    assert [node["environment"]["PENNON_ADVERTISE"] for node in services.values()] == [f"{n}:7433" for n in services]
    service, store = services["node1"], minio.new_store()
    command = ["pennon", *(word.replace("s3://pennon/tables", store.location) for word in service["command"])]
    with serving(tmp_path, command, service["environment"] | store.env | {"HOME": str(tmp_path)}) as node:
        assert_takes_writes(node)
        env = service["environment"] | {"PENNON_SERVER": node.address}
        succeeded(run(program("PENNON_BIN"), *service["healthcheck"]["test"][2:], env=env))


def test_the_unit_passes_systemd_and_starts_a_node(tmp_path):
    text = (DEPLOY / "pennon.service").read_text()
    (unit := tmp_path / "pennon.service").write_text(text.replace("/usr/local/bin/pennon", program("PENNON_BIN")))
    verified = run("systemd-analyze", "verify", unit)
    assert not succeeded(verified) and unit.name not in verified.stderr
    # From 0 to 100, where 100 is a service that may do anything.
    succeeded(run("systemd-analyze", "security", "--offline=true", "--threshold=20", unit))
    env = dict(pair.split("=") for line in re.findall(r"(?m)^Environment=(.*)", text) for pair in line.split())
    env |= {"CREDENTIALS_DIRECTORY": "/etc/pennon/keys", "OPTIONS": ""}
    command = re.sub(r"\$\{?(\w+)\}?", lambda name: env[name[1]], re.search(r"ExecStart=/usr/local/bin/(.*)", text)[1])
    with serving(tmp_path, shlex.split(command), env) as node:
        assert_takes_writes(node)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    server = ApiServer(tmp_path_factory.mktemp("kubernetes"))
    try:
        server.wait_until_ready()
        yield server
    finally:
        server.stop()


def settings(values):
    return [f"--set={name}={value}" for name, value in values.items()]


def test_the_chart_passes_helm_and_refuses_what_would_lose_data(cluster):
    succeeded(cluster.run("helm lint --strict --kube-version=1.34", CHART, *settings(REQUIRED)))
    for name, value in [("image", ""), ("keysSecret", ""), ("store", ""), ("store", "/data")]:
        refused = cluster.run("helm template --kube-version=1.34", CHART, *settings(REQUIRED | {name: value}))
        assert refused.returncode and f"set {name} to" in refused.stderr


@pytest.mark.parametrize("namespace", ["plain", "tls"])
def test_the_chart_is_admitted_as_restricted_and_its_pods_answer_their_probes(cluster, minio, tmp_path, namespace):
    def create(**fields):
        command = f"kubectl create --validate=strict --output=json --namespace={namespace} --filename=-"
        return cluster.run(command, stdin=json.dumps({"apiVersion": "v1", **fields}))

    level = {"pod-security.kubernetes.io/enforce": "restricted"}
    succeeded(create(kind="Namespace", metadata={"name": namespace, "labels": level}))
    store = minio.new_store()
    values = REQUIRED | {"store": store.location, "replicas.count": 2, "nodes.credentialsSecret": "writer"}
    values |= {"nodes.env.AWS_REGION": "us-east-1", "nodes.args": "{--memory=256MiB}", "replicas.cacheGiB": 1}
    values |= {"tls.secret": "tls"} if namespace == "tls" else {}
    rendered = succeeded(cluster.run(f"helm template --dry-run=server -n {namespace} db", CHART, *settings(values)))
    succeeded(cluster.run("kubectl create --validate=strict --dry-run=server --filename=-", stdin=rendered))
    succeeded(cluster.run(f"helm install -n {namespace} db", CHART, *settings(values)))
    installed = json.loads(succeeded(cluster.run(f"kubectl get deploy,svc,pdb -n {namespace} --output=json")))["items"]
    specs = {(item["kind"], item["metadata"]["name"]): item["spec"] for item in installed}

    (tls := tmp_path / "etc/pennon/tls").mkdir(parents=True)
    certify(tls)
    for made, mounted in {"ca.pem": "ca.crt", "node.pem": "tls.crt", "node.key": "tls.key"}.items():
        (tls / made).rename(tls / mounted)
    for name in ["db", "db-replica"]:
        template = specs["Deployment", name]["template"]
        selectors = [specs["Service", name]["selector"], specs["PodDisruptionBudget", name]["selector"]["matchLabels"]]
        assert selectors == [template["metadata"]["labels"]] * 2
        as_root = template["spec"] | {"securityContext": {}}
        assert "violates PodSecurity" in create(kind="Pod", metadata={"name": "root"}, spec=as_root).stderr
        pod = json.loads(succeeded(create(kind="Pod", metadata={"name": name}, spec=template["spec"])))
        (container,) = pod["spec"]["containers"]
        assert ("envFrom" in container) == ("--replica" not in container["args"]) == (name == "db")

        env = {each["name"]: each.get("value", "$(POD_IP)") for each in container["env"]}
        env = {variable: value.replace("$(POD_IP)", "10.1.2.3") for variable, value in env.items()} | store.env
        with serving(tmp_path, [*container.get("command", ["pennon"]), *container["args"]], env) as node:
            for kind in ["startup", "liveness", "readiness"]:
                probe = container[f"{kind}Probe"]["httpGet"]
                ca = tls / "ca.crt" if probe["scheme"] == "HTTPS" else None
                wire.eventually(lambda path=probe["path"], ca=ca: wire.request(node, path, authority=ca).status == 200)
        host = "10-1-2-3.tls.pod.cluster.local" if namespace == "tls" else "10.1.2.3"
        assert (tmp_path / "advertised").read_text() == f"{host}:7433\n"


def test_each_alert_fires_for_its_fault_alone():
    succeeded(run(tool("promtool"), "check", "rules", DEPLOY / "alerts.yaml"))
    succeeded(run(tool("promtool"), "test", "rules", ROOT / "tests/alerts.yaml"))


def test_the_metrics_pass_promtool_and_prometheus_finds_all_that_the_alerts_use(start_node, minio, tmp_path):
    store, keys = minio.new_store(), {"PENNON_KEYS": KEY}
    nodes = [start_node(store=store, env=keys)]
    with pennon.connect(nodes[0].address, api_key=KEY) as db:
        documents.create(db).upsert(documents.rows([1]))
    nodes.append(start_node("--replica", store=store, env=keys))
    for node in nodes:
        text = wire.request(node, "/metrics", headers={"x-api-key": KEY}).body.decode()
        succeeded(run(tool("promtool"), "check", "metrics", input=text))
    job = {"job_name": "pennon", "authorization": {"credentials": KEY}, "scrape_interval": "200ms"}
    job["static_configs"] = [{"targets": [node.address for node in nodes]}]
    (config := tmp_path / "prometheus.yaml").write_text(json.dumps({"scrape_configs": [job]}))
    prometheus, used = at_free_port(), set(re.findall(r"pennon_\w+", (DEPLOY / "alerts.yaml").read_text()))

    def missing():
        try:
            return used - set(wire.request(prometheus, "/api/v1/label/__name__/values").json["data"])
        except (OSError, ValueError):
            return used

    command = [tool("prometheus"), f"--config.file={config}", f"--web.listen-address={prometheus.address}"]
    with subprocess.Popen([*command, f"--storage.tsdb.path={tmp_path}/series", "--log.level=warn"], env={}) as server:
        try:
            wire.eventually(lambda: not missing())
        finally:
            print("missing:", missing())
            server.kill()
