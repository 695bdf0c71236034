"""Keypoint matching: the inverted index, RANSAC and homography refinement."""

import numpy as np
import pytest

from benchmarks.support.hard_augmentations import warp_perspective
from sqlcbir.descriptors.keypoints import serialization
from sqlcbir.matching.keypoints.inverted_index import build_index_table, decode_probes, find_hits
from sqlcbir.matching.keypoints.ransac import estimate_transforms
from sqlcbir.matching.pixels.alignment import (
    UNIT_SQUARE,
    align_images,
    compute_overlap_polygon,
    compute_polygon_area,
    project_points,
)
from tests.support.synthetic_images import make_textured_image


def test_inverted_index_matches_brute_force_within_cells():
    rng = np.random.default_rng(0)
    # Codes are drawn around a few centers, so that the index cells are dense and Hamming distances are small.
    centers = rng.random((6, 76)) < 0.5
    codes = [centers[rng.integers(6, size=40)] ^ (rng.random((40, 76)) < 0.06) for _ in range(31)]
    blobs = [serialization.pack_keypoints(200, 100, np.ones((40, 4), np.float32), bits) for bits in codes]
    allowed_mask = np.arange(32) % 5 > 0
    hits = find_hits(
        [build_index_table([None, *blobs[:12]]), build_index_table([*blobs[12:30], None])],
        allowed_mask,
        decode_probes(blobs[30]),
    )

    stored_codes = np.concatenate([bits for image, bits in enumerate(codes[:30], start=1) if allowed_mask[image]])
    queries = np.concatenate([codes[30], codes[30] ^ np.resize([False, True], 76)])
    for probe, bits in enumerate(queries):
        distances = np.sort(
            (stored_codes[(stored_codes[:, :14] == bits[:14]).all(axis=1), 12:] != bits[12:]).sum(axis=1)
        )
        assert hits.distances[hits.probe_indexes == probe].tolist() == distances[distances <= 18][:8].tolist()
    assert len(hits.probe_indexes) > 100
    assert allowed_mask[hits.image_indexes].all()


def test_ransac_recovers_transform_with_75_percent_outliers():
    rng = np.random.default_rng(0)
    matches = rng.uniform(0, (270, 200, 4, 6.28) * 2, (80, 8))
    transform = np.array(
        [[1.5 * np.cos(0.7), -1.5 * np.sin(0.7), 120], [1.5 * np.sin(0.7), 1.5 * np.cos(0.7), -30], [0, 0, 1]]
    )
    is_inlier = np.arange(80) % 4 == 1
    matches[is_inlier, 4:6] = project_points(transform, matches[is_inlier, :2]) + rng.normal(0, 1.5, (20, 2))
    matches[is_inlier, 6:] = matches[is_inlier, 2:4] + (np.log2(1.5), 0.7)
    (estimated,), inlier_mask = estimate_transforms(matches.astype(np.float32), np.array([0, 80]))
    assert inlier_mask.tolist() == is_inlier.tolist()
    assert project_points(estimated, UNIT_SQUARE * 200) == pytest.approx(
        project_points(transform, UNIT_SQUARE * 200), abs=3
    )


def test_alignment_refines_transform_despite_tone_change():
    corners = np.array([(40, 30), (560, 50), (540, 370), (55, 350)])
    distorted = (
        warp_perspective(make_textured_image(1), corners, (600, 400))
        .convert("L")
        .point(lambda level: 30 + level**2 // 400)
    )
    initial_transform = np.array([[0.84, 0.01, 0.075], [0.03, 0.8, 0.08], [0, 0, 1]])
    assert np.abs(project_points(initial_transform, UNIT_SQUARE) * (600, 400) - corners).max() > 10
    overlay = align_images(make_textured_image(1).reduce(2).convert("L"), distorted, initial_transform)
    assert project_points(overlay.homography, UNIT_SQUARE) * (600, 400) == pytest.approx(corners, abs=0.7)
    assert align_images(make_textured_image(2).reduce(2).convert("L"), distorted, initial_transform) is None


@pytest.mark.parametrize(
    ("transform", "expected_area"),
    [
        (np.eye(3), 1),
        ([[2, 0, -0.5], [0, 4, 0], [0, 0, 1]], 1 / 8),
        ([[1, 0, 2], [0, 1, 0], [0, 0, 1]], 0),
        ([[0.5**0.5, -(0.5**0.5), 0.5], [0.5**0.5, 0.5**0.5, 0.5 - 0.5**0.5], [0, 0, 1]], 2 * (2**0.5 - 1)),
    ],
    ids=["identity", "crop", "disjoint", "octagon"],
)
def test_overlap_area(transform, expected_area):
    assert compute_polygon_area(compute_overlap_polygon(np.array(transform, float))) == pytest.approx(expected_area)
