"""Reads sidecar files: Google Takeout JSON, and XMP from photo editors."""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import NamedTuple

from sqlcbir.metadata import values
from sqlcbir.metadata.record import MetadataSource, PhotoMetadata
from sqlcbir.metadata.xmp import XmpStruct, parse_xmp
from sqlcbir.metadata.xmp_fields import build_xmp_source
from sqlcbir.metadata.xmp_recovery import parse_or_recover_xmp

_MAX_BYTES = 16 << 20
# These describe the upload, and differ between the copies of one photo in several albums.
_TAKEOUT_ALBUM_FIELDS = {"title", "url", "imageViews", "creationTime", "modificationTime", "photoLastModifiedTime"}


class Sidecar(NamedTuple):
    """The parsed content of one sidecar. It can be pickled."""

    source: MetadataSource
    is_xmp: bool


def read_sidecars(paths: Sequence[str], on_error: Callable[[str, Exception], None]) -> list[Sidecar]:
    """Return the sidecars at `paths`, in order. `on_error` receives each unreadable sidecar's path and the error.

    The intact properties of damaged XMP are returned too.
    """
    sidecars: list[Sidecar] = []
    for path in paths:
        try:
            if path.lower().endswith(".xmp"):
                xmp = XmpStruct.from_trees([parse_or_recover_xmp(_read_sidecar(path), partial(on_error, path))])
                sidecars.append(Sidecar(build_xmp_source(xmp, is_sidecar=True), is_xmp=True))
            else:
                source = _build_takeout_source(_read_json_object(path), partial(on_error, path))
                sidecars.append(Sidecar(source, is_xmp=False))
        except (OSError, ValueError) as error:
            on_error(path, error)
    return sidecars


def read_takeout_title(path: str) -> str | None:
    """Return the name of the upload that the Takeout sidecar at `path` describes, or None if it cannot be read."""
    with suppress(OSError, ValueError):
        if isinstance(title := _read_json_object(path).get("title"), str):
            return title
    return None


def read_xmp_target_extension(path: str) -> str | None:
    """Return the lowercase extension of the image that the XMP sidecar at `path` describes, if it states one."""
    with suppress(OSError, ValueError):
        return XmpStruct.from_trees([parse_xmp(_read_sidecar(path))]).get_text("sidecarforextension").lower() or None
    return None


def read_takeout_content(path: str) -> str | None:
    """Return a Takeout sidecar as canonical JSON, without its per-album fields. Return None for any other file."""
    with suppress(ValueError):
        if path.lower().endswith(".json") and _parse_takeout_time(fields := _read_json_object(path)):
            return json.dumps({key: fields[key] for key in fields.keys() - _TAKEOUT_ALBUM_FIELDS}, sort_keys=True)
    return None


def _build_takeout_source(fields: dict[str, object], on_error: Callable[[Exception], None]) -> MetadataSource:
    """Return the statements of a Takeout sidecar. Its `title` is a file name, and so not the photo's title."""
    latitude = longitude = altitude = None
    for key in "geoData", "geoDataExif":  # The first has the location that the user set.
        if latitude is None and isinstance(location := fields.get(key), dict):
            numbers = [values.parse_number(location.get(name)) for name in ("latitude", "longitude", "altitude")]
            latitude, longitude = values.validate_coordinates(numbers[0], numbers[1])
            altitude = None if latitude is None else values.validate_altitude(numbers[2]) or None  # 0 means unknown.
    people = entries if isinstance(entries := fields.get("people"), list) else []
    try:
        time = _parse_takeout_time(fields)
    except ValueError as error:
        time = ""
        on_error(error)
    record = PhotoMetadata(
        latitude=latitude,
        longitude=longitude,
        altitude=altitude,
        caption=values.clean_text(fields.get("description"), values.MAX_CAPTION_LENGTH),
        people=values.clean_texts(person.get("name") for person in people if isinstance(person, dict)),
    )
    return MetadataSource(record, digitization_times=(f"{time}Z",) if time else ())


def _parse_takeout_time(fields: dict[str, object]) -> str:
    """Return the `photoTakenTime` in `fields` as "YYYY-MM-DD HH:MM:SS" in UTC, or "" if there is none."""
    match fields.get("photoTakenTime"):
        case {"timestamp": str() | int() | float() as seconds} if seconds not in (0, "0"):
            try:
                capture_time = datetime.fromtimestamp(0, UTC) + timedelta(seconds=int(float(seconds)))
            except OverflowError as error:
                raise ValueError(f"the timestamp {seconds} is out of range") from error
            return capture_time.replace(tzinfo=None).isoformat(" ")
    return ""


def _read_json_object(path: str) -> dict[str, object]:
    try:
        fields = json.loads(_read_sidecar(path))
    except RecursionError as error:
        raise ValueError(error) from error
    return fields if isinstance(fields, dict) else {}


def _read_sidecar(path: str) -> bytes:
    if not os.path.isfile(path) or os.path.getsize(path) > _MAX_BYTES:
        raise ValueError("it is not a small, regular file")
    with open(path, "rb") as file:
        return file.read()
