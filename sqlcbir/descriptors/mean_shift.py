"""Mean shift in the joint spatial-range domain (x, y, L, u, v).

With positions divided by `hs` and colors by `hr`, a point y is iteratively replaced by

    Σ xᵢ g(|y − xᵢ|²) / Σ g(|y − xᵢ|²)

over the pixels xᵢ. For the Epanechnikov kernel, g(d) is 1 for d < 1; for the Gaussian, it is exp(−d / 2) for d < 16;
otherwise it is 0. Points are rounded to an integer lattice with over 100 units per bandwidth. The Epanechnikov sums are
then exact in any order, so they are identical on every machine and in every orientation.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sqlcbir.arrays import Float32Array, UInt32Array
from sqlcbir.jit import kernel

# Iteration stops when a point moves less than this many bandwidths, or after `MAX_STEPS` steps.
CONVERGENCE_THRESHOLD = 0.1
MAX_STEPS = 20

_GAUSSIAN_RADIUS = 4  # bandwidths
_MIN_BANDWIDTH = 128  # lattice units
_PADDING_VALUE = 1e9  # The color outside the image. It is outside the support of every kernel.


class MeanShiftModes(NamedTuple):
    """The convergence points of mean shift."""

    points: Float32Array  # (rows, columns, 5): each pixel's mode as x, y, L, u, v, in lattice units
    bandwidth: float  # Lattice units per `hs` pixels, and per `hr` LUV units.


def find_modes(luv: Float32Array, hs: float, hr: float, gaussian: bool = False) -> MeanShiftModes:
    """Run mean shift from every pixel of `luv` (3, rows, columns).

    `hs` is the spatial bandwidth in pixels and `hr` the range bandwidth in LUV units. `gaussian` selects the Gaussian
    kernel instead of the Epanechnikov kernel.
    """
    _, rows, columns = luv.shape
    pixel_pitch = 2 ** max(0, math.ceil(math.log2(_MIN_BANDWIDTH / hs)))  # Dividing by a power of two is exact.
    bandwidth = float(pixel_pitch * hs)
    window_side = 2 * min(math.ceil(hs * _GAUSSIAN_RADIUS if gaussian else hs), max(rows, columns))
    colors = np.rint(luv * np.float32(bandwidth / hr))

    points = np.empty((rows, columns, 5), np.float32)
    points[..., 0] = np.arange(0, columns * pixel_pitch, pixel_pitch, dtype=np.float32)
    points[..., 1] = np.arange(0, rows * pixel_pitch, pixel_pitch, dtype=np.float32)[:, None]
    for channel, plane in enumerate(colors, start=2):
        points[..., channel] = plane

    offsets = np.arange(1 - window_side // 2, 1 + window_side // 2, dtype=np.float32) * pixel_pitch
    window_x, window_y = offsets[None].repeat(window_side, axis=0).ravel(), offsets.repeat(window_side)
    # Column-major order lets consecutive points reuse a strip while it is in the CPU cache.
    active = np.arange(rows * columns, dtype=np.uint32).reshape(rows, columns).T.ravel()
    strips = _build_strips(colors, window_side)
    _iterate_mean_shift(
        points.reshape(-1, 5), active, strips, window_x, window_y, window_side, pixel_pitch, bandwidth, gaussian
    )
    return MeanShiftModes(points, bandwidth)


def _build_strips(colors: Float32Array, window_side: int) -> Float32Array:
    """Return (columns, 3, values): for each column of `colors`, the `window_side` columns around it, row-major.

    The square window around any pixel is then contiguous in memory, so the loop over it vectorizes.
    """
    _, rows, columns = colors.shape
    padded = np.full((3, rows + window_side - 1, columns + window_side - 1), _PADDING_VALUE, np.float32)
    margin = window_side // 2 - 1
    padded[:, margin : margin + rows, margin : margin + columns] = colors
    plane_stride, row_stride, pixel_stride = padded.strides
    # NumPy copies a window row faster as a single void item than as `window_side` floats.
    window_rows: NDArray[np.void] = np.ndarray(
        (columns, *padded.shape[:2]),
        f"V{window_side * pixel_stride}",
        padded,
        strides=(pixel_stride, plane_stride, row_stride),
    )
    return window_rows.copy().view(np.float32)


@kernel(fastmath={"reassoc", "contract", "nsz"})
def _iterate_mean_shift(
    points: Float32Array,
    active: UInt32Array,
    strips: Float32Array,
    window_x: Float32Array,
    window_y: Float32Array,
    window_side: int,
    pixel_pitch: int,
    bandwidth: float,
    gaussian: bool,
) -> None:
    """Move `points` (n, 5) to their modes in place. `active` lists the indexes to move, and is overwritten.

    All points advance one step at a time, so consecutive iterations have no data dependency. Indexes are unsigned
    because numba's handling of negative indexes prevents vectorization.
    """
    limit = np.float32((bandwidth * _GAUSSIAN_RADIUS if gaussian else bandwidth) ** 2)
    decay = np.float32(-0.5 / bandwidth**2)
    min_squared_shift = np.float32((CONVERGENCE_THRESHOLD * bandwidth) ** 2)
    pitch, inverse_pitch = np.float32(pixel_pitch), np.float32(1 / pixel_pitch)
    active_count = np.uint64(active.size)
    for _ in range(MAX_STEPS):
        next_active_count = np.uint64(0)
        for active_index in range(active_count):
            p = active[active_index]
            x, y, lightness, u, v = points[p, 0], points[p, 1], points[p, 2], points[p, 3], points[p, 4]
            column, row = np.floor(x * inverse_pitch), np.floor(y * inverse_pitch)
            x_in_pixel, y_in_pixel = x - column * pitch, y - row * pitch
            strip, window_start = np.uint32(column), np.uint64(np.uint32(row) * window_side)

            total_weight = shift_x = shift_y = shift_l = shift_u = shift_v = np.float32(0)
            for i in range(np.uint64(window_x.size)):
                dx, dy = window_x[i] - x_in_pixel, window_y[i] - y_in_pixel
                dl = strips[strip, 0, window_start + i] - lightness
                du = strips[strip, 1, window_start + i] - u
                dv = strips[strip, 2, window_start + i] - v
                squared_distance = dx * dx + dy * dy + dl * dl + du * du + dv * dv
                weight = np.float32(1) if squared_distance < limit else np.float32(0)
                if gaussian:
                    weight *= np.exp(decay * min(squared_distance, limit))
                total_weight += weight
                shift_x += weight * dx
                shift_y += weight * dy
                shift_l += weight * dl
                shift_u += weight * du
                shift_v += weight * dv

            total_weight = max(total_weight, np.float32(1e-9))  # Rounding to the lattice can leave a window empty.
            dx, dy = np.rint(shift_x / total_weight), np.rint(shift_y / total_weight)
            dl, du, dv = (
                np.rint(shift_l / total_weight),
                np.rint(shift_u / total_weight),
                np.rint(shift_v / total_weight),
            )
            points[p, 0], points[p, 1] = x + dx, y + dy
            points[p, 2], points[p, 3], points[p, 4] = lightness + dl, u + du, v + dv
            active[next_active_count] = p
            next_active_count += np.uint64(dx * dx + dy * dy + dl * dl + du * du + dv * dv >= min_squared_shift)
        active_count = next_active_count
