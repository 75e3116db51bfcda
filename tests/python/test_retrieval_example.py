"""The retrieval example, with the real model."""

import pypdf
import pytest
from pypdf.generic import DictionaryObject, NameObject, StreamObject

import retrieve

FILLER = "The committee met on a Tuesday and approved the minutes of its last meeting.\n"


def write_pdf(path, *pages):
    def dictionary(**entries):
        return DictionaryObject({NameObject(f"/{name}"): value for name, value in entries.items()})

    font = dictionary(Type=NameObject("/Font"), Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    writer = pypdf.PdfWriter()
    for text in pages:
        page, content = writer.add_blank_page(600, 800), StreamObject()
        content.set_data(f"BT /F 10 Tf 20 700 Td ({text}) Tj ET".encode())
        page.update(dictionary(Resources=dictionary(Font=dictionary(F=font))))
        page.replace_contents(content)
    writer.write(path)


@pytest.fixture
def run(node, capsys):
    def command(*arguments, status=0):
        assert retrieve.main(["--server", node.address, *map(str, arguments)]) == status
        return "".join(capsys.readouterr())

    return command


def test_a_folder_is_indexed_asked_and_kept_up_to_date(run, db, tmp_path, monkeypatch):
    files = tmp_path / "files"
    files.mkdir()
    write_pdf(files / "nature.pdf", "Volcanoes erupt when magma rises.", "Bees gather nectar and turn it into honey.")
    (files / "it's.txt").write_text(FILLER * 27 + "Sourdough \x1b[2Jrises because wild yeast ferments the flour.\n")
    (files / "old.md").write_text("Trains leave for Paris every hour.")
    assert run("index", files) == "3 embedded\n"

    # These questions share no word with their answers.
    assert run("ask", "Which insects make something sweet?").startswith(f"[1] {files}/nature.pdf, page 2\n    Bees")
    answer = run("ask", "How does bread get airy?", "--limit", 1)
    assert answer.startswith(f"[1] {files}/it's.txt, line 28\n    Sourdough") and "\x1b" not in answer

    embedded, embed = [], retrieve.embedder()
    monkeypatch.setattr(retrieve, "embedder", lambda: lambda texts: embedded.extend(texts) or embed(texts))
    assert run("index", files) == "3 unchanged\n"
    (files / "it's.txt").write_text("Cats sleep all day.")
    (files / "old.md").unlink()
    (files / "broken.pdf").write_text("not a PDF")
    report = run("index", files, status=1)
    assert "1 embedded, 1 removed, 1 unchanged, 1 unreadable" in report and "broken.pdf" in report
    assert embedded == ["Cats sleep all day."]
    stored = sorted(db.open_table("passages").scan()["text"].to_pylist())
    assert [text.split()[0] for text in stored] == ["Bees", "Cats", "Volcanoes"]


@pytest.mark.parametrize(
    "text", [FILLER * 50, "word " * 1000, "x" * 2000, "a. " + "b" * 900 + " c", "one", " \n"], ids=len
)
def test_passages_are_short_and_leave_nothing_out(text):
    passages = retrieve.PASSAGE.findall(text)
    assert all(len(passage) <= 700 for passage in passages)
    assert "".join("".join(passages).split()) == "".join(text.split())
