"""Runs a model on an x86-64 CPU with its matrix products in 8 bits, through the `Gemm` layer of ncnn.

Each token and each output has its own scale. Some input features are far larger than the others, so part of each
feature's range is first moved into the weights, as in SmoothQuant. A calibration batch gives those ranges.
"""

import os
import struct

import ncnn
import numpy as np

from sqlcbir.arrays import Float32Array
from sqlcbir.concurrency import CPU_COUNT
from sqlcbir.models.numpy_backend import NumpyBackend
from sqlcbir.models.transformer import StateDict

# The share of an input feature's range that moves into the weights.
_SMOOTHING_EXPONENT = 0.5
# Quantizing these too would lower SigLIP's cosine with float32 from 0.998 to 0.994, and to 0.96 on a plain red image.
_FLOAT_LAYERS = "encoder.layers.0.mlp.fc2", "encoder.layers.1.mlp.fc2"
# In ncnn's weight format, this marker starts an int8 array.
_INT8_MARKER = struct.pack("<I", 0x000D4B38)

# Reusing buffers avoids page faults, which would take a third of the time. This allocator is thread-safe.
_allocator = ncnn.PoolAllocator()


class Int8Backend(NumpyBackend):
    """The `transformer.Backend` of one network, with its encoder's matrices in int8.

    The first batch is the calibration, and runs in float32. After it, threads can share the backend.
    """

    description = "the CPU, in 8 bits"

    def __init__(self) -> None:
        self._matrices: dict[str, _QuantizedMatrix] = {}

    def multiply_rows(self, rows: Float32Array, weights: StateDict, name: str) -> Float32Array:
        if matrix := self._matrices.get(name):
            return matrix.multiply_rows(rows)
        if name.startswith("encoder.") and name not in _FLOAT_LAYERS:
            # The MLP's hidden features are sparse, so a few images do not give their ranges.
            input_ranges = None if name.endswith("fc2") else np.abs(rows).max(axis=0)
            self._matrices[name] = _QuantizedMatrix(weights[f"{name}.weight"], input_ranges)
        return super().multiply_rows(rows, weights, name)


class _QuantizedMatrix:
    """`matrix` (output size, input size) in int8. `input_ranges` has each input's largest magnitude, if it is known."""

    def __init__(self, matrix: Float32Array, input_ranges: Float32Array | None) -> None:
        self._input_scales = None
        if input_ranges is not None:
            weight_ranges = np.abs(matrix).max(axis=0).clip(1e-6)
            factors = input_ranges.clip(1e-2) ** _SMOOTHING_EXPONENT / weight_ranges ** (1 - _SMOOTHING_EXPONENT)
            matrix, self._input_scales = matrix * factors, 1 / factors
        self._output_scales = np.abs(matrix).max(axis=1).clip(1e-12) / 127
        quantized = np.rint(matrix / self._output_scales[:, None]).astype(np.int8)
        # ncnn refers to this buffer without copying it. The float is its scale for the whole matrix.
        self._serialized = _INT8_MARKER + quantized.tobytes() + struct.pack("<f", 1)
        self._net = ncnn.Net()
        options = self._net.opt
        options.use_packing_layout = options.use_bf16_storage = options.use_fp16_storage = False
        options.num_threads = min(options.num_threads, _read_thread_limit())
        # The parameters are: 3, transposed weights; 5, constant weights; 6 and 10, no bias; 8 and 9, sizes; 18, int8.
        parameters = f"3=1 5=1 6=1 10=-1 8={len(matrix)} 9={matrix.shape[1]} 18=2"
        self._net.load_param_mem(f"7767517\n2 2\nInput input 0 1 rows\nGemm gemm 1 1 rows product {parameters}\n")
        self._net.load_model_mem(self._serialized)

    def multiply_rows(self, rows: Float32Array) -> Float32Array:
        """Return `rows` · matrixᵀ."""
        rows = np.ascontiguousarray(rows if self._input_scales is None else rows * self._input_scales)
        extractor = self._net.create_extractor()
        extractor.set_blob_allocator(_allocator)
        extractor.set_workspace_allocator(_allocator)
        extractor.input("rows", ncnn.Mat(rows))
        status, output = extractor.extract("product")
        if status:
            raise MemoryError(f"ncnn's Gemm layer failed with the status {status}.")
        product: Float32Array = np.asarray(output)
        product *= self._output_scales
        return product


def _read_thread_limit() -> int:
    """Return the thread count that the environment sets for NumPy's BLAS, which ncnn would ignore."""
    value = os.environ.get("OPENBLAS_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(value)) if value.isdecimal() else CPU_COUNT
