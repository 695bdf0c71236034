import json
import sqlite3
from contextlib import closing

import pytest

from datasette_sqlcbir.web.routes import get_routes

# Datasette enables sqlite3's callback tracebacks, so each exception in an SQL function is reported as unraisable.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

REQUESTS = [
    ("GET", "/-/cbir/photos"),
    ("GET", "families"),
    ("GET", "search?id=1"),
    ("GET", "results?id=1"),
    ("GET", "search.json?id=1"),
    ("POST", "search.json"),
    ("POST", "features.json"),
    ("GET", "lookup.json?id=1"),
    ("POST", "lookup.json"),
    ("GET", "image/1"),
    ("GET", "thumbnail/1"),
    ("GET", "audit"),
    ("GET", "duplicates"),
    ("GET", "spares.txt"),
    ("GET", "trash"),
    ("GET", "folders.json"),
    ("GET", "original/1?absent"),
    ("GET", "large/1?absent"),
    ("GET", "thumbnail?key=absent"),
    ("GET", "find?size=1&hash=absent"),
]
OWNER_PATHS = ["choices", "trash/move", "trash/restore"]
ALLOW_ONLY_ANN = {"allow": {"id": "ann"}}
PERMISSION_RULES = {
    "instance": ALLOW_ONLY_ANN,
    "database": {"databases": {"photos": ALLOW_ONLY_ANN}},
    **{
        table: {"databases": {"photos": {"tables": {table: ALLOW_ONLY_ANN}}}}
        for table in ("cbir_images", "cbir_thumbnails", "cbir_clusters")
    },
}
DENY_SQL_OPTIONS = {"settings": {"default_allow_sql": False}}
SEARCH_SQL = "SELECT cbir_search_json(NULL, 3, :options) AS found"


def test_request_list_covers_every_route():
    assert len({path.partition("?")[0] for _, path in REQUESTS}) + len(OWNER_PATHS) == len(get_routes())


@pytest.mark.parametrize("rule", PERMISSION_RULES)
def test_every_route_enforces_permissions(open_site, query_jpeg, rule):
    site = open_site(metadata=json.loads(json.dumps(PERMISSION_RULES[rule])))
    for method, path in REQUESTS:
        body = query_jpeg if method == "POST" else None
        for actor, expected_status in (("ann", 404 if "absent" in path else 200), ("bob", 403), (None, 403)):
            response = site.request(method, path, actor, content=body)
            assert response.status_code == expected_status, (path, actor)
            assert expected_status == 200 or ".jpg" not in response.text
    for path in OWNER_PATHS:
        assert [site.post(path, b"all=1", actor).status_code for actor in ("ann", "bob", None)] == [403] * 3


def test_database_rule_overrides_instance_rule(open_site):
    site = open_site(metadata={"allow": False, "databases": {"photos": {"allow": True}}})
    assert site.get("/photos/cbir_images").status_code == site.get().status_code == 200


def test_denied_actor_gets_403_for_unknown_database(open_site):
    site = open_site(metadata={"allow": {"id": "ann"}})
    assert site.get("/-/cbir/nothing").status_code == 403
    assert site.get("/-/cbir/nothing", "ann").status_code == 404


def test_gallery_links_are_hidden_from_denied_actors(open_site):
    site = open_site(metadata=json.loads(json.dumps(PERMISSION_RULES["cbir_thumbnails"])))
    for page in ("/", "/photos", "/photos/cbir_centroids"):
        assert 'href="/-/cbir/photos"' in site.get(page, "ann").text
        assert "/-/cbir/" not in site.get(page, "bob").text


@pytest.mark.parametrize("page", ["", "search", "results", "search.json"])
def test_where_filter_requires_execute_sql(open_site, page):
    restricted_site = open_site(**DENY_SQL_OPTIONS)
    assert restricted_site.get(page, id=1, where="width > 1").status_code == 403
    filtered_response = restricted_site.get(page, id=1, folder="red")
    assert filtered_response.status_code == 200
    assert 'name="where"' not in filtered_response.text
    assert "as SQL" not in filtered_response.text
    assert open_site().get(page, id=1, where="width > 1").status_code == 200


@pytest.mark.parametrize(("options", "expected_status"), [({}, 200), (DENY_SQL_OPTIONS, 400)])
def test_where_filter_in_canned_query_requires_execute_sql(open_site, options, expected_status):
    queries = {"databases": {"photos": {"queries": {"similar": {"sql": SEARCH_SQL}}}}}
    config_key = "config" if hasattr(open_site().datasette, "config") else "metadata"
    site = open_site(**{config_key: queries}, **options)
    assert site.get("/photos/similar.json", options='{"id": 1}').status_code == 200
    assert site.get("/photos/similar.json", options='{"id": 1, "where": "id > 1"}').status_code == expected_status


def test_sql_functions_check_execute_sql_per_actor(open_site):
    rules = {"allow_sql": {"id": "ann"}, "queries": {"similar": {"sql": SEARCH_SQL}}}
    site, options = open_site(metadata={"databases": {"photos": rules}}), '{"id": 1, "where": "id > 20"}'
    for actor, expected_status in ("ann", 200), ("bob", 400), (None, 400), ("ann", 200):
        assert site.get("/photos/similar.json", actor, options=options).status_code == expected_status
    assert site.get("/photos.json", "ann", sql=SEARCH_SQL, options=options).status_code == 200


@pytest.mark.parametrize("page", ["search.json", "lookup.json", "features.json"])
def test_cors_allows_cross_origin_upload(open_site, query_jpeg, page):
    cross_site_headers = {
        "origin": "https://other.example",
        "sec-fetch-site": "cross-site",
        "content-type": "image/jpeg",
    }
    preflight_headers = cross_site_headers | {
        "access-control-request-method": "POST",
        "access-control-request-headers": "content-type",
    }
    site = open_site(cors=True)
    preflight, response = (
        site.request("OPTIONS", page, headers=preflight_headers),
        site.request("POST", page, headers=cross_site_headers, content=query_jpeg),
    )
    assert preflight.status_code == response.status_code == 200
    assert "POST" in preflight.headers["access-control-allow-methods"]
    assert "Content-Type" in preflight.headers["access-control-allow-headers"]
    assert response.headers["access-control-allow-origin"] == "*"
    assert "access-control-allow-origin" not in open_site().request("OPTIONS", page, headers=preflight_headers).headers


def test_where_filter_rejects_pragmas(site):
    pragma_filter = "EXISTS (SELECT 1 FROM pragma_compile_options)"
    assert "PRAGMA" in site.get("search.json", id=1, where=pragma_filter).json()["error"]
    assert "PRAGMA" in site.get("/photos", sql=SEARCH_SQL, options=json.dumps({"id": 1, "where": pragma_filter})).text


def test_requests_cannot_read_server_files_by_path(site, query_jpeg, tmp_path):
    path = tmp_path / "photo.jpg"
    path.write_bytes(query_jpeg)
    error_page = site.get("/photos", sql="SELECT cbir_file(:file)", file=str(path)).text
    assert "no such function" in error_page
    assert "(SELECT features FROM cbir_images WHERE id = 12)" in error_page
    assert site.get("/photos.json", sql="SELECT cbir_features(:file)", file=str(path)).status_code == 400
    assert site.post("search.json", str(path).encode()).status_code == 400
    assert site.get("search.json", features=str(path)).status_code == 400


def test_pages_do_not_expose_filesystem_paths(site, tmp_path):
    for method, path in [*REQUESTS, ("GET", "image/999"), ("GET", "search?id=999")]:
        if method == "GET" and ".json" not in path:
            text = site.get(path).text
            assert "secret-place" not in text
            assert str(tmp_path) not in text


def restrict_table(table):
    return {"databases": {"photos": {"tables": {table: {"allow": {"id": "ann"}}}}}}


@pytest.mark.parametrize("table", ["notes", "recent_notes", "cbir_thumbnails", "cbir_failures"])
def test_database_download_requires_permission_for_every_table(open_site, connection, database, table):
    connection.executescript("CREATE TABLE notes (text); CREATE VIEW recent_notes AS SELECT * FROM notes; ANALYZE")
    site = open_site(immutable=True, metadata=restrict_table(table))
    assert site.get("/photos.db").status_code == site.get("/photos.db", "bob").status_code == 403
    assert site.get("/photos.db", "ann").content == database.read_bytes()
    assert open_site(immutable=True).get("/photos.db").content == database.read_bytes()


@pytest.mark.parametrize(
    ("route", "base_url", "path"),
    [
        ("photos", "/", "/~70hotos.db"),
        ("photos", "/gallery/", "/photos.db"),
        ("photos-1a2b3c4", "/", "/photos-1a2b3c4.db"),
        ("my photos.v2", "/gallery/", "/my+photos~2Ev2.db"),
    ],
)
def test_database_download_is_denied_under_any_route(open_site, route, base_url, path):
    site = open_site(immutable=True, metadata=restrict_table("cbir_images"), settings={"base_url": base_url})
    site.datasette.get_database("photos").route = route
    assert (site.get(path).status_code, site.get(path, "ann").status_code) == (403, 200)
    assert site.get(path.replace("h", "%68")).status_code in (403, 404)


def test_download_of_non_image_database_is_not_restricted(open_site, tmp_path):
    with closing(sqlite3.connect(tmp_path / "other.db")) as connection:
        connection.execute("CREATE TABLE notes (text)")
    rules = restrict_table("cbir_images")
    rules["databases"]["other"] = {"tables": {"notes": {"allow": False}}}
    assert open_site(tmp_path / "other.db", immutable=True, metadata=rules).get("/other.db").status_code == 200


def test_strips_inherit_the_permissions_of_thumbnails(open_site):
    site = open_site(metadata=restrict_table("cbir_thumbnails"))
    assert [site.get("/photos/cbir_strips.json", actor).status_code for actor in (None, "ann")] == [403, 200]


@pytest.mark.parametrize("restricted_table", ["cbir_images", "cbir_failures"])
def test_path_tables_are_hidden_and_inherit_permissions(open_site, restricted_table):
    site = open_site(metadata=restrict_table(restricted_table))
    hidden_tables = site.run(site.datasette.get_database("photos").hidden_table_names())
    for name in "directories", "removals", "symlinks", "choices", "trash", "comparisons":
        table = f"cbir_{name}"
        assert table in hidden_tables
        assert [site.get(f"/photos/{table}.json", actor).status_code for actor in (None, "ann")] == [403, 200]
        assert site.get(f"/photos/{table.upper()}.json").status_code in (403, 404)


@pytest.mark.usefixtures("photo_metadata")
@pytest.mark.parametrize("restricted_table", ["cbir_images", "cbir_thumbnails", "cbir_metadata", "cbir_keywords"])
def test_metadata_is_as_private_as_its_pictures_and_its_tables(open_site, restricted_table):
    site = open_site(metadata=restrict_table(restricted_table) | {"plugins": {"sqlcbir": {"location": True}}})
    paths = ["/photos/cbir_metadata_fts.json", "/photos/cbir_metadata_fts_content.json", "/-/cbir/photos?place=Zqcity"]
    if restricted_table in ("cbir_images", "cbir_thumbnails"):
        paths += ["/photos/cbir_metadata.json", "/photos/cbir_keywords.json"]
    for path in paths:
        assert [site.get(path, actor).status_code for actor in (None, "ann")] == [403, 200], path
    for path in "/-/cbir/photos", "/-/cbir/photos/image/1":
        assert ["Zqcity" in site.get(path, actor).text for actor in (None, "ann")] == [False, True], path
