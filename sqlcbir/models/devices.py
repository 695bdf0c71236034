"""Selects the device that runs a model during an ingest. A query is a single image, so it uses float32 on the CPU."""

import logging
import os
import platform
import re
import sys
import threading
from contextlib import suppress
from functools import lru_cache
from importlib.util import find_spec

import numpy as np
from PIL import Image

from sqlcbir.arrays import Float32Array
from sqlcbir.descriptors.serialization.blob import TAG_SIZE
from sqlcbir.descriptors.serialization.quantization import dequantize_vectors
from sqlcbir.errors import ModelError, OptionError
from sqlcbir.models.loader import ModelEncoder
from sqlcbir.models.numpy_backend import NUMPY_BACKEND
from sqlcbir.models.registry import ModelChannel
from sqlcbir.models.transformer import Backend

# The files of NVIDIA's driver on Linux, WSL and Windows, and of AMD's, which PyTorch also calls "cuda".
_CUDA_DRIVER_PATHS = "/dev/nvidiactl", "/dev/dxg", r"%SystemRoot%\System32\nvcuda.dll", "/dev/kfd"
# Between a backend's stored embeddings and those of float32. float16 gives over 0.995, and int8 about 0.99.
_MIN_TRIAL_COSINE = 0.98

_selection_lock = threading.Lock()


def parse_device(device: object) -> str:
    """Return `device` if it is a valid device name, or raise OptionError."""
    if not isinstance(device, str) or not re.fullmatch(r"auto|cpu|mps|cuda(:(0|[1-9][0-9]?))?", device):
        raise OptionError(f"Expected auto, cpu, cuda, cuda:N or mps for device, got {device!r}.")
    return device


def select_backend(channel: ModelChannel, encoder: ModelEncoder, device: str) -> Backend:
    """Return the backend for `encoder` on `device`. A GPU or int8 must pass a trial batch, once per process.

    If a GPU fails, "auto" logs a warning and selects the CPU. An explicit `device` raises ModelError.
    """
    with _selection_lock:
        return _select_backend(channel, encoder, device)


@lru_cache(maxsize=4)
def _select_backend(channel: ModelChannel, encoder: ModelEncoder, device: str) -> Backend:
    if device not in ("auto", "cpu"):
        return _open_gpu(channel, encoder, device)
    if device == "auto" and find_spec("torch") and (gpu := _detect_gpu()):
        try:
            return _open_gpu(channel, encoder, gpu)
        except ModelError as error:
            logging.getLogger("sqlcbir").warning("The %s model does not use the GPU. %s", channel.name, error)
    # On other processors, int8 is not known to be faster than NumPy's BLAS.
    if channel.allows_int8 and platform.machine().lower() in ("x86_64", "amd64"):
        with suppress(ImportError):
            from sqlcbir.models.int8_backend import Int8Backend

            # A fine-tuned model may be more sensitive to quantization.
            if _run_trial(channel, encoder, backend := Int8Backend(), backend) >= _MIN_TRIAL_COSINE:
                return backend
    return NUMPY_BACKEND


def _detect_gpu() -> str | None:
    """Return the kind of GPU that this computer may have, without importing PyTorch, which takes seconds."""
    if sys.platform == "darwin" and platform.machine() == "arm64":
        return "mps"
    return "cuda" if any(os.path.exists(os.path.expandvars(path)) for path in _CUDA_DRIVER_PATHS) else None


def _open_gpu(channel: ModelChannel, encoder: ModelEncoder, device: str) -> Backend:
    """Return a backend on `device`, or raise ModelError unless its embeddings of a trial batch match the CPU's."""
    try:
        from sqlcbir.models.torch_backend import TorchBackend
    except (ImportError, OSError) as error:
        raise ModelError(
            f"The device {device} needs PyTorch ({error}). Install it: pip install 'sqlcbir[gpu]'."
        ) from error
    backend = TorchBackend(device)
    if not (cosine := _run_trial(channel, encoder, backend, NUMPY_BACKEND)) >= _MIN_TRIAL_COSINE:
        raise ModelError(f"The device {device} gave wrong embeddings (cosine {cosine:.3f}). Use --device cpu.")
    return backend


def _run_trial(channel: ModelChannel, encoder: ModelEncoder, backend: Backend, reference: Backend) -> float:
    """Embed generated images on `reference` and then on `backend`, and return the lowest cosine between the results.

    An `Int8Backend` is its own reference, because its first batch runs in float32.
    """
    gradient = Image.radial_gradient("L")
    fractal_detail = Image.effect_mandelbrot(gradient.size, (-0.76, 0.09, -0.73, 0.12), 200)
    images = [
        Image.effect_mandelbrot(gradient.size, (-2, -1.5, 1, 1.5), 50),
        gradient,
        Image.new("RGB", gradient.size, (9, 9, 12)),
        Image.merge("RGB", [fractal_detail, Image.linear_gradient("L"), gradient]),
    ]
    model_inputs = [encoder.preprocess(image.convert("RGB")) for image in images]
    expected = _decode_unit_vectors(channel, encoder.embed(model_inputs, reference))
    actual = _decode_unit_vectors(channel, encoder.embed(model_inputs, backend))
    return float(np.vecdot(actual, expected).min())


def _decode_unit_vectors(channel: ModelChannel, sections: list[bytes]) -> Float32Array:
    quantized = np.stack([np.frombuffer(section, np.uint8, offset=TAG_SIZE) for section in sections])
    vectors = dequantize_vectors(quantized, channel)
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12))
