"""The optional channels of a features blob. Each is a section: a tag that identifies its source, then its bytes.

Sections with different tags, such as those from two models, are never compared.
"""

from collections.abc import Iterator, Mapping, Sequence, Set

import numpy as np

from sqlcbir.arrays import UInt8Array, UInt32Array
from sqlcbir.descriptors.channels.registry import NAME_SIZE, Channel
from sqlcbir.descriptors.serialization import blob
from sqlcbir.descriptors.serialization.blob import (
    HAS_SLOT_OFFSET,
    SECTION_HEADER,
    SLOT_NAME,
    SLOT_SLICE,
    TAG_SIZE,
    get_named_sections_offset,
)
from sqlcbir.jit import kernel

_NAME_WORDS = NAME_SIZE // 4
_HEADER_SIZE = SECTION_HEADER.size
_SLOT_START, _SLOT_SIZE = SLOT_SLICE.start, SLOT_SLICE.stop - SLOT_SLICE.start


def pad_name(name: str) -> bytes:
    """Encode the channel `name` as it is stored in a section header: NUL-padded to `NAME_SIZE` bytes."""
    return name.encode().ljust(NAME_SIZE, b"\0")


_SLOT_NAME = np.frombuffer(pad_name(SLOT_NAME), np.uint32)


def read_sections(features: bytes) -> dict[str, bytes]:
    """Map each channel name in the valid blob `features` to its section."""
    sections = {SLOT_NAME: features[SLOT_SLICE]} if features[HAS_SLOT_OFFSET] else {}
    offset = blob.get_histogram_end(features)
    offset += -offset % 4
    while offset < len(features):
        name, size = SECTION_HEADER.unpack_from(features, offset)
        offset += SECTION_HEADER.size + size
        sections[name.rstrip(b"\0").decode(errors="replace")] = features[offset - size : offset]
    return sections


def update_sections(features: bytes, changes: Mapping[str, bytes | None]) -> bytes:
    """Return the valid blob `features` with the sections in `changes` added or replaced. None removes a section."""
    sections = {name: section for name, section in {**read_sections(features), **changes}.items() if section}
    slot_section = sections.pop(SLOT_NAME, b"")
    named_sections = b"".join(_pack_header(name, len(sections[name])) + sections[name] for name in sorted(sections))
    return blob.join_parts(
        features[blob.HEADER.size : SLOT_SLICE.start], blob.read_histogram(features), slot_section, named_sections
    )


def build_section_marker(channel: Channel, tag: bytes) -> bytes:
    """Return a byte string that occurs only in blobs that have `channel` with `tag`, for substring search in SQL."""
    return tag if channel.name == SLOT_NAME else _pack_header(channel.name, TAG_SIZE + channel.size) + tag


def _pack_header(name: str, size: int) -> bytes:
    return SECTION_HEADER.pack(pad_name(name), size)


def format_array_names(name: str, size: int) -> tuple[str, str]:
    """Return the keys under which `stack_sections` returns the tags and the vectors of the channel `name`."""
    return f"tags of {name}:{size}", f"{name}:{size}"


def get_array_width(array_name: str) -> int:
    """Return the row size in bytes of the array with the key `array_name`."""
    return TAG_SIZE if array_name.startswith("tags of ") else int(array_name.rpartition(":")[2])


def stack_sections(blobs: Sequence[bytes], requested_names: Set[str] | None = None) -> dict[str, UInt8Array]:
    """Return a tag array and a vector array, with one row per blob, for each channel in any of the valid `blobs`.

    A blob without the channel has a row of zeros. If `requested_names` is not None, only channels with an array name in
    it are included.
    """
    stacked = {}
    for (name, size), sections in _group_by_channel(blobs):
        tags_key, vectors_key = format_array_names(name, size - TAG_SIZE)
        if requested_names is None or vectors_key in requested_names or tags_key in requested_names:
            padded_sections = [section or bytes(size) for section in sections]
            stacked[tags_key] = blob.stack_parts(padded_sections, slice(0, TAG_SIZE))
            stacked[vectors_key] = blob.stack_parts(padded_sections, slice(TAG_SIZE, size))
    return stacked


def _group_by_channel(blobs: Sequence[bytes]) -> Iterator[tuple[tuple[str, int], list[bytes | None]]]:
    """Yield ((name, section size), sections) for each channel, with None for each of `blobs` that lacks it."""
    blob_sections = [
        {(name, len(section)): section for name, section in read_sections(features).items()} for features in blobs
    ]
    for channel in sorted(set().union(*blob_sections)):
        yield channel, [sections.get(channel) for sections in blob_sections]


@kernel(inline="always")
def _matches_name(words: UInt32Array, offset: int, name: UInt32Array) -> bool:
    """Return True if the padded `name` occurs at `offset` in `words`."""
    differences = 0
    for index in range(_NAME_WORDS):
        differences |= words[offset + index] ^ name[index]
    return differences == 0


@kernel()
def find_section(features: bytes, name: UInt32Array) -> tuple[int, int]:
    """Return the offset and size of a section in the valid blob `features`, or (0, 0) if it is absent.

    `name` is the result of `pad_name`, viewed as uint32.
    """
    if features[HAS_SLOT_OFFSET] and _matches_name(_SLOT_NAME, 0, name):
        return _SLOT_START, _SLOT_SIZE
    words, offset = np.frombuffer(features, np.uint32), get_named_sections_offset(features)
    while offset < len(features):
        size = int(words[offset // 4 + _NAME_WORDS])
        if _matches_name(words, offset // 4, name):
            return offset + _HEADER_SIZE, size
        offset += _HEADER_SIZE + size
    return 0, 0
