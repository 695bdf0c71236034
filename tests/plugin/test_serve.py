import json
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from click.testing import CliRunner

import sqlcbir
from benchmarks import server
from datasette_sqlcbir.hooks.sql_functions import is_schema_trusted
from datasette_sqlcbir.settings import PluginSettings
from sqlcbir.cli.main import main


def get_serve_error(*arguments):
    result = CliRunner().invoke(main, ["serve", *map(str, arguments)])
    assert result.exit_code == 1
    (line,) = result.stderr.splitlines()
    return line


def test_missing_database_is_not_created(tmp_path):
    assert "There is no database" in get_serve_error(tmp_path / "missing.db")
    assert not list(tmp_path.iterdir())


def test_non_sqlcbir_and_newer_format_files_are_rejected(database, connection, tmp_path):
    (tmp_path / "notes.txt").write_text("These are not the tables that you are looking for.")
    with closing(sqlite3.connect(tmp_path / "other.db")) as other_connection:
        other_connection.execute("CREATE TABLE things (name)")
    assert "notes.txt. SQLite says: file is not a database" in get_serve_error(database, tmp_path / "notes.txt")
    assert "no images from sqlcbir" in get_serve_error(tmp_path / "other.db")
    connection.execute("UPDATE cbir_meta SET value = 99 WHERE key = 'format'")
    assert "Upgrade sqlcbir" in get_serve_error(database)


def test_database_name_with_hash_sign_is_rejected(database):
    renamed_path = database.rename(database.with_name("photos#2.db"))
    assert "Rename it" in get_serve_error(renamed_path)
    assert list(renamed_path.parent.iterdir()) == [renamed_path]


def test_port_in_use_is_reported(database):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "is in use. Choose another with --port" in get_serve_error(database, "--port", listener.getsockname()[1])


def test_serve_does_not_import_apsw():
    script = "import sys, sqlcbir.cli.commands.serve, datasette.app; print('apsw' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


def fetch_url(url, **headers):
    with build_opener(ProxyHandler({})).open(Request(url, headers=headers)) as response:
        return response.read()


def test_serve_allows_cbir_functions_in_schema_and_rejects_foreign_host_headers(database, connection):
    sqlcbir.register(connection)
    connection.executescript(
        """
        CREATE VIEW scores AS SELECT DISTINCT cbir_sim(features, features) AS score FROM cbir_images;
        CREATE TABLE posters (features, red AS (cbir_color_sim(features, 'red')));
        CREATE INDEX by_blue ON posters (cbir_color_sim(features, 'blue'));
        INSERT INTO posters SELECT features FROM cbir_images;
        """
    )
    with server.run_server(database) as gallery_url:
        base_url = gallery_url.removesuffix("/-/cbir/photos")
        assert base_url.startswith("http://127.0.0.1:")
        assert json.loads(fetch_url(f"{base_url}/photos/scores.json?_shape=array")) == [{"score": 1}]
        assert b"26 rows" in fetch_url(f"{base_url}/photos/posters")
        assert b"26 images" in fetch_url(gallery_url, host="localhost:9000")
        for host in "photos.example", "127.0.0.1.example", "localhost.example:80":
            with pytest.raises(HTTPError, match="403") as error_info:
                fetch_url(gallery_url, host=host)
            error_info.value.close()


def test_schema_calling_another_plugins_function_is_untrusted(connection):
    sqlcbir.register(connection)
    connection.create_function("send_mail", 1, print)
    settings = PluginSettings(None, trusted_schema="sqlcbir")
    assert not is_schema_trusted(connection, settings)
    connection.execute("CREATE VIEW scores AS SELECT cbir_sim(features, features) FROM cbir_images")
    assert is_schema_trusted(connection, settings)
    connection.execute('CREATE VIEW foreign_calls AS SELECT "Send_Mail"(path) FROM cbir_images')
    assert not is_schema_trusted(connection, settings)


def test_corrupt_features_fail_search_but_not_gallery(database, connection):
    connection.execute("UPDATE cbir_images SET features = x'00' WHERE id = 2")
    with server.run_server(database) as gallery_url, closing(server.TimingClient(gallery_url)) as client:
        client.time_request("")
        assert client.error_count == 0
        client.time_request("search.json", id=1)
        assert client.error_count == 1


def test_eight_concurrent_clients_get_no_errors(database, monkeypatch):
    monkeypatch.setattr(server, "QUERY_COUNT", 1)
    monkeypatch.setattr(server, "ROUNDS_PER_CLIENT", 2)
    assert server.measure_server_latency(database)["errors"] == 0
