import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sqlcbir.descriptors.ops.resample import downscale_to_side, resample_area

side_lengths = st.integers(1, 20)


@given(side_lengths, side_lengths, side_lengths, side_lengths)
def test_resampled_pixel_equals_area_mean(height, width, rows, columns):
    pixels = np.random.default_rng(height).integers(0, 256, (height, width, 3), np.uint8)
    upsampled = pixels.repeat(rows, axis=0).repeat(columns, axis=1)
    means = upsampled.reshape(rows, height, columns, width, 3).mean(axis=(1, 3))
    assert np.abs(resample_area(pixels, rows, columns) - means).max() <= 0.5 + 1e-9


@pytest.mark.parametrize(("size", "expected_size"), [((128, 192), (32, 48)), ((192, 1), (48, 1)), ((7, 9), (7, 9))])
def test_downscale_limits_longer_side_without_upscaling(size, expected_size):
    assert downscale_to_side(np.zeros((*size, 3), np.uint8), 48).shape == (*expected_size, 3)
