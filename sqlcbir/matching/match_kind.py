"""The four match kinds and their score ranges."""

import reprlib
from typing import Literal, get_args

from sqlcbir.errors import OptionError

MatchKind = Literal["identical", "copy", "edit", "shot"]
MATCH_KINDS: tuple[MatchKind, ...] = get_args(MatchKind)  # From the strictest to the loosest.

_SCORE_RANGES: dict[MatchKind, tuple[float, float]] = {"copy": (0.9, 1), "edit": (0.5, 0.9), "shot": (0, 0.5)}


def parse_match_kind(value: object) -> MatchKind:
    """Return `value` as a match kind, or raise `OptionError`."""
    for kind in MATCH_KINDS:
        if kind == value:
            return kind
    raise OptionError(f"Expected one of {', '.join(MATCH_KINDS)} for the kind, got {reprlib.repr(value)}.")


def is_kind_included(kind: MatchKind, loosest_kind: MatchKind) -> bool:
    """Return True if `kind` is at least as strict as `loosest_kind`."""
    return MATCH_KINDS.index(kind) <= MATCH_KINDS.index(loosest_kind)


def compute_match_score(kind: MatchKind, similarity: float) -> float:
    """Map `similarity`, clipped to [0, 1], to the score range of `kind`. A stricter kind has a higher range."""
    min_score, max_score = _SCORE_RANGES[kind]
    return round(min_score + (max_score - min_score) * min(1.0, max(0.0, similarity)), 4)
