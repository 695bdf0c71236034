"""Location and people are private unless the `location` setting is true. `photo_metadata` plants the markers."""

import io
import json
import re
import shutil
import sqlite3
from urllib.parse import urlencode

import pytest
from datasette import hookimpl
from datasette.plugins import pm
from PIL import Image

import sqlcbir
from datasette_sqlcbir.auth.location_guard import PUBLIC_METADATA_COLUMNS
from datasette_sqlcbir.hooks.render_cell import LOCATION_COLUMNS
from sqlcbir.store.database import Database
from sqlcbir.store.metadata_index import update_index
from tests.plugin.conftest import make_noise_image

# Datasette makes sqlite3 report the exception of an SQL function as unraisable.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

PAGES = [
    "/photos/cbir_metadata",
    "/photos/cbir_metadata.json",
    "/photos/cbir_metadata.csv?_stream=on",
    "/photos/cbir_metadata/1",
    "/photos/cbir_metadata/1.json",
    "/photos/cbir_metadata?_col=model&_facet=city",
    "/photos/cbir_keywords",
    "/photos/cbir_metadata_fts.json",
    "/photos/cbir_metadata_fts_content.json",
    "/photos/places.json",
    "/photos/people.json",
    "/photos/visits.json",
    "/photos/vocabulary.json",
    "/photos/canned.json",
    "image/1",
    "",
    "search?id=1",
    "duplicates",
]
# Each gives a row only if it can read or test a private value.
QUERIES = [
    "SELECT 1 FROM cbir_metadata WHERE latitude > 43",
    "SELECT 1 FROM MAIN.[CBIR_METADATA] WHERE ALTITUDE",
    "SELECT 1 FROM cbir_keywords WHERE kind = 'person'",
    "SELECT 1 FROM cbir_keywords WHERE keyword = 'Zqcity'",
    "SELECT count(*) FROM cbir_keywords HAVING count(*) > 2",
    "SELECT 1 FROM main.cbir_keywords WHERE kind = 'person'",
    "SELECT 1 WHERE 'Zqgrandma' IN (SELECT keyword FROM people)",
    "WITH cbir_keywords AS (SELECT * FROM main.cbir_keywords) SELECT 1 FROM cbir_keywords WHERE is_private",
    "WITH cbir_keywords AS (SELECT * FROM 'Main'/**/.[cbir_keywords]) SELECT 1 FROM cbir_keywords WHERE is_private",
    "WITH cbir_keywords AS (SELECT * FROM people) SELECT 1 FROM cbir_keywords WHERE keyword = 'Zqgrandma'",
    "SELECT 1 FROM (SELECT 'Zqcity' AS city) JOIN cbir_metadata USING (city)",
    "SELECT 1 FROM (SELECT 1 AS image_id, 'Zqcity' AS city) JOIN cbir_metadata USING (image_id, city)",
    "SELECT 1 FROM (SELECT 'Zqcity' AS city) JOIN cbir_metadata USING/* (image_id) */(city)",
    "SELECT 1 FROM (SELECT 'Zqcity' AS city) NATURAL JOIN cbir_metadata",
    "SELECT 1 FROM (SELECT 'Zqcity' AS city) NATURAL -- x\n INNER JOIN cbir_metadata",
    "SELECT 1 FROM (SELECT 'Zqcity' AS city) NATURAL \ufeffJOIN cbir_metadata",
    "SELECT 1 FROM (SELECT 'Zqcity' AS city) NATURAL JOIN places",
    "SELECT 1 FROM (SELECT 'Zqcity' AS city) NATURAL LEFT OUTER JOIN cbir_metadata WHERE image_id",
    "SELECT 1 FROM (SELECT 'Zqcity' AS city) LEFT NATURAL OUTER /* x */ JOIN cbir_metadata WHERE image_id",
    "SELECT 1 FROM (SELECT 'Zqgrandma' AS keyword) NATURAL JOIN cbir_keywords",
    "SELECT 1 /* ' */ FROM (SELECT 'Zqcity' AS city) JOIN cbir_metadata USING (city) -- '",
    "SELECT 1 AS [a'] FROM (SELECT 'Zqcity' AS city) JOIN 'cbir_metadata' USING ('city') WHERE ' ' != ''",
    "SELECT 1 FROM 'cbir_metadata_fts'('zqgrandma')",
    "SELECT 1\n-- '\nFROM (SELECT 'Zqcity' AS city) NATURAL\n-- x\nJOIN cbir_metadata WHERE ' ' != ''",
    "SELECT 1 FROM visits",
    "SELECT 1 FROM grandma_photos",
    "SELECT 1 FROM cbir_metadata_fts WHERE cbir_metadata_fts MATCH 'zqgrandma'",
    "SELECT 1 FROM cbir_metadata_fts WHERE people MATCH 'zqgrandma'",
    "SELECT 1 FROM cbir_metadata_fts('zqgrandma')",
    "SELECT 1 FROM \"cbir_metadata_fts\" /* , */ ('zqgrandma')",
    "SELECT 1 FROM (SELECT 'zqgrandma' AS cbir_metadata_fts) CROSS JOIN cbir_metadata_fts USING (cbir_metadata_fts)",
    "SELECT 1 FROM cbir_metadata_fts_content WHERE c4 != ''",
    "SELECT 1 FROM cbir_metadata_fts_data WHERE instr(block, CAST('grandma' AS BLOB))",
    "SELECT 1 FROM vocabulary WHERE term = 'zqgrandma'",
    "SELECT 1 FROM vocabulary NATURAL JOIN (SELECT 'zqgrandma' AS term)",
    "SELECT 1 FROM json_each(cbir_match_json('zqgrandma'))",
    "SELECT 1 FROM json_each(cbir_match_json('zqcity'))",
    "SELECT 1 FROM json_each(cbir_near_json('43.76,11.76,5'))",
    *(
        f"SELECT 1 FROM json_each(cbir_search_json(NULL, 1, json_object('id', 1, {options})))"
        for options in ("'match', 'zqgrandma'", "'near', '43.76,11.76,5'", "'match', 'beach', 'where', 'altitude > 0'")
    ),
    "SELECT 1 FROM json_each(cbir_match_json('beach')) CROSS JOIN cbir_metadata WHERE city = 'Zqcity'",
]


@pytest.fixture(autouse=True)
def owner_schema(connection, photo_metadata):
    connection.executescript(
        """
        CREATE VIEW places AS SELECT image_id, city FROM cbir_metadata;
        CREATE VIEW people AS SELECT * FROM cbir_keywords;
        CREATE TABLE cities AS SELECT 'Zqcity' AS city;
        CREATE VIEW visits AS SELECT cities.city FROM cities JOIN cbir_metadata USING (city);
        CREATE VIEW grandma_photos AS SELECT rowid AS id FROM cbir_metadata_fts('z' || 'qgrandma');
        CREATE VIRTUAL TABLE vocabulary USING fts5vocab (cbir_metadata_fts, row);
        ANALYZE;
        """
    )


def has_marker(response):
    """Return True if the body has a planted value. Whole values are matched, since a token could contain a part."""
    return bool(re.search(r"zq(city|town|land|grandma)|\d\.7654\b", response.text, re.IGNORECASE))


def run_sql(site, sql, database="photos"):
    """Return the rows of `sql`, or an empty list if it fails."""
    response = site.get(f"/{database}.json", sql=sql, _shape="array")
    return response.json() if response.status_code == 200 else []


def open_site_pair(open_site, **options):
    """Return a site with the default settings, and one with the `location` setting."""
    queries = {"databases": {"photos": {"queries": {"canned": "SELECT * FROM cbir_metadata"}}}}
    return [
        open_site(metadata=queries | {"plugins": {"sqlcbir": settings}}, **options)
        for settings in ({}, {"location": True})
    ]


@pytest.mark.parametrize("immutable", [False, True])
def test_pages_show_private_values_only_with_setting(open_site, immutable):
    default_site, owner_site = open_site_pair(open_site, immutable=immutable)
    assert [path for path in PAGES if has_marker(default_site.get(path))] == []
    assert [path for path in PAGES if not has_marker(owner_site.get(path))] == []


@pytest.mark.parametrize("thread_count", [0, 1])
def test_sql_reads_private_values_only_with_setting(open_site, thread_count):
    default_site, owner_site = open_site_pair(open_site, settings={"num_sql_threads": thread_count})
    for _ in "first run", "cached statements":
        assert run_sql(default_site, "SELECT cbir_match_json('beach') AS ids") == [{"ids": "[1, 6]"}]
        assert [sql for sql in QUERIES if run_sql(default_site, sql)] == []
    assert [sql for sql in QUERIES if not run_sql(owner_site, sql)] == []


def test_sql_filters_cannot_test_private_values(open_site):
    default_site, owner_site = open_site_pair(open_site)

    def count_matches(site, sql):
        condition = f"EXISTS ({sql})"
        search_sql = f"SELECT 1 FROM json_each(cbir_search_json(NULL, 1, {quote_sql({'id': 1, 'where': condition})}))"
        return [
            len(site.get("search.json", id=1, k=1, where=condition).json().get("matches", [])),
            len(site.get("/photos/cbir_images.json", _where=condition, _size=1, _col="id").json().get("rows", [])),
            len(run_sql(site, search_sql)),
        ]

    for sql in QUERIES[0], QUERIES[7], QUERIES[10], QUERIES[26]:
        assert (count_matches(default_site, sql), count_matches(owner_site, sql)) == ([0, 0, 0], [1, 1, 1]), sql


def quote_sql(options):
    return "'{}'".format(json.dumps(options).replace("'", "''"))


@pytest.mark.parametrize(
    "path",
    [
        "/photos/cbir_metadata.json?latitude__gt=43",
        "/photos/cbir_metadata.json?city=Zqcity",
        "/photos/cbir_metadata_fts.json?_search=zqgrandma",
        "search.json?id=1&match=zqgrandma",
        "search.json?id=1&match=zqcity",
        "search.json?id=1&place=Zqcity",
        "search.json?id=1&near=43.76,11.76,5",
        "search.json?id=1&where=latitude>43",
    ],
)
def test_url_filters_cannot_test_private_values(open_site, path):
    responses = [site.get(path) for site in open_site_pair(open_site)]
    replies = [response.json() if response.status_code == 200 else {} for response in responses]
    assert [len(reply.get("rows") or reply.get("matches") or []) for reply in replies] == [0, 1]


def test_error_message_cannot_quote_private_keyword(open_site):
    sql = "SELECT 1 FROM cbir_keywords WHERE keyword BETWEEN 'Zqg' AND 'Zqh' AND json_extract('{}', keyword)"
    assert [has_marker(site.get("/photos.json", sql=sql)) for site in open_site_pair(open_site)] == [False, True]


def test_sorting_does_not_order_by_private_column(open_site):
    path = "/photos/cbir_metadata.json?_sort=latitude&image_id__lte=2&_shape=array"
    assert [site.get(path).json()[0]["image_id"] for site in open_site_pair(open_site)] == [1, 2]


def test_storage_tables_are_readable_only_with_setting(open_site):
    default_site, owner_site = open_site_pair(open_site)
    queries = [
        f"SELECT 1 FROM {table} WHERE {column} IS NOT NULL"
        for table, column in {"sqlite_stat4": "sample", "sqlite_dbpage": "data", "dbstat": "payload"}.items()
    ]
    if not (queries := [sql for sql in queries if run_sql(owner_site, sql)]):
        pytest.skip("This SQLite has none of these tables.")
    assert [sql for sql in queries if run_sql(default_site, sql)] == []


def test_unrelated_database_keeps_its_page_statistics(open_site, tmp_path):
    connection = sqlite3.connect(path := tmp_path / "other.db", isolation_level=None)
    connection.execute("CREATE TABLE notes (text)")
    has_dbstat = ("ENABLE_DBSTAT_VTAB",) in connection.execute("PRAGMA compile_options").fetchall()
    connection.close()
    if not has_dbstat:
        pytest.skip("This SQLite has no dbstat.")
    assert run_sql(open_site(path), "SELECT name FROM dbstat WHERE name = 'notes'", "other") == [{"name": "notes"}]


@pytest.mark.parametrize("text", ["Housing (2019)", "natural crossing", "using (flash)", "it's a natural join"])
def test_words_that_resemble_a_join_do_not_interrupt_a_filter(site, text):
    assert site.get("/-/cbir/photos", match=text, rating=3).status_code == 200


def test_crossdb_reads_private_values_only_with_setting(open_site):
    queries = [
        "SELECT 1 FROM photos.cbir_metadata WHERE latitude",
        "SELECT 1 FROM cbir_keywords WHERE is_private",
        "WITH cbir_keywords AS (SELECT * FROM photos.cbir_keywords) SELECT 1 FROM cbir_keywords WHERE is_private",
        "SELECT 1 FROM (SELECT 'Zqcity' AS city) NATURAL JOIN photos.cbir_metadata",
        "SELECT 1 FROM photos.cbir_metadata_fts('zqgrandma')",
        "SELECT 1 FROM photos.visits",
        "SELECT 1 FROM photos.grandma_photos",
    ]
    default_site, owner_site = open_site_pair(open_site, crossdb=True)
    assert [sql for sql in queries if run_sql(default_site, sql, "_memory")] == []
    assert [sql for sql in queries if not run_sql(owner_site, sql, "_memory")] == []


def test_public_values_and_introspection_still_work(site, capsys):
    sql = "SELECT model, keyword FROM cbir_metadata JOIN cbir_keywords USING (image_id) WHERE kind != 'natural using'"
    assert run_sql(site, sql) == [{"model": "NIKON D70", "keyword": "beach"}]
    for path in "/", "/photos", "/photos.json", "/photos/cbir_metadata?_facet=model", "/photos/cbir_images/1":
        assert site.get(path).status_code == 200, path
    assert not re.search(r"ERROR.* from \W?cbir_", capsys.readouterr().err)


def test_public_words_and_columns_filter_a_search(site):
    options = {"id": 1, "match": "beach", "where": "rating = 5 AND id IN (SELECT image_id FROM cbir_keywords)"}
    assert [match["id"] for match in site.get("search.json", **options).json()["matches"]] == [1]
    sql = f"SELECT json_extract(value, '$.id') AS id FROM json_each(cbir_search_json(NULL, 9, {quote_sql(options)}))"
    assert run_sql(site, sql) == [{"id": 1}]


def test_group_by_cannot_compare_private_values(open_site):
    responses = [site.get("search.json", id=1, k=99, group_by="country") for site in open_site_pair(open_site)]
    default_count, owner_count = (len(response.json()["matches"]) for response in responses)
    assert default_count - owner_count == 1  # Two images have the same country.


def test_hidden_values_name_the_setting(site):
    for path in (
        "image/1",
        "?place=Rome",
        "/photos/cbir_metadata",
        "/photos?" + urlencode({"sql": "SELECT latitude FROM cbir_metadata"}),
        "/photos?" + urlencode({"sql": "SELECT 1 FROM cbir_metadata_fts WHERE cbir_metadata_fts = 1"}),
        "/photos?" + urlencode({"sql": "SELECT * FROM cbir_metadata NATURAL JOIN cbir_keywords"}),
    ):
        assert "location: true" in site.get(path).text, path


@pytest.mark.parametrize("path", ["/photos/cbir_keywords", "/photos/cbir_metadata_fts.json", "/photos.db"])
def test_403_names_the_setting_only_if_it_is_the_cause(open_site, path):
    site = open_site(immutable=True, metadata={"allow": {"id": "ann"}})
    for actor, expects_hint in ("ann", True), (None, False):
        response = site.get(path, actor)
        assert (response.status_code, "location: true" in response.text) == (403, expects_hint)


def test_every_metadata_column_is_classified_and_private_indexes_are_partial(connection):
    columns = {name for (name,) in connection.execute("SELECT name FROM pragma_table_info('cbir_metadata')")}
    assert columns - PUBLIC_METADATA_COLUMNS == LOCATION_COLUMNS
    # SQLite could scan a full index for `SELECT image_id`, in the order of its private columns.
    sql = "SELECT i.name FROM pragma_index_list('cbir_metadata') AS l, pragma_index_info(l.name) AS i WHERE NOT partial"
    assert LOCATION_COLUMNS.isdisjoint(name for (name,) in connection.execute(sql))


def test_write_connection_rejects_private_columns_and_can_delete_images(site, connection):
    datasette_db = site.datasette.get_database("photos")
    with pytest.raises(sqlite3.DatabaseError, match="prohibited"):
        site.run(datasette_db.execute_write("DELETE FROM cbir_metadata WHERE latitude IS NULL"))
    site.run(datasette_db.execute_write("DELETE FROM cbir_images WHERE id = 1"))
    assert connection.execute("SELECT image_id FROM cbir_keywords").fetchall() == [(6,)]
    assert connection.execute("SELECT count(*) FROM cbir_metadata").fetchone() == (4,)


def test_guard_and_another_plugins_authorizer_both_apply(open_site):
    class AuthorizerPlugin:
        __name__ = "authorizer"

        @hookimpl(trylast=True)
        def prepare_connection(self, conn):
            conn.set_authorizer(lambda _, table, column, *args: sqlite3.SQLITE_IGNORE * (column == "rating"))

    pm.register(plugin := AuthorizerPlugin())
    try:
        site = open_site()
        rows = run_sql(site, "SELECT model, city, rating, cbir_match_json('beach') AS ids FROM cbir_metadata")
    finally:
        pm.unregister(plugin)
    assert rows[0] == {"model": "NIKON D70", "city": None, "rating": None, "ids": "[1, 6]"}


def test_download_is_allowed_only_without_private_values(open_site, open_owner_site, connection, database, tmp_path):
    assert open_owner_site(immutable=True).get("/photos.db").status_code == 200
    private_copy = shutil.copy(database, tmp_path / "private.db")
    for sql in (
        "DELETE FROM cbir_metadata",
        "DELETE FROM cbir_keywords WHERE is_private",
        "SELECT 'the index is stale'",
    ):
        assert open_site(immutable=True).get("/photos.db").status_code == 403, sql
        connection.execute(sql)
    update_index(Database(connection))
    connection.execute("VACUUM")
    site = open_site(immutable=True)
    assert site.get("/photos.db").status_code == site.get("/photos/cbir_keywords").status_code == 200
    assert run_sql(site, "SELECT rowid FROM cbir_metadata_fts('beach')") == [{"rowid": 1}, {"rowid": 6}]
    shutil.copyfile(private_copy, database)
    assert site.get("/photos.db").status_code == 403
    assert run_sql(site, QUERIES[0]) == []


def test_metadata_added_while_serving_is_private(open_site, tmp_path):
    connection = sqlite3.connect(path := tmp_path / "later.db", isolation_level=None)
    connection.execute("CREATE TABLE notes (text)")
    site = open_site(path, settings={"num_sql_threads": 1})
    assert run_sql(site, "SELECT 1 AS one", "later")
    sqlcbir.Collection(connection).add([("a", make_noise_image(0, (9, 9, 9)))])
    connection.execute("INSERT OR REPLACE INTO cbir_metadata (image_id, rating, city) VALUES (1, 2, 'Zqcity')")
    connection.execute("INSERT INTO cbir_keywords VALUES (1, 'person', 'Zqgrandma', 1)")
    connection.close()
    assert run_sql(site, "SELECT rating, city FROM cbir_metadata", "later") == [{"rating": 2, "city": None}]
    page = site.get("/-/cbir/later/image/1")
    assert (page.status_code, has_marker(page)) == (200, False)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_original_has_metadata_only_with_setting(open_site, connection, tmp_path, suffix):
    exif = Image.Exif()
    exif[0x8825] = {1: "N", 2: (51.0, 30.0, 0.0), 28: "Zqcity"}
    (directory := tmp_path / "files").mkdir()
    image = make_noise_image(77, (90, 90, 90))
    image.save(path := directory / f"a.{suffix}", exif=exif, xmp=b"<x>Zqgrandma</x>", comment="Zqland")
    sqlcbir.Collection(connection).ingest(directory, workers=1)
    (image_id,) = connection.execute("SELECT max(id) FROM cbir_images").fetchone()
    default_site, owner_site = (
        open_site(metadata={"plugins": {"sqlcbir": {"originals": [str(directory)], "location": location}}})
        for location in (False, True)
    )
    for page in f"original/{image_id}", f"original/{image_id}?download=1", f"large/{image_id}", f"thumbnail/{image_id}":
        response = default_site.get(page)
        with Image.open(io.BytesIO(response.content)) as served_image:
            assert (has_marker(response), dict(served_image.getexif())) == (False, {})
            assert served_image.size == image.size or page.startswith("thumbnail")
    assert owner_site.get(f"original/{image_id}").content == path.read_bytes()
