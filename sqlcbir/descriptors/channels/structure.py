"""The `structure` channel: the spatial distribution of edges and brightness, and region sizes. Hue-invariant."""

import numpy as np
from numpy import float32

from sqlcbir.arrays import Float32Array
from sqlcbir.descriptors.channels.blocks import (
    ChannelInputs,
    MeasurementBlock,
    permute_cells_and_directions,
    permute_relative_angles,
)
from sqlcbir.descriptors.channels.structure_tensor import TENSOR_SIDE
from sqlcbir.descriptors.ops.binning import (
    accumulate_1d,
    accumulate_2d,
    accumulate_3d,
    approximate_angle,
    locate_circular_bins,
    locate_linear_bins,
)
from sqlcbir.descriptors.ops.pooling import compute_cell_weights
from sqlcbir.descriptors.orientation import apply_orientation
from sqlcbir.jit import kernel

_LINE_GRID_SIDE, _DIRECTION_BINS = 3, 4
_BRIGHTNESS_GRID_SIDE = 4
_RADIUS_BINS = 4
_SIZE_BINS = 12

BLOCKS = (
    MeasurementBlock(
        "line grid", (_LINE_GRID_SIDE, _LINE_GRID_SIDE, _DIRECTION_BINS), 0.69, permute_cells_and_directions
    ),
    MeasurementBlock("outline", (_RADIUS_BINS, _DIRECTION_BINS), 0.12, permute_relative_angles),
    MeasurementBlock("light grid", (_BRIGHTNESS_GRID_SIDE, _BRIGHTNESS_GRID_SIDE), 0.15, apply_orientation),
    MeasurementBlock("region sizes", (_SIZE_BINS,), 0.04),
)

_BRIGHTNESS_WEIGHTS = compute_cell_weights(TENSOR_SIDE, _BRIGHTNESS_GRID_SIDE)


def measure_blocks(inputs: ChannelInputs) -> list[Float32Array]:
    """Return the raw measurements of the image `inputs`, one array for each of `BLOCKS`."""
    gradients = inputs.gradients
    line_grid = np.zeros((_LINE_GRID_SIDE, _LINE_GRID_SIDE, _DIRECTION_BINS), float32)
    outline = np.zeros((_RADIUS_BINS, _DIRECTION_BINS), float32)
    _accumulate_edges(*gradients[2:], np.empty((2, TENSOR_SIDE), float32), line_grid, outline)
    brightness_grid = _BRIGHTNESS_WEIGHTS @ gradients.brightness @ _BRIGHTNESS_WEIGHTS.T
    brightness_grid -= brightness_grid.sum() / brightness_grid.size
    sizes = np.zeros(_SIZE_BINS, float32)
    _accumulate_region_sizes(inputs.region_fractions.astype(float32), sizes)
    # `outline` and `brightness_grid` are normalized by their totals, which makes them exposure-invariant. The added
    # constants limit noise amplification in a nearly blank image.
    return [
        line_grid / (line_grid + float32(0.01)),
        np.sqrt(outline / (outline.sum() + float32(0.1))),
        brightness_grid / (np.abs(brightness_grid).sum() + float32(8 * brightness_grid.size)),
        sizes.cumsum(),
    ]


@kernel()
def _accumulate_edges(
    gradient_magnitude: Float32Array,
    coherence: Float32Array,
    direction: Float32Array,
    scratch: Float32Array,
    line_grid: Float32Array,
    outline: Float32Array,
) -> None:
    """Add each pixel to `line_grid` (row, column, direction) and `outline` (radius, angle relative to the radius)."""
    pixel_weight = float32(1 / TENSOR_SIDE**2)
    for row in range(TENSOR_SIDE):
        y = _normalize_coordinate(row)
        for column in range(TENSOR_SIDE):
            x = _normalize_coordinate(column)
            scratch[0, column] = np.sqrt(x * x + y * y)
            scratch[1, column] = direction[row, column] + float32(1) - approximate_angle(x * x - y * y, (x + x) * y)
        for column in range(TENSOR_SIDE):
            accumulate_3d(
                line_grid,
                locate_linear_bins(y, -0.55, 0.55, _LINE_GRID_SIDE),
                locate_linear_bins(_normalize_coordinate(column), -0.55, 0.55, _LINE_GRID_SIDE),
                locate_circular_bins(direction[row, column], _DIRECTION_BINS),
                coherence[row, column] * coherence[row, column] * pixel_weight,
            )
            radius_bins, angle_bins = (
                locate_linear_bins(scratch[0, column], 0.25, 1.1, _RADIUS_BINS),
                locate_circular_bins(scratch[1, column], _DIRECTION_BINS),
            )
            accumulate_2d(outline, radius_bins, angle_bins, gradient_magnitude[row, column] * pixel_weight)


@kernel()
def _normalize_coordinate(index: int) -> float32:
    """Map the row or column `index` to (−1, 1), with 0 at the image center."""
    return float32(2 * index + 1 - TENSOR_SIDE) * float32(1 / TENSOR_SIDE)


@kernel()
def _accumulate_region_sizes(area_fractions: Float32Array, histogram: Float32Array) -> None:
    """Add each of `area_fractions` to `histogram`, binned by its log2. The last bin is the entire image."""
    for fraction in area_fractions:
        accumulate_1d(histogram, locate_linear_bins(np.log2(fraction), 1.0 - _SIZE_BINS, 0.0, _SIZE_BINS), fraction)
