"""Decides which of two copies has the higher quality, and whether the other can be deleted without loss."""

import math
from collections.abc import Iterator

from sqlcbir.descriptors.orientation import invert_orientation, orient_image
from sqlcbir.imaging.full_resolution import HighResImage
from sqlcbir.matching.full_frame_match import FullFrameComparison
from sqlcbir.matching.pixels.jpeg_forensics import compare_spectra
from sqlcbir.matching.quality.compression_history import compare_compression
from sqlcbir.matching.quality.derivation import (
    LOCAL_CHANGE,
    MAY_BE_UPSCALED,
    UNKNOWN_ORDER,
    Derivation,
    check_derivation,
    have_equal_shutter_times,
)
from sqlcbir.matching.quality.results import AdvantageKind, QualityAdvantage, QualityComparison
from sqlcbir.metadata.inventory import Item
from sqlcbir.metadata.reader import Metadata

_MAX_NAMED_ITEMS = 3


def compare_quality(first: HighResImage, second: HighResImage, comparison: FullFrameComparison) -> QualityComparison:
    """Return the advantages of each of two files that `comparison` classified as copies.

    The result has an `uncertainty_reason` unless the pixels show that the worse file derives from the better one.
    """
    orientation = comparison.stored_orientation
    size = first.size[::-1] if orientation % 2 else first.size
    if size != second.size:
        pixel_quality = _compare_resolutions(first, second, orientation)
    elif comparison.is_converted:  # The conversion changed the sample values, so their quantization is no evidence.
        pixel_quality = QualityComparison([], [], None)
    else:
        pixel_quality = compare_compression(first, second, comparison)
    uncertainty_reason = comparison.uncertainty_reason or pixel_quality.uncertainty_reason
    if first.encoding.has_raw_data or second.encoding.has_raw_data:
        uncertainty_reason = "one of the two files is a RAW or layered file, which an export cannot replace"
    if first.is_damaged or second.is_damaged:
        uncertainty_reason = "one of the two files is damaged"
    first_advantages = [*pixel_quality.first_advantages, *_iter_file_advantages(first, second)]
    second_advantages = [*pixel_quality.second_advantages, *_iter_file_advantages(second, first)]
    quality = QualityComparison(sorted(first_advantages), sorted(second_advantages), uncertainty_reason)
    if uncertainty_reason:
        derivation = Derivation(uncertainty_reason)
    elif quality.swap_sides().is_first_better:
        derivation = check_derivation(second, first, invert_orientation(orientation), comparison.is_converted)
    else:
        derivation = check_derivation(first, second, orientation, comparison.is_converted)
    is_same_exposure = derivation.has_same_noise or have_equal_shutter_times(first, second)
    differs_throughout = comparison.metrics.rms_difference > 0 and derivation.uncertainty_reason not in (
        None,
        LOCAL_CHANGE,
        UNKNOWN_ORDER,
    )
    return quality._replace(
        uncertainty_reason=derivation.uncertainty_reason,
        is_same_exposure=is_same_exposure,
        are_sibling_frames=differs_throughout
        and not (is_same_exposure or orientation)
        and _have_equal_encodings(first, second),
    )


def _have_equal_encodings(first: HighResImage, second: HighResImage) -> bool:
    """Return True if the files have one size, format and quantization table."""
    return (
        len({(image.size, image.encoding.format_name, image.encoding.quantization_steps) for image in (first, second)})
        == 1
    )


def _iter_file_advantages(image: HighResImage, other: HighResImage) -> Iterator[QualityAdvantage]:
    """Yield the advantages of `image` over `other` in integrity, color space and non-pixel content."""
    if other.is_damaged and not image.is_damaged:
        yield QualityAdvantage(AdvantageKind.INTEGRITY, "is intact, and the other is damaged")
    if not (image.color_space.is_srgb or image.color_space.is_equivalent(other.color_space)):
        yield QualityAdvantage(AdvantageKind.COLOR_SPACE, "has a color profile that the other lacks")
    yield from compare_contents(image, other)


def _compare_resolutions(first: HighResImage, second: HighResImage, orientation: int) -> QualityComparison:
    """Compare copies of different sizes. The larger is better unless its spectrum shows that it was upscaled.

    `orientation` maps the stored pixels of `first` to those of `second`.
    """
    if math.prod(first.size) < math.prod(second.size):
        return _compare_resolutions(second, first, invert_orientation(orientation)).swap_sides()
    resolution_advantage = QualityAdvantage(AdvantageKind.DETAIL, "has a higher resolution and more detail")
    small = orient_image(second.compute_luma(), invert_orientation(orientation))
    if first.pixels.width < small.width or first.pixels.height < small.height:
        return QualityComparison([resolution_advantage], [], "one image is wider and the other is taller")
    if first.encoding.metadata.is_camera_original and not second.encoding.metadata.is_camera_original:
        return QualityComparison([resolution_advantage], [], None)
    imaging_correlation, amplitude_ratio, excess_detail = compare_spectra(first.extract_luma(), first.box, small)
    # Dithering and coarse JPEG noise would be mistaken for detail that the larger image lacks.
    noise_level = math.inf if second.encoding.has_palette else 0.7 + 0.1 * second.encoding.low_frequency_step
    is_blurred = amplitude_ratio > 3 and excess_detail > noise_level and first.is_full_resolution
    if is_blurred or (
        imaging_correlation > (0.15 if second.encoding.metadata.is_camera_original else 0.35) and amplitude_ratio > 1.03
    ):
        return QualityComparison(
            [], [QualityAdvantage(AdvantageKind.DETAIL, "has all the detail, and the other is upscaled")], None
        )
    if amplitude_ratio > 2.1 or (imaging_correlation > 0.12 and amplitude_ratio > 0.97):
        if amplitude_ratio > 2.1 and first.is_full_resolution and noise_level < math.inf:
            return QualityComparison([], [QualityAdvantage(AdvantageKind.FORMAT, "is sharper")], MAY_BE_UPSCALED)
        return QualityComparison(
            [QualityAdvantage(AdvantageKind.FORMAT, "has a higher resolution")], [], MAY_BE_UPSCALED
        )
    return QualityComparison([resolution_advantage], [], None)


def compare_contents(image: HighResImage, other: HighResImage) -> Iterator[QualityAdvantage]:
    """Yield the advantages of `image` over `other` in metadata, embedded items and hidden colours."""
    metadata, other_metadata = image.encoding.metadata, other.encoding.metadata
    missing_items = image.inventory.find_missing_items(other.inventory, other_metadata.captured_at)
    capture_fields = _find_missing_capture_fields(metadata, other_metadata)
    if missing_items and capture_fields:
        yield QualityAdvantage(
            AdvantageKind.METADATA, f"has metadata that the other lacks ({', '.join(capture_fields)})"
        )
    elif metadata.is_camera_original and not other_metadata.is_camera_original:
        yield QualityAdvantage(AdvantageKind.METADATA, "is the camera's original file")
    if missing_items:
        yield QualityAdvantage(
            AdvantageKind.CONTENTS, f"has contents that the other lacks ({_format_labels(missing_items)})"
        )
    if image.hidden_color_hash and image.hidden_color_hash != other.hidden_color_hash:
        yield QualityAdvantage(AdvantageKind.CONTENTS, "has colours under its transparent pixels that the other lacks")


def _find_missing_capture_fields(metadata: Metadata, other: Metadata) -> list[str]:
    """Return the labels of the capture fields that `metadata` has and `other` lacks.

    Unlike annotations and corrections, capture fields identify the original.
    """
    fields = {
        "camera data": (metadata.has_camera, other.has_camera),
        "the date taken": (metadata.shutter_time, other.shutter_time),
        "the location": (metadata.coordinates, other.coordinates),
    }
    return [name for name, (value, other_value) in fields.items() if value and not other_value]


def _format_labels(items: list[Item]) -> str:
    labels = list(dict.fromkeys(item.label for item in items))
    omitted_count = len(labels) - _MAX_NAMED_ITEMS
    return ", ".join(labels[:_MAX_NAMED_ITEMS]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")
