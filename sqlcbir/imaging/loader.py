"""Opens a path or a stream as a PIL image within the size limits, and converts every failure to an `ImageError`."""

import importlib
import io
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO

from PIL import Image

from sqlcbir.errors import CbirError, ImageError
from sqlcbir.imaging import formats, limits
from sqlcbir.imaging.codecs.jpeg import JpegFile
from sqlcbir.imaging.codecs.recovery import iter_stripped_copies, strip_zero_padding
from sqlcbir.imaging.codecs.tiff import is_raw_tiff
from sqlcbir.imaging.codecs.tiff_multichannel import MultichannelTiffFile
from sqlcbir.imaging.pillow_internals import enforce_strict_decoding, suppress_pillow_warnings

type ImageCallback[T] = Callable[[Image.Image], T]

# The classes are listed because `Image.open` tries every plugin of the host program, and EPS starts Ghostscript.
_DECODER_CLASSES = {
    "JPEG": ("sqlcbir.imaging.codecs.jpeg", "JpegFile"),
    "PNG": ("sqlcbir.imaging.codecs.png", "PngFile"),
    "WebP": ("PIL.WebPImagePlugin", "WebPImageFile"),
    "AVIF": ("sqlcbir.imaging.codecs.avif", "AvifFile"),
    "GIF": ("PIL.GifImagePlugin", "GifImageFile"),
    "BMP": ("PIL.BmpImagePlugin", "BmpImageFile"),
    "TIFF": ("sqlcbir.imaging.codecs.tiff_high_depth", "HighDepthTiffFile"),
    "JPEG 2000": ("sqlcbir.imaging.codecs.jpeg2000", "Jpeg2000File"),
    "Photoshop": ("sqlcbir.imaging.codecs.psd", "PsdFile"),
    "Netpbm": ("sqlcbir.imaging.codecs.netpbm", "NetpbmFile"),
    "TGA": ("sqlcbir.imaging.codecs.tga", "TgaFile"),
    "HEIC": ("pillow_heif", "HeifImageFile"),
    "RAW": ("sqlcbir.imaging.codecs.raw", "RawFile"),
    "JPEG XL": ("sqlcbir.imaging.codecs.jxl", "JxlFile"),
}
_SENSOR_DECODER_CLASS = ("sqlcbir.imaging.codecs.raw", "SensorDataFile")
# Recovery works in memory, so it is not attempted for a larger file.
_MAX_RECOVERY_BYTES = 256 << 20


def read_image_path[T](path: str | os.PathLike[str], callback: ImageCallback[T]) -> T:
    """Open the image file at `path` and return `callback(image)`. Errors quote `path` unchanged."""
    file_name = os.fsdecode(path)
    with _open_regular_file(file_name) as file:
        return read_image_stream(file, callback, file_name, formats.detect_format_from_name(file_name))


def read_image_bytes(path: str | os.PathLike[str]) -> bytes:
    """Return the bytes of the file at `path`. Raise `ImageError` if its format is unsupported or it is too large."""
    file_name = os.fsdecode(path)
    with _open_regular_file(file_name) as file:
        _identify_format(file, file_name, formats.detect_format_from_name(file_name))
        if file.seek(0, os.SEEK_END) > limits.MAX_FILE_BYTES:
            raise ImageError(f"{file_name} is over {limits.MAX_FILE_BYTES >> 30} GiB. Export a smaller one.")
        file.seek(0)
        return file.read()


@contextmanager
def _open_regular_file(file_name: str) -> Iterator[IO[bytes]]:
    try:
        mode = os.stat(file_name).st_mode
        if stat.S_ISDIR(mode):
            raise ImageError(f"{file_name} is a directory. Give one image file.")
        if not stat.S_ISREG(mode):  # Opening a pipe or reading a device may block forever.
            raise ImageError(f"{file_name} is a pipe or a device. Give a regular image file.")
        with open(file_name, "rb") as file:
            yield file
    except FileNotFoundError:
        raise ImageError(f"There is no image file at {file_name or repr(file_name)}.") from None
    except OSError as error:
        raise ImageError(f"{file_name} cannot be read: {error.strerror}.") from error
    except ValueError:
        raise ImageError(f"{file_name[:80]!r} is not a file name. Pass an encoded image as bytes.") from None


def read_image_stream[T](
    file: IO[bytes], callback: ImageCallback[T], label: str = "The image", format_hint: str | None = None
) -> T:
    """Open the image in `file` and return `callback(image)`. If that fails, retry without corrupt metadata.

    `label` names the image in errors. `format_hint` is the format that its file name implies.
    """
    format_name = _identify_format(file, label, format_hint)
    file = strip_zero_padding(file, format_name)
    # Only an opened JPEG shows whether it is single-scan, so `_open_image` applies the lower limit to the others.
    max_pixels = limits.MAX_BASELINE_JPEG_PIXELS if format_name == "JPEG" else limits.MAX_PIXELS

    def read_strictly(stream: IO[bytes], decoder_class: tuple[str, str] = _DECODER_CLASSES[format_name]) -> T:
        with enforce_strict_decoding(label, max_pixels):
            return callback(_open_image(stream, format_name, decoder_class, label))

    try:
        return read_strictly(file)
    except CbirError:
        raise
    except MemoryError as error:
        raise ImageError(f"{label} does not fit in the free memory. Save a smaller copy.") from error
    except Exception as error:  # Decoders raise anything from SyntaxError to ZeroDivisionError on corrupt data.
        if format_name == "RAW":  # A corrupt preview fails only when `callback` loads it.
            with suppress(Exception):
                return read_strictly(file, _SENSOR_DECODER_CLASS)
        elif file.seek(0, os.SEEK_END) <= _MAX_RECOVERY_BYTES:
            file.seek(0)
            for repaired_content in iter_stripped_copies(format_name, file.read()):
                try:
                    return read_strictly(io.BytesIO(repaired_content))
                except CbirError:
                    raise
                except Exception:
                    continue
        raise ImageError(f"{label} {_format_decode_error(format_name, error)}") from error


def _identify_format(file: IO[bytes], label: str, format_hint: str | None) -> str:
    """Return the format of `file`. Raise `ImageError` if it is unknown or has no installed decoder."""
    file.seek(0)
    prefix = file.read(formats.SIGNATURE_BYTES)
    if not prefix:
        raise ImageError(f"{label} is empty.")
    format_name = formats.detect_format_from_content(prefix)
    # Some formats have no signature, and most RAW files parse as a TIFF that contains only a small preview.
    if format_name in (None, "TIFF") and format_hint not in (None, "HEIC", "JPEG XL", *formats.BUILT_IN_FORMATS):
        format_name = format_hint
    with suppress_pillow_warnings():
        format_name = "RAW" if format_name == "TIFF" and is_raw_tiff(file) else format_name
    if format_name is None and formats.is_video_or_audio_name(label):
        raise ImageError(
            f"{label} is a video or a sound recording. Give a still image, such as a frame of it. "
            "To check whether the file is stored, use `sqlcbir lookup --new`."
        )
    if format_name is None:
        known_formats = ", ".join([*formats.BUILT_IN_FORMATS, "HEIC", "RAW"])
        raise ImageError(f"{label} is not in a known image format: expected {known_formats} or JPEG XL.")
    if not formats.is_format_supported(format_name):
        raise formats.UnsupportedImageError(format_name, label)
    return format_name


def _open_image(file: IO[bytes], format_name: str, decoder_class: tuple[str, str], label: str) -> Image.Image:
    module_name, class_name = decoder_class
    file.seek(0)
    try:
        image: Image.Image = getattr(importlib.import_module(module_name), class_name)(file)
    except SyntaxError:
        if format_name != "TIFF":
            raise
        image = MultichannelTiffFile(file)
    is_single_scan = isinstance(image, JpegFile) and image.is_single_scan
    limits.require_within_limits(
        label, *image.size, limits.MAX_BASELINE_JPEG_PIXELS if is_single_scan else limits.MAX_PIXELS
    )
    return image


def _format_decode_error(format_name: str, error: Exception) -> str:
    detail = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    if "truncated" in detail.lower():
        return f"is truncated: its {format_name} data is incomplete. Copy or download it again."
    return f"is damaged, or is a variant of {format_name} that cannot be decoded ({detail[:120]})."
