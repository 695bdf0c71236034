"""Reads a checkpoint's tensors as float32, whatever their stored type and prefix."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  # Registers bfloat16 with NumPy, which safetensors then uses.
import numpy as np
from safetensors import SafetensorError, safe_open

from sqlcbir.arrays import Float32Array
from sqlcbir.models.checkpoints import WEIGHTS_FILE_NAME, find_tensor_prefix, make_checkpoint_error
from sqlcbir.models.registry import ModelChannel


class WeightsFile:
    """The weights of `channel` in `directory`. Tensor names omit any prefix that fine-tuning added."""

    def __init__(self, directory: Path, channel: ModelChannel) -> None:
        self._path, self._channel = directory / WEIGHTS_FILE_NAME, channel
        with self._open() as file:
            stored_names = file.keys()
            if (prefix := find_tensor_prefix(stored_names, channel)) is None:
                raise ValueError(f"it has no tensor {channel.signature_tensor}")
            self._prefix = prefix
            self.shapes = {
                name.removeprefix(prefix): tuple(file.get_slice(name).get_shape())
                for name in stored_names
                if name.startswith(prefix)
            }

    def require_shapes(self, expected_shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Raise ModelError unless the file has each tensor in `expected_shapes`, with that shape."""
        for name, expected_shape in expected_shapes.items():
            if (shape := self.shapes.get(name)) != expected_shape:
                reason = f"{name} has the shape {shape}, not {expected_shape}" if shape else f"it has no tensor {name}"
                raise make_checkpoint_error(self._path, self._channel.repository, reason)

    def read_tensors(self, prefix: str = "") -> dict[str, Float32Array]:
        """Return the tensors whose names start with `prefix`."""
        # Unlike a memory map, pread leaves no second copy resident.
        with self._open("pread") as file:
            return {
                name: file.get_tensor(self._prefix + name).astype(np.float32, copy=False)
                for name in self.shapes
                if name.startswith(prefix)
            }

    def read_rows(self, name: str, indices: list[int]) -> Float32Array:
        """Return the rows at `indices` of the matrix `name`, without reading the others."""
        with self._open() as file:
            matrix = file.get_slice(self._prefix + name)
            return np.vstack([matrix[index : index + 1] for index in indices]).astype(np.float32)

    def require_finite(self, outputs: Float32Array) -> Float32Array:
        """Return the model's `outputs`, or raise ModelError if one is NaN or infinite."""
        if not np.isfinite(outputs).all():
            raise make_checkpoint_error(self._path, self._channel.repository, "its outputs are not finite")
        return outputs

    @contextmanager
    def _open(self, backend: str = "mmap") -> Iterator[Any]:
        try:
            with safe_open(self._path, "numpy", backend=backend) as file:
                yield file
        except (AttributeError, OSError, SafetensorError, TypeError, ValueError) as error:
            raise make_checkpoint_error(self._path, self._channel.repository, str(error)) from error
