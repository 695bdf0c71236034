"""Lists the boxes, items and item properties of a HEIC or AVIF file."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

from sqlcbir.metadata.inventory.boxes import Box, add_box, iterate_boxes, parse_exif_payload
from sqlcbir.metadata.inventory.cursor import Content, Cursor
from sqlcbir.metadata.inventory.items import InventoryBuilder
from sqlcbir.metadata.inventory.xmp_packet import parse_xmp_packet

_ENCODING_PROPERTIES = {"ispe", "pixi", "av1C", "hvcC", "irot", "imir", "pasp", "auxC", "clap"}
_ALPHA_TYPES = (b"urn:mpeg:mpegB:cicp:systems:auxiliary:alpha", b"urn:mpeg:hevc:2015:auxid:1")
_MAX_ALIGNMENT_PIXELS = 16  # Encoders pad an image to whole blocks, and crop it back with a `clap` property.


@dataclass
class _HeifItem:
    item_type: str = ""
    content_type: bytes = b""
    extents: list[tuple[int, int]] = field(default_factory=list)  # Start and end offsets in the file.
    properties: list[Box] = field(default_factory=list)
    references: defaultdict[str, list[int]] = field(default_factory=lambda: defaultdict(list))  # Item ids by type.


class HeifItemTable:
    """The item tables in the `meta` box. Any other box in it is added to `builder`."""

    def __init__(self, builder: InventoryBuilder, meta: Box, file_size: int) -> None:
        self._builder = builder
        self.items: defaultdict[int, _HeifItem] = defaultdict(_HeifItem)
        self.properties: list[Box] = []
        boxes: dict[str, Box] = {}
        for box in iterate_boxes(builder, meta.data, 4):
            if box.name in ("hdlr", "dinf", "pitm", "iinf", "iloc", "iref", "iprp", "idat") and box.name not in boxes:
                boxes[box.name] = box
            else:
                add_box(builder, box)
        if missing := {"pitm", "iinf", "iloc", "iprp"} - boxes.keys():
            raise ValueError(f"The meta box lacks {sorted(missing)}.")
        idat = boxes.get("idat", Box("idat", b"", 0, 0))
        self.idat_range = meta.data_offset + idat.data_offset, meta.data_offset + idat.end_offset
        self.primary_id = int.from_bytes(boxes["pitm"].data[4:8])
        self._read_types(boxes["iinf"].data)
        self._read_locations(boxes["iloc"].data, file_size)
        self._read_properties(boxes["iprp"].data)
        if "iref" in boxes:
            self._read_references(boxes["iref"].data)

    def _read_types(self, iinf: bytes) -> None:
        for box in iterate_boxes(self._builder, iinf, 8 if Cursor(iinf).read_integer(1) else 6):
            if box.name != "infe":
                add_box(self._builder, box)
                continue
            cursor = Cursor(box.data)
            item = self.items[cursor.read_integer(4 if cursor.read_bytes(4)[0] > 2 else 2)]
            item.item_type = cursor.read_bytes(6)[2:].decode("latin-1")
            item.content_type = cursor.read_rest().partition(b"\0")[2].rstrip(b"\0")

    def _read_locations(self, iloc: bytes, file_size: int) -> None:
        cursor = Cursor(iloc)
        version = cursor.read_bytes(4)[0]
        offset_size, length_size = divmod(cursor.read_integer(1), 16)
        base_size, index_size = divmod(cursor.read_integer(1), 16)
        id_size = 4 if version > 1 else 2
        for _ in range(cursor.read_integer(id_size)):
            item = self.items[cursor.read_integer(id_size)]
            is_in_idat = version > 0 and cursor.read_integer(2) & 15 == 1
            origin, limit = self.idat_range if is_in_idat else (0, file_size)
            cursor.skip(2)
            origin += cursor.read_integer(base_size)
            extent_count = cursor.read_integer(2)
            self._builder.charge(1 + extent_count)
            for _ in range(extent_count):
                cursor.skip(index_size if version else 0)
                start, length = origin + cursor.read_integer(offset_size), cursor.read_integer(length_size)
                if start + length > limit:
                    raise ValueError(f"An item ends at offset {start + length}, after the limit of {limit}.")
                item.extents.append((start, start + length if length else limit))

    def _read_properties(self, iprp: bytes) -> None:
        for box in iterate_boxes(self._builder, iprp):
            if box.name == "ipco":
                self.properties += iterate_boxes(self._builder, box.data)
            elif box.name == "ipma":
                self._read_associations(box.data)
            else:
                add_box(self._builder, box)

    def _read_associations(self, ipma: bytes) -> None:
        cursor = Cursor(ipma)
        version, flags = cursor.read_integer(1), cursor.read_integer(3)
        index_size, index_mask = (2, 0x7FFF) if flags & 1 else (1, 0x7F)
        for _ in range(cursor.read_integer(4)):
            item, count = self.items[cursor.read_integer(4 if version else 2)], cursor.read_integer(1)
            self._builder.charge(1 + count)
            indices = [cursor.read_integer(index_size) & index_mask for _ in range(count)]
            item.properties += [self.properties[index - 1] for index in indices if 0 < index <= len(self.properties)]

    def _read_references(self, iref: bytes) -> None:
        id_size = 4 if Cursor(iref).read_integer(1) else 2
        for box in iterate_boxes(self._builder, iref, 4):
            cursor = Cursor(box.data)
            item, count = self.items[cursor.read_integer(id_size)], cursor.read_integer(2)
            self._builder.charge(count)
            item.references[box.name] += [cursor.read_integer(id_size) for _ in range(count)]


def parse_heif(builder: InventoryBuilder, content: bytes) -> None:
    table, data_ranges = None, []
    for box in iterate_boxes(builder, content):
        if box.name == "meta" and table is None:
            table = HeifItemTable(builder, box, len(content))
            data_ranges.append(table.idat_range)
        elif box.name == "mdat":
            data_ranges.append((box.data_offset, box.end_offset))
        elif (box.name, box.data_offset) != ("ftyp", 8):
            add_box(builder, box)
    if table is None:
        builder.add_item("image data without a meta box", content)
        return
    _add_items(builder, table, content)
    for box in table.properties:
        if box.name == "colr" and box.data.startswith((b"prof", b"rICC")):
            builder.add_icc_profile(box.data[4:])
        elif box.name not in _ENCODING_PROPERTIES and (box.name, box.data[:4]) != ("colr", b"nclx"):
            add_box(builder, box)
    # Everything outside the data boxes is accounted for above.
    edges = [0, *(edge for data_range in sorted(data_ranges) for edge in data_range), len(content)]
    ranges = list(zip(edges[::2], edges[1::2], strict=True))
    ranges += [extent for item in table.items.values() for extent in item.extents]
    builder.add_unreferenced_bytes("unreferenced bytes", content, ranges)


def read_item_data(builder: InventoryBuilder, content: Content, item: _HeifItem) -> bytes:
    builder.charge(len(item.extents) + 1, sum(max(0, end - start) for start, end in item.extents))
    return b"".join(content[start:end] for start, end in item.extents)


def _add_items(builder: InventoryBuilder, table: HeifItemTable, content: bytes) -> None:
    read_data = partial(read_item_data, builder, content)

    def include_tiles(item_ids: set[int]) -> set[int]:
        grids = [item for item_id, item in table.items.items() if item_id in item_ids and item.item_type == "grid"]
        return item_ids.union(*(grid.references["dimg"] for grid in grids))

    primary = table.items[table.primary_id]
    alpha_ids = [
        item_id
        for item_id, item in table.items.items()
        if table.primary_id in item.references["auxl"] and _get_auxiliary_type(item) in _ALPHA_TYPES
    ]
    decoded_ids = include_tiles({table.primary_id, *alpha_ids[:1]})
    thumbnail_ids = {item_id for item_id, item in table.items.items() if table.primary_id in item.references["thmb"]}
    thumbnail_ids |= {item_id for item_id, item in table.items.items() if thumbnail_ids & {*item.references["auxl"]}}
    ignored_ids = decoded_ids | include_tiles(thumbnail_ids)
    decoded = [item for item_id, item in table.items.items() if item_id in decoded_ids]
    bit_depth = max((_get_bit_depth(box) for item in decoded for box in item.properties), default=8)
    if bit_depth > 8 or _is_cropped(primary):
        label = f"{bit_depth}-bit samples" if bit_depth > 8 else "pixels outside the crop"
        builder.add_item(label, b"".join(map(read_data, decoded)))
    for item_id, item in table.items.items():
        if item_id in ignored_ids:
            continue
        if item.item_type == "Exif":
            parse_exif_payload(builder, read_data(item))
        elif item.content_type == b"application/rdf+xml":
            parse_xmp_packet(builder, read_data(item))
        elif auxiliary_type := _get_auxiliary_type(item):
            builder.add_item(f"auxiliary image {auxiliary_type.rpartition(b':')[2].decode('latin-1')}", read_data(item))
        else:
            builder.add_item(f"HEIF item {item.item_type}", read_data(item))


def _get_auxiliary_type(item: _HeifItem) -> bytes:
    return next((box.prefix[4:].partition(b"\0")[0] for box in item.properties if box.name == "auxC"), b"")


def _get_bit_depth(box: Box) -> int:
    match box.name:
        case "pixi":
            return Cursor(box.prefix, 5).read_integer(1)
        case "av1C":
            flags = Cursor(box.prefix, 2).read_integer(1)
            return (12 if flags & 0x20 else 10) if flags & 0x40 else 8
        case "hvcC":
            return 8 + (Cursor(box.prefix, 17).read_integer(1) & 7)
    return 8


def _is_cropped(item: _HeifItem) -> bool:
    properties = {box.name: box.prefix for box in item.properties}
    if "clap" not in properties:
        return False
    size, crop = Cursor(properties.get("ispe", b""), 4), Cursor(properties["clap"])
    margins = [size.read_integer(4) - crop.read_integer(4) / max(1, crop.read_integer(4)) for _ in "xy"]
    return max(margins) > _MAX_ALIGNMENT_PIXELS
