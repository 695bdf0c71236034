"""The `sqlcbir publish` command."""

import os
import tempfile
from pathlib import Path

import apsw
import click

from sqlcbir.cli.connection import open_database
from sqlcbir.cli.database_uri import check_database_path
from sqlcbir.cli.output import print_stderr
from sqlcbir.errors import DatabaseError, OptionError
from sqlcbir.ingest.sync.directories import find_excluded_ids
from sqlcbir.store.database import Database, make_database_error
from sqlcbir.store.queries import load_query
from sqlcbir.store.sanitize import SanitizedCopy, list_unsanitized_tables, sanitize_copy
from sqlcbir.store.schema import ensure_collection, require_collection
from sqlcbir.store.secure_delete import erase_deleted_data

_MAX_LISTED_NAMES = 12


@click.command("publish")
@click.argument("database_path", metavar="DB")
@click.argument("output_path", metavar="COPY", type=click.Path(path_type=Path))
@click.option(
    "--keep-location", is_flag=True, help="Keep coordinates, place names, people, and keywords that name them."
)
def command(database_path: str, output_path: Path, keep_location: bool) -> None:
    """Write a copy of DB that does not reveal where your photos are. DB is not changed, and nothing is uploaded.

    Paths become relative to the directory that holds all the photos. Locations and people are erased from the metadata.
    Failures, and photos that the last ingest found missing or excluded, or that are in the trash, are omitted.
    """
    if os.path.lexists(output_path):
        raise OptionError(f"{output_path} exists. Choose another name for the copy, or delete it first.")
    check_database_path(output_path, allow_missing=True)
    # Write to a temporary file, and rename it to `output_path` only after the private data is erased.
    with (
        open_database(database_path) as source,
        tempfile.TemporaryDirectory(dir=output_path.parent) as temporary_directory,
    ):
        require_collection(Database(source))
        temporary_path = Path(temporary_directory, "copy.db")
        with open_database(temporary_path, create=True) as connection:
            _copy_database(source, connection, output_path)
            paths, converted_count = _sanitize_database(connection, find_excluded_ids(Database(source)), keep_location)
            has_metadata = Database(connection).fetch_value(load_query("metadata", "has_metadata"))
            tables = list_unsanitized_tables(Database(connection))
        temporary_path.rename(output_path)
    top_directories = sorted({path.partition("/")[0] for path in paths if "/" in path})
    print_stderr(
        f"Wrote {output_path}, with {len(paths):,} images."
        + f" Its top directories are: {_format_names(top_directories)}." * bool(top_directories)
    )
    if top_directories and (top_level_files := [path for path in paths if "/" not in path]):
        print_stderr(f"Outside those directories are: {_format_names(top_level_files)}.")
    if has_metadata and not keep_location:
        print_stderr("Locations and people are erased, with the keywords, titles and captions that name them.")
    if tables:
        print_stderr(
            f"These tables hold your own data as it was, with any paths in it: {_format_names(tables)}."
            + f" Images in them that had a location or people, and are now JPEGs without metadata: {converted_count:,}."
            * bool(converted_count)
        )


def _copy_database(source: apsw.Connection, destination: apsw.Connection, output_path: Path) -> None:
    """Copy `source` to `destination` with SQLite's backup API. `output_path` is used only in error messages."""
    try:
        with destination.backup("main", source, "main") as backup:
            backup.step()
        destination.pragma(
            "journal_mode", "delete"
        )  # WAL mode would fail if the copy is served from a read-only directory.
    except apsw.Error as error:
        raise DatabaseError(f"Cannot write {output_path}. {make_database_error(error)}") from error


def _sanitize_database(connection: apsw.Connection, excluded_ids: set[int], keeps_location: bool) -> SanitizedCopy:
    """Erase private data and the images in `excluded_ids` from the copy."""
    database = Database(connection)
    ensure_collection(database)
    result = sanitize_copy(database, excluded_ids, keeps_location)
    if not erase_deleted_data(database):
        raise DatabaseError(
            "No copy was made, because the old paths could not be erased from it. See the warning above."
        )
    return result


def _format_names(names: list[str]) -> str:
    unlisted_count = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + f" and {unlisted_count:,} more" * (unlisted_count > 0)
