"""Parses the timestamps of EXIF, IPTC and XMP to "YYYY-MM-DD HH:MM:SS", or to the prefix of that which is known."""

import contextlib
import re
from collections.abc import Iterable
from datetime import date, datetime

_TIMESTAMP = re.compile(r"\s*(\d{4})\D(\d\d)\D(\d\d)(?:\D(\d\d)\D(\d\d)(?:[^\d+Z](\d\d)(?!:))?)?")
# XMP omits an unknown month or day, and IPTC writes zeros for it.
_PARTIAL_DATE = re.compile(r"(\d{4})(?:[-:](\d\d)(?:[-:]00(?:[T ].*)?)?)?")
_UTC_OFFSET = re.compile(r"(?:Z|([+-](?:0\d|1[0-4])):?([0-5]\d))\Z", re.ASCII)
_EARLIEST_TIMESTAMP = "0001-01-01 00:00:00"


def parse_first_timestamp(values: Iterable[object]) -> str | None:
    """Return the first valid timestamp in `values`, without its UTC offset, since a camera's clock has none."""
    for value in values:
        if isinstance(value, str) and (match := _TIMESTAMP.match(value)):
            year, month, day, hour, minute, second = map(int, match.groups("0"))
            with contextlib.suppress(ValueError):  # A camera whose clock was never set writes zeros.
                return datetime(year, month, day, hour, minute, second).isoformat(" ")
    return None


def parse_timestamp_prefix(value: str) -> str | None:
    """Return the known prefix of the timestamp `value`, such as "1987" or "1987-06", or None if it is invalid."""
    if timestamp := parse_first_timestamp([value]):
        return timestamp if len(value.strip()) > len("YYYY-MM-DD") else timestamp.removesuffix(" 00:00:00")
    if match := _PARTIAL_DATE.fullmatch(value.strip()):
        year, month = map(int, match.groups("0"))
        with contextlib.suppress(ValueError):
            return date(year, month or 1, 1).isoformat()[: 7 if month else 4]
    return None


def select_timestamp(values: Iterable[str]) -> str | None:
    """Return the first valid timestamp in `values`, which may be partial, as "YYYY-MM-DD HH:MM:SS".

    A later value that agrees with a partial one supplies its missing fields. Any that remain get their minimum.
    """
    selected = ""
    for prefix in filter(None, map(parse_timestamp_prefix, values)):
        if prefix.startswith(selected):
            selected = prefix
    return selected + _EARLIEST_TIMESTAMP[len(selected) :] if selected else None


def find_utc_offset(values: Iterable[str], timestamp: str | None) -> str | None:
    """Return the UTC offset, such as "+02:00", of the first of `values` that states `timestamp` with an offset."""
    for value in values:
        match = _UTC_OFFSET.search(value, len("YYYY-MM-DD HH:MM"))
        if match and timestamp and parse_first_timestamp([value]) == timestamp:
            return f"{match[1] or '+00'}:{match[2] or '00'}".replace("-00:00", "+00:00")
    return None
