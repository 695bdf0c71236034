"""The sharpness, brightness and contrast of an image's luma. Plain numpy, so that there is no kernel to compile."""

from typing import NamedTuple

import numpy as np
from numpy import float32
from numpy.typing import NDArray
from PIL import Image

from sqlcbir.arrays import UInt8Array

_DIRECTIONS = (0, 1), (1, 0), (1, 1), (1, -1)
_COARSE_STEP = 3
_TILES_PER_SIDE = 12
_TOP_TILE_COUNT = 5
# Weak edges say little about focus: a horizon has none along it, and a thumbnail's compression smooths those of fog.
# So the ratio has a prior, whose weight is these gray levels plus this fraction of the strongest coarse detail.
_PRIOR_SHARPNESS = 0.5
_PRIOR_GRAY_LEVELS = 3.0
_PRIOR_FRACTION = 0.02


class ImageQuality(NamedTuple):
    """The columns of `cbir_quality`."""

    sharpness: float  # From 0 to about 1. A sharp photo has about 0.5, and a flat image 0.
    brightness: float  # The mean luma, from 0 to 1.
    contrast: float  # The range of the luma without its lowest and highest 0.1%, from 0 to 1.


def measure_quality(preview: Image.Image, is_downscaled: bool) -> ImageQuality:
    """Return the quality of `preview`. `is_downscaled` is False if it has the resolution of the original.

    Lenses and demosaicing leave every original soft at the scale of a pixel, so sharpness needs a downscaled image.
    """
    luma = preview.convert("L")
    sharpness = measure_sharpness(np.asarray(luma if is_downscaled else luma.reduce(2)))
    frequencies = np.array(luma.histogram()) / (luma.width * luma.height)
    low, high = np.cumsum(frequencies).searchsorted([0.001, 0.999])
    brightness = frequencies @ np.arange(256) / 255
    return ImageQuality(round(sharpness, 4), round(float(brightness), 4), round(float(high - low) / 255, 4))


def measure_sharpness(luma: UInt8Array) -> float:
    """Return the ratio of fine to coarse detail in `luma` (rows, columns), in the direction where it is lowest.

    Detail is the RMS second difference, at steps of 1 and 3 pixels, in the tiles that have the most of it. The ratio
    does not depend on contrast, so fog and darkness do not lower it. A few tiles suffice, so neither does a blurred or
    flat background. Motion blur lowers it in one direction.
    """
    margin = _COARSE_STEP
    height, width = luma.shape[0] - 2 * margin, luma.shape[1] - 2 * margin
    if min(height, width) < 1:
        return 0.0
    tile_side = min(max(max(height, width) // _TILES_PER_SIDE, 8), height, width)
    row_stride = max(tile_side // 7, 1)  # This bounds the cost.
    tile_height = tile_side // row_stride
    row_count, column_count = height // (tile_height * row_stride), width // tile_side
    height, width = row_count * tile_height * row_stride, column_count * tile_side
    pixels = luma.astype(np.int16)

    def shift(y: int, x: int) -> NDArray[np.int16]:
        return pixels[margin + y : margin + y + height : row_stride, margin + x : margin + x + width]

    differences = np.empty((2, len(_DIRECTIONS), row_count * tile_height, width), np.int16)
    for scale, step in enumerate((1, _COARSE_STEP)):
        for direction, (y, x) in enumerate(_DIRECTIONS):
            np.add(shift(step * y, step * x), shift(-step * y, -step * x), out=differences[scale, direction])
    differences -= 2 * shift(0, 0)
    rows = differences.reshape(-1, tile_height, width).astype(float32)
    energies = np.einsum("ijk,ijk->ik", rows, rows).reshape(2, len(_DIRECTIONS), -1, tile_side).sum(axis=3)
    fine, coarse = np.sqrt(np.sort(energies)[..., -_TOP_TILE_COUNT:] / (tile_height * tile_side)).mean(axis=2)
    # The `min` makes a flat image 0, and the last term keeps it from dividing by 0.
    prior_weight = min(_PRIOR_GRAY_LEVELS, coarse.max()) + _PRIOR_FRACTION * coarse.max()
    return float(((fine + _PRIOR_SHARPNESS * prior_weight) / (coarse + prior_weight + 0.25)).min())
