"""JPEG segment parsing, and a decoder class. libjpeg can decode at 1/2, 1/4 or 1/8 scale for less work."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import IO

import numpy as np
from PIL import ExifTags
from PIL.JpegImagePlugin import JpegImageFile

from sqlcbir.imaging.color.cicp import ADOBE_RGB
from sqlcbir.imaging.pillow_internals import SkipResolutionMixin, map_rgb_array

# Each scan is a pass over the full image. Encoders write about ten; thousands take minutes to decode.
MAX_SCANS = 100

_MIN_HUGE_PAGE_PIXELS = 1 << 20
_END_OF_IMAGE, START_OF_SCAN = 0xD9, 0xDA
_SEQUENTIAL_FRAMES = (0xC0, 0xC1, 0xC9)
PROGRESSIVE_FRAMES = (0xC2, 0xCA)
_STANDALONE_MARKERS = (0x00, 0x01, *range(0xD0, 0xDA))
_MARKER_PATTERN = re.compile(rb"\xff([^\0\x01\xd0-\xd8\xff])")


def iter_header_segments(file: IO[bytes]) -> Iterator[tuple[int, int, int]]:
    """Yield (marker, payload start, payload end) for each segment of `file`, through the header of the first scan."""
    file.seek(2)
    previous_byte = b""
    while byte := file.read(1):
        if previous_byte == b"\xff" and byte != b"\xff" and byte[0] not in _STANDALONE_MARKERS:
            length = max(0, int.from_bytes(file.read(2)) - 2)
            end = file.seek(length, os.SEEK_CUR)
            yield byte[0], end - length, end
            if byte[0] == START_OF_SCAN:
                return
        previous_byte = byte


def iter_segments(content: bytes, offset: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield (marker, payload start, payload end, end) for each segment of `content` from `offset` to the end marker.

    Between the payload end and `end` lies a scan's entropy-coded data.
    """
    match = _MARKER_PATTERN.search(content, offset)
    while match and match[1][0] != _END_OF_IMAGE:
        start = match.end()
        payload_end = start + max(2, int.from_bytes(content[start : start + 2]))
        marker, match = match[1][0], _MARKER_PATTERN.search(content, payload_end)
        yield marker, start + 2, payload_end, match.start() if match else len(content)


def strip_trailer(content: bytes) -> bytes | None:
    """Return a single-scan JPEG up to the first marker after its scan data, or None for any other JPEG."""
    headers = list(iter_header_segments(io.BytesIO(content)))
    if not any(marker in _SEQUENTIAL_FRAMES for marker, _, _ in headers):
        return None
    match = _MARKER_PATTERN.search(content, headers[-1][2])
    return content[: match.start()] if match and match[1][0] != START_OF_SCAN else None


def _has_too_many_scans(scan_data: bytes) -> bool:
    """Return True if the file exceeds `MAX_SCANS`. `scan_data` is everything after the header of the first scan."""
    later_scans = (marker for marker, *_ in iter_segments(scan_data, 0) if marker == START_OF_SCAN)
    return len(list(islice(later_scans, MAX_SCANS))) == MAX_SCANS


class JpegFile(SkipResolutionMixin, JpegImageFile):
    """The first image of a JPEG or MPO file.

    `supports_draft` is False for lossless JPEG, which libjpeg cannot decode at a reduced scale.
    `is_single_scan` is True if one scan holds all components, so that the decoder buffers only a few rows.
    """

    def _open(self) -> None:
        super()._open()
        assert self.fp is not None
        length_by_marker = {marker: end - start for marker, start, end in iter_header_segments(self.fp)}
        is_sequential = any(marker in length_by_marker for marker in _SEQUENTIAL_FRAMES)
        self.supports_draft = is_sequential or any(marker in length_by_marker for marker in PROGRESSIVE_FRAMES)
        self.is_single_scan = is_sequential and length_by_marker.get(START_OF_SCAN) == 4 + 2 * self.layers
        if not self.is_single_scan and _has_too_many_scans(self.fp.read()):
            raise ValueError(f"it has more than {MAX_SCANS} scans")
        if "icc_profile" not in self.info and self._is_adobe_rgb():
            self.info["nclx_profile"] = ADOBE_RGB

    def load_prepare(self) -> None:
        if self.mode == "RGB" and self.width * self.height >= _MIN_HUGE_PAGE_PIXELS:
            # NumPy asks Linux for huge pages. With Pillow's memory, page faults take a fifth of the decoding time.
            self.im = map_rgb_array(np.zeros((self.height, self.width), np.uint32), self.width).im
        super().load_prepare()

    def _is_adobe_rgb(self) -> bool:
        """Return True if EXIF has an uncalibrated colour space and the DCF index R03. Cameras embed no profile then."""
        with suppress(Exception):  # Corrupt metadata is ignored.
            if b"R03\0" in self.info["exif"]:
                exif = self.getexif()
                is_srgb = exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.ColorSpace) == 1
                return not is_srgb and exif.get_ifd(ExifTags.IFD.Interop)[ExifTags.Interop.InteropIndex] == "R03"
        return False
