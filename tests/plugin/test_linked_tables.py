"""Search from the rows of a linked table, and the visibility of images from restricted tables."""

import html
import json
import re

import pytest

import sqlcbir
from sqlcbir.store.queries import load_query
from tests.support.synthetic_images import encode_to_bytes, make_shapes_image

PRIVATE_TABLE_CONFIG = {
    "databases": {"photos": {"allow_sql": {"id": "ann"}, "tables": {"secrets": {"allow": {"id": "ann"}}}}}
}


def make_jpeg(seed):
    return encode_to_bytes(make_shapes_image(seed), "JPEG")


@pytest.fixture(autouse=True)
def ids_by_title(connection):
    """The ids of the linked images, keyed by title. The `secrets` rows duplicate the first two `objects` rows."""
    collection = sqlcbir.Collection(connection)
    for table, name, keys in ("objects", "Vase", (1, 2, 3)), ("secrets", "Classified", (1, 2)):
        connection.execute(f"CREATE TABLE {table} (id INTEGER PRIMARY KEY, name TEXT, photo BLOB)")
        connection.executemany(
            f"INSERT INTO {table} VALUES (?, ?, ?)", [(key, f"{name} {key}", make_jpeg(key)) for key in keys]
        )
        collection.ingest(table=table, column="photo", title="name", workers=1)
    return {match.title: match.id for match in collection.search(id=1, k=100) if match.table}


def parse_cell_images(response):
    """Return the (search URL, thumbnail URL) of each image cell in `response`."""
    matches = re.findall(r'<a href="([^"]+)" title="Find images like this">\s*<img src="([^"]+)"', response.text)
    return [tuple(map(html.unescape, pair)) for pair in matches]


@pytest.mark.parametrize(("page", "cell_index"), [("/photos/objects", 1), ("/photos/objects/2", 0)])
def test_image_cell_links_to_search_with_links_to_similar_rows(site, connection, ids_by_title, page, cell_index):
    response = site.get(page)
    assert "Binary" not in response.text
    search_url, thumbnail_url = parse_cell_images(response)[cell_index]
    thumbnail_rows = connection.execute(
        "SELECT jpeg FROM cbir_thumbnails WHERE image_id = ?", (ids_by_title["Vase 2"],)
    )
    assert site.get(thumbnail_url).content == thumbnail_rows.fetchone()[0]
    download_url = re.findall(r'href="([^"]+\.blob[^"]+)"', response.text)[cell_index]
    assert site.get(download_url).content == make_jpeg(2)
    results = re.findall(
        r'<a href="(/photos/objects/\d)" data-action="about" title="About [^"]+">([^<]+)', site.get(search_url).text
    )
    assert results[0] == ("/photos/objects/2", "Vase 2")
    assert ("/photos/objects/3", "Vase 3") in results


def test_row_blob_is_served_as_original_until_modified(site, connection, ids_by_title):
    response = site.get(f"original/{ids_by_title['Vase 2']}", download=1)
    assert response.content == make_jpeg(2)
    assert response.headers["content-disposition"] == "attachment; filename*=UTF-8''Vase%202.jpg"
    connection.execute("UPDATE objects SET photo = ? WHERE id = 2", (make_jpeg(9),))
    assert site.get(f"original/{ids_by_title['Vase 2']}").status_code == 404


def test_api_accepts_row_keys_and_table_column_filters(site):
    matches = site.get("search.json", key=1, table="objects", where="id != 2").json()["matches"]
    assert [(match["table"], match["key"], match["title"]) for match in matches] == [
        ("objects", 1, "Vase 1"),
        ("objects", 3, "Vase 3"),
    ]
    assert site.get("lookup.json", key=3, table="objects").json()["matches"] == []
    assert "1 image" in site.get(name="vase 3").text


@pytest.mark.parametrize("columns", ["objects.id, jpeg", "image_id, jpeg, objects.id", "objects.id, photo"])
def test_image_cell_in_join_links_to_correct_image(site, ids_by_title, columns):
    join = "objects JOIN cbir_of_objects_photo ON key = objects.id JOIN cbir_thumbnails USING (image_id)"
    ((search_url, _),) = parse_cell_images(
        site.get("/photos", sql=f"SELECT {columns} FROM {join} WHERE objects.id = 3")
    )
    assert re.search(r'cbir-result" data-id="(\d+)"', site.get(search_url).text)[1] == str(ids_by_title["Vase 3"])


def test_damaged_image_of_a_record_reports_its_failure(open_site, connection):
    connection.execute("INSERT INTO objects VALUES (4, 'Damaged', ?), (5, 'New', NULL)", [make_jpeg(4)[:200]])
    sqlcbir.Collection(connection).ingest(table="objects", column="photo", workers=1)
    (reason,) = connection.execute("SELECT error FROM cbir_failures").fetchone()
    site = open_site(metadata={"databases": {"photos": {"tables": {"cbir_failures": {"allow": {"id": "ann"}}}}}})
    assert reason in site.get("search.json", "ann", key=4).json()["error"]
    assert reason in html.unescape(site.get("search", "ann", table="objects", key=4).text)
    assert reason not in site.get("search.json", key=4).json()["error"]
    assert "sqlcbir ingest" in site.get("search.json", "ann", key=5).json()["error"]


def test_deleted_row_disappears_from_all_pages(site, connection, ids_by_title):
    assert "Classified 1" in site.get("duplicates").text
    connection.execute("DELETE FROM secrets WHERE id = 1")
    assert "30 images" in site.get().text
    for page in "", "duplicates", f"image/{ids_by_title['Vase 1']}":
        assert "Classified 1" not in site.get(page).text
    assert site.get(f"thumbnail/{ids_by_title['Classified 1']}").status_code == 404


def test_restricted_table_is_hidden_from_all_pages(open_site, ids_by_title):
    site, public_id, private_id = (
        open_site(metadata=PRIVATE_TABLE_CONFIG),
        ids_by_title["Vase 1"],
        ids_by_title["Classified 1"],
    )
    pages = [
        "",
        "duplicates",
        f"image/{public_id}",
        f"search?id={public_id}",
        f"search.json?id={public_id}",
        f"lookup.json?id={public_id}",
    ]
    for page in [*pages, "?name=classified"]:
        assert "Classified" in site.get(page, "ann").text
        response = site.get(page)
        assert response.status_code == 200
        assert not re.search(f"Classified|secrets|thumbnail/{private_id}", response.text), page
    assert "29 images" in site.get().text
    assert sum(map(int, re.findall(r"(\d+) images?<", site.get("families").text))) == 29
    assert site.get("folders.json", q="photo").json()["folders"] == ["objects.photo"]
    for directory in "secrets.photo", "absent.photo":
        assert "no such directory" in site.get(folder=directory).text
    path_templates = "image/{}", "thumbnail/{}", "original/{}", "large/{}"
    for page in *path_templates, "search.json?id={}", "search.json?id=1&unlike_id={}", "lookup.json?id={}":
        hidden_response, absent_response = site.get(page.format(private_id)), site.get(page.format(999))
        assert hidden_response.status_code == absent_response.status_code != 200
    assert site.get("thumbnail", table="secrets", key=1).status_code == 404
    assert site.get("search.json", table="secrets", key=1).status_code == 400
    assert site.get("search.json", key=1).json()["matches"][0]["title"] == "Vase 1"


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("call", ["cbir_search_json(NULL, 100, :options)", "cbir_lookup_json(NULL, :options)"])
@pytest.mark.parametrize("name", ["find", "cbir"])
def test_canned_query_excludes_restricted_table(open_site, ids_by_title, call, name):
    rules = PRIVATE_TABLE_CONFIG["databases"]["photos"] | {"queries": {name: {"sql": f"SELECT {call}"}}}
    site = open_site(metadata={"databases": {"photos": rules}})

    def run_canned_query(actor=None, **options):
        return site.get(f"/photos/{name}.json", actor, options=json.dumps(options))

    id_filter = {"where": load_query("datasette", "where_id_in_list"), "params": {"ids": json.dumps(list(range(100)))}}
    for options in {"id": ids_by_title["Vase 1"]}, {"id": ids_by_title["Vase 1"], **id_filter}:
        assert "Classified 1" in run_canned_query("ann", **options).text
        response = run_canned_query(**options)
        assert response.status_code == 200
        assert not re.search("Classified|secrets", response.text)
    assert run_canned_query(table="objects", key=1).status_code == 200
    for options in {"id": ids_by_title["Classified 1"]}, {"table": "SECRETS", "key": 1}, {"key": 3}:
        assert (run_canned_query("ann", **options).status_code, run_canned_query(**options).status_code) == (200, 400)


def test_cbir_tables_are_denied_if_a_linked_table_is_restricted(open_site):
    site = open_site(metadata=PRIVATE_TABLE_CONFIG)
    for table in "cbir_images", "cbir_thumbnails", "cbir_clusters", "cbir_failures", "cbir_of_secrets_photo":
        assert site.get(f"/photos/{table}.json").status_code in (403, 404)
    assert site.get("/photos/cbir_images.json", "ann").status_code == 200
    page = site.get("/photos").text
    assert "/-/cbir/photos" in page
    assert not re.search("cbir_images|secrets", page)
    assert len(parse_cell_images(site.get("/photos/objects"))) == 3


RENAME_SQL = "ALTER TABLE secrets RENAME TO vault"
SOURCE_KEY_CONDITION = "key = 'table:cbir_of_secrets_photo'"
SOURCE_CHANGES = {
    "renamed": RENAME_SQL,
    "renamed, and its name reused": f"{RENAME_SQL}; CREATE TABLE secrets (id INTEGER PRIMARY KEY, name, photo)",
    "renamed to another case": f"{RENAME_SQL}; ALTER TABLE vault RENAME TO Secrets",
    "copied and dropped": "CREATE TABLE vault AS SELECT * FROM secrets; DROP TABLE secrets",
    "copied, dropped and its name reused": (
        "CREATE TABLE vault AS SELECT * FROM secrets; DROP TABLE secrets; "
        "CREATE TABLE secrets AS SELECT id, '' AS name, x'00' AS photo FROM vault"
    ),
    "column renamed": "ALTER TABLE secrets RENAME COLUMN photo TO scan",
    "entry deleted": f"DELETE FROM cbir_meta WHERE {SOURCE_KEY_CONDITION}",
    "entry unparsable": f"UPDATE cbir_meta SET value = '{{' WHERE {SOURCE_KEY_CONDITION}",
    "entry with an unknown field": (
        f"UPDATE cbir_meta SET value = json_set(value, '$.new', 1) WHERE {SOURCE_KEY_CONDITION}"
    ),
    "link table dropped": "DROP TABLE cbir_of_secrets_photo",
}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("change", SOURCE_CHANGES.values(), ids=SOURCE_CHANGES)
def test_images_of_unverified_source_are_hidden(open_site, connection, ids_by_title, change):
    connection.executescript(change)
    tables = {"Secrets" if "Secrets" in change else "vault": {"allow": {"id": "ann"}}}
    queries = {"find": {"sql": "SELECT cbir_search_json(NULL, 100, :options) AS found"}}
    rules = {"allow_sql": False, "tables": tables, "queries": queries}
    site = open_site(immutable=True, metadata={"databases": {"photos": rules}})
    public_id, private_id = ids_by_title["Vase 1"], ids_by_title["Classified 1"]
    for page in (
        "",
        f"image/{public_id}",
        f"search.json?id={public_id}",
        f"lookup.json?id={public_id}",
        "folders.json?q=e",
    ):
        response = site.get(page)
        assert response.status_code == 200, page
        assert not re.search(f"(?i)Classified|secrets|thumbnail/{private_id}", response.text), page
    for page in "image/{}", "thumbnail/{}", "original/{}", "search.json?id={}", "lookup.json?id={}":
        assert site.get(page.format(private_id)).status_code == site.get(page.format(999)).status_code != 200, page
    assert site.get(f"thumbnail/{public_id}").status_code == site.get("thumbnail/1").status_code == 200
    search_response = site.get("/photos/find.json", options=json.dumps({"id": public_id}))
    assert ("Vase 2" in search_response.text, "secrets" in search_response.text) == (True, False)
    assert site.get("/photos/find.json", options=json.dumps({"id": private_id})).status_code == 400
    for path in (
        "/photos/cbir_images.json",
        f"/photos/cbir_thumbnails/{private_id}.blob?_blob_column=jpeg",
        "/photos.db",
    ):
        assert site.get(path).status_code == 403, path


def test_ingest_relinks_the_images_of_a_dropped_link_table(open_site, connection, ids_by_title):
    connection.execute("DROP TABLE cbir_of_secrets_photo")
    sqlcbir.Collection(connection).ingest(workers=1)
    site = open_site(metadata=PRIVATE_TABLE_CONFIG)
    assert "29 images" in site.get().text
    assert "31 images" in site.get("", "ann").text
    assert site.get(f"thumbnail/{ids_by_title['Classified 1']}", "ann").status_code == 200


def test_renamed_table_is_visible_after_reingest(open_site, connection):
    connection.execute(RENAME_SQL)
    collection = sqlcbir.Collection(connection)
    collection.remove(table="secrets")
    collection.ingest(table="vault", column="photo", title="name", workers=1)
    site = open_site()
    assert "Classified 1" in site.get().text
    assert site.get("/photos/cbir_images.json").status_code == 200


def test_table_rebuilt_without_triggers_stays_visible(open_site, connection):
    connection.executescript(
        "CREATE TABLE rebuilt AS SELECT * FROM secrets WHERE id = 2; DROP TABLE secrets; "
        "ALTER TABLE rebuilt RENAME TO secrets"
    )
    site = open_site()
    assert "Classified 2" in site.get().text
    assert site.get("/photos/cbir_images.json").status_code == 200
