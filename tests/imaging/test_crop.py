import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from sqlcbir.errors import OptionError
from sqlcbir.imaging.crop import Crop, parse_crop
from sqlcbir.imaging.decode import decode_image, encode_thumbnail
from tests.support.encoded_images import (
    build_exif_block,
    compute_mean_difference,
    encode_image,
    make_scene,
    to_stored_orientation,
)


@pytest.mark.parametrize("value", ["1,2,30,40", " 1, 2 ,30,40", (1, 2, 30, 40), np.array([1.2, 1.9, 30, 40])])
def test_parse_crop_accepts_text_and_numbers(value):
    assert parse_crop(value) == Crop(1, 2, 30, 40)


@pytest.mark.parametrize(
    "value", ["", "1,2,3", "1,2,3,4,5", "a,b,c,d", "-1,0,5,5", "0,0,0,5", "0,nan,5,5", "0,0,inf,5", 7, None, b"1234"]
)
def test_parse_crop_rejects_invalid_values(value):
    with pytest.raises(OptionError, match="crop"):
        parse_crop(value)


@given(st.lists(st.floats() | st.integers(), min_size=4, max_size=4))
def test_parsed_crop_is_never_empty(numbers):
    try:
        crop = parse_crop(numbers)
    except OptionError:
        return
    assert min(crop.x, crop.y) >= 0
    assert min(crop.width, crop.height) >= 1


@given(st.data(), st.integers(1, 9000), st.integers(1, 400))
def test_scaled_crop_stays_inside_resized_image(data, side, resized_side):
    start = data.draw(st.integers(0, side - 1))
    length = data.draw(st.integers(1, side - start))
    scaled = Crop(start, start, length, length).scale_by(resized_side / side, resized_side / side)
    scaled.require_inside(resized_side, resized_side)
    assert scaled.width >= 1


@pytest.mark.parametrize("orientation", range(1, 9))
def test_crop_uses_upright_coordinates(orientation):
    png = encode_image(to_stored_orientation(orientation, make_scene(300, 200)), exif=build_exif_block(orientation))
    decoded = decode_image(png, crop=Crop(30, 10, 100, 70))
    assert np.array_equal(decoded.pixels, np.asarray(make_scene(300, 200))[10:80, 30:130])
    assert (decoded.width, decoded.height) == (300, 200)


@pytest.mark.parametrize("crop", [Crop(1001, 703, 150, 90), Crop(37, 51, 1601, 999), Crop(2399, 1599, 1, 1)])
def test_crop_of_large_jpeg_preserves_detail(crop):
    noise = np.random.default_rng(0).integers(0, 256, (200, 300), np.uint8).repeat(8, 0).repeat(8, 1)
    jpeg = encode_image(Image.fromarray(noise), "JPEG", quality=95)
    expected = noise[crop.y : crop.y + crop.height, crop.x : crop.x + crop.width]
    assert (
        compute_mean_difference(decode_image(jpeg, crop=crop).pixels, decode_image(expected).pixels) < 8
    )  # noise is the worst case for blocks


def test_scaled_crop_of_thumbnail_matches_original():
    original, crop = make_scene(1200, 800), Crop(400, 200, 600, 400)
    decoded = decode_image(original)
    scaled = crop.scale_by(decoded.preview.width / 1200, decoded.preview.height / 800)
    preview = decode_image(encode_thumbnail(decoded), crop=scaled).preview
    assert compute_mean_difference(preview, original.resize(preview.size, box=(400, 200, 1000, 600))) < 5


@pytest.mark.parametrize("crop", [Crop(0, 0, 601, 10), Crop(10, 391, 10, 10), Crop(-1, 0, 5, 5), Crop(5, 5, 0, 0)])
def test_crop_outside_image_is_rejected(crop):
    for source in (make_scene(), encode_image(make_scene(), "JPEG")):
        with pytest.raises(OptionError, match="the 600 x 400 image"):
            decode_image(source, crop=crop)
