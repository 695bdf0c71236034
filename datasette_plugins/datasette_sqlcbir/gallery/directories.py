"""Resolves the `folder` URL argument to a stored directory. Ingesting another directory changes all display paths."""

import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from datasette_sqlcbir.gallery.sort_index import make_natural_sort_key, normalize_text, read_sort_index
from datasette_sqlcbir.settings import read_settings
from datasette_sqlcbir.web.request_context import RequestContext
from sqlcbir.errors import OptionError
from sqlcbir.filesystem.paths import is_within_directory, to_absolute_path
from sqlcbir.store.database import Database
from sqlcbir.store.display_paths import has_images_in, read_display_path_mapper
from sqlcbir.store.images import select_ids_where

_MAX_SUGGESTIONS = 30


class GalleryDirectory(NamedTuple):
    """A directory's path as it is stored, and as the pages display it."""

    stored_path: str
    display_path: str

    @property
    def url_args(self) -> dict[str, str]:
        """The URL arguments that select this directory. `in` identifies it without revealing its stored path."""
        return {"folder": self.display_path, "in": _hash_path(self.stored_path)} if self.display_path else {}


def resolve_directory(
    context: RequestContext, database: Database, requested_path: str, path_hash: str
) -> GalleryDirectory:
    """Resolve `requested_path` (the `folder` argument) and `path_hash` (the `in` argument, or "").

    Raise OptionError if the path is ambiguous or matches no visible directory, since an empty result would mislead.
    """
    path_mapper = read_display_path_mapper(database)
    exact_match = GalleryDirectory(path_mapper.to_stored_directory(requested_path), requested_path)
    has_images = has_images_in(database, exact_match.stored_path) and (
        not context.visibility.hidden_conditions or exact_match in _list_visible_directories(context, database)
    )
    if has_images and path_hash in ("", _hash_path(exact_match.stored_path)):
        return exact_match
    directories, normalized_path = _list_visible_directories(context, database), _normalize_path(requested_path)
    # The path in the URL may have been edited without the hash, so its last component must still match.
    base_name = re.sub(r" \(\d+\)$", "", normalized_path.rpartition("/")[2])
    for directory in directories if path_hash else ():
        stored_name = _normalize_path(directory.stored_path).rpartition("/")[2]
        if _hash_path(directory.stored_path) == path_hash and stored_name.startswith(base_name):
            return directory
    if has_images:
        return exact_match
    if not normalized_path:
        return GalleryDirectory(path_mapper.root, "")
    matches = [directory for directory in directories if _normalize_path(directory.display_path) == normalized_path]
    matches = matches or [
        directory
        for directory, path in _iter_long_paths(context, database, directories)
        if f"/{_normalize_path(path)}".endswith(f"/{normalized_path}")
    ]
    if len(display_paths := list(dict.fromkeys(match.display_path for match in matches))) > 1:
        alternatives = " or ".join(map(repr, display_paths[:5]))
        raise OptionError(f"The directory {requested_path!r} could be {alternatives}. Choose one.")
    if matches:
        return matches[0]
    suggestions = " or ".join(map(repr, suggest_directories(context, database, base_name)[:3]))
    hint = f"Did you mean {suggestions}?" if suggestions else "The Directory field suggests those that have images."
    raise OptionError(f"There is no such directory in this database: {requested_path[:200]!r}. {hint}")


def _iter_long_paths(
    context: RequestContext, database: Database, directories: list[GalleryDirectory]
) -> Iterator[tuple[GalleryDirectory, str]]:
    """Yield each of `directories` with its stored path, and then with its full path if `originals` reveals that."""
    yield from ((directory, directory.stored_path) for directory in directories)
    if not (originals := read_settings(context.datasette).originals):
        return
    path_mapper = read_display_path_mapper(database)
    roots = [] if path_mapper.external_roots else [GalleryDirectory(path_mapper.root, "")]
    allowed_paths = [] if originals is True else list(map(os.path.realpath, originals))
    for directory in *directories, *roots:
        full_path = to_absolute_path(directory.stored_path, database.directory)
        is_allowed = originals is True or any(is_within_directory(full_path, path) for path in allowed_paths)
        # An ancestor of the database's directory need not contain the images.
        if is_allowed and (directory in roots or not directory.stored_path.endswith("../")):
            yield directory, full_path


def suggest_directories(context: RequestContext, database: Database, search_text: str) -> list[str]:
    """Return the visible display paths that contain `search_text`, shallowest first."""
    normalized_text = normalize_text(search_text.strip())
    display_paths = [
        directory.display_path
        for directory in _list_visible_directories(context, database)
        if directory.display_path and normalized_text in normalize_text(directory.display_path)
    ]
    return sorted(display_paths, key=lambda path: (path.count("/"), make_natural_sort_key(path)))[:_MAX_SUGGESTIONS]


def _list_visible_directories(context: RequestContext, database: Database) -> list[GalleryDirectory]:
    sort_index = read_sort_index(context.datasette_db, database)
    if context.visibility.hidden_conditions:
        is_visible = np.isin(
            sort_index.ids_by_path, select_ids_where(database, " AND ".join(context.visibility.visible_conditions), ())
        )
        sort_index = replace(
            sort_index,
            ids_by_path=sort_index.ids_by_path[is_visible],
            parent_indexes=sort_index.parent_indexes[is_visible],
        )
    return [
        GalleryDirectory(stored_path, display_path) for stored_path, display_path in sort_index.all_directories.items()
    ]


def _normalize_path(path: str) -> str:
    """Normalize case, Unicode form, separators and the whitespace around each component of `path`.

    Empty components, "." and a leading "~" are dropped, since the result may match the end of a longer path.
    """
    names = (name.strip() for name in normalize_text(path).replace("\\", "/").strip().removeprefix("~/").split("/"))
    return "/".join(name for name in names if name not in ("", "."))


def _hash_path(stored_path: str) -> str:
    return hashlib.sha256(stored_path.encode()).hexdigest()[:8]
