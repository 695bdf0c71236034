"""The functions of the `metadata` extractor."""

import threading
from dataclasses import fields
from itertools import takewhile
from operator import attrgetter

from sqlcbir.extractors.image_input import ImageInput
from sqlcbir.extractors.registry import ExtractedRows
from sqlcbir.metadata.places import fill_places, is_geocoder_installed
from sqlcbir.metadata.record import PhotoMetadata

# Returns the columns of `cbir_metadata` after `image_id`.
_get_columns = attrgetter(*takewhile(lambda name: name != "keywords", (field.name for field in fields(PhotoMetadata))))
# Without it, each thread would load the towns.
_GEOCODER_LOCK = threading.Lock()


def extract_metadata(image: ImageInput) -> PhotoMetadata:
    """Return the metadata of `image`. No pixels are decoded."""
    return image.metadata


def build_metadata_rows(metadata: PhotoMetadata) -> ExtractedRows:
    """Return the rows of `metadata`, with the place names at its coordinates if the extra `places` is installed."""
    with _GEOCODER_LOCK:
        metadata = fill_places(metadata)
    return {
        "cbir_metadata": [_get_columns(metadata)],
        "cbir_keywords": [
            *(("keyword", keyword, keyword in metadata.private_keywords) for keyword in metadata.keywords),
            *(("person", name, True) for name in metadata.people),
        ],
        "cbir_outdated": [] if metadata.latitude is None or is_geocoder_installed() else [("places",)],
    }
