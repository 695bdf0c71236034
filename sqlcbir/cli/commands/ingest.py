"""The `sqlcbir ingest` command."""

import os
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import filterfalse, islice
from pathlib import Path
from typing import BinaryIO

import click

import sqlcbir
from sqlcbir.cli.connection import open_database
from sqlcbir.cli.dask_executor import open_dask_executor
from sqlcbir.cli.database_uri import check_database_path
from sqlcbir.cli.options import make_channel_flags, make_model_option, make_paths_argument
from sqlcbir.cli.output import (
    add_format_options,
    escape_unprintable,
    format_type_counts,
    print_json,
    print_rows,
    print_stderr,
)
from sqlcbir.cli.path_list import read_path_list
from sqlcbir.cli.progress import open_progress_display
from sqlcbir.errors import OptionError
from sqlcbir.filesystem.path_resolution import resolve_root_paths
from sqlcbir.imaging.formats import (
    detect_format_from_name,
    get_unsupported_format_hint,
    has_video_decoder,
    is_video_name,
)
from sqlcbir.ingest.report import IngestReport
from sqlcbir.ingest.videos import parse_video_options
from sqlcbir.models.devices import parse_device, select_backend
from sqlcbir.models.loader import ModelLoader
from sqlcbir.models.registry import select_model_channels
from sqlcbir.store.database import Database
from sqlcbir.store.linked_tables.source import read_sources

_EXIT_INTERRUPTED = 130  # 128 + SIGINT, the shell convention
_MAX_LISTED_PATHS = 5
# Message templates by report field. The summary includes one for each nonzero count.
_COUNT_MESSAGES = {
    "pruned": "Pruned: {:,}.",
    "missing": "Missing: {:,}. Their rows are kept; --prune deletes them.",
    "referenced": (
        "Not pruned, because a table of yours refers to them: {:,}. "
        "Delete your rows first, or declare ON DELETE CASCADE."
    ),
    "offline": (
        "Offline: {:,}. Their directories are empty or unreadable, or look like another drive, so their rows are kept. "
        "If the drive is connected and the photos were deleted, run this again with --prune --force."
    ),
    "held_back": (
        "Not stored, because they have the paths of offline images: {:,}. "
        "If they are to replace those, run this again with --force."
    ),
    "copies_of_offline": (
        "Copies of offline images, which got new ids: {:,}. "
        "If they are to take over the old ids, drop them with `sqlcbir remove` and run this again with --force."
    ),
    "urls": "URLs, which are not fetched: {:,}. Download them, and store the paths or the blobs.",
    "keypoints_added": "Indexed for lookup, from their thumbnails: {:,}.",
    "metadata_added": "Metadata added to stored images: {:,}.",
    "repaired": "Decoded again, because an earlier release decoded them wrongly: {:,}.",
    "videos": "Videos sampled: {:,}. Frames stored: {frames:,}.",
    "failed": "Failed: {:,}. The table cbir_failures says why.",
    "excluded": "Excluded files and directories: {:,}.",
    "excluded_but_stored": (
        "Excluded now, but stored by an earlier run: {:,}. "
        """To drop them: sqlcbir remove {database} --where "file_status = 'excluded'\""""
    ),
    "excluded_elsewhere": "Excluded images in other directories, which that command also drops: {:,}.",
    "removed_earlier": "Files and directories skipped since `sqlcbir remove`: {:,}. Name them to store them again.",
    "litter": "System files and directories skipped: {:,}.",
}
_RESCAN_MESSAGES = {
    "absent": "Not rescanned, because it does not exist: {directory}. Connect its drive, or ingest its new path.",
    "unrecognized": (
        "Not rescanned, because it may be another drive or a copy: {directory}. "
        "If it is yours: sqlcbir ingest {database} {directory}"
    ),
}
# Message templates for a model channel, in the field order of `BackfillCounts`.
_CHANNEL_MESSAGES = (
    "Given the {1} channel: {0:,}.",
    "Of those, from thumbnails, as their files are not in these directories: {0:,}.",
    "Still without the {1} channel: {0:,}. Searches that use it omit them. Ingest their files, or add them again.",
)


@click.command("ingest")
@click.argument("database_path", metavar="DB")
@make_paths_argument("paths", "[PATH]...")
@click.option(
    "--files-from",
    type=click.File("rb"),
    metavar="FILE",
    help="Read more PATHs from FILE, or from standard input for -. One a line, or separated by NULs.",
)
@click.option(
    "--table", metavar="NAME", help="Store this table's images. A PATH allows reading its files from that directory."
)
@click.option("--column", metavar="NAME", help="The table's image column: blobs, or paths relative to DB's directory.")
@click.option("--title", metavar="NAME", help="The table's title column.")
@click.option("--key-column", metavar="NAME", help="A unique column to use as the key. By default, the primary key.")
@click.option(
    "--workers",
    type=click.IntRange(min=1),
    metavar="N",
    help="Parallel workers. Default: one per core, up to 16.",
)
@click.option(
    "--exclude",
    multiple=True,
    metavar="GLOB",
    help="Skip matching files and directories, now and in later runs. May be repeated.",
)
@click.option(
    "--drop-exclusion",
    multiple=True,
    metavar="GLOB",
    help="Remove a remembered --exclude of these directories. May be repeated.",
)
@click.option("--no-thumbnails", is_flag=True, help="Store no thumbnails, which take most of the space.")
@click.option("--no-lookup", is_flag=True, help="Store no keypoints. Lookup needs them to find crops and edits.")
@click.option(
    "--metadata/--no-metadata",
    default=None,
    help="Store camera, location, keywords and people, or erase them. Remembered. On in a new database.",
)
@click.option("--video/--no-video", default=None, help="Store sampled frames of videos, or stop doing so. Remembered.")
@click.option(
    "--frame-interval", type=float, metavar="SECONDS", help="Take a video's frames this far apart. Remembered."
)
@click.option("--prune", is_flag=True, help="Delete the rows of files that are missing from these directories.")
@click.option("--force", is_flag=True, help="Trust the directories' contents, even if they look like another drive.")
@click.option("--strict", is_flag=True, help="Exit with 1 if any file failed, or a named file cannot be ingested.")
@make_channel_flags("Add the {0.name} channel, for {0.purpose}, with a pretrained model.")
@make_model_option("Add the channel of the model in this directory.")
@click.option(
    "--device",
    default="auto",
    metavar="NAME",
    help="Where the models run: cpu, cuda, cuda:N or mps. Default: auto, which takes a GPU if one works.",
)
@click.option("--scheduler", metavar="ADDRESS", help="Extract, and run the models, on this scheduler's Dask cluster.")
@add_format_options
def command(
    database_path: str,
    paths: tuple[str, ...],
    files_from: BinaryIO | None,
    table: str | None,
    column: str | None,
    title: str | None,
    key_column: str | None,
    workers: int | None,
    exclude: tuple[str, ...],
    drop_exclusion: tuple[str, ...],
    no_thumbnails: bool,
    no_lookup: bool,
    metadata: bool | None,
    video: bool | None,
    frame_interval: float | None,
    prune: bool,
    force: bool,
    strict: bool,
    models: tuple[str, ...],
    device: str,
    scheduler: str | None,
    output_format: str,
    **channel_flags: bool,
) -> None:
    """Add the photos in directories, files or a table to DB, and bring it up to date with them.

    A second run does only the new work. Edited, moved and renamed files keep their ids. Without a PATH, it
    rescans the directories and tables of earlier runs.
    """

    paths += tuple(read_path_list(files_from)) if files_from else ()
    if files_from and not (paths or table):  # An empty list is not a request for a rescan.
        _print_report(IngestReport(), database_path, 0, output_format)
        return
    # Validate the arguments and load the models first, so that an error leaves no new database file.
    check_database_path(Path(database_path), allow_missing=True)
    if paths or not (table or os.path.isfile(database_path)):
        resolve_root_paths(paths)
    if detect_format_from_name(database_path) and not os.path.exists(database_path):
        raise OptionError(
            f"{database_path} looks like an image file name. Name the database file first, such as photos.db."
        )
    parse_video_options(video, frame_interval)
    device, loader = parse_device(device), ModelLoader()
    with loader.load_for_ingest(select_model_channels(channel_flags), models) as channels:
        for channel in channels if device != "auto" and scheduler is None else ():
            select_backend(channel, loader.load(channel), device)
    start_time = time.monotonic()
    try:
        with ExitStack() as stack:
            executor = None
            if scheduler is not None:
                executor, thread_count = stack.enter_context(open_dask_executor(scheduler))
                workers = workers or thread_count
            connection = stack.enter_context(open_database(database_path, write=True, create=not table))
            report = sqlcbir.Collection(connection).ingest(
                *paths,
                table=table,
                column=column,
                title=title,
                key_column=key_column,
                workers=workers,
                executor=executor,
                exclude=exclude,
                drop_exclusion=drop_exclusion,
                thumbnails=not no_thumbnails,
                lookup=not no_lookup,
                metadata=metadata,
                video=video,
                frame_interval=frame_interval,
                prune=prune,
                force=force,
                model=models,
                device=device,
                progress=stack.enter_context(open_progress_display()),
                **{name: True for name, is_set in channel_flags.items() if is_set},
            )
            has_tables = bool(read_sources(Database(connection)))
    except KeyboardInterrupt:
        print_stderr("Stopped. What was stored is kept; run the same command to resume.")
        sys.exit(_EXIT_INTERRUPTED)
    _print_report(report, database_path, time.monotonic() - start_time, output_format)
    if not (paths or table or report.directories or has_tables):
        print_stderr(
            f"No directory is remembered. Name yours once: sqlcbir ingest {shlex.quote(database_path)} DIRECTORY"
        )
    if strict and (report.failed or report.rejected_files):
        sys.exit(1)


def _print_report(report: IngestReport, database_path: str, elapsed_seconds: float, output_format: str) -> None:
    """Print the counts of `report`. Its messages go to stdout for a table, and to stderr for JSON or CSV."""
    counts = report.as_dict()
    if output_format == "json":
        print_json(counts)
    elif output_format == "csv":
        totals = [sum(count.values()) if isinstance(count, dict) else count for count in counts.values()]
        print_rows(list(counts), [totals], output_format)
    else:
        outcome_counts = [
            f"{counts[outcome]:,} {outcome}"
            for outcome in ("added", "changed", "moved", "unchanged", "missing", "failed")
        ]
        click.echo(
            f"{', '.join(outcome_counts)}, {report.unsupported.total():,} unsupported in {elapsed_seconds:.1f} s"
        )
    for message in _format_messages(report, database_path):
        if output_format == "table":
            click.echo(escape_unprintable(message))
        else:
            print_stderr(message)


def _format_messages(report: IngestReport, database_path: str) -> Iterator[str]:
    """Yield the summary lines that follow the counts. `database_path` appears in suggested commands."""
    counts = report.as_dict() | {"missing": report.missing - report.pruned - report.referenced}
    counts["excluded_elsewhere"] = report.excluded_elsewhere
    yield from (
        template.format(counts[name], database=shlex.quote(database_path), frames=report.frames)
        for name, template in _COUNT_MESSAGES.items()
        if counts[name]
    )
    if report.is_metadata_undecided:
        yield (
            "No metadata is stored, since this database is from an earlier release and may be public. "
            "--metadata adds it, with locations and people; --no-metadata ends this note."
        )
    for directory, outcome in report.directories.items():
        if template := _RESCAN_MESSAGES.get(outcome):
            yield template.format(directory=shlex.quote(directory), database=shlex.quote(database_path))
    for path in islice(filterfalse(is_video_name, report.rejected_files), _MAX_LISTED_PATHS):
        yield f"Not ingested, because its type is not read: {path}. Unpack or convert it first."
    for directory, globs in islice(report.remembered_exclusions.items(), _MAX_LISTED_PATHS):
        arguments = shlex.join([database_path, directory, *(f"--drop-exclusion={glob}" for glob in globs)])
        yield f"Still excluded by an earlier run: {shlex.join(globs)}. To undo that: sqlcbir ingest {arguments}"
    if (unlisted_count := len(report.remembered_exclusions) - _MAX_LISTED_PATHS) > 0:
        yield f"More directories with remembered exclusions: {unlisted_count:,}. The table cbir_directories lists them."
    for name, channel_counts in report.channels.items():
        yield from (
            template.format(count, name)
            for template, count in zip(_CHANNEL_MESSAGES, channel_counts, strict=True)
            if count
        )
    for format_name, count in report.unsupported.most_common():
        yield f"Unsupported {format_name}: {count:,}. {get_unsupported_format_hint(format_name)}"
    if video_count := sum(count for suffix, count in report.not_photos.items() if is_video_name(suffix)):
        requirement = "" if has_video_decoder() else ", after: pip install 'sqlcbir[video]'"
        yield f"Videos skipped: {video_count:,}. Add --video to store their frames{requirement or '.'}"
    if report.not_photos:
        yield f"Not photos: {format_type_counts(report.not_photos)}."
