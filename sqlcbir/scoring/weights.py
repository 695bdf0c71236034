"""Parser for channel weights: the scalar w of Chen et al., or a weight per named channel."""

import json
import re
import reprlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from sqlcbir.descriptors.channels.registry import (
    CHANNEL_NAMES,
    CHANNELS,
    DEFAULT_W,
    NAME_PATTERN,
    normalize_channel_name,
)
from sqlcbir.errors import OptionError
from sqlcbir.scoring.channel_validation import make_unknown_channel_error
from sqlcbir.validation import parse_number

type WeightsLike = float | str | Mapping[str, float] | None


class ChannelWeights(NamedTuple):
    """The weight of each channel. The weights sum to 1."""

    built_in: tuple[float, ...]  # In the order of `CHANNELS`.
    optional: tuple[tuple[str, float], ...] = ()  # (name, weight) of each specified channel, sorted by name.

    def to_dict(self) -> dict[str, float]:
        """Return a mapping of channel names to weights."""
        return dict([*zip(CHANNEL_NAMES, self.built_in, strict=True), *self.optional])


def make_single_channel_weights(name: str) -> ChannelWeights:
    """Return weights of 1 for channel `name` and 0 for all others."""
    return normalize_weights({name: 1})


def normalize_weights(raw_weights: Mapping[str, float]) -> ChannelWeights:
    """Scale `raw_weights`, a mapping of channel names to weights, to sum to 1. At least one must be positive."""
    names, max_weight = [*CHANNEL_NAMES, *sorted(raw_weights.keys() - CHANNEL_NAMES)], max(raw_weights.values())
    # Divide by the maximum first, so that the sum cannot overflow.
    relative = [raw_weights.get(name, 0) / max_weight for name in names]
    normalized = [weight / sum(relative) for weight in relative]
    return ChannelWeights(
        tuple(normalized[: len(CHANNELS)]), tuple(zip(names, normalized, strict=True))[len(CHANNELS) :]
    )


def parse_weights(value: WeightsLike) -> ChannelWeights:
    """Parse `value`: a number in [0, 1], text such as "color=3,texture=1", JSON, a mapping, or None for the default.

    This does not check that the named optional channels exist.
    """
    if isinstance(value, Mapping):
        return _parse_named_weights(value.items())
    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            return _parse_named_weights(json.loads(value, object_pairs_hook=list))
        except json.JSONDecodeError, RecursionError:
            raise _make_syntax_error(value) from None
    if isinstance(value, str) and re.search(r"[^\W\d_]{2}|=|^\s*[^\W\d]", value):
        # A name without a value, such as "texture", has weight 1.
        entries = re.split(r"[,;]|(?<=\w)\s+(?=[^\W\d])", value)
        parts = [re.split("[=:]", entry, maxsplit=1) for entry in entries if entry.strip()]
        return _parse_named_weights((part[0], part[1] if len(part) == 2 else 1) for part in parts)
    try:
        w = DEFAULT_W if value is None else parse_number(value, "w", 0, 1)
    except OptionError:
        raise _make_syntax_error(value) from None
    return ChannelWeights(
        tuple(channel.weight_fraction * (w if channel.is_color_sensitive else 1 - w) for channel in CHANNELS)
    )


def _parse_named_weights(pairs: Iterable[tuple[object, object]]) -> ChannelWeights:
    """Validate and normalize the (channel name, weight) `pairs`."""
    raw_weights: dict[str, float] = {}
    for raw_name, weight in pairs:
        name = normalize_channel_name(raw_name)
        if not re.fullmatch(NAME_PATTERN, name):
            raise make_unknown_channel_error(name)
        if name in raw_weights:
            raise OptionError(f"The weights name {name} twice. Give each channel one weight.")
        raw_weights[name] = parse_number(weight, f"the weight of {name}", 0)
    if not any(raw_weights.values()):
        raise OptionError("The weights are all 0. Give at least one channel a weight above 0.")
    return normalize_weights(raw_weights)


def _make_syntax_error(value: object) -> OptionError:
    return OptionError(
        "Expected weights as a number from 0 (structure) to 1 (colour), or named as in color=3,texture=1, "
        f"got {reprlib.repr(value)}."
    )
