"""Resizes large RGB images with Pillow's filters, in SIMD. It is several times as fast as `Image.resize`.

The result differs from Pillow's only where floating-point and fixed-point sums round differently.
"""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sqlcbir.arrays import Float32Array, Int64Array, UInt32Array
from sqlcbir.imaging.pillow_internals import map_rgb_array
from sqlcbir.jit import declare_intrinsic, kernel

type Box = tuple[float, float, float, float]

_LANE_COUNT = 16  # The pixels that `_sum_weighted_lines` computes at once.
_STRIP_HEIGHT = 32  # A strip of a photo fits in the L2 cache.
_MIN_PIXEL_COUNT = 40_000  # For a smaller image, computing the weights takes longer than Pillow's resize.
_sum_weighted_lines = declare_intrinsic("build_weighted_line_sum", 4 * _LANE_COUNT)
_transpose_square = declare_intrinsic("build_transpose", _LANE_COUNT)


def _evaluate_cubic(x: Float32Array) -> Float32Array:
    x = np.abs(x)
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)


# Each filter's radius, and its function within that radius.
_FILTERS: dict[Image.Resampling, tuple[float, Callable[[Float32Array], NDArray[np.floating]]]] = {
    Image.Resampling.LANCZOS: (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
    Image.Resampling.BICUBIC: (2, _evaluate_cubic),
    Image.Resampling.HAMMING: (1, lambda x: np.sinc(x) * (0.54 + 0.46 * np.cos(np.pi * x))),
    Image.Resampling.BILINEAR: (1, lambda x: 1 - np.abs(x)),
    Image.Resampling.BOX: (0.5, np.ones_like),
}
RESAMPLING_FILTERS = tuple(_FILTERS)


def resize_image(
    image: Image.Image, size: tuple[int, int], resample: Image.Resampling, box: Box, block_side: int = 1
) -> Image.Image:
    """Return the equivalent of `image.resize(size, resample, box)`, for one of `RESAMPLING_FILTERS`.

    If each pixel of an L or RGB `image` is the mean of a square of `block_side` pixels, the blur of that average is
    compensated, so that the result approximates a resize of the full image.
    """
    if image.mode == "L" and block_side > 1:
        return resize_image(image.convert("RGB"), size, resample, box, block_side).convert("L")
    is_small = (box[2] - box[0]) * (box[3] - box[1]) < _MIN_PIXEL_COUNT
    # Pillow then filters vertically first, which clips other pixels.
    is_tall = image.height - size[1] > max(0, 2 * (image.width - size[0]))
    if image.mode != "RGB" or (block_side == 1 and (is_small or is_tall)):
        return image.resize(size, resample, box)
    x_starts, x_weights = compute_filter_taps(image.width, box[0], box[2], size[0], resample, block_side)
    y_starts, y_weights = compute_filter_taps(image.height, box[1], box[3], size[1], resample, block_side)
    left, top = int(x_starts[0]), int(y_starts[0])
    x_starts, y_starts = x_starts - left, y_starts - top
    width, height, padded_width = (
        -(-int(length) // _LANE_COUNT) * _LANE_COUNT
        for length in (x_starts[-1] + x_weights.shape[1], y_starts[-1] + y_weights.shape[1], size[0])
    )
    # As in Pillow, the horizontal pass comes first, and its result is rounded and clipped.
    narrowed = np.empty((height, padded_width), np.uint32)
    for y, strip in iter_rgb_strips(image, (left, top, left + width, top + height)):
        _resample_columns(strip, x_starts, x_weights, narrowed[y:])
    resized = np.empty((size[1], padded_width), np.uint32)
    _resample_rows(narrowed, y_starts, y_weights, resized)
    return map_rgb_array(resized, size[0])


def iter_rgb_strips(image: Image.Image, box: tuple[int, int, int, int]) -> Iterator[tuple[int, UInt32Array]]:
    """Yield the row offset and the pixels of each strip of `box` in the RGB `image`, with red in the lowest byte.

    The strips share one buffer, which is several times as fast as `np.asarray`. Pixels outside `image` are arbitrary.
    """
    left, top, right, bottom = box
    pixels = np.zeros((_STRIP_HEIGHT, right - left), np.uint32)
    strip = map_rgb_array(pixels, right - left)
    for y in range(top, bottom, _STRIP_HEIGHT):
        strip.paste(image, (-left, -y))
        yield y - top, pixels[: bottom - y]


def compute_filter_taps(
    length: int, start: float, end: float, count: int, resample: Image.Resampling, block_side: int = 1
) -> tuple[Int64Array, Float32Array]:
    """Return the filter that resamples the range from `start` to `end` of `length` pixels to `count` pixels.

    The results are each output pixel's first input index, and its row of weights. All taps are within `length`.
    """
    radius, evaluate_filter = _FILTERS[resample]
    step = (end - start) / count
    scale, centers = max(step, 1), start + (np.arange(count) + 0.5) * step
    margin = int(block_side > 1)
    tap_count = min(length, int(np.ceil(2 * radius * scale)) + 2 * margin)
    starts = np.clip(np.floor(centers - radius * scale + 0.5).astype(np.int64) - margin, 0, length - tap_count)
    x = (((starts + 0.5 - centers)[:, None] + np.arange(tap_count)) * (1 / scale)).astype(np.float32)
    weights = evaluate_filter(x) * (np.abs(x) <= radius)
    if margin:
        # The block average adds this variance, in squared pixels. The second difference removes it.
        variance = (1 - block_side**-2) / 12
        weights -= variance / 2 * np.diff(weights, 2, prepend=np.float32(0), append=np.float32(0))
    return starts, np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)


@kernel(allocates=False)
def _resample_rows(pixels: UInt32Array, starts: Int64Array, weights: Float32Array, out: UInt32Array) -> None:
    """Filter `pixels` vertically into `out`. Their common width is a multiple of `_LANE_COUNT`."""
    width = pixels.shape[1]
    for y in range(len(starts)):
        for x in range(0, width, _LANE_COUNT):
            _sum_weighted_lines(pixels, weights[y], out, starts[y] * width + x, width, y * width + x)


@kernel()
def _resample_columns(strip: UInt32Array, starts: Int64Array, weights: Float32Array, out: UInt32Array) -> None:
    """Filter `strip` horizontally into the first rows of `out`. All sides are multiples of `_LANE_COUNT`."""
    width, out_width = strip.shape[1], out.shape[1]
    transposed, filtered = np.empty((width, _LANE_COUNT), np.uint32), np.zeros((out_width, _LANE_COUNT), np.uint32)
    for y in range(0, len(strip), _LANE_COUNT):
        for x in range(0, width, _LANE_COUNT):
            _transpose_square(strip, transposed, y * width + x, width, x * _LANE_COUNT, _LANE_COUNT)
        _resample_rows(transposed, starts, weights, filtered)
        for x in range(0, out_width, _LANE_COUNT):
            _transpose_square(filtered, out, x * _LANE_COUNT, _LANE_COUNT, y * out_width + x, out_width)
