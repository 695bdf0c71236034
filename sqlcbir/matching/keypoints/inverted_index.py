"""An inverted index of keypoint codes with Hamming embedding and multi-probe search.

The first `CELL_BITS` bits of a code select its cell, and codes in the same cell are compared by the Hamming distance of
their signatures (Jégou, Douze and Schmid, "Hamming embedding and weak geometric consistency", 2008). A query keypoint
probes its cell, and the cells obtained by flipping its least confident bits.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sqlcbir.arrays import BoolArray, Float32Array, IndexArray, Int32Array, Int64Array, UInt32Array, UInt64Array
from sqlcbir.descriptors.keypoints import serialization
from sqlcbir.descriptors.keypoints.serialization import KEYPOINT_DTYPE, PACKED_CODE_BITS, SIZE_HEADER, pack_bits
from sqlcbir.descriptors.ops.argsort import stable_argsort
from sqlcbir.jit import declare_intrinsic, kernel

CELL_BITS = 14
MAX_TABLE_ROWS = 1 << PACKED_CODE_BITS
INDEX_ARRAY_NAMES = frozenset({"frames", "cell_starts", "signatures", "words"})

_LOW_BITS_MASK = (1 << PACKED_CODE_BITS) - 1
_ODD_BITS_MASK = 0xAAAA_AAAA_AAAA_AAAA
_NEIGHBOR_COUNT = 8  # Stored keypoints returned per query keypoint.
_MAX_DISTANCE = 18  # In bits of 64. A true match typically differs in 9, and other codes in its cell in 26.
_BLOCK_SIZE = 16  # Signatures per SIMD comparison.
_filter_by_hamming = declare_intrinsic("build_hamming_filter", _BLOCK_SIZE)
_count_bits, _prefetch = declare_intrinsic("build_popcount"), declare_intrinsic("build_prefetch", 256)

IndexTable = Mapping[str, NDArray[Any]]


class KeypointProbes(NamedTuple):
    """The keypoints of a query, followed by the same keypoints transformed for the mirrored query."""

    image_size: tuple[int, int]  # (width, height) of the detector's input
    geometry: Float32Array  # (n, 4), as in `Keypoints.geometry`
    signatures: UInt64Array
    cells: UInt32Array  # (n, cells to probe)


class KeypointHits(NamedTuple):
    """Parallel arrays of matches between a probe and a stored keypoint with a similar code."""

    probe_indexes: IndexArray
    image_indexes: Int64Array  # Row indexes into the concatenated tables.
    packed_keypoints: UInt32Array  # The input of `decode_geometry`.
    distances: Int32Array


def build_index_table(blobs: Sequence[bytes | None]) -> dict[str, NDArray[Any]]:
    """Return the arrays `INDEX_ARRAY_NAMES` for the keypoint `blobs` of up to `MAX_TABLE_ROWS` images, sorted by cell.

    "frames" holds the image sizes, with 0 × 0 for a blob that is None. "words" holds the packed keypoints, with the
    image's row index replacing the first 12 code bits, which the cell implies.
    """
    padded_blobs = [blob or bytes(SIZE_HEADER.size) for blob in blobs]
    keypoints = np.frombuffer(b"".join([blob[SIZE_HEADER.size :] for blob in padded_blobs]), KEYPOINT_DTYPE)
    keypoint_counts = np.array([len(blob) // KEYPOINT_DTYPE.itemsize for blob in padded_blobs], np.intp)
    cell_starts = np.zeros((1 << CELL_BITS) + 2, np.uint32)
    # Pad `signatures`, because the last SIMD block may extend past the last keypoint.
    signatures, packed_keypoints = (
        np.zeros(len(keypoints) + _BLOCK_SIZE, np.uint64),
        np.empty(len(keypoints), np.uint32),
    )
    _sort_by_cell(keypoints.view("<u4").reshape(-1, 3), keypoint_counts, cell_starts, signatures, packed_keypoints)
    image_sizes = np.frombuffer(b"".join([blob[: SIZE_HEADER.size] for blob in padded_blobs]), "<u2").reshape(-1, 2)
    return {"frames": image_sizes, "cell_starts": cell_starts, "signatures": signatures, "words": packed_keypoints}


def make_probes(
    image_size: tuple[int, int], geometry: Float32Array, projections: Float32Array, multiprobe_bits: int
) -> KeypointProbes:
    """Return the probes for newly detected keypoints with `geometry` (n, 4) in an image of `image_size`.

    `projections` (n, 76) comes from `project_descriptors`. Each keypoint probes every combination of its
    `multiprobe_bits` least confident cell bits.
    """
    cells = pack_bits(projections[:, :CELL_BITS] > 0).astype(np.uint32)[:, None]
    for bit_indexes in np.abs(projections[:, :CELL_BITS]).argsort(axis=1).T[:multiprobe_bits]:
        cells = np.hstack([cells, cells ^ (1 << bit_indexes).astype(np.uint32)[:, None]])
    return _append_mirrored_probes(image_size, geometry, pack_bits(projections[:, PACKED_CODE_BITS:] > 0), cells)


def decode_probes(blob: object) -> KeypointProbes | None:
    """Return the probes for a stored keypoints `blob`, or None if it is missing or invalid.

    Bit confidences are not stored, so each keypoint probes a single cell.
    """
    if not serialization.is_valid_keypoint_blob(blob):
        return None
    image_size, keypoints = serialization.unpack_keypoints(blob)
    signatures, packed_keypoints = keypoints["signature"], keypoints["word"]
    cells = (signatures.astype(np.uint32) << PACKED_CODE_BITS | packed_keypoints & _LOW_BITS_MASK) % (1 << CELL_BITS)
    return _append_mirrored_probes(
        image_size, serialization.decode_geometry(packed_keypoints, np.array(image_size)), signatures, cells[:, None]
    )


def find_hits(tables: Sequence[IndexTable], is_allowed: BoolArray, probes: KeypointProbes) -> KeypointHits:
    """Return the nearest stored keypoints in `tables` for each of `probes`, among the images where `is_allowed`."""
    return find_hits_batch(tables, is_allowed, [probes], [-1])[0]


def find_hits_batch(
    tables: Sequence[IndexTable],
    is_allowed: BoolArray,
    queries: Sequence[KeypointProbes],
    excluded_images: Sequence[int],
) -> list[KeypointHits]:
    """Run `find_hits` for all `queries` in one pass over `tables`. Query i skips the image `excluded_images[i]`."""
    probe_counts = [len(probes.signatures) for probes in queries]
    signatures, cells = (
        np.concatenate([probes.signatures for probes in queries]),
        np.vstack([probes.cells for probes in queries]),
    )
    shape = len(signatures), _NEIGHBOR_COUNT
    distances, neighbors = np.full(shape, _MAX_DISTANCE + 1, np.int32), np.empty(shape, np.int64)
    # Sorting the probes by cell makes the scan of each table sequential.
    order = stable_argsort(cells.ravel())
    probe_arrays = cells.ravel()[order], order // cells.shape[1], signatures, np.repeat(excluded_images, probe_counts)
    first_image = 0
    for table in tables:
        _scan_table(
            table["cell_starts"],
            table["signatures"],
            table["words"],
            first_image,
            is_allowed,
            *probe_arrays,
            distances,
            neighbors,
        )
        first_image += len(table["frames"])
    ends = np.cumsum(probe_counts)[:-1]
    return list(map(_collect_hits, np.split(distances, ends), np.split(neighbors, ends), strict=True))


def _collect_hits(distances: Int32Array, neighbors: Int64Array) -> KeypointHits:
    probe_indexes, _ = indexes = np.nonzero(distances <= _MAX_DISTANCE)
    return KeypointHits(
        probe_indexes, neighbors[indexes] >> 32, neighbors[indexes].astype(np.uint32), distances[indexes]
    )


def _append_mirrored_probes(
    image_size: tuple[int, int], geometry: Float32Array, signatures: UInt64Array, cells: UInt32Array
) -> KeypointProbes:
    mirrored = geometry * np.array([-1, 1, 1, -1], np.float32) + np.array([image_size[0], 0, 0, np.pi], np.float32)
    return KeypointProbes(
        image_size,
        np.concatenate([geometry, mirrored]),
        np.concatenate([signatures, signatures ^ np.uint64(_ODD_BITS_MASK)]),
        np.concatenate([cells, cells ^ np.uint32(_ODD_BITS_MASK % (1 << CELL_BITS))]),
    )


@kernel()
def _sort_by_cell(
    keypoints: UInt32Array,
    keypoint_counts: IndexArray,
    cell_starts: UInt32Array,
    signatures: UInt64Array,
    packed_keypoints: UInt32Array,
) -> None:
    """Counting-sort `keypoints` by cell into `signatures` and `packed_keypoints`, and fill the zeroed `cell_starts`.

    A row of `keypoints` is the low and the high half of a signature, then a packed keypoint. `keypoint_counts` holds
    the number of rows of each image.
    """
    cells = np.empty(len(keypoints), np.int32)
    for i in range(len(keypoints)):
        cells[i] = (keypoints[i, 0] << PACKED_CODE_BITS | keypoints[i, 2] & _LOW_BITS_MASK) % (1 << CELL_BITS)
        cell_starts[cells[i] + 2] += 1
    for cell in range(1, len(cell_starts)):
        cell_starts[cell] += cell_starts[cell - 1]
    i = 0
    for row in range(len(keypoint_counts)):
        for _ in range(keypoint_counts[row]):
            destination = cell_starts[cells[i] + 1]
            cell_starts[cells[i] + 1] += 1
            signatures[destination] = np.uint64(keypoints[i, 1]) << np.uint64(32) | np.uint64(keypoints[i, 0])
            packed_keypoints[destination] = keypoints[i, 2] & ~_LOW_BITS_MASK | row
            i += 1


@kernel()
def _scan_table(
    cell_starts: UInt32Array,
    signatures: UInt64Array,
    packed_keypoints: UInt32Array,
    first_image: int,
    is_allowed: BoolArray,
    cells: UInt32Array,
    cell_probes: IndexArray,
    probe_signatures: UInt64Array,
    excluded_images: Int64Array,
    distances: Int32Array,
    neighbors: Int64Array,
) -> None:
    """Merge the matches in one table into each probe's row of `distances` and `neighbors`, by insertion sort.

    Probe `cell_probes[i]` scans the cell `cells[i]`. An entry of `neighbors` is `image index << 32 | packed keypoint`.
    `first_image` is the index of the table's first image.
    """
    for cell_index in range(len(cells)):
        _prefetch(signatures[cell_starts[cells[min(cell_index + 8, len(cells) - 1)]] :])
        probe = cell_probes[cell_index]
        signature, limit = probe_signatures[probe], distances[probe, _NEIGHBOR_COUNT - 1]
        end = int(cell_starts[cells[cell_index] + 1])
        for block_start in range(int(cell_starts[cells[cell_index]]), end, _BLOCK_SIZE):
            flags = (
                _filter_by_hamming(signatures, block_start, signature, limit)
                & (1 << min(end - block_start, _BLOCK_SIZE)) - 1
            )
            while flags:
                index = block_start + _count_bits(~flags & flags - 1)  # Count the trailing zeros of `flags`.
                flags &= flags - 1
                distance, image = (
                    _count_bits(signature ^ signatures[index]),
                    first_image + (packed_keypoints[index] & _LOW_BITS_MASK),
                )
                if distance < limit and is_allowed[image] and image != excluded_images[probe]:
                    rank = _NEIGHBOR_COUNT - 1
                    while rank and distances[probe, rank - 1] > distance:
                        distances[probe, rank] = distances[probe, rank - 1]
                        neighbors[probe, rank] = neighbors[probe, rank - 1]
                        rank -= 1
                    distances[probe, rank], neighbors[probe, rank] = distance, image << 32 | packed_keypoints[index]
                    limit = distances[probe, _NEIGHBOR_COUNT - 1]
