"""Lists the tags of EXIF and TIFF directories. A tag's value is compared whatever its byte order or offset."""

import contextlib

from PIL import ExifTags

from sqlcbir.metadata.inventory.ifd import Directory, Field, TiffReader
from sqlcbir.metadata.inventory.items import InventoryBuilder, is_srgb_chromaticity
from sqlcbir.metadata.inventory.photoshop import parse_iptc, parse_resources
from sqlcbir.metadata.inventory.xmp_packet import parse_xmp_packet

_Tag = ExifTags.Base
_SUBDIRECTORIES = {0x8769: "EXIF", 0x8825: "GPS", 0xA005: "Interop"}
_TAG_NAMES = {"EXIF": ExifTags.TAGS, "GPS": ExifTags.GPSTAGS, "Interop": {1: "Index"}}
_PADDING, _OFFSET_SCHEMA = 0xEA1C, 0xEA1D
_ENCODING_TAG_NAMES = """
    NewSubfileType SubfileType ImageWidth ImageLength BitsPerSample Compression PhotometricInterpretation FillOrder
    StripOffsets Orientation SamplesPerPixel RowsPerStrip StripByteCounts XResolution YResolution PlanarConfiguration
    T4Options T6Options ResolutionUnit PageNumber Predictor ColorMap TileWidth TileLength TileOffsets TileByteCounts
    ExtraSamples SampleFormat JPEGTables JpegIFOffset JpegIFByteCount YCbCrCoefficients YCbCrSubSampling
    YCbCrPositioning ReferenceBlackWhite ExifVersion ComponentsConfiguration CompressedBitsPerPixel FlashPixVersion
    ColorSpace ExifImageWidth ExifImageHeight
"""
_ENCODING_TAGS: dict[str, set[int]] = {
    "EXIF": {_OFFSET_SCHEMA, *(ExifTags.Base[name] for name in _ENCODING_TAG_NAMES.split())},
    "GPS": {ExifTags.GPS.GPSVersionID},
    "Interop": {2, _Tag.RelatedImageWidth, _Tag.RelatedImageLength},  # Tag 2 is the version.
}
_DATA_TAG_PAIRS = (
    (_Tag.StripOffsets, _Tag.StripByteCounts),
    (_Tag.TileOffsets, _Tag.TileByteCounts),
    (_Tag.JpegIFOffset, _Tag.JpegIFByteCount),
)
_MAX_DEPTH = 3
_KNOWN_NAMES = {*ExifTags.TAGS.values(), *ExifTags.GPSTAGS.values()}
_ANY_TAG = "any tag"


def parse_exif(builder: InventoryBuilder, block: bytes) -> None:
    """Add the tags of IFD0, of the thumbnail's IFD1 and of their subdirectories, and all other bytes of `block`."""
    block = block.removeprefix(b"Exif\0\0")
    try:
        reader = TiffReader(builder, block)
        primary = reader.read_directory(reader.first_offset)
    except ValueError:
        builder.add_unless_padding("unparsable EXIF", block)
        return
    add_directory(builder, reader, primary)
    if primary.next_offset:
        with contextlib.suppress(ValueError):  # Whatever is not read is added below.
            thumbnail = reader.read_directory(primary.next_offset)
            add_directory(builder, reader, thumbnail)
            read_image_data(builder, reader, thumbnail)
    builder.add_unreferenced_bytes("unreferenced bytes in EXIF", block, reader.ranges)


def add_exif_text(builder: InventoryBuilder, label: str, tag_name: str, text: bytes) -> None:
    """Add ImageMagick's `text` rendering of a tag. A `tag_name` that Pillow does not use matches by value alone."""
    builder.add_derived_text(label, tag_name if tag_name in _KNOWN_NAMES else _ANY_TAG, text)


def read_image_data(builder: InventoryBuilder, reader: TiffReader, directory: Directory) -> list[bytes]:
    """Return the strips, tiles or JPEG stream of `directory`. Raise `ValueError` if any is out of bounds."""
    fields = {field.tag: field for field in directory.fields}
    parts: list[bytes] = []
    for offsets_tag, sizes_tag in _DATA_TAG_PAIRS:
        if offsets_tag in fields and sizes_tag in fields:
            builder.charge((len(fields[offsets_tag].data) + len(fields[sizes_tag].data)) // 8)
            offsets, sizes = fields[offsets_tag].get_integers(), fields[sizes_tag].get_integers()
            parts += map(reader.read_range, offsets, sizes, strict=True)
    return parts


def add_directory(
    builder: InventoryBuilder, reader: TiffReader, directory: Directory, group: str = "EXIF", depth: int = 0
) -> None:
    """`group` is the namespace of the tag numbers."""
    for tag, entry in directory.invalid_entries:
        builder.add_item(f"invalid {_get_label(group, tag)}", entry)
    resources = next((field.data for field in directory.fields if field.tag == _Tag.ImageResources), b"")
    for field in directory.fields:
        for text in field.render_texts():
            builder.register_text(_TAG_NAMES[group].get(field.tag, _ANY_TAG), text)
            builder.register_text(_ANY_TAG, text)
        if field.tag in _SUBDIRECTORIES and depth < _MAX_DEPTH and len(field.data) <= 8 and field.get_integers():
            _add_subdirectory(builder, reader, field.get_integers()[0], _SUBDIRECTORIES[field.tag], depth + 1)
        elif field.tag == _Tag.IPTCNAA and group == "EXIF":
            builder.charge(byte_count=len(resources))
            if field.data not in resources:  # ImageMagick writes a truncated second copy.
                parse_iptc(builder, field.data)
        elif not _is_encoding_field(field, group):
            _add_field(builder, field, group)


def _add_subdirectory(builder: InventoryBuilder, reader: TiffReader, offset: int, group: str, depth: int) -> None:
    """A dangling `offset` adds nothing. Bytes that are not read here count as unreferenced."""
    if not offset:
        return
    range_count = len(reader.ranges)
    try:
        directory = reader.read_directory(offset)
    except ValueError:
        return
    # Pillow copies the Interop pointer to a TIFF without its directory, so that it points at arbitrary bytes.
    if group == "Interop" and [field.tag for field in directory.fields[:1]] not in ([1], [2]):
        del reader.ranges[range_count:]
    else:
        add_directory(builder, reader, directory, group, depth)


def _is_encoding_field(field: Field, group: str) -> bool:
    is_long_string = field.dtype.endswith("1") and len(field.data) > 8 and field.tag != _Tag.JPEGTables
    return field.tag in _ENCODING_TAGS[group] and not is_long_string


def _add_field(builder: InventoryBuilder, field: Field, group: str) -> None:
    label, value = _get_label(group, field.tag), field.normalize_value()
    match group, field.tag:
        case "EXIF", _Tag.XMLPacket:
            parse_xmp_packet(builder, field.data)
        case "EXIF", _Tag.ImageResources:
            parse_resources(builder, field.data)
        case "EXIF", _Tag.InterColorProfile:
            builder.add_icc_profile(field.data)
        case "EXIF", _Tag.ImageDescription:
            builder.add_comment(label, value)
        case "EXIF", _Tag.Software | _Tag.ProcessingSoftware:
            builder.add_software_name(label, value)
        case "EXIF", _Tag.DateTime if value:
            builder.add_modification_time(label, value)
        case _ if value and not _is_default(field, group):
            builder.add_item(label, value, key=f"{group} {field.tag}")


def _is_default(field: Field, group: str) -> bool:
    """Return whether `field` states only what a reader assumes in its absence."""
    match group, field.tag:
        case "EXIF", _Tag.WhitePoint | _Tag.PrimaryChromaticities:
            return is_srgb_chromaticity(field.get_numbers()[:9], 0 if field.tag == _Tag.WhitePoint else 2)
        case "EXIF", _Tag.UserComment:
            return not field.data.removeprefix(b"ASCII").removeprefix(b"UNICODE").strip(b"\0 ")
        case "EXIF", _Tag.Rating | _Tag.RatingPercent:
            return not field.data.strip(b"\0")
        case "Interop", 1:
            return field.data.rstrip(b"\0") in (b"R98", b"THM")  # "R03" declares Adobe RGB.
    return field.tag == _PADDING and not field.data[6:].strip(b"\0")


def _get_label(group: str, tag: int) -> str:
    name = _TAG_NAMES[group].get(tag, f"tag {tag}")
    return f"EXIF {name}" if group == "EXIF" or name.startswith(group) else f"EXIF {group} {name}"
