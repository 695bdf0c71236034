"""The `sqlcbir search` command."""

from typing import Any

import click

import sqlcbir
from sqlcbir.cli.connection import open_database
from sqlcbir.cli.options import add_search_options, make_model_option
from sqlcbir.cli.output import print_json, print_rows, print_stderr
from sqlcbir.cli.path_output import PATH_FORMATS, add_path_format_options, print_image_paths
from sqlcbir.drawing.output_file import check_output_path, save_image
from sqlcbir.models.loader import make_model_loader
from sqlcbir.search.query.options import QUERY, SKETCH, UNLIKE
from sqlcbir.search.query.request import SearchRequest
from sqlcbir.search.results import Match
from sqlcbir.store.database import Database
from sqlcbir.store.display_paths import localize_match_paths


@click.command("search")
@click.argument("database_path", metavar="DB")
@add_search_options
@click.option("--sheet", "sheet_path", metavar="OUT.png", help="Draw the query and its results.")
@make_model_option()
@add_path_format_options
def command(
    database_path: str, sheet_path: str | None, models: tuple[str, ...], output_format: str, **options: object
) -> None:
    """Find the images most similar to one or more images, a text query or colours."""
    from sqlcbir.search.executor import find_matches  # Deferred, so that `--help` imports no NumPy.
    from sqlcbir.search.feature_index import get_feature_index

    with open_database(database_path) as connection:
        database, request, loader = Database(connection), SearchRequest(options), make_model_loader(models)
        if sheet_path:
            inputs = [database_path, *request[QUERY], *request[UNLIKE], *filter(None, [request[SKETCH]])]
            check_output_path(sheet_path, inputs=inputs)
        sqlcbir.register(connection, models=loader)  # --where may call the SQL functions.
        matches = localize_match_paths(database, find_matches(database, get_feature_index(database), request, loader))
        if sheet_path:
            from sqlcbir.drawing.contact_sheets import draw_search

            save_image(draw_search(database, request, matches), sheet_path)
        if output_format in PATH_FORMATS:
            print_image_paths(database, [match.id for match in matches], output_format)
        else:
            _print_matches(matches, output_format)
    if not matches:
        print_stderr("No image matches.")


def _print_matches(matches: list[Match], output_format: str) -> None:
    if output_format == "json":
        print_json([match.as_dict() for match in matches])
        return
    rows = [_flatten_match(match, output_format) for match in matches]
    columns = list(dict.fromkeys(["id", "path", "score", *(name for row in rows for name in row)]))
    print_rows(columns, [[row.get(name) for name in columns] for row in rows], output_format)


def _flatten_match(match: Match, output_format: str) -> dict[str, Any]:
    """Return `match` as a flat row. Channel weights go in the column headers of a table, or in CSV columns."""
    row = match.as_dict()
    if isinstance(match.key, bytes):
        row["key"] = match.key.hex()
    for name, channel in row.pop("channels", {}).items():
        if output_format == "csv":
            row |= {f"{name}_score": channel["score"], f"{name}_weight": channel["weight"]}
        else:
            row[f"{name} ({channel['weight']:.0%})"] = channel["score"]
    return row
