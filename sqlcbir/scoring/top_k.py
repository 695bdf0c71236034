"""Top-k selection with a min-heap, whose root is the lowest-ranked image. Ties are broken by ascending id."""

from collections.abc import Callable
from copy import copy
from typing import Self

import numpy as np

from sqlcbir.arrays import Float64Array, IndexArray, Int32Array, Int64Array
from sqlcbir.jit import kernel

_NO_ID = np.iinfo(np.int64).max
# The id, score and group code of each heap entry, and the heap index of each code. That is 0 for a group without an
# entry, so an image always has to beat the entry at its group's index.
type GroupedHeap = tuple[Int64Array, Float64Array, Int32Array, Int32Array]


class TopK:
    """One heap per query, holding the `k` highest-scoring images that reach `min_score`. `k` is at least 1."""

    def __init__(self, k: int, min_score: float, query_count: int = 1) -> None:
        self.ids, self.scores = np.full((query_count, k), _NO_ID), np.full((query_count, k), float(min_score))

    @property
    def min_score(self) -> float:
        """The lowest score that can still enter the first query's heap."""
        return float(self.scores[0, 0])

    def push_candidates(self, ids: Int64Array, rows: IndexArray, scores: Float64Array, query_index: int = 0) -> None:
        """Push the images `ids[rows]` onto the heap of `query_index`. `scores` has one value per element of `rows`."""
        _push_rows(self.ids[query_index], self.scores[query_index], ids, rows, scores)

    def make_partial(self) -> Self:
        """Return an empty heap for another thread, which admits only scores that could enter the first query's heap."""
        partial = copy(self)
        partial.ids, partial.scores = np.full_like(self.ids, _NO_ID), np.full_like(self.scores, self.min_score)
        return partial

    def merge_partial(self, partial: Self) -> None:
        """Push the images of `partial`, which `make_partial` returned, onto the first query's heap."""
        rows = np.flatnonzero(partial.ids[0] != _NO_ID)
        self.push_candidates(partial.ids[0], rows, partial.scores[0, rows])

    def get_ranking(self) -> tuple[Int64Array, Float64Array]:
        """Return the ids and scores of the first query, by descending score."""
        ids, scores = self.ids[0], self.scores[0]
        order = np.lexsort((ids, -scores))[: np.count_nonzero(ids != _NO_ID)]
        return ids[order], scores[order]

    def get_neighbors(self, query_ids: Int64Array) -> tuple[Int64Array, Float64Array, IndexArray]:
        """Return each query's ids and scores as (query_count, k − 1) arrays, and its number of filled entries.

        Rows are sorted by descending score. Each omits the query's id in `query_ids`, or else its last entry.
        """
        order = np.lexsort((self.ids, -self.scores, self.ids == query_ids[:, None]))[:, :-1]
        ids, scores = (np.take_along_axis(heaps, order, axis=1) for heaps in (self.ids, self.scores))
        return ids, scores, (ids != _NO_ID).sum(axis=1)


class GroupedTopK(TopK):
    """A heap for one query, which holds the best image of each of the `k` best groups.

    `get_codes` maps the ids of a chunk to their group codes, up to `max_code`. Each image with code 0 is its own group.
    """

    def __init__(self, k: int, min_score: float, max_code: int, get_codes: Callable[[Int64Array], Int32Array]) -> None:
        super().__init__(k, min_score)
        self.get_codes = get_codes
        self.heap: GroupedHeap = self.ids[0], self.scores[0], np.zeros(k, np.int32), np.zeros(max_code + 1, np.int32)

    def push_candidates(self, ids: Int64Array, rows: IndexArray, scores: Float64Array, query_index: int = 0) -> None:
        _push_grouped_rows(self.heap, ids, self.get_codes(ids), rows, scores)

    def make_partial(self) -> Self:
        partial = super().make_partial()
        partial.heap = partial.ids[0], partial.scores[0], np.zeros_like(self.heap[2]), np.zeros_like(self.heap[3])
        return partial

    def merge_partial(self, partial: Self) -> None:
        ids, scores, codes, _ = partial.heap
        rows = np.flatnonzero(ids != _NO_ID)
        _push_grouped_rows(self.heap, ids, codes, rows, scores[rows])


@kernel(inline="always")
def _is_better(image_id: int, score: float, other_id: int, other_score: float) -> bool:
    return score > other_score or (score == other_score and image_id < other_id)


@kernel(inline="always")
def _find_worse_child(heap_ids: Int64Array, heap_scores: Float64Array, index: int) -> int:
    """Return the lower-ranked child of the entry `index`, which must have one."""
    child = 2 * index + 1
    if child + 1 < len(heap_ids) and _is_better(
        heap_ids[child], heap_scores[child], heap_ids[child + 1], heap_scores[child + 1]
    ):
        child += 1
    return child


@kernel(allocates=False)
def push_candidate(heap_ids: Int64Array, heap_scores: Float64Array, image_id: int, score: float) -> None:
    """Replace the heap's root with `image_id` and sift it down, if it ranks higher than the root."""
    if not _is_better(image_id, score, heap_ids[0], heap_scores[0]):
        return
    index = 0
    while 2 * index + 1 < len(heap_ids):
        child = _find_worse_child(heap_ids, heap_scores, index)
        if not _is_better(image_id, score, heap_ids[child], heap_scores[child]):
            break
        heap_ids[index], heap_scores[index], index = heap_ids[child], heap_scores[child], child
    heap_ids[index], heap_scores[index] = image_id, score


@kernel(allocates=False)
def push_grouped_candidate(heap: GroupedHeap, image_id: int, score: float, code: int) -> None:
    """Replace the entry of the group `code`, or else the root, with `image_id` and sift it down, if it ranks higher."""
    ids, scores, codes, indices_by_code = heap
    index = np.intp(indices_by_code[code]).item()
    if not _is_better(image_id, score, ids[index], scores[index]):
        return
    while 2 * index + 1 < len(ids):
        child = _find_worse_child(ids, scores, index)
        if not _is_better(image_id, score, ids[child], scores[child]):
            break
        ids[index], scores[index], codes[index] = ids[child], scores[child], codes[child]
        indices_by_code[codes[index]], index = index, child
    ids[index], scores[index], codes[index], indices_by_code[code] = image_id, score, code, index
    indices_by_code[0] = 0


@kernel(allocates=False)
def _push_grouped_rows(
    heap: GroupedHeap, ids: Int64Array, codes: Int32Array, rows: IndexArray, scores: Float64Array
) -> None:
    for index in range(len(rows)):
        if scores[index] >= heap[1][heap[3][codes[rows[index]]]]:
            push_grouped_candidate(heap, ids[rows[index]], scores[index], codes[rows[index]])


@kernel(allocates=False)
def _push_rows(
    heap_ids: Int64Array, heap_scores: Float64Array, ids: Int64Array, rows: IndexArray, scores: Float64Array
) -> None:
    for index in range(len(rows)):
        if scores[index] >= heap_scores[0]:
            push_candidate(heap_ids, heap_scores, ids[rows[index]], scores[index])
