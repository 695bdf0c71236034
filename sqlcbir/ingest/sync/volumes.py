"""Records the volume and inode of each directory, to distinguish an unmounted volume from deleted files."""

import hashlib
import os
from typing import Literal

from sqlcbir.filesystem.paths import is_within_directory, to_stored_path
from sqlcbir.ingest.context import IngestContext
from sqlcbir.store.queries import load_query
from sqlcbir.store.schema import write_meta

_AMBIGUOUS_IDENTITY = ""


class VolumeRegistry:
    """The stored mount points and directory identities.

    A mount point is the `cbir_meta` key "drive:" plus its stored path. A directory is a row of `cbir_folders`.
    """

    def __init__(self, context: IngestContext) -> None:
        self._context = context
        self._database_device = os.stat(context.base_directory).st_dev
        self.mount_points = {
            context.to_absolute_path(path)
            for (path,) in context.database.fetch_rows(load_query("ingest", "select_mount_points"))
        }
        self._missing_mount_points = [
            mount_point for mount_point in self.mount_points if not os.path.exists(mount_point)
        ]

    def is_below_mount_point(self, path: str) -> bool:
        """Return True if the absolute `path` is at or below a stored mount point."""
        return any(is_within_directory(path, mount_point) for mount_point in self.mount_points)

    def is_mount_point_missing(self, path: str) -> bool:
        """Return True if the absolute `path` is below a stored mount point that no longer exists."""
        return any(is_within_directory(path, mount_point) for mount_point in self._missing_mount_points)

    def compare_identity(self, directory: str) -> Literal["same", "different", "ambiguous", "unknown"]:
        """Compare the current identity of `directory` with the stored identity.

        The result is "ambiguous" if several directories have had this path, and "unknown" if no identity is stored.
        """
        stored_identity = self._context.database.fetch_value(
            load_query("ingest", "select_directory_identity"), (self._hash_path(directory),)
        )
        if stored_identity in (None, _AMBIGUOUS_IDENTITY):
            return "unknown" if stored_identity is None else "ambiguous"
        return "same" if stored_identity == self._read_identity(directory) else "different"

    def has_stable_identity(self, directory: str) -> bool:
        """Return True if the operating system provides a stable identity for `directory`."""
        return self._read_identity(directory) is not None

    def record_identity(self, directory: str, is_unambiguous: bool) -> None:
        """Store the identity of `directory`, and whether it is a mount point. Call within a transaction.

        `is_unambiguous` is False if there are rows from another directory that had this path.
        """
        database, path_hash = self._context.database, self._hash_path(directory)
        identity = self._read_identity(directory) if is_unambiguous else _AMBIGUOUS_IDENTITY
        if identity is None:
            database.execute(load_query("ingest", "delete_directory_identity"), (path_hash,))
        else:
            database.execute(load_query("ingest", "write_directory_identity"), (path_hash, identity))
        # The database's volume is always mounted.
        if os.path.ismount(directory) and not is_within_directory(self._context.base_directory, directory):
            write_meta(database, f"drive:{to_stored_path(directory, self._context.base_directory)}", 1)

    def _hash_path(self, directory: str) -> int:
        digest = hashlib.sha256(to_stored_path(directory, self._context.base_directory).encode()).digest()
        return int.from_bytes(digest[:8], signed=True)

    def _read_identity(self, directory: str) -> str | None:
        """Return "VOLUME:INODE", or None if another volume attached as the same device could have the same value."""
        try:
            stat_result = os.stat(directory)
            if stat_result.st_dev == self._database_device:
                volume_id: object = "own"
            elif os.name == "nt":
                volume_id = stat_result.st_dev  # The volume's serial number on Windows.
            elif birth_time := getattr(stat_result, "st_birthtime", None):
                volume_id = birth_time
            else:
                volume_id = os.statvfs(directory).f_fsid
                # FAT, exFAT and XFS report the device number, and many network shares report 0.
                if volume_id in (0, stat_result.st_dev):
                    return None
        except OSError:
            return None
        return f"{volume_id}:{stat_result.st_ino}"
