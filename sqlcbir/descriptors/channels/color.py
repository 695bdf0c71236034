"""The `color` channel: a LUV color histogram, color differences between nearby pixels, and the mean color."""

import numpy as np
from numpy import float32

from sqlcbir.arrays import Float32Array
from sqlcbir.descriptors.channels.blocks import ChannelInputs, MeasurementBlock
from sqlcbir.descriptors.ops.binning import (
    accumulate_1d,
    accumulate_2d,
    accumulate_3d,
    approximate_angle,
    locate_circular_bins,
    locate_linear_bins,
)
from sqlcbir.jit import kernel

LUV_SIDE = 64
_LIGHTNESS_BINS, _CHROMA_BINS, _HUE_BINS = 4, 4, 12
_CHROMA_STEP_BINS, _LIGHTNESS_STEP_BINS = 4, 3
_CONTRAST_BINS = 8
_CONTRAST_OFFSET = 5  # In pixels of the half-size image.
_PROJECTION_COUNT = 8

BLOCKS = (
    # The lowest chroma bin is gray, so its hue bins are merged.
    MeasurementBlock("colors", (_LIGHTNESS_BINS * (1 + (_CHROMA_BINS - 1) * _HUE_BINS),), 0.64, decorrelated=False),
    MeasurementBlock("color steps", (_CHROMA_STEP_BINS, _LIGHTNESS_STEP_BINS), 0.2),
    MeasurementBlock("color contrasts", (_CONTRAST_BINS,), 0.08),
    # The negative exponent attenuates small differences between typical photos and amplifies vivid uniform colors.
    MeasurementBlock("mean color", (_PROJECTION_COUNT,), 0.08, decorrelated=False, norm_exponent=-0.5),
)

# In a histogram, pure red is as far from orange as from blue; the mean color separates them. Projected on eight
# directions, its L1 distance is nearly Euclidean and has enough range to separate uniform images.
_PROJECTION_ANGLES = np.arange(_PROJECTION_COUNT) * 2 * np.pi / _PROJECTION_COUNT
_MEAN_PROJECTIONS = (
    np.stack([np.ones(_PROJECTION_COUNT), np.cos(_PROJECTION_ANGLES), np.sin(_PROJECTION_ANGLES)], axis=1)
    / (LUV_SIDE / 2) ** 2
)

# This exponent compresses the bin fractions, so that a small area contributes and a large one does not dominate.
_EXPONENT = float32(0.45)


def measure_blocks(inputs: ChannelInputs) -> list[Float32Array]:
    """Return the raw measurements of the image `inputs`, one array for each of `BLOCKS`."""
    luv, half_luv = inputs.luv, inputs.half_luv
    colors = np.zeros((_CHROMA_BINS, _LIGHTNESS_BINS, _HUE_BINS), float32)
    steps = np.zeros((_CHROMA_STEP_BINS, _LIGHTNESS_STEP_BINS), float32)
    contrasts = np.zeros(_CONTRAST_BINS, float32)
    scratch = np.empty((2, LUV_SIDE), float32)
    _accumulate_colors(luv, scratch, colors)
    _accumulate_steps(luv, scratch, steps)
    _accumulate_contrasts(half_luv, scratch, contrasts)
    color_fractions = np.concatenate([colors[0].sum(axis=1), colors[1:].ravel()])
    return [
        color_fractions**_EXPONENT,
        steps**_EXPONENT,
        contrasts**_EXPONENT,
        _MEAN_PROJECTIONS @ half_luv.sum(axis=(1, 2)),
    ]


# Each kernel computes a row's values into `scratch` in a loop that vectorizes, then bins them in a scalar loop.


@kernel()
def _accumulate_colors(luv: Float32Array, scratch: Float32Array, histogram: Float32Array) -> None:
    """Add the pixels of `luv` (3, side, side) to `histogram` (chroma, lightness, hue)."""
    for y in range(LUV_SIDE):
        for x in range(LUV_SIDE):
            lightness, u, v = luv[0, y, x], luv[1, y, x], luv[2, y, x]
            # Shadow lowers chroma. Partial compensation keeps the lit and shaded parts of a surface in nearby bins.
            chroma = np.sqrt((u * u + v * v) * float32(70) / (lightness + float32(20)))
            scratch[0, x], scratch[1, x] = np.sqrt(chroma), approximate_angle(u, v)
        for x in range(LUV_SIDE):
            accumulate_3d(
                histogram,
                locate_linear_bins(scratch[0, x], 1.2, 8.5, _CHROMA_BINS),
                locate_linear_bins(luv[0, y, x], 10.0, 90.0, _LIGHTNESS_BINS),
                locate_circular_bins(scratch[1, x], _HUE_BINS),
                float32(1 / LUV_SIDE**2),
            )


@kernel()
def _accumulate_steps(luv: Float32Array, scratch: Float32Array, histogram: Float32Array) -> None:
    """Add the differences between adjacent pixels of `luv` to `histogram` (chroma step, lightness step).

    A change of material alters both, and a shadow alters only the lightness.
    """
    for dy, dx in ((0, 1), (1, 0)):
        for y in range(LUV_SIDE - dy):
            lightness, u, v = luv[0, y + dy, dx:], luv[1, y + dy, dx:], luv[2, y + dy, dx:]
            for x in range(len(u)):
                du, dv = u[x] - luv[1, y, x], v[x] - luv[2, y, x]
                scratch[0, x] = np.sqrt(np.sqrt(du * du + dv * dv))
                scratch[1, x] = np.sqrt(abs(lightness[x] - luv[0, y, x]))
            for x in range(len(u)):
                accumulate_2d(
                    histogram,
                    locate_linear_bins(scratch[0, x], 0.5, 5.5, _CHROMA_STEP_BINS),
                    locate_linear_bins(scratch[1, x], 0.5, 4.5, _LIGHTNESS_STEP_BINS),
                    float32(1 / (2 * LUV_SIDE * (LUV_SIDE - 1))),
                )


@kernel()
def _accumulate_contrasts(luv: Float32Array, scratch: Float32Array, histogram: Float32Array) -> None:
    """Add the (u, v) differences of pixels `_CONTRAST_OFFSET` apart to `histogram`, by axis (such as red–green)."""
    side = LUV_SIDE // 2
    for dy, dx in ((0, _CONTRAST_OFFSET), (_CONTRAST_OFFSET, 0)):
        for y in range(side - dy):
            u, v = luv[1, y + dy, dx:], luv[2, y + dy, dx:]
            for x in range(len(u)):
                du, dv = u[x] - luv[1, y, x], v[x] - luv[2, y, x]
                contrast = np.sqrt(du * du + dv * dv)
                scratch[0, x] = approximate_angle(du * du - dv * dv, (du + du) * dv)
                scratch[1, x] = contrast / (contrast + float32(30)) * float32(1 / side**2)
            for x in range(len(u)):
                accumulate_1d(histogram, locate_circular_bins(scratch[0, x], _CONTRAST_BINS), scratch[1, x])
