"""Reduces the frames of a video, and the still of a Live Photo, to one tile."""

from dataclasses import dataclass

import numpy as np

from sqlcbir.arrays import IndexArray, Int64Array
from sqlcbir.store.database import Database
from sqlcbir.store.queries import load_query
from sqlcbir.store.schema import fetch_compatible_rows


@dataclass(frozen=True)
class VideoGroups:
    """The images that share a tile, in parallel arrays that are sorted by id."""

    member_ids: Int64Array
    group_codes: Int64Array
    ranks: IndexArray
    """The member with the lowest rank represents its group."""

    def select_representatives(self, ids: Int64Array) -> Int64Array:
        """Return `ids` in their order, with only the lowest-ranked of those in each group."""
        if not len(self.member_ids):
            return ids
        member_indexes = self.member_ids.searchsorted(ids).clip(max=len(self.member_ids) - 1)
        positions = np.flatnonzero(self.member_ids[member_indexes] == ids)
        member_indexes = member_indexes[positions]
        order = self.ranks[member_indexes].argsort()
        first_indexes = np.unique(self.group_codes[member_indexes[order]], return_index=True)[1]
        return np.delete(ids, np.delete(positions[order], first_indexes))

    def get_member_ids(self, image_id: int) -> Int64Array:
        """Return the ids in the group of `image_id`, which is alone if it is neither a frame nor a video's still."""
        codes = self.group_codes[self.member_ids == image_id]
        return self.member_ids[self.group_codes == codes.item(0)] if len(codes) else np.array([image_id])


def read_video_groups(database: Database) -> VideoGroups:
    """Read the groups that a search uses by default."""
    groups_subquery = load_query("images", "video_groups_subquery")
    sql = load_query("datasette_videos", "select_group_members").format(groups_subquery=groups_subquery)
    ids, codes = np.array(fetch_compatible_rows(database, sql), np.int64).reshape(-1, 2).T
    order = ids.argsort()
    return VideoGroups(ids[order], codes[order], order)
