"""The stored features of a whole collection under one set of weights, for the jobs that compare many images."""

import numpy as np

from sqlcbir.arrays import Int64Array
from sqlcbir.models.loader import ModelLoader
from sqlcbir.search.feature_index import FeatureIndex
from sqlcbir.search.query.request import SearchRequest
from sqlcbir.search.rankers.blend import BlendRanker
from sqlcbir.search.stored_channels import find_ids_missing_channel, get_first_tag
from sqlcbir.store.database import Database
from sqlcbir.store.linked_tables.records import find_stale_ids
from sqlcbir.store.trash import read_trashed_ids
from sqlcbir.store.videos import read_frame_ids


def find_excluded_ids(database: Database, video_frames: bool) -> Int64Array:
    """Return the ids of the trashed images and stale records, and of the frames of videos unless `video_frames`."""
    excluded_ids = read_trashed_ids(database).union(() if video_frames else read_frame_ids(database))
    return np.concatenate([np.fromiter(excluded_ids, np.int64), find_stale_ids(database)])


class BlendFeatures:
    """The cached arrays that the `blend` similarity needs for the batch `request`. Construct it within a snapshot."""

    def __init__(self, database: Database, index: FeatureIndex, request: SearchRequest) -> None:
        ranker = BlendRanker(database, index, request, ModelLoader())
        self.weights, self.array_names = ranker.query.weights, ranker.array_names | {"channels"}
        self.chunks = index.load_chunks(database, self.array_names)
        self.stored_ids = np.concatenate([np.empty(0, np.int64), *(chunk["ids"] for chunk in self.chunks)])
        self._missing_ids = {
            channel.name: find_ids_missing_channel(self.chunks, channel, get_first_tag(self.chunks, channel))
            for channel in (ranker.query.channels if len(self.stored_ids) else ())
        }

    def select_comparable(self, ids: Int64Array) -> tuple[Int64Array, dict[str, int]]:
        """Return those of the sorted `ids` that have every weighted channel, and the count that lack each channel."""
        comparable_ids, left_out = np.intersect1d(ids, self.stored_ids, assume_unique=True), {}
        for name, missing_ids in self._missing_ids.items():
            left_out[name] = int(np.isin(missing_ids, ids).sum())
            comparable_ids = np.setdiff1d(comparable_ids, missing_ids, assume_unique=True)
        return comparable_ids, left_out
