"""Average pooling of square planes."""

import numpy as np
from numpy import float32

from sqlcbir.arrays import Float32Array
from sqlcbir.jit import kernel

type Floats = Float32Array


def pool_2x2(planes: Floats) -> Floats:
    """Downsample `planes` (…, n, n) to (…, n / 2, n / 2) by averaging each 2 × 2 block."""
    side = planes.shape[-1]
    out = np.empty((*planes.shape[:-2], side // 2, side // 2), float32)
    _pool_rows(planes.reshape(-1, side), out.reshape(-1, side // 2))
    return out


@kernel()
def _pool_rows(rows: Floats, out: Floats) -> None:
    for y in range(out.shape[0]):
        for x in range(out.shape[1]):
            upper = rows[2 * y, 2 * x] + rows[2 * y, 2 * x + 1]
            lower = rows[2 * y + 1, 2 * x] + rows[2 * y + 1, 2 * x + 1]
            out[y, x] = (upper + lower) * float32(0.25)


def compute_cell_weights(side: int, cell_count: int) -> Floats:
    """Return (`cell_count`, `side`) weights W such that `W @ plane @ W.T` is the mean around each cell of a grid.

    Adjacent cells overlap, so a crop or a translation changes the means gradually.
    """
    positions = np.clip((np.arange(side) + 0.5) / side * cell_count - 0.5, 0, cell_count - 1)
    weights = np.maximum(0, 1 - np.abs(positions - np.arange(cell_count)[:, None]))
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), float32)
