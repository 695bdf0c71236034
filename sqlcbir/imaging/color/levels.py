"""Infers the black and white levels of high-bit-depth samples, which most files do not record."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

SampleLevels = tuple[float, float]

# Cameras and microscopes store 10 or 12 bits in 16, and floats range to 1 or to 255. The white level is the first of
# these that the values do not exceed.
_INTEGER_WHITE_LEVELS = (255, 1023, 4095, 65535)
_FLOAT_WHITE_LEVELS = (1, 255, 65535)
# A dark photo of more bits also fits 11, 13 or 14, so these require a maximum of at least this fraction of them.
_AMBIGUOUS_WHITE_LEVELS, _MIN_AMBIGUOUS_FRACTION = (2047, 8191, 16383), 7 / 8
_8_TO_16_BIT_FACTOR = 257
# Filters and resampling push floats outside their range by up to this fraction.
_FLOAT_OVERSHOOT = 0.25
# Floats that use less than this fraction of 255 or 65535 are measurements, and are stretched.
_MIN_FLOAT_RANGE_FRACTION = 1 / 16
_OUTLIER_FRACTION = 0.01
_MIN_NO_DATA_MAGNITUDE = 99
_MAX_SUBSAMPLE_SIZE = 100_000  # Per strip.


class SampleHints(NamedTuple):
    """What a file declares about its samples. A decoder stores it in `info["sample_hints"]`."""

    white_level: int | None = None
    no_data_value: float | None = None
    is_inverted: bool = False  # Zero is white.
    has_profile: bool = False  # A color profile describes the full range of the sample type.


def find_levels(strips: Iterable[NDArray[np.generic]], hints: SampleHints | None = None) -> SampleLevels:
    """Return the (black, white) sample values of an image that is split into the arrays `strips`."""
    hints = hints or SampleHints()
    subsamples, is_float = [], False
    for strip in strips:
        is_float = strip.dtype.kind == "f"
        values = strip[np.isfinite(strip)] if is_float else strip.ravel()
        if hints.no_data_value is not None:
            with np.errstate(over="ignore"):
                values = values[values != hints.no_data_value]
        if values.size:
            # A stride that is coprime to 6 visits every channel of an interleaved image.
            stride = 6 * (values.size // (6 * _MAX_SUBSAMPLE_SIZE)) + 1
            subsamples += [values[::stride].astype(np.float64), np.array([values.min(), values.max()], np.float64)]
    subsample = _drop_no_data(np.concatenate(subsamples), is_float) if subsamples else np.zeros(1)
    black, white = _find_float_levels(subsample) if is_float else _find_integer_levels(subsample, hints)
    white = white if black < white else black + 1
    return (white, black) if hints.is_inverted else (black, white)


def _drop_no_data(values: NDArray[np.float64], is_float: bool) -> NDArray[np.float64]:
    """Remove an extreme value, such as -9999, whose distance from the other `values` exceeds their range."""
    for extreme in (min(values.min(), 0), max(values.max(), 0) if is_float else 0):
        if abs(extreme) >= _MIN_NO_DATA_MAGNITUDE:
            others = values[values != extreme]
            if others.size and 0 < np.ptp(others) < np.abs(others - extreme).min():
                values = others
    return values


def _find_integer_levels(values: NDArray[np.float64], hints: SampleHints) -> SampleLevels:
    minimum, maximum = float(values.min()), float(values.max())
    if minimum < 0 or maximum > _INTEGER_WHITE_LEVELS[-1]:
        return minimum, maximum
    if hints.white_level and maximum <= hints.white_level:
        return 0, hints.white_level
    if not (values % _8_TO_16_BIT_FACTOR).any():
        return 0, _INTEGER_WHITE_LEVELS[-1]
    for white in _AMBIGUOUS_WHITE_LEVELS:
        if _MIN_AMBIGUOUS_FRACTION * white <= maximum <= white and not hints.has_profile:
            return 0, white
    return 0, next(white for white in _INTEGER_WHITE_LEVELS if maximum <= white)


def _find_float_levels(values: NDArray[np.float64]) -> SampleLevels:
    """Return the standard range that fits `values` apart from outliers, or else their own range."""
    minimum, maximum = float(values.min()), float(values.max())
    nonzero = values[values != 0]  # The subject of a mostly empty image is not an outlier.
    if not nonzero.size:
        return 0, 1
    low = float(np.quantile(nonzero, _OUTLIER_FRACTION, method="lower"))
    high = float(np.quantile(nonzero, 1 - _OUTLIER_FRACTION, method="higher"))
    white = next((white for white in _FLOAT_WHITE_LEVELS if high <= white * (1 + _FLOAT_OVERSHOOT)), None)
    if white and low >= -white * _FLOAT_OVERSHOOT:
        is_visible = high >= white * _MIN_FLOAT_RANGE_FRACTION if white > 1 else max(maximum, -minimum) >= 1 / 255
        if minimum == maximum or (is_visible and low <= white):
            return 0, white
    if nonzero.size < values.size:
        low, high = min(low, 0), max(high, 0)
    span = high - low or np.inf
    return minimum if minimum >= low - span else low, maximum if maximum <= high + span else high
