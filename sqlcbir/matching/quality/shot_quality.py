"""Compares the sharpness and the exposure of two shots of one scene, in the regions that both show.

Each frame is measured once, on its own pixel grid, because warping one frame onto the other would blur only that one.
The alignment then pairs the blocks of the two frames.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import float32
from PIL import Image

from sqlcbir.arrays import Float32Array
from sqlcbir.descriptors.ops.blur import gaussian_blur
from sqlcbir.imaging.full_resolution import HighResImage
from sqlcbir.matching.keypoints.ransac import Matrix
from sqlcbir.matching.pixels.alignment import project_points

MAX_MEASURED_PIXEL_COUNT = 3_000_000

_BLOCK_COUNT = 1500
_DETAIL_SIGMA = 1.0  # In pixels. This blur removes most noise and JPEG artifacts before the detail is measured.
_NOISE_PERCENTILE = 10  # The blocks with the least detail have only noise.
_NOISE_FACTOR = 1.4  # The noise power of a block varies, and is rarely this much above that percentile.
_CONTRAST_SIGMA = 2.0  # In blocks.
_MIN_DETAIL_POWER = 2e-6
_RELATIVE_POWER_FLOOR = 0.02  # Limits the influence of a block that has detail in only one frame.
_MEASURED_BLOCK_FRACTION = 0.3
_MIN_SHARED_BLOCK_COUNT = 20
_MIN_MEAN_LEVEL, _MAX_MEAN_LEVEL, _MIN_WHITE_LEVEL = 100, 190, 180  # Of a well-exposed frame, in 8-bit levels.
_CLIPPING_WEIGHT = 2.5


class FrameMeasurements(NamedTuple):
    """The measurements of an upright frame. The arrays have one element for each block of a grid."""

    detail_power: Float32Array  # (4, rows, columns): the fine detail in each of four directions, over the contrast.
    detail_strength: Float32Array  # (rows, columns): the fine detail in all directions, in squared levels.
    exposure_error: float  # 0 if well exposed. It grows by 0.7 for half the brightness, or for 28% of clipped pixels.
    is_damaged: bool


def measure_frame(image: HighResImage, pixel_count: int) -> FrameMeasurements:
    """Measure `image` after resizing it to about `pixel_count` pixels, so that frames of any size are comparable."""
    scale = math.sqrt(pixel_count / math.prod(image.size))
    size = max(8, round(image.size[0] * scale)), max(8, round(image.size[1] * scale))
    luma = gaussian_blur(np.asarray(image.resize_grayscale(size), float32), _DETAIL_SIGMA)
    block_side = math.sqrt(luma.size / _BLOCK_COUNT)
    grid_size = max(2, round(luma.shape[1] / block_side)), max(2, round(luma.shape[0] / block_side))

    def average_blocks(plane: Float32Array) -> Float32Array:
        return np.asarray(Image.fromarray(plane).resize(grid_size, Image.Resampling.BOX))

    doubled_center = 2 * luma[1:-1, 1:-1]
    neighbor_pairs = (
        (luma[1:-1, :-2], luma[1:-1, 2:]),
        (luma[:-2, 1:-1], luma[2:, 1:-1]),
        (luma[:-2, :-2], luma[2:, 2:]),
        (luma[:-2, 2:], luma[2:, :-2]),
    )
    detail_power = np.stack([average_blocks(np.square(a + b - doubled_center)) for a, b in neighbor_pairs])
    relative_power = _normalize_detail(detail_power, average_blocks(luma))
    exposure_error = _measure_exposure_error(luma[::4, ::4])
    return FrameMeasurements(relative_power, detail_power.sum(axis=0), exposure_error, image.is_damaged)


def compare_sharpness(first: FrameMeasurements, second: FrameMeasurements, homography: Matrix) -> float:
    """Return the natural logarithm of the amplitude of fine detail in `second` over that in `first`.

    `homography` maps normalized coordinates of `first` to those of `second`. The result is 0 if they barely overlap.
    """
    first_to_normalized, second_to_normalized = (_make_block_transform(frame) for frame in (first, second))
    block_homography = np.linalg.solve(second_to_normalized, homography @ first_to_normalized)
    # Interpolation would smooth only the second frame's blocks, so each block is paired with its nearest one.
    positions = np.rint(
        project_points(block_homography, np.indices(first.detail_strength.shape, float)[::-1].reshape(2, -1).T)
    )
    is_inside = ((positions >= 0) & (positions < second.detail_strength.shape[::-1])).all(axis=1)
    (columns, rows), overlap_mask = positions[is_inside].astype(int).T, is_inside.reshape(first.detail_strength.shape)
    if np.count_nonzero(overlap_mask) < _MIN_SHARED_BLOCK_COUNT:
        return 0.0
    first_power, second_power = first.detail_power[:, overlap_mask], second.detail_power[:, rows, columns]
    strengths = first.detail_strength[overlap_mask] * second.detail_strength[rows, columns]
    is_measured = strengths >= np.quantile(strengths, 1 - _MEASURED_BLOCK_FRACTION)
    # In a mean of logarithms, neither a caption nor the one direction that motion blur spares can dominate.
    power_floor = _RELATIVE_POWER_FLOOR * (first_power + second_power).mean(axis=0)
    return float(np.log((second_power + power_floor) / (first_power + power_floor))[:, is_measured].mean()) / 2


def _make_block_transform(frame: FrameMeasurements) -> Matrix:
    """Return the matrix from the (column, row) indexes of the blocks of `frame` to normalized coordinates."""
    row_count, column_count = frame.detail_strength.shape
    return np.array([[1 / column_count, 0, 0.5 / column_count], [0, 1 / row_count, 0.5 / row_count], [0, 0, 1]])


def _normalize_detail(detail_power: Float32Array, mean_luma: Float32Array) -> Float32Array:
    """Return `detail_power` (4, rows, columns) without noise, and relative to the local variance of `mean_luma`.

    Blur barely changes that variance, and exposure and tone curves scale it as they scale the detail.
    """
    noise_power = _NOISE_FACTOR * np.percentile(detail_power, _NOISE_PERCENTILE, axis=(1, 2), keepdims=True)
    variance = gaussian_blur(mean_luma**2, _CONTRAST_SIGMA) - gaussian_blur(mean_luma, _CONTRAST_SIGMA) ** 2
    return np.asarray(np.maximum(detail_power - noise_power, 0) / (variance + 1) + _MIN_DETAIL_POWER, float32)


def _measure_exposure_error(luma: Float32Array) -> float:
    """Return `FrameMeasurements.exposure_error`. Highlights that were clipped and then darkened are still clipped."""
    mean_level, white_level = float(luma.mean()) + 1, float(np.percentile(luma, 99.5)) + 1
    brightness_factor = max(
        1, _MIN_MEAN_LEVEL / mean_level, _MIN_WHITE_LEVEL / white_level, (257 - _MAX_MEAN_LEVEL) / (257 - mean_level)
    )
    return math.log(brightness_factor) + _CLIPPING_WEIGHT * float(np.mean(luma >= 0.98 * white_level - 1))
