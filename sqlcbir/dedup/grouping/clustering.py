"""Clusters the images that may be copies, from stored data alone.

Images with equal fingerprints are one node of the graph. Nodes are numbered in fingerprint order, never by id, so the
result does not depend on the order of ingest.
"""

from collections import Counter, defaultdict
from contextlib import closing
from typing import NamedTuple

import numpy as np

from sqlcbir.arrays import IndexArray, Int64Array, UInt8Array
from sqlcbir.dedup.grouping.candidate_pairs import generate_candidate_pairs
from sqlcbir.dedup.grouping.comparison_cache import ComparisonCache
from sqlcbir.dedup.grouping.pair_comparer import ComparisonMethod, PairComparer
from sqlcbir.dedup.image_loader import ImageLoader, StoredImage
from sqlcbir.descriptors.fingerprint import FINGERPRINT_SIZE
from sqlcbir.descriptors.serialization import blob
from sqlcbir.ingest.report import ProgressCallback
from sqlcbir.matching.fingerprint import compare_fingerprints, have_similar_tones
from sqlcbir.matching.full_frame_match import compare_previews
from sqlcbir.matching.verification import MIN_FINGERPRINT_SIMILARITY
from sqlcbir.store.chunks import read_chunk_features, read_version_tokens
from sqlcbir.store.database import Database

# A time-lapse frame resembles hundreds of others. Its copies rank first among them, so the rest can be skipped.
_MAX_FAILED_COMPARISONS = 4
_PAIR_BATCH_SIZE = 2048

type _Pair = tuple[int, int]  # Indexes of two unique fingerprints.


class UnionFind[Member]:
    """Union-find with path halving. Every member starts in a singleton set."""

    def __init__(self, base: UnionFind[Member] | None = None) -> None:
        self._base = base
        self._parents: dict[Member, Member] = {}

    def fork(self) -> UnionFind[Member]:
        """Return the same sets in constant time, for tentative merges. It is valid until `self` merges again."""
        return UnionFind(self)

    def find_root(self, member: Member) -> Member:
        """Return the representative of the set that contains `member`."""
        if self._base:
            member = self._base.find_root(member)
        while (parent := self._parents.get(member, member)) != member:
            self._parents[member] = member = self._parents.get(parent, parent)
        return member

    def list_merged_members(self) -> list[Member]:
        """Return the members that were passed to `merge_sets`, in any order and with repetitions."""
        return [*self._parents, *self._parents.values()]

    def are_connected(self, first: Member, second: Member) -> bool:
        """Return True if `first` and `second` are in one set."""
        return self.find_root(first) == self.find_root(second)

    def merge_sets(self, first: Member, second: Member) -> None:
        """Merge the sets that contain `first` and `second`."""
        self._parents[self.find_root(first)] = self.find_root(second)


class CandidateClusters(NamedTuple):
    """The connected components of possible copies, and the pairs from which they were built."""

    clusters: list[list[int]]  # Image ids.
    similar_pairs: Int64Array  # (n, 2) image ids with similar fingerprints, whether or not they are copies.


def find_candidate_clusters(
    loader: ImageLoader, cache: ComparisonCache, scope: Int64Array | None, progress: ProgressCallback
) -> CandidateClusters:
    """Cluster the images whose ids are in `scope`, or all images if it is None. Singletons are omitted."""
    ids, fingerprint_indexes, fingerprints = _read_unique_fingerprints(loader.database, scope)
    first, second = generate_candidate_pairs(fingerprints)
    scores = compare_fingerprints(fingerprints, first, second)[0]
    order = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores >= MIN_FINGERPRINT_SIMILARITY)]
    pairs = list(zip(first[order].tolist(), second[order].tolist(), strict=True))
    representative_ids = np.empty(len(fingerprints), np.int64)
    representative_ids[fingerprint_indexes[::-1]] = ids[::-1]

    components, failure_counts = UnionFind[int](), Counter[int]()
    is_clustered = np.bincount(fingerprint_indexes) > 1
    with closing(PairComparer(loader, cache, _THUMBNAIL_COMPARISON)) as comparer:
        for offset in range(0, len(pairs), _PAIR_BATCH_SIZE):
            batch, results = pairs[offset : offset + _PAIR_BATCH_SIZE], dict[_Pair, bool]()
            # The pairs that a dry run lacks are compared in parallel, so the clusters are those of a serial run.
            while unknown_pairs := _merge_pairs(batch, results, components.fork(), failure_counts.copy()):
                id_pairs = representative_ids[np.array(unknown_pairs)].tolist()
                verdicts = comparer.compare_pairs([(first_id, second_id, None) for first_id, second_id in id_pairs])
                for pair in unknown_pairs:
                    progress("Comparing thumbnails", offset + len(results), len(pairs))
                    results[pair] = bool(next(verdicts))
            _merge_pairs(batch, results, components, failure_counts)
    is_clustered[components.list_merged_members()] = True

    clusters = defaultdict(list)
    mask = is_clustered[fingerprint_indexes]
    for image_id, fingerprint_index in zip(ids[mask].tolist(), fingerprint_indexes[mask].tolist(), strict=True):
        clusters[components.find_root(fingerprint_index)].append(image_id)
    return CandidateClusters(list(clusters.values()), representative_ids[np.array(pairs, np.intp).reshape(-1, 2)])


def _merge_pairs(
    pairs: list[_Pair], results: dict[_Pair, bool], components: UnionFind[int], failure_counts: Counter[int]
) -> list[_Pair]:
    """Merge the `components` of those `pairs` that may be copies, and count the others in `failure_counts`.

    Return the pairs whose result was needed and is not in `results`. They are assumed to be copies.
    """
    unknown_pairs = []
    for pair in pairs:
        first, second = pair
        if (
            components.are_connected(*pair)
            or min(failure_counts[first], failure_counts[second]) >= _MAX_FAILED_COMPARISONS
        ):
            continue
        if pair not in results:
            unknown_pairs.append(pair)
        if results.get(pair, True):
            components.merge_sets(*pair)
        else:
            failure_counts.update(pair)
    return unknown_pairs


def _may_be_copies(first: StoredImage, second: StoredImage, _: None) -> bool:
    """Return False if the thumbnails of `first` and `second` rule out a copy."""
    if not (first.thumbnail and second.thumbnail):
        return True
    if not have_similar_tones(first.fingerprint, second.fingerprint):
        return False
    first_preview, second_preview = first.load_preview(), second.load_preview()
    return not (first_preview and second_preview) or compare_previews(first_preview, second_preview).may_be_copy


_THUMBNAIL_COMPARISON = ComparisonMethod(
    "thumbnails", bool, _may_be_copies, lambda first, second, _: (first.thumbnail or b"") + (second.thumbnail or b"")
)


def _read_unique_fingerprints(
    database: Database, scope: Int64Array | None
) -> tuple[Int64Array, IndexArray, UInt8Array]:
    """Return the ascending image ids, each image's index into the unique fingerprints, and those fingerprints."""
    ids, packed = [np.empty(0, np.int64)], bytearray()
    with database.snapshot():
        for chunk, _ in read_version_tokens(database):
            chunk_ids, blobs = read_chunk_features(database, chunk)
            mask = slice(None) if scope is None else np.isin(chunk_ids, scope)
            ids.append(chunk_ids[mask])
            packed += blob.stack_parts(blobs, blob.FINGERPRINT_SLICE)[mask].tobytes()

    # Equivalent to `np.unique`, without its two extra copies of an array of up to 200 MB.
    fingerprints = np.frombuffer(packed, f"V{FINGERPRINT_SIZE}")
    order = fingerprints.argsort()
    is_new = np.ones(len(order), np.bool_)
    for start in range(0, len(order), 4096):
        batch = fingerprints[order[start : start + 4097]]
        is_new[start + 1 : start + 4097] = batch[1:] != batch[:-1]
    fingerprint_indexes = np.empty_like(order)
    fingerprint_indexes[order] = is_new.cumsum() - 1
    return (
        np.concatenate(ids),
        fingerprint_indexes,
        fingerprints[order[is_new]].view(np.uint8).reshape(-1, FINGERPRINT_SIZE),
    )
