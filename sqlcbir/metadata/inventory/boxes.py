"""Reads the boxes of the ISO base media file format, on which HEIC, AVIF and JPEG XL build."""

from collections.abc import Iterator
from typing import NamedTuple

from sqlcbir.metadata.inventory.cursor import Content, Cursor
from sqlcbir.metadata.inventory.exif import parse_exif
from sqlcbir.metadata.inventory.items import InventoryBuilder

_PREFIX_BYTES = 132


class Box(NamedTuple):
    name: str
    container: Content
    data_offset: int
    end_offset: int

    @property
    def data(self) -> bytes:
        """The payload. It is copied on access, so that skipping a box does not read it."""
        return self.container[self.data_offset : self.end_offset]

    @property
    def prefix(self) -> bytes:
        """The start of the payload. Many items may share one large box, so its fixed fields are read from this."""
        return self.container[self.data_offset : min(self.end_offset, self.data_offset + _PREFIX_BYTES)]


def iterate_boxes(builder: InventoryBuilder, data: Content, start: int = 0) -> Iterator[Box]:
    """Yield the boxes in `data` from `start` on. Add whatever follows the last complete one as an item."""
    cursor = Cursor(data, start)
    while cursor.remaining >= 8:
        builder.charge()
        size, name = cursor.read_integer(4), cursor.read_bytes(4)
        if size == 1 and cursor.remaining >= 8:
            size = cursor.read_integer(8)
        end = start + size if size else len(data)
        if not (cursor.position <= end <= len(data) and name.strip(b"\0")):
            break
        yield Box(name.decode("latin-1"), data, cursor.position, end)
        start = cursor.position = end
    builder.add_unless_padding("data after the last box", data[start:])


def add_box(builder: InventoryBuilder, box: Box) -> None:
    if box.name in ("free", "skip"):
        builder.add_unless_padding(f"box {box.name}", box.data)
    else:
        builder.add_item(f"box {box.name}", box.data)


def parse_exif_payload(builder: InventoryBuilder, payload: bytes) -> None:
    """`payload` starts with the offset of the TIFF header."""
    start = 4 + int.from_bytes(payload[:4])
    parse_exif(builder, payload[4:] if payload[4:start] in (b"", b"Exif\0\0") else payload)
