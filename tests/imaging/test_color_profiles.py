import numpy as np
import pytest
from PIL import Image, ImageCms

from sqlcbir.imaging.decode import decode_image
from tests.support.encoded_images import (
    LOSSY_OPTIONS,
    build_icc_profile,
    compute_mean_difference,
    encode_image,
    make_scene,
)

SRGB_PRIMARIES = np.array([(0.4361, 0.2225, 0.0139), (0.3851, 0.7169, 0.0971), (0.1431, 0.0606, 0.7141)])
P3_PRIMARIES = np.array([(0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)])


def linearize_srgb(image):
    signal = np.asarray(image) / 255
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def convert_to_linear_p3(image):
    return linearize_srgb(image) @ SRGB_PRIMARIES @ np.linalg.inv(P3_PRIMARIES)


def quantize_to_image(signal):
    return Image.fromarray((255 * signal).round().astype(np.uint8))


def encode_avif_with_cicp(image, primaries, transfer):
    content = encode_image(image, "AVIF", **LOSSY_OPTIONS["AVIF"])
    return content.replace(b"nclx\0\x01\0\x0d", b"nclx" + bytes([0, primaries, 0, transfer]))


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
def test_wide_gamut_profile_is_converted_to_srgb(image_format):
    wide_gamut, expected = (
        quantize_to_image(convert_to_linear_p3(make_scene()) ** (1 / 1.8)),
        decode_image(make_scene()),
    )
    decoded = decode_image(
        encode_image(
            wide_gamut,
            image_format,
            icc_profile=build_icc_profile(P3_PRIMARIES, 1.8),
            **LOSSY_OPTIONS.get(image_format, {}),
        )
    )
    assert compute_mean_difference(decode_image(wide_gamut).pixels, expected.pixels) > 10
    assert compute_mean_difference(decoded.pixels, expected.pixels) < 2.5
    assert compute_mean_difference(decoded.preview, expected.preview) < 2.5


def test_gray_profile_is_applied():
    gray = make_scene().convert("L")
    linear = encode_image(quantize_to_image(linearize_srgb(gray)), icc_profile=build_icc_profile(None, 1.0))
    assert compute_mean_difference(decode_image(linear).pixels, decode_image(gray).pixels) < 1


@pytest.mark.parametrize(
    "profile",
    [
        ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
        b"not a profile",
        build_icc_profile(P3_PRIMARIES, 1.8)[:200],
        build_icc_profile(None, 1.0),
    ],
    ids=["sRGB", "invalid", "truncated", "wrong color space"],
)
def test_srgb_or_invalid_profile_leaves_pixels_unchanged(profile):
    assert np.array_equal(
        decode_image(encode_image(make_scene(), icc_profile=profile)).pixels, decode_image(make_scene()).pixels
    )


def test_display_p3_avif_is_converted_to_srgb():
    wide_gamut = quantize_to_image(1.055 * convert_to_linear_p3(make_scene()) ** (1 / 2.4) - 0.055)
    assert compute_mean_difference(decode_image(wide_gamut).pixels, decode_image(make_scene()).pixels) > 4
    assert (
        compute_mean_difference(
            decode_image(encode_avif_with_cicp(wide_gamut, 12, 13)).pixels, decode_image(make_scene()).pixels
        )
        < 2
    )


# HDR's 18% grey card is at a signal of 38% under both curves, and diffuse white at 58% (PQ) and 75% (HLG).
@pytest.mark.parametrize(("transfer", "white"), [(16, 0.58), (18, 0.75)])
def test_hdr_avif_is_tone_mapped(transfer, white):
    def decode_mean_level(signal):
        return decode_image(
            encode_avif_with_cicp(quantize_to_image(np.full((16, 16, 3), signal)), 9, transfer)
        ).pixels.mean()

    assert decode_mean_level(0) == 0
    assert decode_mean_level(0.38) == pytest.approx(100, abs=4)  # 26 of 203 cd/m², on the sRGB curve
    assert 235 < decode_mean_level(white) < decode_mean_level(1) == 255
