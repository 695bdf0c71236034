"""Assigns images to the groups of `group_by`, or by default to their videos. A search returns one of each."""

import numpy as np

from sqlcbir.arrays import IndexArray, Int32Array, Int64Array
from sqlcbir.search.query.request import SearchRequest
from sqlcbir.search.result_cache import CacheEntry, ResultCache
from sqlcbir.store.database import Database, SqlParams
from sqlcbir.store.images import select_groups
from sqlcbir.store.queries import load_query


class GroupAssignment:
    """The group codes of some images. Codes run from 1 to `max_code`, and 0 means that an image is alone in its group.

    `member_ids` has the members of each group in turn, and `group_sizes` their counts.
    """

    def __init__(self, member_ids: Int64Array, group_sizes: list[int], image_count: int) -> None:
        order = member_ids.argsort()
        self.max_code = len(group_sizes)
        self.group_count = self.max_code + image_count - len(member_ids)
        """The number of groups among the `image_count` images, including those of one image."""
        self._ids = member_ids[order]
        self._codes = np.arange(1, self.max_code + 1, dtype=np.int32).repeat(group_sizes)[order]
        self._codes_by_chunk: dict[int, Int32Array] = {}

    def get_codes(self, ids: Int64Array) -> Int32Array:
        """Return the group code of each of `ids`."""
        if not self.max_code:
            return np.zeros(len(ids), np.int32)
        indices = self._ids.searchsorted(ids).clip(max=len(self._ids) - 1)
        return np.where(self._ids[indices] == ids, self._codes[indices], np.int32(0))

    def get_chunk_codes(self, chunk_ids: Int64Array) -> Int32Array:
        """Return `get_codes(chunk_ids)`, cached. `chunk_ids` are all the ids of a feature chunk."""
        if (first_id := chunk_ids.item(0)) not in self._codes_by_chunk:
            self._codes_by_chunk[first_id] = self.get_codes(chunk_ids)
        return self._codes_by_chunk[first_id]

    def find_first_members(self, ids: Int64Array) -> IndexArray:
        """Return the ascending indices of the first of `ids` in each group."""
        codes = self.get_codes(ids)
        is_first = codes == 0
        is_first[np.unique(codes, return_index=True)[1]] = True
        return np.flatnonzero(is_first)


class ImageGrouping:
    """Groups the rows of `table_sql` by the value of `expression`, with `params`. A NULL value is in no group."""

    def __init__(
        self, database: Database, cache: ResultCache, expression: str, params: SqlParams, table_sql: str
    ) -> None:
        self._database, self._query = database, (expression, params, table_sql)
        self._entry: CacheEntry[GroupAssignment] = cache.get_entry(("groups", table_sql), expression, params)

    @property
    def is_evaluated(self) -> bool:
        """Whether `get_assignment` needs no query."""
        return self._entry.value is not None

    def get_assignment(self, ids: Int64Array | None = None) -> GroupAssignment:
        """Return an assignment that covers at least `ids`, or all images if it is None. The latter is cached."""
        if self._entry.value is None:
            if ids is not None:
                return GroupAssignment(*select_groups(self._database, *self._query, ids), len(ids))
            image_count = self._database.fetch_value(load_query("store", "count_images"))
            self._entry.value = GroupAssignment(*select_groups(self._database, *self._query), image_count)
        return self._entry.value


def make_image_grouping(database: Database, request: SearchRequest, cache: ResultCache) -> ImageGrouping | None:
    """Return the grouping of `request`, which `bind_to_tables` has updated, or None if it has none."""
    if request.group_expression:
        return ImageGrouping(database, cache, request.group_expression, request.named_params, "cbir_images")
    if request.groups_by_video:
        return ImageGrouping(database, cache, "video_group", (), load_query("images", "video_groups_subquery"))
    return None
