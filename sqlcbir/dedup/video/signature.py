"""Compares whole videos by their signatures: a coarse grid of the luma of every frame.

Two clips from one fixed camera have nearly equal frames, so a match needs equal *motion*: what remains of each frame
after the video's mean frame is fitted to it. The fit also removes a fade. Without motion there is no match.
"""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from sqlcbir.arrays import Float32Array, Float64Array, IndexArray, UInt8Array
from sqlcbir.matching.match_kind import compute_match_score

GRID_SIDE = 16
_MIN_FRAME_COUNT = 4
_MAX_PROBE_COUNT = 128
_TONE_CURVE_POINT_COUNT = 17
# The number of frames that are compared, which is every frame of a short video.
_MAX_COMPARED_FRAMES = 20_000
# In seconds. An encoder may drop or repeat frames at either end, and a container may delay the first.
DURATION_TOLERANCE = 0.4

# Differences and contrasts are in 8-bit levels.
_MIN_CONTRAST = 4
_MIN_MOTION = 4
_MIN_MOTION_CORRELATION = 0.96
_MIN_BACKGROUND_CORRELATION = 0.95
# A cell's error may be this much, plus this fraction of the greatest motion in its frame.
_MAX_CELL_ERROR, _MAX_RELATIVE_ERROR = 8, 0.25
_MAX_MISMATCHED_FRACTION = 0.02
# A frame that differs by this much more, with its background, has an added fade or overlay.
_COPY_ERROR_MARGIN = 12


class VideoSignature(NamedTuple):
    """The ascending times of a video's frames, from 0, and their luma grids as rows."""

    times: Float64Array
    grids: UInt8Array

    @property
    def frame_interval(self) -> float:
        return float(self.times[-1] / (len(self.times) - 1))

    def find_nearest(self, times: Float64Array) -> IndexArray:
        """Return the index of the frame that is nearest to each of `times`."""
        return np.searchsorted((self.times[1:] + self.times[:-1]) / 2, times)


class VideoMatch(NamedTuple):
    """How the shorter of two videos relates to the longer."""

    kind: Literal["copy", "edit"]
    score: float
    is_trim: bool


def compute_signature(frames: Iterable[tuple[float, Image.Image]]) -> VideoSignature | None:
    """Return the signature of `frames`, each with its time in seconds, or None if there are too few."""
    times, grids = list[float](), bytearray()
    for seconds, image in frames:
        if not times or seconds > times[-1]:
            times.append(seconds)
            grids += image.convert("L").resize((GRID_SIDE, GRID_SIDE), Image.Resampling.BOX).tobytes()
    if len(times) < _MIN_FRAME_COUNT:
        return None
    return VideoSignature(np.array(times) - times[0], np.frombuffer(grids, np.uint8).reshape(len(times), -1))


def compare_signatures(first: VideoSignature, second: VideoSignature) -> VideoMatch | None:
    """Return the match if the whole of the shorter video is in the longer one, or else None."""
    short, long = sorted((first, second), key=lambda signature: signature.times[-1])
    short_grids, long_grids = _pair_frames(short, long, _find_offset(short, long))
    if len(short_grids) < _MIN_FRAME_COUNT:
        return None
    short_grids = _match_histogram(short_grids, long_grids)
    (short_background, short_motion), (long_background, long_motion) = map(_split_motion, (short_grids, long_grids))
    if _correlate(short_background, long_background) < _MIN_BACKGROUND_CORRELATION:
        return None
    amplitudes = np.maximum(np.abs(short_motion), np.abs(long_motion))
    tolerances = _MAX_CELL_ERROR + _MAX_RELATIVE_ERROR * amplitudes.max(axis=1)
    if (np.abs(short_motion - long_motion).max(axis=1) > tolerances).mean() > _MAX_MISMATCHED_FRACTION:
        return None
    # Compression noise is independent, so only the cells that move in either video are evidence.
    is_moving = amplitudes >= _MIN_MOTION
    if np.count_nonzero(is_moving.any(axis=1)) < _MIN_FRAME_COUNT:
        return None
    correlation = _correlate(short_motion[is_moving], long_motion[is_moving])
    if correlation < _MIN_MOTION_CORRELATION:
        return None
    length_tolerance = DURATION_TOLERANCE + max(short.frame_interval, long.frame_interval)
    is_trim = bool(long.times[-1] - short.times[-1] > min(length_tolerance, 0.15 * long.times[-1]))
    is_altered = (
        np.abs(short_grids - long_grids).max(axis=1) > tolerances + _COPY_ERROR_MARGIN
    ).mean() > _MAX_MISMATCHED_FRACTION
    kind: Literal["copy", "edit"] = "edit" if is_trim or is_altered else "copy"
    similarity = (correlation - _MIN_MOTION_CORRELATION) / (1 - _MIN_MOTION_CORRELATION)
    return VideoMatch(kind, compute_match_score(kind, similarity), is_trim)


def _find_offset(short: VideoSignature, long: VideoSignature) -> float:
    """Return the time in `long` at which `short` fits best."""
    probe_indexes = _spread_indexes(len(short.times), _MAX_PROBE_COUNT)
    # A negative offset allows for frames that the longer video lacks at its start.
    last_offset = long.times[-1] - short.times[-1] + DURATION_TOLERANCE
    offsets = np.arange(-DURATION_TOLERANCE, last_offset, max(long.frame_interval, 0.01) / 2)
    long_grids, costs = _normalize(long.grids), np.zeros(len(offsets))
    for probe, seconds in zip(_normalize(short.grids[probe_indexes]), short.times[probe_indexes], strict=True):
        costs -= (long_grids @ probe)[long.find_nearest(offsets + seconds)]
    return float(offsets[costs.argmin()])


def _pair_frames(short: VideoSignature, long: VideoSignature, offset: float) -> tuple[Float32Array, Float32Array]:
    """Return the grids of corresponding frames of `short` and `long`, where `short` starts at `offset` in `long`."""
    # A change of frame rate drops or repeats frames, so those of the lower rate all occur in the other video.
    is_short_sparse = short.frame_interval >= long.frame_interval
    sparse, dense, shift = (short, long, offset) if is_short_sparse else (long, short, -offset)
    (indexes,) = np.nonzero((sparse.times + shift >= 0) & (sparse.times + shift <= dense.times[-1]))
    indexes = indexes[_spread_indexes(len(indexes), _MAX_COMPARED_FRAMES)]
    sparse_grids = sparse.grids[indexes].astype(np.float32)
    normalized_grids = _normalize(sparse_grids)
    step_count = min(int(np.ceil(sparse.frame_interval / dense.frame_interval)) + 1, 16)
    neighbors = dense.find_nearest(sparse.times[indexes] + shift) + np.arange(-step_count, step_count + 1)[:, None]
    neighbors = neighbors.clip(0, len(dense.times) - 1)
    similarities = [np.vecdot(normalized_grids, _normalize(dense.grids[row])) for row in neighbors]
    dense_grids = dense.grids[neighbors[np.argmax(similarities, axis=0), np.arange(len(indexes))]].astype(np.float32)
    return (sparse_grids, dense_grids) if is_short_sparse else (dense_grids, sparse_grids)


def _match_histogram(grids: Float32Array, reference: Float32Array) -> Float32Array:
    """Return `grids` under the tone curve that gives them the quantiles of `reference`. Encoders differ on HDR."""
    fractions = np.linspace(0, 1, _TONE_CURVE_POINT_COUNT)
    levels, indexes = np.unique(np.quantile(grids, fractions), return_index=True)
    shifts = np.quantile(reference, fractions)[indexes] - levels
    return np.asarray(grids + np.interp(grids, levels, shifts), np.float32)


def _split_motion(grids: Float32Array) -> tuple[Float32Array, Float32Array]:
    """Return the normalized mean of `grids`, and what each grid differs from its least-squares fit of that mean."""
    centered = grids - grids.mean(axis=1, keepdims=True)
    background = centered.mean(axis=0)
    energy = max(float(background @ background), 1.0)
    return background, centered - np.outer(centered @ background / energy, background)


def _normalize(grids: UInt8Array | Float32Array) -> Float32Array:
    """Return `grids` with zero mean and unit length, but shorter if they are flat, so that noise is not amplified."""
    centered = grids - grids.mean(axis=1, keepdims=True, dtype=np.float32)
    lengths = np.maximum(np.linalg.norm(centered, axis=1, keepdims=True), _MIN_CONTRAST * GRID_SIDE)
    return np.asarray(centered / lengths, np.float32)


def _correlate(first: Float32Array, second: Float32Array) -> float:
    return float(first @ second / max(float(np.linalg.norm(first) * np.linalg.norm(second)), 1.0))


def _spread_indexes(count: int, max_count: int) -> IndexArray:
    """Return up to `max_count` evenly spaced indexes below `count`."""
    return np.linspace(0, count - 1, min(count, max_count)).round().astype(np.intp)
