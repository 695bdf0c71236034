"""Decides in which color space two images are compared.

An export either converts the sample values to its own color space, or keeps them and drops the profile.
"""

from dataclasses import replace

import numpy as np
from PIL import Image

from sqlcbir.descriptors.orientation import orient_image
from sqlcbir.imaging.color.cicp import ADOBE_RGB, DISPLAY_P3
from sqlcbir.imaging.color.icc import convert_to_srgb
from sqlcbir.imaging.full_resolution import HighResImage

_SAMPLE_SIZE = 24, 24
_CAMERA_PROFILES = {"nclx_profile": DISPLAY_P3}, {"nclx_profile": ADOBE_RGB}
# The fraction of the squared error that may remain after the correct profile is applied.
_MAX_REMAINING_ERROR = 0.75


def is_color_converted(first: HighResImage, second: HighResImage, orientation: int) -> bool:
    """Return True if the files are closer in sRGB than in their sample values.

    `orientation` maps the stored pixels of `first` to those of `second`.
    """
    if "LAB" in (first.pixels.mode, second.pixels.mode):
        return True
    if first.color_space.is_equivalent(second.color_space):
        return False
    srgb_error = _measure_error(first.resize_to_srgb(_SAMPLE_SIZE), second.resize_to_srgb(_SAMPLE_SIZE), orientation)
    return srgb_error < _measure_error(
        first.resize_samples(_SAMPLE_SIZE), second.resize_samples(_SAMPLE_SIZE), orientation
    )


def restore_dropped_profile(
    first: HighResImage, second: HighResImage, orientation: int
) -> tuple[HighResImage, HighResImage] | None:
    """Return both previews, one with the camera profile that explains their difference, or None if no profile does.

    A stored thumbnail is in sRGB and does not record the profile of its file, so each profile is tried on each side.
    """
    first_sample, second_sample = first.resize_to_srgb(_SAMPLE_SIZE), second.resize_to_srgb(_SAMPLE_SIZE)
    min_error, restored = _MAX_REMAINING_ERROR * _measure_error(first_sample, second_sample, orientation), None
    for info in _CAMERA_PROFILES:
        if (
            first.color_space.is_srgb
            and (error := _measure_error(convert_to_srgb(first_sample, info), second_sample, orientation)) < min_error
        ):
            min_error, restored = error, (replace(first, info=info), second)
        if (
            second.color_space.is_srgb
            and (error := _measure_error(first_sample, convert_to_srgb(second_sample, info), orientation)) < min_error
        ):
            min_error, restored = error, (first, replace(second, info=info))
    return restored


def _measure_error(first: Image.Image, second: Image.Image, orientation: int) -> float:
    """Return the mean squared error between `second` and `first` in `orientation`."""
    difference = np.asarray(orient_image(first, orientation), np.float32) - np.asarray(second, np.float32)
    return float(np.square(difference).mean())
