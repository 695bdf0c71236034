"""Requires evidence in the pixels that a copy was derived from its source by resizing and compression alone.

The thresholds were set on exports by Pillow, ImageMagick and ffmpeg, against retouched exports and time-lapse frames.
"""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from sqlcbir.arrays import Float32Array, UInt8Array
from sqlcbir.descriptors.ops.blur import gaussian_blur
from sqlcbir.descriptors.orientation import invert_orientation, orient_image
from sqlcbir.imaging.crop import Crop
from sqlcbir.imaging.full_resolution import HighResImage, ImageSize
from sqlcbir.imaging.resampling import RESAMPLING_FILTERS, Box, resize_image
from sqlcbir.matching.pixels import jpeg_forensics
from sqlcbir.matching.pixels.excess_noise import LOW_FREQUENCIES, ExcessNoise, estimate_excess_noise
from sqlcbir.matching.pixels.residuals import DC_ROUNDING_ERROR, BlockResiduals, find_nonzero_blocks, measure_residuals

_INDEPENDENT_NOISE = "they differ throughout by more than compression explains, as two exposures do"
LOCAL_CHANGE = "they differ in one small region, as a retouched photo does"
UNKNOWN_ORDER = "one of the two files was saved from the other with a loss, and their pixels do not show which"
MAY_BE_UPSCALED = "the larger image may have been upscaled"

_ROUNDING_ERROR = 1.2  # Rounding a pixel to 8 bits adds this noise to each coefficient.
# Fractions of the significant coefficients. Clipping to 0 or 255 changes some coefficients of a true copy.
_MAX_VIOLATION_RATE, _MAX_CLIPPED_VIOLATION_RATE = 0.003, 0.04
_MAX_UNEXPLAINED_BLOCK_RATE = 0.03
_MIN_SPOT_AMPLITUDE = 1.5
_MAX_PIXEL_SCORE, _MAX_CLUSTER_SCORE = 1.3, 2.0
# The noise that another program's rounding adds, and the fraction of the activity that its filter adds. The second
# pair applies if the source was reduced while it was decoded.
_RESAMPLING_NOISE, _DRAFT_RESAMPLING_NOISE = (0.85, 0.012), (1.0, 0.02)
_MAX_EXACT_NOISE = 0.45  # Rounding two images to 8 bits independently gives more.
# In steps. Quantizing any source gives 0.25, and a source that was made from the quantized file gives less.
_MIN_QUANTIZATION_ERROR = 0.22
_MAX_INFORMATION_RATIO = 0.95
_TILE_SIDE = 128
_CLIPPING_TABLE = [255, *[0] * 254, 255]


class _DerivationPair(NamedTuple):
    """Two files, compared at the size of `small`. At equal sizes, `large` is the presumed source."""

    large: HighResImage
    small: HighResImage
    orientation: int  # It maps the stored pixels of `large` to those of `small`.
    is_converted: bool
    is_enlargement: bool  # Whether `small` is the presumed source.

    @property
    def size(self) -> ImageSize:
        """The size of `small` along the axes of `large`."""
        return self.small.size[::-1] if self.orientation % 2 else self.small.size

    @property
    def is_resized(self) -> bool:
        return self.large.size != self.size

    @property
    def has_common_grid(self) -> bool:
        """Whether both files quantize the same DCT coefficients, by known steps."""
        is_transformed = self.is_resized or self.orientation or self.is_converted
        return not is_transformed and _has_known_steps(self.large) and _has_known_steps(self.small)


class Derivation(NamedTuple):
    """The evidence that a copy was made from its presumed source."""

    uncertainty_reason: str | None  # A message that says why the copy may have content that the source lacks.
    has_same_noise: bool = False  # Whether the copy has the source's own noise, which no other exposure has.
    mean_residual: float = 0


def check_derivation(source: HighResImage, copy: HighResImage, orientation: int, is_converted: bool) -> Derivation:
    """Test whether resizing and compressing `source` explains the pixels of `copy`.

    `orientation` maps the stored pixels of `source` to those of `copy`. With `is_converted` they are compared in sRGB.
    """
    if math.prod(copy.size) > math.prod(source.size):
        pair = _DerivationPair(copy, source, invert_orientation(orientation), is_converted, is_enlargement=True)
    else:
        pair = _DerivationPair(source, copy, orientation, is_converted, is_enlargement=False)
    large, small = pair.large, pair.small
    if not (small.is_full_resolution and (pair.is_resized or large.is_full_resolution)):
        return Derivation("they are too large to be compared at full resolution")
    if (
        not pair.is_resized
        and orient_image(large.compute_luma(), pair.orientation).tobytes() == small.compute_luma().tobytes()
    ):
        return Derivation(None, has_same_noise=True)
    if is_converted:
        luma, resized = small.resize_to_srgb(small.size).convert("L"), large.resize_to_srgb(pair.size).convert("L")
        return _check_residuals(pair, luma, resized)

    derivation = _check_stored_luma(pair)
    has_similar_steps = math.isclose(large.encoding.low_frequency_step, small.encoding.low_frequency_step, rel_tol=0.1)
    if pair.has_common_grid and has_similar_steps and not derivation.uncertainty_reason:
        # Similar steps do not show which file came first, so each must explain the other.
        return _check_stored_luma(pair._replace(large=small, small=large))
    return derivation


def _check_stored_luma(pair: _DerivationPair) -> Derivation:
    """Test whether `pair.large` explains the luma that `pair.small` stores."""
    large, luma = pair.large, pair.small.decode_stored_luma()
    target = orient_image(luma, invert_orientation(pair.orientation))
    resized = large.resize_exactly(target.size, _select_filter(large.pixels, large.box, target, large.block_side))
    derivation = _check_residuals(pair, luma, resized.convert("L"))
    if derivation.uncertainty_reason and large.encoding.quantization_steps:
        # ffmpeg resizes the Y channel itself, without the clipping of RGB. The closer fit decides, because the larger
        # residuals of the other one would hide a spot.
        large_luma = large.decode_stored_luma()
        resized = large_luma.resize(target.size, _select_filter(large_luma, (0, 0, *large.size), target))
        return min(derivation, _check_residuals(pair, luma, resized), key=lambda candidate: candidate.mean_residual)
    return derivation


def _check_residuals(pair: _DerivationPair, small_luma: Image.Image, resized_luma: Image.Image) -> Derivation:
    """Test the luma of `pair.small` against the resized luma of `pair.large` for independent noise and retouching."""
    actual, expected = np.asarray(small_luma), np.asarray(orient_image(resized_luma, pair.orientation))
    steps = _estimate_steps(pair.small, actual)
    if pair.has_common_grid:
        tolerance = _compute_grid_tolerance(steps, _estimate_steps(pair.large, expected))
    else:
        tolerance = np.asarray(steps / 2 + _estimate_resampled_error(pair) + _ROUNDING_ERROR, np.float32)
    residuals = measure_residuals(actual, expected, steps, tolerance, fit_filter=not pair.has_common_grid)
    # Only then did one known quantization turn `expected` into `actual`.
    is_measurable = _has_known_steps(pair.small) and not (pair.is_converted or pair.is_enlargement)
    is_measurable = is_measurable and np.array_equal(steps, _get_steps(pair.small))
    noise = estimate_excess_noise(actual, expected, steps) if is_measurable else ExcessNoise(0, math.inf, 0)

    if pair.has_common_grid:
        reason = _classify_violations(residuals, pair.small.pixels)
    else:
        reason = _INDEPENDENT_NOISE if _has_independent_noise(pair, residuals, actual, expected) else None
    if reason == _INDEPENDENT_NOISE or _exceeds_resampling_noise(pair, noise):
        reason = _INDEPENDENT_NOISE
    elif _has_outlier_block(residuals) or (is_measurable and _has_faint_outlier_block(residuals)):
        reason = LOCAL_CHANGE
    elif is_measurable and _is_enlarged_from_small(pair, actual, expected):
        reason = MAY_BE_UPSCALED
    return Derivation(reason, noise.upper_bound < _MAX_EXACT_NOISE, float(residuals.strict_amplitude.mean()))


def _has_independent_noise(
    pair: _DerivationPair, residuals: BlockResiduals, actual: UInt8Array, expected: UInt8Array
) -> bool:
    """Return True if many blocks of the luma planes `actual` and `expected` differ by more than their tolerance."""
    if _has_known_steps(pair.small):
        unexplained_rate = float(np.mean(residuals.amplitude > 2 + 0.3 * residuals.activity))
        return not pair.is_enlargement and unexplained_rate > _MAX_UNEXPLAINED_BLOCK_RATE
    # Two frames from one encoder hold equally much detail, and a later generation holds less.
    has_same_encoding = not pair.is_resized and pair.small.encoding.format_name == pair.large.encoding.format_name
    return has_same_encoding and not _has_lost_detail(actual, expected)


def _exceeds_resampling_noise(pair: _DerivationPair, noise: ExcessNoise) -> bool:
    """Return True if `noise` is more than an export adds, and no capture time shows that there was one exposure."""
    if have_equal_shutter_times(pair.large, pair.small):
        return False
    rounding_noise, filter_error = _RESAMPLING_NOISE if pair.large.is_full_resolution else _DRAFT_RESAMPLING_NOISE
    # If both files were encoded from one master, the copy lacks the large file's quantization error.
    source_steps = _get_steps(pair.large)[LOW_FREQUENCIES] * pair.size[0] / pair.large.size[0]
    quantization_noise = float(np.square(source_steps).mean() / 12) ** 0.5
    return noise.lower_bound > math.hypot(rounding_noise, filter_error * noise.activity, quantization_noise)


def have_equal_shutter_times(first: HighResImage, second: HighResImage) -> bool:
    """Return True if both files have one capture time with subseconds. A burst has several frames in a second."""
    shutter_time = first.encoding.metadata.shutter_time
    return bool(shutter_time and shutter_time[1]) and shutter_time == second.encoding.metadata.shutter_time


def _is_enlarged_from_small(pair: _DerivationPair, actual: UInt8Array, expected: UInt8Array) -> bool:
    """Return True if the coefficients of the resized `pair.large` cluster at the quantized ones of `pair.small`."""
    steps = pair.small.encoding.quantization_steps
    if not (pair.is_resized and steps) or pair.large.encoding.metadata.is_camera_original:
        return False
    error = jpeg_forensics.measure_quantization_error(actual, expected, steps)
    # A drawing's repeated blocks can cluster by chance, but then all of them are within their intervals.
    return (
        error is not None and error.mean_error < _MIN_QUANTIZATION_ERROR and error.violation_rate > _MAX_VIOLATION_RATE
    )


def _select_filter(pixels: Image.Image, box: Box, target: Image.Image, block_side: int = 1) -> Image.Resampling:
    """Return the filter with which `box` in `pixels` best reproduces a textured tile of the luma plane `target`."""
    if box == (0, 0, *target.size):
        return Image.Resampling.LANCZOS  # Nothing is resampled.
    x, y, width, height = _find_textured_tile(target)
    sample = target.crop((x, y, x + width, y + height))
    left, top, right, bottom = box
    scale_x, scale_y = (right - left) / target.width, (bottom - top) / target.height
    sample_box = (
        left + x * scale_x,
        top + y * scale_y,
        min(right, left + (x + width) * scale_x),
        min(bottom, top + (y + height) * scale_y),
    )

    def measure_error(resample: Image.Resampling) -> float:
        resized = resize_image(pixels, sample.size, resample, sample_box, block_side).convert("L")
        # Compression removes high frequencies, which would favor the softest filter.
        return float(gaussian_blur(np.asarray(resized, np.float32) - np.asarray(sample), 1.0).var())

    return min(RESAMPLING_FILTERS, key=measure_error)


def _find_textured_tile(luma: Image.Image) -> Crop:
    """Return the tile of `luma` with the largest gradients, where resampling filters differ most."""
    width, height = min(_TILE_SIDE, luma.width), min(_TILE_SIDE, luma.height)
    column_count, row_count = luma.width // width, luma.height // height
    tiles = np.asarray(luma)[: row_count * height, : column_count * width].reshape(
        row_count, height, column_count, width
    )
    gradients = np.abs(np.diff(tiles[:, ::8].astype(np.int16))).sum(axis=(1, 3))
    row, column = divmod(int(gradients.argmax()), column_count)
    return Crop(column * width, row * height, width, height)


def _has_known_steps(image: HighResImage) -> bool:
    """Return True if the file's quantization steps are known. Those of a lossless file are 0."""
    return bool(image.encoding.quantization_steps) or (image.encoding.is_lossless and not image.encoding.has_palette)


def _get_steps(image: HighResImage) -> Float32Array:
    return np.array(image.encoding.quantization_steps or [0] * jpeg_forensics.BLOCK_SIZE**2, np.float32)


def _estimate_steps(image: HighResImage, luma: UInt8Array) -> Float32Array:
    """Return the file's 64 steps, plus those of an earlier and coarser JPEG generation if `luma` shows one."""
    steps = _get_steps(image)
    file_step = float(max(steps[1], steps[jpeg_forensics.BLOCK_SIZE]))
    earlier_step = jpeg_forensics.estimate_previous_step(jpeg_forensics.sample_dct_blocks(luma)) if file_step else 0
    return steps * (1 + earlier_step / file_step) if earlier_step > 1.2 * file_step else steps


def _compute_grid_tolerance(steps: Float32Array, source_steps: Float32Array) -> Float32Array:
    """Return the maximum difference of each of the 64 coefficients between two encodings of one image.

    Their quantization intervals overlap. With equal steps, the intervals are equal.
    """
    tolerance = np.where(steps == source_steps, steps, steps + source_steps) / 2 + _ROUNDING_ERROR
    if not np.array_equal(steps, source_steps):
        tolerance[0] += DC_ROUNDING_ERROR
    return np.asarray(tolerance, np.float32)


def _estimate_resampled_error(pair: _DerivationPair) -> Float32Array:
    """Return the large file's quantization error at the small size, per coefficient.

    A copy lacks that error if both files were encoded from one master.
    """
    scale = min(1.0, pair.size[0] / pair.large.size[0])
    frequencies = np.rint(np.arange(jpeg_forensics.BLOCK_SIZE) * scale).astype(int)
    steps = _get_steps(pair.large).reshape(jpeg_forensics.BLOCK_SIZE, -1)[np.ix_(frequencies, frequencies)]
    return np.asarray(0.75 * scale * (steps.T if pair.orientation % 2 else steps).ravel(), np.float32)


def _classify_violations(residuals: BlockResiduals, pixels: Image.Image) -> str | None:
    """Return the cause if too many coefficients exceed their tolerance: noise, or else a fast DCT in either file.

    Clipped blocks of `pixels` have a looser limit.
    """
    clipped_pixels = pixels.point(_CLIPPING_TABLE * len(pixels.getbands())).convert("L")
    is_unclipped, significant = ~find_nonzero_blocks(np.asarray(clipped_pixels)), residuals.significant_count

    def exceeds_rate(violations: Float32Array) -> bool:
        return bool(
            violations[is_unclipped].sum() > _MAX_VIOLATION_RATE * significant[is_unclipped].sum()
            or violations.sum() > _MAX_CLIPPED_VIOLATION_RATE * significant.sum()
        )

    if exceeds_rate(residuals.noise_violation_count):
        return _INDEPENDENT_NOISE
    return UNKNOWN_ORDER if exceeds_rate(residuals.violation_count) else None


def _has_lost_detail(copy: UInt8Array, source: UInt8Array) -> bool:
    remaining, original = (
        jpeg_forensics.estimate_detail_bits(jpeg_forensics.sample_dct_blocks(plane)) for plane in (copy, source)
    )
    return remaining < _MAX_INFORMATION_RATIO * original


def _estimate_resampling_error(amplitude: Float32Array, activity: Float32Array) -> Float32Array:
    """Return each block's residual that inexact resampling explains, judged by the worst blocks outside one spot."""
    rank = min(amplitude.size, 6 + amplitude.size // 2000)
    slope = np.partition(amplitude / (100 + activity), -rank, axis=None)[-rank]
    return np.asarray(3 * slope * (100 + activity), np.float32)


def _has_faint_outlier_block(residuals: BlockResiduals) -> bool:
    """Return True if one block leaves its quantization intervals much further than the others do."""
    amplitude = residuals.strict_amplitude
    return bool(np.any(amplitude > _MIN_SPOT_AMPLITUDE + _estimate_resampling_error(amplitude, residuals.activity)))


def _has_outlier_block(residuals: BlockResiduals) -> bool:
    """Return True if a block's residual exceeds what its activity and the other blocks' residuals predict."""
    amplitude, activity = residuals.amplitude, residuals.activity
    explained = _MIN_SPOT_AMPLITUDE + _estimate_resampling_error(amplitude, activity) + 0.01 * activity
    if np.any(amplitude > _MAX_PIXEL_SCORE * explained):
        return True
    # Several spots would raise that bound. This one is looser, and holds while they cover under 5% of the blocks.
    relative = amplitude / (3 + 0.05 * activity)
    return bool(relative.max() > _MAX_CLUSTER_SCORE * (1 + 2 * np.quantile(relative, 0.95)))
