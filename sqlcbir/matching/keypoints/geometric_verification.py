"""Geometric verification: reduces a query's hits in the keypoint index to candidate images with a transform."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sqlcbir.descriptors.keypoints.serialization import decode_angles, decode_geometry
from sqlcbir.descriptors.ops.argsort import stable_argsort
from sqlcbir.matching.keypoints.inverted_index import KeypointHits, KeypointProbes
from sqlcbir.matching.keypoints.ransac import Matrix, estimate_transforms

_DISTANCE_SCALE = 12  # In bits of Hamming distance.
_ROTATION_BINS = 8
_MAX_CANDIDATES = 120


class KeypointCandidate(NamedTuple):
    """A stored image whose keypoint matches with the query are geometrically consistent."""

    image_index: int  # As in `KeypointHits.image_indexes`.
    homography: Matrix  # Maps normalized coordinates of the stored image to those of the query.
    inlier_count: int  # The number of RANSAC inliers.
    inlier_weight: float  # The inlier count, weighted toward close and distinctive codes.


def find_keypoint_candidates(
    hits: KeypointHits,
    probes: KeypointProbes,
    image_sizes: NDArray[np.integer],
    min_inlier_count: int,
    is_excluded: Callable[[int], bool] | None = None,
) -> list[KeypointCandidate]:
    """Return the candidates with at least `min_inlier_count` inliers, by descending `inlier_weight`.

    `hits` is the result of searching the index for `probes`. Only the `_MAX_CANDIDATES` images with the most votes are
    verified. `image_sizes` (images, 2) holds the detector input size of each stored image. An image whose index
    `is_excluded` is not verified, which leaves the other candidates unchanged.
    """
    # A group is the hits in one image. Its key is odd for the mirrored query.
    group_keys = 2 * hits.image_indexes + (hits.probe_indexes >= len(probes.signatures) // 2)
    unique_keys, hit_counts = np.unique(group_keys, return_counts=True)
    unique_keys = unique_keys[hit_counts >= min_inlier_count]
    is_included = np.ones(len(unique_keys), np.bool_)
    if is_excluded:
        is_included[:] = [not is_excluded(key // 2) for key in unique_keys.tolist()]
    if not is_included.any():
        return []
    # Burstiness weighting: a keypoint that matches many stored keypoints, such as a letter or a dot, is weak evidence.
    weights = np.exp(-((hits.distances / _DISTANCE_SCALE) ** 2))
    weights *= np.sqrt(weights / np.bincount(hits.probe_indexes, weights)[hits.probe_indexes])
    is_grouped = np.isin(group_keys, unique_keys, kind="table")
    hits = KeypointHits._make(array[is_grouped] for array in hits)
    weights, group_keys = weights[is_grouped], group_keys[is_grouped]

    # Weak geometric consistency: the hits of a true match have a common rotation, and most false hits do not.
    hit_groups = unique_keys.searchsorted(group_keys)
    rotations = (probes.geometry[hits.probe_indexes, 3] - decode_angles(hits.packed_keypoints)) * (
        _ROTATION_BINS / (2 * np.pi)
    )
    bins = hit_groups * _ROTATION_BINS + np.floor(rotations).astype(np.intp) % _ROTATION_BINS
    histograms = np.bincount(bins, weights, len(unique_keys) * _ROTATION_BINS).reshape(-1, _ROTATION_BINS)
    votes = (histograms + np.roll(histograms, 1, axis=1)).max(axis=1)
    selected_groups = np.sort(stable_argsort(-votes)[:_MAX_CANDIDATES])
    selected_groups = selected_groups[is_included[selected_groups]]
    if not len(selected_groups):
        return []

    order = np.flatnonzero(np.isin(hit_groups, selected_groups, kind="table"))
    order = order[stable_argsort(-weights[order])]
    # Keep only the best hit of each stored keypoint, so that no keypoint counts as several inliers.
    order = order[np.sort(np.unique((group_keys << 32 | hits.packed_keypoints)[order], return_index=True)[1])]
    order = order[stable_argsort(hit_groups[order])]
    starts = np.append(hit_groups[order].searchsorted(selected_groups), len(order))
    matches = np.hstack(
        [
            decode_geometry(hits.packed_keypoints[order], image_sizes[hits.image_indexes[order]]),
            probes.geometry[hits.probe_indexes[order]],
        ]
    )
    homographies, inlier_mask = estimate_transforms(matches, starts)
    inlier_counts = np.add.reduceat(inlier_mask, starts[:-1], dtype=np.intp)
    inlier_weights = np.add.reduceat(inlier_mask * (0.3 + np.sqrt(weights[order])), starts[:-1])

    image_indexes, is_mirrored = np.divmod(unique_keys[selected_groups], 2)
    homographies[:, :, :2] *= image_sizes[image_indexes][:, None, :]
    homographies[:, :2] /= np.array(probes.image_size)[:, None]
    homographies[is_mirrored == 1, 0] = (0, 0, 1) - homographies[is_mirrored == 1, 0]
    return [
        KeypointCandidate(
            int(image_indexes[group]), homographies[group], int(inlier_counts[group]), float(inlier_weights[group])
        )
        for group in np.argsort(-inlier_weights, kind="stable")
        if inlier_counts[group] >= min_inlier_count
    ]
