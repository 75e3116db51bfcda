"""Conditional writes, resending and the change feed, through the command line and so through the Rust client."""

import json
import threading

import pyarrow as pa
import pytest

from command_line import BAD_INPUT, Cli
from harness import Node
from wire import eventually

ROWS = [{"id": id, "source": source, "hash": "h1", "n": 1} for id, source in [("a", "x"), ("b", "x"), ("c", "y")]]


def lines(*rows: dict) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def counts(cli: Cli, *arguments: str, stdin: bytes = b"") -> tuple[int, int, int]:
    [done] = cli.json(*arguments, stdin=stdin)
    return done["applied"], done["skipped"], done["deleted"]


def values(cli: Cli, column: str = "n") -> dict:
    return {row["id"]: row[column] for row in cli.json("scan", "t")}


@pytest.fixture
def table(cli: Cli) -> Cli:
    cli.load("t", pa.Table.from_pylist(ROWS), "--key", "id", "--shards", "2", "--feed", "1h", "--feed-previous", "n")
    return cli


def test_a_patch_changes_only_what_each_row_gives(table: Cli) -> None:
    patches = lines({"id": "a", "n": 2}, {"id": "b", "hash": None}, {"id": "absent", "n": 3})
    assert counts(table, "patch", "t", "-", stdin=patches) == (2, 1, 0)
    assert counts(table, "patch", "t", "-", stdin=b"Source;ID\nz;c\n") == (1, 0, 0)
    changes = [{"n": 2}, {"hash": None}, {"source": "z"}]
    assert table.json("get", "t", "a", "b", "c", "absent") == [a | b for a, b in zip(ROWS, changes, strict=True)]
    assert "line 1: column 'id'" in table.run("patch", "t", "-", stdin=lines({"n": 1}), status=BAD_INPUT)[1]


def test_conditional_upserts_count_what_they_skip(table: Cli) -> None:
    assert counts(table, "upsert", "t", "-", "--if-absent", stdin=b"id,n\na,2\nd,2\n") == (1, 1, 0)
    out, _ = table.run("upsert", "t", "-", "--skip-unchanged", "hash", stdin=b"id,hash,n\nb,h1,3\nc,h2,3\n")
    assert out.startswith("upserted 1 row in") and out.endswith("and skipped 1\n")
    assert values(table) == {"a": 1, "b": 1, "c": 3, "d": 2}


def test_replace_and_delete_by_filter_need_consent_and_a_whole_file(table: Cli) -> None:
    replace = ("replace", "t", "-", "--where", "source = $name", "--param", "name=x")
    assert "2 rows" in table.run(*replace, stdin=b"id,source,n\na,x,5\n", status=BAD_INPUT)[1]
    assert "3 rows" in table.run("delete", "t", "--where", "n = 1", status=BAD_INPUT)[1]
    table.run(*replace, "--yes", stdin=b"id,source,n\na,x,5\nd,x,bad\n", status=BAD_INPUT)
    assert values(table) == {"a": 1, "b": 1, "c": 1}
    assert counts(table, *replace, "--yes", stdin=b"id,source,n\na,x,5\n") == (1, 0, 1)
    assert counts(table, "delete", "t", "--where", "n = 1", "--yes") == (0, 0, 1)
    assert values(table) == {"a": 5}


def test_the_greatest_sequence_wins(cli: Cli) -> None:
    cli.load("t", pa.table({"id": ["a", "b", "c"], "n": [20, 20, 20]}), "--key", "id", "--sequence", "n")
    assert counts(cli, "upsert", "t", "-", stdin=b"id,n\na,19\nb,21\n") == (1, 1, 0)
    assert counts(cli, "delete", "t", "a", "b", "--sequence", "20") == (1, 1, 0)
    assert counts(cli, "delete", "t", "--from", "-", stdin=b"id,n\nb,5\nc,25\n") == (1, 1, 0)
    assert values(cli) == {"b": 21}


def test_configure_changes_only_the_settings_that_it_is_given(table: Cli) -> None:
    table.run("configure", "t", "--wal-gap", "5ms")
    title = table.run("tables", "t")[0].splitlines()[0]
    assert title == "t: key (id), 2 shards, feed kept 1h, previous values of (n), WAL gap 0.005s"
    [info] = table.json("configure", "t", "--feed-previous", "")
    assert (info["feed_seconds"], info["feed_previous"], info["wal_gap_seconds"]) == (3600, [], 0.005)


def test_a_cursor_file_gives_each_change_once(table: Cli) -> None:
    def changes(*options: str) -> list[tuple]:
        rows = table.json("changes", "t", "--cursor-file", "cursor", "--previous", "n", *options)
        return sorted((row["id"], row["_change"], row["n"], row["_previous"]) for row in rows)

    table.run("delete", "t", "c")
    assert changes("--snapshot") == [("a", "insert", 1, None), ("b", "insert", 1, None)]
    table.run("patch", "t", "-", stdin=lines({"id": "a", "n": 2}))
    table.run("delete", "t", "b")
    assert changes("--snapshot") == [("a", "update", 2, {"n": 1}), ("b", "delete", None, {"n": 1})]
    assert changes() == []
    assert len(table.json("changes", "t")) == 6
    assert "--after" in table.run("changes", "t", "--after", "", status=BAD_INPUT)[1]


def test_an_upload_and_a_feed_go_on_through_crashes_with_nothing_twice(table: Cli, node: Node) -> None:
    rows, total = 2000, 10 * 2000
    with table.start("changes", "t", "--follow", "--json") as feed, table.start("upsert", "t", "-", "--json") as upsert:
        try:
            seen = [json.loads(feed.stdout.readline())["id"] for _ in ROWS]
            reader = threading.Thread(target=lambda: seen.extend(json.loads(line)["id"] for line in feed.stdout))
            reader.start()
            for start in range(0, total, rows):
                upsert.stdin.write(lines(*({"id": str(id)} for id in range(start, start + rows))))
                upsert.stdin.flush()
                if start % (4 * rows) == 0:
                    eventually(lambda start=start: str(start) in seen)
                elif start % (4 * rows) == rows:
                    node.restart()
            out, error = upsert.communicate(timeout=120)
            assert (upsert.returncode, json.loads(out)["rows"]) == (0, total), error
            table.run("upsert", "t", "-", stdin=lines({"id": "last"}))
            eventually(lambda: "last" in seen and len(seen) > total + len(ROWS))
        finally:
            feed.kill()
            upsert.kill()
        reader.join()
    assert sorted(seen) == sorted([*map(str, range(total)), "a", "b", "c", "last"])
