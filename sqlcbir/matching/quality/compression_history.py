"""Decides which of two copies of equal size has lost less to compression.

Neither file size nor JPEG quality shows that: re-encoding at a higher quality enlarges a file and adds no detail.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sqlcbir.arrays import UInt8Array
from sqlcbir.descriptors.orientation import apply_orientation, invert_orientation
from sqlcbir.imaging.encoding_info import EncodingInfo
from sqlcbir.imaging.full_resolution import HighResImage
from sqlcbir.matching.full_frame_match import FullFrameComparison
from sqlcbir.matching.pixels import jpeg_forensics
from sqlcbir.matching.quality.results import AdvantageKind, QualityAdvantage, QualityComparison

# Camera formats precede formats that are mostly used for web exports. Any other format comes last.
_FORMAT_PRECEDENCE = ("HEIC", "JPEG", "TIFF", "PNG", "GIF", "BMP", "AVIF", "WebP")
_MAX_DECODER_RMS_DIFFERENCE = 0.15  # Two decoders may differ by this much on one file.
_MAX_VIOLATION_RATE = 0.04  # Clipped colors cause a few violations.
_MAX_REQUANTIZATION_ERROR = 0.18  # In quantization steps. A smaller error shows that the other file is a re-encoding.
# Between these excess violation rates, either JPEG may be the source: a fast DCT or heavy clipping causes as much.
_MAX_NEUTRAL_EXCESS, _MIN_DECISIVE_EXCESS = 0.01, 0.06
_MAX_DOCUMENT_QUANTIZATION_ERROR = 0.36  # In quantization steps. Quantization alone gives 0.25.


class _CompressionHistory(NamedTuple):
    """The evidence of lossy compression in one of the two files."""

    encoding: EncodingInfo
    effective_step: float  # The file's `low_frequency_step`, or that of an earlier, coarser JPEG generation.
    quantization_error: jpeg_forensics.QuantizationError | None  # With the other file as the presumed source.
    detail: float  # The minimum of `estimate_detail_bits` over the block grids of both files.
    off_grid_detail: float  # The same on a grid that is offset by 3 pixels.

    @property
    def has_known_loss(self) -> bool:
        """Whether the loss can be quantified: true for JPEG, and for lossless files without a palette."""
        return bool(self.encoding.low_frequency_step) or (self.encoding.is_lossless and not self.encoding.has_palette)


def compare_compression(
    first: HighResImage, second: HighResImage, comparison: FullFrameComparison
) -> QualityComparison:
    """Return the compression advantages of each of two files that `comparison` classified as copies of equal size."""
    rms_difference, orientation = comparison.metrics.rms_difference, comparison.stored_orientation
    first_luma, second_luma = np.asarray(first.compute_luma()), np.asarray(second.compute_luma())
    first_oriented, second_oriented = (
        apply_orientation(first_luma, orientation),
        apply_orientation(second_luma, invert_orientation(orientation)),
    )
    first_history, second_history = (
        _analyze_history(first, first_luma, second_oriented, first_oriented),
        _analyze_history(second, second_luma, first_oriented, second_oriented),
    )
    source = _identify_source(first_history, second_history, rms_difference)
    max_rms_difference = 0.25 + 0.13 * math.hypot(first_history.effective_step, second_history.effective_step)
    # If only one file is a camera original, the other is an export with more processing than its header shows.
    is_export = (
        first_history.encoding.metadata.is_camera_original != second_history.encoding.metadata.is_camera_original
    )
    if (
        source is None
        and not is_export
        and first_history.has_known_loss
        and second_history.has_known_loss
        and rms_difference > max_rms_difference
    ):
        return QualityComparison(
            [], [], "their noise differs by more than compression explains, so they may be two exposures"
        )
    excess_violation_rate = _compute_excess_violation_rate(first_history, second_history)
    if source is None and not is_export and _MAX_NEUTRAL_EXCESS < excess_violation_rate <= _MIN_DECISIVE_EXCESS:
        return QualityComparison([], [], "their pixels do not show which of them was saved from the other")
    quality = QualityComparison(
        list(_iter_advantages(first_history, second_history, source, rms_difference)),
        list(_iter_advantages(second_history, first_history, source, rms_difference)),
        None,
    )
    if source is not None or first_history.encoding.is_lossless == second_history.encoding.is_lossless:
        return quality
    if first_history.encoding.is_lossless:
        return _verify_lossless_advantage(quality, first_history, second_history, comparison.is_document)
    return _verify_lossless_advantage(
        quality.swap_sides(), second_history, first_history, comparison.is_document
    ).swap_sides()


def _verify_lossless_advantage(
    quality: QualityComparison, lossless: _CompressionHistory, lossy: _CompressionHistory, is_document: bool
) -> QualityComparison:
    """Return `quality`, whose first file is `lossless`, marked uncertain if that file may not be the source.

    A PNG may have been saved from a degraded copy of the other file, so it is trusted only if the JPEG's quantization
    error identifies it as the source.
    """
    uncertainty_reason = "the lossless file may have been saved from a lower-quality copy"
    if quality.is_first_better and lossless.effective_step > 1.2 * lossy.effective_step:
        return QualityComparison([], [QualityAdvantage(AdvantageKind.FORMAT, "is less compressed")], uncertainty_reason)
    # A document's white background is clipped, which weakens that evidence.
    is_plausible_source = (
        is_document
        and lossy.quantization_error is not None
        and lossy.quantization_error.mean_error < _MAX_DOCUMENT_QUANTIZATION_ERROR
    )
    return (
        quality._replace(uncertainty_reason=uncertainty_reason)
        if quality.is_first_better and lossy.encoding.low_frequency_step and not is_plausible_source
        else quality
    )


def _analyze_history(
    image: HighResImage, luma: UInt8Array, other_luma: UInt8Array, luma_on_other_grid: UInt8Array
) -> _CompressionHistory:
    """Measure the compression evidence in `image`, whose luma plane is `luma`.

    `other_luma` is the other copy in this file's orientation; `luma_on_other_grid` is `luma` in the other's.
    """
    coefficients, steps = (
        jpeg_forensics.sample_dct_blocks(luma),
        image.encoding.quantization_steps if image.is_full_resolution else None,
    )
    return _CompressionHistory(
        image.encoding,
        effective_step=max(image.encoding.low_frequency_step, jpeg_forensics.estimate_previous_step(coefficients)),
        quantization_error=jpeg_forensics.measure_quantization_error(luma, other_luma, steps) if steps else None,
        detail=min(
            jpeg_forensics.estimate_detail_bits(coefficients),
            jpeg_forensics.estimate_detail_bits(jpeg_forensics.sample_dct_blocks(luma_on_other_grid)),
        ),
        off_grid_detail=jpeg_forensics.estimate_detail_bits(jpeg_forensics.sample_dct_blocks(luma[3:, 3:])),
    )


def _identify_source(
    first: _CompressionHistory, second: _CompressionHistory, rms_difference: float
) -> _CompressionHistory | None:
    """Return the history of the file from which the other was encoded, or None if the pixels do not show it."""
    coarse, fine = (
        (first, second) if first.encoding.low_frequency_step > second.encoding.low_frequency_step else (second, first)
    )
    if first.encoding.is_lossless != second.encoding.is_lossless and rms_difference < _MAX_DECODER_RMS_DIFFERENCE:
        return second if first.encoding.is_lossless else first
    if coarse.quantization_error is None:
        return None
    is_coarse_consistent = coarse.quantization_error.violation_rate < _MAX_VIOLATION_RATE
    if fine.quantization_error is None:
        # Quantization leaves a mean error of 0.25 steps. A much smaller error means that the other file was made from
        # this JPEG.
        is_near = coarse.quantization_error.mean_error < (
            0.12 if fine.encoding.is_lossless else _MAX_REQUANTIZATION_ERROR
        )
        return (coarse if is_near else fine) if is_coarse_consistent else None
    # If the finer file's coefficients cluster at the coarser file's, it is not the source, however much was clipped.
    if coarse.quantization_error.mean_error >= _MAX_REQUANTIZATION_ERROR:
        excess_violation_rate = _compute_excess_violation_rate(first, second)
        if _MAX_NEUTRAL_EXCESS < excess_violation_rate <= _MIN_DECISIVE_EXCESS:
            return None
        has_large_difference = rms_difference > 0.35 + 0.2 * fine.encoding.low_frequency_step
        if excess_violation_rate > _MIN_DECISIVE_EXCESS or has_large_difference:
            return fine if is_coarse_consistent else None
    # A finer re-encoding of a coarse JPEG stays within half a step of it in both tables. The reverse does not.
    return (
        coarse
        if not is_coarse_consistent or fine.encoding.low_frequency_step < 0.9 * coarse.encoding.low_frequency_step
        else None
    )


def _compute_excess_violation_rate(first: _CompressionHistory, second: _CompressionHistory) -> float:
    """Return the finer JPEG's violation rate minus the coarser one's, or 0 if either is unknown.

    Clipping causes about equally many violations in both directions, so an excess points to the finer as the source.
    """
    fine, coarse = sorted([first, second], key=lambda history: history.encoding.low_frequency_step)
    if fine.quantization_error is None or coarse.quantization_error is None:
        return 0
    return fine.quantization_error.violation_rate - coarse.quantization_error.violation_rate


def _iter_advantages(
    history: _CompressionHistory, other: _CompressionHistory, source: _CompressionHistory | None, rms_difference: float
) -> Iterator[QualityAdvantage]:
    """Yield the advantages of `history` over `other`. `source` is the result of `_identify_source`."""
    encoding, other_encoding = history.encoding, other.encoding
    if source is not other and _has_more_detail(history, other, rms_difference):
        yield QualityAdvantage(AdvantageKind.DETAIL, "has lost less detail to compression")
    if source is history:
        yield QualityAdvantage(AdvantageKind.GENERATION, "is the file that the other was saved from")
    elif encoding.is_lossless != other_encoding.is_lossless:
        if encoding.is_lossless:
            yield QualityAdvantage(AdvantageKind.FORMAT, "is lossless", prevents_deletion=False)
    elif _get_format_rank(encoding) < _get_format_rank(other_encoding):
        description = (
            f"is the {encoding.format_name} file, "
            f"which is more likely to be the original than the {other_encoding.format_name}"
        )
        yield QualityAdvantage(AdvantageKind.FORMAT, description, prevents_deletion=False)
    elif encoding.format_name == other_encoding.format_name and 1.2 * history.effective_step + 2 < other.effective_step:
        yield QualityAdvantage(AdvantageKind.FORMAT, "is less compressed", prevents_deletion=False)


def _get_format_rank(encoding: EncodingInfo) -> int:
    return (*_FORMAT_PRECEDENCE, encoding.format_name).index(encoding.format_name)


def _has_more_detail(history: _CompressionHistory, other: _CompressionHistory, rms_difference: float) -> bool:
    if history.encoding.has_palette or other.encoding.has_palette:  # Dithering would be mistaken for detail.
        return rms_difference > 0 and not history.encoding.has_palette
    # Ringing and blocking artifacts would be mistaken for detail too.
    if other.has_known_loss and history.effective_step > 1.2 * other.effective_step:
        return False
    # On its own block grid a JPEG measures lower even than its descendants, so a third grid must confirm the result.
    return other.detail < 0.88 * history.detail and other.off_grid_detail < 0.93 * history.off_grid_detail
