"""RAW, JPEG XL, TIFFs with extra samples, and truncated files."""

import io
import threading

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageFile

from benchmarks.support.dng import build_dng
from sqlcbir.errors import ImageError
from sqlcbir.imaging import formats
from sqlcbir.imaging.crop import Crop
from sqlcbir.imaging.decode import decode_image, read_image
from sqlcbir.imaging.formats import UnsupportedImageError
from sqlcbir.imaging.full_resolution import load_high_res
from sqlcbir.imaging.header import read_header
from tests.support.encoded_images import (
    build_exif_block,
    build_icc_profile,
    compute_mean_difference,
    encode_image,
    make_scene,
    to_stored_orientation,
)
from tests.support.synthetic_images import make_textured_image

needs_raw = pytest.mark.skipif(not formats.is_format_supported("RAW"), reason="needs the raw extra")
needs_jxl = pytest.mark.skipif(not formats.is_format_supported("JPEG XL"), reason="needs the jxl extra")
LAYOUTS = {
    "default": {},
    "big-endian strips": {"byteorder": ">", "rowsperstrip": 7},
    "tiles with predictor": {"compression": "zlib", "predictor": True, "tile": (32, 48)},
    "planes in a BigTIFF": {"planarconfig": "separate", "compression": "zlib", "predictor": True, "bigtiff": True},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("mode", "photometric", "bits", "extra_sample_types"),
    [
        ("CMYK", "separated", 8, [2]),
        ("RGB", "rgb", 16, [0, 0]),
        ("RGB", "rgb", 16, [1, 0]),
        ("L", "minisblack", 16, [2]),
    ],
)
def test_tiff_with_extra_samples_is_composited_over_white(layout, mode, photometric, bits, extra_sample_types):
    image, options = make_scene(90, 60).convert(mode), LAYOUTS[layout]
    extra_channels = np.full((60, 90, len(extra_sample_types)), 255)
    extra_channels[:, :30] = 0
    colors = np.atleast_3d(image) * (extra_channels[..., :1] > 0 if extra_sample_types[0] == 1 else 1)
    samples = (np.dstack([colors, extra_channels]) * (2**bits - 1) // 255).astype(f"u{bits // 8}")
    samples = np.moveaxis(samples, 2, 0) if "planarconfig" in options else samples
    tifffile.imwrite(file := io.BytesIO(), samples, photometric=photometric, extrasamples=extra_sample_types, **options)
    expected = np.array(image.convert("RGB"))
    expected[:, :30] = 255 if extra_sample_types[0] else expected[:, :30]
    assert compute_mean_difference(decode_image(file.getvalue()).pixels, expected) < 0.5
    assert load_high_res(file.getvalue(), 64).inventory.items


@needs_raw
@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
def test_raw_decodes_preview_and_reports_sensor_size(orientation):
    upright = make_scene(1200, 800) if orientation < 5 else make_scene(800, 1200)
    stored = to_stored_orientation(orientation, upright)
    content = build_dng(Image.new("RGB", stored.size, "green"), stored.resize((900, 600)), orientation)
    decoded, crop = decode_image(content), Crop(100, 200, 600, 500)
    assert ((decoded.width, decoded.height), decoded.taken_at) == (upright.size, "2021-02-03 04:05:06")
    assert compute_mean_difference(decoded.pixels, decode_image(upright).pixels) < 2
    assert compute_mean_difference(decode_image(content, crop=crop).pixels, decode_image(upright, crop=crop).pixels) < 2


@needs_raw
def test_raw_with_small_preview_is_demosaiced():
    decoded = decode_image(build_dng(make_scene(), Image.new("RGB", (90, 60), "green")))
    assert (decoded.width, decoded.height) == (600, 400)
    assert np.corrcoef(decoded.pixels.ravel(), decode_image(make_scene()).pixels.ravel())[0, 1] > 0.95


def test_raw_is_detected_by_content(monkeypatch):
    monkeypatch.setattr(formats, "_is_installed", lambda module: False)
    with pytest.raises(UnsupportedImageError, match="type RAW"):
        decode_image(build_dng(make_scene(), make_scene(90, 60)), format_hint="TIFF")


@needs_jxl
@pytest.mark.parametrize("use_container", [False, True])
@pytest.mark.parametrize("size", [(64, 48), (100, 100), (601, 37), (37, 601)])
def test_jpeg_xl_decodes_size_pixels_and_timestamp(size, use_container):
    import pillow_jxl  # noqa: F401

    tags = (
        {"exif": build_exif_block(DateTimeOriginal="2020:01:02 03:04:05"), "use_container": True}
        if use_container
        else {}
    )
    content = encode_image(make_scene(*size), "JXL", lossless=True, effort=1, **tags)
    assert read_header(content)[1:3] == size
    assert np.array_equal(decode_image(content).pixels, decode_image(make_scene(*size)).pixels)
    assert decode_image(content).taken_at == ("2020-01-02 03:04:05" if use_container else None)


@needs_jxl
def test_jpeg_transcoded_to_jpeg_xl_has_orientation_applied_once():
    from pillow_jxl import Encoder

    jpeg = encode_image(to_stored_orientation(6, make_scene()), "JPEG", exif=build_exif_block(6))
    content = Encoder(mode="RGB", use_container=True, quality=90)(jpeg, 400, 600, jpeg_encode=True)
    assert read_header(content)[1:3] == (decode_image(content).width, decode_image(content).height) == (600, 400)
    assert compute_mean_difference(decode_image(content).pixels, decode_image(jpeg).pixels) < 1


def test_adobe_rgb_exif_flag_matches_embedded_profile():
    tags = Image.Exif()
    tags[ExifTags.IFD.Exif] = {ExifTags.Base.ColorSpace: 0xFFFF, ExifTags.IFD.Interop: {1: "R03"}}
    primaries = (0.60974, 0.31111, 0.01947), (0.20528, 0.62567, 0.06087), (0.14919, 0.06322, 0.74457)
    expected = decode_image(encode_image(make_scene(), "JPEG", icc_profile=build_icc_profile(primaries, 2.2))).pixels
    assert compute_mean_difference(decode_image(encode_image(make_scene(), "JPEG", exif=tags)).pixels, expected) < 1
    assert compute_mean_difference(decode_image(encode_image(make_scene(), "JPEG")).pixels, expected) > 4


def test_jpeg_with_video_instead_of_end_marker_decodes():
    jpeg, video = encode_image(make_scene(), "JPEG"), b"\0\0\0\x18ftypmp42" + b"\1\2\xff\xc0\0\1" * 500
    assert np.array_equal(decode_image(jpeg[:-2] + video).pixels, decode_image(jpeg).pixels)


@pytest.mark.parametrize(
    ("image_format", "options"),
    [
        ("JPEG", {"quality": 98}),
        ("JPEG", {"progressive": True}),
        ("PNG", {}),
        ("GIF", {}),
        ("WEBP", {}),
        ("AVIF", {"speed": 10}),
    ],
)
def test_zero_padded_truncated_file_is_rejected(image_format, options):
    content = encode_image(make_textured_image(1), image_format, **options)
    with pytest.raises(ImageError, match=r"truncated|damaged"):
        decode_image(content[: len(content) // 2].ljust(len(content), b"\0"))
    assert np.array_equal(decode_image(content + bytes(10_000)).pixels, decode_image(content).pixels)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "GIF", "BMP", "AVIF"])
def test_global_pillow_settings_do_not_affect_decode(image_format, monkeypatch):
    content = encode_image(make_scene(), image_format)
    opened = Image.open(io.BytesIO(content[: len(content) * 3 // 4])) if image_format != "AVIF" else None
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    assert decode_image(content).width == 600
    for truncated in filter(None, [content[: len(content) * 3 // 4], opened]):
        with pytest.raises(ImageError):
            decode_image(truncated)
    assert ImageFile.LOAD_TRUNCATED_IMAGES is True


def test_other_threads_keep_load_truncated_images(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    observed_values = []

    def record_setting(_=None):
        observed_values.append(bool(ImageFile.LOAD_TRUNCATED_IMAGES))

    def record_on_both_threads(image):
        record_setting()
        (thread := threading.Thread(target=record_setting)).start()
        thread.join()

    read_image(encode_image(make_scene()), record_on_both_threads)
    assert observed_values == [False, True]


def test_real_samples_with_unusual_encodings_match_reference(dataset_directory):
    directory = dataset_directory / "reported/read"
    reference = Image.open(directory / "reference.png")
    for name in "cmyk-alpha.tif", "rgb16-two-masks.tif", "adobe-rgb-without-profile.jpg":
        assert compute_mean_difference(decode_image(directory / name).pixels, decode_image(reference).pixels) < 2.5
    assert (
        compute_mean_difference(
            decode_image(directory / "grey16-alpha.tif").pixels, decode_image(reference.convert("L")).pixels
        )
        < 1
    )
    assert decode_image(directory / "no-end-marker-then-video.jpg").width == 1600


@needs_raw
def test_raw_timestamp_is_read_without_unpacking_sensor_data(monkeypatch):
    from sqlcbir.imaging.codecs import raw

    monkeypatch.delattr(raw.RawFile, "_read_libraw_timestamp")
    assert (
        decode_image(
            build_dng(make_textured_image(1).resize((900, 600)), make_textured_image(1).resize((900, 600)))
        ).taken_at
        == "2021-02-03 04:05:06"
    )
