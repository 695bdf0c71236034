import io
import shutil
import struct
import subprocess

import pytest
from PIL import Image

from sqlcbir.imaging.decode import decode_image
from tests.support.encoded_images import encode_image, make_scene

IPTC_TAGS = ["-IPTC:DateCreated=1987:06:05", "-IPTC:TimeCreated=04:03:02+01:00"]
XMP_TAG = "-XMP-photoshop:DateCreated=1999:01:02 03:04:05"


def build_jpeg(datasets, trailer=b""):
    block = b"".join(struct.pack(">3BH", 0x1C, 2, key, len(value)) + value for key, value in datasets.items()) + trailer
    payload = b"Photoshop 3.0\0" + b"8BIM" + struct.pack(">HHI", 1028, 0, len(block)) + block
    output = io.BytesIO()
    Image.new("RGB", (8, 8)).save(output, "JPEG", extra=b"\xff\xed" + struct.pack(">H", len(payload) + 2) + payload)
    return output.getvalue()


@pytest.mark.parametrize(
    ("datasets", "expected"),
    [
        ({55: b"19870605", 60: b"040302-0800"}, "1987-06-05 04:03:02"),
        ({55: b"1987-06-05", 60: b"04:03"}, "1987-06-05 04:03:00"),
        ({55: b"19870605", 62: b"20240102"}, "1987-06-05 00:00:00"),
        ({55: b"19870600", 60: b"000000+0000"}, "1987-06-01 00:00:00"),
        ({55: b"19870000"}, "1987-01-01 00:00:00"),
        ({55: b"00000000", 62: b"20240102", 63: b"030405"}, "2024-01-02 03:04:05"),
        ({55: b"\xff unknown", 60: b"040302"}, None),
    ],
)
@pytest.mark.parametrize("trailer", [b"", b"\x1c\x02\x78\x7f\xfftruncated"])
def test_capture_time_is_read_from_iptc(datasets, trailer, expected):
    assert decode_image(build_jpeg(datasets, trailer)).taken_at == expected


@pytest.mark.skipif(not shutil.which("exiftool"), reason="needs ExifTool")
@pytest.mark.parametrize(
    ("image_format", "tags"),
    [
        *((image_format, IPTC_TAGS) for image_format in ("JPEG", "TIFF")),
        ("JPEG", [*IPTC_TAGS, XMP_TAG]),
        ("JPEG", [*IPTC_TAGS, XMP_TAG, "-IPTCDigest=new"]),
        *((image_format, [*IPTC_TAGS, XMP_TAG, f"-IPTCDigest={'1' * 32}"]) for image_format in ("JPEG", "TIFF")),
        ("JPEG", [*IPTC_TAGS, XMP_TAG, "-EXIF:DateTimeOriginal=2001:02:03 04:05:06"]),
        ("JPEG", [*IPTC_TAGS, "-EXIF:CreateDate=2001:02:03 04:05:06"]),
    ],
)
def test_capture_time_equals_exiftool_mwg_tag(tmp_path, image_format, tags):
    path = tmp_path / f"a.{image_format}"
    path.write_bytes(encode_image(make_scene(20, 20), image_format))
    subprocess.run(["exiftool", "-q", *tags, path], check=True)
    command = ["exiftool", "-s3", "-d", "%Y-%m-%d %H:%M:%S", "-MWG:DateTimeOriginal", path]
    assert decode_image(path).taken_at == subprocess.check_output(command, text=True).strip()


@pytest.mark.skipif(not shutil.which("exiftool"), reason="needs ExifTool")
def test_capture_time_is_read_from_iptc_that_exiftool_wrote_to_png(tmp_path):
    path = tmp_path / "a.png"
    path.write_bytes(encode_image(make_scene(20, 20), "PNG"))
    subprocess.run(["exiftool", "-q", "-m", *IPTC_TAGS, path], check=True)
    assert decode_image(path).taken_at == "1987-06-05 04:03:02"
