"""The `sqlcbir demo` command."""

import shlex
import sqlite3
from contextlib import chdir, closing
from pathlib import Path

import pytest
from click.testing import CliRunner

from sqlcbir.cli.commands import serve
from sqlcbir.cli.main import main
from sqlcbir.drawing.scenes import draw_samples


def invoke_cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def demo_run(tmp_path_factory):
    """The working directory and the stdout of one run of the demo."""
    directory = tmp_path_factory.mktemp("demo")
    with chdir(directory):
        result = invoke_cli("demo")
    assert result.exit_code == 0, result.output
    return directory, result.stdout


@pytest.fixture
def demo_stdout(demo_run, monkeypatch):
    """The stdout of the demo. The test runs in the demo's working directory."""
    directory, stdout = demo_run
    monkeypatch.chdir(directory)
    return stdout


def test_demo_ingests_every_sample(demo_stdout):
    files = list(Path("sqlcbir-demo/images").glob("*/*.jpg"))
    with closing(sqlite3.connect("sqlcbir-demo/demo.db")) as connection:
        assert connection.execute("SELECT count(*) FROM cbir_thumbnails").fetchone() == (len(files),)
    assert len(files) >= 60
    assert len({file.parent for file in files}) >= 8
    assert {"recoloured", "mirrored", "turned"} <= {file.stem.split("-")[-1] for file in files}
    assert "sqlcbir serve " in demo_stdout


def test_printed_sql_matches_printed_search_results(demo_stdout):
    search_step, sql_step = (step.split("\n", 1)[1] for step in demo_stdout.split("\n# ")[2:4])
    search_rows = [line.split() for line in search_step.splitlines()[2:]]
    sql_rows = [line.split() for line in invoke_cli(*shlex.split(sql_step)[1:]).stdout.splitlines()[1:]]
    assert len(search_rows) == 8
    assert [(row[0], row[2]) for row in search_rows] == [(row[0], row[2]) for row in sql_rows]
    assert Path(search_rows[0][1]).name == "sunset.jpg"
    assert sum("mountains" in row[1] for row in search_rows) >= 4


def test_second_run_restores_deleted_sample_and_preserves_edited_file(demo_stdout, monkeypatch):
    deleted_path, edited_path = (Path("sqlcbir-demo/images/dunes", name) for name in ("rose.jpg", "night.jpg"))
    original_bytes = deleted_path.read_bytes()
    deleted_path.unlink()
    edited_path.write_bytes(original_bytes + b"edited")
    serve_calls = []
    monkeypatch.setattr(serve, "serve_databases", lambda *arguments: serve_calls.append(arguments))

    result = invoke_cli("demo", "--serve", "--port", 8123)

    assert "0 added, 1 changed" in result.stdout
    assert (deleted_path.read_bytes(), edited_path.read_bytes()) == (original_bytes, original_bytes + b"edited")
    assert serve_calls == [([Path("sqlcbir-demo/demo.db")], 8123)]
    assert sorted(draw_samples(deleted_path.parent.parent)) == sorted(deleted_path.parent.parent.glob("*/*"))


@pytest.mark.parametrize("name", ["demo.db", "images"])
def test_demo_rejects_directory_with_conflicting_user_file(name, tmp_path):
    (tmp_path / name).write_text("mine")
    result = invoke_cli("demo", "--folder", tmp_path)
    assert result.exit_code == 1
    assert "--folder" in result.stderr
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [(name, "mine")]
