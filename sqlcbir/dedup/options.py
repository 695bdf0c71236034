"""The validated options of `duplicates`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypedDict

import numpy as np

from sqlcbir.arrays import Int64Array
from sqlcbir.errors import OptionError
from sqlcbir.filesystem.globs import PreferenceGlob, parse_globs
from sqlcbir.filesystem.paths import StrPath
from sqlcbir.matching.match_kind import MatchKind, parse_match_kind
from sqlcbir.search.filter import select_matching_ids
from sqlcbir.store.database import Database, SqlParams
from sqlcbir.store.linked_tables.records import find_stale_ids
from sqlcbir.store.queries import load_query
from sqlcbir.store.schema import fetch_compatible_rows, require_collection
from sqlcbir.store.trash import read_trashed_ids
from sqlcbir.store.videos import read_frame_ids
from sqlcbir.validation import parse_number


class DuplicateFilters(TypedDict, total=False):
    """The keywords of `Collection.duplicates` that select the images and the keepers, before validation."""

    kind: str
    where: str | None
    among: str | None
    table: str | None
    params: SqlParams | None
    prefer: str | Iterable[str]


@dataclass(frozen=True)
class DuplicateOptions:
    """The options of one `duplicates` run. A set of image ids is None if it is unrestricted."""

    kind: MatchKind = "copy"
    min_score: float = 0
    scope: frozenset[int] | None = None  # The images that are grouped.
    where: frozenset[int] | None = None  # Narrows the output, and has no effect on the keepers.
    among: frozenset[int] | None = None  # The images that may be keepers.
    preferences: Sequence[PreferenceGlob] = ()
    # The first frame of each video that is grouped. It stands for its video, also in `where` and `among`.
    video_ids: frozenset[int] = frozenset()
    uses_cache: bool = False  # Whether `cbir_comparisons` is read, and written if possible.

    def include_videos(self) -> DuplicateOptions:
        """Return these options with `video_ids` in scope."""
        return self if self.scope is None else replace(self, scope=self.scope | self.video_ids)

    @property
    def scope_array(self) -> Int64Array | None:
        return None if self.scope is None else np.fromiter(self.scope, np.int64)

    def is_in_scope(self, image_id: int) -> bool:
        return self.scope is None or image_id in self.scope

    def passes_where(self, image_id: int) -> bool:
        return self.is_in_scope(image_id) and (self.where is None or image_id in self.where)

    def passes_among(self, image_id: int) -> bool:
        return self.is_in_scope(image_id) and (self.among is None or image_id in self.among)

    def is_group_selected(self, image_ids: Sequence[int]) -> bool:
        """Return True if one of `image_ids` passes `where`, and another passes `among`."""
        where_ids, among_ids = set(filter(self.passes_where, image_ids)), set(filter(self.passes_among, image_ids))
        return bool(where_ids and among_ids) and len(where_ids | among_ids) > 1

    def get_preference_rank(self, stored_path: str) -> int:
        """Return the index of the first glob that matches `stored_path`, or the number of globs if none does."""
        indexes = (index for index, preference in enumerate(self.preferences) if preference.matches(stored_path))
        return next(indexes, len(self.preferences))


def parse_duplicate_options(
    database: Database,
    *,
    kind: str = "copy",
    min_score: float | None = None,
    where: str | None = None,
    among: str | None = None,
    params: SqlParams | None = None,
    prefer: StrPath | Iterable[StrPath] = (),
    table: str | None = None,
    visible: str | None = None,
    cache: bool = True,
) -> DuplicateOptions:
    """Validate the arguments of `Collection.duplicates`. `visible` is an SQL condition that limits the scope."""
    require_collection(database)

    def select_ids(condition: str | None) -> frozenset[int] | None:
        ids = select_matching_ids(database, table, condition, params) if condition else None
        return None if ids is None else frozenset(ids.tolist())

    trashed_ids = read_trashed_ids(database)
    first_frame_ids = [
        row[0] for row in fetch_compatible_rows(database, load_query("video_dedup", "select_first_frame_ids"))
    ]
    unavailable_ids = trashed_ids.union(find_stale_ids(database).tolist(), read_frame_ids(database))
    scope = select_matching_ids(database, table, visible or ("1" if unavailable_ids else None), ())
    return DuplicateOptions(
        parse_match_kind(kind),
        0 if min_score is None else parse_number(min_score, "the minimum score", 0, 1),
        None if scope is None else frozenset(scope.tolist()) - unavailable_ids,
        select_ids(where),
        select_ids(among),
        _parse_preferences(database, parse_globs(() if prefer is None else prefer, "to prefer")),
        frozenset(() if scope is None else np.intersect1d(scope, first_frame_ids).astype(np.int64).tolist())
        - trashed_ids,
        uses_cache=cache,
    )


def _parse_preferences(database: Database, patterns: list[str]) -> list[PreferenceGlob]:
    preferences = []
    for pattern in patterns:
        preferences.append(preference := PreferenceGlob(pattern, database.directory))
        # Otherwise a typo in the glob could mark the files that it should protect as spare.
        rows = [
            *database.fetch_rows(load_query("dedup", "select_paths")),
            *fetch_compatible_rows(database, load_query("videos", "select_video_paths")),
        ]
        if not any(preference.matches(row[-1]) for row in rows):
            raise OptionError(f"No stored path matches {pattern!r}, so nothing can be preferred. Check its spelling.")
    return preferences
