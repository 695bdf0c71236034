"""Orientation assignment and patch descriptors, invariant to rotation, scale and contrast.

The descriptor is SIFT (Lowe, 2004) with the normalization of RootSIFT (Arandjelović and Zisserman, 2012): a histogram
of gradients in 8 directions for each of 4 × 4 cells.
"""

from functools import cache

import numpy as np
from numpy import float32

from sqlcbir.arrays import Float32Array, IndexArray
from sqlcbir.descriptors.keypoints.scale_space import BASE_SIGMA, LEVELS_PER_OCTAVE
from sqlcbir.jit import kernel

DESCRIPTOR_SIZE = 128
_GRID_SIDE, _DIRECTION_BINS = 4, 8
_PATCH_SIDE = 16  # Gradient samples per side of the patch.
_DESCRIPTOR_SPACING = 0.65  # Distance between samples, in units of the keypoint's σ.
_ANGLE_BINS = 36
_NO_ANGLE = -9.0  # Sentinel. NaN is unusable because these kernels are compiled with fastmath.
_ANGLE_SPACING = 0.5  # Orientation assignment uses a smaller patch.
_ROW_STRIDE = _PATCH_SIDE + 2
# Patches are flattened, including a margin, so that each step is a single loop over all pixels.
_GRADIENT_COUNT = _PATCH_SIDE * _ROW_STRIDE


def assign_angles(
    levels: Float32Array, peaks: Float32Array, secondary_peak_ratio: float
) -> tuple[IndexArray, Float32Array]:
    """Return the dominant gradient directions at `peaks` (n, 4) in the octave `levels`: peak indexes, and radians.

    A peak gets a second direction if that direction's histogram value exceeds `secondary_peak_ratio` times the first's.
    """
    angles = np.full((len(peaks), 2), _NO_ANGLE, float32)
    _fill_angles(levels, peaks, _get_gaussian_window(), float32(secondary_peak_ratio), angles)
    peak_indexes, _ = assigned = np.nonzero(angles != _NO_ANGLE)
    return peak_indexes, angles[assigned]


def compute_descriptors(levels: Float32Array, peaks: Float32Array, angles: Float32Array) -> Float32Array:
    """Return the descriptors of `peaks` (n, 4) at `angles` (n,) in the octave `levels`.

    The result is (n, 128) with unit L2 norm, ordered by cell row, cell column and direction.
    """
    out = np.empty((len(peaks), _GRID_SIDE, _GRID_SIDE, _DIRECTION_BINS), float32)
    _fill_descriptors(levels, peaks, angles, _get_cell_weights(), out)
    return out.reshape(-1, DESCRIPTOR_SIZE)


def get_mirror_permutation() -> IndexArray:
    """Return the `permutation` for which `descriptor[permutation]` describes the same patch in the mirrored image."""
    cells = np.arange(DESCRIPTOR_SIZE).reshape(_GRID_SIDE, _GRID_SIDE, _DIRECTION_BINS)
    return cells[::-1, :, -np.arange(_DIRECTION_BINS)].ravel()


@cache
def _get_gaussian_window() -> Float32Array:
    """Return a circular Gaussian window over a flattened patch. It is 0 in the margin."""
    offsets = np.arange(_ROW_STRIDE) - (_PATCH_SIDE - 1) / 2
    squared_radii = offsets[:_PATCH_SIDE, None] ** 2 + offsets**2
    return np.asarray(np.exp(-squared_radii / 32) * (squared_radii < (_PATCH_SIDE / 2) ** 2), float32).ravel()


@cache
def _get_cell_weights() -> Float32Array:
    """Return the (4, 16) weight of each row or column of gradients in each row or column of cells."""
    positions = (np.arange(_PATCH_SIDE) + 0.5) * _GRID_SIDE / _PATCH_SIDE - 0.5
    linear_weights = np.maximum(0, 1 - np.abs(positions - np.arange(_GRID_SIDE)[:, None]))
    return np.asarray(linear_weights * np.exp(-((positions - 1.5) ** 2) / 8), float32)


@kernel(fastmath=True)
def _sample_gradients(
    levels: Float32Array, peak: Float32Array, angle: np.float32, spacing: float, patch: Float32Array, out: Float32Array
) -> None:
    """Sample `patch` around `peak`, rotated by `angle`, and fill the rows of `out` with dx, dy and the magnitude."""
    plane = levels[max(0, int(peak[2] - 0.5))]
    rows, columns = plane.shape
    pixels, stride = plane.ravel(), np.uint32(columns)
    step = spacing * BASE_SIGMA * 2 ** (peak[2] / LEVELS_PER_OCTAVE)
    cos, sin = float32(step * np.cos(angle)), float32(step * np.sin(angle))
    center_x, center_y = peak[0], peak[1]
    max_x, max_y, half = float32(columns - 1.001), float32(rows - 1.001), float32((_ROW_STRIDE - 1) / 2)
    for i in range(_ROW_STRIDE * _ROW_STRIDE):
        row = np.uint32(i) // np.uint32(_ROW_STRIDE)
        u, v = float32(np.int32(i - row * _ROW_STRIDE)) - half, float32(np.int32(row)) - half
        x = min(max(center_x + cos * u - sin * v, float32(0)), max_x)
        y = min(max(center_y + sin * u + cos * v, float32(0)), max_y)
        left, top = np.int32(x), np.int32(y)
        offset = np.uint32(np.uint32(top) * stride + np.uint32(left))
        x_fraction, y_fraction = x - float32(left), y - float32(top)
        upper = pixels[offset] + x_fraction * (pixels[offset + np.uint32(1)] - pixels[offset])
        lower = pixels[offset + stride] + x_fraction * (
            pixels[offset + stride + np.uint32(1)] - pixels[offset + stride]
        )
        patch[i] = upper + y_fraction * (lower - upper)
    dx, dy, magnitudes = out[0], out[1], out[2]
    for i in range(_GRADIENT_COUNT):
        dx[i] = patch[i + _ROW_STRIDE + 2] - patch[i + _ROW_STRIDE]
        dy[i] = patch[i + 2 * _ROW_STRIDE + 1] - patch[i + 1]
        magnitudes[i] = np.sqrt(dx[i] * dx[i] + dy[i] * dy[i])


@kernel(fastmath=True)
def _fill_angles(
    levels: Float32Array,
    peaks: Float32Array,
    window: Float32Array,
    secondary_peak_ratio: np.float32,
    angles: Float32Array,
) -> None:
    """Write the primary and, if there is one, the secondary direction of each of `peaks` to `angles` (n, 2)."""
    patch, gradients = np.zeros(_ROW_STRIDE * _ROW_STRIDE + 2, float32), np.empty((3, _GRADIENT_COUNT), float32)
    dx, dy, magnitudes = gradients[0], gradients[1], gradients[2]
    bin_positions, histogram, padded = (
        np.empty(_GRADIENT_COUNT, float32),
        np.empty(_ANGLE_BINS + 2, float32),
        np.empty(_ANGLE_BINS + 2, float32),
    )
    for peak_index in range(len(peaks)):
        _sample_gradients(levels, peaks[peak_index], float32(0), _ANGLE_SPACING, patch, gradients)
        for i in range(_GRADIENT_COUNT):
            # A vectorizable arctangent in units of 90°, accurate to 1°.
            ratio = (abs(dy[i]) - abs(dx[i])) / (abs(dy[i]) + abs(dx[i]) + float32(1e-9))
            quadrants = float32(0.5) + ratio * (float32(0.625) - float32(0.125) * ratio * ratio)
            quadrants = float32(2) - quadrants if dx[i] < 0 else quadrants
            bin_positions[i] = (float32(4) - quadrants if dy[i] < 0 else quadrants) * float32(_ANGLE_BINS / 4)
            magnitudes[i] *= window[i]
        histogram[:] = 0
        for i in range(_GRADIENT_COUNT):
            histogram[np.uint32(bin_positions[i] + float32(0.5))] += magnitudes[i]
        histogram[0] += histogram[_ANGLE_BINS]
        for _ in range(3):
            for i in range(_ANGLE_BINS):
                padded[i + 1] = histogram[i]
            padded[0], padded[_ANGLE_BINS + 1] = histogram[_ANGLE_BINS - 1], histogram[0]
            for i in range(_ANGLE_BINS):
                histogram[i] = padded[i] + padded[i + 1] + padded[i + 2]
        max_value = second_value = float32(0)
        for i in range(_ANGLE_BINS):
            previous, value, following = (
                histogram[(i + _ANGLE_BINS - 1) % _ANGLE_BINS],
                histogram[i],
                histogram[(i + 1) % _ANGLE_BINS],
            )
            if value > previous and value >= following and value > second_value:
                angle = (i + 0.5 * (following - previous) / (2 * value - previous - following)) * (
                    2 * np.pi / _ANGLE_BINS
                )
                if value > max_value:
                    max_value, second_value, angles[peak_index, 0], angles[peak_index, 1] = (
                        value,
                        max_value,
                        angle,
                        angles[peak_index, 0],
                    )
                else:
                    second_value, angles[peak_index, 1] = value, angle
        if second_value <= secondary_peak_ratio * max_value:
            angles[peak_index, 1] = _NO_ANGLE


@kernel(fastmath=True)
def _fill_descriptors(
    levels: Float32Array, peaks: Float32Array, angles: Float32Array, weights: Float32Array, out: Float32Array
) -> None:
    """Write the descriptors of `peaks` to `out` (n, 4, 4, 8). `weights` comes from `_get_cell_weights`."""
    patch, gradients = np.zeros(_ROW_STRIDE * _ROW_STRIDE + 2, float32), np.empty((3, _GRADIENT_COUNT), float32)
    dx, dy, magnitudes = gradients[0], gradients[1], gradients[2]
    responses, row_sums = np.empty(_GRADIENT_COUNT, float32), np.empty(_PATCH_SIDE, float32)
    for peak_index in range(len(peaks)):
        _sample_gradients(levels, peaks[peak_index], angles[peak_index], _DESCRIPTOR_SPACING, patch, gradients)
        total = float32(1e-9)
        for direction in range(_DIRECTION_BINS):
            cos, sin = float32(np.cos(direction * np.pi / 4)), float32(np.sin(direction * np.pi / 4))
            for i in range(_GRADIENT_COUNT):
                # A gradient contributes to the direction bins within 53° of it.
                responses[i] = max(cos * dx[i] + sin * dy[i] - float32(0.6) * magnitudes[i], float32(0))
            for row in range(_GRID_SIDE):
                for x in range(_PATCH_SIDE):
                    weighted_sum = float32(0)
                    for y in range(_PATCH_SIDE):
                        weighted_sum += weights[row, y] * responses[y * _ROW_STRIDE + x]
                    row_sums[x] = weighted_sum
                for column in range(_GRID_SIDE):
                    weighted_sum = float32(0)
                    for x in range(_PATCH_SIDE):
                        weighted_sum += weights[column, x] * row_sums[x]
                    out[peak_index, row, column, direction] = weighted_sum
                    total += weighted_sum
        descriptor = out[peak_index].ravel()
        for i in range(DESCRIPTOR_SIZE):
            descriptor[i] = np.sqrt(descriptor[i] / total)
