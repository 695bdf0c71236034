import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from click.testing import CliRunner

import sqlcbir
from sqlcbir.cli.commands.ingest import command as ingest_command
from sqlcbir.filesystem import directory_signature
from tests.support.ingest_fixtures import get_nonzero_counts, write_file

requires_symlinks = pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")


def rescan(library, **options):
    return get_nonzero_counts(library.collection.ingest(workers=1, executor=library.executor, **options))


def run_ingest(*arguments, stdin=None):
    return CliRunner().invoke(ingest_command, [*map(str, arguments), "--workers", "1"], input=stdin)


@pytest.fixture(params=["birth time", "no birth time"])
def any_file_system(request, monkeypatch):
    if request.param == "no birth time":
        monkeypatch.setattr(directory_signature, "_read_linux_birth_time", lambda path: 0)


@pytest.mark.usefixtures("any_file_system")
def test_rescan_applies_each_directory_its_own_exclusions(library):
    scans = library.base_directory / "scans"
    library.write_images(a=1)
    write_file(scans / "b.jpg", 2)
    library.ingest(exclude="drafts")
    library.ingest(scans)
    library.write_images(**{"c": 3, "drafts/d": 4})
    write_file(scans / "drafts/e.jpg", 5)
    assert rescan(library) == {"added": 2, "unchanged": 2, "excluded": 1}
    assert set(library.get_ids()) == {"a", "c", "scans/b", "scans/drafts/e"}


@pytest.mark.parametrize("holds_blobs", [True, False])
def test_rescan_skips_a_removed_record_until_its_table_is_named(tmp_path, holds_blobs):
    paths = [write_file(tmp_path / f"{seed}.jpg", seed) for seed in (1, 2)]
    with closing(sqlite3.connect(tmp_path / "museum.db", isolation_level=None)) as connection:
        connection.execute("CREATE TABLE objects (id INTEGER PRIMARY KEY, image)")
        rows = [(path.read_bytes() if holds_blobs else path.name,) for path in paths]
        connection.executemany("INSERT INTO objects (image) VALUES (?)", rows)
        collection = sqlcbir.Collection(connection)
        collection.ingest(table="objects", column="image", workers=1)
        collection.remove(table="objects", key=1)
        assert get_nonzero_counts(collection.ingest(workers=1)) == {"unchanged": 1, "removed_earlier": 1}
        assert collection.ingest(table="objects", column="image", workers=1).added == 1
        assert connection.execute("SELECT * FROM cbir_removals").fetchall() == []


def test_rescan_of_nested_directories_finds_a_missing_file_in_each(library):
    library.write_images(**{"a": 1, "b": 2, "trip/c": 3, "trip/d": 4})
    library.ingest(library.photo_directory, library.photo_directory / "trip")
    (library.photo_directory / "a.jpg").unlink()
    assert rescan(library) == {"unchanged": 3, "missing": 1}
    (library.photo_directory / "trip/c.jpg").unlink()
    assert rescan(library) == {"unchanged": 2, "missing": 2}


def test_rescan_prunes_and_drops_exclusions(library):
    library.write_images(a=1, b=2, c=3)
    library.ingest(exclude="c.jpg")
    (library.photo_directory / "b.jpg").unlink()
    assert rescan(library, prune=True, drop_exclusion="c.jpg") == {
        "added": 1,
        "unchanged": 1,
        "missing": 1,
        "pruned": 1,
    }


@pytest.mark.usefixtures("any_file_system")
def test_rescan_skips_another_directory_at_the_same_path(library):
    library.write_images(a=1)
    library.ingest()
    shutil.rmtree(library.photo_directory)  # The next directory may reuse the inode.
    library.write_images(a=2, b=3)
    assert rescan(library, prune=True, force=True) == {"skipped_directories": 1}
    assert library.get_ids() == {"a": 1}
    library.ingest(force=True)
    assert "skipped_directories" not in rescan(library)


@pytest.mark.usefixtures("any_file_system")
def test_rescan_skips_a_path_in_a_foreign_database(library, tmp_path_factory):
    library.write_images(a=1)
    library.ingest()
    other_directory = tmp_path_factory.mktemp("recipient")
    shutil.copytree(library.photo_directory, other_directory / "photos")
    write_file(other_directory / "photos/private.jpg", 2)
    library.query("VACUUM INTO ?", (str(other_directory / "photos.db"),))
    with closing(sqlite3.connect(other_directory / "photos.db")) as connection:
        guessed_signature = f"{(other_directory / 'photos').stat().st_ino}:0"
        connection.execute("UPDATE cbir_directories SET signature = ?", (guessed_signature,))
        connection.commit()
        report = sqlcbir.Collection(connection).ingest()
    assert get_nonzero_counts(report) == {"skipped_directories": 1}


def test_rescan_skips_an_unrecognized_directory_inside_a_recognized_one(library):
    library.write_images(**{"a": 1, "card/b": 2})
    library.ingest(library.photo_directory, library.photo_directory / "card")
    (library.photo_directory / "card").rename(library.base_directory / "first card")
    library.write_images(**{"card/c": 3})
    assert rescan(library, prune=True) == {"unchanged": 1, "offline": 1, "skipped_directories": 1}


@requires_symlinks
def test_rescan_follows_a_link_only_to_the_ingested_card(library):
    card = write_file(library.base_directory / "card/b.jpg", 2).parent
    library.write_images(a=1)
    (library.photo_directory / "link").symlink_to(card)
    library.ingest()
    write_file(card / "c.jpg", 3)
    assert rescan(library) == {"added": 1, "unchanged": 2}
    card.rename(library.base_directory / "first card")
    write_file(card / "d.jpg", 4)
    assert rescan(library, prune=True) == {"unchanged": 1, "offline": 2, "skipped_directories": 1}


def test_rescan_skips_removed_files_after_an_edit_or_a_rename(library):
    library.write_images(a=1, b=2, c=3)
    library.ingest()
    library.collection.remove(where="path NOT LIKE '%a.jpg'")
    library.write_images(b=4)
    (library.photo_directory / "c.jpg").rename(library.photo_directory / "renamed.jpg")
    assert rescan(library) == {"unchanged": 1, "removed_earlier": 2}
    assert library.ingest() == {"added": 2, "unchanged": 1}


def test_rescan_skips_a_removed_directory_until_it_is_named_again(library):
    library.write_images(**{"a": 1, "private/b": 2, "private/excluded": 3})
    library.ingest()
    library.ingest(library.photo_directory / "private", exclude="excluded.jpg")
    library.collection.remove(library.photo_directory / "private")
    library.write_images(**{"private/c": 4})
    assert rescan(library) == {"unchanged": 1, "removed_earlier": 1}
    library.ingest()
    library.write_images(**{"private/d": 5})
    assert rescan(library) == {"added": 1, "unchanged": 4}


def test_info_lists_directories_until_they_are_removed(library, monkeypatch):
    library.write_images(a=1)
    library.ingest(library.photo_directory, write_file(library.base_directory / "scans/b.jpg", 2).parent)
    monkeypatch.chdir(library.base_directory)
    assert library.collection.info()["directories"] == ["photos", "scans"]
    library.collection.remove("scans")
    assert library.collection.info()["directories"] == ["photos"]
    assert rescan(library) == {"unchanged": 1}


def test_rescan_adds_no_thumbnails_to_a_collection_without_them(library):
    library.write_images(a=1)
    library.ingest(thumbnails=False)
    library.write_images(b=2)
    assert rescan(library) == {"added": 1, "unchanged": 1}
    assert library.collection.info()["thumbnails"] == 0


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("stat"), reason="needs GNU stat")
def test_birth_time_equals_that_of_gnu_stat(tmp_path):
    output = subprocess.run(["stat", "-c", "%.9W", tmp_path], capture_output=True, text=True, check=True).stdout
    signature = directory_signature.read_directory_signature(str(tmp_path))
    assert signature.birth_time_ns == int(output.strip().replace(".", "").replace(",", ""))


def test_command_names_skipped_directories_and_the_remedy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_ingest("photos.db", write_file(tmp_path / "single.jpg", 1))
    assert "No directory is remembered" in run_ingest("photos.db").stderr
    run_ingest("photos.db", write_file(tmp_path / "my card/a.jpg", 2).parent)
    (tmp_path / "my card").rename("elsewhere")
    assert "does not exist: 'my card'" in run_ingest("photos.db").stdout
    (tmp_path / "my card").mkdir()
    assert "sqlcbir ingest photos.db 'my card'" in run_ingest("photos.db").stdout


@pytest.mark.parametrize(
    "content",
    ["a.jpg\né b.jpg\n", "\ufeffa.jpg\r\n\r\né b.jpg", "a.jpg\0é b.jpg\0", "a.jpg \n\té b.jpg\n"],
    ids=["lines", "windows", "nul", "padded"],
)
def test_files_from_ingests_only_the_listed_files(tmp_path, monkeypatch, content):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["a.jpg", "é b.jpg", "unlisted.jpg"]):
        write_file(tmp_path / name, seed)
    result = run_ingest("photos.db", "--files-from", "-", "--json", stdin=content.encode())
    assert json.loads(result.stdout)["added"] == 2


def test_empty_path_list_does_not_start_a_rescan(tmp_path):
    run_ingest(tmp_path / "photos.db", write_file(tmp_path / "photos/a.jpg", 1).parent)
    write_file(tmp_path / "photos/b.jpg", 2)
    result = run_ingest(tmp_path / "photos.db", "--files-from", "-", stdin=b"")
    assert (result.exit_code, result.stdout[:7]) == (0, "0 added")


def test_utf16_path_list_is_refused_with_its_cause(tmp_path):
    (tmp_path / "list.txt").write_text("a.jpg\r\n", encoding="utf-16")
    assert "UTF-16" in str(run_ingest(tmp_path / "photos.db", "--files-from", tmp_path / "list.txt").exception)


def test_strict_fails_only_for_a_named_file_that_cannot_be_ingested(tmp_path):
    photo, sidecar, archive = (
        write_file(tmp_path / "photos" / name, content)
        for name, content in [("a.jpg", 1), ("a.jpg.xmp", b""), ("more.zip", b"PK")]
    )
    assert run_ingest(tmp_path / "photos.db", photo.parent, "--strict").exit_code == 0
    assert run_ingest(tmp_path / "photos.db", photo, sidecar, "--strict").exit_code == 0
    assert run_ingest(tmp_path / "photos.db", archive).exit_code == 0
    result = run_ingest(tmp_path / "photos.db", archive, "--strict")
    assert result.exit_code == 1
    assert "more.zip" in result.stdout
