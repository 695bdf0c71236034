"""Quantization of float vectors to a channel's bytes, and its inverse. The channel's `metric` selects the format."""

import hashlib
import struct
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sqlcbir.arrays import Float32Array, UInt8Array
from sqlcbir.descriptors.channels.registry import Channel, CustomChannel, DistanceMetric
from sqlcbir.errors import OptionError

# The largest embeddings in common use have 4,096 dimensions.
MAX_DIMENSION = 16_384
# Unit vectors are scaled to this norm, so that a difference fits in 16 bits and a sum of squares in 32.
INT16_NORM = 16_000
# The step, in standard deviations, of the optimal uniform 16-level quantizer for a normal distribution.
NIBBLE_STEP = 0.335
_BITS_PER_VALUE = {DistanceMetric.L1_UINT8: 8, DistanceMetric.SQUARED_L2_INT16: 16, DistanceMetric.SQUARED_L2_UINT4: 4}


def make_custom_channel(name: str, dimension: int) -> CustomChannel:
    """Return the custom channel `name` for vectors of `dimension` values.

    Its R is (1 − cosine) / 2, because the squared distance between two unit vectors is 2 − 2 cosine.
    """
    size, tag = -(-2 * dimension // 16) * 16, struct.pack("<4sI", b"own:", dimension)
    return CustomChannel(name, size, 4 * INT16_NORM**2, DistanceMetric.SQUARED_L2_INT16, dimension=dimension, tag=tag)


def get_dimension(channel: Channel) -> int:
    """Return the number of values in a vector of `channel`."""
    if isinstance(channel, CustomChannel):
        return channel.dimension
    return 8 * channel.size // _BITS_PER_VALUE[channel.metric]


def validate_vectors(array: object, label: str, allow_1d: bool = False) -> NDArray[Any]:
    """Return the user input `array` as (n, dimension) finite, nonzero vectors, or raise `OptionError`.

    `label` names the input in error messages. If `allow_1d` is True, a 1-D array is accepted as a single vector.
    """
    try:
        vectors = np.asarray(array)
    except (TypeError, ValueError, RuntimeError) as error:
        raise OptionError(f"NumPy cannot read {label} as rows of equal length: {error}") from error
    if vectors.dtype.kind not in "fiub":
        raise OptionError(f"Expected real numbers for {label}, got the type {vectors.dtype}.")
    vectors = vectors[None] if allow_1d and vectors.ndim == 1 else vectors
    if vectors.ndim != 2 or not 1 <= vectors.shape[1] <= MAX_DIMENSION:
        raise OptionError(f"Expected rows of 1 to {MAX_DIMENSION:,} values for {label}, got the shape {vectors.shape}.")
    for is_valid, problem in (
        (np.isfinite(vectors).all(axis=1), "has NaN or an infinity"),
        (vectors.any(axis=1), "is all zeros"),
    ):
        if not is_valid.all():
            raise OptionError(
                f"Row {is_valid.argmin()} of {label} {problem}, so its cosine similarity is undefined. "
                "Correct or omit the row."
            )
    return vectors


def quantize_vectors(vectors: NDArray[np.number], channel: Channel) -> UInt8Array:
    """Normalize `vectors` (n, dimension) and quantize them to (n, `channel.size`) bytes, as int16 or 4-bit values."""
    unit_vectors = vectors.astype(np.float64)
    # Dividing by the largest magnitude first prevents overflow and underflow of the squares.
    unit_vectors /= np.abs(unit_vectors).max(axis=1, keepdims=True)
    unit_vectors /= np.linalg.norm(unit_vectors, axis=1, keepdims=True)
    if channel.metric is DistanceMetric.SQUARED_L2_INT16:
        int16_values = np.zeros((len(unit_vectors), channel.size // 2), "<i2")
        int16_values[:, : unit_vectors.shape[1]] = np.rint(unit_vectors * INT16_NORM)
        return int16_values.view(np.uint8)
    levels = np.floor(apply_random_rotation(unit_vectors) / NIBBLE_STEP + 8).clip(0, 15).astype(np.uint8)
    return np.asarray(levels[:, : channel.size] | levels[:, channel.size :] << 4, np.uint8)


def dequantize_vectors(quantized: UInt8Array, channel: Channel) -> Float32Array:
    """Convert `quantized` (n, `channel.size`) to (n, dimension): byte − 128 for an L1 channel, else unit vectors."""
    if channel.metric is DistanceMetric.L1_UINT8:
        return quantized.astype(np.float32) - np.float32(128)
    if channel.metric is DistanceMetric.SQUARED_L2_INT16:
        vectors = quantized.view("<i2")[:, : get_dimension(channel)].astype(np.float32)
    else:
        vectors = (np.hstack([quantized & 15, quantized >> 4]) - np.float32(7.5)) @ _get_rotation_matrix(
            2 * channel.size
        ).T
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True), np.float32)


def apply_random_rotation(unit_vectors: NDArray[np.floating]) -> NDArray[np.floating]:
    """Rotate and scale `unit_vectors` so that each component has approximately a standard normal distribution.

    A model concentrates much of a vector's norm in a few components, which would exceed the 4-bit range. The rotation
    distributes the norm over all components and preserves cosine similarity.
    """
    dimension = unit_vectors.shape[-1]
    return np.asarray(unit_vectors @ _get_rotation_matrix(dimension) * dimension**0.5)


@cache
def _get_rotation_matrix(dimension: int) -> Float32Array:
    """Return an orthogonal matrix: pseudorandom signs, then a DCT-IV. A hash keeps the signs reproducible."""
    signs = 1 - 2.0 * np.unpackbits(np.frombuffer(hashlib.shake_128(b"sqlcbir").digest(dimension // 8), np.uint8))
    positions = np.arange(dimension) + 0.5
    return np.asarray(
        signs[:, None] * np.cos(np.pi / dimension * np.outer(positions, positions)) * (2 / dimension) ** 0.5, np.float32
    )
