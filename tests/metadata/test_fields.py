import pytest
from PIL import ExifTags

from sqlcbir.metadata.reader import read_photo_metadata
from sqlcbir.metadata.record import PhotoMetadata
from tests.metadata.metadata_files import (
    ALL_TAGS,
    GPS_TAGS,
    build_bag,
    build_jpeg,
    build_packet,
    build_tiff,
    read_with_sidecars,
)

Tag = ExifTags.Base
TIME = b"2020:01:02 03:04:05\0"


def read_jpeg(**blocks):
    return read_photo_metadata(build_jpeg(**blocks))


@pytest.mark.parametrize(
    ("description", "is_digest_current", "expected"),
    [
        (b"exif", False, "exif"),
        (b"    ", None, "xmp"),
        (b"OLYMPUS DIGITAL CAMERA  ", True, "xmp"),
        (b"", False, "iptc"),
    ],
)
def test_caption_follows_the_metadata_working_group_order(description, is_digest_current, expected):
    blocks = {"xmp": build_packet('dc:description="xmp"'), "iptc": [(120, b"iptc")]}
    exif = {Tag.ImageDescription: description}
    assert read_jpeg(exif=exif, is_digest_current=is_digest_current, **blocks).caption == expected


def test_newer_iptc_does_not_replace_a_value_with_its_truncation():
    name = "Llanfair" * 9
    xmp = build_packet(f'photoshop:City="{name}" photoshop:State="Wales"', build_bag("dc:subject", name, "old"))
    iptc = [(90, name[:32].encode()), (95, b"Wal"), (25, name[:64].encode()), (25, b"new")]
    metadata = read_jpeg(xmp=xmp, iptc=iptc, is_digest_current=False)
    assert (metadata.city, metadata.state, metadata.keywords) == (name, "Wal", (name, "new"))


@pytest.mark.parametrize(
    ("blocks", "expected"),
    [
        ({"exif": {Tag.ImageDescription: "Ελλάδα\0junk".encode()}}, "Ελλάδα"),
        ({"exif": {Tag.ImageDescription: "“café”".encode("cp1252")}}, "“café”"),
        ({"exif": {Tag.XPComment: bytearray("東京 🗼\0".encode("utf-16-le"))}}, "東京 🗼"),
        ({"exif": {Tag.UserComment: bytearray(b"UNICODE\0" + "東京".encode("utf-16-le"))}}, "東京"),
        ({"exif": {Tag.UserComment: bytearray(b"UNICODE\0" + "Привет мир".encode("utf-16-be"))}}, "Привет мир"),
        ({"exif": {Tag.UserComment: bytearray(b"JIS\0\0\0\0\0" + "東京".encode("iso2022_jp"))}}, "東京"),
        ({"exif": {Tag.UserComment: bytearray(bytes(8) + b"\x01\x02JKJK\x05")}}, None),
        ({"exif": {Tag.UserComment: "sans préfixe".encode()}}, "sans préfixe"),
        ({"iptc": [(0, b"\x1b%G"), (120, "नमस्ते".encode())]}, "नमस्ते"),
        ({"iptc": [(120, "Привет".encode()[:-1])]}, "Приве"),
        ({"iptc": [(120, b"caf\xe9")]}, "café"),
        ({"iptc": [(0, b"\x1b-L"), (120, "Привет".encode("iso8859-5"))]}, "Привет"),
        ({"iptc": [(120, "東京".encode("iso2022_jp"))]}, "東京"),
        ({"xmp": build_packet('dc:description="한국"').decode().encode("utf-16")}, "한국"),
    ],
)
def test_text_in_any_encoding_survives(blocks, expected):
    assert read_jpeg(**blocks).caption == expected


@pytest.mark.parametrize(("language", "expected"), [("x-default", "Two"), ("fr", "Eins")])
def test_default_language_is_preferred_to_the_first(language, expected):
    items = f'<rdf:li xml:lang="de">Eins</rdf:li><rdf:li xml:lang="{language}">Two</rdf:li>'
    assert read_jpeg(xmp=build_packet("", f"<dc:title><rdf:Alt>{items}</rdf:Alt></dc:title>")).title == expected


def test_windows_tags_only_fill_gaps():
    exif = {Tag.XPTitle: bytearray("題".encode("utf-16-le")), Tag.XPKeywords: bytearray("a;ü".encode("utf-16-le"))}
    metadata = read_jpeg(exif=exif | {Tag.Rating: 2}, xmp=build_packet('ms:Rating="1" xmp:Rating="-1"'))
    assert (metadata.title, metadata.keywords, metadata.rating) == ("題", ("a", "ü"), -1)


@pytest.mark.parametrize(
    ("latitude", "expected"),
    [("43,28.5N", 43.475), ("43,28,30S", -43.475), ("-0.5", -0.5), ("91,0N", None), ("NaN", None), ("1/0", None)],
)
def test_xmp_coordinates_are_parsed_and_validated(latitude, expected):
    metadata = read_jpeg(xmp=build_packet(f'exif:GPSLatitude="{latitude}" exif:GPSLongitude="11,30W"'))
    assert (metadata.latitude, metadata.longitude) == pytest.approx((expected, expected and -11.5))


def test_invalid_values_cost_only_their_fields():
    details = {
        Tag.FNumber: [(28, 0)],
        Tag.FocalLength: [(0, 0)],
        Tag.ExposureTime: [(1, 8)],
        Tag.LensModel: b"x" * 3000,
    }
    exif = {Tag.Make: b"Acme\0", Tag.Model: 7, Tag.ExifOffset: details, Tag.GPSInfo: GPS_TAGS | {4: [(181, 1)]}}
    metadata = read_jpeg(exif=exif, xmp=build_packet('xmp:Rating="99" dc:title="ok"'))
    assert metadata == PhotoMetadata(make="Acme", exposure_time=0.125, title="ok")


def test_saturated_iso_yields_to_the_exposure_index():
    assert read_jpeg(exif={Tag.ISOSpeedRatings: 65535, Tag.RecommendedExposureIndex: 102400}).iso == 102400


@pytest.mark.parametrize(
    ("middle", "expected_title"),
    [
        (b"<dc:title>Tom & Jerry</dc:title>", "Tom & Jerry"),
        (b"<dc:title>a\x01\0b</dc:title>", "ab"),
        (b"<dc:title>caf\xe9</dc:title>", "café"),
        (b"<undeclared:x>1</undeclared:x>", None),
        (b"<dc:title>" + b"x" * 100_000 + b"</dc:title>", None),
    ],
    ids=["ampersand", "control", "latin-1", "prefix", "oversized"],
)
def test_damaged_xmp_property_does_not_cost_the_others(middle, expected_title):
    packet = build_packet('xmp:Rating="5"', "@" + build_bag("dc:subject", "чай")).replace(b"@", middle)
    metadata = read_photo_metadata(build_tiff({Tag.XMLPacket: bytearray(packet)}))
    assert (metadata.rating, metadata.title, metadata.keywords) == (5, expected_title, ("чай",))


def test_truncated_sidecar_is_reported_and_gives_its_complete_values(tmp_path):
    packet = build_packet('xmp:Rating="5"', build_bag("dc:subject", "one", "second"))
    metadata, errors = read_with_sidecars(tmp_path, b"", packet[: packet.index(b"cond")])
    assert (metadata.rating, metadata.keywords, len(errors)) == (5, ("one",), 1)


def test_oversized_xmp_gives_the_properties_at_its_start():
    packet = build_packet('xmp:Rating="5"', " " * (17 << 20) + "<dc:title>late</dc:title>")
    assert read_photo_metadata(build_tiff({Tag.XMLPacket: bytearray(packet)})) == PhotoMetadata(rating=5)


def test_xml_entities_are_not_expanded():
    packet = b'<!DOCTYPE x [<!ENTITY a "expanded">]>' + build_packet('dc:title="&a;"')
    assert read_jpeg(xmp=packet).title == "&a;"


def build_sensor_tags(x_resolution, y_resolution, **tags):
    resolution = {Tag.FocalPlaneXResolution: [x_resolution], Tag.FocalPlaneYResolution: [y_resolution]}
    return resolution | {Tag.FocalLength: [(50, 1)]} | {Tag[name]: value for name, value in tags.items()}


# Sensors of 22.3 × 14.8 mm and of 18 × 12 mm.
CANON_TAGS = build_sensor_tags((3888000, 876), (2592000, 583), Make=b"Canon", ExifImageWidth=90, ExifImageHeight=60)
METRIC_TAGS = build_sensor_tags(
    (2000, 1), (2000, 1), FocalPlaneResolutionUnit=3, ExifImageWidth=3600, ExifImageHeight=2400
)
EDITED_TAGS = {Tag.DateTimeOriginal: TIME, Tag.DateTime: b"2021:01:01 00:00:00"}


@pytest.mark.parametrize(
    ("tags", "attributes", "expected"),
    [
        (CANON_TAGS | EDITED_TAGS, "", 81),
        (METRIC_TAGS, "", 100),
        (METRIC_TAGS, 'exif:FocalLengthIn35mmFilm="99"', 99),
        (METRIC_TAGS | EDITED_TAGS, "", None),
        (METRIC_TAGS | {Tag.FocalPlaneResolutionUnit: 4, Tag.ExifImageWidth: 0}, "", None),
        (METRIC_TAGS | {Tag.FocalPlaneXResolution: [(0, 1)]}, "", None),
        (METRIC_TAGS | {Tag.FocalLength: [(0, 0)]}, "", None),
    ],
)
def test_equivalent_focal_length_is_derived_from_the_sensor_size(tags, attributes, expected):
    assert read_jpeg(exif=tags, xmp=build_packet(attributes)).focal_length_35mm == expected


TAKEOUT = {
    "title": "a.jpg",
    "description": "takeout \ud800",
    "photoTakenTime": {"timestamp": "1245067200"},
    "geoData": {"latitude": 0.0, "longitude": 0.0, "altitude": 0.0},
    "geoDataExif": {"latitude": 1.5, "longitude": -2.5, "altitude": 30.0},
    "people": [{"name": "Ana"}, {"name": 3}, None],
}


def test_takeout_fills_gaps(tmp_path):
    time = {"captured_at": "2009-06-15 12:00:00", "utc_offset": "+00:00"}
    expected = PhotoMetadata(latitude=1.5, longitude=-2.5, altitude=30, caption="takeout", people=("Ana",), **time)
    assert read_with_sidecars(tmp_path, build_jpeg(), TAKEOUT) == (expected, [])


def test_takeout_overrides_nothing(tmp_path):
    exif = ALL_TAGS | {Tag.DateTimeOriginal: TIME, Tag.ImageDescription: b"exif"}
    content = build_jpeg(exif, build_packet('ext:PersonInImage="Bo"'))
    assert read_with_sidecars(tmp_path, content, TAKEOUT)[0] == read_photo_metadata(content)


def test_invalid_takeout_time_costs_only_the_time(tmp_path):
    metadata, errors = read_with_sidecars(tmp_path, b"", TAKEOUT | {"photoTakenTime": {"timestamp": "1e99"}})
    assert (metadata.captured_at, metadata.people, len(errors)) == (None, ("Ana",), 1)


def test_xmp_sidecars_override_the_file_in_their_order(tmp_path):
    exif = ALL_TAGS | {Tag.GPSInfo: GPS_TAGS | {6: [(99, 1)]}, Tag.ImageDescription: b"exif"}
    content = build_jpeg(exif, build_packet('xmp:Rating="5" dc:title="file"', build_bag("dc:subject", "old")))
    first = build_packet('xmp:Rating="0" exif:GPSLatitude="1,0N" exif:GPSLongitude="2,0E"')
    second = build_packet('xmp:Rating="3" dc:description="second"', build_bag("dc:subject", "new"))
    assert read_with_sidecars(tmp_path, content, first, second)[0] == PhotoMetadata(
        make="Acme", iso=200, latitude=1, longitude=2, rating=0, title="file", caption="second", keywords=("new",)
    )


@pytest.mark.parametrize(
    ("exif_offset", "sidecar_time", "expected"),
    [
        (b"+02:00", "2020-01-02T03:04:05", "+02:00"),
        (b"+02:00", "2020-01-02T03:04:05Z", "+00:00"),
        (b"+02:00", "2020-01-02T09:04:05", None),
        (b"   :  ", "", None),
    ],
)
def test_utc_offset_belongs_to_the_selected_time(tmp_path, exif_offset, sidecar_time, expected):
    exif = {Tag.DateTimeOriginal: TIME, Tag.OffsetTimeOriginal: exif_offset}
    content = build_jpeg(exif, build_packet('photoshop:DateCreated="2020-01-02T03:04:05-07:00"'))
    sidecar = build_packet(f'exif:DateTimeOriginal="{sidecar_time}"')
    assert read_with_sidecars(tmp_path, content, sidecar)[0].utc_offset == expected
