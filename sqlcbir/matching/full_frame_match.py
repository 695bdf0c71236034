"""Decides whether two images are full-frame copies, and whether that is certain enough to delete either.

The thresholds were tuned on photos, documents, screenshots and icons, resized and encoded in many ways
(`benchmarks/retention.py`).
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from sqlcbir.descriptors.orientation import ORIENTATIONS, apply_orientation, orient_image
from sqlcbir.errors import ImageError
from sqlcbir.imaging.full_resolution import HighResImage, ImageSize
from sqlcbir.matching.match_kind import compute_match_score
from sqlcbir.matching.pixels.color_spaces import is_color_converted, restore_dropped_profile
from sqlcbir.matching.pixels.difference_metrics import DifferenceMetrics, measure_differences
from sqlcbir.matching.quality.results import QualityComparison

FullFrameRelation = Literal[
    "copy",  # Resizing and compression explain every difference.
    "global_edit",  # Tone, sharpness, framing or transparency differs.
    "overlay",  # Content was added to a region, such as a caption or a watermark.
    "different_exposure",  # Content is displaced or differs locally, or the capture times differ.
    "different_content",  # A document's text, a mask's levels or a later frame differs.
]

# Larger images are halved. A digit in a document or a screenshot is then still several pixels tall.
_MAX_PIXEL_COUNT = 6_500_000
_MAX_COPY_PEAK_RATIO, _MAX_SPARE_PEAK_RATIO = 3.0, 2.2
_MAX_COPY_RELATIVE_NOISE, _MAX_SPARE_RELATIVE_NOISE = 0.25, 0.16
_MAX_DOCUMENT_PEAK_RATIO = 10
_MIN_DOCUMENT_BACKGROUND = 0.7
_MIN_OVERLAY_AREA, _MAX_TEXT_CHANGE_AREA = 0.001, 0.01  # Fractions of a document's area.
_MAX_BLANK_CONTRAST = 8
_MIN_UPSCALING_BLUR = 0.5
_MIN_SIDE = 32
# A thumbnail's saturated colors are clipped, so a profile restores them only approximately.
_MAX_RESTORED_DIFFERENCE = 6


class FullFrameComparison(NamedTuple):
    """The result of comparing two images as uncropped frames. It holds no pixels, so it can be cached."""

    relation: FullFrameRelation
    score: float  # The similarity, within the score range of the kind "copy". It is 0 if previews rule out a copy.
    orientation: int  # Index into `ORIENTATIONS` that maps the first image to the second, as displayed_thumbnails.
    stored_orientation: int = 0  # The same mapping between the stored pixels, before EXIF orientation.
    # All are 0 if only the fingerprints were compared.
    metrics: DifferenceMetrics = DifferenceMetrics._make(0.0 for _ in DifferenceMetrics._fields)
    is_file_comparison: bool = False  # False if previews or fingerprints were compared.
    is_converted: bool = False  # True if they were compared in sRGB, False if by their sample values.
    assumes_dropped_profile: bool = False  # True if two previews match only with one's color profile applied to both.
    uncertainty_reason: str | None = None  # For a copy: a message that says why neither may be deleted.
    quality: QualityComparison | None = None  # Set by `compare_files` if the files are copies.

    @property
    def is_blank(self) -> bool:
        """Whether both images are almost uniform."""
        return self.metrics.contrast < _MAX_BLANK_CONTRAST

    @property
    def is_document(self) -> bool:
        """Whether a uniform background dominates, as in a document or a screenshot."""
        return self.metrics.background_fraction > _MIN_DOCUMENT_BACKGROUND

    @property
    def may_be_copy(self) -> bool:
        """Whether two thumbnails, which add their own noise, are close enough to justify comparing the files."""
        return self.assumes_dropped_profile or (
            _compute_global_difference(self.metrics) < (4 if self.is_document else 2) and self.metrics.shift < 0.7
        )


def compare_previews(first: HighResImage, second: HighResImage) -> FullFrameComparison:
    """Compare the previews `first` and `second`, allowing for a color profile that one of the files has lost."""
    comparison = compare_pixels(first, second, is_file_comparison=False)
    metrics = comparison.metrics
    differs_in_color = (
        not comparison.may_be_copy and metrics.relative_noise < 3 * _MAX_COPY_RELATIVE_NOISE and metrics.shift < 0.7
    )
    if differs_in_color and (restored := restore_dropped_profile(first, second, comparison.stored_orientation)):
        alternative = compare_pixels(*restored, is_file_comparison=False)
        if _compute_global_difference(alternative.metrics) < _MAX_RESTORED_DIFFERENCE:
            return alternative._replace(assumes_dropped_profile=True)
    return comparison


def compare_pixels(first: HighResImage, second: HighResImage, is_file_comparison: bool = True) -> FullFrameComparison:
    """Align `first` with `second` by orientation and size, and classify their difference.

    If `is_file_comparison` is False, at least one is a thumbnail, so only color is compared: transparency, further
    frames and capture times are ignored, and no `uncertainty_reason` is set.
    """
    stored_orientation = _estimate_orientation(
        first.square_thumbnail, second.square_thumbnail, first.size, second.size, is_file_comparison
    )
    displayed_thumbnails = (
        first.exif_orientation.make_upright(first.square_thumbnail),
        second.exif_orientation.make_upright(second.square_thumbnail),
    )
    orientation = _estimate_orientation(
        *displayed_thumbnails, first.exif_orientation.size, second.exif_orientation.size, is_file_comparison
    )
    oriented_size = _orient_size(first.size, stored_orientation)
    size = min(oriented_size[0], second.size[0]), min(oriented_size[1], second.size[1])
    while math.prod(size) > _MAX_PIXEL_COUNT:
        size = (size[0] + 1) // 2, (size[1] + 1) // 2
    is_resized = oriented_size != second.size or not is_file_comparison

    def measure_plane(render: Callable[[HighResImage, ImageSize], Image.Image]) -> DifferenceMetrics:
        return measure_differences(
            orient_image(render(first, _orient_size(size, stored_orientation)), stored_orientation),
            render(second, size),
            is_resized,
        )

    is_converted = not is_file_comparison or is_color_converted(first, second, stored_orientation)
    render_colors = HighResImage.resize_to_srgb if is_converted else HighResImage.resize_samples
    metrics = measure_plane(render_colors)
    upscaling_blur = metrics.sharpness_difference * np.sign(math.prod(second.size) - math.prod(first.size))
    if (
        is_file_comparison
        and upscaling_blur > _MIN_UPSCALING_BLUR
        and metrics.background_fraction <= _MIN_DOCUMENT_BACKGROUND
        and min(size) >= 4 * _MIN_SIDE
    ):
        # The larger image was upscaled from a smaller copy, so it has no detail to compare at this size.
        size = (size[0] + 1) // 2, (size[1] + 1) // 2
        metrics = measure_plane(render_colors)
    # A 256-color palette shifts the color of entire regions, as does gamut clipping before or after a resize.
    tolerance_factor = (
        2.5 if is_file_comparison and (is_converted or first.encoding.has_palette != second.encoding.has_palette) else 1
    )
    comparison = FullFrameComparison(
        _classify_relation(metrics, is_resized, tolerance_factor),
        compute_match_score("copy", 1 - metrics.relative_noise / _MAX_COPY_RELATIVE_NOISE),
        orientation,
        stored_orientation,
        metrics,
        is_file_comparison,
        is_converted,
    )
    if not is_file_comparison:
        return comparison
    if _has_different_frames(first, second):
        return comparison._replace(relation="different_content")
    if comparison.relation != "copy":
        return comparison
    plane_metrics = [metrics]
    if first.alpha or second.alpha:
        plane_metrics.append(measure_plane(HighResImage.resize_alpha))
        if _classify_relation(plane_metrics[1], is_resized, tolerance_factor) != "copy":
            return comparison._replace(relation="global_edit")
    is_equal = not is_resized and _has_equal_pixels(first, second, stored_orientation)
    if _has_different_shutter_times(first, second):
        if is_equal:
            return comparison._replace(uncertainty_reason="their pixels are equal, but their capture times differ")
        return comparison._replace(relation="different_exposure")
    is_blank = all(plane.contrast < _MAX_BLANK_CONTRAST for plane in plane_metrics)
    if (
        is_blank
        and not is_equal
        and first.encoding.is_lossless
        and second.encoding.is_lossless
        and metrics.rms_difference > 0
    ):
        # For example, two segmentation masks whose levels are class labels.
        return comparison._replace(relation="different_content")
    return comparison._replace(
        uncertainty_reason=_find_uncertainty_reason(first, second, comparison, plane_metrics, is_equal, is_blank)
    )


def _classify_relation(metrics: DifferenceMetrics, is_resized: bool, tolerance_factor: float) -> FullFrameRelation:
    """Map `metrics` to a relation. `tolerance_factor` (1 or more) scales the peak and global thresholds."""
    if not is_resized and metrics.shift > 0.15:
        return "different_exposure"
    if metrics.shift > 0.6 or (not is_resized and abs(metrics.sharpness_difference) > 0.9):
        return "global_edit"
    is_globally_similar = _compute_global_difference(metrics) <= tolerance_factor
    has_changed_text = (
        metrics.background_fraction > _MIN_DOCUMENT_BACKGROUND
        and metrics.peak_to_median_ratio > _MAX_DOCUMENT_PEAK_RATIO * tolerance_factor
        and metrics.tone_change < 2
    )
    if metrics.peak_ratio > _MAX_COPY_PEAK_RATIO * tolerance_factor or has_changed_text:
        # A stamp or an arrow on a document covers far more area than a digit appended to a number.
        if metrics.peak_asymmetry > 1.4 and (
            metrics.background_fraction <= _MIN_DOCUMENT_BACKGROUND or metrics.peak_area > _MIN_OVERLAY_AREA
        ):
            return "overlay"
        if is_globally_similar or (has_changed_text and metrics.peak_area < _MAX_TEXT_CHANGE_AREA):
            return (
                "different_content" if metrics.background_fraction > _MIN_DOCUMENT_BACKGROUND else "different_exposure"
            )
    return "copy" if is_globally_similar else "global_edit"


def _compute_global_difference(metrics: DifferenceMetrics) -> float:
    """Return the largest ratio of a global metric to its threshold. Resizing and compression explain up to 1."""
    return max(
        metrics.relative_noise / _MAX_COPY_RELATIVE_NOISE,
        metrics.coarse_noise / (2.2 + 0.1 * metrics.noise_level),
        metrics.tone_change / (1.4 + 0.05 * metrics.noise_level),
        metrics.chroma_change / (1.0 + 0.05 * metrics.noise_level),
    )


def _find_uncertainty_reason(
    first: HighResImage,
    second: HighResImage,
    comparison: FullFrameComparison,
    plane_metrics: list[DifferenceMetrics],
    is_equal: bool,
    is_blank: bool,
) -> str | None:
    """Return a message that says why two copies must both be retained, or None if nothing here prevents deletion.

    `plane_metrics` holds the metrics of the color plane and, if either image has one, of the alpha plane.
    """
    metrics, size = comparison.metrics, _orient_size(first.size, comparison.stored_orientation)
    are_lossless = first.encoding.is_lossless and second.encoding.is_lossless
    if comparison.orientation or not _has_same_display_orientation(first, second, comparison.stored_orientation):
        return "they display in different orientations, so one of them may be a correction"
    if first.encoding.frame_count > 1 and size != second.size:
        return "their frames after the first cannot be compared at different sizes"
    if is_equal:
        return None
    if are_lossless and size == second.size and first.encoding.has_palette == second.encoding.has_palette:
        return "both files are lossless, but some pixels differ"
    scale_x, scale_y = size[0] / second.size[0], size[1] / second.size[1]
    if is_blank or min(*size, *second.size) < _MIN_SIDE:
        return "the images are too small or too uniform to verify that they are copies"
    if abs(math.log(scale_x / scale_y)) > 0.02 + 1 / min(*size, *second.size):
        return "their aspect ratios differ"
    if comparison.is_document and (not 0.3 < scale_x < 1 / 0.3 or metrics.noise_level > 15):
        return "one file is too small or too heavily compressed to rule out changed text"
    return (
        "their pixels differ slightly more than compression is expected to cause"
        if any(map(_exceeds_spare_thresholds, plane_metrics))
        else None
    )


def _exceeds_spare_thresholds(metrics: DifferenceMetrics) -> bool:
    """Return True if `metrics` exceeds a threshold for deletion. These are stricter than the thresholds for a copy."""
    # Two views of a round, untextured object differ by faint coarse noise. So does compressed text, which has separate
    # thresholds.
    has_coarse_noise = (
        metrics.background_fraction <= _MIN_DOCUMENT_BACKGROUND
        and metrics.coarse_noise > 1.5 + 0.1 * metrics.noise_level
    )
    has_excess_noise = metrics.relative_noise > _MAX_SPARE_RELATIVE_NOISE or _compute_global_difference(metrics) > 1
    return has_coarse_noise or has_excess_noise or metrics.peak_ratio > _MAX_SPARE_PEAK_RATIO or metrics.shift > 0.2


def _estimate_orientation(
    first: Image.Image, second: Image.Image, first_size: ImageSize, second_size: ImageSize, with_alpha: bool
) -> int:
    """Return the index into `ORIENTATIONS` that best maps the square LA image `first` to `second`.

    The sizes are those of the full images. A nearly symmetric image yields 0, the identity.
    """
    first_pixels, second_pixels = (np.asarray(image, np.float32)[..., : 1 + with_alpha] for image in (first, second))
    costs = []
    for orientation in range(len(ORIENTATIONS)):
        width, height = _orient_size(first_size, orientation)
        aspect_error = abs(math.log(width * second_size[1] / (height * second_size[0])))
        squared_error = float(np.square(apply_orientation(first_pixels, orientation) - second_pixels).mean()) + 0.05
        costs.append(squared_error * (1 + 5 * aspect_error) * (1.3 if orientation else 1))
    return costs.index(min(costs))


def _has_same_display_orientation(first: HighResImage, second: HighResImage, stored_orientation: int) -> bool:
    """Return True if the EXIF orientations cancel `stored_orientation`. Symmetric pixels cannot show this."""
    probe = Image.frombytes("L", (2, 2), bytes(range(4)))
    return first.exif_orientation.make_upright(probe) == second.exif_orientation.make_upright(
        orient_image(probe, stored_orientation)
    )


def _orient_size(size: ImageSize, orientation: int) -> ImageSize:
    return (size[1], size[0]) if orientation % 2 else size


def _has_equal_pixels(first: HighResImage, second: HighResImage, orientation: int) -> bool:
    if not (first.is_full_resolution and second.is_full_resolution):
        return False
    planes = [(first.pixels, second.pixels)]
    if first.alpha or second.alpha:
        planes.append((first.resize_alpha(first.size), second.resize_alpha(second.size)))
    return all(
        orient_image(first_plane, orientation).convert("RGB").tobytes() == second_plane.convert("RGB").tobytes()
        for first_plane, second_plane in planes
    )


def _has_different_frames(first: HighResImage, second: HighResImage) -> bool:
    """Return True if the frame counts differ, or if a frame after the first differs or cannot be decoded."""
    if first.encoding.frame_count != second.encoding.frame_count:
        return True
    try:
        return first.encoding.frame_count > 1 and first.later_frames_hash != second.later_frames_hash
    except ImageError:
        return True


def _has_different_shutter_times(first: HighResImage, second: HighResImage) -> bool:
    """Return True if the EXIF times indicate two exposures. Subseconds count only if both files retain them."""
    first_time, second_time = first.encoding.metadata.shutter_time, second.encoding.metadata.shutter_time
    if not (first_time and second_time):
        return False
    (first_timestamp, first_subseconds), (second_timestamp, second_subseconds) = first_time, second_time
    return first_timestamp != second_timestamp or bool(
        first_subseconds and second_subseconds and first_subseconds.rstrip("0") != second_subseconds.rstrip("0")
    )
