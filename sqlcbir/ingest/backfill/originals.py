"""Locates the originals of stored images: their files, or their values in linked tables."""

import os
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from sqlcbir.filesystem.content import FileFailure
from sqlcbir.filesystem.file_state import FileStat, make_stat_signature, stat_with_change_time
from sqlcbir.filesystem.paths import resolve_parent_links
from sqlcbir.filesystem.source_files import SourceFileResolver
from sqlcbir.filesystem.walk import DirectoryWalk
from sqlcbir.imaging.formats import detect_format_from_name
from sqlcbir.ingest.context import IngestContext
from sqlcbir.ingest.failures import record_failures, replay_stored_failure
from sqlcbir.ingest.sidecars import SidecarFiles, SidecarFinder
from sqlcbir.store.linked_tables.source import read_sources


class Original(NamedTuple):
    """The encoded original of a stored image."""

    source: str | bytes  # The absolute path of a file whose stat signature is unchanged, or a linked table's image.
    file_path: str | None  # The absolute path of the file, also if a linked table names it.
    sidecars: SidecarFiles

    @property
    def format_hint(self) -> str | None:
        """The format that the file's extension implies."""
        return detect_format_from_name(self.file_path) if self.file_path else None


type LinkedImageReader = Callable[[int], Original | None]


class OriginalFinder:
    """Finds an image's file, if `walk` includes it and it is unchanged, or else `read_linked_image(id)`."""

    def __init__(
        self, context: IngestContext, walk: DirectoryWalk | None, read_linked_image: LinkedImageReader
    ) -> None:
        self._context, self._walk, self._read_linked_image = context, walk, read_linked_image
        self._file_resolver = SourceFileResolver(context.database.file, True)
        self._sidecar_finder = SidecarFinder(self._file_resolver)
        self._failed_paths: set[str] = set()  # Each failure is reported once, whatever the number of passes.
        self._is_real_directory = cache(lambda path: resolve_parent_links(child := os.path.join(path, "_")) == child)
        self.has_linked_tables = bool(read_sources(context.database))
        self.has_sources = bool(walk or self.has_linked_tables)

    def find_original(self, image_id: int, file_stat: FileStat) -> Original | None:
        """Return the original of the image `image_id`, whose stored file columns are `file_stat`, or None."""
        if path := self._find_file(file_stat):
            return Original(path, path, self._sidecar_finder.find_sidecars(path))
        return self._read_linked_image(image_id) if self.has_linked_tables else None

    def record_failures(self, failures: Sequence[tuple[FileStat, FileFailure]]) -> None:
        """Store and report those of `failures` that are of files, which are then not found again."""
        failures = [(file_stat, failure) for file_stat, failure in failures if file_stat.mtime_ns is not None]
        self._failed_paths.update(file_stat.path for file_stat, _ in failures)
        record_failures(self._context, failures)

    def _find_file(self, file_stat: FileStat) -> str | None:
        """Return the absolute path for `file_stat`, or None if that file is changed, or is recorded as a failure.

        The database may be untrusted, so a stored path is opened only if the walk would have ingested it.
        """
        path = self._context.to_absolute_path(file_stat.path)
        try:
            # A valid stored path has no symlinked directory, and one that does could point anywhere.
            if not (self._walk and self._walk.includes_path(path) and self._is_real_directory(os.path.dirname(path))):
                return None
            stat_result = stat_with_change_time(path)
        except OSError, ValueError:
            return None
        is_image_file = not self._file_resolver.find_denial_reason(path, stat_result)
        if not is_image_file or make_stat_signature(stat_result) != file_stat.signature:
            return None
        if file_stat.path in self._failed_paths or replay_stored_failure(self._context, file_stat):
            self._failed_paths.add(file_stat.path)
            return None
        return path
