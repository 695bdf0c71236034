"""Finds evidence in the pixels of which of two copies was derived from the other.

JPEG quantizes the DCT coefficients of each 8 × 8 block, so each differs from the source's by at most half a step. An
upscaled image has no detail above the Nyquist frequency of its source: its spectrum there only mirrors the spectrum
below (spectral imaging).
"""

from typing import NamedTuple

import numpy as np
from PIL import Image

from sqlcbir.arrays import BoolArray, Float32Array, Float64Array, UInt8Array
from sqlcbir.imaging.resampling import Box, compute_filter_taps

BLOCK_SIZE = 8
DCT_BASIS = (
    np.cos(np.pi * np.outer(np.arange(BLOCK_SIZE), np.arange(BLOCK_SIZE) + 0.5) / BLOCK_SIZE).astype(np.float32) / 2
)
DCT_BASIS[0] /= 2**0.5
_DCT_MATRIX: Float32Array = np.kron(DCT_BASIS, DCT_BASIS).T.astype(np.float32)
_MAX_BLOCK_COUNT = 6000
_ENCODER_ERROR = 0.3  # The error that an encoder's arithmetic may add to a coefficient.
_MAX_DEAD_ZONE_ERROR = 5 / 8  # In steps. ffmpeg rounds toward 0 by up to this much.
_CANDIDATE_STEPS = np.arange(5, 80, dtype=np.float32)
_MIN_COEFFICIENT_COUNT = 100
_SAMPLE_ROW_COUNT = 96


class QuantizationError(NamedTuple):
    """How a JPEG's DCT coefficients differ from those of a presumed source."""

    violation_rate: float  # The fraction that differ by more than quantization can cause.
    mean_error: float  # The mean absolute difference, in steps. Quantization gives 0.25.


class SpectrumComparison(NamedTuple):
    """How the spectrum of a larger image compares with a smaller one's, near the smaller's Nyquist frequency."""

    imaging_correlation: float  # Correlation of the larger's coefficients across that frequency. Real detail gives 0.
    amplitude_ratio: float  # Smaller over larger, just below that frequency. Resizing attenuates the resized image.
    excess_detail: float  # In 8-bit levels: the smaller's detail in that band, minus the larger's in and above it.


def sample_dct_blocks(luma: UInt8Array) -> Float32Array:
    """Return the JPEG DCT coefficients, shape (n, 64), of complete blocks sampled evenly from the 2-D `luma`."""
    return _sample_blocks(luma).astype(np.float32) @ _DCT_MATRIX


def find_clipped_blocks(luma: UInt8Array) -> BoolArray:
    """Return whether each block of `sample_dct_blocks(luma)` has a pixel near black or white."""
    blocks = _sample_blocks(luma)
    return np.asarray(((blocks < 4) | (blocks > 251)).any(axis=1))


def estimate_detail_bits(coefficients: Float32Array) -> float:
    """Estimate the bits of detail per block from `coefficients` of shape (n, 64).

    Compression lowers the result, and re-encoding at a higher quality does not restore it.
    """
    return 1 + float(np.log2(1 + np.square(coefficients[:, 1:] / 3)).sum()) / max(1, len(coefficients))


def measure_quantization_error(
    jpeg: UInt8Array, source: UInt8Array, steps: tuple[int, ...]
) -> QuantizationError | None:
    """Compare the nonzero coefficients of the luma plane `jpeg`, quantized by the 64 `steps`, with those of `source`.

    Return None if there are fewer than `_MIN_COEFFICIENT_COUNT` usable coefficients.
    """
    step_sizes = np.array(steps, np.float32)
    # Requantizing removes the decoder's noise, except at the smallest steps, which are excluded.
    dequantized = np.rint(sample_dct_blocks(jpeg) / step_sizes) * step_sizes
    mask = (dequantized != 0) & (step_sizes >= 3)
    mask[:, 0] = False  # A uniform background has the same DC in thousands of blocks, which would dominate the result.
    # Blocks that the decoder clipped to black or white are excluded too, if enough others remain.
    is_clipped = find_clipped_blocks(jpeg)[:, None]
    if np.count_nonzero(mask & ~is_clipped) >= _MIN_COEFFICIENT_COUNT:
        mask &= ~is_clipped
    actual, expected = dequantized[mask], sample_dct_blocks(source)[mask]
    if len(actual) < _MIN_COEFFICIENT_COUNT:
        return None
    errors, step_sizes = np.abs(actual - expected), np.broadcast_to(step_sizes, dequantized.shape)[mask]
    bounds = step_sizes * np.where(np.abs(actual) < np.abs(expected), _MAX_DEAD_ZONE_ERROR, 0.5) + _ENCODER_ERROR
    return QuantizationError(float((errors > bounds).mean()), float(errors.sum() / step_sizes.sum()))


def estimate_previous_step(coefficients: Float32Array) -> float:
    """Return the low-frequency step of an earlier, coarser JPEG generation (double quantization), or 0 if none shows.

    `coefficients` has shape (n, 64).
    """
    multiples = np.abs(coefficients[:, [1, BLOCK_SIZE]].ravel()) / _CANDIDATE_STEPS[:, None]
    is_nonzero = multiples > 0.5  # A value near 0 is near a multiple of every step.
    counts, periodicity = is_nonzero.sum(axis=1), (np.cos(2 * np.pi * multiples) * is_nonzero).sum(axis=1)
    return float(_CANDIDATE_STEPS[(counts >= 30) & (periodicity > 0.5 * counts)].max(initial=0))


def compare_spectra(large: Image.Image, box: Box, small: Image.Image) -> SpectrumComparison:
    """Compare the spectra of sampled rows and columns of the grayscale images `large`, within `box`, and `small`.

    No side of `large` is the shorter.
    """
    large_luma, small_luma, (left, top, right, bottom) = np.asarray(large), np.asarray(small), box
    rows, columns = (
        _compare_line_spectra(
            _sample_rows(large_plane, plane_box, len(small_plane)), small_plane[_select_rows(len(small_plane))]
        )
        for large_plane, plane_box, small_plane in (
            (large_luma, box, small_luma),
            (large_luma.T, (top, left, bottom, right), small_luma.T),
        )
    )
    return SpectrumComparison._make(np.mean([rows, columns], axis=0))


def _select_rows(row_count: int) -> slice:
    return slice(0, row_count, max(1, row_count // _SAMPLE_ROW_COUNT))


def _sample_rows(luma: UInt8Array, box: Box, row_count: int) -> UInt8Array:
    """Return evenly spaced rows of `box` in `luma`, as if it were resized to `row_count` rows."""
    starts, weights = compute_filter_taps(len(luma), box[1], box[3], row_count, Image.Resampling.LANCZOS)
    selection, tap_count = _select_rows(row_count), weights.shape[1]
    rows = [
        taps @ luma[start : start + tap_count].astype(np.float32)
        for start, taps in zip(starts[selection], weights[selection], strict=True)
    ]
    sample = Image.fromarray(np.rint(rows).clip(0, 255).astype(np.uint8))
    return np.asarray(sample.resize(sample.size, Image.Resampling.LANCZOS, (box[0], 0, box[2], sample.height)))


def _compare_line_spectra(large: UInt8Array, small: UInt8Array) -> SpectrumComparison:
    """Compare the spectra of the rows of `large` with those of the equally many rows of `small`."""
    large_spectrum, small_spectrum = _compute_row_dct(large), _compute_row_dct(small)
    nyquist_index = small.shape[1]
    band_width = max(0, min(nyquist_index // 6, large.shape[1] - nyquist_index - 1))
    above, below = (
        large_spectrum[:, nyquist_index + 1 :][:, :band_width],
        large_spectrum[:, nyquist_index - 1 :: -1][:, :band_width],
    )
    band = slice(nyquist_index * 6 // 10, nyquist_index * 19 // 20)
    # By Parseval's theorem, twice the sum of squares is the mean square of that band of a row, in levels.
    large_power, small_power, high_band_power = (
        2 * float(np.square(coefficients).sum()) / len(coefficients)
        for coefficients in (large_spectrum[:, band], small_spectrum[:, band], large_spectrum[:, nyquist_index:])
    )
    return SpectrumComparison(
        imaging_correlation=-float(
            (above * below).sum() / np.sqrt(np.square(above).sum() * np.square(below).sum() + 1e-12)
        ),
        amplitude_ratio=((small_power + 0.01) / (large_power + 0.01)) ** 0.5,
        excess_detail=max(0, small_power - large_power - high_band_power) ** 0.5,
    )


def _sample_blocks(luma: UInt8Array) -> UInt8Array:
    rows, columns = luma.shape[0] // BLOCK_SIZE, luma.shape[1] // BLOCK_SIZE
    step = int((rows * columns / _MAX_BLOCK_COUNT) ** 0.5) + 1
    # Each row of a block is copied as one 64-bit word.
    lines = luma[: rows * BLOCK_SIZE, : columns * BLOCK_SIZE].reshape(rows, BLOCK_SIZE, columns * BLOCK_SIZE)[::step]
    words = np.ascontiguousarray(lines).view(np.uint64)[..., ::step].swapaxes(1, 2)
    return np.ascontiguousarray(words).view(np.uint8).reshape(-1, BLOCK_SIZE**2)


def _compute_row_dct(rows: UInt8Array) -> Float64Array:
    """Return the DCT-II of each of `rows`, scaled so that a coefficient does not depend on the row length."""
    # Importing `scipy.fft` would take longer than comparing a pair of photos.
    length = rows.shape[1]
    spectrum = np.fft.rfft(np.hstack([rows, rows[:, ::-1]], dtype=np.float32), norm="forward")[:, :length]
    return np.asarray((spectrum * np.exp(-0.5j * np.pi * np.arange(length) / length)).real)
