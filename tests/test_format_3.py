"""Format 3 is frozen. `support/build_format_3.py` wrote `data/format-3.db` for release 0.3.0; never regenerate it."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

import sqlcbir
from sqlcbir.store.database import Database
from sqlcbir.store.metadata_index import update_index
from sqlcbir.store.trash import read_choices
from tests.support.frozen_databases import (
    DATA_DIRECTORY,
    assert_recorded_results,
    copy_data_directory,
    dump_database,
    read_new_schema,
    read_schema,
)


@pytest.fixture
def connection(tmp_path, monkeypatch, connect):
    copy_data_directory(tmp_path, monkeypatch)
    return connect("format-3.db")


def test_new_schema_equals_frozen_schema(connection):
    """Any difference needs a new format, even one in a trigger's comment."""
    assert read_new_schema() == read_schema(connection)


def test_every_table_has_rows(tmp_path):
    _, rows_by_table = dump_database(shutil.copy(DATA_DIRECTORY / "format-3.db", tmp_path))
    assert len(rows_by_table) > 30
    assert [table for table, rows in rows_by_table.items() if not rows] == []


def test_results_match_recorded_results(connection):
    assert_recorded_results(connection, 18)
    assert Path("format-3.db").read_bytes() == (DATA_DIRECTORY / "format-3.db").read_bytes()


def test_new_index_entries_equal_stored_entries(connection):
    sql = "SELECT rowid, * FROM cbir_metadata_fts WHERE path NOT GLOB '*rose*' ORDER BY rowid"
    stored_entries = connection.execute(sql).fetchall()
    connection.execute("DELETE FROM cbir_metadata_fts")
    connection.execute("INSERT OR IGNORE INTO cbir_unindexed SELECT id FROM cbir_images")
    update_index(Database(connection))
    assert connection.execute(sql).fetchall() == stored_entries != []


def test_new_quality_matches_stored_quality(connection, connect):
    sql = "SELECT sharpness, brightness, contrast FROM cbir_quality JOIN cbir_images ON id = image_id WHERE path = ?"
    sqlcbir.Collection(new_connection := connect()).ingest("images/rose.jpg")
    new_row, stored_row = (one.execute(sql, ("images/rose.jpg",)).fetchone() for one in (new_connection, connection))
    assert new_row == pytest.approx(stored_row, abs=0.01)


def test_trashed_file_is_restored_from_its_recorded_location(connection):
    collection = sqlcbir.Collection(connection)
    (entry,) = collection.list_trash()
    Path(entry.trash_path).parent.mkdir(parents=True)
    shutil.copy("images/jade.jpg", entry.trash_path)
    assert [file.path for file in collection.restore_files().files] == ["images/jade copy.jpg"]
    assert Path("images/jade copy.jpg").read_bytes() == Path("images/jade.jpg").read_bytes()


def test_stored_choice_selects_the_keeper(connection):
    groups = sqlcbir.Collection(connection).duplicates()
    (keeper,) = [group[0] for group in groups if "sunset" in group[0].path]
    assert keeper.path == "images/sunset-turned.jpg"
    assert read_choices(Database(connection)) == {keeper.id: "keeper"}


def test_ingest_keeps_ids_and_applies_stored_exclusions(connection):
    ids_by_path = dict(connection.execute("SELECT path, id FROM cbir_images"))
    Path("images/sunset.jpg").rename("images/renamed.jpg")
    for name in "draft-2.png", "new.png":
        Image.new("RGB", (8, 8), "red").save(f"images/{name}")
    report = sqlcbir.Collection(connection).ingest("images", video=False)
    assert (report.moved, report.added, report.changed, report.excluded) == (1, 1, 0, 1)
    ids_by_path["images/renamed.jpg"] = ids_by_path.pop("images/sunset.jpg")
    ids_by_path["images/new.png"] = max(ids_by_path.values()) + 1
    assert dict(connection.execute("SELECT path, id FROM cbir_images")) == ids_by_path
