import io
import os
import re
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from PIL import Image, ImageOps

import sqlcbir
from sqlcbir.filesystem.content import compute_content_hash
from tests.support.synthetic_images import encode_to_bytes, make_textured_image

# Datasette enables sqlite3's callback tracebacks, so each exception in an SQL function is reported as unraisable.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture
def database(tmp_path):
    """A database whose image files exist, unlike those of the default `database` fixture."""
    (tmp_path / "public").mkdir()
    for name, image in {
        "a": make_textured_image(1),
        "small": make_textured_image(1).reduce(2),
        "b": make_textured_image(2),
    }.items():
        image.save(tmp_path / "public" / f"{name}.jpg", quality=90)
    with closing(sqlite3.connect(tmp_path / "photos.db")) as connection:
        sqlcbir.Collection(connection).ingest(tmp_path / "public", workers=1)
    return tmp_path / "photos.db"


def build_originals_options(*directories):
    return {"metadata": {"plugins": {"sqlcbir": {"originals": list(map(str, directories)), "location": True}}}}


def get_retention_reasons(site):
    return re.findall(r">((?:Keeper|Spare|Kept): [^<]*)<", site.get("duplicates").text)


def test_duplicates_page_matches_python_api_after_file_deletion(open_site, connection, tmp_path):
    site, collection = open_site(**build_originals_options(tmp_path / "public")), sqlcbir.Collection(connection)
    assert get_retention_reasons(site) == [member.reason for member in collection.duplicates()[0]]
    assert "Spare copies: 1 " in site.get("duplicates").text
    os.remove(tmp_path / "public/a.jpg")
    assert get_retention_reasons(site) == [member.reason for member in collection.duplicates()[0]]
    assert "Spare copies: 0 " in site.get("duplicates").text


@pytest.mark.parametrize("directories", [(), ("pub",), ("elsewhere",)])
def test_no_file_is_read_outside_allowed_directories(open_site, tmp_path, monkeypatch, directories):
    read_paths = []
    monkeypatch.setattr("sqlcbir.filesystem.source_files.read_content", read_paths.append)
    site = open_site(**build_originals_options(*(tmp_path / name for name in directories)))
    assert "Spare copies: 0 " in site.get("duplicates").text
    assert len(site.post("lookup.json", encode_to_bytes(make_textured_image(1))).json()["matches"]) == 2
    assert "copy" in site.get("/photos.json", sql="SELECT cbir_lookup_json(NULL, '{\"id\": 1}')").text
    assert read_paths == []


def test_symlink_cannot_escape_allowed_directories(open_site, tmp_path):
    os.rename(tmp_path / "public/a.jpg", tmp_path / "private.jpg")
    os.symlink(tmp_path / "private.jpg", tmp_path / "public/a.jpg")
    assert "Kept: its file may not be read from here." in get_retention_reasons(
        open_site(**build_originals_options(tmp_path / "public"))
    )


def test_lookup_applies_filters_and_reports_unchecked_images(site, connection):
    crop = encode_to_bytes(make_textured_image(1).crop((100, 50, 500, 350)))
    assert [match["path"] for match in site.post("lookup.json", crop, name="small").json()["matches"]] == [
        "public/small.jpg"
    ]
    assert [match["kind"] for match in site.get("lookup.json", id=1, where="width < 400").json()["matches"]] == ["copy"]
    connection.execute("DELETE FROM cbir_keypoints")
    response = site.post("lookup.json", crop).json()
    assert (response["matches"], response["unchecked"], "sqlcbir ingest" in response["note"]) == ([], 3, True)


def test_invalid_lookup_returns_error_message(site):
    for response, expected_message in (
        (site.get("lookup.json"), "POST an image"),
        (site.get("lookup.json", id=99), "no image with the id 99"),
        (site.post("lookup.json", b""), "no body"),
        (site.post("lookup.json", b"junk"), "not in a known image format"),
    ):
        assert (response.status_code, expected_message in response.json()["error"]) == (400, True)


def test_lookup_sql_function_rejects_path(open_site, tmp_path):
    site = open_site(**build_originals_options(tmp_path))
    sql = f"SELECT cbir_lookup_json('{tmp_path}/public/a.jpg')"
    assert "as a blob" in site.get("/photos", sql=sql).text


def test_upload_lookup_names_and_outlines_the_match(site):
    mirrored = encode_to_bytes(ImageOps.mirror(make_textured_image(1).crop((150, 100, 450, 300))), "JPEG")
    lookup_html = site.post("features.json", mirrored, verdict=1).json()["verdict"]
    assert "You have this." in lookup_html
    assert "An edit, or a part, mirrored" in lookup_html
    corners = np.array([pair.split(",") for pair in re.findall(r'points="([^"]+)"', lookup_html)[1].split()], float)
    assert [*corners.min(axis=0), *corners.max(axis=0)] == pytest.approx([0.25, 0.25, 0.75, 0.75], abs=0.02)
    assert (
        "was not found"
        in site.post("features.json", encode_to_bytes(make_textured_image(7)), verdict=1).json()["verdict"]
    )


def test_lookup_warns_if_stored_file_is_missing_or_smaller(open_site, tmp_path, run_cli):
    site, content = open_site(**build_originals_options(tmp_path)), (tmp_path / "public/a.jpg").read_bytes()
    (tmp_path / "mine.jpg").write_bytes(content)

    def get_lookup_outputs():
        page = site.post("features.json", content, verdict=1).json()["verdict"]
        return page, run_cli("lookup", tmp_path / "photos.db", tmp_path / "mine.jpg").stderr

    assert not any("but" in output for output in get_lookup_outputs())
    (tmp_path / "public/a.jpg").write_bytes(content[::-1])
    assert all("but your image is larger" in output for output in get_lookup_outputs())
    os.remove(tmp_path / "public/small.jpg")
    assert all("in the database, but its file is changed or missing" in output for output in get_lookup_outputs())


def test_original_is_served_only_from_allowed_directories(open_site, tmp_path):
    assert open_site().get("original/1").status_code == open_site().get("large/1").status_code == 404
    assert "Download" not in open_site().get("image/1").text
    site = open_site(**build_originals_options(tmp_path / "public"))
    assert site.get("original/1").content == site.get("large/1").content == (tmp_path / "public/a.jpg").read_bytes()
    assert site.get("original/1").headers["content-type"] == "image/jpeg"
    assert str(tmp_path / "public/a.jpg") in site.get("image/1").text
    os.remove(tmp_path / "public/a.jpg")
    assert site.get("original/1").status_code == 404
    assert "its file is not there now" in site.get("image/1").text


@pytest.mark.parametrize("update_hash", [False, True])
def test_tampered_path_does_not_expose_other_files(open_site, connection, tmp_path, update_hash):
    secret = b"<script>a password</script>"
    (tmp_path / "secret.jpg").write_bytes(secret)
    connection.execute("UPDATE cbir_images SET path = 'secret.jpg', size = ? WHERE id = 1", (len(secret),))
    if update_hash:
        connection.execute("UPDATE cbir_images SET hash = ? WHERE id = 1", (compute_content_hash(secret),))
    for page in "original/1", "large/1":
        response = open_site(**build_originals_options(tmp_path)).get(page)
        assert (response.status_code, "password" in response.text) == (404, False)


def test_tiff_is_converted_to_jpeg_at_full_size(open_site, connection, tmp_path):
    tiff_path = tmp_path / 'public/sc"an\né.tif'
    make_textured_image(3, (1500, 1000)).save(tiff_path)
    sqlcbir.Collection(connection).ingest(tmp_path / "public", workers=1)
    site = open_site(**build_originals_options(tmp_path))
    converted_image = Image.open(io.BytesIO(site.get("large/4").content))
    assert (converted_image.format, converted_image.size) == ("JPEG", (1500, 1000))
    assert site.get("original/4").content == tiff_path.read_bytes()
    assert site.get("original/4").headers["content-disposition"] == "attachment; filename*=UTF-8''sc%22an%0A%C3%A9.tif"
