"""Access to the source files of stored images, restricted by an allowlist and verified by size and content hash."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal, NamedTuple

from sqlcbir.filesystem.content import FileFailure, compute_content_hash, read_content
from sqlcbir.filesystem.file_state import make_stat_signature, stat_with_change_time
from sqlcbir.filesystem.paths import StrPath, casefold_path, get_base_directory, is_within_directory, to_absolute_path

# True allows all files, False allows none, and one or more directories allow the files below them.
type FileAllowlist = bool | StrPath | Iterable[StrPath]
# Why a path must not be opened. Closing a handle on the database or a journal would release all of SQLite's POSIX
# locks, and opening a pipe or a device may block forever.
type DenialReason = Literal["not_allowed", "database", "not_regular"]

# The reasons why a file is unavailable. Each follows "Kept:" in `Duplicate.reason`.
NOT_A_FILE = "it belongs to a record, or was added as an image"
NOT_ALLOWED = "its file may not be read from here"
MISSING = "its file is not there now"
TRASHED = "its file is in the trash"
CHANGED = "its file has changed since it was ingested"
UNREADABLE = "its file cannot be read"


class SourceFile(NamedTuple):
    """A path with its `stat` result. For a symbolic link, the result describes the target."""

    path: str
    stat_result: os.stat_result
    is_symlink: bool

    @classmethod
    def from_path(cls, path: str) -> SourceFile:
        """Call `stat` on `path`. Raise `OSError` if that fails."""
        return cls(path, stat_with_change_time(path), os.path.islink(path))

    @property
    def signature(self) -> tuple[int | None, ...]:
        """A tuple that changes when the file is modified or replaced."""
        return *make_stat_signature(self.stat_result), self.stat_result.st_dev, self.is_symlink

    def may_be_same_file(self, other: SourceFile) -> bool:
        """Return True if this path and `other` may refer to one file, so that deleting either could delete both."""
        first_stat, second_stat = self.stat_result, other.stat_result
        if first_stat.st_ino and first_stat.st_dev == second_stat.st_dev:
            return first_stat.st_ino == second_stat.st_ino
        # Some network shares report no inode numbers, and a share that is mounted twice has two device ids. A copy
        # cannot inherit its original's ctime, so equal times with one name or with hard links count as one file.
        has_equal_times = (first_stat.st_mtime_ns, first_stat.st_ctime_ns) == (
            second_stat.st_mtime_ns,
            second_stat.st_ctime_ns,
        )
        return has_equal_times and (
            first_stat.st_nlink > 1 or _get_folded_name(self.path) == _get_folded_name(other.path)
        )


class SourceFileResolver:
    """Decides whether a path may be opened. Check every path that comes from the database here. It is thread-safe.

    The database may be untrusted, so only a regular file that `allowlist` permits is opened, and never `database_file`
    or one of its journals.
    """

    def __init__(self, database_file: StrPath | None, allowlist: FileAllowlist) -> None:
        self.base_directory = get_base_directory(database_file)
        self._database_stats = {}
        for suffix in ("", "-wal", "-shm", "-journal") if database_file else ():
            with suppress(OSError):
                path = os.path.realpath(f"{database_file}{suffix}")
                self._database_stats[path] = os.stat(path)
        if isinstance(allowlist, str | os.PathLike):
            allowlist = [allowlist]
        self._allowlist = (
            allowlist if isinstance(allowlist, bool) else [os.path.realpath(directory) for directory in allowlist]
        )

    def resolve_file(self, stored_path: str, size: int | None) -> SourceFile | str:
        """Return the file at `stored_path` if it may be opened and has `size` bytes, or else why it is unavailable."""
        try:
            file = self.check_path(to_absolute_path(stored_path, self.base_directory))
        except FileNotFoundError, NotADirectoryError:
            return MISSING
        except OSError, ValueError:
            return UNREADABLE
        if file == "not_allowed":
            return NOT_ALLOWED
        return file if isinstance(file, SourceFile) and file.stat_result.st_size == size else CHANGED

    def check_path(self, path: str) -> SourceFile | DenialReason:
        """Return the file at the absolute `path` if it may be opened, or else the reason for refusing it.

        Raise `OSError` if `stat` fails, and `ValueError` if `path` contains a NUL.
        """
        if not self.is_allowed(path):
            return "not_allowed"
        file = SourceFile.from_path(path)
        return self.find_denial_reason(path, file.stat_result) or file

    def find_denial_reason(self, path: str, stat_result: os.stat_result) -> DenialReason | None:
        """Return why the file at `path`, with `stat_result`, is unsafe to open whatever the allowlist, or None."""
        if stat_result.st_ino:
            is_database = any(os.path.samestat(stat_result, other) for other in self._database_stats.values())
        else:  # Some network shares report no inode numbers.
            is_database = os.path.realpath(path) in self._database_stats
        if is_database:
            return "database"
        return None if stat.S_ISREG(stat_result.st_mode) else "not_regular"

    def is_allowed(self, path: str) -> bool:
        """Return True if the allowlist permits `path`, with symbolic links resolved."""
        if isinstance(self._allowlist, bool):
            return self._allowlist
        return any(is_within_directory(os.path.realpath(path), directory) for directory in self._allowlist)


def read_verified_content(file: SourceFile, stored_hash: bytes | None) -> bytes | str:
    """Return the content of `file` if its hash is `stored_hash`, or else the reason why it is unavailable."""
    content = read_content(file.path)
    if isinstance(content, FileFailure):
        return UNREADABLE
    return content if compute_content_hash(content) == stored_hash else CHANGED


def _get_folded_name(path: str) -> str:
    return casefold_path(os.path.basename(os.path.realpath(path)))
