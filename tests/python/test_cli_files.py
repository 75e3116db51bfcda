"""Files as people have them, on their way in and out of the command line."""

import csv
import datetime as dt
import gzip
import io
import json
import random
import zipfile

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from command_line import BAD_INPUT, EXAMPLES, Cli

CSV = (EXAMPLES / "data/notes.csv").read_text()
JSONL = (EXAMPLES / "data/notes.jsonl").read_text()
NOTES = [json.loads(line) for line in JSONL.splitlines()]
IDS = [note["id"] for note in NOTES]


def resaved(date="%Y-%m-%d", above=(), below=(), header=str, order=list, **dialect) -> str:
    """The sample CSV as another program writes it, with CRLF unless told otherwise."""
    names, *rows = csv.reader(io.StringIO(CSV))
    for row in rows:
        row[4] = dt.date.fromisoformat(row[4]).strftime(date)
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([*above, *map(order, [list(map(header, names)), *rows]), *below])
    return text.getvalue()


def workbook() -> bytes:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
    return file.getvalue()


SAME = {
    "as-shipped.csv": CSV.encode(),
    "as-shipped.jsonl": JSONL.encode(),
    "excel-us.csv": resaved("%-m/%-d/%Y", below=[[""] * 6] * 2).encode("utf-8-sig"),
    "excel-uk.csv": resaved("%d/%m/%Y", header=str.title).encode("utf-8-sig"),
    "excel-german.csv": resaved("%d.%m.%Y", delimiter=";", above=[["sep=;"]]).encode(),
    "excel-unicode-text.txt": resaved("%d-%b-%Y", delimiter="\t").encode("utf-16"),
    "excel-macintosh.csv": resaved(lineterminator="\r").encode(),
    "report.csv": resaved("%B %d, %Y", [["My notes", *[""] * 5], []], header=str.upper, order=reversed).encode(),
    "powershell.csv": resaved(above=[["#TYPE System.Object"]], quoting=csv.QUOTE_ALL).encode("utf-16"),
    "powershell.jsonl": JSONL.replace("\n", "\r\n").encode("utf-16"),
    "notepad.jsonl": JSONL.replace("\n", "\r\n").strip().encode("utf-8-sig"),
    "array.json": json.dumps(NOTES).encode(),
    "indented.json": json.dumps(NOTES, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
    "pandas.json": pd.DataFrame(NOTES, dtype=object).to_json().encode(),
    "pandas-indented.json": pd.DataFrame(NOTES, IDS, dtype=object).to_json(indent=2).encode(),
    "jq.json": "\n".join(json.dumps(note, indent=2) for note in NOTES).encode(),
}
REFUSED = {
    "excel-ansi.csv": (resaved().encode("cp1252"), "line 4: it is not UTF-8"),
    "short-years.csv": (resaved("%m/%d/%y").encode(), "line 2: column 'added': '03/02/24' is not a date with a four"),
    "totals.csv": (resaved(below=[["Total", "", "", "38", "", ""]]).encode(), "line 14: it looks like a row of totals"),
    "narrow-column.csv": (resaved("#####").encode(), "line 2: column 'added': '#####' is not a date"),
    "no-mark.csv": (resaved().encode("utf-16-le"), "--encoding utf-16le"),
    "notes.xlsx": (workbook(), "save it as CSV"),
    "notes.csv.gz": (gzip.compress(CSV.encode()), "zcat"),
    "cut-off.json": (json.dumps(NOTES, indent=0)[:-1].encode(), "no closing ']'"),
    "pandas-typo.json": (b'{"id":{"0":"a","1":"b"},"stars":{"0":1,"1":"many"}}', "row 2: column 'stars': 'many'"),
    "uneven.json": (b'{"id":{"0":"a","1":"b"},"stars":{"1":1,"0":2}}', "column 'stars' has other rows than 'id'"),
    "twice.csv": (b"id,stars,stars\na,1,2\n", "line 1: column 'stars' is given twice"),
    "typo.json": (b'[\n{"id": "a"},\n{"id": "b",\n "stars": "many"}]', "line 3: column 'stars': 'many' is not a"),
}


@pytest.fixture
def notes(cli: Cli) -> Cli:
    cli.run("create", "notes", "--like", str(EXAMPLES / "data/notes.csv"), "--key", "id")
    return cli


def test_the_sample_files_load_the_same_however_they_are_saved(notes: Cli) -> None:
    for name, contents in SAME.items():
        (notes.folder / name).write_bytes(contents)
        assert notes.json("upsert", "notes", name)[0]["rows"] == len(NOTES), name
        assert notes.json("get", "notes", *IDS) == NOTES, name
        notes.run("delete", "notes", *IDS)


def test_the_sample_files_give_the_same_types_however_they_are_saved(cli: Cli) -> None:
    for number, (name, contents) in enumerate(SAME.items()):
        [table] = cli.json("create", f"t{number}", "--like", "-", "--key", "id", stdin=contents)
        types = {column["name"].lower(): column["type"] for column in table["columns"]}
        # JSON has no dates, so a string stays one.
        added = "Utf8" if "json" in name else "Date32"
        expected = {"stars": "Int64", "added": added, "vector": "Vector(8 x Float32)"}
        assert types == dict.fromkeys(["id", "title", "text"], "Utf8") | expected, name


def test_what_cannot_be_read_surely_is_refused_with_the_cause(notes: Cli) -> None:
    for name, (contents, cause) in REFUSED.items():
        (notes.folder / name).write_bytes(contents)
        error = notes.run("upsert", "notes", name, "--dry-run", status=BAD_INPUT)[1]
        assert f"{name}: " in error and cause in error, error
    assert notes.json("count", "notes") == [{"rows": 0}]
    notes.run("upsert", "notes", "excel-ansi.csv", "--encoding", "windows-1252")
    assert notes.json("get", "notes", *IDS) == NOTES


def test_like_finds_the_header_of_a_report(cli: Cli) -> None:
    for table, header, options in [
        ("keyless", "Sales 2024\n\nid,Unit price,tax.rate", ()),
        ("keyed", "ID\nid,Unit price,tax.rate", ("--key", "id")),
        ("wrapped", 'Sales\nid,"Unit\nprice",tax.rate', ()),
    ]:
        report = f"{header}\n1,2,3\n".encode()
        cli.run("create", table, "--like", "-", *options, stdin=report)
        cli.run("upsert", table, "-", stdin=report)
        assert cli.json("scan", table) == [{"id": 1, "Unit price": 2, "tax_rate": 3}]


def test_like_picks_types_that_keep_every_value(cli: Cli) -> None:
    file = b"""id,mixed,seen,member_scores,text_emb
9007199254740993,9007199254740993,2024-01-01 01:02:03.1234567Z,"[0.123456789012]","[0.5]"
2,0.5,2024-01-01 01:02:03Z,"[1.5]","[1.5]"
"""
    assert "Vector(1 x Float32)" in cli.run("create", "t", "--like", "-", "--key", "id", stdin=file)[0]
    cli.run("upsert", "t", "-", stdin=file)
    [row] = cli.json("get", "t", "9007199254740993")
    assert (row["id"], row["mixed"], row["member_scores"]) == (2**53 + 1, "9007199254740993", [0.123456789012])
    assert row["seen"] == "2024-01-01T01:02:03.123456700Z"


def test_what_like_accepts_loads(cli: Cli) -> None:
    files = [
        ("id,n,n,n_1,n\n1,2,3,4,5\nid,n,n,n_1,n\n", [{"id": 1, "n": 2, "n_2": 3, "n_1": 4, "n_3": 5}]),
        ("id,a.b,a b\n1,2,3\n", [{"id": 1, "a_b": 2, "a b": 3}]),
        ("id,code\n1,12e345\n", [{"id": 1, "code": "12e345"}]),
        ('{"id":{"4":1,"9":2},"m":{"4":{"a":1},"9":null}}', [{"id": 1, "m": {"a": 1}}, {"id": 2, "m": None}]),
        ('{"id":1,"by":"Ann"}\n{"id":2,"by":["Bo"]}', [{"id": 1, "by": "Ann"}, {"id": 2, "by": '["Bo"]'}]),
    ]
    for number, (file, expected) in enumerate(files):
        for table, key in [(f"keyed{number}", ["--key", "id"]), (f"keyless{number}", [])]:
            cli.run("create", table, "--like", "-", *key, stdin=file.encode())
            cli.run("upsert", table, "-", stdin=file.encode())
            assert cli.json("scan", table) == expected, file

    objects = b'{"from":{"x":1},"to":{"x":2}}'
    cli.run("create", "objects", "--like", "-", stdin=objects)
    cli.run("upsert", "objects", "-", stdin=objects)
    assert cli.json("scan", "objects") == [json.loads(objects)]
    for file, cause in [(b'{"id":1,"n":1,"n":2}', "'n' is given twice"), (b'{"id":[1,2]}', "a key cannot be a list")]:
        assert cause in cli.run("create", "t", "--like", "-", "--key", "id", stdin=file, status=BAD_INPUT)[1]


def test_a_whole_number_that_a_float_column_would_round_is_refused(cli: Cli) -> None:
    cli.load("t", pa.table({"id": [0], "x": [0.5], "xs": [[0.5]]}), "--key", "id")
    for file in ["id,x\n1,9007199254740993", "id;x\n1;-9.007.199.254.740.993,0", '{"id":1,"xs":[9007199254740993]}']:
        assert "would be rounded" in cli.run("upsert", "t", "-", stdin=file.encode(), status=BAD_INPUT)[1], file
    # Exact, as JavaScript prints a float, and with an exponent.
    texts = [str(2**64), "18446744073709552000", "1.8446744073709552e19"]
    cli.run("upsert", "t", "-", stdin="\n".join(["id,x", *(f"{id},{x}" for id, x in enumerate(texts))]).encode())
    assert [row["x"] for row in cli.json("scan", "t")] == [2.0**64] * 3


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_a_named_range_index_of_pandas_is_a_column(cli: Cli, kind: str) -> None:
    frame = pd.DataFrame({"n": range(20_000)}, index=pd.RangeIndex(40_000, 0, -2, name="id"))
    (frame.to_parquet if kind == "parquet" else frame.to_feather)(cli.folder / "rows")
    cli.run("create", "t", "--like", "rows", "--key", "id")
    cli.run("upsert", "t", "rows")
    assert cli.json("get", "t", "40000", "2") == [{"id": 40_000, "n": 0}, {"id": 2, "n": 19_999}]

    # Some of the rows, under the whole frame's metadata, have lost their index.
    pq.write_table(pa.Table.from_pandas(frame)[5:], cli.folder / "some")
    assert "'id'" in cli.run("upsert", "t", "some", status=BAD_INPUT)[1]


def test_a_header_in_double_quotes_is_not_taken_for_a_string(cli: Cli) -> None:
    cli.load("t", pa.table({"id": [1, 2], "first name": ["Ann", "id"]}), "--key", "id")
    for where in ["\"first name\" != 'Ann'", "lower(\"first name\") != 'ann'"]:
        assert "backticks" in cli.run("delete", "t", "--where", where, "--yes", status=BAD_INPUT)[1]
    assert cli.ids("scan", "t", "--where", 'lower(`first name`) = "id"') == [2]


def test_a_name_that_is_like_no_column_gets_the_list_of_them(cli: Cli) -> None:
    _, error = cli.run("create", "t", "--like", "-", "--key", "id", stdin=b'{"data": [1], "page": 1}', status=BAD_INPUT)
    assert "there is no column 'id' among 'data', 'page'" in error


@pytest.mark.parametrize("kind", ["csv", "jsonl", "json"])
def test_records_are_whole_wherever_a_read_ends(cli: Cli, db, kind: str) -> None:
    seed = 8
    print(f"seed {seed}")
    pick = random.Random(seed)
    parts = ['"', '""', "\n", "\r\n", ",", "\\", "{", "}", "]", "é", "🦊", " ", "x" * 300]
    rows = [{"id": id, "text": "." + "".join(pick.choices(parts, k=pick.randrange(30)))} for id in range(12_000)]
    text = io.StringIO()
    if kind == "csv":
        csv.writer(text).writerows([["id", "text"], *(row.values() for row in rows)])
    else:
        text.write(json.dumps(rows) if kind == "json" else "\n".join(map(json.dumps, rows)))
    (cli.folder / "rows").write_bytes(text.getvalue().encode())
    table = db.create_table("t", pa.schema({"id": pa.int64(), "text": pa.string()}), key="id")
    cli.run("upsert", "t", "rows")
    assert table.scan().sort_by("id").to_pylist() == rows


def test_a_folder_is_read_in_counting_order_without_what_is_not_data(cli: Cli) -> None:
    files = {
        "part-2.csv": "ID,n\n1,2\n2,2\n",
        "part-10.jsonl": '{"id": 1, "n": 10, "tag": "late"}',
        "_SUCCESS": "",
        ".part-2.csv.crc": "?",
        "_temporary/part-99.csv": "id,n\n1,99\n",
        "README.txt": "not rows",
    }
    for name, text in files.items():
        (path := cli.folder / "in" / name).parent.mkdir(exist_ok=True)
        path.write_text(text)
    cli.run("create", "t", "--like", "in", "--key", "id")
    assert "skipping in/README.txt" in cli.run("upsert", "t", "in")[1]
    assert cli.json("get", "t", "1", "2") == [{"id": 1, "n": 10, "tag": "late"}, {"id": 2, "n": 2, "tag": None}]
    (cli.folder / "empty").mkdir()
    assert "holds no file" in cli.run("upsert", "t", "empty", status=BAD_INPUT)[1]


def test_a_partitioned_folder_keeps_the_columns_that_are_in_its_names(cli: Cli) -> None:
    rows = pa.table({"id": [1, 2, 3], "year": [2023, 2024, 2024], "place": ["a/b + c", "=", None]})
    pq.write_to_dataset(rows, cli.folder / "in", partition_cols=["year", "place"])
    cli.run("create", "t", "--like", "in", "--key", "id")
    assert cli.run("upsert", "t", "in")[1] == ""
    assert cli.json("get", "t", "1", "2", "3") == rows.to_pylist()


@pytest.mark.parametrize("kind", ["parquet", "arrow", "jsonl", "json", "csv", "tsv"])
def test_an_export_loads_again_unchanged(notes: Cli, kind: str) -> None:
    notes.run("upsert", "notes", "-", stdin=CSV.encode())
    assert notes.json("export", "notes", f"out.{kind}") == [{"rows": len(NOTES), "file": f"out.{kind}"}]
    notes.run("delete", "notes", *IDS)
    notes.run("export", "notes", f"none.{kind}")
    notes.run("upsert", "notes", f"none.{kind}", f"out.{kind}")
    assert notes.json("get", "notes", *IDS) == NOTES


def test_export_takes_a_filter_or_a_search_and_keeps_what_is_there_on_failure(notes: Cli) -> None:
    notes.run("upsert", "notes", "-", stdin=CSV.encode())
    nearest = ("--vector", "[1, 0, 0, 0, 0, 0, 0, 0]", "--limit", "2", "--columns", "id")
    notes.run("export", "notes", "out.parquet", *nearest, "--where", "stars > 0")
    assert pq.read_table(notes.folder / "out.parquet")["id"].to_pylist() == ["n2", "n1"]
    before = {path: path.read_bytes() for path in notes.folder.iterdir() if path.is_file() and path.suffix != ".log"}
    assert "--yes" in notes.run("export", "notes", "out.parquet", status=BAD_INPUT)[1]
    notes.run("export", "notes", "out.parquet", "--yes", "--where", "nope = 1", status=BAD_INPUT)
    assert "--format" in notes.run("export", "notes", "out.xlsx", status=BAD_INPUT)[1]
    assert {p: p.read_bytes() for p in notes.folder.iterdir() if p.is_file() and p.suffix != ".log"} == before


def test_exported_text_is_no_formula(cli: Cli) -> None:
    texts = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "\r=1", "＝1", "a=1"]
    cli.load("t", pa.table({"id": range(-len(texts), 0), "=name": texts}), "--key", "id")

    def exported(*options: str) -> list[list[str]]:
        out, _ = cli.run("export", "t", "-", "--format", "csv", *options)
        return list(map(list, zip(*csv.reader(io.StringIO(out, newline="")), strict=True)))

    ids = ["id", *map(str, range(-len(texts), 0))]
    assert exported() == [ids, ["'=name", *("'" + text for text in texts[:-1]), "a=1"]]
    assert exported("--verbatim") == [ids, ["=name", *texts]]
