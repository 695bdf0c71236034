"""Leave-one-out evaluation of retrieval on a labeled collection."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sqlcbir.arrays import BoolArray, Float64Array
from sqlcbir.errors import OptionError
from sqlcbir.models.loader import ModelLoader
from sqlcbir.scoring.weights import parse_weights
from sqlcbir.search.blend_features import find_excluded_ids
from sqlcbir.search.feature_index import FeatureIndex
from sqlcbir.search.filter import bind_to_tables, select_matching_ids
from sqlcbir.search.labels import derive_directory_labels, read_expression_values, read_image_paths, strip_common_prefix
from sqlcbir.search.query.options import PARAMS, TABLE, WEIGHTS, WHERE, K
from sqlcbir.search.query.request import SearchRequest
from sqlcbir.search.rankers.base import make_ranker
from sqlcbir.search.stored_channels import read_channel
from sqlcbir.store.chunks import validate_feature_rows
from sqlcbir.store.database import Database
from sqlcbir.store.images import read_feature_rows
from sqlcbir.store.linked_tables.records import find_stale_ids
from sqlcbir.store.linked_tables.source import read_sources
from sqlcbir.store.schema import require_collection

RECALL_LEVELS = np.linspace(0.05, 1, 20)
_FULL_RANKING = slice(0, 2**62)


@dataclass(frozen=True)
class RetrievalMetrics:
    """Means over the queries of one label, or over all of them if `label` is None."""

    label: Any
    queries: int
    precision: float  # among the first k
    recall: float  # among the first k
    map: float  # mean average precision, over the full ranking
    precision_by_recall: tuple[float, ...]  # at recall 0.05, 0.10, … 1


def evaluate_retrieval(
    database: Database,
    index: FeatureIndex,
    request: SearchRequest,
    label: str | None,
    query_where: object,
    max_query_count: int,
    video_frames: bool = False,
) -> list[RetrievalMetrics]:
    """Return the metrics over all queries, followed by those of each label.

    `request` specifies the method, weights, k and the images that may be results. `label` is an SQL expression, or None
    to label images by directory. Up to `max_query_count` queries are sampled from the images that satisfy
    `query_where`. Trashed images are left out, as are the frames of videos unless `video_frames` is set.
    """
    with database.snapshot():
        require_collection(database)
        bind_to_tables(database, request, sources := read_sources(database))
        request.stale_ids.update(find_stale_ids(database, sources).tolist())
        labels: dict[int, Any] = (
            derive_directory_labels(read_image_paths(database, sources, request[TABLE])).labels
            if label is None
            else read_expression_values(database, sources, request[TABLE], label, "label")
        )
        for image_id in find_excluded_ids(database, video_frames).tolist():
            labels.pop(image_id, None)
        ranker = make_ranker(database, index, request, ModelLoader())
        for channel, weight in parse_weights(request[WEIGHTS]).optional:
            if weight:  # An image without the channel is neither a query nor a result.
                labels = {
                    image_id: labels[image_id]
                    for image_id in read_channel(database, channel).ids.tolist()
                    if image_id in labels
                }
        label_names = sorted(set(labels.values()), key=lambda name: (str(type(name)), name))
        class_indices = {name: class_index for class_index, name in enumerate(label_names)}
        ids = np.array(list(labels), np.int64)
        classes = np.array([class_indices[name] for name in labels.values()], np.int64)
        is_query, is_result = (
            np.isin(
                ids,
                ids
                if (matching_ids := select_matching_ids(database, request[TABLE], where, request[PARAMS])) is None
                else matching_ids,
            )
            for where in (query_where, request[WHERE])
        )
        # A query needs at least one relevant result other than itself.
        queries = np.flatnonzero(is_query & (np.bincount(classes, is_result)[classes] > is_result))
        if len(label_names) < 2 or not len(queries):
            raise OptionError(
                "Evaluating takes at least two labels, and a query whose label one of the other images has. "
                "Put each label's photos in their own directory, or give the label as an SQL expression."
            )
        if len(queries) > max_query_count:
            queries = np.sort(np.random.default_rng(0).choice(queries, max_query_count, replace=False))

        _, blobs = validate_feature_rows(read_feature_rows(database, ids[queries].tolist()))
        metrics = np.empty((len(queries), 3 + len(RECALL_LEVELS)))
        for row, (query, features) in enumerate(zip(queries, blobs, strict=True)):
            ranked_ids = np.asarray(ranker.rank([features], [], _FULL_RANKING)["id"])
            indices = np.minimum(ids.searchsorted(ranked_ids), len(ids) - 1)
            indices = indices[(ids[indices] == ranked_ids) & (indices != query)]  # Ignore unlabeled images.
            metrics[row] = compute_ranking_metrics(classes[indices] == classes[query], request[K])

    def average_metrics(name: object, rows: Float64Array) -> RetrievalMetrics:
        precision, recall, average_precision, *curve = rows.mean(axis=0).tolist()
        return RetrievalMetrics(name, len(rows), precision, recall, average_precision, tuple(curve))

    query_classes = classes[queries]
    display_names = label_names if label else strip_common_prefix(label_names)
    return [
        average_metrics(None, metrics),
        *(
            average_metrics(display_names[class_index], metrics[query_classes == class_index])
            for class_index in np.unique(query_classes)
        ),
    ]


def compute_ranking_metrics(relevant: BoolArray, k: int) -> list[float]:
    """Return precision at `k`, recall at `k`, average precision, and the precision at each of RECALL_LEVELS.

    `relevant` flags each result of one ranking, in rank order. At least one must be True.
    """
    relevant_ranks = np.flatnonzero(relevant) + 1
    precisions = np.arange(1, len(relevant_ranks) + 1) / relevant_ranks
    hit_count = np.count_nonzero(relevant[:k])
    precision_curve = precisions[np.ceil(RECALL_LEVELS * len(relevant_ranks) - 1e-9).astype(int) - 1]
    return [hit_count / k, hit_count / len(relevant_ranks), precisions.mean(), *precision_curve]
