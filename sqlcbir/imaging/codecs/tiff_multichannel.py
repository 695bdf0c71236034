"""Decodes a TIFF that fits no Pillow mode: CMYK or 16-bit gray with alpha, masks, or high-bit-depth color.

Pillow can read the same strips as an 8-bit gray image that is several times as wide. An image file directory (IFD)
that declares this layout is appended in memory, and NumPy separates the channels.
"""

import io
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops
from PIL import TiffImagePlugin as Tiff

from sqlcbir.imaging.codecs.base import LazyImageFile
from sqlcbir.imaging.codecs.tiff import TiffFile, read_first_ifd, read_sample_hints
from sqlcbir.imaging.color.bit_depth import scale_to_uint8
from sqlcbir.imaging.color.levels import find_levels
from sqlcbir.imaging.limits import MAX_PIXELS
from sqlcbir.imaging.pillow_internals import override_pixel_limit

_MODES = {0: "L", 1: "L", 2: "RGB", 5: "CMYK", 8: "LAB"}  # Keyed by PhotometricInterpretation.
_PREMULTIPLIED, _ALPHA = 1, 2
_HORIZONTAL_PREDICTOR = 2  # Each sample is stored as the difference from its left neighbour.
_FLOAT_PREDICTOR = 3  # A row is split into byte planes, most significant first, whose bytes are stored as differences.
# NumPy type codes, keyed by SampleFormat and BitsPerSample.
_SAMPLE_TYPES = {(1, 8): "u1", (1, 16): "u2", (1, 32): "u4", (2, 16): "i2", (2, 32): "i4"}
_SAMPLE_TYPES |= {(3, 16): "f2", (3, 32): "f4", (3, 64): "f8"}
_FULL_16_BIT_RANGE = (0, 65535)
_STRIP_SAMPLES = 4_000_000
_MAX_SAMPLES = 5 * MAX_PIXELS
_DATA_LOCATION_TAGS = (Tiff.STRIPOFFSETS, Tiff.STRIPBYTECOUNTS, Tiff.TILEOFFSETS, Tiff.TILEBYTECOUNTS)
_LAYOUT_TAGS = (Tiff.IMAGEWIDTH, Tiff.IMAGELENGTH, Tiff.COMPRESSION, Tiff.ROWSPERSTRIP, Tiff.TILEWIDTH, Tiff.TILELENGTH)


class MultichannelTiffFile(LazyImageFile):
    """The first page of a TIFF with integer or float samples."""

    format = "TIFF"
    is_rescaled = False  # Whether `decode_pixels` scaled the colors, as opposed to taking their high bytes.

    def _open(self) -> None:
        assert self.fp is not None
        self.tags = tags = read_first_ifd(self.fp)
        self.fp.seek(0)
        self._content = self.fp.read()
        self.channel_count: int = tags.get(Tiff.SAMPLESPERPIXEL, 1)
        self._mode = _MODES.get(tags.get(Tiff.PHOTOMETRIC_INTERPRETATION, 1), "")
        self._size = tags[Tiff.IMAGEWIDTH], tags[Tiff.IMAGELENGTH]
        sample_formats, bit_counts = tags.get(Tiff.SAMPLEFORMAT, [1]), tags[Tiff.BITSPERSAMPLE]
        type_code = _SAMPLE_TYPES.get((sample_formats[0], bit_counts[0]), "")
        is_uniform = len(set(sample_formats)) == len(set(bit_counts)) == 1
        is_supported = self._mode in ("L", "RGB") or (self._mode and type_code in ("u1", "u2"))
        if not (type_code and is_uniform and is_supported and self.channel_count >= Image.getmodebands(self._mode)):
            raise SyntaxError("unknown pixel mode")
        self._dtype = np.dtype(type_code)
        self.bytes_per_pixel = self.channel_count * self._dtype.itemsize
        self.info |= {"exif": self._content, "icc_profile": tags.get(Tiff.ICCPROFILE), "xmp": tags.get(Tiff.XMP)}

    def decode_pixels(self) -> Image.Image:
        """Return the colour channels at 8 bits, composited over white. Masks are ignored."""
        color_count, samples = Image.getmodebands(self.mode), self._read_samples()
        image = Image.frombytes(self.mode, self.size, self._scale_colors(samples[..., :color_count]).tobytes())
        if self.channel_count == color_count:
            return image
        # Pillow treats an undeclared fourth channel of RGB as alpha.
        default_type = _ALPHA if (self.mode, self.channel_count) == ("RGB", 4) else 0
        alpha_type = self.tags.get(Tiff.EXTRASAMPLES, [default_type])[0]
        alpha = Image.fromarray(self._scale_alpha(samples[..., color_count]))
        if alpha_type == _PREMULTIPLIED and self.mode in ("L", "RGB"):
            return ImageChops.add(image, ImageChops.invert(alpha).convert(self.mode))
        if alpha_type == _ALPHA and self.mode != "LAB":
            return Image.composite(image, Image.new("L", self.size, "white").convert(self.mode), alpha)
        return image

    def _scale_colors(self, colors: NDArray[Any]) -> NDArray[np.uint8]:
        """Return the samples `colors` at 8 bits. Gray and RGB may use only a part of the range of their type."""
        hints = read_sample_hints(self.tags)
        if colors.dtype == np.uint8:
            return ~colors if hints.is_inverted else colors
        strips = np.array_split(colors, min(self.height, colors.size // _STRIP_SAMPLES + 1))
        is_16_bit_color = colors.dtype == np.uint16 and self.mode != "L"
        is_full_range = is_16_bit_color and (self.mode != "RGB" or (hints.has_profile and not hints.white_level))
        levels = _FULL_16_BIT_RANGE if is_full_range else find_levels(strips, hints)
        if is_16_bit_color and levels == _FULL_16_BIT_RANGE:
            return np.asarray(colors >> 8, np.uint8)  # Pillow truncates too.
        self.is_rescaled = True
        return np.concatenate([scale_to_uint8(strip, levels) for strip in strips])

    @staticmethod
    def _scale_alpha(alpha: NDArray[Any]) -> NDArray[np.uint8]:
        """Return the samples `alpha` at 8 bits. A maximum of 2**n - 1 is opaque, as in 12-bit data."""
        maximum = int(alpha.max()) if alpha.dtype == np.uint16 else 0
        if maximum >= 255 and (maximum + 1).bit_count() == 1:
            return np.asarray(alpha >> (maximum.bit_length() - 8), np.uint8)
        if alpha.dtype.kind == "u":
            return np.asarray(alpha >> (8 * alpha.itemsize - 8), np.uint8)
        return scale_to_uint8(alpha, (0, find_levels([alpha])[1]))

    def _read_samples(self) -> NDArray[Any]:
        """Return the samples as (height, width, channels). Planar files give at most one extra channel."""
        tags, channel_count = self.tags, self.channel_count
        layout = {tag: [tags[tag]] for tag in _LAYOUT_TAGS if tag in tags}
        layout |= {Tiff.BITSPERSAMPLE: [8], Tiff.PHOTOMETRIC_INTERPRETATION: [1]}
        locations = {tag: tags[tag] for tag in _DATA_LOCATION_TAGS if tag in tags}
        if tags.get(Tiff.PLANAR_CONFIGURATION) == 2:
            planes = [
                {tag: np.reshape(values, (channel_count, -1))[plane].tolist() for tag, values in locations.items()}
                for plane in range(min(channel_count, Image.getmodebands(self.mode) + 1))
            ]
            return np.dstack([self._decode_plane(layout | plane, 1) for plane in planes])
        return self._decode_plane(layout | locations, channel_count)

    def _decode_plane(self, tags: Mapping[int, Sequence[int]], channel_count: int) -> NDArray[Any]:
        """Decode the data that `tags` locate, with `channel_count` interleaved channels, in native byte order."""
        item_size = self._dtype.itemsize
        pixel_size = channel_count * item_size
        tile_width = self.tags.get(Tiff.TILEWIDTH, self.width)
        # The float predictor's byte planes span whole tiles, including the padding of the last one.
        padded_width = -(-self.width // tile_width) * tile_width
        widths = {Tiff.IMAGEWIDTH: [padded_width * pixel_size]}
        if Tiff.TILEWIDTH in tags:
            widths[Tiff.TILEWIDTH] = [tile_width * pixel_size]
        with override_pixel_limit("The image, with all its bytes side by side,", _MAX_SAMPLES * min(item_size, 2)):
            data = np.array(TiffFile(io.BytesIO(_replace_ifd(self._content, {**tags, **widths}))))
        predictor = self.tags.get(Tiff.PREDICTOR) if self.tags.get(Tiff.COMPRESSION, 1) != 1 else None
        is_big_endian = self._content.startswith(b"MM")
        if predictor == _FLOAT_PREDICTOR:
            tile_rows = data.reshape(-1, tile_width * item_size, channel_count)
            np.cumsum(tile_rows, axis=1, dtype=np.uint8, out=tile_rows)
            data, is_big_endian = tile_rows.reshape(len(tile_rows), item_size, -1).swapaxes(1, 2).copy(), True
        words = data.view(f"{'>' if is_big_endian else '<'}u{item_size}").astype(f"u{item_size}", copy=False)
        if predictor == _HORIZONTAL_PREDICTOR:
            tile_rows = words.reshape(-1, tile_width, channel_count)
            np.cumsum(tile_rows, axis=1, dtype=words.dtype, out=tile_rows)
        return words.view(self._dtype).reshape(self.height, padded_width, channel_count)[:, : self.width]


def _replace_ifd(content: bytes, tags: Mapping[int, Sequence[int]]) -> bytes:
    """Return the TIFF `content` with its first IFD replaced by `tags`, all written as 32-bit integers."""
    byte_order = "<" if content.startswith(b"II") else ">"
    ifd_offset = len(content) + len(content) % 2
    entries, value_arrays = struct.pack(f"{byte_order}H", len(tags)), b""
    for tag, values in sorted(tags.items()):
        value_offset = ifd_offset + 2 + 12 * len(tags) + 4 + len(value_arrays)
        entries += struct.pack(
            f"{byte_order}HHII", tag, 4, len(values), values[0] if len(values) == 1 else value_offset
        )
        value_arrays += struct.pack(f"{byte_order}{len(values)}I", *values)
    header = content[:2] + struct.pack(f"{byte_order}HI", 42, ifd_offset)
    return b"".join([header, content[8:], bytes(ifd_offset - len(content)), entries, bytes(4), value_arrays])
