"""Commands with unusual file names, non-UTF-8 output encodings, read-only directories and SIGINT."""

import csv
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import closing

import apsw
import pytest

from sqlcbir.cli.connection import open_database

QUERY_PATH = "photos/birch/3.png"


def run_subprocess(*arguments, prefix=(), **environment):
    """Run `sqlcbir` with `arguments` and extra `environment` variables, under the command `prefix`. Return stdout."""
    command_line = [*prefix, sys.executable, "-m", "sqlcbir", *arguments]
    return subprocess.run(command_line, env=os.environ | environment, stdout=subprocess.PIPE, check=True).stdout


@pytest.mark.parametrize("name", ["-1.png", "=2.png", "@home.png", "+3.png"])
def test_csv_path_is_prefixed_if_it_resembles_option_or_formula(library, run_cli, name):
    os.rename(QUERY_PATH, name)
    run_cli("ingest", "photos.db", ".")
    (row,) = csv.DictReader(io.StringIO(run_cli("search", "photos.db", "--id", 14, "-k", 1, "--csv").stdout))
    assert row["path"] == os.path.join(".", name)
    assert json.loads(run_cli("search", "photos.db", row["path"], "--json").stdout)[0]["id"] == 14


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject non-UTF-8 file names")
def test_sql_binds_and_reads_non_utf8_file_name(library, run_cli):
    name = os.fsdecode(b"photos/caf\xe9.png")
    os.rename(QUERY_PATH, name)
    run_cli("ingest", "photos.db", "photos")
    sql = "SELECT id, cbir_sim(features, cbir_file(path)) AS score FROM cbir_images WHERE path = :name"
    assert json.loads(run_cli("sql", "photos.db", sql, "-p", "name", name, "--json").stdout) == [{"id": 14, "score": 1}]


def test_unencodable_text_is_escaped_in_table_and_utf8_in_csv(library):
    arguments = ["sql", "photos.db", "SELECT char(233, 26085) AS name"]
    assert run_subprocess(*arguments, PYTHONIOENCODING="cp1252").split() == [b"name", b"\xe9\\u65e5"]
    assert run_subprocess(*arguments, "--csv", PYTHONIOENCODING="cp1252").decode().split() == ["name", "é日"]


@pytest.mark.skipif(os.name != "posix", reason="requires POSIX directory permissions")
def test_wal_database_opens_in_read_only_directory(library):
    # Root bypasses directory permissions, so the child process drops CAP_DAC_OVERRIDE.
    prefix = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    if prefix and (not shutil.which("setpriv") or subprocess.run([*prefix, "true"], check=False).returncode):
        pytest.skip("root can write to any directory")
    with closing(apsw.Connection("photos.db")) as connection:
        connection.pragma("journal_mode", "wal")
    library.chmod(0o555)
    try:
        assert json.loads(run_subprocess("info", "photos.db", "--json", prefix=prefix))["images"] == 40
        assert not os.path.exists("photos.db-shm")
    finally:
        library.chmod(0o755)


def test_sigint_interrupts_long_statement(library):
    slow_query = "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 1e8) SELECT count(*) FROM n"
    with open_database("photos.db", write=True) as connection:
        threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            connection.execute(f"CREATE TABLE counted AS {slow_query}")
        assert not connection.table_exists(None, "counted")
