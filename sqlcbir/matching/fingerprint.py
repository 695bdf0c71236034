"""Fingerprint similarity: the confidence that two fingerprints come from copies of the same image.

The score is the minimum of two terms, each of which is 1 for identical images:

    detail    1 − strictness · |a − b|² / (|a|² + |b|² + offset), maximized over the eight orientations
    tone      decreases with the square of the largest difference in brightness, contrast or color, and equals
              `MIN_COPY_SCORE` where that difference is the maximum expected from an edit
"""

import numpy as np
from numpy.typing import NDArray

from sqlcbir.arrays import BoolArray, Float64Array, IndexArray, UInt8Array
from sqlcbir.descriptors.fingerprint import (
    COEFFICIENT_BIAS,
    DETAIL_OFFSET,
    FREQUENCIES,
    ToneField,
    get_detail_transforms,
)
from sqlcbir.jit import kernel

MIN_COPY_SCORE = 0.75  # Copies score above this, and different images below.
MAX_COPY_TONE_DIFFERENCE = 10  # In levels. A copy's brightness and contrast differ from its original's by far less.

_ENERGY_OFFSET = 50  # Lets two images with almost no detail match.
# |a|² of a smooth gradient, and the |a|² above which the detail alone identifies an image.
_LOW_DETAIL_ENERGY, _HIGH_DETAIL_ENERGY = 200, 500
_TONE_NOISE = 4.0  # The JPEG error of a uniform color, in 8-bit levels.
_PROFILE_TONE_CHANGE = 0.4  # A dropped color profile changes the luma by less than this fraction of the RMS chroma.


def have_similar_tones(first: UInt8Array, second: UInt8Array) -> bool:
    """Return False if the brightness or contrast of the fingerprints `first` and `second` rules out a copy."""
    tones = np.stack([first, second]).view(np.int8)[:, : ToneField.END].astype(float)
    difference = np.abs(tones[0] - tones[1])[[ToneField.BRIGHTNESS, ToneField.CONTRAST]].max()
    # The means and the standard deviations of Cb and Cr.
    rms_chroma = np.linalg.norm(tones[:, ToneField.CHROMA :][:, [0, 1, 4, 5]], axis=1).max()
    return bool(difference <= max(MAX_COPY_TONE_DIFFERENCE, _PROFILE_TONE_CHANGE * rms_chroma))


def compare_fingerprints(
    fingerprints: UInt8Array, first: IndexArray, second: IndexArray
) -> tuple[Float64Array, IndexArray]:
    """Return a score in [0, 1] and an orientation for each pair of rows (`first[i]`, `second[i]`) of `fingerprints`.

    `fingerprints` is (n, 192). The orientation is the one that maps the first image of the pair to the second.
    """
    transposes, signs = get_detail_transforms()
    scores, orientations = np.empty(len(first)), np.empty(len(first), np.intp)
    details = np.empty((3, signs[0].size + 1), np.int8)
    _compare_pairs(
        fingerprints, first, second, transposes, signs.reshape(len(signs), -1), details, scores, orientations
    )
    return scores, orientations


@kernel(inline="always")
def _compute_tone_difference(
    a: NDArray[np.int8], b: NDArray[np.int8], detail_level: float, uniform_fraction: float
) -> float:
    """Return the tone difference of the fingerprints `a` and `b`, where 1 is the maximum expected from an edit.

    The tolerances grow with `detail_level` in [0, 1], so only an image that its detail identifies may be brightened.
    """
    contrast = max(a[ToneField.CONTRAST.value], b[ToneField.CONTRAST.value])
    # Brightening is either an offset to R, G and B, which preserves chroma, or a gain, which scales it.
    # Half of the gain applies to each image.
    gain = np.sqrt((a[ToneField.BRIGHTNESS.value] + 129) / (b[ToneField.BRIGHTNESS.value] + 129))
    chroma_error = scaled_chroma_error = chroma_energy = 0.0
    for i in range(ToneField.CHROMA.value, ToneField.END.value):
        chroma_error += (a[i] - b[i]) ** 2
        scaled_chroma_error += (a[i] / gain - b[i] * gain) ** 2
        chroma_energy += max(a[i] ** 2, b[i] ** 2)
    brightness_difference = abs(a[ToneField.BRIGHTNESS.value] - b[ToneField.BRIGHTNESS.value]) / (
        _TONE_NOISE + detail_level * 80
    )
    contrast_difference = abs(a[ToneField.CONTRAST.value] - b[ToneField.CONTRAST.value]) / (
        _TONE_NOISE + detail_level * 0.5 * contrast
    )
    # A small object on a uniform background has little effect on the statistics, whatever its color.
    noise = _TONE_NOISE * (1 - 0.75 * detail_level * uniform_fraction)
    color_difference = np.sqrt(min(chroma_error, scaled_chroma_error)) / (
        noise + detail_level * 0.3 * np.sqrt(chroma_energy)
    )
    return float(max(brightness_difference, contrast_difference, color_difference))


@kernel()
def _compare_pairs(
    fingerprints: UInt8Array,
    first: IndexArray,
    second: IndexArray,
    transposes: BoolArray,
    signs: NDArray[np.int8],
    details: NDArray[np.int8],
    scores: Float64Array,
    orientations: IndexArray,
) -> None:
    """Fill `scores` and `orientations` for `compare_fingerprints`. `details` (3, 362) is scratch space."""
    side, tones = FREQUENCIES.size, fingerprints.view(np.int8)
    first_detail, first_transposed, second_detail = details[0], details[1], details[2]
    for pair in range(first.size):
        a, b = first[pair], second[pair]
        for image, detail in ((a, first_detail), (b, second_detail)):
            packed = fingerprints[image, DETAIL_OFFSET:]
            for i in range(packed.size):
                detail[2 * i], detail[2 * i + 1] = (
                    (packed[i] & 15) - COEFFICIENT_BIAS,
                    (packed[i] >> 4) - COEFFICIENT_BIAS,
                )
        for row in range(side):
            for column in range(side):
                first_transposed[row * side + column] = first_detail[column * side + row]

        energy_a = energy_b = np.int32(0)
        for i in range(signs.shape[1]):
            energy_a = np.int32(energy_a + first_detail[i] * first_detail[i])
            energy_b = np.int32(energy_b + second_detail[i] * second_detail[i])
        max_product = np.int32(-1)
        orientations[pair] = 0
        for orientation in range(signs.shape[0]):
            detail, product = details[int(transposes[orientation])], np.int32(0)
            for i in range(signs.shape[1]):
                product = np.int32(product + np.int16(signs[orientation, i] * detail[i] * second_detail[i]))
            if product > max_product:
                max_product, orientations[pair] = product, orientation

        detail_level = min(
            1.0, max(0.0, (min(energy_a, energy_b) - _LOW_DETAIL_ENERGY) / (_HIGH_DETAIL_ENERGY - _LOW_DETAIL_ENERGY))
        )
        uniform_fraction = min(tones[a, ToneField.UNIFORMITY.value], tones[b, ToneField.UNIFORMITY.value]) / 100
        # Different objects on a uniform background often have similar outlines, and edits perturb them less.
        strictness = 1 + 4 * detail_level * uniform_fraction * uniform_fraction
        detail_distance = strictness * (energy_a + energy_b - 2 * max_product) / (energy_a + energy_b + _ENERGY_OFFSET)
        tone_difference = _compute_tone_difference(tones[a], tones[b], detail_level, uniform_fraction)
        scores[pair] = max(0.0, 1 - max(detail_distance, (1 - MIN_COPY_SCORE) * tone_difference * tone_difference))
