import numpy as np
import pytest
from PIL import Image

from sqlcbir.errors import ImageError
from sqlcbir.imaging.decode import decode_image
from tests.support.encoded_images import compute_mean_difference, encode_image, make_scene

COLOR = np.asarray(make_scene())
GRAY = np.asarray(make_scene().convert("L"))
DEPTH_CONVERTERS = {
    "16 bits": lambda values: values.astype(np.uint16) * 257,
    "16 bits, big-endian": lambda values: (values.astype(np.uint16) * 257).astype(">u2"),
    "12 bits in 16": lambda values: (values / 255 * 4095).round().astype(np.uint16),
    "8 bits in 32": lambda values: values.astype(np.int32),
    "floats to 1": lambda values: values.astype(np.float32) / 255,
    "floats to 255": lambda values: values.astype(np.float32),
}


@pytest.mark.parametrize("depth", DEPTH_CONVERTERS)
def test_all_bit_depths_decode_to_same_pixels(depth):
    convert_depth = DEPTH_CONVERTERS[depth]
    assert np.array_equal(decode_image(convert_depth(COLOR)).pixels, decode_image(COLOR).pixels)
    assert np.array_equal(
        decode_image(encode_image(Image.fromarray(convert_depth(GRAY)), "TIFF")).pixels, decode_image(GRAY).pixels
    )


def test_16_bit_png_preserves_gray_levels_and_transparent_value():
    png = encode_image(Image.fromarray(np.array([[0, 257, 32896]], np.uint16)), transparency=257)
    assert decode_image(png).pixels[0, :, 0].tolist() == [0, 255, 128]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([False, True], [0, 255]),
        ([-1.0, -0.5, 1.0], [0, 64, 255]),
        ([-0.05, 0.2, 1.1], [0, 51, 255]),
        ([np.nan, -np.inf, 0.2, np.inf], [0, 0, 51, 255]),
        ([np.nan], [0]),
        ([-400, 0, 1600], [0, 51, 255]),
        ([-7, -7], [0, 0]),
        ([0, 2**38, 2**40], [0, 64, 255]),
    ],
)
def test_out_of_range_values_map_to_expected_gray_levels(values, expected):
    assert decode_image(np.array([values])).pixels[0, :, 1].tolist() == expected


@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "WEBP"])
def test_alpha_is_composited_over_white(image_format):
    layer = Image.fromarray(np.array([[[0, 255, 0, 0], [0, 0, 0, 128], [200, 0, 0, 255]]], np.uint8))
    pixels = decode_image(encode_image(layer, image_format, lossless=True, exact=True)).pixels
    assert pixels.tolist() == [[[255, 255, 255], [127, 127, 127], [200, 0, 0]]]


@pytest.mark.parametrize(
    ("mode", "image_format", "color_key"),
    [("P", "GIF", 0), ("P", "PNG", 0), ("L", "PNG", 0), ("RGB", "PNG", (0, 0, 0))],
)
def test_transparent_color_key_becomes_white(mode, image_format, color_key):
    assert (
        decode_image(encode_image(Image.new(mode, (800, 30)), image_format, transparency=color_key)).pixels == 255
    ).all()


def test_strip_conversion_matches_direct_decode():
    large = make_scene().resize((3001, 2003))
    assert np.array_equal(decode_image(large.convert("RGBA")).pixels, decode_image(large).pixels)


def test_supported_array_layouts_are_accepted():
    opaque = np.full_like(GRAY, 255)
    for array in (GRAY[..., None], np.dstack([GRAY, opaque]), np.asfortranarray(np.dstack([GRAY] * 3))):
        assert compute_mean_difference(decode_image(array).pixels, decode_image(GRAY).pixels) == 0
    assert (decode_image(np.zeros((5, 5, 4))).pixels == 255).all()


@pytest.mark.parametrize(
    "array",
    [np.zeros(9), np.zeros((3, 20, 20)), np.zeros((0, 4)), np.zeros((1, 4, 4, 3)), np.array([["a"]]), np.array([[1j]])],
)
def test_invalid_arrays_are_rejected(array):
    with pytest.raises(ImageError, match="Expected an image array"):
        decode_image(array)
