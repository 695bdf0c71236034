"""Detects truncated or corrupt JPEG scan data, which libjpeg conceals and Pillow does not report."""

import io
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from sqlcbir.arrays import UInt16Array, UInt64Array
from sqlcbir.imaging.codecs.jpeg import PROGRESSIVE_FRAMES, START_OF_SCAN, iter_segments
from sqlcbir.imaging.codecs.jpeg_entropy import CODE_BITS, ScanData, build_huffman_tables
from sqlcbir.imaging.loader import read_image_stream

_DHT, _DRI = 0xC4, 0xDD
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)
_AC_TABLE_FLAG = 16
# A scan that refines the DC coefficients has one uncoded bit per block.
_DC_REFINEMENT_TABLE = np.full(1 << CODE_BITS, 1 << 8, np.uint16)
_FILLER = bytes(range(1, 255))


class _Scan(NamedTuple):
    """One scan, with the segments that are in effect at its start."""

    frame_marker: int
    frame: bytes
    header: bytes
    tables: dict[int, UInt16Array]
    restart_interval: int
    start: int  # The offsets of its entropy-coded data in the file.
    end: int

    @property
    def is_progressive(self) -> bool:
        return self.frame_marker in PROGRESSIVE_FRAMES

    @property
    def component_ids(self) -> bytes:
        return self.header[1:-3:2]

    @property
    def has_all_components(self) -> bool:
        return len(self.component_ids) == len(self.frame[6::3])

    @property
    def band(self) -> range:
        """The zigzag indexes of the coefficients that it codes."""
        return range(self.header[-3], self.header[-2] + 1) if self.is_progressive else range(64)


def has_damaged_scan(content: bytes) -> bool:
    """Return True unless the scan data of the decodable JPEG file `content` encodes exactly its frame."""
    nonzero_masks: dict[bytes, UInt64Array] = {}
    coded_indexes = defaultdict[int, set[int]](set)
    scan, is_parsed = None, True
    for scan in _iter_scans(content):
        if is_parsed := is_parsed and scan.frame_marker in _HUFFMAN_FRAMES and bool(scan.tables):
            try:
                if not _is_scan_exact(scan, content, nonzero_masks):
                    return True
            except LookupError, ValueError, ArithmeticError:  # A header is invalid, or names an undefined table.
                return True
            if scan.has_all_components and not scan.is_progressive:
                return False
        if not scan.is_progressive or scan.header[-1] & 15 == 0:  # It codes the least significant bit.
            for component_id in scan.component_ids:
                coded_indexes[component_id].update(scan.band)
    if scan is None or any(len(coded_indexes[component_id]) < 64 for component_id in scan.frame[6::3]):
        return True
    if is_parsed:
        return False
    # The coding is arithmetic or lossless, or uses default tables. A decoder skips bytes after a complete scan, and
    # takes them for image data after a truncated one.
    original, extended = (
        read_image_stream(io.BytesIO(content[: scan.end] + filler + content[scan.end :]), Image.Image.tobytes)
        for filler in (b"", _FILLER)
    )
    return original != extended


def _iter_scans(content: bytes) -> Iterator[_Scan]:
    frame_marker, frame, restart_interval = 0, b"", 0
    tables: dict[int, UInt16Array] = {}
    for marker, start, payload_end, end in iter_segments(content, 2):
        payload = content[start:payload_end]
        if marker in _HUFFMAN_FRAMES + PROGRESSIVE_FRAMES:
            frame_marker, frame = marker, payload
        elif marker == _DRI:
            restart_interval = int.from_bytes(payload)
        elif marker == _DHT:
            tables = tables | dict(build_huffman_tables(payload))
        elif marker == START_OF_SCAN and len(payload) > 3:
            yield _Scan(frame_marker, frame, payload, tables, restart_interval, payload_end, end)


def _is_scan_exact(scan: _Scan, content: bytes, nonzero_masks: dict[bytes, UInt64Array]) -> bool:
    """Return True if the data of the Huffman-coded `scan` in `content` encodes exactly its MCUs.

    `nonzero_masks` carries the state of a progressive frame from scan to scan, by component id.
    """
    mcu_count, block_counts = _count_mcus(scan)
    data = ScanData(memoryview(content)[scan.start : scan.end], mcu_count, scan.restart_interval)
    selectors = scan.header[2:-3:2]
    if scan.band.start:
        masks = nonzero_masks.setdefault(scan.component_ids, np.zeros(mcu_count, np.uint64))
        return data.has_exact_ac_band(scan.tables[_AC_TABLE_FLAG | selectors[0] & 15], scan.band, masks)
    is_refinement = scan.is_progressive and scan.header[-1] >> 4
    dc_tables = [_DC_REFINEMENT_TABLE if is_refinement else scan.tables[selector >> 4] for selector in selectors]
    ac_tables = [] if scan.is_progressive else [scan.tables[_AC_TABLE_FLAG | selector & 15] for selector in selectors]
    return data.has_exact_blocks(dc_tables, ac_tables, block_counts)


def _count_mcus(scan: _Scan) -> tuple[int, list[int]]:
    """Return the number of MCUs in `scan`, and the number of blocks that each of its components has in an MCU."""
    height, width = int.from_bytes(scan.frame[1:3]), int.from_bytes(scan.frame[3:5])
    factors = [divmod(byte, 16) for byte in scan.frame[7::3]]
    mcu_width, mcu_height = (8 * max(axis) for axis in zip(*factors, strict=True))
    if not scan.has_all_components:
        factors = [factors[scan.frame[6::3].index(component_id)] for component_id in scan.component_ids]
    if len(factors) == 1:  # The scan is not interleaved, so each block is an MCU.
        (horizontal, vertical), factors = factors[0], [(1, 1)]
        width, height = width * horizontal, height * vertical
    return -(-width // mcu_width) * -(-height // mcu_height), [
        horizontal * vertical for horizontal, vertical in factors
    ]
