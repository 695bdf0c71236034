"""Decides whether two images that are not copies show the same exposure or the same scene, and in which regions.

The thresholds were tuned on photos under `benchmarks/support/hard_augmentations.py`, against real bursts, video frames
and objects on a turntable.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import Image

from sqlcbir.descriptors.orientation import ORIENTATIONS, apply_orientation, invert_orientation
from sqlcbir.matching.keypoints.ransac import Matrix
from sqlcbir.matching.match_kind import MatchKind, compute_match_score
from sqlcbir.matching.pixels.alignment import (
    UNIT_SQUARE,
    AlignedPair,
    AlignmentFit,
    align_images,
    compute_overlap_polygon,
    compute_polygon_area,
    measure_alignment_fit,
    project_points,
)
from sqlcbir.matching.pixels.local_correlation import CorrelationMetrics, measure_local_correlation
from sqlcbir.matching.pixels.polynomial_warp import fit_polynomial_warp

# Two exposures, even from a tripod, have a larger mean displacement than this.
_MAX_EXACT_DISPLACEMENT = 0.058
_MAX_SAME_FRAME_ERROR = 0.006  # Corner error, as a fraction of a side.
_MIN_PAN_OFFSET = 0.003  # As a fraction of a side.
_MIN_WARP_SHIFT = 0.0005  # As a fraction of the diagonal. A print that curls by 1% of its height has 0.0015.
_MIN_CONVERGED_CORRELATION = 0.85  # An `AlignmentFit` above this has found the alignment.
_MIN_PLAIN_CORRELATION, _MAX_PLAIN_RESIDUAL, _MIN_PLAIN_DETAIL_AREA = 0.93, 0.5, 1000
_WEIGHT_PER_DETAIL_AREA = 0.4  # A low estimate of `matching_weight`, which also depends on the detail's isotropy.


class MatchResult(NamedTuple):
    """How the second image of a pair relates to the first."""

    kind: MatchKind
    score: float
    # Index of the entry of `ORIENTATIONS` nearest to the transform from the first image to the second.
    orientation: int
    # The overlap polygon in each image: shape (n, 2), as fractions of its width and height.
    outlines: tuple[Matrix, Matrix] = (UNIT_SQUARE, UNIT_SQUARE)
    has_structural_edit: bool = False  # Whether one image has a large added region, or the framing differs.
    fitted_homography: Matrix | None = None  # None for a full-frame match.

    @property
    def homography(self) -> Matrix:
        """The 3 × 3 transform from normalized coordinates of the first image to those of the second."""
        return (
            make_full_frame_homography(self.orientation) if self.fitted_homography is None else self.fitted_homography
        )

    @property
    def coverage(self) -> tuple[float, float]:
        """The fraction of each image's area that the other image shows."""
        return compute_polygon_area(self.outlines[0]), compute_polygon_area(self.outlines[1])

    def swap_sides(self) -> MatchResult:
        """Return how the first image relates to the second."""
        return self._replace(
            orientation=invert_orientation(self.orientation),
            outlines=self.outlines[::-1],
            fitted_homography=np.linalg.inv(self.homography),
        )


def classify_partial_match(
    first: Image.Image, second: Image.Image, homography: Matrix, inlier_count: int, accepts_early: bool = False
) -> MatchResult | None:
    """Classify the grayscale images `first` and `second` as an edit or a shot. Return None if they are neither.

    `homography` (3 × 3, normalized coordinates) maps `first` approximately to `second`, and `inlier_count` keypoint
    matches support it. `accepts_early` is for images with different framing. A plain crop then takes a fifth of the
    time, and its score differs by about 0.01.
    """
    fit = measure_alignment_fit(first, second, homography) if accepts_early and inlier_count >= 5 else None
    if fit and fit.correlation > _MIN_CONVERGED_CORRELATION:
        if match_result := _match_plain_crop(first, second, fit):
            return match_result
        aligned = align_images(first, second, fit.homography, is_refined=True)
    else:
        aligned = align_images(first, second, homography)
    metrics = aligned and measure_local_correlation(aligned)
    if not (aligned and metrics):
        return None
    homography, ((left, top), (right, bottom)) = aligned.homography, metrics.box
    box_transform = np.array([[right - left, 0, left], [0, bottom - top, top], [0, 0, 1]])
    outline = project_points(box_transform, compute_overlap_polygon(homography @ box_transform)).clip(0, 1)
    overlaps = (
        compute_polygon_area(compute_overlap_polygon(homography)),
        compute_polygon_area(compute_overlap_polygon(np.linalg.inv(homography))),
    )
    if len(outline) < 3:
        return None
    orientation = _find_nearest_orientation(homography, outline)
    kind: MatchKind
    has_same_frame = measure_corner_error(homography) < _MAX_SAME_FRAME_ERROR
    if _is_same_exposure(metrics, inlier_count, overlaps):
        is_edit = not (_has_subject_motion(metrics) if has_same_frame else _is_camera_pan(first, second, homography))
    else:
        is_edit = has_same_frame and _has_clipped_highlights(metrics)
        if not is_edit and (warped := _match_with_warp(aligned, metrics, inlier_count, overlaps)):
            warped_metrics, mean_shift = warped
            # The homography absorbs a part of the warp, which then looks like a pan.
            is_edit = not _is_camera_pan(first, second, homography, _MIN_PAN_OFFSET + 4 * mean_shift)
            metrics = warped_metrics if is_edit else metrics
    if is_edit:
        kind = "edit"
    elif _is_same_scene(metrics, inlier_count) and np.linalg.det(_ORIENTATION_AXES[orientation]) > 0:
        # A camera cannot mirror a scene, so a mirrored match only indicates symmetry.
        kind = "shot"
    else:
        return None
    other_outline = project_points(homography, outline).clip(0, 1)
    score = _compute_score(kind, metrics.mean_correlation, other_outline)
    has_structural_edit = metrics.added_fraction > 0.01 or not has_same_frame
    return MatchResult(kind, score, orientation, (outline, other_outline), has_structural_edit, homography)


@cache
def make_full_frame_homography(orientation: int) -> Matrix:
    """Return the 3 × 3 homography, in normalized coordinates, from an image to its copy in `orientation`.

    The result is shared, so do not modify it.
    """
    (corner, right), (below, _) = apply_orientation(UNIT_SQUARE[[0, 1, 3, 2]].reshape(2, 2, 2), orientation)
    return np.linalg.inv(np.vstack([np.column_stack([right - corner, below - corner, corner]), (0, 0, 1)]))


def measure_corner_error(homography: Matrix) -> float:
    """Return the largest corner error of `homography` from the nearest orientation, as a fraction of a side."""
    return float(np.abs(project_points(homography, UNIT_SQUARE) - _ORIENTED_CORNERS).max(axis=(1, 2)).min())


def _match_plain_crop(first: Image.Image, second: Image.Image, fit: AlignmentFit) -> MatchResult | None:
    """Return an edit if `fit` shows that the images agree throughout their overlap, or None if that is undecided."""
    if not (
        fit.detail_area > _MIN_PLAIN_DETAIL_AREA
        and fit.correlation > _MIN_PLAIN_CORRELATION
        and fit.peak_residual < _MAX_PLAIN_RESIDUAL
    ):
        return None
    outline = compute_overlap_polygon(fit.homography)
    other_outline = project_points(fit.homography, outline).clip(0, 1)
    overlaps = compute_polygon_area(outline), compute_polygon_area(other_outline)
    matching_weight = _WEIGHT_PER_DETAIL_AREA * fit.detail_area
    if not _has_crop_overlap(overlaps, matching_weight) or _is_camera_pan(first, second, fit.homography):
        return None
    score = _compute_score("edit", fit.correlation, other_outline)
    orientation = _find_nearest_orientation(fit.homography, outline)
    return MatchResult("edit", score, orientation, (outline, other_outline), True, fit.homography)


def _compute_score(kind: MatchKind, correlation: float, second_outline: Matrix) -> float:
    # Of two stored crops of one photo, the one that explains more of the second image is the better match.
    return compute_match_score(kind, correlation * compute_polygon_area(second_outline) ** 0.1)


def _has_crop_overlap(overlaps: tuple[float, float], matching_weight: float) -> bool:
    """Return True if one image lies mostly inside the other. Frames that merely overlap are more often two shots."""
    return max(overlaps) >= (0.5 if matching_weight > 2000 else 0.85)


def _is_same_exposure(metrics: CorrelationMetrics, inlier_count: int, overlaps: tuple[float, float]) -> bool:
    """Return True if both images derive from one exposure.

    `overlaps` is the fraction of each image that lies within the frame of the other.
    """
    if not _has_crop_overlap(overlaps, metrics.matching_weight):
        return False
    if metrics.matching_weight < 50 or metrics.retained_fraction < 0.45:
        return False
    # The edges of added content reduce the correlation of adjacent detail.
    lost_ratio = metrics.lost_fraction / (0.03 + 0.2 * metrics.added_fraction)
    if (
        inlier_count >= 5
        and metrics.matching_weight > 120
        and metrics.lost_fraction < 0.006
        and metrics.matching_fraction > 0.96
    ):
        # A horizon or a soft edge cannot be localized exactly, but here nothing else differs.
        return metrics.mean_displacement < 0.25
    if (
        inlier_count < 5 or metrics.matching_weight < 300
    ):  # So little detail can match by chance, so the match must be exact.
        return (
            metrics.mean_correlation > 0.85
            and metrics.matching_fraction > 0.7
            and lost_ratio < 0.9
            and metrics.mean_displacement < 0.093
        )
    if metrics.matching_fraction < 0.4:  # On a smooth photo, a caption is most of the detail.
        return metrics.matching_fraction > 0.25 and lost_ratio < 0.1 and metrics.mean_displacement < 0.09
    is_only_noise = (
        metrics.added_fraction < 0.005 and metrics.mean_correlation > 0.85 and metrics.mean_displacement < 0.12
    )
    is_aligned = metrics.mean_displacement < (0.145 if metrics.added_fraction < 0.15 else 0.115)
    return (
        is_only_noise
        or _is_watermarked(metrics)
        or (is_aligned and lost_ratio < (1.4 if metrics.mean_displacement < _MAX_EXACT_DISPLACEMENT else 0.9))
    )


def _match_with_warp(
    pair: AlignedPair, metrics: CorrelationMetrics, inlier_count: int, overlaps: tuple[float, float]
) -> tuple[CorrelationMetrics, float] | None:
    """Return the metrics and the `mean_shift` of a smooth warp under which `pair` is one exposure, or else None.

    `metrics` are those without a warp. A warp also absorbs some parallax, so its test is stricter than
    `_is_same_exposure`: it must remove most of the displacement, and nearly all detail must then match.
    """
    # The fit is slow, so it is skipped for a pair that could not pass its test.
    may_pass = metrics.matching_fraction > 0.35 and metrics.matching_weight > 1000 * metrics.matching_fraction
    is_displaced = metrics.mean_displacement > 0.12
    if not (may_pass and is_displaced and max(overlaps) > 0.95 and _is_same_scene(metrics, inlier_count)):
        return None
    warped_pair, mean_shift = fit_polynomial_warp(pair)
    warped = measure_local_correlation(warped_pair) if mean_shift > _MIN_WARP_SHIFT else None
    if (
        warped
        and warped.mean_displacement < min(0.125, 0.6 * metrics.mean_displacement)
        and warped.matching_weight > 1000
        and warped.matching_fraction > 0.88
        and warped.lost_fraction < 0.02
        and warped.retained_fraction > 0.8
    ):
        return warped, mean_shift
    return None


def _is_watermarked(metrics: CorrelationMetrics) -> bool:
    """Return True if the change only lightens or only darkens, as a watermark does. A moving object does both."""
    return metrics.tone_balance < 0.05 and metrics.mean_displacement < 0.09 and metrics.matching_fraction > 0.5


def _is_same_scene(metrics: CorrelationMetrics, inlier_count: int) -> bool:
    """Return True if both images show one scene. Logos or documents that only have a common layout do not."""
    return (
        inlier_count >= 5
        and metrics.white_fraction < 0.7
        and metrics.matching_fraction > 0.2
        and metrics.matching_weight * metrics.matching_fraction > 100
    )


def _has_clipped_highlights(metrics: CorrelationMetrics) -> bool:
    """Return True if brightening clipped the highlights, which causes apparent displacement of nearby edges."""
    return (
        metrics.brightness_difference > 8
        and metrics.matching_fraction > 0.8
        and metrics.lost_fraction < 0.04
        and metrics.mean_displacement < 0.23
    )


def _has_subject_motion(metrics: CorrelationMetrics) -> bool:
    """Return True if an object moved between two exposures from a fixed camera."""
    max_replaced_fraction = (
        0.002 + (0.6 if metrics.mean_displacement < _MAX_EXACT_DISPLACEMENT else 0.25) * metrics.added_fraction
    )
    return metrics.replaced_fraction > max_replaced_fraction and not (
        _is_watermarked(metrics) or _has_clipped_highlights(metrics)
    )


def _is_camera_pan(
    first: Image.Image, second: Image.Image, homography: Matrix, min_offset: float = _MIN_PAN_OFFSET
) -> bool:
    """Return True if two frames of equal aspect ratio and scale each show a strip that the other lacks.

    No edit causes that: a crop lies inside its original, and an editor rotates a photo about its center.
    `min_offset` is the offset of the frames' centers that a pan exceeds, as a fraction of a side.
    """
    log_aspect_ratios = [abs(math.log(image.width / image.height)) for image in (first, second)]
    if abs(log_aspect_ratios[0] - log_aspect_ratios[1]) >= 0.02:
        return False
    full_frame = make_full_frame_homography(_find_nearest_orientation(homography, UNIT_SQUARE))
    residual_transform = np.linalg.inv(full_frame) @ homography
    center, corners = (
        project_points(residual_transform, np.array([(0.5, 0.5)])),
        project_points(residual_transform, UNIT_SQUARE),
    )
    scale_change = abs(math.sqrt(compute_polygon_area(corners)) - 1)
    has_same_geometry = scale_change < 0.03 and np.abs(corners - UNIT_SQUARE).max() < 0.2
    return bool(has_same_geometry and np.abs(center - 0.5).max() > scale_change / 2 + min_offset)


def _find_nearest_orientation(homography: Matrix, outline: Matrix) -> int:
    """Return the index into `ORIENTATIONS` that is nearest to `homography` at the center of `outline`."""
    center, x_probe, y_probe = project_points(
        homography, outline.mean(axis=0) + np.array([(0, 0), (0.01, 0), (0, 0.01)])
    )
    axes = np.column_stack([x_probe - center, y_probe - center])
    return int(np.argmax((_ORIENTATION_AXES * (axes / np.linalg.norm(axes, axis=0))).sum(axis=(1, 2))))


_FULL_FRAME_HOMOGRAPHIES = [make_full_frame_homography(orientation) for orientation in range(len(ORIENTATIONS))]
_ORIENTATION_AXES = np.array([homography[:2, :2] for homography in _FULL_FRAME_HOMOGRAPHIES])
_ORIENTED_CORNERS = np.array([project_points(homography, UNIT_SQUARE) for homography in _FULL_FRAME_HOMOGRAPHIES])
