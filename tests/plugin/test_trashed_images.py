"""The pages exclude trashed images, and the JSON API marks them."""

import html
import json
import re
from urllib.parse import parse_qsl, urlsplit

import pytest

import sqlcbir
from datasette_sqlcbir.views import gallery
from tests.support.html_parsing import find_link_url, parse_image_paths


@pytest.fixture(autouse=True)
def trashed_red_images(connection):
    connection.execute("UPDATE cbir_images SET file_status = 'trashed' WHERE path GLOB '*/red/*'")


def test_gallery_pages_are_full_and_exclude_trashed_images(site, ids_by_path, monkeypatch):
    monkeypatch.setattr(gallery, "PAGE_SIZE", 5)
    pages = [site.get(sort="newest")]
    while next_url := find_link_url(pages[-1], 'rel="next"'):
        pages.append(site.get(next_url))
    assert "18 images" in pages[0].text
    assert [len(parse_image_paths(page)) for page in pages] == [5, 5, 5, 3]
    assert {path for page in pages for path in parse_image_paths(page)} == {
        path for path in ids_by_path if not path.startswith("red/")
    }
    assert site.get("folders.json", q="red").json()["folders"] == []


def test_colour_families_do_not_count_trashed_images(site, connection):
    connection.execute("UPDATE cbir_images SET vq_code = path GLOB '*/red/*' OR path GLOB '*/green/*'")
    page = site.get("families")
    assert sorted(map(int, re.findall(r"(\d+) images", page.text))) == [8, 10]
    assert not any(path.startswith("red/") for path in parse_image_paths(page))


@pytest.mark.parametrize("method", ["blend", "clusters", "centroid"])
def test_results_page_equals_a_search_without_trashed_images(site, ids_by_path, connection, method):
    query = {"id": ids_by_path["copy.jpg"], "k": 4, "offset": 2, "method": method}
    expected = [match.id for match in sqlcbir.Collection(connection).search(where="path NOT GLOB '*/red/*'", **query)]
    page = site.get("search", **query)
    assert list(map(int, re.findall(r'class="cbir-result" data-id="(\d+)"', page.text))) == expected
    assert [match["id"] for match in site.get(find_link_url(page, r"search\.json")).json()["matches"]] == expected
    sql_arguments = dict(parse_qsl(urlsplit(html.unescape(find_link_url(page, "as SQL"))).query))
    assert [row["id"] for row in site.get("/photos.json", _shape="array", **sql_arguments).json()] == expected


def test_json_search_equals_the_library_and_marks_trashed_images(site, ids_by_path, connection):
    matches = site.get("search.json", id=ids_by_path["copy.jpg"], k=5).json()["matches"]
    expected = sqlcbir.Collection(connection).search(id=ids_by_path["copy.jpg"], k=5)
    assert matches == json.loads(json.dumps([match.as_dict() for match in expected]))
    assert matches[1]["file_status"] == "trashed"


def test_image_page_marks_a_trashed_image_and_excludes_trashed_neighbours(site, ids_by_path):
    page = site.get(f"image/{ids_by_path['red/0.jpg']}")
    assert '<span class="cbir-badge cbir-unavailable">trashed</span>' in page.text
    assert "its file is in the trash" in page.text
    assert [path for path in parse_image_paths(page) if path.startswith("red/")] == ["red/0.jpg"]
