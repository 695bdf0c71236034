"""Lists the segments of a JPEG file, and the bytes between and after them."""

import re
from collections import defaultdict
from collections.abc import Iterator

from sqlcbir.metadata.inventory.cursor import Content, Cursor
from sqlcbir.metadata.inventory.exif import parse_exif
from sqlcbir.metadata.inventory.items import InventoryBuilder
from sqlcbir.metadata.inventory.photoshop import parse_resources
from sqlcbir.metadata.inventory.xmp_packet import parse_xmp_packet

_EOI, SOS, _APP0, APP1, _APP2, APP13, _COM = 0xD9, 0xDA, 0xE0, 0xE1, 0xE2, 0xED, 0xFE
_TABLE_MARKERS = {0xC4, 0xCC, 0xDB, 0xDC, 0xDD}  # DHT, DAC, DQT, DNL and DRI
_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
# Any marker but a restart marker. In entropy-coded data, 0xFF is followed by 0x00.
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_IDENTIFIER = re.compile(rb"[A-Za-z][\w:/.-]{2,30}(?=\0)")
XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"
EXTENDED_XMP_PREFIX = b"http://ns.adobe.com/xmp/extension/\0"
_ICC_PROFILE = b"ICC_PROFILE\0"
PHOTOSHOP_PREFIX = b"Photoshop 3.0\0"
# By APP number: a JPEG thumbnail, Photoshop's quality setting, and Adobe's colour transform flags.
_ENCODING_SEGMENTS = {
    0: rb"JFXX\0\x10\xff\xd8(?>.*?\xff\xda).*\xff\xd9\0*+",
    12: rb"Ducky\0\x01\0\x04\0\0\0.\0\0",
    14: rb"Adobe.{7}",
}


def iterate_segments(
    builder: InventoryBuilder, content: Content, start: int = 0
) -> Iterator[tuple[int, bytes, int, int]]:
    """Yield (marker, payload, start offset, end offset) for the JPEG at `start`, up to and including its end marker.

    Raise `ValueError` if a segment is truncated.
    """
    cursor, marker = Cursor(content, start + 2), 0
    while marker != _EOI and (match := _MARKER.search(content, cursor.position)):
        builder.charge()
        marker, cursor.position = match[0][1], match.end()
        data = b"" if marker == _EOI else cursor.read_bytes(cursor.read_integer(2) - 2)
        yield marker, data, match.start(), cursor.position


def join_extended_xmp(parts: set[bytes]) -> bytes:
    """Return the packet made of `parts`, each of which starts with its offset."""
    return b"".join(part[4:] for part in sorted(parts))


def parse_jpeg(builder: InventoryBuilder, content: bytes) -> None:
    position, previous_marker, has_scan = 2, 0, False
    segments = _SegmentParser(builder)
    try:
        for marker, data, start, end in iterate_segments(builder, content):
            if previous_marker != SOS:
                builder.add_unless_padding("bytes between JPEG segments", content[position:start])
            if marker != _EOI:
                segments.add_segment(marker, data, content)
            position, previous_marker, has_scan = end, marker, has_scan or marker == SOS
    finally:
        segments.add_multipart_blocks()
    if not (previous_marker == _EOI and has_scan):
        raise ValueError("The JPEG has no scan or no end marker.")
    builder.add_unless_padding("data after the end of the image", content[position:])


class _SegmentParser:
    """Collects the blocks that may span several segments, and adds all other segments at once."""

    def __init__(self, builder: InventoryBuilder) -> None:
        self._builder = builder
        self._icc_parts: list[bytes] = []
        self._photoshop_parts: list[bytes] = []
        self._xmp_parts: defaultdict[bytes, set[bytes]] = defaultdict(set)  # By the packet's GUID and length.
        self._has_frame = False

    def add_segment(self, marker: int, data: bytes, content: bytes) -> None:
        builder = self._builder
        if marker in _FRAME_MARKERS and not self._has_frame:
            self._has_frame = True
            bit_depth, *_, component_count = Cursor(data).read_bytes(6)
            if bit_depth > 8:
                builder.add_item(f"{bit_depth}-bit samples", content)
            if component_count > 3:
                builder.add_item("CMYK samples", b"")
        elif marker == _COM:
            builder.add_comment("a JPEG comment", data)
        elif marker == APP1 and data.startswith(b"Exif\0"):
            parse_exif(builder, data[6:])
        elif marker == APP1 and data.startswith(XMP_PREFIX):
            parse_xmp_packet(builder, data.removeprefix(XMP_PREFIX))
        elif marker == APP1 and data.startswith(EXTENDED_XMP_PREFIX) and len(data) > len(EXTENDED_XMP_PREFIX) + 40:
            part = data.removeprefix(EXTENDED_XMP_PREFIX)
            self._xmp_parts[part[:36]].add(part[36:])
        elif marker == _APP2 and data.startswith(_ICC_PROFILE) and len(data) > len(_ICC_PROFILE) + 2:
            self._icc_parts.append(data.removeprefix(_ICC_PROFILE))
        elif marker == APP13 and data.startswith(PHOTOSHOP_PREFIX):
            self._photoshop_parts.append(data.removeprefix(PHOTOSHOP_PREFIX))
        elif _APP0 <= marker < _APP0 + 16:
            add_application_segment(builder, marker - _APP0, data)
        elif marker != SOS and marker not in _TABLE_MARKERS:
            builder.add_item(f"JPEG segment {marker:02X}", data)

    def add_multipart_blocks(self) -> None:
        # A part starts with its sequence number and the part count.
        self._builder.add_icc_profile(b"".join(part[2:] for part in sorted(set(self._icc_parts))))
        parse_resources(self._builder, b"".join(self._photoshop_parts))
        for parts in self._xmp_parts.values():
            parse_xmp_packet(self._builder, join_extended_xmp(parts))


def add_application_segment(builder: InventoryBuilder, app_number: int, data: bytes) -> None:
    """Add the payload of an APPn segment as one item, unless it describes only the encoding."""
    if app_number == 0 and data.startswith(b"JFIF\0") and len(data) >= 14:
        thumbnail_size = 3 * data[12] * data[13]
        builder.add_unless_padding("data after the JFIF header", data[14 + thumbnail_size :])
    elif not re.fullmatch(_ENCODING_SEGMENTS.get(app_number, b""), data, re.DOTALL):
        identifier = _IDENTIFIER.match(data)
        builder.add_unless_padding(f"JPEG segment APP{app_number} {identifier[0].decode() if identifier else ''}", data)
