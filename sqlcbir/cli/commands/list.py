"""The `sqlcbir list` command."""

from collections.abc import Iterator
from itertools import batched, chain, islice
from typing import Any

import click

import sqlcbir
from sqlcbir.cli.connection import open_database
from sqlcbir.cli.options import make_condition_option, make_search_option, params_option, table_option
from sqlcbir.cli.output import print_json_array, print_rows, print_stderr
from sqlcbir.cli.path_output import PATH_FORMATS, add_path_format_options, print_image_paths
from sqlcbir.drawing.output_file import check_output_path, save_image
from sqlcbir.results import RECORD_FIELDS
from sqlcbir.search.query.options import MATCH, NEAR
from sqlcbir.search.results import ListedImage
from sqlcbir.store.database import Database
from sqlcbir.store.display_paths import localize_match_paths
from sqlcbir.store.linked_tables.source import read_sources

_BATCH_SIZE = 500
# A table shows these columns, and then those of `_OPTIONAL_TABLE_COLUMNS` that have a value.
_TABLE_COLUMNS = "id", "path", "width", "height"
_OPTIONAL_TABLE_COLUMNS = "taken_at", "duration", "rating", "city", *RECORD_FIELDS, "file_status"


@click.command("list")
@click.argument("database_path", metavar="DB")
@make_condition_option("--where", "A condition on cbir_images and the metadata.")
@params_option
@make_search_option(MATCH)
@make_search_option(NEAR)
@table_option
@click.option("--sort", default="path", show_default=True, metavar="COLUMN", help="A column or an SQL expression.")
@click.option("--descending", is_flag=True, help="Put the greatest values first.")
@click.option("--limit", metavar="N", help="List only the first N images.")
@click.option("--sheet", "sheet_path", metavar="OUT.png", help="Draw the images.")
@add_path_format_options
def command(database_path: str, sheet_path: str | None, output_format: str, **options: Any) -> None:
    """List the images that pass the filters, with their metadata. Each video is listed once."""
    if sheet_path:
        check_output_path(sheet_path, inputs=[database_path])
    with open_database(database_path) as connection:
        database, images = Database(connection), sqlcbir.Collection(connection).list_images(**options)
        if first_images := list(islice(images, _BATCH_SIZE)):
            if sheet_path:
                _save_sheet(database, first_images, sheet_path)
        else:
            print_stderr("No image matches.")
        images = chain(first_images, images)
        if output_format in PATH_FORMATS:
            print_image_paths(database, (image.id for image in images), output_format)
        else:
            _print_images(database, images, output_format, options["sort"])


def _save_sheet(database: Database, images: list[ListedImage], sheet_path: str) -> None:
    from sqlcbir.drawing.contact_sheets import MAX_SHEET_IMAGES, draw_matches  # Deferred, because it imports NumPy.

    save_image(draw_matches(database, localize_match_paths(database, images[:MAX_SHEET_IMAGES])), sheet_path)
    if len(images) > MAX_SHEET_IMAGES:
        print_stderr(f"The sheet shows the first {MAX_SHEET_IMAGES} images. Use --where or --sort to see others.")


def _print_images(database: Database, images: Iterator[ListedImage], output_format: str, sort: str) -> None:
    """Print `images`. JSON and CSV are streamed, and a table also has the column `sort`."""
    from sqlcbir.search.listing import METADATA_FIELDS

    batches = batched(images, _BATCH_SIZE, strict=False)
    rows = (image.as_dict() for batch in batches for image in localize_match_paths(database, batch))
    if output_format == "json":
        print_json_array(rows)
    elif output_format == "csv":
        columns = list(ListedImage(0, "", metadata=dict.fromkeys(METADATA_FIELDS)).as_dict())
        columns += ["table", "key"] if read_sources(database) else []
        cell_rows = ([None if (cell := row.get(name)) == [] else cell for name in columns] for row in rows)
        print_rows(columns, cell_rows, output_format)
    else:
        names = dict.fromkeys([*_TABLE_COLUMNS, *_OPTIONAL_TABLE_COLUMNS, sort.strip("- ").split()[0].lower()])
        table_rows = [{name: row.get(name) for name in names} for row in rows]
        columns = [name for name in names if name in _TABLE_COLUMNS or any(row[name] is not None for row in table_rows)]
        print_rows(columns, [[row[name] for name in columns] for row in table_rows], output_format)
