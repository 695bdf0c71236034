"""JPEG 2000, Photoshop, Netpbm, TGA, variants of JPEG XL and RAW, and the reported files."""

import io
import shutil
import struct
import subprocess

import apsw
import numpy as np
import pytest
import tifffile
from PIL import Image

from benchmarks.support.dng import build_dng
from sqlcbir import Collection
from sqlcbir.errors import ImageError
from sqlcbir.imaging import formats
from sqlcbir.imaging.decode import decode_image
from sqlcbir.imaging.full_resolution import load_high_res
from sqlcbir.imaging.header import read_header
from sqlcbir.imaging.limits import ImageTooLargeError
from tests.support.encoded_images import (
    build_exif_block,
    build_icc_profile,
    compute_mean_difference,
    encode_image,
    make_scene,
)

SCENE = make_scene(90, 60)
needs_raw = pytest.mark.skipif(not formats.is_format_supported("RAW"), reason="needs the raw extra")
needs_jxl = pytest.mark.skipif(not formats.is_format_supported("JPEG XL"), reason="needs the jxl extra")


def build_psd(image, extra_channel_count=0, resources=(), size=None):
    """Return an RGB PSD whose PackBits rows are single literal runs. `image` is at most 128 pixels wide."""
    planes = [*np.moveaxis(np.asarray(image), 2, 0), *np.zeros((extra_channel_count, *image.size[::-1]), np.uint8)]
    rows = [bytes([image.width - 1]) + row.tobytes() for plane in planes for row in plane]
    section = b"".join(
        struct.pack(">4sHHI", b"8BIM", resource_id, 0, len(data)) + data + bytes(len(data) % 2)
        for resource_id, data in resources
    )
    header = struct.pack(">4sH6xHIIHHII", b"8BPS", 1, len(planes), *(size or image.size)[::-1], 8, 3, 0, len(section))
    return header + section + struct.pack(f">IH{len(rows)}H", 0, 1, *map(len, rows)) + b"".join(rows)


FILES = {
    "jp2": ("JPEG 2000", encode_image(SCENE, "JPEG2000")),
    "j2k": ("JPEG 2000", encode_image(SCENE, "JPEG2000", no_jp2=True)),
    "ppm": ("Netpbm", encode_image(SCENE, "PPM")),
    "16-bit ppm": ("Netpbm", b"P6\n90 60\n65535\n" + (np.asarray(SCENE, int) * 257).astype(">u2").tobytes()),
    "tga": ("TGA", encode_image(SCENE, "TGA")),
    "rle tga": ("TGA", encode_image(SCENE, "TGA", compression="tga_rle")),
    "tga with unused alpha": (
        "TGA",
        encode_image(Image.merge("RGBA", [*SCENE.split(), Image.new("L", (90, 60))]), "TGA"),
    ),
    "psd": ("Photoshop", build_psd(SCENE)),
    "psd with one selection": ("Photoshop", build_psd(SCENE, 1)),
    "psd with two selections": ("Photoshop", build_psd(SCENE, 2)),
}


@pytest.mark.parametrize("name", FILES)
def test_format_is_detected_by_content_and_decoded_exactly(name):
    format_name, content = FILES[name]
    assert read_header(content)[:3] == (format_name, 90, 60)
    assert np.array_equal(decode_image(content).pixels, SCENE)


@pytest.mark.parametrize("name", FILES)
def test_truncated_file_is_rejected(name):
    content = FILES[name][1]
    with pytest.raises(ImageError, match=r"truncated|damaged"):
        decode_image(content[: len(content) // 2])


@pytest.mark.parametrize(
    "content",
    [
        b"P5\n60000 60000\n255\n",
        struct.pack("<3B9x2H2B", 0, 0, 2, 60000, 60000, 24, 0),
        build_psd(SCENE, size=(60000, 60000)),
        FILES["j2k"][1].replace(struct.pack(">2I", 90, 60), struct.pack(">2I", 60000, 60000)),
    ],
    ids=["pgm", "tga", "psd", "j2k"],
)
def test_declared_size_over_limit_is_rejected(content):
    with pytest.raises(ImageTooLargeError):
        decode_image(content)


def test_dark_pgm_is_scaled_by_declared_maximum():
    content = b"P5 2 1 4095\n" + np.array([16, 160], ">u2").tobytes()
    assert decode_image(content).pixels[0, :, 0].tolist() == [1, 10]


@pytest.mark.skipif(not shutil.which("convert"), reason="needs ImageMagick")
@pytest.mark.parametrize("output", ["psd:-", "psb:-"])
@pytest.mark.parametrize(
    "options",
    ["-depth 8", "-depth 16", "-depth 16 -compress RLE", "-colorspace CMYK", "-type Palette", "-colorspace Lab"],
)
def test_photoshop_file_from_imagemagick_matches_source(options, output):
    command = ["convert", "png:-", *options.split(), output]
    content = subprocess.run(command, input=encode_image(SCENE), capture_output=True, check=True).stdout
    assert compute_mean_difference(decode_image(content).pixels, np.asarray(SCENE)) < 6


def test_psd_exif_is_read():
    exif = build_exif_block(DateTimeOriginal="2020:01:02 03:04:05").removeprefix(b"Exif\0\0")
    assert decode_image(build_psd(SCENE, resources=[(1000, b"odd"), (1058, exif)])).taken_at == "2020-01-02 03:04:05"


def test_psd_without_composite_is_rejected():
    with pytest.raises(ImageError, match="Maximize Compatibility"):
        decode_image(build_psd(SCENE, resources=[(1057, b"\0\0\0\1\0")]))


def test_psd_is_marked_as_layered():
    assert load_high_res(build_psd(SCENE), 64).encoding.has_raw_data


@needs_jxl
@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("u2", 65535), ("f4", 1)])
def test_jpeg_xl_gray_and_alpha_samples_are_scaled(dtype, white):
    from sqlcbir.imaging.codecs.jxl import _build_image

    data = (np.array([0.2, 1, 0.4, 0]) * white).astype(dtype).tobytes()
    assert np.asarray(_build_image("LA", 2, 1, data)).tolist() == [[[51, 255], [102, 0]]]


@needs_jxl
@pytest.mark.parametrize(("padding_size", "expected"), [(0, "2020-01-02 03:04:05"), (40 << 20, None)])
def test_jpeg_xl_compressed_exif_is_read_up_to_size_limit(padding_size, expected):
    brotli = pytest.importorskip("brotli")
    import pillow_jxl  # noqa: F401

    exif = (
        bytes(4)
        + build_exif_block(DateTimeOriginal="2020:01:02 03:04:05").removeprefix(b"Exif\0\0")
        + bytes(padding_size)
    )
    boxes = [
        b"JXL \r\n\x87\n",
        b"ftypjxl \0\0\0\0jxl ",
        b"brobExif" + brotli.compress(exif, quality=1),
        b"jxlc" + encode_image(SCENE, "JXL", lossless=True, effort=1, use_container=False),
    ]
    assert decode_image(b"".join((len(box) + 4).to_bytes(4) + box for box in boxes)).taken_at == expected


@needs_raw
def test_monochrome_dng_decodes_to_srgb_gray():
    gray = np.asarray(make_scene(180, 120).convert("L")) * 0.7 + 20
    linear = (((gray / 255 + 0.055) / 1.055) ** 2.4 * 65535).astype(np.uint16)
    tags = [(50706, "B", 4, b"\1\4\0\0"), (50717, "I", 1, 65535)]
    tifffile.imwrite(file := io.BytesIO(), linear, photometric=34892, extratags=tags)
    assert np.abs(decode_image(file.getvalue()).pixels[..., 0] - gray).mean() < 1.5


@needs_raw
@pytest.mark.parametrize("failure", ["unsupported codec", "corrupt data"])
def test_raw_with_undecodable_preview_is_demosaiced(failure, monkeypatch):
    import rawpy

    class RawWithH265Preview(rawpy.RawPy):
        def extract_thumb(self):
            raise NotImplementedError

    def open_raw(file):
        raw = RawWithH265Preview()
        raw.open_buffer(file)
        return raw

    content = build_dng(make_scene(), Image.new("RGB", (600, 400), "green"))
    if failure == "unsupported codec":
        monkeypatch.setattr(rawpy, "imread", open_raw)
    else:
        content = content.replace(b"\xff\xda\0\x0c\x03\x01", b"\xff\xda\0\x0c\x03\x09")  # An undefined component ID.
    assert np.corrcoef(decode_image(content).pixels.ravel(), decode_image(make_scene()).pixels.ravel())[0, 1] > 0.95


@pytest.mark.parametrize(
    ("case", "min_score"),
    [
        ("hdr-png", 0.93),
        ("deep-black", 0.85),
        ("colour-12bit", 0.93),
        ("white-is-zero", 0.97),
        ("float-colour", 0.93),
        ("jpeg2000", 0.93),
        pytest.param("jxl-grey-alpha-16bit", 0.93, marks=needs_jxl),
        pytest.param("monochrome-dng", 0.97, marks=needs_raw),
    ],
)
def test_reported_file_matches_reference(case, min_score, dataset_directory):
    directory = dataset_directory / "reported/decode" / case
    collection = Collection(apsw.Connection(":memory:"))
    collection.ingest(directory / "images", workers=1, lookup=False)
    (match,) = collection.search(directory / "reference.png")
    assert match.score >= min_score


@needs_jxl
def test_reported_jpeg_xl_has_timestamp_from_compressed_box(dataset_directory):
    pytest.importorskip("brotli")
    connection = apsw.Connection(":memory:")
    Collection(connection).ingest(dataset_directory / "reported/decode/jxl-compressed-metadata/images", workers=1)
    assert connection.execute("SELECT taken_at FROM cbir_images").fetchall() == [("2001-02-03 04:05:06",)]


def test_jpeg_2000_icc_profile_is_applied():
    profile = build_icc_profile(((0.6097, 0.3111, 0.0195), (0.2053, 0.6257, 0.0609), (0.1492, 0.0632, 0.7446)), 2.2)
    content = FILES["jp2"][1]
    header_start, box_start = content.index(b"jp2h") - 4, content.index(b"colr") - 4
    box = struct.pack(">I4s3B", 11 + len(profile), b"colr", 2, 0, 0) + profile
    header = content[header_start + 4 : box_start] + box
    content = content[:header_start] + (len(header) + 4).to_bytes(4) + header + content[box_start + 15 :]
    assert np.array_equal(decode_image(content).pixels, decode_image(encode_image(SCENE, icc_profile=profile)).pixels)


@pytest.mark.skipif(not shutil.which("convert"), reason="needs ImageMagick")
@pytest.mark.parametrize("options", ["-depth 16 jp2:-", "-depth 10 j2k:-", "-depth 12 -alpha set jp2:-"])
def test_deep_jpeg_2000_keeps_white_and_opaque_samples(options):
    pixels = np.array(SCENE)
    pixels[:20, :20], pixels[:20, 20:40] = 255, 0
    command, png = ["convert", "png:-", *options.split()], encode_image(Image.fromarray(pixels))
    content = subprocess.run(command, input=png, capture_output=True, check=True).stdout
    assert np.abs(decode_image(content).pixels - pixels.astype(int)).max() <= 1
