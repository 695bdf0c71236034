import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from sqlcbir.descriptors.keypoints import serialization
from sqlcbir.descriptors.keypoints.extract import extract_keypoints, find_keypoints, project_descriptors
from sqlcbir.descriptors.keypoints.patch_descriptor import get_mirror_permutation
from sqlcbir.descriptors.ops.argsort import stable_argsort
from sqlcbir.descriptors.ops.blur import gaussian_blur
from tests.support.synthetic_images import make_textured_image

gaussian = pytest.importorskip("skimage.filters").gaussian

# With sides of 2ⁿk + 1, subsampling by 2 retains the first and the last pixel.
GRAY_IMAGE = np.array(make_textured_image(1, (257, 193)).convert("L"))


@pytest.mark.parametrize(("shape", "sigma"), [((40, 57), 0.8), ((40, 57), 3.0), ((3, 2), 2.0), ((1, 1), 1.0)])
def test_gaussian_blur_matches_scikit_image(shape, sigma):
    plane = np.random.default_rng(0).uniform(0, 255, shape).astype(np.float32)
    assert gaussian_blur(plane, sigma) == pytest.approx(
        gaussian(plane, sigma, truncate=int(3 * sigma) / sigma), abs=1e-3
    )


@pytest.mark.parametrize("sigma", [2, 3.3, 6, 10])
def test_gaussian_blob_is_detected_at_its_position_and_scale(sigma):
    y, x = np.indices((160, 200)) + 0.5
    gray = np.rint(40 + 180 * np.exp(-((x - 90.3) ** 2 + (y - 70.8) ** 2) / (2 * sigma**2))).astype(np.uint8)
    x, y, log_scale, _ = find_keypoints(gray, 10).geometry[0]
    assert (x, y) == pytest.approx((90.3, 70.8), abs=0.1 * sigma)
    assert 2**log_scale == pytest.approx(sigma, rel=0.12)


@pytest.mark.parametrize("transform", [np.rot90, np.fliplr], ids=["rotated", "mirrored"])
def test_descriptors_match_after_rotation_and_mirroring(transform):
    original, transformed = (
        find_keypoints(GRAY_IMAGE, 100).descriptors,
        find_keypoints(transform(GRAY_IMAGE).copy(), 400).descriptors,
    )
    transformed = transformed[:, get_mirror_permutation()] if transform is np.fliplr else transformed
    assert np.mean((original @ transformed.T).max(axis=1) > 0.999) > 0.9


def test_mirroring_preserves_even_bits_and_inverts_odd_bits():
    descriptors = find_keypoints(GRAY_IMAGE, 100).descriptors
    mirrored = project_descriptors(np.ascontiguousarray(descriptors[:, get_mirror_permutation()]))
    assert mirrored == pytest.approx(project_descriptors(descriptors) * np.resize([1, -1], 76), abs=0.01)


def test_low_contrast_half_receives_keypoints():
    gray = GRAY_IMAGE.copy()
    gray[:, :128] = 100 + gray[:, :128] // 4
    assert np.mean(find_keypoints(gray, 192).geometry[:, 0] < 128) > 0.15


def test_geometry_round_trips_within_half_a_quantization_step():
    blob, geometry = (
        extract_keypoints(GRAY_IMAGE),
        find_keypoints(GRAY_IMAGE, serialization.MAX_STORED_KEYPOINTS).geometry,
    )
    image_size, keypoints = serialization.unpack_keypoints(blob)
    errors = np.abs(serialization.decode_geometry(keypoints["word"], np.array(image_size)) - geometry)
    assert (image_size, len(blob)) == ((257, 193), 4 + 12 * 192)
    assert (errors[:, :2] <= np.array(image_size) / 128 + 1e-3).all()
    assert np.median(errors[:, 2]) < 0.25
    assert np.cos(errors[:, 3]).min() >= np.cos(np.pi / 32) - 1e-5


@given(arrays(np.float32, st.integers(0, 50), elements=st.sampled_from([-np.inf, -3.5, -(2**-90), 0, 2**-90, 2, 7e8])))
def test_stable_argsort_matches_numpy(values):
    assert np.array_equal(stable_argsort(values), np.argsort(values, kind="stable"))
