"""The `layout` channel: the spatial distribution of color."""

import numpy as np
from numpy import float32

from sqlcbir.arrays import Float32Array, IndexArray
from sqlcbir.descriptors.centroids import get_centroid_permutations
from sqlcbir.descriptors.channels.blocks import ChannelInputs, MeasurementBlock
from sqlcbir.descriptors.channels.color import LUV_SIDE
from sqlcbir.descriptors.ops.pooling import compute_cell_weights
from sqlcbir.descriptors.orientation import apply_orientation

_GRID_SIDE = 3


def _permute_centroids(indexes: IndexArray, orientation: int) -> IndexArray:
    return np.asarray(indexes[get_centroid_permutations()[orientation]])


BLOCKS = (
    MeasurementBlock(
        "color grid", (_GRID_SIDE, _GRID_SIDE, 3), 0.72, apply_orientation, decorrelated=False, norm_exponent=0.3
    ),
    # The absolute deviation among the grid cells, in L, u and v.
    MeasurementBlock("patchiness", (3,), 0.06),
    MeasurementBlock("centroids", (18,), 0.22, _permute_centroids),
)

GRID_WEIGHTS = compute_cell_weights(LUV_SIDE // 2, _GRID_SIDE)


def measure_blocks(inputs: ChannelInputs) -> list[Float32Array]:
    """Return the raw measurements of the image `inputs`, one array for each of `BLOCKS`."""
    grid = (GRID_WEIGHTS @ compress_chroma(inputs.half_luv) @ GRID_WEIGHTS.T).transpose(1, 2, 0)
    cells = grid.reshape(-1, 3)
    cell_deviation = np.abs(cells - cells.sum(axis=0) / len(cells)).sum(axis=0)
    return [grid, cell_deviation, inputs.centroids.astype(float32)]


def compress_chroma(luv: Float32Array) -> Float32Array:
    """Return the planes `luv` (3, …) with L divided by 50 and (u, v) compressed into the unit disk.

    Hue then outweighs chroma, so a pale sky still matches a sky and a small vivid area does not dominate its cell.
    """
    lightness, u, v = luv
    compressed: Float32Array = luv / (np.sqrt(u * u + v * v) + float32(12))
    compressed[0] = lightness * float32(1 / 50)
    return compressed
