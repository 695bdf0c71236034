"""Strips the bytes that make a decoder accept a truncated file (padding) or reject a valid one (corrupt metadata)."""

import io
import os
import zlib
from collections.abc import Iterator
from typing import IO

from sqlcbir.imaging.codecs.jpeg import iter_header_segments, strip_trailer

# The length of a trailing run of zeros that counts as padding. No complete file of these formats needs such a run, and
# their decoders would accept it as pixel data.
_MIN_PADDING_BYTES = {
    "JPEG": 64,
    "PNG": 64,
    "GIF": 64,
    "WebP": 4096,
    "AVIF": 4096,
    "HEIC": 4096,
    "JPEG XL": 4096,
    "JPEG 2000": 4096,
}
_RETAINED_ZERO_COUNT = 8
# The JPEG application segments that affect the pixels: marker, payload prefix, minimum payload length.
_REQUIRED_SEGMENTS = (
    (0xE0, b"JFIF", 14),
    (0xE1, b"Exif", 14),
    (0xE2, b"ICC_PROFILE", 15),
    (0xEE, b"Adobe", 12),
)
_PNG_CRITICAL_CHUNKS = frozenset({b"IHDR", b"PLTE", b"IDAT", b"IEND"})


def strip_zero_padding(file: IO[bytes], format_name: str) -> IO[bytes]:
    """Return `file`, or a copy without its trailing zeros. An interrupted download may be zero-filled to full size."""
    if min_padding := _MIN_PADDING_BYTES.get(format_name):
        file.seek(max(0, file.seek(0, os.SEEK_END) - min_padding))
        if not any(file.read(min_padding)):
            file.seek(0)
            return io.BytesIO(file.read().rstrip(b"\0") + bytes(_RETAINED_ZERO_COUNT))
    return file


def iter_stripped_copies(format_name: str, content: bytes) -> Iterator[bytes]:
    """Yield stripped copies of `content` to try after it failed to decode, the most complete copy first."""
    if format_name == "JPEG":
        yield (stripped := _strip_jpeg_metadata(content))
        # Samsung's panoramas have no end marker, and are followed by a video on which the decoder fails.
        if trimmed := strip_trailer(stripped):
            yield trimmed + bytes(8)
    elif format_name == "PNG":
        yield _strip_png_metadata(content, retained_types={b"tRNS", b"cICP", b"eXIf", b"iCCP"})
        if b"iCCP" in content:
            yield _strip_png_metadata(content, retained_types={b"tRNS", b"cICP", b"eXIf"})
    elif format_name in ("AVIF", "HEIC"):
        # A decoder skips an item of unknown type. The rotation is stored outside the EXIF item.
        yield content.replace(b"\0\0Exif", b"\0\0skip", 1)


def _strip_jpeg_metadata(content: bytes) -> bytes:
    """Return `content` without comments, and without application segments other than `_REQUIRED_SEGMENTS`."""
    parts, end = [content[:2]], 2
    for marker, start, end in iter_header_segments(io.BytesIO(content)):
        is_required = any(
            marker == required_marker and content.startswith(prefix, start) and end - start >= min_length
            for required_marker, prefix, min_length in _REQUIRED_SEGMENTS
        )
        if marker < 0xE0 or is_required:
            parts.append(content[start - 4 : end])
    # libjpeg reads a few bytes ahead, so a complete image that lacks only its end marker needs padding.
    return b"".join([*parts, content[end:], bytes(8)])


def _strip_png_metadata(content: bytes, retained_types: set[bytes]) -> bytes:
    """Return `content` with only its critical chunks, and those of `retained_types` whose CRC is valid."""
    parts, start = [content[:8]], 8
    while (chunk_type := content[start + 4 : start + 8]).isalpha():
        end = start + 12 + int.from_bytes(content[start : start + 4])
        chunk = content[start:end]
        if chunk_type in _PNG_CRITICAL_CHUNKS or (
            chunk_type in retained_types and zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
        ):
            parts.append(chunk)
        start = end
    return b"".join(parts)
