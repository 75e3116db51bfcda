"""Tables outside the store, and what a location may be."""

import lance
import pytest

import pennon
from harness import walk
from life_cycle import ADMIN, KEYS, READER, TEAM, create, data_files, held, rows


def test_an_external_table_keeps_its_rows_until_it_is_purged(node, tmp_path):
    db, location = node.db, tmp_path / "elsewhere/docs"
    create(db, "docs", location=location)
    node.restart()
    assert db.list_tables() == ["docs"]
    assert db.describe_table("docs")["external"]
    db.drop_table("docs")
    assert held(lance.dataset(location)) == [(1, "old"), (2, "old")]
    with pytest.raises(pennon.AlreadyExists):
        create(db, "docs", location=location)

    db.register_table("again", location).upsert(rows([2], "new"))
    assert held(db.open_table("again")) == [(1, "old"), (2, "new")]
    assert db.drop_table("again", purge=True)["bytes_removed"] > 0
    assert not data_files(location)
    assert held(create(db, "docs", [3], location=location)) == [(3, "old")]


def test_a_dataset_is_registered_in_place_and_deregistered(node, tmp_path):
    db, first, second = node.db, tmp_path / "first.lance", tmp_path / "second.lance"
    lance.write_dataset(rows([1, 1]), first)
    lance.write_dataset(rows([7]), second)
    with pytest.raises(pennon.InvalidInput, match="repeat a key"):
        db.register_table("docs", first, key="id")
    with pytest.raises(pennon.InvalidInput, match="no Lance table"):
        db.register_table("docs", tmp_path / "nothing.lance")
    assert db.describe_namespace()["tables"] == []

    db.register_table("docs", first, key="id", repeated_keys="keep_last").upsert(rows([2], "new"))
    with pytest.raises(pennon.AlreadyExists):
        db.register_table("docs", second, key="id")
    assert held(db.register_table("docs", second, key="id", mode="overwrite")) == [(7, "old")]
    assert held(lance.dataset(first)) == [(1, "old"), (2, "new")]
    assert db.deregister_table("docs")["location"] == str(second)
    assert db.list_tables() == []
    assert held(lance.dataset(second)) == [(7, "old")]


def test_a_table_registered_under_a_new_name_loses_its_old_one(node):
    db = node.db
    create(db, "old")
    with pytest.raises(pennon.AlreadyExists, match="location of table 'old'"):
        db.register_table("new", "old.lance")
    db.register_table("new", db.deregister_table("old")["location"]).upsert(rows([3]))
    node.restart()
    assert db.list_tables() == db.describe_namespace()["tables"] == ["new"]
    with pytest.raises(pennon.NotFound):
        db.open_table("old", key="id")
    with pytest.raises(pennon.AlreadyExists, match="location of table 'new'"):
        create(db, "old", mode="overwrite")
    assert db.open_table("new").count() == 3


def test_a_location_whose_purge_would_take_other_files_is_refused(db, folder, tmp_path):
    create(db, "docs")
    create(db, "outside", location=tmp_path / "outside")
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/cat.jpg").write_text("cat")
    (tmp_path / "link").symlink_to(tmp_path / "outside")
    for location, reason in [
        (tmp_path / "photos", "holds other files"),
        (folder, "holds the node's store"),
        (folder / "docs.lance/inner.lance", "inside the table"),
        (tmp_path / "outside/inner", "inside the table"),
        (tmp_path / "link", "location of table 'outside'"),
        (folder / ".catalog/new", "NAME.lance"),
    ]:
        with pytest.raises((pennon.InvalidInput, pennon.AlreadyExists), match=reason):
            create(db, "new", location=location)
    assert db.list_tables() == ["docs", "outside"]


def test_a_purge_never_takes_a_table_that_lies_inside_the_folder(db, tmp_path):
    for early in ["first", "second"]:
        lance.write_dataset(rows([1]), tmp_path / early)
    lance.write_dataset(rows([7]), tmp_path / "first/inner.lance")
    with pytest.raises(pennon.InvalidInput, match="holds another table.*inner.lance"):
        db.register_table("outer", tmp_path / "first")

    lance.dataset(tmp_path / "second").create_branch("draft")
    outer = db.register_table("outer", tmp_path / "second", key="id")
    inner = lance.write_dataset(rows([7]), tmp_path / "second/data/later")
    for purge in [
        lambda: db.drop_table("outer", purge=True),
        lambda: create(db, "outer", location=tmp_path / "second", mode="overwrite"),
    ]:
        with pytest.raises(pennon.InvalidInput, match="holds another table.*data/later"):
            purge()
    outer.upsert(rows([2]))
    assert (outer.count(), held(lance.dataset(inner.uri))) == (2, [(7, "old")])


def test_files_that_a_drop_kept_at_home_come_back_under_no_create(node, folder):
    db, home = node.db, folder / "docs.lance"
    create(db, "docs", location=home)
    db.drop_table("docs")
    for mode in ["create", "exist_ok", "overwrite"]:
        with pytest.raises(pennon.AlreadyExists, match="kept its files"):
            create(db, "docs", [3], location=home, mode=mode)
        assert db.describe_namespace()["tables"] == []

    create(db, "docs", [4], location=folder.parent / "elsewhere")
    with pytest.raises(pennon.AlreadyExists, match="kept its files"):
        create(db, "docs", [3], mode="overwrite")
    assert held(db.open_table("docs")) == [(4, "old")]
    assert held(lance.dataset(home)) == [(1, "old"), (2, "old")]


def test_a_damaged_entry_is_not_believed(node, folder, tmp_path):
    create(node.db, "docs", location=tmp_path / "docs1")
    entry = folder / ".catalog/tables/docs"
    entry.write_text(entry.read_text().replace("docs1", "docs2"))
    node.restart()
    with pytest.raises(pennon.Error, match=r"\.catalog/tables/docs is damaged"):
        node.db.drop_table("docs", purge=True)


def test_a_secret_reaches_the_bucket_and_neither_the_store_nor_a_reader(start_node, minio, folder):
    bucket = minio.new_store()
    options, secret = bucket.storage_options, bucket.env["AWS_SECRET_ACCESS_KEY"]
    node = start_node(env={"PENNON_SECRET_ID": options["aws_access_key_id"], "PENNON_SECRET_KEY": secret})
    named = options | {"aws_access_key_id": "env:PENNON_SECRET_ID", "aws_secret_access_key": "env:PENNON_SECRET_KEY"}
    for refused, reason in [
        (options, "may be a secret"),
        (named | {"aws_secret_access_key": "env:PATH"}, "starts with"),
    ]:
        with pytest.raises(pennon.InvalidInput, match=reason) as error:
            create(node.db, "docs", location=bucket.table("docs"), storage_options=refused)
        assert secret not in str(error.value)

    create(node.db, "docs", location=bucket.table("docs"), storage_options=named)
    node.restart()
    assert set(node.db.describe_table("docs")["storage_options"]) == {"aws_endpoint", "aws_region", "aws_allow_http"}
    assert not any(secret.encode() in path.read_bytes() for path in walk(folder) if path.is_file())
    node.db.drop_table("docs")
    assert held(lance.dataset(bucket.table("docs"), storage_options=options)) == [(1, "old"), (2, "old")]


def test_only_an_admin_of_every_table_names_a_location(start_node, tmp_path, monkeypatch):
    monkeypatch.setenv("PENNON_API_KEY", ADMIN)
    node = start_node(env=KEYS)
    node.db.create_namespace("other")
    lance.write_dataset(rows([1]), tmp_path / "theirs")
    with pennon.connect(node.address, api_key=TEAM) as team, pennon.connect(node.address, api_key=READER) as reader:
        team.create_namespace("team")
        create(team, "team/docs")
        for call in [
            lambda: create(team, "team/new", location=tmp_path / "new"),
            lambda: create(team, "team/new", properties={"location": str(tmp_path / "new")}),
            lambda: team.register_table("team/new", tmp_path / "theirs"),
            lambda: team.drop_namespace("other"),
            lambda: team.describe_namespace("other"),
            lambda: reader.create_namespace("mine"),
            lambda: reader.deregister_table("team/docs"),
        ]:
            with pytest.raises(pennon.Denied):
                call()
        assert team.describe_namespace()["namespaces"] == ["team"]
        assert reader.describe_namespace()["namespaces"] == ["other", "team"]
