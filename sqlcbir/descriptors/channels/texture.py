"""The `texture` channel: local ternary patterns and edge directions, regardless of position. Hue-invariant."""

import numpy as np
from numpy import float32, uint8

from sqlcbir.arrays import Float32Array, IndexArray, Int32Array, UInt8Array
from sqlcbir.descriptors.channels.blocks import ChannelInputs, MeasurementBlock, permute_directions
from sqlcbir.descriptors.channels.structure_tensor import TENSOR_SIDE
from sqlcbir.descriptors.ops.binning import accumulate_1d, accumulate_2d, locate_circular_bins, locate_linear_bins
from sqlcbir.jit import kernel

_DIRECTION_BINS = 16
_BRIGHTNESS_BINS, _MAGNITUDE_BINS = 6, 4
_PATTERN_CLASS_COUNT = 10

BLOCKS = (
    MeasurementBlock("lines", (_DIRECTION_BINS,), 0.29, permute_directions),
    MeasurementBlock("surfaces", (_BRIGHTNESS_BINS, _MAGNITUDE_BINS), 0.19),
    MeasurementBlock("faint patterns", (2, _PATTERN_CLASS_COUNT), 0.25),
    MeasurementBlock("bold patterns", (2, _PATTERN_CLASS_COUNT), 0.27),
)

# Thresholds of the ternary patterns, in 8-bit levels. Integer values would let rounding decide the many ties.
_LOW_THRESHOLD, _HIGH_THRESHOLD = float32(3.1), float32(28.1)
_EXPONENT = float32(0.4)


def _build_pattern_classes() -> IndexArray:
    """Return Ojala's rotation-invariant uniform class of each 8-bit pattern: its bit count, or 9 if non-uniform."""
    bits = np.arange(256)[:, None] >> np.arange(8) & 1
    return np.where((bits != np.roll(bits, 1, axis=1)).sum(axis=1) <= 2, bits.sum(axis=1), 9)


_PATTERN_CLASSES = _build_pattern_classes()


def measure_blocks(inputs: ChannelInputs) -> list[Float32Array]:
    """Return the raw measurements of the image `inputs`, one array for each of `BLOCKS`."""
    gradients = inputs.gradients
    lines = np.zeros(_DIRECTION_BINS, float32)
    surfaces = np.zeros((_BRIGHTNESS_BINS, _MAGNITUDE_BINS), float32)
    _accumulate_lines_and_surfaces(*gradients[1:], lines, surfaces)
    return [
        lines / (lines + float32(0.006)),  # 0.006, about the bin value of a typical photo, maps to 0.5.
        surfaces**_EXPONENT,
        _compute_ternary_patterns(gradients.fine_brightness, _LOW_THRESHOLD) ** _EXPONENT,
        _compute_ternary_patterns(gradients.brightness, _HIGH_THRESHOLD) ** _EXPONENT,
    ]


def _compute_ternary_patterns(plane: Float32Array, threshold: float32) -> Float32Array:
    """Return (2, 10) pattern class fractions of `plane`, for neighbors brighter and darker by over `threshold`."""
    fractions = np.zeros((2, _PATTERN_CLASS_COUNT), float32)
    _count_patterns(plane, threshold, np.empty((2, len(plane) - 2), uint8), np.zeros((2, 256), np.int32), fractions)
    return fractions


@kernel()
def _accumulate_lines_and_surfaces(
    brightness: Float32Array,
    gradient_magnitude: Float32Array,
    coherence: Float32Array,
    direction: Float32Array,
    lines: Float32Array,
    surfaces: Float32Array,
) -> None:
    """Add each pixel to the histograms `lines` (direction) and `surfaces` (brightness, gradient magnitude)."""
    pixel_weight = float32(1 / TENSOR_SIDE**2)
    for y in range(TENSOR_SIDE):
        for x in range(TENSOR_SIDE):
            squared_coherence = coherence[y, x] * coherence[y, x]
            accumulate_1d(
                lines,
                locate_circular_bins(direction[y, x], _DIRECTION_BINS),
                squared_coherence * squared_coherence * pixel_weight,
            )
            accumulate_2d(
                surfaces,
                locate_linear_bins(brightness[y, x], 15.0, 240.0, _BRIGHTNESS_BINS),
                locate_linear_bins(gradient_magnitude[y, x], 0.7, 5.0, _MAGNITUDE_BINS),
                pixel_weight,
            )


@kernel()
def _count_patterns(
    plane: Float32Array, threshold: float32, codes: UInt8Array, counts: Int32Array, fractions: Float32Array
) -> None:
    """Fill the zeroed `fractions` for `_compute_ternary_patterns`. `codes` and the zeroed `counts` are scratch."""
    inner_side = len(plane) - 2
    for y in range(inner_side):
        above, middle, below = plane[y], plane[y + 1], plane[y + 2]
        for x in range(inner_side):
            high, low = middle[x + 1] + threshold, middle[x + 1] - threshold
            brighter = darker = 0
            for neighbor in (
                above[x],
                above[x + 1],
                above[x + 2],
                middle[x + 2],
                below[x + 2],
                below[x + 1],
                below[x],
                middle[x],
            ):
                brighter = 2 * brighter + (neighbor > high)
                darker = 2 * darker + (neighbor < low)
            codes[0, x], codes[1, x] = brighter, darker
        for x in range(inner_side):
            counts[0, codes[0, x]] += 1
            counts[1, codes[1, x]] += 1
    for sign in range(2):
        for code in range(256):
            fractions[sign, _PATTERN_CLASSES[code]] += counts[sign, code] / (inner_side * inner_side)
