"""Chooses the frames that represent a video."""

import math
from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sqlcbir.errors import ImageError
from sqlcbir.imaging.decode import decode_image, encode_thumbnail
from sqlcbir.imaging.limits import MAX_VIDEO_FRAMES
from sqlcbir.imaging.video.reader import DecodedFrame, Timeline, VideoReader

# A longer gap between key frames is filled, which requires decoding the frames in it.
_MAX_GAP_SECONDS = 4.0
# A short clip is sampled more densely: in this many parts, though none is shorter than a camera's key frame interval.
_SHORT_CLIP_PART_COUNT, _CAMERA_GAP_SECONDS = 4, 1.1
# Above this frame size, decoding is too slow for that, and only the key frames of a short clip are denser.
_MAX_CHEAP_PIXELS = 1280 * 720
# The least spacing of the key frames that are used, as a fraction of the desired gap.
_SPACING_FRACTION = 0.45
# The number of times that are tried if every planned frame is blank, as a short clip that fades in has it.
_FALLBACK_TIME_COUNT = 8

# Frames are compared as a grid of mean colors, with this many cells a side. Differences are in 8-bit levels.
_GRID_SIDE = 48
_BLANK_RANGE = 20
# A frame is kept if more than this fraction of its cells differ from the last kept frame by more than this level.
_DEFAULT_CHANGE = 0.01, 20
_INTERVAL_CHANGE = 0.0, 6

# The default sampling stores at most this much, estimated as a JPEG thumbnail and the fixed size of a frame's rows.
_BYTES_PER_SECOND = 270_000 / 60
_ROW_BYTES = 6000
# The least budget of a video, and the part of any budget that is available at the start. The rest accrues evenly.
_MIN_BUDGET_BYTES, _INITIAL_BYTES = 85_000, 30_000


def sample_frames(reader: VideoReader, interval: float | None = None) -> Iterator[DecodedFrame]:
    """Yield from 1 to `MAX_VIDEO_FRAMES` frames in order, without blank or near-identical ones unless all are blank.

    By default they are key frames, with long gaps filled, within a storage budget. Otherwise they are `interval`
    seconds apart. Raises `ImageError` if no frame can be decoded.
    """
    duration = reader.timeline.duration
    times = plan_times(reader.timeline, interval)
    fallback_times = [duration * index / _FALLBACK_TIME_COUNT for index in range(_FALLBACK_TIME_COUNT)]
    for attempt_times in times, fallback_times:
        frames = _drop_redundant_frames(reader.decode_samples(attempt_times), duration, interval)
        if first_frame := next(frames, None):
            yield first_frame
            yield from frames
            return
    # A video with only blank frames keeps one, so that it is stored and listed.
    if not (first_frame := next(reader.decode_range(), None)):
        raise ImageError("None of its frames can be decoded. The video may be damaged or encrypted.")
    yield first_frame


def plan_times(timeline: Timeline, interval: float | None) -> list[float]:
    """Return at most `MAX_VIDEO_FRAMES` ascending times that cover `timeline`, every `interval` seconds if given."""
    min_spacing = timeline.duration / (MAX_VIDEO_FRAMES - 1)
    if interval is not None:
        step = max(interval, min_spacing)
        return [index * step for index in range(max(1, math.ceil(timeline.duration / step)))]
    # The parts of a divided gap are longer than half of `max_gap`, so no two times are closer than `min_spacing`.
    desired_gap = max(min(timeline.duration / _SHORT_CLIP_PART_COUNT, _MAX_GAP_SECONDS), _CAMERA_GAP_SECONDS)
    is_cheap = timeline.pixel_count <= _MAX_CHEAP_PIXELS
    max_gap = max(desired_gap if is_cheap else _MAX_GAP_SECONDS, 2 * min_spacing)
    anchors, anchor_spacing = [0.0], max(_SPACING_FRACTION * desired_gap, min_spacing)
    for seconds in timeline.key_frame_times:
        if anchors[-1] + anchor_spacing <= seconds < timeline.duration:
            anchors.append(seconds)
    times: list[float] = []
    for start, end in pairwise([*anchors, timeline.duration]):
        # No frame follows the last gap, so its last part is half as long as the others.
        shortening = 0.5 if is_cheap and end == timeline.duration and end - start > max_gap else 0
        part_count = max(1, math.ceil((end - start) / max_gap + shortening))
        times += (start + (end - start) * index / (part_count - shortening) for index in range(part_count))
    return times


def _drop_redundant_frames(
    frames: Iterable[DecodedFrame], duration: float, interval: float | None
) -> Iterator[DecodedFrame]:
    """Yield those of `frames` that are not blank, differ from the last one yielded, and fit the budget."""
    min_fraction, min_level = _DEFAULT_CHANGE if interval is None else _INTERVAL_CHANGE
    budget_rate = (max(_BYTES_PER_SECOND * duration, _MIN_BUDGET_BYTES) - _INITIAL_BYTES) / max(duration, 1)
    last_grid, spent_bytes = None, 0
    for frame in frames:
        grid = np.asarray(frame.image.resize((_GRID_SIDE, _GRID_SIDE), Image.Resampling.BOX), np.int16)
        if _is_blank(grid):
            continue
        if last_grid is not None and (np.abs(grid - last_grid).max(axis=2) > min_level).mean() <= min_fraction:
            continue
        if interval is None:
            frame_bytes = len(encode_thumbnail(decode_image(frame.image))) + _ROW_BYTES
            if spent_bytes and spent_bytes + frame_bytes > _INITIAL_BYTES + budget_rate * frame.seconds:
                continue
            spent_bytes += frame_bytes
        last_grid = grid
        yield frame


def _is_blank(grid: NDArray[np.int16]) -> bool:
    """Return True if `grid` is uniformly black, gray or white. A uniform color is kept, as a color search finds it."""
    return bool(np.ptp(grid) <= _BLANK_RANGE)
