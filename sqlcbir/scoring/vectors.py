"""Integer distances between the quantized vectors of an optional channel."""

import numpy as np

from sqlcbir.arrays import Float64Array, IndexArray, UInt8Array
from sqlcbir.descriptors.channels.registry import DistanceMetric
from sqlcbir.jit import declare_intrinsic, kernel

_L1_UINT8, _SQUARED_L2_INT16 = int(DistanceMetric.L1_UINT8), int(DistanceMetric.SQUARED_L2_INT16)
_LARGE_BLOCK_SIZE, _SMALL_BLOCK_SIZE = 128, 16
_compute_large_block_l1, _compute_small_block_l1 = (
    declare_intrinsic("build_segment_l1", _LARGE_BLOCK_SIZE),
    declare_intrinsic("build_segment_l1", _SMALL_BLOCK_SIZE),
)
_prefetch, _view_int16 = declare_intrinsic("build_prefetch", 384), declare_intrinsic("build_array_view", "int16")
_PREFETCH_DISTANCE = 4  # In rows.


@kernel(inline="always")
def compute_vector_distance(first: UInt8Array, second: UInt8Array, metric: int) -> int:
    """Return the distance between the equal-length `first` and `second`. `metric` is a `DistanceMetric` value.

    The narrow integer types let LLVM process more values per SIMD instruction.
    """
    total = np.uint32(0)
    if metric == _L1_UINT8:
        large_blocks_end = len(first) - len(first) % _LARGE_BLOCK_SIZE
        for start in range(0, large_blocks_end, _LARGE_BLOCK_SIZE):
            total = np.uint32(total + _compute_large_block_l1(first, second, start)[0])
        for start in range(large_blocks_end, len(first), _SMALL_BLOCK_SIZE):
            total = np.uint32(total + _compute_small_block_l1(first, second, start)[0])
    elif metric == _SQUARED_L2_INT16:
        first_values, second_values = _view_int16(first), _view_int16(second)
        for index in range(len(first_values)):
            delta = np.int16(first_values[index] - second_values[index])
            total = np.uint32(total + delta * delta)
    else:
        for index in range(len(first)):
            low_delta, high_delta = (
                np.int8((first[index] & 15) - (second[index] & 15)),
                np.int8((first[index] >> 4) - (second[index] >> 4)),
            )
            total = np.uint32(total + np.int16(low_delta * low_delta + high_delta * high_delta))
    return int(total)


@kernel(allocates=False)
def add_channel_distances(
    vectors: UInt8Array,
    rows: IndexArray,
    examples: UInt8Array,
    term: tuple[float, float, int],
    totals: Float64Array,
) -> None:
    """Add one channel's weighted distance w_c R_c to `totals`, which is (len(examples), len(rows)).

    `rows` indexes `vectors`. `term` is (w_c / scale_c, scale_c, metric).
    """
    factor, scale, metric = term
    for index in range(len(rows)):
        _prefetch(vectors[rows[min(index + _PREFETCH_DISTANCE, len(rows) - 1)]])
        for example in range(len(examples)):
            totals[example, index] += factor * min(
                compute_vector_distance(vectors[rows[index]], examples[example], metric), scale
            )
