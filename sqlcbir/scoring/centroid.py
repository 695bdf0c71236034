"""The distance between colour-mass centroids: D = ‖d_query − d_image‖ / √18.

It is from Sun and Wu, "Image Retrieval Systems based on Multidimensional Color-Mass-Center Spatial Feature".
"""

import math

import numpy as np

from sqlcbir.arrays import Float64Array, Int16Array, UInt8Array
from sqlcbir.descriptors.centroids import get_centroid_permutations
from sqlcbir.descriptors.serialization import blob
from sqlcbir.descriptors.serialization.blob import CENTROID_STEPS, is_valid_blob
from sqlcbir.jit import kernel

_DIMENSION_COUNT = 18
_INT16_OFFSET = blob.CENTROIDS_SLICE.start // 2


def pack_permutations(any_orientation: bool) -> bytes:
    """Return the concatenated permutations of the query's 18 values: eight with `any_orientation`, otherwise one."""
    return get_centroid_permutations()[: None if any_orientation else 1].astype(np.uint8).tobytes()


@kernel(inline="always")
def _compute_min_distance(image: Int16Array, query: Int16Array, permutations: bytes) -> tuple[float, int]:
    """Return the minimum D over the `permutations` of `query`, and the index of that permutation."""
    min_squared_sum, best_orientation = 1 << 62, 0
    for orientation in range(len(permutations) // _DIMENSION_COUNT):
        squared_sum = 0
        for index in range(_DIMENSION_COUNT):
            delta = image[index] - query[permutations[orientation * _DIMENSION_COUNT + index]]
            squared_sum += delta * delta
        if squared_sum < min_squared_sum:
            min_squared_sum, best_orientation = squared_sum, orientation
    return math.sqrt(min_squared_sum / _DIMENSION_COUNT) / CENTROID_STEPS, best_orientation


@kernel(nogil=False)
def compute_pair_distance(first: bytes, second: bytes, permutations: bytes) -> float:
    """Return D for the features blobs `first` and `second`, or NaN if either is invalid."""
    if not (is_valid_blob(first) and is_valid_blob(second)):
        return np.nan
    first_values, second_values = np.frombuffer(first, np.int16), np.frombuffer(second, np.int16)
    return _compute_min_distance(first_values[_INT16_OFFSET:], second_values[_INT16_OFFSET:], permutations)[0]


@kernel()
def compute_distances(centroids: Int16Array, query: Int16Array, permutations: bytes) -> tuple[Float64Array, UInt8Array]:
    """Return the minimum D between `query` and each row of the (n, 18) `centroids`, and its orientation index."""
    min_distances, orientations = np.empty(len(centroids)), np.empty(len(centroids), np.uint8)
    for row in range(len(centroids)):
        min_distances[row], orientations[row] = _compute_min_distance(centroids[row], query, permutations)
    return min_distances, orientations
