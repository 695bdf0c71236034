import numpy as np
import pytest

from sqlcbir.descriptors.ops.luv import convert_to_luv, format_luv_as_hex

rgb2luv = pytest.importorskip("skimage.color").rgb2luv


def make_test_colors():
    """Return (1, n, 3) colors: a lattice over the RGB cube, all grays, and dark colors in the linear segment."""
    cube = np.indices((52, 52, 52)).reshape(3, -1).T
    grays = np.arange(256)[:, None].repeat(3, axis=1)
    return np.concatenate([cube * 5, grays, cube[::7]]).astype(np.uint8)[None]


def test_luv_matches_scikit_image():
    # The white points differ in the fifth decimal: sqlcbir's is chosen so that grays have zero chroma.
    np.testing.assert_allclose(
        convert_to_luv(make_test_colors()).transpose(1, 2, 0), rgb2luv(make_test_colors()), atol=0.02
    )


def test_grays_have_zero_chroma():
    lightness, u, v = convert_to_luv(np.arange(256, dtype=np.uint8)[None, :, None].repeat(3, axis=2))
    np.testing.assert_allclose(lightness[0, [0, -1]], [0, 100], atol=1e-3)
    np.testing.assert_allclose([u, v], 0, atol=1e-3)


def test_strided_view_equals_contiguous_copy():
    view = np.rot90(np.random.default_rng(0).integers(0, 256, (5, 9, 3), np.uint8))
    np.testing.assert_array_equal(convert_to_luv(view), convert_to_luv(view.copy()))


def test_hex_format_inverts_luv_conversion():
    rgb = make_test_colors()[:, ::11]
    assert format_luv_as_hex(convert_to_luv(rgb)[:, 0].T) == ["#{:02x}{:02x}{:02x}".format(*color) for color in rgb[0]]


def test_hex_format_clips_to_srgb_gamut():
    assert format_luv_as_hex([[120, 0, 0], [-3, 0, 0], [0, 50, -50]]) == ["#ffffff", "#000000", "#000000"]
