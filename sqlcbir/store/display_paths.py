"""Maps stored paths to the paths that users see.

A local path, which the command line prints, opens from the working directory. A display path, which pages and published
copies show, omits the leading directories.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from string import ascii_uppercase
from typing import Any

from sqlcbir.filesystem.paths import find_common_stored_directory, to_local_path
from sqlcbir.store.database import Database
from sqlcbir.store.queries import load_query
from sqlcbir.store.schema import fetch_compatible_rows

_MAX_EXTERNAL_ROOTS = 500
_MAX_CODE_POINT = "\U0010ffff"
# The prefixes of stored paths that lie outside the database's directory.
_EXTERNAL_PREFIXES = ("../", "/", *(f"{drive}:/" for drive in ascii_uppercase))
_EXTERNAL_PREFIX_PATTERN = re.compile(f"({'|'.join(map(re.escape, _EXTERNAL_PREFIXES))})*")
# An external root is never named after a user, as /home/ann or /media/ann would be.
_USER_DIRECTORY_PATTERN = re.compile(r"/(home|Users|media)/([^/]+/)?$")


@dataclass(frozen=True)
class DisplayPathMapper:
    """Converts between stored paths and display paths. A stored directory is "" or ends in "/"."""

    root: str
    """The deepest directory that contains every image. Display paths omit it."""
    external_roots: dict[str, str]
    """For images in unrelated directory trees: the top-level display name of each tree, and its stored directory."""

    def to_display_path(self, path: str) -> str:
        """Return the display path of the stored `path`."""
        for name, directory in self.external_roots.items():
            if path.startswith(directory):
                return f"{name}/{path.removeprefix(directory)}"
        return _EXTERNAL_PREFIX_PATTERN.sub("", path.removeprefix(self.root), count=1)

    def to_stored_directory(self, display_directory: str) -> str:
        """Return the stored directory of `display_directory`, which has no trailing "/"."""
        name, _, rest = f"{display_directory}/".partition("/")
        return self.external_roots.get(name, f"{self.root}{name}/") + rest


def read_display_path_mapper(database: Database) -> DisplayPathMapper:
    """Build the mapper for the paths that are currently stored in `database`."""
    root = _find_common_directory(database, "") or ""
    external_roots: dict[str, str] = {}
    if _EXTERNAL_PREFIX_PATTERN.fullmatch(root):
        prefixes = [root] if root else [prefix for prefix in _EXTERNAL_PREFIXES if has_images_in(database, prefix)]
        for external_root in islice(_iter_external_roots(database, prefixes), _MAX_EXTERNAL_ROOTS):
            name = (
                match[1] if (match := _USER_DIRECTORY_PATTERN.search(external_root)) else external_root.split("/")[-2]
            )
            names = (name if number == 1 else f"{name} ({number})" for number in count(1))
            external_roots[
                next(
                    candidate
                    for candidate in names
                    if not (candidate in external_roots or has_images_in(database, f"{candidate}/"))
                )
            ] = external_root
    return DisplayPathMapper(root, external_roots)


def read_local_paths(database: Database, image_ids: Sequence[int]) -> dict[int, str]:
    """Map each of `image_ids` that is a file to a path that opens from the working directory."""
    rows = database.fetch_rows(load_query("images", "select_file_paths"), (json.dumps(image_ids),))
    return {image_id: to_local_path(path, database.directory) for image_id, path in rows}


def localize_match_paths[Result](database: Database, matches: Sequence[Result]) -> list[Result]:
    """Return `matches` with paths that open from the working directory, for each one that has a file."""
    results: list[Any] = list(matches)
    image_ids = [match.id for match in results]
    frame_rows = fetch_compatible_rows(database, load_query("images", "select_frame_fields"), (json.dumps(image_ids),))
    file_ids = read_local_paths(database, image_ids).keys() | {image_id for image_id, _, _ in frame_rows}
    stored_paths: dict[int, str] = dict(
        database.fetch_rows(load_query("images", "select_paths"), (json.dumps(image_ids),))
    )
    file_flags = [
        match.id in file_ids or (match.table and match.path != stored_paths.get(match.id)) for match in results
    ]

    def localize_paths(match: Any) -> Any:
        # Use the paths in the match, because an ingest may have changed the stored path since.
        paths = {name: path for name in ("path", "video") if (path := getattr(match, name, None))}
        return replace(match, **{name: to_local_path(path, database.directory) for name, path in paths.items()})

    return [localize_paths(match) if is_file else match for match, is_file in zip(results, file_flags, strict=True)]


def get_directory_bounds(directory: str) -> dict[str, str]:
    """Return the SQL parameters `folder` and `folder_end`, which bound the stored paths below `directory`."""
    return {"folder": directory, "folder_end": directory[:-1] + chr(ord("/") + 1) if directory else _MAX_CODE_POINT}


def has_images_in(database: Database, directory: str) -> bool:
    """Return True if any stored path is below the stored `directory`."""
    return _find_common_directory(database, directory) is not None


def _find_common_directory(database: Database, directory: str) -> str | None:
    """Return the deepest directory that contains all images below `directory`, or None if there are none."""
    first_path, last_path = database.fetch_rows(
        load_query("datasette", "select_first_and_last_path"), get_directory_bounds(directory)
    )[0]
    return None if first_path is None else find_common_stored_directory(first_path, last_path)


def _iter_external_roots(database: Database, prefixes: list[str]) -> Iterator[str]:
    """For each named directory below `prefixes`, yield the deepest directory that contains all of its images."""
    for prefix in prefixes:
        for subdirectory in _iter_subdirectories(database, prefix):
            if _EXTERNAL_PREFIX_PATTERN.fullmatch(subdirectory):
                yield from _iter_external_roots(database, [subdirectory])
            else:
                external_root = _find_common_directory(database, subdirectory) or subdirectory
                if _USER_DIRECTORY_PATTERN.search(external_root):
                    yield from _iter_external_roots(database, [external_root])
                if not _USER_DIRECTORY_PATTERN.search(external_root) or database.fetch_value(
                    load_query("datasette", "select_direct_child_path"), get_directory_bounds(external_root)
                ):
                    yield external_root


def _iter_subdirectories(database: Database, directory: str) -> Iterator[str]:
    """Yield the subdirectories of `directory`, with one seek in the path index for each."""
    bounds = get_directory_bounds(directory) | {"after": directory}
    while (path := database.fetch_value(load_query("datasette", "select_next_subdirectory_path"), bounds)) is not None:
        subdirectory = directory + path[len(directory) :].partition("/")[0] + "/"
        yield subdirectory
        bounds["after"] = get_directory_bounds(subdirectory)["folder_end"]
