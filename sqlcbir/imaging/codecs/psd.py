"""Decodes the composite image of a Photoshop document (PSD or PSB).

Pillow's class rejects 16-bit and PSB files, treats a saved selection as transparency, and misreads compressed data that
has further channels.
"""

import os
import struct
from typing import IO

import numpy as np
from PIL import Image, ImageChops

from sqlcbir.imaging.codecs.base import LazyImageFile

_HEADER = struct.Struct(">4xH6xHIIHH")
_MODES = {0: "1", 1: "L", 2: "P", 3: "RGB", 4: "CMYK", 7: "L", 8: "L", 9: "LAB"}  # Keyed by color mode.
_RAW_MODES = {1: "1;I", 8: "L", 16: "L;16B"}  # Keyed by bit depth.
_INFO_KEYS = {1039: "icc_profile", 1058: "exif", 1060: "xmp"}  # Keyed by resource ID.
_VERSION_INFO_RESOURCE = 1057  # Its fifth byte is 0 if the composite is only a placeholder.
_UNCOMPRESSED, _PACKBITS = 0, 1


class PsdFile(LazyImageFile):
    """The color channels of the composite, which Photoshop has already blended over white."""

    format = "PSD"

    def _open(self) -> None:
        assert self.fp is not None
        header = _HEADER.unpack(_read_exactly(self.fp, _HEADER.size))
        self._version, self._channel_count, height, width, self._bit_depth, color_mode = header
        if self._version not in (1, 2) or self._bit_depth not in _RAW_MODES or color_mode not in _MODES:
            raise SyntaxError(f"version {self._version}, color mode {color_mode}, {self._bit_depth} bits per sample")
        self._mode, self._size = _MODES[color_mode].replace("P", "RGB"), (width, height)
        color_data = _read_section(self.fp)
        self._color_table = color_data if _MODES[color_mode] == "P" else None
        resources = _parse_resources(_read_section(self.fp))
        if resources.get(_VERSION_INFO_RESOURCE, b"")[4:5] == b"\0":
            raise SyntaxError("it has no composite image; save it with Maximize Compatibility")
        for resource_id in _INFO_KEYS.keys() & resources.keys():
            self.info[_INFO_KEYS[resource_id]] = resources[resource_id]
        self.info["photoshop"] = resources
        layer_section_size = int.from_bytes(_read_exactly(self.fp, 4 * self._version))
        self._data_offset = self.fp.tell() + layer_section_size

    def decode_pixels(self) -> Image.Image:
        """Return the composite at 8 bits per sample."""
        assert self.fp is not None
        self.fp.seek(self._data_offset)
        compression = int.from_bytes(_read_exactly(self.fp, 2))
        band_count = 1 if self._color_table else Image.getmodebands(self.mode)
        if compression == _PACKBITS:
            table = _read_exactly(self.fp, 2 * self._version * self._channel_count * self.height)
            row_sizes = np.frombuffer(table, f">u{2 * self._version}").reshape(self._channel_count, self.height)
            decoder_name, band_sizes = "packbits", row_sizes[:band_count].sum(axis=1).tolist()
        elif compression == _UNCOMPRESSED:
            decoder_name, band_sizes = "raw", [(self.width * self._bit_depth + 7) // 8 * self.height] * band_count
        else:
            raise SyntaxError(f"compression method {compression}")
        band_mode, raw_mode = "1" if self._bit_depth == 1 else "L", _RAW_MODES[self._bit_depth]
        bands = [
            Image.frombytes(band_mode, self.size, _read_exactly(self.fp, size), decoder_name, raw_mode)
            for size in band_sizes
        ]
        if self._color_table:
            bands[0].putpalette(self._color_table, "RGB;L")
            return bands[0].convert("RGB")
        image = Image.merge(self.mode, bands)
        return ImageChops.invert(image) if self.mode == "CMYK" else image


def _read_exactly(file: IO[bytes], byte_count: int) -> bytes:
    """Return the next `byte_count` bytes of `file`. Check its size first, so that a corrupt count allocates nothing."""
    offset = file.tell()
    if offset + byte_count > file.seek(0, os.SEEK_END):
        raise OSError("the file is truncated")
    file.seek(offset)
    return file.read(byte_count)


def _read_section(file: IO[bytes]) -> bytes:
    return _read_exactly(file, int.from_bytes(_read_exactly(file, 4)))


def _parse_resources(section: bytes) -> dict[int, bytes]:
    """Return the payloads of the image resource `section` by ID. Names and payloads are padded to even lengths."""
    resources, offset = {}, 0
    while offset + 12 <= len(section):
        start = offset + 12 + section[offset + 6] // 2 * 2
        size = int.from_bytes(section[start - 4 : start])
        resources[int.from_bytes(section[offset + 4 : offset + 6])] = section[start : start + size]
        offset = start + size + size % 2
    return resources
