"""Maps the name of each scalar SQL function to its implementation, for both apsw and sqlite3."""

import json
import reprlib
from collections.abc import Callable
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, cast

from sqlcbir.descriptors.channels.registry import CHANNEL_NAMES, normalize_channel_name
from sqlcbir.descriptors.serialization import blob
from sqlcbir.descriptors.serialization.sections import read_sections
from sqlcbir.errors import ImageError, OptionError
from sqlcbir.filesystem.paths import unescape_file_name
from sqlcbir.functions import scalar
from sqlcbir.functions.retrieval import AccessFilter, allow_all, run_sql_lookup, run_sql_search, serialize_matches
from sqlcbir.functions.signatures import SqlValue
from sqlcbir.models.features import compute_features
from sqlcbir.models.loader import ModelLoader
from sqlcbir.models.registry import MODEL_CHANNELS, select_model_channels
from sqlcbir.scoring.blend import explain_scores
from sqlcbir.scoring.weights import WeightsLike, parse_weights
from sqlcbir.search.feature_index import get_feature_index
from sqlcbir.search.stored_channels import is_channel_incomplete
from sqlcbir.store.codebook import Codebook, read_codebook
from sqlcbir.store.database import Connection, Database
from sqlcbir.store.schema import require_collection
from sqlcbir.validation import parse_boolean

if TYPE_CHECKING:
    from sqlcbir.filesystem.source_files import FileAllowlist


def make_sql_functions(
    connection: Connection,
    models: ModelLoader | None = None,
    originals: FileAllowlist = False,
    allow_paths: bool = False,
    access_filter: AccessFilter = allow_all,
) -> dict[str, Callable[..., Any]]:
    """Return the functions for `connection` by name, except `cbir_file` and the table-valued ones, which need apsw.

    Args:
        models: Loads the encoders of model channels.
        originals: The stored files that a lookup may read.
        allow_paths: Whether a lookup accepts a text argument as a file path.
        access_filter: Restricts the options of each search and lookup.
    """
    database = Database(connection, in_statement=True)
    models = models or ModelLoader()
    index = get_feature_index(database)
    codebook: Codebook | None = None
    incomplete_channels: set[tuple[str, bytes]] = set()

    def is_incomplete_cached(name: str, tag: bytes) -> bool:
        """Cache true results, because this is called for every row that lacks the channel."""
        if (name, tag) not in incomplete_channels and is_channel_incomplete(database, index, name, tag):
            incomplete_channels.add((name, tag))
        return (name, tag) in incomplete_channels

    @_propagate_null
    def compute_vq_code(features: SqlValue) -> int | None:
        nonlocal codebook
        with database.snapshot():
            if codebook is None:
                require_collection(database)
            codebook = read_codebook(database, codebook)
        return codebook.assign_codes([blob.validate_blob(features)])[0] if codebook else None

    return {
        "cbir_features": partial(_compute_blob_features, models),
        "cbir_sim": scalar.make_blend_similarity(is_incomplete_cached),
        "cbir_cluster_sim": scalar.make_cluster_similarity(),
        "cbir_centroid_distance": scalar.make_centroid_distance(),
        "cbir_histogram_distance": scalar.make_histogram_distance(),
        "cbir_color_sim": scalar.make_color_similarity(),
        "cbir_text_sim": scalar.make_text_similarity(models, is_incomplete_cached),
        "cbir_has_channel": _has_channel,
        "cbir_explain": _explain_similarity,
        "cbir_vq_code": compute_vq_code,
        "cbir_search_json": lambda *arguments: serialize_matches(
            run_sql_search(database, index, models, access_filter, *arguments)
        ),
        "cbir_lookup_json": lambda *arguments: serialize_matches(
            run_sql_lookup(database, index, originals, access_filter, *arguments, allow_paths=allow_paths)
        ),
    }


def _propagate_null[Result](function: Callable[..., Result]) -> Callable[..., Result | None]:
    """Wrap `function` so that it returns None if any argument is None."""

    @wraps(function)
    def call_unless_null(*arguments: object) -> Result | None:
        return None if None in arguments else function(*arguments)

    return call_unless_null


@_propagate_null
def _compute_blob_features(models: ModelLoader, image: SqlValue, options: SqlValue = "{}") -> bytes:
    if not isinstance(image, bytes):  # Text must never be interpreted as a path.
        raise ImageError("cbir_features takes an encoded image as a blob. For a path, use cbir_file in `sqlcbir sql`.")
    return _compute_with_options(image, options, models)


@_propagate_null
def compute_file_features(models: ModelLoader, path: SqlValue, options: SqlValue = "{}") -> bytes:
    """Implement `cbir_file(path, options)`: return the features blob of the image file at `path`."""
    if not isinstance(path, str):
        raise ImageError("cbir_file takes a path as text. For a blob, use cbir_features.")
    return _compute_with_options(unescape_file_name(path), options, models)


def _compute_with_options(image: bytes | str, options: SqlValue, models: ModelLoader) -> bytes:
    """Return the features blob of `image`. `options` is a model channel's name, or a JSON object of crop and flags."""
    try:
        parsed_options = {options: True} if options in MODEL_CHANNELS else json.loads(cast(str, options))
    except TypeError, ValueError, RecursionError:
        parsed_options = None
    if not isinstance(parsed_options, dict) or parsed_options.keys() - {"crop", *MODEL_CHANNELS}:
        example = json.dumps({"crop": "0,0,200,100"} | dict.fromkeys(MODEL_CHANNELS, True))
        raise OptionError(
            f"Expected {', '.join(map(repr, MODEL_CHANNELS))}, or JSON such as '{example}', after the image, "
            f"got {reprlib.repr(options)}."
        )
    crop = parsed_options.pop("crop", None)
    return compute_features(
        image,
        crop,
        select_model_channels({name: parse_boolean(parsed_options[name], name) for name in parsed_options}),
        models,
    )


@_propagate_null
def _has_channel(features: SqlValue, name: SqlValue) -> bool:
    return normalize_channel_name(name) in (*read_sections(blob.validate_blob(features)), *CHANNEL_NAMES)


@_propagate_null
def _explain_similarity(
    first: SqlValue, second: SqlValue, weights: WeightsLike = None, any_orientation: SqlValue = False
) -> str:
    """Implement `cbir_explain`. The score and channels equal those of `cbir_sim` with the same arguments."""
    arguments = [blob.validate_blob(first)], [blob.validate_blob(second)], parse_weights(weights)
    (best_orientation,) = explain_scores(*arguments, any_orientation=True)
    (explanation,) = (
        [best_orientation]
        if parse_boolean(any_orientation, "any_orientation")
        else explain_scores(*arguments, any_orientation=False)
    )
    return json.dumps(
        {**explanation, "orientation": best_orientation["orientation"], "oriented_score": best_orientation["score"]}
    )
