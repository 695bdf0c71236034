"""The keypoints blob: 12 bytes per keypoint, little-endian.

The blob starts with the width and height of the detector's input image (uint16 each), followed by one `KEYPOINT_DTYPE`
record per keypoint, highest priority first. The field `signature` holds the last 64 bits of the binary code. The field
`word`, called a packed keypoint, holds the first 12 bits of the code in its low bits and the geometry in the other 20:
x and y in 64ths of the image (6 bits each), the scale in half octaves (3 bits), and the angle in 32nds of a revolution
(5 bits).
"""

import struct
from typing import TypeGuard

import numpy as np
from numpy.typing import NDArray

from sqlcbir.arrays import BoolArray, Float32Array, UInt32Array, UInt64Array

# Seven blobs of this size fill a 16 KB page. A sixth more keypoints would match only 1 in 500 more small crops.
MAX_STORED_KEYPOINTS = 192
CODE_BITS = 76
PACKED_CODE_BITS = 12
SIZE_HEADER = struct.Struct("<HH")
KEYPOINT_DTYPE = np.dtype([("signature", "<u8"), ("word", "<u4")])

_FIELD_SHIFTS = np.array([12, 18, 24, 27], np.uint32)
_FIELD_STEPS = np.array([64, 64, 8, 32], np.uint32)
_OCTAVE_COUNT = 4
_MIN_LOG_SCALE = 0.5  # log2 of the smallest keypoint scale.


def pack_keypoints(width: int, height: int, geometry: Float32Array, bits: BoolArray) -> bytes:
    """Return the keypoints blob of a `width` × `height` image.

    `geometry` (n, 4) is as in `Keypoints.geometry`, and `bits` (n, 76) holds the binary codes.
    """
    normalized = (geometry - (0, 0, _MIN_LOG_SCALE, 0)) / (width, height, _OCTAVE_COUNT, 2 * np.pi)
    normalized[:, 3] %= 1
    quantized = np.clip(normalized * _FIELD_STEPS, 0, _FIELD_STEPS - 1).astype(np.uint32)
    keypoints = np.empty(len(geometry), KEYPOINT_DTYPE)
    keypoints["signature"] = pack_bits(bits[:, PACKED_CODE_BITS:])
    keypoints["word"] = (quantized << _FIELD_SHIFTS).sum(axis=1) | pack_bits(bits[:, :PACKED_CODE_BITS])
    return SIZE_HEADER.pack(width, height) + keypoints.tobytes()


def is_valid_keypoint_blob(blob: object) -> TypeGuard[bytes]:
    """Return True if `blob` is bytes of a valid length. That suffices, because every value of every field is valid."""
    if not isinstance(blob, bytes):
        return False
    count, remainder = divmod(len(blob) - SIZE_HEADER.size, KEYPOINT_DTYPE.itemsize)
    return 0 <= count <= MAX_STORED_KEYPOINTS and not remainder


def unpack_keypoints(blob: bytes) -> tuple[tuple[int, int], NDArray[np.void]]:
    """Return the image size (width, height) and the `KEYPOINT_DTYPE` records of a valid `blob`."""
    return SIZE_HEADER.unpack_from(blob), np.frombuffer(blob, KEYPOINT_DTYPE, offset=SIZE_HEADER.size)


def decode_geometry(packed_keypoints: UInt32Array, image_sizes: NDArray[np.integer]) -> Float32Array:
    """Decode `packed_keypoints` (n,) to an (n, 4) array as in `Keypoints.geometry`.

    `image_sizes` is the (width, height) of each keypoint's image, (n, 2), or of their common image, (2,).
    """
    geometry = (
        ((packed_keypoints[:, None] >> _FIELD_SHIFTS & _FIELD_STEPS - 1) + 0.5)
        / _FIELD_STEPS
        * (1, 1, _OCTAVE_COUNT, 2 * np.pi)
    )
    geometry[:, :2] *= image_sizes
    geometry[:, 2] += _MIN_LOG_SCALE
    return np.asarray(geometry, np.float32)


def decode_angles(packed_keypoints: UInt32Array) -> Float32Array:
    """Return the angles of `packed_keypoints` in radians: the last column of `decode_geometry`."""
    return np.asarray(((packed_keypoints >> _FIELD_SHIFTS[3]) + 0.5) * (2 * np.pi / _FIELD_STEPS[3]), np.float32)


def pack_bits(bits: BoolArray) -> UInt64Array:
    """Pack each row of `bits` (n, at most 64) into a uint64, least significant bit first."""
    padded = np.zeros((len(bits), 64), np.bool_)
    padded[:, : bits.shape[1]] = bits
    return np.packbits(padded, bitorder="little").view("<u8")
