import ast
import json
import os
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import apsw
import numpy as np
import pytest
from click.testing import CliRunner
from PIL import ExifTags, Image

import sqlcbir
from sqlcbir.cli.connection import open_database
from sqlcbir.cli.main import main
from sqlcbir.dedup import image_loader
from sqlcbir.dedup.grouping import comparison_cache
from sqlcbir.store.database import Database
from sqlcbir.store.sanitize import sanitize_copy

PACKAGE_DIRECTORY = Path(sqlcbir.__file__).parent


def make_photo(seed):
    random = np.random.default_rng(seed)
    layers = [Image.fromarray(random.integers(0, 256, (side, side, 3), np.uint8)) for side in (6, 100)]
    return Image.blend(*(layer.resize((400, 300), Image.Resampling.BICUBIC) for layer in layers), 0.2)


@pytest.fixture
def library(workspace):
    """A photo with a spare copy, and a copy that is retained for its EXIF."""
    photo, exif = make_photo(0), Image.Exif()
    exif[ExifTags.Base.Artist] = "Ada Lovelace"
    workspace.save("lib/original.jpg", photo)
    workspace.save("lib/small.jpg", photo.resize((200, 150), Image.Resampling.LANCZOS))
    workspace.save("lib/signed.jpg", photo.resize((240, 180), Image.Resampling.LANCZOS), exif=exif)
    workspace.ingest()
    return workspace


@pytest.fixture
def read_names(monkeypatch):
    """The names of the image files that have been read."""
    names, read_content = set(), image_loader.read_verified_content

    def record_read(file, content_hash):
        names.add(Path(file.path).name)
        return read_content(file, content_hash)

    monkeypatch.setattr(image_loader, "read_verified_content", record_read)
    return names


def count_rows(connection):
    return connection.execute("SELECT count(*) FROM cbir_comparisons").fetchall()[0][0]


def forge_verdicts(library):
    """Make every cached comparison say that the second file has nothing that the first lacks."""
    library.collection.duplicates()
    library.connection.execute(
        "UPDATE cbir_comparisons SET result = json_set(result, '$[#-1][1]', json('[]')) WHERE kind = 'files'"
    )
    assert library.list_spares() == ["signed.jpg", "small.jpg"]


def test_second_run_returns_the_same_groups_without_reading_files(library, read_names):
    expected = library.collection.duplicates()
    assert len(read_names) == 3
    read_names.clear()
    assert library.collection.duplicates() == expected
    assert not read_names


def test_only_a_new_file_and_its_keeper_are_read(library, read_names):
    library.collection.duplicates()
    library.save("lib/new.jpg", make_photo(0).resize((320, 240), Image.Resampling.LANCZOS))
    library.ingest()
    read_names.clear()
    assert library.list_spares() == ["new.jpg", "small.jpg"]
    assert read_names == {"new.jpg", "original.jpg"}


def test_companions_are_read_again(library):
    assert library.list_spares() == ["small.jpg"]
    Path("lib/small.txt").write_text("A caption.")
    assert library.list_spares() == []


@pytest.mark.parametrize("name", ["original.jpg", "small.jpg"])
def test_file_rewritten_with_its_size_and_mtime_is_not_answered_from_the_cache(library, name):
    assert library.list_spares() == ["small.jpg"]
    path = Path("lib", name)
    stat_result, content = path.stat(), bytearray(path.read_bytes())
    content[-20] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(stat_result.st_atime_ns, stat_result.st_mtime_ns))
    (group,) = library.collection.duplicates()
    assert [(member.path, member.spare, member.is_keeper) for member in group if member.is_stale] == [
        (f"lib/{name}", False, False)
    ]


@pytest.mark.parametrize("passes_groups", [False, True])
def test_forged_verdict_moves_no_file(library, passes_groups):
    forge_verdicts(library)
    library.collection.trash_spares(groups=library.collection.duplicates() if passes_groups else None)
    assert sorted(path.name for path in Path("lib").glob("*.jpg")) == ["original.jpg", "signed.jpg"]


def test_command_stores_comparisons_and_spares_option_ignores_them(library):
    assert CliRunner().invoke(main, ["duplicates", "photos.db"]).exit_code == 0
    assert count_rows(library.connection) > 0
    forge_verdicts(library)
    assert CliRunner().invoke(main, ["duplicates", "photos.db", "--spares"]).stdout.split() == [
        str(Path("lib/small.jpg"))
    ]


@pytest.mark.parametrize(
    "result", ["", "[]", "{}", "null", "[1e999]", '"text"', b"\xff", 7, pytest.param("[" * 100_000, id="nested")]
)
def test_malformed_result_is_recomputed(library, result):
    expected = library.collection.duplicates()
    library.connection.execute("UPDATE cbir_comparisons SET result = ?", (result,))
    assert library.collection.duplicates() == expected


def test_cached_reason_cannot_contain_terminal_escapes(library):
    expected = library.collection.duplicates()
    library.connection.execute(
        "UPDATE cbir_comparisons SET result = json_set(result, '$[#-1][2]', json(?)) WHERE kind = 'files'",
        (json.dumps("\x1b[2J"),),
    )
    assert library.collection.duplicates() == expected


def test_rows_hold_no_metadata_values(library):
    library.collection.duplicates()
    stored_text = str(library.connection.execute("SELECT result FROM cbir_comparisons").fetchall())
    assert "has contents that the other lacks" in stored_text
    assert "Lovelace" not in stored_text


def test_results_of_another_rules_version_are_ignored(library, monkeypatch):
    forge_verdicts(library)
    monkeypatch.setattr(comparison_cache, "compute_rules_version", lambda: b"another version")
    assert library.list_spares() == ["small.jpg"]


def test_version_changes_with_a_threshold(tmp_path):
    for name in "same", "edited":
        shutil.copytree(PACKAGE_DIRECTORY, tmp_path / name, ignore=lambda _, names: {"__pycache__", "models"})
    with open(tmp_path / "edited/matching/quality/derivation.py", "a") as file:
        file.write("_MAX_VIOLATION_RATE = 1\n")
    compute_version = comparison_cache.compute_rules_version
    assert compute_version() == compute_version(tmp_path / "same") != compute_version(tmp_path / "edited")


def test_version_covers_every_module_that_the_comparison_imports():
    covered_paths = set(comparison_cache.list_rule_sources())
    modules_without_rules = {"arrays", "errors", "jit", "validation", "concurrency", "extras"}
    pending_paths, visited_paths = [PACKAGE_DIRECTORY / "matching/verification.py"], set()
    while pending_paths:
        visited_paths.add(path := pending_paths.pop())
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("sqlcbir."):
                parts = node.module.split(".")[1:]
                module = PACKAGE_DIRECTORY.joinpath(*parts)
                paths = [module.with_suffix(".py"), module / "__init__.py"]
                paths += [module / f"{alias.name}.py" for alias in node.names]
                if parts[0] not in modules_without_rules:
                    pending_paths += [path for path in paths if path.exists() and path not in visited_paths]
    assert PACKAGE_DIRECTORY / "metadata/inventory/jpeg.py" in visited_paths
    assert visited_paths - covered_paths == set()


@pytest.mark.parametrize("statement", ["DELETE FROM cbir_images", "UPDATE cbir_images SET hash = x'00'"])
def test_another_client_erases_the_rows_of_an_image(library, statement):
    library.collection.duplicates()
    with closing(sqlite3.connect("photos.db", isolation_level=None)) as connection:
        ((content_hash,),) = connection.execute("SELECT hash FROM cbir_images WHERE path = 'lib/signed.jpg'")
        sql = "SELECT count(*) FROM cbir_comparisons WHERE ? IN (first_hash, second_hash)"
        assert connection.execute(sql, (content_hash,)).fetchone() > (0,)
        connection.execute(f"{statement} WHERE path = 'lib/signed.jpg'")
        assert connection.execute(sql, (content_hash,)).fetchone() == (0,)
        assert count_rows(connection) > 0


def test_removed_image_leaves_no_hash_in_the_file(library):
    library.collection.duplicates()
    content_hash = library.connection.execute("SELECT hash FROM cbir_images WHERE path = 'lib/signed.jpg'").get
    library.collection.remove("lib/signed.jpg")
    assert content_hash not in Path("photos.db").read_bytes()


def test_image_deleted_during_the_run_gets_no_row(library):
    def delete_images(stage, *_):
        if stage == "Comparing files":
            library.connection.execute("DELETE FROM cbir_images")

    library.collection.duplicates(progress=delete_images)
    assert count_rows(library.connection) == 0


def test_published_copy_has_no_rows(library):
    library.collection.duplicates()
    with closing(apsw.Connection("copy.db")) as copy:
        copy.deserialize("main", library.connection.serialize("main"))
        assert count_rows(copy) > 0
        sanitize_copy(Database(copy), set(), keeps_location=True)
        assert count_rows(copy) == 0


def test_nothing_is_written_inside_a_transaction_or_without_cache(library):
    with library.connection:
        assert library.list_spares() == ["small.jpg"]
    assert library.list_spares(cache=False) == ["small.jpg"]
    assert count_rows(library.connection) == 0


def test_read_only_connection_reads_the_cache(library, read_names):
    with open_database("photos.db") as connection:
        expected = sqlcbir.Collection(connection).duplicates()
        library.collection.duplicates()
        read_names.clear()
        assert sqlcbir.Collection(connection).duplicates() == expected
    assert not read_names


def test_incomplete_schema_is_not_repaired_for_the_cache(library):
    library.connection.execute("DROP TABLE cbir_comparisons")
    content = Path("photos.db").read_bytes()
    assert library.list_spares() == ["small.jpg"]
    assert Path("photos.db").read_bytes() == content


@pytest.mark.parametrize("timeout_ms", [None, 60_000])
def test_locked_database_is_not_waited_for(library, timeout_ms):
    library.connection.execute("BEGIN IMMEDIATE")
    with open_database("photos.db", write=True) as connection:
        if timeout_ms:
            connection.set_busy_timeout(timeout_ms)
        timeout, start_time = connection.execute("PRAGMA busy_timeout").fetchall(), time.monotonic()
        assert len(sqlcbir.Collection(connection).duplicates()) == 1
        assert time.monotonic() - start_time < 30
        assert connection.execute("PRAGMA busy_timeout").fetchall() == timeout
    library.connection.execute("ROLLBACK")
    assert count_rows(library.connection) == 0
