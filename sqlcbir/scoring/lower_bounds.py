"""Lower bounds on the `blend` distance, which prune rows from a search without a full comparison.

For any group of bytes, |Σ a − Σ b| ≤ Σ |a − b|. The L1 distance between group sums is therefore a lower bound on a
channel's L1 distance, and it is tight when the bytes of a group are correlated. The grouping affects only the speed of
a search, never its results.

`terms` parameters come from `blend.compute_built_in_terms`: the weight / scale and the scale of each channel.
"""

import math

import numpy as np

from sqlcbir.arrays import (
    Float32Array,
    Float64Array,
    IndexArray,
    Int32Array,
    Int64Array,
    UInt8Array,
    UInt16Array,
    UInt64Array,
)
from sqlcbir.descriptors.channels.registry import CHANNELS
from sqlcbir.jit import declare_intrinsic, kernel
from sqlcbir.scoring.blend import compute_row_distance, prefetch_row
from sqlcbir.scoring.top_k import GroupedHeap, push_candidate, push_grouped_candidate

LANE_COUNT = 64  # Rows per block. The sums of a block are compared in SIMD lanes.
_GROUP_COUNT = sum(channel.group_count for channel in CHANNELS)
_BLOCK_SIZE = _GROUP_COUNT * LANE_COUNT
_flag_near_rows = declare_intrinsic("build_column_filter", *(channel.group_count for channel in CHANNELS))
_count_bits = declare_intrinsic("build_popcount")
_FIXED_POINT_ONE = 2**14  # A distance of 1. Bounds are rounded down, so they remain lower bounds.
_PREFETCH_DISTANCE = 12  # A candidate row stays queued behind this many others while it is prefetched.
_QUEUE_CAPACITY = 128  # A power of two, at least _PREFETCH_DISTANCE + LANE_COUNT.
_SAMPLE_SIZE = 512  # Rows sampled to fit the grouping.
_MAX_SUM_STD = 80  # Sums with a larger standard deviation do not fit in a byte.
_MIN_CANDIDATES_FOR_LANE_LIMITS = 4  # Scoring fewer rows of a block is cheaper than comparing its bounds again.
_BLOCKS_PER_TILE = 16  # The rows and sums of this many blocks stay in the L2 cache while every example scans them.


class ByteGrouping:
    """A partition of each channel's bytes into groups, fitted to a sample of the (n, 384) arrays in `chunks`."""

    def __init__(self, chunks: list[UInt8Array]) -> None:
        stride = max(1, sum(map(len, chunks)) // _SAMPLE_SIZE)
        sample = np.concatenate([channels[::stride] for channels in chunks], dtype=np.float32)
        groups, start = [], 0
        for channel in CHANNELS:
            columns = sample[:, start : start + channel.size]
            groups += [start + np.array(group) for group in _cluster_columns(columns, channel.group_count)]
            start += channel.size
        self._members = np.concatenate(groups).astype(np.uint16)
        self._ends = np.cumsum([len(group) for group in groups]).astype(np.uint16)
        self._starts = np.append(0, self._ends[:-1]).astype(np.intp)
        # Sums are clipped to a byte, which can only lower the bound. Centering them on 128 makes clipping rare.
        means = sample.mean(axis=0)
        self._offsets = np.array([128 - means[group].sum() for group in groups]).astype(np.int64)

    def compute_sums(self, chunks: list[UInt8Array]) -> list[UInt8Array]:
        """Return the group sums of each of the (n, 384) `chunks`, as (block_count, group_count, LANE_COUNT).

        They share one buffer, because NumPy requests huge pages only for 4 MiB or more.
        """
        block_counts = [-(-len(channels) // LANE_COUNT) for channels in chunks]
        buffer = np.empty(sum(block_counts) * _BLOCK_SIZE + LANE_COUNT, np.uint8)
        # A SIMD load that crosses a cache line takes twice as long.
        start, chunk_sums = -buffer.ctypes.data % LANE_COUNT, []
        for channels, block_count in zip(chunks, block_counts, strict=True):
            sums = buffer[start : (start := start + block_count * _BLOCK_SIZE)].reshape(-1, _GROUP_COUNT, LANE_COUNT)
            rows = channels.view()
            rows.flags.writeable = False  # Stored rows are read-only; a writable array would recompile the kernel.
            _fill_sums(rows, self._members, self._ends, self._offsets, sums)
            chunk_sums.append(sums)
        return chunk_sums

    def compute_example_sums(self, examples: UInt8Array) -> UInt8Array:
        """Return the group sums of the (example, orientation, 384) `examples`, as (example, orientation, group)."""
        sums = np.add.reduceat(examples.take(self._members, axis=2), self._starts, axis=2, dtype=np.int64)
        return np.ascontiguousarray(np.minimum(np.maximum(sums + self._offsets, 0), 255), np.uint8)


@kernel()
def _allocate_aligned(size: int) -> UInt8Array:
    """Return an uninitialized array of `size` bytes that starts on a cache line."""
    buffer = np.empty(size + LANE_COUNT, np.uint8)
    start = -np.intp(buffer.ctypes.data) % LANE_COUNT
    return buffer[start : start + size]


def _cluster_columns(columns: Float32Array, group_count: int) -> list[list[int]]:
    """Partition the indices of `columns` into `group_count` groups by greedy agglomerative clustering.

    Each step merges the two groups that minimize std(a) + std(b) − std(a + b).
    """
    centered = columns - columns.mean(axis=0)
    # A matrix product would give the same, but BLAS would start threads for it.
    covariance = np.einsum("ri,rj->ij", centered, centered) / len(columns)
    groups = [[column] for column in range(len(covariance))]
    penalty = np.diag(np.full(len(groups), np.inf, np.float32))
    for _ in range(len(groups) - group_count):
        variance = np.abs(covariance.diagonal())
        std = np.sqrt(variance)
        merged_std = np.minimum(np.sqrt(np.abs(np.add.outer(variance, variance) + 2 * covariance)), _MAX_SUM_STD)
        target, source = divmod(int((np.add.outer(std, std) - merged_std + penalty).argmin()), len(groups))
        covariance[target] += covariance[source]
        covariance[:, target] += covariance[:, source]
        penalty[source] = penalty[:, source] = np.inf
        groups[target], groups[source] = groups[target] + groups[source], []
    return [group for group in groups if group]


@kernel()
def _fill_sums(
    channels: UInt8Array,
    members: UInt16Array,
    ends: UInt16Array,
    offsets: Int64Array,
    sums: UInt8Array,
) -> None:
    """Write the clipped group sums of `channels` to `sums`. `ends` delimits each group's byte indices in `members`."""
    prefix_sums = np.zeros(len(members) + 1, np.int64)
    for row in range(len(channels)):
        total = 0
        for index in range(len(members)):
            total += channels[row, members[index]]
            prefix_sums[index + 1] = total
        previous_sum = 0
        for group in range(_GROUP_COUNT):
            current_sum = prefix_sums[ends[group]]
            sums[row // LANE_COUNT, group, row % LANE_COUNT] = min(
                max(current_sum - previous_sum + offsets[group], 0), 255
            )
            previous_sum = current_sum


@kernel()
def make_row_mask(rows: IndexArray, row_count: int) -> UInt64Array:
    """Return a bitmask of `rows` out of `row_count` rows: a uint64 per block, with a bit per row."""
    mask = np.zeros(-(-row_count // LANE_COUNT), np.uint64)
    for row in rows:
        mask[row // LANE_COUNT] |= np.uint64(1) << np.uint64(row % LANE_COUNT)
    return mask


@kernel()
def _quantize_terms(terms: Float64Array) -> UInt16Array:
    """Convert `terms` to the fixed-point format of `_flag_near_rows`."""
    quantized = np.empty(len(terms), np.uint16)
    for index in range(0, len(terms), 2):
        quantized[index], quantized[index + 1] = int(terms[index] * _FIXED_POINT_ONE * 4096), int(terms[index + 1])
    return quantized


@kernel(allocates=False)
def _broadcast_sums(example_sums: UInt8Array, blocks: UInt8Array) -> None:
    """Fill `blocks` with one block per orientation, which repeats `example_sums` in every lane."""
    for orientation in range(len(example_sums)):
        for group in range(_GROUP_COUNT):
            value, start = (
                example_sums[orientation, group],
                np.uint64((orientation * _GROUP_COUNT + group) * LANE_COUNT),
            )
            for lane in range(LANE_COUNT):
                blocks[start + np.uint64(lane)] = value


@kernel(inline="always")
def _to_distance_limit(min_score: float) -> np.uint16:
    """Return the fixed-point distance above which a lower bound rules out `min_score`."""
    return np.uint16(math.ceil(min(max(1 - min_score, 0), 1) * _FIXED_POINT_ONE) + 1)


@kernel(inline="always")
def _compute_candidate_mask(
    sums: UInt8Array,
    block: int,
    example: UInt8Array,
    terms: UInt16Array,
    limit: np.uint16 | UInt16Array,
    prefetches: bool,
) -> np.uint64:
    """Return a bitmask of the rows of `block` within `limit`, or their lane's limit, in at least one orientation.

    With `prefetches`, it also prefetches later blocks.
    """
    mask = np.uint64(0)
    for start in range(0, len(example), _BLOCK_SIZE):
        mask |= _flag_near_rows(sums, block * _BLOCK_SIZE, example, start, terms, limit, prefetches and start == 0)
    return mask


@kernel(inline="always")
def _find_lowest_bit(mask: np.uint64) -> int:
    return int(_count_bits(~mask & (mask - np.uint64(1))))


@kernel()
def select_candidate_rows(
    sums: UInt8Array,
    allowed_mask: UInt64Array,
    example_sums: UInt8Array,
    terms: Float64Array,
    min_score: float,
) -> IndexArray:
    """Return the indices of the rows in `allowed_mask` whose bound lets them reach `min_score` against one example."""
    example, fixed_point_terms = _allocate_aligned(len(example_sums) * _BLOCK_SIZE), _quantize_terms(terms)
    _broadcast_sums(example_sums, example)
    rows, row_count = np.empty(len(allowed_mask) * LANE_COUNT, np.intp), 0
    for block in range(len(allowed_mask)):
        mask = allowed_mask[block] & _compute_candidate_mask(
            sums, block, example, fixed_point_terms, _to_distance_limit(min_score), True
        )
        while mask:
            rows[row_count], row_count = block * LANE_COUNT + _find_lowest_bit(mask), row_count + 1
            mask &= mask - np.uint64(1)
    return rows[:row_count]


@kernel()
def push_nearest_rows(
    stored: tuple[Int64Array, UInt8Array, UInt8Array],
    allowed_mask: UInt64Array,
    examples: UInt8Array,
    example_sums: UInt8Array,
    terms: Float64Array,
    heap_ids: Int64Array,
    heap_scores: Float64Array,
) -> None:
    """Push the rows in `allowed_mask` onto each example's heap, scoring only the built-in channels.

    `stored` is a chunk's (ids, channels, sums). `heap_ids` and `heap_scores` are (example_count, k).
    """
    example_blocks, fixed_point_terms = _allocate_aligned(examples.shape[1] * _BLOCK_SIZE), _quantize_terms(terms)
    queue = np.empty(_QUEUE_CAPACITY, np.intp)
    tile_size = _BLOCKS_PER_TILE if len(examples) > 1 else len(allowed_mask)
    for start in range(0, len(allowed_mask), tile_size):
        tile = start, min(start + tile_size, len(allowed_mask))
        for index in range(len(examples)):
            _broadcast_sums(example_sums[index], example_blocks)
            example, heap = (examples[index], example_blocks), (heap_ids[index], heap_scores[index])
            term_arrays = terms, fixed_point_terms
            _push_rows_for_example(stored, allowed_mask, tile, example, term_arrays, heap, queue, index == 0)


@kernel(allocates=False)
def _push_rows_for_example(
    stored: tuple[Int64Array, UInt8Array, UInt8Array],
    allowed_mask: UInt64Array,
    tile: tuple[int, int],
    example_arrays: tuple[UInt8Array, UInt8Array],
    term_arrays: tuple[Float64Array, UInt16Array],
    heap: tuple[Int64Array, Float64Array],
    queue: IndexArray,
    is_first: bool,
) -> None:
    """Run `push_nearest_rows` for one example, on the blocks in the range `tile`.

    Candidate rows wait in the ring buffer `queue` during their prefetch.
    """
    (ids, channels, sums), (example, example_blocks), (terms, fixed_point_terms) = stored, example_arrays, term_arrays
    (heap_ids, heap_scores), enqueued_count, dequeued_count = heap, 0, 0
    for block in range(tile[0], tile[1]):
        mask = allowed_mask[block]
        if mask:
            # For later examples, the sums are already in the CPU cache.
            mask &= _compute_candidate_mask(
                sums, block, example_blocks, fixed_point_terms, _to_distance_limit(heap_scores[0]), is_first
            )
        while mask:
            row = block * LANE_COUNT + _find_lowest_bit(mask)
            mask &= mask - np.uint64(1)
            prefetch_row(channels[row])
            queue[enqueued_count % _QUEUE_CAPACITY], enqueued_count = row, enqueued_count + 1
        while enqueued_count - dequeued_count > (_PREFETCH_DISTANCE if block + 1 < tile[1] else 0):
            row, dequeued_count = queue[dequeued_count % _QUEUE_CAPACITY], dequeued_count + 1
            score = _compute_row_score(channels[row], example, terms)
            if score >= heap_scores[0]:
                push_candidate(heap_ids, heap_scores, ids[row], score)


@kernel(inline="always")
def _compute_row_score(row: UInt8Array, example: UInt8Array, terms: Float64Array) -> float:
    """Return the similarity of the built-in channels in `row` to the best orientation in `example`."""
    distance = 1.0
    for orientation in range(len(example)):
        distance = min(distance, compute_row_distance(row, example[orientation], 0.0, terms))
    return 1 - distance


@kernel()
def push_nearest_grouped_rows(
    stored: tuple[Int64Array, UInt8Array, UInt8Array],
    allowed_mask: UInt64Array,
    examples: UInt8Array,
    example_sums: UInt8Array,
    terms: Float64Array,
    codes: Int32Array,
    heap: GroupedHeap,
) -> None:
    """Like `push_nearest_rows`, for one example and a grouped `heap`. `codes` has the group code of each row."""
    example_blocks = _allocate_aligned(examples.shape[1] * _BLOCK_SIZE)
    _broadcast_sums(example_sums[0], example_blocks)
    example, term_arrays = (examples[0], example_blocks), (terms, _quantize_terms(terms))
    _push_grouped_blocks(stored, allowed_mask, example, term_arrays, codes, heap, np.zeros(LANE_COUNT, np.uint16))


@kernel(allocates=False)
def _push_grouped_blocks(
    stored: tuple[Int64Array, UInt8Array, UInt8Array],
    allowed_mask: UInt64Array,
    example_arrays: tuple[UInt8Array, UInt8Array],
    term_arrays: tuple[Float64Array, UInt16Array],
    codes: Int32Array,
    heap: GroupedHeap,
    lane_limits: UInt16Array,
) -> None:
    """Run `push_nearest_grouped_rows`. A block's candidate rows are prefetched while those of the last one are scored.

    A row must beat the best image of its own group, so a few huge groups do not defeat the pruning.
    """
    (ids, channels, sums), (example, example_blocks), (terms, fixed_point_terms) = stored, example_arrays, term_arrays
    heap_scores, indices_by_code, pending_mask = heap[1], heap[3], np.uint64(0)
    for block in range(len(allowed_mask) + 1):
        start, mask = block * LANE_COUNT, allowed_mask[block] if block < len(allowed_mask) else np.uint64(0)
        if mask:
            limit = _to_distance_limit(heap_scores[0])
            mask &= _compute_candidate_mask(sums, block, example_blocks, fixed_point_terms, limit, True)
            if _count_bits(mask) >= _MIN_CANDIDATES_FOR_LANE_LIMITS:
                for lane in range(min(LANE_COUNT, len(ids) - start)):
                    lane_limits[lane] = _to_distance_limit(heap_scores[indices_by_code[codes[start + lane]]])
                mask &= _compute_candidate_mask(sums, block, example_blocks, fixed_point_terms, lane_limits, False)
        unfetched_mask = mask
        while unfetched_mask:
            prefetch_row(channels[start + _find_lowest_bit(unfetched_mask)])
            unfetched_mask &= unfetched_mask - np.uint64(1)
        while pending_mask:
            row = start - LANE_COUNT + _find_lowest_bit(pending_mask)
            pending_mask &= pending_mask - np.uint64(1)
            score = _compute_row_score(channels[row], example, terms)
            if score >= heap_scores[indices_by_code[codes[row]]]:
                push_grouped_candidate(heap, ids[row], score, codes[row])
        pending_mask = mask
