"""A user may add columns to `cbir_images`, under any names. sqlcbir's statements ignore them, and filters see them."""

import re
from contextlib import closing

import apsw
import apsw.ext
import pytest

import sqlcbir
from sqlcbir.store.database import Database
from sqlcbir.store.queries import load_query, load_sql_file
from sqlcbir.store.schema import ensure_collection
from tests.store.test_queries import DEFINED_QUERIES
from tests.support.metadata_library import convert_to_video, write_metadata


def test_no_statement_or_trigger_resolves_a_name_to_a_user_column():
    """Each word in `sql/` becomes a column of `cbir_images`. The authorizer reports the columns that a query reads."""
    statements = {f"{stem}.{name}": load_query(stem, name) for stem, name in DEFINED_QUERIES}
    statements["images.video_groups_subquery"] = f"SELECT * FROM {statements['images.video_groups_subquery']}"
    sql_text = re.sub("--.*", "", "\n".join([load_sql_file("schema"), *statements.values()]))
    faults, prepared_count = set(), 0
    with closing(apsw.Connection(":memory:")) as connection:
        ensure_collection(Database(connection))
        sqlcbir.register(connection)
        own_columns = {name for (name,) in connection.execute("SELECT name FROM pragma_table_info('cbir_images')")}
        user_columns = set(re.findall(r"\b[a-z]\w*", sql_text)) - own_columns - {"rowid"}
        connection.execute("PRAGMA writable_schema = ON")  # An ALTER TABLE for each column would take seconds.
        connection.execute(
            "UPDATE sqlite_schema SET sql = replace(sql, 'width INTEGER', ? || 'width INTEGER') WHERE name = ?",
            ("".join(f'"{column}", ' for column in user_columns), "cbir_images"),
        )
        connection.execute("PRAGMA writable_schema = RESET; SELECT cbir_images.caption FROM cbir_images")

        def record_read(action, table, column, *_):
            if (action, table) == (apsw.SQLITE_READ, "cbir_images") and column in user_columns:
                faults.add(f"{query_name} reads {column}")
            return apsw.SQLITE_OK

        connection.authorizer = record_read
        for query_name, sql in statements.items():
            try:
                apsw.ext.query_info(connection, sql)
                prepared_count += 1
            except apsw.SQLError as error:  # Templates and fragments are not valid SQL.
                if "ambiguous" in str(error):
                    faults.add(f"{query_name}: {error}")
    assert faults == set()
    assert prepared_count > len(statements) / 2


@pytest.mark.parametrize("column", ["rating", "brightness", "duration"])
def test_user_column_shadows_extension_column_in_filter(library, connect, column):
    connection = connect("photos.db")
    write_metadata(connection, {1: {"rating": 60, "iso": 100}, 2: {"iso": 100}})
    convert_to_video(connection, "clip.mp4", [3, 4])
    connection.execute(f"ALTER TABLE cbir_images ADD COLUMN {column}")
    connection.execute(f"UPDATE cbir_images SET {column} = 60 WHERE id IN (2, 5)")
    collection = sqlcbir.Collection(connection)
    assert [image.id for image in collection.list_images(where=f"{column} = 60")] == [2, 5]
    assert [image.id for image in collection.list_images(where=f"{column} = 60 AND iso = 100")] == [2]
