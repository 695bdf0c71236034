import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from sqlcbir.errors import ImageError
from sqlcbir.imaging.decode import decode_image, encode_thumbnail
from sqlcbir.imaging.formats import detect_format_from_name
from tests.support.encoded_images import (
    LOSSLESS_OPTIONS,
    LOSSY_OPTIONS,
    build_exif_block,
    compute_mean_difference,
    encode_image,
    make_scene,
    to_stored_orientation,
)


@pytest.mark.parametrize("image_format", LOSSLESS_OPTIONS)
def test_lossless_formats_decode_to_identical_pixels(image_format):
    assert np.array_equal(
        decode_image(encode_image(make_scene(), image_format, **LOSSLESS_OPTIONS[image_format])).pixels,
        decode_image(make_scene()).pixels,
    )


@pytest.mark.parametrize(
    ("mode", "image_format", "options"),
    [
        *(("RGB", image_format, options) for image_format, options in LOSSY_OPTIONS.items()),
        ("RGB", "JPEG", {"quality": 95, "progressive": True}),
        ("CMYK", "JPEG", {"quality": 95}),
        ("CMYK", "TIFF", {"compression": "tiff_lzw"}),
        ("LAB", "TIFF", {}),
        ("YCbCr", "TIFF", {"compression": "jpeg", "quality": 95}),
        ("RGBA", "PNG", {}),
        ("RGB", "GIF", {}),
    ],
)
def test_lossy_formats_and_color_modes_decode_to_similar_pixels(mode, image_format, options):
    content = encode_image(make_scene().convert(mode), image_format, **options)
    assert compute_mean_difference(decode_image(content).pixels, decode_image(make_scene()).pixels) < (
        4 if image_format == "GIF" else 2
    )


def test_heic_decodes_with_orientation_applied_once():
    pillow_heif = pytest.importorskip("pillow_heif")
    heif = pillow_heif.from_bytes("RGB", (200, 300), to_stored_orientation(6, make_scene(300, 200)).tobytes())
    file = io.BytesIO()
    heif.save(file, quality=90, exif=build_exif_block(6, DateTimeOriginal="2020:01:02 03:04:05"))
    decoded = decode_image(file.getvalue())
    assert (decoded.width, decoded.height, decoded.taken_at) == (300, 200, "2020-01-02 03:04:05")
    assert compute_mean_difference(decoded.pixels, decode_image(make_scene(300, 200)).pixels) < 3


@pytest.mark.parametrize("size", [(384, 256), (385, 257), (801, 533), (1536, 1024), (3203, 1001)])
def test_jpeg_draft_mode_matches_full_decode(size):
    noise = np.random.default_rng(0).integers(0, 256, (size[1] // 4, size[0] // 4), np.uint8)
    jpeg = encode_image(Image.fromarray(noise).resize(size), "JPEG", quality=90)
    assert (
        compute_mean_difference(
            decode_image(jpeg).pixels, decode_image(np.asarray(Image.open(io.BytesIO(jpeg)))).pixels
        )
        < 0.6
    )


def test_downscale_by_two_averages_four_pixels():
    array = np.random.default_rng(0).integers(0, 256, (256, 384, 3), np.uint8)
    assert np.abs(decode_image(array).pixels - array.reshape(128, 2, 192, 2, 3).mean(axis=(1, 3))).max() <= 0.5


@pytest.mark.parametrize("size", [(101, 77), (384, 256), (385, 257), (1001, 667)])
@pytest.mark.parametrize("transform", [np.fliplr, np.flipud, np.rot90])
def test_flips_and_rotation_commute_with_downscaling(size, transform):
    array = np.asarray(make_scene(*size))
    assert compute_mean_difference(decode_image(transform(array)).pixels, transform(decode_image(array).pixels)) < 0.4


@pytest.mark.parametrize("image_format", ["GIF", "PNG", "WEBP", "AVIF", "TIFF", "MPO"])
def test_multi_frame_file_decodes_first_frame(image_format):
    red, blue = (Image.new("RGB", (32, 32), color) for color in ("red", "blue"))
    pixels = decode_image(encode_image(red, image_format, save_all=True, append_images=[blue])).pixels
    assert compute_mean_difference(pixels, red) < 3


@given(st.integers(1, 900), st.integers(1, 900), st.sampled_from(["JPEG", "BMP"]))
def test_decode_preserves_aspect_ratio_and_never_upscales(width, height, image_format):
    decoded = decode_image(encode_image(Image.new("L", (width, height), 90), image_format))
    row_count, column_count, _ = decoded.pixels.shape
    scale = min(1, 192 / max(width, height))
    assert (decoded.width, decoded.height) == (width, height)
    assert (column_count, row_count) == (max(1, round(width * scale)), max(1, round(height * scale)))
    assert (decoded.pixels == 90).all()
    assert decoded.pixels.flags.c_contiguous
    assert decoded.pixels.flags.writeable
    assert max(row_count, column_count) <= max(decoded.preview.size) <= 384


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_image_one_pixel_wide_decodes(image_format):
    assert (
        decode_image(encode_image(Image.new("RGB", (1, 60_000), "white"), image_format)).pixels.tolist()
        == [[[255] * 3]] * 192
    )


@pytest.mark.parametrize("size", [(384, 256), (700, 500), (2000, 1000)])
@pytest.mark.parametrize("preview_side", [224, 512])
def test_preview_side_enlarges_preview_without_changing_pixels(size, preview_side):
    jpeg = encode_image(make_scene(*size), "JPEG")
    decoded = decode_image(jpeg, preview_side=preview_side)
    assert min(preview_side, size[0]) <= max(decoded.preview.size) <= size[0]
    assert np.array_equal(decoded.pixels, decode_image(jpeg).pixels)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
def test_all_source_types_decode_to_same_pixels(image_format, tmp_path):
    content = encode_image(
        make_scene(800, 500), image_format, exif=build_exif_block(6), **LOSSY_OPTIONS.get(image_format, {})
    )
    path = tmp_path / "WRONG.Gif"
    path.write_bytes(content)
    expected = decode_image(content).pixels
    for source in (path, str(path), bytearray(content), memoryview(content)):
        assert np.array_equal(decode_image(source).pixels, expected)
    with Image.open(path) as image:
        assert compute_mean_difference(decode_image(image).pixels, expected) < (0.5 if image_format == "TIFF" else 1e-9)
        image.load()
        assert compute_mean_difference(decode_image(image).pixels, expected) < 1


def test_decode_does_not_modify_pil_image():
    jpeg = encode_image(make_scene(1600, 1000), "JPEG", exif=build_exif_block(6))
    image, reference = Image.open(io.BytesIO(jpeg)), Image.open(io.BytesIO(jpeg))
    for _ in range(2):  # before and after its pixels are loaded
        decode_image(image)
        assert image == reference
    small_image = make_scene(50, 40)
    small_image.info["comment"] = b"mine"
    decode_image(small_image).preview.paste("red", (0, 0, 50, 40))
    assert small_image.tobytes() == make_scene(50, 40).tobytes()
    assert small_image.info == {"comment": b"mine"}


@pytest.mark.parametrize("mode", Image.MODES)
def test_all_pil_modes_are_accepted(mode):
    assert decode_image(Image.new(mode, (500, 20))).pixels.shape == (8, 192, 3)


@pytest.mark.parametrize("source", [None, 3, [1, 2], Image.new("RGB", (0, 5))])
def test_invalid_source_is_rejected(source):
    with pytest.raises(ImageError, match=r"Expected an image|it is empty"):
        decode_image(source)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_closed_pil_image_is_rejected(image_format, tmp_path):
    make_scene().save(tmp_path / "photo", image_format)
    with Image.open(tmp_path / "photo") as image:
        pass
    with pytest.raises(ImageError, match="closed"):
        decode_image(image)


def test_thumbnail_is_upright_without_metadata():
    jpeg = encode_image(
        to_stored_orientation(6, make_scene(150, 100)),
        "JPEG",
        exif=build_exif_block(6),
        comment="home",
        xmp=b"<secret/>",
    )
    thumbnail = Image.open(io.BytesIO(encode_thumbnail(decode_image(jpeg))))
    assert compute_mean_difference(thumbnail, make_scene(150, 100)) < 6
    assert list(thumbnail.app) == ["APP0"]


def test_real_samples_decode(dataset_directory):
    pytest.importorskip("pillow_heif")
    files = [*dataset_directory.glob("formats/*/*"), *dataset_directory.glob("camera/*")]
    failures = {}
    for file in filter(detect_format_from_name, files):
        try:
            decode_image(file)
        except ImageError as error:
            failures[file.name] = str(error)
    assert len(files) > 200
    # That file ends at the header of its first scan, so it holds no pixels.
    assert list(failures) == ["ultrahdr.jpg"]
    assert "truncated" in failures["ultrahdr.jpg"]


@pytest.mark.parametrize("pattern", ["orientation/*.jpg", "pillow/hopper*.webp", "pillow/transparent.*"])
def test_real_samples_of_same_image_decode_to_similar_pixels(dataset_directory, pattern):
    first, *others = (decode_image(file).pixels for file in sorted(dataset_directory.glob(f"formats/{pattern}")))
    assert max(compute_mean_difference(first, other) for other in others) < 6
