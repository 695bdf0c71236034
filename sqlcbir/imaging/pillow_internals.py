"""All uses of undocumented parts of Pillow and of `warnings`. `test_pillow_internals.py` fails if a part changes.

Pillow's pixel limit, its tolerance of truncated files and Python's warning filters are process-wide. Changing them
through the documented API, even briefly, would affect the host program's other threads.
"""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Protocol, cast

from PIL import Image, ImageFile

from sqlcbir.arrays import UInt32Array
from sqlcbir.imaging.limits import MAX_PIXELS, require_within_limits


@contextmanager
def enforce_strict_decoding(label: str, max_pixels: int) -> Iterator[None]:
    """On this thread only, suppress Pillow's warnings, reject truncated files and limit images to `max_pixels`.

    `label` names the image in errors.
    """
    with suppress_pillow_warnings(), _reject_truncated_files(), override_pixel_limit(label, max_pixels):
        yield


# The label and the pixel limit of the image that this thread is decoding for sqlcbir.
_pixel_limit: ContextVar[tuple[str, int] | None] = ContextVar("pixel_limit", default=None)
_original_size_check = Image._decompression_bomb_check


@contextmanager
def override_pixel_limit(label: str, max_pixels: int) -> Iterator[None]:
    """On this thread only, replace `MAX_IMAGE_PIXELS` by `max_pixels`. `label` names the image in errors."""
    token = _pixel_limit.set((label, max_pixels))
    try:
        yield
    finally:
        _pixel_limit.reset(token)


def _check_size(size: tuple[int, int], **options: bool) -> None:
    if pixel_limit := _pixel_limit.get():
        label, max_pixels = pixel_limit
        require_within_limits(label, *size, max_pixels)
    else:
        _original_size_check(size, **options)


# All of Pillow's parsers check sizes through this function.
Image._decompression_bomb_check = _check_size


class _AvifDecoder(Protocol):
    def get_frame(self, frame_index: int, *limit: int) -> object: ...


def limit_avif_decoder(image: Image.Image) -> None:
    """Make the decoder of the opened AVIF `image` enforce `MAX_PIXELS`."""
    vars(image)["_decoder"] = _PixelLimitedDecoder(vars(image)["_decoder"])


class _PixelLimitedDecoder:
    """A decoder proxy. Since 13.1, Pillow passes a limit derived from the host program's `MAX_IMAGE_PIXELS`."""

    def __init__(self, decoder: _AvifDecoder) -> None:
        self._decoder = decoder

    def get_frame(self, frame_index: int, *limit: int) -> object:
        return self._decoder.get_frame(frame_index, *[MAX_PIXELS] * len(limit))


class SkipResolutionMixin:
    """A JPEG mixin that skips the EXIF resolution, which is unused. Pillow rejects the file if it is corrupt."""

    def _read_dpi_from_exif(self) -> None:
        pass


def clear_exif_cache(image: Image.Image) -> None:
    """Clear the cached EXIF data of `image`. Pillow may have cached an empty result before it was decoded."""
    image._exif = None


def map_rgb_array(pixels: UInt32Array, width: int) -> Image.Image:
    """Return a writable RGB image on the memory of the first `width` columns of the contiguous array `pixels`.

    `Image.frombuffer` shares memory only in the mode RGBX, and copies it before a write.
    """
    core = vars(Image)["core"].map_buffer(pixels, (width, len(pixels)), "raw", 0, ("RGB", pixels.strides[0], 1))
    return Image.Image()._new(core)


class _PerThreadTruncationFlag:
    """Replaces a true `LOAD_TRUNCATED_IMAGES`. It is false on the threads in `thread_ids`, and true on others."""

    def __init__(self) -> None:
        self.thread_ids: list[int] = []
        self.lock = threading.Lock()

    def __bool__(self) -> bool:
        return threading.get_ident() not in self.thread_ids


_truncation_flag = _PerThreadTruncationFlag()


@contextmanager
def _reject_truncated_files() -> Iterator[None]:
    """On this thread only, make Pillow ignore the host program's `LOAD_TRUNCATED_IMAGES`."""
    settings = vars(ImageFile)
    with _truncation_flag.lock:
        if settings["LOAD_TRUNCATED_IMAGES"]:
            settings["LOAD_TRUNCATED_IMAGES"] = _truncation_flag
        _truncation_flag.thread_ids.append(threading.get_ident())
    try:
        yield
    finally:
        with _truncation_flag.lock:
            _truncation_flag.thread_ids.remove(threading.get_ident())
            if not _truncation_flag.thread_ids and settings["LOAD_TRUNCATED_IMAGES"] is _truncation_flag:
                settings["LOAD_TRUNCATED_IMAGES"] = True


class _ModulePattern(threading.local):
    """Replaces the module regex of a warning filter. It matches nothing, except on a thread that sets `match`."""

    match: Callable[[str], bool] = frozenset[str]().__contains__


_module_pattern = _ModulePattern()
_WARNING_FILTER = ("ignore", None, Warning, _module_pattern, 0)


@contextmanager
def suppress_pillow_warnings() -> Iterator[None]:
    """Suppress Pillow's warnings on this thread. `catch_warnings` would corrupt the filters if threads overlap."""
    filters = cast(list[object], warnings.filters)
    _module_pattern.match = lambda module: module.startswith(("PIL.", "pillow_heif"))
    filters.insert(0, _WARNING_FILTER)
    try:
        yield
    finally:
        del _module_pattern.match
        with suppress(ValueError):  # The host may have reset its filters meanwhile.
            filters.remove(_WARNING_FILTER)
