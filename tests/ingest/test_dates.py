import json
import os

import pytest

from tests.support.encoded_images import build_exif_block, encode_image
from tests.support.ingest_fixtures import make_block_image, write_file

TAKEOUT_JSON = json.dumps({"creationTime": {"timestamp": "1700000000"}, "photoTakenTime": {"timestamp": "1245067200"}})
LONG_STEM = "a very long name, as some phones and apps give"


def make_xmp(**properties):
    attributes = " ".join(f'p:{name}="{value}"' for name, value in properties.items())
    namespaces = 'xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#" xmlns:p="urn:properties"'
    return f"<rdf:RDF {namespaces}><rdf:Description {attributes}/></rdf:RDF>".encode()


def get_taken_at(library):
    return library.query("SELECT taken_at FROM cbir_images")[0][0]


@pytest.mark.parametrize(
    ("properties", "tags", "expected"),
    [
        ({"DateCreated": "2009-03-04T05:06:07.25+02:00"}, {"saved": "2024:01:01 00:00:00"}, "2009-03-04 05:06:07"),
        ({"DateTimeOriginal": "2009-03-04T05:06-08:00"}, {}, "2009-03-04 05:06:00"),
        ({"DateCreated": "1968-03-04"}, {"DateTimeDigitized": "2024:01:01 00:00:00"}, "1968-03-04 00:00:00"),
        ({"CreateDate": "2009-03-04T05:06:07Z", "ModifyDate": "2024-01-01"}, {}, "2009-03-04 05:06:07"),
        ({"DateCreated": "2009-03-04"}, {"DateTimeOriginal": "2001:02:03 04:05:06"}, "2001-02-03 04:05:06"),
        ({"DateCreated": "1987-06", "CreateDate": "2024-01-02T03:04:05"}, {}, "1987-06-01 00:00:00"),
        ({"DateCreated": "1987"}, {"DateTimeDigitized": "2024:01:01 00:00:00"}, "1987-01-01 00:00:00"),
        ({"DateCreated": "1987-06-05", "DateTimeOriginal": "1987-06-05T04:03:02"}, {}, "1987-06-05 04:03:02"),
        ({"DateCreated": "1987-13"}, {}, None),
        ({"DateCreated": "0000-00-00T00:00:00"}, {}, None),
        ({"DateCreated": "<"}, {}, None),
    ],
)
def test_capture_time_from_embedded_xmp(library, properties, tags, expected):
    write_file(
        library.photo_directory / "a.jpg",
        encode_image(make_block_image(1), "JPEG", xmp=make_xmp(**properties), exif=build_exif_block(**tags)),
    )
    library.ingest()
    assert get_taken_at(library) == expected


@pytest.mark.parametrize(
    ("image_name", "sidecar_name"),
    [
        ("a.jpg", "a.jpg.json"),
        ("A.JPG", "A.JPG.supplemental-metadata.json"),
        ("a(1).jpg", "a.jpg.supplemental-metadata(1).json"),
        ("a(1).jpg", "a(1).jpg.json"),
        ("a-edited.jpg", "a.jpg.json"),
        ("PXL_20210203_040506789.MP.jpg", "PXL_20210203_040506789.MP.jpg.supplemental-met.json"),
        (f"{LONG_STEM} them.jpg", f"{LONG_STEM}.json"),
        ("a.jpg", "a.xmp"),
        ("a.jpg", "a.jpg.XMP"),
    ],
)
def test_sidecar_added_after_ingest_sets_capture_time(library, image_name, sidecar_name):
    write_file(
        library.photo_directory / image_name,
        encode_image(make_block_image(1), "JPEG", exif=build_exif_block(saved="2024:01:01 00:00:00")),
    )
    library.ingest()
    write_file(
        library.photo_directory / sidecar_name,
        TAKEOUT_JSON.encode() if "json" in sidecar_name else make_xmp(DateCreated="2009-06-15T12:00:00"),
    )
    assert library.ingest()["unchanged"] == 1
    assert get_taken_at(library) == "2009-06-15 12:00:00"
    stages = set()
    library.ingest(progress=lambda stage, done, total: stages.add(stage))
    assert stages == {"Looking", "Indexing"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_sidecar_with_bom_is_read_for_file_argument(library, encoding):
    write_file(library.photo_directory / "a.jpg.json", TAKEOUT_JSON.encode(encoding))
    library.ingest(write_file(library.photo_directory / "a.jpg", 1))
    assert get_taken_at(library) == "2009-06-15 12:00:00"


def test_modified_sidecar_updates_capture_time(library):
    library.write_images(a=1)
    for year in 2009, 1999:
        os.utime(
            write_file(library.photo_directory / "a.xmp", make_xmp(DateCreated=f"{year}-06-15T12:00:00")), (year, year)
        )
        library.ingest()
        assert get_taken_at(library) == f"{year}-06-15 12:00:00"


def test_exif_capture_time_takes_precedence_over_takeout(library):
    write_file(
        library.photo_directory / "a.jpg",
        encode_image(make_block_image(1), "JPEG", exif=build_exif_block(DateTimeOriginal="2009:06:15 14:00:00")),
    )
    write_file(library.photo_directory / "a.jpg.json", TAKEOUT_JSON.encode())
    library.ingest()
    assert get_taken_at(library) == "2009-06-15 14:00:00"


def test_corrupt_sidecar_is_logged_and_retried(library, caplog):
    write_file(library.photo_directory / "a.jpg.json", TAKEOUT_JSON[:-9].encode())
    library.write_images(a=1)
    assert (library.ingest()["added"], get_taken_at(library), "a.jpg.json" in caplog.text) == (1, None, True)
    write_file(library.photo_directory / "a.jpg.json", TAKEOUT_JSON.encode())
    library.ingest()
    assert get_taken_at(library) == "2009-06-15 12:00:00"


def test_capture_times_of_sample_files(library, dataset_directory):
    library.ingest(dataset_directory / "reported/dates")
    dates = library.query("SELECT taken_at FROM cbir_images ORDER BY path")
    assert dates == [("2009-06-15 12:00:00",), ("2009-03-04 05:06:07",), ("2009-03-04 05:06:07",)]


def write_dated_image(library, **tags):
    content = encode_image(make_block_image(1), "JPEG", exif=build_exif_block(**tags))
    write_file(library.photo_directory / "a.jpg", content)


def is_any_file_read(library):
    stages = set()
    library.ingest(progress=lambda stage, done, total: stages.add(stage))
    return stages != {"Looking", "Indexing"}


@pytest.mark.parametrize(
    ("properties", "expected"),
    [
        ({"DateTimeOriginal": "2016-08-09T10:11:12"}, "2016-08-09 10:11:12"),
        ({"DateCreated": "1987"}, "1987-01-01 00:00:00"),
        ({"DateCreated": "2000-01-02"}, "2000-01-02 03:04:05"),
        ({"DateCreated": "2000-01-02T00:00:00"}, "2000-01-02 00:00:00"),
        ({"CreateDate": "2024-01-01T00:00:00"}, "2000-01-02 03:04:05"),
    ],
)
def test_xmp_sidecar_capture_time_overrides_exif_until_deleted(library, properties, expected):
    write_dated_image(library, DateTimeOriginal="2000:01:02 03:04:05")
    sidecar_path = write_file(library.photo_directory / "a.jpg.xmp", make_xmp(**properties))
    library.ingest()
    assert get_taken_at(library) == expected
    os.remove(sidecar_path)
    library.ingest()
    assert get_taken_at(library) == "2000-01-02 03:04:05"
    assert not is_any_file_read(library)


@pytest.mark.parametrize(("tags", "expected"), [({}, None), ({"saved": "2024:01:01 00:00:00"}, "2024-01-01 00:00:00")])
def test_deleted_sidecar_gives_the_date_of_a_first_ingest(library, tags, expected):
    write_dated_image(library, **tags)
    sidecar_path = write_file(library.photo_directory / "a.jpg.json", TAKEOUT_JSON.encode())
    library.ingest()
    assert get_taken_at(library) == "2009-06-15 12:00:00"
    os.remove(sidecar_path)
    library.ingest()
    assert get_taken_at(library) == expected
    assert not is_any_file_read(library)


@pytest.mark.parametrize("has_format_2_row", [False, True])
def test_change_to_second_sidecar_is_detected(library, has_format_2_row):
    write_dated_image(library)
    xmp_path = write_file(library.photo_directory / "a.jpg.xmp", make_xmp(Rating="3"))
    write_file(library.photo_directory / "a.jpg.json", TAKEOUT_JSON.encode())
    library.ingest()
    if has_format_2_row:
        library.query(f"UPDATE cbir_images SET sidecar_mtime_ns = {os.stat(xmp_path).st_mtime_ns}")
    assert not is_any_file_read(library)
    assert get_taken_at(library) == "2009-06-15 12:00:00"
    write_file(library.photo_directory / "a.jpg.json", TAKEOUT_JSON.replace("1245067200", "86400").encode())
    library.ingest()
    assert get_taken_at(library) == "1970-01-02 00:00:00"


def test_corrupt_xmp_sidecar_does_not_hide_takeout_time(library, caplog):
    write_dated_image(library)
    write_file(library.photo_directory / "a.xmp", b"<")
    write_file(library.photo_directory / "a.jpg.json", TAKEOUT_JSON.encode())
    library.ingest()
    assert (get_taken_at(library), "a.xmp" in caplog.text) == ("2009-06-15 12:00:00", True)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("date-iptc", ["1987-06-05 04:03:02"]),
        ("date-corrected", ["2016-08-09 10:11:12"]),
        ("xmp-year-month", ["1987-06-01 00:00:00"]),
        ("takeout-language", ["2009-06-15 10:00:00"] * 2),
        ("takeout-long-numbered", ["2010-06-15 10:00:00", "2009-06-15 10:00:00"]),
        ("takeout-beside-xmp", ["2009-06-15 10:00:00"]),
    ],
)
def test_capture_times_of_reported_cases(library, dataset_directory, case, expected):
    library.ingest(dataset_directory / "reported/decode" / case / "images")
    assert [taken_at for (taken_at,) in library.query("SELECT taken_at FROM cbir_images ORDER BY path")] == expected


def test_image_moved_with_its_sidecar_keeps_its_id_and_capture_time(library):
    write_dated_image(library, DateTimeOriginal="2000:01:02 03:04:05")
    write_file(library.photo_directory / "a.xmp", make_xmp(DateCreated="2009-06-15T12:00:00"))
    library.ingest()
    for extension in "jpg", "xmp":
        (library.photo_directory / f"a.{extension}").rename(library.photo_directory / f"b.{extension}")
    assert library.ingest()["moved"] == 1
    assert library.query("SELECT id, taken_at FROM cbir_images") == [(1, "2009-06-15 12:00:00")]
    assert not is_any_file_read(library)
