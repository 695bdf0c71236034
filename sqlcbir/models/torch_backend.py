"""Runs a model on a GPU through PyTorch. No other module imports PyTorch."""

import threading

import numpy as np
import torch
from torch.nn import functional

from sqlcbir.arrays import Float32Array, UInt8Array
from sqlcbir.errors import ModelError
from sqlcbir.models.transformer import LAYER_NORM_EPSILON, GeluKind, ImageNetwork, StateDict, Tensor

# PyTorch raises a plain RuntimeError on Apple's GPUs, and if cuBLAS cannot allocate its workspace.
_OUT_OF_MEMORY_MESSAGES = "out of memory", "alloc_failed"


class TorchBackend:
    """The `transformer.Backend` of one network on the PyTorch `device`, which keeps a copy of the weights.

    `batch_size` halves whenever the device runs out of memory. `dtype` changes to float32 if float16 overflows.
    """

    def __init__(self, device: str) -> None:
        self.batch_size, self.dtype = 256, torch.float16
        self._device = device
        self._weights: StateDict = {}
        self._lock = threading.Lock()

    @property
    def description(self) -> str:
        is_cuda = self._device.startswith("cuda")
        return f"{self._device} ({torch.cuda.get_device_name(self._device)})" if is_cuda else self._device

    def run_network(self, network: ImageNetwork, pixels: UInt8Array) -> Float32Array:
        outputs = []
        with self._lock, torch.inference_mode():
            while len(pixels):
                batch = pixels[: self.batch_size]
                try:
                    output = self._run_batch(network, batch)
                except (AssertionError, RuntimeError) as error:  # A build without CUDA raises AssertionError.
                    message = str(error).strip().partition("\n")[0].rstrip(".")
                    if len(batch) == 1 or not any(text in message.lower() for text in _OUT_OF_MEMORY_MESSAGES):
                        raise ModelError(f"The device {self._device} failed: {message}. Use --device cpu.") from error
                    self.batch_size = len(batch) // 2
                    continue
                if self.dtype == torch.float16 and not np.isfinite(output).all():
                    self.dtype, self._weights = torch.float32, {}
                else:
                    outputs.append(output)
                    pixels = pixels[len(batch) :]
        return np.concatenate(outputs)

    def _run_batch(self, network: ImageNetwork, pixels: UInt8Array) -> Float32Array:
        self._weights = self._weights or {
            name: torch.from_numpy(array).to(self._device, self.dtype) for name, array in network.weights.items()
        }
        standardized = (torch.from_numpy(pixels).to(self._device).float() / 127.5 - 1).to(self.dtype)
        return np.asarray(network.forward(self, self._weights, standardized).float().cpu().numpy())

    def apply_linear(self, tokens: Tensor, weights: StateDict, name: str) -> Tensor:
        return functional.linear(tokens, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def apply_linear_gelu(self, tokens: Tensor, weights: StateDict, name: str, gelu: GeluKind) -> Tensor:
        return functional.gelu(
            self.apply_linear(tokens, weights, name), approximate="tanh" if gelu == "tanh" else "none"
        )

    def apply_linear_residual(self, tokens: Tensor, weights: StateDict, name: str, residual: Tensor) -> Tensor:
        return self.apply_linear(tokens, weights, name).add_(residual)

    def apply_layer_norm(self, tokens: Tensor, weights: StateDict, name: str) -> Tensor:
        scale, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
        return functional.layer_norm(tokens, scale.shape, scale, bias, LAYER_NORM_EPSILON)

    def apply_attention(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(queries, keys, values)
