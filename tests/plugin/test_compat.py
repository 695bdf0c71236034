"""Each test fails if Datasette changes an undocumented API that the plugin relies on."""

import asyncio
import os
import shutil
from contextlib import closing
from contextvars import ContextVar

import pytest
import rich
from datasette import Request, handle_exception
from datasette.app import Datasette
from datasette.database import Database

from datasette_sqlcbir.compat import (
    InvalidSql,
    get_cors_headers,
    open_write_connection,
    sqlite3,
    sqlite_timelimit,
    validate_sql_select,
)
from tests.plugin.conftest import DatasetteSite

SLOW_QUERY = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 1e9) SELECT count(*) FROM n"


def test_imported_sqlite_driver_matches_datasette_connections(site):
    assert site.run(
        site.datasette.get_database("photos").execute_fn(lambda connection: isinstance(connection, sqlite3.Connection))
    )


def test_write_connection_has_sql_functions_and_autocommits(site, connection):
    with closing(open_write_connection(site.datasette, site.datasette.get_database("photos"))) as writer:
        writer.execute("INSERT INTO cbir_meta SELECT 'score', cbir_sim(features, features) FROM cbir_images LIMIT 1")
        assert connection.execute("SELECT value FROM cbir_meta WHERE key = 'score'").fetchall() == [(1,)]


def test_sqlite_timelimit_interrupts_statement():
    connection = sqlite3.connect(":memory:")
    with sqlite_timelimit(connection, 30), pytest.raises(sqlite3.OperationalError, match="interrupted"):
        connection.execute(SLOW_QUERY)
    connection.close()


def test_validate_sql_select_rejects_pragmas():
    validate_sql_select("SELECT 1")
    with pytest.raises(InvalidSql):
        validate_sql_select("SELECT * FROM pragma_compile_options")


def test_cors_headers_follow_cors_flag(open_site):
    request = Request.fake("/")
    assert get_cors_headers(open_site().datasette, request) == {}
    assert get_cors_headers(open_site(cors=True).datasette, request)["Access-Control-Allow-Origin"] == "*"


def test_sql_threads_inherit_context_variables(site):
    variable = ContextVar("variable")

    async def read_variable_in_sql_thread():
        variable.set(7)
        return await site.datasette.get_database("photos").execute_fn(lambda connection: variable.get())

    assert site.run(read_variable_in_sql_thread()) == 7


@pytest.mark.parametrize("path", ["nope", "image/abc", "/no/such/page/at/all"])
def test_unknown_url_returns_404_without_traceback(site, path, capsys):
    assert site.get(path).status_code == 404
    assert "Traceback" not in "".join(capsys.readouterr())


def test_derived_tables_are_hidden(site):
    hidden_tables = site.run(site.datasette.get_database("photos").hidden_table_names())
    assert ("cbir_packed" in hidden_tables, "cbir_images" in hidden_tables) == (True, False)


@pytest.fixture
def unpatched_site(tmp_path, monkeypatch):
    """A Datasette that serves only `notes.db`, which has no images. `initial_executor` is its pool before startup."""
    monkeypatch.setattr(handle_exception, "rich", rich)
    with closing(sqlite3.connect(tmp_path / "notes.db")) as connection:
        connection.execute("CREATE TABLE notes (text)")
    datasette = Datasette([str(tmp_path / "notes.db")], settings={"sql_time_limit_ms": 600_000})
    initial_executor = datasette.executor
    with asyncio.Runner() as runner:
        site = DatasetteSite(runner, datasette)
        site.initial_executor = initial_executor
        yield site
    datasette.executor.shutdown()


def test_datasette_without_images_keeps_its_executor_and_rich(unpatched_site, tmp_path):
    for _ in "original file", "replaced file":
        for path in "/", "/notes", "/notes/notes.json":
            assert unpatched_site.get(path).status_code == 200
        os.replace(shutil.copy(tmp_path / "notes.db", tmp_path / "copy.db"), tmp_path / "notes.db")
    for path in "/-/cbir/notes/", "/no/such/page/at/all":
        assert unpatched_site.get(path).status_code == 404
    assert unpatched_site.datasette.executor is unpatched_site.initial_executor
    assert handle_exception.rich is rich


@pytest.mark.parametrize("change", ["add_database", "replace_file", "write_in_place"])
def test_images_that_appear_after_startup_are_served_with_permissions(unpatched_site, database, tmp_path, change):
    site, name = unpatched_site, "photos" if change == "add_database" else "notes"
    assert site.get("/notes").status_code == 200
    if change == "add_database":
        site.datasette.add_database(Database(site.datasette, str(database)), name)
    elif change == "replace_file":
        os.replace(database, tmp_path / "notes.db")
    else:
        with closing(sqlite3.connect(database)) as source, closing(sqlite3.connect(tmp_path / "notes.db")) as target:
            source.backup(target)
    # A custom `where` is accepted only if the actor's execute-sql permission reaches the SQL thread.
    sql = """SELECT json_array_length(cbir_search_json(NULL, 9, '{"id": 1, "where": "id IN (2, 3)"}')) AS count"""
    assert site.get(f"/{name}.json", sql=sql, _shape="array").json() == [{"count": 2}]
    assert site.get(f"/-/cbir/{name}/").status_code == 200
    assert handle_exception.rich is None


@pytest.mark.parametrize("page", ["versions", "plugins", "settings", "databases", "threads", "actor"])
def test_datasette_introspection_page_works(open_site, page):
    rules = {"permissions": {"permissions-debug": True}}  # Datasette 1.0 requires it for /-/threads.
    assert open_site(metadata=rules).get(f"/-/{page}.json").status_code == 200
