"""Output formats, error messages and options of the commands that read a database."""

import csv
import io
import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from PIL import Image

import sqlcbir
from tests.support.synthetic_images import make_shapes_image

QUERY_PATH = "photos/birch/3.png"
DATABASE_COMMANDS = [
    ["search", QUERY_PATH],
    ["sql", "SELECT * FROM cbir_images"],
    ["info"],
    ["train"],
    ["evaluate"],
    ["duplicates"],
    ["serve"],
]


def assert_single_error(result, *expected_texts):
    """Assert exit code 1, empty stdout, and a single stderr line that contains all of `expected_texts`."""
    assert result.exit_code == 1
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    assert all(expected_text in line for expected_text in expected_texts), line


def test_printed_paths_are_relative_to_working_directory(library, run_cli, monkeypatch):
    monkeypatch.chdir("photos/dune")
    matches = json.loads(run_cli("search", "../../photos.db", "--id", 14, "-k", 40, "--json").stdout)
    assert len(matches) == 40
    assert all(Path(match["path"]).is_file() for match in matches)
    assert Path(matches[0]["path"]).samefile(library / QUERY_PATH)


def test_search_explain_in_table_and_csv(library, run_cli):
    header, first_row, *_ = run_cli(
        "search", "photos.db", QUERY_PATH, "--explain", "--weights", "color=3,texture=1"
    ).stdout.splitlines()
    assert "color (75%)" in header
    assert first_row.split()[:3] == ["14", QUERY_PATH, "1.0000"]
    rows = list(csv.DictReader(io.StringIO(run_cli("search", "photos.db", QUERY_PATH, "--explain", "--csv").stdout)))
    assert (len(rows), rows[0]["path"], rows[0]["texture_score"]) == (14, QUERY_PATH, "1.0")


def test_output_escapes_control_characters_and_formulas(library, run_cli):
    name = '=HYPERLINK("x")\x1b[2J[bold]'
    with closing(sqlite3.connect("photos.db")) as connection:
        sqlcbir.Collection(connection).add([(name, make_shapes_image(1))])
    search_arguments = ["search", "photos.db", "--id", 41, "-k", 1]
    assert r'=HYPERLINK("x")\x1b[2J[bold]' in run_cli(*search_arguments).stdout
    assert list(csv.reader(io.StringIO(run_cli(*search_arguments, "--csv").stdout)))[1][1].startswith("'=HYPERLINK")
    assert json.loads(run_cli(*search_arguments, "--json").stdout)[0]["path"] == name


def test_search_sheet_height_grows_with_result_count(library, run_cli):
    arguments = [QUERY_PATH, "--id", 1, "--unlike-id", 40, "--color", "red,navy", "--crop", "0,0,90,90"]
    sizes = []
    for k in 1, 11:
        assert run_cli("search", "photos.db", *arguments, "-k", k, "--sheet", "sheet.png").exit_code == 0
        sizes.append(Image.open("sheet.png").size)
    assert sizes[0][0] == sizes[1][0]
    assert sizes[1][1] == pytest.approx(3 * sizes[0][1], rel=0.1)
    assert_single_error(run_cli("search", "photos.db", QUERY_PATH, "--sheet", QUERY_PATH), "overwritten")


@pytest.mark.parametrize("command", DATABASE_COMMANDS, ids=lambda command: command[0])
def test_invalid_database_prints_single_error_and_writes_nothing(library, run_cli, command):
    Path("notes.db").write_text("not a database, but long enough to be taken for one" * 5)
    with closing(sqlite3.connect("other.db")) as connection:
        connection.execute("CREATE TABLE t (x)")
    original_bytes = {path: path.read_bytes() for path in library.glob("*.*")}
    for database, expected_text in (
        ("missing.db", "missing.db"),
        ("notes.db", "notes.db"),
        ("other.db", "ingest"),
        ("photos", "directory"),
    ):
        assert_single_error(run_cli(command[0], database, *command[1:]), expected_text)
    assert {path: path.read_bytes() for path in library.glob("*.*")} == original_bytes


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["search", "photos.db", "nowhere.jpg"], "nowhere.jpg"),
        (["search", "photos.db", __file__], "test_commands.py"),
        (["search", "photos.db", QUERY_PATH, "--weights", "7"], "from 0"),
        (["search", "photos.db"], "nothing to search by"),
        (["sql", "photos.db", "SELEC 1"], "syntax error"),
        (["sql", "photos.db", "SELECT :x"], "-p NAME VALUE"),
        (["sql", "photos.db", "SELECT ?"], "-p NAME VALUE"),
        (["sql", "photos.db", "SELECT cbir_sim(features, x'00') FROM cbir_images"], "features blob"),
        (["sql", "photos.db", "DELETE FROM cbir_images"], "--write"),
        (["sql", "photos.db", "VACUUM INTO 'copy.db'"], "--write"),
        (["sql", "photos.db", "ATTACH 'copy.db' AS copy"], "--write"),
    ],
)
def test_invalid_input_prints_single_error(library, run_cli, arguments, expected_text):
    assert_single_error(run_cli(*arguments), expected_text)
    assert sorted(os.listdir()) == ["photos", "photos.db"]


def test_sql_binds_parameters_and_writes_with_write_flag(library, run_cli):
    result = run_cli(
        "sql",
        "photos.db",
        "DELETE FROM cbir_images WHERE id > :n; SELECT count(*) AS n FROM cbir_images",
        "-p",
        "n",
        25,
        "--write",
        "--json",
    )
    assert json.loads(result.stdout) == [{"n": 25}]
    assert json.loads(run_cli("info", "photos.db", "--json").stdout)["thumbnails"] == 25
    assert run_cli("sql", "photos.db", "SELECT id FROM cbir_images WHERE 0", "--csv").stdout == "id\n"


def test_sql_json_suffixes_duplicate_column_names(library, run_cli):
    assert json.loads(run_cli("sql", "photos.db", "SELECT 1 AS id, 2 AS id", "--json").stdout) == [{"id": 1, "id_2": 2}]


def test_train_sets_codebook_bins_and_size(library, run_cli):
    assert run_cli("train", "photos.db", "--bins", 512, "--size", 4).exit_code == 0
    info = json.loads(run_cli("info", "photos.db", "--json").stdout)
    assert (info["codebook_bins"], info["codebook_size"]) == (512, 4)


def test_evaluate_lists_methods_and_compares_weights(library, run_cli):
    rows = json.loads(run_cli("evaluate", "photos.db", "--json").stdout)
    assert [(row["method"], row["label"]) for row in rows[::5]] == [
        (name, "(all)") for name in ("blend", "related", "clusters", "centroid")
    ]
    rows = json.loads(run_cli("evaluate", "photos.db", "--weights", "color=1", "--weights", "0", "--json").stdout)
    assert rows[0]["map"] > 0.9 > rows[5]["map"]  # Images with the same label have only their palette in common.


def test_plot_without_matplotlib_names_the_extra(library, run_cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install 'sqlcbir[plot]'" in run_cli("evaluate", "photos.db", "--plot", "plot.png").stderr


def test_evaluate_saves_plot(library, run_cli):
    pytest.importorskip("matplotlib")
    assert "blend ranks best at --weights" in run_cli("evaluate", "photos.db", "--plot", "plot.png").stderr
    assert Image.open("plot.png").width > 1000


@pytest.mark.parametrize("arguments", [["--help"], ["search", "--help"], ["info", "photos.db"]])
def test_help_and_info_import_no_slow_modules(library, arguments):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "sqlcbir", *arguments],
        capture_output=True,
        text=True,
        check=True,
    )
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in imported_modules
    assert not imported_modules & {"numba", "scipy", "torch", "datasette"}


def test_sql_json_suffix_avoids_existing_column_names(library, run_cli):
    result = run_cli("sql", "photos.db", "SELECT 1 a, 2 a, 3 a_2, 4 a", "--json")
    assert json.loads(result.stdout) == [{"a": 1, "a_3": 2, "a_2": 3, "a_4": 4}]


def test_sql_reports_uncommitted_transaction(library, run_cli):
    assert_single_error(run_cli("sql", "photos.db", "BEGIN; DELETE FROM cbir_images", "--write"), "COMMIT")
    assert json.loads(run_cli("info", "photos.db", "--json").stdout)["images"] == 40


def test_search_where_binds_parameters(library, run_cli):
    result = run_cli(
        "search", "photos.db", QUERY_PATH, "--where", "path = :name", "-p", "name", "photos/dune/9.png", "--json"
    )
    assert [match["id"] for match in json.loads(result.stdout)] == [40]


def test_evaluate_rejects_options_unsupported_by_selected_methods(library, run_cli):
    assert_single_error(run_cli("evaluate", "photos.db", "--method", "centroid", "--weights", 0.2), "weights")
    assert_single_error(run_cli("evaluate", "photos.db", "--weights", 0.2, "--clusters", 3), "--method clusters")


@pytest.mark.parametrize(
    ("option", "first", "second", "combined"),
    [
        ("--color", "red:30", "blue", "red:30,blue"),
        ("--weights", "color=3", "texture=1", "color=3,texture=1"),
        ("--where", "id < 4 OR id > 38 -- ends", "id % 2", "id IN (1, 3, 39)"),
    ],
)
def test_repeated_option_values_are_combined(library, run_cli, option, first, second, combined):
    search_arguments = ["search", "photos.db", QUERY_PATH, "--json", option]
    assert json.loads(run_cli(*search_arguments, first, option, second).stdout) == json.loads(
        run_cli(*search_arguments, combined).stdout
    )


@pytest.mark.parametrize(
    "draw_arguments", [["search", "photos.db", QUERY_PATH, "--sheet"], ["segment", QUERY_PATH, "-o"]]
)
def test_output_image_overwrites_previous_output_but_not_user_file(library, run_cli, draw_arguments):
    photo_path = Path("photos/amber/0.png")
    original_bytes = photo_path.read_bytes()
    assert_single_error(run_cli(*draw_arguments, photo_path), "0.png", "not drawn by sqlcbir")
    assert photo_path.read_bytes() == original_bytes
    for name in ("out.png", "out.jpg", "out.webp") * 2:
        assert run_cli(*draw_arguments, name).exit_code == 0
