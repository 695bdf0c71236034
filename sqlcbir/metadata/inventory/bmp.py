"""Lists the bytes of a BMP file that are not its headers, palette, pixels or profile."""

from sqlcbir.metadata.inventory.cursor import Cursor
from sqlcbir.metadata.inventory.items import InventoryBuilder

_FILE_HEADER_BYTES = 14
_CORE_HEADER_BYTES, _INFO_HEADER_BYTES, _V3_HEADER_BYTES, _V5_HEADER_BYTES = 12, 40, 56, 124
_UNCOMPRESSED, _BIT_FIELDS = 0, 3


def parse_bmp(builder: InventoryBuilder, content: bytes) -> None:
    def read_integer(offset: int, byte_count: int = 4) -> int:
        return Cursor(content, offset, "little").read_integer(byte_count)

    pixel_offset, header_size = read_integer(10), read_integer(14)
    if header_size == _CORE_HEADER_BYTES:
        width, height, bit_count = read_integer(18, 2), read_integer(20, 2), read_integer(24, 2)
        compression, color_count, color_size = _UNCOMPRESSED, 0, 3
    else:
        width, height, bit_count = read_integer(18), read_integer(22), read_integer(28, 2)
        compression, color_count, color_size = read_integer(30), read_integer(46), 4
        height = min(height, 2**32 - height)  # A negative height means that the top row comes first.
    header_end = _FILE_HEADER_BYTES + header_size
    if compression == _BIT_FIELDS and header_size == _INFO_HEADER_BYTES:
        header_end += 12
    if bit_count <= 8:
        header_end += color_size * min(color_count or 256, 1 << bit_count)
    is_uncompressed = compression in (_UNCOMPRESSED, _BIT_FIELDS)
    pixel_size = (width * bit_count + 31) // 32 * 4 * height if is_uncompressed else read_integer(34)
    pixels = Cursor(content, pixel_offset).read_bytes(pixel_size)
    ranges = [(0, header_end), (pixel_offset, pixel_offset + pixel_size)]
    has_alpha_mask = compression == _BIT_FIELDS and header_size >= _V3_HEADER_BYTES and any(content[66:70])
    if bit_count == 32 and not has_alpha_mask:
        builder.add_unless_padding("an extra sample that is not alpha", pixels[3::4])
    if header_size == _V5_HEADER_BYTES and content[70:74] == b"DEBM":  # "MBED" declares an embedded profile.
        start = _FILE_HEADER_BYTES + read_integer(126)
        profile = content[start : start + read_integer(130)]
        builder.add_icc_profile(profile)
        ranges.append((start, start + len(profile)))
    builder.add_unreferenced_bytes("unreferenced bytes", content, ranges)
