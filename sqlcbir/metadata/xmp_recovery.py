"""Recovers the intact properties of XMP that is truncated, oversized or not well-formed."""

import contextlib
from collections import Counter
from collections.abc import Callable
from html.parser import HTMLParser
from xml.etree.ElementTree import Element, SubElement

from sqlcbir.metadata.values import decode_text
from sqlcbir.metadata.xmp import MAX_NAMESPACE_LENGTH, parse_xmp

_MAX_RECOVERED_BYTES = 1 << 20


class _LenientParser(HTMLParser):
    """Builds an element tree, with lowercase names. HTML's tokenizer accepts any text, and expands no custom entity."""

    def __init__(self) -> None:
        super().__init__()
        self.stack = [Element("root")]
        self._open_counts = Counter[str]()
        self._namespaces = {"xml": "http://www.w3.org/XML/1998/namespace"}
        self._text_parts: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        for name, value in attrs:
            if name.startswith("xmlns:"):
                self._namespaces[name.removeprefix("xmlns:")] = (value or "")[:MAX_NAMESPACE_LENGTH]
        attributes = {self._expand_name(name): value or "" for name, value in attrs if not name.startswith("xmlns")}
        self.stack.append(SubElement(self.stack[-1], self._expand_name(tag), attributes))
        self._open_counts[self.stack[-1].tag] += 1
        self._text_parts.clear()

    def handle_endtag(self, tag: str) -> None:
        name = self._expand_name(tag)
        while self._open_counts[name]:
            element = self.stack.pop()
            self._open_counts[element.tag] -= 1
            if element.tag == name:
                element.text = "".join(self._text_parts)  # The text of an element that is never closed is dropped.
                break
        self._text_parts.clear()

    def handle_data(self, data: str) -> None:
        self._text_parts.append(data)

    def _expand_name(self, name: str) -> str:
        prefix, _, local_name = name.rpartition(":")
        return f"{{{self._namespaces.get(prefix, '')}}}{local_name}"


def parse_or_recover_xmp(packet: bytes, on_error: Callable[[Exception], None] | None = None) -> Element:
    """Return the tree of `packet`. If it is invalid, pass the error to `on_error` and return its intact part."""
    try:
        return parse_xmp(packet)
    except ValueError as error:
        if on_error:
            on_error(error)
    return _recover_xmp(packet)


def _recover_xmp(packet: bytes) -> Element:
    """Return a tree of the complete values in the first `_MAX_RECOVERED_BYTES` of `packet`."""
    parser = _LenientParser()
    with contextlib.suppress(AssertionError, ValueError):  # HTMLParser raises these for some declarations and entities.
        # Decoding by tag limits the effect of an invalid byte to one value.
        parser.feed("<".join(map(decode_text, packet[:_MAX_RECOVERED_BYTES].split(b"<"))))
    return parser.stack[0]
