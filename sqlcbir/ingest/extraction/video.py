"""Samples a video in the worker process, and runs the extractors on its frames."""

import io
from collections.abc import Callable
from typing import BinaryIO

from sqlcbir.filesystem.content import compute_stream_hash
from sqlcbir.imaging.formats import TYPESCRIPT, UnsupportedImageError
from sqlcbir.imaging.video.reader import VideoReader
from sqlcbir.imaging.video.sampling import sample_frames
from sqlcbir.imaging.video.tags import parse_video_tags
from sqlcbir.ingest.extraction.worker import (
    ExtractedFrame,
    ExtractedVideo,
    ExtractionTask,
    finish_extraction,
    start_extraction,
)

# Later frames are finished here, which frees their pixels. A short video does not repay loading the kernels.
_MAX_UNFINISHED_FRAMES = 64
_MODEL_JPEG_QUALITY = 95


def extract_video(file: BinaryIO, task: ExtractionTask, on_progress: Callable[[], None]) -> ExtractedVideo:
    """Return the frames of `file` for `task`, and call `on_progress` as the work advances. Raises `ImageError`."""
    # TypeScript modules share this suffix with camcorders' streams, whose first packets contain NUL bytes.
    if str(task.source).lower().endswith(".mts") and (prefix := file.read(4096)) and b"\0" not in prefix:
        raise UnsupportedImageError(TYPESCRIPT, "The file")
    reader = VideoReader(file, on_progress)
    metadata = parse_video_tags(reader.read_tags(), task.sidecars)
    frame_task = task._replace(kind="new", preprocessors={})
    frames: list[ExtractedFrame] = []
    for seconds, image, (width, height) in sample_frames(reader, task.frame_interval):
        extracted = start_extraction(image, frame_task._replace(original_side=max(width, height)), metadata)
        extracted.attributes = extracted.attributes._replace(width=width, height=height)
        model_jpeg = io.BytesIO()
        if task.preprocessors:
            image.save(model_jpeg, "JPEG", quality=_MODEL_JPEG_QUALITY, subsampling=0)
        if len(frames) >= _MAX_UNFINISHED_FRAMES:
            finish_extraction(extracted)
        frames.append(ExtractedFrame(seconds, extracted, model_jpeg.getvalue()))
    file.seek(0)
    attributes = frames[0].image.attributes._replace(rows={}, hash=compute_stream_hash(file, on_progress))
    return ExtractedVideo(attributes, reader.timeline.duration, frames)
