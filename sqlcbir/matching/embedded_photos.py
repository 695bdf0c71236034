"""Locates the photos on a page with a solid background, such as a screenshot or a collage with gutters."""

from collections.abc import Iterator

import numpy as np
from PIL import Image

from sqlcbir.arrays import BoolArray, IndexArray
from sqlcbir.descriptors.keypoints.tiles import TileBox

_MIN_BACKGROUND_FRACTION = 0.1  # Of the pixels. Few photos have so many at one level.
_BACKGROUND_TOLERANCE = 2  # In 8-bit levels.
_BLOCK_SIDE = 10
_MAX_BLOCK_BACKGROUND_FRACTION = 0.12  # A block of text has more, between its lines.
_MIN_BLOCK_COUNT = 9
_MAX_AREA_FRACTION = 0.4  # The probes of the whole page already resolve a larger photo.
_MAX_BOX_COUNT = 24


def find_photo_boxes(page: Image.Image) -> list[TileBox]:
    """Return the boxes of the small regions without background in the grayscale `page`, largest first."""
    histogram = page.histogram()
    if max(histogram) < _MIN_BACKGROUND_FRACTION * sum(histogram):
        return []
    background_level = histogram.index(max(histogram))
    background = page.point([255 * (abs(level - background_level) <= _BACKGROUND_TOLERANCE) for level in range(256)])
    is_photo = np.asarray(background.reduce(_BLOCK_SIDE)) < 255 * _MAX_BLOCK_BACKGROUND_FRACTION
    boxes = []
    for blocks in sorted(_iterate_components(is_photo), key=len, reverse=True):
        # The blocks along a photo's edge also hold background, so the box is one block larger on each side.
        corners = np.array([blocks.min(axis=0) - 1, blocks.max(axis=0) + 2])[:, ::-1] * _BLOCK_SIDE / page.size
        corners = corners.clip(0, 1)
        if len(blocks) >= _MIN_BLOCK_COUNT and np.ptp(corners, axis=0).prod() <= _MAX_AREA_FRACTION:
            boxes.append(TileBox(*corners.ravel().tolist()))
    return boxes[:_MAX_BOX_COUNT]


def _iterate_components(mask: BoolArray) -> Iterator[IndexArray]:
    """Yield the (row, column) indexes, shape (n, 2), of each 4-connected component of `mask`."""
    unvisited = {(row, column) for row, column in np.argwhere(mask).tolist()}
    while unvisited:
        component = [unvisited.pop()]
        for row, column in component:
            neighbors = unvisited & {(row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)}
            unvisited -= neighbors
            component += neighbors
        yield np.array(component)
