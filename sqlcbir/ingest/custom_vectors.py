"""Stores user-supplied vectors as a custom channel, matches exported vectors to images, and drops channels."""

import os
import re
import reprlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sqlcbir.arrays import BoolArray, UInt64Array
from sqlcbir.descriptors.channels.registry import CHANNEL_NAMES, NAME_PATTERN, NAME_SIZE
from sqlcbir.descriptors.serialization import blob
from sqlcbir.descriptors.serialization.quantization import make_custom_channel, quantize_vectors, validate_vectors
from sqlcbir.descriptors.serialization.sections import read_sections, update_sections
from sqlcbir.errors import OptionError
from sqlcbir.filesystem.content import compute_content_hash
from sqlcbir.filesystem.paths import encode_stored_path, escape_file_name, resolve_parent_links
from sqlcbir.models.registry import MODEL_CHANNELS
from sqlcbir.store.chunks import read_chunk_features, read_version_tokens, validate_feature_rows
from sqlcbir.store.custom_channels import make_channel_meta_key, read_custom_channels
from sqlcbir.store.database import Database
from sqlcbir.store.images import read_feature_rows
from sqlcbir.store.queries import load_query
from sqlcbir.store.schema import require_collection, write_meta
from sqlcbir.store.writer import write_session
from sqlcbir.validation import MAX_INTEGER, parse_integer

_BATCH_SIZE = 4096
# "colour" is an alias of "color" in weights, and the others name score components in explanations.
_RESERVED_NAMES = "colour", "palette", "centroids"


def set_vectors(database: Database, name: str, images: object, array: ArrayLike, option_names: Collection[str]) -> int:
    """Store `array`, of shape (len(images), width), as the channel `name` in one transaction. Return the row count.

    `images` lists ids or stored paths. `name` must not be in `option_names`, which are keys of the same JSON object.
    """
    _validate_channel_name(name, option_names)
    vectors = validate_vectors(array, f"the vectors of {name}")
    with database.snapshot():
        require_collection(database)
        ids = _resolve_ids(database, images)
    if len(ids) != len(vectors):
        raise OptionError(f"There are {len(ids):,} images and {len(vectors):,} vectors. Give a row for each image.")
    channel = make_custom_channel(name, vectors.shape[1])
    with write_session(database), database.transaction():
        if (width := read_custom_channels(database).get(name, channel).dimension) != channel.dimension:
            raise OptionError(
                f"The channel {name} has vectors of {width:,} values, and these have {channel.dimension:,}. "
                "Choose another name, or drop the channel first."
            )
        write_meta(database, make_channel_meta_key(name), channel.dimension)
        for start in range(0, len(ids), _BATCH_SIZE):
            row_slice = slice(start, start + _BATCH_SIZE)
            sections = [channel.tag + row.tobytes() for row in quantize_vectors(vectors[row_slice], channel)]
            _write_sections(database, name, dict(zip(ids[row_slice], sections, strict=True)))
    return len(ids)


def drop_vectors(database: Database, name: str) -> int:
    """Remove the custom or model channel `name` from every image, and return the number of images that had it."""
    require_collection(database)
    if name not in (droppable_names := [*MODEL_CHANNELS, *read_custom_channels(database)]):
        raise OptionError(
            f"The channel {reprlib.repr(name)} cannot be dropped. These can: {', '.join(droppable_names)}."
        )
    dropped_count = 0
    with write_session(database), database.transaction():
        database.execute(
            load_query("channels", "delete_meta_key"),
            (name if name in MODEL_CHANNELS else make_channel_meta_key(name),),
        )
        for chunk, _ in read_version_tokens(database):
            ids, blobs = read_chunk_features(database, chunk)
            ids_with_channel = [
                image_id
                for image_id, features in zip(ids.tolist(), blobs, strict=True)
                if name in read_sections(features)
            ]
            _write_sections(database, name, dict.fromkeys(ids_with_channel))
            dropped_count += len(ids_with_channel)
    return dropped_count


def _validate_channel_name(name: str, option_names: Collection[str]) -> None:
    if not re.fullmatch(NAME_PATTERN, name):
        raise OptionError(
            f"Expected a channel's name of up to {NAME_SIZE} letters, digits and underscores that starts with a "
            f"letter, such as clip_b32, got {reprlib.repr(name)}."
        )
    if name in (*CHANNEL_NAMES, *MODEL_CHANNELS, *_RESERVED_NAMES, *option_names):
        raise OptionError(f"The name {name} is taken by one of sqlcbir's channels or options. Choose another.")


def parse_image_list(images: object) -> list[Any]:
    """Return `images`, an array or ordered iterable, as a list. Its elements are not validated."""
    values = images.tolist() if hasattr(images, "tolist") else images
    if isinstance(values, str | bytes | Mapping | set) or not isinstance(values, Iterable):
        raise OptionError(f"Expected a list of ids or of stored paths, got {reprlib.repr(images)}.")
    return list(values)


def _resolve_ids(database: Database, images: object) -> list[int]:
    base_directory = database.directory
    ids = [
        parse_integer(image, "an id", -MAX_INTEGER)
        if isinstance(image, Real)
        else _require_id_by_path(database, image, base_directory)
        for image in parse_image_list(images)
    ]
    if duplicate_ids := [image_id for image_id, count in Counter(ids).items() if count > 1]:
        raise OptionError(f"The image with the id {duplicate_ids[0]} is given twice. Give each image one vector.")
    return ids


def find_id_by_path(database: Database, path: str | bytes | os.PathLike[str], base_directory: str) -> int | None:
    """Return the id of the image at `path`, or None.

    `path` is tried as a stored path, then as a name to encode, and then as a path relative to the working directory.
    """
    if not isinstance(path, str | bytes | os.PathLike) or "\0" in os.fsdecode(path):
        raise OptionError(f"Expected an id or a stored path, got {reprlib.repr(path)}.")
    name, sql = os.fsdecode(path), load_query("ingest", "select_image_by_path")
    with suppress(UnicodeEncodeError):  # A name with surrogates is not in stored form.
        if (image_id := database.fetch_value(sql, (name,))) is not None:
            return int(image_id)
    image_id = database.fetch_value(sql, (escape_file_name(name),)) or database.fetch_value(
        sql, (encode_stored_path(resolve_parent_links(name), base_directory),)
    )
    return None if image_id is None else int(image_id)


def _require_id_by_path(database: Database, path: str | bytes | os.PathLike[str], base_directory: str) -> int:
    if (image_id := find_id_by_path(database, path, base_directory)) is None:
        raise OptionError(
            f"No image is stored as {os.fsdecode(path)}, so no vector was stored. The paths are in cbir_images."
        )
    return image_id


def _write_sections(database: Database, name: str, sections: Mapping[int, bytes | None]) -> None:
    """Set the channel `name` of each image id in `sections`. A value of None removes the channel."""
    ids, blobs = validate_feature_rows(read_feature_rows(database, list(sections)))
    if unknown_ids := sections.keys() - set(ids.tolist()):
        raise OptionError(f"There is no image with the id {min(unknown_ids)}, so no vector was stored.")
    changes = [
        {"id": image_id, "old": features, "new": update_sections(features, {name: sections[image_id]})}
        for image_id, features in zip(ids.tolist(), blobs, strict=True)
    ]
    database.execute_many(load_query("channels", "replace_features"), changes)


def compute_digests(database: Database, image_ids: Sequence[int | None]) -> UInt64Array:
    """Return digests of shape (len(image_ids), 2): of the file's bytes, and of the built-in features. 0 is unknown.

    The first survives an ingest with another decoder, and the second survives an edit of the metadata.
    """
    digests = np.zeros((len(image_ids), 2), np.uint64)
    for index, image_id in enumerate(image_ids):
        for file_hash, features in database.fetch_rows(load_query("channels", "select_hash_and_features"), (image_id,)):
            digests[index] = int.from_bytes((file_hash or b"")[:8]), _compute_features_digest(features)
    return digests


def _compute_features_digest(features: bytes) -> int:
    if not blob.is_valid_blob(features):
        return 0
    return int.from_bytes(compute_content_hash(update_sections(features, dict.fromkeys(read_sections(features))))[:8])


def resolve_exported_ids(database: Database, ids: object, paths: object, digests: UInt64Array | None) -> list[int]:
    """Return the current id of each exported row's image, or raise `OptionError` if that is ambiguous.

    Ids survive renames, and paths survive a new database. `digests`, from `compute_digests`, decides which to use; if
    it is None, `ids` and `paths` must agree.
    """
    exported_ids = [parse_integer(value, "an id", -MAX_INTEGER) for value in parse_image_list(ids)]
    exported_paths, base_directory = parse_image_list(paths), database.directory
    if len(exported_paths) != len(exported_ids) or (digests is not None and digests.shape != (len(exported_paths), 2)):
        raise OptionError("The arrays ids, paths and digests differ in length. Give each a row for each vector.")
    is_match_by_id = None if digests is None else _match_digests(database, exported_ids, digests)
    if is_match_by_id is not None and is_match_by_id.all():
        return exported_ids
    path_ids = [find_id_by_path(database, path, base_directory) for path in exported_paths]
    if digests is None or is_match_by_id is None:
        for image_id, path, path_id in zip(exported_ids, exported_paths, path_ids, strict=True):
            if image_id != path_id:
                raise OptionError(
                    f"The image with the id {image_id} is not stored as {os.fsdecode(path)}, so no vector was stored. "
                    "Save the file without paths if files were renamed, or without ids if the database is another one."
                )
        return exported_ids
    is_match_by_path = _match_digests(database, path_ids, digests)
    if is_match_by_path.all():
        return [image_id for image_id in path_ids if image_id is not None]
    index = int((is_match_by_id.astype(int) + is_match_by_path).argmin())
    raise OptionError(
        f"The picture that was exported as {os.fsdecode(exported_paths[index])}, with the id {exported_ids[index]}, "
        "has been changed, moved or removed, so no vector was stored. "
        "Leave out its row, or save only ids and vectors."
    )


def _match_digests(database: Database, image_ids: Sequence[int | None], expected: UInt64Array) -> BoolArray:
    actual = compute_digests(database, image_ids)
    return np.asarray(((actual == expected) & (actual != 0)).any(axis=1))
