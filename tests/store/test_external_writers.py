"""Tests of a database that other programs also read and modify."""

import sqlite3
import subprocess
import sys
from contextlib import closing
from importlib.metadata import version

import apsw
import pytest

import sqlcbir
from sqlcbir.errors import DatabaseError
from tests.support.synthetic_images import make_shapes_image

COPY_FEATURES_SQL = "UPDATE cbir_images SET features = (SELECT features FROM cbir_images WHERE id = ?) WHERE id = ?"


def run_in_subprocess(statement):
    """Run the sqlite-utils `statement` in a subprocess, since the test's connection may use another SQLite library."""
    script = f"import sqlite_utils; db = sqlite_utils.Database('photos.db'); {statement}; db.conn.commit()"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.fixture
def connection(library, connect):
    """A connection to a database whose first 40 images are in a packed chunk."""
    connection = connect("photos.db")
    connection.execute("UPDATE sqlite_sequence SET seq = 4095")
    sqlcbir.Collection(connection).add([("later", make_shapes_image(1)), ("last", make_shapes_image(2))])
    assert connection.execute("SELECT DISTINCT chunk FROM cbir_packed").fetchall() == [(0,)]
    return connection


@pytest.mark.parametrize(
    "change",
    [
        "db['cbir_images'].add_column('note'); db['cbir_images'].transform(column_order=['note'])",
        "db['cbir_chunks'].transform()",
        "db['cbir_packed'].transform()",
        "db.execute('DELETE FROM cbir_chunks')",
        "db.execute('DELETE FROM cbir_chunks WHERE chunk = 1')",
        "db.execute('UPDATE cbir_chunks SET stamp = 0')",
        "db.execute('DROP TRIGGER IF EXISTS cbir_images_updated')",
    ],
)
def test_search_is_correct_after_external_schema_change_and_next_write_repairs_it(connection, change):
    if "transform" in change and version("sqlite-utils").startswith("3."):
        pytest.skip("needs sqlite-utils 4, since earlier ones refuse to transform these tables")
    collection = sqlcbir.Collection(connection)
    triggers_sql = "SELECT name, sql FROM sqlite_schema WHERE type = 'trigger' ORDER BY name"
    expected_triggers = connection.execute(triggers_sql).fetchall()

    def find_identical_ids(image_id):
        return [match.id for match in collection.search(id=image_id, min_score=0.9999)]

    for original_id, copy_id in (1, 20), (2, 4096):
        assert find_identical_ids(original_id) == [original_id]
        connection.execute(COPY_FEATURES_SQL, (original_id, copy_id))
        if original_id == 1 or "transform" not in change:
            run_in_subprocess(change)
        assert find_identical_ids(original_id) == [original_id, copy_id]
    connection.execute(COPY_FEATURES_SQL, (3, 30))
    connection.execute("DELETE FROM cbir_images WHERE id = 4097")
    assert find_identical_ids(3) == [3, 30]

    assert collection.add([("new", make_shapes_image(3))]) == [4098]
    assert connection.execute(triggers_sql).fetchall() == expected_triggers
    assert find_identical_ids(3) == [3, 30]
    assert connection.execute("PRAGMA foreign_key_check").fetchall() == []
    assert connection.execute("SELECT DISTINCT chunk FROM cbir_packed").fetchall() == [(0,)]
    collection.remove(id=4098)
    assert collection.add([("newer", make_shapes_image(4))]) == [4099]
    with pytest.raises((sqlite3.IntegrityError, apsw.ConstraintError)):
        connection.execute("UPDATE cbir_images SET path = 'later' WHERE id = 1")


@pytest.mark.parametrize("table", ["cbir_chunks", "cbir_packed", "cbir_folders"])
def test_dropped_derived_table_is_recreated(connection, table):
    collection = sqlcbir.Collection(connection)
    expected_matches = collection.search(id=1)
    connection.execute(f"DROP TABLE {table}")
    assert collection.search(id=1) == expected_matches
    assert collection.ingest("photos").unchanged == 40
    assert connection.execute("SELECT count(*) FROM cbir_chunks").fetchall() == [(2,)]


def test_write_does_not_wait_for_reader_in_wal_mode(library, monkeypatch):
    monkeypatch.setattr(
        "sqlcbir.store.database.handle_busy", lambda retry_count: pytest.fail("The busy handler was called.")
    )
    with closing(apsw.Connection("photos.db")) as writer, closing(apsw.Connection("photos.db")) as reader:
        writer.pragma("journal_mode", "wal")
        reader.execute("BEGIN; SELECT count(*) FROM cbir_images").fetchall()
        assert sqlcbir.Collection(writer).add([("new", make_shapes_image(1))]) == [41]


def test_connection_pragmas_are_restored(connect, tmp_path):
    connection = connect(tmp_path / "shop.db")
    connection.execute("PRAGMA busy_timeout = 1234")
    connection.execute("PRAGMA secure_delete = FAST")
    sqlcbir.Collection(connection).add([("a", make_shapes_image(1))])
    assert [connection.execute(f"PRAGMA {name}").fetchone()[0] for name in ("busy_timeout", "secure_delete")] == [
        1234,
        2,
    ]


def test_old_sqlite_error_names_minimum_version(monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.31.1")
    message = r"needs SQLite 3\.37 or later, and this connection has 3\.31\.1"
    with closing(sqlite3.connect(":memory:")) as connection, pytest.raises(DatabaseError, match=message):
        sqlcbir.Collection(connection)
