"""Lists the boxes of a JPEG XL file."""

from sqlcbir.metadata.inventory.boxes import add_box, iterate_boxes, parse_exif_payload
from sqlcbir.metadata.inventory.items import InventoryBuilder
from sqlcbir.metadata.inventory.xmp_packet import parse_xmp_packet

# The codestream is an item, because it may have more bits, channels, layers or frames than are decoded.
_CODESTREAM_LABEL = "a JPEG XL codestream"


def parse_jxl(builder: InventoryBuilder, content: bytes) -> None:
    if content.startswith(b"\xff\x0a"):
        builder.add_item(_CODESTREAM_LABEL, content)
        return
    parts = []
    for index, box in enumerate(iterate_boxes(builder, content)):
        if box.name in ("jxlc", "jxlp"):
            parts.append(box.data[4:] if box.name == "jxlp" else box.data)
        elif box.name == "Exif":
            parse_exif_payload(builder, box.data)
        elif box.name == "xml ":
            parse_xmp_packet(builder, box.data)
        elif (index, box.name) not in ((0, "JXL "), (1, "ftyp"), (2, "jxll")):
            add_box(builder, box)
    if not parts:
        raise ValueError("There is no complete codestream box.")
    builder.add_item(_CODESTREAM_LABEL, b"".join(parts))
