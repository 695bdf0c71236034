import json
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

import sqlcbir
from sqlcbir.errors import CbirError, DatabaseError, FeaturesError, OptionError
from tests.support.model_fixtures import replace_subject_section
from tests.support.synthetic_images import make_shapes_image


@pytest.fixture
def connection(library, connect):
    return connect("photos.db")


@pytest.fixture
def collection(connection):
    return sqlcbir.Collection(connection)


def get_directories(matches):
    return [match.path.split("/")[1] for match in matches]


def test_query_ranks_first_followed_by_its_class(collection):
    matches = collection.search("photos/coral/4.png", 5, weights=1)
    assert (matches[0].id, matches[0].path, matches[0].score) == (25, "photos/coral/4.png", 1)
    assert get_directories(matches) == ["coral"] * 5
    assert collection.search(id=25, k=5, weights=1) == matches


def test_multiple_positive_examples_retrieve_each_class(collection):
    assert set(get_directories(collection.search("photos/amber/0.png", 12, id=31, weights=1))) == {"amber", "dune"}


def test_negative_example_demotes_its_class(collection):
    runner_up = collection.search(id=1, k=11, weights=1)[-1]
    (runner_up_directory,) = get_directories([runner_up])

    def compute_mean_rank(matches):
        return np.mean(
            [rank for rank, directory in enumerate(get_directories(matches)) if directory == runner_up_directory]
        )

    with_feedback = collection.search(id=1, k=40, weights=1, unlike_id=runner_up.id)
    assert compute_mean_rank(with_feedback) > compute_mean_rank(collection.search(id=1, k=40, weights=1))
    assert (with_feedback[0].id, with_feedback[-1].id) == (1, runner_up.id)
    assert all(0 <= match.score <= 1 for match in with_feedback)


def test_crop_retrieves_pasted_image(collection):
    collage = Image.new("RGB", (700, 240), "grey")
    collage.paste(Image.open("photos/birch/0.png").resize((320, 240)), (380, 0))
    (collage_id,) = collection.add([("collage", collage)])
    assert collection.search(collage)[0].id == collage_id
    assert collection.search(collage, crop=(380, 0, 320, 240))[0].path == "photos/birch/0.png"
    assert get_directories(collection.search(id=collage_id, crop="380,0,320,240", k=1)) == ["birch"]


def test_any_orientation_reports_rotation(collection):
    query = Image.open("photos/dune/2.png").transpose(Image.Transpose.ROTATE_90)
    for method in "blend", "centroid":
        top_match = collection.search(query, method=method, any_orientation=True)[0]
        assert (top_match.path, top_match.orientation) == ("photos/dune/2.png", "turned 90")
    assert collection.search(query)[0].orientation is None


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weights": "texture=2,layout=1", "any_orientation": True},
        {"color": "red"},
        {"method": "clusters", "weights": 0.8},
    ],
)
def test_explained_components_sum_to_score(collection, options):
    for match in collection.search(id=3, explain=True, **options):
        assert sum(component["weight"] for component in match.channels.values()) == pytest.approx(1)
        assert sum(component["score"] * component["weight"] for component in match.channels.values()) == pytest.approx(
            match.score
        )


def test_centroid_search_orders_by_cell_then_distance(collection, connection):
    codewords = np.array(
        [np.frombuffer(codeword, "<f4") for (codeword,) in connection.execute("SELECT codeword FROM cbir_codebook")]
    )
    counts = np.histogramdd(np.reshape(Image.open("photos/amber/1.png"), (-1, 3)), (8, 16, 8), [(0, 256)] * 3)[
        0
    ].ravel()
    ranks = np.linalg.norm(codewords - counts / np.linalg.norm(counts), axis=1).argsort().argsort()
    connection.execute("UPDATE cbir_images SET vq_code = NULL WHERE id = 5")  # Simulate an ingest in progress.
    rows = connection.execute(
        "SELECT id, vq_code, cbir_centroid_distance(features, (SELECT features FROM cbir_images WHERE id = 2)) "
        "FROM cbir_images"
    )

    def get_sort_key(row):
        image_id, code, distance = row
        return len(codewords) if code is None else ranks[code], distance, image_id

    expected = sorted(rows, key=get_sort_key)

    def search_centroids(**options):
        matches = collection.search(id=2, method="centroid", **options)
        assert all(match.score == 1 - match.distance for match in matches)
        return [(match.id, match.vq_code, match.distance) for match in matches]

    assert [row for offset in range(0, 42, 7) for row in search_centroids(k=7, offset=offset)] == expected
    assert (
        search_centroids(k=6, where="id % 4 = 0")
        == [(image_id, *fields) for image_id, *fields in expected if image_id % 4 == 0][:6]
    )
    assert search_centroids(k=40, min_score=0.97) == [
        (*fields, distance) for *fields, distance in expected if distance <= 0.03
    ]


def test_centroid_search_loads_only_required_cells(collection, connection):
    connection.execute(
        "UPDATE cbir_images SET features = x'00' WHERE vq_code != (SELECT vq_code FROM cbir_images WHERE id = 2)"
    )
    assert collection.search(id=2, k=1, method="centroid")[0].id == 2


def test_filter_with_parameters_and_user_tables(collection, connection):
    connection.execute("CREATE TABLE tags AS SELECT 12 AS image_id, 'a;b' AS tag UNION SELECT 31, 'c'")
    for where, params in [
        ("id IN (SELECT image_id FROM tags WHERE tag = :tag)", {"tag": "a;b"}),
        ("id IN (SELECT image_id FROM tags WHERE tag = ?)", ["a;b"]),
        ("EXISTS (SELECT 1 FROM tags WHERE image_id = cbir_images.id AND tag = 'a;b')", None),
    ]:
        assert [match.id for match in collection.search(id=1, where=where, params=params)] == [12]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "nothing to search by"),
        ({"id": 999}, "no image with the id 999"),
        ({"query": 3}, "as id or unlike_id"),
        ({"id": 1, "k": 2.5}, "whole number"),
        ({"id": 1, "offset": -1}, "offset"),
        ({"id": 1, "min_score": 90}, "minimum score"),
        ({"id": 1, "method": "best"}, "blend, related, clusters, centroid"),
        ({"id": 1, "method": "centroid", "weights": 1}, "does not take weights"),
        ({"id": 1, "method": "clusters", "any_orientation": True}, "not take any_orientation.*no turn or flip"),
        ({"id": 1, "weights": "shape=1"}, "'shape', which is not a channel"),
        ({"id": 1, "wieghts": 1}, "no keyword 'wieghts'. Use query, k,"),
        ({"id": 1, "clusters": 3}, "does not take clusters"),
        ({"id": [1, 2], "method": "clusters"}, "takes one image"),
        ({"id": [1] * 1001}, "at most 1,000"),
        ({"id": 1, "crop": "0,0,999,10"}, "outside the 160 x 120"),
        ({"color": "red", "crop": "0,0,9,9"}, "no image to crop"),
        ({"id": 1, "where": "colour = 1"}, "no such column: colour"),
        ({"id": 1, "where": "width > :least"}, "least"),
        ({"id": 1, "where": "1) LIMIT 0; DELETE FROM cbir_images WHERE (1"}, "semicolon"),
        ({"id": 1, "weights": "subject=1"}, "--subject"),
        ({"query": "photos/amber/0.png", "weights": "subject=1"}, "--subject"),
    ],
)
def test_invalid_options_raise_descriptive_error(collection, options, message):
    with pytest.raises(CbirError, match=message):
        collection.search(**options)
    assert collection.info()["images"] == 40


def test_images_missing_weighted_channel_are_excluded_and_counted(collection, connection, caplog):
    rng = np.random.default_rng(0)
    reference_sql = (
        "SELECT id, cbir_sim(features, (SELECT features FROM cbir_images WHERE id = 1), 'subject=3,color=1') AS score "
        "FROM cbir_images WHERE score NOT NULL ORDER BY 2 DESC, 1 LIMIT 14"
    )
    with pytest.raises(FeaturesError, match="no subject channel"):
        collection.search(id=1, weights="subject=3,color=1")
    for image_id, features in connection.execute("SELECT id, features FROM cbir_images").fetchall():
        section = b"one tag." + rng.integers(110, 140, 384, np.uint8).tobytes()
        connection.execute(
            "UPDATE cbir_images SET features = ? WHERE id = ?", (replace_subject_section(features, section), image_id)
        )
        caplog.clear()
        matches = collection.search(id=1, weights="subject=3,color=1")
        assert [(match.id, match.score) for match in matches] == connection.execute(reference_sql).fetchall()
        assert len(matches) == min(image_id, 14)
        assert matches.left_out == ({"subject": 40 - image_id} if image_id < 40 else {})
        assert (f"no subject channel yet: {40 - image_id}." in caplog.text) == (image_id < 40)
        if image_id == 5:
            assert collection.search(id=1, weights="subject=1", where="id > 3 AND id < 9").left_out == {"subject": 3}
            with pytest.raises(FeaturesError, match="no subject channel"):
                collection.search(id=6, weights="subject=1")
    other_model_features = replace_subject_section(features, b"another." + bytes(384))
    with pytest.raises(FeaturesError, match="different models"):
        collection.search(other_model_features, weights="subject=1")


def test_search_on_empty_database_raises_without_creating_tables(connect):
    connection = connect()
    with pytest.raises(DatabaseError, match="sqlcbir ingest"):
        sqlcbir.Collection(connection).search(make_shapes_image(1))
    assert not connection.execute("SELECT * FROM sqlite_schema").fetchall()


def test_row_factory_does_not_affect_results(collection, connection):
    expected = collection.search(id=1)
    if isinstance(connection, sqlite3.Connection):
        connection.row_factory = lambda cursor, row: {"row": row}
    else:
        connection.row_trace = lambda cursor, row: {"row": row}
    assert collection.search(id=1) == expected
    with pytest.raises(OptionError):
        collection.search(id=0)


@pytest.mark.parametrize(
    ("where", "params"),
    [("id > :last", {"last": np.int64(38)}), ("id > ?", [np.float32(38.5)]), ("id > 38 AND ? = 1", [np.True_])],
)
def test_numpy_scalars_bind_as_numbers(collection, where, params):
    assert {match.id for match in collection.search(id=1, where=where, params=params)} == {39, 40}


def test_examples_from_array_or_generator(collection, library):
    expected = collection.search(id=[1, 2], unlike_id=[33])
    assert collection.search(id=np.array([1, 2]), unlike_id=(n for n in [33])) == expected
    assert collection.search(library / f"photos/amber/{n}.png" for n in (0, 1)) == collection.search(id=[1, 2])


def test_invalid_example_type_raises_error_with_hint(collection):
    with pytest.raises(OptionError, match=r"got a match\. Pass ids"):
        collection.search(collection.search(id=1))
    with open("photos/amber/0.png", "rb") as file, pytest.raises(CbirError, match=r"BufferedReader.*read\(\)"):
        collection.search(file)


def test_create_collection_while_cursor_is_open(connection, collection):
    rows = connection.execute("SELECT id, cbir_sim(features, features) FROM cbir_images WHERE id < 4")
    results = [(sqlcbir.Collection(connection).search(id=image_id)[0].id, score) for image_id, score in rows]
    assert results == [(1, 1), (2, 1), (3, 1)]


def test_bytes_text_factory_raises_database_error(library):
    with closing(sqlite3.connect("photos.db")) as connection:
        connection.text_factory = bytes
        with pytest.raises(DatabaseError, match="text_factory"):
            sqlcbir.Collection(connection).info()


def test_sql_search_accepts_json_weights_as_options(connection, collection):
    sql = "SELECT cbir_search_json(features, 5, ?) FROM cbir_images WHERE id = 1"
    ((result_json,),) = connection.execute(sql, ['{"color": 3, "texture": 1}'])
    assert json.loads(result_json) == [
        match.as_dict() for match in collection.search(id=1, k=5, weights="color=3,texture=1")
    ]


def test_lazy_pil_image_matches_file_query(collection):
    Image.open("photos/amber/0.png").resize((2000, 1500)).save("query.jpg")
    with Image.open("query.jpg") as lazy_image:
        assert collection.search(lazy_image) == collection.search("query.jpg")


def test_explain_with_centroid_method(collection):
    (match,) = collection.search(id=1, k=1, method="centroid", explain=True)
    assert match.channels == {"centroids": {"score": 1, "weight": 1}}
