"""Collects the metadata blocks of a PIL image, for the callers that do not have its file."""

import contextlib

from PIL import ExifTags, Image, TiffImagePlugin, TiffTags

from sqlcbir.metadata.blocks import TIFF_BLOCK_TYPES, MetadataBlocks
from sqlcbir.metadata.exif import EXIF_TAGS
from sqlcbir.metadata.inventory.png import decode_raw_profile


def get_exif(image: Image.Image) -> Image.Exif:
    """Return the EXIF of `image` without decoding its pixels, which Pillow's PNG override would do."""
    return Image.Image.getexif(image)


def find_image_blocks(image: Image.Image) -> MetadataBlocks:
    """Return the blocks that the decoder of `image` has exposed. Call `load_metadata` first."""
    blocks, info = MetadataBlocks(), image.info
    if isinstance(exif := info.get("exif"), bytes):
        blocks.add_block("exif", exif)
    else:
        with contextlib.suppress(Exception):  # Pillow raises many types for corrupt tags.
            blocks.add_block("exif", _serialize_exif(get_exif(image)))
    if isinstance(packet := info.get("xmp"), bytes):
        blocks.add_block("xmp", packet)
    for block_type in "xmp", "iptc", "8bim":
        if isinstance(profile := info.get(f"Raw profile type {block_type}"), str):
            with contextlib.suppress(ValueError):
                blocks.add_block(block_type, decode_raw_profile(profile.encode()))
    with contextlib.suppress(Exception):
        resources = getattr(image, "resources", ()) if image.format == "PSD" else info.get("photoshop", {}).items()
        for resource_id, *_, data in resources:
            blocks.add_resource(resource_id, data)
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        for tag, block_type in TIFF_BLOCK_TYPES.items():
            with contextlib.suppress(Exception):
                blocks.add_block(block_type, _read_tag_bytes(image.tag_v2, tag))
    return blocks


def _serialize_exif(exif: Image.Exif) -> bytes:
    """Return the `EXIF_TAGS` of `exif` as a block. Copying all tags would include a TIFF's strip offsets."""
    selection = Image.Exif()
    for tag in EXIF_TAGS.intersection(exif):
        if tag == ExifTags.IFD.Exif:
            selection[tag] = {key: value for key, value in exif.get_ifd(tag).items() if key in EXIF_TAGS}
        elif tag == ExifTags.IFD.GPSInfo:
            selection[tag] = exif.get_ifd(tag)
        else:
            selection[tag] = exif[tag]
    return selection.tobytes() if selection else b""


def _read_tag_bytes(tags: TiffImagePlugin.ImageFileDirectory_v2, tag: int) -> bytes:
    """Return the bytes of `tag`, or b"" if it is absent. Photoshop declares its IPTC block as an array of LONG."""
    if tag not in tags:
        return b""
    tags.tagtype[tag] = TiffTags.UNDEFINED
    value: bytes | tuple[bytes] = tags[tag]
    return bytes(value[0] if isinstance(value, tuple) else value)
