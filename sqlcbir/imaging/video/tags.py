"""Interprets the metadata tags of a video's container."""

import re
from collections.abc import Iterator, Mapping, Sequence

from sqlcbir.metadata.merge import merge_sources
from sqlcbir.metadata.record import MetadataSource, PhotoMetadata
from sqlcbir.metadata.sidecars import Sidecar
from sqlcbir.metadata.timestamps import parse_first_timestamp

_VENDOR_PREFIX = re.compile(r"^com\.(apple\.quicktime|android)\.")
# ISO 6709 in decimal degrees, with an optional altitude in metres: "+47.3764+008.5446+433.724/".
_LOCATION = re.compile(r"([+-]\d{1,2}(?:\.\d+)?)([+-]\d{1,3}(?:\.\d+)?)([+-]\d{1,5}(?:\.\d+)?)?(?![\d.])", re.ASCII)
_UTC_OFFSET = re.compile(r":\d\d(?:\.\d+)?([+-]\d\d):?(\d\d)$", re.ASCII)
_MAX_TEXT_LENGTH = 2000
# The zero times of QuickTime, Unix and Matroska, which a camera without a clock writes.
_EPOCHS = ("1904-01-01 00:00:00", "1970-01-01 00:00:00", "2001-01-01 00:00:00")


def parse_video_tags(tags: Mapping[str, str], sidecars: Sequence[Sidecar] = ()) -> PhotoMetadata:
    """Return the date, location, camera and title in `tags`, with the video's `sidecars` applied as a photo's are.

    The date is local if `tags` have a local one, and else in UTC.
    """
    values = {
        _VENDOR_PREFIX.sub("", name.lower()): text
        for name, value in tags.items()
        if (text := value.encode(errors="replace").decode().strip()[:_MAX_TEXT_LENGTH])
    }
    latitude, longitude, altitude = _parse_location(values.get("location.iso6709") or values.get("location", ""))
    fields = PhotoMetadata(
        make=values.get("make") or values.get("manufacturer"),
        model=values.get("model"),
        latitude=latitude,
        longitude=longitude,
        altitude=altitude,
        title=values.get("title"),
        caption=values.get("description"),
    )
    return merge_sources(MetadataSource(fields, tuple(_iterate_capture_times(values))), [], sidecars)


def _iterate_capture_times(values: Mapping[str, str]) -> Iterator[str]:
    """Yield the valid capture times, best first, each with its UTC offset if it has one."""
    for name in "creationdate", "creation_time", "date":
        text = values.get(name, "").replace("Z", "+0000")
        if (timestamp := parse_first_timestamp([text])) and timestamp not in _EPOCHS:
            offset = _UTC_OFFSET.search(text)
            yield timestamp + (":".join(offset.groups()) if offset else "")


def _parse_location(text: str) -> tuple[float | None, float | None, float | None]:
    """Return the latitude, longitude and altitude. A device without a GPS fix writes zeros."""
    if match := _LOCATION.match(text):
        latitude, longitude = float(match[1]), float(match[2])
        if abs(latitude) <= 90 and abs(longitude) <= 180 and (latitude or longitude):
            return latitude, longitude, float(match[3]) if match[3] else None
    return None, None, None
