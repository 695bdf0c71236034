import apsw
import numpy as np
import pytest

import sqlcbir
from sqlcbir.scoring.diffusion import compute_channel_boost
from sqlcbir.search.rankers import related


@pytest.fixture
def collection(library, connect):
    return sqlcbir.Collection(connect("photos.db"))


def test_diffusion_promotes_images_on_query_manifold(connect):
    """Vectors on an arc lead away from the query. A separate cluster is nearer to the query than the arc's end."""
    collection, blank = sqlcbir.Collection(connect()), sqlcbir.features(np.zeros((8, 8, 3), np.uint8))
    arc = [(np.cos(angle), np.sin(angle), 0) for angle in np.linspace(0, 0.9, 20)]
    cluster = [(1, -0.3 + 0.001 * number, 0.8) for number in range(20)]
    collection.set_vectors("custom", collection.add((str(number), blank) for number in range(40)), arc + cluster)
    blend_matches, related_matches = (
        collection.search(id=1, k=20, weights="custom=1", method=method) for method in ("blend", "related")
    )
    assert max(match.id for match in blend_matches) > 20
    assert sorted(match.id for match in related_matches) == list(range(1, 21))


@pytest.mark.parametrize(
    "options",
    [
        {"id": 3},
        {"id": [3, 12], "unlike_id": 25, "any_orientation": True},
        {"color": "red"},
        {"id": 3, "where": "id % 2", "weights": "color=1"},
        {"id": 3, "where": "id = 4"},
        {"id": 3, "where": "0"},
    ],
)
def test_related_keeps_blend_order_beyond_candidate_count(collection, monkeypatch, options):
    monkeypatch.setattr(related, "_CANDIDATE_COUNT", 15)
    blend_matches, related_matches = (
        collection.search(k=100, **options),
        collection.search(k=100, method="related", explain=True, **options),
    )
    assert sorted(match.id for match in related_matches) == sorted(match.id for match in blend_matches)
    assert [match.id for match in related_matches[15:]] == [match.id for match in blend_matches[15:]]
    scores = [match.score for match in related_matches]
    assert [1, *scores, 0] == sorted([1, *scores, 0], reverse=True)
    assert collection.search(k=5, offset=12, method="related", explain=True, **options) == related_matches[12:17]


def test_query_ranks_first_and_min_score_truncates(collection):
    matches = collection.search(id=7, k=40, method="related")
    assert (matches[0].id, matches[0].score) == (7, 1)
    assert collection.search(id=7, k=40, method="related", min_score=matches[9].score) == matches[:10]


def test_channel_is_boosted_for_dense_cluster_but_not_single_copy():
    typical_distances = np.linspace(0.25, 0.4, 100)[None]
    cluster_distances, copy_distances = typical_distances.copy(), typical_distances.copy()
    cluster_distances[0, :8] = copy_distances[0, :2] = 0.03
    assert (
        compute_channel_boost("color", cluster_distances)
        > 10 * compute_channel_boost("color", typical_distances)
        == 10 * compute_channel_boost("color", copy_distances)
    )


@pytest.mark.parametrize(("data_set", "min_gain"), [("wang", 0.1), ("objects", 0.04)])
def test_related_improves_map_on_real_photos(dataset_directory, data_set, min_gain):
    collection = sqlcbir.Collection(apsw.Connection(":memory:"))
    collection.add(
        (str(path), sqlcbir.features(path)) for path in sorted((dataset_directory / data_set).glob("*/*"))[:400]
    )
    blend_map, related_map = (collection.evaluate(method=method, queries=60)[0].map for method in ("blend", "related"))
    assert related_map > blend_map + min_gain
