"""Measures the part of the difference between a copy and its presumed source that quantization does not explain.

JPEG quantization changes each DCT coefficient of an 8 × 8 block by at most half a step. The residual is the excess over
that bound. Independent sensor noise leaves a residual in many blocks, and a retouch leaves a large one in a few.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy import float32

from sqlcbir.arrays import BoolArray, Float32Array, UInt8Array
from sqlcbir.jit import kernel
from sqlcbir.matching.pixels.difference_metrics import dilate_cells
from sqlcbir.matching.pixels.jpeg_forensics import BLOCK_SIZE, DCT_BASIS, sample_dct_blocks

_TRANSPOSED_BASIS = DCT_BASIS.T.copy()
# Resampling filters and codecs differ most at high frequencies, and a visible spot has its energy at low ones.
_WEIGHTS = np.exp(-np.square(np.indices((BLOCK_SIZE, BLOCK_SIZE), np.float32) / 4).sum(axis=0))
# The encoder's padding of a partial block is unknown, so half a step does not bound the error there.
_PARTIAL_BLOCK_FACTOR = 2
# A decoder clips ringing next to black or white, which changes coefficients by up to this fraction of the activity.
_CLIPPING_ERROR = 0.03
DC_ROUNDING_ERROR = float32(4)  # In a flat block, the 64 errors of rounding to 8 bits add up in the DC coefficient.
# libjpeg's fast DCT, which ImageMagick uses, rounds its divisors. That scales each AC coefficient by up to 1%.
_SCALE_ERRORS = np.array([0, *[0.01] * (BLOCK_SIZE**2 - 1)], float32)
_STRIP_BLOCK_COUNT = 1024
_SUM_COUNT = 7
_GAIN_PRIOR = 1000  # It keeps the gain at 1 for a frequency without energy.


class BlockResiduals(NamedTuple):
    """Each array has one element per block. Norms are of DCT coefficients: 8 is one level in each of 64 pixels."""

    amplitude: Float32Array  # The weighted norm of the residual.
    strict_amplitude: Float32Array  # The same beyond the copy's quantization alone, or 0 if partial or clipped.
    activity: Float32Array  # The norm of the AC coefficients in and around the block, in the image where it is lower.
    significant_count: Float32Array  # Coefficients whose magnitude exceeds the tolerance in either image.
    violation_count: Float32Array  # Coefficients whose difference exceeds the tolerance, except those rounded toward 0.
    noise_violation_count: Float32Array  # Those of them that the scale error of a fast DCT does not explain either.


def measure_residuals(
    copy: UInt8Array, source: UInt8Array, steps: Float32Array, tolerance: Float32Array, fit_filter: bool
) -> BlockResiduals:
    """Return the per-block residuals between the luma planes `copy` and `source`, which have equal shapes.

    `steps` quantize the 64 coefficients of `copy`, and `tolerance` bounds the explained difference of each. With
    `fit_filter`, the gain of each frequency and a constant offset are estimated and compensated.
    """
    gain, offset = _fit_filter(copy, source) if fit_filter else (np.ones_like(tolerance), 0.0)
    offsets = np.zeros_like(tolerance)
    offsets[0] = offset
    height, width = copy.shape
    copy, source = _pad_to_blocks(copy), _pad_to_blocks(source)
    row_count, column_count = (length // BLOCK_SIZE for length in copy.shape)
    # Quantization and clipping bias the fit, so any value between the fitted and the unfitted one is accepted.
    parameters = np.array([tolerance, (1 - gain) / 2, offsets / 2, _WEIGHTS.ravel(), steps / 2, _SCALE_ERRORS], float32)
    parameters = np.tile(parameters.reshape(-1, BLOCK_SIZE, BLOCK_SIZE), column_count)
    parameters[0, :, width // BLOCK_SIZE * BLOCK_SIZE :] *= _PARTIAL_BLOCK_FACTOR
    sums = np.empty((row_count, _SUM_COUNT, column_count), float32)
    complete_count, strip_row_count = height // BLOCK_SIZE, max(1, _STRIP_BLOCK_COUNT // column_count)
    for top, bottom in pairwise(sorted({*range(0, row_count, strip_row_count), complete_count, row_count})):
        if top == complete_count:
            parameters[0] = np.tile(tolerance.reshape(BLOCK_SIZE, -1), column_count) * _PARTIAL_BLOCK_FACTOR
        rows = slice(top * BLOCK_SIZE, bottom * BLOCK_SIZE)
        _sum_blocks(_transform_blocks(copy[rows]), _transform_blocks(source[rows]), parameters, sums[top:bottom])
    residual_energy, strict_energy, copy_energy, source_energy, *counts = sums.swapaxes(0, 1)
    strict_energy[complete_count:] = strict_energy[:, width // BLOCK_SIZE :] = 0
    activity = np.sqrt(np.minimum(copy_energy, source_energy))
    is_clipped = find_nonzero_blocks(copy + np.uint8(1) < 2)
    amplitude = np.maximum(np.sqrt(residual_energy) - _CLIPPING_ERROR * activity * is_clipped, 0)
    strict_amplitude = np.maximum(np.sqrt(strict_energy) - DC_ROUNDING_ERROR * (copy_energy < 0.5), 0) * ~is_clipped
    # A resampling filter spreads an edge into the neighboring blocks.
    return BlockResiduals(amplitude, strict_amplitude, np.maximum(activity, dilate_cells(activity) / 2), *counts)


def find_nonzero_blocks(plane: UInt8Array | BoolArray) -> BoolArray:
    """Return whether each 8 × 8 block of `plane`, complete or partial, has a nonzero element."""
    # Each row of a block is one 64-bit word.
    words = _pad_to_blocks(plane.view(np.uint8)).view(np.uint64)
    return np.asarray(np.bitwise_or.reduce(words.reshape(-1, BLOCK_SIZE, words.shape[1]), axis=1) != 0)


def _pad_to_blocks(plane: UInt8Array) -> UInt8Array:
    """Return `plane` as a contiguous array, with its partial blocks completed by reflection."""
    padding = [(0, -length % BLOCK_SIZE) for length in plane.shape]
    return np.ascontiguousarray(np.pad(plane, padding, mode="symmetric") if np.any(padding) else plane)


def _transform_blocks(strip: UInt8Array) -> Float32Array:
    """Return the DCT of each block of `strip`, in the block's position, with the shape (block rows, 8, width)."""
    columns = DCT_BASIS @ strip.astype(float32).reshape(-1, BLOCK_SIZE, strip.shape[1])
    return np.asarray(columns.reshape(-1, BLOCK_SIZE) @ _TRANSPOSED_BASIS, float32).reshape(columns.shape)


@kernel(fastmath=True)
def _sum_blocks(copy: Float32Array, source: Float32Array, parameters: Float32Array, out: Float32Array) -> None:
    """Compare the results of `_transform_blocks`, and fill `out`, of shape (block rows, `_SUM_COUNT`, block columns).

    `parameters` has, for each coefficient of a block row, the tolerance, half the attenuation, half the offset, the
    weight, half the step and the scale error. The sums are the energies of both residuals and of each image's AC, and
    the three counts.
    """
    width, zero = copy.shape[2], float32(0)
    residual_energy, strict_energy = np.empty(width, float32), np.empty(width, float32)
    copy_energy, source_energy = np.empty(width, float32), np.empty(width, float32)
    significant_count, violation_count = np.empty(width, float32), np.empty(width, float32)
    noise_violation_count = np.empty(width, float32)
    energies = residual_energy, strict_energy, copy_energy, source_energy
    column_sums = (*energies, significant_count, violation_count, noise_violation_count)
    for row in range(len(copy)):
        for sums in column_sums:
            sums.fill(0)
        for y in range(BLOCK_SIZE):
            for x in range(width):
                actual, attenuation = copy[row, y, x], source[row, y, x] * parameters[1, y, x]
                expected = source[row, y, x] - attenuation + parameters[2, y, x]
                fit_error = abs(attenuation) + abs(parameters[2, y, x])
                bound, difference = parameters[0, y, x] + fit_error, abs(actual - expected)
                residual = max(difference - bound, zero)
                residual_energy[x] += (residual * parameters[3, y, x]) ** 2
                strict_energy[x] += (max(difference - parameters[4, y, x] - fit_error, zero) * parameters[3, y, x]) ** 2
                copy_energy[x] += actual * actual
                source_energy[x] += expected * expected
                significant_count[x] += float32(max(abs(actual), abs(expected)) > bound)
                # Trellis quantization and dead zones round toward 0 by more than half a step.
                is_shrunk = (abs(actual) < abs(expected)) & (residual < bound)
                violation_count[x] += float32((residual > zero) & ~is_shrunk)
                noise_violation_count[x] += float32((residual > abs(expected) * parameters[5, y, x]) & ~is_shrunk)
            if y == 0:
                for x in range(0, width, BLOCK_SIZE):
                    copy_energy[x] = source_energy[x] = 0
        for index, sums in enumerate(column_sums):
            for column in range(out.shape[2]):
                total = zero
                for x in range(BLOCK_SIZE):
                    total += sums[BLOCK_SIZE * column + x]
                out[row, index, column] = total


def _fit_filter(copy: UInt8Array, source: UInt8Array) -> tuple[Float32Array, float]:
    """Return the least-squares gain of each AC coefficient, and the median offset of the DC coefficient."""
    actual, expected = sample_dct_blocks(copy), sample_dct_blocks(source)
    gain = ((actual * expected).sum(axis=0) + _GAIN_PRIOR) / (np.square(expected).sum(axis=0) + _GAIN_PRIOR)
    gain[0] = 1
    return gain, float(np.median((actual - expected)[:, 0])) if len(actual) else 0.0
