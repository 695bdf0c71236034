"""Parses XMP, the XML in which editors and photo libraries store dates, captions and keywords."""

import functools
from collections.abc import Iterable
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

RDF = "{http://www.w3.org/1999/02/22-rdf-syntax-ns#}"
_MAX_PACKET_BYTES = 16 << 20
_MAX_TAG_COUNT = 500_000
MAX_NAMESPACE_LENGTH = 256
_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"
_ARRAY_NAMES = ("alt", "bag", "seq")
# The namespaces of the properties whose local names also occur in other namespaces.
_PREFIXES = {
    "http://purl.org/dc/elements/1.1": "dc",
    "http://ns.adobe.com/xap/1.0": "xmp",
    "http://ns.adobe.com/tiff/1.0": "tiff",
    "http://ns.adobe.com/exif/1.0": "exif",
    "http://ns.adobe.com/exif/1.0/aux": "aux",
    "http://ns.adobe.com/photoshop/1.0": "photoshop",
    "http://ns.iview-multimedia.com/mediapro/1.0": "mediapro",
    "http://www.metadataworkinggroup.com/schemas/keywords": "mwg-kw",
}


class PacketBuilder(ElementTree.TreeBuilder):
    """Also collects the namespace prefixes, and the text that a tree omits."""

    def __init__(self) -> None:
        super().__init__()
        self.prefixes: dict[str, str] = {}
        self.comments: list[str] = []

    def start_ns(self, prefix: str, uri: str) -> None:
        if len(uri) > MAX_NAMESPACE_LENGTH:  # Every name in the tree repeats its namespace.
            raise ValueError(f"A namespace has more than {MAX_NAMESPACE_LENGTH} characters.")
        self.prefixes[uri] = prefix

    def comment(self, text: str | None) -> None:  # type: ignore[override]
        self.comments.append(text or "")

    def pi(self, target: str, text: str | None = None) -> None:  # type: ignore[override]
        if target not in ("xpacket", "adobe-xap-filters"):
            self.comments.append(f"{target} {text}")

    def doctype(self, name: str, public_id: str, system_id: str) -> None:
        raise ValueError("XMP has no document type, whose entities could expand without bound.")


class XmpStruct:
    """The properties of a packet, or the fields of a structure.

    A name is lowercase. It has one of `_PREFIXES`, as in "dc:title", or else matches in any namespace.
    """

    def __init__(self, nodes: Iterable[Element]) -> None:
        self._values: dict[str, list[Element | str]] = {}
        for node in nodes:
            # XMP may serialize a simple value as an attribute or as an element.
            members: list[tuple[str, Element | str]] = [*node.items(), *((child.tag, child) for child in node)]
            for name, value in members:
                for key in _get_keys(name):
                    self._values.setdefault(key, []).append(value)

    @classmethod
    def from_trees(cls, roots: Iterable[Element]) -> XmpStruct:
        """Return the top-level properties. Nested descriptions describe other files, such as a composite's parts."""
        return cls(
            child for root in roots for tag in {f"{RDF}RDF", f"{RDF}rdf"} for rdf in root.iter(tag) for child in rdf
        )

    def get_texts(self, *names: str) -> list[str]:
        """Return the values of the properties `names`, with arrays flattened and the default language first."""
        texts = (item if isinstance(item, str) else _get_text(item) for item in self._list_items(names))
        return [text for text in map(str.strip, texts) if text]

    def get_text(self, *names: str) -> str:
        """Return the first value of the properties `names`, or ""."""
        return next(iter(self.get_texts(*names)), "")

    def get_structs(self, *names: str) -> list[XmpStruct]:
        """Return the structures in the properties `names`, with arrays flattened."""
        return [_build_struct(item) for item in self._list_items(names) if not isinstance(item, str)]

    def _list_items(self, names: Iterable[str]) -> list[Element | str]:
        items: list[Element | str] = []
        for name in names:
            for value in self._values.get(name, ()):
                if not isinstance(value, str) and len(value) and _get_keys(value[0].tag)[0] in _ARRAY_NAMES:
                    items += sorted(value[0], key=lambda item: item.get(_LANGUAGE) != "x-default")
                else:
                    items.append(value)
        return items


def parse_xmp(packet: bytes) -> Element:
    """Return the root element of `packet`. Raise `ValueError` if it is oversized or is not well-formed XML."""
    if len(packet) > _MAX_PACKET_BYTES or (len(packet) > _MAX_TAG_COUNT and packet.count(b"<") > _MAX_TAG_COUNT):
        raise ValueError(f"the XMP has more than {_MAX_PACKET_BYTES:,} bytes or {_MAX_TAG_COUNT:,} tags")
    if b"\0" not in packet[:4]:  # In UTF-16, a NUL byte is part of a character.
        packet = packet.strip(b"\0 \t\r\n")
    try:
        return ElementTree.fromstring(packet, ElementTree.XMLParser(target=PacketBuilder()))
    except (ElementTree.ParseError, LookupError) as error:
        raise ValueError(error) from error


def strip_namespace(name: str) -> str:
    """Return the local part of the ElementTree `name`, which has the form "{namespace}local"."""
    return name.rpartition("}")[2]


@functools.lru_cache(2048)
def _get_keys(name: str) -> tuple[str, ...]:
    """Return the lowercase local part of `name`, and its prefixed form if the namespace is in `_PREFIXES`."""
    namespace, _, local_name = name.lower().removeprefix("{").rpartition("}")
    prefix = _PREFIXES.get(namespace.rstrip("/"))
    return (local_name, f"{prefix}:{local_name}") if prefix else (local_name,)


def _build_struct(element: Element) -> XmpStruct:
    """Return the fields of `element`, which may be wrapped in an rdf:Description."""
    return XmpStruct([element, *(child for child in element if child.tag.lower() == f"{RDF}description")])


def _get_text(element: Element) -> str:
    """Return the text of `element`, which is its rdf:value if it has qualifiers."""
    for node in element, *element[:1]:  # The qualifiers may be wrapped in an rdf:Description.
        if (text := node.get(f"{RDF}value") or node.findtext(f"{RDF}value")) is not None:
            return text
    return element.text or ""
