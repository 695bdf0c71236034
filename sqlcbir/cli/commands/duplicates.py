"""The `sqlcbir duplicates` command."""

import os
from typing import Unpack

import click

import sqlcbir
from sqlcbir.cli.commands.trash import format_trash_hints, print_trash_report
from sqlcbir.cli.connection import open_database
from sqlcbir.cli.options import make_condition_option, null_option, params_option, table_option
from sqlcbir.cli.output import add_format_options, print_json, print_paths, print_rows, print_stderr
from sqlcbir.cli.progress import open_progress_display
from sqlcbir.dedup.grouping.results import DUPLICATE_FIELDS, Duplicate, format_spare_summary
from sqlcbir.dedup.options import DuplicateFilters
from sqlcbir.drawing.contact_sheets import draw_groups
from sqlcbir.drawing.output_file import check_output_path, save_image
from sqlcbir.matching.match_kind import MATCH_KINDS
from sqlcbir.results import RECORD_FIELDS
from sqlcbir.store.database import Database
from sqlcbir.store.display_paths import localize_match_paths
from sqlcbir.store.trash import recover_interrupted_operations


@click.command("duplicates")
@click.argument("database_path", metavar="DB")
@click.option(
    "--kind",
    type=click.Choice(MATCH_KINDS),
    default="copy",
    show_default=True,
    help="The loosest kind of match to include.",
)
@make_condition_option("--where", "List only the groups of these images. Only these can be spare.")
@make_condition_option("--among", "The images that may be keepers, also on another file system.")
@params_option
@table_option
@click.option("--prefer", multiple=True, metavar="GLOB", help="Make these paths the keepers. May be repeated.")
@click.option("--min-score", type=float, metavar="S", help="Omit matches below this score.")
@click.option("--trash", is_flag=True, help="Move the spare files to the trash, from which they can be restored.")
@click.option("--spares", is_flag=True, help="Print only the paths of the files that can be deleted.")
@null_option
@click.option("--sheet", "sheet_path", metavar="OUT.png", help="Draw each group, with its keeper marked.")
@add_format_options
def command(
    database_path: str,
    min_score: float | None,
    trash: bool,
    spares: bool,
    null_terminated: bool,
    sheet_path: str | None,
    output_format: str,
    **filters: Unpack[DuplicateFilters],
) -> None:
    """List the photos that are stored more than once, and which files are spare. Only --trash moves a file.

    A file is spare only if its keeper has everything that it has, and both files exist now.
    """

    if null_terminated and not (spares and output_format == "table"):
        raise click.UsageError("-0 requires --spares, and cannot be combined with --json or --csv.")
    if trash and spares:
        raise click.UsageError("--trash moves the files that --spares lists. Give only one of them.")
    if sheet_path:
        check_output_path(sheet_path, inputs=[database_path])
    # A write needs a journal in the database's directory.
    real_path = os.path.realpath(database_path)
    is_writable = os.access(real_path, os.W_OK) and os.access(os.path.dirname(real_path), os.W_OK)
    with open_database(database_path, write=trash or is_writable) as connection:
        collection, database = sqlcbir.Collection(connection), Database(connection)
        recover_interrupted_operations(database)
        with open_progress_display() as progress:
            # The database may have been edited, so no cached verdict selects a file for deletion.
            stored_groups = collection.duplicates(min_score, progress=progress, cache=not (trash or spares), **filters)
        groups = [localize_match_paths(database, group) for group in stored_groups]
        if sheet_path and groups:
            save_image(draw_groups(database, groups), sheet_path)
        if trash:
            with open_progress_display() as progress:
                report = collection.trash_spares(groups=stored_groups, progress=progress)
            retained_count = sum(not member.spare for group in groups for member in group) - len(groups)
            hints = [f"Copies that are not spare: {retained_count:,}. Run this without --trash to see why."] * bool(
                retained_count
            )
            hints += format_trash_hints(database_path) if report.files else []
            print_trash_report(database, report, "Moved to the trash", output_format, hints)
            return

    if spares:
        print_paths(
            [member.path for group in groups for member in group if member.spare], output_format, null_terminated
        )
    else:
        _print_groups(groups, output_format)
    _print_summary(groups, filters["kind"])


def _print_groups(groups: list[list[Duplicate]], output_format: str) -> None:
    if output_format == "json":
        print_json([[member.as_dict() for member in group] for group in groups])
    elif output_format == "csv" or groups:
        record_columns = RECORD_FIELDS if any(member.table for group in groups for member in group) else ()
        table_columns = "id", "path", *record_columns, "width", "height", "size", "kind", "reason"
        columns = ["group", *([*DUPLICATE_FIELDS, *record_columns] if output_format == "csv" else table_columns)]
        rows = (
            member.as_dict()
            | {"group": group_number, "kind": member.kind if output_format == "csv" else member.match_description}
            for group_number, group in enumerate(groups, start=1)
            for member in group
        )
        print_rows(columns, ([row.get(name) for name in columns] for row in rows), output_format)


def _print_summary(groups: list[list[Duplicate]], kind: str) -> None:
    if not groups:
        print_stderr("No duplicates." + " To look for crops and other edits too, add --kind edit." * (kind == "copy"))
        return
    members = [member for group in groups for member in group]
    print_stderr(f"Groups: {len(groups):,}. {format_spare_summary(members)}")
    if stale_count := sum(member.is_stale for member in members):
        print_stderr(
            f"Missing or changed since they were ingested: {stale_count:,}. "
            "Ingest again, with --prune to drop the missing."
        )
