"""Locates the EXIF, IPTC and XMP blocks in each container format, without reading its pixel data."""

import contextlib
import re
import zlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from PIL import ExifTags

from sqlcbir.metadata.ciff import convert_ciff_to_exif
from sqlcbir.metadata.inventory import gif, heif, jpeg, png, webp
from sqlcbir.metadata.inventory.boxes import Box, iterate_boxes
from sqlcbir.metadata.inventory.cursor import Content, Cursor
from sqlcbir.metadata.inventory.ifd import TiffReader
from sqlcbir.metadata.inventory.items import InventoryBuilder, LimitError
from sqlcbir.metadata.inventory.photoshop import iterate_resources

_Tag = ExifTags.Base
RAW_SIGNATURES = (b"IIRO", b"IIRS", b"MMOR", b"IIU\0")  # Olympus and Panasonic replace TIFF's magic number.
TIFF_BLOCK_TYPES: dict[int, str] = {_Tag.XMLPacket: "xmp", _Tag.IPTCNAA: "iptc", _Tag.ImageResources: "8bim"}
_TIFF_HEADER = re.compile(rb"II\*\0|MM\0\*")
_PANASONIC_PREVIEW_TAG = 0x2E
_IPTC_RESOURCE, _EXIF_RESOURCE, _XMP_RESOURCE, _DIGEST_RESOURCE = 1028, 1058, 1060, 1061
_OTHER_RESOURCE_SIGNATURES = (b"AgHg", b"DCSR", b"MeSa", b"PHUT")  # Of Lightroom and other Adobe programs.
_MAX_DECOMPRESSED_BYTES = 16 << 20
_PNG_KEYWORDS = (b"XML:com.adobe.xmp\0", b"Raw profile type ")
_CANON_UUID = bytes.fromhex("85c0b687820f11e08111f4ce462b6a48")
_BLOCK_TYPES_BY_UUID = {
    b"JpgTiffExif->JP2": "exif",
    bytes.fromhex("0537cdab9d0c4431a72afa561f2a113e"): "exif",
    bytes.fromhex("be7acfcb97a942e89c71999491e3afac"): "xmp",
    bytes.fromhex("33c7a4d2b81d4723a0baf1a3e097ad38"): "iptc",
    bytes.fromhex("2c4c0100850440b9a03e562148d6dfeb"): "8bim",
}


@dataclass
class MetadataBlocks:
    """The unparsed metadata of one file. Each list is in order of precedence."""

    exif: list[Content] = field(default_factory=list)  # Each starts with a TIFF header.
    gps: bytes = b""  # A TIFF structure whose first directory has GPS tags, as in CR3.
    xmp: list[bytes] = field(default_factory=list)
    iptc: list[bytes] = field(default_factory=list)
    iptc_digest: bytes | None = None  # The MD5 of the IPTC block at the time that the XMP was written.
    _builder: InventoryBuilder = field(default_factory=lambda: InventoryBuilder(0))  # Limits the number of resources.

    def add_block(self, block_type: str, data: bytes) -> None:
        """Add `data`, whose `block_type` is one of ImageMagick's profile names. Ignore an unknown type."""
        match block_type if data else "":
            case "exif" | "app1" if header := _TIFF_HEADER.search(data, 0, 64):  # Writers add various prefixes.
                self.exif.append(data[header.start() :])
            case "xmp" | "app1":
                self.xmp.append(data.removeprefix(jpeg.XMP_PREFIX))
            case "iptc" | "8bim" if data.startswith((b"8BIM", *_OTHER_RESOURCE_SIGNATURES)):
                with contextlib.suppress(ValueError, LimitError):
                    for resource_id, _, resource, _ in iterate_resources(
                        self._builder, data, _OTHER_RESOURCE_SIGNATURES
                    ):
                        self.add_resource(resource_id, resource)
            case "iptc":
                self.iptc.append(data)

    def add_resource(self, resource_id: int, data: bytes) -> None:
        """Add a Photoshop image resource."""
        if resource_id == _DIGEST_RESOURCE:
            self.iptc_digest = self.iptc_digest or data
        elif resource_id == _IPTC_RESOURCE:
            self.iptc.append(data)
        elif resource_id in (_EXIF_RESOURCE, _XMP_RESOURCE):
            self.add_block("exif" if resource_id == _EXIF_RESOURCE else "xmp", data)


def find_blocks(content: Content) -> MetadataBlocks:
    """Return the blocks of the file `content`. If it is corrupt, return those that precede the corruption."""
    blocks, prefix = MetadataBlocks(), content[:16]
    for signature, scan_container in _SCANNERS:
        if signature.match(prefix):
            with contextlib.suppress(ValueError, LimitError):
                # The builder only limits the work of the iterators. Its items are discarded.
                scan_container(blocks, InventoryBuilder(0), content)
            break
    return blocks


def decompress_jxl_box(payload: bytes) -> bytes:
    """Return the content of the brob box `payload`, or b"" if it is corrupt or oversized."""
    with contextlib.suppress(Exception):  # Includes ImportError: brotli comes with the extra `jxl`.
        import brotli

        decompressor = brotli.Decompressor()
        data: bytes = decompressor.process(payload[4:], output_buffer_limit=_MAX_DECOMPRESSED_BYTES)
        if decompressor.is_finished():
            return data
    return b""


def _scan_jpeg(blocks: MetadataBlocks, builder: InventoryBuilder, content: Content, start: int = 0) -> None:
    exif_parts: list[list[bytes]] = []
    photoshop_parts: list[bytes] = []
    xmp_parts = defaultdict[bytes, set[bytes]](set)  # By the packet's GUID.
    with contextlib.suppress(ValueError):
        for marker, data, _, _ in jpeg.iterate_segments(builder, content, start):
            if marker == jpeg.SOS:
                break
            if marker == jpeg.APP13 and data.startswith(jpeg.PHOTOSHOP_PREFIX):
                photoshop_parts.append(data.removeprefix(jpeg.PHOTOSHOP_PREFIX))
            elif marker == jpeg.APP1 and data.startswith(b"Exif\0"):
                if not exif_parts or _TIFF_HEADER.match(data, 6):  # A segment without a header is a continuation.
                    exif_parts.append([])
                exif_parts[-1].append(data[6:])
            elif marker == jpeg.APP1 and data.startswith(jpeg.XMP_PREFIX):
                blocks.add_block("xmp", data)
            elif marker == jpeg.APP1 and data.startswith(jpeg.EXTENDED_XMP_PREFIX):
                part = data.removeprefix(jpeg.EXTENDED_XMP_PREFIX)
                xmp_parts[part[:32]].add(part[36:])
    for parts in exif_parts:
        blocks.add_block("exif", b"".join(parts))
    # An extension that the standard packet does not name was left by an editor that replaced the packet.
    standard_packet = blocks.xmp[0] if blocks.xmp else b""
    blocks.xmp += [jpeg.join_extended_xmp(parts) for guid, parts in xmp_parts.items() if guid in standard_packet]
    blocks.add_block("8bim", b"".join(photoshop_parts))


def _scan_png(blocks: MetadataBlocks, builder: InventoryBuilder, content: Content) -> None:
    for name, payload in png.iterate_png_chunks(builder, content):
        if name == b"eXIf":
            blocks.add_block("exif", content[payload])
        elif name in (b"tEXt", b"zTXt", b"iTXt") and (data := content[payload]).startswith(_PNG_KEYWORDS):
            byte_count = _MAX_DECOMPRESSED_BYTES
            with contextlib.suppress(ValueError, zlib.error, LimitError):
                # Each chunk has its own limit, so that an oversized one does not cost those after it.
                keyword, text = png.decode_text_chunk(InventoryBuilder(0), name, data)
                byte_count = len(text)
                _add_png_text(blocks, keyword, text)
            builder.charge(byte_count=byte_count)


def _add_png_text(blocks: MetadataBlocks, keyword: str, text: bytes) -> None:
    if keyword == "XML:com.adobe.xmp":
        blocks.add_block("xmp", text)
    else:
        blocks.add_block(keyword.removeprefix("Raw profile type ").lower(), png.decode_raw_profile(text))


def _scan_webp(blocks: MetadataBlocks, builder: InventoryBuilder, content: Content) -> None:
    for name, payload in webp.iterate_riff_chunks(builder, content, 12):
        if name in (b"EXIF", b"XMP ", b"XMP\0"):
            blocks.add_block("exif" if name == b"EXIF" else "xmp", content[payload])


def _scan_gif(blocks: MetadataBlocks, builder: InventoryBuilder, content: Content) -> None:
    # Searching for these 14-byte headers is much faster than iterating over the sub-blocks of every frame.
    if (start := content.find(b"!\xff\x0bXMP DataXMP", 0)) >= 0:
        blocks.add_block("xmp", content[start + 14 : content.find(b"\x01\xff\xfe\xfd", start)])
    for header, block_type in (b"!\xff\x0bMGK8BIM0000", "8bim"), (b"!\xff\x0bMGKIPTC0000", "iptc"):
        if (start := content.find(header, 0)) >= 0:
            blocks.add_block(block_type, gif.read_sub_blocks(builder, Cursor(content, start + 14)))


def _scan_tiff(blocks: MetadataBlocks, builder: InventoryBuilder, content: Content) -> None:
    blocks.exif.append(content)
    reader = TiffReader(builder, content, RAW_SIGNATURES)
    fields = reader.read_fields(reader.first_offset, {*TIFF_BLOCK_TYPES, _PANASONIC_PREVIEW_TAG})
    for tag, block_type in TIFF_BLOCK_TYPES.items():
        if tag in fields:
            blocks.add_block(block_type, fields[tag].data)
    if _PANASONIC_PREVIEW_TAG in fields:  # Only the preview of an RW2 has all EXIF tags.
        _scan_jpeg(blocks, builder, fields[_PANASONIC_PREVIEW_TAG].data)


def _scan_psd(blocks: MetadataBlocks, builder: InventoryBuilder, content: Content) -> None:
    cursor = Cursor(content, 26)
    cursor.skip(cursor.read_integer(4))  # The color mode data.
    blocks.add_block("8bim", cursor.read_bytes(min(cursor.read_integer(4), cursor.remaining)))


def _scan_raf(blocks: MetadataBlocks, builder: InventoryBuilder, content: Content) -> None:
    _scan_jpeg(blocks, builder, content, Cursor(content, 84).read_integer(4))


def _scan_mrw(blocks: MetadataBlocks, builder: InventoryBuilder, content: Content) -> None:
    cursor = Cursor(content, 8)
    while (name := cursor.read_bytes(4)) != b"\0TTW" and name.startswith(b"\0"):
        builder.charge()
        cursor.skip(cursor.read_integer(4))
    blocks.add_block("exif", cursor.read_bytes(cursor.read_integer(4)))


def _scan_crw(blocks: MetadataBlocks, builder: InventoryBuilder, content: Content) -> None:
    blocks.add_block("exif", convert_ciff_to_exif(builder, content))


def _scan_x3f(blocks: MetadataBlocks, builder: InventoryBuilder, content: Content) -> None:
    if preview := re.search(rb"\xff\xd8\xff\xe1..Exif\0\0", content, re.DOTALL):
        _scan_jpeg(blocks, builder, content, preview.start())


def _scan_boxes(blocks: MetadataBlocks, builder: InventoryBuilder, content: Content) -> None:
    """Scan HEIC, AVIF, CR3, JPEG XL or JPEG 2000."""
    for box in iterate_boxes(builder, content):
        name, uuid = box.name, content[box.data_offset : box.data_offset + 16]
        with contextlib.suppress(ValueError):
            if name == "meta":
                _scan_heif_items(blocks, builder, box, content)
            elif name == "moov":
                _scan_canon_boxes(blocks, builder, box.data)
            elif name == "uuid" and uuid in _BLOCK_TYPES_BY_UUID:
                blocks.add_block(_BLOCK_TYPES_BY_UUID[uuid], box.data[16:])
            elif name in ("Exif", "xml "):
                blocks.add_block("exif" if name == "Exif" else "xmp", box.data)
            elif name == "brob" and uuid.startswith((b"Exif", b"xml ")):
                data = decompress_jxl_box(box.data)
                builder.charge(byte_count=len(data) or _MAX_DECOMPRESSED_BYTES)
                blocks.add_block("exif" if uuid.startswith(b"Exif") else "xmp", data)


def _scan_heif_items(blocks: MetadataBlocks, builder: InventoryBuilder, meta: Box, content: Content) -> None:
    table = heif.HeifItemTable(builder, meta, len(content))
    for item in table.items.values():
        is_metadata = item.item_type == "Exif" or item.content_type == b"application/rdf+xml"
        # A gain map, a depth map and each further photo of a burst have their own metadata.
        if is_metadata and table.primary_id in (item.references["cdsc"] or [table.primary_id]):
            blocks.add_block("exif" if item.item_type == "Exif" else "xmp", heif.read_item_data(builder, content, item))


def _scan_canon_boxes(blocks: MetadataBlocks, builder: InventoryBuilder, movie: bytes) -> None:
    for parent in iterate_boxes(builder, movie):
        if parent.name == "uuid" and parent.data.startswith(_CANON_UUID):
            for box in iterate_boxes(builder, parent.data, 16):
                if box.name in ("CMT1", "CMT2"):  # IFD0 and the EXIF IFD.
                    blocks.add_block("exif", box.data)
                elif box.name == "CMT4":
                    blocks.gps = box.data


_SCANNERS: list[tuple[re.Pattern[bytes], Callable[[MetadataBlocks, InventoryBuilder, Content], None]]] = [
    (re.compile(signature, re.DOTALL), scanner)
    for signature, scanner in (
        (rb"\xff\xd8", _scan_jpeg),
        (rb"\x89PNG", _scan_png),
        (rb"RIFF", _scan_webp),
        (rb"GIF8", _scan_gif),
        (rb"II....HEAPCCDR", _scan_crw),
        (rb"II|MM", _scan_tiff),
        (rb"8BPS", _scan_psd),
        (rb"FUJIFILM", _scan_raf),
        (rb"\0MRM", _scan_mrw),
        (rb"FOVb", _scan_x3f),
        (rb"....(ftyp|JXL |jP  )", _scan_boxes),
    )
]
