"""Gaussian blur by separable convolution."""

from functools import cache

import numpy as np
from numpy import float32

from sqlcbir.arrays import Float32Array
from sqlcbir.jit import kernel


def gaussian_blur(plane: Float32Array, sigma: float, out: Float32Array | None = None) -> Float32Array:
    """Return the 2-D `plane` blurred by a Gaussian of `sigma` pixels, as float32. Edge pixels are replicated.

    The result is written to `out`, a contiguous array of the same shape, unless that is None.
    """
    out = np.empty(plane.shape, float32) if out is None else out
    _convolve_separable(np.ascontiguousarray(plane, float32), _get_gaussian_weights(sigma), out)
    return out


@cache
def _get_gaussian_weights(sigma: float) -> Float32Array:
    """Return one half of a normalized Gaussian kernel, center first, truncated at 3 `sigma`."""
    weights = np.exp(-0.5 * (np.arange(int(3 * sigma) + 1) / sigma) ** 2)
    return np.asarray(weights / (2 * weights.sum() - weights[0]), float32)


@kernel(fastmath=True)
def _convolve_separable(plane: Float32Array, weights: Float32Array, out: Float32Array) -> None:
    """Write to `out` the convolution of `plane` with the symmetric half kernel `weights`, along both axes."""
    rows, columns = plane.shape
    radius = len(weights) - 1
    padded = np.empty(columns + 2 * radius, float32)
    line = padded[radius : radius + columns]
    for y in range(rows):
        middle, result, weight = plane[y], out[y], weights[0]
        for x in range(columns):
            line[x] = weight * middle[x]
        for offset in range(1, radius + 1):
            above, below, weight = plane[max(y - offset, 0)], plane[min(y + offset, rows - 1)], weights[offset]
            for x in range(columns):
                line[x] += weight * (above[x] + below[x])
        for x in range(radius):
            padded[x], padded[radius + columns + x] = line[0], line[columns - 1]
        weight = weights[0]
        for x in range(columns):
            result[x] = weight * line[x]
        for offset in range(1, radius + 1):
            left, right, weight = padded[radius - offset :], padded[radius + offset :], weights[offset]
            for x in range(columns):
                result[x] += weight * (left[x] + right[x])
