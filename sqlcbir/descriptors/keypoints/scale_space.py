"""The keypoint detector: determinant-of-Hessian blobs, which are repeatable across scale, rotation and exposure.

Keypoints are the local maxima over position and scale of the determinant of the Hessian in a Gaussian scale space
(Lindeberg, "Feature detection with automatic scale selection", 1998). Each octave halves the resolution.
"""

from collections.abc import Iterator

import numpy as np
from numpy import float32

from sqlcbir.arrays import BoolArray, Float32Array
from sqlcbir.descriptors.ops.blur import gaussian_blur
from sqlcbir.jit import kernel

LEVELS_PER_OCTAVE = 2  # An octave has one extra level at each end, for non-maximum suppression.
BASE_SIGMA = 1.2  # The σ of an octave's level 0, in that octave's pixels.
_INPUT_SIGMA = 0.6  # The σ of the blur that a resampled image already has.
_MIN_SIDE = 12
_MARGIN = 3  # Border pixels to skip; half of their blur kernel covers padding.
_MIN_RESPONSE = 0.25  # A weaker peak could be caused by 8-bit quantization.


def build_octaves(gray: Float32Array) -> Iterator[Float32Array]:
    """Yield each octave of `gray` as Gaussian levels (`LEVELS_PER_OCTAVE` + 2, rows, columns).

    Pixel i of an octave corresponds to pixel 2i of the previous octave.
    """
    base_level = gaussian_blur(gray, (BASE_SIGMA**2 - _INPUT_SIGMA**2) ** 0.5)
    while min(base_level.shape) >= _MIN_SIDE:
        levels = np.empty((LEVELS_PER_OCTAVE + 2, *base_level.shape), float32)
        levels[0] = base_level
        for level in range(1, LEVELS_PER_OCTAVE + 2):
            sigma = BASE_SIGMA * (4 ** (level / LEVELS_PER_OCTAVE) - 4 ** ((level - 1) / LEVELS_PER_OCTAVE)) ** 0.5
            gaussian_blur(levels[level - 1], sigma, out=levels[level])
        yield levels
        base_level = levels[LEVELS_PER_OCTAVE, ::2, ::2]


def find_peaks(levels: Float32Array) -> Float32Array:
    """Return the peaks in the octave `levels` as (n, 4): column, row and level (all interpolated), and response."""
    responses = np.zeros_like(levels)
    for level in range(len(levels)):
        _compute_hessian_response(
            levels[level], float32((BASE_SIGMA * 2 ** (level / LEVELS_PER_OCTAVE)) ** 4), responses[level]
        )
    peaks = np.empty((LEVELS_PER_OCTAVE * levels[0].size // 4 + 1, 4), float32)
    return peaks[: _find_local_maxima(responses, np.zeros(levels.shape[2], np.bool_), peaks)]


@kernel(fastmath=True)
def _compute_hessian_response(plane: Float32Array, gain: np.float32, out: Float32Array) -> None:
    """Set `out` to `gain` · |Lxx Lyy − Lxy²| of `plane`, which is large at blobs and saddles and small along edges."""
    for y in range(1, plane.shape[0] - 1):
        above, middle, below, result = plane[y - 1], plane[y], plane[y + 1], out[y]
        for x in range(plane.shape[1] - 2):
            doubled_center = middle[x + 1] + middle[x + 1]
            dxx, dyy = middle[x] + middle[x + 2] - doubled_center, above[x + 1] + below[x + 1] - doubled_center
            dxy = (above[x] + below[x + 2] - above[x + 2] - below[x]) * float32(0.25)
            result[x + 1] = gain * abs(dxx * dyy - dxy * dxy)


@kernel(inline="always")
def _interpolate_peak(previous: float, value: float, following: float) -> float:
    """Return the offset from `value` of the vertex of the parabola through three equally spaced samples."""
    return 0.5 * (following - previous) / (2 * value - previous - following + 1e-9)


@kernel(fastmath=True)
def _find_local_maxima(responses: Float32Array, is_maximum: BoolArray, peaks: Float32Array) -> int:
    """Write the local maxima of `responses` to `peaks` and return their count. `is_maximum` is scratch space."""
    count = 0
    for level in range(1, LEVELS_PER_OCTAVE + 1):
        finer, plane, coarser = responses[level - 1], responses[level], responses[level + 1]
        for y in range(_MARGIN, plane.shape[0] - _MARGIN):
            above, middle, below = plane[y - 1], plane[y], plane[y + 1]
            # This loop is branch-free, so it vectorizes. Few candidates remain for the next loop.
            for x in range(plane.shape[1] - 2):
                value = middle[x + 1]
                exceeds_preceding = (
                    (value > above[x]) & (value > above[x + 1]) & (value > above[x + 2]) & (value > middle[x])
                )
                exceeds_following = (
                    (value >= middle[x + 2]) & (value >= below[x]) & (value >= below[x + 1]) & (value >= below[x + 2])
                )
                is_maximum[x + 1] = exceeds_preceding & exceeds_following & (value > float32(_MIN_RESPONSE))
            for x in range(_MARGIN, plane.shape[1] - _MARGIN):
                if is_maximum[x] and middle[x] > finer[y, x] and middle[x] >= coarser[y, x]:
                    value = middle[x]
                    peaks[count, 0] = x + _interpolate_peak(middle[x - 1], value, middle[x + 1])
                    peaks[count, 1] = y + _interpolate_peak(above[x], value, below[x])
                    peaks[count, 2] = level + _interpolate_peak(finer[y, x], value, coarser[y, x])
                    peaks[count, 3] = value
                    count += 1
    return count
