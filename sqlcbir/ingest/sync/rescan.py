"""Selects the stored directories that an ingest without paths may walk.

A stored path is untrusted: the database may come from a stranger, or another card may now be mounted there.
"""

from sqlcbir.filesystem.directory_signature import read_directory_signature
from sqlcbir.filesystem.paths import format_local_path
from sqlcbir.filesystem.walk import DirectoryWalk
from sqlcbir.ingest.context import IngestContext
from sqlcbir.ingest.report import RescanOutcome
from sqlcbir.ingest.sync.availability import FileAvailability, compare_sampled_files
from sqlcbir.ingest.sync.staging import StagingTable
from sqlcbir.store.directories import read_directory_signatures


def select_rescan_directories(context: IngestContext) -> list[str]:
    """Return the absolute paths of the recognized directories, and list every stored directory in the report."""
    directories = []
    outcome: RescanOutcome
    for stored_path, stored_signature in read_directory_signatures(context.database).items():
        directory = context.to_absolute_path(stored_path)
        if (signature := read_directory_signature(directory)) is None:
            outcome = "absent"
        elif str(signature) == stored_signature and (
            signature.birth_time_ns or any(compare_sampled_files(context, directory))
        ):
            outcome = "rescanned"
            directories.append(directory)
        else:
            outcome = "unrecognized"
        context.report.directories[format_local_path(directory)] = outcome
    return directories


class RescanBoundary:
    """Keeps a rescan out of another card or drive that is mounted or linked below a recognized directory."""

    def __init__(self, context: IngestContext, walk: DirectoryWalk, staging: StagingTable) -> None:
        self._context, self._walk = context, walk
        self._availability = FileAvailability(context, walk, staging)
        self._stored_directories = set(map(context.to_absolute_path, read_directory_signatures(context.database)))

    def accepts_directory(self, directory: str) -> bool:
        """Return True if the walk may enter the absolute path `directory`."""
        if directory in self._stored_directories:
            return directory in self._walk.explicit_roots
        is_boundary = self._walk.is_root(directory) or self._availability.is_stored_mount_point(directory)
        if is_boundary and not self._availability.resembles_original(directory, False):
            self._context.report.directories[format_local_path(directory)] = "unrecognized"
            return False
        return True
