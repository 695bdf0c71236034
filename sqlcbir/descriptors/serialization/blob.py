"""The features blob: its layout, its number encodings and its validation.

A header is followed by five fixed-size parts, the slot for one optional section, and the sparse histogram, which is
zero-padded to a multiple of four bytes. The other optional sections come last, each preceded by its name and size.
`sections.py` reads and writes both kinds of section. All numbers are little-endian.
"""

import struct
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from sqlcbir.arrays import Float64Array, UInt8Array
from sqlcbir.descriptors.channels.registry import CHANNEL_SIZES, NAME_SIZE
from sqlcbir.errors import FeaturesError
from sqlcbir.jit import declare_intrinsic, kernel

MAGIC = b"CBIR"
# Only a blob with named sections has this version. All others have version 1, which every release can read.
VERSION = 2
# Magic, checksum of all bytes after the checksum, version, has-slot flag, histogram length in bytes.
HEADER = struct.Struct("<4sIBBH")
VERSION_OFFSET = 8
HAS_SLOT_OFFSET = 9

SECTION_HEADER = struct.Struct(f"<{NAME_SIZE}sI")
TAG_SIZE = 8
# Version 1 stores this optional channel in a fixed slot, and later versions do the same for compatibility.
SLOT_NAME = "subject"

CHANNELS_SLICE, CLUSTERS_SLICE, CENTROIDS_SLICE, PALETTE_SLICE, FINGERPRINT_SLICE, SLOT_SLICE = (
    slice(*span) for span in pairwise(accumulate([HEADER.size, sum(CHANNEL_SIZES), 64, 36, 64, 192, TAG_SIZE + 384]))
)
# Kernels can read global integers, but not slices or structs.
_MAGIC_WORD = int.from_bytes(MAGIC, "little")
_SLOT_START, _SLOT_END, _SECTION_HEADER_SIZE = SLOT_SLICE.start, SLOT_SLICE.stop, SECTION_HEADER.size

MAX_CLUSTERS = 8
# Clusters are stored as int16: L, u and v in units of 1/100, and the area fraction in units of 1/32,000.
COLOR_STEPS = 100
FRACTION_STEPS = 32_000
CENTROID_STEPS = 32_000
_CLUSTER_STEPS = np.array([COLOR_STEPS, COLOR_STEPS, COLOR_STEPS, FRACTION_STEPS], dtype=np.float64)


def assemble_blob(
    channels: UInt8Array,
    colors: NDArray[np.floating],
    area_fractions: NDArray[np.floating],
    centroid_distances: NDArray[np.floating],
    palette: UInt8Array,
    fingerprint: UInt8Array,
    encoded_histogram: bytes,
) -> bytes:
    """Return a features blob without optional sections.

    `colors` (n, 3; LUV) and `area_fractions` (n,) describe the clusters, largest first; the first `MAX_CLUSTERS` are
    stored. The other arguments are the outputs of the respective extractors.
    """
    principal_clusters = np.zeros((MAX_CLUSTERS, 4))
    principal_clusters[: len(area_fractions), :3] = colors[:MAX_CLUSTERS]
    principal_clusters[: len(area_fractions), 3] = area_fractions[:MAX_CLUSTERS]
    fixed_parts = [
        channels,
        np.rint(principal_clusters * _CLUSTER_STEPS).astype("<i2"),
        np.rint(centroid_distances * CENTROID_STEPS).astype("<i2"),
        palette,
        fingerprint,
    ]
    return join_parts(b"".join([part.tobytes() for part in fixed_parts]), encoded_histogram)


def replace_channels(blob: bytes, channels: bytes) -> bytes:
    """Return a copy of `blob` whose built-in channel bytes are replaced by `channels`."""
    return _update_checksum(blob[: CHANNELS_SLICE.start] + channels + blob[CHANNELS_SLICE.stop :])


def join_parts(
    fixed_parts: bytes, encoded_histogram: bytes, slot_section: bytes = b"", named_sections: bytes = b""
) -> bytes:
    """Concatenate the encoded parts into a valid blob, adding the header, the padding and the checksum."""
    header = HEADER.pack(MAGIC, 0, VERSION if named_sections else 1, bool(slot_section), len(encoded_histogram))
    padding = bytes(-len(encoded_histogram) % 4)
    return _update_checksum(header + fixed_parts + slot_section + encoded_histogram + padding + named_sections)


def _update_checksum(blob: bytes) -> bytes:
    return MAGIC + int(compute_checksum(blob)).to_bytes(4, "little") + blob[VERSION_OFFSET:]


def is_features(value: object) -> bool:
    """Return True if `value` starts with `MAGIC`. `validate_blob` checks the rest."""
    return isinstance(value, bytes | bytearray | memoryview) and value[: len(MAGIC)] == MAGIC


def validate_blob(value: object) -> bytes:
    """Return `value` as bytes if it is a valid features blob. Otherwise raise a `FeaturesError` that describes it."""
    hint = "Pass a features column or cbir_features(image). In `sqlcbir sql`, cbir_file(path) reads a file."
    if not isinstance(value, bytes | bytearray | memoryview):
        type_name = {str: "text", int: "a number", float: "a number"}.get(type(value), type(value).__name__)
        raise FeaturesError(f"Expected a features blob, got {type_name}. {hint}")
    blob = bytes(value)
    if is_valid_blob(blob):
        return blob
    if not is_features(blob):
        raise FeaturesError(f"Expected a features blob, got {len(blob):,} bytes of something else. {hint}")
    if len(blob) > VERSION_OFFSET and blob[VERSION_OFFSET] > VERSION:
        raise FeaturesError(
            f"This features blob has format {blob[VERSION_OFFSET]}, and this sqlcbir reads format {VERSION}. "
            "Upgrade sqlcbir or, if the blob is damaged, extract its features again."
        )
    raise FeaturesError("This features blob is damaged. Extract the image's features again.")


def stack_parts(blobs: Sequence[bytes], part: slice) -> UInt8Array:
    """Return the byte range `part` of each of `blobs` as the rows of a read-only uint8 array."""
    joined = b"".join([blob[part] for blob in blobs])
    return np.frombuffer(joined, np.uint8).reshape(len(blobs), part.stop - part.start)


def read_clusters(blob: bytes) -> Float64Array:
    """Return the principal clusters in `blob`, largest first: (n <= 8, 4) with columns L, u, v and area fraction."""
    stored = np.frombuffer(blob[CLUSTERS_SLICE], "<i2").reshape(MAX_CLUSTERS, 4)
    values: Float64Array = stored[stored[:, 3] > 0] / _CLUSTER_STEPS
    return values


def read_centroid_distances(blob: bytes) -> Float64Array:
    """Return the 18 centroid distances in `blob`, r12 to b34."""
    return np.frombuffer(blob[CENTROIDS_SLICE], "<i2").astype(np.float64) / CENTROID_STEPS


def read_histogram(blob: bytes) -> bytes:
    """Return the encoded sparse histogram in `blob`."""
    return blob[SLOT_SLICE.stop if blob[HAS_SLOT_OFFSET] else SLOT_SLICE.start : get_histogram_end(blob)]


def get_histogram_end(blob: bytes) -> int:
    """Return the offset in `blob` at which the histogram ends, before its padding."""
    *_, has_slot, length = HEADER.unpack_from(blob)
    return int((SLOT_SLICE.stop if has_slot else SLOT_SLICE.start) + length)


_view_as_uint32 = declare_intrinsic("build_array_view", "uint32")


@kernel(allocates=False)
def compute_checksum(blob: bytes) -> np.uint32:
    """Return Σ wordᵢ (2i + 1) mod 2³² over the 32-bit words of `blob` after the first two.

    The odd factors detect any change within a single word. A CRC would take longer than scoring the blob.
    """
    words = _view_as_uint32(blob)[2:]
    total = np.uint32(0)
    for index in range(len(words)):
        total = np.uint32(total + words[index] * np.uint32(2 * index + 1))
    return total


@kernel(inline="always")
def _get_histogram_span(blob: bytes) -> tuple[int, int]:
    start = _SLOT_END if blob[HAS_SLOT_OFFSET] else _SLOT_START
    return start, start + blob[HAS_SLOT_OFFSET + 1] + 256 * blob[HAS_SLOT_OFFSET + 2]


@kernel(inline="always")
def get_named_sections_offset(blob: bytes) -> int:
    """Return the offset of the first named section in `blob`. It equals `len(blob)` if there is none."""
    return (_get_histogram_span(blob)[1] + 3) // 4 * 4


@kernel(allocates=False)
def is_valid_blob(blob: bytes) -> bool:
    """Return True if the header, sizes and checksum of `blob` are consistent, so that every part is in bounds."""
    if len(blob) < _SLOT_START or len(blob) % 4:
        return False
    words, offset = _view_as_uint32(blob), get_named_sections_offset(blob)
    if blob[VERSION_OFFSET] != (VERSION if offset < len(blob) else 1):
        return False
    while offset + _SECTION_HEADER_SIZE <= len(blob):
        size = int(words[(offset + NAME_SIZE) // 4])
        if size % 16 != TAG_SIZE:
            return False
        offset += _SECTION_HEADER_SIZE + size
    return bool(offset == len(blob) and words[0] == _MAGIC_WORD and words[1] == compute_checksum(blob))


@kernel()
def view_histogram(blob: bytes) -> UInt8Array:
    """Return a uint8 view of the encoded histogram in `blob`. This is `read_histogram` for kernels."""
    start, stop = _get_histogram_span(blob)
    return np.frombuffer(blob, np.uint8)[start:stop]
