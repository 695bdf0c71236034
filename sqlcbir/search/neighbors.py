"""Batched k-nearest-neighbor search for every image, under the `blend` similarity."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from sqlcbir.arrays import Int64Array
from sqlcbir.concurrency import CPU_COUNT, map_in_threads
from sqlcbir.descriptors.orientation import ORIENTATIONS
from sqlcbir.scoring.blend import ExampleSet
from sqlcbir.search.blend_features import BlendFeatures, find_excluded_ids
from sqlcbir.search.feature_index import FeatureIndex, gather_rows
from sqlcbir.search.filter import select_matching_ids
from sqlcbir.search.query.options import ANY_ORIENTATION, MIN_SCORE, PARAMS, TABLE, K
from sqlcbir.search.query.request import SearchRequest
from sqlcbir.search.results import Match, Matches, format_left_out_warning
from sqlcbir.search.scan import make_pruned_scorer, scan_chunks
from sqlcbir.store.database import Database
from sqlcbir.store.images import read_path_fields
from sqlcbir.store.linked_tables.records import read_records
from sqlcbir.store.linked_tables.source import read_sources
from sqlcbir.store.schema import require_collection
from sqlcbir.validation import parse_integer

# A chunk stays in the CPU cache while this many images are compared with it.
_MAX_BATCH_SIZE = 256
_MAX_MATCHES_PER_BATCH = 2**18
# (image id, neighbor ids, scores, orientations)
_NeighborRow = tuple[int, list[int], list[float], Sequence[str | None]]


class NeighborSearch:
    """Finds neighbors for the images that satisfy the SQL condition `where`, among those that satisfy `among`.

    Trashed images are left out, as are the frames of videos unless `video_frames` is set.
    The features are read once, on construction. No database lock is held while the caller iterates.
    """

    def __init__(
        self,
        database: Database,
        index: FeatureIndex,
        request: SearchRequest,
        where: object,
        among: object,
        video_frames: bool = False,
    ) -> None:
        self._database, self._index, self._request = database, index, request
        self.path_fields: dict[int, dict[str, Any]] = {}
        """The path and table-row fields of each image loaded so far. They are empty for a deleted image."""
        with database.snapshot():
            self._format_version, self._sources = require_collection(database), read_sources(database)
            features = BlendFeatures(database, index, request)
            self._weights, self._array_names, self._chunks = features.weights, features.array_names, features.chunks
            eligible_ids, left_out = features.select_comparable(
                np.setdiff1d(features.stored_ids, find_excluded_ids(database, video_frames))
            )
            self.query_ids, self._candidate_ids = (
                eligible_ids if ids is None else np.intersect1d(eligible_ids, ids, assume_unique=True)
                for ids in (
                    select_matching_ids(database, request[TABLE], condition, request[PARAMS])
                    for condition in (where, among)
                )
            )
            self._is_unfiltered = len(self._candidate_ids) == len(features.stored_ids)
        if warning := format_left_out_warning(left_out):
            logging.getLogger("sqlcbir").warning(warning)

    def iter_matches(
        self, workers: int | None, progress: Callable[[str, int, int], object]
    ) -> Iterator[tuple[int, Matches]]:
        """Yield (image id, matches) in id order, using `workers` threads, or one per core if it is None.

        `progress` is called for each batch with a label, the completed count and the total count.
        """
        thread_count = CPU_COUNT if workers is None else parse_integer(workers, "workers", 1)
        batch_size = max(1, min(_MAX_BATCH_SIZE, _MAX_MATCHES_PER_BATCH // self._request[K]))
        batches = [self.query_ids[start : start + batch_size] for start in range(0, len(self.query_ids), batch_size)]
        if batches and any(self._weights.built_in):
            self._index.ensure_grouping(self._chunks)  # Otherwise each thread would fit a grouping.
        if len(self.query_ids) * self._request[K] > len(self._candidate_ids):
            # Most rows will be needed, and reading them in id order is much faster.
            self._load_path_fields(self._candidate_ids.tolist())
        for batch_index, rows in enumerate(map_in_threads(self._search_batch, batches, thread_count)):
            progress("Comparing", batch_index * batch_size, len(self.query_ids))
            self._load_path_fields(batches[batch_index].tolist())
            while self._load_path_fields(
                [neighbor_id for _, neighbor_ids, _, _ in rows for neighbor_id in neighbor_ids]
            ):
                rows = self._search_batch(batches[batch_index])
            yield from (
                (image_id, self._build_matches(ids, scores, orientations))
                for image_id, ids, scores, orientations in rows
                if self.path_fields[image_id]
            )

    def _build_matches(self, ids: list[int], scores: list[float], orientations: Sequence[str | None]) -> Matches:
        neighbors = zip(ids, scores, orientations, strict=True)
        return Matches(
            [
                Match(image_id, score=score, orientation=orientation, **self.path_fields[image_id])
                for image_id, score, orientation in neighbors
            ]
        )

    def _load_path_fields(self, ids: list[int]) -> set[int]:
        """Cache the path fields of `ids`, and return the ids whose image or linked table row has been deleted."""
        if new_ids := sorted(set(ids) - self.path_fields.keys()):
            with self._database.snapshot():
                path_fields, records = (
                    read_path_fields(self._database, new_ids, self._format_version),
                    read_records(self._database, new_ids, self._sources),
                )
            for image_id in new_ids:
                exists = image_id in path_fields and image_id not in records.stale_ids
                self.path_fields[image_id] = (
                    path_fields[image_id] | records.get_match_fields(image_id) if exists else {}
                )
            if deleted_ids := [image_id for image_id in new_ids if not self.path_fields[image_id]]:
                self._candidate_ids = np.setdiff1d(self._candidate_ids, deleted_ids, assume_unique=True)
                self._is_unfiltered = False
        return {image_id for image_id in ids if not self.path_fields[image_id]}

    def _search_batch(self, batch: Int64Array) -> list[_NeighborRow]:
        """Return the k nearest neighbors of each id in `batch`."""
        k, any_orientation = self._request[K], self._request[ANY_ORIENTATION]
        arrays = gather_rows(self._chunks, batch, self._array_names)
        scorer = make_pruned_scorer(self._index, self._chunks, ExampleSet(arrays, self._weights, any_orientation))
        # Search for k + 1, because an image may match itself.
        top_k = scan_chunks(
            self._chunks,
            scorer,
            k + 1,
            self._request[MIN_SCORE],
            None if self._is_unfiltered else self._candidate_ids,
            len(batch),
        )
        rows: list[_NeighborRow] = []
        for index, (ids, scores, match_count) in enumerate(
            zip(*(array.tolist() for array in top_k.get_neighbors(batch)), strict=True)
        ):
            orientations = (
                self._find_orientations(batch[index : index + 1], ids[:match_count])
                if any_orientation and match_count
                else [None] * match_count
            )
            rows.append((batch.item(index), ids[:match_count], scores[:match_count], orientations))
        return rows

    def _find_orientations(self, query_ids: Int64Array, neighbor_ids: list[int]) -> list[str]:
        """Return the orientation in which the single image in `query_ids` best matches each of `neighbor_ids`."""
        stored = gather_rows(self._chunks, np.sort(neighbor_ids), self._array_names)
        example = ExampleSet(gather_rows(self._chunks, query_ids, self._array_names), self._weights, True)
        return [
            ORIENTATIONS[orientation]
            for orientation in example.compute_distances(stored, stored["ids"].searchsorted(neighbor_ids))[1][0]
        ]
