import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sqlcbir.descriptors.histogram import decode_histograms, encode_histogram
from sqlcbir.errors import FeaturesError, OptionError
from tests.support.synthetic_images import make_shapes_image


@pytest.mark.parametrize(("bins", "shape"), [(1024, (8, 16, 8)), (512, (8, 8, 8)), (256, (8, 8, 4))])
def test_histogram_matches_numpy(bins, shape):
    noise = np.random.default_rng(0).integers(0, 256, (61, 47, 3), np.uint8)
    images = [np.array(make_shapes_image(1)), noise, noise[:1, :1], np.full((192, 192, 3), 255, np.uint8)]
    histograms = decode_histograms([encode_histogram(image) for image in images], bins)
    for histogram, image in zip(histograms, images, strict=True):
        counts = np.histogramdd(image.reshape(-1, 3), shape, [(0, 256)] * 3)[0].ravel()
        np.testing.assert_allclose(histogram, counts / np.linalg.norm(counts), atol=1e-6)


def test_encoding_matches_known_bytes():
    pixels = np.array([[(0, 0, 32)] * 300 + [(32, 0, 96)]], np.uint8)
    assert encode_histogram(pixels) == bytes([1, 0xAC, 0x02, 0x81, 0x01, 1])


@pytest.mark.parametrize(
    "damaged", [b"", b"\1", b"\1\x80", b"\0\0", b"\x80\x08\1", b"\xff\x07\1\0\1", b"\0" + b"\xff" * 9 + b"\1"]
)
def test_decode_rejects_corrupt_histogram(damaged):
    with pytest.raises(FeaturesError, match="damaged"):
        decode_histograms([b"\0\1", damaged])


@given(st.binary(max_size=12))
def test_decode_of_arbitrary_bytes_raises_or_has_unit_norm(data):
    try:
        histograms = decode_histograms([data], 256)
    except FeaturesError:
        return
    assert np.linalg.norm(histograms) == pytest.approx(1, abs=1e-5)


def test_decode_rejects_unsupported_bin_count():
    with pytest.raises(OptionError, match="not 64"):
        decode_histograms([], 64)
