"""Estimates the noise that separated a copy from its presumed source before the copy was quantized.

Quantization moves a coefficient by at most half a step. Noise with the deviation σ takes a coefficient near a rounding
boundary further, by a total of σ² / 4 for each coefficient per unit of range. Thousands of blocks therefore reveal
noise that is far weaker than one step.
"""

import math
from typing import NamedTuple

import numpy as np

from sqlcbir.arrays import Float32Array, UInt8Array
from sqlcbir.matching.pixels.jpeg_forensics import find_clipped_blocks, sample_dct_blocks

# The five lowest AC frequencies, which depend least on the resampling filter.
LOW_FREQUENCIES = [1, 2, 8, 9, 16]
_MIN_ACTIVITY = 2  # A block with less has no noise to measure.
_MIN_BLOCK_COUNT, _PREFERRED_BLOCK_COUNT = 20, 150
_MAX_EXCESS = 3  # This caps the weight of an edge or a retouched spot.


class ExcessNoise(NamedTuple):
    """A confidence interval of the noise's standard deviation, in DCT coefficients or, equally, in 8-bit levels."""

    lower_bound: float
    upper_bound: float
    activity: float  # The median norm of the measured blocks' AC coefficients. Resampling errors grow with it.


def estimate_excess_noise(copy: UInt8Array, source: UInt8Array, steps: Float32Array) -> ExcessNoise:
    """Compare the flattest blocks of the luma planes `copy` and `source`. `steps` are the 64 of `copy`, or all 0."""
    expected = sample_dct_blocks(source)
    activity = np.linalg.norm(expected[:, 1:], axis=1)
    blocks = np.flatnonzero((activity > _MIN_ACTIVITY) & ~find_clipped_blocks(copy))
    if len(blocks) < _MIN_BLOCK_COUNT:
        return ExcessNoise(0, math.inf, 0)
    blocks = blocks[activity[blocks].argsort(kind="stable")[: max(_PREFERRED_BLOCK_COUNT, len(blocks) // 4)]]
    selection, steps = np.ix_(blocks, LOW_FREQUENCIES), steps[LOW_FREQUENCIES]
    actual, expected = sample_dct_blocks(copy)[selection], expected[selection]
    if steps.all():
        actual = np.rint(actual / steps) * steps
        # Only errors away from 0 count, because encoders round toward 0 by more than half a step.
        excess = np.clip(np.abs(actual - expected) - steps / 2, 0, _MAX_EXCESS)[np.abs(actual) > np.abs(expected)]
        window = np.minimum(steps, 2)
        is_near_boundary = np.abs(np.abs(expected) % steps - steps / 2) <= window / 2
        sample_count = max(1.0, float((is_near_boundary / window).sum()))
        variance = 4 * float(excess.sum()) / sample_count
    else:
        sample_count, variance = (
            actual.size,
            float(np.square(np.minimum(np.abs(actual - expected), _MAX_EXCESS)).mean()),
        )
    deviation, relative_error = variance**0.5, 2 / sample_count**0.5
    return ExcessNoise(
        deviation * (1 - relative_error),
        deviation + relative_error * max(deviation, 1),
        float(np.median(activity[blocks])),
    )
