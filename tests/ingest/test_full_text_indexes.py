import sqlite3
from contextlib import closing

import pytest
import sqlite_utils

from tests.support.ingest_fixtures import write_file

# No two tokens share a first letter, because an index prefix-compresses consecutive terms.
REMOVED_NAME, HOME_NAME = b"zanzibar", b"quentin"
INDEX_KINDS = ["external", "external with triggers", "view", "own content", "own content with triggers", "contentless"]


@pytest.fixture
def directory(library):
    directory = library.base_directory.parent / "quentin/album"
    write_file(directory / "kept.jpg", 1)
    write_file(directory / "zanzibar.jpg", 2)
    library.ingest(directory)
    return directory


def create_index(library, kind, version):
    if kind.startswith("external"):
        with closing(sqlite3.connect(library.database_path)) as connection:
            table = sqlite_utils.Database(connection)["cbir_images"]
            table.enable_fts(["path"], fts_version=version, create_triggers="triggers" in kind)
        return "cbir_images_fts"
    option = {"view": ", content=names", "contentless": ", content=''"}.get(kind, "")
    library.query(
        "CREATE VIEW names AS SELECT id AS rowid, path FROM cbir_images;"
        f"CREATE VIRTUAL TABLE search USING {version} (path{option});"
        "INSERT INTO search (rowid, path) SELECT id, path FROM cbir_images"
    )
    if "triggers" in kind:
        library.query(
            "CREATE TRIGGER sync AFTER DELETE ON cbir_images BEGIN DELETE FROM search WHERE rowid = old.id; END"
        )
    return "search"


def search_index(file, index, term):
    with closing(sqlite3.connect(file)) as connection:
        return [rowid for (rowid,) in connection.execute(f"SELECT rowid FROM {index} WHERE {index} MATCH ?", (term,))]


@pytest.mark.parametrize("version", ["FTS4", "FTS5"])
@pytest.mark.parametrize("kind", INDEX_KINDS)
@pytest.mark.parametrize("operation", ["remove", "prune", "publish"])
def test_deleted_terms_are_erased_and_index_remains_searchable(library, directory, run_cli, operation, kind, version):
    index, file = create_index(library, kind, version), library.database_path
    assert search_index(file, index, "zanzibar") == [2]
    (directory / "zanzibar.jpg").unlink()
    if operation == "remove":
        run_cli("remove", file, "--id", 2)
    else:
        library.ingest(directory, prune=operation == "prune")
    if operation == "publish":
        run_cli("publish", file, file := library.base_directory / "public.db")
        assert HOME_NAME not in file.read_bytes()
    assert REMOVED_NAME not in file.read_bytes()
    assert (search_index(file, index, "kept"), search_index(file, index, "zanzibar")) == ([1], [])


def test_index_of_without_rowid_table_is_refreshed(library, directory):
    write_file(directory / "yellowstone.jpg", b"not an image")
    library.ingest(directory)
    library.query(
        "CREATE VIRTUAL TABLE errors USING fts5 (path, error);"
        "INSERT INTO errors SELECT path, error FROM cbir_failures;"
        "CREATE VIRTUAL TABLE cbir_failures_fts USING fts5 (path, content=cbir_failures)"
    )
    library.collection.remove(directory / "yellowstone.jpg")
    assert b"yellowstone" not in library.database_path.read_bytes()
    assert library.query("SELECT * FROM cbir_meta WHERE key = 'erasure_due' OR key GLOB 'index_source:*'") == []


@pytest.mark.parametrize("version", ["FTS4", "FTS5"])
def test_index_with_user_data_loses_only_trigger_deleted_rows(library, directory, version):
    library.query(
        f"CREATE VIRTUAL TABLE notes USING {version} (path, note);"
        "INSERT INTO notes (rowid, path, note) SELECT id, path, 'note' FROM cbir_images;"
        "CREATE TRIGGER sync AFTER DELETE ON cbir_images BEGIN DELETE FROM notes WHERE rowid = old.id; END"
    )
    library.collection.remove(id=2)
    assert REMOVED_NAME not in library.database_path.read_bytes()
    assert library.query("SELECT rowid, note FROM notes") == [(1, "note")]


@pytest.mark.parametrize("option", ["", ", content=''"])
def test_unrelated_index_with_path_column_is_unchanged(library, directory, option):
    library.query(
        f"CREATE VIRTUAL TABLE documents USING fts5 (path{option});"
        "INSERT INTO documents (rowid, path) VALUES (1, 'letter.pdf')"
    )
    library.collection.remove(id=2)
    assert search_index(library.database_path, "documents", "letter") == [1]


def test_publish_fails_if_index_cannot_be_rebuilt(library, directory, run_cli):
    library.query(
        "CREATE VIRTUAL TABLE search USING fts5 (renamed, content=cbir_images);"
        "INSERT INTO search (rowid, renamed) SELECT id, path FROM cbir_images"
    )
    result = run_cli("publish", library.database_path, target := library.base_directory / "public.db")
    assert (result.exit_code, target.exists()) == (1, False)
    assert "full-text index search cannot be rebuilt" in result.stderr
