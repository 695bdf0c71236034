"""Text-image similarity.

The cosine between an image's `text` channel and the text embedding is mapped to the scale of the other channels by an
algebraic sigmoid. It is strictly increasing from 0 to 1, so it preserves the ranking:

    x = (cosine − center) / width,    similarity = (1 + x / √(1 + x²)) / 2
"""

import math
from typing import NamedTuple

import numpy as np

from sqlcbir.arrays import Float64Array, IndexArray, Int16Array, UInt8Array
from sqlcbir.descriptors.serialization.blob import TAG_SIZE, is_valid_blob
from sqlcbir.descriptors.serialization.quantization import NIBBLE_STEP, apply_random_rotation
from sqlcbir.descriptors.serialization.sections import find_section, pad_name
from sqlcbir.jit import declare_intrinsic, kernel
from sqlcbir.models.loader import ModelLoader
from sqlcbir.models.registry import TEXT_CHANNEL, TEXT_TOWER_TAG_SLICE

# Chosen so that an unrelated photo scores about 0.62, and scores vary as much as on other channels.
_SIGMOID_CENTER, _SIGMOID_WIDTH = -0.025, 0.2
_VECTOR_SIZE, _TEXT_TAG_OFFSET = TEXT_CHANNEL.size, TEXT_TOWER_TAG_SLICE.start
_SECTION_NAME = np.frombuffer(pad_name(TEXT_CHANNEL.name), np.uint32)
_compute_dot_product, _prefetch = (
    declare_intrinsic("build_nibble_dot", _VECTOR_SIZE),
    declare_intrinsic("build_prefetch", _VECTOR_SIZE),
)
_PREFETCH_DISTANCE = 8  # In rows.


class TextQuery(NamedTuple):
    """A quantized text embedding. The sigmoid's input x is `slope` * dot(`vector`, image nibbles) + `offset`."""

    vector: Int16Array
    slope: float
    offset: float
    tag: bytes  # The required suffix of an image's model tag.

    @property
    def kernel_arguments(self) -> tuple[Int16Array, float, float]:
        return self.vector, self.slope, self.offset


def encode_text_query(text: str, models: ModelLoader) -> TextQuery:
    """Embed `text` with the text encoder of `models`, and quantize the embedding for the kernels."""
    encoder = models.load_text_encoder()
    vector = encoder.embed_text(text)
    rotated = apply_random_rotation(vector / np.linalg.norm(vector))
    gain = 127 / float(np.abs(rotated).max())
    # The low nibbles hold the first half of the values. The kernel reads two bytes at a time.
    interleaved = rotated.reshape(2, -1, 2).transpose(2, 0, 1)
    quantized = np.rint(interleaved * gain).astype(np.int16).ravel()
    slope = NIBBLE_STEP / gain / len(vector) / _SIGMOID_WIDTH
    # The nibbles are centred on 7.5.
    return TextQuery(
        quantized, slope, -7.5 * slope * int(quantized.sum()) - _SIGMOID_CENTER / _SIGMOID_WIDTH, encoder.text_tower_tag
    )


def rescale_color_similarities(color_similarities: Float64Array) -> Float64Array:
    """Compress `color_similarities`, in [0, 1], to the range of text similarities.

    They vary three times as much between photos, so they would otherwise dominate a combined ranking.
    """
    return 0.58 + 0.3 * color_similarities


@kernel(inline="always")
def _apply_sigmoid(dot: float, slope: float, offset: float) -> float:
    x = dot * slope + offset
    return 0.5 + 0.5 * x / math.sqrt(1 + x * x)


@kernel()
def compute_text_similarities(
    vectors: UInt8Array, rows: IndexArray, vector: Int16Array, slope: float, offset: float
) -> Float64Array:
    """Return the similarity of each of `rows` of `vectors` to a `TextQuery`'s `vector`, `slope` and `offset`."""
    similarities = np.empty(len(rows))
    for index in range(len(rows)):
        _prefetch(vectors[rows[min(index + _PREFETCH_DISTANCE, len(rows) - 1)]])
        similarities[index] = _compute_dot_product(vectors[rows[index]], vector)
    # The square roots have a separate loop, so that they vectorize.
    for index in range(len(rows)):
        similarities[index] = _apply_sigmoid(similarities[index], slope, offset)
    return similarities


@kernel(nogil=False)
def compute_blob_text_similarity(features: bytes, vector: Int16Array, slope: float, offset: float, tag: bytes) -> float:
    """Return the similarity of the blob `features` to a `TextQuery`'s `vector`, `slope` and `offset`.

    The result is NaN unless the blob is valid and has a `text` channel whose tag ends in `tag`.
    """
    if not is_valid_blob(features):
        return np.nan
    start, size = find_section(features, _SECTION_NAME)
    if size != TAG_SIZE + _VECTOR_SIZE:
        return np.nan
    for index in range(len(tag)):
        if features[start + _TEXT_TAG_OFFSET + index] != tag[index]:
            return np.nan
    return _apply_sigmoid(
        float(_compute_dot_product(np.frombuffer(features, np.uint8)[start + TAG_SIZE :], vector)), slope, offset
    )
