import numpy as np
import pytest

from sqlcbir.imaging.decode import decode_image
from tests.support.encoded_images import (
    LOSSY_OPTIONS,
    build_exif_block,
    build_png_chunk,
    compute_mean_difference,
    encode_image,
    make_scene,
    to_stored_orientation,
)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("image_format", "options"),
    [*LOSSY_OPTIONS.items(), ("PNG", {}), ("TIFF", {}), ("TIFF", {"compression": "tiff_lzw"})],
)
def test_orientation_is_applied_once(image_format, options, orientation):
    upright = make_scene(300, 200)
    decoded = decode_image(
        encode_image(
            to_stored_orientation(orientation, upright), image_format, exif=build_exif_block(orientation), **options
        )
    )
    assert (decoded.width, decoded.height) == decoded.preview.size == (300, 200)
    assert compute_mean_difference(decoded.pixels, decode_image(upright).pixels) < 2.5


@pytest.mark.parametrize("orientation", [0, 9, 65535])
def test_invalid_orientation_is_ignored(orientation):
    assert np.array_equal(
        decode_image(encode_image(make_scene(), exif=build_exif_block(orientation))).pixels,
        decode_image(make_scene()).pixels,
    )


def test_png_exif_chunk_after_pixel_data_is_applied():
    png = encode_image(to_stored_orientation(8, make_scene()))
    decoded = decode_image(png[:-12] + build_png_chunk(b"eXIf", build_exif_block(8)[6:]) + png[-12:])
    assert (decoded.width, decoded.height) == (600, 400)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
def test_taken_at_is_read_from_exif(image_format):
    tags = build_exif_block(saved="2024:01:01 00:00:00", DateTimeOriginal="2019:12:31 23:59:58")
    assert decode_image(encode_image(make_scene(20, 20), image_format, exif=tags)).taken_at == "2019-12-31 23:59:58"


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({}, None),
        ({"DateTimeOriginal": "0000:00:00 00:00:00"}, None),
        ({"DateTimeOriginal": "2021:02:30 10:00:00"}, None),
        ({"DateTimeOriginal": "<script>"}, None),
        ({"DateTimeOriginal": "2021-03-04T05:06:07+01:00"}, "2021-03-04 05:06:07"),
        ({"DateTimeOriginal": " ", "DateTimeDigitized": "2001:02:03 04:05:06"}, "2001-02-03 04:05:06"),
        ({"saved": "2001:02:03 04:05:06"}, "2001-02-03 04:05:06"),
    ],
)
def test_taken_at_accepts_only_valid_timestamps(tags, expected):
    assert decode_image(encode_image(make_scene(20, 20), "JPEG", exif=build_exif_block(**tags))).taken_at == expected
