"""Each test fails if Pillow or Python changes an undocumented part that `pillow_internals.py` relies on."""

import io
import warnings

import numpy as np
import pytest
from PIL import Image, ImageFile, JpegImagePlugin

from sqlcbir.imaging.codecs.avif import AvifFile
from sqlcbir.imaging.limits import ImageTooLargeError
from sqlcbir.imaging.pillow_internals import clear_exif_cache, enforce_strict_decoding, map_rgb_array
from tests.support.synthetic_images import encode_to_bytes, make_shapes_image


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "TIFF"])
def test_pillow_calls_patched_size_check(image_format):
    with enforce_strict_decoding("It", 100), pytest.raises(ImageTooLargeError):
        Image.open(io.BytesIO(encode_to_bytes(make_shapes_image(1), image_format)))


def test_avif_decoder_ignores_max_image_pixels(monkeypatch):
    file = io.BytesIO(encode_to_bytes(make_shapes_image(1), "AVIF"))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    with enforce_strict_decoding("It", 10**6):
        assert AvifFile(file).load()


def test_pillow_reads_load_truncated_images_on_each_decode(monkeypatch):
    truncated = encode_to_bytes(make_shapes_image(1), "JPEG")[:-500]
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with enforce_strict_decoding("It", 10**6), pytest.raises(OSError, match="truncated"):
        Image.open(io.BytesIO(truncated)).load()
    assert Image.open(io.BytesIO(truncated)).load()


def test_jpeg_class_defines_overridden_resolution_method():
    assert "_read_dpi_from_exif" in vars(JpegImagePlugin.JpegImageFile)


def test_exif_is_reread_after_cache_is_cleared():
    image, exif = make_shapes_image(1), Image.Exif()
    exif[0x0131] = "later"
    assert not image.getexif()
    image.info["exif"] = exif.tobytes()
    clear_exif_cache(image)
    assert image.getexif()[0x0131] == "later"


def test_warning_filter_accepts_any_object_with_match_method():
    with warnings.catch_warnings(record=True) as caught, enforce_strict_decoding("It", 100):
        warnings.filters.append(("always", None, Warning, None, 0))
        for module in "PIL.Image", "host":
            warnings.warn_explicit(module, UserWarning, "file.py", 1, module)
    assert [str(warning.message) for warning in caught] == ["host"]


def test_mapped_rgb_image_writes_to_its_array():
    pixels = np.zeros((2, 3), np.uint32)
    map_rgb_array(pixels, 2).paste(Image.new("RGB", (3, 1), (1, 2, 3)), (0, 1))
    assert (pixels & 0xFFFFFF).tolist() == [[0, 0, 0], [0x030201, 0x030201, 0]]
