"""Ranks a video's frames by their distance from the part of a query that shows the video."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
from PIL import Image

from sqlcbir.arrays import Float32Array, Int16Array
from sqlcbir.matching.keypoints.ransac import Matrix
from sqlcbir.matching.pixels.alignment import compute_overlap_polygon, compute_polygon_area, project_points

_GRID_SIDE = 32
_OVERSAMPLING = 8
_MIN_VISIBLE_CELLS = 64
_MAX_ASPECT_RATIO_ERROR = 0.03
# How far a moving camera may shift and zoom between a sample and the query, as fractions of the frame's side.
_MAX_SHIFT, _MAX_ZOOM = 0.6, 0.25
_EDGE_PAIR_COUNT, _MAX_RECTANGLE_COUNT = 6, 4
# A shift or a zoom fits the query to any frame of a pan. These levels are added to the distance under such a placement
# if the query has a frame's shape: a constant, and a multiple of the fraction that is outside the overlap.
_PLACEMENT_PENALTY, _OVERLAP_PENALTY = 1.5, 40
_MAX_GAIN = 2.0
# This omits the border, which may be misaligned, and the rows of subtitles and a player's controls.
_SUBJECT_CELLS = np.s_[1:-5, 1:-1]
# An outlier differs by this many levels, and by this multiple of the median difference.
_MIN_OUTLIER, _OUTLIER_FACTOR, _MAX_OUTLIER_COUNT = 20, 14, 3
_MAX_RELATIVE_DISTANCE = 0.2  # Of the query's contrast.


class FrameDistance(NamedTuple):
    """The RMS difference of a frame from the query in 8-bit levels, and the homography from the frame to the query."""

    distance: float
    homography: Matrix


class FrameRanker:
    """Compares frames of `aspect_ratio` with the grayscale `query`, to which `homography` maps one sample.

    That locates the frame only if the camera has not moved since the sample. Otherwise the frame is the whole query, or
    a rectangle in it. All these placements are tried.
    """

    def __init__(self, query: Image.Image, homography: Matrix, aspect_ratio: float) -> None:
        homographies, penalty = [homography, *_find_rectangles(query, homography, aspect_ratio)], 0.0
        placements: list[tuple[Matrix, float]] = []
        if _has_aspect_ratio(*query.size, aspect_ratio):
            overlaps = (compute_overlap_polygon(matrix) for matrix in (homography, np.linalg.pinv(homography)))
            penalty = _PLACEMENT_PENALTY + _OVERLAP_PENALTY * max(1 - max(map(compute_polygon_area, overlaps)), 0)
            placements.append((np.eye(3), 0.0))
        placements += [(matrix, penalty) for matrix in homographies]
        self._placements = [(*placement, _sample_query(query, placement[0])) for placement in placements]

    def measure_distance(self, frame: Image.Image) -> FrameDistance:
        """Return the least distance of `frame` over the placements."""
        grid, results = _make_grid(frame), [FrameDistance(np.inf, np.eye(3))]
        for homography, penalty, query_grid in self._placements:
            if (residuals := _compute_residuals(grid, query_grid)) is not None:
                results.append(FrameDistance(float(residuals.std()) + penalty, homography))
        return min(results, key=lambda result: result.distance)

    def has_other_subject(self, frame: Image.Image) -> bool:
        """Return True if some part of the query differs from `frame` under every placement that can be measured.

        The comparison of photos takes a person in an empty room for an overlay, but here it is another moment.
        """
        grid, verdicts = _make_grid(frame)[_SUBJECT_CELLS], []
        for _, _, query_grid in self._placements:
            if (residuals := _compute_residuals(grid, query_grid[_SUBJECT_CELLS])) is not None:
                errors = np.abs(residuals)
                outlier_count = np.count_nonzero(errors > max(_MIN_OUTLIER, _OUTLIER_FACTOR * np.median(errors)))
                max_distance = _MAX_RELATIVE_DISTANCE * np.nanstd(query_grid[_SUBJECT_CELLS]) + 1
                verdicts.append(outlier_count > _MAX_OUTLIER_COUNT or residuals.std() > max_distance)
        return bool(verdicts) and all(verdicts)


def _make_grid(frame: Image.Image) -> Float32Array:
    return np.asarray(frame.convert("F").resize((_GRID_SIDE, _GRID_SIDE), Image.Resampling.BOX))


def _compute_residuals(grid: Float32Array, query_grid: Float32Array) -> Float32Array | None:
    """Return the differences of the cells that `query_grid` shows, or None if it shows too few.

    The histogram of `grid` is matched to the query's first, because players map HDR differently.
    """
    is_visible = ~np.isnan(query_grid)
    cells, query_cells = grid[is_visible], query_grid[is_visible]
    if len(cells) < _MIN_VISIBLE_CELLS:
        return None
    if query_cells.std() * _MAX_GAIN < cells.std():  # A blank part of the query would fit anything.
        return cells - query_cells
    return np.sort(query_cells) - query_cells[cells.argsort()]


def _has_aspect_ratio(width: float, height: float, aspect_ratio: float) -> bool:
    return abs(width / height / aspect_ratio - 1) <= _MAX_ASPECT_RATIO_ERROR


def _sample_query(query: Image.Image, homography: Matrix) -> Float32Array:
    """Return the grid of `query` in a frame's coordinates, with NaN in the cells that it does not show."""
    side = _GRID_SIDE * _OVERSAMPLING
    matrix = np.diag([*query.size, 1]) @ homography @ np.diag([1 / side, 1 / side, 1])
    coefficients = (matrix / matrix[2, 2]).ravel()[:8].tolist()
    warped = query.convert("F").transform(
        (side, side), Image.Transform.PERSPECTIVE, coefficients, Image.Resampling.BILINEAR, fillcolor=np.nan
    )
    return np.asarray(warped.reduce(_OVERSAMPLING))


def _find_rectangles(query: Image.Image, homography: Matrix, aspect_ratio: float) -> Iterator[Matrix]:
    """Yield homographies to rectangles of `aspect_ratio` in `query`, with strong edges near those of `homography`."""
    pixels = np.asarray(query, np.int16)
    (left, _), (right, _), (_, top), (_, bottom) = (
        project_points(homography, np.array([(0, 0.5), (1, 0.5), (0.5, 0), (0.5, 1)])) * query.size
    )
    column_pairs = _find_edge_pairs(pixels[max(int(top), 0) : max(int(bottom), 0)], left, right)
    row_pairs = _find_edge_pairs(pixels.T[max(int(left), 0) : max(int(right), 0)], top, bottom)
    rectangles = [
        (column_strength + row_strength, x, y, width, height)
        for (column_strength, x, width), (row_strength, y, height) in product(column_pairs, row_pairs)
        if _has_aspect_ratio(width, height, aspect_ratio)
    ]
    for _, x, y, width, height in sorted(rectangles, reverse=True)[:_MAX_RECTANGLE_COUNT]:
        yield np.diag([1 / query.width, 1 / query.height, 1]) @ np.array([[width, 0, x], [0, height, y], [0, 0, 1]])


def _find_edge_pairs(pixels: Int16Array, start: float, end: float) -> list[tuple[float, float, float]]:
    """Return (strength, start, length) for the strongest pairs of vertical edges in `pixels` near `start` and `end`."""
    if not pixels.size or end - start < 1:
        return []
    steps = np.median(np.abs(np.diff(pixels, axis=1)), axis=0)
    # A video may reach the query's border, where it has no edge.
    steps = np.pad(np.pad(steps, 1, constant_values=steps.max(initial=0) / 4 + 1), 1)
    (peaks,) = np.nonzero((steps[1:-1] > steps[:-2]) & (steps[1:-1] >= steps[2:]))
    before, at, after = steps[peaks], steps[peaks + 1], steps[peaks + 2]
    # Scaling spreads an edge over two pixels.
    positions, strengths = peaks + (after - before) / (before + at + after), np.sqrt(before + at + after)
    lengths, length = positions - positions[:, None], end - start
    is_near = (np.abs(positions[:, None] - start) <= _MAX_SHIFT * length) & (np.abs(lengths / length - 1) <= _MAX_ZOOM)
    first, last = np.nonzero(is_near)
    pairs = zip(strengths[first] + strengths[last], positions[first], lengths[first, last], strict=True)
    return sorted(pairs, reverse=True)[:_EDGE_PAIR_COUNT]
