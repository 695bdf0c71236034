"""Clusters the videos that may be copies of each other, from their stored frames alone."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import batched

import numpy as np

from sqlcbir.dedup.grouping.candidate_pairs import generate_candidate_pairs
from sqlcbir.dedup.grouping.clustering import UnionFind
from sqlcbir.dedup.image_loader import ImageLoader
from sqlcbir.dedup.index import DedupIndex
from sqlcbir.dedup.video.signature import DURATION_TOLERANCE
from sqlcbir.dedup.video.stored_video import StoredVideo
from sqlcbir.descriptors.serialization import blob
from sqlcbir.matching.fingerprint import compare_fingerprints
from sqlcbir.matching.keypoints.inverted_index import decode_probes
from sqlcbir.store.chunks import validate_feature_rows
from sqlcbir.store.images import read_feature_rows
from sqlcbir.store.queries import load_query
from sqlcbir.store.videos import read_sibling_frames

_MIN_FINGERPRINT_SIMILARITY = 0.4
_MIN_INLIER_COUNT = 6
_MAX_PROBE_FRAMES = 8  # For each video.
_BATCH_SIZE = 1024
_MAX_ASPECT_RATIO_ERROR = 0.03
# A container's duration includes its last frame, which is long at a low frame rate.
_MAX_DURATION_DIFFERENCE = DURATION_TOLERANCE + 0.6


def may_match(first: StoredVideo, second: StoredVideo, includes_trims: bool) -> bool:
    """Return False if the shapes of two videos rule out a match, or their durations do and trims are excluded."""
    first_ratio, second_ratio = ((video.width or 1) / (video.height or 1) for video in (first, second))
    return abs(first_ratio / second_ratio - 1) <= _MAX_ASPECT_RATIO_ERROR and (
        includes_trims or abs(first.duration - second.duration) <= _MAX_DURATION_DIFFERENCE
    )


def find_video_clusters(
    loader: ImageLoader, dedup_index: DedupIndex, videos: Sequence[StoredVideo], includes_trims: bool
) -> list[list[StoredVideo]]:
    """Return the clusters of two or more `videos` that are connected by similar frames."""
    videos_by_id = {video.video_id: video for video in videos}
    frame_rows = read_sibling_frames(loader.database, [video.id for video in videos])
    videos_by_frame = {frame_id: videos_by_id[key] for frame_id, key in frame_rows.items() if key in videos_by_id}
    components = UnionFind[StoredVideo]()
    for pairs in (
        _pair_by_fingerprints(loader, sorted(videos_by_frame)),
        _pair_by_keypoints(loader, dedup_index, videos_by_frame),
    ):
        for first_id, second_id in pairs:
            if may_match(first := videos_by_frame[first_id], second := videos_by_frame[second_id], includes_trims):
                components.merge_sets(first, second)
    clusters = defaultdict(list)
    for video in videos:
        clusters[components.find_root(video)].append(video)
    return [cluster for cluster in clusters.values() if len(cluster) > 1]


def _pair_by_fingerprints(loader: ImageLoader, frame_ids: list[int]) -> Iterator[tuple[int, int]]:
    """Yield the pairs of `frame_ids` that look alike, which finds frames with too little texture for keypoints."""
    id_batches, fingerprint_batches = [], []
    for batch in batched(frame_ids, _BATCH_SIZE):
        batch_ids, blobs = validate_feature_rows(read_feature_rows(loader.database, batch))
        id_batches.append(batch_ids)
        fingerprint_batches.append(blob.stack_parts(blobs, blob.FINGERPRINT_SLICE))
    if id_batches:
        ids, fingerprints = np.concatenate(id_batches), np.concatenate(fingerprint_batches)
        first, second = generate_candidate_pairs(fingerprints)
        is_similar = compare_fingerprints(fingerprints, first, second)[0] >= _MIN_FINGERPRINT_SIMILARITY
        yield from zip(ids[first[is_similar]].tolist(), ids[second[is_similar]].tolist(), strict=True)


def _pair_by_keypoints(
    loader: ImageLoader, dedup_index: DedupIndex, videos_by_frame: Mapping[int, StoredVideo]
) -> Iterator[tuple[int, int]]:
    """Yield the pairs of frames that overlap. Copies are sampled at other times, and a camera may move."""
    frame_mask = np.isin(dedup_index.image_ids, list(videos_by_frame))
    ids_by_video = defaultdict(list)
    for frame_id in dedup_index.image_ids[frame_mask].tolist():
        ids_by_video[videos_by_frame[frame_id]].append(frame_id)
    probe_ids = (frame_id for ids in ids_by_video.values() for frame_id in ids[:: len(ids) // _MAX_PROBE_FRAMES + 1])
    sql = load_query("dedup", "select_image_keypoints")
    for batch in batched(probe_ids, _BATCH_SIZE):
        probes = {
            frame_id: frame_probes
            for frame_id in batch
            if (frame_probes := decode_probes(loader.database.fetch_value(sql, (frame_id,))))
        }
        for frame_id, candidates in dedup_index.find_keypoint_candidates_batch(probes, frame_mask, _MIN_INLIER_COUNT):
            yield from ((frame_id, other_id) for other_id, _ in candidates)
