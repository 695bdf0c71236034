"""Tiling of long images, such as scrolling screenshots and panoramas, whose thumbnails are too narrow to match.

The strip of a long image is its luma with a shorter side of `STRIP_SHORT_SIDE`. It is split along its longer side into
nearly square tiles, and each tile has the keypoints of an ordinary image.

The tiles blob is little-endian. It starts with the numbers of tile columns and tile rows (uint16 each). Each tile then
has its length in bytes (uint16) and its keypoints blob.
"""

import struct
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sqlcbir.descriptors.keypoints.extract import extract_keypoints, prepare_detector_input
from sqlcbir.descriptors.keypoints.serialization import is_valid_keypoint_blob

MIN_LONG_ASPECT_RATIO = 3  # `LONG_IMAGE_CONDITION` and the index `cbir_images_long` have the same value.
MAX_TILE_COUNT = 64  # Beyond this aspect ratio, a strip is narrower and its tiles are not square.
STRIP_SHORT_SIDE = 256

_GRID_HEADER = struct.Struct("<HH")
_LENGTH_HEADER = struct.Struct("<H")


class TileBox(NamedTuple):
    """The region of a tile, as fractions of the image's width and height."""

    left: float
    top: float
    right: float
    bottom: float

    @property
    def center(self) -> NDArray[np.float64]:
        return np.array([(self.left + self.right) / 2, (self.top + self.bottom) / 2])

    def crop_image(self, image: Image.Image) -> Image.Image:
        """Return this region of `image`."""
        left, top, right, bottom = np.multiply(self, image.size * 2).tolist()
        return image.crop((left, top, right, bottom))

    def make_transform(self) -> NDArray[np.float64]:
        """Return the 3 × 3 matrix from normalized coordinates of the tile to those of the image."""
        return np.array([[self.right - self.left, 0, self.left], [0, self.bottom - self.top, self.top], [0, 0, 1]])


def is_long_image(width: int | None, height: int | None) -> bool:
    """Return True if an image of `width` × `height` pixels is tiled. An unknown size is None."""
    return bool(width and height and max(width, height) >= MIN_LONG_ASPECT_RATIO * min(width, height))


def compute_strip_length(size: tuple[int, int], short_side: int = STRIP_SHORT_SIDE) -> int:
    """Return the longer side of an image of `size` after downscaling its shorter side to at most `short_side`."""
    return min(max(size), round(short_side * min(max(size) / min(size), MAX_TILE_COUNT)))


def list_tile_boxes(size: tuple[int, int], span: int = 1) -> list[TileBox]:
    """Return the box of each run of `span` consecutive tiles in an image of `size`."""
    return _list_grid_boxes(*_choose_grid(size), span)


def extract_tile_keypoints(strip: Image.Image) -> bytes:
    """Return the tiles blob of `strip`."""
    blobs = [extract_keypoints(prepare_detector_input(box.crop_image(strip))) for box in list_tile_boxes(strip.size)]
    return _GRID_HEADER.pack(*_choose_grid(strip.size)) + b"".join(
        _LENGTH_HEADER.pack(len(blob)) + blob for blob in blobs
    )


def unpack_tiles(blob: object) -> Iterator[tuple[TileBox, bytes]]:
    """Yield the box and the keypoints blob of each tile in the tiles `blob`. Stop at the first invalid data."""
    if not (isinstance(blob, bytes) and len(blob) >= _GRID_HEADER.size):
        return
    (column_count, row_count), offset = _GRID_HEADER.unpack_from(blob), _GRID_HEADER.size
    for box in _list_grid_boxes(column_count, row_count, 1) if column_count * row_count <= MAX_TILE_COUNT else ():
        start = offset + _LENGTH_HEADER.size
        offset = start + int.from_bytes(blob[offset:start], "little")
        if not is_valid_keypoint_blob(keypoints := blob[start:offset]):
            return
        yield box, keypoints


def _choose_grid(size: tuple[int, int]) -> tuple[int, int]:
    """Return the numbers of tile columns and tile rows for an image of `size`."""
    column_count, row_count = (min(round(side / min(size)), MAX_TILE_COUNT) for side in size)
    return column_count, row_count


def _list_grid_boxes(column_count: int, row_count: int, span: int) -> list[TileBox]:
    columns, rows = (
        [(start / count, min(1, (start + span) / count)) for start in range(min(count, max(1, count - span + 1)))]
        for count in (column_count, row_count)
    )
    return [TileBox(left, top, right, bottom) for (top, bottom), (left, right) in product(rows, columns)]
