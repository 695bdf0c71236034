"""JPEG 2000 decoder."""

import io
import re
from typing import Any

import numpy as np
from PIL import Image, Jpeg2KImagePlugin

# A colour specification box with an ICC profile (method 2 or 3), preceded by its length.
_PROFILE_BOX_PATTERN = re.compile(rb"(....)colr[\x02\x03]..", re.DOTALL)
_HEADER_BYTES = 1 << 20
# A codestream starts with the markers SOC and SIZ. Three bytes for each component follow the count at this offset.
_CODESTREAM_SIGNATURE, _COMPONENT_COUNT_OFFSET = b"\xff\x4f\xff\x51", 40


class Jpeg2000File(Jpeg2KImagePlugin.Jpeg2KImageFile):
    """Pillow's JPEG 2000 class, with the ICC profile in `info`, and without its overflow in highlights."""

    def _open(self) -> None:
        super()._open()
        assert self.fp is not None
        self.fp.seek(0)
        header = self.fp.read(_HEADER_BYTES).partition(b"jp2c")[0]
        if self.codec == "jp2" and (box := _PROFILE_BOX_PATTERN.search(header)):
            self.info["icc_profile"] = header[box.end() : box.start() + int.from_bytes(box[1])]

    def load(self) -> Any:
        """Decode the pixels. In an image with several bands, Pillow rounds the highest deep samples up to 256, or 0."""
        if not self.tile or len(self.getbands()) == 1:
            return super().load()
        assert self.fp is not None
        self.fp.seek(0)
        clipped_content = _declare_8_bits(self.fp.read())
        super().load()
        if clipped_content and not (pixels := np.array(self)).all():
            with Jpeg2KImagePlugin.Jpeg2KImageFile(io.BytesIO(clipped_content)) as clipped:
                pixels[(pixels == 0) & (np.asarray(clipped) > 127)] = 255
            self.im = Image.frombytes(self.mode, self.size, pixels.tobytes()).im
        return Image.Image.load(self)


def _declare_8_bits(content: bytes) -> bytes | None:
    """Return the file `content` with at most 8 bits declared for each component, or None if no component has more.

    OpenJPEG then scales lossy samples, and clips lossless ones around their midpoint. Either way, highlights stay high.
    """
    box_offset = 0 if content.startswith(_CODESTREAM_SIGNATURE) else content.find(b"jp2c")
    start = content.index(_CODESTREAM_SIGNATURE, box_offset) + _COMPONENT_COUNT_OFFSET + 2
    depths = slice(start, start + 3 * int.from_bytes(content[start - 2 : start]), 3)
    # Each byte has a sign flag, and the bit count less one.
    clipped_depths = bytes(depth & 0x80 | min(depth & 0x7F, 7) for depth in content[depths])
    if clipped_depths == content[depths]:
        return None
    clipped_content = bytearray(content)
    clipped_content[depths] = clipped_depths
    return bytes(clipped_content)
