"""Decodes an image and runs the extractors. `serve_requests` is the subprocess of `worker_client.py`."""

import faulthandler
import gc
import io
import os
import pickle
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from mmap import mmap
from pkgutil import resolve_name
from typing import IO, Literal, NamedTuple, cast

from sqlcbir.arrays import UInt8Array
from sqlcbir.errors import ImageError
from sqlcbir.extractors.image_input import ImageInput
from sqlcbir.extractors.registry import Extractor
from sqlcbir.filesystem.content import FileFailure, compute_content_hash, make_read_failure, map_content, read_content
from sqlcbir.imaging.decode import ImageSource
from sqlcbir.imaging.formats import UnsupportedImageError
from sqlcbir.imaging.misdecoded import may_be_misdecoded
from sqlcbir.metadata.record import PhotoMetadata
from sqlcbir.metadata.sidecars import Sidecar
from sqlcbir.models.preprocessing import MODEL_PREVIEW_SIDE, ModelInput, Preprocessor
from sqlcbir.store.image_record import ImageAttributes

READY_MESSAGE = b"sqlcbir decoder ready\n"
# Each reset starts a thread, so it is not done for every packet.
_WATCHDOG_RESETS_PER_TIMEOUT = 100


class ExtractionTask(NamedTuple):
    """An image, and the data to compute from it."""

    source: str | bytes | FileFailure  # A file's path, the encoded image, or the reason that it cannot be read.
    extractors: Sequence[Extractor]
    preprocessors: Mapping[str, Preprocessor]  # By the name of the model channel.
    # "new" also computes the features, the size and the date. The others backfill a stored image, and "headers" reads
    # its date without decoding it. "video" is "new" for each sampled frame of the file `source`.
    kind: Literal["new", "original", "thumbnail", "headers", "video"] = "new"
    format_hint: str | None = None  # The format that the file's extension implies.
    byte_count: int = 0  # The size of `source`, which limits the size of a batch.
    original_side: int | None = None  # The stored image's longest side, for a backfill.
    sidecars: Sequence[Sidecar] = ()
    checks_decoding: bool = False  # Whether a "headers" task sets `ExtractedImage.may_be_misdecoded`.
    frame_interval: float | None = None  # In seconds, for a "video" task. None selects the default sampling.


@dataclass
class ExtractedImage:
    """The result of an `ExtractionTask`. It is complete once `finish_extraction` has run."""

    attributes: ImageAttributes
    features: bytes = b""
    model_inputs: dict[str, ModelInput] = field(default_factory=dict)  # By the name of the model channel.
    pending_pixels: UInt8Array | None = None  # The input of the features: (height, width, 3).
    pending_calls: list[tuple[str, object]] = field(default_factory=list)  # Each `Extractor.finish` with its argument.
    metadata_calls: list[tuple[str, object]] = field(default_factory=list)  # The same, where `needs_pixels` is false.
    may_be_misdecoded: bool = False


class ExtractedFrame(NamedTuple):
    """One sampled frame of a video."""

    seconds: float
    image: ExtractedImage
    model_jpeg: bytes  # Replaces `image.model_inputs`, which take ten times the memory. Empty without preprocessors.


class ExtractedVideo(NamedTuple):
    """The result of a "video" task. `attributes` has no rows, and `frames` is not empty."""

    attributes: ImageAttributes
    duration: float
    frames: list[ExtractedFrame]


type ExtractionResult = ExtractedImage | ExtractedVideo | FileFailure


def start_extraction(
    source: ImageSource, task: ExtractionTask, video_metadata: PhotoMetadata | None = None
) -> ExtractedImage:
    """Run the steps of `task` that need no JIT kernel on `source`, which is decoded at most once for all of them."""
    preview_side = MODEL_PREVIEW_SIDE if task.preprocessors else None
    image = ImageInput(
        source,
        task.format_hint,
        task.kind == "thumbnail",
        preview_side,
        task.original_side,
        task.sidecars,
        video_metadata,
    )
    content_hash = compute_content_hash(source) if isinstance(source, bytes) else None
    result = ExtractedImage(ImageAttributes({}, hash=content_hash))
    if task.kind == "new":
        decoded = image.decoded
        result.attributes = ImageAttributes({}, decoded.width, decoded.height, content_hash)
        result.pending_pixels = decoded.pixels
    if task.kind in ("new", "headers"):
        result.attributes = result.attributes._replace(taken_at=image.metadata.taken_at)
    for extractor in task.extractors:
        output = resolve_name(extractor.extract)(image)
        if extractor.finish:
            calls = result.pending_calls if extractor.needs_pixels else result.metadata_calls
            calls.append((extractor.finish, output))
        else:
            result.attributes.rows.update(output)
    result.model_inputs = {name: preprocess(image.decoded.preview) for name, preprocess in task.preprocessors.items()}
    return result


def finish_extraction[Result: ExtractionResult](result: Result, is_subprocess: bool = False) -> Result:
    """Compute the pending features and rows of `result` in place, and return it. A failure is returned unchanged.

    `is_subprocess` leaves the `metadata_calls` to the parent, so that only one process loads the geocoder.
    """
    if isinstance(result, ExtractedVideo):
        for frame in result.frames:
            finish_extraction(frame.image)
    elif isinstance(result, ExtractedImage):
        if result.pending_pixels is not None:
            from sqlcbir.descriptors import extract  # A worker that only decodes starts faster without this import.

            result.features, result.pending_pixels = extract.extract_features(result.pending_pixels), None
        for calls in result.pending_calls, [] if is_subprocess else result.metadata_calls:
            while calls:
                function_name, argument = calls.pop()
                result.attributes.rows.update(resolve_name(function_name)(argument))
    return result


def _read_headers(content: bytes | mmap, task: ExtractionTask) -> ExtractedImage:
    result = start_extraction(cast(bytes, content), task)  # A mapping is neither decoded nor hashed.
    if task.checks_decoding:
        file = io.BytesIO(content) if isinstance(content, bytes) else cast(IO[bytes], content)
        result.may_be_misdecoded = may_be_misdecoded(file, task.format_hint)
    return result


def _read_video(path: str, task: ExtractionTask, timeout_seconds: float) -> ExtractedVideo | FileFailure:
    """Sample the video at `path`. That may take any time, so `timeout_seconds` limits the time without progress."""
    from sqlcbir.ingest.extraction.video import extract_video  # Needs the extra `video`.

    last_reset_time = time.monotonic()

    def reset_watchdog() -> None:
        nonlocal last_reset_time
        if time.monotonic() - last_reset_time > timeout_seconds / _WATCHDOG_RESETS_PER_TIMEOUT:
            faulthandler.dump_traceback_later(timeout_seconds, exit=True)
            last_reset_time = time.monotonic()

    try:
        with open(path, "rb") as file:
            return extract_video(file, task, reset_watchdog)
    except OSError as error:
        return make_read_failure(error)


def _run_task(task: ExtractionTask, timeout_seconds: float) -> ExtractionResult:
    if task.kind == "headers":
        mapped = map_content(task.source) if isinstance(task.source, str) else task.source
        return mapped if isinstance(mapped, FileFailure) else _read_headers(mapped, task)
    try:
        if task.kind == "video":
            return _read_video(cast(str, task.source), task, timeout_seconds)
        content = read_content(task.source) if isinstance(task.source, str) else task.source
        return content if isinstance(content, FileFailure) else start_extraction(content, task)
    except UnsupportedImageError as error:
        return FileFailure("unsupported", str(error), error.format_name)
    except ImageError as error:
        return FileFailure("refused", str(error))


def serve_requests() -> None:
    """Respond to each pickled request on stdin, until the parent closes the pipe or dies."""
    responses = os.fdopen(os.dup(1), "wb")
    # C libraries print warnings about corrupt files, which would corrupt the responses and clutter the terminal.
    devnull = os.open(os.devnull, os.O_WRONLY)
    os.dup2(devnull, 1)
    os.dup2(devnull, 2)
    gc.freeze()  # Exclude the imported modules from future garbage collections.
    responses.write(READY_MESSAGE)
    responses.flush()
    requests = os.fdopen(0, "rb")
    while requests.peek():
        tasks, extracts_features, timeout_seconds = pickle.load(requests)
        # This watchdog needs neither the GIL nor the parent, so it also ends a hang in C code after the parent was
        # killed.
        faulthandler.dump_traceback_later(timeout_seconds, exit=True)
        results = [_run_task(task, timeout_seconds) for task in tasks]
        faulthandler.cancel_dump_traceback_later()
        if extracts_features:
            results = [finish_extraction(result, is_subprocess=True) for result in results]
        pickle.dump(results, responses, protocol=5)
        responses.flush()
