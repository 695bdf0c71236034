"""The SigLIP 2 encoder, which embeds images and text in one space. Each tower's weights are read on demand.

The image tower was trained on 14 × 14 patches. This encoder uses 9 × 9, because inference time is nearly proportional
to the patch count.
"""

import hashlib
import json
import threading
from collections.abc import Sequence
from functools import cached_property, lru_cache
from operator import methodcaller
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from sentencepiece import SentencePieceProcessor

from sqlcbir.arrays import Float32Array
from sqlcbir.descriptors.serialization.quantization import NIBBLE_STEP, quantize_vectors
from sqlcbir.errors import OptionError
from sqlcbir.models.checkpoints import make_checkpoint_error
from sqlcbir.models.numpy_backend import NUMPY_BACKEND
from sqlcbir.models.registry import TEXT_CHANNEL, TEXT_TOWER_TAG_SLICE
from sqlcbir.models.transformer import (
    HEAD_SIZE,
    LAYER_COUNT,
    Backend,
    ImageNetwork,
    StateDict,
    Tensor,
    apply_encoder,
    apply_encoder_layer,
    apply_mlp_block,
    flatten_patch_kernel,
    get_encoder_shapes,
    get_layer_shapes,
    get_mlp_block_shapes,
    split_into_patches,
)
from sqlcbir.models.weights import WeightsFile

_WIDTH = 768
_PATCH_SIDE, _TRAINED_GRID_SIDE = 16, 14
# The rows and columns of the trained grid whose position embeddings are used. The model stores global information in
# the tokens at some of these exact positions, so interpolated embeddings perform far worse.
_GRID_INDICES = (0, 2, 3, 5, 7, 8, 10, 11, 13)
# The model was trained on texts padded to this many tokens, including the end-of-sequence token.
_SEQUENCE_LENGTH = 64
_TOKEN_EMBEDDING_TENSOR = "text_model.embeddings.token_embedding.weight"
_TEXT_LAYERS = [f"text_model.encoder.layers.{index}" for index in range(LAYER_COUNT)]
_TEXT_IO_LAYERS = "text_model.embeddings.position_embedding", "text_model.final_layer_norm", "text_model.head"
_TOWER_SHAPES = {
    "vision_model": {
        "embeddings.position_embedding.weight": (_TRAINED_GRID_SIDE**2, _WIDTH),
        **get_layer_shapes("embeddings.patch_embedding", _WIDTH, 3, _PATCH_SIDE, _PATCH_SIDE),
        **get_encoder_shapes(_WIDTH),
        **get_layer_shapes("post_layernorm", _WIDTH),
        "head.probe": (1, 1, _WIDTH),
        "head.attention.in_proj_weight": (3 * _WIDTH, _WIDTH),
        "head.attention.in_proj_bias": (3 * _WIDTH,),
        **get_layer_shapes("head.attention.out_proj", _WIDTH, _WIDTH),
        **get_mlp_block_shapes("head.layernorm", "head.mlp", _WIDTH),
    },
    "text_model": {
        "embeddings.position_embedding.weight": (_SEQUENCE_LENGTH, _WIDTH),
        **get_encoder_shapes(_WIDTH),
        **get_layer_shapes("final_layer_norm", _WIDTH),
        **get_layer_shapes("head", _WIDTH, _WIDTH),
    },
}


class SiglipEncoder:
    """The `loader.TextModelEncoder` of the `text` channel."""

    def __init__(self, directory: Path, grid_indices: Sequence[int] = _GRID_INDICES) -> None:
        """Use the checkpoint in `directory`. With all 14 `grid_indices`, this equals the reference model."""
        # Hashed into the tag, keys included.
        self.settings = {"grid": grid_indices, "step": NIBBLE_STEP}
        # As in training, the aspect ratio is not preserved.
        self.preprocess = methodcaller("resize", (len(grid_indices) * _PATCH_SIDE,) * 2, Image.Resampling.BICUBIC)
        self._position_indices = np.add.outer(_TRAINED_GRID_SIDE * np.array(grid_indices), grid_indices).ravel()
        self._tokenizer_path = directory / TEXT_CHANNEL.auxiliary_files[0]
        self._file = WeightsFile(directory, TEXT_CHANNEL)
        for tower, shapes in _TOWER_SHAPES.items():
            self._file.require_shapes({f"{tower}.{name}": shape for name, shape in shapes.items()})
        self._image_tower: tuple[bytes, ImageNetwork] | None = None
        self._image_tower_lock = threading.Lock()
        self.embed_text = lru_cache(maxsize=4096)(self._embed_text)

    @cached_property
    def tag(self) -> bytes:
        """Four bytes that identify the image tower, then `text_tower_tag`, which is all that a text search needs."""
        digest, _ = self._load_image_tower()
        return digest[: TEXT_TOWER_TAG_SLICE.start] + self.text_tower_tag

    @cached_property
    def text_tower_tag(self) -> bytes:
        """A hash of the tokenizer and the text tower.

        It excludes the token embedding table, which is half of the file, and of which a query reads only a few rows.
        """
        self._file.require_shapes({_TOKEN_EMBEDDING_TENSOR: (len(self._tokenizer), _WIDTH)})
        digest = hashlib.sha256(self._tokenizer.serialized_model_proto()).digest()
        for name in *_TEXT_LAYERS, *_TEXT_IO_LAYERS:
            digest = _hash_weights(self._file.read_tensors(f"{name}."), digest)
        return digest[TEXT_TOWER_TAG_SLICE]

    def embed(self, model_inputs: Sequence[Image.Image], backend: Backend = NUMPY_BACKEND) -> list[bytes]:
        """Return the tag followed by the 4-bit quantized embedding for each of `model_inputs`."""
        quantized = quantize_vectors(self.compute_image_vectors(model_inputs, backend), TEXT_CHANNEL)
        return [self.tag + row.tobytes() for row in quantized]

    def compute_image_vectors(
        self, model_inputs: Sequence[Image.Image], backend: Backend = NUMPY_BACKEND
    ) -> Float32Array:
        """Return the unnormalized embeddings of `model_inputs`: float32, shape (batch, 768)."""
        _, network = self._load_image_tower()
        return self._file.require_finite(backend.run_network(network, np.array(model_inputs)))

    def _embed_text(self, text: str) -> Float32Array:
        """Return the unnormalized embedding of `text`, shape (768,), reading one layer's weights at a time."""
        token_ids = [*self._tokenizer.encode(text), self._tokenizer.eos_id()]
        if len(token_ids) > _SEQUENCE_LENGTH:
            raise OptionError(
                f"The text is too long: the model reads {_SEQUENCE_LENGTH - 1} tokens, "
                f"which is about 50 English words, and this has {len(token_ids) - 1}. Shorten it."
            )
        token_ids += [self._tokenizer.pad_id()] * (_SEQUENCE_LENGTH - len(token_ids))
        position_layer, norm_layer, head_layer = _TEXT_IO_LAYERS
        positions, norm, head = (self._file.read_tensors(f"{name}.") for name in _TEXT_IO_LAYERS)
        tokens = self._file.read_rows(_TOKEN_EMBEDDING_TENSOR, token_ids)[None] + positions[f"{position_layer}.weight"]
        for name in _TEXT_LAYERS:
            tokens = apply_encoder_layer(NUMPY_BACKEND, tokens, self._file.read_tensors(f"{name}."), name, "tanh")
        last_token = NUMPY_BACKEND.apply_layer_norm(tokens[0, -1], norm, norm_layer)
        return self._file.require_finite(NUMPY_BACKEND.apply_linear(last_token, head, head_layer))

    @cached_property
    def _tokenizer(self) -> Any:
        try:
            return SentencePieceProcessor(model_file=str(self._tokenizer_path))
        except (OSError, RuntimeError) as error:
            raise make_checkpoint_error(self._tokenizer_path, TEXT_CHANNEL.repository, "it cannot be parsed") from error

    def _load_image_tower(self) -> tuple[bytes, ImageNetwork]:
        """Return the image tower's digest and network. They are loaded once, even if several threads call this."""
        with self._image_tower_lock:
            if self._image_tower is None:
                tensors = self._file.read_tensors("vision_model.")
                digest = _hash_weights(tensors, json.dumps(self.settings).encode())
                weights = {name: tensors[f"vision_model.{name}"] for name in _TOWER_SHAPES["vision_model"]}
                kernel_name, position_name = (f"embeddings.{part}_embedding.weight" for part in ("patch", "position"))
                weights[kernel_name] = flatten_patch_kernel(weights[kernel_name])
                weights[position_name] = weights[position_name][self._position_indices]
                self._image_tower = digest, ImageNetwork(weights | _fold_pooling_head(weights), _compute_image_vectors)
            return self._image_tower


def _compute_image_vectors(backend: Backend, weights: StateDict, pixels: Tensor) -> Tensor:
    """Run the image tower, and then attention pooling with a learned query. Return the shape (batch, 768)."""
    tokens = backend.apply_linear(split_into_patches(pixels, _PATCH_SIDE), weights, "embeddings.patch_embedding")
    tokens += weights["embeddings.position_embedding.weight"]
    tokens = apply_encoder(backend, tokens, weights, "tanh")
    tokens = backend.apply_layer_norm(tokens, weights, "post_layernorm")[:, None]
    # The heads are the queries of a single attention, whose keys and values are the unprojected tokens.
    pooled = backend.apply_attention(weights["head.queries"][[0] * len(tokens)], tokens, tokens)
    heads = pooled[:, 0].swapaxes(0, 1) @ weights["head.value_matrices"]
    attended = heads.swapaxes(0, 1).reshape(len(tokens), _WIDTH) + weights["head.value_bias"]
    attended = backend.apply_linear(attended, weights, "head.attention.out_proj")
    return apply_mlp_block(backend, attended, weights, "head.layernorm", "head.mlp", "tanh")


def _fold_pooling_head(weights: StateDict) -> dict[str, Float32Array]:
    """Return the tensors with which attention pooling needs no projection of each token.

    The query is constant, so the key matrix is applied to it instead. The key bias cancels in the softmax. The value
    matrix is linear, so it is applied after the weighted sum.
    """
    query_matrices, key_matrices, value_matrices = weights["head.attention.in_proj_weight"].reshape(
        3, -1, HEAD_SIZE, _WIDTH
    )
    query_bias, _, value_bias = weights["head.attention.in_proj_bias"].reshape(3, -1, HEAD_SIZE)
    queries = query_matrices @ weights["head.probe"].ravel() + query_bias
    return {
        # `apply_attention` divides by the square root of the queries' size, which is now the width.
        "head.queries": np.vecmat(queries, key_matrices)[None, None] * (_WIDTH / HEAD_SIZE) ** 0.5,
        "head.value_matrices": value_matrices.mT,
        "head.value_bias": value_bias.ravel(),
    }


def _hash_weights(weights: StateDict, seed: bytes) -> bytes:
    """Hash `seed` and the values of `weights`, so that a copy saved by another program has the same digest."""
    digest = hashlib.sha256(seed)
    for name in sorted(weights):
        digest.update(weights[name].data)
    return digest.digest()
