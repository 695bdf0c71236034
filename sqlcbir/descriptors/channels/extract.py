"""Extraction of the four built-in channels: the 384 concatenated bytes that the `blend` method compares."""

import math
from functools import cache
from importlib import import_module

import numpy as np

from sqlcbir.arrays import Float32Array, Float64Array, IndexArray, UInt8Array
from sqlcbir.descriptors.channels import color
from sqlcbir.descriptors.channels.blocks import ChannelInputs
from sqlcbir.descriptors.channels.registry import CHANNEL_NAMES, CHANNELS, MEAN_UNRELATED_DISTANCE
from sqlcbir.descriptors.channels.standardize import Standardizer
from sqlcbir.descriptors.channels.structure_tensor import compute_gradient_features
from sqlcbir.descriptors.ops.luv import convert_to_luv
from sqlcbir.descriptors.ops.pooling import pool_2x2
from sqlcbir.descriptors.ops.resample import resample_area
from sqlcbir.descriptors.orientation import ORIENTATIONS
from sqlcbir.descriptors.segmentation import Regions

_CHANNEL_MODULES = {name: import_module(f"{__package__}.{name}") for name in CHANNEL_NAMES}
BLOCKS = {name: module.BLOCKS for name, module in _CHANNEL_MODULES.items()}


def extract_channels(pixels: UInt8Array, regions: Regions, centroids: Float64Array) -> UInt8Array:
    """Return the 384 channel bytes of the RGB image `pixels` (rows, columns, 3), which may have any size.

    `regions` is the image's mean-shift segmentation, and `centroids` holds its 18 centroid distances.
    """
    return _get_standardizer().quantize(measure_channels(pixels, regions, centroids))


def measure_channels(pixels: UInt8Array, regions: Regions, centroids: Float64Array) -> Float32Array:
    """Return the 384 raw float32 measurements that `extract_channels` quantizes, in the order of `BLOCKS`."""
    luv = convert_to_luv(resample_area(pixels, color.LUV_SIDE, color.LUV_SIDE))
    inputs = ChannelInputs(luv, pool_2x2(luv), compute_gradient_features(pixels), regions.area_fractions, centroids)
    blocks = [block for module in _CHANNEL_MODULES.values() for block in module.measure_blocks(inputs)]
    return np.concatenate(blocks, axis=None, dtype=np.float32)


@cache
def get_channel_permutations() -> IndexArray:
    """Return read-only (8, 384) `permutations`, one for each orientation.

    The bytes of `apply_orientation(image, o)` equal `channels[permutations[o]]`, up to rounding.
    """
    parts, start = [], 0
    for channel in CHANNELS:
        for block in BLOCKS[channel.name]:
            indexes = start + np.arange(math.prod(block.shape)).reshape(block.shape)
            parts.append([block.permute(indexes, orientation).ravel() for orientation in range(len(ORIENTATIONS))])
            start += indexes.size
    permutations = np.hstack(parts)
    permutations.flags.writeable = False
    return permutations


@cache
def get_inverse_transform(block_name: str) -> tuple[int, Float32Array, Float32Array]:
    """Return the cached result of `Standardizer.compute_inverse_transform` for `block_name`."""
    return _get_standardizer().compute_inverse_transform(block_name)


@cache
def _get_standardizer() -> Standardizer:
    return Standardizer(
        (block, block.weight * MEAN_UNRELATED_DISTANCE * channel.scale)
        for channel in CHANNELS
        for block in BLOCKS[channel.name]
    )
