"""Reads the name and width of each custom channel (user-supplied vectors) from `cbir_meta`."""

import re

from sqlcbir.descriptors.channels.registry import NAME_PATTERN, CustomChannel
from sqlcbir.descriptors.serialization.quantization import MAX_DIMENSION, make_custom_channel
from sqlcbir.store.database import Database
from sqlcbir.store.queries import load_query


def make_channel_meta_key(channel_name: str) -> str:
    """Return the key in `cbir_meta` that stores the width of the channel `channel_name`."""
    return f"vectors:{channel_name}"


def read_custom_channels(database: Database) -> dict[str, CustomChannel]:
    """Map each custom channel's name to the channel. The database is untrusted, so invalid entries are skipped."""
    rows = database.fetch_rows(load_query("channels", "select_custom_channels"), (MAX_DIMENSION,))
    return {name: make_custom_channel(name, width) for name, width in rows if re.fullmatch(NAME_PATTERN, name)}
