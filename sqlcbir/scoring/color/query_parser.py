"""Parser for the colors of a color search, such as "#c00:60,white:20"."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from functools import lru_cache
from numbers import Integral
from typing import NamedTuple, TypeGuard

from sqlcbir.errors import OptionError

MAX_COLORS = 64
_SYNTAX_HINT = "Give CSS names or hex codes, each with an optional percentage, as in '#c00:60,white:20'."
_EXTRA_COLOR_NAMES = {"sand": "#d9bc8c", "charcoal": "#55585c"}  # The search page's swatches that CSS lacks.
# In two words, this is the page's swatch. CSS's "darkgray" is lighter than its "gray".
_DARK_GRAY_PATTERN = re.compile(r"\bdark[\s_-]+gr[ae]y\b")
# Each modifier mixes a color with 0 (black) or 255 (white), in this proportion. A CSS name has priority.
_MODIFIERS = {"light": (255, 0.5), "pale": (255, 0.7), "dark": (0, 0.45), "deep": (0, 0.25)}
_CONJUNCTION_PATTERN = re.compile(r"(?<![^\s,])(?:and|with)(?![^\s,])|[&+;]", re.IGNORECASE)
_AMBIGUOUS_WORD_PATTERN = re.compile(r"\b(?:or|not?|without)\b", re.IGNORECASE)
_MAX_WORDS_PER_NAME = 4  # As in "light golden rod yellow".
# A color, which may contain commas inside parentheses, then an optional percentage after ":", "=" or a space.
_ENTRY_PATTERN = re.compile(r"([^\s,:=(]+(?:\([^()]*\))?)(?:\s*[:=]\s*([^\s,]*)|\s+([\d.]+%?)(?![^\s,]))?(?:\s+%)?")
_MULTIWORD_PATTERN = re.compile(r"(?<![\w#])[a-z]+(?:(?:\s+|[-_])[a-z]+\b)+", re.IGNORECASE)
# Three or more bare numbers, such as 255,165,100 or (255 165 100), that do not start at a percentage or a hex code.
_RGB_COMPONENT = r"(?:0|[1-9]\d{0,2})(?![\w.%])"
_BARE_RGB_PATTERN = re.compile(
    r"(?<![\w#:=.(])(?<![\w):=] )"
    rf"\(?({_RGB_COMPONENT}(?:(?:\s*,\s*{_RGB_COMPONENT}){{2,}}|(?: +{_RGB_COMPONENT}){{2,}}))\)?(?![^()]*\))"
)


class QueryColor(NamedTuple):
    """A requested color, with the fraction of the image that it should cover."""

    rgb: tuple[int, int, int]
    name: str | None  # The name, if specified: "red" matches more shades than "#f00".
    fraction: float | None  # In [0, 1]. With None, a larger area scores higher.

    @property
    def hex(self) -> str:
        return f"#{bytes(self.rgb).hex()}"


QueryColors = tuple[QueryColor, ...]


def parse_colors(value: str | Mapping[str, object] | Sequence[object]) -> QueryColors:
    """Parse `value`: text, JSON, a mapping of colors to percentages, or a list of colors and (color, percentage).

    The fractions of a repeated color are added. Fractions whose sum exceeds 1 are normalized to sum to 1.
    """
    if isinstance(value, str):
        return _parse_text(value)
    if isinstance(value, Mapping):
        return _merge_colors(_parse_color(*item) for item in value.items())
    if isinstance(value, list | tuple):
        items = [value] if _is_rgb_triple(value) else value
        return _merge_colors(color for item in items for color in _parse_item(item))
    raise OptionError(f"Colours must be text, not {type(value).__name__}. {_SYNTAX_HINT}")


@lru_cache(maxsize=64)
def _parse_text(text: str) -> QueryColors:
    if text.lstrip().startswith(("{", "[")):
        try:
            return parse_colors(json.loads(text))
        except json.JSONDecodeError, RecursionError:
            raise OptionError(f"The colours {text[:80]!r} are not valid JSON. {_SYNTAX_HINT}") from None
    return _merge_colors(_parse_entries(text))


def _parse_entries(text: str) -> list[QueryColor]:
    """Parse `text` as colors with optional percentages, separated by commas, spaces or conjunctions."""
    if match := _AMBIGUOUS_WORD_PATTERN.search(text):
        raise OptionError(
            f"Cannot read {match[0]!r} in the colours {text[:80]!r}: a search looks for every colour that it names. "
            "To exclude a colour, give it a share of 0, as in 'green,red:0'."
        )
    text = _MULTIWORD_PATTERN.sub(_join_color_names, _CONJUNCTION_PATTERN.sub(",", text))
    text = _BARE_RGB_PATTERN.sub(_normalize_bare_rgb, text)
    if _ENTRY_PATTERN.sub("", text).replace(",", "").strip():
        raise OptionError(f"Cannot read the colours {text[:80]!r}. {_SYNTAX_HINT}")
    return [
        _parse_color(entry[1], entry[3] if entry[2] is None else entry[2]) for entry in _ENTRY_PATTERN.finditer(text)
    ]


def _normalize_bare_rgb(match: re.Match[str]) -> str:
    """Rewrite the bare numbers of `match` as rgb(...), unless they are short hex codes, as in 333,666,999."""
    components = re.findall(r"\d+", match[1])
    in_range_count = sum(int(component) <= 255 for component in components)
    if in_range_count < 2:
        return match[0]
    if in_range_count != 3 or len(components) != 3:
        raise OptionError(
            f"Cannot tell which colours {match[1]!r} means. Write levels from 0 to 255 as in rgb(255,165,100), "
            "and hex codes with their #."
        )
    return f"rgb({','.join(components)})"


def _is_rgb_triple(value: object) -> TypeGuard[Sequence[Integral]]:
    return (
        isinstance(value, list | tuple)
        and len(value) == 3
        and all(isinstance(component, Integral) for component in value)
    )


def _join_color_names(match: re.Match[str]) -> str:
    """Join the words of each longest color name in `match`: "light blue red" becomes "lightblue red"."""
    tokens, names, start = re.split(r"([\s_-]+)", _DARK_GRAY_PATTERN.sub("charcoal", match[0].lower())), [], 0
    words, separators = tokens[::2], [*tokens[1::2], ""]
    while start < len(words):
        stops = range(min(len(words), start + _MAX_WORDS_PER_NAME), start, -1)
        stop = next((stop for stop in stops if _parse_rgb("".join(words[start:stop]))), start + 1)
        names.append("".join(words[start:stop]))
        if separators[stop - 1] == "-" and _parse_rgb(names[-1]) and _parse_rgb(words[stop]):
            raise OptionError(
                f"Cannot tell whether '{names[-1]}-{words[stop]}' is one colour or several. "
                "Separate colours with commas, or give a shade between them as a hex code."
            )
        start = stop
    return " ".join(names)


def _parse_rgb(color_text: str) -> tuple[int, int, int] | None:
    """Return the RGB components of the lower-case `color_text`, or None if it is invalid.

    It is a CSS color or one of `_EXTRA_COLOR_NAMES`. A name may start with one of `_MODIFIERS`.
    """
    from PIL import ImageColor  # Deferred: `search --help` imports this module and starts faster without Pillow.

    modifier = next((modifier for modifier in _MODIFIERS if color_text.startswith(modifier)), "")
    candidates = [(color_text, 0, 0.0)]
    if modifier and color_text.isalpha():
        candidates.append((color_text.removeprefix(modifier), *_MODIFIERS[modifier]))
    for name, level, proportion in candidates:
        with suppress(ValueError):
            components = ImageColor.getrgb(_EXTRA_COLOR_NAMES.get(name, name))[:3]
            red, green, blue = (round(min(255, value) * (1 - proportion) + level * proportion) for value in components)
            return red, green, blue
    return None


def _make_unknown_color_error(text: str) -> OptionError:
    """Return the error for the invalid color `text`, with the nearest name if `text` looks like a misspelling."""
    from PIL import ImageColor

    if text.lower() in _MODIFIERS:
        return OptionError(f"Expected a colour's name after {text!r}, as in '{text.lower()} blue'.")
    names = get_close_matches(text[:80].lower(), [*ImageColor.colormap, *_EXTRA_COLOR_NAMES], 1, 0.8)
    suggestion = f" Did you mean {names[0]!r}?" if names else ""
    return OptionError(f"Unknown colour {text[:80]!r}.{suggestion} {_SYNTAX_HINT}")


def _parse_item(item: object) -> list[QueryColor]:
    if isinstance(item, QueryColor):
        return [item]
    if isinstance(item, str):
        return _parse_entries(item)
    if _is_rgb_triple(item):
        return [_parse_color(item, None)]
    if isinstance(item, list | tuple) and len(item) == 2:
        return [_parse_color(*item)]
    raise OptionError(f"Cannot read {item!r} as a colour. {_SYNTAX_HINT}")


def _parse_color(text: object, percentage: object) -> QueryColor:
    text = ",".join(map(str, text)) if _is_rgb_triple(text) else text
    color_text = _MULTIWORD_PATTERN.sub(_join_color_names, str(text).strip().lower())
    color_text = _BARE_RGB_PATTERN.sub(_normalize_bare_rgb, color_text)
    # The "#" is optional, because it starts a comment in a shell and a fragment in a URL.
    if re.fullmatch(r"[0-9a-f]{3}|[0-9a-f]{6}", color_text):
        color_text = "#" + color_text
    if not (rgb := _parse_rgb(color_text)):
        raise _make_unknown_color_error(str(text))
    name = color_text.replace("grey", "gray") if color_text.isalpha() else None
    return QueryColor(rgb, name, _parse_fraction(color_text, percentage))


def _parse_fraction(color: str, percentage: object) -> float | None:
    """Convert the `percentage` of `color` to a fraction in [0, 1]. None stays None."""
    if percentage is None:
        return None
    try:
        number = float(str(percentage).strip().removesuffix("%"))
    except ValueError:
        number = math.nan
    if not 0 <= number <= 100:
        raise OptionError(f"The share of {color} must be a percentage from 0 to 100, not {percentage!r}.")
    return number / 100


def _merge_colors(colors: Iterable[QueryColor]) -> QueryColors:
    """Merge repeated `colors`, and normalize the fractions if their sum exceeds 1."""
    fractions: dict[QueryColor, float | None] = {}
    for color in colors:
        key = QueryColor(color.rgb, color.name, None)
        previous_fraction = fractions.get(key)
        fractions[key] = color.fraction if previous_fraction is None else previous_fraction + (color.fraction or 0)
    if not 1 <= len(fractions) <= MAX_COLORS:
        raise OptionError(f"Expected 1 to {MAX_COLORS} colours, got {len(fractions)}. {_SYNTAX_HINT}")
    total = sum(fraction or 0 for fraction in fractions.values())
    scale = total if total > 1 + 1e-9 else 1
    return tuple(
        QueryColor(color.rgb, color.name, fraction and fraction / scale) for color, fraction in fractions.items()
    )
