import numpy as np
import pytest

from sqlcbir.descriptors.orientation import apply_orientation
from sqlcbir.descriptors.segmentation import KERNELS, find_regions
from sqlcbir.errors import OptionError
from tests.support.synthetic_images import make_shapes_image

rgb2luv = pytest.importorskip("skimage.color").rgb2luv
label = pytest.importorskip("skimage.measure").label

RED, GREEN, BLUE = (200, 30, 30), (30, 160, 60), (30, 60, 200)


@pytest.mark.parametrize("kernel", KERNELS)
def test_segmentation_recovers_known_regions_under_noise(kernel):
    expected_labels = np.zeros((32, 48), int)
    expected_labels[:, 32:] = 1
    expected_labels[8:20, 8:20] = 2
    colors = np.array([RED, GREEN, BLUE], np.uint8)
    clean = colors[expected_labels].repeat(4, axis=0).repeat(4, axis=1)
    noisy = np.clip(clean + np.random.default_rng(0).normal(0, 8, clean.shape), 0, 255).astype(np.uint8)

    regions = find_regions(noisy, kernel=kernel)

    np.testing.assert_array_equal(regions.labels, expected_labels)
    np.testing.assert_allclose(regions.area_fractions, np.bincount(expected_labels.ravel()) / expected_labels.size)
    np.testing.assert_allclose(regions.colors, rgb2luv(colors), atol=0.7)


def test_regions_equal_connected_components():
    binary_pattern = np.random.default_rng(1).integers(0, 2, (40, 48))
    labels = find_regions(np.array([RED, BLUE], np.uint8)[binary_pattern], hs=30).labels
    components = label(binary_pattern + 1, connectivity=1)
    assert len(set(zip(labels.flat, components.flat, strict=True))) == components.max() == labels.max() + 1


def test_range_bandwidth_controls_merging_of_similar_colors():
    pixels = np.full((32, 48, 3), 100, np.uint8)
    pixels[:, 24:] = 115
    assert len(find_regions(pixels, hr=4).area_fractions) == 2
    assert len(find_regions(pixels, hr=32).area_fractions) == 1


@pytest.mark.parametrize("size", [(192, 128), (191, 107), (37, 37)])
@pytest.mark.parametrize("orientation", range(1, 8))
def test_regions_are_orientation_invariant(size, orientation):
    pixels = np.array(make_shapes_image(6, size))
    original, transformed = find_regions(pixels), find_regions(apply_orientation(pixels, orientation))
    np.testing.assert_array_equal(transformed.area_fractions, original.area_fractions)
    np.testing.assert_allclose(transformed.colors, original.colors, atol=1e-9)
    np.testing.assert_allclose(
        transformed.colors[transformed.labels], apply_orientation(original.colors[original.labels], orientation)
    )


def test_order_of_equal_area_regions_is_mirror_invariant():
    stripes = np.array([[RED, GREEN, BLUE]], np.uint8).repeat(16, axis=0).repeat(16, axis=1)
    np.testing.assert_array_equal(find_regions(stripes).colors, find_regions(stripes[:, ::-1]).colors)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("size", [(1, 1), (1, 192), (192, 1), (2, 3)])
@pytest.mark.parametrize(("hs", "hr"), [(4, 16), (0.01, 0.01), (1000, 1000), (0.01, 1000), (1000, 0.01)])
def test_regions_are_consistent_for_extreme_sizes_and_bandwidths(size, hs, hr, kernel):
    regions = find_regions(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8), hs, hr, kernel)
    assert np.isfinite(regions.colors).all()
    np.testing.assert_allclose(regions.area_fractions, np.bincount(regions.labels.ravel()) / regions.labels.size)
    assert (np.diff(regions.area_fractions) <= 0).all()


@pytest.mark.parametrize("option", [{"hs": 0}, {"hs": np.nan}, {"hr": -1}, {"hr": np.inf}, {"kernel": "box"}])
def test_invalid_option_error_names_the_option(option):
    with pytest.raises(OptionError, match=next(iter(option))):
        find_regions(np.zeros((4, 4, 3), np.uint8), **option)
