"""The parsers on mutations of valid files, and on files whose counts and lengths are crafted to be expensive."""

import contextlib
import functools
import math
import struct
import time
import zlib
from dataclasses import astuple

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from sqlcbir.imaging.formats import detect_format_from_content
from sqlcbir.metadata.inventory import build_inventory
from sqlcbir.metadata.inventory.items import InventoryBuilder
from sqlcbir.metadata.inventory.png import iterate_png_chunks
from sqlcbir.metadata.reader import read_photo_metadata
from tests.metadata.containers import build_box, build_iptc_segment, insert_png_chunk, read_inventory
from tests.metadata.metadata_files import (
    ALL_TAGS,
    CRW_FILE,
    RAW_FILES,
    Tag,
    build_bag,
    build_jpeg,
    build_packet,
    build_tiff,
)
from tests.support.encoded_images import encode_image

IMAGE = Image.new("RGBA", (4, 4), "#10203040")
PACKET = build_packet(
    'xmp:Rating="5" exif:GPSLatitude="1,0N" exif:GPSLongitude="2,0E" exif:FNumber="28/10"',
    build_bag("dc:subject", "Ana", "чай") + build_bag("lr:hierarchicalSubject", "People|Ana"),
)
TAGS = ALL_TAGS | {
    Tag.UserComment: bytearray(b"UNICODE\0a\0b\0"),
    Tag.FNumber: [(2, 1)],
    Tag.DateTimeOriginal: b"2020:01:02 03:04:05\0",
}
RESOURCES = build_iptc_segment(25, b"Ana")[1].removeprefix(b"Photoshop 3.0\0")
EXTREME_INTEGERS = [
    b"\0",
    b"\1",
    b"\xff",
    b"\0\0",
    b"\xff\xff",
    bytes(4),
    b"\xff" * 4,
    b"\x7f\xff\xff\xff",
    b"\xff" * 8,
]


def insert_compressed_text(png, keyword, text):
    return insert_png_chunk(png, b"zTXt", keyword + b"\0\0" + zlib.compress(text))


def insert_resources(png, resources):
    return insert_compressed_text(png, b"Raw profile type 8bim", b"\n8bim\n1\n" + resources.hex().encode())


@functools.cache
def build_valid_files():
    """Return a small file of each container, with each kind of metadata that it can hold."""
    exif, second_frame = b"Exif\0\0" + build_tiff(TAGS), {"save_all": True, "append_images": [IMAGE.convert("L")]}
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    png = encode_image(IMAGE, "PNG", exif=exif, icc_profile=profile)
    jxl_boxes = {b"JXL ": b"\r\n\x87\n", b"ftyp": b"jxl ", b"Exif": bytes(4) + build_tiff(TAGS), b"jxlc": b"\xff\x0a"}
    return RAW_FILES | {
        "JPEG": build_jpeg(TAGS, PACKET, [(25, b"Ana"), (55, b"20200102")], False),
        "PNG": insert_png_chunk(insert_resources(png, RESOURCES), b"iTXt", b"XML:com.adobe.xmp" + bytes(5) + PACKET),
        "WebP": encode_image(IMAGE, "WEBP", exif=exif, xmp=PACKET, **second_frame),
        "AVIF": encode_image(IMAGE, "AVIF", exif=exif, xmp=PACKET),
        "TIFF": encode_image(IMAGE, "TIFF", tiffinfo={Tag.Make: "Acme", Tag.XMLPacket: PACKET}, **second_frame),
        "GIF": encode_image(IMAGE, "GIF", comment=b"text", **second_frame),
        "BMP": encode_image(IMAGE, "BMP"),
        "JPEG XL": b"".join(build_box(*box) for box in jxl_boxes.items()),
        "Photoshop": b"8BPS" + bytes(26) + len(RESOURCES).to_bytes(4) + RESOURCES,
        "CRW": CRW_FILE,
    }


def mutate_file(original, random):
    """Overwrite some fields with extreme values, random bytes or other parts of the file. Sometimes truncate it."""
    content = bytearray(original)
    for _ in range(random.randint(1, 4)):
        start, source = random.randrange(len(content)), random.randrange(len(content))
        data = random.choice([random.choice(EXTREME_INTEGERS), random.randbytes(1), content[source : source + 12]])
        content[start : start + len(data)] = data
    if original.startswith(b"\x89PNG"):  # A wrong CRC would stop the parser before the chunk's payload.
        with contextlib.suppress(ValueError):
            for name, payload in iterate_png_chunks(InventoryBuilder(0), bytes(content)):
                content[payload.stop : payload.stop + 4] = zlib.crc32(name + content[payload]).to_bytes(4)
    return bytes(content[: random.randrange(len(content)) if random.random() < 0.2 else None])


def test_unmutated_files_are_parsed_to_their_ends():
    for name, content in build_valid_files().items():
        inventory, metadata = read_inventory(content), read_photo_metadata(content)
        assert not inventory.is_damaged, name
        assert metadata.make or metadata.keywords or name in ("GIF", "BMP"), name


@given(random=st.randoms(use_true_random=True))
def test_mutated_file_gives_an_inventory_with_printable_labels(random):
    for original in build_valid_files().values():
        if (format_name := detect_format_from_content(original[:64])) != "RAW":
            inventory = build_inventory(mutate_file(original, random), format_name)
            assert all(item.label.isascii() and item.label.isprintable() for item in inventory.items)
            assert inventory.items or not inventory.is_damaged


@given(random=st.randoms(use_true_random=True))
def test_mutated_file_gives_only_valid_metadata(random):
    for original in build_valid_files().values():
        metadata = read_photo_metadata(mutate_file(original, random))
        for value in *astuple(metadata), *metadata.keywords, *metadata.people:
            if isinstance(value, str):
                assert value.encode()
                assert "\0" not in value
            elif isinstance(value, int | float):
                assert math.isfinite(value)
        assert (metadata.latitude is None) == (metadata.longitude is None)
        assert abs(metadata.latitude or 0) <= 90
        assert abs(metadata.longitude or 0) <= 180
        assert metadata.private_keywords <= set(metadata.keywords)


def build_heif_with_shared_property(name, item_ids, association_count):
    """Return a file in which each of `item_ids` refers `association_count` times to one property of 4 MB."""
    entries = [struct.pack(">HB", item_id, association_count) + b"\1" * association_count for item_id in item_ids]
    associations = build_box(b"ipma", bytes(4) + len(entries).to_bytes(4) + b"".join(entries))
    boxes = {
        b"pitm": bytes(4) + b"\0\1",
        b"iinf": bytes(6),
        b"iloc": bytes(8),
        b"iprp": build_box(b"ipco", build_box(name, bytes(4 << 20))) + associations,
    }
    meta = build_box(b"meta", bytes(4) + b"".join(build_box(*box) for box in boxes.items()))
    return build_box(b"ftyp", b"avif") + meta


PNG, LONG_NAME = encode_image(IMAGE, "PNG"), b"a" * 1_000_000
CRAFTED_FILES = {
    "property of one item": lambda: build_heif_with_shared_property(b"pixi", [1] * 100, 255),
    "property of many items": lambda: build_heif_with_shared_property(b"auxC", range(20_000), 1),
    "encoder's version": lambda: insert_compressed_text(PNG, b"comment", b"Optimized by JPEGmini " + b"1" * 100_000),
    "long XMP name": lambda: insert_compressed_text(
        PNG, b"XML:com.adobe.xmp", b"<%s>%s</%s>" % (LONG_NAME, b"<b/>" * 20_000, LONG_NAME)
    ),
}


@pytest.mark.parametrize("name", CRAFTED_FILES)
def test_time_is_not_quadratic_in_the_size_of_a_crafted_file(name):
    content, start_time = CRAFTED_FILES[name](), time.process_time()
    read_inventory(content)
    assert time.process_time() - start_time < 3  # A quadratic parser takes over 10 s, and a linear one 0.2 s.


def test_resources_beyond_the_limit_are_not_read(monkeypatch):
    content = insert_resources(PNG, b"8BIM\x07\xd0\0\0\0\0\0\0" * 200 + RESOURCES)
    assert read_photo_metadata(content).keywords == ("Ana",)
    monkeypatch.setattr("sqlcbir.metadata.inventory.items._MAX_RECORD_COUNT", 100)
    assert read_photo_metadata(content).keywords == ()
