"""The `sqlcbir demo` command."""

import os
import shlex
from pathlib import Path

import click

from sqlcbir.cli.commands import ingest, search, serve
from sqlcbir.cli.output import escape_unprintable, print_stderr
from sqlcbir.drawing.scenes import draw_samples
from sqlcbir.errors import OptionError

_MARKER_FILE_NAME = ".sqlcbir-demo"
_QUERY_IMAGE = "mountains/sunset.jpg"
_RESULT_COUNT = "8"
_SEARCH_SQL = f"""
    SELECT id, path, cbir_sim(features, cbir_file(:query)) AS score
    FROM cbir_images ORDER BY score DESC, id LIMIT {_RESULT_COUNT}"""


@click.command("demo")
@click.option(
    "--folder",
    "directory",
    type=click.Path(file_okay=False, path_type=Path),
    default="sqlcbir-demo",
    show_default=True,
    metavar="DIRECTORY",
    help="The directory for the images and the database.",
)
@click.option("--serve", "should_serve", is_flag=True, help="Then serve the gallery.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=serve.DEFAULT_PORT, show_default=True, help="The port for --serve."
)
def command(directory: Path, should_serve: bool, port: int) -> None:
    """Draw sample images, ingest them, and search them."""
    image_directory, database_path = directory / "images", directory / "demo.db"
    _mark_demo_directory(directory, output_paths=[image_directory, database_path])
    print_stderr(f"Drawing sample images in {image_directory}")
    draw_samples(image_directory)

    query_path = image_directory / _QUERY_IMAGE
    _run_step(
        "Ingest a directory. The first run also compiles some code.", ingest.command, database_path, image_directory
    )
    _run_step("Search by an image.", search.command, database_path, query_path, "-k", _RESULT_COUNT)
    _print_step("The same search in SQL.", "sql", database_path, "-p", "query", query_path, _SEARCH_SQL)
    _print_step("Browse, search and find duplicates in a web browser.", "serve", database_path, "--open")
    if should_serve:
        serve.serve_databases([database_path], port)


def _mark_demo_directory(directory: Path, output_paths: list[Path]) -> None:
    """Create the marker file in `directory`. If it is unmarked and any of `output_paths` exists, raise OptionError."""
    marker_path = directory / _MARKER_FILE_NAME
    if marker_path.exists():
        return
    for path in output_paths:
        if os.path.lexists(path):
            raise OptionError(f"{path} exists and is not from the demo. Choose another directory with --folder.")
    directory.mkdir(parents=True, exist_ok=True)
    marker_path.touch()


def _run_step(description: str, step: click.Command, *arguments: str | Path) -> None:
    """Print the command line of `step` with `arguments`, then run it."""
    _print_step(description, str(step.name), *arguments)
    with step.make_context(step.name, list(map(_format_argument, arguments))) as context:
        step.invoke(context)


def _print_step(description: str, *arguments: str | Path) -> None:
    """Print `description` as a shell comment, then the shell-quoted command line."""
    click.secho(f"\n# {description}", dim=True)
    command_line = shlex.join(["sqlcbir", *map(_format_argument, arguments)])
    click.secho("\n".join(map(escape_unprintable, command_line.split("\n"))), fg="cyan")


def _format_argument(value: str | Path) -> str:
    """Convert `value` to a string. A path that starts with "-" gets a "./" prefix, so it is not parsed as an option."""
    looks_like_option = isinstance(value, Path) and str(value).startswith("-")
    return os.path.join(os.curdir, value) if looks_like_option else str(value)
