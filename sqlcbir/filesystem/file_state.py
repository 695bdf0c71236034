"""The stat signature that detects file changes."""

import os
import stat
from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple

# (size, mtime_ns, inode, ctime_ns). A file is assumed to be unchanged while these are equal.
FileSignature = tuple[int | None, int | None, int | None, int | None]
_get_signature_fields = attrgetter("st_size", "st_mtime_ns", "st_ino", "st_ctime_ns")
_get_sidecar_fields = attrgetter("st_mtime_ns", "st_size", "st_ctime_ns")
_STAT_REPORTS_CREATION_TIME = os.name == "nt"


class FileStat(NamedTuple):
    """An image's path and `stat` columns. An image that is not a file has a name as its path, and no times or inode."""

    path: str
    size: int | None = None
    mtime_ns: int | None = None
    inode: int | None = None
    ctime_ns: int | None = None
    is_link: bool = False
    sidecar_mtime_ns: int | None = None  # The result of `SidecarSignatures.compute_hash`.

    @property
    def signature(self) -> FileSignature:
        """The fields by which a change to the file is detected."""
        return self.size, self.mtime_ns, self.inode, self.ctime_ns


class ScannedFile(NamedTuple):
    """A new or modified file that a scan found."""

    absolute_path: str
    file_stat: FileStat
    sidecar_paths: tuple[str, ...] = ()
    table_image: Any = None  # Set if the image comes from a row of a linked table instead of a file.


def stat_with_change_time(path: str) -> os.stat_result:
    """Return `os.stat(path)`, with the time of the last change as `st_ctime`.

    On Windows, `os.stat` puts the creation time there, which a rewrite preserves. Only `os.fstat` has the change time.
    """
    stat_result = os.stat(path)
    if _STAT_REPORTS_CREATION_TIME and stat.S_ISREG(stat_result.st_mode):
        with suppress(OSError), open(path, "rb", buffering=0) as file:  # Another program may have locked the file.
            return os.fstat(file.fileno())
    return stat_result


def make_stat_signature(stat_result: os.stat_result) -> FileSignature:
    """Return (size, mtime_ns, inode, ctime_ns). A file with an unchanged signature is not read again.

    A program that rewrites a file can preserve its size and mtime, but not both its inode and its ctime.
    """
    signature: tuple[int, int, int, int] = _get_signature_fields(stat_result)
    if not (signature[1] | signature[2] | signature[3]) >> 63:  # The usual case: none is negative or overflows.
        return signature
    # Some inode numbers and timestamps, such as the Windows epoch of 1601, overflow SQLite's 64-bit integers.
    size, mtime_ns, inode, ctime_ns = (value if value.bit_length() < 64 else value % (1 << 63) for value in signature)
    return size, mtime_ns, inode, ctime_ns


class SidecarSignatures(dict[str, tuple[int, ...]]):
    """Maps a path to (mtime_ns, size, ctime_ns), or to () if `os.stat` fails. Each path is queried once."""

    def __missing__(self, path: str) -> tuple[int, ...]:
        try:
            signature: tuple[int, ...] = _get_sidecar_fields(stat_with_change_time(path))
        except OSError:
            signature = ()
        self[path] = signature
        return signature

    def compute_hash(self, paths: list[str]) -> int:
        """Return a 64-bit hash of the signatures of `paths`. It is negative, unlike the mtime that format 2 stored."""
        return hash(tuple(map(self.__getitem__, paths))) | -(1 << 63)


def format_stat_signature(stat_result: os.stat_result) -> str:
    """Return the stat signature as text, as the `file_state` column of a linked table's links stores it."""
    return " ".join(map(str, _get_signature_fields(stat_result)))


def read_stat_signature(path: str) -> FileSignature | None:
    """Return the stat signature of `path`, or None if `os.stat` fails."""
    try:
        return make_stat_signature(stat_with_change_time(path))
    except OSError, ValueError:  # ValueError is raised for a NUL in a path from an untrusted database.
        return None
