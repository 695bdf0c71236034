"""The per-row similarity and distance functions. A call must cost little more than a call to an empty function."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from sqlcbir import jit
from sqlcbir.descriptors.histogram import decode_histograms
from sqlcbir.descriptors.serialization import blob
from sqlcbir.descriptors.serialization.sections import read_sections
from sqlcbir.functions.signatures import SqlValue
from sqlcbir.models.loader import ModelLoader
from sqlcbir.models.registry import MODEL_CHANNELS, TEXT_CHANNEL
from sqlcbir.scoring import blend, centroid, clusters, histogram
from sqlcbir.scoring.channel_validation import (
    make_missing_channel_error,
    make_model_mismatch_error,
    make_unknown_channel_error,
    read_matching_sections,
)
from sqlcbir.scoring.color.palette import build_color_tables, compute_blob_palette_similarity
from sqlcbir.scoring.color.query_parser import parse_colors
from sqlcbir.scoring.text import compute_blob_text_similarity, encode_text_query
from sqlcbir.scoring.weights import WeightsLike, parse_weights
from sqlcbir.search.query.parsers import parse_text
from sqlcbir.validation import parse_boolean

RowFunction = Callable[..., float | None]
_MAX_CACHED_SETTINGS = 256
_OMITTED = object()


def make_blend_similarity(is_incomplete: Callable[[str, bytes], bool]) -> RowFunction:
    """Return the implementation of `cbir_sim`.

    `is_incomplete(channel_name, tag)` tells whether some stored images have that optional channel and others do not.
    """

    def prepare_settings(weights: WeightsLike = None, any_orientation: SqlValue = False) -> bytes:
        return blend.pack_pair_settings(parse_weights(weights), parse_boolean(any_orientation, "any_orientation"))

    def diagnose_nan(stored: bytes, query: bytes, weights: WeightsLike = None, *other_options: SqlValue) -> None:
        """Raise for a missing or mismatched channel. As in a search, only `stored` may lack an incomplete one."""
        sections = read_sections(stored) | read_sections(query)
        for name in (name for name, weight in parse_weights(weights).optional if weight):
            if name not in MODEL_CHANNELS and name not in sections:
                raise make_unknown_channel_error(name, sections.keys() - MODEL_CHANNELS.keys())
            (section,) = read_matching_sections([query], name)
            if not is_incomplete(name, section[: blob.TAG_SIZE]):
                read_matching_sections([stored, query], name)

    return _make_row_function(blend.compute_pair_similarity, prepare_settings, diagnose_nan)


def make_cluster_similarity() -> RowFunction:
    """Return the implementation of `cbir_cluster_sim`."""
    return _make_row_function(clusters.compute_pair_similarity, clusters.parse_settings)


def make_centroid_distance() -> RowFunction:
    """Return the implementation of `cbir_centroid_distance`."""

    def prepare_settings(any_orientation: SqlValue = False) -> bytes:
        return centroid.pack_permutations(parse_boolean(any_orientation, "any_orientation"))

    return _make_row_function(centroid.compute_pair_distance, prepare_settings)


def make_histogram_distance() -> RowFunction:
    """Return the implementation of `cbir_histogram_distance`."""

    def validate_histograms(first: bytes, second: bytes, *options: SqlValue) -> None:
        decode_histograms([blob.read_histogram(first), blob.read_histogram(second)])

    return _make_row_function(histogram.compute_pair_distance, histogram.parse_settings, validate_histograms)


def make_color_similarity() -> RowFunction:
    """Return the implementation of `cbir_color_sim`."""

    @lru_cache(maxsize=16)
    def prepare_settings(colors: str) -> tuple[Any, Any, Any]:
        return jit.get_dispatcher(compute_blob_palette_similarity), *build_color_tables(parse_colors(colors))

    def score_row(features: SqlValue, colors: str | None) -> float | None:
        if features is None or colors is None:
            return None
        kernel, counts, target_fractions = prepare_settings(colors)
        score: float = kernel(features, counts, target_fractions) if isinstance(features, bytes) else math.nan
        if score != score:
            blob.validate_blob(features)
        return score

    return score_row


def _make_row_function(
    kernel: Callable[..., float],
    prepare_settings: Callable[..., object],
    diagnose_nan: Callable[..., None] | None = None,
) -> RowFunction:
    """Return an SQL function that calls `kernel` directly, and validates its arguments only if that call fails.

    `prepare_settings` converts the optional arguments to the kernel's third argument. If the kernel returns NaN for two
    valid blobs, `diagnose_nan` is called with all the arguments. Unless it raises, the result is NULL.
    """
    settings_cache: dict[object, object] = {}
    entry_point: Any = None

    # Most calls have at most one option. Named parameters are faster than *args, and a scalar key than a tuple.
    def score_row(
        first: SqlValue, second: SqlValue, first_option: object = _OMITTED, second_option: object = _OMITTED
    ) -> float | None:
        try:
            score: float = entry_point(
                first,
                second,
                settings_cache[first_option if second_option is _OMITTED else (first_option, second_option)],
            )
            if score == score:  # False only for NaN.
                return score
        except KeyError, TypeError:
            pass
        return validate_and_score(first, second, first_option, second_option)

    def validate_and_score(
        first: SqlValue, second: SqlValue, first_option: object, second_option: object
    ) -> float | None:
        nonlocal entry_point
        options = [option for option in (first_option, second_option) if option is not _OMITTED]
        cache_key = first_option if second_option is _OMITTED else (first_option, second_option)
        if first is None or second is None or None in options:
            return None
        settings = settings_cache[cache_key] if cache_key in settings_cache else prepare_settings(*options)
        score: float = kernel(blob.validate_blob(first), blob.validate_blob(second), settings)
        entry_point = jit.get_entry_point(kernel)
        if len(settings_cache) >= _MAX_CACHED_SETTINGS:
            settings_cache.clear()
        settings_cache[cache_key] = settings
        if math.isnan(score) and diagnose_nan:
            diagnose_nan(first, second, *options)
        return None if math.isnan(score) else score

    return score_row


def make_text_similarity(
    models: ModelLoader, is_incomplete: Callable[[str, bytes], bool]
) -> Callable[[SqlValue, SqlValue], float | None]:
    """Return the implementation of `cbir_text_sim(features, text)`, which embeds the text with `models`.

    As in `cbir_sim`, a row without the channel scores NULL if `is_incomplete(channel_name, tag)`, that is, if other
    stored images have it.
    """

    @lru_cache(maxsize=4096)
    def prepare_query(text: SqlValue) -> tuple[Any, ...]:
        return jit.get_dispatcher(compute_blob_text_similarity), *encode_text_query(parse_text(text), models)

    is_channel_present = False

    def score_row(features: SqlValue, text: SqlValue) -> float | None:
        nonlocal is_channel_present
        if features is None or text is None:
            return None
        # If no image has the channel, report that without loading the model.
        if not (
            is_channel_present := is_channel_present
            or _has_text_channel(features)
            or is_incomplete(TEXT_CHANNEL.name, b"")
        ):
            raise make_missing_channel_error(TEXT_CHANNEL.name)
        kernel, vector, slope, offset, tag = prepare_query(text)
        score: float = kernel(features, vector, slope, offset, tag) if isinstance(features, bytes) else math.nan
        if score == score:  # False only for NaN.
            return score
        make_error = make_model_mismatch_error if _has_text_channel(features) else make_missing_channel_error
        if not is_incomplete(TEXT_CHANNEL.name, tag):
            raise make_error(TEXT_CHANNEL.name)
        return None

    return score_row


def _has_text_channel(features: SqlValue) -> bool:
    return TEXT_CHANNEL.name in read_sections(blob.validate_blob(features))
