"""Logs, counts and stores the failures of files that could not be ingested."""

import logging
from collections.abc import Sequence
from functools import cache

from sqlcbir.filesystem.content import FileFailure
from sqlcbir.filesystem.file_state import FileStat, read_stat_signature
from sqlcbir.filesystem.paths import to_local_path
from sqlcbir.filesystem.walk import DirectoryWalk
from sqlcbir.imaging.formats import NON_VIDEO_TYPES, OPTIONAL_DECODERS, has_video_decoder, is_format_supported
from sqlcbir.ingest.context import IngestContext
from sqlcbir.store.queries import load_query


def record_failures(context: IngestContext, failures: Sequence[tuple[FileStat, FileFailure]]) -> None:
    """Write `failures` to `cbir_failures`, log them, and count them in the report."""
    if not failures:
        return
    rows = [(file_stat.path, *file_stat.signature, *failure, _describe_decoders()) for file_stat, failure in failures]
    with context.database.transaction():
        context.database.execute_many(load_query("ingest", "write_failure"), rows)
    for file_stat, failure in failures:
        _report_failure(context, file_stat, failure)


def replay_stored_failure(context: IngestContext, file_stat: FileStat) -> bool:
    """Report the stored failure of this file again, and return True if there is one.

    Call `delete_stale_failures` first.
    """
    rows = context.database.fetch_rows(load_query("ingest", "select_failure"), (file_stat.path,))
    if rows:
        _report_failure(context, file_stat, FileFailure(*rows[0]))
    return bool(rows)


def delete_stale_failures(context: IngestContext, walk: DirectoryWalk) -> None:
    """Delete the stored failures in the scope of `walk` whose files are deleted, excluded or due for a retry."""
    for rows in context.database.iter_pages(load_query("ingest", "select_failures_after"), ""):
        stale_paths = [
            (path,)
            for path, kind, decoders, *stat_signature in rows
            if (scope := walk.get_scope(absolute_path := context.to_absolute_path(path)))
            and (
                scope.skip_reason
                or kind == "unreadable"
                or decoders != _describe_decoders()
                or read_stat_signature(absolute_path) != tuple(stat_signature)
            )
        ]
        if stale_paths:
            with context.database.transaction():
                context.database.execute_many(load_query("ingest", "delete_failure"), stale_paths)


def _report_failure(context: IngestContext, file_stat: FileStat, failure: FileFailure) -> None:
    if failure.image_type:
        counts = context.report.not_photos if failure.image_type in NON_VIDEO_TYPES else context.report.unsupported
        counts[failure.image_type] += 1
        return
    context.report.failed += 1
    if not context.is_quiet:
        logging.getLogger("sqlcbir").warning(
            "%s: %s",
            to_local_path(file_stat.path, context.base_directory) if context.stores_file_paths else file_stat.path,
            failure.error,
        )


@cache
def _describe_decoders() -> str:
    """Return the versions of sqlcbir and Pillow and the installed optional codecs. A change retries all failures."""
    from importlib.metadata import version

    return ", ".join(
        [
            f"sqlcbir {version('sqlcbir')}",
            f"Pillow {version('pillow')}",
            *filter(is_format_supported, OPTIONAL_DECODERS),
            *([f"PyAV {version('av')}"] if has_video_decoder() else []),
        ]
    )
