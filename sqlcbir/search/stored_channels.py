"""Lists a database's channels, finds the images that lack an optional one, and exports the vectors of any."""

import reprlib
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sqlcbir.arrays import Float32Array, Int64Array, UInt8Array, UInt64Array
from sqlcbir.descriptors.channels.registry import CHANNEL_NAMES, CHANNEL_SIZES, CHANNELS, Channel, CustomChannel
from sqlcbir.descriptors.serialization.blob import TAG_SIZE
from sqlcbir.descriptors.serialization.quantization import dequantize_vectors
from sqlcbir.descriptors.serialization.sections import format_array_names
from sqlcbir.errors import FeaturesError, OptionError
from sqlcbir.models.registry import MODEL_CHANNELS
from sqlcbir.scoring.channel_validation import (
    make_empty_channel_error,
    make_model_mismatch_error,
    make_unknown_channel_error,
)
from sqlcbir.scoring.weights import parse_weights
from sqlcbir.search.feature_index import FeatureChunk, FeatureIndex
from sqlcbir.store.chunks import read_chunk_arrays, read_version_tokens
from sqlcbir.store.custom_channels import read_custom_channels
from sqlcbir.store.database import Database
from sqlcbir.store.schema import has_collection, read_meta, require_collection


def list_stored_channels(database: Database) -> list[Channel]:
    """Return the enabled model channels and the custom channels of `database`."""
    enabled_channels = [channel for name, channel in MODEL_CHANNELS.items() if read_meta(database, name) is not None]
    return [*enabled_channels, *read_custom_channels(database).values()]


def get_optional_channel(database: Database, name: str) -> Channel:
    """Return the model channel or custom channel `name`. Raises OptionError if there is none."""
    if name in MODEL_CHANNELS:
        return MODEL_CHANNELS[name]
    custom_channels = read_custom_channels(database)
    if name not in custom_channels:
        raise make_unknown_channel_error(name, custom_channels)
    return custom_channels[name]


class StoredChannel(NamedTuple):
    """The stored vectors of one channel."""

    channel: Channel
    ids: Int64Array
    rows: UInt8Array  # The quantized vector of each of `ids`.
    missing_ids: Int64Array  # The ids of the images without the channel.


def export_channel(database: Database, name: str) -> tuple[Int64Array, Float32Array]:
    """Return the ids of the images that have channel `name`, and their vectors as an (n, width) array.

    "blend" exports the default similarity, unless a custom channel has that name.
    """
    with database.snapshot():
        require_collection(database)
        if name == "blend" and name not in read_custom_channels(database):
            return _export_blend(database)
    channel, ids, rows, missing_ids = read_channel(database, name)
    if len(missing_ids) and not len(ids) and not isinstance(channel, CustomChannel):
        raise make_empty_channel_error(name)
    return ids, dequantize_vectors(rows, channel)


def _export_blend(database: Database) -> tuple[Int64Array, Float32Array]:
    """Return the ids and the built-in channels, weighted so that the L1 distance of two rows is 1 − their score.

    The score caps each channel's distance, which only very dissimilar images reach.
    """
    chunks = [
        read_chunk_arrays(database, chunk_index, {"channels"}) for chunk_index, _ in read_version_tokens(database)
    ]
    ids = np.concatenate([np.empty(0, np.int64), *(chunk["ids"] for chunk in chunks)])
    rows = np.concatenate([np.empty((0, sum(CHANNEL_SIZES)), np.uint8), *(chunk["channels"] for chunk in chunks)])
    factors = np.divide(parse_weights(None).built_in, [channel.scale for channel in CHANNELS])
    vectors = dequantize_vectors(rows, CHANNELS[0])  # All built-in channels have one quantization.
    vectors *= np.repeat(factors, CHANNEL_SIZES).astype(np.float32)
    return ids, vectors


def read_channel(database: Database, name: str) -> StoredChannel:
    """Read the quantized vectors of the built-in or optional channel `name`."""
    with database.snapshot():
        require_collection(database)
        channels = {
            channel.name: channel for channel in (*CHANNELS, *MODEL_CHANNELS.values(), *list_stored_channels(database))
        }
        if name not in channels:
            raise OptionError(f"There is no channel {reprlib.repr(name)}. There are {', '.join(channels)}.")
        channel = channels[name]
        chunk_columns = [
            _read_chunk(database, chunk_index, channel) for chunk_index, _ in read_version_tokens(database)
        ]
    empty = np.empty(0, np.int64), np.empty(0, np.uint64), np.empty((0, channel.size), np.uint8)
    ids, tags, rows = (np.concatenate(column) for column in zip(empty, *chunk_columns, strict=True))
    # While an ingest switches models, vectors with different tags are not comparable. Keep the most common tag.
    majority_tags = [tag for tag, _ in Counter(tags[tags != 0].tolist()).most_common(1)]
    has_channel = np.isin(tags, np.array(majority_tags, np.uint64))
    return StoredChannel(channel, ids[has_channel], rows[has_channel], ids[~has_channel])


def _read_chunk(database: Database, chunk_index: int, channel: Channel) -> tuple[NDArray[Any], ...]:
    """Return the ids, model tags and quantized vectors of `channel` in the chunk `chunk_index`."""
    if channel.name in CHANNEL_NAMES:
        arrays, start = (
            read_chunk_arrays(database, chunk_index, {"channels"}),
            sum(CHANNEL_SIZES[: CHANNEL_NAMES.index(channel.name)]),
        )
        return (
            arrays["ids"],
            np.ones(len(arrays["ids"]), np.uint64),
            arrays["channels"][:, start : start + channel.size],
        )
    tags_key, vectors_key = format_array_names(channel.name, channel.size)
    arrays = read_chunk_arrays(database, chunk_index, {tags_key, vectors_key})
    return arrays["ids"], arrays[tags_key].view(np.uint64)[:, 0], arrays[vectors_key]


def _iter_tags(chunks: list[FeatureChunk], channel: Channel) -> Iterable[UInt64Array]:
    """Yield each chunk's model tags for `channel` as uint64. The tag is 0 for an image without the channel."""
    name, _ = format_array_names(channel.name, channel.size)
    return (chunk[name].view(np.uint64)[:, 0] for chunk in chunks)


def require_channel(chunks: list[FeatureChunk], channel: Channel) -> None:
    """Raise FeaturesError if `chunks` has images but none of them has `channel`."""
    if chunks and not any(tags.any() for tags in _iter_tags(chunks, channel)):
        raise make_empty_channel_error(channel.name)


def get_first_tag(chunks: list[FeatureChunk], channel: Channel) -> bytes:
    """Return the model tag of the first image that has `channel`. Call `require_channel` first."""
    return next(bytes(tags[tags != 0][0].tobytes()) for tags in _iter_tags(chunks, channel) if tags.any())


def find_ids_missing_channel(chunks: list[FeatureChunk], channel: Channel, tag: bytes) -> Int64Array:
    """Return the ids of the images without a `channel` tag that ends in `tag`.

    Raises FeaturesError if that is true of every image.
    """
    expected_tag, shift = int.from_bytes(tag, "little"), 8 * (TAG_SIZE - len(tag))
    missing_id_arrays = [np.empty(0, np.int64)]
    for chunk, tags in zip(chunks, _iter_tags(chunks, channel), strict=True):
        # The result is cached in the chunk, so it is invalidated with the chunk.
        if (cache_key := f"without {channel.name} {tag.hex()}") not in chunk:
            chunk[cache_key] = chunk["ids"][(tags == 0) | (tags >> shift != expected_tag)]
        missing_id_arrays.append(chunk[cache_key])
    ids = np.concatenate(missing_id_arrays)
    if len(ids) and len(ids) == sum(len(chunk["ids"]) for chunk in chunks):
        raise make_model_mismatch_error(channel.name)
    return ids


def is_channel_incomplete(database: Database, index: FeatureIndex, name: str, tag: bytes) -> bool:
    """Return True if some stored images, but not all, have channel `name` with a tag that ends in `tag`."""
    with database.snapshot():
        channel = (MODEL_CHANNELS | read_custom_channels(database)).get(name) if has_collection(database) else None
        if channel is None:
            return False
        chunks = index.load_chunks(database, {format_array_names(name, channel.size)[0]})
    with suppress(FeaturesError):  # No image has the channel with that tag.
        return bool(len(find_ids_missing_channel(chunks, channel, tag)))
    return False
