"""Known answers for the inventory, and comparisons with ExifTool and ImageMagick."""

import io
import json
import shutil
import struct
import subprocess
import tracemalloc
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms
from PIL.TiffImagePlugin import IFDRational

from benchmarks import exports
from sqlcbir.metadata.inventory import build_inventory
from tests.metadata import containers
from tests.metadata.containers import find_missing_labels, insert_jpeg_segments, insert_png_chunk, read_inventory
from tests.support.encoded_images import build_png_chunk
from tests.support.synthetic_images import encode_to_bytes, make_shapes_image

Tag = ExifTags.Base
IMAGE = make_shapes_image(1, (64, 48))
JPEG, PNG = encode_to_bytes(IMAGE, "JPEG"), encode_to_bytes(IMAGE)
METADATA_FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"]
ALL_FORMATS = [*METADATA_FORMATS, "GIF", "BMP"]
DUBLIN_CORE = 'xmlns:dc="http://purl.org/dc/elements/1.1/"'
needs_exiftool = pytest.mark.skipif(not shutil.which("exiftool"), reason="needs ExifTool")


def build_exif(byte_order=">", **tags):
    exif = Image.Exif()
    exif.endian = byte_order
    exif[Tag.Make] = "Camera"
    exif[Tag.ExifOffset] = {
        Tag.FNumber: IFDRational(28, 10),
        Tag.ISOSpeedRatings: 400,
        Tag.MakerNote: bytes(range(256)) * 8,
    }
    exif[Tag.GPSInfo] = {1: "S", 2: tuple(map(IFDRational, (33, 51, 24)))}
    exif.update({Tag[name]: value for name, value in tags.items()})
    return exif.tobytes()


def list_labels(content):
    return [item.label for item in read_inventory(content).items]


def build_xmp_jpeg(attributes, elements=""):
    return insert_jpeg_segments(JPEG, [containers.build_xmp_segment(attributes, elements)])


@pytest.mark.parametrize("kind", ALL_FORMATS)
@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_file_without_metadata_has_no_items(kind, mode):
    image = IMAGE.convert("RGB" if (kind, mode) == ("JPEG", "RGBA") else mode)
    if image.mode == "RGBA":
        image.putalpha(IMAGE.convert("L"))
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    inventory = read_inventory(encode_to_bytes(image, kind, icc_profile=profile, dpi=(300, 300)) + bytes(40))
    assert (inventory.items, inventory.is_damaged) == ((), False)


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF"])
def test_frames_are_not_items(kind):
    assert (
        list_labels(
            encode_to_bytes(IMAGE, kind, save_all=True, append_images=[make_shapes_image(2, IMAGE.size)], loop=0)
        )
        == []
    )


@pytest.mark.parametrize("kind", METADATA_FORMATS)
def test_exif_is_equal_across_containers_and_byte_orders(kind):
    original, export = (
        encode_to_bytes(IMAGE, "JPEG", exif=build_exif("<")),
        encode_to_bytes(IMAGE, kind, exif=build_exif(">")),
    )
    assert len(list_labels(export)) == 6
    assert find_missing_labels(export, original) == find_missing_labels(original, export) == []
    assert find_missing_labels(export, encode_to_bytes(IMAGE, "JPEG", exif=build_exif(Make="Other"))) == ["EXIF Make"]


def test_xmp_is_equal_across_serialisations_but_not_across_namespaces():
    attribute = build_xmp_jpeg('xmlns:a="urn:one" a:City="Oslo"')
    assert find_missing_labels(attribute, build_xmp_jpeg('xmlns:b="urn:one"', "<b:City> Oslo </b:City>")) == []
    assert find_missing_labels(attribute, build_xmp_jpeg('xmlns:a="urn:two" a:City="Oslo"')) == ["XMP a:City"]


@pytest.mark.parametrize(("array_type", "expected"), [("Bag", []), ("Seq", ["XMP dc:creator"])])
def test_the_order_of_an_xmp_array_counts_only_in_a_sequence(array_type, expected):
    template = f"<dc:creator><rdf:{array_type}><rdf:li>%s</rdf:li><rdf:li>%s</rdf:li></rdf:{array_type}></dc:creator>"
    first, second = (build_xmp_jpeg(DUBLIN_CORE, template % order) for order in [("a", "b"), ("b", "a")])
    assert find_missing_labels(first, second) == expected


@pytest.mark.parametrize(
    ("keeper_captured_at", "expected"),
    [(None, ["EXIF DateTime"]), ("2021-01-01 00:00:00", ["EXIF DateTime"]), ("2019-01-01 00:00:00", [])],
)
def test_a_modification_time_counts_unless_the_keeper_has_an_earlier_capture_time(keeper_captured_at, expected):
    export = encode_to_bytes(IMAGE, "JPEG", exif=build_exif(DateTime="2020:01:01 00:00:00"))
    assert (
        find_missing_labels(export, encode_to_bytes(IMAGE, "JPEG", exif=build_exif()), keeper_captured_at) == expected
    )


def build_png(header, stream):
    return PNG[:8] + build_png_chunk(b"IHDR", header) + build_png_chunk(b"IDAT", stream) + build_png_chunk(b"IEND", b"")


def build_avif_with_unreferenced_bytes():
    avif = encode_to_bytes(IMAGE, "AVIF")
    start = avif.index(b"mdat") - 4
    return avif[:start] + containers.build_box(b"mdat", avif[start + 8 :] + b"hidden")


def build_bmp_with_a_fourth_sample():
    return b"BM" + struct.pack("<I4xIIiiHH24x", 58, 54, 40, 1, 1, 1, 32) + bytes([1, 2, 3, 4])


GRAY_HEADER = struct.pack(">IIBBBBB", 2, 2, 8, 0, 0, 0, 0)
ITEMS = {
    "bytes between JPEG segments": lambda: JPEG[:20] + b"hidden" + JPEG[20:],
    "data after the JFIF header": lambda: insert_jpeg_segments(JPEG, [(0xE0, JPEG[6:20] + b"hidden")]),
    "unreferenced bytes in EXIF": lambda: encode_to_bytes(IMAGE, "JPEG", exif=Image.Exif().tobytes() + b"hidden"),
    "unparsable EXIF": lambda: insert_jpeg_segments(JPEG, [(0xE1, b"Exif\0\0hidden")]),
    "unparsable XMP": lambda: encode_to_bytes(IMAGE, "JPEG", xmp=b'<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>'),
    "an XML comment in XMP": lambda: build_xmp_jpeg("", "<!-- hidden -->"),
    "an invalid ICC profile": lambda: encode_to_bytes(IMAGE, "JPEG", icc_profile=b"hidden"),
    "a JPEG comment": lambda: encode_to_bytes(IMAGE, "JPEG", comment="Created with GIMP by Grandmother"),
    "Photoshop resource 2000": lambda: insert_jpeg_segments(JPEG, [containers.build_resource_segment(2000, b"path")]),
    "CMYK samples": lambda: encode_to_bytes(IMAGE.convert("CMYK"), "JPEG"),
    "16-bit samples": lambda: encode_to_bytes(Image.fromarray(np.full((4, 4), 300, np.uint16))),
    "32-bit samples": lambda: encode_to_bytes(IMAGE.convert("F"), "TIFF"),
    "PNG chunk gAMA": lambda: insert_png_chunk(PNG, b"gAMA", struct.pack(">I", 100_000)),
    "PNG text exif:Artist": lambda: insert_png_chunk(PNG, b"tEXt", b"exif:Artist\0Grandmother"),
    "PNG text ??2J?": lambda: insert_png_chunk(PNG, b"tEXt", b"\x1b[2J\n\0text"),
    "surplus image data": lambda: build_png(GRAY_HEADER, zlib.compress(bytes(6)) + b"hidden"),
    "unreferenced bytes": build_avif_with_unreferenced_bytes,
    "WebP chunk VP8": lambda: containers.append_webp_chunk(encode_to_bytes(IMAGE, "WEBP"), b"VP8 ", b"a second image"),
    "an extra sample that is not alpha": build_bmp_with_a_fourth_sample,
}


@pytest.mark.parametrize("label", ITEMS)
def test_single_item_has_expected_label(label):
    assert list_labels(ITEMS[label]()) == [label]


@pytest.mark.parametrize(
    ("keyword", "is_missing"), [("exif:Make", False), ("exif:Artist", True), ("dataset:class", True), ("Make", True)]
)
def test_png_text_is_redundant_only_if_it_repeats_the_same_tag(keyword, is_missing):
    png = insert_png_chunk(PNG, b"tEXt", keyword.encode() + b"\0Camera")
    assert bool(find_missing_labels(png, encode_to_bytes(IMAGE, "JPEG", exif=build_exif()))) == is_missing


def test_a_second_exif_segment_is_listed_too():
    first = encode_to_bytes(IMAGE, "JPEG", exif=build_exif())
    assert find_missing_labels(insert_jpeg_segments(first, [(0xE1, build_exif(Make="B"))]), first) == ["EXIF Make"]


def test_deep_samples_are_compared_by_value():
    first, second = (encode_to_bytes(Image.fromarray(np.full((4, 4), level, np.uint16))) for level in (300, 301))
    assert find_missing_labels(first, second) == ["16-bit samples"]
    assert find_missing_labels(first, insert_png_chunk(first, b"tEXt", b"Title\0Scan")) == []


@pytest.mark.parametrize("kind", ALL_FORMATS)
def test_a_truncated_file_is_damaged_and_is_an_item(kind):
    content = encode_to_bytes(IMAGE, kind)
    assert read_inventory(content[:-20]).is_damaged
    assert find_missing_labels(content[:-20], content)


def test_a_png_with_a_wrong_crc_or_too_few_rows_is_damaged():
    assert read_inventory(PNG[:100] + bytes([PNG[100] ^ 1]) + PNG[101:]).is_damaged
    assert read_inventory(build_png(GRAY_HEADER, zlib.compress(bytes(3)))).is_damaged


@pytest.mark.parametrize("kind", ["RAW", "JPEG XL", "Photoshop"])
def test_data_that_is_not_parsed_is_only_in_an_identical_file(kind):
    first, same, second = (build_inventory(b"\xff\x0a" + data, kind) for data in (b"one", b"one", b"two"))
    assert (len(first.find_missing_items(second)), first.find_missing_items(same)) == (1, [])


def build_overlapping_tiff():
    entries = b"".join(struct.pack("<HHII", 40_000 + index, 7, 1_000_000, 8) for index in range(20_000))
    return b"II*\0" + struct.pack("<IH", 8, 20_000) + entries + bytes(1_000_000)


@pytest.mark.parametrize(
    "build",
    [
        build_overlapping_tiff,
        lambda: insert_png_chunk(PNG, b"zTXt", b"Title\0\0" + zlib.compress(bytes(80 << 20), 1)),
        lambda: insert_png_chunk(PNG, b"tEXt", b"XML:com.adobe.xmp\0<a>" + b"<b/>" * 1_000_000 + b"</a>"),
    ],
    ids=["overlapping tags", "a zlib bomb", "a million XML elements"],
)
def test_parsing_stops_at_its_budget_and_prevents_deletion(build):
    content = build()
    tracemalloc.start()
    try:
        labels, (_, peak_bytes) = list_labels(content), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert labels == ["more metadata than can be compared"]
    assert peak_bytes < 200 << 20


def test_a_cycle_of_directories_is_read_once():
    tiff = b"II*\0" + struct.pack("<IHHHI4sI", 8, 1, Tag.Artist, 2, 4, b"Ann", 8)
    assert list_labels(tiff) == ["EXIF Artist"]


EXIFTOOL_ASSIGNMENTS = {
    "-EXIF:LensModel=50mm": "EXIF LensModel",
    "-IFD0:Artist=Ann": "EXIF Artist",
    "-GPS:GPSAltitude=12": "EXIF GPSAltitude",
    "-XMP-dc:Subject=harbour": "XMP dc:subject",
    "-XMP-iptcExt:PersonInImage=Ann": "XMP Iptc4xmpExt:PersonInImage",
}


@needs_exiftool
@pytest.mark.parametrize("kind", [*METADATA_FORMATS, "GIF"])
def test_exactly_the_tags_that_exiftool_writes_are_listed(tmp_path, kind):
    path = tmp_path / f"photo.{kind.lower()}"
    IMAGE.save(path)
    subprocess.run(["exiftool", "-q", "-m", *EXIFTOOL_ASSIGNMENTS, path], check=True)
    expected = [label for label in EXIFTOOL_ASSIGNMENTS.values() if kind != "GIF" or label.startswith("XMP")]
    assert sorted(list_labels(path.read_bytes())) == sorted(expected)


@needs_exiftool
def test_the_gps_tags_and_iptc_datasets_of_real_photos_are_those_that_exiftool_reads(dataset_directory):
    command = ["exiftool", "-q", "-json", "-a", "-u", "-G1", "-GPS:all", "-IPTC:all", dataset_directory / "metadata"]
    records = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    assert len(records) > 10
    for record in records:
        with open(record["SourceFile"], "rb") as file:
            labels = set(list_labels(file.read()))
        names = {name for name, value in record.items() if value not in ("", "Unknown ()")}
        names -= {"GPS:GPSVersionID", "IPTC:CodedCharacterSet"}
        names = {name for name in names if not name.endswith("RecordVersion")}
        for group, prefix in ("GPS:", "EXIF GPS"), ("IPTC:", "IPTC "):
            expected_count = sum(name.startswith(group) for name in names)
            assert sum(label.startswith(prefix) for label in labels) == expected_count, record


@pytest.mark.parametrize(("exporter", "program"), [("Pillow", None), ("ImageMagick", "convert"), ("ffmpeg", "ffmpeg")])
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_an_export_adds_no_items(tmp_path, exporter, program, suffix):
    if program and not shutil.which(program):
        pytest.skip(f"needs {exporter}")
    source, target = tmp_path / "source.jpg", tmp_path / f"export.{suffix}"
    xmp = containers.build_xmp(f'{DUBLIN_CORE} dc:source="Album"')
    IMAGE.save(source, exif=build_exif(), xmp=xmp, comment="Harbour")
    exports.EXPORTERS[exporter](source, target, 32, preserves_metadata=True)
    assert exports.find_extra_labels(target, source) == []


def test_a_heic_has_its_metadata_but_not_its_thumbnail_or_alpha_as_items():
    heif = pytest.importorskip("pillow_heif", reason="needs the heic extra")
    image = make_shapes_image(1, (129, 97))
    image.putalpha(image.convert("L"))
    container = heif.from_pillow(image)
    container.info["thumbnails"] = [64]
    container.save(file := io.BytesIO(), exif=build_exif())
    assert sorted(list_labels(file.getvalue())) == sorted(
        list_labels(encode_to_bytes(IMAGE, "JPEG", exif=build_exif()))
    )
    container.add_from_pillow(IMAGE)
    container.save(file := io.BytesIO())
    assert "HEIF item hvc1" in list_labels(file.getvalue())


def test_the_gain_map_of_a_real_heic_is_an_item(dataset_directory):
    content = (dataset_directory / "formats/exif-samples/iphone_13_pro_max.HEIC").read_bytes()
    assert "auxiliary image hdrgainmap" in list_labels(content)
