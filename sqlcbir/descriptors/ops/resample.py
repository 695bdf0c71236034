"""Area resampling in integer arithmetic, which commutes exactly with rotations and reflections."""

import numpy as np

from sqlcbir.arrays import Int32Array, UInt8Array
from sqlcbir.jit import kernel


def downscale_to_side(pixels: UInt8Array, side: int) -> UInt8Array:
    """Downscale the RGB image `pixels` so that its longer side is `side`. Return a smaller image unchanged."""
    rows, columns = pixels.shape[:2]
    scale = side / max(rows, columns)
    if scale >= 1:
        return pixels
    return resample_area(pixels, max(1, round(rows * scale)), max(1, round(columns * scale)))


def resample_area(pixels: UInt8Array, rows: int, columns: int) -> UInt8Array:
    """Resample the RGB image `pixels` to (`rows`, `columns`, 3). Each pixel is the rounded mean of its area."""
    out = np.empty((rows, columns, 3), np.uint8)
    pixel_rows = np.ascontiguousarray(pixels).reshape(len(pixels), -1)
    _average_areas(pixel_rows, np.empty(pixel_rows.shape[1], np.int32), out)
    return out


@kernel()
def _average_areas(pixel_rows: UInt8Array, column_sums: Int32Array, out: UInt8Array) -> None:
    """Fill `out` from `pixel_rows` (height, 3 · width). `column_sums` is scratch space.

    On an axis resampled from n to m pixels, a source pixel is m units long and a target pixel n, so overlaps are
    integers.
    """
    height, width = pixel_rows.shape[0], pixel_rows.shape[1] // 3
    rows, columns = out.shape[0], out.shape[1]
    inverse_area = 1 / (height * width)
    for row in range(rows):
        for i in range(column_sums.size):
            column_sums[i] = 0
        top, bottom = row * height, (row + 1) * height
        for y in range(top // rows, (bottom + rows - 1) // rows):
            y_overlap = np.int32(min(bottom, (y + 1) * rows) - max(top, y * rows))
            pixel_row = pixel_rows[y]
            for i in range(column_sums.size):
                column_sums[i] += y_overlap * pixel_row[i]
        offset, source_remaining = np.uint64(0), columns
        for column in range(columns):
            red = green = blue = 0
            target_remaining = width
            while target_remaining:
                x_overlap = min(target_remaining, source_remaining)
                red += x_overlap * column_sums[offset]
                green += x_overlap * column_sums[offset + np.uint64(1)]
                blue += x_overlap * column_sums[offset + np.uint64(2)]
                target_remaining -= x_overlap
                source_remaining -= x_overlap
                if not source_remaining:
                    offset, source_remaining = offset + np.uint64(3), columns
            out[row, column, 0] = int(red * inverse_area + 0.5)
            out[row, column, 1] = int(green * inverse_area + 0.5)
            out[row, column, 2] = int(blue * inverse_area + 0.5)
