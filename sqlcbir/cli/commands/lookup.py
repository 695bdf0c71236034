"""The `sqlcbir lookup` command."""

import os
import sys
from collections import Counter
from typing import Unpack

import click

import sqlcbir
from sqlcbir.cli.connection import open_database
from sqlcbir.cli.options import (
    FilterArguments,
    make_condition_option,
    make_key_option,
    make_paths_argument,
    null_option,
    params_option,
    table_option,
)
from sqlcbir.cli.output import add_format_options, format_type_counts, print_json, print_paths, print_rows, print_stderr
from sqlcbir.cli.progress import open_progress_display
from sqlcbir.dedup.lookup.batch import QueryFileListing, list_query_files, look_up_files
from sqlcbir.dedup.lookup.new_files import NewFilesReport, find_new_files, get_extension
from sqlcbir.dedup.lookup.pipeline import LookupSession, open_lookup_session
from sqlcbir.dedup.lookup.results import LOOKUP_MATCH_FIELDS, VIDEO_FIELDS, FileLookupResult, format_unchecked_warning
from sqlcbir.drawing.contact_sheets import draw_lookups
from sqlcbir.drawing.output_file import check_output_path, save_image
from sqlcbir.errors import ImageError
from sqlcbir.results import RECORD_FIELDS
from sqlcbir.search.feature_index import get_feature_index
from sqlcbir.store.database import Database
from sqlcbir.store.display_paths import localize_match_paths
from sqlcbir.store.linked_tables.records import resolve_keys
from sqlcbir.store.linked_tables.source import read_sources


@click.command("lookup")
@click.argument("database_path", metavar="DB")
@make_paths_argument("paths", "[PATH]...")
@click.option("--id", "ids", type=int, multiple=True, metavar="ID", help="Look up a stored image. May be repeated.")
@make_key_option("Look up a record's image.")
@table_option
@make_condition_option("--where", "The stored images that may match.")
@params_option
@click.option("--new", "new_only", is_flag=True, help="Print only the paths of the files that are worth importing.")
@null_option
@click.option("--sheet", "sheet_path", metavar="OUT.png", help="Draw each match, with the shared part outlined.")
@add_format_options
def command(
    database_path: str,
    paths: tuple[str, ...],
    ids: tuple[int, ...],
    key: tuple[str, ...],
    new_only: bool,
    null_terminated: bool,
    sheet_path: str | None,
    output_format: str,
    **filter_options: Unpack[FilterArguments],
) -> None:
    """Check whether photos are already stored, in any form. Takes files and directories.

    It finds the stored photos that an image copies, is cropped from, or contains: crops, screenshots, collages, edits.
    """

    if not (paths or ids or key):
        raise click.UsageError("There is nothing to look up. Give a file, a directory, --id or --key.")
    if null_terminated and not (new_only and output_format == "table"):
        raise click.UsageError("-0 requires --new, and cannot be combined with --json or --csv.")
    if new_only and (ids or key or sheet_path):
        raise click.UsageError("--new lists files, so it cannot be combined with --id, --key or --sheet.")
    if sheet_path:
        check_output_path(sheet_path, inputs=[database_path, *paths])
    with open_database(database_path) as connection:
        sqlcbir.register(connection)  # `--where` may call the SQL functions.
        database = Database(connection)
        with open_lookup_session(database, get_feature_index(database), True, **filter_options) as lookup:
            if new_only:
                with open_progress_display() as progress:
                    report = find_new_files(database, lookup, paths, progress)
                _print_new_files(report, output_format, null_terminated)
                other_files, unreadable_count = report.other_files, report.unreadable_directory_count
            else:
                listing = list_query_files(paths)
                ids += tuple(
                    resolve_keys(database, read_sources(database), filter_options["table"], key) if key else ()
                )
                results = _run_lookups(
                    lookup, listing, ids, is_single_file=len(paths) == 1 and not os.path.isdir(paths[0])
                )
                _print_results(database, results, sheet_path, output_format)
                other_files, unreadable_count = listing.report.not_photos, listing.report.failed
    if other_files:
        print_stderr(f"Not photos, so neither checked nor listed: {format_type_counts(other_files)}.")
    if unreadable_count:  # The result is incomplete.
        sys.exit(1)


def _print_new_files(report: NewFilesReport, output_format: str, null_terminated: bool) -> None:
    """Print the paths in `report` to stdout, and its counts to stderr."""

    def format_counts(paths: list[str]) -> str:
        return format_type_counts(Counter(map(get_extension, paths)))

    print_paths(report.paths, output_format, null_terminated)
    new_count = len(report.paths) - len(report.companions)
    stored_message = " The others are stored, as good or better." if report.stored_count else ""
    print_stderr(f"Worth importing: {new_count:,} of {new_count + report.stored_count:,}.{stored_message}")
    if report.unchecked:
        print_stderr(
            f"Listed because they cannot be read here, and so were not checked: {format_counts(report.unchecked)}."
        )
    if report.companions:
        print_stderr(f"Listed because they are those files' companions: {format_counts(report.companions)}.")
    if report.system_files:
        print_stderr(
            f"System files, caches and recycle bins, neither checked nor listed: "
            f"{format_type_counts(report.system_files)}."
        )


def _run_lookups(
    lookup: LookupSession, listing: QueryFileListing, ids: tuple[int, ...], is_single_file: bool
) -> list[FileLookupResult]:
    """Return one result for each stored image in `ids`, then one for each file in `listing`.

    An unreadable file raises ImageError if `is_single_file` is true. Otherwise its error is printed to stderr.
    """
    results = [FileLookupResult(image_id, lookup.find_matches_by_id(image_id)) for image_id in ids]
    with open_progress_display() as progress:
        for result in look_up_files(lookup, listing.paths if is_single_file else listing.image_paths, progress):
            if result.error and is_single_file:
                raise ImageError(result.error)
            if result.error:
                print_stderr(result.error)
            results.append(result)
    return results


def _print_results(
    database: Database, results: list[FileLookupResult], sheet_path: str | None, output_format: str
) -> None:
    """Print the matches in `results` and a summary, and save a contact sheet if `sheet_path` is set."""
    for result in results:
        result.matches[:] = localize_match_paths(database, result.matches)
    if sheet_path:
        save_image(draw_lookups(database, results), sheet_path)
    if output_format == "json":
        print_json([result.as_dict() for result in results])
    elif output_format == "csv" or len(results) > 1 or any(result.matches for result in results):
        # A query without a match also gets a row, so that every query is listed.
        rows = [
            {"query": result.query, **cells}
            for result in results
            for cells in [
                match.format_cells() | ({} if output_format == "csv" else {"path": match.location})
                for match in result.matches
            ]
            or [_make_no_match_cells(result, output_format)]
        ]
        columns = (
            ["query", *LOOKUP_MATCH_FIELDS] if output_format == "csv" or len(results) > 1 else list(LOOKUP_MATCH_FIELDS)
        )
        if output_format != "csv" and not any("file_status" in row for row in rows):
            columns.remove("file_status")
        columns += RECORD_FIELDS if any("table" in row for row in rows) else ()
        columns += VIDEO_FIELDS if output_format == "csv" and any("video" in row for row in rows) else ()
        print_rows(columns, [[row.get(name) for name in columns] for row in rows], output_format)
    print_stderr(_format_summary(results))
    if unchecked_count := max(
        (result.matches.unchecked for result in results if not result.matches.has_photo), default=0
    ):
        print_stderr(format_unchecked_warning(unchecked_count))


def _make_no_match_cells(result: FileLookupResult, output_format: str) -> dict[str, str]:
    return {} if output_format == "csv" else {"kind": "unreadable" if result.error else "not found"}


def _format_summary(results: list[FileLookupResult]) -> str:
    if len(results) != 1 or results[0].error:
        matched_count, unreadable_count = (
            sum(result.matches.has_photo for result in results),
            sum(bool(result.error) for result in results),
        )
        caveat_count = sum(bool(result.matches.caveat) for result in results)
        return (
            f"Found: {matched_count:,}. Not found: {len(results) - matched_count - unreadable_count:,}."
            + f" Unreadable: {unreadable_count:,}." * bool(unreadable_count)
            + f" Of those found, {caveat_count:,} may be worth keeping anyway; --new says which." * bool(caveat_count)
        )
    matches = results[0].matches
    if matches.has_photo and matches[0].video:
        # The video does not replace the image, so this never says that the image is stored.
        return f"This image shows a frame of {matches[0].location}."
    if matches.has_photo:
        return f"This photo is in the database, but {matches.caveat}." if matches.caveat else "This photo is stored."
    return "This photo was not found" + (", but another shot of its scene was." if matches else ".")
