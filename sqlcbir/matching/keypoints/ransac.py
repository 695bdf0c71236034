"""Deterministic RANSAC: estimates the transform from a stored image to a query that has the most inlier matches.

A match is a row of 8 values: x, y, log2 of the scale and the angle in the stored image, then the same four
in the query. Each pair of matches with consistent rotations defines a similarity transform as a hypothesis. Promising
hypotheses are refitted to their inliers by least squares: as a similarity transform if there are few inliers, and as an
affine transform otherwise.
"""

import numpy as np
from numpy.typing import NDArray

from sqlcbir.arrays import BoolArray, Float32Array, IndexArray
from sqlcbir.jit import kernel

Matrix = NDArray[np.floating]

_MAX_SEED_MATCHES = 24  # Hypotheses come from pairs among this many highest-confidence matches.
_MAX_HYPOTHESES = 40
_MIN_ROTATION_COSINE = 0.85  # An inlier's rotation is within 32° of the transform's.
_MAX_SCALE_ERROR = 0.7  # An inlier's scale ratio is within this many octaves of the transform's.
_INLIER_RADIUS = 6.0  # In detector pixels of the stored image, whose positions are quantized to about 4.
_MIN_BASELINE = 10.0  # In pixels. Two closer points do not determine a rotation reliably.
_MIN_AFFINE_INLIERS = 6


@kernel(fastmath=True)
def _mark_inliers(
    matches: Float32Array, rotations: Float32Array, transform: Matrix, radius: float, inlier_mask: BoolArray
) -> int:
    """Set `inlier_mask` for the `matches` that `transform` maps to within `radius`, and return their count.

    `rotations` (n, 2) holds the cosine and sine of each match's rotation.
    """
    (a, b, c), (d, e, f) = transform[0], transform[1]
    determinant = a * e - b * d
    if not determinant > 0:
        inlier_mask[:] = False
        return 0
    log_scale, norm = 0.5 * np.log2(determinant), np.hypot(a + e, d - b)
    cos, sin, max_squared_error = (a + e) / norm, (d - b) / norm, radius * radius * determinant
    inlier_count = 0
    for i in range(len(matches)):
        x, y = matches[i, 0], matches[i, 1]
        squared_error = (a * x + b * y + c - matches[i, 4]) ** 2 + (d * x + e * y + f - matches[i, 5]) ** 2
        has_same_rotation = cos * rotations[i, 0] + sin * rotations[i, 1] > _MIN_ROTATION_COSINE
        inlier_mask[i] = (
            (squared_error < max_squared_error)
            & has_same_rotation
            & (abs(matches[i, 6] - matches[i, 2] - log_scale) < _MAX_SCALE_ERROR)
        )
        inlier_count += inlier_mask[i]
    return inlier_count


@kernel(fastmath=True)
def _refit_transform(matches: Float32Array, inlier_mask: BoolArray, inlier_count: int, transform: Matrix) -> None:
    """Fit `transform` in place to the inliers by least squares.

    The affine fit is regularized toward the similarity transform, which keeps it stable for collinear points.
    """
    mean_x = mean_y = mean_u = mean_v = 0.0
    for i in range(len(matches)):
        if inlier_mask[i]:
            mean_x, mean_y = mean_x + matches[i, 0] / inlier_count, mean_y + matches[i, 1] / inlier_count
            mean_u, mean_v = mean_u + matches[i, 4] / inlier_count, mean_v + matches[i, 5] / inlier_count
    xx = xy = yy = xu = yu = xv = yv = 0.0
    for i in range(len(matches)):
        if inlier_mask[i]:
            x, y, u, v = matches[i, 0] - mean_x, matches[i, 1] - mean_y, matches[i, 4] - mean_u, matches[i, 5] - mean_v
            xx, xy, yy = xx + x * x, xy + x * y, yy + y * y
            xu, yu, xv, yv = xu + x * u, yu + y * u, xv + x * v, yv + y * v
    if xx + yy < _MIN_BASELINE**2 / 2:
        return
    cos, sin = (xu + yv) / (xx + yy), (xv - yu) / (xx + yy)
    ridge = 300.0 if inlier_count >= _MIN_AFFINE_INLIERS else 1e9
    xx, yy, xu, yu, xv, yv = (
        xx + ridge,
        yy + ridge,
        xu + ridge * cos,
        yu - ridge * sin,
        xv + ridge * sin,
        yv + ridge * cos,
    )
    determinant = xx * yy - xy * xy
    a, b = (xu * yy - yu * xy) / determinant, (yu * xx - xu * xy) / determinant
    d, e = (xv * yy - yv * xy) / determinant, (yv * xx - xv * xy) / determinant
    transform[0, 0], transform[0, 1], transform[0, 2] = a, b, mean_u - a * mean_x - b * mean_y
    transform[1, 0], transform[1, 1], transform[1, 2] = d, e, mean_v - d * mean_x - e * mean_y


@kernel(fastmath=True)
def _run_ransac(matches: Float32Array, rotations: Float32Array, best_transform: Matrix, inlier_mask: BoolArray) -> None:
    """Write the transform with the most inliers among `matches` to `best_transform`, and set its `inlier_mask`."""
    transform, max_inlier_count, hypothesis_count = np.empty((2, 3)), 0, 0
    for j in range(1, min(len(matches), _MAX_SEED_MATCHES)):
        for i in range(j):
            if (
                hypothesis_count == _MAX_HYPOTHESES
                or rotations[i, 0] * rotations[j, 0] + rotations[i, 1] * rotations[j, 1] < _MIN_ROTATION_COSINE
            ):
                continue
            x, y = matches[j, 0] - matches[i, 0], matches[j, 1] - matches[i, 1]
            u, v = matches[j, 4] - matches[i, 4], matches[j, 5] - matches[i, 5]
            squared_baseline = x * x + y * y
            cos, sin = (x * u + y * v) / squared_baseline, (x * v - y * u) / squared_baseline
            if squared_baseline < _MIN_BASELINE**2 or cos * rotations[i, 0] + sin * rotations[
                i, 1
            ] <= _MIN_ROTATION_COSINE * np.hypot(cos, sin):
                continue
            x, y = matches[i, 0], matches[i, 1]
            transform[0, 0], transform[0, 1], transform[0, 2] = cos, -sin, matches[i, 4] - cos * x + sin * y
            transform[1, 0], transform[1, 1], transform[1, 2] = sin, cos, matches[i, 5] - sin * x - cos * y
            inlier_count = _mark_inliers(matches, rotations, transform, 2 * _INLIER_RADIUS, inlier_mask)
            hypothesis_count += inlier_count >= 2
            if inlier_count >= 2 and inlier_count > max_inlier_count / 2:
                for radius in 2 * _INLIER_RADIUS, 1.5 * _INLIER_RADIUS, _INLIER_RADIUS:
                    _refit_transform(matches, inlier_mask, inlier_count, transform)
                    inlier_count = _mark_inliers(matches, rotations, transform, radius, inlier_mask)
                if inlier_count > max_inlier_count:
                    _refit_transform(matches, inlier_mask, inlier_count, transform)
                    max_inlier_count = inlier_count
                    for index in range(6):
                        best_transform[index // 3, index % 3] = transform[index // 3, index % 3]
        if max_inlier_count > len(matches) / 2:
            break
    _mark_inliers(matches, rotations, best_transform, _INLIER_RADIUS, inlier_mask)


@kernel()
def _run_ransac_per_group(
    matches: Float32Array, rotations: Float32Array, starts: IndexArray, transforms: Matrix, inlier_mask: BoolArray
) -> None:
    for group in range(len(transforms)):
        start, stop = starts[group], starts[group + 1]
        _run_ransac(matches[start:stop], rotations[start:stop], transforms[group], inlier_mask[start:stop])


def estimate_transforms(matches: Float32Array, starts: IndexArray) -> tuple[Matrix, BoolArray]:
    """Return a (3, 3) transform for each group `matches[starts[i]:starts[i + 1]]`, and an inlier mask of `matches`.

    `matches` is (n, 8), sorted by descending confidence within each group.
    """
    angles = matches[:, 7] - matches[:, 3]
    transforms, inlier_mask = np.zeros((len(starts) - 1, 3, 3)), np.empty(len(matches), np.bool_)
    transforms[:, 2, 2] = 1
    _run_ransac_per_group(matches, np.stack([np.cos(angles), np.sin(angles)], axis=1), starts, transforms, inlier_mask)
    return transforms, inlier_mask
