"""Parses the Huffman-coded data of a JPEG scan for its length alone, which is several times as fast as decoding it.

A table maps the next `CODE_BITS` bits to `code length << 8 | symbol`, or to 0 if they start with no code. A symbol is
`run << 4 | size`: `run` zero coefficients precede a value of `size` bits (ITU-T T.81, annexes F and G).
"""

from collections.abc import Iterator

import numpy as np
from numpy import int64, uint64

from sqlcbir.arrays import Int64Array, UInt8Array, UInt16Array, UInt64Array
from sqlcbir.jit import declare_intrinsic, kernel

CODE_BITS = 16
_GROUP_BITS = 12  # The table of symbol groups has this many index bits, so that it fits in the L1 cache.
_END_OF_BLOCK_FLAG = 1 << 15
_MAX_ADVANCE = 127
_SHORT_RUN = 4  # A run of up to this many zeros is skipped without a branch, which would be mispredicted.
_PADDING_BYTES = 320  # The kernels check their position once per block, and a block is shorter than this.
_count_set_bits = declare_intrinsic("build_popcount")


def build_huffman_tables(payload: bytes) -> Iterator[tuple[int, UInt16Array]]:
    """Yield the id and the table of each Huffman code in the DHT `payload`."""
    offset = 0
    while offset + CODE_BITS < len(payload):
        start = offset + 1 + CODE_BITS
        lengths = np.repeat(np.arange(1, CODE_BITS + 1), list(payload[offset + 1 : start]))[: len(payload) - start]
        symbols = np.frombuffer(payload, np.uint8, len(lengths), start)
        ends = np.minimum(np.cumsum(1 << (CODE_BITS - lengths)), 1 << CODE_BITS)
        entries = np.append(lengths << 8 | symbols, 0).astype(np.uint16)
        yield payload[offset], np.repeat(entries, np.diff(ends, prepend=0, append=1 << CODE_BITS))
        offset = start + len(lengths)


class ScanData:
    """The entropy-coded `data` of a scan of `mcu_count` MCUs. `restart_interval` is 0 if it has no restart markers."""

    def __init__(self, data: memoryview, mcu_count: int, restart_interval: int) -> None:
        self._bytes = np.zeros((len(data) + _PADDING_BYTES) // 8 * 8, np.uint8)
        ends = np.empty(len(data) // 2 + 1, int64)
        self._ends = ends[: _remove_stuffing(np.frombuffer(data, np.uint8), self._bytes, ends)]
        self._words = self._bytes.view(">u8").astype(uint64)
        # The bit position in each restart interval. Parsing advances it, and sets it to -1 at an invalid code.
        self._positions = 8 * np.append(0, self._ends[:-1])
        restart_interval = restart_interval or mcu_count
        self._mcu_counts = np.clip(mcu_count - restart_interval * np.arange(len(self._ends)), 0, restart_interval)
        self._mcu_count = mcu_count

    def has_exact_blocks(
        self, dc_tables: list[UInt16Array], ac_tables: list[UInt16Array], block_counts: list[int]
    ) -> bool:
        """Return True if the data is exactly a sequential scan, or a progressive DC scan if `ac_tables` is empty.

        Each list has one element per component. `block_counts` has its number of blocks in an MCU.
        """
        components = np.repeat(np.arange(len(dc_tables)), block_counts)
        ac_array = np.array(ac_tables, np.uint16).reshape(-1, 1 << CODE_BITS)
        _skip_blocks(self._words, np.array(dc_tables), ac_array, components, self._mcu_counts, self._positions)
        return self._is_consumed()

    def has_exact_ac_band(self, table: UInt16Array, band: range, nonzero_masks: UInt64Array) -> bool:
        """Return True if the data is exactly a progressive scan of the AC coefficients in `band`.

        Bit i of `nonzero_masks[block]` says whether an earlier scan made coefficient i nonzero. It is updated.
        """
        if len(nonzero_masks) != self._mcu_count:
            return False
        band_mask = uint64((1 << band.stop) - (1 << band.start))
        _skip_ac_band(self._words, table, band_mask, nonzero_masks, self._mcu_counts, self._positions)
        return self._is_consumed()

    def _is_consumed(self) -> bool:
        coded_ends = (self._positions + 7) >> 3
        if self._mcu_counts.sum() < self._mcu_count or self._positions.min() < 0 or np.any(coded_ends > self._ends):
            return False
        # Some encoders pad the data with a constant byte.
        return not any(
            np.ptp(self._bytes[coded_ends[index] : self._ends[index]])
            for index in np.flatnonzero(coded_ends + 1 < self._ends)
        )


@kernel(allocates=False)
def _remove_stuffing(data: UInt8Array, out: UInt8Array, ends: Int64Array) -> int:
    """Copy `data` to `out` without stuffing and markers. Fill `ends` with the intervals' ends; return their count."""
    one, length, interval_count, follows_prefix = uint64(1), uint64(0), 0, False
    for byte in data:
        if byte == 0xFF:
            follows_prefix = True
        elif not follows_prefix:
            out[length] = byte
            length += one
        elif 0xD0 <= byte <= 0xD7:
            ends[interval_count] = length
            interval_count, follows_prefix = interval_count + 1, False
        else:
            out[length] = 0xFF
            length, follows_prefix = length + one, False
    ends[interval_count] = length
    return interval_count + 1


@kernel(allocates=False)
def _peek_bits(words: UInt64Array, position: int) -> uint64:
    """Return the 64 bits of `words` from the bit `position`."""
    index, shift = uint64(position >> 6), uint64(position & 63)
    return uint64(words[index] << shift | words[index + uint64(1)] >> uint64(1) >> (uint64(63) - shift))


@kernel(allocates=False)
def _group_symbols(ac_table: UInt16Array, groups: UInt16Array) -> None:
    """Fill `groups`, which maps the next `_GROUP_BITS` bits to the sum of the symbols whose codes they contain.

    An element is `coefficient advance << 8 | bit count`, plus `_END_OF_BLOCK_FLAG` if the last symbol ends the block.
    The advance is `_MAX_ADVANCE` if the bits contain no code.
    """
    for bits in range(1 << _GROUP_BITS):
        bit_count = advance = flag = 0
        while not flag and advance < 64:
            entry = int(ac_table[(bits << (CODE_BITS - _GROUP_BITS) << bit_count) & ((1 << CODE_BITS) - 1)])
            if entry == 0 or bit_count + (entry >> 8) > _GROUP_BITS:
                break
            bit_count += (entry >> 8) + (entry & 15)
            if entry & 255:
                advance += 1 + (entry >> 4 & 15)
            else:
                flag = _END_OF_BLOCK_FLAG
        groups[bits] = flag | (advance if bit_count else _MAX_ADVANCE) << 8 | bit_count


@kernel()
def _skip_blocks(
    words: UInt64Array,
    dc_tables: UInt16Array,
    ac_tables: UInt16Array,
    components: Int64Array,
    mcu_counts: Int64Array,
    positions: Int64Array,
) -> None:
    """Advance each of `positions` past its `mcu_counts` MCUs, whose blocks belong to `components`."""
    groups = np.empty((len(ac_tables), 1 << _GROUP_BITS), np.uint16)
    for component in range(len(ac_tables)):
        _group_symbols(ac_tables[component], groups[component])
    limit = 64 * len(words) - 8 * (_PADDING_BYTES - 8)
    for interval in range(len(positions)):
        position, positions[interval] = positions[interval], -1
        window = _peek_bits(words, position)
        for _ in range(mcu_counts[interval]):
            for signed_component in components:
                row = uint64(signed_component)
                entry = int(dc_tables[row, window >> uint64(64 - CODE_BITS)])
                if entry == 0 or position > limit:
                    return
                bit_count, index = (entry >> 8) + (entry & 15), 1 if len(ac_tables) else 64
                while True:
                    # This load does not depend on `bit_count`, so it runs in parallel with the table lookup.
                    window = _peek_bits(words, position) << uint64(bit_count)
                    position += bit_count
                    if index >= 64:
                        break
                    entry = int(groups[row, window >> uint64(64 - _GROUP_BITS)])
                    if index + (entry >> 8 & _MAX_ADVANCE) < 64:
                        bit_count, index = entry & 63, index + (entry >> 8)  # The flag takes `index` past 64.
                        continue
                    entry = int(ac_tables[row, window >> uint64(64 - CODE_BITS)])
                    bit_count = (entry >> 8) + (entry & 15)
                    index = index + 1 + (entry >> 4 & 15) if entry & 255 else 64
                    if entry == 0 or index > 64:
                        return
        positions[interval] = position


@kernel(allocates=False)
def _skip_ac_band(
    words: UInt64Array,
    table: UInt16Array,
    band_mask: uint64,
    nonzero_masks: UInt64Array,
    block_counts: Int64Array,
    positions: Int64Array,
) -> None:
    """Advance each of `positions` past the coefficients in `band_mask` of its `block_counts` blocks.

    A run counts only zero coefficients. Each nonzero one that it passes, of which a first scan has none, has one
    correction bit.
    """
    one, limit, first_block = uint64(1), 64 * len(words) - 8 * (_PADDING_BYTES - 8), 0
    for interval in range(len(positions)):
        position, positions[interval], end_of_band_run = positions[interval], -1, 0
        for block in range(first_block, first_block + block_counts[interval]):
            if position > limit:
                return
            nonzero, remaining = nonzero_masks[block], band_mask
            while remaining and not end_of_band_run:
                window = _peek_bits(words, position)
                entry = int(table[window >> uint64(64 - CODE_BITS)])
                code_length, run, size = entry >> 8, entry >> 4 & 15, entry & 15
                if entry == 0:
                    return
                if size == 0 and run < 15:
                    end_of_band_run = 1 << run | int(int64(window << uint64(code_length) >> one >> uint64(63 - run)))
                    position += code_length + run
                    break
                zeros = remaining & ~nonzero
                for skipped_count in range(_SHORT_RUN):
                    zeros &= zeros - uint64(run > skipped_count)
                for _ in range(_SHORT_RUN, run):
                    zeros &= zeros - one
                if not zeros:
                    return
                passed = zeros ^ (zeros - one)  # Up to and including the coded coefficient.
                position += code_length + size + _count_set_bits(nonzero & remaining & passed)
                remaining &= ~passed
                if size:
                    nonzero |= zeros & passed
            if end_of_band_run:
                position += _count_set_bits(nonzero & remaining)
                end_of_band_run -= 1
            nonzero_masks[block] = nonzero
        positions[interval] = position
        first_block += block_counts[interval]
