"""Brightness and structure-tensor features: the inputs of the hue-invariant channels."""

from typing import NamedTuple

import numpy as np
from numpy import float32
from PIL import Image

from sqlcbir.arrays import Float32Array, UInt8Array
from sqlcbir.descriptors.ops.binning import approximate_angle
from sqlcbir.descriptors.ops.pooling import pool_2x2
from sqlcbir.jit import kernel

# Every image is resized to a square of this side. It is smaller than the decoded thumbnail, so the thumbnail's
# resampling filter has little effect, and a half-size copy of even a small photo retains all of its detail.
FINE_SIDE = 128
TENSOR_SIDE = FINE_SIDE // 2

# Grayscale conversion preserves luma, and hue rotation approximately preserves the mean of R, G and B. No single
# formula is invariant to both, so brightness is the average of the two.
_RED_WEIGHT, _GREEN_WEIGHT, _BLUE_WEIGHT = (float32((luma + 1 / 3) / 2) for luma in (0.299, 0.587, 0.114))


class GradientFeatures(NamedTuple):
    """Per-pixel features of an image. All planes except `fine_brightness` have the side `TENSOR_SIDE`."""

    fine_brightness: Float32Array  # side `FINE_SIDE`, in [0, 255]
    brightness: Float32Array
    gradient_magnitude: Float32Array  # square root of the local mean gradient: 0 if uniform, 5 in foliage
    coherence: Float32Array  # 0 for isotropic gradients, approaching 1 along a straight edge
    # doubled gradient angle in revolutions: 0 and 1 at a vertical edge, 0.5 at a horizontal edge
    direction: Float32Array


def compute_gradient_features(pixels: UInt8Array) -> GradientFeatures:
    """Return the gradient features of the RGB image `pixels` (rows, columns, 3), which may have any size."""
    brightness = np.empty(pixels.shape[:2], float32)
    _compute_brightness(pixels.ravel(), brightness.ravel())
    fine_brightness = np.array(Image.fromarray(brightness).resize((FINE_SIDE, FINE_SIDE), Image.Resampling.BILINEAR))
    fine_tensor = np.empty((3, FINE_SIDE, FINE_SIDE), float32)
    _compute_structure_tensor(fine_brightness, np.empty((2, FINE_SIDE + 2), float32), fine_tensor)
    edges = np.empty((3, TENSOR_SIDE, TENSOR_SIDE), float32)
    _decompose_tensor(pool_2x2(fine_tensor), np.empty((3, TENSOR_SIDE + 2), float32), edges)
    return GradientFeatures(fine_brightness, pool_2x2(fine_brightness), *edges)


@kernel()
def _compute_brightness(rgb: UInt8Array, out: Float32Array) -> None:
    for i in range(out.size):
        out[i] = (
            _RED_WEIGHT * float32(rgb[3 * i])
            + _GREEN_WEIGHT * float32(rgb[3 * i + 1])
            + _BLUE_WEIGHT * float32(rgb[3 * i + 2])
        )


@kernel()
def _compute_structure_tensor(plane: Float32Array, padded_rows: Float32Array, tensor: Float32Array) -> None:
    """Fill `tensor` with (gx² − gy², 2 gx gy, gx² + gy²) / (|g| + 1), where g is the Scharr gradient of `plane`.

    The first two components are g with its angle doubled, so the opposite edges of a line add instead of cancelling.
    `padded_rows` is scratch space.
    """
    smoothed, derivative = padded_rows[0], padded_rows[1]
    outer, inner = float32(3 / 32), float32(10 / 32)
    for y in range(FINE_SIDE):
        above, below = plane[max(y - 1, 0)], plane[min(y + 1, FINE_SIDE - 1)]
        for x in range(FINE_SIDE):
            smoothed[x + 1] = outer * (above[x] + below[x]) + inner * plane[y, x]
            derivative[x + 1] = below[x] - above[x]
        _replicate_edges(padded_rows)
        for x in range(FINE_SIDE):
            gx = smoothed[x + 2] - smoothed[x]
            gy = outer * (derivative[x] + derivative[x + 2]) + inner * derivative[x + 1]
            energy = gx * gx + gy * gy
            damping = float32(1) / (np.sqrt(energy) + float32(1))
            tensor[0, y, x] = (gx * gx - gy * gy) * damping
            tensor[1, y, x] = (gx + gx) * gy * damping
            tensor[2, y, x] = energy * damping


@kernel()
def _decompose_tensor(tensor: Float32Array, padded_rows: Float32Array, edges: Float32Array) -> None:
    """Smooth `tensor` with a 1-2-1 filter, and fill `edges` with gradient magnitude, coherence and direction."""
    for y in range(TENSOR_SIDE):
        above, below = max(y - 1, 0), min(y + 1, TENSOR_SIDE - 1)
        for component in range(3):
            for x in range(TENSOR_SIDE):
                padded_rows[component, x + 1] = _smooth_121(
                    tensor[component, above, x], tensor[component, y, x], tensor[component, below, x]
                )
        _replicate_edges(padded_rows)
        for x in range(TENSOR_SIDE):
            cos_term = _smooth_121(padded_rows[0, x], padded_rows[0, x + 1], padded_rows[0, x + 2])
            sin_term = _smooth_121(padded_rows[1, x], padded_rows[1, x + 1], padded_rows[1, x + 2])
            trace = _smooth_121(padded_rows[2, x], padded_rows[2, x + 1], padded_rows[2, x + 2])
            edges[0, y, x] = np.sqrt(trace)
            # The added 0.5 suppresses the coherence of noise and JPEG block edges in uniform areas.
            edges[1, y, x] = np.sqrt(cos_term * cos_term + sin_term * sin_term) / (trace + float32(0.5))
            edges[2, y, x] = approximate_angle(cos_term, sin_term)


@kernel()
def _smooth_121(previous: float32, middle: float32, following: float32) -> float32:
    return (previous + following) * float32(0.25) + middle * float32(0.5)


@kernel()
def _replicate_edges(padded_rows: Float32Array) -> None:
    for row in range(len(padded_rows)):
        padded_rows[row, 0], padded_rows[row, -1] = padded_rows[row, 1], padded_rows[row, -2]
