import html
import json
import re
import subprocess
import sys
from urllib.parse import urlencode

import pytest
from PIL import Image

import sqlcbir
from datasette_sqlcbir.web import uploads
from tests.support.html_parsing import find_link_url
from tests.support.synthetic_images import encode_to_bytes

SEARCH_OPTIONS = [
    {"id": 3},
    {"id": 3, "weights": 0.2, "k": 5},
    {"id": 3, "weights": "texture=2,layout=1", "offset": 4},
    {"id": [3, 12], "unlike_id": [20]},
    {"id": 3, "any_orientation": 1, "min_score": 0.6},
    {"id": 3, "crop": "20,10,150,120"},
    {"id": 3, "method": "clusters", "clusters": 3, "weights": 0.8},
    {"id": 3, "method": "centroid", "any_orientation": 1},
    {"id": 3, "where": "id % 2 = 0"},
    {"id": 3, "color": "#c00:60,white:20"},
    {"color": "green"},
]


def get_ranking(results):
    return [(result["id"], result["score"]) for result in results]


def get_sql_link_ranking(site, page, actor=None):
    sql_url = html.unescape(re.search(r'href="([^"]*)">View this search as SQL', page.text)[1])
    assert "data:image/jpeg" in site.get(sql_url, actor).text
    return get_ranking(site.get(sql_url.replace("/photos?", "/photos.json?_shape=array&"), actor).json())


@pytest.mark.parametrize("options", SEARCH_OPTIONS, ids=str)
def test_json_page_and_sql_link_match_python_api(site, connection, options):
    options = {"k": 14, **options}
    expected = [match.as_dict() for match in sqlcbir.Collection(connection).search(**options)]
    assert expected
    assert site.get("search.json", **options).json() == {"ok": True, "matches": expected}
    page = site.get("search", **options)
    assert re.findall(r'cbir-result" data-id="(\d+)', page.text) == [str(match["id"]) for match in expected]
    assert get_sql_link_ranking(site, page) == get_ranking(expected)


@pytest.mark.parametrize("options", [{}, {"any_orientation": 1}, {"any_orientation": 1, "where": "width > 1 -- {all}"}])
def test_sql_link_includes_filters_on_private_site(open_site, ids_by_path, options):
    site = open_site(metadata={"allow": {"id": "ann"}})
    options = options | {"id": ids_by_path["red/1.jpg"], "folder": "green", "taken_to": "2021", "name": "jp"}
    json_ranking = get_ranking(site.get("search.json", "ann", **options).json()["matches"])
    assert {image_id for image_id, _ in json_ranking} == {ids_by_path["green/0.jpg"], ids_by_path["green/1.jpg"]}
    assert get_sql_link_ranking(site, site.get("search", "ann", **options), "ann") == json_ranking


@pytest.mark.parametrize("options", [{}, {"crop": "0,0,100,100", "weights": 1, "explain": 1}])
def test_upload_matches_python_api_and_is_not_stored(site, database, connection, query_jpeg, options):
    original_bytes = database.read_bytes()
    expected = [match.as_dict() for match in sqlcbir.Collection(connection).search(query_jpeg, **options)]
    assert site.post("search.json", query_jpeg, **options).json()["matches"] == expected
    assert database.read_bytes() == original_bytes
    assert list(database.parent.iterdir()) == [database]


def test_search_by_returned_features_matches_upload(site, query_jpeg):
    response = site.post("search.json", query_jpeg).json()
    assert site.post("features.json", query_jpeg).json()["features"] == response["features"]
    assert site.get("search.json", features=response["features"]).json()["matches"] == response["matches"]
    page = site.get("search", features=response["features"], k=14)
    assert get_sql_link_ranking(site, page) == get_ranking(response["matches"])


def test_upload_accepts_form_content_type_with_cookie(site, query_jpeg):
    headers = {"content-type": "application/x-www-form-urlencoded"}
    assert site.request("POST", "search.json", "ann", headers, content=query_jpeg).status_code == 200


def test_upload_accepts_200_megapixel_jpeg(site):
    large_jpeg = encode_to_bytes(Image.new("L", (16320, 12240)), "JPEG") + bytes(5_000_000)
    assert site.post("features.json", large_jpeg).status_code == 200


@pytest.mark.parametrize("route", ["search.json", "features.json"])
def test_invalid_upload_returns_error_message(site, query_jpeg, monkeypatch, route):
    def get_status_and_error(response):
        return response.status_code, response.json()["error"]

    async def generate_chunked_body():
        for _ in range(3):
            yield bytes(50_000)

    monkeypatch.setattr(uploads, "MAX_BYTES", 100_000)
    assert get_status_and_error(site.post(route, bytes(100_001)))[0] == 413
    assert get_status_and_error(site.post(route, generate_chunked_body()))[0] == 413
    status, message = get_status_and_error(site.post(route, encode_to_bytes(Image.new("1", (9000, 8000)))))
    assert (status, "9,000 x 8,000" in message) == (413, True)
    assert "no body" in get_status_and_error(site.post(route, b""))[1]
    assert get_status_and_error(site.post(route, b"not an image"))[0] == 400
    assert get_status_and_error(site.post(route, query_jpeg[:700]))[0] == 400
    assert "--data-binary" in get_status_and_error(site.request("POST", route, files={"image": query_jpeg}))[1]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({}, "nothing to search by"),
        ({"id": "x"}, "whole number"),
        ({"id": 10**30}, "whole number"),
        ({"id": 999}, "999"),
        ({"id": 1, "k": 1001}, "from 1 to 1000"),
        ({"id": 1, "weights": "nan"}, "not a channel"),
        ({"id": 1, "method": "magic"}, "blend, related, clusters, centroid"),
        ({"id": ",".join(["1"] * 21)}, "at most 20"),
        ({"id": 1, "weights": "subject=1"}, "--subject"),
        ({"color": "reddish"}, "Unknown colour"),
        ({"features": "Q0JJUgAA"}, "damaged"),
        ({"id": 1, "unlike": "a.jpg"}, "unlike_id"),
        ({"id": 1, "brand": "Acme"}, "Unknown argument 'brand'"),
        ({"id": 1, "query": "a.jpg"}, "Unknown argument 'query'"),
        ({"features": "é"}, "Upload the image or"),
    ],
)
def test_invalid_option_returns_error_message(site, options, expected_message):
    response = site.get("search.json?" + urlencode(options))
    assert (response.status_code, response.json()["ok"]) == (400, False)
    assert expected_message in response.json()["error"]


@pytest.mark.parametrize("route", ["search.json", "lookup.json", "features.json"])
def test_unknown_argument_is_rejected_unless_reserved_or_empty(site, query_jpeg, route):
    response = site.post(route, query_jpeg, brand="Acme")
    assert (response.status_code, "'brand'" in response.json()["error"]) == (400, True)
    assert site.post(route, query_jpeg, _token="a", brand="").status_code == 200


def test_page_reports_unknown_argument_and_omits_it_from_json_link(site):
    response = site.get("search", id=1, brand="Acme", sort="newest")
    assert "Unknown arguments were ignored: brand." in response.text
    assert site.get(find_link_url(response, ">JSON<")).status_code == 200


def test_json_respects_cors_flag(open_site):
    assert open_site(cors=True).get("search.json", id=1).headers["access-control-allow-origin"] == "*"
    assert "access-control-allow-origin" not in open_site().get("search.json", id=1).headers


INFINITE_QUERY = "(WITH RECURSIVE n(i) AS (VALUES (1) UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n)"


def test_where_filter_respects_sql_time_limit(open_site):
    site = open_site(settings={"sql_time_limit_ms": 200})
    for page in ("", "search.json"):
        assert "sql_time_limit_ms" in site.get(page, id=1, where=INFINITE_QUERY).text
    options = json.dumps({"id": 1, "where": INFINITE_QUERY})
    response = site.get("/photos", sql="SELECT cbir_search_json(NULL, 3, :options)", options=options)
    assert "took too long" in response.text
    assert site.get("search.json", id=1).status_code == 200


def test_kernel_loading_is_excluded_from_filter_time_limit(database):
    """Run in a subprocess where importing numba takes longer than the SQL time limit."""
    script = """
import asyncio, sys, time
from datasette.app import Datasette
class SlowNumba:
    def find_spec(name, *_):
        if name == "numba":
            time.sleep(1.1)
sys.meta_path.insert(0, SlowNumba)
print(asyncio.run(Datasette([sys.argv[1]]).client.get(sys.argv[2])).status_code)
"""
    path = "/-/cbir/photos/search.json?" + urlencode(
        {"id": 1, "where": INFINITE_QUERY.replace("FROM n)", "FROM n LIMIT 999)", 1)}
    )
    assert subprocess.check_output([sys.executable, "-c", script, database, path], text=True).strip() == "200"
