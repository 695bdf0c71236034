import os
import shlex
import shutil
import sqlite3
from contextlib import closing

import pytest

import sqlcbir
from sqlcbir.errors import DatabaseError, OptionError
from sqlcbir.store.database import Database
from sqlcbir.store.directories import read_directories
from tests.support.ingest_fixtures import write_file


@pytest.fixture
def library(library, monkeypatch):
    library.write_images(**{"A/a": 1, "A/trip/b": 2, "A/trip/private/c": 3, "B/drafts/d": 4, "B/private/e": 5})
    monkeypatch.chdir(library.base_directory)
    return library


def test_exclusions_of_both_directories_are_not_published(library, run_cli):
    library.ingest()
    library.ingest("photos/A", exclude="private")
    summary = run_cli("ingest", library.database_path, "photos/B", "--exclude", "drafts").stdout
    assert "in other directories, which that command also drops: 1." in summary
    run_cli("publish", library.database_path, "public.db")
    with closing(sqlite3.connect("public.db")) as connection:
        paths = [path for (path,) in connection.execute("SELECT path FROM cbir_images ORDER BY path")]
    assert paths == ["A/a.jpg", "A/trip/b.jpg", "B/private/e.jpg"]


@pytest.mark.parametrize("glob", ["private", "trip/private/*", "photos/A/trip/private", "./photos/A/*/priv[a]te"])
@pytest.mark.parametrize("later_path", ["", "A", "A/trip", "A/trip/private", "A/trip/private/c.jpg"])
def test_exclusion_applies_to_later_ingests_from_other_working_directory(library, monkeypatch, glob, later_path):
    library.ingest()
    library.ingest("photos/A", exclude=glob)
    monkeypatch.chdir(library.photo_directory / "B")
    write_file(library.photo_directory / "A/trip/private/new.jpg", 6)
    report = library.ingest(library.photo_directory / later_path)
    assert (report["excluded"], report.get("added"), library.get_statuses()) == (1, None, {3: "excluded"})


def test_exclusion_applies_after_library_is_moved(library, tmp_path):
    library.ingest("photos/A", exclude=library.photo_directory / "A/trip")
    moved = shutil.copytree(library.base_directory, tmp_path / "moved")
    with closing(sqlite3.connect(moved / "photos.db")) as connection:
        report = sqlcbir.Collection(connection).ingest(moved / "photos/A", executor=library.executor)
    assert (report.excluded, report.added) == (1, 0)


def test_exclusions_accumulate_and_repeating_them_writes_nothing(library):
    library.ingest(exclude="private")
    library.ingest(exclude="drafts")
    change_count = library.connection.total_changes()
    assert library.ingest(exclude="drafts") == {"unchanged": 2, "excluded": 3, "excluded_but_stored": 1}
    assert library.connection.total_changes() == change_count


def test_exclusion_of_shell_expanded_path_is_stored_for_parent_only(library):
    paths = sorted((library.photo_directory / "B").iterdir())
    assert library.ingest(*paths, exclude="private") == {"added": 1, "excluded": 1}
    assert read_directories(Database(library.connection)) == ["photos/B/drafts"]
    assert library.ingest(*paths) == {"unchanged": 1, "excluded": 1}
    assert library.ingest() == {"added": 3, "unchanged": 1, "excluded": 1}


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
def test_stored_exclusion_applies_through_symlinks(library):
    write_file(library.base_directory / "external/private/f.jpg", 6)
    write_file(library.base_directory / "vault/g.jpg", 7)
    (library.photo_directory / "A/external").symlink_to(library.base_directory / "external")
    (library.photo_directory / "A/private").symlink_to(library.base_directory / "vault")
    (library.photo_directory / "B/link.jpg").symlink_to("../A/trip/private/c.jpg")
    (library.photo_directory / "B/link").symlink_to("../A/trip/private")
    library.ingest("photos/A", exclude="private")
    for path in "photos/A", "photos/B", "photos", "photos/A/private":
        library.ingest(path)
    assert library.get_ids().keys() == {"A/a", "A/trip/b", "B/drafts/d", "B/private/e"}


def test_suggested_command_drops_stored_exclusion(library, run_cli):
    library.ingest("photos/A", exclude=["private", "b.jpg"])
    summary = run_cli("ingest", library.database_path, "photos/A/trip/private").stdout
    assert "Still excluded by an earlier run: private." in summary
    run_cli(*shlex.split(summary.partition("To undo that: sqlcbir")[2]))
    library.ingest("photos/A")
    assert library.get_ids().keys() == {"A/a", "A/trip/private/c"}


def test_dropping_exclusion_of_other_directory_raises_error(library):
    library.ingest("photos/A", exclude="private")
    with pytest.raises(OptionError, match="'private' in photos/A"):
        library.ingest("photos/A/trip", drop_exclusion="private")
    assert library.ingest("photos/A") == {"unchanged": 2, "excluded": 1}


def test_invalid_stored_exclusions_raise_database_error(library):
    library.ingest("photos/B")
    library.query("""UPDATE cbir_directories SET exclusions = '["private"]'""")
    with pytest.raises(DatabaseError, match="not valid for photos/B"):
        library.ingest()


def test_remove_directory_erases_its_exclusions(library):
    library.ingest("photos/A", exclude="confidential")
    library.collection.remove("photos/A")
    assert b"confidential" not in library.database_path.read_bytes()


def test_publish_applies_exclusions_to_rows_without_status(library, run_cli):
    library.ingest()
    library.ingest("photos/A", exclude="private")
    library.query("UPDATE cbir_images SET file_status = NULL")  # As after a restore from the trash.
    run_cli("publish", library.database_path, "public.db")
    with closing(sqlite3.connect("public.db")) as connection:
        assert connection.execute("SELECT id FROM cbir_images ORDER BY id").fetchall() == [(1,), (2,), (4,), (5,)]
