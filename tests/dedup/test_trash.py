"""Trashing, restoring and emptying, on real files."""

import errno
import json
import os
import shutil
import sqlite3
from contextlib import closing, nullcontext
from pathlib import Path

import pytest

import sqlcbir
from sqlcbir.dedup.trash.operations import trash_files
from sqlcbir.dedup.trash.verification import PairVerifier
from sqlcbir.errors import DatabaseError, OptionError
from sqlcbir.store.database import Database
from sqlcbir.store.queries import load_query
from sqlcbir.store.trash import write_choices
from tests.support.copy_pair import JPEG, SMALL_JPEG
from tests.support.frozen_databases import DATA_DIRECTORY
from tests.support.synthetic_images import make_textured_image


def read_files(directory="lib"):
    return {str(path): path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def read_rows(home):
    return home.connection.execute("SELECT id, path, file_status FROM cbir_images ORDER BY id").fetchall()


def overwrite_keeping_size_and_time(path):
    status = os.stat(path)
    Path(path).write_bytes(bytes(status.st_size))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.fixture
def trashed_pair(pair):
    assert [file.id for file in pair.collection.trash_spares().files] == [2]
    return pair


def test_trash_and_restore_keep_the_file_and_its_id(pair):
    files_before, rows_before, status_before = read_files(), read_rows(pair), os.stat("lib/web/small.jpg")

    (file,) = pair.collection.trash_spares().files

    assert (file.path, file.keeper_path, pair.collection.list_trash()) == ("lib/web/small.jpg", "lib/a.jpg", [file])
    assert Path(file.trash_path).full_match("lib/.sqlcbir-trash/*/web/small.jpg")
    assert read_files() == {"lib/a.jpg": JPEG, file.trash_path: SMALL_JPEG}
    report = pair.ingest(prune=True)
    assert (report.added, report.pruned, read_rows(pair)[1]) == (0, 0, (2, "lib/web/small.jpg", "trashed"))
    assert (pair.list_groups(), pair.collection.info()["trashed"]) == ([], 1)

    os.rmdir("lib/web")
    assert pair.collection.restore_files().files == [file]

    assert (read_files(), read_rows(pair), sorted(os.listdir("lib"))) == (files_before, rows_before, ["a.jpg", "web"])
    assert os.stat(file.path).st_mtime_ns == status_before.st_mtime_ns


def test_empty_deletes_the_file_and_every_trace_of_its_row(trashed_pair):
    report = trashed_pair.collection.empty_trash()
    assert ([file.id for file in report.files], report.skipped) == ([2], [])
    assert (read_files(), read_rows(trashed_pair)) == ({"lib/a.jpg": JPEG}, [(1, "lib/a.jpg", None)])
    assert not os.path.exists("lib/.sqlcbir-trash")
    assert b"small.jpg" not in Path("photos.db").read_bytes()


def replace_keeper_with_another_photo(home):
    home.save("lib/a.jpg", make_textured_image(2))
    home.ingest()


def replace_keeper_with_a_thumbnail(home):
    home.save("lib/a.jpg", make_textured_image(1).reduce(4))
    home.ingest()


def move_keeper_to_backup(home):
    os.renames("lib/a.jpg", "lib/backup/a.jpg")
    home.ingest()


CHANGES = {
    "keeper deleted": lambda home: os.remove("lib/a.jpg"),
    "keeper's row deleted": lambda home: home.connection.execute("DELETE FROM cbir_images WHERE id = 1"),
    "keeper overwritten": lambda home: overwrite_keeping_size_and_time("lib/a.jpg"),
    "keeper replaced by another photo": replace_keeper_with_another_photo,
    "keeper replaced by a thumbnail": replace_keeper_with_a_thumbnail,
    "keeper moved to a backup": move_keeper_to_backup,
    "companion added": lambda home: home.save("lib/web/small.mov", b"video"),
    "link added": lambda home: os.symlink("web/small.jpg", "lib/favourite"),
    "choice stored": lambda home: write_choices(Database(home.connection), {2: "keep"}),
    "foreign key added": lambda home: home.connection.execute(
        "CREATE TABLE notes (image_id REFERENCES cbir_images); INSERT INTO notes VALUES (2)"
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_trash_skips_a_file_that_stopped_being_spare_after_the_comparison(pair, change):
    spares = [member for member in pair.collection.duplicates()[0] if member.spare]
    CHANGES[change](pair)
    files_before, rows_before = read_files(), read_rows(pair)
    report = trash_files(Database(pair.connection), spares)
    assert (report.files, [file.id for file in report.skipped]) == ([], [2])
    assert (read_files(), read_rows(pair), pair.collection.list_trash()) == (files_before, rows_before, [])
    assert not os.path.exists("lib/.sqlcbir-trash")


@pytest.mark.parametrize("change", CHANGES)
def test_empty_skips_a_file_that_is_no_longer_spare(trashed_pair, change):
    CHANGES[change](trashed_pair)
    files_before = read_files()
    report = trashed_pair.collection.empty_trash()
    assert (report.files, [file.id for file in report.skipped], read_files()) == ([], [2], files_before)
    assert len(trashed_pair.collection.restore_files().files) == 1


def test_empty_skips_a_file_that_was_edited_in_the_trash(trashed_pair):
    overwrite_keeping_size_and_time(trashed_pair.collection.list_trash()[0].trash_path)
    assert "has changed" in trashed_pair.collection.empty_trash().skipped[0].reason


def test_opposite_lists_cannot_trash_both_files(workspace):
    workspace.save("lib/a.jpg", JPEG)
    workspace.save("lib/b.jpg", JPEG)
    workspace.ingest()
    spares = [workspace.collection.duplicates(prefer=name)[0][1] for name in ("a.jpg", "b.jpg")]
    report = trash_files(Database(workspace.connection), spares)
    assert ([file.path for file in report.files], [file.path for file in report.skipped]) == (
        ["lib/b.jpg"],
        ["lib/a.jpg"],
    )


@pytest.mark.parametrize("directory", ["new", "backup"])
@pytest.mark.parametrize("empties_between", [False, True])
def test_empty_follows_a_keeper_that_was_trashed_in_turn(trashed_pair, empties_between, directory):
    trashed_pair.save(f"lib/{directory}/a.jpg", JPEG)
    trashed_pair.ingest()
    assert [file.id for file in trashed_pair.collection.trash_spares(prefer=f"{directory}/*").files] == [1]
    if empties_between:
        companion = trashed_pair.save("lib/web/small.txt", b"label")
        assert [file.id for file in trashed_pair.collection.empty_trash().files] == [1]
        companion.unlink()
    assert trashed_pair.collection.empty_trash().skipped == []
    assert read_files() == {f"lib/{directory}/a.jpg": JPEG}


def test_hard_links_to_one_spare_file_are_all_trashed_and_deleted(pair):
    for name in "bc":
        os.link("lib/web/small.jpg", f"lib/web/{name}.jpg")
    pair.ingest()
    for operation in pair.collection.trash_spares, pair.collection.empty_trash:
        report = operation()
        assert (len(report.files), report.skipped) == (3, [])
    assert read_files() == {"lib/a.jpg": JPEG}


def test_hard_linked_keeper_that_is_overwritten_after_its_verification_retains_the_file(trashed_pair, monkeypatch):
    os.link("lib/a.jpg", "outside.jpg")
    find_keep_reason = PairVerifier.find_keep_reason

    def overwrite_and_find_keep_reason(*args):
        overwrite_keeping_size_and_time("outside.jpg")
        return find_keep_reason(*args)

    monkeypatch.setattr(PairVerifier, "find_keep_reason", overwrite_and_find_keep_reason)
    assert "changed while" in trashed_pair.collection.empty_trash().skipped[0].reason


def test_trash_is_in_a_subdirectory_if_the_top_one_is_unusable(pair):
    pair.save("lib/.sqlcbir-trash", b"a file")
    (file,) = pair.collection.trash_spares().files
    assert Path(file.trash_path).full_match("lib/web/.sqlcbir-trash/*/small.jpg")


def test_recovery_does_not_take_the_path_of_an_image_that_was_ingested_since(trashed_pair):
    trashed_pair.save("lib/web/small.jpg", SMALL_JPEG)
    trashed_pair.ingest()
    os.remove(trashed_pair.collection.list_trash()[0].trash_path)
    trashed_pair.ingest(prune=True)
    assert read_rows(trashed_pair) == [(1, "lib/a.jpg", None), (3, "lib/web/small.jpg", None)]


def test_interrupted_move_is_cancelled_without_its_batch_directory(trashed_pair):
    os.rename(trashed_pair.collection.list_trash()[0].trash_path, "lib/web/small.jpg")
    shutil.rmtree("lib/.sqlcbir-trash")
    trashed_pair.connection.execute("UPDATE cbir_trash SET state = 'moving'")
    assert (trashed_pair.collection.list_trash(), read_rows(trashed_pair)[1]) == ([], (2, "lib/web/small.jpg", None))


@pytest.mark.parametrize("query_name", ["select_entries", "inherit_keeper"])
def test_per_file_statement_does_not_scan_the_trash(trashed_pair, query_name):
    def count_steps():
        steps = []
        trashed_pair.connection.set_progress_handler(lambda: bool(steps.append(None)), 1)
        trashed_pair.connection.execute(load_query("trash", query_name), ("[2]",)).fetchall()
        trashed_pair.connection.set_progress_handler(None)
        return len(steps)

    trashed_pair.connection.pragma("foreign_keys", False)
    trashed_pair.connection.executemany(
        "INSERT INTO cbir_trash VALUES (?, 'lib', 'batch', 'x.jpg', 1, 'lib/a.jpg', NULL, '', 'trashed')",
        [(image_id,) for image_id in range(3, 1003)],
    )
    assert 0 < count_steps() < 1000


def test_trashed_file_does_not_vouch_for_a_card(trashed_pair):
    trashed_pair.save("card/small.jpg", SMALL_JPEG)
    os.remove("lib/a.jpg")
    trashed_pair.save("lib/web/small.jpg", SMALL_JPEG)
    assert trashed_pair.collection.new_files("card") == ["card/small.jpg"]
    assert not trashed_pair.collection.lookup("card/small.jpg").has_file


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_restore_never_overwrites_a_file(trashed_pair, monkeypatch, has_hard_links):
    def raise_link_error(*args, **kwargs):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not has_hard_links:
        monkeypatch.setattr(os, "link", raise_link_error)
    trashed_pair.save("lib/web/small.jpg", make_textured_image(2))
    trashed_pair.ingest()
    files_before = read_files()
    assert "another file has its path" in trashed_pair.collection.restore_files().skipped[0].reason
    assert read_files() == files_before

    os.rename("lib/web/small.jpg", "lib/other.jpg")
    assert len(trashed_pair.collection.restore_files("lib/web").files) == 1
    trashed_pair.ingest()
    assert read_rows(trashed_pair)[1:] == [(2, "lib/web/small.jpg", None), (3, "lib/other.jpg", None)]


def test_restore_rejects_a_path_that_is_not_in_the_trash(trashed_pair):
    with pytest.raises(OptionError, match=r"No trashed file was at or below lib/a\.jpg"):
        trashed_pair.collection.restore_files("lib/web/small.jpg", "lib/a.jpg")
    assert len(trashed_pair.collection.list_trash()) == 1


def test_trash_follows_its_renamed_directory(trashed_pair):
    os.rename("lib", "renamed")
    assert "mount its drive" in trashed_pair.collection.restore_files().skipped[0].reason
    trashed_pair.collection.ingest("renamed")
    assert [file.path for file in trashed_pair.collection.restore_files().files] == ["renamed/web/small.jpg"]
    assert read_rows(trashed_pair) == [(1, "renamed/a.jpg", None), (2, "renamed/web/small.jpg", None)]


def test_file_moved_back_by_another_program_keeps_its_id(trashed_pair):
    os.rename(trashed_pair.collection.list_trash()[0].trash_path, "lib/web/small.jpg")
    assert trashed_pair.ingest().added == 0
    assert (read_rows(trashed_pair)[1], trashed_pair.collection.list_trash()) == ((2, "lib/web/small.jpg", None), [])


def test_trash_deleted_by_another_program_leaves_missing_rows(trashed_pair):
    shutil.rmtree("lib/.sqlcbir-trash")
    trashed_pair.collection.empty_trash()
    assert (trashed_pair.collection.list_trash(), trashed_pair.ingest(prune=True).pruned) == ([], 1)


@pytest.mark.parametrize("error_number", [errno.EACCES, errno.ENOSPC, errno.EROFS])
@pytest.mark.parametrize(
    ("function_name", "method_name"),
    [("mkdir", "trash_spares"), ("rename", "trash_spares"), ("unlink", "empty_trash"), ("unlink", "restore_files")],
)
def test_file_system_error_skips_the_file(pair, monkeypatch, function_name, method_name, error_number):
    if method_name != "trash_spares":
        pair.collection.trash_spares()
    files_before, rows_before, function = read_files(), read_rows(pair), getattr(os, function_name)

    def fail_in_trash(*paths):
        if any(".sqlcbir-trash" in str(path) for path in paths):
            raise OSError(error_number, os.strerror(error_number))
        function(*paths)

    monkeypatch.setattr(os, function_name, fail_in_trash)
    (skipped,) = getattr(pair.collection, method_name)().skipped
    assert os.strerror(error_number) in skipped.reason
    assert (read_files(), read_rows(pair)) == (files_before, rows_before)


def test_trash_is_on_the_file_system_of_its_file(workspace, other_file_system):
    workspace.save("lib/a.jpg", JPEG)
    workspace.save(other_file_system / "2024/a.jpg", JPEG)
    workspace.collection.ingest("lib", other_file_system)
    assert workspace.collection.trash_spares().files == []
    assert len(workspace.collection.trash_spares(among="path GLOB 'lib/*'").files) == 1
    assert len(list(other_file_system.glob(".sqlcbir-trash/*/2024/a.jpg"))) == 1
    assert len(workspace.collection.empty_trash().files) == 1


def test_open_transaction_is_refused(pair):
    with closing(sqlite3.connect("photos.db", autocommit=False)) as connection:
        collection = sqlcbir.Collection(connection)
        with pytest.raises(DatabaseError, match="without an open transaction"):
            collection.trash_spares()
    assert os.path.exists("lib/web/small.jpg")


@pytest.mark.parametrize("isolation_level", ["SERIALIZABLE", "AUTOCOMMIT"])
def test_sqlalchemy_session_needs_autocommit_and_logs_no_lost_writes(pair, caplog, isolation_level):
    sqlalchemy, orm = pytest.importorskip("sqlalchemy"), pytest.importorskip("sqlalchemy.orm")
    engine = sqlalchemy.create_engine("sqlite:///photos.db", isolation_level=isolation_level)
    is_autocommit = isolation_level == "AUTOCOMMIT"
    with orm.Session(engine) as session:
        with nullcontext() if is_autocommit else pytest.raises(DatabaseError, match="without an open transaction"):
            sqlcbir.Collection(session).trash_spares()
        pair.connection.execute("BEGIN IMMEDIATE")  # The session holds no write lock.
        pair.connection.execute("ROLLBACK")
    engine.dispose()
    assert "rolled back" not in caplog.text
    assert os.path.exists("lib/web/small.jpg") != is_autocommit


def test_entry_that_leads_out_of_the_trash_is_refused(trashed_pair):
    trashed_pair.connection.execute("UPDATE cbir_trash SET relative_path = '../../a.jpg'")
    with pytest.raises(DatabaseError, match="invalid path"):
        trashed_pair.collection.empty_trash()


def test_format_2_is_migrated_and_its_trash_is_at_the_top_of_its_images(tmp_path, monkeypatch, connect):
    monkeypatch.chdir(shutil.copytree(DATA_DIRECTORY, tmp_path / "data"))
    connection = connect("format-2.db")
    os.mkdir("images/more")
    shutil.copy("images/sunset.jpg", "images/more/copy.jpg")
    connection.execute(
        "INSERT INTO cbir_images (path, width, height, size, mtime_ns, hash, features) "
        "SELECT 'images/more/copy.jpg', width, height, size, mtime_ns, hash, features FROM cbir_images "
        "WHERE path = 'images/sunset.jpg'"
    )
    collection = sqlcbir.Collection(connection)
    assert (collection.list_trash(), collection.empty_trash().files, collection.info()["format"]) == ([], [], 2)
    (file,) = collection.trash_spares(kind="identical").files
    assert Path(file.trash_path).full_match("images/.sqlcbir-trash/*/more/copy.jpg")


def test_commands_trash_list_restore_and_empty(workspace, run_cli):
    names = ["lib/a.jpg", "lib/two\nlines copy.jpg", os.fsdecode(b"lib/caf\xe9 copy.jpg")]
    for name in names:
        workspace.save(name, JPEG)
    workspace.ingest()

    assert "Moved to the trash: 2 " in run_cli("duplicates", "photos.db", "--trash").stderr
    assert sorted(file["path"] for file in json.loads(run_cli("trash", "photos.db", "--json").stdout)) == sorted(
        names[1:]
    )
    assert "Restored: 1 " in run_cli("trash", "photos.db", "--restore", names[2]).stderr
    assert run_cli("trash", "photos.db", "--empty", names[1]).exit_code == 2
    os.rename(names[0], "elsewhere.jpg")
    refused = run_cli("trash", "photos.db", "--empty")
    assert (refused.exit_code, "its file is not there now" in refused.stderr) == (1, True)
    os.rename("elsewhere.jpg", names[0])
    assert "Deleted: 1 " in run_cli("trash", "photos.db", "--empty").stderr
    assert sorted(read_files()) == [names[0], names[2]]
    assert run_cli("trash", "photos.db").stderr == "The trash is empty.\n"
