"""The base class of rankers. A ranker implements one search method."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from pkgutil import resolve_name
from typing import Any

from sqlcbir.arrays import Int64Array
from sqlcbir.models.loader import ModelLoader
from sqlcbir.models.registry import ModelChannel
from sqlcbir.search.feature_index import FeatureIndex
from sqlcbir.search.filter import make_image_filter
from sqlcbir.search.grouping import make_image_grouping
from sqlcbir.search.query.request import SearchRequest
from sqlcbir.search.result_cache import ResultCache
from sqlcbir.store.chunks import validate_feature_rows
from sqlcbir.store.database import Database
from sqlcbir.store.images import read_feature_rows

# "id", "score", the method's `columns` and, with `explain`, "channels". Each has one value per match, in rank order.
type ResultColumns = dict[str, Any]
_resolve_class = cache(resolve_name)


class Ranker(ABC):
    """Ranks images for one request. It is created and used within one snapshot, and `rank` may be called repeatedly."""

    def __init__(self, database: Database, index: FeatureIndex, request: SearchRequest, models: ModelLoader) -> None:
        self.database, self.index, self.request, self.models = database, index, request, models
        cache = ResultCache(database)
        self.image_filter = make_image_filter(database, request, cache)
        self.grouping = make_image_grouping(database, request, cache)
        self.model_channels: Sequence[ModelChannel] = ()
        """The model channels to compute for an example that is not a stored image."""
        self.left_out: dict[str, int] = {}
        """For each channel, the number of images that the last ranking excluded because they do not have it."""
        self.prepare()

    def prepare(self) -> None:  # noqa: B027 - overriding it is optional.
        """Validate the method's options, and load the data that every call of `rank` uses."""

    @abstractmethod
    def rank(
        self, positive_examples: list[bytes], negative_examples: list[bytes], result_slice: slice
    ) -> ResultColumns:
        """Return `result_slice` of the ranking of the images that pass the filter and reach `min_score`.

        `positive_examples` and `negative_examples` are features blobs. If `self.grouping` is set, the ranking has only
        the first image of each group.
        """

    def read_features(self, ids: Int64Array) -> list[bytes]:
        """Return the features blobs of the stored images `ids`, in that order."""
        sorted_ids, blobs = validate_feature_rows(read_feature_rows(self.database, ids.tolist()))
        return [blobs[index] for index in sorted_ids.searchsorted(ids)]


def make_ranker(database: Database, index: FeatureIndex, request: SearchRequest, models: ModelLoader) -> Ranker:
    """Import and instantiate the ranker of `request.method`."""
    ranker: Ranker = _resolve_class(request.method.ranker)(database, index, request, models)
    return ranker
