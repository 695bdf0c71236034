"""Soft-binned histograms. Linear interpolation between adjacent bins makes a histogram continuous in its inputs."""

import numpy as np
from numpy import float32, uint32

from sqlcbir.arrays import Float32Array
from sqlcbir.jit import kernel

# (lower bin, upper bin, fraction of the weight that goes to the upper bin, in [0, 1])
type BinPosition = tuple[uint32, uint32, float32]


@kernel()
def locate_linear_bins(value: float32, first_center: float, last_center: float, bin_count: int) -> BinPosition:
    """Return the position of `value` among `bin_count` bins centered evenly from `first_center` to `last_center`.

    A value outside that range is clamped to the nearest bin.
    """
    position = (value - float32(first_center)) * float32((bin_count - 1) / (last_center - first_center))
    position = min(max(position, float32(0)), float32(bin_count - 1))
    lower = uint32(min(np.int32(position), np.int32(bin_count - 2)))
    return lower, uint32(lower + 1), position - float32(lower)


@kernel()
def locate_circular_bins(revolutions: float32, bin_count: int) -> BinPosition:
    """Return the position of the angle `revolutions` (>= 0) among `bin_count` circular bins; bin 0 is centered on 0."""
    position = revolutions * float32(bin_count)
    lower = np.int32(position)
    return uint32(lower) % uint32(bin_count), uint32(lower + 1) % uint32(bin_count), position - float32(lower)


@kernel()
def accumulate_1d(histogram: Float32Array, position: BinPosition, weight: float32) -> None:
    """Add `weight` to the 1-D `histogram`, interpolated linearly between the two bins of `position`."""
    lower, upper, fraction = position
    histogram[lower] += weight - weight * fraction
    histogram[upper] += weight * fraction


@kernel()
def accumulate_2d(histogram: Float32Array, row: BinPosition, column: BinPosition, weight: float32) -> None:
    """Add `weight` to the 2-D `histogram` at (`row`, `column`), with bilinear interpolation."""
    accumulate_1d(histogram[row[0]], column, weight - weight * row[2])
    accumulate_1d(histogram[row[1]], column, weight * row[2])


@kernel()
def accumulate_3d(
    histogram: Float32Array, layer: BinPosition, row: BinPosition, column: BinPosition, weight: float32
) -> None:
    """Add `weight` to the 3-D `histogram` at (`layer`, `row`, `column`), with trilinear interpolation."""
    accumulate_2d(histogram[layer[0]], row, column, weight - weight * layer[2])
    accumulate_2d(histogram[layer[1]], row, column, weight * layer[2])


@kernel()
def approximate_angle(x: float32, y: float32) -> float32:
    """Return the angle of (`x`, `y`) in revolutions, in [0, 1], to within 0.3°. Unlike `arctan2`, this vectorizes.

    The result is exact at multiples of 45°, so it is continuous across octants and symmetric under reflection.
    """
    slope = min(abs(x), abs(y)) / (max(abs(x), abs(y)) + float32(1e-20))
    revolutions: float32 = slope * (float32(0.125) + float32(0.0435) * (float32(1) - slope))
    revolutions = float32(0.25) - revolutions if abs(y) > abs(x) else revolutions
    revolutions = float32(0.5) - revolutions if x < 0 else revolutions
    return float32(1) - revolutions if y < 0 else revolutions
