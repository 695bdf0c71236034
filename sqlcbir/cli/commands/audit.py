"""The `sqlcbir audit` command."""

import os
from dataclasses import replace
from typing import Any

import click

import sqlcbir
from sqlcbir.audit.checks import CHECK_DESCRIPTIONS
from sqlcbir.audit.results import OPTIONAL_FIELDS, REQUIRED_FIELDS, AuditFinding
from sqlcbir.cli.connection import open_database
from sqlcbir.cli.options import make_condition_option, make_search_option, params_option, video_frames_option
from sqlcbir.cli.output import print_json, print_paths, print_rows, print_stderr
from sqlcbir.cli.path_output import PATH_FORMATS, add_path_format_options, find_unchanged_files, print_image_paths
from sqlcbir.cli.progress import open_progress_display
from sqlcbir.filesystem.paths import (
    casefold_path,
    format_local_path,
    resolve_parent_links,
    to_absolute_path,
    to_local_path,
)
from sqlcbir.results import RECORD_FIELDS
from sqlcbir.search.query.options import TABLE, WEIGHTS
from sqlcbir.store.database import Database
from sqlcbir.store.display_paths import localize_match_paths
from sqlcbir.store.images import read_frames


@click.command("audit")
@click.argument("database_path", metavar="DB")
@click.option(
    "--check",
    "checks",
    type=click.Choice(list(CHECK_DESCRIPTIONS)),
    metavar="NAME",
    multiple=True,
    help=f"Run only this check: {', '.join(CHECK_DESCRIPTIONS)}. May be repeated.",
)
@click.option("--label", metavar="SQL", help="An image's label, as an SQL expression. By default, its directory.")
@click.option("--split", metavar="SQL", help="An image's split. By default, its train, val or test directory.")
@make_condition_option("--where", "The images to audit.")
@params_option
@make_search_option(replace(TABLE, help="Audit only this table's images. The SQL may then name its columns."))
@make_search_option(
    replace(WEIGHTS, help="The similarity for outliers and labels. By default, subject if it is stored.")
)
@video_frames_option
@click.option("--report", metavar="OUT.html", help="Write the counts and the worst images to one HTML file.")
@add_path_format_options
def command(database_path: str, output_format: str, **options: Any) -> None:
    """Find bad images, duplicates, leaks between splits, outliers and wrong labels. Nothing is changed.

    Within a check, the worst come first. A duplicate or a leak names the redundant image, and related_id the one to
    retain. To delete copies safely, use `duplicates --trash`.
    """
    with open_database(database_path) as connection:
        with open_progress_display() as progress:
            report = sqlcbir.Collection(connection).audit(progress=progress, **options)
        database = Database(connection)
        if output_format in PATH_FORMATS:
            _print_files(database, report, output_format)
        else:
            _print_findings(_localize_paths(database, report), output_format)
    for line in (
        report.summary,
        *(f"Skipped {check}: {reason}" for check, reason in report.skipped.items()),
        *report.notes,
    ):
        print_stderr(line)


def _print_files(database: Database, report: list[AuditFinding], output_format: str) -> None:
    """Print the files of `report`. A duplicate or a leak is printed only if a copy's file exists and is not printed."""
    # A finding is not about a file if that is a whole video, or is also the related record's file.
    frames = read_frames(database, [finding.id for finding in report if finding.id])
    findings = [finding for finding in report if finding.id not in frames and finding.path != finding.related_path]
    listed_ids = {finding.id for finding in findings if finding.id}
    copies = [(finding.id, finding.related_id) for finding in findings if finding.id and finding.related_id]
    related_ids = {related_id for _, related_id in copies}
    related_ids -= read_frames(database, list(related_ids)).keys()  # A frame does not replace a photo.
    files = find_unchanged_files(database, [*listed_ids, *related_ids]) if copies else {}
    # Deleting a symbolic link retains its target.
    listed_files = {_identify_entry(files[image_id]) for image_id in listed_ids & files.keys()}
    # The images that are retained, or that have a retained copy. A duplicate's related image may be a leak in turn.
    covered_ids = {
        image_id
        for image_id in files.keys() - listed_ids
        if _identify_entry(os.path.realpath(files[image_id])) not in listed_files
    }
    while new_ids := {image_id for image_id, related_id in copies if related_id in covered_ids} - covered_ids:
        covered_ids |= new_ids
    items = [finding.id or finding.path for finding in findings if not finding.related_id or finding.id in covered_ids]
    print_image_paths(database, items, output_format)
    # A path below a link to a directory is the file itself.
    links = [to_absolute_path(leak.path, database.directory) for leak in report if leak.related_id and not leak.id]
    links = [format_local_path(path) for path in links if os.path.islink(path) and resolve_parent_links(path) == path]
    print_paths(links, "table", output_format == "null")
    if skipped_count := len(listed_ids.difference(items)):
        print_stderr(f"Skipped because no other copy's file would remain: {skipped_count:,}.")


def _identify_entry(path: str) -> tuple[int, int, str]:
    """Return a key of the directory entry `path` that is equal under every spelling and mount point of that entry."""
    directory, name = os.path.split(os.path.abspath(path))
    return os.stat(directory).st_ino, os.lstat(path).st_ino, casefold_path(name)


def _localize_paths(database: Database, findings: list[AuditFinding]) -> list[AuditFinding]:
    """Return `findings` with paths that open from the current directory."""
    images = [finding for finding in findings if finding.id is not None]
    images += [
        replace(finding, id=finding.related_id, path=finding.related_path)
        for finding in findings
        if finding.related_path is not None
    ]
    paths = {image.id: image.path for image in localize_match_paths(database, images)}
    return [
        replace(
            finding,
            path=paths.get(finding.id) or to_local_path(finding.path, database.directory),
            related_path=paths.get(finding.related_id),
        )
        for finding in findings
    ]


def _print_findings(findings: list[AuditFinding], output_format: str) -> None:
    if output_format == "json":
        print_json([finding.as_dict() for finding in findings])
        return
    columns = [*REQUIRED_FIELDS, *OPTIONAL_FIELDS]
    if output_format == "table":  # The reason has the labels.
        columns = [*REQUIRED_FIELDS, *["related_path"] * any(finding.related_path for finding in findings)]
    columns += RECORD_FIELDS * any(finding.table for finding in findings)
    if findings or output_format == "csv":
        print_rows(columns, ([getattr(finding, name) for name in columns] for finding in findings), output_format)
