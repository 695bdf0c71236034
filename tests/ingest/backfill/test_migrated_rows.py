import io

import numpy as np
import pytest
from PIL import Image

from sqlcbir.imaging.misdecoded import may_be_misdecoded
from sqlcbir.store import schema
from tests.support.encoded_images import build_exif_block, build_png_chunk, encode_image
from tests.support.ingest_fixtures import make_block_image, write_file

RGB_IMAGE = make_block_image(1)
GRAY_16_BIT_IMAGE = Image.fromarray(np.asarray(RGB_IMAGE)[..., 0].astype(np.uint16) * 16)
PNG = encode_image(RGB_IMAGE)
IMAGE_COLUMNS = "SELECT id, features, taken_at, jpeg FROM cbir_images, cbir_thumbnails ON id = image_id"


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        pytest.param(PNG, False, id="PNG"),
        pytest.param(PNG[:33] + build_png_chunk(b"cICP", bytes([9, 16, 0, 1])) + PNG[33:], True, id="cICP"),
        pytest.param(encode_image(GRAY_16_BIT_IMAGE), True, id="16-bit PNG"),
        pytest.param(encode_image(RGB_IMAGE, "JPEG"), False, id="JPEG"),
        pytest.param(encode_image(RGB_IMAGE, "TIFF"), False, id="TIFF"),
        pytest.param(encode_image(GRAY_16_BIT_IMAGE, "TIFF"), True, id="16-bit TIFF"),
        pytest.param(encode_image(RGB_IMAGE.convert("F"), "TIFF"), True, id="float TIFF"),
        pytest.param(encode_image(RGB_IMAGE.convert("L"), "TIFF", tiffinfo={262: 0}), True, id="WhiteIsZero"),
        pytest.param(b"\xff\x0a" + bytes(8), True, id="JPEG XL"),
    ],
)
def test_headers_identify_formats_that_were_misdecoded(content, expected):
    assert may_be_misdecoded(io.BytesIO(content), None) == expected


@pytest.fixture
def library(library):
    """A library of a 16-bit TIFF (id 1), a dated JPEG (id 2) and a PNG (id 3), with a custom channel."""
    exif = build_exif_block(DateTimeOriginal="2001:02:03 04:05:06")
    write_file(library.photo_directory / "a.tif", encode_image(GRAY_16_BIT_IMAGE, "TIFF"))
    write_file(library.photo_directory / "b.jpg", encode_image(make_block_image(2), "JPEG", exif=exif))
    write_file(library.photo_directory / "c.png", encode_image(make_block_image(3)))
    library.ingest(metadata=False)
    return library


def mark_as_format_2(library):
    for table in sorted(schema._TABLES_BY_FORMAT[3] - schema._TABLES_BY_FORMAT[2]):
        library.query(f"DROP TABLE IF EXISTS {table}")
    library.query("UPDATE cbir_meta SET value = 2 WHERE key = 'format'")


def test_misdecoded_rows_and_dates_are_repaired_once_despite_interruption(library):
    def store_vectors():
        library.collection.set_vectors("own", [1, 2, 3], np.eye(3))

    def interrupt(stage, done, total):
        if stage == "Repairing":
            raise KeyboardInterrupt

    ((wrong_features, wrong_thumbnail),) = library.query(f"SELECT features, jpeg FROM ({IMAGE_COLUMNS}) WHERE id = 3")
    library.query("UPDATE cbir_images SET features = ? WHERE id = 2", (wrong_features,))  # It must not be decoded.
    store_vectors()
    expected_rows = library.query(IMAGE_COLUMNS)
    library.query("UPDATE cbir_images SET features = ?, taken_at = NULL", (wrong_features,))
    library.query("UPDATE cbir_thumbnails SET jpeg = ? WHERE image_id = 1", (wrong_thumbnail,))
    store_vectors()
    mark_as_format_2(library)
    with pytest.raises(KeyboardInterrupt):
        library.ingest(progress=interrupt)
    assert library.ingest() == {"unchanged": 3, "repaired": 1}
    assert library.query(IMAGE_COLUMNS) == expected_rows
    assert not library.query("SELECT * FROM cbir_outdated")


def test_rows_outside_the_ingested_paths_stay_queued(library):
    mark_as_format_2(library)
    library.ingest(library.photo_directory / "b.jpg")
    assert library.query("SELECT DISTINCT image_id FROM cbir_outdated") == [(1,), (3,)]


def test_stored_failure_is_retried_after_migration(library):
    write_file(path := library.photo_directory / "d.jpg", b"broken")
    assert library.ingest()["failed"] == 1
    write_file(path, 4)
    stat = path.stat()
    library.query(
        "UPDATE cbir_failures SET (size, mtime_ns, inode, ctime_ns) = (?, ?, ?, ?)",
        (stat.st_size, stat.st_mtime_ns, stat.st_ino, stat.st_ctime_ns),
    )
    assert library.ingest()["failed"] == 1
    mark_as_format_2(library)
    assert library.ingest() == {"unchanged": 3, "added": 1}


def test_migrated_database_gains_metadata_only_on_request(library, run_cli):
    library.query("DELETE FROM cbir_meta WHERE key = 'stores_metadata'")
    mark_as_format_2(library)
    library.write_images(d=4)
    for flags, expected_count in ([], 0), (["--metadata"], 4), ([], 4):
        output = run_cli("ingest", library.database_path, library.photo_directory, *flags).stdout
        assert ("--metadata adds it" in output) == (expected_count == 0)
        assert library.collection.info()["metadata"] == expected_count
