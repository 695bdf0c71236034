"""Tests of the sharpness, brightness and contrast measures."""

import numpy as np
import pytest
from PIL import Image

from sqlcbir.descriptors.quality import measure_quality, measure_sharpness


def test_brightness_and_contrast_of_two_gray_levels():
    luma = np.full((100, 100), 51, np.uint8)
    luma[:25] = 255
    quality = measure_quality(Image.fromarray(luma), is_downscaled=True)
    assert (quality.brightness, quality.contrast) == (0.4, 0.8)


def test_flat_image_has_no_sharpness_or_contrast():
    assert measure_quality(Image.new("RGB", (90, 60), "white"), is_downscaled=True) == (0, 1, 0)


def test_sharpness_of_white_noise_is_about_1():
    noise = np.random.default_rng(0).integers(0, 256, (150, 200), np.uint8)
    assert measure_sharpness(noise) == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize("size", [(1, 1), (7, 7), (13, 14), (384, 1), (384, 7), (8, 384), (384, 20)])
@pytest.mark.parametrize("is_downscaled", [False, True])
def test_any_size_has_finite_measures(size, is_downscaled):
    noise = np.random.default_rng(0).integers(0, 256, size, np.uint8)
    assert all(0 <= value < 10 for value in measure_quality(Image.fromarray(noise), is_downscaled))
