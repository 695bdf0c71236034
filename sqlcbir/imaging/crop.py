"""Parses, validates and scales crop rectangles."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from sqlcbir.errors import OptionError


class Crop(NamedTuple):
    """A rectangle in pixels. The origin is the top left corner of the upright image."""

    x: int
    y: int
    width: int
    height: int

    def __str__(self) -> str:
        return ",".join(map(str, self))

    def scale_by(self, scale_x: float, scale_y: float) -> Crop:
        """Return the corresponding crop of a copy that is resized by the factors `scale_x` and `scale_y`.

        The result is at least 1 x 1 pixels, and lies inside the copy if this crop lies inside the image.
        """
        x, width = _scale_interval(self.x, self.width, scale_x)
        y, height = _scale_interval(self.y, self.height, scale_y)
        return Crop(x, y, width, height)

    def require_inside(self, width: int, height: int) -> None:
        """Raise `OptionError` unless the crop is non-empty and lies inside a `width` x `height` image."""
        if not (0 <= self.x < self.x + self.width <= width and 0 <= self.y < self.y + self.height <= height):
            raise OptionError(
                f"The crop {self} extends outside the {width} x {height} image. "
                f"Keep X + W within {width} and Y + H within {height}."
            )


def _scale_interval(start: float, length: float, factor: float) -> tuple[int, int]:
    """Return the integer (start, length) of an interval scaled by `factor`. The length is at least 1."""
    scaled_end = max(1, round((start + length) * factor))
    scaled_start = min(round(start * factor), scaled_end - 1)
    return scaled_start, scaled_end - scaled_start


def parse_crop(value: str | Sequence[float] | Crop) -> Crop:
    """Parse `value`, a string "X,Y,W,H" or four numbers. Fractions, as from a detector, are rounded to pixels."""
    try:
        if isinstance(value, bytes | bytearray | dict | set):
            raise TypeError
        x, y, width, height = map(float, value.split(",") if isinstance(value, str) else value)
    except TypeError, ValueError, OverflowError:
        raise OptionError(f"Expected a crop as X,Y,W,H in pixels, such as 10,20,300,200, got {value!r}.") from None
    if not (min(x, y) >= 0 and min(width, height) >= 1 and math.isfinite(x + y + width + height)):
        raise OptionError(f"A crop needs X and Y of at least 0, and W and H of at least 1 pixel, got {value!r}.")
    left, column_count = _scale_interval(x, width, 1)
    top, row_count = _scale_interval(y, height, 1)
    return Crop(left, top, column_count, row_count)
