"""Subpixel image alignment: Lucas-Kanade refinement of an approximate homography.

Unless stated otherwise, a homography (3, 3) maps normalized coordinates (fractions of the width and height) of the
first image to those of the second. It is refined coarse to fine by inverse compositional Gauss-Newton steps (Baker and
Matthews, "Lucas-Kanade 20 years on", 2004). The steps operate on a locally normalized band-pass image, which is
invariant to exposure and color, and down-weight outliers such as pixels under a caption.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy import float32
from PIL import Image

from sqlcbir.arrays import BoolArray, Float32Array
from sqlcbir.descriptors.ops.blur import gaussian_blur
from sqlcbir.jit import kernel
from sqlcbir.matching.keypoints.ransac import Matrix

UNIT_SQUARE = np.array([(0.0, 0.0), (1.0, 0.0), (1.0, 1.0), (0.0, 1.0)])

_HALF_PLANES = np.array([(1, 0, 0), (-1, 0, 1), (0, 1, 0), (0, -1, 1)], float)  # Their intersection is the unit square.
_MAX_PIXEL_COUNT = 40_000  # The overlap is downscaled to at most this area.
_MIN_PIXEL_COUNT = 900
_MIN_SIDE = 12
_SAMPLE_COUNT = 2000  # Pixels sampled per iteration.
_MAX_ITERATIONS = 6
_CONVERGENCE_THRESHOLD = 0.03  # In pixels per iteration.
_COARSE_SIGMA, _FINE_SIGMA = 1.6, 0.8  # Of the band-pass filters, in pixels.
_RESIDUAL_SIGMA = 2.5  # Of the window in which squared differences are averaged, in pixels.
_FIT_NOISE_POWER = 6  # In squared levels. Weaker detail, such as JPEG noise, has little effect on a fit.
_MIN_CORRELATION = 0.35  # At or below this, alignment is abandoned after the coarse pass.
_MAX_ANISOTROPY = 2.5


class AlignedPair(NamedTuple):
    """The overlapping region of the first image, and the second image warped onto it. Both are luma planes."""

    homography: Matrix
    first: Float32Array
    second: Float32Array
    overlap_mask: BoolArray  # True where `second` is defined.
    pixel_to_normalized: Matrix  # Maps these pixel coordinates to normalized coordinates of the first image.
    second_crop: Float32Array  # `second` before warping.
    pixel_homography: Matrix  # Maps pixel coordinates of `first` to those of `second_crop`.


class AlignmentFit(NamedTuple):
    """A refined homography, and how well the normalized band-pass images agree under it."""

    homography: Matrix
    correlation: float
    peak_residual: float  # The largest local mean squared difference. For unrelated detail it is 2.
    detail_area: float  # About the number of pixels that have detail in both images.


def project_points(homography: Matrix, points: Matrix) -> Matrix:
    """Return `points` (n, 2) transformed by `homography`."""
    homogeneous = points @ homography[:, :2].T + homography[:, 2]
    return np.asarray(homogeneous[:, :2] / homogeneous[:, 2:])


def compute_overlap_polygon(homography: Matrix) -> Matrix:
    """Return the vertices (n, 2) of the part of the first image that `homography` maps into the second.

    This is Sutherland-Hodgman clipping of the unit square. The vertices are normalized coordinates of the first image.
    """
    # Python floats are several times as fast as arrays of this size.
    polygon = UNIT_SQUARE.tolist()
    for a, b, c in (_HALF_PLANES @ homography).tolist():
        distances, vertices, polygon = [a * x + b * y + c for x, y in polygon], polygon, []
        for index, (x, y) in enumerate(vertices):
            if (distances[index - 1] < 0) != (distances[index] < 0):
                fraction = distances[index] / (distances[index] - distances[index - 1])
                polygon.append(
                    (x + fraction * (vertices[index - 1][0] - x), y + fraction * (vertices[index - 1][1] - y))
                )
            if distances[index] >= 0:
                polygon.append((x, y))
    return np.array(polygon).reshape(-1, 2)


def compute_polygon_area(polygon: Matrix) -> float:
    """Return the area of `polygon` (n, 2), by the shoelace formula."""
    vertices = polygon.tolist()
    return float(
        abs(sum(x * vertices[index - 1][1] - y * vertices[index - 1][0] for index, (x, y) in enumerate(vertices))) / 2
    )


def align_images(
    first: Image.Image, second: Image.Image, homography: Matrix, is_refined: bool = False
) -> AlignedPair | None:
    """Align the grayscale images `first` and `second`, starting from the approximate `homography`.

    Return None if their overlap is too small, too distorted or too weakly correlated. If `homography` `is_refined`
    to within a pixel, the coarse pass is skipped.
    """
    for is_coarse in (False,) if is_refined else (True, False):
        crops = _crop_overlap(first, second, homography, is_coarse)
        if crops is None:
            return None
        (first_crop, first_to_normalized), (second_crop, second_to_normalized) = crops
        pixel_homography: Matrix = np.linalg.solve(second_to_normalized, homography @ first_to_normalized)
        bandpasses = (
            compute_normalized_bandpass(first_crop, _FINE_SIGMA),
            compute_normalized_bandpass(second_crop, _FINE_SIGMA),
        )
        if is_coarse:
            # The coarse scale converges from farther away, but a border or an adjacent collage tile can mislead it.
            coarse_estimate = _refine_homography(
                compute_normalized_bandpass(first_crop, _COARSE_SIGMA),
                compute_normalized_bandpass(second_crop, _COARSE_SIGMA),
                pixel_homography,
                tolerance=1.0,
            )
            pixel_homography = max(pixel_homography, coarse_estimate, key=partial(_compute_correlation, *bandpasses))
        # Outlier weights are fixed at the start of a refinement, so repeat it only if it moved the estimate far.
        initial, pixel_homography = pixel_homography, _refine_homography(*bandpasses, pixel_homography, tolerance=0.25)
        if is_coarse and not _compute_correlation(*bandpasses, pixel_homography) > _MIN_CORRELATION:
            return None
        corners = UNIT_SQUARE * first_crop.shape[::-1]
        if np.abs(project_points(pixel_homography, corners) - project_points(initial, corners)).max() > 0.7:
            pixel_homography = _refine_homography(*bandpasses, pixel_homography, tolerance=0.25)
        homography = second_to_normalized @ pixel_homography @ np.linalg.inv(first_to_normalized)
    warped, overlap_mask = _warp_onto(first_crop, second_crop, pixel_homography)
    return AlignedPair(homography, first_crop, warped, overlap_mask, first_to_normalized, second_crop, pixel_homography)


def measure_alignment_fit(first: Image.Image, second: Image.Image, homography: Matrix) -> AlignmentFit | None:
    """Refine `homography` in one fine pass without outlier weights. Return None if the overlap is unusable.

    It is several times as fast as `align_images`, but converges only from within about two pixels, and only if the
    whole overlap matches.
    """
    crops = _crop_overlap(first, second, homography, is_coarse=False)
    if crops is None:
        return None
    (first_crop, first_to_normalized), (second_crop, second_to_normalized) = crops
    first_bandpass, second_bandpass = (
        compute_normalized_bandpass(crop, _FINE_SIGMA, _FIT_NOISE_POWER) for crop in (first_crop, second_crop)
    )
    pixel_homography = _run_gauss_newton(
        first_bandpass,
        second_bandpass,
        np.ones_like(first_bandpass),
        np.linalg.solve(second_to_normalized, homography @ first_to_normalized),
    )
    warped, overlap_mask = _warp_onto(first_bandpass, second_bandpass, pixel_homography)
    # Near the border of a crop, its band-pass depends on pixels that only the other crop has.
    is_valid = (gaussian_blur(overlap_mask.astype(float32), 1.0) > 0.99)[2:-2, 2:-2]
    first_values, second_values = first_bandpass[2:-2, 2:-2] * is_valid, warped[2:-2, 2:-2] * is_valid
    product = float(np.vdot(first_values, second_values))
    return AlignmentFit(
        second_to_normalized @ pixel_homography @ np.linalg.inv(first_to_normalized),
        product / math.sqrt(np.vdot(first_values, first_values) * np.vdot(second_values, second_values) + 1e-9),
        float(gaussian_blur(np.square(first_values - second_values), _RESIDUAL_SIGMA).max()),
        product,
    )


def remap_plane(plane: Float32Array, pixel_homography: Matrix, points: Float32Array) -> tuple[Float32Array, BoolArray]:
    """Sample `plane` at `points` (2, rows, columns) mapped by `pixel_homography`, and mask the samples in bounds."""
    homography = pixel_homography.astype(float32)
    x, y, w = np.tensordot(homography[:, :2], points, 1) + homography[:, 2, None, None]
    positions, limits = np.stack([x, y]) / np.maximum(w, 1e-3), np.reshape(plane.shape[::-1], (2, 1, 1)) - 1.001
    # The kernel does not check bounds. Unlike `clip`, these functions also replace NaN.
    clipped = np.fmin(np.fmax(positions, 0), limits.astype(float32))
    samples = np.empty(x.shape, float32)
    _sample_points(plane, clipped[0].ravel(), clipped[1].ravel(), samples.ravel())
    return samples, (np.abs(positions - clipped) <= 0.5).all(axis=0)


def compute_normalized_bandpass(luma: Float32Array, sigma: float, noise_power: float = 1.5) -> Float32Array:
    """Return the difference of Gaussians of `luma` at `sigma`, divided by its local RMS. Noise is not amplified."""
    detail = gaussian_blur(luma, sigma) - gaussian_blur(luma, 2.5 * sigma)
    return np.asarray(detail / np.sqrt(gaussian_blur(detail * detail, 3 * sigma) + float32(noise_power)))


def _crop_overlap(
    first: Image.Image, second: Image.Image, homography: Matrix, is_coarse: bool
) -> list[tuple[Float32Array, Matrix]] | None:
    """Crop both images to their overlap at a common resolution. Return None if it is too small or too distorted.

    Each result is a luma crop and the matrix from its pixel coordinates to the image's normalized coordinates.
    """
    polygon = compute_overlap_polygon(homography) if np.isfinite(homography).all() else UNIT_SQUARE[:0]
    if len(polygon) < 3 or (polygon @ homography[2, :2] + homography[2, 2]).min() <= 0:
        return None
    polygons = polygon, project_points(homography, polygon)
    areas = [
        compute_polygon_area(vertices) * image.width * image.height
        for vertices, image in zip(polygons, (first, second), strict=True)
    ]
    steps = np.array([(0, 0), (1 / first.width, 0), (0, 1 / first.height)])
    projected = project_points(homography, polygon.sum(axis=0) / len(polygon) + steps) * second.size
    # The singular values of this 2 × 2 Jacobian are the half sum and the half difference of the two norms.
    (a, b), (c, d) = (projected[1:] - projected[0]).tolist()
    norms = math.hypot(a + d, b - c), math.hypot(a - d, b + c)
    if min(areas) < _MIN_PIXEL_COUNT or sum(norms) > _MAX_ANISOTROPY * abs(norms[0] - norms[1]):
        return None
    pixel_count = max(min(*areas, _MAX_PIXEL_COUNT) / (4 if is_coarse else 1), _MIN_PIXEL_COUNT)
    crops = []
    for image, vertices, area in zip((first, second), polygons, areas, strict=True):
        xs, ys = vertices.T.tolist()
        left, right = _find_pixel_range(xs, image.width, is_coarse)
        top, bottom = _find_pixel_range(ys, image.height, is_coarse)
        width, height = (round(length * (pixel_count / area) ** 0.5) for length in (right - left, bottom - top))
        if min(width, height) < _MIN_SIDE:
            return None
        box = left, top, right, bottom
        crop = image.resize((width, height), Image.Resampling.BICUBIC, box, reducing_gap=1.5 if is_coarse else 2.5)
        pixel_width, pixel_height = (right - left) / width / image.width, (bottom - top) / height / image.height
        x, y = left / image.width + pixel_width / 2, top / image.height + pixel_height / 2
        crops.append((np.asarray(crop, float32), np.array([[pixel_width, 0, x], [0, pixel_height, y], [0, 0, 1]])))
    return crops


def _find_pixel_range(coordinates: list[float], length: int, is_coarse: bool) -> tuple[int, int]:
    """Return the start and stop of the pixels that cover the normalized `coordinates`, on an axis of `length`."""
    start, stop = min(coordinates), max(coordinates)
    margin = (stop - start) * (0.12 if is_coarse else 0.02)  # An approximate homography may underestimate the overlap.
    return math.floor(max(start - margin, 0) * length), math.ceil(min(stop + margin, 1) * length)


def _warp_onto(first: Float32Array, second: Float32Array, pixel_homography: Matrix) -> tuple[Float32Array, BoolArray]:
    """Return `second` warped onto the pixel grid of `first`, and the mask of the pixels where it is defined."""
    warped, overlap_mask = np.empty_like(first), np.empty(first.shape, np.bool_)
    # The kernel does not check bounds, so its input must not contain NaN. Unlike `clip`, `fmax` replaces it.
    _warp_plane(second, np.fmin(np.fmax(pixel_homography, -1e9), 1e9).astype(float32), warped, overlap_mask)
    return warped, overlap_mask


def _compute_correlation(first: Float32Array, second: Float32Array, pixel_homography: Matrix) -> float:
    """Return the normalized correlation of `first` and the warped `second` over their overlap."""
    warped, overlap_mask = _warp_onto(first, second, pixel_homography)
    first_values, second_values = first * overlap_mask, warped * overlap_mask
    return float(
        (first_values * second_values).sum()
        / np.sqrt((first_values * first_values).sum() * (second_values * second_values).sum() + 1e-9)
    )


def _refine_homography(first: Float32Array, second: Float32Array, pixel_homography: Matrix, tolerance: float) -> Matrix:
    """Return `pixel_homography` refined to minimize the weighted difference of the band-pass `first` and `second`.

    A pixel has weight 1/2 if its initial local mean squared difference is `tolerance`. For unrelated images it is 2.
    """
    warped, _ = _warp_onto(first, second, pixel_homography)
    residuals = gaussian_blur(np.square(first - warped), _RESIDUAL_SIGMA) / float32(tolerance)
    # The square root of the weight, because the normal equations multiply two weighted terms.
    return _run_gauss_newton(first, second, np.reciprocal(np.sqrt(1 + residuals * residuals)), pixel_homography)


def _run_gauss_newton(
    first: Float32Array, second: Float32Array, weights: Float32Array, pixel_homography: Matrix
) -> Matrix:
    """Return `pixel_homography` refined to minimize the sum of squares of `weights` · (`first` − warped `second`)."""
    rows, columns = first.shape
    radius = max(rows, columns) / 2
    centered_to_pixel = np.array([[radius, 0, columns / 2], [0, radius, rows / 2], [0, 0, 1]])
    homography, stride = pixel_homography @ centered_to_pixel, max(1, round((first.size / _SAMPLE_COUNT) ** 0.5))
    normal_equations, identity, update = np.empty((9, 9)), np.eye(8), np.zeros(9)
    for _ in range(_MAX_ITERATIONS):
        _build_normal_equations(first, second, weights, homography, radius, stride, normal_equations)
        # Damping regularizes images whose detail is confined to one corner or one direction.
        step = np.linalg.solve(
            normal_equations[:8, :8] + identity * (2e-5 * normal_equations[:8, :8].trace() + 1e-6),
            normal_equations[:8, 8],
        )
        update[:8] = step
        homography = homography @ np.linalg.inv(identity[:3, :3] + update.reshape(3, 3))
        if np.abs(step).max() * radius < _CONVERGENCE_THRESHOLD:
            break
    return np.asarray(homography @ np.linalg.inv(centered_to_pixel))


@kernel(inline="always")
def _sample_bilinear(plane: Float32Array, x: float | float32, y: float | float32) -> np.float32:
    """Interpolate `plane` at (`x`, `y`). Each coordinate must be in [0, last index of its axis)."""
    left, top = np.uint32(x), np.uint32(y)
    right, bottom = left + np.uint32(1), top + np.uint32(1)
    x_fraction, y_fraction = float32(x) - float32(left), float32(y) - float32(top)
    upper = plane[top, left] + x_fraction * (plane[top, right] - plane[top, left])
    lower = plane[bottom, left] + x_fraction * (plane[bottom, right] - plane[bottom, left])
    return float32(upper + y_fraction * (lower - upper))


@kernel(fastmath=True)
def _sample_points(plane: Float32Array, xs: Float32Array, ys: Float32Array, out: Float32Array) -> None:
    for i in range(len(out)):
        out[i] = _sample_bilinear(plane, xs[i], ys[i])


@kernel()
def _build_normal_equations(
    first: Float32Array,
    second: Float32Array,
    weights: Float32Array,
    homography: Matrix,
    radius: float,
    stride: int,
    out: Matrix,
) -> None:
    """Fill `out` (9, 9) with the Gauss-Newton normal equations; the last column is the right-hand side.

    `homography` maps coordinates of `first`, centered and divided by `radius`, to pixels of `second`. Every `stride`-th
    row and column is sampled.
    """
    rows, columns = first.shape
    terms, count = np.empty((9, (rows // stride + 1) * (columns // stride + 1)), float32), 0
    for row in range(1, rows - 1, stride):
        for column in range(1 + row // stride % stride, columns - 1, stride):
            u, v = (column - columns / 2) / radius, (row - rows / 2) / radius
            w = homography[2, 0] * u + homography[2, 1] * v + homography[2, 2]
            x = (homography[0, 0] * u + homography[0, 1] * v + homography[0, 2]) / w
            y = (homography[1, 0] * u + homography[1, 1] * v + homography[1, 2]) / w
            if not (0 <= x < second.shape[1] - 1 and 0 <= y < second.shape[0] - 1):
                continue
            weight = weights[row, column]
            dx = weight * (first[row, column + 1] - first[row, column - 1]) * radius / 2
            dy = weight * (first[row + 1, column] - first[row - 1, column]) * radius / 2
            radial = dx * u + dy * v
            terms[0, count], terms[1, count], terms[2, count] = dx * u, dx * v, dx
            terms[3, count], terms[4, count], terms[5, count] = dy * u, dy * v, dy
            terms[6, count], terms[7, count] = -radial * u, -radial * v
            terms[8, count] = weight * (_sample_bilinear(second, x, y) - first[row, column])
            count += 1
    _compute_gram_matrix(terms, count, out)


@kernel(fastmath=True)
def _compute_gram_matrix(terms: Float32Array, count: int, out: Matrix) -> None:
    """Set `out` to `terms @ terms.T` over the first `count` columns of `terms`."""
    for i in range(len(terms)):
        for j in range(i + 1):
            row_i, row_j, total = terms[i], terms[j], float32(0)
            for index in range(count):
                total += row_i[index] * row_j[index]
            out[i, j] = out[j, i] = total


@kernel(fastmath=True)
def _warp_plane(plane: Float32Array, homography: Float32Array, out: Float32Array, overlap_mask: BoolArray) -> None:
    """Fill `out` by sampling `plane` through `homography`, and set `overlap_mask` where the sample is in bounds."""
    max_x, max_y, half = float32(plane.shape[1] - 1.001), float32(plane.shape[0] - 1.001), float32(0.5)
    (a, b, c), (d, e, f), (g, h, i) = homography[0], homography[1], homography[2]
    xs, ys = np.empty(out.shape[1], float32), np.empty(out.shape[1], float32)
    for row in range(out.shape[0]):
        v = float32(row)
        # The coordinates are computed in a separate loop, which vectorizes.
        for column in range(out.shape[1]):
            u = float32(np.int32(column))
            w = max(g * u + h * v + i, float32(1e-3))
            x, y = (a * u + b * v + c) / w, (d * u + e * v + f) / w
            overlap_mask[row, column] = (x >= -half) & (x <= max_x + half) & (y >= -half) & (y <= max_y + half)
            xs[column], ys[column] = min(max(x, float32(0)), max_x), min(max(y, float32(0)), max_y)
        for column in range(out.shape[1]):
            out[row, column] = _sample_bilinear(plane, xs[column], ys[column])
