"""Lists the properties of an XMP packet by namespace, independently of how the RDF is serialised."""

from xml.etree import ElementTree

from sqlcbir.metadata.inventory.items import InventoryBuilder
from sqlcbir.metadata.xmp import RDF, PacketBuilder, strip_namespace

type _Value = str | list[tuple[str, _Value]]

_XMP = "{http://ns.adobe.com/xap/1.0/}"
_TIFF = "{http://ns.adobe.com/tiff/1.0/}"
_EXIF = "{http://ns.adobe.com/exif/1.0/}"
_PHOTOSHOP = "{http://ns.adobe.com/photoshop/1.0/}"
_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"
_ENCODING_PROPERTIES = {
    namespace + name
    for namespace, names in {
        _XMP: "Thumbnails",
        _TIFF: "ImageWidth ImageLength BitsPerSample Compression PhotometricInterpretation SamplesPerPixel "
        "PlanarConfiguration YCbCrSubSampling YCbCrPositioning XResolution YResolution ResolutionUnit NativeDigest",
        _EXIF: "PixelXDimension PixelYDimension ColorSpace ExifVersion FlashpixVersion ComponentsConfiguration "
        "CompressedBitsPerPixel NativeDigest",
        _PHOTOSHOP: "ColorMode ICCProfile LegacyIPTCDigest",
        "{http://purl.org/dc/elements/1.1/}": "format",
        "{http://ns.adobe.com/xap/1.0/mm/}": "InstanceID",
        "{http://ns.adobe.com/xmp/note/}": "HasExtendedXMP",
    }.items()
    for name in names.split()
}
_DEFAULT_VALUES = {f"{_XMP}Rating": "0", f"{_TIFF}Orientation": "1"}
_SYNTAX_ATTRIBUTES = {f"{RDF}about", "about", f"{RDF}parseType", "{adobe:ns:meta/}xmptk", "{adobe:ns:meta/}xaptk"}
_WRAPPERS = {"{adobe:ns:meta/}xmpmeta", "{adobe:ns:meta/}xapmeta", f"{RDF}RDF", f"{RDF}Description"}
_MAX_DEPTH = 40


def parse_xmp_packet(builder: InventoryBuilder, packet: bytes) -> None:
    builder.charge(packet.count(b"<") + packet.count(b"="), len(packet))
    tree = PacketBuilder()
    try:
        root = ElementTree.fromstring(packet.rstrip(b"\0 \r\n"), ElementTree.XMLParser(target=tree))
        properties = _list_fields(builder, [root], 0)
    except ElementTree.ParseError, LookupError, ValueError:
        builder.add_unless_padding("unparsable XMP", packet)
        return
    for comment in tree.comments:
        builder.add_comment("an XML comment in XMP", comment.encode())
    for name, value in properties:
        uri, _, local_name = name.removeprefix("{").rpartition("}")
        label = f"XMP {tree.prefixes[uri]}:{local_name}" if tree.prefixes.get(uri) else f"XMP {local_name}"
        if name in _ENCODING_PROPERTIES or value in ("", _DEFAULT_VALUES.get(name)):
            continue
        if name in (f"{_XMP}CreatorTool", f"{_TIFF}Software") and isinstance(value, str):
            builder.add_software_name(label, value.encode())
        elif name in (f"{_XMP}ModifyDate", f"{_XMP}MetadataDate") and isinstance(value, str):
            builder.add_modification_time(label, value.encode())
        else:
            builder.add_item(label, repr(value).encode(), key=f"XMP {name}")


def _list_fields(
    builder: InventoryBuilder, elements: list[ElementTree.Element], depth: int
) -> list[tuple[str, _Value]]:
    """Return the name and value of each of `elements`, with a wrapper element replaced by its own fields."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"XMP is nested more than {_MAX_DEPTH} levels deep.")
    fields: list[tuple[str, _Value]] = []
    for element in elements:
        value = _parse_value(builder, element, depth)
        fields += value if element.tag in _WRAPPERS and isinstance(value, list) else [(element.tag, value)]
    return fields


def _parse_value(builder: InventoryBuilder, element: ElementTree.Element, depth: int) -> _Value:
    text = "".join(part or "" for part in (element.text, *(child.tail for child in element))).strip()
    attributes = {name: value.strip() for name, value in element.items() if name not in _SYNTAX_ATTRIBUTES}
    if attributes.get(_LANGUAGE) == "x-default":
        del attributes[_LANGUAGE]
    # ImageMagick renders a structure as the text of one of its fields.
    field_texts = [(element.tag, child.text or "") for child in element]
    for name, value in (element.tag, text), *attributes.items(), *field_texts:
        builder.register_text(strip_namespace(name), value.encode())
    fields = [*attributes.items(), *_list_fields(builder, list(element), depth + 1)]
    if not fields:
        return text
    if text:
        fields.append(("text", text))
    return fields if element.tag in (f"{RDF}Seq", f"{RDF}Alt") else sorted(fields, key=repr)
