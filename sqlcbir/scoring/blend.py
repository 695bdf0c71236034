"""The `blend` similarity: S = 1 − Σ w_c R_c, where R_c = min(1, distance_c / scale_c) for each channel c.

`cbir_sim` and the scan add the same terms in the same order, so their scores are bit-identical.
"""

import math
import struct
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any

import numpy as np

from sqlcbir.arrays import Float64Array, IndexArray, UInt8Array, UInt16Array
from sqlcbir.descriptors.channels.extract import get_channel_permutations
from sqlcbir.descriptors.channels.registry import CHANNEL_NAMES, CHANNEL_SIZES, CHANNELS, NAME_SIZE
from sqlcbir.descriptors.orientation import ORIENTATIONS
from sqlcbir.descriptors.serialization import blob
from sqlcbir.descriptors.serialization.blob import TAG_SIZE, is_valid_blob
from sqlcbir.descriptors.serialization.sections import (
    find_section,
    format_array_names,
    pad_name,
    read_sections,
    stack_sections,
)
from sqlcbir.jit import declare_intrinsic, kernel
from sqlcbir.scoring.channel_validation import read_matching_sections, resolve_optional_channel
from sqlcbir.scoring.vectors import add_channel_distances, compute_vector_distance
from sqlcbir.scoring.weights import ChannelWeights, make_single_channel_weights

_ROW_SIZE, _CHANNELS_START = sum(CHANNEL_SIZES), blob.CHANNELS_SLICE.start
_compute_channel_l1, prefetch_row = (
    declare_intrinsic("build_segment_l1", *CHANNEL_SIZES),
    declare_intrinsic("build_prefetch", _ROW_SIZE),
)
_view_uint8, _view_uint16, _view_float64 = (
    declare_intrinsic("build_array_view", name) for name in ("uint8", "uint16", "float64")
)
_PREFETCH_DISTANCE = 8  # In rows. The hardware prefetcher cannot predict the access pattern.

# Layout of the `settings` of `compute_pair_similarity`: the built-in terms, the number of optional terms, the optional
# terms, and a byte permutation for each orientation except the identity. Offsets and lengths below count float64s.
_OPTIONAL_TERM = struct.Struct(f"=ddd{NAME_SIZE}s")
_TERM_COUNT_OFFSET, _TERM_LENGTH = 2 * len(CHANNELS), _OPTIONAL_TERM.size // 8


@lru_cache(maxsize=64)
def compute_built_in_terms(weights: ChannelWeights) -> Float64Array:
    """Return a flat array with w_c / scale_c and scale_c of each built-in channel under `weights`."""
    pairs = zip(weights.built_in, CHANNELS, strict=True)
    return np.array([(weight / channel.scale, channel.scale) for weight, channel in pairs]).ravel()


def _compute_optional_terms(weights: ChannelWeights) -> dict[str, tuple[float, float, int]]:
    """Map each optional channel with a nonzero weight to (w_c / scale_c, scale_c, metric)."""
    channels = [(resolve_optional_channel(name), weight) for name, weight in weights.optional if weight]
    return {
        channel.name: (weight / channel.scale, float(channel.scale), int(channel.metric))
        for channel, weight in channels
    }


def pack_pair_settings(weights: ChannelWeights, any_orientation: bool = False) -> bytes:
    """Serialize `weights` and `any_orientation` as the `settings` of `compute_pair_similarity`."""
    terms = [_OPTIONAL_TERM.pack(*term, pad_name(name)) for name, term in _compute_optional_terms(weights).items()]
    permutations = get_channel_permutations()[1:].astype(np.uint16).tobytes() if any_orientation else b""
    return b"".join([np.append(compute_built_in_terms(weights), len(terms)).tobytes(), *terms, permutations])


@kernel(inline="always")
def compute_row_distance(first: UInt8Array, second: UInt8Array, optional_distance: float, terms: Float64Array) -> float:
    """Return Σ w_c R_c, in [0, 1], for the channel rows `first` and `second`.

    `terms` comes from `compute_built_in_terms`. `optional_distance` is the sum over the optional channels.
    """
    total = optional_distance
    for channel, l1 in enumerate(_compute_channel_l1(first, second, 0)):
        total += terms[2 * channel] * min(l1, terms[2 * channel + 1])
    return min(total, 1.0)


@kernel()
def _compute_optional_distance(first: bytes, second: bytes, terms: Float64Array) -> float:
    """Return Σ w_c R_c over the optional `terms`, or NaN unless both blobs have each channel with equal tags."""
    first_bytes, second_bytes, total = _view_uint8(first), _view_uint8(second), 0.0
    for offset in range(0, len(terms), _TERM_LENGTH):
        name = terms[offset + 3 : offset + _TERM_LENGTH].view(np.uint32)
        (start, size), (other_start, other_size) = find_section(first, name), find_section(second, name)
        if not size or size != other_size:
            return np.nan
        for byte in range(TAG_SIZE):
            if first_bytes[start + byte] != second_bytes[other_start + byte]:
                return np.nan
        first_vector, second_vector = (
            first_bytes[start + TAG_SIZE : start + size],
            second_bytes[other_start + TAG_SIZE : other_start + size],
        )
        total += terms[offset] * min(
            compute_vector_distance(first_vector, second_vector, int(terms[offset + 2])), terms[offset + 1]
        )
    return total


@kernel()
def _compute_min_reoriented_distance(
    first: UInt8Array,
    second: UInt8Array,
    permutations: UInt16Array,
    optional_distance: float,
    terms: Float64Array,
) -> float:
    """Return the minimum distance between `first` and `second` over the concatenated `permutations` of `second`."""
    min_distance, reoriented = 1.0, np.empty(_ROW_SIZE, np.uint8)
    for start in range(0, len(permutations), _ROW_SIZE):
        for index in range(_ROW_SIZE):
            reoriented[index] = second[permutations[start + index]]
        min_distance = min(min_distance, compute_row_distance(first, reoriented, optional_distance, terms))
    return min_distance


@kernel(allocates=False, nogil=False)  # Releasing the GIL would take longer than the computation.
def compute_pair_similarity(first: bytes, second: bytes, settings: bytes) -> float:
    """Return S for the features blobs `first` and `second`, under `settings` from `pack_pair_settings`.

    The result is NaN if a blob is invalid, or if the blobs do not share a weighted channel.
    """
    if not (is_valid_blob(first) and is_valid_blob(second)):
        return np.nan
    terms = _view_float64(settings)
    terms_end, optional_distance = _TERM_COUNT_OFFSET + 1 + _TERM_LENGTH * int(terms[_TERM_COUNT_OFFSET]), 0.0
    if terms[_TERM_COUNT_OFFSET]:
        optional_distance = _compute_optional_distance(first, second, terms[_TERM_COUNT_OFFSET + 1 : terms_end])
        if math.isnan(optional_distance):
            return np.nan
    first_bytes, second_bytes = _view_uint8(first)[_CHANNELS_START:], _view_uint8(second)[_CHANNELS_START:]
    distance = compute_row_distance(first_bytes, second_bytes, optional_distance, terms)
    if terms_end < len(terms):
        permutations = _view_uint16(settings)[4 * terms_end :]
        distance = min(
            distance,
            _compute_min_reoriented_distance(first_bytes, second_bytes, permutations, optional_distance, terms),
        )
    return 1.0 - distance


@kernel(allocates=False)
def _add_nearest_distances(
    channels: UInt8Array,
    rows: IndexArray,
    examples: UInt8Array,
    terms: Float64Array,
    totals: Float64Array,
    orientations: UInt8Array,
) -> None:
    """Add the built-in channels' minimum distance over all orientations to `totals`.

    The index of that orientation is written to `orientations`. Both arrays are (example_count, len(rows)). `examples`
    is (example_count, orientation_count, 384).
    """
    for row in rows[:_PREFETCH_DISTANCE]:
        prefetch_row(channels[row])
    for index in range(len(rows)):
        prefetch_row(channels[rows[min(index + _PREFETCH_DISTANCE, len(rows) - 1)]])
        stored = channels[rows[index]]
        for example in range(len(examples)):
            min_distance, best_orientation, optional_distance = np.inf, 0, totals[example, index]
            for orientation in range(examples.shape[1]):
                distance = compute_row_distance(stored, examples[example, orientation], optional_distance, terms)
                if distance < min_distance:
                    min_distance, best_orientation = distance, orientation
            totals[example, index], orientations[example, index] = min_distance, best_orientation


class ExampleSet:
    """Query images to compare stored rows with: upright, or in all eight orientations with `any_orientation`.

    `images` is a list of valid features blobs, or a mapping of stored arrays that includes every weighted channel.
    """

    def __init__(
        self, images: list[bytes] | Mapping[str, UInt8Array], weights: ChannelWeights, any_orientation: bool
    ) -> None:
        self.terms, self.has_built_in = compute_built_in_terms(weights), any(weights.built_in)
        optional_terms = _compute_optional_terms(weights)
        arrays = _stack_features(images, list(optional_terms)) if isinstance(images, list) else images
        upright = arrays["channels"]
        self.channels = upright.take(get_channel_permutations(), axis=1) if any_orientation else upright[:, None].copy()
        self.tags: dict[str, bytes] = {}  # The model tag that stored rows must have, per optional channel.
        self._optional = []
        for name, term in optional_terms.items():
            tags_key, vectors_key = format_array_names(
                name, next(arrays[key].shape[1] for key in arrays if key.startswith(f"{name}:"))
            )
            self.tags[name] = arrays[tags_key][0].tobytes()
            self._optional.append((vectors_key, arrays[vectors_key], term))

    def compute_distances(self, stored: Mapping[str, UInt8Array], rows: IndexArray) -> tuple[Float64Array, UInt8Array]:
        """Return 1 − S in the best orientation, and that orientation's index, for `rows` of the `stored` arrays.

        Both arrays are (example_count, len(rows)).
        """
        totals = np.zeros((len(self.channels), len(rows)))
        for array_name, vectors, term in self._optional:
            add_channel_distances(stored[array_name], rows, vectors, term, totals)
        orientations = np.zeros(totals.shape, np.uint8)
        if not self.has_built_in:
            return np.minimum(totals, 1), orientations
        _add_nearest_distances(stored["channels"], rows, self.channels, self.terms, totals, orientations)
        return totals, orientations


def _stack_features(features: list[bytes], optional_names: list[str]) -> dict[str, UInt8Array]:
    """Stack the `features` blobs into named arrays with a row per blob.

    Raises FeaturesError unless every blob has each channel in `optional_names`, from the same model.
    """
    for name in optional_names:
        read_matching_sections(features, name)
    return {
        "channels": blob.stack_parts(features, blob.CHANNELS_SLICE),
        **(stack_sections(features) if optional_names else {}),
    }


def explain_scores(
    images: list[bytes], examples: list[bytes], weights: ChannelWeights, any_orientation: bool
) -> list[dict[str, Any]]:
    """Return the score, orientation and per-channel scores of each blob in `images`, against its nearest example."""
    example_set = ExampleSet(examples, weights, any_orientation)
    stored = _stack_features(images + examples, list(example_set.tags))
    distances, orientations = example_set.compute_distances(stored, np.arange(len(images)))
    names = [*CHANNEL_NAMES, *sorted({name for example in examples for name in read_sections(example)})]
    settings, channel_weights = (
        {name: pack_pair_settings(make_single_channel_weights(name)) for name in names},
        weights.to_dict(),
    )

    @cache
    def reorient_example(example: int, orientation: int) -> bytes:
        return blob.replace_channels(examples[example], example_set.channels[example, orientation].tobytes())

    def explain_image(index: int, example: int) -> dict[str, Any]:
        orientation = orientations.item(example, index)
        scores = {
            name: compute_pair_similarity(images[index], reorient_example(example, orientation), settings[name])
            for name in names
        }
        return {
            "score": 1 - distances.item(example, index),
            "orientation": ORIENTATIONS[orientation],
            "channels": {
                name: {"score": score, "weight": channel_weights.get(name, 0.0)}
                for name, score in scores.items()
                if not math.isnan(score)
            },
        }

    return [explain_image(index, example) for index, example in enumerate(distances.argmin(axis=0).tolist())]
