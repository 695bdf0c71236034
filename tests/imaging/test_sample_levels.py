"""HDR PNG, and TIFFs whose samples do not span the range of their type."""

import io
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image

from sqlcbir.imaging.decode import decode_image
from sqlcbir.imaging.full_resolution import load_high_res
from tests.support.encoded_images import build_icc_profile, build_png_chunk, encode_image, make_scene

COLOR = np.array(make_scene(90, 60))
COLOR[0, :2] = [[0], [255]]
GRAY = COLOR[..., 1]
SRGB_PROFILE = build_icc_profile(((0.4361, 0.2225, 0.0139), (0.3851, 0.7169, 0.0971), (0.1431, 0.0606, 0.7141)), 2.2)
LAYOUTS = [
    {},
    {"byteorder": ">", "rowsperstrip": 7},
    {"compression": "zlib", "tile": (32, 48)},
    {"planarconfig": "separate"},
    {"planarconfig": "separate", "compression": "zlib", "byteorder": ">"},
]
gray_and_color = pytest.mark.parametrize("pixels", [GRAY, COLOR], ids=["gray", "color"])


def encode_tiff(samples, **options):
    options.setdefault("photometric", "rgb" if samples.ndim == 3 else "minisblack")
    if options.pop("planarconfig", None) and samples.ndim == 3:
        samples, options["planarconfig"] = np.moveaxis(samples, 2, 0), "separate"
    tifffile.imwrite(file := io.BytesIO(), samples, **options)
    return file.getvalue()


def compute_max_error(content, expected):
    return np.abs(decode_image(content).pixels - np.atleast_3d(expected).astype(int)).max()


def scale_to_bits(pixels, bit_count):
    return (pixels / 255 * (2**bit_count - 1)).round().astype(np.uint16)


@gray_and_color
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("bit_count", [10, 11, 12, 13, 14, 16])
def test_partial_bit_depth_is_scaled_to_full_range(pixels, layout, bit_count):
    assert compute_max_error(encode_tiff(scale_to_bits(pixels, bit_count), **layout), pixels) == 0


@gray_and_color
@pytest.mark.parametrize("bit_count", [11, 13, 14])
def test_partial_bit_depth_needs_no_saturated_sample(pixels, bit_count):
    pixels = np.minimum(pixels, 225)
    assert compute_max_error(encode_tiff(scale_to_bits(pixels, bit_count)), pixels) == 0


def test_12_bit_alpha_is_opaque():
    samples = scale_to_bits(np.dstack([COLOR, np.full_like(GRAY, 255)]), 12)
    assert compute_max_error(encode_tiff(samples, extrasamples=[2]), COLOR) == 0


@gray_and_color
def test_max_sample_value_tag_sets_white_level(pixels):
    content = encode_tiff(scale_to_bits(pixels // 3, 14), extratags=[(281, "H", 1, 16383)])
    assert compute_max_error(content, pixels // 3) == 0


@gray_and_color
@pytest.mark.parametrize("exposure", [0.08, 0.1, 0.15, 0.2, 0.3])
def test_dark_16_bit_photo_is_not_brightened(pixels, exposure):
    assert compute_max_error(encode_tiff(scale_to_bits(pixels * exposure, 16)), pixels * exposure) <= 1


@gray_and_color
@pytest.mark.parametrize("divisor", [4, 16])
def test_dark_photo_expanded_from_8_bits_is_not_brightened(pixels, divisor):
    assert compute_max_error(encode_tiff(scale_to_bits(pixels // divisor, 16)), pixels // divisor) == 0


@pytest.mark.parametrize("bit_count", [12, 14])
def test_dark_color_photo_with_profile_is_not_brightened(bit_count):
    assert decode_image(encode_tiff(scale_to_bits(COLOR, bit_count), iccprofile=SRGB_PROFILE)).pixels.max() < 70


@gray_and_color
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_float_samples_decode(pixels, layout, dtype):
    assert compute_max_error(encode_tiff((pixels / 255).astype(dtype), **layout), pixels) == 0


def test_float_predictor_is_reversed():
    byte_planes = (COLOR / 255).astype(">f4").view(np.uint8).reshape(60, -1, 4).swapaxes(1, 2).reshape(60, -1, 3)
    strip = zlib.compress(np.diff(byte_planes, axis=1, prepend=np.uint8(0)).tobytes())
    options = {"shape": COLOR.shape, "dtype": "i4", "compression": "zlib", "predictor": 2, "photometric": "rgb"}
    tifffile.imwrite(file := io.BytesIO(), iter([strip]), rowsperstrip=60, **options)
    file.seek(0)
    with tifffile.TiffFile(file) as tiff:  # tifffile cannot write this predictor without imagecodecs.
        tiff.pages[0].tags["Predictor"].overwrite(3)
        tiff.pages[0].tags["SampleFormat"].overwrite((3, 3, 3))
    assert compute_max_error(file.getvalue(), COLOR) == 0


@gray_and_color
@pytest.mark.parametrize(("scale", "offset"), [(1 / 255, 0), (1, 0), (0.02, 0), (8, -1000)])
@pytest.mark.parametrize(
    ("value", "row_count"), [(np.nan, 20), (-9999, 20), (-3.4e38, 20), (9.97e36, 20), (np.inf, 20), (1e6, 1)]
)
def test_no_data_values_do_not_change_levels(pixels, scale, offset, value, row_count):
    samples = pixels.astype(np.float32) * scale + offset
    expected = decode_image(encode_tiff(samples)).pixels[:-row_count]
    samples[-row_count:] = value
    assert np.array_equal(decode_image(encode_tiff(samples)).pixels[:-row_count], expected)
    assert np.abs(expected - np.atleast_3d(pixels[:-row_count]).astype(int)).max() < 30


@pytest.mark.parametrize("outliers", [[1.3] * 4, [2, 40, 900, 1e9], [-0.5, -3, 1.5, 7]])
def test_float_outliers_are_clipped(outliers):
    samples, expected = GRAY.astype(np.float32) / 255, GRAY.copy()
    samples[5, :4], expected[5, :4] = outliers, np.clip(outliers, 0, 1) * 255
    assert compute_max_error(encode_tiff(samples), expected) == 0


def test_declared_no_data_value_is_ignored():
    samples, expected = scale_to_bits(GRAY, 12), GRAY.copy()
    samples[30:], expected[30:] = 65535, 255
    assert compute_max_error(encode_tiff(samples, extratags=[(42113, "s", 0, "65535")]), expected) == 0


@pytest.mark.parametrize("layout", LAYOUTS[:3], ids=str)
@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("u2", 4095), ("u2", 65535), ("f4", 1)])
def test_white_is_zero_is_inverted(layout, dtype, white):
    samples = ((255 - GRAY) / 255 * white + (dtype != "f4") / 2).astype(dtype)
    assert compute_max_error(encode_tiff(samples, photometric="miniswhite", **layout), GRAY) == 0


def test_layered_float_tiff_is_marked_as_layered():
    content = encode_tiff((COLOR / 255).astype("f4"), extratags=[(0x935C, 7, 8, b"layers..")])
    assert load_high_res(content, 64).encoding.has_raw_data


@pytest.mark.parametrize(
    ("codes", "signal", "expected"),
    [
        ((9, 16, 0, 1), 112, 136),  # PQ 0.439 is 50 cd/m², a quarter of reference white.
        ((9, 16, 0, 0), 112, 136),  # (112 - 16) / 219 is 0.438.
        ((9, 16, 0, 0), 16, 0),
        ((9, 16, 0, 1), 255, 255),
        ((9, 18, 0, 1), 128, 138),  # HLG 0.5 is 51 cd/m².
        ((1, 13, 0, 1), 112, 112),
    ],
)
def test_png_cicp_chunk_selects_transfer_function(codes, signal, expected):
    png = encode_image(Image.new("RGB", (8, 8), (signal,) * 3))
    assert compute_max_error(png[:33] + build_png_chunk(b"cICP", bytes(codes)) + png[33:], [[expected]]) <= 2


@gray_and_color
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("dtype", ["i2", "i4"])
def test_signed_samples_with_no_data_are_stretched(pixels, layout, dtype):
    samples, expected = pixels.astype(dtype) * 10 - 400, pixels.copy()
    samples[30:], expected[30:] = -32768, 0
    assert compute_max_error(encode_tiff(samples, **layout), expected) == 0
