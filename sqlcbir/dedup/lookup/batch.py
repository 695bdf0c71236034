"""Batch lookup: lists the files in directories, and looks up each of them."""

import logging
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sqlcbir.concurrency import map_in_threads
from sqlcbir.dedup.lookup.pipeline import LookupSession
from sqlcbir.dedup.lookup.results import FileLookupResult, LookupResult
from sqlcbir.errors import ImageError
from sqlcbir.filesystem.path_resolution import resolve_root_paths
from sqlcbir.filesystem.paths import (
    StrPath,
    escape_leading_symbol,
    expand_user_path,
    is_within_directory,
)
from sqlcbir.filesystem.walk import DirectoryWalk
from sqlcbir.imaging.formats import detect_format_from_name, is_video_or_audio_name
from sqlcbir.ingest.report import IngestReport, ProgressCallback
from sqlcbir.matching.image_handles import QueryImage, read_query_image


class QueryFileListing(NamedTuple):
    """The files to look up, and a report of the skipped ones."""

    paths: list[str]  # Each is prefixed by its path argument, so it opens from the working directory.
    report: IngestReport  # Counts the skipped files. `failed` counts the directories that could not be listed.

    @property
    def image_paths(self) -> list[str]:
        """The `paths` that are not video or audio recordings."""
        return [path for path in self.paths if not is_video_or_audio_name(path)]


class _MediaWalk(DirectoryWalk):
    """Also accepts recordings and images without an installed decoder. Omitting them would imply they are stored."""

    def accepts_file_type(self, name: str) -> bool:
        return (
            detect_format_from_name(name) is not None or is_video_or_audio_name(name) or super().accepts_file_type(name)
        )


def list_query_files(paths: Iterable[StrPath]) -> QueryFileListing:
    """List the images and recordings below the directories in `paths`, and the files in `paths` of any type."""
    paths_by_real_path: dict[str, str] = {}
    report = IngestReport()

    def report_directory_error(directory: str, error: OSError) -> None:
        report.failed += 1
        logging.getLogger("sqlcbir").warning("The directory %s cannot be read: %s.", directory, error.strerror)

    for path in paths:
        (root_path,) = resolve_root_paths([path])
        argument_path = expand_user_path(path)
        if not os.path.isdir(root_path):
            paths_by_real_path.setdefault(root_path, argument_path)
            continue
        walk = _MediaWalk([root_path], os.getcwd())
        for root in walk.roots:
            for real_path, *_ in walk.iterate_images(root, report_directory_error):
                paths_by_real_path.setdefault(
                    real_path,
                    os.path.join(argument_path, os.path.relpath(real_path, root_path))
                    if is_within_directory(real_path, root_path)
                    else real_path,
                )
        report.add_skip_counts(walk.skip_counts)
    return QueryFileListing([escape_leading_symbol(path) for path in paths_by_real_path.values()], report)


def look_up_files(session: LookupSession, paths: list[str], progress: ProgressCallback) -> Iterator[FileLookupResult]:
    """Yield one result per file in `paths`, in order. Worker threads decode the files ahead of `session`."""

    def load_query(path: str) -> QueryImage | ImageError:
        try:
            return read_query_image(session.read_file(path)[1], path).precompute_probes()
        except ImageError as error:
            return error

    for done_count, (path, query) in enumerate(zip(paths, map_in_threads(load_query, paths), strict=True)):
        progress("Looking up", done_count, len(paths))
        yield (
            FileLookupResult(path, LookupResult(), str(query))
            if isinstance(query, ImageError)
            else FileLookupResult(path, session.find_matches(query))
        )
