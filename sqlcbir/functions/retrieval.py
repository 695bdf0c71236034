"""`cbir_search` and `cbir_lookup`, for both their table-valued and their JSON forms."""

import json
import reprlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

from sqlcbir.dedup.lookup.results import LookupMatch, LookupResult
from sqlcbir.descriptors.channels.registry import CHANNEL_NAMES
from sqlcbir.descriptors.serialization import blob
from sqlcbir.errors import ImageError, OptionError
from sqlcbir.filesystem.paths import unescape_file_name
from sqlcbir.functions.signatures import SqlValue
from sqlcbir.models.loader import ModelLoader
from sqlcbir.models.registry import MODEL_CHANNELS
from sqlcbir.search.executor import find_matches
from sqlcbir.search.feature_index import FeatureIndex
from sqlcbir.search.query.options import OPTIONS, QUERY, K, OptionKind
from sqlcbir.search.query.request import QUERY_INPUT_OPTIONS, SearchRequest
from sqlcbir.search.results import Match
from sqlcbir.store.custom_channels import read_custom_channels
from sqlcbir.store.database import Database
from sqlcbir.store.schema import has_collection

if TYPE_CHECKING:
    from sqlcbir.filesystem.source_files import FileAllowlist

_LOOKUP_OPTION_NAMES = {"id", "key", "table", "where", "params"}


# A host's hook that restricts a query to the images that the caller may view. It maps the caller's options to the
# effective options, or raises to reject them.
type AccessFilter = Callable[[Database, dict[str, Any]], dict[str, Any]]


def allow_all(database: Database, options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` unchanged. This is the default `AccessFilter`."""
    return options


def run_sql_lookup(
    database: Database,
    index: FeatureIndex,
    originals: FileAllowlist,
    access_filter: AccessFilter,
    image: SqlValue,
    options: SqlValue = None,
    *,
    allow_paths: bool = False,
) -> LookupResult | None:
    """Look up `image` with the JSON `options`. Return None if `image` is NULL and `options` has no id or key.

    A text `image` is read as a file path only if `allow_paths` is true. `originals` limits which stored files are read.
    """
    from sqlcbir.dedup.lookup.pipeline import look_up_image

    keywords = access_filter(database, _parse_lookup_options(options))
    if image is None and not keywords.keys() & {"id", "key"}:
        return None
    if allow_paths and isinstance(image, str):
        image = unescape_file_name(image)
    elif not isinstance(image, bytes | None) or blob.is_features(image):
        path_hint = "a path, " if allow_paths else ""
        raise ImageError(
            f"""A lookup takes {path_hint}an encoded image as a blob, or NULL and options such as '{{"id": 3}}'."""
        )
    return look_up_image(database, index, originals, image, **keywords)


def serialize_matches(matches: Sequence[Match | LookupMatch] | None) -> str | None:
    """Return `matches` as a JSON array, with blobs in hex, or None if `matches` is None."""
    return None if matches is None else json.dumps([match.as_dict() for match in matches], default=bytes.hex)


def _parse_lookup_options(options: SqlValue) -> dict[str, Any]:
    """Parse the JSON object `options` into keyword arguments, dropping null values."""
    try:
        keywords = {} if options is None else json.loads(cast(str, options))
    except TypeError, ValueError, RecursionError:
        keywords = None
    if not isinstance(keywords, dict) or keywords.keys() - _LOOKUP_OPTION_NAMES:
        raise OptionError(
            f"Expected a JSON object with id, key, table, where or params after the image, got {reprlib.repr(options)}."
        )
    return {name: value for name, value in keywords.items() if value is not None}


def run_sql_search(
    database: Database,
    index: FeatureIndex,
    models: ModelLoader,
    access_filter: AccessFilter,
    features: SqlValue,
    k: SqlValue,
    options: SqlValue = None,
) -> list[Match] | None:
    """Return the top `k` matches for the query blob `features` and `options`, which is weights or a JSON object.

    Return None if `k` is NULL, or if `features` is NULL and `options` contains no other query.
    """
    keywords = _parse_search_options(database, options, features is not None)
    raw_options: dict[str, Any] = access_filter(database, keywords) | {K.name: k}
    raw_options[QUERY.name] = ([] if features is None else [blob.validate_blob(features)]) + raw_options.pop("like", [])
    if k is None or all(raw_options.get(option.name, []) == [] for option in QUERY_INPUT_OPTIONS):
        return None
    return find_matches(database, index, SearchRequest(raw_options), models)


def _parse_search_options(database: Database, options: SqlValue, has_query: bool) -> dict[str, Any]:
    """Parse `options` into search keywords. Anything but a JSON object is interpreted as weights."""
    if not (isinstance(options, str) and options.lstrip().startswith("{")):
        return {"weights": options}
    try:
        keywords: dict[str, Any] = json.loads(options)
    except (ValueError, RecursionError) as error:
        raise OptionError(f"The search options are not JSON: {error}. Build them with json_object().") from None
    # The query and k are positional arguments. "like" adds further positive examples to the query.
    known_options = {name: option for name, option in OPTIONS.items() if option not in (QUERY, K)} | {"like": QUERY}
    # With a query, a JSON object that maps only channel names to numbers is interpreted as weights.
    if (
        has_query
        and keywords
        and all(isinstance(value, int | float) and _is_channel(database, name) for name, value in keywords.items())
    ):
        return {"weights": keywords}
    if unknown_names := keywords.keys() - known_options.keys():
        raise OptionError(
            f"There is no search option {reprlib.repr(min(unknown_names))}. Use {', '.join(sorted(known_options))}."
        )
    raw_options = {name: value for name, value in keywords.items() if value is not None}
    raw_options |= {
        name: _decode_hex_image(value, name)
        for name, value in raw_options.items()
        if known_options[name].kind is OptionKind.RAW_IMAGE
    }
    return {
        name: _decode_hex_features(value, name) if known_options[name].kind is OptionKind.IMAGES else value
        for name, value in raw_options.items()
    }


def _is_channel(database: Database, name: str) -> bool:
    if name in CHANNEL_NAMES or name in MODEL_CHANNELS:
        return True
    return name not in OPTIONS and has_collection(database) and name in read_custom_channels(database)


def _decode_hex_image(text: str, name: str) -> bytes:
    """Decode the hex `text` of the option `name` to an encoded image. It is never interpreted as a path."""
    try:
        return bytes.fromhex(text)
    except TypeError, ValueError:
        raise OptionError(f"Expected hex(image) for {name}.") from None


def _decode_hex_features(examples: str | list[str], name: str) -> list[bytes]:
    """Decode `examples`, one or more hex strings, to validated features blobs. Images and paths are rejected."""
    try:
        decoded = [bytes.fromhex(text) for text in (examples if isinstance(examples, list) else [examples])]
    except TypeError, ValueError:
        raise OptionError(
            f"Expected hex(features), or an array of them, for {name}. Stored images go under id and unlike_id."
        ) from None
    return [blob.validate_blob(features) for features in decoded]
