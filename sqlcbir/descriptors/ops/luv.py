"""Conversion between sRGB and CIELUV (D65)."""

import numpy as np
from numpy.typing import ArrayLike

from sqlcbir.arrays import Float32Array, UInt8Array
from sqlcbir.jit import kernel

_XYZ_FROM_RGB = np.array(
    [[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]]
)
_RGB_FROM_XYZ = np.linalg.inv(_XYZ_FROM_RGB)
# The numerators and the denominator of the chromaticity: u' = 4X / (X + 15Y + 3Z), v' = 9Y / (X + 15Y + 3Z).
_CHROMATICITY_FROM_RGB = np.array([[4, 0, 0], [0, 9, 0], [1, 15, 3]]) @ _XYZ_FROM_RGB
_WHITE_U, _WHITE_V = _CHROMATICITY_FROM_RGB[:2].sum(axis=1) / _CHROMATICITY_FROM_RGB[2].sum()
# Below this luminance, lightness is linear with this slope instead of a cube root.
_LINEAR_THRESHOLD, _LINEAR_SLOPE = (6 / 29) ** 3, (29 / 3) ** 3

_SRGB_LEVELS = np.arange(256) / 255
_LINEAR_LEVELS = np.where(_SRGB_LEVELS > 0.04045, ((_SRGB_LEVELS + 0.055) / 1.055) ** 2.4, _SRGB_LEVELS / 12.92).astype(
    np.float32
)
_LEVEL_THRESHOLDS = (_LINEAR_LEVELS[:-1] + _LINEAR_LEVELS[1:]) / 2
_WEIGHTS = np.array([_XYZ_FROM_RGB[1], _CHROMATICITY_FROM_RGB[0], _CHROMATICITY_FROM_RGB[2]]).astype(np.float32)


def convert_to_luv(pixels: UInt8Array) -> Float32Array:
    """Convert the sRGB `pixels` (rows, columns, 3) to float32 planes L, u, v (3, rows, columns). L is in [0, 100]."""
    planes = np.empty((3, *pixels.shape[:2]), np.float32)
    _convert_pixels(pixels.ravel(), *planes.reshape(3, -1))
    return planes


def format_luv_as_hex(colors: ArrayLike) -> list[str]:
    """Format each of the (n, 3) LUV `colors` as "#rrggbb", clipped to the sRGB gamut."""
    lightness, u, v = np.asarray(colors, np.float64).reshape(-1, 3).T
    y = np.where(
        lightness > _LINEAR_THRESHOLD * _LINEAR_SLOPE, ((lightness + 16) / 116) ** 3, lightness / _LINEAR_SLOPE
    )
    scale = 13 * np.maximum(lightness, 1e-9)
    u_prime, v_prime = u / scale + _WHITE_U, np.maximum(v / scale + _WHITE_V, 1e-9)
    xyz = np.stack([9 * u_prime, 4 * v_prime, 12 - 3 * u_prime - 20 * v_prime]) * y / (4 * v_prime)
    levels = np.searchsorted(_LEVEL_THRESHOLDS, (_RGB_FROM_XYZ @ xyz).T)
    return ["#" + bytes(color).hex() for color in levels.tolist()]


@kernel(inline="always")
def _approximate_cube_root(y: np.float32) -> np.float32:
    """Return the cube root of `y` in [`_LINEAR_THRESHOLD`, 1], to five digits. Unlike `cbrt`, this vectorizes."""
    t = np.sqrt(np.sqrt(y))
    estimate = (np.float32(0.3045) * t + np.float32(0.7575)) * t - np.float32(0.0575)  # t ** (4 / 3), to 1%
    cube = estimate * estimate * estimate
    root: np.float32 = estimate * (cube + y + y) / (cube + cube + y)  # One step of Halley's method.
    return root


@kernel()
def _convert_pixels(rgb: UInt8Array, out_l: Float32Array, out_u: Float32Array, out_v: Float32Array) -> None:
    # The table lookups are in a separate loop, so that the arithmetic below vectorizes.
    for i in range(out_l.size):
        out_l[i], out_u[i], out_v[i] = (
            _LINEAR_LEVELS[rgb[3 * i]],
            _LINEAR_LEVELS[rgb[3 * i + 1]],
            _LINEAR_LEVELS[rgb[3 * i + 2]],
        )
    w = _WEIGHTS  # Y, 4X and X + 15Y + 3Z from linear R, G and B
    for i in range(out_l.size):
        r, g, b = out_l[i], out_u[i], out_v[i]
        y = w[0, 0] * r + w[0, 1] * g + w[0, 2] * b
        nonlinear = np.float32(116) * _approximate_cube_root(y) - np.float32(16)
        lightness = nonlinear if y > np.float32(_LINEAR_THRESHOLD) else np.float32(_LINEAR_SLOPE) * y
        inverse = np.float32(1) / (w[2, 0] * r + w[2, 1] * g + w[2, 2] * b + np.float32(1e-20))
        u_prime = (w[1, 0] * r + w[1, 1] * g + w[1, 2] * b) * inverse
        v_prime = np.float32(9) * y * inverse
        out_l[i] = lightness
        out_u[i] = np.float32(13) * lightness * (u_prime - np.float32(_WHITE_U))
        out_v[i] = np.float32(13) * lightness * (v_prime - np.float32(_WHITE_V))
