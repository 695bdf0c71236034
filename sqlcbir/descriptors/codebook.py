"""The vector quantizer of Sun and Wu: a codebook of histograms, trained with the Linde–Buzo–Gray (LBG) algorithm.

A kernel computes the distances instead of BLAS. It skips empty bins, which are the majority, and its summation order is
fixed, so a histogram's code does not depend on its batch.
"""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sqlcbir.arrays import Float32Array, IndexArray, UInt16Array
from sqlcbir.jit import kernel

# A new codeword starts at this fraction of the distance from its parent to the cell's farthest member.
_SPLIT_STEP = 0.05
_MIN_RELATIVE_GAIN = 0.005  # Refinement stops when a pass lowers the distortion by less than this fraction.
_DISTANCE_EPSILON = 1e-5  # Smaller squared distances are float32 rounding error.
_BATCH_SIZE = 256  # Histograms per distance matrix.


class _SparseHistograms(NamedTuple):
    """Histograms in CSR format: histogram i has `values[starts[i]:starts[i + 1]]` at the same slice of `bins`."""

    starts: IndexArray
    bins: UInt16Array
    values: Float32Array


def train_codebook(histograms: Float32Array, size: int) -> Float32Array:
    """Return `size` codewords for `histograms` (n, bins), or fewer if fewer histograms are distinct. Deterministic."""
    return deque(iterate_training_passes(histograms, size), maxlen=1)[0][0]


def iterate_training_passes(histograms: Float32Array, size: int) -> Iterator[tuple[Float32Array, float]]:
    """Yield (codebook, distortion) after each training pass over `histograms` (n, bins).

    The distortion is the mean squared distance to the nearest codeword. Training starts from the global mean, then
    alternates between splitting cells in two and Lloyd iterations until there are `size` cells. A cell with less than
    half the mean distortion is not split in that round, so that new codewords reduce the distortion most. If `size`
    permits only some splits, the cells with the highest distortion are split.
    """
    if not len(histograms):
        yield histograms, 0.0
        return
    sparse = _convert_to_sparse(histograms)
    squared_norms = np.einsum("ij,ij->i", histograms, histograms)
    codes = np.zeros(len(histograms), np.intp)
    codebook = _compute_cell_means(sparse, codes, histograms.shape[1])
    previous_cell_count = 0
    while True:
        previous_distortion = np.inf
        while True:
            codes, distances = _assign_codes(sparse, codebook)
            errors = np.maximum(distances + squared_norms, 0)
            distortion = float(errors.mean(dtype=np.float64))
            yield codebook, distortion
            if (
                distortion >= previous_distortion * (1 - _MIN_RELATIVE_GAIN)
                and np.bincount(codes, minlength=len(codebook)).all()
            ):
                break
            codebook, previous_distortion = _compute_cell_means(sparse, codes, histograms.shape[1]), distortion
        if not previous_cell_count < len(codebook) < size or errors.max() < _DISTANCE_EPSILON:
            return
        previous_cell_count = len(codebook)
        codebook = _split_cells(codebook, histograms, codes, errors, size - len(codebook))


def find_nearest_codes(histograms: Float32Array, codebook: Float32Array) -> IndexArray:
    """Return the index of the nearest row of `codebook` for each of `histograms` (n, bins). The lowest wins a tie.

    A `codebook` in Fortran order is used without a copy, which matters when n is small.
    """
    return _assign_codes(_convert_to_sparse(histograms), codebook)[0]


def rank_codes(histogram: Float32Array, codebook: Float32Array) -> IndexArray:
    """Return all indexes into `codebook`, in ascending order of distance from `histogram`."""
    (distances,) = _compute_distances(_convert_to_sparse(histogram.reshape(1, -1)), codebook)
    return np.argsort(distances[0], kind="stable")


def _split_cells(
    codebook: Float32Array, histograms: Float32Array, codes: IndexArray, errors: Float32Array, max_split_count: int
) -> Float32Array:
    """Return `codebook` with up to `max_split_count` new codewords. Parents do not move, so distortion cannot rise."""
    order = np.lexsort((errors, codes))
    farthest = order[np.bincount(codes).cumsum() - 1]
    distortions = np.bincount(codes, errors) * (errors[farthest] >= _DISTANCE_EPSILON)
    candidates = np.argsort(-distortions, kind="stable")[:max_split_count]
    parents = candidates[distortions[candidates] > distortions.mean() / 2]
    directions = histograms[farthest[parents]] - codebook[parents]
    return np.concatenate([codebook, codebook[parents] + np.float32(_SPLIT_STEP) * directions])


def _convert_to_sparse(histograms: Float32Array) -> _SparseHistograms:
    histogram_count, bin_count = histograms.shape
    nonzero_indexes = np.flatnonzero(histograms != 0)
    starts = np.searchsorted(nonzero_indexes, np.arange(histogram_count + 1) * bin_count)
    return _SparseHistograms(
        starts, (nonzero_indexes % bin_count).astype(np.uint16), histograms.take(nonzero_indexes).astype(np.float32)
    )


def _compute_cell_means(sparse: _SparseHistograms, codes: IndexArray, bin_count: int) -> Float32Array:
    """Return the mean histogram of each non-empty cell. `codes` assigns the rows of `sparse` to cells."""
    member_counts = np.bincount(codes)
    compact_codes = np.cumsum(member_counts > 0) - 1
    member_counts = member_counts[member_counts > 0]
    means = np.zeros((len(member_counts), bin_count), np.float32, order="F")
    _sum_by_code(*sparse, compact_codes[codes], means.T)
    means /= member_counts.astype(np.float32)[:, None]
    return means


def _assign_codes(sparse: _SparseHistograms, codebook: Float32Array) -> tuple[IndexArray, Float32Array]:
    """Return the nearest code of each histogram, and its distance as `_compute_distances` defines it."""
    codes, min_distances = [np.empty(0, np.intp)], [np.empty(0, np.float32)]
    for distances in _compute_distances(sparse, codebook):
        codes.append(distances.argmin(axis=1))
        min_distances.append(distances[np.arange(len(distances)), codes[-1]])
    return np.concatenate(codes), np.concatenate(min_distances)


def _compute_distances(sparse: _SparseHistograms, codebook: Float32Array) -> Iterator[Float32Array]:
    """Yield batches (histograms, codewords) of |c|² − 2 h·c, which is the squared distance minus |h|²."""
    codebook_transposed = np.ascontiguousarray(codebook.T, np.float32)
    if sparse.bins.max(initial=0) >= len(codebook_transposed):
        raise ValueError(f"These histograms have more bins than the codebook's {len(codebook_transposed)}.")
    squared_norms = np.einsum("ij,ij->j", codebook_transposed, codebook_transposed)
    for batch_start in range(0, len(sparse.starts) - 1, _BATCH_SIZE):
        starts = sparse.starts[batch_start : batch_start + _BATCH_SIZE + 1]
        distances = squared_norms[None].repeat(len(starts) - 1, axis=0)
        _subtract_products(starts, sparse.bins, sparse.values, codebook_transposed, distances)
        yield distances


@kernel()
def _subtract_products(
    starts: IndexArray, bins: UInt16Array, values: Float32Array, codewords: Float32Array, distances: Float32Array
) -> None:
    """Subtract 2 h·c from `distances` (histograms, codes) in place. `codewords` is the codebook as (bins, codes)."""
    for row in range(distances.shape[0]):
        # Unrolled by four bins, which divides the number of stores by four. Bins past the end get weight 0.
        last = starts[row + 1] - 1
        for index in range(starts[row], last + 1, 4):
            i, j, k = min(index + 1, last), min(index + 2, last), min(index + 3, last)
            a, b = np.float32(2) * values[index], np.float32(2 * (i > index)) * values[i]
            c, d = np.float32(2 * (j > i)) * values[j], np.float32(2 * (k > j)) * values[k]
            bin_a, bin_b, bin_c, bin_d = bins[index], bins[i], bins[j], bins[k]
            for code in range(distances.shape[1]):
                partial_sum = a * codewords[bin_a, code] + b * codewords[bin_b, code]
                distances[row, code] -= partial_sum + (c * codewords[bin_c, code] + d * codewords[bin_d, code])


@kernel()
def _sum_by_code(
    starts: IndexArray, bins: UInt16Array, values: Float32Array, codes: IndexArray, sums: Float32Array
) -> None:
    """Add each sparse histogram to the column of `sums` (bins, codes) that `codes` assigns to it."""
    for row in range(codes.size):
        for index in range(starts[row], starts[row + 1]):
            sums[bins[index], codes[row]] += values[index]
