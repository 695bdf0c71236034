"""Reads features as arrays, in chunks of 4,096 consecutive ids: from the cache `cbir_packed`, or else from the rows.

Each chunk has a version token (`cbir_chunks.stamp`), a random integer that triggers replace whenever its rows change.
"""

from collections.abc import Mapping, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sqlcbir import jit
from sqlcbir.arrays import Int64Array
from sqlcbir.descriptors.serialization import blob
from sqlcbir.descriptors.serialization.sections import get_array_width, stack_sections
from sqlcbir.errors import FeaturesError
from sqlcbir.store.database import Database, Row
from sqlcbir.store.queries import load_query

_FIXED_SECTION_SLICES = {
    "channels": blob.CHANNELS_SLICE,
    "clusters": blob.CLUSTERS_SLICE,
    "palette": blob.PALETTE_SLICE,
}
CHUNK_ID_BITS = 12


def read_version_tokens(database: Database) -> list[tuple[int, int | None]]:
    """Return (chunk index, version token) for each chunk, in id order. A missing or unreliable token is None."""
    return database.fetch_rows(
        load_query(
            "chunks", "select_version_tokens" if _are_tokens_maintained(database) else "select_chunks_without_tokens"
        )
    )


def read_collection_version(database: Database) -> str | None:
    """Return a value that changes whenever a version token does, or None if the tokens are unreliable.

    It is much faster to read than the individual tokens.
    """
    return (
        database.fetch_value(load_query("chunks", "select_collection_version"))
        if _are_tokens_maintained(database)
        else None
    )


def _are_tokens_maintained(database: Database) -> bool:
    """Return False if a tool has dropped the tables or triggers that maintain the tokens.

    The next write repairs them.
    """
    return bool(database.fetch_value(load_query("chunks", "are_tokens_maintained")))


def validate_feature_rows(rows: list[Row]) -> tuple[Int64Array, list[bytes]]:
    """Return the ids and blobs of the (id, features) `rows`. Raise `FeaturesError` with the id of an invalid blob."""
    is_valid = jit.get_dispatcher(blob.is_valid_blob)
    for image_id, features in rows:
        if not (isinstance(features, bytes) and is_valid(features)):
            _raise_invalid_features(image_id, features)
    return np.array([image_id for image_id, _ in rows], np.int64), [features for _, features in rows]


def _raise_invalid_features(image_id: int, features: object) -> None:
    try:
        blob.validate_blob(features)
    except FeaturesError as error:
        reason = error if blob.is_features(features) else "Its features column does not hold a features blob."
        raise FeaturesError(
            f"Image {image_id} in cbir_images cannot be searched; delete its row and ingest it again. {reason}"
        ) from None


def read_chunk_features(database: Database, chunk_index: int) -> tuple[Int64Array, list[bytes]]:
    """Return the ids and the validated feature blobs of the images in chunk `chunk_index`, in id order."""
    return validate_feature_rows(database.fetch_rows(load_query("chunks", "select_features"), {"chunk": chunk_index}))


def read_chunk_arrays(database: Database, chunk_index: int, names: Set[str]) -> dict[str, NDArray[Any]]:
    """Return at least the arrays `names` of a chunk, as uint8 (image count, row width), and "ids" as int64.

    The arrays of an optional channel are named as in `sections.py`. Their rows are zeros for images without the
    channel.
    """
    requested_names = {"ids", *names} if _are_tokens_maintained(database) else set()
    packed = {
        name: database.fetch_value(load_query("chunks", "select_packed_section"), (chunk_index, name))
        for name in requested_names
    }
    if not (packed and _has_consistent_lengths(packed)):
        packed = _pack_chunk(database, chunk_index, names)
    ids = np.frombuffer(packed.pop("ids"), "<u2").astype(np.int64) + (chunk_index << CHUNK_ID_BITS)
    packed |= {name: bytes(len(ids) * _get_row_width(name)) for name in names - packed.keys() - {"ids"}}
    return {
        "ids": ids,
        **{name: np.frombuffer(data, np.uint8).reshape(-1, _get_row_width(name)) for name, data in packed.items()},
    }


def pack_chunks(database: Database) -> None:
    """Write the rows of `cbir_packed` for each chunk that has changed."""
    if unversioned := [(chunk_index,) for chunk_index, token in read_version_tokens(database) if token is None]:
        with database.transaction():
            database.execute_many(load_query("chunks", "insert_version_token"), unversioned)
    for (chunk_index,) in database.fetch_rows(load_query("chunks", "select_unpacked_chunks")):
        with database.transaction():
            try:
                packed = _pack_chunk(database, chunk_index)
            except FeaturesError:
                continue  # A search reports the corrupt row; it must not fail the current write.
            database.execute_many(
                load_query("chunks", "write_packed_section"), [(chunk_index, *item) for item in packed.items()]
            )


def _pack_chunk(database: Database, chunk_index: int, names: Set[str] | None = None) -> dict[str, bytes]:
    """Serialize a chunk's ids, its fixed sections, and its optional channels in `names` (by default, all)."""
    ids, blobs = read_chunk_features(database, chunk_index)
    arrays = {name: blob.stack_parts(blobs, section_slice) for name, section_slice in _FIXED_SECTION_SLICES.items()}
    if names is None or names - {"ids", *_FIXED_SECTION_SLICES}:
        arrays |= stack_sections(blobs, names)
    return {
        name: array.tobytes()
        for name, array in {"ids": (ids - (chunk_index << CHUNK_ID_BITS)).astype("<u2"), **arrays}.items()
    }


def _has_consistent_lengths(packed: Mapping[str, bytes]) -> bool:
    """Return True if every array in `packed` exists and has one row per id. The kernels do not check bounds."""
    if not all(isinstance(data, bytes) for data in packed.values()):
        return False
    image_count = len(packed["ids"]) // _get_row_width("ids")
    return all(len(data) == image_count * _get_row_width(name) for name, data in packed.items())


def _get_row_width(name: str) -> int:
    """Return the number of bytes per image in the array `name`."""
    if section_slice := _FIXED_SECTION_SLICES.get(name):
        return int(section_slice.stop - section_slice.start)
    return 2 if name == "ids" else get_array_width(name)
