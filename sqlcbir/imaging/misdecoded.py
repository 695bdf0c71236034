"""Identifies, from its headers, an image that the releases with file formats 1 and 2 may have decoded wrongly."""

import io
import struct
from typing import IO

from PIL import ExifTags

from sqlcbir.imaging.codecs.tiff import read_first_ifd
from sqlcbir.imaging.formats import SIGNATURE_BYTES, detect_format_from_content
from sqlcbir.imaging.pillow_internals import suppress_pillow_warnings

_PNG_SIGNATURE_BYTES = 8
_PNG_COLOR_FLAG = 2
_WHITE_IS_ZERO = 0


def may_be_misdecoded(file: IO[bytes], format_hint: str | None) -> bool:
    """Return True if `file` is a JPEG XL, a PNG with `cICP` or 16-bit gray, or a TIFF with unusual samples.

    `format_hint` is the format that the file's name implies. A corrupt header counts, so that the decoder judges it.
    """
    format_name = detect_format_from_content(file.read(SIGNATURE_BYTES))
    try:
        if format_name == "PNG":
            return _is_affected_png(file)
        if format_name == "TIFF" and format_hint != "RAW":
            return _is_affected_tiff(file)
    except Exception:  # Pillow raises anything from SyntaxError to OverflowError on a corrupt IFD.
        return True
    return format_name == "JPEG XL"


def _is_affected_png(file: IO[bytes]) -> bool:
    file.seek(_PNG_SIGNATURE_BYTES)
    length, chunk_type, bit_depth, color_type = struct.unpack(">I4s8xBB", file.read(18))
    if bit_depth == 16 and not color_type & _PNG_COLOR_FLAG:
        return True
    file.seek(_PNG_SIGNATURE_BYTES + 8)
    while chunk_type not in (b"cICP", b"IDAT"):
        file.seek(length + 4, io.SEEK_CUR)  # The payload and the CRC.
        length, chunk_type = struct.unpack(">I4s", file.read(8))
    return bool(chunk_type == b"cICP")


def _is_affected_tiff(file: IO[bytes]) -> bool:
    with suppress_pillow_warnings():
        tags = read_first_ifd(file)
        bit_depth = max(tags.get(ExifTags.Base.BitsPerSample, (1,)))  # Floats have at least 16 bits.
        return bool(bit_depth > 8 or tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO)
