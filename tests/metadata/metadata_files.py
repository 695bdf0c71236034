"""Builds files and sidecars with EXIF, IPTC and XMP."""

import hashlib
import json
import struct
from itertools import accumulate

from PIL import ExifTags, Image

from sqlcbir.metadata.reader import read_photo_metadata
from sqlcbir.metadata.sidecars import read_sidecars
from tests.metadata.containers import build_box, build_resource_segment, build_xmp, insert_jpeg_segments
from tests.support.encoded_images import encode_image

Tag = ExifTags.Base
PLAIN_JPEG = encode_image(Image.new("RGB", (8, 8)), "JPEG")
NAMESPACES = " ".join(
    f'xmlns:{prefix}="{uri}"'
    for prefix, uri in {
        "dc": "http://purl.org/dc/elements/1.1/",
        "xmp": "http://ns.adobe.com/xap/1.0/",
        "exif": "http://ns.adobe.com/exif/1.0/",
        "photoshop": "http://ns.adobe.com/photoshop/1.0/",
        "lr": "http://ns.adobe.com/lightroom/1.0/",
        "core": "http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/",
        "ext": "http://iptc.org/std/Iptc4xmpExt/2008-02-29/",
        "rs": "http://www.metadataworkinggroup.com/schemas/regions/",
        "ms": "http://ns.microsoft.com/photo/1.0/",
        "note": "http://ns.adobe.com/xmp/note/",
    }.items()
)


def build_packet(attributes="", elements=""):
    return build_xmp(f"{NAMESPACES} {attributes}", elements)


def build_bag(name, *items):
    return f"<{name}><rdf:Bag>{''.join(f'<rdf:li>{item}</rdf:li>' for item in items)}</rdf:Bag></{name}>"


def encode_field(value):
    """Return (type, count, data) for bytes (ASCII), a bytearray (UNDEFINED), an int or a list of fractions."""
    if isinstance(value, list):
        return 5, len(value), b"".join(struct.pack("<II", *fraction) for fraction in value)
    if isinstance(value, int):
        return 9, 1, struct.pack("<i", value)
    return 7 if isinstance(value, bytearray) else 2, len(value), bytes(value)


def build_tiff(tags, signature=b"II*\0"):
    """Return a little-endian TIFF structure. A dict among the values of `tags` is a subdirectory."""
    content = bytearray(8)

    def append_directory(fields):
        entries = b""
        for tag, value in sorted(fields.items()):
            field_type, count, data = encode_field(append_directory(value) if isinstance(value, dict) else value)
            entries += struct.pack("<HHI4s", tag, field_type, count, data if len(data) <= 4 else append_data(data))
        return int.from_bytes(append_data(struct.pack("<H", len(fields)) + entries + bytes(4)), "little")

    def append_data(data):
        content.extend(data)
        return struct.pack("<I", len(content) - len(data))

    content[:8] = signature + struct.pack("<I", append_directory(tags))
    return bytes(content)


def build_jpeg(exif=None, xmp=None, iptc=None, is_digest_current=None):
    """`iptc` is a list of (dataset, value). Dataset 0 stands for the character set."""
    segments = []
    if exif:
        segments.append((0xE1, b"Exif\0\0" + build_tiff(exif)))
    if xmp:
        segments.append((0xE1, b"http://ns.adobe.com/xap/1.0/\0" + xmp))
    if iptc:
        block = b"".join(
            struct.pack(">3BH", 0x1C, *((2, dataset) if dataset else (1, 90)), len(value)) + value
            for dataset, value in iptc
        )
        segments.append(build_resource_segment(1028, block))
        if is_digest_current is not None:
            segments.append(build_resource_segment(1061, hashlib.md5(block * is_digest_current).digest()))
    return insert_jpeg_segments(PLAIN_JPEG, segments)


def read_with_sidecars(directory, content, *sidecars):
    """Return the metadata and the sidecar errors. A sidecar is XMP if it is bytes, and otherwise Takeout's fields."""
    paths, errors = [], []
    for index, sidecar in enumerate(sidecars):
        path = directory / f"{index}.{'xmp' if isinstance(sidecar, bytes) else 'json'}"
        path.write_bytes(sidecar if isinstance(sidecar, bytes) else json.dumps(sidecar).encode())
        paths.append(str(path))
    return read_photo_metadata(content, read_sidecars(paths, lambda path, error: errors.append(error))), errors


PRIMARY_TAGS, DETAIL_TAGS = {Tag.Make: b"Acme\0"}, {Tag.ISOSpeedRatings: 200}
GPS_TAGS = {1: b"S\0", 2: [(10, 1), (30, 1), (0, 1)], 3: b"E\0", 4: [(20, 1)]}
ALL_TAGS = PRIMARY_TAGS | {Tag.ExifOffset: DETAIL_TAGS, Tag.GPSInfo: GPS_TAGS}


def build_ciff_heap(records):
    offsets = accumulate(map(len, records.values()), initial=0)
    entries = [struct.pack("<HII", tag, len(data), next(offsets)) for tag, data in records.items()]
    return b"".join([*records.values(), struct.pack("<H", len(records)), *entries, struct.pack("<I", next(offsets))])


CRW_FILE = b"II\x0e\0\0\0HEAPCCDR" + build_ciff_heap(
    {0x2005: b"pixels", 0x300A: build_ciff_heap({0x080A: b"Canon\0D30\0", 0x180E: struct.pack("<I8x", 1245067200)})}
)
CANON_BOXES = bytes.fromhex("85c0b687820f11e08111f4ce462b6a48") + b"".join(
    build_box(name, build_tiff(tags))
    for name, tags in ((b"CMT1", PRIMARY_TAGS), (b"CMT2", DETAIL_TAGS), (b"CMT4", GPS_TAGS))
)
RAW_FILES = {
    "NEF": build_tiff(ALL_TAGS),
    "ORF": build_tiff(ALL_TAGS, b"IIRO"),
    "RW2": build_tiff({0x17: 200, 0x2E: bytearray(build_jpeg(PRIMARY_TAGS | {Tag.GPSInfo: GPS_TAGS}))}, b"IIU\0"),
    "RAF": b"FUJIFILMCCD-RAW ".ljust(84, b"\0") + struct.pack(">I12x", 100) + build_jpeg(ALL_TAGS),
    "CR3": build_box(b"ftyp", b"crx ") + build_box(b"moov", build_box(b"uuid", CANON_BOXES)),
    "MRW": b"\0MRM\0\0\1\0\0PRD\0\0\0\2ab\0TTW" + len(build_tiff(ALL_TAGS)).to_bytes(4) + build_tiff(ALL_TAGS),
    "X3F": b"FOVb" + bytes(99) + build_jpeg(ALL_TAGS),
}
