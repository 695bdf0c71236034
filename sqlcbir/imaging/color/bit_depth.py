"""Converts any pixel format to opaque 8-bit channels."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sqlcbir.arrays import UInt8Array
from sqlcbir.errors import ImageError
from sqlcbir.imaging.color.levels import SampleLevels, find_levels

# Modes whose channels can be averaged without conversion.
AVERAGEABLE_MODES = ("L", "RGB", "CMYK", "LAB")


def has_high_bit_depth(image: Image.Image) -> bool:
    """Return True if `image` has more than 8 bits per sample."""
    return image.mode.startswith(("I", "F"))


def scale_to_uint8(values: NDArray[np.generic], levels: SampleLevels) -> UInt8Array:
    """Map `values` linearly from the range `levels` to [0, 255]. NaN becomes 0."""
    black, white = levels
    with np.errstate(all="ignore"):
        scaled = (values.astype(np.float32) - black) * (255 / (white - black))
    result: UInt8Array = np.nan_to_num(scaled, copy=False).clip(0, 255).round().astype(np.uint8)
    return result


def convert_to_opaque_8_bit(image: Image.Image, levels: SampleLevels | None) -> Image.Image:
    """Return `image` in mode L or RGB, composited over white. A high-bit-depth image requires its `levels`."""
    if levels:
        values = np.asarray(image)
        gray = scale_to_uint8(values, levels)
        if isinstance(transparent_value := image.info.get("transparency"), int):
            gray[values == transparent_value] = 255
        return Image.fromarray(gray)
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if not image.has_transparency_data:
        return image.convert(mode)
    foreground = image.convert(f"{mode}A")
    background = Image.new(mode, image.size, "white")
    background.paste(foreground, mask=foreground)
    return background


def convert_array_to_image(array: NDArray[np.generic]) -> Image.Image:
    """Convert `array`, (height, width) or (height, width, 1 to 4), to an 8-bit L, LA, RGB or RGBA image."""
    channel_count = array.shape[2] if array.ndim == 3 else 1
    if array.ndim not in (2, 3) or channel_count > 4 or array.size == 0:
        raise ImageError(
            f"Expected an image array of shape (height, width) or (height, width, 1 to 4), got {array.shape}."
        )
    if array.dtype.kind not in "buif":
        raise ImageError(f"Expected an image array of integers, floats or booleans, got {array.dtype}.")
    array = np.asarray(array).reshape(array.shape[:2]) if channel_count == 1 else np.asarray(array)
    if array.dtype != np.uint8:
        array = scale_to_uint8(array, (0, 1) if array.dtype.kind == "b" else find_levels([array]))
    return Image.fromarray(array)
