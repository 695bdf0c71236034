"""Renders an image's mean-shift regions, alone or in a figure with the image and its palette."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from sqlcbir.arrays import Float32Array, IndexArray, Int32Array
from sqlcbir.descriptors.ops.luv import format_luv_as_hex
from sqlcbir.descriptors.segmentation import Regions, find_regions
from sqlcbir.descriptors.serialization.blob import MAX_CLUSTERS
from sqlcbir.drawing.captions import load_default_font
from sqlcbir.drawing.grid_layout import (
    BACKGROUND_COLOR,
    MARGIN,
    MUTED_TEXT_COLOR,
    TEXT_COLOR,
    SheetTile,
    draw_contact_sheet,
)
from sqlcbir.imaging.decode import DecodedImage, decode_image
from sqlcbir.imaging.downscale import fit_size

FIGURE_SIDE = 512
# A narrow image still needs this width for its caption and the palette.
_MIN_TILE_WIDTH = 384
_BAR_HEIGHT = 28
_SWATCH_SIDE = 34
_SWATCH_STEP = 100
# Only this many of the largest regions are outlined. Outlining every small region would hide the colours.
_OUTLINED_REGION_COUNT = 8


def segment_image(
    path: str, include_figure: bool, settings: dict[str, Any]
) -> tuple[list[tuple[Any, ...]], Image.Image | None]:
    """Segment the image at `path` with the mean-shift keywords `settings`.

    Return (l, u, v, area fraction, hex code) for each of the largest regions, and the figure if `include_figure`.
    """
    decoded = decode_image(path, preview_side=FIGURE_SIDE if include_figure else None)
    regions = find_regions(decoded.pixels, **settings)
    colors, area_fractions = regions.colors[:MAX_CLUSTERS], regions.area_fractions[:MAX_CLUSTERS].tolist()
    palette = list(zip(format_luv_as_hex(colors), area_fractions, strict=True))
    region_rows = [
        (*color, area_fraction, hex_code)
        for color, (hex_code, area_fraction) in zip(colors.tolist(), palette, strict=True)
    ]
    return region_rows, _draw_figure(decoded, Path(path).name, regions, palette) if include_figure else None


def _draw_figure(
    decoded: DecodedImage, name: str, regions: Regions, palette: Sequence[tuple[str, float]]
) -> Image.Image:
    """Draw `decoded` beside its `regions`, above `palette`: the ("#rrggbb", area fraction) of the largest regions."""
    size = fit_size(decoded.preview.size, (FIGURE_SIDE, FIGURE_SIDE))
    rows, columns = regions.labels.shape
    tiles = [
        SheetTile(decoded.preview, name, f"{decoded.width} x {decoded.height}"),
        SheetTile(
            paint_regions(regions, size),
            "Mean-shift regions",
            f"{len(regions.area_fractions)} found at {columns} x {rows}",
        ),
    ]
    sheet = draw_contact_sheet(tiles, image_size=(max(size[0], _MIN_TILE_WIDTH), size[1]))
    figure = Image.new("RGB", (sheet.width, sheet.height + _BAR_HEIGHT + _SWATCH_SIDE + 2 * MARGIN), BACKGROUND_COLOR)
    figure.paste(sheet)
    _draw_palette(ImageDraw.Draw(figure), palette, top=sheet.height, width=sheet.width - 2 * MARGIN)
    return figure


def _draw_palette(draw: ImageDraw.ImageDraw, palette: Sequence[tuple[str, float]], top: int, width: int) -> None:
    """Draw a bar divided by the area fractions in `palette`, and below it a labelled swatch for each colour."""
    start, total = float(MARGIN), sum(area_fraction for _, area_fraction in palette)
    for index, (color, area_fraction) in enumerate(palette):
        end = start + width * area_fraction / total
        draw.rectangle((start, top, end, top + _BAR_HEIGHT), color)
        start = end
        x, y = MARGIN + index * _SWATCH_STEP, top + _BAR_HEIGHT + MARGIN
        draw.rounded_rectangle((x, y, x + _SWATCH_SIDE, y + _SWATCH_SIDE), 6, color, MUTED_TEXT_COLOR)
        draw.text((x + _SWATCH_SIDE + 6, y), f"{area_fraction:.1%}", TEXT_COLOR, load_default_font(14))
        draw.text((x + _SWATCH_SIDE + 6, y + 19), color, MUTED_TEXT_COLOR, load_default_font(12))


def paint_regions(regions: Regions, size: tuple[int, int]) -> Image.Image:
    """Return an RGB image of `size` (width, height) in which each of `regions` has its mean colour."""
    labels = _upsample_labels(regions.labels, *size)
    colors = np.array([ImageColor.getrgb(hex_code) for hex_code in format_luv_as_hex(regions.colors)], np.uint8)
    painted = colors[labels]
    outlined_labels = np.minimum(labels, _OUTLINED_REGION_COUNT)
    outline = np.zeros(labels.shape, bool)
    outline[:, 1:] = outlined_labels[:, 1:] != outlined_labels[:, :-1]
    outline[1:] |= outlined_labels[1:] != outlined_labels[:-1]
    painted[outline] = painted[outline] // 3 + 170
    return Image.fromarray(painted)


def _upsample_labels(labels: Int32Array, width: int, height: int) -> Int32Array:
    """Upsample `labels` to shape (height, width) by a bilinear vote of four neighbours, which smooths the corners."""
    neighbors = [
        (labels[np.ix_(rows, columns)], np.outer(row_weights, column_weights))
        for rows, row_weights in _compute_linear_taps(labels.shape[0], height)
        for columns, column_weights in _compute_linear_taps(labels.shape[1], width)
    ]
    votes = [sum(weights * (other_label == label) for other_label, weights in neighbors) for label, _ in neighbors]
    return np.asarray(np.choose(np.argmax(np.array(votes), axis=0), [label for label, _ in neighbors]))


def _compute_linear_taps(source_length: int, target_length: int) -> list[tuple[IndexArray, Float32Array]]:
    """Return the (indices, linear weights) of the source pixels before and after each target pixel on one axis."""
    positions = ((np.arange(target_length) + 0.5) * source_length / target_length - 0.5).clip(0, source_length - 1)
    lower_indices = positions.astype(np.intp)
    fraction = (positions - lower_indices).astype(np.float32)
    return [(lower_indices, 1 - fraction), (np.minimum(lower_indices + 1, source_length - 1), fraction)]
