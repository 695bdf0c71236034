"""Type aliases for NumPy arrays, by dtype. `IndexArray` has the dtype that NumPy uses for indexing."""

import numpy as np
from numpy.typing import NDArray

type BoolArray = NDArray[np.bool_]
type Float32Array = NDArray[np.float32]
type Float64Array = NDArray[np.float64]
type IndexArray = NDArray[np.intp]
type Int16Array = NDArray[np.int16]
type Int32Array = NDArray[np.int32]
type Int64Array = NDArray[np.int64]
type UInt8Array = NDArray[np.uint8]
type UInt16Array = NDArray[np.uint16]
type UInt32Array = NDArray[np.uint32]
type UInt64Array = NDArray[np.uint64]
