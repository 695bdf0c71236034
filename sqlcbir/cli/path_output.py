"""The --paths and -0 options, which print the files of a command's results for another program."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import wraps
from itertools import batched
from typing import Any, NamedTuple

import click

from sqlcbir.cli.options import null_option
from sqlcbir.cli.output import add_format_options, has_line_break, print_paths, print_stderr
from sqlcbir.filesystem.content import compute_file_hash
from sqlcbir.filesystem.file_state import make_stat_signature
from sqlcbir.filesystem.paths import to_local_path
from sqlcbir.filesystem.source_files import SourceFile, SourceFileResolver
from sqlcbir.store.database import Database
from sqlcbir.store.display_paths import read_local_paths
from sqlcbir.store.queries import load_query
from sqlcbir.store.schema import fetch_compatible_rows

PATH_FORMATS = "paths", "null"
_BATCH_SIZE = 1000


class _StoredContent(NamedTuple):
    size: int | None
    mtime_ns: int | None  # None for the file of a linked table's row.
    hash: bytes | None

    def matches_file(self, resolver: SourceFileResolver, path: str) -> bool:
        """Return True if the file at `path` has this content. It is read only if its modification time differs."""
        file = resolver.resolve_file(os.path.abspath(path), self.size)
        return isinstance(file, SourceFile) and (
            self.mtime_ns in (None, make_stat_signature(file.stat_result)[1]) or compute_file_hash(path) == self.hash
        )


def add_path_format_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add --json, --csv, --paths and -0 to `command`. Its `output_format` may then also be one of `PATH_FORMATS`."""

    @wraps(command)
    def run_command(output_format: str, paths_only: bool, null_terminated: bool, **arguments: Any) -> None:
        if paths_only or null_terminated:
            if output_format != "table":
                raise click.UsageError(f"--paths and -0 print only paths. Leave out --{output_format}.")
            output_format = "null" if null_terminated else "paths"
        command(output_format=output_format, **arguments)

    paths_option = click.option("--paths", "paths_only", is_flag=True, help="Print only the paths of unchanged files.")
    return add_format_options(paths_option(null_option(run_command)))


def print_image_paths(database: Database, image_ids: Iterable[int | str], output_format: str) -> None:
    """Print the file of each of `image_ids`, once, in `output_format`, which is one of `PATH_FORMATS`.

    A string in `image_ids` is a path in `cbir_failures`.

    A frame's file is its video. An image without a readable file is skipped, as is a file that is not the ingested
    one, and a name with a line break unless the format is "null". Each kind is counted on stderr.
    """
    null_terminated, printed_paths = output_format == "null", set[str]()
    unavailable_count = changed_count = multiline_count = 0
    resolver = SourceFileResolver(database.file, True)
    for batch in batched(image_ids, _BATCH_SIZE, strict=False):
        paths = []
        batch_ids = [image_id for image_id in batch if isinstance(image_id, int)]
        image_paths, contents = _iter_file_paths(database, batch_ids), _read_stored_contents(database, batch)
        for item in batch:
            path = to_local_path(item, database.directory) if isinstance(item, str) else next(image_paths)
            if path is None or not (os.path.isfile(path) and os.access(path, os.R_OK)):
                unavailable_count += 1
            elif path in printed_paths:
                continue
            elif item not in contents or not contents[item].matches_file(resolver, path):
                changed_count += 1
            elif has_line_break(path) and not null_terminated:
                multiline_count += 1
            else:
                printed_paths.add(path)
                paths.append(path)
        print_paths(paths, "table", null_terminated)
    if unavailable_count:
        print_stderr(f"Skipped because they have no file that opens from here: {unavailable_count:,}.")
    if changed_count:
        print_stderr(f"Skipped because their files were edited or replaced: {changed_count:,}. Run `sqlcbir ingest`.")
    if multiline_count:
        print_stderr(f"Skipped because their names have a line break: {multiline_count:,}. Use -0 to include them.")


def find_unchanged_files(database: Database, image_ids: list[int]) -> dict[int, str]:
    """Map each of `image_ids` whose file is still the ingested one to the local path of that file."""
    resolver, contents = SourceFileResolver(database.file, True), _read_stored_contents(database, image_ids)
    return {
        image_id: path
        for image_id, path in zip(image_ids, _iter_file_paths(database, image_ids), strict=True)
        if path and image_id in contents and contents[image_id].matches_file(resolver, path)
    }


def _read_stored_contents(database: Database, image_ids: Sequence[int | str]) -> dict[int | str, _StoredContent]:
    """Map each of `image_ids`, or path of a failure, to the content of its file, which for a frame is its video."""
    params = (json.dumps(image_ids),)
    rows = database.fetch_rows(load_query("images", "select_file_contents"), params)
    rows += fetch_compatible_rows(database, load_query("images", "select_video_contents"), params)
    rows += fetch_compatible_rows(database, load_query("images", "select_failure_contents"), params)
    return {image_id: _StoredContent(*columns) for image_id, *columns in rows}


def _iter_file_paths(database: Database, image_ids: list[int]) -> Iterator[str | None]:
    """Yield the local path of the file of each of `image_ids`, or None if it is trashed or is not a file."""
    from sqlcbir.store.images import read_frames, read_statuses  # Deferred, so that `--help` imports no NumPy.
    from sqlcbir.store.linked_tables.records import read_records

    with database.snapshot():
        local_paths, statuses = read_local_paths(database, image_ids), read_statuses(database, image_ids)
        for image_id, (video_path, _) in read_frames(database, image_ids).items():
            local_paths[image_id] = to_local_path(video_path, database.directory)
        for image_id, record in read_records(database, image_ids).by_id.items():
            if record.path:
                local_paths[image_id] = to_local_path(record.path, database.directory)
    # Another file may have taken a trashed one's path.
    return (None if statuses.get(image_id) == "trashed" else local_paths.get(image_id) for image_id in image_ids)
