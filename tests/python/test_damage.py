"""Damage to any of a table's files is noticed and named, and `repair` gets the table going again."""

import json
import random
import shutil
from pathlib import Path

import lance
import pyarrow as pa
import pytest

import documents
import pennon
from documents import ids, row, rows, vector, word
from harness import Node, Store, wal_entries

QUIET = {"PENNON_MAINTENANCE": "off"}
# Each step's keys, the key that it then deletes, and where its rows end up.
STEPS = [(range(100), 3, "compact"), (range(90, 200), 5, "compact"), (range(190, 300), 7, "flush")]
STEPS.append((range(290, 320), 9, None))
# The versions that the table holds after each step.
STATES = [{}]
for version, (keys, deleted, _) in enumerate(STEPS):
    STATES.append({key: at for key, at in (STATES[-1] | dict.fromkeys(keys, version)).items() if key != deleted})
WHOLE = STATES[-1]


def fill(db, name="docs"):
    docs = documents.create(db, name=name)
    for version, (keys, deleted, job) in enumerate(STEPS):
        docs.upsert(rows(keys, version))
        docs.delete([deleted])
        if job:
            getattr(docs, job)()
    return docs


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A table with rows in two fragments, a generation and the log."""
    folder = tmp_path_factory.mktemp("sound")
    node = Node(Store(str(folder)), (), QUIET, folder / "log")
    try:
        fill(node.db)
    finally:
        node.db.close()
        node.stop()
    return folder / "docs.lance"


def kinds(table):
    """The files that the table needs, by kind."""
    dataset, generation = lance.dataset(table), next(table.glob("_mem_wal/*/*_gen_3"))
    first, second = (fragment.metadata for fragment in dataset.get_fragments())
    shard_manifests = sorted(table.glob("_mem_wal/*/manifest/*.binpb"), key=lambda path: path.stem[::-1])
    versions = sorted(table.glob("_versions/*.manifest"), reverse=True)
    entries = [entry for entry in wal_entries(table.parent) if table in entry.parents]
    found = {
        "data": [table / "data" / second.files[0].path],
        "deletions": [table / first.deletion_file.path(first.id)],
        "index": sorted(table.glob("_indices/*/*")),
        "key index": sorted(table.glob("_keys/*/*")),
        "manifest": versions[-1:],
        "old manifest": versions[:1],
        "shard manifest": shard_manifests[-1:],
        "old shard manifest": shard_manifests[:1],
        "notes": sorted(table.glob("_mem_wal/*/notes/*"), key=lambda path: path.stat().st_mtime_ns)[-1:],
        "log entry": entries[-2:-1],
        "fence": entries[:1],
        "generation data": sorted(generation.glob("data/*")),
        "generation index": sorted(generation.glob("_indices/*/*")),
        "generation key index": sorted(generation.glob("_pk_index/*")),
        "generation manifest": sorted(generation.glob("_versions/*")),
    }
    assert all(found.values())
    return {kind: [path.relative_to(table) for path in paths] for kind, paths in found.items()}


def rewrite(path, change):
    """Under a new inode, since a merge links files."""
    stored = bytearray(path.read_bytes())
    path.unlink()
    path.write_bytes(change(stored))


def flip(path, at):
    rewrite(path, lambda stored: stored[:at] + bytes([stored[at] ^ 4]) + stored[at + 1 :])


def cut(path, at):
    rewrite(path, lambda stored: stored[:at])


def copy(sound, folder, name="docs"):
    return Path(shutil.copytree(sound, folder / f"{name}.lance"))


def test_no_flipped_bit_or_cut_gives_wrong_rows_and_verify_names_each(start_node, sound, folder):
    seed = random.randrange(2**32)
    print("seed", seed)
    rng, damaged = random.Random(seed), {}
    for paths in kinds(sound).values():
        for path in {path.name: path for path in paths}.values():
            for damage in flip, cut:
                name = f"t{len(damaged)}"
                damaged[name] = copy(sound, folder, name) / path
                damage(damaged[name], rng.randrange(damaged[name].stat().st_size))
    copy(sound, folder)
    db = start_node(env=QUIET).db
    reads = [
        lambda docs: documents.versions(docs.scan()) == WHOLE,
        lambda docs: docs.get([0, 3, 150, 250]).to_pylist() == [row(0), row(150, 1), row(250, 2)],
        lambda docs: docs.count("version = 1") == list(WHOLE.values()).count(1),
        lambda docs: sorted(ids(docs.search(text=f"{word(0)} {word(150, 1)} {word(250, 2)}"))) == [0, 150, 250],
        lambda docs: ids(docs.search(vector=vector(150, 1), limit=1, ef=500)) == [150],
    ]
    for name, path in damaged.items():
        named = str(path.relative_to(folder))
        try:
            docs = db.open_table(name)
        except pennon.Damaged as error:
            assert named in str(error)
            continue
        for read in reads:
            try:
                assert read(docs), named
            except pennon.Damaged as error:
                assert named in str(error)
        assert [named in problem for problem in docs.verify()["problems"]] == [True], named
    documents.assert_holds(db.open_table("docs"), WHOLE)


def test_a_flipped_value_in_a_large_file_fails_only_the_reads_that_need_it(start_node, folder):
    node = start_node(env=QUIET)
    docs = documents.create(node.db)
    docs.upsert(rows(range(3000)))
    docs.compact()
    node.stop()
    [data] = folder.glob("docs.lance/data/*")
    flip(data, data.read_bytes().index(vector(1500).tobytes()))
    node.start()
    with pytest.raises(pennon.Damaged, match=data.name):
        docs.get([1500])
    assert docs.get([2999]).to_pylist() == [row(2999)]

    report = node.db.repair_table("docs")
    lost = lost_keys(folder, report)
    assert 1500 in lost and len(lost) == report["rows_lost"] < 200
    assert_repaired(node.db, {key: 0 for key in range(3000) if key not in lost})


def lost_keys(folder, report):
    files = (folder / report["set_aside"]).glob("*.jsonl")
    return {json.loads(line)["id"] for file in files for line in file.read_text().splitlines()}


def assert_repaired(db, expected, name="docs"):
    docs = db.open_table(name)
    assert docs.verify()["problems"] == []
    documents.assert_holds(docs, expected)
    docs.optimize(older_than=0)
    assert documents.versions(docs.scan()) == expected


def without(step):
    """The table if one step's upsert had not happened."""
    held = {}
    for version, (keys, deleted, _) in enumerate(STEPS):
        held |= dict.fromkeys([] if version == step else keys, version)
        held.pop(deleted, None)
    return held


# What the table holds after the repair, and what is said to be lost, where that is anything.
LOSSES = {
    "data": ({key: at for key, at in WHOLE.items() if at != 1}, "110 rows of fragment 1; 110 of their keys"),
    "deletions": (WHOLE | {5: 0}, "the deletion of 1 rows of fragment 0"),
    "manifest": (WHOLE, "version 3: the table is back at version 2"),
    "old manifest": (WHOLE, "the old version 1"),
    "notes": (WHOLE, "applied again"),
    "log entry": (without(3), "the writes in entry"),
    "generation data": (without(2) | {7: 0}, "111 rows of generation"),
}


def test_repair_sets_each_kind_of_file_aside_and_says_what_was_lost(start_node, sound, folder, subtests):
    db = start_node(env=QUIET).db
    for kind, paths in kinds(sound).items():
        with subtests.test(kind):
            name = kind.replace(" ", "_")
            table = copy(sound, folder, name)
            for path in paths:
                cut(table / path, (table / path).stat().st_size // 2)
            halves = {path: (table / path).read_bytes() for path in paths}
            report = db.repair_table(name)
            expected, loss = LOSSES.get(kind, (WHOLE, None))
            assert len(report["problems"]) == len(paths)
            assert [loss in said for said in report["losses"]] == ([True] if loss else []), report
            assert {path: (folder / report["set_aside"] / path).read_bytes() for path in paths} == halves
            assert_repaired(db, expected, name)
            assert documents.versions(lance.dataset(table).to_table()) == expected
            assert db.repair_table(name)["problems"] == []


def test_a_shard_manifest_is_rebuilt_after_cleanup_has_removed_the_earlier_ones(start_node, folder):
    node = start_node(env=QUIET)
    docs = fill(node.db)
    docs.optimize(older_than=0)
    docs.upsert(rows([1000]))
    node.kill()
    cut(max(folder.glob("docs.lance/_mem_wal/*/manifest/*.binpb"), key=lambda path: path.stem[::-1]), 20)
    node.start()
    assert ["applied again" in said for said in node.db.repair_table("docs")["losses"]] == [True]
    assert_repaired(node.db, WHOLE | {1000: 0})


def test_what_the_node_still_holds_in_memory_is_not_lost(start_node, folder):
    node = start_node(env=QUIET)
    fill(node.db)
    files = kinds(folder / "docs.lance")
    for kind in "manifest", "deletions", "log entry":
        flip(folder / "docs.lance" / files[kind][0], 20)
    report = node.db.repair_table("docs")
    assert (len(report["problems"]), report["losses"]) == (3, [])
    node.restart()
    assert_repaired(node.db, WHOLE)


def test_repair_works_on_a_bucket(start_node, minio, sound, folder):
    table, store = copy(sound, folder), minio.new_store()
    files = kinds(table)
    for kind in "key index", "log entry", "generation manifest":
        cut(table / files[kind][0], 0)
    minio.upload(folder, store)
    db = start_node(store=store, env=QUIET).db
    assert len(db.repair_table("docs")["problems"]) == 3
    assert_repaired(db, without(3))


def test_a_table_with_blobs_is_repaired_and_a_damaged_blob_is_reported(start_node, folder):
    node = start_node(env=QUIET)
    files = node.db.create_table(
        "files", pa.schema([("id", pa.int64()), pennon.blob_field("file"), ("n", pa.int8())]), key="id"
    )
    for key, job in enumerate([files.compact, files.flush, files.status]):
        files.upsert([{"id": key, "file": b"blob %d" % key, "n": key}, {"id": 9, "file": None, "n": key}])
        job()
        if key == 0:
            files.delete([9])
            files.compact()
    node.stop()
    [last] = (path for path in folder.glob("files.lance/_blobs/*") if path.read_bytes().startswith(b"blob 2"))
    for path in (
        last,
        *folder.glob("files.lance/_deletions/*"),
        *folder.glob("files.lance/_mem_wal/*/*_gen_3/_versions/*"),
    ):
        flip(path, 2)
    node.start()
    report = node.db.repair_table("files")
    [deletion, blob] = report["losses"]
    assert len(report["problems"]) == 3 and "the deletion of 1 rows" in deletion and last.name in blob
    found = files.get([0, 1]).to_pylist()
    assert [(files.read_blob(stored["file"]), stored["n"]) for stored in found] == [(b"blob 0", 0), (b"blob 1", 1)]


def test_a_table_with_no_sound_version_is_left_as_it_is(start_node, sound, folder):
    table = copy(sound, folder)
    for manifest in table.glob("_versions/*.manifest"):
        flip(manifest, 20)
    before = sorted(table.rglob("*"))
    with pytest.raises(pennon.InvalidInput, match="no sound version is left"):
        start_node(env=QUIET).db.repair_table("docs")
    assert sorted(table.rglob("*")) == before
