"""JPEG XL decoder, based on pillow-jxl-plugin. The plugin's image class decodes all pixels before it reports a size."""

import io
import re
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image
from pillow_jxl import Decoder

from sqlcbir.imaging.codecs.base import LazyImageFile
from sqlcbir.imaging.codecs.jpeg import JpegFile
from sqlcbir.imaging.color.bit_depth import scale_to_uint8
from sqlcbir.imaging.orientation import ExifOrientation
from sqlcbir.imaging.pillow_internals import clear_exif_cache
from sqlcbir.metadata.blocks import decompress_jxl_box

# ISO/IEC 18181-1, SizeHeader: the bit widths of a dimension, and the aspect ratios that replace an explicit width.
_DIMENSION_BIT_COUNTS = (9, 13, 18, 30)
_ASPECT_RATIOS = (None, (1, 1), (12, 10), (4, 3), (3, 2), (16, 9), (5, 4), (2, 1))
_EXIF_PATTERN = re.compile(rb"(II\*\0|MM\0\*).*", re.DOTALL)  # Encoders write different prefixes before it.
_METADATA_BOX_TYPES = (b"Exif", b"xml ")


class JxlFile(LazyImageFile):
    """The first frame, upright. `info` has its metadata after `load`."""

    format = "JXL"

    def _open(self) -> None:
        assert self.fp is not None
        self._content = self.fp.read()
        self._mode, self._size = "RGB", _parse_upright_size(_read_codestream_header(self._content))

    def decode_pixels(self) -> Image.Image:
        """Return the upright image, and store its metadata in `info`."""
        is_jpeg, header, data, profile, boxes = Decoder(num_threads=0)(self._content)
        if is_jpeg:  # A losslessly transcoded JPEG is reconstructed as that JPEG.
            jpeg = JpegFile(io.BytesIO(data))
            self.info, image = jpeg.info.copy(), ExifOrientation(jpeg).make_upright(jpeg)
        else:
            payloads = [
                (box.box_type, bytes(box.data)) for box in boxes if box.box_type in (b"brob", *_METADATA_BOX_TYPES)
            ]
            metadata = _decompress_metadata(payloads) | dict(payloads)
            exif = _EXIF_PATTERN.search(metadata.get(b"Exif", b""))
            self.info |= {"icc_profile": bytes(profile), "xmp": metadata.get(b"xml "), "exif": exif and exif[0]}
            image = _build_image(header.mode.replace("F;16", "F"), header.width, header.height, data)
        clear_exif_cache(self)
        with suppress(Exception):  # Corrupt metadata is ignored.
            self.getexif()[ExifTags.Base.Orientation] = 1  # The pixels are already upright.
        return image


def _build_image(mode: str, width: int, height: int, data: bytes) -> Image.Image:
    """Return `data` as an image. The plugin reports mode LA also for 16-bit and float samples."""
    sample_size = len(data) // (2 * width * height)
    if mode != "LA" or sample_size == 1:
        return Image.frombytes(mode, (width, height), data)
    dtype, white_level = ("u2", 65535) if sample_size == 2 else ("f4", 1)
    return Image.fromarray(scale_to_uint8(np.frombuffer(data, dtype).reshape(height, width, 2), (0, white_level)))


def _decompress_metadata(boxes: list[tuple[bytes, bytes]]) -> dict[bytes, bytes]:
    """Return the EXIF and XMP in the brob boxes among `boxes` (type, payload), by type. A corrupt one is empty."""
    compressed = {payload[:4]: payload for box_type, payload in boxes if box_type == b"brob"}
    return {box_type: decompress_jxl_box(compressed[box_type]) for box_type in compressed.keys() & _METADATA_BOX_TYPES}


def _read_codestream_header(content: bytes) -> bytes:
    """Return the 16 bytes after the codestream's signature. `content` is a bare codestream or a container."""
    offset = 0
    while not content.startswith(b"\xff\x0a", offset):
        box_size, box_type = int.from_bytes(content[offset : offset + 4]), content[offset + 4 : offset + 8]
        header_size = 16 if box_size == 1 else 8
        if re.fullmatch(rb"jxl[cp]", box_type):
            offset += header_size + 4 * (box_type == b"jxlp")
            break
        box_size = int.from_bytes(content[offset + 8 : offset + 16]) if box_size == 1 else box_size
        if box_size < header_size:
            raise SyntaxError("it has no codestream")
        offset += box_size
    return content[offset + 2 : offset + 18]


def _parse_upright_size(header: bytes) -> tuple[int, int]:
    """Return (width, height) after orientation, from the SizeHeader and ImageMetadata bits in `header`."""
    bits = int.from_bytes(header, "little")

    def read_bits(bit_count: int) -> int:
        nonlocal bits
        bits, value = divmod(bits, 1 << bit_count)
        return value

    def read_dimension() -> int:
        return 8 * (read_bits(5) + 1) if is_small else read_bits(_DIMENSION_BIT_COUNTS[read_bits(2)]) + 1

    is_small = read_bits(1)
    height = read_dimension()
    aspect_ratio = _ASPECT_RATIOS[read_bits(3)]
    width = height * aspect_ratio[0] // aspect_ratio[1] if aspect_ratio else read_dimension()
    has_orientation = not read_bits(1) and read_bits(1)
    return (height, width) if has_orientation and read_bits(3) >= 4 else (width, height)
