"""The `sqlcbir train` command."""

import click

import sqlcbir
from sqlcbir.cli.connection import open_database
from sqlcbir.cli.output import add_format_options, print_rows


@click.command("train")
@click.argument("database_path", metavar="DB")
@click.option("--bins", type=click.Choice([256, 512, 1024]), help="The number of histogram bins. Initially 1024.")
@click.option(
    "--size", type=int, metavar="K", help="The number of codewords. Initially 256, or fewer for a small collection."
)
@add_format_options
def command(database_path: str, bins: int | None, size: int | None, output_format: str) -> None:
    """Retrain the VQ codebook of the centroid method.

    Ingest does this automatically whenever the collection has doubled, and reuses the --bins and --size set here.
    """

    with open_database(database_path, write=True) as connection:
        summary = sqlcbir.Collection(connection, register=False).train(bins, size)
    print_rows(list(summary), [list(summary.values())], output_format)
