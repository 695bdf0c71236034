"""Netpbm (PBM, PGM and PPM) decoder."""

from typing import Any

import numpy as np
from PIL import Image, PpmImagePlugin

from sqlcbir.imaging.color.bit_depth import scale_to_uint8


class NetpbmFile(PpmImagePlugin.PpmImageFile):
    """Pillow's Netpbm class, whose decoder for an unusual maximum value is a slow Python loop."""

    def load(self) -> Any:
        """Decode the pixels, with NumPy in place of that decoder."""
        if not self.tile or self.tile[0].codec_name != "ppm":
            return super().load()
        tile = self.tile[0]
        assert self.fp is not None
        assert isinstance(tile.args, tuple)
        max_value = tile.args[-1]
        dtype = np.dtype("u1" if max_value < 256 else ">u2")
        self._mode = "RGB" if self.mode == "RGB" else "L"
        byte_count = self.width * self.height * Image.getmodebands(self.mode) * dtype.itemsize
        self.fp.seek(tile.offset)
        if len(data := self.fp.read(byte_count)) < byte_count:
            raise OSError("the file is truncated")
        lookup_table = scale_to_uint8(np.arange(256**dtype.itemsize), (0, max_value))
        self.im = Image.frombytes(self.mode, self.size, lookup_table[np.frombuffer(data, dtype)].tobytes()).im
        self.tile = []
        return Image.Image.load(self)
