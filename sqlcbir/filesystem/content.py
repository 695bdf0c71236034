"""Reads an image file and computes its content hash."""

import hashlib
import mmap
import os
from collections.abc import Callable
from typing import BinaryIO, Literal, NamedTuple

from sqlcbir.imaging.limits import MAX_FILE_BYTES

_HASH_BYTES = 16
_BLOCK_BYTES = 1 << 20


class FileFailure(NamedTuple):
    """The reason why a file could not be decoded. `error` is a sentence that contains no path."""

    kind: Literal["unreadable", "refused", "unsupported", "crashed", "hung"]
    error: str
    image_type: str | None = None


def make_read_failure(error: OSError) -> FileFailure:
    """Return the failure for a file whose read raised `error`."""
    return FileFailure("unreadable", f"It cannot be read: {error.strerror or type(error).__name__}.")


def read_content(path: str) -> bytes | FileFailure:
    """Return the bytes of the file at `path`, or a failure if it is unreadable or exceeds `MAX_FILE_BYTES`."""
    try:
        with open(path, "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
                return FileFailure("refused", f"The file is over {MAX_FILE_BYTES >> 30} GiB. Export a smaller one.")
            return file.readall()
    except OSError as error:
        return make_read_failure(error)


def map_content(path: str) -> mmap.mmap | bytes | FileFailure:
    """Like `read_content`, but read only the pages that are accessed.

    Call it only in a worker process: an access after the file was truncated or disconnected raises SIGBUS.
    """
    try:
        with open(path, "rb", buffering=0) as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError, ValueError:  # Some FUSE file systems cannot map a file, and none maps an empty one.
        return read_content(path)


def compute_content_hash(content: bytes) -> bytes:
    """Return the first 16 bytes of the SHA-256 digest of `content`."""
    return hashlib.sha256(content).digest()[:_HASH_BYTES]


def compute_stream_hash(file: BinaryIO, on_progress: Callable[[], None] = lambda: None) -> bytes:
    """Return `compute_content_hash` of the rest of `file`, in constant memory. `on_progress` follows each block."""
    digest = hashlib.sha256()
    while block := file.read(_BLOCK_BYTES):
        digest.update(block)
        on_progress()
    return digest.digest()[:_HASH_BYTES]


def compute_file_hash(path: str) -> bytes | None:
    """Return `compute_content_hash` of the file at `path`, in constant memory, or None if it cannot be read."""
    try:
        with open(path, "rb") as file:
            return compute_stream_hash(file)
    except OSError:
        return None
