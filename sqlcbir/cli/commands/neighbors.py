"""The `sqlcbir neighbors` command."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice

import click

from sqlcbir.cli.connection import open_database
from sqlcbir.cli.options import (
    make_condition_option,
    make_search_option,
    params_option,
    table_option,
    video_frames_option,
)
from sqlcbir.cli.output import add_format_options, print_rows, print_stderr
from sqlcbir.cli.progress import open_progress_display
from sqlcbir.drawing.contact_sheets import MAX_SHEET_IMAGES, draw_neighbors
from sqlcbir.drawing.output_file import check_output_path, save_image
from sqlcbir.results import RECORD_FIELDS
from sqlcbir.search.feature_index import get_feature_index
from sqlcbir.search.neighbors import NeighborSearch
from sqlcbir.search.query.options import ANY_ORIENTATION, MIN_SCORE, WEIGHTS, K
from sqlcbir.search.query.request import SearchRequest
from sqlcbir.search.results import Match
from sqlcbir.store.database import Database
from sqlcbir.store.display_paths import localize_match_paths
from sqlcbir.store.linked_tables.source import read_sources

_BATCH_SIZE = 2000  # Images per batch, for resolving paths and for aligning table columns.
_NeighborRow = tuple[Match, list[Match]]  # An image and its neighbours.


@click.command("neighbors")
@click.argument("database_path", metavar="DB")
@make_search_option(replace(K, default=5, help="The number of neighbours per image."))
@make_search_option(WEIGHTS)
@make_search_option(ANY_ORIENTATION)
@make_search_option(MIN_SCORE)
@make_condition_option("--where", "The images to use as queries.")
@make_condition_option("--among", "The images that may be their neighbours.")
@params_option
@table_option
@video_frames_option
@click.option("--workers", type=int, help="The number of threads. By default, one per core.")
@click.option("--sheet", "sheet_path", metavar="OUT.png", help="Draw the first images, each with its neighbours.")
@add_format_options
def command(
    database_path: str,
    where: str,
    among: str,
    video_frames: bool,
    workers: int | None,
    sheet_path: str | None,
    output_format: str,
    **options: object,
) -> None:
    """List each image's nearest neighbours. An image is never its own neighbour."""
    if sheet_path:
        check_output_path(sheet_path, inputs=[database_path])
    with open_database(database_path) as connection, open_progress_display() as progress:
        database, request = Database(connection), SearchRequest(options, is_batch=True)
        search = NeighborSearch(database, get_feature_index(database), request, where, among, video_frames)
        stored_rows = (
            (Match(image_id, score=1, **search.path_fields[image_id]), matches)
            for image_id, matches in search.iter_matches(workers, progress)
        )
        rows = _resolve_local_paths(database, stored_rows)
        first_rows = list(islice(rows, max(1, MAX_SHEET_IMAGES // (request[K] + 1))))
        if sheet_path and first_rows:
            save_image(
                draw_neighbors(database, [(image.id, matches[:MAX_SHEET_IMAGES]) for image, matches in first_rows]),
                sheet_path,
            )
        if output_format == "json":
            _print_json(chain(first_rows, rows))
        else:
            fields = ("id", "path", *(RECORD_FIELDS if read_sources(database) else ()))
            _print_pairs(
                chain(first_rows, rows), fields, ("score", *["orientation"] * request[ANY_ORIENTATION]), output_format
            )
    if not first_rows:
        print_stderr("No image meets --where." if where else "There are no images. Frames need --video-frames.")
    elif sheet_path and len(first_rows) < len(search.query_ids):
        print_stderr(f"The sheet shows the first {len(first_rows):,} images. Use --where to see others.")


def _resolve_local_paths(database: Database, rows: Iterator[_NeighborRow]) -> Iterator[_NeighborRow]:
    """Yield `rows` with paths that open from the current directory. Each image's path is resolved once."""
    local_paths: dict[int, str] = {}
    while batch := list(islice(rows, _BATCH_SIZE)):
        unresolved = {
            match.id: match for image, matches in batch for match in (image, *matches) if match.id not in local_paths
        }
        local_paths |= {match.id: match.path for match in localize_match_paths(database, list(unresolved.values()))}
        for image, matches in batch:
            resolved = [
                match if match.path == local_paths[match.id] else replace(match, path=local_paths[match.id])
                for match in (image, *matches)
            ]
            yield resolved[0], resolved[1:]


def _print_json(rows: Iterable[_NeighborRow]) -> None:
    """Stream `rows` as a JSON array, with one image per line."""
    click.echo("[", nl=False)
    for index, (image, matches) in enumerate(rows):
        fields = {name: value for name, value in image.as_dict().items() if name != "score"}
        line = json.dumps(fields | {"matches": [match.as_dict() for match in matches]}, default=bytes.hex)
        click.echo(f"{',' * bool(index)}\n{line}", nl=False)
    click.echo("\n]")


def _print_pairs(
    rows: Iterable[_NeighborRow], fields: tuple[str, ...], match_fields: tuple[str, ...], output_format: str
) -> None:
    """Print one row per (image, neighbour) pair: `fields` of both, the rank, and the neighbour's `match_fields`."""
    columns = [*fields, "rank", *(f"neighbor_{name}" for name in fields), *match_fields]
    pairs = (
        [*(getattr(image, name) for name in fields), rank, *(getattr(match, name) for name in (*fields, *match_fields))]
        for image, matches in rows
        for rank, match in enumerate(matches, 1)
    )
    if output_format == "csv":
        print_rows(columns, pairs, output_format)
    while page := list(islice(pairs, 5 * _BATCH_SIZE)):
        print_rows(columns, page, output_format)
