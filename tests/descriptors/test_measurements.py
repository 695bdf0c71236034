"""The kernels of the built-in channels, compared with NumPy, scikit-image and hand-computed values."""

import json
from importlib import resources

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy import float32

from sqlcbir.descriptors.channels import color, structure, texture
from sqlcbir.descriptors.channels.blocks import ChannelInputs
from sqlcbir.descriptors.channels.standardize import NORM_OFFSET, Standardizer
from sqlcbir.descriptors.channels.structure_tensor import FINE_SIDE, compute_gradient_features
from sqlcbir.descriptors.ops.binning import accumulate_3d, approximate_angle, locate_circular_bins, locate_linear_bins
from sqlcbir.descriptors.ops.pooling import compute_cell_weights, pool_2x2

local_binary_pattern = pytest.importorskip("skimage.feature").local_binary_pattern


def compute_gradients(gray):
    return compute_gradient_features(np.dstack([gray] * 3).astype(np.uint8))


def make_inputs(**fields):
    return ChannelInputs(**dict.fromkeys(ChannelInputs._fields) | fields)


def make_sine_grating(degrees):
    y, x = np.indices((FINE_SIDE, FINE_SIDE))
    return 128 + 100 * np.sin((x * np.cos(np.radians(degrees)) + y * np.sin(np.radians(degrees))) / 2)


@given(st.floats(0, 1), st.floats(0.001, 1000))
def test_approximate_angle_error_is_below_a_third_of_a_degree(revolutions, length):
    actual = approximate_angle(
        float32(length * np.cos(2 * np.pi * revolutions)), float32(length * np.sin(2 * np.pi * revolutions))
    )
    assert abs((actual - revolutions + 0.5) % 1 - 0.5) < 0.3 / 360


def test_soft_binning_interpolates_between_adjacent_bins():
    histogram = np.zeros((3, 2, 4), float32)
    accumulate_3d(
        histogram,
        locate_linear_bins(12.5, 0.0, 20.0, 3),
        locate_linear_bins(99.0, 0.0, 1.0, 2),
        locate_circular_bins(float32(7 / 8), 4),
        float32(8),
    )
    expected = np.zeros((3, 2, 4))
    expected[1, 1], expected[2, 1] = (3, 0, 0, 3), (1, 0, 0, 1)
    assert histogram == pytest.approx(expected)


def test_pooling_and_cell_weights_compute_means():
    planes = np.random.default_rng(0).random((3, 8, 8), float32)
    assert pool_2x2(planes) == pytest.approx(planes.reshape(3, 4, 2, 4, 2).mean(axis=(2, 4)), abs=1e-6)
    assert compute_cell_weights(4, 2) * 8 == pytest.approx(np.array([[4, 3, 1, 0], [0, 1, 3, 4]]))


@pytest.mark.parametrize("degrees", [0, 22.5, 45, 90, 135])
def test_grating_has_high_coherence_and_expected_direction(degrees):
    gradients = compute_gradients(make_sine_grating(degrees))
    assert np.median(gradients.coherence) > 0.95
    lines, *_ = texture.measure_blocks(make_inputs(gradients=gradients))
    assert lines.argmax() == degrees / 180 * len(lines)


def test_noise_has_high_gradient_magnitude_and_low_coherence():
    gradients = compute_gradients(np.random.default_rng(0).integers(0, 256, (FINE_SIDE, FINE_SIDE)))
    assert np.median(gradients.coherence) < 0.35
    assert np.median(gradients.gradient_magnitude) > 5


def test_ternary_patterns_match_scikit_image():
    # scikit-image interpolates diagonal neighbors, which changes no sign on a smooth slope or at an impulse.
    y, x = np.indices((FINE_SIDE, FINE_SIDE))
    gray = np.where((x % 8 == 4) & (y % 8 == 4), 0, 100 + 30 * (x % 8 == 0))
    _, _, (brighter, _), _ = texture.measure_blocks(make_inputs(gradients=compute_gradients(gray)))
    # scikit-image tests neighbor >= center, so on the inverted image its bits are the complement of "brighter".
    pattern_classes = local_binary_pattern((255 - gray).astype(np.uint8), 8, 1, "uniform")[1:-1, 1:-1].astype(int)
    expected = (
        np.bincount(np.where(pattern_classes == 9, 9, 8 - pattern_classes).ravel(), minlength=10) / pattern_classes.size
    )
    assert brighter ** (1 / 0.4) == pytest.approx(expected, abs=1e-4)


def test_outline_distinguishes_concentric_from_radial_edges():
    y, x = np.indices((FINE_SIDE, FINE_SIDE)) - (FINE_SIDE - 1) / 2
    for phase, expected_bin in ((np.hypot(x, y) / 2, 0), (12 * np.arctan2(y, x), 2)):
        _, outline, _, _ = structure.measure_blocks(
            make_inputs(gradients=compute_gradients(128 + 100 * np.sin(phase)), region_fractions=np.ones(1))
        )
        assert (outline.argmax(axis=1) == expected_bin).all()


def test_region_sizes_are_cumulative_area_fractions():
    *_, sizes = structure.measure_blocks(
        make_inputs(
            gradients=compute_gradients(make_sine_grating(0)), region_fractions=np.array([0.5, 0.25, 0.125, 0.125])
        )
    )
    assert sizes == pytest.approx([0] * 8 + [0.25, 0.5, 1, 1], abs=1e-6)


def test_gray_fills_only_the_gray_bins():
    luv = np.zeros((3, color.LUV_SIDE, color.LUV_SIDE), float32)
    luv[0, : color.LUV_SIDE // 4] = 100
    colors, _, contrasts, mean = color.measure_blocks(make_inputs(luv=luv, half_luv=pool_2x2(luv)))
    assert colors[:4] ** (1 / 0.45) == pytest.approx([0.75, 0, 0, 0.25], abs=1e-4)
    assert not colors[4:].any()
    assert not contrasts.any()
    assert mean == pytest.approx([25] * 8)


def test_quantized_bytes_match_formula_and_saturate():
    block = texture.BLOCKS[0]
    constants = json.loads(resources.files("sqlcbir.descriptors.channels").joinpath("calibration.json").read_text())[
        block.name
    ]
    measurements = np.random.default_rng(0).random(block.shape, float32)
    y = (measurements - constants["mean"]) @ np.array(constants["matrix"])
    for distance in (400, 40_000):
        expected = 128 + distance / constants["spread"] * y / (np.abs(y).sum() + NORM_OFFSET) ** block.norm_exponent
        actual = Standardizer([(block, distance)]).quantize(measurements)
        assert actual == pytest.approx(expected.clip(0, 255), abs=0.51)
