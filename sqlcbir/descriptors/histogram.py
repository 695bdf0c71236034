"""The RGB histogram of Sun and Wu.

The 256, 512 and 1,024 bins (R×G×B: 8×8×4, 8×8×8, 8×16×8) are nested, so only the 1,024 are stored. A photo has about
140 non-empty bins. Each is encoded as two LEB128 integers: the number of empty bins before it, and its pixel count.
"""

from collections.abc import Sequence

import numpy as np

from sqlcbir.arrays import Float32Array, Int32Array, Int64Array, UInt8Array
from sqlcbir.errors import FeaturesError, OptionError
from sqlcbir.jit import kernel

MAX_BIN_COUNT = 1024
# Maps a bin count to the number of low bits dropped from the green and the blue index of the 1,024 bins.
_DROPPED_BITS = {256: (1, 1), 512: (1, 0), MAX_BIN_COUNT: (0, 0)}
BIN_COUNTS = tuple(_DROPPED_BITS)
_MAX_VARINT_SIZE = 5  # In bytes, of 7 payload bits each.


def encode_histogram(pixels: UInt8Array) -> bytes:
    """Return the sparse encoding of the 1,024-bin histogram of the RGB image `pixels`."""
    out = np.empty(2 * MAX_BIN_COUNT * _MAX_VARINT_SIZE, np.uint8)
    return out[: _count_and_encode(pixels.ravel(), np.zeros((2, MAX_BIN_COUNT), np.int32), out)].tobytes()


def decode_histograms(encoded: Sequence[bytes], bins: int = MAX_BIN_COUNT) -> Float32Array:
    """Decode each of `encoded` into a row of an (n, `bins`) array, with unit L2 norm.

    Red is the slowest-varying axis and blue the fastest. Raise `FeaturesError` if an encoding is invalid.
    """
    shifts = get_dropped_bits(bins)
    ends = np.cumsum([len(data) for data in encoded], dtype=np.int64)
    histograms = np.zeros((len(encoded), bins), np.float32)
    if not _decode_rows(np.frombuffer(b"".join(encoded), np.uint8), ends, *shifts, histograms):
        raise FeaturesError("The histogram in these features is damaged. Compute them again from the image.")
    return histograms


def get_dropped_bits(bins: int) -> tuple[int, int]:
    """Return the (green, blue) bit shifts for a histogram with `bins` bins, or raise `OptionError`."""
    if bins not in BIN_COUNTS:
        raise OptionError(f"A histogram has 256, 512 or 1024 bins, not {bins!r}.")
    return _DROPPED_BITS[bins]


@kernel()
def _count_and_encode(rgb: UInt8Array, counts: Int32Array, out: UInt8Array) -> int:
    """Count the pixels `rgb` into the zeroed `counts` (2, 1024), encode them into `out`, and return the length."""
    # Adjacent pixels usually fall in the same bin. Alternating two count arrays breaks the dependency chain.
    for i in range(rgb.size // 3):
        counts[i & 1, (rgb[3 * i] >> 5 << 7) | (rgb[3 * i + 1] >> 4 << 3) | (rgb[3 * i + 2] >> 5)] += 1
    length = gap = 0
    for index in range(MAX_BIN_COUNT):
        count = counts[0, index] + counts[1, index]
        if count == 0:
            gap += 1
            continue
        for number in (gap, count):
            while number >= 128:
                out[length] = number & 127 | 128
                length += 1
                number >>= 7
            out[length] = number
            length += 1
        gap = 0
    return length


@kernel()
def _decode_rows(data: UInt8Array, ends: Int64Array, green_shift: int, blue_shift: int, out: Float32Array) -> bool:
    """Decode the concatenated histograms `data`, which end at the offsets `ends`. Return False if any is invalid."""
    start = 0
    for row in range(ends.size):
        if not decode_histogram_into(data[start : ends[row]], green_shift, blue_shift, out[row]):
            return False
        start = ends[row]
    return True


@kernel()
def decode_histogram_into(data: UInt8Array, green_shift: int, blue_shift: int, histogram: Float32Array) -> bool:
    """Decode `data` into the zeroed `histogram`. Return False if `data` is empty, truncated or out of range.

    `green_shift` and `blue_shift` come from `get_dropped_bits`. The result has unit L2 norm.
    """
    index, number, shift, is_count, squared_norm = -1, 0, 0, False, 0.0
    for offset in range(data.size):
        number |= (data[offset] & 127) << shift
        shift += 7
        if data[offset] >= 128:
            if shift == 7 * _MAX_VARINT_SIZE:
                return False
            continue
        if is_count:
            red_green, blue = index >> 3 >> green_shift, (index & 7) >> blue_shift
            output_bin = red_green << (3 - blue_shift) | blue
            squared_norm += number * (2.0 * histogram[output_bin] + number)
            histogram[output_bin] += number
        else:
            index += number + 1
            if index >= MAX_BIN_COUNT:
                return False
        number, shift, is_count = 0, 0, not is_count
    if shift or is_count or squared_norm == 0:
        return False
    scale = np.float32(1 / np.sqrt(squared_norm))
    for i in range(histogram.size):
        histogram[i] *= scale
    return True
