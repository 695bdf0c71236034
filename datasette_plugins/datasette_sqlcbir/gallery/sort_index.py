"""In-memory indexes of all images in the gallery's sort orders. No SQLite index provides natural sort order."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from datasette_sqlcbir.database import DatabaseCache, get_trash_conditions
from datasette_sqlcbir.gallery.video_groups import VideoGroups, read_video_groups
from sqlcbir.arrays import BoolArray, Int64Array
from sqlcbir.store.database import Database
from sqlcbir.store.display_paths import DisplayPathMapper, read_display_path_mapper
from sqlcbir.store.queries import load_query

_ACCENTS = re.compile("[\u0300-\u036f]")
_NUMBER = re.compile("([0-9]+)")


def normalize_text(text: str) -> str:
    """Return `text` case-folded and in Unicode form NFKD."""
    return unicodedata.normalize("NFKD", text).casefold()


def make_natural_sort_key(path: str) -> tuple[str, str]:
    """Return a key that sorts "img2" before "IMG10", ignores accents, and keeps a directory's contents together."""
    normalized = path.lower() if path.isascii() else _ACCENTS.sub("", normalize_text(path))
    parts = _NUMBER.split(normalized.replace("/", "\0"))
    parts[1::2] = [number.zfill(20) for number in parts[1::2]]
    # Sort a name before the names that extend it: "a.jpg" before "a copy.jpg".
    return "".join(parts).replace(".", "\1"), path


@dataclass(frozen=True)
class SortIndex:
    """The ids of all images that are not trashed, in both sort orders, and their directories."""

    ids_by_path: Int64Array
    ids_newest_first: Int64Array
    path_mapper: DisplayPathMapper
    parents: list[str]
    """The stored paths of the directories that directly contain images, in natural sort order."""
    parent_indexes: Int64Array
    """For each image in `ids_by_path`, the index of its directory in `parents`."""
    video_groups: VideoGroups

    @cached_property
    def all_directories(self) -> dict[str, str]:
        """The display path of each directory, by stored path. Directories with older images come first."""
        min_ids = np.full(len(self.parents), np.iinfo(np.int64).max)
        np.minimum.at(min_ids, self.parent_indexes, self.ids_by_path)
        display_paths: dict[str, str] = {}
        for stored_path in (
            self.parents[index] for index in min_ids.argsort()[: len(np.unique(self.parent_indexes))].tolist()
        ):
            display_path = self.path_mapper.to_display_path(stored_path)
            while display_path and stored_path not in display_paths:
                display_paths[stored_path] = display_path[:-1]
                stored_path, display_path = get_parent_path(stored_path[:-1]), get_parent_path(display_path[:-1])
        # An old link may name an ancestor of all images, from when it was still part of the display paths.
        root = self.path_mapper.root
        while root:
            display_paths[root], root = "", get_parent_path(root[:-1])
        return display_paths

    def count_by_subdirectory(self, display_directory: str, mask: BoolArray) -> dict[str, int]:
        """Map the display path of each child of `display_directory` ("" is the root) to its number of selected images.

        `mask` selects images, and is aligned with `ids_by_path`.
        """
        counts = np.bincount(self.parent_indexes[mask], minlength=len(self.parents))
        prefix, subdirectory_counts = f"{display_directory}/" if display_directory else "", dict[str, int]()
        for index in np.flatnonzero(counts).tolist():
            display_path = self.path_mapper.to_display_path(self.parents[index])
            if display_path.startswith(prefix) and (name := display_path.removeprefix(prefix).partition("/")[0]):
                subdirectory_counts[prefix + name] = subdirectory_counts.get(prefix + name, 0) + counts.item(index)
        return {
            display_path: subdirectory_counts[display_path]
            for display_path in sorted(subdirectory_counts, key=make_natural_sort_key)
        }


def get_parent_path(path: str) -> str:
    """Return `path` up to and including its last slash, or "" if it has none."""
    return path[: path.rfind("/") + 1]


def _build_sort_index(database: Database) -> SortIndex:
    condition = " AND ".join(get_trash_conditions(database)) or "1"
    rows = database.fetch_rows(load_query("datasette", "select_sort_keys").format(condition=condition))
    ids = np.array([image_id for image_id, _, _ in rows], np.int64)
    paths, dates = [path for _, path, _ in rows], [date for _, _, date in rows]
    keys = [make_natural_sort_key(path) for path in paths]
    path_order = sorted(range(len(rows)), key=keys.__getitem__)
    date_order = sorted(range(len(rows)), key=dates.__getitem__)
    parents: dict[str, int] = {}
    parent_indexes = [parents.setdefault(get_parent_path(paths[index]), len(parents)) for index in path_order]
    return SortIndex(
        ids[path_order],
        ids[date_order[::-1]],
        read_display_path_mapper(database),
        list(parents),
        np.array(parent_indexes, np.int64),
        read_video_groups(database),
    )


read_sort_index = DatabaseCache(_build_sort_index).read
