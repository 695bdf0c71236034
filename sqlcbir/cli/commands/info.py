"""The `sqlcbir info` command."""

from pathlib import Path

import click

import sqlcbir
from sqlcbir.cli.connection import open_database
from sqlcbir.cli.output import add_format_options, print_json, print_rows


@click.command("info")
@click.argument("database_path", metavar="DB")
@add_format_options
def command(database_path: str, output_format: str) -> None:
    """Print a database's format version, row counts, models, vectors, directories and tables."""

    with open_database(database_path) as connection:
        info = sqlcbir.Collection(connection, register=False).info()
    fields = {**info, "file_size": Path(database_path).stat().st_size}
    if output_format == "json":
        print_json(fields)
    else:
        fields["vectors"] = ", ".join(f"{name} ({dimension})" for name, dimension in info["vectors"].items())
        rows = [(name, value) for name, value in fields.items() if name not in ("tables", "directories")]
        rows += [("directory", path) for path in info["directories"]]
        rows += [("table", "{table}.{column}, linked in {link}".format_map(table)) for table in info["tables"]]
        print_rows(["name", "value"], rows, output_format)
