"""The similarity between images and a color sketch. Transparent pixels of the sketch are ignored.

The sketch's mean color in each grid cell of the `layout` channel is compared with the image's. A sketch color only
approximates the intended color, with the same error in every cell that contains it, so the comparison is a Mahalanobis
distance under the expected error covariance. A penalty is added for each sketch color that is nearly absent from the
image's palette.
"""

from functools import cache

import numpy as np
from PIL import Image

from sqlcbir.arrays import Float32Array, Float64Array, IndexArray, UInt8Array
from sqlcbir.descriptors.channels import layout
from sqlcbir.descriptors.channels.extract import get_inverse_transform
from sqlcbir.descriptors.ops.luv import convert_to_luv
from sqlcbir.descriptors.palette import COLOR_CODE_COUNT, FRACTIONS_OFFSET, SWATCH_COUNT, build_code_color_table
from sqlcbir.errors import OptionError
from sqlcbir.imaging.decode import ImageSource, read_image
from sqlcbir.imaging.orientation import ExifOrientation
from sqlcbir.jit import kernel
from sqlcbir.scoring.color.membership import get_code_luv

_SIDE_LENGTH, _CELL_COUNT = layout.GRID_WEIGHTS.shape[1], len(layout.GRID_WEIGHTS) ** 2
_MAX_COLOR_COUNT, _MAX_PIXEL_COUNT = 12, 25_000_000
# Error variances, relative to a cell's independent error: of one sketch color, of the global color cast, and of the
# unpainted part of a cell.
_COLOR_VARIANCE, _CAST_VARIANCE, _UNPAINTED_VARIANCE = 0.4, 0.2, 3
_COMPONENT_WEIGHTS = np.array([2, 1, 1], np.float32)  # Lightness, then the two chroma components.
_COLOR_TOLERANCE = np.array([1.4, 1.1, 1.1], np.float32)  # Maximum difference per component for a match.
_MIN_COVERAGE = 0.4  # A color is present if it covers this fraction of its area in the sketch.
_MISSING_COLOR_WEIGHT = 0.5
# In CIELUV units. A sketch color above `_MAX_GRAY_CHROMA` fully matches only codes with `_FULL_MATCH_CHROMA` in the
# direction of its hue, or with 60% of its own chroma if that is less.
_MAX_GRAY_CHROMA, _FULL_MATCH_CHROMA = 10, 14


class SketchQuery:
    """The sketch image `source`, preprocessed for scoring. Raises OptionError if it is transparent or too large."""

    def __init__(self, source: ImageSource) -> None:
        pixels = np.asarray(read_image(source, _downscale_sketch))
        is_painted = pixels[..., 3].ravel() >= 128
        if not is_painted.any():
            raise OptionError("The sketch is empty. Paint a few patches of colour where you remember them.")
        quantized = Image.fromarray(pixels.reshape(-1, 4)[None, is_painted, :3]).quantize(_MAX_COLOR_COUNT)
        used_indices, pixel_labels = np.unique(np.asarray(quantized).ravel(), return_inverse=True)
        rgb = np.array(quantized.getpalette(), np.uint8).reshape(-1, 3)[used_indices]
        colors = _convert_to_layout_space(rgb)
        one_hot_labels = pixel_labels[:, None] == np.arange(len(colors))

        cell_areas = np.kron(layout.GRID_WEIGHTS, layout.GRID_WEIGHTS)[:, is_painted] @ one_hot_labels
        cell_coverage = np.maximum(cell_areas.sum(axis=1), 1e-6)
        cell_fractions = cell_areas / cell_coverage[:, None]
        covariance = (
            np.diag(1 + _UNPAINTED_VARIANCE * (1 - cell_coverage) / cell_coverage)
            + _COLOR_VARIANCE * cell_fractions @ cell_fractions.T
            + _CAST_VARIANCE
        )
        precision = np.linalg.inv(covariance)
        self._precision = (precision / np.trace(precision)).astype(np.float32)
        self._grid_offset, mean, self._factors = get_inverse_transform("color grid")
        self._grid = (cell_fractions @ colors - mean.reshape(_CELL_COUNT, 3)).astype(np.float32)

        squared_distances = np.square((_get_code_colors()[:, None] - colors) / _COLOR_TOLERANCE).sum(axis=2)
        memberships = np.maximum(1 - squared_distances * squared_distances, 0) * _compute_chroma_factors(rgb)
        self._memberships = np.ascontiguousarray(memberships, np.float32)
        self._areas = (one_hot_labels.sum(axis=0) / _SIDE_LENGTH**2).astype(np.float32)

    def compute_similarities(self, channels: UInt8Array, palettes: UInt8Array, rows: IndexArray) -> Float64Array:
        """Return a score in [0, 1] for each of `rows` of the (n, 384) `channels` and the (n, 64) `palettes`."""
        distances = _compute_grid_distances(
            channels, rows, self._grid_offset, self._factors, self._grid, self._precision
        )
        penalties = _compute_missing_color_penalties(palettes, rows, self._memberships, self._areas)
        return np.exp(-0.48 * (distances + _MISSING_COLOR_WEIGHT * penalties))


def _downscale_sketch(image: Image.Image) -> Image.Image:
    if image.width * image.height > _MAX_PIXEL_COUNT:
        raise OptionError(f"The sketch is {image.width:,} x {image.height:,} pixels. Draw it on a smaller canvas.")
    # Interpolation would create new colors where two strokes meet.
    return (
        ExifOrientation(image)
        .make_upright(image.resize((_SIDE_LENGTH, _SIDE_LENGTH), Image.Resampling.NEAREST))
        .convert("RGBA")
    )


def _convert_to_layout_space(rgb: UInt8Array) -> Float32Array:
    """Convert the (n, 3) `rgb` colors to the color space of the `layout` channel."""
    return layout.compress_chroma(convert_to_luv(rgb[None]))[:, 0].T


def _compute_chroma_factors(rgb: UInt8Array) -> Float32Array:
    """Return a factor in [0, 1] for each palette code and each of the (n, 3) `rgb`. It is 0 for gray against a hue.

    The layout space amplifies low chroma, so in that space a faintly tinted gray is near every pale color.
    """
    u, v = convert_to_luv(rgb[None])[1:, 0]
    chroma = np.maximum(np.hypot(u, v), _MAX_GRAY_CHROMA)
    code_u, code_v = get_code_luv()[1:, :, None]
    relative_chroma = (code_u * u + code_v * v) / (chroma * np.minimum(_FULL_MATCH_CHROMA, 0.6 * chroma))
    return np.where(chroma > _MAX_GRAY_CHROMA, np.clip((relative_chroma - 0.3) / 0.7, 0, 1), np.float32(1))


@cache
def _get_code_colors() -> Float32Array:
    return _convert_to_layout_space(build_code_color_table())


@kernel()
def _compute_grid_distances(
    channels: UInt8Array,
    rows: IndexArray,
    grid_offset: int,
    factors: Float32Array,
    grid: Float32Array,
    precision: Float32Array,
) -> Float64Array:
    """Return the Mahalanobis distance, under `precision`, between `grid` and the color grid of each of `rows`."""
    distances, deltas = np.empty(len(rows)), np.empty(_CELL_COUNT, np.float32)
    for index in range(len(rows)):
        l1_norm, total = 0, np.float32(0)
        for byte in range(grid_offset, grid_offset + 3 * _CELL_COUNT):
            l1_norm += abs(int(np.int32(channels[rows[index], byte])) - 128)
        for component in range(3):
            for cell in range(_CELL_COUNT):
                stored = (
                    np.float32(np.int32(channels[rows[index], grid_offset + 3 * cell + component]) - 128)
                    * factors[l1_norm]
                )
                deltas[cell] = (stored - grid[cell, component]) * _COMPONENT_WEIGHTS[component]
            for cell in range(_CELL_COUNT):
                weighted_sum = np.float32(0)
                for other_cell in range(_CELL_COUNT):
                    weighted_sum += precision[cell, other_cell] * deltas[other_cell]
                total += deltas[cell] * weighted_sum
        distances[index] = np.sqrt(abs(total))
    return distances


@kernel()
def _compute_missing_color_penalties(
    palettes: UInt8Array, rows: IndexArray, memberships: Float32Array, areas: Float32Array
) -> Float64Array:
    """Return, for each of `rows`, the fraction of the painted area whose colors are missing from its palette."""
    penalties, codes = np.zeros(len(rows)), palettes.view(np.uint16)
    for index in range(len(rows)):
        for color in range(len(areas)):
            matched_area = np.float32(0)
            for swatch in range(SWATCH_COUNT):
                sqrt_area = np.float32(palettes[rows[index], FRACTIONS_OFFSET + swatch])
                matched_area += (
                    memberships[codes[rows[index], swatch] & (COLOR_CODE_COUNT - 1), color] * sqrt_area * sqrt_area
                )
            penalties[index] += areas[color] * max(0, 1 - matched_area / (255**2 * _MIN_COVERAGE * areas[color])) ** 2
    return penalties / float(areas.sum())
