"""Identifies an image's color space and converts it to sRGB."""

import functools
import io
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from sqlcbir.arrays import Int16Array
from sqlcbir.imaging.color.cicp import convert_cicp_to_srgb, is_srgb_code

# Profiles whose renderings differ by at most this many 8-bit levels are equivalent, as the many sRGB variants are.
_MAX_EQUIVALENT_DIFFERENCE = 2


class ColorSpace(NamedTuple):
    """The interpretation of an image's sample values."""

    definition: object  # The mode with its ICC profile or H.273 codes. None for sRGB.
    rendering: Int16Array | None = None  # A grid of sample values in sRGB, if `definition` can be applied.

    @property
    def is_srgb(self) -> bool:
        return self.definition is None

    def is_equivalent(self, other: ColorSpace) -> bool:
        """Return True if `other` renders equally. Vendors' profiles for one color space differ in their bytes."""
        if self.rendering is None or other.rendering is None or self.rendering.shape != other.rendering.shape:
            return self.definition == other.definition
        return bool(np.abs(self.rendering - other.rendering).max() <= _MAX_EQUIVALENT_DIFFERENCE)


def identify_color_space(mode: str, info: Mapping[Any, Any]) -> ColorSpace:
    """Return the color space of an image with Pillow's `mode` and `info`.

    A profile or code that cannot be applied does not count as sRGB.
    """
    profile, codes = info.get("icc_profile"), info.get("nclx_profile")
    if profile and isinstance(profile, bytes):
        definition: object = profile
        # Editors leave an RGB profile on an image that they convert to grayscale.
        is_srgb = not _get_effective_transform(profile, mode) and any(
            _build_transform(profile, candidate_mode) for candidate_mode in (mode, "RGB")
        )
        is_srgb = is_srgb and not _get_effective_transform(profile, "RGB")
    else:
        definition = codes and (codes["color_primaries"], codes["transfer_characteristics"])
        is_srgb = not codes or is_srgb_code(codes["color_primaries"], codes["transfer_characteristics"])
    if is_srgb and mode in ("L", "RGB"):
        return ColorSpace(None)
    probe = _make_probe(mode)
    rendering = np.asarray(convert_to_srgb(probe, info), np.int16)
    is_applied = not np.array_equal(rendering, np.asarray(probe.convert("RGB")))
    return ColorSpace((mode, definition), rendering if is_applied else None)


def convert_to_srgb(image: Image.Image, info: Mapping[Any, Any]) -> Image.Image:
    """Convert an L, RGB, CMYK or LAB `image` to sRGB. Without a usable profile in `info`, sRGB is assumed."""
    profile = info.get("icc_profile")
    if profile and isinstance(profile, bytes) and image.mode != "LAB":
        if transform := _get_effective_transform(profile, image.mode):
            return transform(image)
    elif codes := info.get("nclx_profile"):
        return convert_cicp_to_srgb(
            image.convert("RGB"),
            codes["color_primaries"],
            codes["transfer_characteristics"],
            bool(codes.get("is_narrow_range")),
        )
    return image if image.mode == "RGB" else image.convert("RGB")


@functools.lru_cache(maxsize=16)
def _get_effective_transform(profile: bytes, mode: str) -> Callable[[Image.Image], Image.Image] | None:
    """Return the transform to sRGB, or None if `profile` is invalid, is not for `mode`, or has no effect."""
    transform = _build_transform(profile, mode)
    if transform is None:
        return None
    probe = _make_probe(mode)
    change = np.asarray(transform(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > _MAX_EQUIVALENT_DIFFERENCE else None


@functools.lru_cache(maxsize=16)
def _build_transform(profile: bytes, mode: str) -> Callable[[Image.Image], Image.Image] | None:
    from PIL import ImageCms

    try:
        return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB").apply
    except ImageCms.PyCMSError:
        return None


def _make_probe(mode: str) -> Image.Image:
    """Return a one-row image with every combination of six levels in each band of `mode`."""
    bands = Image.getmodebands(mode)
    grid = np.indices((6,) * bands, np.uint8).reshape(bands, -1).T * np.uint8(51)
    return Image.frombytes(mode, (len(grid), 1), grid.tobytes())
