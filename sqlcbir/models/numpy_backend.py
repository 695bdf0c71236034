"""Runs a model on the CPU: matrix products in NumPy's BLAS, and the steps between them in single-pass kernels."""

import numpy as np

from sqlcbir.arrays import Float32Array, UInt8Array
from sqlcbir.jit import kernel
from sqlcbir.models.transformer import LAYER_NORM_EPSILON, GeluKind, ImageNetwork, StateDict

# BLAS reaches its peak rate at about this many images.
_BATCH_SIZE = 16
# Permits vectorized sums, but not the assumption that values are finite.
_FASTMATH_FLAGS = {"reassoc", "contract", "arcp", "nsz"}
# GELU(x) = x · (1 + tanh(ax + bx³ + cx⁵)) / 2. For "erf", (a, b, c) is a minimax fit with an error under 3e-5.
_GELU_COEFFICIENTS = {
    "erf": np.array([0.79750788, 0.03700565, -0.00035152], np.float32),
    "tanh": np.array([0.79788456, 0.79788456 * 0.044715, 0], np.float32),
}
# tanh(y) = y · P(y²) / Q(y²), the [9/8] Padé approximant. It exceeds 1 from y = 6.3. Unlike `tanh`, it vectorizes.
_TANH_NUMERATOR = tuple(np.array([1, 990, 135135, 4729725, 34459425], np.float32))
_TANH_DENOMINATOR = tuple(np.array([45, 13860, 945945, 16216200, 34459425], np.float32))
_TANH_LIMIT = np.float32(7)


class NumpyBackend:
    """The `transformer.Backend` of the CPU, in float32. It has no state, so threads can share it."""

    description = "the CPU"

    def run_network(self, network: ImageNetwork, pixels: UInt8Array) -> Float32Array:
        batches = np.split(pixels, range(_BATCH_SIZE, len(pixels), _BATCH_SIZE))
        with np.errstate(all="ignore"):  # The caller rejects outputs that are not finite.
            return np.concatenate(
                [network.forward(self, network.weights, batch / np.float32(127.5) - 1) for batch in batches]
            )

    def multiply_rows(self, rows: Float32Array, weights: StateDict, name: str) -> Float32Array:
        """Apply the matrix of the linear layer `name` to `rows`, which are the tokens of a whole batch."""
        return np.asarray(rows @ weights[f"{name}.weight"].T)

    def apply_linear(self, tokens: Float32Array, weights: StateDict, name: str) -> Float32Array:
        result = self.multiply_rows(tokens.reshape(-1, tokens.shape[-1]), weights, name)
        result += weights[f"{name}.bias"]
        return result.reshape(*tokens.shape[:-1], -1)

    def apply_linear_gelu(self, tokens: Float32Array, weights: StateDict, name: str, gelu: GeluKind) -> Float32Array:
        result = self.multiply_rows(tokens.reshape(-1, tokens.shape[-1]), weights, name)
        _apply_bias_gelu(result, weights[f"{name}.bias"], _GELU_COEFFICIENTS[gelu])
        return result.reshape(*tokens.shape[:-1], -1)

    def apply_linear_residual(
        self, tokens: Float32Array, weights: StateDict, name: str, residual: Float32Array
    ) -> Float32Array:
        result = self.multiply_rows(tokens.reshape(-1, tokens.shape[-1]), weights, name)
        _add_bias_residual(result, weights[f"{name}.bias"], residual.reshape(result.shape))
        return result.reshape(residual.shape)

    def apply_layer_norm(self, tokens: Float32Array, weights: StateDict, name: str) -> Float32Array:
        rows = tokens.reshape(-1, tokens.shape[-1])
        result = np.empty_like(rows)
        _normalize_rows(rows, weights[f"{name}.weight"], weights[f"{name}.bias"], result)
        return result.reshape(tokens.shape)

    def apply_attention(self, queries: Float32Array, keys: Float32Array, values: Float32Array) -> Float32Array:
        # In this memory order, the caller joins the heads without a copy.
        result = np.empty_like(queries, order="K")
        for index in range(len(queries)):  # One item's scores fit in the CPU cache.
            scores = keys[index] @ np.ascontiguousarray(queries[index].mT)
            _center_scores(scores, np.float32(queries.shape[-1] ** -0.5))
            np.exp(scores, out=scores)
            _normalize_scores(scores)
            np.matmul(scores.mT, values[index], out=result[index])
        return result


NUMPY_BACKEND = NumpyBackend()


@kernel(allocates=False, fastmath=_FASTMATH_FLAGS)
def _apply_bias_gelu(rows: Float32Array, bias: Float32Array, coefficients: Float32Array) -> None:
    """Replace each of `rows` with GELU(row + `bias`), for one of `_GELU_COEFFICIENTS`."""
    a, b, c = coefficients[0], coefficients[1], coefficients[2]
    p4, p3, p2, p1, p0 = _TANH_NUMERATOR
    q4, q3, q2, q1, q0 = _TANH_DENOMINATOR
    for row_index in range(len(rows)):
        for index in range(len(bias)):
            x = rows[row_index, index] + bias[index]
            square = min(x * x, np.float32(36))  # Beyond this, tanh is saturated and the fit is not monotonic.
            y = min(max(x * (a + square * (b + square * c)), -_TANH_LIMIT), _TANH_LIMIT)
            z = y * y
            tanh = y * ((((p4 * z + p3) * z + p2) * z + p1) * z + p0) / ((((q4 * z + q3) * z + q2) * z + q1) * z + q0)
            gate = np.float32(0.5) + np.float32(0.5) * tanh
            rows[row_index, index] = x * min(max(gate, np.float32(0)), np.float32(1))


@kernel(allocates=False, fastmath=_FASTMATH_FLAGS)
def _add_bias_residual(rows: Float32Array, bias: Float32Array, residual: Float32Array) -> None:
    for row_index in range(len(rows)):
        for index in range(len(bias)):
            rows[row_index, index] += bias[index] + residual[row_index, index]


@kernel(allocates=False, fastmath=_FASTMATH_FLAGS)
def _normalize_rows(rows: Float32Array, scale: Float32Array, bias: Float32Array, result: Float32Array) -> None:
    """Write the layer normalization of each of `rows` to `result`."""
    width = len(scale)
    for row_index in range(len(rows)):
        mean = variance = np.float32(0)
        for index in range(width):
            mean += rows[row_index, index]
        mean /= np.float32(width)
        for index in range(width):
            deviation = rows[row_index, index] - mean
            variance += deviation * deviation
        factor = np.float32(1) / np.sqrt(variance / np.float32(width) + np.float32(LAYER_NORM_EPSILON))
        for index in range(width):
            result[row_index, index] = (rows[row_index, index] - mean) * factor * scale[index] + bias[index]


@kernel(fastmath=_FASTMATH_FLAGS)
def _center_scores(scores: Float32Array, scale: np.float32) -> None:
    """Subtract each query's maximum from `scores` (head count, key count, query count), and multiply by `scale`."""
    for head in scores:
        maxima = head[0].copy()
        for row in head:
            for index in range(len(row)):
                maxima[index] = max(maxima[index], row[index])
        for row in head:
            for index in range(len(row)):
                # The lower limit prevents subnormal exponentials, which are slow.
                row[index] = max((row[index] - maxima[index]) * scale, np.float32(-40))


@kernel(fastmath=_FASTMATH_FLAGS)
def _normalize_scores(scores: Float32Array) -> None:
    """Scale `scores` (head count, key count, query count), so that those of each query sum to 1."""
    for head in scores:
        factors = np.zeros(head.shape[1], np.float32)
        for row in head:
            for index in range(len(row)):
                factors[index] += row[index]
        for index in range(len(factors)):
            factors[index] = np.float32(1) / factors[index]
        for row in head:
            for index in range(len(row)):
                row[index] *= factors[index]
