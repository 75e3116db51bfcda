"""The command line, as a user runs it against a real node."""

import datetime as dt
import json
import os
import pty
import select
import signal
import socket
import subprocess
from decimal import Decimal
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from command_line import BAD_INPUT, DENIED, TRY_AGAIN, Cli
from harness import Node, program, walk
from wire import eventually

ROWS = [
    {"id": "007", "rank": 1, "text": "the quick brown fox", "vector": [1.0, 0.0, 0.0]},
    {"id": "b", "rank": 2, "text": 'a "lazy",\nbrown dog', "vector": [0.0, 1.0, 0.0]},
    {"id": "c", "rank": None, "text": "fox and hound", "vector": [0.5, 0.5, 0.25]},
]
INDEXES = ("--vector", "vector:l2", "--text", "text", "--btree", "rank")


@pytest.fixture
def docs(cli: Cli) -> Cli:
    cli.load("docs", pa.Table.from_pylist(ROWS), "--key", "id", *INDEXES)
    return cli


def saved(kind: str) -> bytes:
    table, sink = pa.Table.from_pylist(ROWS), pa.BufferOutputStream()
    if kind == "jsonl":
        return "".join(json.dumps(row) + "\n" for row in ROWS).encode()
    if kind == "csv":
        return str(table.to_pandas().astype({"rank": "Int64"}).to_csv()).encode()
    if kind == "parquet":
        pq.write_table(table, sink)
    else:
        with (pa.ipc.new_file if kind == "arrow" else pa.ipc.new_stream)(sink, table.schema) as writer:
            writer.write_table(table, max_chunksize=2)
    return bytes(sink.getvalue())


@pytest.mark.parametrize("kind", ["parquet", "arrow", "arrows", "jsonl", "csv"])
def test_every_format_gives_the_same_rows_from_a_file_or_a_pipe(cli: Cli, kind: str) -> None:
    (cli.folder / "rows").write_bytes(saved(kind))
    for table, path, stdin in [("file", "rows", b""), ("pipe", "-", saved(kind))]:
        [created] = cli.json("create", table, "--like", path, "--key", "id", *INDEXES, stdin=stdin)
        assert [column["type"] for column in created["columns"]] == ["Utf8", "Int64", "Utf8", "Vector(3 x Float32)"]
        assert cli.json("upsert", table, path, stdin=stdin)[0]["rows"] == 3
        assert cli.json("get", table, "007", "7", "b", "c") == ROWS


def test_like_tells_vectors_from_other_lists(cli: Cli) -> None:
    row = {"id": 1, "e": [0.5] * 8, "embedding": [0.5, 1.5], "place": [51.5, -0.12], "tokens": list(range(8))}
    [created] = cli.json("create", "t", "--like", "-", "--key", "id", stdin=json.dumps(row).encode())
    types = [column["type"] for column in created["columns"][1:]]
    assert types == ["Vector(8 x Float32)", "Vector(2 x Float32)", "List(Float64)", "List(Int64)"]


def test_like_copes_with_what_real_exports_hold(cli: Cli) -> None:
    pa.table({"id": [1, 2, 3, 4]}).to_pandas().iloc[[0, 1, 3]].to_parquet(cli.folder / "picked.parquet")
    (cli.folder / "sparse.jsonl").write_text('{"id": 1, "meta": {}}\n')
    (cli.folder / "hosts.csv").write_text('id,tags,ip\n1,"1,2",192.168.100.101\n')
    for table, file, row in [
        ("picked", "picked.parquet", {"id": 1}),
        ("sparse", "sparse.jsonl", {"id": 1, "meta": "{}"}),
        ("hosts", "hosts.csv", {"id": 1, "tags": "1,2", "ip": "192.168.100.101"}),
    ]:
        cli.run("create", table, "--like", file, "--key", "id")
        cli.run("upsert", table, file)
        assert cli.json("get", table, "1") == [row]
    cli.run("upsert", "sparse", "-", stdin=b'{"id": 2, "meta": {"a": [1]}}')
    cli.run("compact", "sparse")
    assert cli.json("get", "sparse", "2") == [{"id": 2, "meta": '{"a":[1]}'}]


def test_what_scan_prints_as_json_loads_again_unchanged(cli: Cli, node: Node) -> None:
    values = {
        "id": (pa.uint64(), 2**64 - 1),
        "float": (pa.float64(), 0.1 + 0.2),
        "infinite": (pa.float32(), float("-inf")),
        "half": (pa.float16(), np.float16(0.1)),
        "money": (pa.decimal128(30, 4), Decimal("12345678901234567890.0123")),
        "bytes": (pa.binary(), b"\x00\xff"),
        "no_bytes": (pa.binary(), b""),
        "day": (pa.date32(), dt.date(1969, 7, 20)),
        "at": (pa.timestamp("ns", "Europe/Paris"), 1_700_000_000_123_456_789),
        "time": (pa.time64("us"), dt.time(23, 59, 1, 5)),
        "span": (pa.duration("ms"), dt.timedelta(days=-2, milliseconds=5)),
        "nested": (pa.list_(pa.struct({"a": pa.list_(pa.string())})), [{"a": ["x", None]}, None]),
        "map": (pa.map_(pa.string(), pa.int8()), [("k", 1)]),
        "numbered": (pa.map_(pa.int32(), pa.string()), [(1, "v")]),
        "json": (pa.json_(), '{"a":[1,"b"]}'),
    }
    columns = {name: pa.array([value, 0 if name == "id" else None], kind) for name, (kind, value) in values.items()}
    cli.load("one", pa.table(columns), "--key", "id")
    cli.run("create", "two", "--like", "rows.parquet", "--key", "id")
    cli.run("upsert", "two", "-", stdin=cli.run("scan", "one", "--json")[0].encode())
    copy = node.db.open_table("two").get([2**64 - 1, 0])
    assert {name: copy[name].to_pylist() for name in values} == {name: it.to_pylist() for name, it in columns.items()}


def test_searches_take_every_option(docs: Cli) -> None:
    near = ("search", "docs", "--vector", "[1, 0, 0]")
    assert docs.ids(*near) == docs.ids(*near, "--exact") == docs.ids(*near, "--ef", "50") == ["007", "c", "b"]
    assert docs.ids(*near, "--limit", "1", "--offset", "1", "--vector-column", "vector") == ["c"]
    assert docs.ids(*near, "--min-distance", "0.1", "--max-distance", "2") == ["c"]
    assert docs.json(*near, "--where", "rank > $n", "--param", "n=1", "--columns", "id,_distance") == [
        {"id": "b", "_distance": 2}
    ]
    assert docs.ids("search", "docs", "--vector", "-1,0,0", "--limit", "1") == ["b"]
    assert sorted(docs.ids("search", "docs", "--text", "brown fox")) == ["007", "b", "c"]
    assert docs.ids("search", "docs", "--text", "brown fox", "--all-words", "--text-column", "text") == ["007"]
    assert docs.ids("search", "docs", "--text", '"brown dog"') == ["b"]
    assert "_relevance_score" in docs.json(*near, "--text", "fox")[0]
    steps = [json.loads(line) for line in docs.run(*near, "--explain", "--json")[1].splitlines()]
    assert "vector_idx" in [step["index"] for step in steps]


def test_a_parameter_is_never_sql(docs: Cli) -> None:
    assert docs.run("count", "docs", "--where", "id = $id", "--param", "id=x' OR 'a' = 'a")[0] == "0\n"
    assert docs.ids("scan", "docs", "--where", "id = $id", "--param", "id=007") == ["007"]
    assert docs.json("count", "docs", "--where", "rank IN $ranks", "--param", "ranks=[2, 5]") == [{"rows": 1}]


def test_composite_keys_are_rows_of_csv(cli: Cli) -> None:
    cli.load(
        "t", pa.table({"chunk": [0, -1], "source": ["a,b.pdf", "c.pdf"]}), "--key", "source,chunk", "--shards", "2"
    )
    assert cli.json("get", "t", '"a,b.pdf",0') == [{"chunk": 0, "source": "a,b.pdf"}]
    assert "source,chunk" in cli.run("delete", "t", "c.pdf", status=BAD_INPUT)[1]
    cli.run("delete", "t", "c.pdf,-1")
    assert cli.json("scan", "t", "--columns", "chunk") == [{"chunk": 0}]


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_a_bad_row_is_named_and_exactly_the_rows_before_it_are_stored(cli: Cli, kind: str) -> None:
    cli.load("t", pa.table({"id": [0], "n": pa.array([0], pa.int16())}), "--key", "id")
    rows = pa.table({"id": range(30_000), "n": [70_000 if row in (20_000, 20_005) else 1 for row in range(30_000)]})
    getattr(rows.to_pandas(), f"to_{kind}")(cli.folder / f"bad.{kind}", index=False)
    error = cli.run("upsert", "t", f"bad.{kind}", status=BAD_INPUT)[1]
    place = {"csv": "line 20002", "parquet": "row 20001"}[kind]
    assert f"bad.{kind}: {place}: column 'n': 70000 does not fit Int16" in error
    assert "after writing 20,000 rows" in error
    assert cli.json("count", "t") == cli.json("count", "t", "--where", "id < 20000") == [{"rows": 20_000}]


@pytest.mark.parametrize("kind", ["parquet", "arrow", "arrows", "jsonl"])
def test_a_cut_off_file_is_refused(docs: Cli, kind: str) -> None:
    assert "standard input" in docs.run("upsert", "docs", "-", stdin=saved(kind)[:-20], status=BAD_INPUT)[1]


def test_rows_from_an_open_pipe_are_stored_without_waiting_for_more(docs: Cli) -> None:
    with docs.start("upsert", "docs", "-") as upsert:
        upsert.stdin.write(b'{"id": "late"}\n{"id": "unfini')
        upsert.stdin.flush()
        eventually(lambda: docs.ids("get", "docs", "late"))
        upsert.communicate(b'shed"}\n')
    assert docs.ids("get", "docs", "unfinished") == ["unfinished"]


def test_exit_codes_tell_bad_input_from_a_node_that_is_down(docs: Cli, node: Node) -> None:
    for arguments, cause in [
        (("get", "dcos", "a"), "dcos"),
        (("count", "docs", "--where", "rnak < 1"), "rank"),
        (("search", "docs", "--vector", "[1, 2]"), "3"),
        (("upsert", "docs", "absent.csv"), "absent.csv"),
        (("create", "docs", "--like", "rows.parquet"), "docs"),
        (("tables", "--server", "nowhere"), "HOST:PORT"),
    ]:
        assert cause in docs.run(*arguments, status=BAD_INPUT)[1]
    with docs.start("upsert", "docs", "-", "--retry-for", "100ms") as upsert:
        node.kill()
        upsert.communicate(b'{"id": "z"}\n')
    assert upsert.returncode == TRY_AGAIN
    assert node.address in docs.run("tables", "--retry-for", "0", status=TRY_AGAIN)[1]


def test_a_missing_key_has_an_exit_code_of_its_own_and_a_key_is_never_shown(start_node, tmp_path: Path) -> None:
    key = "0123456789abcdef"
    cli = Cli(start_node(env={"PENNON_KEYS": key}).address, tmp_path)
    assert "PENNON_API_KEY" in cli.run("tables", status=DENIED)[1]
    assert "wrong" not in cli.run("tables", "--api-key", "wrong", status=DENIED)[1]
    cli.env["PENNON_API_KEY"] = key
    cli.load("t", pa.table({"id": [1]}))
    assert key not in cli.run("tables", "--help")[0]


def test_tables_are_readable_and_safe_on_a_terminal(cli: Cli) -> None:
    cli.load("t", pa.table({"id": ["\x1b[2Jcafé\u202e\n"], "vector": [[0.25] * 100]}), "--key", "id")
    assert r"| \u{1b}[2Jcafé\u{202e}\n | [0.250, 0.250, 0.250, … 100 values] |" in cli.run("scan", "t")[0]


def test_a_closed_pipe_is_quiet(cli: Cli) -> None:
    cli.load("t", pa.table({"id": range(100_000)}))
    exports = [("export", "t", "-", "--format", kind) for kind in ["csv", "parquet", "arrow", "json"]]
    for command in [("scan", "t"), ("scan", "t", "--json"), *exports]:
        with cli.start(*command) as process:
            assert process.stdout.read(1)
            process.stdout.close()
            assert (process.stderr.read(), process.wait()) == (b"", 0), command


def test_a_terminal_gets_a_progress_bar_and_a_pipe_does_not(cli: Cli) -> None:
    cli.load("t", pa.table({"id": range(100_000)}), "--key", "id")
    assert cli.run("upsert", "t", "rows.parquet")[1] == ""
    screen, terminal = pty.openpty()
    cli.env["TERM"] = "xterm"
    with cli.start("upsert", "t", "rows.parquet", stderr=terminal) as upsert:
        shown = b""
        while b"%" not in shown:
            assert select.select([screen], [], [], 60)[0], shown
            shown += os.read(screen, 4096)
        assert upsert.stdout.read().startswith(b"upserted 100,000 rows")
    os.close(screen)
    os.close(terminal)


def test_jobs_report_what_they_did(docs: Cli, folder: Path) -> None:
    assert docs.json("flush", "docs")[0]["rows_flushed"] == 3
    docs.run("compact")
    docs.run("optimize", "docs", "--older-than", "0", "--retention", "30d")
    [table] = docs.json("status", "--disk")[0]["tables"]
    assert (table["rows"], table["base_rows"]) == (3, 3) and table["disk_bytes"]["data"] > 0
    assert "no problems" in docs.run("verify", "docs")[0]

    [data] = (folder / "docs.lance/data").iterdir()
    data.write_bytes(data.read_bytes().replace(b"hound", b"pound"))
    assert data.name in docs.run("verify", status=1)[0]


def test_drop_asks_on_a_terminal_and_needs_yes_elsewhere(docs: Cli) -> None:
    assert "--yes" in docs.run("drop", "docs", stdin=b"y\n", status=BAD_INPUT)[1]
    for answer, status, left in [(b"\n", 1, "docs\n"), (b"y\n", 0, "")]:
        keyboard, terminal = pty.openpty()
        with docs.start("drop", "docs", stdin=terminal) as drop:
            os.write(keyboard, answer)
            assert (b"[y/N]" in drop.communicate()[1], drop.returncode) == (True, status)
        os.close(keyboard)
        os.close(terminal)
        assert docs.run("tables")[0] == left


def test_overwriting_a_table_needs_consent(docs: Cli) -> None:
    overwrite = ("create", "docs", "--like", "rows.parquet", "--mode", "overwrite")
    assert "--yes" in docs.run(*overwrite, status=BAD_INPUT)[1]
    assert docs.json("count", "docs") == [{"rows": 3}]
    docs.run(*overwrite, "--yes")
    assert docs.json("count", "docs") == [{"rows": 0}]


def test_adopt_serves_a_stock_table(cli: Cli, folder: Path) -> None:
    lance.write_dataset(pa.table({"id": [1, 2, 1], "n": [10, 20, 30]}), folder / "old.lance")
    cli.run("adopt", "old", "--key", "id", status=BAD_INPUT)
    cli.run("adopt", "old", "--key", "id", "--repeated-keys", "keep-last")
    cli.run("upsert", "old", "-", stdin=b"id,n\n2,21\n")
    assert cli.json("get", "old", "1", "2") == [{"id": 1, "n": 30}, {"id": 2, "n": 21}]
    cli.run("drop", "old", "--purge", "--yes")
    assert not walk(folder, "data/*.lance")


def test_serve_names_an_address_that_is_taken(tmp_path: Path) -> None:
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        command = [program("PENNON_BIN"), "serve", "--listen", address]
        serve = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=60, check=False)
    assert serve.returncode != 0 and address in serve.stderr and not serve.stdout


@pytest.mark.parametrize("interrupt", [False, True])
def test_the_demo_loses_nothing_and_leaves_nothing(tmp_path: Path, interrupt: bool) -> None:
    command, env = [program("PENNON_BIN"), "demo", "--json"], os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=env, start_new_session=True) as demo:
        assert Path(json.loads(demo.stdout.readline())["store"]).is_relative_to(tmp_path)
        if interrupt:
            os.killpg(demo.pid, signal.SIGINT)
        steps = {step["step"]: step for step in map(json.loads, demo.stdout)}
    assert demo.returncode == int(interrupt)
    if not interrupt:
        assert (
            steps["check"]["rows"]
            == steps["stream"]["rows"] - steps["rewrite"]["deleted"] + steps["crash"]["acknowledged"]
        )
    assert not list(tmp_path.iterdir())
    with pytest.raises(ProcessLookupError):
        os.killpg(demo.pid, 0)
