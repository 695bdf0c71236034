"""Reads the header properties of a file that affect which of two copies is retained."""

import re
from typing import NamedTuple

from PIL import ExifTags, Image, TiffImagePlugin

from sqlcbir.imaging.codecs.jpeg import JpegFile
from sqlcbir.imaging.codecs.tiff_multichannel import MultichannelTiffFile
from sqlcbir.imaging.formats import SIGNATURE_BYTES, detect_format_from_content
from sqlcbir.metadata.reader import Metadata, read_metadata

_Tag = ExifTags.Base
# Tags of a RAW or layered TIFF, of which only a preview or the flattened image is decoded.
_RAW_OR_LAYER_TAGS = {_Tag.SubIFDs, _Tag.DNGVersion, 0x935C}
_LOSSY_TIFF_COMPRESSIONS = ("jpeg", "tiff_jpeg", "webp")


class EncodingInfo(NamedTuple):
    """The format, compression parameters and metadata of an image file."""

    format_name: str  # Such as "JPEG". Empty if the source was not a file.
    is_lossless: bool
    has_palette: bool
    frame_count: int
    has_raw_data: bool  # Whether it has sensor data or layers, of which only a rendering is decoded.
    metadata: Metadata
    quantization_steps: tuple[int, ...] | None  # A JPEG's 64 luma quantization steps, in row-major order.

    @property
    def low_frequency_step(self) -> float:
        """The mean of a JPEG's 3 × 3 lowest-frequency quantization steps. 0 for other formats."""
        return (
            sum(self.quantization_steps[8 * row + column] for row in range(3) for column in range(3)) / 9
            if self.quantization_steps
            else 0.0
        )


def read_encoding_info(image: Image.Image, content: bytes) -> EncodingInfo:
    """Return the encoding of the opened `image`. `content` is its file's bytes, or empty if it has no file."""
    format_name = detect_format_from_content(content[:SIGNATURE_BYTES]) or ""
    return EncodingInfo(
        format_name=format_name,
        is_lossless=_is_lossless(image, format_name, content),
        has_palette=image.mode == "P",
        frame_count=getattr(image, "n_frames", 1) if content else 1,
        has_raw_data=_has_raw_data(image),
        metadata=read_metadata(image),
        quantization_steps=_read_luma_steps(image),
    )


def _is_lossless(image: Image.Image, format_name: str, content: bytes) -> bool:
    if format_name == "WebP":
        chunk = re.search(rb"VP8[ L]", content)
        return chunk is not None and chunk[0] == b"VP8L"
    return format_name in ("PNG", "BMP", "GIF", "Netpbm", "TGA") or (
        format_name == "TIFF" and image.info.get("compression") not in _LOSSY_TIFF_COMPRESSIONS
    )


def _read_luma_steps(image: Image.Image) -> tuple[int, ...] | None:
    if isinstance(image, JpegFile) and image.mode in ("L", "RGB") and image.layer:
        return tuple(image.quantization.get(image.layer[0][3], ())) or None
    return None


def _has_raw_data(image: Image.Image) -> bool:
    if isinstance(image, TiffImagePlugin.TiffImageFile | MultichannelTiffFile):
        tags = image.tags if isinstance(image, MultichannelTiffFile) else image.tag_v2
        return bool(_RAW_OR_LAYER_TAGS & tags.keys()) or tags.get(_Tag.NewSubfileType) == 1
    return image.format in ("RAW", "PSD")
