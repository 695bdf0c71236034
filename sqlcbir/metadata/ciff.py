"""Reads the camera and the time from CIFF, the nested heaps of Canon's CRW, which predates EXIF in RAW files."""

import time

from PIL import ExifTags, Image

from sqlcbir.metadata.inventory.cursor import Content, Cursor
from sqlcbir.metadata.inventory.items import InventoryBuilder

_Tag = ExifTags.Base
_MAKE_AND_MODEL, _CAPTURE_TIME = 0x080A, 0x180E
_HEAP_TYPES = (0x28, 0x30)  # The high byte of the tag of a nested heap.


def convert_ciff_to_exif(builder: InventoryBuilder, content: Content) -> bytes:
    """Return an EXIF block for the CRW file `content`. Raise `ValueError` if it is corrupt."""
    exif, heaps = Image.Exif(), [(Cursor(content, 2, "little").read_integer(4), len(content))]
    while heaps:
        start, end = heaps.pop()
        # A heap ends with the offset of its table.
        table = Cursor(content, start + Cursor(content, max(0, end - 4), "little").read_integer(4), "little")
        for _ in range(table.read_integer(2)):
            builder.charge(100)  # A real file has under 100 entries, and heaps can form a cycle.
            tag, size, offset = table.read_integer(2), table.read_integer(4), start + table.read_integer(4)
            if tag >> 8 in _HEAP_TYPES:
                heaps.append((offset, offset + size))
            elif tag == _MAKE_AND_MODEL:
                names = content[offset : offset + min(size, 256)].decode("ascii", "ignore").split("\0")
                exif.update(zip((_Tag.Make, _Tag.Model), names, strict=False))
            elif tag == _CAPTURE_TIME and (seconds := Cursor(content, offset, "little").read_integer(4)):
                exif[_Tag.DateTimeOriginal] = time.strftime("%Y:%m:%d %H:%M:%S", time.gmtime(seconds))  # Local time.
    return exif.tobytes()
