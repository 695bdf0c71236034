"""The signature that distinguishes a directory from its copies, and from other directories that had its path."""

import ctypes
import os
import struct
import sys
from typing import NamedTuple

# From statx(2): the mask bit, the size of `struct statx`, and the offset of its `stx_btime`.
_AT_FDCWD, _STATX_BTIME, _STATX_SIZE, _BIRTH_TIME_OFFSET = -100, 0x800, 256, 80


class DirectorySignature(NamedTuple):
    """An inode number can be guessed, and is reused. A birth time in nanoseconds is neither."""

    inode: int
    birth_time_ns: int  # 0 if the file system has none.

    def __str__(self) -> str:
        return f"{self.inode}:{self.birth_time_ns}"


def read_directory_signature(path: str) -> DirectorySignature | None:
    """Return the signature of the directory `path`, or None if there is no such directory."""
    try:
        if not os.path.isdir(path):
            return None
        stat_result = os.stat(path)
    except OSError:
        return None
    if sys.platform == "linux":
        return DirectorySignature(stat_result.st_ino, _read_linux_birth_time(path))
    return DirectorySignature(stat_result.st_ino, round(getattr(stat_result, "st_birthtime", 0) * 1e9))


def _read_linux_birth_time(path: str) -> int:
    """Return the birth time of `path` in nanoseconds, or 0. `os.stat` does not report it on Linux."""
    statx, buffer = getattr(ctypes.CDLL(None), "statx", None), ctypes.create_string_buffer(_STATX_SIZE)
    if statx is None or statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME, buffer):
        return 0
    (result_mask,) = struct.unpack_from("I", buffer)
    seconds, nanoseconds = struct.unpack_from("qI", buffer, _BIRTH_TIME_OFFSET)
    return int(seconds * 10**9 + nanoseconds) if result_mask & _STATX_BTIME else 0
