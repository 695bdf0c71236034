"""Validates the text and the numbers of metadata fields. An invalid or oversized value becomes None."""

import codecs
import contextlib
import math
import re
from collections.abc import Iterable

EARTH_RADIUS_KM = 6371.0088  # The mean radius of the WGS 84 ellipsoid.
MAX_CAPTION_LENGTH = 65_536
MAX_TEXT_LENGTH = 2_000
_MAX_NUMBER = 1e9
_MAX_ALTITUDE_METERS = 1e6
_INVALID_CHARACTERS = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\ufeff\ufffe\uffff]")


def decode_text(data: bytes) -> str:
    """Return `data` as UTF-8 if it is valid, else as Windows-1252, as the Metadata Working Group specifies."""
    with contextlib.suppress(UnicodeDecodeError):
        # A writer that truncates a field may split its last character.
        text, byte_count = codecs.utf_8_decode(data, "strict", False)
        if byte_count == len(data) or not text.isascii():
            return text
    return data.decode("cp1252", "replace")


def clean_text(value: object, max_length: int = MAX_TEXT_LENGTH) -> str | None:
    """Return the string `value` without control characters, lone surrogates and outer whitespace."""
    if not isinstance(value, str) or len(value := value.strip()) > max_length:
        return None
    return _INVALID_CHARACTERS.sub("", value).strip() or None


def clean_texts(values: Iterable[object]) -> tuple[str, ...]:
    """Return the distinct valid strings in `values`, in order."""
    return tuple(dict.fromkeys(filter(None, map(clean_text, values))))


def join_names(values: Iterable[object]) -> str | None:
    return clean_text("; ".join(clean_texts(values)))


def parse_number(value: object) -> float:
    """Return `value` (a number, or text such as "2.8" or "28/10") as a float, or NaN if it is invalid."""
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, ArithmeticError):
            numerator, _, denominator = str(value).partition("/")
            return float(numerator) / float(denominator or 1)
    return math.nan


def select_positive(*numbers: float) -> float | None:
    """Return the first plausible one of `numbers`. A camera writes 0 or 0/0 for an unknown value."""
    return next((number for number in numbers if 0 < number < _MAX_NUMBER), None)


def select_iso(*numbers: float) -> int | None:
    """Return the first valid ISO speed. EXIF's 16-bit tag saturates at 65535, so another value is preferred to that."""
    return round(select_positive(*sorted(numbers, key=lambda number: number == 65535)) or 0) or None


def convert_apex(value: float, exponent: float) -> float:
    """Return 2 ** (`exponent` × `value`): 0.5 converts an APEX aperture, and -1 an APEX shutter speed."""
    return math.exp2(exponent * value) if abs(value) < 32 else math.nan


def validate_rating(number: float) -> int | None:
    return math.floor(number + 0.5) if -1 <= number <= 5 else None


def validate_altitude(meters: float, is_below_sea_level: bool = False) -> float | None:
    return (-abs(meters) if is_below_sea_level else meters) + 0.0 if abs(meters) < _MAX_ALTITUDE_METERS else None


def convert_to_degrees(parts: Iterable[float], hemisphere: str) -> float:
    """Convert `parts` (degrees, minutes, seconds) to degrees, negative if `hemisphere` is south or west."""
    terms = [part / divisor for part, divisor in zip(parts, (1, 60, 3600), strict=False)]
    degrees = sum(terms) if terms else math.nan
    return -abs(degrees) if hemisphere.upper().startswith(("S", "W")) else degrees


def validate_coordinates(latitude: float, longitude: float) -> tuple[float, float] | tuple[None, None]:
    """Return the arguments if they are in range. Takeout, and a receiver without a fix, write 0, 0 for no location."""
    is_valid = abs(latitude) <= 90 and abs(longitude) <= 180 and (latitude or longitude)
    return (latitude, longitude) if is_valid else (None, None)
