"""Reads the extended attributes that a user may have set on a file, such as tags, comments and ratings."""

import errno
import re
import struct
import sys

from sqlcbir.dedup.retention.alternate_streams import list_stream_names
from sqlcbir.filesystem.content import compute_stream_hash

if sys.platform == "darwin":
    from xattr import getxattr, listxattr
elif sys.platform == "linux":
    from os import getxattr, listxattr

# Attributes that the system or a synchronization client maintains. Samba and rsync add a prefix or a suffix.
_SYSTEM_ATTRIBUTE = re.compile(
    r"""(security|system|trusted|btrfs)\..*
    | (user\.)?(DosStream\.)?(
        DOSATTRIB | SAMBA_PAI | Zone\.Identifier | com\.dropbox\.\w+
        | com\.apple\.(quarantine|provenance|macl|lastuseddate\#PS|decmpfs)
    )(:\$DATA)?""",
    re.VERBOSE,
)
# In an AppleDouble file, an attribute's entry ends with the length of its name, the name and a NUL.
_APPLE_DOUBLE_NAME = re.compile(rb"\0[\x02-\x80]([A-Za-z][\w.:#-]+)\0")
_MAX_APPLE_DOUBLE_BYTES = 1 << 20
_APPLE_DOUBLE_MAGIC, _RESOURCE_FORK_ENTRY, _FINDER_INFO_ENTRY = b"\0\5\x16\7", 2, 9
_FINDER_LABEL_MASK = 0x0E
_BLANK_RESOURCE_FORK = re.compile(rb".{16}This resource fork intentionally left blank.{227}", re.DOTALL)
_IS_WINDOWS = sys.platform == "win32"

type Attributes = frozenset[tuple[str, bytes]]


def read_user_attributes(path: str) -> Attributes:
    """Return the (name, value) pairs of the file's attributes, except system ones. Raises `OSError` on failure.

    On Windows they are its alternate data streams. Those may be large, so their values are hashes.
    """
    if _IS_WINDOWS:
        names = [name for name in list_stream_names(path) if not _SYSTEM_ATTRIBUTE.fullmatch(name)]
        return frozenset((name, _hash_stream(f"{path}:{name}")) for name in names)
    if sys.platform not in ("darwin", "linux"):
        return frozenset()
    try:
        names = listxattr(path)
    except OSError as error:
        if error.errno in (errno.ENOTSUP, errno.ENOSYS):
            return frozenset()
        raise
    return frozenset((name, getxattr(path, name)) for name in names if not _SYSTEM_ATTRIBUTE.fullmatch(name))


def has_apple_double_attributes(path: str) -> bool:
    """Return True if the AppleDouble file `path` has user attributes, a colour label, or anything unknown.

    On a file system without extended attributes, macOS stores those of the file NAME in the file "._NAME".
    """
    with open(path, "rb") as file:
        content = file.read(_MAX_APPLE_DOUBLE_BYTES)
    table_end = 26 + 12 * int.from_bytes(content[24:26])
    if not content.startswith(_APPLE_DOUBLE_MAGIC) or table_end > len(content):
        return bool(content)
    for entry_id, offset, size in struct.iter_unpack(">3I", content[26:table_end]):
        if entry_id == _FINDER_INFO_ENTRY:
            if int.from_bytes(content[offset + 8 : offset + 10]) & _FINDER_LABEL_MASK:
                return True
        elif size and not (
            entry_id == _RESOURCE_FORK_ENTRY and _BLANK_RESOURCE_FORK.fullmatch(content, offset, offset + size)
        ):
            return True
    names = _APPLE_DOUBLE_NAME.findall(content.partition(b"ATTR")[2])
    return not all(_SYSTEM_ATTRIBUTE.fullmatch(name.decode()) for name in names)


def _hash_stream(stream_path: str) -> bytes:
    with open(stream_path, "rb") as stream:
        return compute_stream_hash(stream)
