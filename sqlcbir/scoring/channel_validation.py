"""Resolves the names of optional channels, and builds the errors for unknown, missing and mismatched channels."""

import reprlib
from collections.abc import Iterable

from sqlcbir.descriptors.channels.registry import CHANNEL_NAMES, Channel
from sqlcbir.descriptors.serialization.blob import TAG_SIZE
from sqlcbir.descriptors.serialization.quantization import make_custom_channel
from sqlcbir.descriptors.serialization.sections import read_sections
from sqlcbir.errors import FeaturesError, OptionError
from sqlcbir.models.registry import MODEL_CHANNELS


def resolve_optional_channel(name: str) -> Channel:
    """Return the model channel `name`, or else a custom channel of that name.

    All custom channels have the same scale, so the width of 1 is a placeholder.
    """
    return MODEL_CHANNELS.get(name) or make_custom_channel(name, 1)


def read_matching_sections(features: list[bytes], name: str) -> list[bytes]:
    """Return the section of channel `name` from each valid blob in `features`.

    Raises FeaturesError unless every blob has the section, with the same tag and size.
    """
    blob_sections = [read_sections(features_blob) for features_blob in features]
    if not all(name in sections for sections in blob_sections):
        raise make_missing_channel_error(name)
    if len({(sections[name][:TAG_SIZE], len(sections[name])) for sections in blob_sections}) > 1:
        raise make_model_mismatch_error(name)
    return [sections[name] for sections in blob_sections]


def make_missing_channel_error(name: str) -> FeaturesError:
    """Return the error for an image that does not have channel `name`."""
    if name not in MODEL_CHANNELS:
        return FeaturesError(f"An image has no {name} vector. Store one with set_vectors, or search with vectors=.")
    return FeaturesError(
        f"An image has no {name} channel. Add it to stored images with `sqlcbir ingest DB DIRECTORY --{name}`, "
        f"and to a query with cbir_features(image, '{name}')."
    )


def make_empty_channel_error(name: str) -> FeaturesError:
    """Return the error for a database in which no image has channel `name`."""
    if name not in MODEL_CHANNELS:
        return make_missing_channel_error(name)
    return FeaturesError(f"This database has no {name} channel. Add it with `sqlcbir ingest DB DIRECTORY --{name}`.")


def make_unknown_channel_error(name: str, custom_names: Iterable[str] = ()) -> OptionError:
    """Return the error for a weight whose `name` is no channel. It lists the valid names, with `custom_names`."""
    return OptionError(
        f"The weights name {reprlib.repr(name)}, which is not a channel. "
        f"Write them like color=3,texture=1, with any of {', '.join([*CHANNEL_NAMES, *MODEL_CHANNELS, *custom_names])}."
    )


def make_model_mismatch_error(name: str) -> FeaturesError:
    """Return the error for vectors of channel `name` that come from different models."""
    return FeaturesError(
        f"These {name} channels come from different models. Use the one that the stored images were ingested with."
    )
