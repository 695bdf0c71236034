"""Parsers for the values of search options. This module does not import NumPy, so that `--help` starts quickly."""

import io
import json
import re
import reprlib
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any, NamedTuple

from sqlcbir.descriptors.channels.registry import normalize_channel_name
from sqlcbir.errors import OptionError
from sqlcbir.search.results import Match
from sqlcbir.store.database import SqlParams
from sqlcbir.validation import MAX_INTEGER, parse_integer, parse_number

# Iterable types that represent a single image or value.
_ATOMIC_TYPES = str, bytes, bytearray, memoryview, io.IOBase, Mapping
_MAX_TEXT_LENGTH = 2000
# Directory names and labels separate words with underscores, and pasted text may contain zero-width characters.
_SPACE_TRANSLATION = dict.fromkeys(map(ord, "_\0\u200b\ufeff"), " ")


class GeoCircle(NamedTuple):
    """The points on the Earth within a great-circle distance of a centre, which is in signed degrees."""

    latitude: float
    longitude: float
    radius_km: float


def parse_images(value: object) -> list[Any]:
    """Return `value`, one image or an iterable of images, as a list. Reject vectors, ids and matches."""
    images = [value] if hasattr(type(value), "__array_interface__") else _ensure_list(value)
    for image in images:
        shape = getattr(image, "shape", None)
        is_vector = (
            shape is not None and len(shape) <= 2 and (len(shape) == 1 or 1 in shape) and max(shape, default=0) > 1
        )
        if is_vector or isinstance(image, float):
            raise OptionError('Expected an image, got what looks like a vector. Pass that as vectors={"NAME": vector}.')
        if isinstance(image, Integral | Match):
            description = "a match" if isinstance(image, Match) else "a number"
            raise OptionError(f"Expected an image or its features, got {description}. Pass ids as id or unlike_id.")
    return images


def parse_ids(value: object) -> list[int]:
    """Return `value`, one image id or an iterable of ids, as a list of integers."""
    return [parse_integer(raw_id, "an id", -MAX_INTEGER) for raw_id in _ensure_list(_convert_numpy(value))]


def parse_keys(value: object) -> list[Any]:
    """Return `value`, one row key or several, as a list.

    A list may also be one composite key. That is resolved later, when the table is known.
    """
    return _ensure_list(_convert_numpy(value))


def parse_text(value: object) -> str:
    """Validate the query text `value`, and normalize it like the model's training data: NFKC, lower case, single
    spaces.
    """
    if not isinstance(value, str | int):
        raise OptionError(f"Expected words as text, got {reprlib.repr(value)}.")
    if len(text := str(value)) > _MAX_TEXT_LENGTH:
        raise OptionError(f"The text is too long: it has {len(text):,} characters. Give up to about 50 words.")
    if re.search("[\ud800-\udfff]", text):
        raise OptionError(f"The text {reprlib.repr(text)} is not valid Unicode. Set your terminal to UTF-8.")
    normalized = " ".join(unicodedata.normalize("NFKC", text).lower().translate(_SPACE_TRANSLATION).split())
    if not normalized:
        raise OptionError("The text is empty. Give some words, such as 'a red bus in the snow'.")
    return normalized


def parse_match(value: object) -> str:
    """Return `value`, the words of the option `match`, as text."""
    if not isinstance(value, str | int):
        raise OptionError(f"Expected words as text for match, got {reprlib.repr(value)}.")
    return str(value)


def parse_near(value: object) -> GeoCircle:
    """Parse `value`, which is three numbers or the text "LAT,LON,KM", as a map or an article would print them."""
    if isinstance(value, str):
        text = value.lower().replace("\N{MINUS SIGN}", "-").rstrip().removesuffix("km")
        parts = re.findall(r"[^\s,()°]+", text)
    else:
        parts = _ensure_list(_convert_numpy(value))
    if len(parts) != 3:
        raise OptionError(f"Expected LAT,LON,KM for near, such as '43.467,-11.883,5', got {reprlib.repr(value)}.")
    return GeoCircle(
        parse_number(parts[0], "the latitude of near", -90, 90),
        parse_number(parts[1], "the longitude of near", -180, 180),
        parse_number(parts[2], "the radius of near, in kilometres", 0),
    )


def parse_vectors(value: object) -> dict[str, Any]:
    """Parse `value`, a mapping or a JSON object of channel names to vectors. The vectors are validated later."""
    with suppress(ValueError, RecursionError):
        value = json.loads(value) if isinstance(value, str) else value
    if not isinstance(value, Mapping):
        raise OptionError(
            f'Expected vectors by their channels, as in {{"clip": [0.1, 0.7]}}, got {reprlib.repr(value)}.'
        )
    return {normalize_channel_name(name): vector for name, vector in value.items()}


def parse_expression(expression: object, option_name: str, description: str = "expression") -> str | None:
    """Return the SQL `expression`, or None if it is blank. An error cites `option_name` and `description`."""
    if not isinstance(expression, str | None):
        raise OptionError(f"Expected an SQL {description} as text for {option_name}, got {reprlib.repr(expression)}.")
    return expression if expression and expression.strip() else None


def parse_where(where: object) -> str | None:
    """Return the SQL condition `where`, or None if it is blank."""
    return parse_expression(where, "where", "condition")


def parse_params(params: object) -> SqlParams:
    """Validate the SQL parameters `params`, a mapping or a sequence, and convert NumPy scalars to Python values."""
    if isinstance(params, str | bytes) or not isinstance(params, Mapping | Sequence | None):
        raise OptionError(f"Expected names with values, or a list, for params, got {reprlib.repr(params)}.")
    # Both drivers would bind a NumPy scalar as a blob, which SQLite orders after every number.
    if isinstance(params, Sequence):
        return [_convert_numpy(value) if getattr(value, "ndim", 1) == 0 else value for value in params]
    return dict(zip(params, parse_params(list(params.values())), strict=True)) if params else {}


def parse_condition(where: object, params: object) -> tuple[str | None, SqlParams]:
    """Validate the SQL condition `where` and its `params`."""
    return parse_where(where), parse_params(params)


def _convert_numpy(value: object) -> Any:
    """Convert `value` to built-in types if it is a NumPy scalar or array."""
    return value.tolist() if hasattr(value, "__array__") and hasattr(value, "tolist") else value


def _ensure_list(value: object) -> list[Any]:
    """Return the elements of the iterable `value`, [] for None, or otherwise [`value`]."""
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, _ATOMIC_TYPES) else [value]
