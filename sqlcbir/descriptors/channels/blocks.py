"""Blocks, the parts of a channel. A block is a group of related measurements, such as the bins of a histogram."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sqlcbir.arrays import Float32Array, Float64Array, IndexArray
from sqlcbir.descriptors.channels.structure_tensor import GradientFeatures
from sqlcbir.descriptors.orientation import apply_orientation


class ChannelInputs(NamedTuple):
    """The intermediate representations of an image, computed once for all channels."""

    luv: Float32Array  # The planes L, u and v, with side `color.LUV_SIDE`.
    half_luv: Float32Array  # `luv` at half resolution.
    gradients: GradientFeatures
    region_fractions: Float64Array  # The area fraction of each mean-shift region.
    centroids: Float64Array  # The 18 centroid distances.


def permute_identity(indexes: IndexArray, orientation: int) -> IndexArray:
    """Return `indexes` unchanged, for measurements that are invariant to `orientation`."""
    return indexes


def permute_relative_angles(indexes: IndexArray, orientation: int) -> IndexArray:
    """Permute a last axis of angles that are relative to an image feature. Only mirroring reverses it."""
    return np.roll(indexes[..., ::-1], 1, axis=-1) if orientation >= 4 else indexes


def permute_directions(indexes: IndexArray, orientation: int) -> IndexArray:
    """Permute a last axis of line directions over 180°. A 90° rotation shifts it by half its length."""
    return np.roll(permute_relative_angles(indexes, orientation), orientation % 2 * indexes.shape[-1] // 2, axis=-1)


def permute_cells_and_directions(indexes: IndexArray, orientation: int) -> IndexArray:
    """Permute `indexes` of shape (rows, columns, line directions) for `orientation`."""
    return apply_orientation(permute_directions(indexes, orientation), orientation)


class MeasurementBlock(NamedTuple):
    """The shape of a block, and its parameters for `Standardizer`."""

    name: str
    shape: tuple[int, ...]
    # Fraction of the channel's mean distance between unrelated photos. A channel's weights sum to 1.
    weight: float
    # Maps (indexes of `shape`, orientation) to the source index of each value of the reoriented image.
    permute: Callable[[IndexArray, int], IndexArray] = permute_identity
    decorrelated: bool = True
    # The block's deviation from the mean is divided by its L1 norm raised to this power.
    norm_exponent: float = 0.6
