import sqlite3
from contextlib import closing
from functools import cache

import pytest

import sqlcbir
from tests.support.synthetic_images import encode_to_bytes, make_shapes_image


class MuseumDatabase:
    """The sample database museum.db. `external_connection` is a second client, without the cbir_ functions."""

    def __init__(self, connection, external_connection):
        self.connection, self.external_connection, self.collection = (
            connection,
            external_connection,
            sqlcbir.Collection(connection),
        )

    @staticmethod
    @cache
    def make_jpeg(seed):
        return encode_to_bytes(make_shapes_image(seed), "JPEG")

    def ingest(self, *directories, **options):
        return self.collection.ingest(*directories, workers=1, **options)

    def fetch_rows(self, sql, *params):
        return self.external_connection.execute(sql, params).fetchall()

    def search_keys(self, **options):
        """Return the sorted keys of all records in a search result."""
        return sorted(match.key for match in self.collection.search(color="red", k=100, **options))

    def find_key(self, seed, **options):
        """Return the key of the record that holds exactly the image of `seed`, or None."""
        matches = self.collection.search(self.make_jpeg(seed), 1, min_score=0.9999, **options)
        return matches[0].key if matches else None


@pytest.fixture
def museum(connect, tmp_path, monkeypatch):
    """A table `objects` with keys 1 to 6, in which record n holds the image of seed n. Nothing is ingested."""
    monkeypatch.chdir(tmp_path)
    connection = connect("museum.db")
    # A process must use only one driver for a file.
    with closing(type(connection)("museum.db")) as external_connection:
        if isinstance(external_connection, sqlite3.Connection):
            external_connection.isolation_level = None
        for client in connection, external_connection:
            client.execute("PRAGMA synchronous = OFF")
        external_connection.execute(
            "CREATE TABLE objects (id INTEGER PRIMARY KEY, name TEXT, century INTEGER, photo BLOB)"
        )
        records = [(key, f"Vase {key}", 17 + key % 2, MuseumDatabase.make_jpeg(key)) for key in range(1, 7)]
        external_connection.executemany("INSERT INTO objects VALUES (?, ?, ?, ?)", records)
        yield MuseumDatabase(connection, external_connection)


@pytest.fixture
def ingested_museum(museum):
    """`museum`, after the ingest of `objects.photo`."""
    museum.ingest(table="objects", column="photo", title="name")
    return museum
