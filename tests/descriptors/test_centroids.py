import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sqlcbir.descriptors.centroids import (
    compute_centroid_distances,
    compute_quadrant_centers,
    get_centroid_permutations,
)
from sqlcbir.descriptors.orientation import apply_orientation

side_lengths = st.integers(1, 24)


def make_noise_image(height, width):
    return np.random.default_rng([height, width]).integers(1, 256, (height, width, 3), np.uint8)


def test_distances_match_example_in_paper():
    pixels = np.zeros((100, 100, 3), np.uint8)
    for x, y in [(17, 20), (65, 33), (57, 88), (33, 64)]:
        pixels[y, x] = 200
    truncated = np.floor(compute_centroid_distances(pixels) * 1000)
    assert truncated.tolist() == [351, 557, 331, 393, 315, 240] * 3


@given(side_lengths, side_lengths)
def test_centers_equal_weighted_means_for_even_and_odd_sides(height, width):
    pixels = make_noise_image(height, width)
    # Upsampling by 2 splits the middle row or column of an odd side between the adjacent quadrants.
    y, x = np.indices((2 * height, 2 * width)) // 2
    top, bottom, left, right = slice(height), slice(height, None), slice(width), slice(width, None)
    expected = [
        [
            [np.average(axis[quadrant] + 0.5, weights=pixels[y[quadrant], x[quadrant], channel]) for axis in (x, y)]
            for quadrant in [(top, left), (top, right), (bottom, right), (bottom, left)]
        ]
        for channel in range(3)
    ]
    np.testing.assert_allclose(compute_quadrant_centers(pixels), expected)


def test_zero_mass_quadrant_uses_geometric_center():
    centers = compute_quadrant_centers(np.zeros((10, 30, 3), np.uint8))
    assert centers.tolist() == [[[7.5, 2.5], [22.5, 2.5], [22.5, 7.5], [7.5, 7.5]]] * 3


@pytest.mark.parametrize("size", [(128, 192), (7, 11), (8, 5), (1, 9), (191, 191)])
def test_orientation_permutes_centroid_distances(size):
    pixels = make_noise_image(*size)
    pixels[: size[0] // 2 + 1, : size[1] // 2 + 1, 1] = 0
    for orientation, permutation in enumerate(get_centroid_permutations()):
        expected = compute_centroid_distances(apply_orientation(pixels, orientation))
        np.testing.assert_allclose(compute_centroid_distances(pixels)[permutation], expected, atol=1e-12)
