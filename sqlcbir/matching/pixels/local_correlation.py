"""Local correlation and optical-flow statistics of two aligned images.

The statistics distinguish edits of one exposure, two exposures of one scene, and unrelated images. An edit adds
content, such as a caption, and changes tones, but does not move the remaining detail. Between two exposures the camera
or the subject moves: each image has detail that the other lacks, or parallax displaces its detail by a fraction of a
pixel. "Detail" is the band-pass (difference of Gaussians) luma, and "power" is its local mean square.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32

from sqlcbir.arrays import BoolArray, Float32Array
from sqlcbir.descriptors.ops.blur import gaussian_blur
from sqlcbir.matching.keypoints.ransac import Matrix
from sqlcbir.matching.pixels.alignment import AlignedPair, project_points

_WINDOW_SIGMA = 2.0  # The σ of the Gaussian correlation window, in pixels.
# Detail of this power, in squared levels, has weight 1/4. JPEG compression can add or remove as much.
_NOISE_POWER = float32(4)
_MAX_UNIFORM_POWER = 0.3  # A solid fill has less power than this.
_TONE_NOISE = 12  # In 8-bit levels.
_BORDER_WIDTH = 3  # Pixels along a boundary that blurring mixes with pixels beyond it.
_MIN_SEAM_GRADIENT = 4.0  # In 8-bit levels per pixel.
_MATCH_CORRELATION, _MISMATCH_CORRELATION = 0.85, 0.75


class CorrelationMetrics(NamedTuple):
    """Statistics of the overlap of two aligned images. A pixel matches if its local correlation is high."""

    box: Matrix  # Corners (2, 2) of the common region, in normalized coordinates of the first image.
    mean_correlation: float  # Weighted mean correlation of the detail, in [0, 1].
    matching_weight: float  # Weighted count of matching pixels. Isotropic detail has the highest weight.
    matching_fraction: float  # `matching_weight` as a fraction of the weight of all pixels.
    retained_fraction: float  # Fraction of the overlap that is within `box`.
    lost_fraction: float  # Fraction of an image's detail that the other lacks; the minimum over both images.
    replaced_fraction: float  # Like `lost_fraction`, but only differences above the noise level.
    added_fraction: float  # Fraction of the detail that is much stronger in one image, as a caption is.
    tone_balance: float  # Over differing pixels: min(brightening, darkening) / max(brightening, darkening).
    brightness_difference: float  # Absolute mean luma difference of matching pixels, in 8-bit levels.
    white_fraction: float  # Fraction of the pixels that are white in both images.
    mean_displacement: float  # Mean optical-flow magnitude of matching detail, in pixels.


def measure_local_correlation(pair: AlignedPair) -> CorrelationMetrics | None:
    """Return the statistics of the aligned `pair`, or None if fewer than 20 pixels match."""
    is_valid = gaussian_blur(pair.overlap_mask.astype(float32), _BORDER_WIDTH / 2) > 0.95
    is_valid[:2] = is_valid[-2:] = is_valid[:, :2] = is_valid[:, -2:] = False
    first_detail, second_detail = (
        (gaussian_blur(luma, 0.7) - gaussian_blur(luma, 1.8)) * is_valid for luma in (pair.first, pair.second)
    )
    first_power, second_power, cross_power = (
        gaussian_blur(a * b, _WINDOW_SIGMA)
        for a, b in ((first_detail, first_detail), (second_detail, second_detail), (first_detail, second_detail))
    )
    correlation = np.asarray(cross_power / np.sqrt(first_power * second_power + float32(1e-6)), float32)

    top, bottom, left, right = _find_common_region(
        pair, _compute_weights(np.maximum(first_power, second_power)) * is_valid, correlation
    )
    is_in_box = np.zeros_like(is_valid)
    is_in_box[top + _BORDER_WIDTH * (top > 0) : bottom - _BORDER_WIDTH * (bottom < len(is_in_box))] = True
    is_in_box[:, : left + _BORDER_WIDTH * (left > 0)] = False
    is_in_box[:, right - _BORDER_WIDTH * (right < is_in_box.shape[1]) :] = False
    is_valid &= is_in_box
    is_matching = is_valid & (correlation > _MATCH_CORRELATION)
    if np.count_nonzero(is_matching) < 20:
        return None

    # Scale both images to the geometric mean of their contrasts.
    gain = np.sqrt(np.median(second_power[is_matching] / first_power[is_matching]))
    first_power, second_power = first_power * gain, second_power / gain
    first_detail, second_detail = first_detail * np.sqrt(gain), second_detail / np.sqrt(gain)
    min_weights = _compute_weights(np.minimum(first_power, second_power))
    max_weights = _compute_weights(np.maximum(first_power, second_power)) * is_valid
    is_different = first_power + second_power - 2 * cross_power > 4 + 0.12 * (first_power + second_power)
    lost_fractions, replaced_fractions, added_fractions = [], [], []
    for power, other_power in (first_power, second_power), (second_power, first_power):
        # Detail under much stronger detail or under a solid fill is occluded, not lost.
        is_lost = (
            (correlation < _MISMATCH_CORRELATION) & (other_power < 1.5 * power) & (other_power > _MAX_UNIFORM_POWER)
        )
        lost_fractions.append(_compute_weighted_mean(is_lost, _compute_weights(power) * is_valid))
        replaced_fractions.append(_compute_weighted_mean(is_lost & is_different, max_weights))
        added_fractions.append(_compute_weighted_mean(is_different & (power > 1.5 * other_power), max_weights))
    displacements, isotropy = _compute_optical_flow(first_detail, second_detail)
    match_weights = min_weights * np.square(isotropy) * is_valid
    return CorrelationMetrics(
        box=project_points(pair.pixel_to_normalized, np.array([(left, top), (right, bottom)]) - 0.5),
        mean_correlation=_compute_weighted_mean(np.clip(correlation, 0, 1), max_weights),
        matching_weight=float((match_weights * is_matching).sum()),
        matching_fraction=_compute_weighted_mean(is_matching, match_weights),
        retained_fraction=float(np.count_nonzero(is_valid) / np.count_nonzero(pair.overlap_mask)),
        lost_fraction=min(lost_fractions),
        replaced_fraction=min(replaced_fractions),
        added_fraction=max(added_fractions),
        tone_balance=_compute_tone_balance(pair, is_matching & ~is_different, is_valid & is_different),
        brightness_difference=abs(float((pair.second - pair.first)[is_matching].mean())),
        white_fraction=float((np.minimum(pair.first, pair.second)[is_valid] > 245).mean()),
        mean_displacement=_compute_weighted_mean(displacements, min_weights * is_matching),
    )


def _compute_weights(power: Float32Array) -> Float32Array:
    """Map detail `power` to a weight in [0, 1) that suppresses noise."""
    return np.square(power / (power + _NOISE_POWER))


def _compute_weighted_mean(values: Float32Array | BoolArray, weights: Float32Array) -> float:
    return float((values * weights).sum() / (weights.sum() + 1e-9))


def _compute_tone_balance(pair: AlignedPair, is_matching: BoolArray, is_different: BoolArray) -> float:
    """Return `tone_balance` over the pixels `is_different`, after a linear tone fit over the pixels `is_matching`."""
    if not (is_matching.any() and is_different.any()):
        return 1.0
    first_luma, second_luma = pair.first[is_matching], pair.second[is_matching]
    expected = (pair.first[is_different] - first_luma.mean()) * second_luma.std() / (first_luma.std() + 0.1)
    residuals = (pair.second[is_different] - second_luma.mean()) - expected
    brightening, darkening = (float(np.maximum(sign * residuals - _TONE_NOISE, 0).sum()) + 1 for sign in (1, -1))
    return min(brightening, darkening) / max(brightening, darkening)


def _compute_optical_flow(first: Float32Array, second: Float32Array) -> tuple[Float32Array, Float32Array]:
    """Return the per-pixel Lucas-Kanade flow magnitude from `first` to `second`, and gradient isotropy in [0, 1]."""
    dy, dx = np.gradient((first + second) / 2)
    pairs = (dx, dx), (dy, dy), (dx, dy), (dx, second - first), (dy, second - first)
    xx, yy, xy, xt, yt = (gaussian_blur(a * b, 3.5) for a, b in pairs)
    isotropy = 2 * np.sqrt(np.maximum(xx * yy - xy * xy, 0)) / (xx + yy + float32(1e-3))
    damping = float32(0.05) * (xx + yy) + float32(0.1)
    xx, yy = xx + damping, yy + damping
    x, y = yy * xt - xy * yt, xx * yt - xy * xt
    return np.sqrt(x * x + y * y) / (xx * yy - xy * xy), isotropy


def _find_common_region(
    pair: AlignedPair, weights: Float32Array, correlation: Float32Array
) -> tuple[int, int, int, int]:
    """Return the top, bottom, left and right of the region that both images of `pair` show.

    In a collage, a photo ends at a seam and another begins. A border strip is excluded only beyond such a seam. Without
    a seam, the strip is a changed part of the scene and must count against the match.
    """
    scores = weights * (correlation - float32(0.35))
    left, right = _find_max_subarray(scores.sum(axis=0))
    top, bottom = _find_max_subarray(scores[:, left:right].sum(axis=1))
    left, right = _find_max_subarray(scores[top:bottom].sum(axis=0))
    lumas, is_matching = np.stack([pair.first, pair.second]), correlation > _MATCH_CORRELATION
    row_inputs = lumas[:, :, left:right], is_matching[:, left:right]
    column_inputs = lumas[:, top:bottom].swapaxes(1, 2), is_matching[top:bottom].T
    height, width = scores.shape
    return (
        _find_seam(*row_inputs, top, 0),
        _find_seam(*row_inputs, bottom, height),
        _find_seam(*column_inputs, left, 0),
        _find_seam(*column_inputs, right, width),
    )


def _find_max_subarray(scores: Float32Array) -> tuple[int, int]:
    """Return the start and stop of the maximum-sum subarray of `scores`, preferring the longest."""
    prefix_sums = np.concatenate([[0], np.cumsum(scores + 1e-3)])
    stop = int(np.argmax(prefix_sums - np.minimum.accumulate(prefix_sums)))
    return int(np.argmin(prefix_sums[: stop + 1])), stop


def _find_seam(lumas: Float32Array, is_matching: BoolArray, estimated_row: int, border_row: int) -> int:
    """Return the row near `estimated_row` where only one image of `lumas` (2, rows, columns) has an edge.

    Return `border_row`, the image boundary on that side, if there is no such seam.
    """
    start = max(0, estimated_row - 2 * _BORDER_WIDTH)
    band = lumas[:, start : estimated_row + 2 * _BORDER_WIDTH]
    if estimated_row == border_row or min(band.shape[1:]) < 2:
        return border_row
    # The images still match beyond this edge, so it belongs to a caption and is not a seam.
    if is_matching[min(estimated_row, border_row) : max(estimated_row, border_row)].mean() > 0.2:
        return border_row
    gradients = np.median(np.abs(np.diff(band, axis=1)), axis=2)
    # In texture such as foliage every row has gradients, so a seam must also exceed the nearby rows.
    excess = (gradients - np.maximum(1.5 * gradients[::-1], 2.5 * gradients.min(axis=1, keepdims=True))).max(axis=0)
    if excess.max() < _MIN_SEAM_GRADIENT:
        return border_row
    # A gutter has two edges; the inner edge is the boundary of the photo.
    edge_rows = np.flatnonzero(excess >= max(_MIN_SEAM_GRADIENT, excess.max() / 2))
    return start + 1 + int(edge_rows[0] if border_row else edge_rows[-1])
