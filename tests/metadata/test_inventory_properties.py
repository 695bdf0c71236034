"""Seeded property tests: random additions always keep a file."""

import functools
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, TiffTags

from sqlcbir.imaging.formats import detect_format_from_content
from sqlcbir.imaging.full_resolution import load_high_res
from sqlcbir.matching.quality.comparison import compare_contents
from sqlcbir.metadata.inventory import build_inventory
from tests.metadata import containers
from tests.support.synthetic_images import encode_to_bytes, make_shapes_image

IMAGE = make_shapes_image(1, (32, 24))
FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "GIF", "BMP"]
ASSIGNED_TAGS = {*ExifTags.TAGS, *TiffTags.TAGS_V2}

# A payload has a letter, so that it is not padding.
payloads = st.builds(lambda head, tail: head + b"q" + tail, st.binary(max_size=20), st.binary(max_size=20))
identifiers = st.text(string.ascii_lowercase, min_size=4, max_size=4).map(lambda name: "z" + name[1:])
four_character_codes = identifiers.map(str.encode)
unassigned_tags = st.integers(0x0300, 0xFFFE).filter(lambda tag: tag not in ASSIGNED_TAGS and tag >> 8 != 0xEA)
tag_values = st.one_of(payloads, identifiers, st.integers(0, 2**31), st.floats(0.5, 1000))


@functools.cache
def encode_without_metadata(kind):
    return encode_to_bytes(IMAGE, kind)


@functools.cache
def load_baseline(kind):
    return load_high_res(encode_without_metadata(kind), 32)


def encode_with_tag(kind, pointer_tag, tag, value):
    exif = Image.Exif()
    exif.update({pointer_tag: {tag: value}} if pointer_tag else {tag: value})
    return encode_to_bytes(IMAGE, kind, exif=exif.tobytes())


def encode_with_property(kind, namespace, name, value, is_attribute):
    declaration = f'xmlns:p="{namespace}"'
    if is_attribute:
        packet = containers.build_xmp(f'{declaration} p:{name}="{value}"')
    else:
        packet = containers.build_xmp(declaration, f"<p:{name}><rdf:Bag><rdf:li>{value}</rdf:li></rdf:Bag></p:{name}>")
    if kind == "PNG":
        return containers.insert_png_chunk(
            encode_without_metadata(kind), b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + packet
        )
    return encode_to_bytes(IMAGE, kind, **({"tiffinfo": {700: packet}} if kind == "TIFF" else {"xmp": packet}))


def insert_segment(segment):
    return containers.insert_jpeg_segments(encode_without_metadata("JPEG"), [segment])


metadata_formats = st.sampled_from(FORMATS[:5])
namespaces = st.sampled_from(["http://ns.adobe.com/xap/1.0/", "http://ns.adobe.com/tiff/1.0/", "urn:other"])
EXTENDED_FILES = {
    "segment": st.tuples(st.sampled_from([*range(0xE0, 0xF0), 0xFE]), payloads).map(insert_segment),
    "IPTC dataset": st.builds(containers.build_iptc_segment, st.integers(1, 255), payloads).map(insert_segment),
    "resource": st.builds(containers.build_resource_segment, st.integers(1062, 9999), payloads).map(insert_segment),
    "PNG chunk": st.builds(
        containers.insert_png_chunk, st.just(encode_without_metadata("PNG")), four_character_codes, payloads
    ),
    "PNG text": st.builds(
        lambda keyword, text: containers.insert_png_chunk(
            encode_without_metadata("PNG"), b"tEXt", keyword + b"\0" + text
        ),
        four_character_codes,
        payloads,
    ),
    "WebP chunk": st.builds(
        containers.append_webp_chunk, st.just(encode_without_metadata("WEBP")), four_character_codes, payloads
    ),
    "GIF extension": st.builds(
        containers.append_gif_extension,
        st.just(encode_without_metadata("GIF")),
        st.sampled_from([1, 0xFE, 0xFF]),
        payloads,
    ),
    "box": st.builds(containers.build_box, four_character_codes | st.just(b"free"), payloads).map(
        lambda box: encode_without_metadata("AVIF") + box
    ),
    "tag": st.builds(
        encode_with_tag, metadata_formats, st.sampled_from([0, 0x8769, 0x8825]), unassigned_tags, tag_values
    ),
    "XMP property": st.builds(
        encode_with_property, metadata_formats, namespaces, identifiers, identifiers, st.booleans()
    ),
    "trailing bytes": st.builds(
        lambda kind, data: encode_without_metadata(kind) + data, st.sampled_from(FORMATS), payloads
    ),
}


@pytest.mark.parametrize("addition", EXTENDED_FILES)
@given(data=st.data())
def test_random_addition_prevents_deletion_of_only_the_extended_file(addition, data):
    content = data.draw(EXTENDED_FILES[addition])
    extended, baseline = load_high_res(content, 32), load_baseline(detect_format_from_content(content[:64]).upper())
    advantages = list(compare_contents(extended, baseline))
    assert any(advantage.prevents_deletion for advantage in advantages)
    assert all(advantage.description.isprintable() and len(advantage.description) < 300 for advantage in advantages)
    assert list(compare_contents(baseline, extended)) == []


def test_icc_segment_without_profile_data_is_an_item():
    inventory = build_inventory(insert_segment((0xE2, b"ICC_PROFILE\0q")), "JPEG")
    assert [item.label for item in inventory.items] == ["JPEG segment APP2 ICC_PROFILE"]


@pytest.mark.parametrize(("suffix", "expected"), [(b"", []), (b"a note", ["JPEG segment APP0 JFXX"])])
def test_jfif_thumbnail_is_an_item_only_with_other_data(suffix, expected):
    content = insert_segment((0xE0, b"JFXX\0\x10" + encode_without_metadata("JPEG") + suffix))
    assert [item.label for item in build_inventory(content, "JPEG").items] == expected
