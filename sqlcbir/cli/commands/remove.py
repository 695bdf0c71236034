"""The `sqlcbir remove` command."""

from typing import Unpack

import click

import sqlcbir
from sqlcbir.cli.connection import open_database
from sqlcbir.cli.options import (
    FilterArguments,
    make_condition_option,
    make_key_option,
    make_paths_argument,
    params_option,
)
from sqlcbir.cli.output import add_format_options, print_json, print_rows


@click.command("remove")
@click.argument("database_path", metavar="DB")
@make_paths_argument("paths", "[PATH]...")
@click.option("--id", "ids", type=int, multiple=True, metavar="ID", help="Remove this image. May be repeated.")
@make_key_option("Remove this record's image.")
@click.option("--table", metavar="NAME", help="Remove only this table's images. Alone, it undoes the table's ingest.")
@make_condition_option(
    "--where", "Remove the images that meet this condition; with a PATH or --id, only those among them."
)
@params_option
@add_format_options
def command(
    database_path: str,
    paths: tuple[str, ...],
    ids: tuple[int, ...],
    key: tuple[str, ...],
    output_format: str,
    **filter_options: Unpack[FilterArguments],
) -> None:
    """Delete images from DB, and erase their data from its file. Takes files and directories.

    The photos themselves are not touched, so an ingest that names them or their directory stores them again. An
    ingest without a PATH does not.
    """

    if not (paths or ids or key or filter_options["where"] or filter_options["table"]):
        raise click.UsageError("There is nothing to remove. Give a file, a directory, --id, --key, --table or --where.")
    with open_database(database_path, write=True) as connection:
        removed_count = sqlcbir.Collection(connection).remove(*paths, id=ids or None, key=key or None, **filter_options)
    if output_format == "json":
        print_json({"removed": removed_count})
    elif output_format == "csv":
        print_rows(["removed"], [[removed_count]], output_format)
    else:
        click.echo(f"Removed from the database: {removed_count:,}. No photo was touched.")
