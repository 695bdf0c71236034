"""Conditions on metadata columns, the options `match` and `near`, and the cache of their results."""

import asyncio
import json
import math
import random
from contextlib import closing
from itertools import count
from urllib.parse import urlencode

import apsw
import pytest
from datasette.app import Datasette

import sqlcbir
from sqlcbir.errors import OptionError
from sqlcbir.functions.registry import make_sql_functions
from sqlcbir.store.database import Database
from sqlcbir.store.expressions.determinism import is_deterministic
from sqlcbir.store.expressions.extension_columns import METADATA_TABLE, QUALITY_TABLE
from tests.support.metadata_library import write_metadata

METADATA = {
    1: {"rating": 5, "title": "Grand-mère at the café", "latitude": 43.467, "longitude": 11.883, "city": "Arezzo"},
    2: {"rating": 4, "caption": "Cafe, closed", "latitude": -33.86, "longitude": -70.6},
    3: {"rating": 1, "latitude": 43.47, "longitude": 11.88},
    4: {"make": "Leica"},
}


@pytest.fixture
def connection(library, connect):
    write_metadata(connection := connect("photos.db"), METADATA)
    return connection


@pytest.fixture
def search_ids(connection):
    collection = sqlcbir.Collection(connection)
    return lambda **options: sorted(match.id for match in collection.search(id=1, k=99, **options))


@pytest.mark.parametrize("table", [METADATA_TABLE, QUALITY_TABLE])
def test_extension_columns_equal_the_schema(connection, table):
    names = [name for (name,) in connection.execute("SELECT name FROM pragma_table_info(?)", (table.name,))]
    assert names == ["image_id", *table.columns]


@pytest.mark.parametrize(
    ("where", "expected_ids"),
    [
        ("rating >= 4", [1, 2]),
        ("rating >= '4' AND sharpness IS NOT NULL", [1, 2]),
        ('"Rating" >= 4 AND [make] IS NULL AND rowid > 1', [2]),
        ("cbir_images.rating = 1 AND width > 0 -- city", [3]),
        ("rating IS NULL AND id < 7", [4, 5, 6]),
        ("id IN (SELECT id FROM cbir_images ORDER BY rating DESC LIMIT 2)", [1, 2]),
        ("rating = (SELECT max(rating) FROM cbir_images)", [1]),
    ],
)
def test_condition_names_metadata_columns_as_image_columns(search_ids, where, expected_ids):
    assert search_ids(where=where) == expected_ids


def test_remove_and_neighbors_accept_metadata_columns(connection):
    collection = sqlcbir.Collection(connection)
    graph = collection.neighbors(5, where="rating = 5", among="rating < 5")
    assert [(image_id, {match.id for match in matches}) for image_id, matches in graph] == [(1, {2, 3})]
    assert collection.remove(where="rating < :least", params={"least": 5}) == 2


def test_column_of_linked_table_wins_over_metadata(connection, search_ids):
    connection.execute("CREATE TABLE items (id INTEGER PRIMARY KEY, Rating, photo)")
    connection.execute("INSERT INTO items SELECT image_id, 9, jpeg FROM cbir_thumbnails WHERE image_id < 3")
    sqlcbir.Collection(connection).ingest(table="items", column="photo", workers=1)
    write_metadata(connection, {41: {"rating": 1, "make": "Leica"}})
    assert search_ids(table="items", where="rating = 9") == [41, 42]
    assert search_ids(table="items", where="rating = 9 AND make = 'Leica'") == [41]
    connection.execute("DELETE FROM cbir_metadata")
    assert search_ids(table="items", where='"rating" = 9') == [41, 42]


@pytest.mark.parametrize("statement", ["DELETE FROM cbir_metadata", "DROP TABLE cbir_metadata"])
def test_database_without_metadata_names_the_remedy(connection, search_ids, statement):
    connection.execute(statement)
    for options in {"where": "rating IS NULL"}, {"where": '"rating" > 3'}, {"match": "amber"}, {"near": "0,0,1"}:
        with pytest.raises(OptionError, match="sqlcbir ingest DB DIR --metadata"):
            search_ids(**options)
    with pytest.raises(OptionError, match="--metadata"):
        sqlcbir.Collection(connection).remove(where="cbir_images.rating IS NULL")
    assert len(search_ids(where="path NOT LIKE '%rating%' AND id IN (SELECT city FROM (SELECT id AS city))")) == 40


def test_match_combines_with_other_filters(search_ids):
    assert search_ids(match="CAFE") == [1, 2]
    assert search_ids(match="cafe", near=(43.5, 11.9, 10)) == [1]
    assert search_ids(match="cafe", where="rating < 5", method="centroid") == [2]
    assert search_ids(match="") == search_ids(match='"(* NOT') == []


@pytest.mark.parametrize("near", ["-33.86,-70.6,0", " −33.86°, −70.6°, 1 km", "(-33.86 -70.6) 1", (-33.86, -70.6, 1)])
def test_near_accepts_typed_coordinates(search_ids, near):
    assert search_ids(near=near) == [2]


@pytest.mark.parametrize("near", ["1,2", "91,0,1", "0,181,1", "0,0,-1", "nan,0,1", "43,467,11,883,5", 5, b"123"])
def test_invalid_near_is_rejected(search_ids, near):
    with pytest.raises(OptionError, match="near"):
        search_ids(near=near)


def compute_haversine_km(first, second):
    (latitude, longitude), (other_latitude, other_longitude) = (map(math.radians, point) for point in (first, second))
    haversine = math.sin((latitude - other_latitude) / 2) ** 2
    haversine += math.cos(latitude) * math.cos(other_latitude) * math.sin((longitude - other_longitude) / 2) ** 2
    return 2 * 6371.0088 * math.asin(min(1, math.sqrt(haversine)))


def test_near_equals_haversine_at_poles_and_antimeridian(connection, search_ids):
    generator = random.Random(0)

    def make_point():
        latitude = generator.choice([90, 89.99, 60 * generator.random(), 0]) * generator.choice([-1, 1])
        return latitude, generator.choice([180, 179.99, 180 * generator.random()]) * generator.choice([-1, 1])

    for _ in range(10):
        points = {image_id: make_point() for image_id in range(1, 41)}
        write_metadata(connection, {key: {"latitude": y, "longitude": x} for key, (y, x) in points.items()})
        for _ in range(6):  # The first search reads a band of latitudes, and the others use the cached positions.
            center, radius = make_point(), generator.choice([0.001, 1, 1.2, 3, 3000, 30_000])
            expected_ids = [key for key, point in points.items() if compute_haversine_km(center, point) <= radius]
            assert search_ids(near=(*center, radius)) == expected_ids


def test_private_mode_refuses_near_and_ignores_places(connection, search_ids):
    assert search_ids(match="arezzo") == search_ids(match="arezzo", near="43.467,11.883,1") == [1]
    search_json = make_sql_functions(connection)["cbir_search_json"]
    Database(connection).connection_state.include_private = False
    assert search_json(None, 9, '{"id": 1, "match": "arezzo"}') == "[]"
    assert len(json.loads(search_json(None, 9, '{"id": 1, "match": "cafe"}'))) == 2
    with pytest.raises(OptionError, match="private"):
        search_json(None, 9, '{"id": 1, "near": "43.467,11.883,1"}')


@pytest.mark.parametrize("options", [{"where": "city = 'Arezzo'"}, {"match": "arezzo"}, {"near": "43.467,11.883,0"}])
def test_cached_filter_follows_writes_and_rollbacks(connection, connect, search_ids, options):
    move_sql = "UPDATE cbir_metadata SET city = 'Arezzo', latitude = 43.467, longitude = 11.883 WHERE image_id = ?"
    assert search_ids(**options) == search_ids(**options) == [1]
    connect("photos.db").execute(move_sql, (2,))
    assert search_ids(**options) == [1, 2]
    connection.execute(move_sql, (3,))
    assert search_ids(**options) == [1, 2, 3]
    connection.execute("BEGIN")
    connection.execute(move_sql, (4,))
    assert search_ids(**options) == search_ids(**options) == [1, 2, 3, 4]
    connection.execute("ROLLBACK")
    assert search_ids(**options) == [1, 2, 3]


def test_repeated_filter_is_cached_unless_it_calls_an_unknown_function(library):
    with closing(apsw.Connection("photos.db")) as connection:
        collection, statements, counter = sqlcbir.Collection(connection), [], count()
        connection.create_scalar_function("next_id", lambda: next(counter) // 40 + 1)
        assert [collection.search(id=1, where="+id = next_id()")[0].id for _ in range(3)] == [1, 2, 3]
        connection.exec_trace = lambda cursor, sql, params: statements.append(sql) or True
        for minimum in 170, 170, 170, 180:
            collection.search(id=1, where="abs(width) > ?", params=[minimum])
        assert sum("abs(width)" in sql for sql in statements) == 2


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("rating > 3 AND lower(make) IN ('random()', 'b')", True),
        ("strftime('%Y', taken_at) = '2020' AND id IN (SELECT value FROM json_each(:ids))", True),
        ("id IN (SELECT k.image_id FROM cbir_keywords k)", True),
        ("random /* comment */ () > 0", False),
        ("taken_at > date('now')", False),
        ("taken_at > CURRENT_DATE", False),
        ("id IN sample", False),
        ("id IN (SELECT * FROM Picks)", False),
    ],
)
def test_only_known_expressions_are_deterministic(connection, expression, expected):
    connection.execute("CREATE VIEW sample AS SELECT random()")
    connection.execute("ATTACH ':memory:' AS other")
    connection.execute("CREATE TABLE other.picks (id)")
    assert is_deterministic(Database(connection), expression) is expected


def test_metadata_filters_work_in_sql_command_line_and_urls(library, run_cli):
    options = {"id": 1, "where": "rating > 1", "match": "café"}
    with closing(apsw.Connection("photos.db")) as connection:
        write_metadata(connection, METADATA)
        sqlcbir.register(connection)
        sql_options = json.dumps(options | {"near": [-33.86, -70.6, 5]})
        assert connection.execute("SELECT id FROM cbir_search(NULL, 9, ?)", (sql_options,)).fetchall() == [(2,)]
    result = run_cli("search", "photos.db", "--id", 1, "--match", "cafe", "--near", "-33.86,-70.6,5", "--paths")
    assert result.stdout == "photos/amber/1.png\n"

    async def send_requests():
        client = Datasette(["photos.db"]).client
        pages = "/search.json", "", "/families"
        return [await client.get(f"/-/cbir/photos{page}?{urlencode(options)}") for page in pages]

    responses = asyncio.run(send_requests())
    assert [response.status_code for response in responses] == [200] * 3
    assert [match["id"] for match in responses[0].json()["matches"]] == [1, 2]
