"""Combines the statements of a photo's EXIF, IPTC, XMP and sidecars by their precedence."""

from collections.abc import Sequence
from dataclasses import fields
from operator import attrgetter
from typing import Any

from sqlcbir.metadata.privacy import find_private_keywords
from sqlcbir.metadata.record import MetadataSource, PhotoMetadata
from sqlcbir.metadata.sidecars import Sidecar
from sqlcbir.metadata.timestamps import find_utc_offset, parse_first_timestamp, select_timestamp

_MAX_LIST_LENGTH = 1_000
_MAX_SAME_LOCATION_DEGREES = 0.001
_FIELD_NAMES = [field.name for field in fields(PhotoMetadata)]
_get_values = attrgetter(*_FIELD_NAMES)


def merge_sources(exif: MetadataSource, others: Sequence[MetadataSource], sidecars: Sequence[Sidecar]) -> PhotoMetadata:
    """Take each field from the first source with it: XMP `sidecars`, `exif`, `others` in the file, and Takeout."""
    overrides = [sidecar.source for sidecar in sidecars if sidecar.is_xmp]
    sources = [*overrides, exif, *others, *(sidecar.source for sidecar in sidecars if not sidecar.is_xmp)]
    records = [source.fields for source in sources]
    merged: dict[str, Any] = {}
    for record in reversed(records):
        pairs = zip(_FIELD_NAMES, _get_values(record), strict=True)
        merged |= {name: value for name, value in pairs if value is not None and value != ()}
    merged["altitude"] = _select_altitude(records)
    if "caption" not in merged:
        merged["caption"] = next(filter(None, (source.fallback_caption for source in sources)), None)
    merged["captured_at"] = captured_at = _select_capture_time(exif, others, sidecars)
    # An editor that copies a time to another block appends the offset of the computer, not of the camera.
    time_sources = overrides + ([source for source in (exif, *others) if source.capture_times][:1] or sources)
    times = [time for source in time_sources for time in (*source.capture_times, *source.digitization_times)]
    merged["utc_offset"] = find_utc_offset(times, captured_at)
    for name in "keywords", "people":
        merged[name] = merged.get(name, ())[:_MAX_LIST_LENGTH]
    if merged["keywords"]:
        # A name that lost to another source still identifies a person or a place.
        people = [name for record in records for name in record.people]
        places = [name for record in records for name in (record.city, record.state, record.country) if name]
        places += [name for source in sources for name in source.place_names]
        merged["keyword_paths"] = paths = tuple(path for record in records for path in record.keyword_paths)
        merged["private_keywords"] = find_private_keywords(merged["keywords"], paths, people, places)
    return PhotoMetadata(**merged)


def _select_altitude(records: list[PhotoMetadata]) -> float | None:
    """Return the first altitude that does not belong to a location that was overridden."""
    locations = [
        None if record.latitude is None or record.longitude is None else complex(record.latitude, record.longitude)
        for record in records
    ]
    selected = next(filter(None, locations), 0j)
    for record, location in zip(records, locations, strict=True):
        if record.altitude is not None and (not location or abs(location - selected) < _MAX_SAME_LOCATION_DEGREES):
            return record.altitude
    return None


def _select_capture_time(
    exif: MetadataSource, others: Sequence[MetadataSource], sidecars: Sequence[Sidecar]
) -> str | None:
    """Return the time of exposure, else of digitization. Takeout's time, which is in UTC, is the last resort."""
    embedded_time = (
        parse_first_timestamp(exif.capture_times)
        or select_timestamp(time for source in others for time in source.capture_times)
        or parse_first_timestamp(exif.digitization_times)
        or select_timestamp(time for source in others for time in source.digitization_times)
    )
    if not sidecars:
        return embedded_time
    sources = [sidecar.source for sidecar in sorted(sidecars, key=lambda sidecar: not sidecar.is_xmp)]
    capture_times = [time for source in sources for time in source.capture_times]
    return select_timestamp([*capture_times, embedded_time or ""]) or select_timestamp(
        time for source in sources for time in source.digitization_times
    )
