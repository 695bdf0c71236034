"""Generates candidate pairs of fingerprints by the multi-pass sorted-neighborhood method, in near-linear time.

Each round sorts the images by a key built from the signs of a few DCT coefficients, and pairs those within a window. If
a leading sign of a copy differs in one round, another round pairs it with its original. The window has a fixed size, so
thousands of blank or identical images cost no more than other images.
"""

import numpy as np

from sqlcbir.arrays import BoolArray, IndexArray, UInt8Array, UInt64Array
from sqlcbir.descriptors.fingerprint import (
    COEFFICIENT_BIAS,
    DETAIL_OFFSET,
    FREQUENCIES,
    ToneField,
    get_detail_transforms,
)

_ROUND_COUNT = 36
_WINDOW_RADIUS = 3  # Neighbors on each side, per round.
_SIGN_BIT_COUNT = 48  # The other 16 bits of the key encode color, which orders images without detail.
_MAX_HAMMING_DISTANCE = 8
_MIN_FREQUENCY_COUNT = 8  # This gives 56 off-diagonal coefficients.
_EVEN_BITS = np.uint64(0x5555_5555_5555_5555)
_BATCH_SIZE = 4096  # In images.


def generate_candidate_pairs(fingerprints: UInt8Array) -> tuple[IndexArray, IndexArray]:
    """Return distinct pairs of row indexes into `fingerprints`, as arrays with `first[i] < second[i]`.

    The result is deterministic for a given array.
    """
    count = len(fingerprints)
    # NumPy guarantees that the `RandomState` stream never changes.
    random = np.random.RandomState(0)
    colors = (
        fingerprints[:, [ToneField.BRIGHTNESS, ToneField.CHROMA, ToneField.CHROMA + 1]].view(np.int8).astype(np.int16)
    )
    encoded_pairs = [np.empty(0, np.intp)]
    for round_number in range(_ROUND_COUNT):
        # Low frequencies are robust to heavy edits, and high ones separate similar images. The rounds cover both.
        frequency_count = _MIN_FREQUENCY_COUNT + round_number % (len(FREQUENCIES) + 1 - _MIN_FREQUENCY_COUNT)
        positions = random.permutation(np.transpose(np.triu_indices(frequency_count, 1)))[: _SIGN_BIT_COUNT // 2]
        signs = _compute_sign_keys(fingerprints, np.stack([positions, positions[:, ::-1]], axis=1).reshape(-1, 2))
        color_keys = colors @ random.randint(-85, 86, 3).astype(np.int16)
        order = np.argsort(signs | color_keys.view(np.uint16), kind="stable")
        signs = signs[order]
        for offset in range(1, _WINDOW_RADIUS + 1):
            near_indexes = np.flatnonzero(np.bitwise_count(signs[offset:] ^ signs[:-offset]) <= _MAX_HAMMING_DISTANCE)
            left_rows, right_rows = order[near_indexes], order[near_indexes + offset]
            encoded_pairs.append(np.minimum(left_rows, right_rows) * count + np.maximum(left_rows, right_rows))
    pairs = np.concatenate(encoded_pairs)
    pairs.sort()
    first, second = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], max(count, 1))
    return first, second


def _compute_sign_keys(fingerprints: UInt8Array, positions: IndexArray) -> UInt64Array:
    """Return a key per fingerprint, with a bit for each (row, column) in `positions`: 1 for a positive coefficient.

    The key is the minimum over the eight orientations, so it is invariant to rotation and mirroring. `positions`
    consists of consecutive pairs that a transposition swaps.
    """
    rows, columns = positions.T
    byte_offsets, nibbles = np.divmod(rows * len(FREQUENCIES) + columns, 2)
    positive, negative = np.empty((2, len(fingerprints)), np.uint64)
    for start in range(0, len(fingerprints), _BATCH_SIZE):
        batch = slice(start, start + _BATCH_SIZE)
        levels = fingerprints[batch].take(DETAIL_OFFSET + byte_offsets, axis=1) >> (4 * nibbles).astype(np.uint8) & 15
        positive[batch], negative[batch] = _pack_bits(levels > COEFFICIENT_BIAS), _pack_bits(levels < COEFFICIENT_BIAS)

    bits_by_transposition = {
        False: (positive, negative),
        True: (_swap_adjacent_bits(positive), _swap_adjacent_bits(negative)),
    }
    keys = positive.copy()
    transposes, signs = get_detail_transforms()
    for transposed, negated in zip(transposes, _pack_bits(signs[:, rows, columns] < 0), strict=True):
        positive_bits, negative_bits = bits_by_transposition[bool(transposed)]
        np.minimum(keys, positive_bits & ~negated | negative_bits & negated, out=keys)
    return keys


def _pack_bits(flags: BoolArray) -> UInt64Array:
    """Pack each row of up to 64 `flags` into one integer, with the first flag in the most significant bit."""
    padded = np.zeros((len(flags), 64), np.bool_)
    padded[:, : flags.shape[1]] = flags
    return np.packbits(padded).view(">u8").astype(np.uint64)


def _swap_adjacent_bits(bits: UInt64Array) -> UInt64Array:
    return np.asarray((bits & _EVEN_BITS) << 1 | bits >> 1 & _EVEN_BITS, np.uint64)
