"""The documentation's examples run, and it lists every command, option and SQL function."""

import inspect
import os
import re
import shlex
import shutil
from collections import Counter
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import apsw
import click
import pytest

import sqlcbir
from sqlcbir.cli.main import COMMAND_SUMMARIES, main
from sqlcbir.drawing.scenes import draw_samples
from sqlcbir.search.query.options import OPTIONS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Commands that run until interrupted, or need a cluster or a model directory. Other tests cover them.
SKIPPED_COMMAND_PATTERN = re.compile(r"sqlcbir serve|--serve|--scheduler|--model")


def extract_examples(page):
    """Return the runnable code blocks of `page` as (language, text). `sh` blocks (installs, servers) are omitted."""
    return re.findall(r"^```(console|python|sql)\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    """A directory with the files that the examples assume: imgs/, query.jpg, photos.db, photos.zip and museum.db."""
    directory = tmp_path_factory.mktemp("manual")
    draw_samples(directory / "imgs")
    shutil.copy(directory / "imgs/mountains/sunset.jpg", directory / "query.jpg")
    with closing(apsw.Connection(str(directory / "photos.db"))) as connection:
        sqlcbir.Collection(connection).ingest(directory / "imgs")
    shutil.make_archive(directory / "photos", "zip", directory / "imgs", "sea")
    with closing(apsw.Connection(str(directory / "museum.db"))) as connection, connection:
        connection.execute("CREATE TABLE objects (id INTEGER PRIMARY KEY, name TEXT, century INTEGER, photo BLOB)")
        files = sorted(directory.glob("imgs/sea/*.jpg"))
        records = [(1040 + index, file.stem, 17 + index % 3, file.read_bytes()) for index, file in enumerate(files)]
        connection.executemany("INSERT INTO objects VALUES (?, ?, ?, ?)", records)
    return directory


@pytest.fixture
def working_directory(example_directory, tmp_path, monkeypatch):
    """Change to a copy of `example_directory`, which also has the demo's images/ and the recipe's products.csv."""
    monkeypatch.chdir(shutil.copytree(example_directory, tmp_path / "home"))
    shutil.copytree("imgs", "images")
    (csv_text,) = re.findall(r"```csv\n(.*?)```", (ROOT / "docs/recipes.md").read_text("utf-8"), re.DOTALL)
    Path("products.csv").write_text(csv_text, "utf-8")


@pytest.mark.parametrize("page", [page for page in PAGES if extract_examples(page)], ids=lambda page: page.name)
def test_documentation_examples_run(page, working_directory, run_cli):
    if page.name == "models.md":
        pytest.importorskip("sentencepiece", reason="needs the text extra")
    namespace = {}
    for language, text in extract_examples(page):
        if language == "python":
            exec(text, namespace)
            continue
        if language == "sql":
            commands = [["sql", "photos.db", text, "--write"]]
        else:
            lines = re.findall(r"^\$ (sqlcbir .*)", text.replace("\\\n", " "), re.MULTILINE)
            lines = [
                line
                for line in lines
                if not SKIPPED_COMMAND_PATTERN.search(line) and ("--plot" not in line or find_spec("matplotlib"))
            ]
            commands = [shlex.split(line, comments=True)[1:] for line in lines]
        for command in commands:
            result = run_cli(*command)
            assert result.exit_code == 0, (command, result.stderr)
            if command[0] in ("search", "sql"):
                assert len(result.stdout.splitlines()) > 1, command


def test_readme_sample_output_matches_the_commands(working_directory, run_cli):
    ingest_line, search_line, *expected_lines, _ = extract_examples(PAGES[0])[0][1].splitlines()
    run_cli(*shlex.split(ingest_line)[2:])
    actual_lines = run_cli(*shlex.split(search_line)[2:]).stdout.splitlines()
    assert actual_lines[0] == expected_lines[0]
    for actual, expected in zip(map(str.split, actual_lines[1:]), map(str.split, expected_lines[1:]), strict=True):
        assert actual[:2] == expected[:2]
        assert float(actual[2]) == pytest.approx(float(expected[2]), abs=0.005)  # Rounding depends on the CPU.


def test_readme_task_commands_run(working_directory, run_cli):
    commands = re.findall(r"^\| \[.* \| `(\w+ \w+\.db.*)` \|$", PAGES[0].read_text("utf-8"), re.MULTILINE)
    assert commands
    for command in commands:
        if "--video" not in command or find_spec("av"):
            result = run_cli(*shlex.split(command))
            assert result.exit_code == 0, (command, result.stderr)


def test_recipes_give_the_documented_results(working_directory):
    (_, hybrid_sql), (_, csv_recipe), (_, zip_recipe) = extract_examples(ROOT / "docs/recipes.md")
    with closing(apsw.Connection("photos.db")) as connection:
        sqlcbir.register(connection, files=True)
        directories = [Path(path).parent.name for path, _ in connection.execute(hybrid_sql)]
    assert set(directories) == {"sea", "dunes"}
    exec(csv_recipe, namespace := {})
    matches = namespace["shop"].search("query.jpg", where="price < 20", table="products")
    assert [match.key for match in matches] == ["A1"]
    exec(zip_recipe, namespace := {})
    expected_paths = sorted(f"sea/{file.name}" for file in Path("imgs/sea").iterdir())
    assert sorted(image.path for image in namespace["photos"].list_images()) == expected_paths


def iterate_option_rows(command):
    """Yield the flag and the Markdown table row of each visible option of `command`."""
    for option in (
        parameter for parameter in command.params if isinstance(parameter, click.Option) and not parameter.hidden
    ):
        choices = "\\|".join(map(str, getattr(option.type, "choices", ())))
        value = "" if option.is_flag else f" {option.metavar or choices or 'N'}"
        default = f" The default is {option.default}." if option.show_default else ""
        description, repeat_count = re.subn(r" May be repeated\.", "", option.help)
        value += "…" if repeat_count else ""
        yield option.opts[-1], f"| `{', '.join(option.opts + option.secondary_opts)}{value}` | {description}{default} |"


def build_command_reference():
    """Generate docs/cli.md from the help strings. click's own help layout is not used, as it varies by version."""
    commands = {name: main.get_command(None, name) for name in COMMAND_SUMMARIES}
    row_counts = Counter(row for command in commands.values() for _, row in iterate_option_rows(command))
    table_header = ["", "| option | does |", "|---|---|"]
    lines = ["", "## Shared options", *table_header, *(row for row, count in row_counts.items() if count > 1)]
    for name, command in commands.items():
        arguments = [
            parameter.metavar or parameter.name.upper()
            for parameter in command.params
            if isinstance(parameter, click.Argument)
        ]
        usage = [
            "sqlcbir",
            name,
            *arguments,
            *(f"[{flag}]" for flag, row in iterate_option_rows(command) if row_counts[row] > 1),
        ]
        unique_rows = [row for _, row in iterate_option_rows(command) if row_counts[row] == 1]
        lines += ["", f"## {name}", "", f"`{' '.join(usage)}`", "", inspect.cleandoc(command.help)]
        lines += table_header + unique_rows if unique_rows else []
    return "\n".join([*lines, ""])


def test_command_reference_is_up_to_date():
    page = ROOT / "docs/cli.md"
    introduction, marker, reference = page.read_text("utf-8").partition("<!-- The rest is generated. -->\n")
    if os.environ.get("SQLCBIR_WRITE_DOCS"):
        page.write_text(introduction + marker + (reference := build_command_reference()), "utf-8")
    assert reference == build_command_reference(), "Run this test with SQLCBIR_WRITE_DOCS=1."


def test_search_options_match_signature_and_documentation():
    keywords = inspect.signature(sqlcbir.Collection.search).parameters
    assert keywords.keys() - {"self"} == OPTIONS.keys()
    for name, option in OPTIONS.items():
        assert keywords[name].default in (None, option.default)
        assert f"`{name}`" in (ROOT / "docs/search.md").read_text("utf-8")
    for function in sqlcbir.Collection.search, sqlcbir.Collection.ingest, sqlcbir.features:
        names = inspect.signature(function).parameters.keys() - {"self", "image"}
        assert set(re.findall(r"^ +(\w+): ", function.__doc__, re.MULTILINE)) == names


def test_every_sql_function_and_table_is_documented(example_directory):
    with closing(apsw.Connection(str(example_directory / "photos.db"))) as connection:
        sqlcbir.register(connection, files=True)
        functions_sql = "SELECT name FROM pragma_function_list UNION SELECT name FROM pragma_module_list"
        functions = {name for (name,) in connection.execute(functions_sql) if name.startswith("cbir_")}
        tables = {name for (name,) in connection.execute("SELECT name FROM pragma_table_list WHERE name GLOB 'cbir_*'")}
    assert set(re.findall(r"^\| `(cbir_\w+)\(", (ROOT / "docs/sql.md").read_text("utf-8"), re.MULTILINE)) == functions
    first_cells = re.findall(r"^\|([^|]*)", (ROOT / "docs/database.md").read_text("utf-8"), re.MULTILINE)
    assert set(re.findall(r"`(cbir_\w+)`", " ".join(first_cells))) == tables


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], anchor


def test_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_public_signatures_are_inspectable():
    methods = [method for _, method in inspect.getmembers(sqlcbir.Collection, inspect.isfunction)]
    assert all(inspect.signature(function).parameters for function in [*methods, sqlcbir.register, sqlcbir.features])
