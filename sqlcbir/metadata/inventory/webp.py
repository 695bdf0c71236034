"""Lists the chunks of a WebP file, and the bytes after them."""

from collections.abc import Iterator

from sqlcbir.metadata.inventory.cursor import Content, Cursor
from sqlcbir.metadata.inventory.exif import parse_exif
from sqlcbir.metadata.inventory.items import InventoryBuilder
from sqlcbir.metadata.inventory.xmp_packet import parse_xmp_packet

_FRAME_HEADER_BYTES = 16


def parse_webp(builder: InventoryBuilder, content: bytes) -> None:
    cursor = Cursor(content, 4, "little")
    _add_chunks(builder, cursor.read_bytes(cursor.read_integer(4))[4:], is_frame=False)
    builder.add_unless_padding("data after the end of the image", cursor.read_rest())


def _add_chunks(builder: InventoryBuilder, body: bytes, is_frame: bool) -> None:
    unseen_roles = {"image", "alpha"}  # A decoder reads only the first chunk in each role.
    is_animated = False
    for name, payload in iterate_riff_chunks(builder, body):
        data = body[payload]
        role = {b"VP8 ": "image", b"VP8L": "image", b"ALPH": "alpha"}.get(name)
        if role in unseen_roles and not is_animated:
            unseen_roles -= {role, "alpha"}
        elif name == b"ANIM" and len(data) == 6 and "image" in unseen_roles:
            is_animated = True
            builder.add_unless_padding("an animation loop count", data[4:])
        elif name == b"ANMF" and is_animated and not is_frame:
            _add_chunks(builder, data[_FRAME_HEADER_BYTES:], is_frame=True)
        elif name == b"EXIF":
            parse_exif(builder, data)
        elif name in (b"XMP ", b"XMP\0"):  # ImageMagick 6 writes the second.
            parse_xmp_packet(builder, data)
        elif name == b"ICCP":
            builder.add_icc_profile(data)
        elif (name, len(data)) != (b"VP8X", 10):
            builder.add_item(f"WebP chunk {name.decode('latin-1')}", data)


def iterate_riff_chunks(builder: InventoryBuilder, body: Content, start: int = 0) -> Iterator[tuple[bytes, slice]]:
    """Yield the name and the payload's range of each chunk from `start` on. Raise `ValueError` for a truncated one."""
    cursor = Cursor(body, start, "little")
    while cursor.remaining > 0:
        builder.charge()
        name, size = cursor.read_bytes(4), cursor.read_integer(4)
        cursor.skip(size)
        yield name, slice(cursor.position - size, cursor.position)
        cursor.position += size % 2
