"""The palette: an image's dominant colors and their area fractions, in 64 bytes.

It holds up to 21 swatches: first their colors, as little-endian RGB555 codes, then one byte each for the area fraction,
which is (byte / 255)². This nonlinear scale can represent an area of 0.01%.
"""

import numpy as np

from sqlcbir.arrays import Float32Array, Int32Array, UInt8Array, UInt16Array
from sqlcbir.descriptors.ops.luv import convert_to_luv
from sqlcbir.jit import kernel

PALETTE_SIZE = 64
SWATCH_COUNT = 21
FRACTIONS_OFFSET = 2 * SWATCH_COUNT
COLOR_CODE_COUNT = 1 << 15

_SAMPLE_COUNT = 5000  # In pixels. An area of 0.1% gets five samples.
_BIN_COUNT = 1 << 12  # 4 bits each of R, G and B


def extract_palette(pixels: UInt8Array) -> UInt8Array:
    """Return the 64 palette bytes of the RGB image `pixels` (rows, columns, 3)."""
    rgb = pixels.reshape(-1, 3)
    step = len(rgb) // _SAMPLE_COUNT | 1  # An odd step samples most widths along diagonals, not columns.
    sums, means = np.empty((_BIN_COUNT, 4), np.int32), np.empty((1, _BIN_COUNT, 3), np.uint8)
    used_bin_count = _fill_bins(np.ascontiguousarray(rgb), step, np.zeros(_BIN_COUNT, np.uint16), sums, means[0])

    bin_swatches = np.zeros(used_bin_count, np.int32)
    weights = np.sqrt(sums[:used_bin_count, 3], dtype=np.float32)
    _assign_swatches(
        convert_to_luv(means[:, :used_bin_count])[:, 0],
        weights,
        np.full(used_bin_count, np.inf, np.float32),
        bin_swatches,
    )
    palette = np.zeros(PALETTE_SIZE, np.uint8)
    _encode_swatches(sums, bin_swatches, np.zeros((SWATCH_COUNT, 4), np.int32), palette)
    return palette


def build_code_color_table() -> UInt8Array:
    """Return the RGB color of each RGB555 code, as uint8 (32768, 3)."""
    levels = np.rint(np.arange(32) * 255 / 31).astype(np.uint8)
    return levels[np.indices((32, 32, 32)).reshape(3, -1).T]


@kernel()
def _fill_bins(rgb: UInt8Array, step: int, slots: UInt16Array, sums: Int32Array, means: UInt8Array) -> int:
    """Bin every `step`-th pixel of `rgb` (n, 3), and return the number of non-empty bins.

    Each non-empty bin gets a row of `sums` (R, G, B, count) and of `means`. `slots` maps a bin to its row plus 1, and
    must be zeroed.
    """
    used_bin_count = 0
    for pixel in range(0, rgb.shape[0], step):
        red, green, blue = rgb[pixel, 0], rgb[pixel, 1], rgb[pixel, 2]
        index = red >> 4 << 8 | green >> 4 << 4 | blue >> 4
        if not slots[index]:
            sums[used_bin_count, 0] = sums[used_bin_count, 1] = sums[used_bin_count, 2] = sums[used_bin_count, 3] = 0
            used_bin_count += 1
            slots[index] = used_bin_count
        slot = np.uint16(slots[index] - 1)
        sums[slot, 0] += red
        sums[slot, 1] += green
        sums[slot, 2] += blue
        sums[slot, 3] += 1
    for row in range(used_bin_count):
        for channel in range(3):
            means[row, channel] = sums[row, channel] / sums[row, 3] + 0.5
    return used_bin_count


@kernel()
def _assign_swatches(luv: Float32Array, weights: Float32Array, errors: Float32Array, bin_swatches: Int32Array) -> None:
    """Fill `bin_swatches` by weighted farthest-point clustering of the bin colors `luv` (3, n).

    Each swatch is seeded at the bin with the largest value in `errors`, and takes the bins that are nearer to it than
    to earlier seeds. A bin's error is its squared distance times its entry in `weights`, the square root of its count,
    so a small area of a distinct color has priority over a fifth shade of a large area.
    """
    for swatch in range(SWATCH_COUNT):
        seed, max_priority = 0, np.float32(0)
        for i in range(weights.size):
            priority = errors[i] if swatch else weights[i]
            if priority > max_priority:
                seed, max_priority = i, priority
        lightness, u, v = luv[0, seed], luv[1, seed], luv[2, seed]
        for i in range(weights.size):
            # Lightness has double weight: its range is the smallest, and it alone separates black, gray and white.
            dl, du, dv = np.float32(2) * (luv[0, i] - lightness), luv[1, i] - u, luv[2, i] - v
            error = weights[i] * (dl * dl + du * du + dv * dv)
            bin_swatches[i] = np.int32(swatch) if error < errors[i] else bin_swatches[i]
            errors[i] = min(error, errors[i])


@kernel()
def _encode_swatches(sums: Int32Array, bin_swatches: Int32Array, totals: Int32Array, palette: UInt8Array) -> None:
    """Write each swatch's mean color and area fraction to `palette`. `totals` is zeroed scratch space."""
    pixel_count = 0
    for row in range(bin_swatches.size):
        pixel_count += sums[row, 3]
        for column in range(4):
            totals[bin_swatches[row], column] += sums[row, column]
    for swatch in range(SWATCH_COUNT):
        count, code = totals[swatch, 3], 0
        if count:
            for channel in range(3):
                code = code << 5 | int(totals[swatch, channel] / count * (31 / 255) + 0.5)
            palette[2 * swatch], palette[2 * swatch + 1] = code & 255, code >> 8
            palette[FRACTIONS_OFFSET + swatch] = int(255 * np.sqrt(count / pixel_count) + 0.5)
