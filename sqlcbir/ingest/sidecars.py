"""Finds the sidecars of images that no directory walk reports, and reads sidecars for an extraction."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from sqlcbir.filesystem.file_state import FileStat, SidecarSignatures
from sqlcbir.filesystem.paths import format_local_path
from sqlcbir.filesystem.source_files import SourceFileResolver
from sqlcbir.imaging.formats import is_still_image
from sqlcbir.metadata.sidecar_index import SidecarIndex
from sqlcbir.metadata.sidecars import Sidecar, read_sidecars


class SidecarFiles(NamedTuple):
    """The sidecars of one image file."""

    paths: tuple[str, ...] = ()  # Those that belong to the image, in order of precedence.
    hash: int | None = None  # The value of `FileStat.sidecar_mtime_ns`.


class SidecarFinder:
    """Finds those sidecars of image files that `file_resolver` allows. Each directory is listed once."""

    def __init__(self, file_resolver: SourceFileResolver) -> None:
        self._file_resolver = file_resolver
        self._indexes: dict[str, SidecarIndex | None] = {}

    def compute_hash(self, image_path: str) -> int | None:
        """Return `find_sidecars(image_path).hash`, without reading any file."""
        directory, name = os.path.split(image_path)
        paths = index.find_all(name) if (index := self._get_index(directory)) else []
        return SidecarSignatures().compute_hash(paths) if paths else None

    def find_sidecars(self, image_path: str) -> SidecarFiles:
        """Return the sidecars of the file at the absolute `image_path`."""
        directory, name = os.path.split(image_path)
        if (index := self._get_index(directory)) and (sidecar_hash := self.compute_hash(image_path)):
            return SidecarFiles(index.find_owned(name, is_still_image), sidecar_hash)
        return SidecarFiles()

    def _get_index(self, directory: str) -> SidecarIndex | None:
        if directory not in self._indexes:
            names = []
            with suppress(OSError, ValueError), os.scandir(directory) as entries:
                names = sorted(entry.name for entry in entries if self._may_open(entry))
            self._indexes[directory] = SidecarIndex.from_listing(os.path.join(directory, ""), names)
        return self._indexes[directory]

    def _may_open(self, entry: os.DirEntry[str]) -> bool:
        if entry.is_symlink():
            return self._file_resolver.is_allowed(entry.path) and not os.path.isdir(entry)
        return not entry.is_dir()


def load_sidecars(paths: Sequence[str], file_stat: FileStat, image_path: str) -> tuple[list[Sidecar], FileStat]:
    """Return the sidecars at `paths`, and the `file_stat` to store for their image, which is at `image_path`."""

    def report_error(sidecar_path: str, error: Exception) -> None:
        nonlocal file_stat
        file_stat = file_stat._replace(sidecar_mtime_ns=None)  # Makes the next ingest retry the sidecar.
        logging.getLogger("sqlcbir").warning(
            "The date and metadata of %s may be missing or wrong, since its sidecar cannot be read (%s). "
            "Repair or delete %s.",
            format_local_path(image_path),
            error,
            sidecar_path,
        )

    sidecars = read_sidecars(paths, report_error)
    return sidecars, file_stat
