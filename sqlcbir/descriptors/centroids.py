"""The color-mass centroids of Sun and Wu.

The quadrants are 1 top left, 2 top right, 3 bottom right and 4 bottom left. A pixel's mass is its R, G or B value,
located at the pixel's center: the top left pixel is at (0.5, 0.5).
"""

import math
from functools import cache
from itertools import combinations

import numpy as np

from sqlcbir.arrays import Float64Array, IndexArray, UInt8Array, UInt32Array
from sqlcbir.descriptors.orientation import ORIENTATIONS, apply_orientation
from sqlcbir.jit import kernel

_QUADRANTS = np.array([[0, 1], [3, 2]])
_QUADRANT_PAIRS = list(combinations(range(4), 2))
_FIRST_QUADRANTS, _SECOND_QUADRANTS = np.array(_QUADRANT_PAIRS).T


def compute_quadrant_centers(pixels: UInt8Array) -> Float64Array:
    """Return the centers of mass of the RGB image `pixels` as (3 channels, 4 quadrants, x and y), in pixels.

    If a side is odd, the middle row or column contributes half to each adjacent quadrant. A quadrant with zero mass
    gets its geometric center.
    """
    pixel_rows = np.ascontiguousarray(pixels).reshape(len(pixels), -1)
    centers = np.empty((3, 4, 2))
    _compute_centers(pixel_rows, np.zeros((2, 2, pixel_rows.shape[1]), np.uint32), centers)
    return centers


def compute_centroid_distances(pixels: UInt8Array) -> Float64Array:
    """Return the 18 centroid distances r12 … b34 of the RGB image `pixels`, divided by its diagonal.

    For each of R, G and B, the quadrant pairs are 12, 13, 14, 23, 24 and 34.
    """
    points = compute_quadrant_centers(pixels).view(np.complex128)[..., 0]
    distances: Float64Array = np.abs(points.take(_FIRST_QUADRANTS, -1) - points.take(_SECOND_QUADRANTS, -1)).ravel()
    return distances / math.hypot(*pixels.shape[:2])


@cache
def get_centroid_permutations() -> IndexArray:
    """Return (8, 18) `permutations`: `apply_orientation(image, o)` has the distances `distances[permutations[o]]`."""
    permutations = np.empty((len(ORIENTATIONS), 3, len(_QUADRANT_PAIRS)), np.intp)
    for orientation, permutation in enumerate(permutations):
        source_quadrants = dict(zip(_QUADRANTS.flat, apply_orientation(_QUADRANTS, orientation).flat, strict=True))
        pairs = [
            _QUADRANT_PAIRS.index(tuple(sorted((source_quadrants[a], source_quadrants[b])))) for a, b in _QUADRANT_PAIRS
        ]
        permutation[:] = np.arange(3)[:, None] * len(_QUADRANT_PAIRS) + pairs
    permutations.flags.writeable = False
    return permutations.reshape(len(ORIENTATIONS), -1)


@kernel(inline="always")
def _count_halves(side: int, index: int, length: int) -> int:
    """Return how many halves (0 to 2) of row or column `index` lie in half `side` (0 or 1) of an axis of `length`."""
    first_side_halves = min(2, max(0, length - 2 * index))
    return 2 - first_side_halves if side else first_side_halves


@kernel()
def _compute_centers(pixel_rows: UInt8Array, sums: UInt32Array, centers: Float64Array) -> None:
    """Fill `centers` (3, 4, 2) from `pixel_rows` (height, 3 · width). `sums` is zeroed scratch space."""
    height, width = pixel_rows.shape[0], pixel_rows.shape[1] // 3
    for is_bottom in range(2):
        # Summing each column first puts nearly all the work in one loop that vectorizes.
        masses, moments = sums[is_bottom, 0], sums[is_bottom, 1]
        for y in range(height):
            weight = _count_halves(is_bottom, y, height)
            if weight:
                pixel_row = pixel_rows[y]
                for i in range(pixel_row.size):
                    masses[i] += weight * pixel_row[i]
                    moments[i] += weight * y * pixel_row[i]
        for is_right in range(2):
            for channel in range(3):
                mass = x_moment = y_moment = 0
                for x in range(width):
                    weight = _count_halves(is_right, x, width)
                    mass += weight * masses[3 * x + channel]
                    x_moment += weight * x * masses[3 * x + channel]
                    y_moment += weight * moments[3 * x + channel]
                center = centers[channel, _QUADRANTS[is_bottom, is_right]]
                center[0] = x_moment / mass + 0.5 if mass else width * (0.25 + is_right / 2)
                center[1] = y_moment / mass + 0.5 if mass else height * (0.25 + is_bottom / 2)
