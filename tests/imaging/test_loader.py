import io
import os
import pickle
import struct
import subprocess
import sys
import threading
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile

from sqlcbir.errors import ImageError
from sqlcbir.imaging import formats
from sqlcbir.imaging.crop import Crop
from sqlcbir.imaging.decode import decode_image
from sqlcbir.imaging.formats import UnsupportedImageError
from sqlcbir.imaging.header import ImageHeader, read_header
from sqlcbir.imaging.limits import ImageTooLargeError
from sqlcbir.imaging.loader import read_image_stream
from sqlcbir.imaging.pillow_internals import suppress_pillow_warnings
from tests.support.encoded_images import (
    build_exif_block,
    build_file_with_declared_size,
    build_png_chunk,
    build_uniform_jpeg,
    encode_image,
    insert_jpeg_segment,
    make_scene,
)

# An earlier test may leave a connection, which the garbage collector closes during one of these.
pytestmark = pytest.mark.filterwarnings("error", "ignore:unclosed database:ResourceWarning")

IMAGE_FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF"]
SMALL_FILES = {
    image_format: encode_image(
        make_scene(60, 40), image_format, exif=build_exif_block(6, DateTimeOriginal="2020:01:01 00:00:00")
    )
    for image_format in IMAGE_FORMATS
}
TRUNCATED_EXIF = b"Exif\0\0II*\0\x08\0\0\0\x09\0\x0f\x01\x02\0\xff\0\0\0\xff\xff\0\0"


@pytest.mark.parametrize(
    ("name", "expected"), [("a.JPG", "JPEG"), ("b.c.Tiff", "TIFF"), ("d.CR3", "RAW"), ("e.txt", None), ("jpg", None)]
)
def test_format_from_name_ignores_case(name, expected):
    assert formats.detect_format_from_name(name) == expected


@pytest.mark.parametrize(
    ("marker", "payload"),
    [
        (0xE1, TRUNCATED_EXIF),
        (0xE1, b"Exif\0\0junk, not a TIFF header"),
        (0xE0, b"JFIF"),
        (0xE2, b"ICC_PROFILE\0"),
        (0xE2, b"MPF\0junk"),
        (0xED, b"Photoshop 3.0\x008BIM\x04\x04"),
        (0xEE, b"Adobe"),
    ],
)
def test_jpeg_with_corrupt_metadata_decodes(marker, payload):
    jpeg = encode_image(make_scene(), "JPEG")
    assert np.array_equal(decode_image(insert_jpeg_segment(jpeg, marker, payload)).pixels, decode_image(jpeg).pixels)


@pytest.mark.parametrize(
    "chunk",
    [
        build_png_chunk(b"tEXt", b"Comment\0hello")[:-4] + bytes(4),
        build_png_chunk(b"zTXt", b"Comment\0\0" + zlib.compress(bytes(3_000_000))),
        build_png_chunk(b"iCCP", b"name\0\x07junk"),
        build_png_chunk(b"pHYs", b"\0"),
    ],
    ids=["checksum", "huge text", "profile", "resolution"],
)
@pytest.mark.parametrize("offset", [33, -12], ids=["before", "after"])
def test_png_with_corrupt_chunk_keeps_pixels_and_orientation(chunk, offset):
    png = SMALL_FILES["PNG"]
    assert np.array_equal(decode_image(png[:offset] + chunk + png[offset:]).pixels, decode_image(png).pixels)


@pytest.mark.parametrize("image_format", ["JPEG", "WEBP", "AVIF"])
def test_file_with_corrupt_exif_header_decodes(image_format):
    valid_content = encode_image(
        make_scene(), image_format, exif=build_exif_block(DateTimeOriginal="2020:01:01 00:00:00")
    )
    decoded = decode_image(valid_content.replace(b"MM\0*", b"junk"))
    assert decoded.taken_at is None
    assert np.array_equal(decoded.pixels, decode_image(valid_content).pixels)


def test_jpeg_without_end_marker_decodes():
    jpeg = encode_image(make_scene(), "JPEG")
    assert np.array_equal(decode_image(jpeg[:-2]).pixels, decode_image(jpeg).pixels)


def test_jpeg_with_too_many_scans_is_rejected():
    jpeg = encode_image(make_scene(60, 40), "JPEG", progressive=True)
    last_scan = jpeg[jpeg.rindex(b"\xff\xda") : -2]
    assert decode_image(jpeg + last_scan * 200).width == 60  # Data after the end marker is ignored.
    with pytest.raises(ImageError, match="more than 100 scans"):
        read_header(jpeg[:-2] + last_scan * 200 + jpeg[-2:])


def test_lossless_jpeg_decodes_without_draft_mode():
    def build_segment(marker, payload):
        return bytes([0xFF, marker]) + struct.pack(">H", len(payload) + 2) + payload

    frame = build_segment(0xC3, struct.pack(">BHHB3B", 8, 1024, 1536, 1, 1, 0x11, 0))
    huffman_table = build_segment(0xC4, b"\0\x01" + bytes(16))  # One code: a zero bit repeats the previous pixel.
    scan = build_segment(0xDA, b"\x01\x01\0\x01\0\0") + bytes(1024 * 1536 // 8)
    assert (decode_image(b"\xff\xd8" + frame + huffman_table + scan + b"\xff\xd9").pixels == 128).all()


@pytest.mark.parametrize("image_format", IMAGE_FORMATS)
def test_truncated_file_is_rejected(image_format):
    content = encode_image(make_scene(), image_format)
    with pytest.raises(ImageError, match=r"The image is (truncated|damaged)"):
        decode_image(content[: len(content) // 2])


@settings(max_examples=400)
@given(
    st.sampled_from(IMAGE_FORMATS),
    st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), min_size=1, max_size=3),
)
def test_corrupt_bytes_decode_or_raise_image_error(image_format, changes):
    content = bytearray(SMALL_FILES[image_format])
    for offset, value in changes:
        content[offset % len(content)] = value
    try:
        if read_header(bytes(content)).decoded_pixel_count < 1_000_000:
            assert decode_image(content).pixels.shape[2] == 3
    except ImageError:
        pass


@pytest.mark.parametrize(
    ("content", "expected_message"), [(b"", "is empty"), (b"BMW notes, not a bitmap", "not in a known image format")]
)
def test_non_image_file_error_names_path(content, expected_message, tmp_path):
    (tmp_path / "photo.jpg").write_bytes(content)
    with pytest.raises(ImageError, match=f"photo.jpg.* {expected_message}"):
        decode_image(tmp_path / "photo.jpg")


def test_invalid_path_error_names_cause(tmp_path):
    for path, expected_message in (
        (tmp_path / "missing.jpg", "no image file at .*missing.jpg"),
        (tmp_path, "is a directory"),
    ):
        with pytest.raises(ImageError, match=expected_message):
            decode_image(path)
    with pytest.raises(ImageError, match="not a file name"):
        decode_image("a\0b")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="this system has no named pipes")
def test_named_pipe_is_rejected_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "pipe.jpg")
    with pytest.raises(ImageError, match="a pipe or a device"):
        decode_image(tmp_path / "pipe.jpg")


@pytest.mark.parametrize(
    ("name", "content", "image_format"),
    [
        ("a.jpg", b"%!PS-Adobe-3.0 EPSF-3.0", "EPS"),
        ("a.exr", b"v/1\x01", "OpenEXR"),
        ("a.svg", b"<svg/>", "SVG"),
    ],
    ids=lambda value: str(value)[:8],
)
def test_recognized_format_without_decoder_raises_picklable_error(name, content, image_format, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UnsupportedImageError, match="Export it") as raised:
        decode_image(tmp_path / name)
    unpickled = pickle.loads(pickle.dumps(raised.value))
    assert (unpickled.format_name, str(unpickled)) == (image_format, str(raised.value))


@pytest.mark.parametrize(
    ("name", "content", "extra"),
    [
        ("a.jpg", b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "heic"),
        ("a.jpg", b"\xff\x0a", "jxl"),
        ("a.nef", SMALL_FILES["TIFF"], "raw"),
    ],
    ids=["heic", "jxl", "raw"],
)
def test_missing_extra_error_includes_install_command(monkeypatch, tmp_path, name, content, extra):
    (tmp_path / name).write_bytes(content)
    monkeypatch.setattr(formats, "_is_installed", lambda module: False)
    with pytest.raises(UnsupportedImageError, match=rf"pip install 'sqlcbir\[{extra}\]'"):
        decode_image(tmp_path / name)


@pytest.mark.parametrize(
    ("image_format", "size", "options", "limit"),
    [
        *((image_format, (16_000, 16_000), {}, "250 megapixels") for image_format in ("PNG", "GIF", "BMP")),
        ("JPEG", (16_000, 16_000), {"progressive": True}, "250 megapixels"),
        ("JPEG", (30_000, 20_000), {}, "500 megapixels"),
        ("PNG", (1, 50_000_000), {}, "1,000,000 pixels a side"),
    ],
)
def test_oversized_image_is_rejected_from_header(image_format, size, options, limit):
    for read in (decode_image, read_header):
        with pytest.raises(ImageTooLargeError, match=f"{size[0]} x {size[1]} pixels, over the limit of {limit}"):
            read(build_file_with_declared_size(image_format, *size, **options))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.parametrize("size", [(16_320, 12_240), (60_000, 4_000)], ids=["200 MP", "panorama"])
def test_huge_jpeg_decodes_with_bounded_memory(size, tmp_path):
    (tmp_path / "huge.jpg").write_bytes(build_uniform_jpeg(*size))
    script = (
        "import sys; from sqlcbir.imaging.decode import decode_image; decoded = decode_image(sys.argv[1]);"
        "print(decoded.width, decoded.pixels.min(), open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    output = subprocess.check_output([sys.executable, "-W", "error", "-c", script, tmp_path / "huge.jpg"])
    width, gray_level, peak_kb = map(int, output.split())
    assert (width, gray_level) == (size[0], 128)
    assert peak_kb < 150_000


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP", "GIF", "BMP"])
def test_max_image_pixels_applies_to_host_but_not_to_decode(image_format, monkeypatch):
    content = encode_image(make_scene(), image_format)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    assert decode_image(content).width == 600
    with pytest.raises(Image.DecompressionBombError):
        Image.open(io.BytesIO(content))


def test_other_threads_keep_max_image_pixels_during_decode():
    huge = build_file_with_declared_size("JPEG", 16_320, 12_240)
    with ThreadPoolExecutor(1) as executor:
        error = read_image_stream(
            io.BytesIO(huge), lambda image: executor.submit(Image.open, io.BytesIO(huge)).exception()
        )
    assert isinstance(error, Image.DecompressionBombError)


def test_header_reports_decoded_pixel_count():
    assert read_header(build_file_with_declared_size("JPEG", 4000, 3200, exif=build_exif_block(6))) == ImageHeader(
        "JPEG", 3200, 4000, 200_000
    )
    assert (
        read_header(build_file_with_declared_size("JPEG", 4000, 3200), Crop(0, 0, 99, 99)).decoded_pixel_count
        == 12_800_000
    )
    assert (
        read_header(build_file_with_declared_size("JPEG", 16_000, 12_000), Crop(0, 0, 99, 99)).decoded_pixel_count
        == 48_000_000
    )
    assert (
        read_header(build_file_with_declared_size("JPEG", 4000, 3200, progressive=True)).decoded_pixel_count
        == 12_800_000
    )
    assert read_header(build_file_with_declared_size("PNG", 4000, 3200)) == ImageHeader("PNG", 4000, 3200, 12_800_000)


def test_concurrent_decodes_emit_no_warnings_and_restore_settings():
    def read_settings():
        return list(warnings.filters), Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES

    jpeg_with_bad_exif = insert_jpeg_segment(encode_image(make_scene(60, 40), "JPEG"), 0xE1, TRUNCATED_EXIF)
    with warnings.catch_warnings(record=True) as caught, ThreadPoolExecutor(6) as pool:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "unclosed database")
        before = read_settings()
        list(pool.map(decode_image, [jpeg_with_bad_exif] * 300))
        assert read_settings() == before
    assert not caught


def test_other_threads_still_receive_pillow_warnings():
    def trigger_warning():
        Image.Exif().load(TRUNCATED_EXIF)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "unclosed database")
        with suppress_pillow_warnings():
            trigger_warning()
            assert not caught
            thread = threading.Thread(target=trigger_warning)
            thread.start()
            thread.join()
    assert caught
