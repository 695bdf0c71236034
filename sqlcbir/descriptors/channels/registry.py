"""Channel types, and the registry of the four built-in channels.

A channel is a fixed-size byte vector. The distance of two images on it is R = min(1, metric(bytes) / scale), and their
similarity is S = 1 − Σ weight · R. This module does not import NumPy, so that `--help` stays fast.
"""

from dataclasses import dataclass
from enum import IntEnum


class DistanceMetric(IntEnum):
    """The number type of a channel's bytes, and the metric that compares them."""

    L1_UINT8 = 0
    SQUARED_L2_INT16 = 1  # Sum of squared differences of 16-bit integers.
    SQUARED_L2_UINT4 = 2  # Sum of squared differences of 4-bit integers, two per byte.


@dataclass(frozen=True)
class Channel:
    """A feature vector that contributes one weighted term to the similarity."""

    name: str
    size: int
    """The size in bytes. It is a multiple of 16, the width of a vector register."""
    scale: int
    """The distance at which the channel's score reaches 0."""
    metric: DistanceMetric = DistanceMetric.L1_UINT8
    display_color: str = "#5b6b7f"
    """The CSS color of the channel's score bars and slider in Datasette."""


@dataclass(frozen=True, kw_only=True)
class BuiltInChannel(Channel):
    """A channel that every image has. The module with the channel's name in this package measures it."""

    is_color_sensitive: bool
    """A scalar weight `w` is divided among the color-sensitive channels, and 1 − `w` among the others."""
    weight_fraction: float
    """This channel's fraction of that `w` or 1 − `w`."""
    group_count: int
    """The number of byte sums that `scoring/lower_bounds.py` stores for pruning. It is a multiple of four."""


@dataclass(frozen=True, kw_only=True)
class CustomChannel(Channel):
    """A channel of user-supplied vectors. It has no encoder, so a query must supply a vector or be a stored image."""

    dimension: int
    tag: bytes


CHANNELS = (
    BuiltInChannel(
        "color", 176, 3600, display_color="#e0683c", is_color_sensitive=True, weight_fraction=0.88, group_count=40
    ),
    BuiltInChannel(
        "structure", 80, 3600, display_color="#3d7fc4", is_color_sensitive=False, weight_fraction=0.51, group_count=40
    ),
    BuiltInChannel(
        "texture", 80, 3600, display_color="#2f9e8a", is_color_sensitive=False, weight_fraction=0.49, group_count=36
    ),
    BuiltInChannel(
        "layout", 48, 1800, display_color="#dba314", is_color_sensitive=True, weight_fraction=0.12, group_count=12
    ),
)
CHANNEL_NAMES = tuple(channel.name for channel in CHANNELS)
CHANNEL_SIZES = tuple(channel.size for channel in CHANNELS)

DEFAULT_W = 0.45

# The mean R between unrelated photos, on every channel. It leaves range for far more dissimilar images.
MEAN_UNRELATED_DISTANCE = 0.38

# The maximum length and the syntax of an optional channel's name, in a features blob and in weights.
NAME_SIZE = 24
NAME_PATTERN = rf"[a-z][a-z0-9_]{{0,{NAME_SIZE - 1}}}"


def normalize_channel_name(raw_name: object) -> str:
    """Return `raw_name` stripped and in lower case, with "colour" mapped to "color"."""
    name = str(raw_name).strip().lower()
    return "color" if name == "colour" else name
