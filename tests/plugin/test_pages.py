import html
import io
import re
import shutil
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from functools import partial

import pytest
from PIL import Image

import sqlcbir
from datasette_sqlcbir import compat
from tests.support.html_parsing import parse_image_paths


@pytest.fixture
def non_image_database(tmp_path):
    with closing(sqlite3.connect(tmp_path / "plain.db")) as connection:
        connection.executescript("CREATE TABLE paints (hex); INSERT INTO paints VALUES ('#aa0000')")
    return tmp_path / "plain.db"


def test_file_name_is_escaped_and_searchable(site, ids_by_path):
    (name,) = parse_image_paths(site.get(name="éLAN <"))
    assert parse_image_paths(site.get(name="100% [a]")) == [name]
    for page in ("", f"search?id={ids_by_path[name]}", f"image/{ids_by_path[name]}"):
        text = site.get(page).text
        assert "&lt;img src=x" in text
        assert "<img src=x" not in text


def test_color_families_partition_images(site, ids_by_path):
    family_urls = re.findall(r'href="(/-/cbir/photos\?family=[^"]+)"', site.get("families").text)
    assert sorted(
        path for family_url in family_urls for path in parse_image_paths(site.get(html.unescape(family_url)))
    ) == sorted(ids_by_path)


def test_image_page_shows_palette_analysis_and_neighbors(site, connection, ids_by_path):
    image_id = ids_by_path["green/2.jpg"]
    response = site.get(f"image/{image_id}")
    for (color,) in connection.execute("SELECT hex FROM cbir_clusters WHERE image_id = ?", (image_id,)):
        assert color in response.text
    assert response.text.count("<circle") == 12
    assert "data:image/png" in response.text
    assert [path.split("/")[0] for path in parse_image_paths(response)[:8]] == ["green"] * 8
    assert parse_image_paths(response).count("green/2.jpg") == 1


def test_thumbnails_have_no_metadata_and_are_cached_only_by_version(site):
    response = site.get("thumbnail/1")
    assert not Image.open(io.BytesIO(response.content)).getexif()
    assert "no-cache" in response.headers["cache-control"]
    assert "private, max-age" in site.get("thumbnail/1", v="AB").headers["cache-control"]


def test_palette_replaces_missing_thumbnail(site, connection):
    connection.execute("DELETE FROM cbir_thumbnails")
    (color,) = connection.execute("SELECT hex FROM cbir_clusters WHERE image_id = 1 AND rank = 1").fetchone()
    assert f'fill="{color}"' in site.get("thumbnail/1").text
    assert "No thumbnail is stored" in site.get("image/1").text
    assert "search by a part" not in site.get("search", id=1).text


def test_query_image_has_no_downvote_button(site):
    assert site.get("search", id=1, k=5).text.count('title="Less like this"') == 4


def test_vote_for_pruned_image_is_dropped_with_warning(site, connection):
    expected = parse_image_paths(site.get("results", id="1,3"))
    connection.execute("DELETE FROM cbir_images WHERE id IN (12, 13)")
    response = site.get("results", id="1,12,3", unlike_id=13)
    assert "Votes were dropped for images that are no longer stored: 2" in response.text
    assert parse_image_paths(response)[:5] == expected[:5]


def test_palette_bar_widths_match_labels(site):
    text = site.get("image/2").text
    widths = list(map(int, re.findall(r"flex: (\d+)\"></i>", text)))
    labels = list(map(int, re.findall(r"<small>(\d+)%", text)))
    assert [100 * width / sum(widths) for width in widths[: len(labels)]] == pytest.approx(labels, abs=1)


def test_duplicates_page_reflects_database_changes(site, connection):
    response = site.get("duplicates")
    assert parse_image_paths(response) == ["red/0.jpg", "copy.jpg"]
    assert "mirrored" in response.text
    connection.execute("UPDATE cbir_images SET path = replace(path, 'copy', 'renamed')")
    assert parse_image_paths(site.get("duplicates")) == ["red/0.jpg", "renamed.jpg"]
    connection.execute("DELETE FROM cbir_images WHERE width = 240")
    assert "No duplicates" in site.get("duplicates").text


def test_new_images_appear_without_restart(site, connection, query_jpeg):
    assert site.get("search.json", id=1).status_code == 200
    (added_id,) = sqlcbir.Collection(connection).add([("../secret-place/new.jpg", query_jpeg)])
    assert "new.jpg" in parse_image_paths(site.get())
    assert site.post("search.json", query_jpeg).json()["matches"][0]["id"] == added_id


def test_unused_weights_are_dropped_by_page_and_rejected_by_api(site):
    assert parse_image_paths(site.get("search?color=red&weights=0")) == parse_image_paths(site.get("search?color=red"))
    assert site.get("search?color=red&weights=0").status_code == 200
    assert site.get("search.json?color=red&weights=0").status_code == 400


def test_empty_collection_shows_message(site, connection):
    connection.execute("DELETE FROM cbir_images")
    assert "no images yet" in site.get().text
    for page in ("families", "duplicates", "search", "search?color=red"):
        assert site.get(page).status_code == 200


@pytest.mark.parametrize(
    ("path", "expected_status", "expected_message"),
    [
        ("image/999", 404, "no image with the id 999"),
        ("thumbnail/999", 404, "no image with the id 999"),
        ("?page=x", 400, "whole number"),
        ("?taken_from=May", 400, "2021-06-30"),
        ("?where=absent", 400, "no such column"),
        ("search?id=1&weights=7", 400, "Expected weights"),
        ("features.json", 405, "takes POST"),
    ],
)
def test_invalid_request_returns_status_and_message(site, path, expected_status, expected_message):
    response = site.get(path)
    assert (response.status_code, expected_message in response.text) == (expected_status, True)


def test_newer_format_disables_only_plugin_pages(open_site, connection):
    connection.execute("UPDATE cbir_meta SET value = 99 WHERE key = 'format'")
    site = open_site()
    assert "Upgrade sqlcbir" in site.get().text
    assert site.get("/photos/cbir_images").status_code == 200


def test_all_urls_respect_base_url(open_site):
    site = open_site(settings={"base_url": "/under/"})
    for page in ("", "families", "search?id=1", "image/1", "duplicates"):
        urls = re.findall(r'(?:href|src|action|data-url)="(/[^"]*)"', site.get(page).text)
        assert len(urls) > 10
        assert all(url.startswith("/under/") for url in urls)


@pytest.mark.parametrize("page", ["/cbir_images?_size=2&_facet=width", "?sql=SELECT+hash+FROM+cbir_images"])
def test_datasette_links_have_base_url_once_if_the_proxy_keeps_it(open_site, page):
    site = open_site(settings={"base_url": "/under/"})
    text = site.run(site.datasette.client.get(f"/photos{page}", follow_redirects=True)).text  # It adds `base_url`.
    assert re.search(r'"/under/photos[^"]*\.csv', text)
    assert "/under/under/" not in text


def test_requests_wait_for_a_writer(open_site, database, monkeypatch):
    monkeypatch.setattr(compat.sqlite3, "connect", partial(compat.sqlite3.connect, timeout=0.01))
    site = open_site(settings={"sql_time_limit_ms": 200, "num_sql_threads": 1})
    with closing(compat.sqlite3.connect(database, check_same_thread=False)) as writer:
        for page in "", "thumbnail/1":  # The first opens a connection.
            writer.execute("BEGIN EXCLUSIVE")
            (timer := threading.Timer(0.4, writer.rollback)).start()
            assert site.get(page).status_code == 200
            timer.join()


def test_pages_work_with_immutable_database(open_site):
    site = open_site(immutable=True)
    for page in ("", "search?id=1", "duplicates"):
        assert parse_image_paths(site.get(page))


def test_multiple_databases_are_isolated(open_site, database, tmp_path):
    other_database = shutil.copy(database, tmp_path / "more photos.v2.db")
    with closing(sqlite3.connect(other_database)) as connection, connection:
        connection.execute("DELETE FROM cbir_images WHERE id > 2")
    site = open_site(other_database)
    assert 'href="/-/cbir/more+photos~2Ev2"' in site.get("/").text
    assert len(site.get("/-/cbir/more+photos~2Ev2/search.json", id=1).json()["matches"]) == 2
    assert len(site.get("search.json", id=1).json()["matches"]) == 14


def test_non_image_database_is_unchanged(open_site, non_image_database):
    original_bytes = non_image_database.read_bytes()
    site = open_site(non_image_database)
    response = site.get("/-/cbir/plain")
    assert (response.status_code, "plain has no images" in response.text) == (404, True)
    for page in ("/plain", "/plain/paints", "/plain?sql=SELECT+*+FROM+paints"):
        text = site.get(page).text
        assert "/-/cbir/plain" not in text
        assert "hidden table" not in text
    assert non_image_database.read_bytes() == original_bytes


def test_derived_tables_are_hidden(site):
    tables = site.get("/photos.json").json()["tables"]
    assert {table["name"] for table in tables if table["hidden"]} >= {"cbir_chunks", "cbir_packed"}


def test_table_and_query_cells_render_thumbnails_and_colors(site):
    images_html = site.get("/photos/cbir_images").text
    assert 'src="/-/cbir/photos/thumbnail/1"' in images_html
    assert 'href="/-/cbir/photos/search?id=1"' in images_html
    assert "data:image/jpeg" in site.get("/photos/cbir_thumbnails").text
    assert "search?color=%23" in site.get("/photos/cbir_clusters").text
    assert "data:image/jpeg" in site.get("/photos", sql="SELECT jpeg FROM cbir_thumbnails").text
    assert "Main colours" in site.get("/photos", sql="SELECT features FROM cbir_images").text


def test_datasette_starts_without_heavy_imports(database):
    script = (
        "import asyncio, sys; from datasette.app import Datasette;"
        "reply = asyncio.run(Datasette([sys.argv[1]]).client.get('/photos'));"
        "print('/-/cbir/photos' in reply.text, *{'numba', 'apsw', 'torch'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script, database], text=True).split() == ["True"]
