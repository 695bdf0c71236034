"""Measures the pixel differences of two images of equal size, to distinguish noise from a change of content.

Resizing and compression add weak noise everywhere, most where the local range (maximum minus minimum) is high. A
watermark, a changed digit or a blink causes a large local difference. The peak difference is therefore normalized by
the noise of the most textured cells.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import float32
from PIL import Image

from sqlcbir.arrays import BoolArray, Float32Array, Float64Array, UInt32Array
from sqlcbir.descriptors.ops.blur import gaussian_blur
from sqlcbir.imaging.resampling import iter_rgb_strips
from sqlcbir.jit import kernel

_CELL_SIDE = 4  # In pixels. The kernels unroll their sums over it.
_BLUR_SIGMA = 0.8  # Removes the highest-frequency noise, which differs most between codecs.
_BACKGROUND_LEVEL_COUNT = 9
_MAX_FIT_COUNT = 400_000  # The shift and blur of a larger image are fitted to a sample of its pixels.
_SAMPLE_COUNT = 40_000  # A larger array is sampled for its quantiles.


class DifferenceMetrics(NamedTuple):
    """Statistics of the difference between two images. Amplitudes are in 8-bit levels."""

    peak_ratio: float  # The maximum difference divided by the noise level. Noise alone gives about 1.5.
    peak_to_median_ratio: float  # The same over the median noise, which is robust if half of the digits differ.
    noise_level: float  # The 95th percentile of the difference in the most textured cells, or in all if that is higher.
    rms_difference: float  # The root mean square of the difference.
    relative_noise: float  # The noise as a fraction of the local range. Unrelated detail gives 0.4 or more.
    coarse_noise: float  # The noise at a scale of about ten pixels, which compression barely alters.
    tone_change: float  # The change in brightness and contrast.
    chroma_change: float  # The change in tint and saturation.
    shift: float  # In pixels.
    sharpness_difference: float  # Positive if the first image is sharper. A visible change exceeds 1 in magnitude.
    peak_asymmetry: float  # The ratio of the images' local ranges at the peaks. Added content gives well over 1.
    peak_area: float  # The fraction of cells that reach half of the peak ratio.
    contrast: float  # Maximum minus minimum luma, in the image where that is larger.
    background_fraction: float  # The fraction of pixels near the most frequent level, such as a document's background.


def measure_differences(first: Image.Image, second: Image.Image, is_resampled: bool) -> DifferenceMetrics:
    """Return the difference metrics of `first` and `second`, which have one size and are both RGB or both grayscale.

    If `is_resampled`, a fitted subpixel shift and blur are subtracted from the difference first.
    """
    luma = np.empty((first.height, first.width), float32)
    chromas = np.empty((2, 2, -(-first.height // _CELL_SIDE), -(-first.width // _CELL_SIDE)), float32)
    _extract_planes(second, luma, chromas[1])
    second_luma = gaussian_blur(luma, _BLUR_SIGMA)
    _extract_planes(first, luma, chromas[0])
    first_luma = gaussian_blur(luma, _BLUR_SIGMA)
    sums = np.zeros((3, 4))
    _accumulate_normal_equations(first_luma, second_luma, sums)
    # Tikhonov regularization keeps the fit at 0 for an image without detail.
    filter_fit = np.linalg.solve(sums[:, :3] + np.diag([0.05, 0.05, 0.5]), sums[:, 3])
    cells = np.empty((6, *chromas.shape[2:]), float32)
    rms_difference = _compute_cell_statistics(
        first_luma, second_luma, np.asarray(filter_fit * is_resampled, float32), cells
    )
    max_difference, mean_difference = cells[:2]

    extremes = dilate_cells(cells[2:])
    ranges = extremes[::2] + extremes[1::2]
    local_range = ranges.min(axis=0)
    fine_ratios, noise = _normalize_by_noise(max_difference, local_range, noise_floor=2)
    # Ringing next to black or white is clipped, which alone changes the mean of a high-contrast cell such as text.
    mean_difference = mean_difference / (1 + np.square(local_range / 130) * ((extremes[0] > 245) | (extremes[1] > -10)))
    coarse_ratios, coarse_noise = _normalize_by_noise(
        np.abs(gaussian_blur(mean_difference, 1.0)), local_range, noise_floor=0.7
    )
    peak_ratios, color = np.maximum(fine_ratios, coarse_ratios), 0.0
    if first.mode != "L":
        chroma_ratios, color, chroma_ranges = _measure_chroma_differences(chromas)
        peak_ratios, ranges = np.maximum(peak_ratios, chroma_ratios), ranges + 3 * chroma_ranges
    peak_mask = peak_ratios >= 0.5 * peak_ratios.max()
    ranges_at_peaks = [float(image_range[peak_mask].mean()) + 4 for image_range in ranges]
    level_counts = np.bincount(luma.ravel()[:: luma.size // (5 * _SAMPLE_COUNT) | 1].astype(np.intp))
    histogram = np.convolve(level_counts, np.ones(_BACKGROUND_LEVEL_COUNT))
    return DifferenceMetrics(
        peak_ratio=float(peak_ratios.max()),
        peak_to_median_ratio=float(max_difference.max())
        / (_estimate_quantile(max_difference[_select_textured_cells(local_range)], 0.5) + 2),
        noise_level=noise,
        rms_difference=rms_difference,
        relative_noise=_estimate_quantile(max_difference / (40 + local_range), 0.97),
        coarse_noise=coarse_noise,
        tone_change=_measure_tone_change(mean_difference, cells[2] + cells[4]),
        chroma_change=color,
        shift=float(np.hypot(*filter_fit[:2])),
        sharpness_difference=-3.6 * float(filter_fit[2]),
        peak_asymmetry=max(ranges_at_peaks) / min(ranges_at_peaks),
        peak_area=float(peak_mask.mean()),
        contrast=float(max(cells[2].max() + cells[3].max(), cells[4].max() + cells[5].max())),
        background_fraction=float(histogram.max() / level_counts.sum()),
    )


def _extract_planes(image: Image.Image, luma: Float32Array, chroma: Float32Array) -> None:
    """Fill `luma` with the Y of each pixel of `image`, and `chroma` with the mean Cb and Cr of each cell."""
    for y, strip in iter_rgb_strips(image if image.mode == "RGB" else image.convert("RGB"), (0, 0, *image.size)):
        _convert_strip(strip, y, luma, chroma)


def _measure_chroma_differences(chromas: Float32Array) -> tuple[Float32Array, float, Float32Array]:
    """Return the per-cell peak ratio, the chroma change and each image's per-cell chroma range.

    `chromas` has the shape (2 images, 2 planes, rows, columns).
    """
    chroma_ranges = np.add(*(dilate_cells(plane) + dilate_cells(-plane) for plane in chromas.swapaxes(0, 1)))
    blue, red = chromas[0] - chromas[1]
    peak_ratios, _ = _normalize_by_noise(
        np.sqrt(np.square(gaussian_blur(blue, 1.0)) + np.square(gaussian_blur(red, 1.0))),
        dilate_cells(chroma_ranges.min(axis=0)),
        noise_floor=1.5,
    )
    return (
        peak_ratios,
        math.hypot(*map(_measure_tone_change, (blue, red), chromas.sum(axis=0), strict=True)),
        chroma_ranges,
    )


def _normalize_by_noise(
    differences: Float32Array, local_range: Float32Array, noise_floor: float
) -> tuple[Float32Array, float]:
    """Return `differences` divided by the noise level plus `noise_floor`, and the noise level."""
    noise = max(
        _estimate_quantile(differences[_select_textured_cells(local_range)], 0.95),
        _estimate_quantile(differences, 0.95),
    )
    return differences / float32(noise + noise_floor), noise


def _select_textured_cells(local_range: Float32Array) -> BoolArray:
    """Return a mask of the top quartile of `local_range`, or of fewer cells if that is mostly blank background."""
    return local_range >= max(_estimate_quantile(local_range, 0.75), min(16, _estimate_quantile(local_range, 0.99)))


def _estimate_quantile(values: Float32Array, quantile: float) -> float:
    """Return `quantile` (0 to 1) of a strided sample of `values`. `np.quantile` is 10 times slower on small arrays."""
    sample = np.sort(values.ravel()[:: values.size // _SAMPLE_COUNT | 1])
    return float(sample[int(quantile * (len(sample) - 1))])


def _measure_tone_change(difference: Float32Array, level: Float32Array) -> float:
    """Return the magnitude of the part of `difference` that is constant, or linear in `level`."""
    smooth, spread = gaussian_blur(difference, 2.0), gaussian_blur(level - level.mean(), 2.0) / 2
    return float(np.hypot(smooth.mean(), (smooth * spread).mean() / np.sqrt((spread * spread).mean() + 1)))


def dilate_cells(cells: Float32Array) -> Float32Array:
    """Return the 3 × 3 maximum filter of `cells` along its last two axes."""
    dilated = np.empty(cells.shape, float32)
    shape = -1, *cells.shape[-2:]
    _dilate_planes(np.ascontiguousarray(cells, float32).reshape(shape), dilated.reshape(shape))
    return dilated


@kernel(fastmath=True)
def _dilate_planes(planes: Float32Array, out: Float32Array) -> None:
    height, width = planes.shape[1:]
    padded = np.empty(width + 2, float32)
    for index in range(len(planes)):
        for y in range(height):
            above, below = planes[index, max(y - 1, 0)], planes[index, min(y + 1, height - 1)]
            middle, result = planes[index, y], out[index, y]
            for x in range(width):
                padded[x + 1] = max(above[x], middle[x], below[x])
            padded[0], padded[width + 1] = padded[1], padded[width]
            for x in range(width):
                result[x] = max(padded[x], padded[x + 1], padded[x + 2])


@kernel(fastmath=True)
def _convert_strip(strip: UInt32Array, top: int, luma: Float32Array, chroma: Float32Array) -> None:
    """Convert the RGB `strip`, which starts at the row `top`, as `_extract_planes` describes. Y is rounded down."""
    height, width = strip.shape
    column_sums = np.empty((2, _CELL_SIDE * chroma.shape[2]), float32)
    blue_sums, red_sums = column_sums[0], column_sums[1]
    for cell_top in range(0, height, _CELL_SIDE):
        column_sums.fill(0)
        row_count = min(_CELL_SIDE, height - cell_top)
        for y in range(cell_top, cell_top + row_count):
            pixels, levels = strip[y], luma[top + y]
            for x in range(width):
                pixel = pixels[x]
                red, green, blue = float32(pixel & 255), float32(pixel >> 8 & 255), float32(pixel >> 16 & 255)
                level = green + float32(0.299) * (red - green) + float32(0.114) * (blue - green)
                levels[x] = np.floor(level)
                blue_sums[x] += blue - level
                red_sums[x] += red - level
        for plane, (sums, divisor) in enumerate(((blue_sums, 1.772), (red_sums, 1.402))):
            sums[width:] = sums[width - 1]
            means, factor = chroma[plane, (top + cell_top) // _CELL_SIDE], float32(1 / (divisor * 4 * row_count))
            for column in range(len(means)):
                x = 4 * column
                means[column] = factor * (sums[x] + sums[x + 1] + sums[x + 2] + sums[x + 3])


@kernel()
def _accumulate_normal_equations(first_luma: Float32Array, second_luma: Float32Array, sums: Float64Array) -> None:
    """Add to `sums` (3 × 4) the normal equations for the shift and blur that explain the difference (Lucas-Kanade)."""
    height, width = first_luma.shape
    step = 1 + 2 * int((first_luma.size / _MAX_FIT_COUNT) ** 0.5)
    weight = step * step / first_luma.size
    for y in range(0, height, step):
        above, below = max(y - 1, 0), min(y + 1, height - 1)
        for x in range(0, width, step):
            # The derivatives are those of the mean of both images.
            left, right = (
                first_luma[y, max(x - 1, 0)] + second_luma[y, max(x - 1, 0)],
                first_luma[y, min(x + 1, width - 1)] + second_luma[y, min(x + 1, width - 1)],
            )
            top, bottom = first_luma[above, x] + second_luma[above, x], first_luma[below, x] + second_luma[below, x]
            dx, dy = (right - left) / 4, (bottom - top) / 4
            laplacian = (left + right + top + bottom) / 2 - 2 * (first_luma[y, x] + second_luma[y, x])
            terms = dx, dy, laplacian, np.float64(first_luma[y, x] - second_luma[y, x])
            for i in range(3):
                for j in range(4):
                    sums[i, j] += weight * terms[i] * terms[j]


@kernel(fastmath=True)
def _compute_cell_statistics(
    first_luma: Float32Array, second_luma: Float32Array, filter_fit: Float32Array, cells: Float32Array
) -> float:
    """Fill `cells`, of shape (6, rows, columns), and return the RMS difference after subtracting `filter_fit`.

    The planes are the maximum absolute difference, the mean difference, and each image's maximum and negated minimum.
    """
    height, width = first_luma.shape
    # The fitted terms are a five-point stencil on the sum of both images.
    x_weight, y_weight, neighbor_weight = (
        filter_fit[0] / float32(4),
        filter_fit[1] / float32(4),
        filter_fit[2] / float32(2),
    )
    center, vertical, difference = np.empty(width + 2, float32), np.empty(width, float32), np.empty(width, float32)
    columns = np.empty((6, _CELL_SIDE * cells.shape[2]), float32)  # The statistics of each column of a row of cells.
    squared_sum = 0.0
    for row in range(cells.shape[1]):
        columns[:2], columns[2:] = 0, -256
        row_count = min(_CELL_SIDE, height - row * _CELL_SIDE)
        for y in range(row * _CELL_SIDE, row * _CELL_SIDE + row_count):
            first, second, above, below = first_luma[y], second_luma[y], max(y - 1, 0), min(y + 1, height - 1)
            for x in range(width):
                top, bottom = first_luma[above, x] + second_luma[above, x], first_luma[below, x] + second_luma[below, x]
                vertical[x] = (neighbor_weight - y_weight) * top + (neighbor_weight + y_weight) * bottom
            for x in range(width):
                center[x + 1] = first[x] + second[x]
            center[0], center[width + 1] = center[1], center[width]
            row_sum = float32(0)
            for x in range(width):
                horizontal = (neighbor_weight - x_weight) * center[x] + (neighbor_weight + x_weight) * center[x + 2]
                value = first[x] - second[x] - horizontal - vertical[x] + float32(4) * neighbor_weight * center[x + 1]
                difference[x] = value
                row_sum += value * value
            squared_sum += float(row_sum)
            for plane, values in (0, difference), (2, first), (4, second):
                upper, lower = columns[plane], columns[plane + 1]
                if plane:
                    for x in range(width):
                        upper[x], lower[x] = max(upper[x], values[x]), max(lower[x], -values[x])
                else:
                    for x in range(width):
                        upper[x], lower[x] = max(upper[x], abs(values[x])), lower[x] + values[x]
        columns[1, width:] = columns[1, width - 1]
        for plane in range(6):
            values, results = columns[plane], cells[plane, row]
            for column in range(len(results)):
                a, b, c, d = values[4 * column], values[4 * column + 1], values[4 * column + 2], values[4 * column + 3]
                results[column] = (a + b + c + d) / float32(4 * row_count) if plane == 1 else max(a, b, c, d)
    return float(np.sqrt(squared_sum / first_luma.size))
