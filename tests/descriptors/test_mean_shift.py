import numpy as np
import pytest

from sqlcbir.descriptors.mean_shift import CONVERGENCE_THRESHOLD, MAX_STEPS, find_modes
from sqlcbir.descriptors.ops.luv import convert_to_luv
from tests.support.synthetic_images import make_shapes_image


def make_joint_points(luv, hs, hr):
    y, x = np.indices(luv.shape[1:])
    return np.stack([x / hs, y / hs, *(luv.astype(float) / hr)], axis=-1).reshape(-1, 5)


def run_reference_mean_shift(points, gaussian, lattice=None):
    """Apply the paper's equation 6 over all `points`, without a window. `lattice` is units per bandwidth, or None."""

    def round_to_lattice(values):
        return np.rint(values) if lattice else values

    unit = lattice or 1
    points = round_to_lattice(points * unit)
    modes = points.copy()
    for mode in modes:
        for _ in range(MAX_STEPS):
            squared_distances = ((points - mode) ** 2).sum(axis=1) / unit**2
            weights = np.exp(-squared_distances / 2) if gaussian else squared_distances < 1
            shift = round_to_lattice(weights @ (points - mode) / weights.sum())
            mode += shift
            if shift @ shift < (CONVERGENCE_THRESHOLD * unit) ** 2:
                break
    return modes / unit


def normalize_modes(modes):
    return modes.points.reshape(-1, 5) / np.float64(modes.bandwidth)


@pytest.mark.parametrize("gaussian", [False, True])
@pytest.mark.parametrize(("hs", "hr"), [(4, 16), (2.5, 8), (7, 30), (0.7, 16), (100, 20)])
def test_modes_approximate_brute_force(hs, hr, gaussian):
    luv = convert_to_luv(np.array(make_shapes_image(3, (23, 17))))
    actual = normalize_modes(find_modes(luv, hs, hr, gaussian))
    errors = np.linalg.norm(actual - run_reference_mean_shift(make_joint_points(luv, hs, hr), gaussian), axis=1)
    # For a few points, rounding changes the number of iterations by one.
    assert np.median(errors) < 0.02
    assert np.mean(errors < 2 * CONVERGENCE_THRESHOLD) > 0.95


@pytest.mark.parametrize(("hs", "hr"), [(4, 16), (3, 8), (5.5, 32)])
def test_epanechnikov_modes_equal_brute_force_on_lattice(hs, hr):
    luv = convert_to_luv(np.array(make_shapes_image(4, (21, 26))))
    modes = find_modes(luv, hs, hr)
    expected = run_reference_mean_shift(make_joint_points(luv, hs, hr), gaussian=False, lattice=modes.bandwidth)
    np.testing.assert_array_equal(normalize_modes(modes), expected)


def test_mean_shift_removes_noise_and_preserves_edge():
    luv = np.zeros((3, 20, 20), np.float32)
    luv[0] = np.where(np.arange(20) < 10, 30, 70) + np.random.default_rng(0).uniform(-4, 4, (20, 20))
    lightness = 16 * normalize_modes(find_modes(luv, 4, 16))[:, 2].reshape(20, 20)
    np.testing.assert_allclose(lightness[:, :10], 30, atol=1.5)
    np.testing.assert_allclose(lightness[:, 10:], 70, atol=1.5)
