"""Lists the extension blocks of a GIF file, and the bytes after its trailer."""

import re

from sqlcbir.metadata.inventory.cursor import Cursor
from sqlcbir.metadata.inventory.items import InventoryBuilder
from sqlcbir.metadata.inventory.photoshop import parse_iptc, parse_resources
from sqlcbir.metadata.inventory.xmp_packet import parse_xmp_packet

_EXTENSION, _IMAGE, _TRAILER = 0x21, 0x2C, 0x3B
_GRAPHIC_CONTROL, _COMMENT, _APPLICATION = 0xF9, 0xFE, 0xFF
# An endless loop, and ImageMagick's note of sRGB's gamma.
_DEFAULT_APPLICATION_DATA = re.compile(rb"NETSCAPE2\.0\x01\0\0|ImageMagickgamma=0\.4545\d*")
XMP_TRAILER_BYTES = 258


def parse_gif(builder: InventoryBuilder, content: bytes) -> None:
    cursor = Cursor(content, 10)
    _skip_color_table(cursor, cursor.read_bytes(3)[0])
    while (introducer := cursor.read_integer(1)) != _TRAILER:
        builder.charge()
        if introducer == _IMAGE:
            _skip_color_table(cursor, cursor.read_bytes(9)[8])
            cursor.skip(1)
            read_sub_blocks(builder, cursor)
        elif introducer == _EXTENSION:
            label, start = cursor.read_integer(1), cursor.position
            data = read_sub_blocks(builder, cursor)
            if label == _APPLICATION and data.startswith(b"XMP DataXMP"):  # XMP is not divided into sub-blocks.
                parse_xmp_packet(builder, content[start + 12 : cursor.position - XMP_TRAILER_BYTES])
            else:
                _add_extension(builder, label, data)
        elif introducer:
            raise ValueError(f"Unknown block type {introducer:#x}.")
    builder.add_unless_padding("data after the end of the image", cursor.read_rest())


def _add_extension(builder: InventoryBuilder, label: int, data: bytes) -> None:
    if label == _COMMENT:
        builder.add_comment("a GIF comment", data)
    elif label != _APPLICATION:
        if (label, len(data)) != (_GRAPHIC_CONTROL, 4):
            builder.add_item(f"GIF extension {label:02X}", data)
    elif data.startswith(b"ICCRGBG1012"):
        builder.add_icc_profile(data[11:])
    elif data.startswith(b"MGK8BIM0000"):
        parse_resources(builder, data[11:])
    elif data.startswith(b"MGKIPTC0000"):
        parse_iptc(builder, data[11:])
    elif not _DEFAULT_APPLICATION_DATA.fullmatch(data):
        builder.add_item(f"GIF extension {data[:8].decode('latin-1')}", data)


def _skip_color_table(cursor: Cursor, flags: int) -> None:
    cursor.skip(6 << (flags & 7) if flags & 0x80 else 0)


def read_sub_blocks(builder: InventoryBuilder, cursor: Cursor) -> bytes:
    data = bytearray()
    while size := cursor.read_integer(1):
        builder.charge()
        data += cursor.read_bytes(size)
    return bytes(data)
