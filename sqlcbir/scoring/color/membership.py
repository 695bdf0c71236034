"""Fuzzy membership, in [0, 1], of each palette code in a query color."""

from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import Image

from sqlcbir.arrays import Float32Array, Float64Array
from sqlcbir.descriptors.ops.luv import convert_to_luv
from sqlcbir.descriptors.palette import build_code_color_table
from sqlcbir.scoring.color.query_parser import QueryColor

# A trapezoidal membership function: 1 between the two inner values, falling linearly to 0 at the outer ones.
Trapezoid = tuple[float, float, float, float]
_UNBOUNDED = (-2, -1, 720, 721)


def _make_lower_bound(zero_limit: float, full_limit: float) -> Trapezoid:
    return (zero_limit, full_limit, *_UNBOUNDED[2:])


def _make_upper_bound(full_limit: float, zero_limit: float) -> Trapezoid:
    return (*_UNBOUNDED[:2], full_limit, zero_limit)


class _HsvRegion(NamedTuple):
    hue: Trapezoid  # in degrees; may exceed 360
    saturation: Trapezoid  # in percent
    value: Trapezoid


# Basic color names cover far more than their CSS values: few skies are near #00f, and few leaves near #008000.
_NAMED_REGIONS = {
    "red": [_HsvRegion((334, 346, 367, 376), _make_lower_bound(48, 68), _make_lower_bound(22, 45))],
    "orange": [_HsvRegion((10, 19, 39, 46), _make_lower_bound(50, 72), _make_lower_bound(62, 82))],
    "yellow": [_HsvRegion((36, 46, 62, 72), _make_lower_bound(38, 62), _make_lower_bound(60, 80))],
    "green": [_HsvRegion((60, 80, 155, 178), _make_lower_bound(14, 35), _make_lower_bound(10, 25))],
    "blue": [_HsvRegion((180, 200, 242, 260), _make_lower_bound(15, 42), _make_lower_bound(15, 40))],
    "purple": [_HsvRegion((248, 266, 302, 324), _make_lower_bound(15, 35), _make_lower_bound(15, 32))],
    "pink": [
        _HsvRegion((292, 312, 334, 346), _make_lower_bound(10, 22), _make_lower_bound(58, 78)),
        _HsvRegion((322, 334, 355, 370), (10, 22, 48, 68), _make_lower_bound(62, 80)),
    ],
    "brown": [_HsvRegion((4, 16, 36, 48), _make_lower_bound(22, 42), (10, 22, 58, 76))],
    "black": [_HsvRegion(_UNBOUNDED, _UNBOUNDED, _make_upper_bound(12, 26))],
    "gray": [_HsvRegion(_UNBOUNDED, _make_upper_bound(8, 20), (18, 32, 72, 86))],
    "white": [_HsvRegion(_UNBOUNDED, _make_upper_bound(7, 18), _make_lower_bound(72, 90))],
}
# Scales the tolerance around the CSS value of a name in _NAMED_REGIONS. CSS brown is a red, but must match no other
# red.
_NAMED_TOLERANCE_FACTOR = 0.2
# Non-matching codes get at most this membership, decreasing with distance, so that nearer colors still rank higher.
_MAX_RESIDUAL_MEMBERSHIP = 1e-5


def compute_membership(color: QueryColor) -> Float64Array:
    """Return the membership of each palette code in `color`, as a (32768,) array in [0, 1]."""
    distances = _compute_code_distances(color.rgb)
    regions = _NAMED_REGIONS.get(color.name or "", [])
    memberships = _apply_falloff(distances / _NAMED_TOLERANCE_FACTOR if regions else distances)
    for region in regions:
        hue, saturation, value = _get_code_hsv()
        hue_membership = np.maximum(_evaluate_trapezoid(hue, region.hue), _evaluate_trapezoid(hue + 360, region.hue))
        memberships = np.maximum(
            memberships,
            hue_membership
            * _evaluate_trapezoid(saturation, region.saturation)
            * _evaluate_trapezoid(value, region.value),
        )
    return np.maximum(memberships, _MAX_RESIDUAL_MEMBERSHIP / (1 + distances))


def _compute_code_distances(rgb: tuple[int, int, int]) -> Float64Array:
    """Return the CIELUV distance from `rgb` to each palette code, scaled so that 1 is the limit of a match.

    Illumination changes a surface's lightness and chroma far more than its hue, and changes saturated colors most, so
    the tolerances differ per component and grow with chroma.
    """
    lightness, u, v = get_code_luv()
    query_lightness, query_u, query_v = convert_to_luv(np.array([[rgb]], np.uint8)).ravel().tolist()
    query_chroma = np.hypot(query_u, query_v)
    chroma_difference = np.hypot(u, v) - query_chroma
    squared_hue_difference = np.maximum((u - query_u) ** 2 + (v - query_v) ** 2 - chroma_difference**2, 0)
    squared_distances = (
        ((lightness - query_lightness) / (26 + 0.08 * query_chroma)) ** 2
        + (chroma_difference / (22 + 0.45 * query_chroma)) ** 2
        + squared_hue_difference / (20 + 0.12 * query_chroma) ** 2
    )
    return np.asarray(np.sqrt(squared_distances), np.float64)


def _apply_falloff(distances: Float64Array) -> Float64Array:
    """Map `distances` to memberships: nearly 1 for small distances, and 0 for distances of 1 or more."""
    return np.maximum(1 - distances * distances * distances, 0) ** 2


def _evaluate_trapezoid(values: Float64Array, trapezoid: Trapezoid) -> Float64Array:
    return np.asarray(np.interp(values, trapezoid, (0, 1, 1, 0)))


@cache
def get_code_luv() -> Float32Array:
    """Return the CIELUV color of each palette code, as (3, 32768)."""
    return convert_to_luv(build_code_color_table()[None])[:, 0]


@cache
def _get_code_hsv() -> Float64Array:
    hsv = np.asarray(Image.fromarray(build_code_color_table()[None]).convert("HSV"))[0]
    return np.asarray(hsv.T * np.array([[360], [100], [100]]) / 255, np.float64)
