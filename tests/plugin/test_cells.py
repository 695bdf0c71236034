"""Thumbnails in Datasette's own tables and query results, and who gets them."""

import re

import pytest

import sqlcbir
from tests.support.synthetic_images import encode_to_bytes, make_shapes_image

RANKING = "ORDER BY cbir_sim(features, (SELECT features FROM cbir_images WHERE id = 9)) DESC LIMIT 5"
ONLY_ANN = {"allow": {"id": "ann"}}


def parse_thumbnail_ids(response):
    assert response.status_code == 200, response.text
    pairs = re.findall(r'search\?id=(\d+)"[^>]*>\s*<img src="/-/cbir/photos/thumbnail/(\d+)"', response.text)
    assert all(link_id == image_id for link_id, image_id in pairs)
    return [int(image_id) for _, image_id in pairs]


@pytest.fixture
def scan_ids(connection, tmp_path):
    """The image ids of the linked table `scans`, whose rows 1 and 2 hold a path and a blob."""
    make_shapes_image(1).save(tmp_path / "scan.jpg")
    connection.execute("CREATE TABLE scans (id INTEGER PRIMARY KEY, file)")
    connection.execute("INSERT INTO scans VALUES (1, 'scan.jpg'), (2, ?)", [encode_to_bytes(make_shapes_image(2))])
    sqlcbir.Collection(connection).ingest(table="scans", column="file", workers=1)
    return [image_id for (image_id,) in connection.execute("SELECT image_id FROM cbir_of_scans_file ORDER BY key")]


@pytest.mark.parametrize("columns", ["path", "features", "path AS name, features", "2 AS id, features", "*"])
def test_ranked_query_shows_one_thumbnail_per_row(site, connection, columns):
    expected = [match.id for match in sqlcbir.Collection(connection).search(id=9, k=5)]
    assert parse_thumbnail_ids(site.get("/photos", sql=f"SELECT {columns} FROM cbir_images {RANKING}")) == expected


def test_path_selects_among_copies_with_equal_features(site, connection):
    (features,) = connection.execute("SELECT features FROM cbir_images WHERE id = 1").fetchone()
    (copy_id,) = sqlcbir.Collection(connection).add({"<b>copy": features})
    response = site.get("/photos", sql=f"SELECT path, features FROM cbir_images WHERE id = {copy_id}")
    assert parse_thumbnail_ids(response) == [copy_id]
    assert f'image/{copy_id}" title="View it large">&lt;b&gt;copy' in response.text


def test_tables_of_paths_show_thumbnails(site, connection, scan_ids):
    connection.execute(
        "CREATE TABLE picks AS SELECT path, features FROM cbir_images WHERE id = 3 UNION ALL SELECT 'other.jpg', NULL"
    )
    assert parse_thumbnail_ids(site.get("/photos/picks")) == [3]
    assert parse_thumbnail_ids(site.get("/photos", sql="SELECT file FROM scans")) == scan_ids


@pytest.mark.parametrize(
    "sql", ["SELECT file FROM scans", "SELECT path FROM cbir_images", "SELECT features FROM cbir_images"]
)
@pytest.mark.parametrize("private_table", ["scans", "cbir_thumbnails"])
def test_canned_query_shows_no_sign_of_hidden_images(open_site, scan_ids, sql, private_table):
    rules = {"allow_sql": False, "tables": {private_table: dict(ONLY_ANN)}, "queries": {"list": {"sql": sql}}}
    site = open_site(metadata={"databases": {"photos": rules}})
    assert set(scan_ids) <= set(parse_thumbnail_ids(site.get("/photos/list", "ann")))
    linked_ids = set(map(int, re.findall(r"/-/cbir/photos/\w+(?:/|\?id=)(\d+)", site.get("/photos/list").text)))
    shows_public_images = private_table == "scans" and "cbir_images" in sql
    assert linked_ids == (set(range(1, 27)) if shows_public_images else set())


def test_public_table_in_private_database_keeps_its_blob_link(open_site, scan_ids):
    site = open_site(metadata={"databases": {"photos": ONLY_ANN | {"tables": {"scans": {"allow": True}}}}})
    assert site.get("/photos/scans", "ann").text.count("/-/cbir/photos/thumbnail?") == 2
    text = site.get("/photos/scans").text
    assert "/-/cbir/" not in text
    assert "scan.jpg" in text
    assert "scans/2.blob" in text


@pytest.mark.parametrize(
    "score", ["cbir_sim(features, {})", "cbir_sim({}, features)", "cbir_centroid_distance(features, {})"]
)
def test_ranking_by_null_image_shows_warning(site, score):
    for image_id, expects_warning in (1042, True), (1, False):
        order = score.format(f"(SELECT features FROM cbir_images WHERE id = {image_id})")
        response = site.get("/photos", sql=f"SELECT path FROM cbir_images ORDER BY {order} LIMIT 2")
        assert (response.status_code, "are not ranked" in response.text) == (200, expects_warning)
