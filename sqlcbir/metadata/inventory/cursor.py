"""Bounds-checked sequential reading of binary data."""

from mmap import mmap
from typing import Literal

type ByteOrder = Literal["big", "little"]
type Content = bytes | mmap  # A slice of either is `bytes`.


class Cursor:
    """Every read raises `ValueError` if it would pass the end of `data`."""

    def __init__(self, data: Content, position: int = 0, byte_order: ByteOrder = "big") -> None:
        self.data, self.position = data, position
        self._byte_order: ByteOrder = byte_order

    @property
    def remaining(self) -> int:
        return len(self.data) - self.position

    def skip(self, byte_count: int) -> None:
        if not 0 <= byte_count <= self.remaining:
            raise ValueError(f"Cannot read {byte_count} bytes at offset {self.position} of {len(self.data)}.")
        self.position += byte_count

    def read_bytes(self, byte_count: int) -> bytes:
        self.skip(byte_count)
        return self.data[self.position - byte_count : self.position]

    def read_integer(self, byte_count: int) -> int:
        return int.from_bytes(self.read_bytes(byte_count), self._byte_order)

    def read_rest(self) -> bytes:
        return self.read_bytes(self.remaining)
