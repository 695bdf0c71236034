"""A stable argsort that is several times as fast as `np.argsort`."""

import numpy as np
from numpy.typing import NDArray

from sqlcbir.arrays import IndexArray


def stable_argsort(values: NDArray[np.number]) -> IndexArray:
    """Return `np.argsort(values, kind="stable")` for 1-D `values` representable as float32, except NaN and −0.

    Each value's bits are packed above its index in an int64, so that NumPy's vectorized integer sort applies.
    """
    bits = np.asarray(values, np.float32).view(np.int32).astype(np.int64)
    # The bit patterns of negative floats are in reverse order, so invert them.
    keys = (bits ^ (bits >> 31 & 0x7FFF_FFFF)) << 32 | np.arange(len(bits))
    return np.asarray(np.sort(keys) & 0xFFFF_FFFF, np.intp)
