"""Refines the alignment of two images with a smooth warp, which a homography cannot express.

A curled print and radial lens distortion both displace the image by nearly a cubic polynomial of the position. Its
coefficients are fitted coarse to fine by Gauss-Newton steps on band-pass images, as the homography is in `alignment`.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32
from numpy.polynomial.legendre import legvander

from sqlcbir.arrays import Float32Array
from sqlcbir.descriptors.ops.blur import gaussian_blur
from sqlcbir.matching.pixels.alignment import AlignedPair, compute_normalized_bandpass, remap_plane

_DEGREE = 3
_SAMPLE_STRIDE = 2
_BORDER_WIDTH = 6  # In pixels. Here the band-pass of a print includes its margin, which the photo lacks.
# The σ of the band-pass filter in pixels, and the local mean squared difference at which a pixel has weight 1/2.
_STAGES = ((1.6, 1.5), (1.6, 1.0), (0.8, 1.0), (0.8, 0.4))
_ITERATIONS_PER_STAGE = 3
_DAMPING = 1e-3  # As a fraction of the trace of the normal equations.


class WarpedPair(NamedTuple):
    """The result of `fit_polynomial_warp`."""

    pair: AlignedPair
    mean_shift: float  # The mean displacement that the warp adds, as a fraction of the overlap's diagonal.


def fit_polynomial_warp(pair: AlignedPair) -> WarpedPair:
    """Return `pair` with its second image warped by the polynomial displacement that best aligns it with the first."""
    row_count, column_count = pair.first.shape
    y_terms, x_terms = (legvander(np.linspace(-1, 1, count), _DEGREE).astype(float32) for count in pair.first.shape)
    basis = np.stack(
        [np.outer(y_terms[:, j], x_terms[:, i]) for j in range(_DEGREE + 1) for i in range(_DEGREE + 1 - j)]
    )
    grid = np.stack(np.meshgrid(np.arange(column_count, dtype=float32), np.arange(row_count, dtype=float32)))
    samples = np.s_[..., ::_SAMPLE_STRIDE, ::_SAMPLE_STRIDE]
    is_interior = np.zeros(pair.first.shape, np.bool_)
    is_interior[_BORDER_WIDTH : row_count - _BORDER_WIDTH, _BORDER_WIDTH : column_count - _BORDER_WIDTH] = True
    coefficients = np.zeros((2, len(basis)), float32)
    for sigma, tolerance in _STAGES:
        first, second = (compute_normalized_bandpass(plane, sigma) for plane in (pair.first, pair.second_crop))
        gradients = (np.array(np.gradient(first))[::-1] * is_interior)[samples]
        coefficients = _refine_coefficients(
            first[samples], gradients, second, pair, grid[samples], basis[samples], coefficients, tolerance
        )
    displacements = np.tensordot(coefficients, basis, 1)
    warped, overlap_mask = remap_plane(pair.second_crop, pair.pixel_homography, grid + displacements)
    mean_shift = (np.hypot(*displacements) * overlap_mask).sum() / max(1, overlap_mask.sum())
    return WarpedPair(
        pair._replace(second=warped, overlap_mask=overlap_mask), float(mean_shift / np.hypot(row_count, column_count))
    )


def _refine_coefficients(
    first: Float32Array,
    gradients: Float32Array,
    second: Float32Array,
    pair: AlignedPair,
    grid: Float32Array,
    basis: Float32Array,
    coefficients: Float32Array,
    tolerance: float,
) -> Float32Array:
    """Return `coefficients` (2, terms) refined to minimize the weighted difference of `first` and the warped `second`.

    `first`, its `gradients` (2, rows, columns) and `basis` (terms, rows, columns) are sampled at the points `grid`.
    """
    jacobian = (gradients[:, None] * basis).reshape(coefficients.size, -1)
    for _ in range(_ITERATIONS_PER_STAGE):
        warped, overlap_mask = remap_plane(second, pair.pixel_homography, grid + np.tensordot(coefficients, basis, 1))
        residuals = first - warped
        weights = overlap_mask / (1 + np.square(gaussian_blur(residuals * residuals, 1.5) / float32(tolerance)))
        weighted_jacobian = jacobian * weights.ravel()
        hessian = weighted_jacobian @ jacobian.T
        hessian += np.eye(len(hessian)) * (_DAMPING * hessian.trace() + 1e-6)
        coefficients = coefficients + np.linalg.solve(hessian, weighted_jacobian @ residuals.ravel()).reshape(2, -1)
    return coefficients
