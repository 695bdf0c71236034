"""Lists Photoshop image resources and IPTC datasets."""

from collections.abc import Iterator

from sqlcbir.metadata.inventory.cursor import Cursor
from sqlcbir.metadata.inventory.items import InventoryBuilder
from sqlcbir.metadata.inventory.xmp_packet import parse_xmp_packet

_IPTC, _ICC_PROFILE, _XMP = 1028, 1039, 1060
# Resolution, JPEG quality, two kinds of thumbnail, the writer's version and the IPTC digest.
_ENCODING_RESOURCES = {1005, 1030, 1033, 1036, 1057, 1061}
# The versions of the envelope and application records, and the character set.
_ENCODING_DATASETS = {(1, 0), (2, 0), (1, 90)}
_DATASET_NAMES = {
    5: "ObjectName",
    25: "Keywords",
    55: "DateCreated",
    60: "TimeCreated",
    80: "By-line",
    90: "City",
    105: "Headline",
    116: "CopyrightNotice",
    120: "Caption",
}


def iterate_resources(
    builder: InventoryBuilder, block: bytes, skipped_signatures: tuple[bytes, ...] = ()
) -> Iterator[tuple[int, bytes, bytes, int]]:
    """Yield (id, name, data, end offset) for each image resource in `block`. Raise `ValueError` if it is truncated.

    The iteration ends at a resource whose signature is neither "8BIM" nor one of `skipped_signatures`.
    """
    cursor = Cursor(block)
    while block.startswith((b"8BIM", *skipped_signatures), cursor.position):
        builder.charge()
        signature, resource_id = cursor.read_bytes(4), cursor.read_integer(2)
        name = cursor.read_bytes(cursor.read_integer(1) | 1).rstrip(b"\0")
        data = cursor.read_bytes(cursor.read_integer(4))
        cursor.position += len(data) % 2
        if signature == b"8BIM":
            yield resource_id, name, data, cursor.position


def parse_resources(builder: InventoryBuilder, block: bytes) -> None:
    start = 0
    try:
        for resource_id, name, data, end in iterate_resources(builder, block):
            start = end
            if resource_id == _IPTC:
                parse_iptc(builder, data)
            elif resource_id == _XMP:
                parse_xmp_packet(builder, data)
            elif resource_id == _ICC_PROFILE:
                builder.add_icc_profile(data)
            elif resource_id not in _ENCODING_RESOURCES:
                builder.add_item(f"Photoshop resource {resource_id}", name + b"\0" + data)
    except ValueError:
        builder.add_item("a truncated Photoshop resource", block[start:])
    else:
        builder.add_unless_padding("unparsable Photoshop data", block[start:])


def iterate_datasets(block: bytes) -> Iterator[tuple[int, int, bytes, int]]:
    """Yield (record, dataset, value, end offset) from the IPTC `block`. Raise `ValueError` if it is truncated."""
    cursor = Cursor(block)
    while block.startswith(b"\x1c", cursor.position):
        _, record, dataset = cursor.read_bytes(3)
        size = cursor.read_integer(2)
        value = cursor.read_bytes(cursor.read_integer(min(size - 0x8000, 8)) if size & 0x8000 else size)
        yield record, dataset, value, cursor.position


def parse_iptc(builder: InventoryBuilder, block: bytes) -> None:
    start = 0
    try:
        for record, dataset, data, end in iterate_datasets(block):
            builder.charge()
            start = end
            if data and (record, dataset) not in _ENCODING_DATASETS:
                name = _DATASET_NAMES.get(dataset) if record == 2 else None
                builder.add_item(f"IPTC {name or f'dataset {record}:{dataset}'}", data)
    except ValueError:
        builder.add_item("a truncated IPTC dataset", block[start:])
    else:
        builder.add_unless_padding("unparsable IPTC data", block[start:])
