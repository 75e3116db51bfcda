"""Stores besides a folder and MinIO: a real Azurite, and a stand-in that can misbehave."""

import base64
import hmac
import os
import re
import subprocess
import threading
import urllib.parse
import urllib.request
import uuid
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from harness import Store, program

# Of the shared access signatures.
EXPIRY, VERSION = "2999-01-01T00:00:00Z", "2019-12-12"


class Azurite:
    """Microsoft's emulator of Azure Blob Storage on loopback, with one container."""

    def __init__(self, folder: Path) -> None:
        self.key = base64.b64encode(os.urandom(32)).decode()
        options = "--blobHost 127.0.0.1 --blobPort 0 --inMemoryPersistence --silent --skipApiVersionCheck"
        self._process = subprocess.Popen(
            [program("AZURITE_BIN", "azurite-blob"), *options.split(), "--disableTelemetry"],
            cwd=folder,
            env=os.environ | {"AZURITE_ACCOUNTS": f"pennon:{self.key}"},
            stdout=subprocess.PIPE,
            text=True,
        )
        listening = (re.search(r"listens on (\S+)", line) for line in self._process.stdout)
        self.endpoint = f"{next(filter(None, listening))[1]}/pennon"
        create = urllib.request.Request(f"{self.endpoint}/tables?restype=container&{self._account_sas()}", method="PUT")
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(create).close()

    def _signed(self, fields: dict[str, str], lines: list[str]) -> str:
        signature = hmac.digest(base64.b64decode(self.key), "\n".join(lines).encode(), "sha256")
        return urllib.parse.urlencode(fields | {"se": EXPIRY, "sv": VERSION, "sig": base64.b64encode(signature)})

    def _account_sas(self) -> str:
        """Only good for creating the container: Azurite fails on a batch of deletes under an account's signature."""
        lines = ["pennon", "cw", "b", "c", "", EXPIRY, "", "", VERSION, ""]
        return self._signed({"sp": "cw", "ss": "b", "srt": "c"}, lines)

    def _container_sas(self) -> str:
        lines = ["racwdl", "", EXPIRY, "/blob/pennon/tables", "", "", "", VERSION, "c", *[""] * 6]
        return self._signed({"sp": "racwdl", "sr": "c"}, lines)

    def new_store(self, with_sas: bool = False) -> Store:
        env = (
            {"AZURE_STORAGE_SAS_TOKEN": self._container_sas()} if with_sas else {"AZURE_STORAGE_ACCOUNT_KEY": self.key}
        )
        env |= {"AZURE_STORAGE_ACCOUNT_NAME": "pennon", "AZURE_STORAGE_ENDPOINT": self.endpoint}
        return Store(f"az://tables/{uuid.uuid4().hex}", env | {"AZURE_ALLOW_HTTP": "true"})

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._process.stdout.close()


class StandIn(ThreadingHTTPServer):
    """As much of S3's and Google's XML API as a node needs to start and to create a table."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.objects: dict[str, bytes] = {}
        self.requests: list[Message] = []
        self.honours_conditions = True
        # Refuses every request and quotes it, as S3 does when a signature is wrong.
        self.refuses = False
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    server: StandIn

    def answer(self) -> tuple[int, bytes]:
        objects, path = self.server.objects, urllib.parse.unquote(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(self.headers)
        if self.server.refuses:
            return 403, f"<Error>refused {self.path} {self.headers}</Error>".encode()
        if self.command == "PUT":
            only_new = self.headers["If-None-Match"] == "*" or self.headers["x-goog-if-generation-match"] == "0"
            if only_new and self.server.honours_conditions and path in objects:
                return 412, b""
            objects[path] = body
            return 200, b""
        if "list-type" in path:
            prefix = urllib.parse.parse_qs(path.partition("?")[2])["prefix"][0]
            entry = "<Contents><Key>{}</Key><Size>{}</Size><LastModified>2020-01-01T00:00:00Z</LastModified></Contents>"
            sizes = {name.removeprefix("/bucket/"): len(stored) for name, stored in objects.items()}
            listed = "".join(entry.format(*found) for found in sizes.items() if found[0].startswith(prefix))
            return 200, f"<ListBucketResult>{listed}</ListBucketResult>".encode()
        if self.command in ("GET", "HEAD"):
            return (200, objects[path]) if path in objects else (404, b"")
        # S3 deletes by a list of keys.
        key = re.search(rb"<Key>(.*)</Key>", body)
        objects.pop(f"/bucket/{key[1].decode()}" if key else path)
        return 200, b"<DeleteResult><Deleted>%s</Deleted></DeleteResult>" % key[0] if key else b""

    def respond(self) -> None:
        status, body = self.answer()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", '"1"')
        self.send_header("Last-Modified", self.date_time_string())
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = respond

    def log_message(self, *_: object) -> None:
        pass
