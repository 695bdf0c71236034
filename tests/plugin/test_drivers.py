"""Datasette uses `pysqlite3` if it is installed, and that driver's SQLite version may be old."""

import pytest
from datasette.utils.sqlite import sqlite3

from tests.support.synthetic_images import encode_to_bytes, make_shapes_image

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture
def non_image_database(tmp_path):
    connection = sqlite3.connect(str(tmp_path / "other.db"))
    connection.execute("CREATE TABLE things (name)")
    connection.close()
    return tmp_path / "other.db"


def test_pages_work_with_datasette_sqlite_driver(open_site, non_image_database):
    site = open_site(non_image_database, settings={"sql_time_limit_ms": 200})
    for page in "/", "/other/things", "/photos/cbir_images", "", "image/1", "families", "duplicates":
        assert site.get(page).status_code == 200, page
    assert len(site.post("search.json", encode_to_bytes(make_shapes_image(1)), k=3).json()["matches"]) == 3
    assert site.get("/photos.json", sql="SELECT cbir_search_json(NULL, 1, '{\"id\": 1}')").status_code == 200
    assert "no such column" in site.get("search.json", id=1, where="nope").json()["error"]
    infinite_query = "(WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n)"
    assert "sql_time_limit_ms" in site.get("search.json", id=1, where=infinite_query).json()["error"]


def test_old_sqlite_version_disables_only_plugin_pages(open_site, non_image_database, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.31.1")
    site = open_site(non_image_database)
    assert [site.get(page).status_code for page in ("/", "/other/things", "/photos/cbir_images")] == [200] * 3
    assert "needs SQLite 3.37" in site.get().text


def test_pages_mark_missing_file(site, connection):
    connection.execute("UPDATE cbir_images SET file_status = 'missing' WHERE id = 2")
    assert site.get().text.count(">missing<") == site.get("results", id=2).text.count(">missing<") == 1
    assert "Missing at the last ingest" in site.get("image/2").text
    assert site.get("search.json", id=2).json()["matches"][0]["file_status"] == "missing"
