"""One TLS port for gRPC, HTTP/1.1 and HTTP/2."""

import asyncio
import os
import ssl
import subprocess
from contextlib import ExitStack

import pytest

import documents
import pennon
import wire
from harness import program

KEY = "0123456789abcdef"


def certify(folder):
    """An authority, `ca.pem`, and the `node.pem` and `node.key` that it has signed."""
    new = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-days", "2"]
    authority = [
        "-subj",
        "/CN=authority",
        "-addext",
        "keyUsage=critical,keyCertSign",
        "-keyout",
        "ca.key",
        "-out",
        "ca.pem",
    ]
    node = ["-subj", "/CN=node", "-CA", "ca.pem", "-CAkey", "ca.key", "-keyout", "node.key", "-out", "node.pem"]
    node += ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=critical,CA:FALSE"]
    for arguments in [authority, node]:
        subprocess.run([*new, *arguments], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return certify(tmp_path_factory.mktemp("tls"))


@pytest.fixture
def node(start_node, files):
    tls = ["--tls-cert", str(files / "node.pem"), "--tls-key", str(files / "node.key")]
    return start_node(*tls, "--max-connections", "8", env={"PENNON_KEYS": KEY})


def count(node, *arguments, **env):
    command = [program("PENNON_BIN"), "--server", node.address, *arguments, "count", "docs"]
    return subprocess.run(command, env=os.environ | {"PENNON_API_KEY": KEY} | env, capture_output=True, text=True)


def test_the_asyncio_client_takes_its_key_and_authority_from_the_environment(node, files, monkeypatch):
    monkeypatch.setenv("PENNON_API_KEY", KEY)
    monkeypatch.setenv("PENNON_TLS_CA", str(files / "ca.pem"))

    async def main():
        async with pennon.connect_async(node.address) as db:
            return await (await documents.create(db)).upsert_stream([documents.rows([1])], return_keys=True)

    assert documents.ids(asyncio.run(main()).keys) == [1]


def test_every_client_is_served_over_tls(node, files):
    authority = str(files / "ca.pem")
    with pennon.connect(node.address, api_key=KEY, tls=authority) as db:
        documents.create(db).upsert(documents.rows(range(3000)))
        assert len(db.open_table("docs").scan()) == 3000
    for counted in [
        count(node, "--tls-ca", authority),
        count(node, PENNON_TLS_CA=authority),
        count(node, "--tls", SSL_CERT_FILE=authority),
    ]:
        assert counted.stdout.replace(",", "").split()[:1] == ["3000"], counted.stderr
    assert (
        wire.request(node, "/status", headers={"x-api-key": KEY}, authority=authority).json["tables"][0]["rows"] == 3000
    )

    context = ssl.create_default_context(cafile=authority)
    context.set_alpn_protocols(["h2", "http/1.1"])
    with wire.Http2(node, context.wrap_socket(wire.connect(node), server_hostname="127.0.0.1")) as client:
        assert client.socket.selected_alpn_protocol() == "h2"
        assert client.ended(client.open("/status", "GET", end=True, authorization=f"Bearer {KEY}"))[":status"] == "200"


def test_clients_refuse_a_node_that_another_authority_signed_and_the_node_refuses_plain_text(node, tmp_path):
    stranger = str(certify(tmp_path) / "ca.pem")
    for tls in [stranger, True, False]:
        with pennon.connect(node.address, api_key=KEY, tls=tls, resend=False) as db, pytest.raises(pennon.Unavailable):
            db.list_tables()
    refused = count(node, "--tls-ca", stranger)
    assert refused.returncode != 0 and "certificate" in refused.stderr
    assert count(node).returncode != 0


def test_unfinished_handshakes_hold_up_nobody(node, files):
    with ExitStack() as stack:
        for _ in range(30):
            stack.enter_context(wire.connect(node)).sendall(b"\x16\x03\x01\x02\x00\x01")
        assert wire.request(node, "/healthz", authority=files / "ca.pem").status == 200


@pytest.mark.parametrize(
    ("certificate", "key", "named"),
    [
        ("missing.pem", "node.key", "missing.pem"),
        ("node.key", "node.key", "no certificate"),
        ("node.pem", "node.pem", "TLS key"),
        ("node.pem", "ca.key", "cannot use the key ca.key"),
    ],
)
def test_a_node_names_the_file_that_it_cannot_use(files, certificate, key, named):
    command = [program("PENNON_BIN"), "serve", "--listen", "127.0.0.1:0", "--tls-cert", certificate, "--tls-key", key]
    ended = subprocess.run(command, cwd=files, capture_output=True, text=True, timeout=wire.SECONDS)
    assert ended.returncode != 0 and named in ended.stderr
