"""The fingerprint: a 192-byte perceptual hash that is similar for copies of an image and differs otherwise.

Bytes 0 to 8 are the tone statistics, as int8 in the order of `ToneField`, and bytes 9 and 10 are 0. The rest is the
detail: 19 × 19 DCT-II coefficients of the luma, quantized to [−7, 7] and biased by 8, two per byte with the first in
the low nibble. Flipping the image negates the coefficients of odd frequency, and transposing it transposes them.
"""

from enum import IntEnum
from functools import cache, lru_cache

import numpy as np
from numpy.typing import NDArray

from sqlcbir.arrays import BoolArray, Float32Array, UInt8Array
from sqlcbir.descriptors.ops.resample import resample_area
from sqlcbir.descriptors.orientation import ORIENTATIONS, apply_orientation
from sqlcbir.jit import kernel

FINGERPRINT_SIZE = 192
DETAIL_OFFSET = 11
# Frequencies are in half periods per image side. The low frequencies are robust to edits. The sparse high frequencies
# distinguish small logos and text pages, which have similar outlines.
_LOW_FREQUENCY_COUNT = 6
FREQUENCIES = np.array([*range(_LOW_FREQUENCY_COUNT), *range(8, 45, 3)])
MAX_COEFFICIENT = 7
COEFFICIENT_BIAS = 8  # The stored value of a zero coefficient.

# The coefficients of photos decay as 1 / frequency, so multiplying by the frequency equalizes them.
_WHITENING = np.hypot(FREQUENCIES[:, None], FREQUENCIES).astype(np.float32)
# Lower bounds of the clipping threshold. Low JPEG quality adds noise to any image and banding to a gradient, and a
# lower threshold would amplify these.
_NOISE_LEVEL, _BANDING_LEVEL = 4.0, 20.0
_YCBCR_FROM_RGB = np.array([[0.299, 0.587, 0.114], [-0.1687, -0.3313, 0.5], [0.5, -0.4187, -0.0813]], np.float32)
_TONE_GRID_SIDE = 24
_UNIFORM_LUMA_RANGE = 8


class ToneField(IntEnum):
    """Byte offsets of the Y, Cb and Cr statistics, in 8-bit levels over a coarse grid. Orientation-invariant."""

    BRIGHTNESS = 0  # Mean of Y, minus 128.
    CONTRAST = 1  # Standard deviation of Y.
    UNIFORMITY = 2  # Largest percentage of the image with nearly constant Y: a uniform background.
    CHROMA = 3  # Six values, for Cb and Cr: means, normalized covariances with Y, standard deviations.
    END = 9


def extract_fingerprint(pixels: UInt8Array) -> UInt8Array:
    """Return the 192 fingerprint bytes of the RGB image `pixels` (rows, columns, 3)."""
    fingerprint = np.zeros(FINGERPRINT_SIZE, np.uint8)
    tone = _compute_tone(pixels)
    fingerprint[: ToneField.END] = np.rint(np.minimum(tone, 127)).astype(np.int8).view(np.uint8)

    rows, columns = pixels.shape[:2]
    row_transform = np.zeros((len(FREQUENCIES), columns), np.float32)
    _transform_rows(
        np.ascontiguousarray(pixels).reshape(rows, -1),
        _get_dct_basis(rows),
        np.empty_like(row_transform[0]),
        row_transform,
    )
    levels = _quantize_detail(
        row_transform @ _get_dct_basis(columns).T * _WHITENING, uniform_fraction=tone[ToneField.UNIFORMITY] / 100
    )
    fingerprint[DETAIL_OFFSET:] = levels[::2]
    fingerprint[DETAIL_OFFSET:-1] |= levels[1::2] << 4
    return fingerprint


@cache
def get_detail_transforms() -> tuple[BoolArray, NDArray[np.int8]]:
    """Return each orientation's effect on the detail: (8,) transposition flags and (8, 19, 19) signs, in that order."""
    transposes, signs = [], []
    parity = np.where(FREQUENCIES % 2, -1, 1).astype(np.int8)
    for orientation in range(len(ORIENTATIONS)):
        (corner, right), (below, _) = apply_orientation(np.array([[0, 1], [2, 3]]), orientation)
        transposes.append(abs(right - corner) == 2)
        signs.append(np.outer(parity ** int(below < corner), parity ** int(right < corner)))
    return np.array(transposes), np.array(signs)


def _quantize_detail(detail: Float32Array, uniform_fraction: float) -> UInt8Array:
    """Clip `detail` (19, 19) at its median magnitude, so that a few strong edges cannot dominate, and quantize it.

    In a smooth image the median is noise, so the threshold is the RMS of the low frequencies instead. That alternative
    is scaled by 1 − `uniform_fraction`, because fine detail is what distinguishes objects on a uniform background.
    """
    # Exclude row and column 0, where the bars and margins of a form concentrate their energy.
    low_frequencies, coefficients = detail[1:_LOW_FREQUENCY_COUNT, 1:_LOW_FREQUENCY_COUNT].ravel(), detail.ravel()
    smooth_threshold = max(
        float(low_frequencies @ low_frequencies / low_frequencies.size) ** 0.5, _BANDING_LEVEL * (1 - uniform_fraction)
    )
    threshold = max(_compute_median(np.abs(coefficients)), (1 - uniform_fraction) * smooth_threshold, _NOISE_LEVEL)
    # Truncation toward 0 removes weak noise.
    levels = np.trunc(
        np.minimum(np.maximum(coefficients * ((MAX_COEFFICIENT + 0.5) / threshold), -MAX_COEFFICIENT), MAX_COEFFICIENT)
    )
    return np.asarray(levels + COEFFICIENT_BIAS, np.uint8)


def _compute_tone(pixels: UInt8Array) -> Float32Array:
    """Return the nine statistics of `ToneField` for the RGB image `pixels`."""
    cells = _YCBCR_FROM_RGB @ resample_area(pixels, _TONE_GRID_SIDE, _TONE_GRID_SIDE).reshape(-1, 3).T
    cell_count = cells.shape[1]
    means = cells.sum(axis=1) / cell_count
    cells -= means[:, None]
    covariances = cells @ cells.T / cell_count
    deviations = np.sqrt(covariances.diagonal())
    luma = np.sort(cells[0])
    uniform_percentage = (
        100 * (luma.searchsorted(luma + _UNIFORM_LUMA_RANGE) - np.arange(cell_count)).max() / cell_count
    )
    luma_covariances = covariances[0, 1:] / (deviations[0] + 1)
    return np.concatenate(
        [[means[0] - 128, deviations[0], uniform_percentage], means[1:], luma_covariances, deviations[1:]]
    )


def _compute_median(values: Float32Array) -> float:
    """Return the median of `values`. `np.median` takes five times as long on so small an array."""
    return float(np.sort(values)[values.size // 2])


@lru_cache(maxsize=256)
def _get_dct_basis(length: int) -> Float32Array:
    """Return the (19, `length`) DCT-II basis, scaled to be independent of `length`. Rows above Nyquist are 0."""
    basis = np.cos(np.pi * FREQUENCIES[:, None] * (np.arange(length) + 0.5) / length) * 2 / length
    basis[0] /= np.sqrt(2)
    basis[length <= FREQUENCIES] = 0
    return np.asarray(basis, np.float32)


@kernel()
def _transform_rows(pixel_rows: UInt8Array, basis: Float32Array, luma: Float32Array, sums: Float32Array) -> None:
    """Add `basis @ Y` to `sums`, where Y is the luma of `pixel_rows`. `luma` is scratch space for one row.

    A kernel avoids the threads that BLAS would start for a product of this size.
    """
    red, green, blue = _YCBCR_FROM_RGB[0, 0], _YCBCR_FROM_RGB[0, 1], _YCBCR_FROM_RGB[0, 2]
    for y in range(pixel_rows.shape[0]):
        for x in range(luma.size):
            luma[x] = red * pixel_rows[y, 3 * x] + green * pixel_rows[y, 3 * x + 1] + blue * pixel_rows[y, 3 * x + 2]
        for frequency in range(sums.shape[0]):
            weight = basis[frequency, y]
            for x in range(luma.size):
                sums[frequency, x] += weight * luma[x]
