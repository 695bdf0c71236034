"""The DINOv2-small encoder, which computes a 384-byte embedding of an image.

The model's reference preprocessing gives 16 × 16 patches. This encoder uses 11 × 11 without the corners, 109 in total,
because inference time is nearly proportional to the patch count. The embedding is

    128 + gain · unit(unit(class token) + patch_weight · unit(mean of the patch tokens)).
"""

import hashlib
import json
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from sqlcbir.arrays import Float32Array
from sqlcbir.descriptors.serialization.blob import TAG_SIZE
from sqlcbir.models.numpy_backend import NUMPY_BACKEND
from sqlcbir.models.preprocessing import crop_center_square
from sqlcbir.models.registry import MODEL_CHANNELS
from sqlcbir.models.transformer import (
    LAYER_COUNT,
    Backend,
    ImageNetwork,
    StateDict,
    Tensor,
    apply_encoder,
    flatten_patch_kernel,
    get_encoder_shapes,
    get_layer_shapes,
    split_into_patches,
)
from sqlcbir.models.weights import WeightsFile

_WIDTH, _TRAINED_GRID_SIDE = 384, 37
_PATCH_SIDE = 14
_GRID_SIDE = 11
_INPUT_SIDE = _GRID_SIDE * _PATCH_SIDE
# Maximum distance of a retained patch from the centre, in patches. Dropping three patches at each corner saves 10% of
# the time and costs 0.002 mAP.
_MAX_PATCH_RADIUS = 6
# The class token discriminates objects. A small weight on the patch tokens improves scenes at no cost to objects.
_PATCH_WEIGHT = 0.25
# A component of a unit vector has a standard deviation of 0.05, so a byte spans ±6 standard deviations.
_QUANTIZATION_GAIN = 400
# Hashed into the tag, keys included.
_SETTINGS = {
    "side": _INPUT_SIDE,
    "radius": _MAX_PATCH_RADIUS,
    "patch_weight": _PATCH_WEIGHT,
    "gain": _QUANTIZATION_GAIN,
}

_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)

# The patch of each token. The class token takes the place of patch 0, which is a dropped corner.
_PATCH_INDICES = [
    0,
    *np.flatnonzero(np.hypot(*(np.indices((_GRID_SIDE,) * 2) - _GRID_SIDE // 2)) <= _MAX_PATCH_RADIUS).tolist(),
]
# Substitutions from the tensor names of the Hub's checkpoint and of transformers' modules to those of `apply_encoder`.
_NAME_SUBSTITUTIONS = {
    r"^encoder\.layer\.": "encoder.layers.",
    r"\.norm(\d)\.": r".layer_norm\1.",
    r"\.attention\.(?:attention\.)?([qkv])(?:uery|ey|alue|_proj)\.": r".self_attn.\1_proj.",
    r"\.attention\.(output\.dense|o_proj)\.": ".self_attn.out_proj.",
}
_PATCH_LAYER = "embeddings.patch_embeddings.projection"
# Each LayerScale vector, with the linear layer whose outputs it scales.
_SCALED_LAYERS = {
    f"encoder.layers.{index}.layer_scale{number}.lambda1": f"encoder.layers.{index}.{name}"
    for index in range(LAYER_COUNT)
    for number, name in [(1, "self_attn.out_proj"), (2, "mlp.fc2")]
}
_TENSOR_SHAPES = {
    "embeddings.cls_token": (1, 1, _WIDTH),
    "embeddings.position_embeddings": (1, 1 + _TRAINED_GRID_SIDE**2, _WIDTH),
    **get_layer_shapes(_PATCH_LAYER, _WIDTH, 3, _PATCH_SIDE, _PATCH_SIDE),
    **get_encoder_shapes(_WIDTH),
    **dict.fromkeys(_SCALED_LAYERS, (_WIDTH,)),
    **get_layer_shapes("layernorm", _WIDTH),
}


class Dinov2Encoder:
    """The `loader.ModelEncoder` of the `subject` channel, loaded from the checkpoint in `directory`."""

    settings = _SETTINGS

    def __init__(self, directory: Path) -> None:
        self.preprocess = partial(crop_center_square, side=_INPUT_SIDE)
        self._file = WeightsFile(directory, MODEL_CHANNELS["subject"])
        stored_names = {_normalize_name(name): name for name in self._file.shapes}
        self._file.require_shapes({stored_names.get(name, name): shape for name, shape in _TENSOR_SHAPES.items()})
        tensors = self._file.read_tensors()
        self.tag = _compute_tag(tensors)
        weights = {name: tensors[stored_names[name]] for name in _TENSOR_SHAPES}
        self._network = ImageNetwork(_fold_constants(weights), _compute_pooled_tokens)

    def embed(self, model_inputs: Sequence[Image.Image], backend: Backend = NUMPY_BACKEND) -> list[bytes]:
        """Return the tag followed by 384 bytes for each of `model_inputs`."""
        pooled = self._file.require_finite(backend.run_network(self._network, np.array(model_inputs)))
        class_tokens, patch_means = _normalize_vectors(pooled).swapaxes(0, 1)
        vectors = _normalize_vectors(class_tokens + _PATCH_WEIGHT * patch_means)
        quantized = np.rint(128 + _QUANTIZATION_GAIN * vectors).clip(0, 255).astype(np.uint8)
        return [self.tag + row.tobytes() for row in quantized]


def _compute_pooled_tokens(backend: Backend, weights: StateDict, pixels: Tensor) -> Tensor:
    """Return the class token and the mean patch token of each image in `pixels`: shape (batch, 2, 384)."""
    patches = split_into_patches(pixels * weights["pixel_scale"] + weights["pixel_offset"], _PATCH_SIDE)
    tokens = backend.apply_linear(patches[:, _PATCH_INDICES], weights, _PATCH_LAYER)
    tokens[:, 0] = weights["embeddings.cls_token"][0]
    tokens += weights["embeddings.position_embeddings"]
    tokens = backend.apply_layer_norm(apply_encoder(backend, tokens, weights, "erf"), weights, "layernorm")
    tokens[:, 1] = tokens[:, 1:].mean(1)
    return tokens[:, :2]


def _fold_constants(weights: dict[str, Float32Array]) -> StateDict:
    """Precompute, in place, the steps that depend only on the checkpoint's `weights`, and return them."""
    for scale_name, layer_name in _SCALED_LAYERS.items():
        scale = weights.pop(scale_name)
        weights[f"{layer_name}.weight"] *= scale[:, None]
        weights[f"{layer_name}.bias"] *= scale
    weights[f"{_PATCH_LAYER}.weight"] = flatten_patch_kernel(weights[f"{_PATCH_LAYER}.weight"])
    weights["embeddings.position_embeddings"] = _downsample_positions(weights["embeddings.position_embeddings"][0])
    weights["pixel_scale"], weights["pixel_offset"] = 0.5 / _IMAGENET_STD, (0.5 - _IMAGENET_MEAN) / _IMAGENET_STD
    return weights


def _downsample_positions(embeddings: Float32Array) -> Float32Array:
    """Return the position embedding of each token, from the `embeddings` of the class token and the 37 × 37 grid.

    Pillow's bicubic filter is antialiased. That of transformers is not, which costs 0.004 mAP.
    """
    planes = embeddings[1:].T.reshape(_WIDTH, _TRAINED_GRID_SIDE, _TRAINED_GRID_SIDE)
    resized = [Image.fromarray(plane).resize((_GRID_SIDE, _GRID_SIDE), Image.Resampling.BICUBIC) for plane in planes]
    return np.vstack([embeddings[:1], np.array(resized).reshape(_WIDTH, -1).T[_PATCH_INDICES[1:]]])


def _normalize_name(name: str) -> str:
    for pattern, replacement in _NAME_SUBSTITUTIONS.items():
        name = re.sub(pattern, replacement, name)
    return name


def _normalize_vectors(vectors: Float32Array) -> Float32Array:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12))


def _compute_tag(tensors: StateDict) -> bytes:
    """Hash the settings and the values of `tensors`, so that a copy saved by another program has the same tag."""
    digests = sorted(hashlib.sha256(tensor).digest() for tensor in tensors.values())
    return hashlib.sha256(b"".join([json.dumps(_SETTINGS).encode(), *digests])).digest()[:TAG_SIZE]
