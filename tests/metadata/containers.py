"""Builds segments, chunks and boxes, and inserts them into encoded images."""

import struct

from sqlcbir.imaging.formats import SIGNATURE_BYTES, detect_format_from_content
from sqlcbir.metadata.inventory import build_inventory
from tests.support.encoded_images import build_png_chunk


def read_inventory(content):
    return build_inventory(content, detect_format_from_content(content[:SIGNATURE_BYTES]))


def find_missing_labels(content, other_content, other_captured_at=None):
    items = read_inventory(content).find_missing_items(read_inventory(other_content), other_captured_at)
    return [item.label for item in items]


def insert_jpeg_segments(jpeg, segments):
    """`segments` are pairs of a marker and a payload."""
    encoded = b"".join(struct.pack(">BBH", 0xFF, marker, len(data) + 2) + data for marker, data in segments)
    return jpeg[:2] + encoded + jpeg[2:]


def insert_png_chunk(png, name, data):
    return png[:-12] + build_png_chunk(name, data) + png[-12:]


def append_webp_chunk(webp, name, data):
    body = webp[8:] + name + struct.pack("<I", len(data)) + data + bytes(len(data) % 2)
    return b"RIFF" + struct.pack("<I", len(body)) + body


def append_gif_extension(gif, label, data):
    return gif[:-1] + bytes([0x21, label, len(data)]) + data + b"\0;"


def build_box(name, data):
    return struct.pack(">I", len(data) + 8) + name + data


def build_xmp(attributes="", elements=""):
    return (
        '<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
        f'<rdf:Description rdf:about="" {attributes}>{elements}</rdf:Description></rdf:RDF></x:xmpmeta>'
    ).encode()


def build_xmp_segment(attributes="", elements=""):
    return 0xE1, b"http://ns.adobe.com/xap/1.0/\0" + build_xmp(attributes, elements)


def build_extended_xmp_segments(attributes, part_size=60_000):
    packet = build_xmp(attributes)
    header = b"http://ns.adobe.com/xmp/extension/\0" + b"A" * 32 + struct.pack(">I", len(packet))
    return [
        (0xE1, header + struct.pack(">I", offset) + packet[offset : offset + part_size])
        for offset in range(0, len(packet), part_size)
    ]


def build_resource_segment(resource_id, data):
    resource = b"8BIM" + struct.pack(">HHI", resource_id, 0, len(data)) + data + bytes(len(data) % 2)
    return 0xED, b"Photoshop 3.0\0" + resource


def build_iptc_segment(dataset, data):
    return build_resource_segment(1028, struct.pack(">BBBH", 0x1C, 2, dataset, len(data)) + data)
