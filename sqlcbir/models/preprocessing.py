"""Converts a decoded preview to a model's input. Worker processes import this, so it imports no model library."""

from collections.abc import Callable
from typing import NamedTuple

from PIL import Image

type Preprocessor = Callable[[Image.Image], Image.Image]

# The `preview_side` of the decode for a model. The centre square of a 21:9 photo is then not upscaled.
MODEL_PREVIEW_SIDE = 384


class RemoteEmbedding(NamedTuple):
    """The blob section that an executor's worker computed from a model input, and a description of its device."""

    section: bytes
    device: str


type ModelInput = Image.Image | RemoteEmbedding


def crop_center_square(preview: Image.Image, side: int) -> Image.Image:
    """Return the largest centre square of `preview`, resized to `side` × `side` pixels."""
    crop_side = min(preview.size)
    left, top = (preview.width - crop_side) / 2, (preview.height - crop_side) / 2
    return preview.resize((side, side), Image.Resampling.LANCZOS, (left, top, left + crop_side, top + crop_side))
