"""A match never names the wrong record, regardless of how other clients modify the table."""

import os
import random
import sqlite3
from pathlib import Path

import pytest

import sqlcbir
from sqlcbir.errors import OptionError
from sqlcbir.store.linked_tables import setup

CHANGES = {
    "deleted": "DELETE FROM objects WHERE id = 3",
    "set to NULL": "UPDATE objects SET photo = NULL WHERE id = 3",
    "replaced": "UPDATE objects SET photo = :new WHERE id = 3",
    "its key reused": "INSERT OR REPLACE INTO objects (id, photo) VALUES (3, :new)",
}


def drop_triggers(museum):
    for (name,) in museum.fetch_rows("SELECT name FROM sqlite_schema WHERE type = 'trigger' AND tbl_name = 'objects'"):
        museum.external_connection.execute(f"DROP TRIGGER {name}")


@pytest.mark.parametrize("has_triggers", [True, False])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_stale_image_is_excluded_from_results_before_next_ingest(ingested_museum, change, has_triggers):
    if not has_triggers:
        drop_triggers(ingested_museum)
    ingested_museum.external_connection.execute(change, {"new": ingested_museum.make_jpeg(99)})
    assert ingested_museum.search_keys() == [1, 2, 4, 5, 6]
    assert len(ingested_museum.collection.search(ingested_museum.make_jpeg(3), 5)) == 5
    assert not ingested_museum.collection.lookup(ingested_museum.make_jpeg(3))
    with pytest.raises(OptionError, match="sqlcbir ingest"):
        ingested_museum.collection.search(key=3)
    ingested_museum.ingest()
    assert (ingested_museum.find_key(3), ingested_museum.find_key(99)) == (None, 3 if ":new" in change else None)
    assert ingested_museum.collection.info()["images"] == 5 + (":new" in change)


def test_image_keeps_id_after_key_and_title_change(ingested_museum):
    image_id = ingested_museum.collection.search(key=3)[0].id
    ingested_museum.external_connection.execute("UPDATE objects SET id = 30, name = 'Urn' WHERE id = 3")
    match = ingested_museum.collection.search(key=30)[0]
    assert (match.id, match.key, match.title) == (image_id, 30, "Urn")


def test_replaced_file_is_excluded_from_results(museum):
    Path("a.jpg").write_bytes(museum.make_jpeg(20))
    museum.external_connection.execute("INSERT INTO objects (id, photo) VALUES (20, 'a.jpg')")
    museum.ingest(table="objects", column="photo")
    Path("a.jpg").write_bytes(museum.make_jpeg(21))
    assert museum.find_key(20) is None
    museum.ingest()
    assert museum.find_key(21) == 20


def test_touched_file_whose_name_extends_the_database_name_stays_in_results(museum):
    Path("museum.db.jpg").write_bytes(museum.make_jpeg(20))
    museum.external_connection.execute("INSERT INTO objects (id, photo) VALUES (20, 'museum.db.jpg')")
    museum.ingest(table="objects", column="photo")
    os.utime("museum.db.jpg", (1, 1))
    assert museum.find_key(20) == 20


@pytest.mark.parametrize("create_link", [os.link, os.symlink])
def test_record_path_that_links_to_the_database_is_not_opened(museum, monkeypatch, create_link):
    Path("a.jpg").write_bytes(museum.make_jpeg(20))
    museum.external_connection.execute("INSERT INTO objects (id, photo) VALUES (20, 'a.jpg')")
    museum.ingest(table="objects", column="photo")
    os.remove("a.jpg")
    create_link("museum.db", "a.jpg")
    museum.external_connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
    # With an equal size, only the identity check prevents the read.
    museum.external_connection.execute("UPDATE cbir_images SET size = ?", (os.path.getsize("museum.db"),))
    opened_paths = []
    monkeypatch.setattr("sqlcbir.store.linked_tables.records.read_content", opened_paths.append)
    assert 20 not in museum.search_keys()
    assert opened_paths == []


def test_renumbered_rowids_never_match_wrong_record(museum):
    museum.external_connection.execute("CREATE TABLE keyless AS SELECT name, photo FROM objects")
    museum.ingest(table="keyless", column="photo", title="name")
    museum.external_connection.execute("DELETE FROM keyless WHERE name = 'Vase 1'")
    museum.external_connection.execute("VACUUM")
    assert museum.fetch_rows("SELECT rowid FROM keyless WHERE name = 'Vase 2'") == [(1,)]
    for seed in range(2, 7):
        assert [match.title for match in museum.collection.search(museum.make_jpeg(seed), min_score=0.9999)] in (
            [],
            [f"Vase {seed}"],
        )
    assert museum.ingest().added == 0
    assert [museum.find_key(seed) for seed in range(2, 7)] == [1, 2, 3, 4, 5]


def test_dropped_table_has_no_results_and_ingest_succeeds(ingested_museum, caplog):
    ingested_museum.external_connection.execute("DROP TABLE objects")
    assert ingested_museum.search_keys() == []
    ingested_museum.ingest()
    assert "sqlcbir remove DB --table objects" in caplog.text


@pytest.mark.parametrize("seed", range(4))
def test_matches_agree_with_table_after_random_changes(ingested_museum, seed):
    rng, jpeg_by_seed = random.Random(seed), {number: ingested_museum.make_jpeg(number) for number in range(1, 10)}
    features_by_jpeg = {content: sqlcbir.features(content) for content in jpeg_by_seed.values()}
    statements = [
        "DELETE FROM objects WHERE id = :a",
        "UPDATE OR REPLACE objects SET id = :b WHERE id = :a",
        "UPDATE objects SET photo = :new WHERE id = :a",
        "INSERT OR REPLACE INTO objects (id, photo) VALUES (:a, :new)",
    ]
    for _ in range(25):
        values = {"a": rng.randint(1, 7), "b": rng.randint(1, 7), "new": jpeg_by_seed[rng.randint(1, 9)]}
        ingested_museum.external_connection.execute(rng.choice(statements), values)
        if rng.random() < 0.1:
            drop_triggers(ingested_museum)
        if is_fresh := rng.random() < 0.25:
            ingested_museum.ingest()
        for content, features in features_by_jpeg.items():
            actual_keys = sorted(
                match.key for match in ingested_museum.collection.search(features, 20, min_score=0.9999)
            )
            expected_keys = [
                key
                for (key,) in ingested_museum.fetch_rows("SELECT id FROM objects WHERE photo = ? ORDER BY id", content)
            ]
            assert actual_keys == expected_keys if is_fresh else set(actual_keys) <= set(expected_keys)


def pad_jpeg(museum, seed):
    """Return the JPEG of `seed` padded to a fixed size, so that only its hash distinguishes it."""
    return museum.make_jpeg(seed).ljust(150_000, b"\0")


def assert_replacement_is_detected(museum, expected_key):
    """Assert the results before and after an ingest, given that image 20 was replaced by image 21."""
    assert museum.find_key(20) is None
    assert not museum.collection.lookup(museum.make_jpeg(20))
    museum.ingest()
    assert (museum.find_key(20), museum.find_key(21)) == (None, expected_key)
    assert museum.collection.info()["images"] == museum.ingest().unchanged == 1


def test_incremental_blob_write_is_detected(museum):
    museum.external_connection.execute("CREATE TABLE scans (id INTEGER PRIMARY KEY, photo BLOB)")
    museum.external_connection.execute("INSERT INTO scans VALUES (1, ?)", (pad_jpeg(museum, 20),))
    museum.ingest(table="scans", column="photo")
    if isinstance(museum.external_connection, sqlite3.Connection):
        blob = museum.external_connection.blobopen("scans", "photo", 1)
    else:
        blob = museum.external_connection.blob_open("main", "scans", "photo", 1, True)
    with blob:
        blob.write(pad_jpeg(museum, 21))
    assert_replacement_is_detected(museum, 1)


REPLACEMENTS = {
    "NOCASE": ("code TEXT COLLATE NOCASE PRIMARY KEY", "a", "A", "A"),
    "RTRIM": ("code TEXT COLLATE RTRIM PRIMARY KEY", "a", "a ", "a "),
    "collation of the index": ("code TEXT, PRIMARY KEY (code COLLATE NOCASE)", "a", "A", "A"),
    "numeric affinity": ("code NUMERIC PRIMARY KEY", 1, "1.0", 1),
    "text affinity": ("code TEXT PRIMARY KEY", "1", 1, "1"),
    "another unique index": ("slot DEFAULT 1 UNIQUE, code TEXT PRIMARY KEY", "a", "b", "b"),
}


@pytest.mark.parametrize("has_binary_link", [False, True], ids=["current link", "link of format 2"])
@pytest.mark.parametrize(("columns", "old_key", "new_key", "stored_key"), REPLACEMENTS.values(), ids=REPLACEMENTS)
def test_replace_with_equivalent_key_is_detected(
    museum, monkeypatch, has_binary_link, columns, old_key, new_key, stored_key
):
    if has_binary_link:
        monkeypatch.setattr(setup, "_read_key_collations", lambda database, source: [""])
    museum.external_connection.execute(f"CREATE TABLE scans (photo BLOB, {columns})")
    replace = "REPLACE INTO scans (code, photo) VALUES (?, ?)"
    museum.external_connection.execute(replace, (old_key, pad_jpeg(museum, 20)))
    museum.ingest(table="scans", column="photo")
    museum.external_connection.execute(replace, (new_key, pad_jpeg(museum, 21)))
    if not has_binary_link:
        assert museum.fetch_rows("SELECT count(image_id) FROM scans JOIN cbir_of_scans_photo ON code = key") == [(0,)]
    assert_replacement_is_detected(museum, stored_key)


def test_ingest_of_unchanged_blobs_writes_no_link(ingested_museum):
    ingested_museum.external_connection.execute(
        "CREATE TRIGGER forbid BEFORE INSERT ON cbir_of_objects_photo BEGIN SELECT raise(ABORT, 'written'); END"
    )
    assert ingested_museum.ingest().unchanged == 6
