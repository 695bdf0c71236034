"""The `sqlcbir publish` command."""

import io
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from PIL import ExifTags, Image

from tests.metadata.metadata_files import build_bag, build_packet
from tests.support.encoded_images import encode_image
from tests.support.synthetic_images import encode_to_bytes, make_shapes_image


@pytest.fixture
def private_database(tmp_path, run_cli):
    """The path of a database with private paths, and with a failed, a missing and an excluded file."""
    image_directory = tmp_path / "home-of-ann" / "Pictures"
    for seed, name in enumerate(["cats/a.png", "dogs/b.png", "diary/embarrassing.png", "dogs/regretted.png"]):
        (image_directory / name).parent.mkdir(parents=True, exist_ok=True)
        make_shapes_image(seed).save(image_directory / name)
    (image_directory / "cats/divorce papers.jpg").write_bytes(b"not a photo")
    (tmp_path / "data").mkdir()
    run_cli("ingest", tmp_path / "data/photos.db", image_directory)
    (image_directory / "dogs/regretted.png").unlink()
    run_cli("ingest", tmp_path / "data/photos.db", image_directory, "--exclude", "diary")
    return tmp_path / "data/photos.db"


def fetch_rows(database_path, sql):
    with closing(sqlite3.connect(database_path)) as connection:
        return connection.execute(sql).fetchall()


def test_published_copy_contains_no_private_path_bytes(private_database, tmp_path, run_cli):
    with closing(sqlite3.connect(private_database)) as connection:
        connection.executescript(
            """
            PRAGMA journal_mode = wal;
            CREATE TABLE log (path);
            CREATE TRIGGER logging AFTER UPDATE ON cbir_images BEGIN INSERT INTO log VALUES (old.path); END;
            CREATE TABLE tags (path REFERENCES cbir_images (path) ON UPDATE CASCADE);
            INSERT INTO tags SELECT min(path) FROM cbir_images;
            INSERT INTO cbir_meta VALUES ('drive:../home-of-ann', 1);
            ANALYZE;
            """
        )
    original_bytes, copy_path = private_database.read_bytes(), tmp_path / "public.db"
    result = run_cli("publish", private_database, copy_path)
    assert "Its top directories are: cats, dogs." in result.stderr
    assert "log, tags" in result.stderr
    for secret in b"home-of-ann", b"Pictures", b"divorce", b"embarrassing", b"regretted":
        assert (secret in original_bytes, secret in copy_path.read_bytes()) == (True, False)
    assert private_database.read_bytes() == original_bytes
    assert fetch_rows(copy_path, "SELECT id, path FROM cbir_images ORDER BY id") == [
        (1, "cats/a.png"),
        (3, "dogs/b.png"),
    ]
    assert fetch_rows(copy_path, "SELECT path FROM tags") == [("cats/a.png",)]
    assert run_cli("search", copy_path, "--id", 1).exit_code == 0
    assert sorted(file.name for file in tmp_path.iterdir()) == ["data", "home-of-ann", "public.db"]


def test_publish_omits_image_of_deleted_record(tmp_path, run_cli):
    with closing(sqlite3.connect(tmp_path / "museum.db", isolation_level=None)) as connection:
        connection.execute("CREATE TABLE objects (id INTEGER PRIMARY KEY, photo)")
        connection.executemany(
            "INSERT INTO objects VALUES (?, ?)",
            [(record_id, encode_to_bytes(make_shapes_image(record_id))) for record_id in (1, 2)],
        )
        run_cli("ingest", tmp_path / "museum.db", "--table", "objects", "--column", "photo")
        connection.execute("DELETE FROM objects WHERE id = 1")
    run_cli("publish", tmp_path / "museum.db", tmp_path / "public.db")
    assert fetch_rows(tmp_path / "public.db", "SELECT image_id FROM cbir_thumbnails") == [(2,)]
    assert "objects.photo/2" in run_cli("search", tmp_path / "public.db", "--key", 2).stdout


def test_publish_drops_the_hashes_of_removed_paths(private_database, tmp_path, run_cli):
    run_cli("remove", private_database, "--id", 1)
    run_cli("publish", private_database, tmp_path / "public.db")
    assert fetch_rows(private_database, "SELECT * FROM cbir_removals")
    assert not fetch_rows(tmp_path / "public.db", "SELECT * FROM cbir_removals")


def test_publish_erases_titles_and_captions_that_name_a_person_or_place(tmp_path, run_cli):
    packets = [
        build_packet(
            'dc:title="Quentina\'s day" dc:description="A heron"', build_bag("ext:PersonInImage", "Quentina Roe")
        ),
        build_packet(
            'dc:title="A crane" dc:description="At Elmhouse"', build_bag("lr:hierarchicalSubject", "Places|Elmhouse")
        ),
        build_packet('dc:title="Zanzibar, at dusk" photoshop:City="Zanzibar"'),
        build_packet('dc:title="A stork" dc:description="quentina again"'),
    ]
    (tmp_path / "imgs").mkdir()
    for seed, packet in enumerate(packets):
        make_shapes_image(seed).save(tmp_path / f"imgs/{seed}.jpg", xmp=packet)
    run_cli("ingest", tmp_path / "photos.db", tmp_path / "imgs")
    run_cli("publish", tmp_path / "photos.db", copy_path := tmp_path / "public.db")
    texts = fetch_rows(copy_path, "SELECT title, caption FROM cbir_metadata ORDER BY image_id")
    assert texts == [(None, "A heron"), ("A crane", None), (None, None), ("A stork", None)]
    assert [word for word in (b"quentina", b"elmhouse", b"zanzibar") if word in copy_path.read_bytes().lower()] == []


def encode_located_photo(seed):
    exif = Image.Exif()
    exif[ExifTags.IFD.GPSInfo] = {1: "N", 2: (43, 28, 3), 3: "E", 4: (11, 52, 57), 28: "Zanzibar"}
    return encode_image(make_shapes_image(seed), "JPEG", exif=exif, comment="Zanzibar")


@pytest.mark.parametrize("table_options", ["", "WITHOUT ROWID"])
def test_publish_erases_the_location_from_blobs_in_user_tables(tmp_path, run_cli, table_options):
    plain_photo, database = encode_to_bytes(make_shapes_image(2)), tmp_path / "museum.db"
    with closing(sqlite3.connect(database, isolation_level=None)) as connection:
        connection.executescript(
            f"""
            CREATE TABLE objects (name TEXT PRIMARY KEY, photo, unindexed_photo) {table_options};
            CREATE TABLE history (photo);
            CREATE TRIGGER logging AFTER UPDATE ON objects BEGIN INSERT INTO history VALUES (old.photo); END;
            """
        )
        rows = [("vase", encode_located_photo(1), b"II*\0"), ("bowl", plain_photo, encode_located_photo(3))]
        connection.executemany("INSERT INTO objects VALUES (?, ?, ?)", rows)
    run_cli("ingest", database, "--table", "objects", "--column", "photo")
    run_cli("publish", database, tmp_path / "kept.db", "--keep-location")
    assert sorted(fetch_rows(tmp_path / "kept.db", "SELECT * FROM objects")) == sorted(rows)

    result = run_cli("publish", database, copy_path := tmp_path / "public.db")
    assert "without metadata: 2." in result.stderr
    assert b"Zanzibar" not in copy_path.read_bytes()
    bowl, vase = fetch_rows(copy_path, "SELECT photo, unindexed_photo FROM objects ORDER BY name")
    assert (bowl[0], vase[1]) == (plain_photo, b"II*\0")
    with Image.open(io.BytesIO(vase[0])) as image:
        assert (image.size, dict(image.getexif())) == (make_shapes_image(1).size, {})
    assert "objects.photo/vase" in run_cli("search", copy_path, "--key", "bowl").stdout
    triggers_sql = "SELECT sql FROM sqlite_schema WHERE type = 'trigger' ORDER BY name"
    assert fetch_rows(copy_path, triggers_sql) == fetch_rows(database, triggers_sql)


def test_publish_fails_if_a_blob_with_a_location_cannot_be_decoded(private_database, tmp_path, run_cli):
    with closing(sqlite3.connect(private_database, isolation_level=None)) as connection:
        connection.execute("CREATE TABLE scans AS SELECT ? AS photo", (encode_located_photo(1)[:-200],))
    result = run_cli("publish", private_database, tmp_path / "public.db")
    assert (result.exit_code, "scans.photo in the row 1." in result.stderr) == (1, True)
    assert not (tmp_path / "public.db").exists()


def test_publish_rejects_existing_output_path(private_database, run_cli):
    result = run_cli("publish", private_database, private_database)
    assert (result.exit_code, "exists" in result.stderr) == (1, True)


def test_publish_format_1_leaves_source_unchanged(tmp_path, run_cli):
    original_path = Path(shutil.copy(Path(__file__).parent.parent / "data/format-1.db", tmp_path))
    original_bytes = original_path.read_bytes()
    assert run_cli("publish", original_path, tmp_path / "public.db").exit_code == 0
    assert original_path.read_bytes() == original_bytes
    features_sql = "SELECT id, features FROM cbir_images ORDER BY id"
    assert fetch_rows(tmp_path / "public.db", features_sql) == fetch_rows(original_path, features_sql)
