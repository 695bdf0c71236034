import sqlite3
from contextlib import closing

import pytest

import sqlcbir
from sqlcbir.errors import DatabaseError
from tests.support.synthetic_images import make_shapes_image


def test_user_tables_and_user_version_are_preserved(connect, tmp_path):
    connection = connect(tmp_path / "shop.db")
    connection.execute("CREATE TABLE products (name)")
    connection.execute("PRAGMA user_version = 7")
    sqlcbir.Collection(connection).add([("a", make_shapes_image(1))])
    names = {name for (name,) in connection.execute("SELECT name FROM sqlite_schema")}
    assert {name for name in names if not name.startswith(("cbir_", "sqlite_"))} == {"products"}
    assert connection.execute("PRAGMA user_version").fetchone() == (7,)


def test_rollback_of_outer_transaction_undoes_schema_creation(connect):
    connection = connect()
    connection.execute("BEGIN")
    sqlcbir.Collection(connection).add([("a", make_shapes_image(1))])
    assert connection.in_transaction
    connection.execute("ROLLBACK")
    assert not connection.execute("SELECT * FROM sqlite_schema").fetchall()


def test_external_delete_cascades_and_ids_are_not_reused(library):
    with closing(sqlite3.connect("photos.db")) as connection:
        connection.execute("PRAGMA trusted_schema = OFF")
        connection.execute("DELETE FROM cbir_images WHERE id > 30")
        for table in "clusters", "centroids", "thumbnails", "keypoints":
            assert connection.execute(f"SELECT max(image_id) FROM cbir_{table}").fetchone() == (30,)
        assert sqlcbir.Collection(connection).add([("new", make_shapes_image(1))]) == [41]


@pytest.mark.parametrize(
    ("statements", "message"),
    [
        (["UPDATE cbir_meta SET value = 4 WHERE key = 'format'"], r"has format 4.*Upgrade"),
        (
            ["DROP TABLE cbir_thumbnails", "CREATE VIEW cbir_thumbnails AS SELECT 1"],
            "cbir_thumbnails .*not an ordinary table",
        ),
        (["DROP TABLE cbir_meta"], "not sqlcbir's"),
    ],
)
def test_newer_or_foreign_schema_is_rejected_without_writing(library, connect, statements, message):
    connection = connect("photos.db")
    for statement in statements:
        connection.execute(statement)
    expected_mtime_ns = (library / "photos.db").stat().st_mtime_ns
    collection = sqlcbir.Collection(connection)
    for action in (
        collection.info,
        collection.train,
        lambda: collection.search(id=1),
        lambda: collection.ingest("photos"),
    ):
        with pytest.raises(DatabaseError, match=message):
            action()
    assert (library / "photos.db").stat().st_mtime_ns == expected_mtime_ns
