"""The registry of search options. The CLI flags, SQL options and URL parameters are derived from it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from sqlcbir.imaging.crop import Crop, parse_crop
from sqlcbir.scoring.color.query_parser import QueryColors, parse_colors
from sqlcbir.search.query.parsers import (
    GeoCircle,
    parse_expression,
    parse_ids,
    parse_images,
    parse_keys,
    parse_match,
    parse_near,
    parse_params,
    parse_text,
    parse_vectors,
    parse_where,
)
from sqlcbir.store.database import SqlParams
from sqlcbir.validation import parse_boolean, parse_integer, parse_number


class OptionKind(Enum):
    """The kind of value that an option takes. Each interface has its own syntax for each kind."""

    VALUE = auto()
    FLAG = auto()
    IDS = auto()
    KEYS = auto()
    IMAGES = auto()
    RAW_IMAGE = auto()  # A single image that is needed as pixels, not as features.
    COMMA_SEPARATED = auto()  # Text that may be repeated. The values are joined with commas.
    NAMED_ARRAYS = auto()  # Numeric arrays by name.
    CONDITION = auto()
    EXPRESSION = auto()  # SQL other than a condition. It is as untrusted.
    PARAMS = auto()


@dataclass(frozen=True)
class SearchOption[Value]:
    """The declaration of a search option."""

    name: str
    parse: Callable[[Any], Value]
    """Validates and converts the raw value, which may be a number as text."""
    default: Value
    metavar: str
    help: str
    kind: OptionKind = OptionKind.VALUE
    is_common: bool = False
    """Whether every method supports it. Otherwise a method must list it in `supported_options`."""


OPTIONS: dict[str, SearchOption[Any]] = {}


def declare_option[Value](
    name: str,
    parse: Callable[[Any], Value],
    default: Value,
    metavar: str,
    help_text: str,
    kind: OptionKind = OptionKind.VALUE,
    *,
    is_common: bool = False,
) -> SearchOption[Value]:
    """Create an option and register it in OPTIONS. The parameters are the fields of `SearchOption`."""
    option = OPTIONS[name] = SearchOption(name, parse, default, metavar, help_text, kind, is_common)
    return option


def _declare_flag(name: str, help_text: str) -> SearchOption[bool]:
    return declare_option(name, lambda value: parse_boolean(value, name), False, "", help_text, OptionKind.FLAG)


def _pass_through(value: object) -> Any:
    """Return `value` unchanged. This is the parser of options that the ranker validates."""
    return value


QUERY: SearchOption[list[Any]] = declare_option(
    "query", parse_images, [], "[IMAGE]...", "", OptionKind.IMAGES, is_common=True
)
ID: SearchOption[list[int]] = declare_option(
    "id", parse_ids, [], "ID", "Search by a stored image.", OptionKind.IDS, is_common=True
)
KEY: SearchOption[list[Any]] = declare_option(
    "key", parse_keys, [], "KEY", "Search by a record's image.", OptionKind.KEYS, is_common=True
)
TABLE: SearchOption[str | None] = declare_option(
    "table", str, None, "NAME", "Use only this table's images. --where may then name its columns.", is_common=True
)
# Chen et al. show 14 results.
K = declare_option("k", lambda k: parse_integer(k, "k", 0), 14, "N", "The number of results.", is_common=True)
METHOD = declare_option("method", str, "blend", "NAME", "The ranking method.", is_common=True)
WEIGHTS = declare_option(
    "weights",
    _pass_through,
    None,
    "W",
    "A number from 0 (structure) to 1 (colour), or named: color=3,texture=1.",
    OptionKind.COMMA_SEPARATED,
)
UNLIKE: SearchOption[list[Any]] = declare_option(
    "unlike", parse_images, [], "IMAGE", "A negative example: rank similar images lower.", OptionKind.IMAGES
)
UNLIKE_ID: SearchOption[list[int]] = declare_option(
    "unlike_id", parse_ids, [], "ID", "A stored image as a negative example.", OptionKind.IDS
)
UNLIKE_KEY: SearchOption[list[Any]] = declare_option(
    "unlike_key", parse_keys, [], "KEY", "A record's image as a negative example.", OptionKind.KEYS
)
TEXT: SearchOption[str | None] = declare_option(
    "text", parse_text, None, "WORDS", "Search by a description: 'a red bus'.", OptionKind.COMMA_SEPARATED
)
UNLIKE_TEXT: SearchOption[str | None] = declare_option(
    "unlike_text", parse_text, None, "WORDS", "Rank images that fit this description lower.", OptionKind.COMMA_SEPARATED
)
VECTORS: SearchOption[dict[str, Any]] = declare_option(
    "vectors",
    parse_vectors,
    {},
    "NAME=FILE.npy",
    "Search by a vector, on a channel of your own.",
    OptionKind.NAMED_ARRAYS,
)
COLOR: SearchOption[QueryColors | None] = declare_option(
    "color",
    parse_colors,
    None,
    "COLORS",
    "Search by colours, with optional percentages: '#c00:60,white:20'.",
    OptionKind.COMMA_SEPARATED,
)
SKETCH: SearchOption[Any] = declare_option(
    "sketch",
    _pass_through,
    None,
    "IMAGE",
    "Search by the positions of this image's colours. Transparent pixels are ignored.",
    OptionKind.RAW_IMAGE,
)
CROP: SearchOption[Crop | None] = declare_option(
    "crop", parse_crop, None, "X,Y,W,H", "Use only this part of the first image, in pixels.", is_common=True
)
ANY_ORIENTATION = _declare_flag("any_orientation", "Also match rotated and flipped images, and report the transform.")
CLUSTERS = declare_option("clusters", _pass_through, None, "N", "The clusters method's number of clusters, 1 to 8.")
MIN_SCORE = declare_option(
    "min_score",
    lambda score: parse_number(score, "the minimum score", -1, 1),
    -math.inf,
    "S",
    "Omit results below this score.",
    is_common=True,
)
WHERE = declare_option(
    "where",
    parse_where,
    None,
    "SQL",
    "A condition on cbir_images and the metadata, applied before the top k.",
    OptionKind.CONDITION,
    is_common=True,
)
PARAMS: SearchOption[SqlParams] = declare_option(
    "params",
    parse_params,
    {},
    "NAME VALUE",
    "Bind :NAME, as text. Write CAST(:NAME AS REAL) to compare it with a score.",
    OptionKind.PARAMS,
    is_common=True,
)
MATCH: SearchOption[str | None] = declare_option(
    "match",
    parse_match,
    None,
    "WORDS",
    "Use only images with all these words in their path, title, caption, keywords, people or place.",
    OptionKind.COMMA_SEPARATED,
    is_common=True,
)
NEAR: SearchOption[GeoCircle | None] = declare_option(
    "near", parse_near, None, "LAT,LON,KM", "Use only photos taken within KM kilometres of a point.", is_common=True
)
GROUP_BY = declare_option(
    "group_by",
    lambda expression: parse_expression(expression, "group_by"),
    None,
    "SQL",
    "Give only the best match for each value of this expression. By default, for each video.",
    OptionKind.EXPRESSION,
    is_common=True,
)
OFFSET = declare_option(
    "offset", lambda n: parse_integer(n, "the offset", 0), 0, "N", "Skip the first N results.", is_common=True
)
EXPLAIN = _declare_flag("explain", "Show each channel's score and weight.")
