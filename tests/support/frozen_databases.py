"""Reads the databases in `tests/data`, of which each release's format has one, and compares their contents."""

import json
import re
import shutil
from contextlib import closing
from pathlib import Path

import apsw
import pytest

import sqlcbir

DATA_DIRECTORY = Path(__file__).parents[1] / "data"


def copy_data_directory(tmp_path, monkeypatch):
    """Make a copy of `tests/data` the working directory."""
    monkeypatch.chdir(shutil.copytree(DATA_DIRECTORY, tmp_path / "data"))


def assert_recorded_results(connection, expected_count):
    """Repeat each call in the table `recorded`, and compare the fields that were recorded of its results."""
    collection = sqlcbir.Collection(connection)
    recorded = connection.execute("SELECT call, options, result FROM recorded").fetchall()
    assert len(recorded) == expected_count
    for method_name, options, result in recorded:
        items = getattr(collection, method_name)(**json.loads(options))
        for item, expected in zip(items, json.loads(result), strict=True):
            if "score" in expected:
                expected["score"] = pytest.approx(expected["score"], abs=1e-2 if method_name == "lookup" else 1e-4)
            assert {name: getattr(item, name) for name in expected} == expected, (method_name, options)


def read_schema(connection):
    """Map the name of each schema object of the format to its SQL.

    A trigger's text is verbatim, as `store/repair.py` compares it. The others have no comments or whitespace.
    """
    rows = connection.execute(
        "SELECT name, type, sql FROM sqlite_schema WHERE name GLOB 'cbir_*' AND name NOT GLOB 'cbir_of_*'"
    )
    return {name: sql if kind == "trigger" else re.sub(r"--.*|\s", "", sql) for name, kind, sql in rows}


def read_new_schema():
    """Return `read_schema` of a new database."""
    with closing(apsw.Connection(":memory:")) as connection:
        sqlcbir.Collection(connection).add([])
        return read_schema(connection)


def dump_database(file):
    """Check the integrity of the database `file`, and return its schema and the rows of each table."""
    with closing(apsw.Connection(str(file))) as connection:
        assert connection.pragma("integrity_check") == "ok"
        schema = connection.execute("SELECT type, name, sql FROM sqlite_schema ORDER BY name").fetchall()
        # The version tokens in cbir_chunks are random.
        tables = [name for object_type, name, _ in schema if object_type == "table" and name != "cbir_chunks"]
        return schema, {name: connection.execute(f"SELECT * FROM {name}").fetchall() for name in tables}
