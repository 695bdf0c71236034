import html
import re

import pytest

import sqlcbir
from tests.plugin.conftest import make_noise_image
from tests.support.synthetic_images import encode_to_bytes

pytestmark = pytest.mark.usefixtures("photo_metadata")


def parse_ids(page):
    return sorted(map(int, re.findall(r'<img src="[^"]*/thumbnail/(\d+)', page.text)))


def parse_choices(page, name):
    """Return the counts in the list `name`, by value."""
    select_html = re.search(rf'<select name="{name}">(.*?)</select>', page.text, re.DOTALL)[1]
    options = re.findall(r'<option value="([^"]+)"[^>]*>[^<]*\((\d+)\)</option>', select_html)
    return {html.unescape(value): int(count) for value, count in options}


@pytest.mark.parametrize(
    ("filters", "expected_ids"),
    [
        ({"match": "CAFE"}, [1, 5]),
        ({"match": 'beach "zqgrandma'}, [1]),
        ({"match": "NEAR( * OR"}, []),
        ({"camera": 'iPhone "<i>"'}, [3, 4]),
        ({"near": "43.76, 11.76, 200 km"}, [1, 2]),
        ({"rating": 4}, [1, 3, 5]),
        ({"place": "Zqland"}, [1, 2]),
        ({"place": "Zqland", "rating": 4, "match": "beach", "camera": "NIKON D70"}, [1]),
    ],
)
def test_filter_applies_to_gallery_search_and_sql_link(open_owner_site, filters, expected_ids):
    site = open_owner_site()
    assert parse_ids(site.get("", **filters)) == expected_ids
    assert sorted(match["id"] for match in site.get("search.json", id=9, **filters).json()["matches"]) == expected_ids
    for query in {"id": 9}, {"color": "red"}:
        sql_url = html.unescape(
            re.search(r'href="([^"]+)">View this search', site.get("search", **query, **filters).text)[1]
        )
        rows = site.get(sql_url.replace("?", ".json?_shape=array&", 1)).json()
        assert sorted(row["id"] for row in rows) == expected_ids


def test_counts_follow_other_filters_but_not_their_own(open_owner_site):
    site = open_owner_site()
    page = site.get("")
    assert parse_choices(page, "camera") == {'iPhone "<i>"': 2, "NIKON D70": 2}
    assert parse_choices(page, "rating") == {"1": 4, "2": 4, "3": 4, "4": 3, "5": 2}
    assert parse_choices(page, "place") == {"Zqcity": 1, "Zqisle": 1, "Zqland": 2, "Zqstate": 1, "Zqtown": 1}
    page = site.get("", camera="NIKON D70", rating=4)
    assert parse_choices(page, "camera") == {'iPhone "<i>"': 1, "NIKON D70": 1}
    assert parse_choices(page, "rating") == {"1": 2, "2": 2, "3": 2, "4": 1, "5": 1}
    assert parse_choices(site.get("", match="beach"), "place") == {"Zqcity": 1, "Zqland": 1, "Zqstate": 1}
    assert "search?id=1&amp;camera=NIKON+D70&amp;rating=4" in page.text


def test_counts_leave_out_trashed_images(site, connection):
    connection.execute("UPDATE cbir_images SET file_status = 'trashed' WHERE id IN (2, 3, 4)")
    for path in "", "search", "duplicates":
        assert parse_choices(site.get(path), "camera") == {"NIKON D70": 1}


def test_private_table_is_left_out_of_counts_and_filters(open_site, connection):

    connection.execute("CREATE TABLE scans (id INTEGER PRIMARY KEY, image BLOB)")
    connection.execute("INSERT INTO scans VALUES (1, ?)", [encode_to_bytes(make_noise_image(7, (9, 9, 9)), "JPEG")])
    sqlcbir.Collection(connection).ingest(table="scans", column="image", workers=1)
    (image_id,) = connection.execute("SELECT max(id) FROM cbir_images").fetchone()
    connection.execute(
        "INSERT OR REPLACE INTO cbir_metadata (image_id, model, caption) VALUES (?, 'Zqscanner', 'diary')", [image_id]
    )
    rules = {"allow_sql": {"id": "ann"}, "databases": {"photos": {"tables": {"scans": {"allow": {"id": "ann"}}}}}}
    site = open_site(metadata=rules | {"plugins": {"sqlcbir": {"location": True}}})
    for actor, is_visible in (None, False), ("ann", True):
        for path in "", "?rating=x", "search", "duplicates", f"image/{image_id}", "/photos/cbir_metadata":
            assert ("Zqscanner" in site.get(path, actor).text) == is_visible, path
        for filters in {"match": "diary"}, {"camera": "Zqscanner"}:
            assert len(site.get("search.json", actor, id=1, **filters).json()["matches"]) == is_visible
        for table in "cbir_keywords", "cbir_metadata_fts", "cbir_metadata_fts_content", "cbir_videos", "cbir_frames":
            assert (site.get(f"/photos/{table}", actor).status_code == 200) == is_visible, table


def test_image_page_shows_metadata_as_text(open_owner_site):
    site = open_owner_site()
    page = site.get("image/1").text
    entries = re.findall(r"<dt>(\w+)</dt>\s*<dd>(.*?)</dd>", page[page.index("<h3>Metadata") :])
    assert {label: html.unescape(re.sub("<[^>]*>", "", value)) for label, value in entries} == {
        "Caption": "Café <b>terrace</b>",
        "Rating": "★★★★★",
        "Keywords": "Zqcity · beach",
        "People": "Zqgrandma",
        "Camera": "NIKON D70",
        "Exposure": "50 mm · f/2.8 · 1/250 s · ISO 200",
        "Place": "Zqcity · Zqstate · Zqland",
        "Position": "43.76540, 11.76540",
        "Altitude": "7,654 m",
    }
    assert "Apple iPhone &#34;&lt;i&gt;&#34;" in site.get("image/3").text
    assert "<h3>Metadata" not in site.get("image/9").text


@pytest.mark.parametrize("rating", ["0", "six", "4.5"])
def test_invalid_rating_is_reported(site, rating):
    response = site.get("search.json", id=1, rating=rating)
    assert (response.status_code, "rating" in response.json()["error"]) == (400, True)
