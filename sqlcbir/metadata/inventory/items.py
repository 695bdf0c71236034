"""The items of a file, and the builder that the container parsers fill."""

import hashlib
import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field

from sqlcbir.metadata.timestamps import parse_first_timestamp

_MAX_LABEL_LENGTH = 60
_MAX_RECORD_COUNT = 300_000
_MAX_INFLATED_BYTES = 32 << 20
_MAX_SOFTWARE_NAME_BYTES = 128
_ENCODER_SIGNATURE = re.compile(
    rb"Lav[cf][\d.]+|CS=ITU601|Created with (The )?GIMP( on a Mac)?|Compressed by jpeg-recompress"
    rb"|CREATOR: gd-jpeg v[\d.]+ \(using IJG JPEG v\d+\), (default quality|quality = \d+)"
    rb"|File written by Adobe Photoshop\W{0,3} [\d.]+|Optimized by JPEGmini [\d.]++\w* 0x[\da-f]+|AppleMark"
    rb'|Intel\(R\) JPEG Library, version \[?[\d.,]+\]?|\{"shape": \[[\d, ]+\]\}'
)
# ExifTool's signature after a TIFF header, and the unused header that Pillow leaves before each further page.
_WRITER_FILLER = re.compile(rb"ExifMeta|\0{0,15}(II\*\0|MM\0\*).{4}", re.DOTALL)
_SRGB_CHROMATICITIES = (0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)


class LimitError(Exception):
    """Parsing needs more time or memory than the file's size justifies."""


@dataclass(frozen=True, slots=True)
class Item:
    """Two items are equal if they have the same meaning and value, whichever container stores them."""

    key: str
    digest: bytes
    label: str = field(compare=False)  # Printable ASCII of bounded length. It names the item, and omits its value.
    modified_at: str | None = field(default=None, compare=False)  # The value, if the item is a modification time.
    is_derived: bool = field(default=False, compare=False)  # Whether it may be a text rendering of another item.


@dataclass(frozen=True)
class Inventory:
    items: tuple[Item, ...]
    is_damaged: bool  # The container is truncated or corrupt. Unparsable metadata inside it is only an item.
    text_digests: frozenset[bytes]  # Of the name and value of each EXIF tag and XMP property, rendered as text.

    def find_missing_items(self, other: Inventory, other_captured_at: str | None = None) -> list[Item]:
        """Return the items that `other` lacks, in file order.

        A modification time does not count if it is no earlier than `other_captured_at`, the other's capture time.
        """
        present = set(other.items)
        return [
            item
            for item in self.items
            if item not in present
            and not (item.is_derived and item.digest in other.text_digests)
            and not (item.modified_at and other_captured_at and item.modified_at >= other_captured_at)
        ]


class InventoryBuilder:
    def __init__(self, file_size: int) -> None:
        self._items: dict[Item, None] = {}
        self._text_digests: set[bytes] = set()
        self._icc_profile = b""
        self._remaining_records = _MAX_RECORD_COUNT + file_size // 128
        self._remaining_bytes = 4 * (file_size + _MAX_INFLATED_BYTES)
        self._remaining_inflated_bytes = _MAX_INFLATED_BYTES

    def build(self, is_damaged: bool = False) -> Inventory:
        items = tuple(item for item in self._items if not (item.is_derived and item.digest in self._text_digests))
        return Inventory(items, is_damaged, frozenset(self._text_digests))

    def charge(self, record_count: int = 1, byte_count: int = 0) -> None:
        """Count work against the file's budget. Offsets can make records overlap or form cycles."""
        self._remaining_records -= record_count
        self._remaining_bytes -= byte_count
        if self._remaining_records < 0 or self._remaining_bytes < 0:
            raise LimitError

    def inflate(self, compressed: bytes) -> bytes:
        """Raise `ValueError` or `zlib.error` unless `compressed` is exactly one zlib stream."""
        inflater = zlib.decompressobj()
        data = inflater.decompress(compressed, self._remaining_inflated_bytes + 1)
        self._remaining_inflated_bytes -= len(data)
        if self._remaining_inflated_bytes < 0:
            raise LimitError
        if not inflater.eof or inflater.unused_data:
            raise ValueError("The zlib stream does not fill its chunk.")
        return data

    def add_item(self, label: str, value: bytes, key: str | None = None) -> None:
        """`key` defaults to `label`."""
        self._items.setdefault(Item(key or label, _hash_bytes(value), _sanitize_label(label)))

    def add_unless_padding(self, label: str, data: bytes) -> None:
        if data.strip(b"\0") and data.strip(b"\xff") and not data.isspace():
            self.add_item(label, data)

    def add_unreferenced_bytes(self, label: str, data: bytes, ranges: Iterable[tuple[int, int]]) -> None:
        """Add each run of `data` outside all `ranges`, which are pairs of start and end offsets."""
        position = 0
        for start, end in sorted(ranges):
            is_alignment = start == position + 1 and start % 2 == 0
            if start > position and not is_alignment and not _WRITER_FILLER.fullmatch(data, position, start):
                self.add_unless_padding(label, data[position:start])
            position = max(position, end)
        self.add_unless_padding(label, data[position:])

    def add_comment(self, label: str, text: bytes) -> None:
        """Add free text, which converters move between the formats' comment fields."""
        text = text.rstrip(b"\0").strip()
        if text and not _ENCODER_SIGNATURE.fullmatch(text):
            self.add_item(label, text, key="comment")

    def add_software_name(self, label: str, text: bytes) -> None:
        if len(text) > _MAX_SOFTWARE_NAME_BYTES:
            self.add_item(label, text)

    def add_modification_time(self, label: str, text: bytes) -> None:
        modified_at = parse_first_timestamp([text.decode("latin-1")])
        self._items.setdefault(Item("modification time", _hash_bytes(text), _sanitize_label(label), modified_at))

    def add_icc_profile(self, profile: bytes) -> None:
        """Add `profile` if it is invalid or not the file's first, which the pixel comparison applies."""
        size = int.from_bytes(profile[:4])
        is_valid = profile[36:40] == b"acsp" and 128 <= size <= len(profile)
        self.add_unless_padding("an invalid ICC profile", profile[size:] if is_valid else profile)
        if is_valid:
            self._icc_profile = self._icc_profile or profile
            if profile != self._icc_profile:
                self.add_item("a second ICC profile", profile)

    def add_derived_text(self, label: str, name: str, text: bytes) -> None:
        """Add `text`, which is redundant beside a file with a `register_text` call for the same `name` and `text`."""
        self._items.setdefault(Item(label, _hash_text(name, text), _sanitize_label(label), is_derived=True))

    def register_text(self, name: str, text: bytes) -> None:
        self.charge(0, len(name))  # An XMP structure repeats its name for each field.
        self._text_digests.add(_hash_text(name, text))


def is_srgb_chromaticity(values: Iterable[float], start_index: int = 0) -> bool:
    """Compare `values` with sRGB's x and y of white, red, green and blue, from `start_index` on."""
    values, expected = list(values), _SRGB_CHROMATICITIES[start_index:]
    return len(values) <= len(expected) and all(abs(a - b) < 0.001 for a, b in zip(values, expected, strict=False))


def _hash_bytes(value: bytes) -> bytes:
    return hashlib.sha256(value).digest()


def _hash_text(name: str, text: bytes) -> bytes:
    # ImageMagick writes a NUL as a full stop.
    return _hash_bytes(name.encode() + b"\0" + text.replace(b"\0", b".").rstrip(b". ").strip())


def _sanitize_label(label: str) -> str:
    return re.sub(r"[^A-Za-z0-9 _.:-]", "?", label[:_MAX_LABEL_LENGTH]).strip()
