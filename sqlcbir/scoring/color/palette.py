"""The similarity between an image's palette and the colors of a query.

Let a be the fraction of the image that belongs to a query color. That color's similarity is

    √(min(a, s) / max(a, s))    if its target fraction is s
    1 − √a                      if its target fraction is 0
    √min(1, a / d)              without a target; d is an equal part of the area that the targets leave

The score is the power mean of these with exponent 1/2, so a little of every color outranks a large area of one.
"""

from functools import lru_cache

import numpy as np

from sqlcbir.arrays import Float32Array, Float64Array, UInt8Array
from sqlcbir.descriptors.palette import COLOR_CODE_COUNT, PALETTE_SIZE, SWATCH_COUNT
from sqlcbir.descriptors.serialization.blob import PALETTE_SLICE, is_valid_blob
from sqlcbir.jit import declare_intrinsic, kernel
from sqlcbir.scoring.color.membership import compute_membership
from sqlcbir.scoring.color.query_parser import QueryColors

_MIN_DEFAULT_FRACTION = 0.05
_PALETTE_OFFSET = PALETTE_SLICE.start
_BYTE_TO_FRACTION = ((np.arange(256) / 255) ** 2).astype(np.float32)
_sum_areas = declare_intrinsic("build_pair_lookup_sum", SWATCH_COUNT, COLOR_CODE_COUNT)


def compute_palette_similarities(palettes: UInt8Array, colors: QueryColors) -> Float64Array:
    """Return a score in [0, 1] against `colors` for each row of the (n, 64) `palettes`."""
    if palettes.shape[1] != PALETTE_SIZE:
        raise ValueError(f"A palette has {PALETTE_SIZE} bytes, not {palettes.shape[1]}.")
    scores = np.zeros(len(palettes))
    _score_palettes(
        np.ascontiguousarray(palettes), *build_color_tables(colors), np.empty(2 * len(palettes), np.float32), scores
    )
    return scores


@lru_cache(maxsize=16)
def build_color_tables(colors: QueryColors) -> tuple[Float32Array, Float32Array]:
    """Return the membership of each palette code in each pair of `colors`, interleaved in a row, and the targets.

    A color without a target fraction gets the negated default fraction.
    """
    memberships = np.array([compute_membership(color) for color in colors])
    memberships /= np.maximum(memberships.sum(axis=0), 1)  # A code that belongs to two colors is split between them.
    fractions = [color.fraction for color in colors if color.fraction is not None]
    default_fraction = max(_MIN_DEFAULT_FRACTION, (1 - sum(fractions)) / max(1, len(colors) - len(fractions)))
    target_fractions = [-default_fraction if color.fraction is None else color.fraction for color in colors]
    pairs = np.pad(memberships, [(0, len(colors) % 2), (0, 0)]).reshape(-1, 2, COLOR_CODE_COUNT).transpose(0, 2, 1)
    return np.ascontiguousarray(pairs.reshape(len(pairs), -1), np.float32), np.array(target_fractions, np.float32)


@kernel(nogil=False)
def compute_blob_palette_similarity(
    features: bytes, memberships: Float32Array, target_fractions: Float32Array
) -> float:
    """Return the score of the blob `features` under the result of `build_color_tables`, or NaN if it is invalid."""
    if not is_valid_blob(features):
        return np.nan
    scores = np.zeros(1)
    palettes = np.frombuffer(features, np.uint8)[_PALETTE_OFFSET : _PALETTE_OFFSET + PALETTE_SIZE].reshape(
        1, PALETTE_SIZE
    )
    _score_palettes(palettes, memberships, target_fractions, np.empty(2, np.float32), scores)
    return float(scores[0])


@kernel()
def _score_palettes(
    palettes: UInt8Array,
    memberships: Float32Array,
    target_fractions: Float32Array,
    areas: Float32Array,
    scores: Float64Array,
) -> None:
    """Write the score of each row of `palettes` to `scores`, which must be zeroed. `areas` is a scratch buffer."""
    full_area = np.float32(1)
    for color in range(target_fractions.size):
        # The table lookups have a separate loop, so that the square roots and divisions below vectorize.
        if color % 2 == 0:
            pair_memberships = memberships[color // 2]
            for row in range(scores.size):
                areas[row], areas[scores.size + row] = _sum_areas(palettes[row], pair_memberships, _BYTE_TO_FRACTION)
        target, color_areas = target_fractions[color], areas[color % 2 * scores.size :]
        for row in range(scores.size):
            area = min(full_area, color_areas[row])
            ratio = min(full_area, area / -target) if target < 0 else min(area, target) / max(area, target)
            similarity = full_area - np.sqrt(area) if target == 0 else np.sqrt(ratio)
            scores[row] += np.sqrt(similarity)
    for row in range(scores.size):
        scores[row] = (scores[row] / target_fractions.size) ** 2
