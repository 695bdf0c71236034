"""The similarity of two images' principal color clusters, compared rank by rank.

It is from Chen, Wang and Wang, "An image retrieval method based on controllable feature":

    ADRC = Σ |p1ᵢ − p2ᵢ| / max(Σ |p1ᵢ|, Σ |p2ᵢ|)
    ADRP = Σ |n1ᵢ − n2ᵢ| / max(Σ n1ᵢ, Σ n2ᵢ)
    S    = w (1 − ADRC) + (1 − w) (1 − ADRP)

Both are ratios, so the stored integers need no scaling. A missing cluster is stored as zeros, and 0/0 is taken as 0.
"""

import math

import numpy as np

from sqlcbir.arrays import Float64Array, IndexArray, Int16Array
from sqlcbir.descriptors.serialization import blob
from sqlcbir.descriptors.serialization.blob import is_valid_blob
from sqlcbir.jit import kernel
from sqlcbir.validation import parse_integer, parse_number

DEFAULT_W = 0.5
DEFAULT_N = 2  # Gives the best retrieval on the Wang data set.
_INT16_OFFSET = blob.CLUSTERS_SLICE.start // 2


def parse_settings(w: object = None, n: object = None) -> tuple[float, int]:
    """Validate the color weight `w`, in [0, 1], and the cluster count `n`. None selects the default."""
    return (
        parse_number(DEFAULT_W if w is None else w, "the weight w of the clusters method", 0, 1),
        parse_integer(DEFAULT_N if n is None else n, "the number of clusters", 1, blob.MAX_CLUSTERS),
    )


@kernel(inline="always")
def _compute_norm(lightness: float, u: float, v: float) -> float:
    return math.sqrt(lightness * lightness + u * u + v * v)


@kernel(inline="always")
def _compute_similarity(a: Int16Array, b: Int16Array, w: float, n: int) -> float:
    """Return S over the first `n` clusters. `a` and `b` hold (L, u, v, area) for each rank."""
    color_difference = norm_a = norm_b = 0.0
    area_difference = area_a = area_b = 0
    for offset in range(0, 4 * n, 4):
        color_difference += _compute_norm(
            a[offset] - b[offset], a[offset + 1] - b[offset + 1], a[offset + 2] - b[offset + 2]
        )
        norm_a += _compute_norm(a[offset], a[offset + 1], a[offset + 2])
        norm_b += _compute_norm(b[offset], b[offset + 1], b[offset + 2])
        area_difference += abs(a[offset + 3] - b[offset + 3])
        area_a += a[offset + 3]
        area_b += b[offset + 3]
    adrc = color_difference / max(norm_a, norm_b) if color_difference else 0.0
    adrp = area_difference / max(area_a, area_b, 1)
    return w * (1 - adrc) + (1 - w) * (1 - adrp)


@kernel(nogil=False)
def compute_pair_similarity(first: bytes, second: bytes, settings: tuple[float, int]) -> float:
    """Return S for the blobs `first` and `second` under `settings` = (w, n), or NaN if either is invalid."""
    if not (is_valid_blob(first) and is_valid_blob(second)):
        return np.nan
    first_values, second_values = np.frombuffer(first, np.int16), np.frombuffer(second, np.int16)
    return _compute_similarity(first_values[_INT16_OFFSET:], second_values[_INT16_OFFSET:], settings[0], settings[1])


@kernel()
def compute_similarities(clusters: Int16Array, rows: IndexArray, example: Int16Array, w: float, n: int) -> Float64Array:
    """Return S between `example` and each of `rows` of the (image_count, 32) array `clusters`."""
    scores = np.empty(len(rows))
    for index in range(len(rows)):
        scores[index] = _compute_similarity(clusters[rows[index]], example, w, n)
    return scores


def explain_score(image: bytes, example: bytes, w: float, n: int) -> dict[str, dict[str, float]]:
    """Return the components 1 − ADRC and 1 − ADRP for the blobs `image` and `example`, each with its weight."""
    return {
        "color": {"score": compute_pair_similarity(image, example, (1.0, n)), "weight": w},
        "structure": {"score": compute_pair_similarity(image, example, (0.0, n)), "weight": 1 - w},
    }
