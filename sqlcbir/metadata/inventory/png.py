"""Lists the chunks of a PNG file, and the bytes after them."""

import re
import struct
import zlib
from collections.abc import Iterator

from sqlcbir.metadata.inventory.cursor import Content, Cursor
from sqlcbir.metadata.inventory.exif import add_exif_text, parse_exif
from sqlcbir.metadata.inventory.items import InventoryBuilder, is_srgb_chromaticity
from sqlcbir.metadata.inventory.jpeg import add_application_segment
from sqlcbir.metadata.inventory.photoshop import parse_iptc, parse_resources
from sqlcbir.metadata.inventory.xmp_packet import parse_xmp_packet

# The maximum size of each chunk that describes only the encoding. Each may occur once.
_ENCODING_CHUNKS = {
    b"IHDR": 13,
    b"PLTE": 768,
    b"tRNS": 256,
    b"sRGB": 1,
    b"sBIT": 4,
    b"bKGD": 6,
    b"pHYs": 9,
    b"tIME": 7,
    b"orNT": 1,  # ImageMagick's copy of the EXIF orientation.
    b"iDOT": 40,  # Apple's offsets for parallel decoding.
    b"IEND": 0,
}
_SAMPLE_COUNTS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
# ImageMagick records the source file's file-system times, the profile's name and the source's encoding.
_ENCODING_KEYWORD = re.compile(
    r"date:(create|modify|timestamp)|icc:(copyright|description|manufacturer|model)|jpeg:(colorspace|sampling-factor)"
    r"|software",
    re.IGNORECASE,
)
_INFLATE_STEP_BYTES = 1 << 14


def iterate_png_chunks(builder: InventoryBuilder, content: Content) -> Iterator[tuple[bytes, slice]]:
    """Yield the name and the payload's range of each chunk. Raise `ValueError` if `content` ends before IEND."""
    cursor, name = Cursor(content, 8), b""
    while name != b"IEND":
        builder.charge()
        size, name = cursor.read_integer(4), cursor.read_bytes(4)
        cursor.skip(size + 4)
        yield name, slice(cursor.position - size - 4, cursor.position - 4)


def decode_text_chunk(builder: InventoryBuilder, name: bytes, data: bytes) -> tuple[str, bytes]:
    """Return the keyword and the text of a tEXt, zTXt or iTXt chunk. Raise `ValueError` or `zlib.error`."""
    keyword, _, text = data.partition(b"\0")
    if name == b"zTXt":
        text = builder.inflate(text[1:])
    elif name == b"iTXt":
        _language, _translated_keyword, payload = text[2:].split(b"\0", 2)
        text = builder.inflate(payload) if text[0] else payload
    return keyword.decode("latin-1"), text


def decode_raw_profile(text: bytes) -> bytes:
    """Return the payload of ImageMagick's `text`: lines with a name, a size and hex digits. Raise `ValueError`."""
    _name, _size, digits = text.removeprefix(b"\n").split(b"\n", 2)
    return bytes.fromhex(digits.decode("ascii"))


def parse_png(builder: InventoryBuilder, content: bytes) -> None:
    chunks: list[tuple[bytes, bytes]] = []
    for name, payload in iterate_png_chunks(builder, content):
        data, end = content[payload], payload.stop + 4
        if int.from_bytes(content[payload.stop : end]) != zlib.crc32(data, zlib.crc32(name)):
            raise ValueError(f"Chunk {name!r} has a wrong CRC.")
        chunks.append((name, data))
    if chunks[0][0] != b"IHDR":
        raise ValueError("The first chunk is not IHDR.")
    names = {name for name, _ in chunks}
    seen: set[bytes] = set()
    for name, data in chunks:
        if not (name == b"IDAT" or _is_encoding_chunk(name, data, names, name in seen)):
            try:
                _add_chunk(builder, name, data)
            except ValueError, zlib.error:
                builder.add_item(f"unparsable PNG chunk {name.decode('latin-1')}", data)
        seen.add(name)
    _add_image_data(builder, chunks[0][1], b"".join(data for name, data in chunks if name == b"IDAT"))
    builder.add_unless_padding("data after the end of the image", content[end:])


def _is_encoding_chunk(name: bytes, data: bytes, names: set[bytes], is_repeated: bool) -> bool:
    """`names` are those of all the file's chunks."""
    # The pixel comparison applies no gAMA, cHRM or cICP, so they are items unless they state sRGB or are overridden.
    has_profile = b"iCCP" in names or b"sRGB" in names
    match name, len(data):
        case b"gAMA", 4:
            return has_profile or abs(int.from_bytes(data) - 45455) < 100
        case b"cHRM", 32:
            return has_profile or is_srgb_chromaticity(value / 1e5 for value in struct.unpack(">8I", data))
        case b"cICP", 4:
            return data == b"\x01\x0d\x00\x01"
        case (b"acTL", 8) | (b"caNv", 16) | (b"vpAg", 9):  # They end with a loop count or an offset.
            return not any(data[4 if name == b"acTL" else 8 :])
        case (b"fcTL", 26) | (b"fdAT", _):
            return b"acTL" in names
    return not is_repeated and len(data) <= _ENCODING_CHUNKS.get(name, -1)


def _add_chunk(builder: InventoryBuilder, name: bytes, data: bytes) -> None:
    match name:
        case b"eXIf":
            parse_exif(builder, data)
        case b"iCCP":
            builder.add_icc_profile(builder.inflate(data.partition(b"\0")[2][1:]))
        case b"tEXt" | b"zTXt" | b"iTXt":
            _add_text(builder, *decode_text_chunk(builder, name, data))
        case _:
            builder.add_item(f"PNG chunk {name.decode('latin-1')}", data)


def _add_text(builder: InventoryBuilder, keyword: str, text: bytes) -> None:
    label = f"PNG text {keyword}"
    if keyword == "XML:com.adobe.xmp":
        parse_xmp_packet(builder, text)
    elif keyword.startswith("Raw profile type "):
        _add_raw_profile(builder, keyword.removeprefix("Raw profile type "), decode_raw_profile(text))
    elif keyword.lower() in ("comment", "description"):
        builder.add_comment(label, text)
    elif _ENCODING_KEYWORD.fullmatch(keyword):
        builder.add_software_name(label, text)
    elif keyword.startswith("exif:") or keyword == "unknown":  # ImageMagick repeats EXIF tags as text,
        add_exif_text(builder, label, keyword.rpartition(":")[2], text)
    elif ":" in keyword:  # and XMP properties too.
        builder.add_derived_text(label, keyword.rpartition(":")[2], text)
    else:
        builder.add_item(label, text)


def _add_raw_profile(builder: InventoryBuilder, profile_type: str, data: bytes) -> None:
    match profile_type.lower():
        case "exif" | "app1" if data.startswith((b"Exif\0\0", b"II", b"MM")):
            parse_exif(builder, data)
        case "xmp":
            parse_xmp_packet(builder, data)
        case "icc" | "icm":
            builder.add_icc_profile(data)
        case "8bim" | "iptc":
            (parse_resources if data.startswith(b"8BIM") else parse_iptc)(builder, data)
        case name if re.fullmatch(r"app\d\d?", name):
            add_application_segment(builder, int(name[3:]), data)
        case _:
            builder.add_item(f"PNG profile {profile_type}", data)


def _add_image_data(builder: InventoryBuilder, header: bytes, stream: bytes) -> None:
    """Add `stream` if it has more than the 8-bit rows that `header` declares."""
    cursor = Cursor(header)
    width, height = cursor.read_integer(4), cursor.read_integer(4)
    bit_depth, color_type, _, _, is_interlaced = cursor.read_bytes(5)
    row_size = 1 + (width * bit_depth * _SAMPLE_COUNTS.get(color_type, 0) + 7) // 8
    # Interlacing makes under twice as many rows, each with a filter byte and a partial byte.
    max_size = height * row_size + (4 * height + 16 if is_interlaced else 0)
    inflater, position, size = zlib.decompressobj(), 0, 0
    while position < len(stream) and size <= max_size and not inflater.eof:
        size += len(inflater.decompress(stream[position : position + _INFLATE_STEP_BYTES]))
        position += _INFLATE_STEP_BYTES
    if size > max_size:
        builder.add_item("surplus image data", stream)
    elif not inflater.eof or (size < max_size and not is_interlaced):
        raise ValueError("The image data is truncated.")
    else:
        builder.add_unless_padding("surplus image data", inflater.unused_data + stream[position:])
    if bit_depth > 8:
        builder.add_item(f"{bit_depth}-bit samples", header + stream)
