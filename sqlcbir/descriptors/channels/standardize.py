"""Whitening and quantization of measurements into bytes that are compared by unweighted L1 distance.

Each block of measurements x becomes

    y = M (x − mean)        byte = 128 + gain · y / (|y|₁ + NORM_OFFSET) ^ norm_exponent

`mean` is the mean over typical photos. M removes most of the correlation within the block, so that a property that
affects many values, such as the amount of texture, is not counted repeatedly. The division reduces hubness: without it,
images near the mean would appear in every search. `mean`, M and the spread from which `gain` is derived are constants
in calibration.json, which benchmarks/calibrate.py writes. They are invariant to rotation and reflection.
"""

import json
import math
from collections.abc import Iterable
from importlib import resources

import numpy as np

from sqlcbir.arrays import Float32Array, IndexArray, UInt8Array
from sqlcbir.descriptors.channels.blocks import MeasurementBlock
from sqlcbir.jit import kernel

# M is scaled so that the mean of |y|₁ is 1. This offset limits noise amplification in a block that is near the mean.
NORM_OFFSET = 0.05


class Standardizer:
    """Quantizes the measurements of consecutive blocks.

    `blocks` pairs each block with its target mean L1 distance between unrelated photos.
    """

    def __init__(self, blocks: Iterable[tuple[MeasurementBlock, float]]) -> None:
        calibration = json.loads(resources.files(__package__).joinpath("calibration.json").read_bytes())
        self._names: list[str] = []
        sizes, means, matrices, gains, exponents = [], [], [], [], []
        for block, distance in blocks:
            constants = calibration[block.name]
            self._names.append(block.name)
            sizes.append(math.prod(block.shape))
            means.append(constants["mean"])
            matrix = constants["matrix"] if block.decorrelated else np.eye(sizes[-1]) * constants["matrix"]
            matrices.append(np.ravel(matrix))
            gains.append(distance / constants["spread"])
            exponents.append(block.norm_exponent)
        self._sizes = np.array(sizes)
        self._means = np.concatenate(means, dtype=np.float32)
        self._matrices = np.concatenate(matrices, dtype=np.float32)
        self._gains = np.array(gains, np.float32)
        self._exponents = np.array(exponents, np.float32)

    def quantize(self, measurements: Float32Array) -> UInt8Array:
        """Return one byte for each of `measurements`, the concatenated values of all blocks."""
        out = np.empty(len(measurements), np.uint8)
        constants = self._sizes, self._means, self._matrices, self._gains, self._exponents
        _standardize_blocks(measurements, *constants, np.zeros_like(measurements), out)
        return out

    def compute_inverse_transform(self, block_name: str) -> tuple[int, Float32Array, Float32Array]:
        """Return (start offset, mean, factors), which recover the measurements x of the block `block_name`.

        With b = byte − 128, x = mean + b · factors[Σ |b|]. The block must not be decorrelated.
        """
        block_index = self._names.index(block_name)
        start, size, gain = (
            int(self._sizes[:block_index].sum()),
            int(self._sizes[block_index]),
            self._gains[block_index],
        )
        norm = scaled_norm = np.arange(128 * size + 1) / gain
        for _ in range(20):  # Fixed-point iteration that converges to |y|₁.
            norm = scaled_norm * (norm + NORM_OFFSET) ** self._exponents[block_index]
        scale = gain * self._matrices[np.square(self._sizes[:block_index]).sum()]
        factors = (norm + NORM_OFFSET) ** self._exponents[block_index] / scale
        return start, self._means[start : start + size], factors.astype(np.float32)


@kernel()
def _standardize_blocks(
    measurements: Float32Array,
    sizes: IndexArray,
    means: Float32Array,
    matrices: Float32Array,
    gains: Float32Array,
    exponents: Float32Array,
    whitened: Float32Array,
    out: UInt8Array,
) -> None:
    """Apply the module's formula to each block and write the bytes to `out`. `whitened` is zeroed scratch space."""
    start = matrix_offset = 0
    for block in range(len(sizes)):
        size = sizes[block]
        y = whitened[start : start + size]
        for i in range(start, start + size):
            centered, column = measurements[i] - means[i], matrices[matrix_offset : matrix_offset + size]
            for j in range(size):
                y[j] += centered * column[j]
            matrix_offset += size
        norm = NORM_OFFSET
        for j in range(size):
            norm += abs(y[j])
        gain = gains[block] / norm ** exponents[block]
        for j in range(size):
            out[start + j] = int(min(max(128.5 + gain * y[j], 0.0), 255.0))
        start += size
