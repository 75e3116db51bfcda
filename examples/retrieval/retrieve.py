"""Keeps a folder's PDFs and text files searchable, and answers questions with passages from them."""

import argparse
import hashlib
import re
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import pyarrow as pa
import pypdf

import pennon
from embedder import WIDTH, Embedder

SUFFIXES = {".pdf", ".txt", ".md"}
SCHEMA = pa.schema(
    {
        "source": pa.string(),
        "chunk": pa.int32(),
        "file_hash": pa.string(),
        "place": pa.string(),
        "text": pa.string(),
        "vector": pa.list_(pa.float32(), WIDTH),
    }
)
# Up to 700 characters, which the model reads whole. It ends with a sentence if it can, or else with a word.
PASSAGE = re.compile(r"\S.{0,699}(?:\Z|(?<=[.!?])(?=\s))|\S.{0,699}(?=\s)|\S{1,700}", re.DOTALL)

embedder = cache(Embedder)


def passages(path: Path) -> Iterator[tuple[str, str]]:
    """Each passage's place in the file, and its text."""
    if path.suffix.lower() == ".pdf":
        for number, page in enumerate(pypdf.PdfReader(path).pages, 1):
            yield from ((f"page {number}", text) for text in PASSAGE.findall(page.extract_text()))
        return
    text, line, counted = path.read_text(encoding="utf-8-sig"), 1, 0
    for passage in PASSAGE.finditer(text):
        line += text.count("\n", counted, passage.start())
        counted = passage.start()
        yield f"line {line}", passage[0]


def index_file(table: pennon.Table, path: Path, stored_hash: str | None) -> str:
    """Brings a file's chunks up to date, and says what that took."""
    try:
        file_hash = hashlib.sha256(path.read_bytes()).hexdigest()
        if file_hash == stored_hash:
            return "unchanged"
        found = list(passages(path))
    except (OSError, UnicodeError, pypdf.errors.PyPdfError, pypdf.errors.DependencyError) as error:
        print(printable(f"cannot read {path}: {error}"), file=sys.stderr)
        return "unreadable"
    vectors = embedder()([text for _, text in found])
    rows = [
        {"source": str(path), "chunk": chunk, "file_hash": file_hash, "place": place, "text": text, "vector": vector}
        for chunk, ((place, text), vector) in enumerate(zip(found, vectors, strict=True))
    ]
    # One atomic write: a search sees the old chunks or the new ones, and a file that shrank leaves none behind.
    table.replace(rows, where="source = $source", params={"source": str(path)})
    return "embedded" if rows else "without text"


def index(db: pennon.Database, name: str, folder: Path) -> int:
    indexes = {"vector": pennon.Vector("cosine"), "text": pennon.Text(), "source": pennon.BTree()}
    table = db.create_table(name, SCHEMA, key=["source", "chunk"], indexes=indexes, mode="exist_ok")
    stored = {row["source"]: row["file_hash"] for row in table.scan("chunk = 0", ["source", "file_hash"]).to_pylist()}
    files = sorted(path for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES and path.is_file())
    counts = Counter(index_file(table, path, stored.pop(str(path), None)) for path in files)
    if gone := [source for source in stored if Path(source).is_relative_to(folder)]:
        table.delete(where="source IN $gone", params={"gone": gone})
        counts["removed"] = len(gone)
    print(", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items())) or "no PDFs or text files")
    return int("unreadable" in counts)


def ask(db: pennon.Database, name: str, question: str, limit: int) -> int:
    table, [vector] = db.open_table(name), embedder()([question])
    found = table.search(vector=vector, text=question, limit=limit, columns=["source", "place", "text"])
    for number, row in enumerate(found.to_pylist(), 1):
        print(printable(f"[{number}] {row['source']}, {row['place']}"))
        print(textwrap.indent(textwrap.fill(printable(row["text"]), 100), "    "), end="\n\n")
    return 0


def printable(text: str) -> str:
    """On one line, and without what a terminal would take for a command."""
    return "".join(filter(str.isprintable, " ".join(text.split())))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", help="the node (default: PENNON_SERVER, or else 127.0.0.1:7433)")
    parser.add_argument("--table", default="passages", help="(default: %(default)s)")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("index", help="bring the table up to date with a folder").add_argument("folder", type=Path)
    asking = commands.add_parser("ask", help="print the passages that best answer a question")
    asking.add_argument("question")
    asking.add_argument("--limit", type=int, default=3, help="(default: %(default)s)")
    arguments = parser.parse_args(argv)
    if arguments.command == "index" and not arguments.folder.is_dir():
        parser.error(f"{arguments.folder} is not a folder")
    try:
        with pennon.connect(arguments.server) as db:
            if arguments.command == "index":
                return index(db, arguments.table, arguments.folder.resolve())
            return ask(db, arguments.table, arguments.question, arguments.limit)
    except pennon.Error as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    sys.exit(main())
