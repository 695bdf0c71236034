"""Applies the EXIF orientation tag. An invalid tag counts as upright."""

import contextlib

from PIL import ExifTags, Image

from sqlcbir.imaging.crop import Crop
from sqlcbir.metadata.pillow_blocks import get_exif

_Transpose = Image.Transpose
# For each EXIF orientation: the transpose that makes the stored pixels upright, and its decomposition into three
# consecutive steps: mirror horizontally, mirror vertically, swap the axes.
_TO_UPRIGHT = {
    1: (None, False, False, False),
    2: (_Transpose.FLIP_LEFT_RIGHT, True, False, False),
    3: (_Transpose.ROTATE_180, True, True, False),
    4: (_Transpose.FLIP_TOP_BOTTOM, False, True, False),
    5: (_Transpose.TRANSPOSE, False, False, True),
    6: (_Transpose.ROTATE_270, False, True, True),
    7: (_Transpose.TRANSVERSE, True, True, True),
    8: (_Transpose.ROTATE_90, True, False, True),
}


class ExifOrientation:
    """The transform from the stored pixels of `image` to the upright image. `size` is the upright (width, height)."""

    def __init__(self, image: Image.Image) -> None:
        steps = _TO_UPRIGHT[1]
        with contextlib.suppress(Exception):
            steps = _TO_UPRIGHT[get_exif(image)[ExifTags.Base.Orientation]]
        self._transpose, self._mirrors_x, self._mirrors_y, self._swaps_axes = steps
        self._stored_size = image.size
        self.size = (image.height, image.width) if self._swaps_axes else image.size

    def make_upright(self, stored_image: Image.Image) -> Image.Image:
        """Return `stored_image` transposed to the upright orientation."""
        return stored_image if self._transpose is None else stored_image.transpose(self._transpose)

    def map_crop_to_stored(self, crop: Crop | None) -> Crop:
        """Convert `crop` from upright to stored pixel coordinates. None selects the full image."""
        stored_width, stored_height = self._stored_size
        if crop is None:
            return Crop(0, 0, stored_width, stored_height)
        crop.require_inside(*self.size)
        x, y, width, height = Crop(crop.y, crop.x, crop.height, crop.width) if self._swaps_axes else crop
        return Crop(
            stored_width - x - width if self._mirrors_x else x,
            stored_height - y - height if self._mirrors_y else y,
            width,
            height,
        )
