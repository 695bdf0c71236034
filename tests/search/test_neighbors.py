import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import sqlcbir
from tests.support.synthetic_images import make_shapes_image


@pytest.fixture
def connection(library, connect):
    """A connection to the sample library, with two exact copies of its first image added."""
    connection = connect("photos.db")
    sqlcbir.Collection(connection).add(dict.fromkeys(["copy1", "copy2"], "photos/amber/0.png"))
    return connection


def query_neighbors_by_sql(connection, k, weights=0.45, any_orientation=0, where="1", among="1"):
    sql = f"""SELECT id, cbir_sim(features, (SELECT features FROM cbir_images WHERE id = ?1), ?2, ?3) FROM cbir_images
        WHERE id != ?1 AND {among} ORDER BY 2 DESC, id LIMIT {k}"""
    query_ids = connection.execute(f"SELECT id FROM cbir_images WHERE {where} ORDER BY id").fetchall()
    return [
        (image_id, connection.execute(sql, (image_id, weights, any_orientation)).fetchall())
        for (image_id,) in query_ids
    ]


def get_neighbor_scores(graph):
    return [(image_id, [(match.id, match.score) for match in matches]) for image_id, matches in graph]


@pytest.mark.parametrize("k", [1, 5, 100])
@pytest.mark.parametrize(("weights", "any_orientation"), [(0.45, 0), ("texture=1", 0), (0, 1), ("custom=2,color=1", 0)])
def test_neighbors_match_sql_order_by_excluding_self(connection, k, weights, any_orientation):
    collection = sqlcbir.Collection(connection)
    collection.set_vectors("custom", range(1, 43), np.random.default_rng(0).normal(size=(42, 9)))
    assert get_neighbor_scores(
        collection.neighbors(k, weights=weights, any_orientation=any_orientation)
    ) == query_neighbors_by_sql(connection, k, weights, any_orientation)


@pytest.mark.parametrize(("where", "among"), [("id < 9", "id > 5"), ("id % 2", "id = 3"), ("0", "1"), ("1", "0")])
def test_where_selects_queries_and_among_selects_candidates(connection, where, among):
    graph = sqlcbir.Collection(connection).neighbors(3, where=where, among=among)
    assert get_neighbor_scores(graph) == query_neighbors_by_sql(connection, 3, where=where, among=among)


def test_image_missing_weighted_vector_is_excluded(connection, caplog):
    collection = sqlcbir.Collection(connection)
    collection.set_vectors("custom", [2, 3, 4], [[1, 0], [1, 1], [0, 1]])
    assert [(image_id, matches[0].id) for image_id, matches in collection.neighbors(weights="custom=1")] == [
        (2, 3),
        (3, 2),
        (4, 3),
    ]
    assert "no custom channel yet: 39" in caplog.text


def test_concurrently_deleted_neighbor_is_replaced(connection):
    graph = sqlcbir.Collection(connection).neighbors(2, where="id = 1")
    connection.execute("DELETE FROM cbir_images WHERE path = 'copy1'")
    assert get_neighbor_scores(graph) == query_neighbors_by_sql(connection, 2, where="id = 1")


def test_rotated_neighbor_reports_orientation(connection):
    collection = sqlcbir.Collection(connection)
    (rotated_id,) = collection.add(
        {"rotated": make_shapes_image(105, (200, 120), palette=1).transpose(Image.Transpose.ROTATE_180)}
    )
    ((_, (match,)),) = collection.neighbors(1, where=f"id = {rotated_id}", any_orientation=True)
    assert (match.path, match.orientation) == ("photos/birch/5.png", "turned 180")


def test_neighbors_command_output_formats(library, run_cli):
    pairs = list(csv.DictReader(io.StringIO(run_cli("neighbors", "photos.db", "-k", 2, "--csv").stdout)))
    assert list(pairs[0]) == ["id", "path", "rank", "neighbor_id", "neighbor_path", "score"]
    images = json.loads(run_cli("neighbors", "photos.db", "-k", 2, "--json", "--sheet", "out.png").stdout)
    from_json = [(image["path"], match["path"], match["score"]) for image in images for match in image["matches"]]
    assert from_json == [(pair["path"], pair["neighbor_path"], float(pair["score"])) for pair in pairs]
    assert len(from_json) == len(run_cli("neighbors", "photos.db", "-k", 2).stdout.splitlines()) - 1 == 80
    assert (library / "out.png").exists()
    assert json.loads(run_cli("neighbors", "photos.db", "--where", "0", "--json").stdout) == []


def test_evaluate_test_split_against_training_split(library, connect):
    collection = sqlcbir.Collection(connect("photos.db"))
    metrics = collection.evaluate(3, where="id % 5 = :n", among="id % 5 != :n", params={"n": 0})[0]
    graph = collection.neighbors(3, where="id % 5 = 0", among="id % 5")
    hits = [(match.id - 1) // 10 == (image_id - 1) // 10 for image_id, matches in graph for match in matches]
    assert (metrics.queries, metrics.precision) == (8, pytest.approx(np.mean(hits)))


def test_l1_distance_of_blend_vectors_is_one_minus_score(connection):
    collection = sqlcbir.Collection(connection)
    ids, vectors = collection.vectors("blend")
    assert (ids.tolist(), vectors.dtype) == (list(range(1, 43)), np.float32)
    for image_id, matches in collection.neighbors(3):
        distances = [np.abs(vectors[image_id - 1] - vectors[match.id - 1]).sum() for match in matches]
        assert distances == pytest.approx([1 - match.score for match in matches], abs=1e-5)


def test_documented_diverse_subset_covers_every_palette(library):
    page = (Path(__file__).parent.parent.parent / "docs/neighbors.md").read_text("utf-8")
    exec(page.partition("```python\n")[2].partition("```")[0], namespace := {})
    namespace["photos"]._database.connection.close()
    subset = namespace["subset"].tolist()
    assert len(set(subset)) == 12
    assert {(image_id - 1) // 10 for image_id in subset[:6]} == {0, 1, 2, 3}
