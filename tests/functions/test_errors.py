"""The errors of the SQL functions. apsw propagates their messages; `sqlite3` replaces them with a generic one."""

import sqlite3

import apsw
import pytest

import sqlcbir
from sqlcbir.errors import DatabaseError, FeaturesError, ImageError, OptionError
from tests.support.model_fixtures import replace_subject_section
from tests.support.synthetic_images import encode_to_bytes, make_shapes_image

PAIR_FUNCTIONS = [
    "cbir_sim",
    "cbir_cluster_sim",
    "cbir_centroid_distance",
    "cbir_histogram_distance",
    "cbir_explain",
]


@pytest.fixture
def connection(library):
    connection = apsw.Connection("photos.db")
    sqlcbir.register(connection, files=True)
    yield connection
    connection.close()


@pytest.mark.parametrize("name", PAIR_FUNCTIONS)
def test_invalid_or_corrupt_blob_raises(connection, name):
    valid_blob = sqlcbir.features(make_shapes_image(1))
    connection.execute(f"SELECT {name}(?, ?)", (valid_blob, valid_blob)).fetchall()  # Later calls take the fast path.
    corrupt_blob = valid_blob[:100] + bytes([valid_blob[100] ^ 4]) + valid_blob[101:]
    cases = [
        (corrupt_blob, "damaged"),
        (valid_blob[:800], "damaged"),
        (b"", "0 bytes"),
        (encode_to_bytes(make_shapes_image(1)), "something else"),
    ]
    for invalid_value, message in [*cases, ("a.jpg", "got text"), (7, "got a number"), (0.5, "got a number")]:
        for arguments in (valid_blob, invalid_value), (invalid_value, valid_blob):
            with pytest.raises(FeaturesError, match=message):
                connection.execute(f"SELECT {name}(?, ?)", arguments).fetchall()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ("cbir_sim(features, features, 2)", OptionError, "from 0"),
        ("cbir_sim(features, features, 'subject=1')", FeaturesError, "--subject"),
        ("cbir_sim(features, features, 'shape=1')", OptionError, "not a channel"),
        ("cbir_cluster_sim(features, features, 0.5, 9)", OptionError, "from 1 to 8"),
        ("cbir_cluster_sim(features, features, 'color=1')", OptionError, "from 0 to 1"),
        ("cbir_centroid_distance(features, features, 'maybe')", OptionError, "0 or 1"),
        ("cbir_histogram_distance(features, features, 'l3')", OptionError, "'l1' or 'l2'"),
        ("cbir_color_sim(features, 'reddish')", OptionError, "reddish"),
        ("cbir_color_sim(path, 'red')", FeaturesError, "got text"),
        ("cbir_color_sim(substr(features, 1, 900), 'red')", FeaturesError, "damaged"),
        ("cbir_features(path)", ImageError, "use cbir_file"),
        ("cbir_features(x'00')", ImageError, "image"),
        ("cbir_file(path, 'large')", OptionError, "'subject'"),
        ("cbir_file('nowhere.jpg')", ImageError, "nowhere.jpg"),
        ("cbir_search_json(features, -1)", OptionError, "at least 0"),
        ("""cbir_search_json(features, 3, '{"wieghts": 1}')""", OptionError, "no search option 'wieghts'"),
        ("cbir_search_json(features, 3, json_object('like', path))", OptionError, r"hex\(features\)"),
        ("cbir_search_json(features, 3, json_object('unlike', path))", OptionError, r"hex\(features\)"),
        ("(SELECT id FROM cbir_search(features))", OptionError, r"cbir_search\(features, k\)"),
    ],
)
def test_invalid_argument_raises_descriptive_error(connection, call, error, message):
    with pytest.raises(error, match=message):
        connection.execute(f"SELECT {call} FROM cbir_images").fetchall()


def test_subject_model_mismatch_raises(connection):
    first, second = (
        replace_subject_section(sqlcbir.features(make_shapes_image(1)), tag + bytes(384))
        for tag in (b"model 01", b"model 02")
    )
    assert connection.execute("SELECT cbir_sim(?1, ?1, 'subject=1'), cbir_sim(?1, ?2)", (first, second)).get == (1, 1)
    with pytest.raises(FeaturesError, match="different models"):
        connection.execute("SELECT cbir_sim(?, ?, 'subject=1')", (first, second)).fetchall()


def test_cbir_file_requires_files_flag_and_apsw():
    connection = apsw.Connection(":memory:")
    sqlcbir.register(connection)
    with pytest.raises(apsw.SQLError, match="no such function"):
        connection.execute("SELECT cbir_file('a.png')")
    with pytest.raises(OptionError, match="needs apsw"):
        sqlcbir.register(sqlite3.connect(":memory:"), files=True)


@pytest.mark.parametrize(
    "body",
    [
        "SELECT cbir_file('photos/amber/0.png')",
        """SELECT cbir_search_json(NULL, 1, '{"id": 1, "where": "cbir_file(path) NOT NULL"}')""",
        """SELECT id FROM cbir_search(NULL, 1, '{"id": 1, "where": "cbir_file(path) NOT NULL"}')""",
    ],
)
def test_view_cannot_call_cbir_file(connection, body):
    assert connection.execute(body).fetchall()
    connection.execute(f"CREATE VIEW untrusted AS {body}")
    with pytest.raises(apsw.SQLError, match="unsafe use"):
        connection.execute("SELECT * FROM untrusted").fetchall()


def test_collection_rejects_path_argument():
    with pytest.raises(DatabaseError, match=r"apsw\.Connection\(path\)"):
        sqlcbir.Collection("photos.db")
