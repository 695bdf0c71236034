"""Reads the image file directories (IFDs) of a TIFF structure, which is also the structure of EXIF."""

import contextlib
from collections.abc import Container
from typing import NamedTuple

import numpy as np

from sqlcbir.arrays import Float64Array
from sqlcbir.metadata.inventory.cursor import ByteOrder, Content, Cursor
from sqlcbir.metadata.inventory.items import InventoryBuilder

# NumPy's type code for each field type. A rational is two numbers.
_TYPE_CODES = dict(enumerate(["u1", "u1", "u2", "u4", "u4", "i1", "u1", "i2", "i4", "i4", "f4", "f8", "u4"], 1))
_TYPE_CODES |= {16: "u8", 17: "i8", 18: "u8", 129: "u1"}  # BigTIFF's types, and the UTF-8 text of EXIF 3.0.
_RATIONAL_TYPES, _TEXT_TYPES, _BYTE_TYPES = (5, 10), (2, 129), (1, 6, 7)
_MAX_LIST_LENGTH = 4093  # ImageMagick truncates a list of numbers to this many characters.
_PRINTABLE = bytes(byte if 32 <= byte < 127 else ord(".") for byte in range(256))


class Field(NamedTuple):
    tag: int
    field_type: int
    data: bytes
    dtype: str

    def get_numbers(self) -> Float64Array:
        with np.errstate(all="ignore"):
            numbers = np.frombuffer(self.data, self.dtype).astype(np.float64)
            if self.field_type not in _RATIONAL_TYPES:
                return numbers
            return numbers[::2] / numbers[1::2]

    def get_integers(self) -> list[int]:
        """Return an empty list unless the type is an unsigned integer."""
        is_integer = "u" in self.dtype and self.field_type not in _RATIONAL_TYPES
        return list(np.frombuffer(self.data, self.dtype).tolist()) if is_integer else []

    def normalize_value(self) -> bytes:
        """Return the value in a form that depends on neither the byte order nor the width of the type."""
        if self.field_type in _TEXT_TYPES:
            return self.data.rstrip(b"\0 ")
        if self.field_type in _BYTE_TYPES and len(self.data) != 1:
            return self.data
        return self.get_numbers().tobytes()

    def render_texts(self) -> list[bytes]:
        """Return the forms in which ImageMagick writes the value to a PNG text chunk."""
        texts = [self.data.translate(_PRINTABLE), self.data] if self.dtype.endswith("1") else []
        if self.field_type not in _TEXT_TYPES:
            numbers = list(map(str, np.frombuffer(self.data, self.dtype)[: _MAX_LIST_LENGTH // 2].tolist()))
            if self.field_type in _RATIONAL_TYPES:
                numbers = list(map("/".join, zip(numbers[::2], numbers[1::2], strict=True)))
            texts.append(", ".join(numbers).encode()[:_MAX_LIST_LENGTH])
        return texts


class Directory(NamedTuple):
    fields: list[Field]
    invalid_entries: list[tuple[int, bytes]]  # The tag and the bytes of each entry with a bad type or offset.
    next_offset: int


class TiffReader:
    """Records in `ranges` the start and end offset of everything that it reads."""

    def __init__(self, builder: InventoryBuilder, data: Content, raw_signatures: tuple[bytes, ...] = ()) -> None:
        """`raw_signatures` are accepted as the first four bytes of `data`, besides those of TIFF and BigTIFF."""
        if data[:4] not in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+", *raw_signatures):
            raise ValueError(f"Expected a TIFF header, got {data[:4]!r}.")
        self.data, self._builder = data, builder
        self._byte_order: ByteOrder = "little" if data[:2] == b"II" else "big"
        self._offset_size = 8 if b"+" in data[:4] else 4
        self.first_offset = Cursor(data, self._offset_size, self._byte_order).read_integer(self._offset_size)
        self.ranges = [(0, 2 * self._offset_size)]
        self._visited_offsets: set[int] = set()

    def read_range(self, offset: int, byte_count: int) -> bytes:
        data = Cursor(self.data, offset).read_bytes(byte_count)
        self._builder.charge(byte_count=byte_count)
        self.ranges.append((offset, offset + byte_count))
        return data

    def read_directory(self, offset: int) -> Directory:
        """Raise `ValueError` if the directory is out of bounds. One that was read before is empty."""
        if offset in self._visited_offsets:
            return Directory([], [], 0)
        cursor = Cursor(self.data, offset, self._byte_order)
        entry_count = cursor.read_integer(8 if self._offset_size == 8 else 2)
        entry_size = 4 + 2 * self._offset_size
        entries = cursor.read_bytes(entry_count * entry_size)
        self._builder.charge(1 + entry_count)
        self._visited_offsets.add(offset)
        next_offset = cursor.read_integer(min(self._offset_size, cursor.remaining))
        self.ranges.append((offset, cursor.position))
        directory = Directory([], [], next_offset)
        for start in range(0, len(entries), entry_size):
            entry = entries[start : start + entry_size]
            try:
                directory.fields.append(self._read_field(entry))
            except ValueError:
                directory.invalid_entries.append((int.from_bytes(entry[:2], self._byte_order), entry))
        return directory

    def read_fields(self, offset: int, tags: Container[int]) -> dict[int, Field]:
        """Return the first valid field for each of `tags` in the directory at `offset`, which may be truncated."""
        count_size, entry_size = 8 if self._offset_size == 8 else 2, 4 + 2 * self._offset_size
        start = offset + count_size
        entry_count = min(int.from_bytes(self.data[offset:start], self._byte_order), 0xFFFF)
        entries = self.data[start : start + entry_count * entry_size]
        self._builder.charge(1 + len(entries) // entry_size)
        fields: dict[int, Field] = {}
        for index in range(0, len(entries), entry_size):
            if (tag := int.from_bytes(entries[index : index + 2], self._byte_order)) in tags and tag not in fields:
                with contextlib.suppress(ValueError):
                    fields[tag] = self._read_field(entries[index : index + entry_size])
        return fields

    def _read_field(self, entry: bytes) -> Field:
        cursor = Cursor(entry, 0, self._byte_order)
        tag, field_type, count = cursor.read_integer(2), cursor.read_integer(2), cursor.read_integer(self._offset_size)
        if field_type not in _TYPE_CODES:
            raise ValueError(f"Tag {tag} has the unknown type {field_type}.")
        type_code = _TYPE_CODES[field_type]
        size = count * int(type_code[1]) * (2 if field_type in _RATIONAL_TYPES else 1)
        is_inline = size <= self._offset_size
        data = cursor.read_bytes(size) if is_inline else self.read_range(cursor.read_integer(self._offset_size), size)
        self._builder.charge(min(count, _MAX_LIST_LENGTH) // 32)
        return Field(tag, field_type, data, ("<" if self._byte_order == "little" else ">") + type_code)
