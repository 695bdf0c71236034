"""Downscales a crop of an image in two steps: block averaging, then resampling to the exact size.

libjpeg performs the first step during decoding (draft mode), for blocks of up to 8 pixels. Every format uses the same
blocks, so that the result does not depend on the file format.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from sqlcbir.imaging.codecs.base import LazyImageFile
from sqlcbir.imaging.codecs.jpeg import JpegFile
from sqlcbir.imaging.color.bit_depth import AVERAGEABLE_MODES, convert_to_opaque_8_bit, has_high_bit_depth
from sqlcbir.imaging.color.levels import SampleHints, find_levels
from sqlcbir.imaging.crop import Crop

# Pillow's block average loses precision beyond this.
_MAX_BLOCK_SIDE = 64
_MAX_DRAFT_FACTOR = 8
# A small crop of a huge JPEG is decoded at less than full size, so that it takes no more than about 200 MB.
_MAX_DRAFT_PIXELS = 52_000_000
# Pixel formats are converted strip by strip, because a palette image grows fourfold and a 16-bit image more.
_STRIP_PIXELS = 4_000_000

_PixelBox = tuple[int, int, int, int]


class ReducedImage(NamedTuple):
    """The result of block averaging. `box` is the subpixel (left, top, right, bottom) of `crop` within `image`."""

    image: Image.Image
    box: tuple[float, float, float, float]
    crop: Crop

    def resample(self, target_side: int) -> Image.Image:
        """Return a new image whose longest side is `target_side`, or the crop's longest side if that is less."""
        scale = min(1, target_side / max(self.crop.width, self.crop.height))
        size = max(1, round(self.crop.width * scale)), max(1, round(self.crop.height * scale))
        # The Hamming window is as sharp as a block average, and unlike Pillow's BOX it is uniform at any ratio.
        return self.image.resize(size, Image.Resampling.HAMMING, self.box)


def choose_block_side(crop: Crop, target_side: int) -> int:
    """Return the largest power of two that reduces `crop` to exactly `target_side` pixels, or to at least twice that.

    With fewer pixels to resample, the result would depend on the block alignment, which mirroring changes.
    """
    longest_side, block_side = max(crop.width, crop.height), 1
    while longest_side >= 4 * target_side * block_side and block_side < _MAX_BLOCK_SIDE:
        block_side *= 2
    is_exact = longest_side == 2 * target_side * block_side and not any(value % (2 * block_side) for value in crop)
    return 2 * block_side if is_exact else block_side


def choose_draft_factor(image: Image.Image, block_side: int) -> int:
    """Return the reduction factor (1, 2, 4 or 8) that the decoder of `image` applies for blocks of `block_side`."""
    if not (isinstance(image, JpegFile) and image.supports_draft):
        return 1
    while image.width * image.height > _MAX_DRAFT_PIXELS * block_side**2:
        block_side *= 2
    return min(block_side, _MAX_DRAFT_FACTOR, 1 << (min(image.size).bit_length() - 1))


def reduce_crop(image: Image.Image, crop: Crop, target_side: int) -> ReducedImage:
    """Block-average the `crop` of `image`, decoding no more pixels than a result of `target_side` needs.

    `crop` is in stored pixel coordinates. The result has one of `AVERAGEABLE_MODES`.
    """
    if isinstance(image, LazyImageFile) and image.format == "RAW":
        decoded = image.decode_pixels()
        scale_x, scale_y = decoded.width / image.width, decoded.height / image.height
        left, top = int(crop.x * scale_x), int(crop.y * scale_y)
        width, height = (
            min(round(crop.width * scale_x), decoded.width - left),
            min(round(crop.height * scale_y), decoded.height - top),
        )
        return reduce_crop(decoded, Crop(left, top, max(1, width), max(1, height)), target_side)
    block_side = choose_block_side(crop, target_side)
    draft_factor = choose_draft_factor(image, block_side)
    if draft_factor > 1:
        image.draft(None, (image.width // draft_factor, image.height // draft_factor))
    image.load()
    left, top = crop.x // draft_factor, crop.y // draft_factor
    box = left, top, math.ceil((crop.x + crop.width) / draft_factor), math.ceil((crop.y + crop.height) / draft_factor)
    remaining_factor = max(1, block_side // draft_factor)
    total_factor = draft_factor * remaining_factor
    x, y = (crop.x - left * draft_factor) / total_factor, (crop.y - top * draft_factor) / total_factor
    return ReducedImage(
        _average_blocks(image, box, remaining_factor),
        (x, y, x + crop.width / total_factor, y + crop.height / total_factor),
        crop,
    )


def _average_blocks(image: Image.Image, box: _PixelBox, block_side: int) -> Image.Image:
    """Return the means of the square blocks of `block_side` pixels in `box`, as an opaque 8-bit image."""
    if image.mode in AVERAGEABLE_MODES and not image.has_transparency_data:
        return image if block_side == 1 and box == (0, 0, *image.size) else image.reduce(block_side, box)
    levels = None
    if has_high_bit_depth(image):
        has_profile = bool(image.info.get("icc_profile") or image.info.get("nclx_profile"))
        hints = image.info.get("sample_hints") or SampleHints(has_profile=has_profile)
        levels = find_levels((np.asarray(strip) for strip in _iter_strips(image, (0, 0, *image.size), 1)), hints)
    strips = [
        convert_to_opaque_8_bit(strip, levels).reduce(block_side) for strip in _iter_strips(image, box, block_side)
    ]
    return Image.fromarray(np.concatenate([np.asarray(strip) for strip in strips]))


def _iter_strips(image: Image.Image, box: _PixelBox, block_side: int) -> Iterator[Image.Image]:
    """Yield `box` in horizontal strips of about `_STRIP_PIXELS`. Their heights are multiples of `block_side`."""
    left, top, right, bottom = box
    strip_height = block_side * max(1, _STRIP_PIXELS // ((right - left) * block_side))
    for y in range(top, bottom, strip_height):
        yield image.crop((left, y, right, min(y + strip_height, bottom)))


def fit_size(size: tuple[int, int], max_size: tuple[int, int]) -> tuple[int, int]:
    """Return the largest (width, height) within `max_size` that has the aspect ratio of `size`, at least 1 x 1."""
    scale = min(max_size[0] / size[0], max_size[1] / size[1])
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))
