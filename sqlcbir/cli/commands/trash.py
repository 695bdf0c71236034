"""The `sqlcbir trash` command."""

import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import fields

import click

import sqlcbir
from sqlcbir.cli.connection import open_database
from sqlcbir.cli.options import make_paths_argument
from sqlcbir.cli.output import add_format_options, print_rows, print_stderr
from sqlcbir.cli.progress import open_progress_display
from sqlcbir.dedup.trash.results import TrashedFile, TrashReport
from sqlcbir.filesystem.paths import to_local_path
from sqlcbir.store.database import Database
from sqlcbir.store.trash import has_interrupted_entries

_TABLE_COLUMNS = ("id", "path", "size", "keeper_path", "trashed_at")


@click.command("trash")
@click.argument("database_path", metavar="DB")
@make_paths_argument("paths", "[PATH]...")
@click.option("--restore", is_flag=True, help="Restore the files that were at or below each PATH, or all files.")
@click.option("--empty", is_flag=True, help="Delete the files that are still spare, and their images.")
@add_format_options
def command(database_path: str, paths: tuple[str, ...], restore: bool, empty: bool, output_format: str) -> None:
    """List, restore or delete the files that `duplicates --trash` has moved.

    --empty compares each file with its keeper again, and deletes it only if it is still spare.
    """

    if restore and empty:
        raise click.UsageError("Give either --restore or --empty, not both.")
    if paths and not restore:
        raise click.UsageError(f"The path {paths[0]} needs --restore. --empty always applies to the whole trash.")
    with open_database(database_path, write=restore or empty or needs_trash_recovery(database_path)) as connection:
        collection, database = sqlcbir.Collection(connection, register=False), Database(connection)
        if restore or empty:
            with open_progress_display() as progress:
                report = (
                    collection.restore_files(*paths, progress=progress)
                    if restore
                    else collection.empty_trash(progress=progress)
                )
            remaining_count = len(collection.list_trash())
            hint = f"Still in the trash: {remaining_count:,}. " + format_trash_hints(database_path)[0]
            print_trash_report(
                database, report, "Restored" if restore else "Deleted", output_format, [hint] * bool(remaining_count)
            )
        else:
            files = collection.list_trash()
            _print_files(database, files, output_format)
            for line in (
                [_format_count("In the trash", files), *format_trash_hints(database_path)]
                if files
                else ["The trash is empty."]
            ):
                print_stderr(line)


def needs_trash_recovery(database_path: str) -> bool:
    """Return True if the database is writable and has a trash operation that was interrupted."""
    with open_database(database_path) as connection:
        return os.access(database_path, os.W_OK) and has_interrupted_entries(Database(connection))


def format_trash_hints(database_path: str) -> list[str]:
    """Return two lines with the commands that restore and empty the trash of `database_path`."""
    prefix = f"sqlcbir trash {shlex.quote(database_path)}"
    return [f"To put them back: {prefix} --restore", f"To delete them and free their space: {prefix} --empty"]


def print_trash_report(
    database: Database, report: TrashReport, action: str, output_format: str, hints: Sequence[str]
) -> None:
    """Print `report.files` to stdout, and skipped files and `hints` to stderr. Exit with 1 if any was skipped."""
    _print_files(database, report.files, output_format)
    for file in report.skipped:
        print_stderr(f"Skipped {to_local_path(file.path, database.directory)}: {file.reason}.")
    print_stderr(_format_count(action, report.files) + f" Skipped: {len(report.skipped):,}." * bool(report.skipped))
    for hint in hints:
        print_stderr(hint)
    if report.skipped:
        sys.exit(1)


def _format_count(label: str, files: Sequence[TrashedFile]) -> str:
    return f"{label}: {len(files):,} ({sum(file.size or 0 for file in files) / 1e6:,.1f} MB)."


def _print_files(database: Database, files: Sequence[TrashedFile], output_format: str) -> None:
    columns = _TABLE_COLUMNS if output_format == "table" else [field.name for field in fields(TrashedFile)]
    rows = [
        [
            to_local_path(value, database.directory) if name.endswith("path") and value else value
            for name, value in cells
        ]
        for cells in ([(name, getattr(file, name)) for name in columns] for file in files)
    ]
    if rows or output_format != "table":
        print_rows(columns, rows, output_format)
