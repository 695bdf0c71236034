"""Lists everything in an image file besides the pixels that a comparison of two images covers.

It is an allowlist. A parser omits only what it recognises as carrying no information, and all else becomes an item.
"""

import zlib
from collections.abc import Callable

from sqlcbir.metadata.inventory import bmp, gif, heif, jpeg, jxl, png, tiff, webp
from sqlcbir.metadata.inventory.items import Inventory, InventoryBuilder, Item, LimitError

__all__ = ["Inventory", "Item", "build_inventory"]

_PARSERS: dict[str, Callable[[InventoryBuilder, bytes], None]] = {
    "JPEG": jpeg.parse_jpeg,
    "PNG": png.parse_png,
    "WebP": webp.parse_webp,
    "GIF": gif.parse_gif,
    "BMP": bmp.parse_bmp,
    "TIFF": tiff.parse_tiff,
    "AVIF": heif.parse_heif,
    "HEIC": heif.parse_heif,
    "JPEG XL": jxl.parse_jxl,
}


def build_inventory(content: bytes, kind: str) -> Inventory:
    """Return the inventory of the file `content` in the format `kind`, such as "JPEG". Never raises.

    A file that cannot be parsed to its end is itself an item, which only an identical file has too. So is a RAW file.
    """
    builder = InventoryBuilder(len(content))
    if kind not in _PARSERS:
        builder.add_item("RAW data" if kind == "RAW" else "an unrecognised container", content)
        return builder.build()
    try:
        _PARSERS[kind](builder, content)
    except LimitError:
        builder.add_item("more metadata than can be compared", content)
    except ValueError, zlib.error:
        builder.add_item(f"truncated or corrupt {kind} data", content)
        return builder.build(is_damaged=True)
    return builder.build()
