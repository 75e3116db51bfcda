"""PostgreSQL with pgvector, on a loopback port of its own, with its default syncing of every commit."""

import os
import pwd
import secrets
import shutil
import signal
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pyarrow as pa

import workloads
from harness import free_port
from wire import eventually

# Memory enough for the table and its indexes, and no checkpoint during the run.
SETTINGS = {"shared_buffers": "2GB", "maintenance_work_mem": "1GB", "max_wal_size": "8GB", "max_connections": 100}
UPSERT = """INSERT INTO docs VALUES (%s, %s, %s, %s, %b) ON CONFLICT (id) DO UPDATE
    SET source = excluded.source, rank = excluded.rank, text = excluded.text, vector = excluded.vector"""


@contextmanager
def running() -> Iterator[str]:
    """Gives the connection string."""
    # It does not run as root. Any user can reach /var/tmp, which unlike /tmp is never in memory.
    user = "nobody" if os.getuid() == 0 else None
    with tempfile.TemporaryDirectory(prefix="pennon-postgres-", dir="/var/tmp") as scratch:
        folder, port, password = Path(scratch), free_port(), secrets.token_hex()
        programs = Path(os.environ["POSTGRES"]) / "bin"
        (folder / "password").write_text(password)
        shutil.chown(folder, user or os.getuid())
        process = {
            "user": user,
            "group": user and pwd.getpwnam(user).pw_gid,
            "extra_groups": user and [],
            "cwd": folder,
            "stdout": subprocess.DEVNULL,
        }
        create = ["data", "--username=bench", "--auth=scram-sha-256", "--pwfile=password", "--no-locale", "-EUTF8"]
        subprocess.run([programs / "initdb", *create], check=True, **process)
        settings = SETTINGS | {"listen_addresses": "127.0.0.1", "port": port, "unix_socket_directories": ""}
        options = [f"--{name}={value}" for name, value in (settings | {"log_min_messages": "panic"}).items()]
        with subprocess.Popen([programs / "postgres", "-Ddata", *options], **process) as server:
            try:
                ready = [programs / "pg_isready", "--quiet", "--host=127.0.0.1", f"--port={port}"]
                eventually(lambda: subprocess.run(ready).returncode == 0)
                yield f"host=127.0.0.1 port={port} user=bench password={password} dbname=postgres"
            finally:
                server.send_signal(signal.SIGQUIT)


class Vector(bytes):
    """In pgvector's binary form: the length, two unused bytes, and the values."""


class VectorDumper(psycopg.adapt.Dumper):
    # With no type of its own, a value takes its column's.
    format = psycopg.pq.Format.BINARY

    def dump(self, vector: Vector) -> bytes:
        return vector


def connect(address: str) -> psycopg.Connection:
    connection = psycopg.connect(address, autocommit=True)
    connection.adapters.register_dumper(Vector, VectorDumper)
    return connection


def parameters(rows: pa.Table) -> list[tuple]:
    """For `UPSERT`."""
    vectors = (Vector(struct.pack(">HH", len(it), 0) + it.tobytes()) for it in workloads.vectors_of(rows).astype(">f4"))
    return list(zip(*rows.select(["id", "source", "rank", "text"]).to_pydict().values(), vectors, strict=True))


def create(connection: psycopg.Connection, rows: pa.Table, metric: str) -> None:
    """The passages' vectors have unit length, so the cheaper inner product ranks them as cosine does."""
    connection.execute(
        f"""CREATE EXTENSION vector; CREATE TABLE docs (id text PRIMARY KEY, source text, rank bigint, text text,
        vector vector({rows["vector"].type.list_size})); ALTER TABLE docs ALTER vector SET STORAGE PLAIN"""
    )
    with connection.transaction():
        connection.cursor().executemany(UPSERT, parameters(rows))
    connection.execute(
        f"""CREATE INDEX ON docs USING hnsw (vector vector_{"ip" if metric == "cosine" else "l2"}_ops);
        CREATE INDEX ON docs USING gin (to_tsvector('english', text)); CREATE INDEX ON docs (rank)"""
    )
    connection.execute("CHECKPOINT")
