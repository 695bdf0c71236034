"""Converts between file system paths and stored paths: valid UTF-8, relative to the database's directory, with "/".

A byte that is not UTF-8 is stored as U+FFFD and two hex digits, so b"caf\\xe9.jpg" is "caf\\ufffdE9.jpg". A literal
U+FFFD is stored as its three bytes in the same way, so the encoding is injective.
"""

import os
import re
import reprlib
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import takewhile

from sqlcbir.errors import OptionError

StrPath = str | os.PathLike[str]

TRASH_DIRECTORY_NAME = ".sqlcbir-trash"

_CHARACTER_TO_ESCAPE = re.compile("[\ufffd\udc80-\udcff]")
_ESCAPED_BYTE = re.compile("\ufffd([89A-F][0-9A-F])".encode())


def parse_paths(values: Iterable[object], description: str, hint: str = "") -> list[str]:
    """Return `values` as strings. Raise `OptionError`, with the expected `description`, unless each can be a path."""
    paths = []
    for value in values:
        path = os.fspath(value) if isinstance(value, os.PathLike) else value
        if not isinstance(path, str) or not path or "\0" in path:
            raise OptionError(f"Expected {description}, got {reprlib.repr(value)}. {hint}".rstrip())
        paths.append(path)
    return paths


def expand_user_path(path: StrPath) -> str:
    """Return `path` with a leading "~" expanded, unless a file has that literal path."""
    return os.fspath(path) if os.path.lexists(path) else os.path.expanduser(path)


def escape_file_name(file_name: str) -> str:
    """Return the file system name `file_name` as valid text, with its undecodable bytes escaped."""
    if file_name.isascii():
        return file_name
    return _CHARACTER_TO_ESCAPE.sub(_escape_character, os.fsencode(file_name).decode(errors="surrogateescape"))


def unescape_file_name(text: str) -> str:
    """Return the file system name that `escape_file_name` encoded as `text`."""
    if text.isascii():
        return text
    return os.fsdecode(_ESCAPED_BYTE.sub(lambda match: bytes([int(match[1], 16)]), text.encode()))


def normalize_path(path: str) -> str:
    """Return `path` in NFC with forward slashes. macOS stores names decomposed (NFD), but typed text is composed."""
    return unicodedata.normalize("NFC", path.replace(os.sep, "/"))


def casefold_path(path: str) -> str:
    """Return the path or name `path` in a form that is equal for all its case and Unicode normalization variants."""
    return normalize_path(path).casefold()


def get_base_directory(database_file: StrPath | None) -> str:
    """Return the real path of the directory to which stored paths are relative. None is an in-memory database."""
    return os.path.realpath(os.path.dirname(database_file) if database_file else os.curdir)


def to_stored_path(path: StrPath, base_directory: StrPath) -> str:
    """Return the stored path of `path` for a database in `base_directory`. Symbolic links are resolved."""
    return encode_stored_path(os.path.realpath(path), os.path.realpath(base_directory))


def encode_stored_path(path: str, base_directory: str) -> str:
    """Return the stored path of `path` without file system access. Both arguments must be absolute."""
    with suppress(ValueError):  # There is no relative path to another Windows drive or network share.
        path = os.path.relpath(path, base_directory)
    return escape_file_name(path).replace(os.sep, "/")


def resolve_parent_links(path: StrPath) -> str:
    """Return the absolute `path` with symbolic links resolved, except for a link in its last component."""
    directory, name = os.path.split(path)
    return (
        os.path.normpath(os.path.join(os.path.realpath(directory), name))
        if os.path.islink(path)
        else os.path.realpath(path)
    )


def get_stored_prefix(directory: str, base_directory: str) -> str:
    """Return the prefix of the stored paths of the files directly in `directory`."""
    stored_path = to_stored_path(directory, base_directory)
    return "" if stored_path == "." else stored_path.removesuffix("/") + "/"


def get_subtree_prefix(directory: str, base_directory: str) -> str | None:
    """Return the prefix of all stored paths below `directory`, or None if they have no common prefix."""
    return None if is_within_directory(base_directory, directory) else get_stored_prefix(directory, base_directory)


def get_prefix_bounds(prefix: str | None) -> tuple[str, str | bytes]:
    """Return the bounds between which the stored paths that start with `prefix` sort.

    `prefix` ends in "/". None selects all paths.
    """
    # In SQLite every text sorts before a blob.
    return (prefix, prefix[:-1] + chr(ord("/") + 1)) if prefix else ("", b"")


def to_absolute_path(stored_path: str, base_directory: StrPath) -> str:
    """Return the absolute form of `stored_path`. `base_directory` is a result of `get_base_directory`."""
    return os.path.normpath(os.path.join(base_directory, unescape_file_name(stored_path)))


def to_local_path(stored_path: str, base_directory: StrPath) -> str:
    """Return `stored_path` as `format_local_path` spells it."""
    return format_local_path(to_absolute_path(stored_path, base_directory))


def format_local_path(path: str) -> str:
    """Return the absolute `path` relative to the working directory if it is within it, and otherwise unchanged."""
    return escape_leading_symbol(path.removeprefix(os.path.join(os.getcwd(), "")))


def escape_leading_symbol(path: str) -> str:
    """Prefix `path` with "./" if a command could parse it as an option, or a spreadsheet as a formula."""
    return os.path.join(os.curdir, path) if path.startswith(("-", "=", "+", "@")) else path


def is_within_directory(path: str, directory: str) -> bool:
    """Return True if `path` is `directory` or is below it. The comparison is lexical."""
    return os.path.join(path, "").startswith(os.path.join(directory, ""))


def iterate_ancestors(path: str) -> Iterator[str]:
    """Yield the normalized absolute `path`, and then each of its ancestors up to the root."""
    yield path
    while os.path.basename(path):
        yield (path := os.path.dirname(path))


def find_common_stored_directory(first_path: str, last_path: str) -> str:
    """Return the deepest common directory of two stored paths, which also contains all paths that sort between them.

    The result is "" or ends in "/".
    """
    pairs = zip(first_path.split("/")[:-1], last_path.split("/")[:-1], strict=False)
    return "".join(f"{name}/" for name, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _escape_character(match: re.Match[str]) -> str:
    return "".join(f"\ufffd{byte:02X}" for byte in match[0].encode(errors="surrogateescape"))
