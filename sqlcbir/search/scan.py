"""Exact top-k search over all chunks, with any scorer, and the scorer that prunes rows by a lower bound."""

import os
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import batched

import numpy as np

from sqlcbir.arrays import Float64Array, IndexArray, Int64Array, UInt64Array
from sqlcbir.concurrency import distribute_items
from sqlcbir.jit import kernel
from sqlcbir.scoring.blend import ExampleSet
from sqlcbir.scoring.lower_bounds import (
    make_row_mask,
    push_nearest_grouped_rows,
    push_nearest_rows,
    select_candidate_rows,
)
from sqlcbir.scoring.top_k import GroupedTopK, TopK
from sqlcbir.search.feature_index import FeatureChunk, FeatureIndex
from sqlcbir.search.filter import ImageFilter
from sqlcbir.search.grouping import ImageGrouping

type Ranking = tuple[Int64Array, Float64Array]  # by descending score
# Pushes the specified rows of a chunk (None for all) onto the heaps. It may skip rows that score below `min_score`.
# Several threads may call it at once, each with its own heap.
type Scorer = Callable[[FeatureChunk, IndexArray | None, TopK], None]
type _ChunkTask = tuple[FeatureChunk, Int64Array | None]  # A chunk, and the ids to score in it or None for all.

# Sample sizes for estimating a filter's selectivity. The second is used if at most two images of the first match.
_SAMPLE_SIZES = 24, 256
# Beyond this many candidates, post-filtering costs about as much as a full table scan.
_MAX_CANDIDATE_COUNT = 4000
# Below this selectivity, post-filtering is slow enough that a repeated filter is evaluated in full and cached.
_MIN_REPEATED_SELECTIVITY = 0.3
# The top k groups are first looked for among this many times k images.
_CANDIDATES_PER_GROUP = 4
# Below this chunk count times query count, a full comparison is as fast as setting up the bounds.
_MIN_CHUNK_SCANS_FOR_PRUNING = 4
# Scanning fewer rows takes less time than waking a thread and merging its heap.
_MIN_ROWS_PER_THREAD = 40_000
# Each chunk holds the GIL briefly, so more threads than this would mostly wait for it.
_MAX_THREAD_COUNT = 6


def find_top_k(
    chunks: list[FeatureChunk],
    scorer: Scorer,
    k: int,
    min_score: float,
    image_filter: ImageFilter | Int64Array | None,
    grouping: ImageGrouping | None = None,
) -> Ranking:
    """Return the top `k` images that reach `min_score` and pass `image_filter`, which may be an array of sorted ids.

    Ties are broken by ascending id. With a `grouping`, only the best such image of each group counts.
    """
    if grouping:
        return _find_top_groups(chunks, scorer, k, min_score, image_filter, grouping)
    if not isinstance(image_filter, ImageFilter):
        return scan_chunks(chunks, scorer, k, min_score, image_filter).get_ranking()
    # If many images match, post-filter the top candidates and avoid a full table scan.
    selectivity = (
        _estimate_selectivity(chunks, image_filter) if len(chunks) > 1 and not image_filter.is_evaluated else 0
    )
    if image_filter.is_repeated and selectivity < _MIN_REPEATED_SELECTIVITY:
        selectivity = 0
    while selectivity and (candidate_count := int((k + 3 * k**0.5) / selectivity) + 4) <= _MAX_CANDIDATE_COUNT:
        ids, scores = scan_chunks(chunks, scorer, candidate_count, min_score, None).get_ranking()
        matching_indices = _find_first_matches(image_filter, ids, k, selectivity)
        if len(matching_indices) >= k or len(ids) < candidate_count:
            return ids[matching_indices[:k]], scores[matching_indices[:k]]
        selectivity = min(selectivity / 2, len(matching_indices) / candidate_count)
    return scan_chunks(chunks, scorer, k, min_score, image_filter.get_matching_ids()).get_ranking()


def _find_top_groups(
    chunks: list[FeatureChunk],
    scorer: Scorer,
    k: int,
    min_score: float,
    image_filter: ImageFilter | Int64Array | None,
    grouping: ImageGrouping,
) -> Ranking:
    # If the groups are small, the top candidates contain k of them, and the other images' groups are not needed.
    if not grouping.is_evaluated and (candidate_count := _CANDIDATES_PER_GROUP * k) <= _MAX_CANDIDATE_COUNT:
        ids, scores = find_top_k(chunks, scorer, candidate_count, min_score, image_filter)
        first_indices = grouping.get_assignment(ids).find_first_members(ids)[:k]
        if len(first_indices) == k or len(ids) < candidate_count:
            return ids[first_indices], scores[first_indices]
    groups = grouping.get_assignment()
    top_k = GroupedTopK(max(1, min(k, groups.group_count)), min_score, groups.max_code, groups.get_chunk_codes)
    allowed_ids = image_filter.get_matching_ids() if isinstance(image_filter, ImageFilter) else image_filter
    return _fill_heaps(top_k, chunks, scorer, allowed_ids).get_ranking()


def _estimate_selectivity(chunks: list[FeatureChunk], image_filter: ImageFilter) -> float:
    """Estimate the fraction of images in `chunks` that pass `image_filter`. Return 0 if a full scan is better."""
    for sample_size in _SAMPLE_SIZES:
        # Multiples of the golden ratio form a low-discrepancy sequence, which does not alias with periodic ids.
        positions = (np.arange(1, sample_size + 1) * 0.6180339887 % 1 * len(chunks)).tolist()
        sample = [(ids := chunks[int(position)]["ids"])[int(position % 1 * len(ids))] for position in positions]
        if (match_count := int(np.count_nonzero(image_filter.compute_mask(np.array(sample))))) > 2:
            break
        if not match_count and image_filter.has_index():
            return 0
    return match_count / sample_size


def _find_first_matches(image_filter: ImageFilter, ids: Int64Array, k: int, selectivity: float) -> IndexArray:
    """Return the indices of at least the first `k` of `ids` that pass `image_filter`, or of all if fewer pass.

    Each lookup reads a database page, so `selectivity` is used to look up few more ids than necessary.
    """
    matching_indices, start = np.empty(0, np.intp), 0
    while len(matching_indices) < k and start < len(ids):
        stop = start + int((k - len(matching_indices) + 2) / selectivity)
        matching_indices, start = (
            np.append(matching_indices, start + np.flatnonzero(image_filter.compute_mask(ids[start:stop]))),
            stop,
        )
    return matching_indices


def scan_chunks(
    chunks: list[FeatureChunk],
    scorer: Scorer,
    k: int,
    min_score: float,
    allowed_ids: Int64Array | None,
    query_count: int = 1,
) -> TopK:
    """Run `scorer` over `chunks`, and return the heaps of `query_count` queries.

    `allowed_ids` is sorted, or None for all images.
    """
    top_k = TopK(max(1, min(k, sum(len(chunk["ids"]) for chunk in chunks))), min_score, query_count)
    return _fill_heaps(top_k, chunks, scorer, allowed_ids)


def _fill_heaps(top_k: TopK, chunks: list[FeatureChunk], scorer: Scorer, allowed_ids: Int64Array | None) -> TopK:
    """Run `scorer` over the `allowed_ids` of `chunks`. A large scan for one query is split over threads."""
    tasks: list[_ChunkTask] = [(chunk, None) for chunk in chunks]
    if allowed_ids is not None:
        starts = allowed_ids.searchsorted([chunk["ids"][0] for chunk in chunks]).tolist()
        spans = zip(chunks, starts, [*starts[1:], len(allowed_ids)], strict=False)
        tasks = [(chunk, allowed_ids[start:stop]) for chunk, start, stop in spans if start < stop]

    def run_tasks(heap: TopK, batch: Sequence[_ChunkTask]) -> None:
        for chunk, ids in batch:
            scorer(chunk, None if ids is None else _find_row_indices(chunk["ids"], ids), heap)

    row_count = sum(len(chunk["ids"] if ids is None else ids) for chunk, ids in tasks)
    thread_count = min(row_count // _MIN_ROWS_PER_THREAD, _MAX_THREAD_COUNT) if len(top_k.ids) == 1 else 1
    if thread_count < 2 or (thread_count := min(thread_count, os.process_cpu_count() or 1)) < 2:
        run_tasks(top_k, tasks)
        return top_k
    run_tasks(top_k, tasks[:1])  # This loads the kernels once, and gives every thread a score to prune by.
    partial_heaps = [top_k.make_partial() for _ in range(thread_count - 1)]
    # A kernel prefetches into the next chunk, so each thread takes several consecutive ones.
    batches = list(batched(tasks[1:], 1 + len(tasks) // (16 * thread_count), strict=False))
    distribute_items([partial(run_tasks, heap) for heap in (top_k, *partial_heaps)], batches)
    for heap in partial_heaps:
        top_k.merge_partial(heap)
    return top_k


@kernel()
def _find_row_indices(ids: Int64Array, target_ids: Int64Array) -> IndexArray:
    """Return the indices of the sorted `target_ids` in the sorted `ids`, skipping those that are absent."""
    indices, count, index = np.empty(len(target_ids), np.intp), 0, 0
    for target_id in target_ids:
        # Without gaps in `ids`, the offset from the first id is the index.
        offset = target_id - ids[0]
        if 0 <= offset < len(ids) and ids[offset] == target_id:
            index = offset
        while index + 1 < len(ids) and ids[index] < target_id:
            index += 1
        if ids[index] == target_id:
            indices[count], count = index, count + 1
    return indices[:count]


def resolve_rows(rows: IndexArray | None, chunk: FeatureChunk) -> IndexArray:
    """Return `rows`, or all row indices of `chunk` if it is None."""
    return np.arange(len(chunk["ids"])) if rows is None else rows


def make_pruned_scorer(index: FeatureIndex, chunks: list[FeatureChunk], examples: ExampleSet) -> Scorer:
    """Return a scorer for `chunks` that treats each of `examples` as a separate query, with its own `TopK` heap."""
    query_count, terms = len(examples.channels), examples.terms
    use_bounds = examples.has_built_in and len(chunks) * query_count >= _MIN_CHUNK_SCANS_FOR_PRUNING
    sums = index.ensure_grouping(chunks).compute_example_sums(examples.channels) if use_bounds else None

    def score_built_in_channels(chunk: FeatureChunk, rows: IndexArray | None, top_k: TopK) -> None:
        assert sums is not None
        stored = chunk["ids"], chunk["channels"], chunk["sums"]
        arguments = stored, _get_row_mask(chunk, rows), examples.channels, sums, terms
        if isinstance(top_k, GroupedTopK):
            push_nearest_grouped_rows(*arguments, top_k.get_codes(chunk["ids"]), top_k.heap)
        else:
            push_nearest_rows(*arguments, top_k.ids, top_k.scores)

    def score_all_channels(chunk: FeatureChunk, rows: IndexArray | None, top_k: TopK) -> None:
        # Optional channels can only increase a distance, so the lower bound remains valid.
        if sums is not None and query_count == 1:
            rows = select_candidate_rows(chunk["sums"], _get_row_mask(chunk, rows), sums[0], terms, top_k.min_score)
        rows = resolve_rows(rows, chunk)
        for query_index, distances in enumerate(examples.compute_distances(chunk, rows)[0]):
            top_k.push_candidates(chunk["ids"], rows, 1 - distances, query_index)

    # A small scan uses no pruning kernel, which would take longer to compile than all the others.
    return score_built_in_channels if use_bounds and not examples.tags else score_all_channels


def _get_row_mask(chunk: FeatureChunk, rows: IndexArray | None) -> UInt64Array:
    """Return the bitmask of `rows` in `chunk`. None selects all rows."""
    return _get_full_mask(len(chunk["ids"])) if rows is None else make_row_mask(rows, len(chunk["ids"]))


@cache
def _get_full_mask(row_count: int) -> UInt64Array:
    return make_row_mask(np.arange(row_count), row_count)
