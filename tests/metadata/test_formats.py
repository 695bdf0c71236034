import io
import mmap
import shutil
import struct
import subprocess
import zlib
from dataclasses import astuple

import pytest
from PIL import Image

from benchmarks.metadata_accuracy import find_differences, read_expected_fields
from sqlcbir.metadata.reader import read_photo_metadata
from tests.metadata.containers import build_box, build_extended_xmp_segments, insert_jpeg_segments, insert_png_chunk
from tests.metadata.metadata_files import (
    ALL_TAGS,
    CRW_FILE,
    NAMESPACES,
    RAW_FILES,
    build_jpeg,
    build_packet,
    build_tiff,
)
from tests.support.encoded_images import encode_image, make_scene

needs_exiftool = pytest.mark.skipif(not shutil.which("exiftool"), reason="needs ExifTool")
PNG = encode_image(Image.new("RGB", (8, 8)))
EXIF_ARGUMENTS = """
    Make=Fujifilm Model=X-Pro3 LensModel=XF35mm FocalLength=35.5 FocalLengthIn35mmFormat=53 FNumber=2.8 ISO=640
    ExposureTime=1/250 DateTimeOriginal=2020:01:02_03:04:05 OffsetTimeOriginal=-03:30 Artist=Zoë GPSLatitude=33.8568
    GPSLatitudeRef=S GPSLongitude=70.65 GPSLongitudeRef=W GPSAltitude=12.5 GPSAltitudeRef#=1
"""
XMP_ARGUMENTS = "Rating=4 Title=富士山 Description=مرحبا Subject=чай Subject=🌅 PersonInImage=José Country=Chile"
IPTC_ARGUMENTS = "CodedCharacterSet=UTF8 City=Ñuñoa Province-State=Santiago"


def encode_blank_file(suffix):
    if suffix == "psd":
        return b"8BPS" + struct.pack(">H6xHIIHH", 1, 1, 1, 1, 8, 1) + bytes(15)
    if suffix == "heic":
        pytest.importorskip("pillow_heif").from_pillow(make_scene(64, 64)).save(buffer := io.BytesIO())
        return buffer.getvalue()
    if suffix == "jxl":
        return (
            build_box(b"JXL ", b"\r\n\x87\n")
            + build_box(b"ftyp", b"jxl \0\0\0\0jxl ")
            + build_box(b"jxlc", b"\xff\x0a" + bytes(16))
        )
    return encode_image(make_scene(16, 16), Image.registered_extensions()[f".{suffix}"])


@needs_exiftool
@pytest.mark.parametrize(
    ("suffix", "groups"),
    [
        *((suffix, "EXIF XMP IPTC") for suffix in ("jpg", "png", "tif", "jp2", "psd")),
        *((suffix, "EXIF XMP") for suffix in ("webp", "avif", "heic", "jxl")),
        ("gif", "XMP"),
    ],
)
def test_fields_that_exiftool_wrote_are_read(tmp_path, suffix, groups):
    path = tmp_path / f"a.{suffix}"
    path.write_bytes(encode_blank_file(suffix))
    by_group = {"EXIF": EXIF_ARGUMENTS, "XMP": XMP_ARGUMENTS, "IPTC": IPTC_ARGUMENTS}
    tags = [f"-{group}:{tag.replace('_', ' ')}" for group in groups.split() for tag in by_group[group].split()]
    subprocess.run(["exiftool", "-q", "-m", *tags, path], check=True)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        metadata = read_photo_metadata(content)
    assert (metadata.rating, metadata.title, metadata.caption, metadata.country) == (4, "富士山", "مرحبا", "Chile")
    assert (metadata.keywords, metadata.people) == (("чай", "🌅"), ("José",))
    if "EXIF" in groups:
        assert astuple(metadata)[:9] == ("Fujifilm", "X-Pro3", "XF35mm", 35.5, 53, 2.8, 0.004, 640, "-03:30")
        assert astuple(metadata)[9:12] == pytest.approx((-33.8568, -70.65, -12.5))
        assert (metadata.creator, metadata.taken_at) == ("Zoë", "2020-01-02 03:04:05")
    if "IPTC" in groups:
        assert (metadata.city, metadata.state) == ("Ñuñoa", "Santiago")


@needs_exiftool
def test_people_are_read_from_regions_that_exiftool_wrote(tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(build_jpeg())
    tags = [
        "-XMP-mwg-rs:RegionInfo={RegionList=[{Name=Ana,Type=Face},{Name=Rex,Type=Pet},{Type=Face}]}",
        "-RegionInfoMP={Regions=[{PersonDisplayName=Bo},{PersonDisplayName=Ana}]}",
        "-PersonInImageWDetails={PersonName=Cy}",
        "-KeywordInfo={Hierarchy=[{Keyword=Places,Children=[{Keyword=Home}]},{Keyword=Dog}]}",
    ]
    subprocess.run(["exiftool", "-q", *tags, path], check=True)
    metadata = read_photo_metadata(path.read_bytes())
    assert metadata.people == ("Ana", "Bo", "Cy")
    assert (metadata.keywords, metadata.private_keywords) == (("Home", "Dog"), {"Home"})


@needs_exiftool
def test_fields_of_real_photos_equal_those_of_exiftool(dataset_directory):
    paths = [path for pattern in ("metadata/*", "camera/*", "extras/*/*") for path in dataset_directory.glob(pattern)]
    paths = [path for path in paths if path.name != "colorchart.dng"]  # ExifTool takes its APEX zeros for values.
    assert len(paths) > 20
    for path, expected_fields in zip(paths, read_expected_fields(paths), strict=True):
        assert find_differences(read_photo_metadata(path.read_bytes()), expected_fields) == {}, path


@pytest.mark.parametrize("name", RAW_FILES)
def test_exif_is_read_from_raw_container(name):
    metadata = read_photo_metadata(memoryview(RAW_FILES[name]))
    assert (metadata.make, metadata.iso, metadata.latitude, metadata.longitude) == ("Acme", 200, -10.5, 20)


def test_camera_and_time_are_read_from_crw():
    metadata = read_photo_metadata(CRW_FILE)
    assert (metadata.make, metadata.model, metadata.captured_at) == ("Canon", "D30", "2009-06-15 12:00:00")


def test_compressed_jpeg_xl_box_is_read():
    box = build_box(b"brob", b"xml " + pytest.importorskip("brotli").compress(build_packet('xmp:Rating="3"')))
    assert read_photo_metadata(encode_blank_file("jxl") + box).rating == 3


@pytest.mark.parametrize(("guid", "expected"), [("A" * 32, "x" * 50_000), ("B" * 32, None)], ids=["named", "stale"])
def test_extended_xmp_is_read_if_the_standard_packet_names_it(guid, expected):
    segments = build_extended_xmp_segments(f'{NAMESPACES} dc:description="{"x" * 50_000}"', part_size=20_000)
    content = insert_jpeg_segments(build_jpeg(xmp=build_packet(f'note:HasExtendedXMP="{guid}"')), segments[::-1])
    assert read_photo_metadata(content).caption == expected


def test_exif_that_spans_segments_is_joined():
    block = build_tiff(ALL_TAGS)
    content = insert_jpeg_segments(build_jpeg(), [(0xE1, b"Exif\0\0" + part) for part in (block[:30], block[30:])])
    assert read_photo_metadata(content).iso == 200


def test_raw_profile_after_an_oversized_png_chunk_is_read():
    content = insert_png_chunk(PNG, b"zTXt", b"XML:com.adobe.xmp\0\0" + zlib.compress(bytes(33 << 20), 1))
    profile = f"\nexif\n1\n{build_tiff(ALL_TAGS).hex()}\n".encode()
    content = insert_png_chunk(content, b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(profile))
    assert read_photo_metadata(content).make == "Acme"


def test_resources_after_one_of_lightroom_are_read():
    content = build_jpeg(iptc=[(90, b"Oslo")])
    foreign_resource = b"Photoshop 3.0\0AgHg\4\4\0\0\0\0\0\6\x1c\2\x5a\0\1X"
    assert read_photo_metadata(insert_jpeg_segments(content, [(0xED, foreign_resource)])).city == "Oslo"
