"""Distinguishes deleted files from offline files, without opening any file."""

import os
from collections.abc import Iterable
from functools import lru_cache
from itertools import batched, chain

from sqlcbir.filesystem.file_state import FileSignature, read_stat_signature
from sqlcbir.filesystem.ignore_patterns import is_system_file
from sqlcbir.filesystem.paths import get_prefix_bounds, get_subtree_prefix, is_within_directory
from sqlcbir.filesystem.walk import DirectoryWalk
from sqlcbir.ingest.context import IngestContext
from sqlcbir.ingest.sync.staging import StagingTable
from sqlcbir.ingest.sync.volumes import VolumeRegistry
from sqlcbir.store.queries import load_query

_DIRECTORY_CACHE_SIZE = 4096
# FAT and exFAT have no ctime. They report another timestamp instead, which a copy may preserve.
_FAT_TIME_RESOLUTION_NS = 10_000_000


class FileAvailability:
    """Availability checks for the absolute paths of stored files. `status` parameters are the row's `file_status`.

    The checks compare the file system with the existing rows, so call them before any row is added or moved.
    """

    def __init__(self, context: IngestContext, walk: DirectoryWalk, staging: StagingTable) -> None:
        self._context, self._walk, self._staging = context, walk, staging
        self._volumes = VolumeRegistry(context)
        self._forced_directories: set[str] = set()
        memoize = lru_cache(_DIRECTORY_CACHE_SIZE)
        self._compare_identity = memoize(self._volumes.compare_identity)
        self.resembles_original = memoize(self._resembles_original_uncached)
        self._is_empty_directory = memoize(_is_empty_directory)
        self._is_real_path = memoize(lambda directory: os.path.realpath(directory) == directory)
        self._is_original = memoize(self._is_original_uncached)
        self._record_directory_once = memoize(self._record_directory)

    def has_file(self, path: str, is_link: bool) -> bool:
        """Return True if the row's file is at `path`. `is_link` says whether it was stored as a symbolic link.

        A path that has become a symbolic link, or passes through one, is only an alias of another file.
        """
        if not os.path.isfile(path) or not self._is_real_path(os.path.dirname(path)):
            return False
        return is_link or not os.path.islink(path) or not self._walk.includes_path(os.path.realpath(path))

    def is_unreachable(self, path: str) -> bool:
        """Return True if `path` passes through an unreadable directory or a broken symbolic link."""
        try:
            os.stat(path)
        except FileNotFoundError, NotADirectoryError:
            return not self._context.force and not os.path.exists(_find_existing_ancestor(path))
        except OSError, ValueError:
            return True
        return False

    def is_directory_replaced(self, path: str, status: str | None) -> bool:
        """Return True if the directory that contained `path` is unmounted, or a different directory has its path."""
        if self._volumes.is_mount_point_missing(path):
            return True
        directory = _find_existing_ancestor(os.path.dirname(path))
        return os.path.isdir(directory) and not self.resembles_original(directory, status == "offline")

    def is_stored_mount_point(self, directory: str) -> bool:
        """Return True if a volume was mounted at `directory` when files below it were stored."""
        return directory in self._volumes.mount_points

    def is_offline(self, path: str, status: str | None) -> bool:
        """Return True if the file that is absent from `path` may still exist. Otherwise its row may be pruned."""
        if self.is_unreachable(path):
            return True
        ancestor = _find_existing_ancestor(os.path.dirname(path))
        if self._context.force:
            self._forced_directories.add(ancestor)
            return False
        # An empty root directory is usually an unmounted volume or a wrong path, so its rows are not pruned.
        if ancestor in self._walk.explicit_roots and self._is_empty_directory(ancestor):
            return True
        # A partial backup resembles the original, so pruning requires the original directory itself.
        directory = ancestor if os.path.isdir(ancestor) else os.path.dirname(ancestor)
        return not self._is_original(directory) or self.is_directory_replaced(path, status)

    def may_have_moved(self, path: str, status: str | None) -> bool:
        """Return True if the row whose file is absent from `path` may be moved to a file with the same content."""
        if self.is_unreachable(path):
            return False
        if self._context.force or not self.is_directory_replaced(path, status):
            return True
        # A database of format 1 stores mount points, but no directory identities.
        directory = _find_existing_ancestor(os.path.dirname(path))
        return self._compare_identity(directory) == "unknown" and not self._volumes.is_below_mount_point(path)

    def record_directories(self, directories: Iterable[str]) -> None:
        """Store the identities of `directories`, of those that `force` resolved, and of all their ancestors."""
        for batch in batched(
            chain(directories, filter(os.path.isdir, self._forced_directories)), _DIRECTORY_CACHE_SIZE
        ):
            with self._context.database.transaction():
                for directory in dict.fromkeys(batch):
                    self._record_directory_once(directory)

    def _record_directory(self, directory: str) -> None:
        if os.path.basename(directory):
            self._record_directory_once(os.path.dirname(directory))
        # `force` applies to the root directories and below, but not to their ancestors.
        is_forced = self._context.force and self._walk.get_scope(directory, True) is not None
        if self._compare_identity(directory) != "same" and (
            is_forced or self._compare_identity(directory) != "ambiguous"
        ):
            is_unambiguous = is_forced or (
                all(self.resembles_original(directory, is_offline) for is_offline in (False, True))
                and (self._is_original(directory) or self._has_all_files(directory))
            )
            self._volumes.record_identity(directory, is_unambiguous)

    def _is_original_uncached(self, directory: str) -> bool:
        """Return True if `directory` is known to be the one that its rows were ingested from, and not a copy."""
        if (identity := self._compare_identity(directory)) != "unknown":
            return identity == "same"
        # The directory has no stored identity, so compare its remaining files with their rows.
        if file_matches := compare_sampled_files(self._context, directory):
            return sum(file_matches) > len(file_matches) / 2
        return not self._is_volume_root(directory) and self._is_original(os.path.dirname(directory))

    def _has_all_files(self, directory: str) -> bool:
        """Return True if each row below `directory` has its file, is assigned to a moved file, or is marked missing."""
        bounds = get_prefix_bounds(self._get_prefix(directory))
        for rows in self._context.database.iter_pages(
            load_query("ingest", "select_files_between"), *bounds, key_index=1
        ):
            for image_id, path, _, status in rows:
                is_expected = status != "missing" and is_within_directory(
                    absolute_path := self._context.to_absolute_path(path), directory
                )
                if is_expected and not (os.path.lexists(absolute_path) or self._staging.is_row_assigned(image_id)):
                    return False
        return True

    def _is_volume_root(self, directory: str) -> bool:
        return not os.path.basename(directory) or os.path.ismount(directory) or directory in self._volumes.mount_points

    def _get_prefix(self, directory: str) -> str | None:
        """Return the prefix of the stored paths below `directory`, or None if they have no common prefix."""
        return get_subtree_prefix(directory, self._context.base_directory)

    def _resembles_original_uncached(self, directory: str, is_offline: bool) -> bool:
        """Return True if `directory` has its stored identity, or contains at least half of a sample of its rows.

        `is_offline` selects the offline rows or the others. They are sampled separately, because volumes that alternate
        at one mount point each have rows below it.
        """
        identity = self._compare_identity(directory)
        if identity == "same" or (present_fraction := self._compute_present_fraction(directory, is_offline)) >= 0.5:
            return True
        # Ingest stores every stable identity, so a directory with one but with none of the sampled files is new.
        if not present_fraction and self._volumes.has_stable_identity(directory):
            return False
        # A non-empty directory without a stored identity inherits its parent's result, if both are on one volume.
        if identity != "unknown" or self._is_volume_root(directory) or self._is_empty_directory(directory):
            return False
        return self.resembles_original(os.path.dirname(directory), is_offline)

    def _compute_present_fraction(self, directory: str, is_offline: bool) -> float:
        """Return the fraction of the sampled rows of `directory` whose files are below it, or 1 if there are none."""
        context, prefix = self._context, self._get_prefix(directory)
        rows = context.database.fetch_rows(
            load_query("ingest", "sample_files_between"), (*get_prefix_bounds(prefix), is_offline)
        )
        is_present = [
            (read_stat_signature(absolute_path) or ())[:2] == (size, mtime_ns)
            or self._staging.has_hash(content_hash, prefix)
            for path, size, mtime_ns, content_hash in rows
            if is_within_directory(absolute_path := context.to_absolute_path(path), directory)
        ]
        return sum(is_present) / len(is_present) if is_present else 1


def compare_sampled_files(context: IngestContext, directory: str) -> list[bool]:
    """For each sampled row below `directory` whose path exists, return whether it is the stored file and no copy."""
    bounds = get_prefix_bounds(get_subtree_prefix(directory, context.base_directory))
    rows = context.database.fetch_rows(load_query("ingest", "sample_signatures_between"), bounds)
    return [
        _is_same_file(signature, inode, ctime_ns)
        for path, inode, ctime_ns in rows
        if is_within_directory(absolute_path := context.to_absolute_path(path), directory)
        and (signature := read_stat_signature(absolute_path))
    ]


def _is_same_file(signature: FileSignature, stored_inode: int | None, stored_ctime_ns: int | None) -> bool:
    """Return True if `signature` is that of the stored file and not of a copy.

    A copy gets a new ctime, unless its file system emulates ctime. Format 1 stored only the inode.
    """
    _, _, inode, ctime_ns = signature
    if stored_ctime_ns is None:
        return bool(inode) and inode == stored_inode
    return ctime_ns == stored_ctime_ns and stored_ctime_ns % _FAT_TIME_RESOLUTION_NS != 0


def _find_existing_ancestor(path: str) -> str:
    """Return `path` or its nearest ancestor that exists, counting broken symbolic links."""
    while not os.path.lexists(path) and os.path.basename(path):
        path = os.path.dirname(path)
    return path


def _is_empty_directory(directory: str) -> bool:
    """Return True if `directory` is unreadable or contains only system files."""
    try:
        with os.scandir(directory) as entries:
            return all(is_system_file(entry.name) for entry in entries)
    except OSError:
        return True
