"""The edit graph: its edges join images that are edits of one another, or shots of one scene.

Each image queries the keypoint index once, and is compared only with images outside its union-find component. The
number of comparisons is therefore linear in the collection size, however large a component is. A dry run lists the
comparisons that a batch of queries needs, and they run in parallel, so the graph does not depend on the worker count.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import batched
from typing import NamedTuple

import numpy as np

from sqlcbir.arrays import BoolArray, Int64Array
from sqlcbir.concurrency import map_in_threads
from sqlcbir.dedup.grouping.clustering import UnionFind
from sqlcbir.dedup.grouping.comparison_cache import ComparisonCache
from sqlcbir.dedup.grouping.keeper_selection import AdjacencyLists, iterate_edges, select_keeper
from sqlcbir.dedup.grouping.pair_comparer import ComparisonMethod, PairComparer
from sqlcbir.dedup.grouping.process_pool import WORKER_COUNT
from sqlcbir.dedup.image_loader import ImageLoader, StoredImage
from sqlcbir.dedup.index import DedupIndex
from sqlcbir.dedup.lookup.results import format_unchecked_warning
from sqlcbir.dedup.options import DuplicateOptions
from sqlcbir.dedup.retention.decisions import RetentionDecision
from sqlcbir.dedup.retention.policy import RetentionPolicy
from sqlcbir.descriptors.orientation import ORIENTATIONS
from sqlcbir.ingest.report import ProgressCallback
from sqlcbir.matching.keypoints.geometric_verification import KeypointCandidate
from sqlcbir.matching.keypoints.inverted_index import KeypointHits, KeypointProbes, decode_probes
from sqlcbir.matching.match_kind import compute_match_score
from sqlcbir.matching.partial_match import MatchResult
from sqlcbir.matching.verification import classify_pair
from sqlcbir.store.database import Database
from sqlcbir.store.queries import load_query

_MAX_FAILED_COMPARISONS = 3
# A large index does not fit in the CPU cache. A batch of this many queries reuses each part of it several times.
_QUERY_BATCH_SIZE = 256
_MAX_SCAN_THREADS = 3  # More would only wait for the verification, and each holds two batches of hits.
_MIN_INLIER_COUNT = 5
_REASON_TEMPLATES = {
    "edit": "an edit of image {}, or its source",
    "shot": "another shot of the scene in image {}",
}


type _Candidates = Sequence[tuple[int, KeypointCandidate | None]]  # Image ids, ranked best first.
type _Comparison = tuple[int, int, KeypointCandidate | None]  # The ids of a candidate and of its query.
type _Results = dict[tuple[int, int], MatchResult | None]  # By those two ids.


class EditEdge(NamedTuple):
    """An edge of the edit graph: two image ids, and the result of comparing them in that order."""

    first_id: int
    second_id: int
    match_result: MatchResult


class _Simulation(NamedTuple):
    """A dry run of a batch of queries. If it has no `missing_comparisons`, it is the result of the batch."""

    missing_comparisons: list[_Comparison]
    compared_pairs: set[tuple[int, int]]
    edges: list[EditEdge]


def find_edit_edges(
    loader: ImageLoader,
    cache: ComparisonCache,
    dedup_index: DedupIndex,
    keeper_ids: Mapping[int, int],
    similar_pairs: Int64Array,
    options: DuplicateOptions,
    progress: ProgressCallback,
) -> list[EditEdge]:
    """Return a spanning forest of the edit graph.

    `keeper_ids` maps the id of each image with copies to that of its keeper, which represents it in the graph.
    `similar_pairs` holds the id pairs with similar fingerprints.
    """
    image_ids = dedup_index.image_ids
    node_ids = _replace_ids(image_ids, keeper_ids)
    query_mask, candidate_mask = (
        np.isin(image_ids, node_ids[_make_mask(image_ids, options.scope) & _make_mask(image_ids, selected_ids)])
        for selected_ids in (options.where, options.among)
    )
    if unindexed_count := np.count_nonzero((query_mask | candidate_mask) & ~dedup_index.is_indexed):
        logging.getLogger("sqlcbir").warning(format_unchecked_warning(int(unindexed_count)))
    with closing(PairComparer(loader, cache, _EDIT_COMPARISON)) as comparer:
        builder = _EditGraphBuilder(comparer, options)
        query_ids = image_ids[query_mask & dedup_index.has_keypoints].tolist()
        # The index is scanned for the next batches while this one is verified.
        batches = map_in_threads(
            lambda probes: (probes, dedup_index.find_hits_batch(probes, candidate_mask)),
            (_read_probes(loader.database, ids) for ids in batched(query_ids, _QUERY_BATCH_SIZE, strict=False)),
            min(WORKER_COUNT, _MAX_SCAN_THREADS) if len(query_ids) > _QUERY_BATCH_SIZE else 1,
        )
        for offset in range(0, len(query_ids), _QUERY_BATCH_SIZE):
            progress("Finding edits", offset, len(query_ids))
            builder.verify_hits(dedup_index, *next(batches))
        # Low-texture images, such as fog and flat drawings, have too few keypoints. Fingerprints cover them.
        pairs = _replace_ids(np.hstack([similar_pairs, similar_pairs[:, ::-1]]).ravel(), keeper_ids).reshape(-1, 2)
        is_selected = np.isin(pairs[:, 0], image_ids[query_mask]) & np.isin(pairs[:, 1], image_ids[candidate_mask])
        fingerprint_candidates = defaultdict(list)
        for query_id, other_id in pairs[is_selected].tolist():
            fingerprint_candidates[query_id].append((other_id, None))
        for batch in batched(fingerprint_candidates.items(), _QUERY_BATCH_SIZE, strict=False):
            builder.verify_queries(batch)
    return builder.select_edges()


def _replace_ids(image_ids: Int64Array, replacements: Mapping[int, int]) -> Int64Array:
    return np.array([replacements.get(image_id, image_id) for image_id in image_ids.tolist()], np.int64)


def _make_mask(image_ids: Int64Array, selected_ids: frozenset[int] | None) -> BoolArray:
    """Return which of `image_ids` are in `selected_ids`. None selects all."""
    if selected_ids is None:
        return np.ones(len(image_ids), np.bool_)
    return np.isin(image_ids, np.fromiter(selected_ids, np.int64))


def _read_probes(database: Database, image_ids: Iterable[int]) -> dict[int, KeypointProbes]:
    sql = load_query("dedup", "select_image_keypoints")
    return {
        image_id: probes for image_id in image_ids if (probes := decode_probes(database.fetch_value(sql, (image_id,))))
    }


def _classify_candidate(
    first: StoredImage, second: StoredImage, candidate: KeypointCandidate | None
) -> list[MatchResult]:
    """Return how `second` relates to `first`, or an empty list, which can be cached, if they are unrelated."""
    match_result = classify_pair(first, second, candidate, accepts_early=True)
    # A copy gets here if it was ambiguous within its cluster, or if the fingerprint search missed it.
    if match_result and match_result.kind == "copy":
        match_result = match_result._replace(kind="edit", score=compute_match_score("edit", 1))
    return [match_result] if match_result else []


def _encode_inputs(first: StoredImage, second: StoredImage, candidate: KeypointCandidate | None) -> bytes:
    inputs = [repr((first.taken_at, second.taken_at, candidate and candidate.inlier_count)).encode()]
    inputs += [candidate.homography.tobytes()] if candidate else []
    inputs += [jpeg or b"" for image in (first, second) for jpeg in (image.thumbnail, image.strip_jpeg)]
    return b"".join(inputs)


def _is_valid_match(match_result: MatchResult) -> bool:
    """Return True if the cached `match_result` can be an edge."""
    return (
        match_result.kind in _REASON_TEMPLATES
        and 0 <= match_result.orientation < len(ORIENTATIONS)
        and all(outline.shape[1:] == (2,) for outline in match_result.outlines)
        and match_result.homography.shape == (3, 3)
        and np.linalg.det(match_result.homography) != 0
    )


_EDIT_COMPARISON = ComparisonMethod(
    "edit", list[MatchResult], _classify_candidate, _encode_inputs, lambda results: all(map(_is_valid_match, results))
)


class _EditGraphBuilder:
    """Verifies candidate pairs, and collects the edit and shot edges."""

    def __init__(
        self, comparer: PairComparer[KeypointCandidate | None, list[MatchResult]], options: DuplicateOptions
    ) -> None:
        self._comparer, self._options = comparer, options
        self._components = UnionFind[int]()
        self._edit_edges: list[EditEdge] = []
        self._shot_edges: list[EditEdge] = []
        self._compared_pairs: set[tuple[int, int]] = set()

    def verify_hits(
        self, dedup_index: DedupIndex, probes: Mapping[int, KeypointProbes], hits: Mapping[int, KeypointHits]
    ) -> None:
        """Add the edges of each image id in `probes` to the images outside its component that its `hits` match."""
        queries = []
        for image_id in probes:
            is_connected = partial(self._components.are_connected, image_id)
            candidates = dedup_index.verify_hits(hits[image_id], probes[image_id], _MIN_INLIER_COUNT, is_connected)
            queries += [(image_id, candidates)] if candidates else []
        self.verify_queries(queries)

    def verify_queries(self, queries: Sequence[tuple[int, _Candidates]]) -> None:
        """Add the edges of each image id in `queries` to its candidates."""
        results: _Results = {}
        while (simulation := self._simulate_queries(queries, results)).missing_comparisons:
            comparisons = simulation.missing_comparisons
            for comparison, matches in zip(comparisons, self._comparer.compare_pairs(comparisons), strict=True):
                results[comparison[:2]] = next(
                    (match for match in matches or () if match.score >= self._options.min_score), None
                )
        self._compared_pairs |= simulation.compared_pairs
        for edge in simulation.edges:
            if edge.match_result.kind == "edit":
                self._components.merge_sets(edge.first_id, edge.second_id)
                self._edit_edges.append(edge)
            else:
                self._shot_edges.append(edge)

    def _simulate_queries(self, queries: Sequence[tuple[int, _Candidates]], results: _Results) -> _Simulation:
        """Compare each query with its candidates in order, until too many comparisons yield no edit.

        A comparison that is not in `results` is assumed to yield one. A query reports one such comparison for each
        failure that it has left and for each of its edits, which bounds the waste.
        """
        components, simulation = self._components.fork(), _Simulation([], set(), [])
        for image_id, candidates in queries:
            failure_count, budget = 0, _MAX_FAILED_COMPARISONS
            for other_id, candidate in candidates:
                if failure_count >= _MAX_FAILED_COMPARISONS:
                    break
                if components.are_connected(image_id, other_id):
                    continue
                pair = min(image_id, other_id), max(image_id, other_id)
                is_new = pair not in simulation.compared_pairs and pair not in self._compared_pairs
                simulation.compared_pairs.add(pair)
                if is_new and (other_id, image_id) not in results:
                    simulation.missing_comparisons.extend([(other_id, image_id, candidate)] if budget > 0 else [])
                    components.merge_sets(*pair)
                    budget -= 1
                    continue
                if match_result := results[other_id, image_id] if is_new else None:
                    simulation.edges.append(EditEdge(other_id, image_id, match_result))
                if match_result and match_result.kind == "edit":
                    components.merge_sets(*pair)
                    budget += 1
                else:
                    failure_count, budget = failure_count + 1, budget - 1
        return simulation

    def select_edges(self) -> list[EditEdge]:
        """Return the edit edges, then the shot edges that join separate components (Kruskal's algorithm).

        Shots come last, so that an edit is never reported as a shot of a third image.
        """
        edges = list(self._edit_edges)
        for edge in (
            sorted(self._shot_edges, key=lambda edge: -edge.match_result.score) if self._options.kind == "shot" else ()
        ):
            if not self._components.are_connected(edge.first_id, edge.second_id):
                self._components.merge_sets(edge.first_id, edge.second_id)
                edges.append(edge)
        return edges


def merge_copy_sets(
    loader: ImageLoader,
    copy_sets: dict[int, list[RetentionDecision]],
    edges: list[EditEdge],
    policy: RetentionPolicy,
    cache: ComparisonCache,
) -> Iterator[list[RetentionDecision]]:
    """Merge the `copy_sets` that `edges` connect, and yield one group per connected component.

    A group starts with its keeper and continues in breadth-first order. Each image is followed by its copies.
    """
    neighbors: AdjacencyLists = defaultdict(list)
    disjoint_set, components = UnionFind[int](), defaultdict(list)
    for first_id, second_id, match_result in edges:
        disjoint_set.merge_sets(first_id, second_id)
        neighbors[first_id].append((second_id, match_result))
        neighbors[second_id].append((first_id, match_result.swap_sides()))
    for image_id in neighbors:
        components[disjoint_set.find_root(image_id)].append(image_id)
    yield from (decisions for keeper_id, decisions in copy_sets.items() if keeper_id not in neighbors)

    for image_ids in components.values():
        images = {image.id: image for image in loader.load_images(image_ids, thumbnails=False)}
        if len(images) < len(image_ids):  # Another connection has deleted some of the rows.
            yield from (copy_sets[image_id] for image_id in image_ids if image_id in copy_sets)
            continue
        decisions = [select_keeper(images, neighbors, copy_sets, policy, cache)]
        for parent_id, image_id, match_result in iterate_edges(decisions[0].image.id, neighbors):
            reason = f"Kept: it is {_REASON_TEMPLATES[match_result.kind].format(parent_id)}."
            kind, score, orientation = match_result.kind, match_result.score, match_result.orientation
            decisions.append(RetentionDecision(images[image_id], images[parent_id], reason, kind, score, orientation))
        yield [member for decision in decisions for member in (decision, *copy_sets.get(decision.image.id, ())[1:])]
