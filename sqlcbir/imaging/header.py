"""Reads an image's size and estimates the memory needed to decode it, without decoding it."""

import io
from typing import NamedTuple

from PIL import Image

from sqlcbir.imaging.codecs.jpeg import JpegFile
from sqlcbir.imaging.crop import Crop
from sqlcbir.imaging.decode import FEATURE_IMAGE_SIDE
from sqlcbir.imaging.downscale import choose_block_side, choose_draft_factor
from sqlcbir.imaging.formats import SIGNATURE_BYTES, detect_format_from_content
from sqlcbir.imaging.loader import read_image_stream
from sqlcbir.imaging.orientation import ExifOrientation


class ImageHeader(NamedTuple):
    """An image's format and upright size. `decoded_pixel_count` is the number of pixels held in memory to decode it."""

    format_name: str
    width: int
    height: int
    decoded_pixel_count: int


def read_header(content: bytes, crop: Crop | None = None) -> ImageHeader:
    """Return the header of the encoded image `content`, with the cost of `decode_image(content, crop=crop)`.

    It raises the same errors as `decode_image`, except those for corrupt pixel data.
    """

    def build_header(image: Image.Image) -> ImageHeader:
        orientation = ExifOrientation(image)
        block_side = choose_block_side(orientation.map_crop_to_stored(crop), FEATURE_IMAGE_SIDE)
        draft_factor = (
            choose_draft_factor(image, block_side) if isinstance(image, JpegFile) and image.is_single_scan else 1
        )
        # The decoder normally allocates four bytes per pixel.
        size_factor = max(1, getattr(image, "bytes_per_pixel", 4) / 4)
        format_name = detect_format_from_content(content[:SIGNATURE_BYTES])
        assert format_name is not None
        return ImageHeader(
            format_name, *orientation.size, int(image.width * image.height * size_factor / draft_factor**2)
        )

    return read_image_stream(io.BytesIO(content), build_header)
