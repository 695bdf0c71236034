"""The pre-norm transformer encoder of every model, written against a `Backend`. Tests compare it with transformers.

`tokens` has the shape (batch, sequence length, width). `weights` is keyed by the tensor names of SigLIP's checkpoint.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Protocol

from sqlcbir.arrays import Float32Array, UInt8Array

type Tensor = Any  # A NumPy array or a PyTorch tensor. Only the operators and methods that both have are used.
type StateDict = Mapping[str, Tensor]
type GeluKind = Literal["erf", "tanh"]  # The exact function, or its usual approximation.

LAYER_COUNT, HEAD_SIZE, LAYER_NORM_EPSILON = 12, 64, 1e-6


class ImageNetwork(NamedTuple):
    """A model's float32 `weights`, and its function from standardized pixels to outputs."""

    weights: StateDict
    forward: Callable[[Backend, StateDict, Tensor], Tensor]
    """Takes a backend, its copy of `weights`, and pixels in [-1, 1] of shape (batch, side, side, 3)."""


class Backend(Protocol):
    """An array library on one device. Each `name` is a layer whose tensors are NAME.weight and NAME.bias."""

    @property
    def description(self) -> str:
        """The device, as it is shown to the user."""

    def run_network(self, network: ImageNetwork, pixels: UInt8Array) -> Float32Array:
        """Return the outputs of `network` for `pixels`, of shape (image count, side, side, 3), computed in batches."""

    def apply_linear(self, tokens: Tensor, weights: StateDict, name: str) -> Tensor:
        """Apply a linear layer to the last axis of `tokens`."""

    def apply_linear_gelu(self, tokens: Tensor, weights: StateDict, name: str, gelu: GeluKind) -> Tensor:
        """Apply a linear layer, and then GELU."""

    def apply_linear_residual(self, tokens: Tensor, weights: StateDict, name: str, residual: Tensor) -> Tensor:
        """Apply a linear layer, and add `residual`."""

    def apply_layer_norm(self, tokens: Tensor, weights: StateDict, name: str) -> Tensor:
        """Apply a layer normalization to the last axis of `tokens`."""

    def apply_attention(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Return the scaled dot-product attention. Every shape is (batch, head count, sequence length, head size)."""


def split_into_patches(pixels: Tensor, patch_side: int) -> Tensor:
    """Reshape `pixels` (batch, side, side, 3) to (batch, patch count, `patch_side`² · 3), both in row-major order."""
    grid_side = pixels.shape[1] // patch_side
    patches = pixels.reshape(-1, grid_side, patch_side, grid_side, 3 * patch_side).swapaxes(2, 3)
    return patches.reshape(len(pixels), grid_side**2, -1)


def flatten_patch_kernel(kernel: Float32Array) -> Float32Array:
    """Convert a convolution's `kernel` (width, 3, side, side) to the matrix that applies to `split_into_patches`."""
    return kernel.transpose(0, 2, 3, 1).reshape(len(kernel), -1)


def apply_encoder(backend: Backend, tokens: Tensor, weights: StateDict, gelu: GeluKind) -> Tensor:
    """Apply every encoder layer in `weights` to `tokens`."""
    for index in range(LAYER_COUNT):
        tokens = apply_encoder_layer(backend, tokens, weights, f"encoder.layers.{index}", gelu)
    return tokens


def apply_encoder_layer(backend: Backend, tokens: Tensor, weights: StateDict, name: str, gelu: GeluKind) -> Tensor:
    """Apply the encoder layer `name`: self-attention and then the MLP, each with a residual connection."""
    normalized = backend.apply_layer_norm(tokens, weights, f"{name}.layer_norm1")
    queries, keys, values = (
        backend.apply_linear(normalized, weights, f"{name}.self_attn.{part}_proj") for part in "qkv"
    )
    heads = backend.apply_attention(split_heads(queries), split_heads(keys), split_heads(values))
    attended = heads.swapaxes(1, 2).reshape(tokens.shape)
    tokens = backend.apply_linear_residual(attended, weights, f"{name}.self_attn.out_proj", tokens)
    return apply_mlp_block(backend, tokens, weights, f"{name}.layer_norm2", f"{name}.mlp", gelu)


def apply_mlp_block(
    backend: Backend, tokens: Tensor, weights: StateDict, norm_name: str, mlp_name: str, gelu: GeluKind
) -> Tensor:
    """Return `tokens` plus the output of the two-layer MLP `mlp_name` after the normalization `norm_name`."""
    normalized = backend.apply_layer_norm(tokens, weights, norm_name)
    hidden = backend.apply_linear_gelu(normalized, weights, f"{mlp_name}.fc1", gelu)
    return backend.apply_linear_residual(hidden, weights, f"{mlp_name}.fc2", tokens)


def split_heads(tokens: Tensor) -> Tensor:
    """Return a view of `tokens` with the shape (batch, head count, sequence length, head size)."""
    return tokens.reshape(*tokens.shape[:2], -1, HEAD_SIZE).swapaxes(1, 2)


def get_layer_shapes(name: str, *weight_shape: int) -> dict[str, tuple[int, ...]]:
    """Return the tensor shapes of the linear, convolution or normalization layer `name`, by tensor name."""
    return {f"{name}.weight": weight_shape, f"{name}.bias": weight_shape[:1]}


def get_mlp_block_shapes(norm_name: str, mlp_name: str, width: int) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the tensors that `apply_mlp_block` reads, by tensor name."""
    return (
        get_layer_shapes(norm_name, width)
        | get_layer_shapes(f"{mlp_name}.fc1", 4 * width, width)
        | get_layer_shapes(f"{mlp_name}.fc2", width, 4 * width)
    )


def get_encoder_shapes(width: int) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the tensors that `apply_encoder` reads, by tensor name."""
    shapes = get_layer_shapes("layer_norm1", width) | get_mlp_block_shapes("layer_norm2", "mlp", width)
    for part in "q", "k", "v", "out":
        shapes |= get_layer_shapes(f"self_attn.{part}_proj", width, width)
    return {f"encoder.layers.{index}.{name}": shape for index in range(LAYER_COUNT) for name, shape in shapes.items()}
