"""Mean-shift segmentation, the clusters of Chen et al.: connected pixels whose modes have similar colors."""

from dataclasses import dataclass

import numpy as np

from sqlcbir.arrays import Float32Array, Float64Array, Int32Array, UInt8Array
from sqlcbir.descriptors.mean_shift import find_modes
from sqlcbir.descriptors.ops.luv import convert_to_luv
from sqlcbir.descriptors.ops.resample import downscale_to_side
from sqlcbir.errors import OptionError
from sqlcbir.jit import kernel

# The parameters of stored features. On the Wang data set, 48 pixels rank as well as 64 in 60% of the time.
DEFAULT_SEGMENTATION_SIDE = 48
DEFAULT_HS = 4.0
DEFAULT_HR = 16.0
KERNELS = ("epanechnikov", "gaussian")
# Adjacent pixels merge if their modes' colors are within this fraction of `hr`. A larger value merges distinct regions
# along gradients. Mode positions are not compared, because that would split a uniform area where it is narrow.
MERGE_THRESHOLD = 0.25
_BANDWIDTH_RANGE = (0.01, 1000)


@dataclass(frozen=True)
class Regions:
    """The segmentation of a thumbnail. Regions are numbered from 0 in descending order of area."""

    labels: Int32Array  # (rows, columns): each pixel's region
    colors: Float64Array  # (n, 3): mean L, u, v
    area_fractions: Float64Array  # (n,): fraction of the pixels; sums to 1


def find_regions(
    pixels: UInt8Array,
    hs: float = DEFAULT_HS,
    hr: float = DEFAULT_HR,
    kernel: str = KERNELS[0],
    side: int = DEFAULT_SEGMENTATION_SIDE,
) -> Regions:
    """Segment the RGB image `pixels`, downscaled so that its longer side is at most `side`.

    `hs` is the spatial bandwidth in downscaled pixels, `hr` the range bandwidth in LUV units, and `kernel` is in
    `KERNELS`. Regions of equal area are ordered by color, not position, so the order is orientation-invariant.
    """
    if kernel not in KERNELS:
        raise OptionError(f"Unknown kernel {kernel!r}. Use {' or '.join(KERNELS)}.")
    min_bandwidth, max_bandwidth = _BANDWIDTH_RANGE
    for name, bandwidth, default in (("hs", hs, DEFAULT_HS), ("hr", hr, DEFAULT_HR)):
        if not min_bandwidth <= bandwidth <= max_bandwidth:
            raise OptionError(
                f"{name} must be from {min_bandwidth} to {max_bandwidth}, not {bandwidth}. Try {default:g}."
            )

    luv = convert_to_luv(downscale_to_side(pixels, side))
    modes = find_modes(luv, hs, hr, kernel == "gaussian")
    labels = np.empty(luv[0].size, np.int32)
    _merge_neighbors(modes.points.reshape(-1, 5), luv.shape[2], MERGE_THRESHOLD * modes.bandwidth, labels)
    sums = np.zeros((4, labels.size))
    sums = sums[:, : _label_regions(labels, luv.reshape(3, -1), sums)]

    order = np.lexsort(-sums[::-1])
    sums = sums[:, order]
    ranks = np.empty(len(order), np.int32)
    ranks[order] = np.arange(len(order))
    sizes = sums[0]
    return Regions(ranks.take(labels).reshape(luv.shape[1:]), (sums[1:] / sizes).T.copy(), sizes / labels.size)


@kernel(inline="always")
def _find_root(parents: Int32Array, pixel: int) -> int:
    """Return the union-find root of `pixel`, with path halving."""
    while parents[pixel] != pixel:
        parents[pixel] = parents[parents[pixel]]
        pixel = parents[pixel]
    return pixel


@kernel()
def _merge_neighbors(modes: Float32Array, columns: int, radius: float, parents: Int32Array) -> None:
    """Run union-find over 4-connected pixels whose `modes` are within `radius` in color. `parents[i] <= i` holds."""
    for row_start in range(0, parents.size, columns):
        for pixel in range(row_start, row_start + columns):
            parents[pixel] = root = pixel
            for neighbor in (pixel - 1 if pixel > row_start else -1, pixel - columns):
                if neighbor < 0:
                    continue
                dl, du, dv = (
                    modes[pixel, 2] - modes[neighbor, 2],
                    modes[pixel, 3] - modes[neighbor, 3],
                    modes[pixel, 4] - modes[neighbor, 4],
                )
                if dl * dl + du * du + dv * dv < radius * radius:
                    neighbor_root = _find_root(parents, neighbor)
                    parents[root] = parents[neighbor_root] = min(root, neighbor_root)
                    root = min(root, neighbor_root)


@kernel()
def _label_regions(parents: Int32Array, luv: Float32Array, sums: Float64Array) -> int:
    """Replace `parents` by region labels, add each region's area, L, u and v to `sums`, and return the region count."""
    region_count = 0
    for pixel in range(parents.size):
        if parents[pixel] == pixel:
            region = region_count
            region_count += 1
        else:
            region = parents[parents[pixel]]
        parents[pixel] = region
        sums[0, region] += 1
        for channel in range(3):
            sums[channel + 1, region] += luv[channel, pixel]
    return region_count
