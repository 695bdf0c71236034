"""Compares the pruned, cached scan with SQL `ORDER BY`, on a collection of several chunks."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import cycle

import apsw
import numpy as np
import pytest

import sqlcbir
from sqlcbir.descriptors.serialization import blob
from sqlcbir.errors import FeaturesError
from sqlcbir.scoring.blend import ExampleSet
from sqlcbir.scoring.lower_bounds import ByteGrouping, make_row_mask, select_candidate_rows
from sqlcbir.scoring.weights import parse_weights
from sqlcbir.search import scan
from tests.support.synthetic_images import make_shapes_image

IMAGE_COUNT = 17_000
WEIGHTS = [0, 0.5, 1, "texture=1", "layout=1", "color=1,structure=9"]


@pytest.fixture(scope="module")
def blobs():
    """Features blobs that interpolate the channels of 60 images, with exact duplicates to produce ties."""
    rng = np.random.default_rng(0)
    bases = [sqlcbir.features(make_shapes_image(seed)) for seed in range(60)]
    channels = blob.stack_parts(bases, blob.CHANNELS_SLICE)
    pairs, mix_ratios = rng.integers(0, 60, (IMAGE_COUNT, 2)), rng.integers(0, 9, (IMAGE_COUNT, 1)) / 8
    mixed = (channels[pairs[:, 0]] * mix_ratios + channels[pairs[:, 1]] * (1 - mix_ratios)).astype(np.uint8)
    return [blob.replace_channels(bases[base], row.tobytes()) for base, row in zip(pairs[:, 0], mixed, strict=True)]


@pytest.fixture(scope="module")
def template_database(blobs, tmp_path_factory):
    path = tmp_path_factory.mktemp("large") / "large.db"
    with closing(apsw.Connection(str(path))) as connection:
        sqlcbir.Collection(connection).add((f"{n % 100}/{n}", features) for n, features in enumerate(blobs))
    return path


@pytest.fixture
def connection(template_database, tmp_path, connect):
    return connect(shutil.copy(template_database, tmp_path))


def rank_by_sql(connection, score_sql, *arguments, where="1", k=20):
    sql = f"SELECT id, {score_sql} FROM cbir_images WHERE {where} ORDER BY 2 DESC, id LIMIT {k}"
    return connection.execute(sql, arguments).fetchall()


def get_id_score_pairs(matches):
    return [(match.id, match.score) for match in matches]


def assert_search_matches_sql(connection, collection, query):
    assert get_id_score_pairs(collection.search(query, 20)) == rank_by_sql(connection, "cbir_sim(features, ?)", query)


def test_top_k_is_bit_identical_to_sql_order_by(connection, blobs):
    collection = sqlcbir.Collection(connection)
    assert connection.execute("SELECT count(DISTINCT chunk) FROM cbir_packed").fetchone() == (4,)
    for weights, query in zip(WEIGHTS * 2, [*blobs[:11], sqlcbir.features(make_shapes_image(999))], strict=True):
        assert get_id_score_pairs(collection.search(query, 20, weights=weights)) == rank_by_sql(
            connection, "cbir_sim(features, ?, ?)", query, weights
        )
    assert get_id_score_pairs(
        collection.search(blobs[0], 20, method="clusters", weights=0.8, clusters=5)
    ) == rank_by_sql(connection, "cbir_cluster_sim(features, ?, 0.8, 5)", blobs[0])
    assert get_id_score_pairs(collection.search(color="teal:30")) == rank_by_sql(
        connection, "cbir_color_sim(features, 'teal:30')", k=14
    )


def test_any_orientation_equals_maximum_over_eight_orientations(connection, blobs):
    from sqlcbir.descriptors.channels.extract import get_channel_permutations

    collection = sqlcbir.Collection(connection)
    channels = np.frombuffer(blobs[3][blob.CHANNELS_SLICE], np.uint8)
    reoriented = [
        blob.replace_channels(blobs[3], channels[permutation].tobytes()) for permutation in get_channel_permutations()
    ]
    expected = rank_by_sql(connection, f"max({', '.join(['cbir_sim(features, ?)'] * 8)})", *reoriented)
    assert get_id_score_pairs(collection.search(reoriented[5], 20, any_orientation=True)) == expected


@pytest.mark.parametrize(
    "where", ["id % 2", "path LIKE '7/%'", "id IN (5, 9000, 16999)", "id > 16000 -- the last", "0"]
)
def test_filter_applies_before_top_k(connection, blobs, where):
    matches = sqlcbir.Collection(connection).search(blobs[1], 20, where=where)
    assert get_id_score_pairs(matches) == rank_by_sql(connection, "cbir_sim(features, ?)", blobs[1], where=where + "\n")


def test_pagination_and_min_score(connection, blobs):
    collection = sqlcbir.Collection(connection)
    full_ranking = rank_by_sql(connection, "cbir_sim(features, ?)", blobs[2], k=IMAGE_COUNT)
    assert get_id_score_pairs(collection.search(blobs[2], 10**12)) == full_ranking
    assert [
        row for n in range(0, 90, 30) for row in get_id_score_pairs(collection.search(blobs[2], 30, offset=n))
    ] == full_ranking[:90]
    min_score = full_ranking[200][1]
    assert get_id_score_pairs(collection.search(blobs[2], IMAGE_COUNT, min_score=min_score)) == [
        (image_id, score) for image_id, score in full_ranking if score >= min_score
    ]


def test_lower_bound_prunes_over_half_without_false_negatives(blobs):
    extremes = np.random.default_rng(1).choice(np.array([0, 1, 254, 255], np.uint8), (50, 384))
    extreme_blobs = [blob.replace_channels(blobs[0], row.tobytes()) for row in extremes]
    channels = blob.stack_parts(blobs[:3000] + extreme_blobs, blob.CHANNELS_SLICE)
    grouping = ByteGrouping([channels[:3000]])
    (sums,) = grouping.compute_sums([channels])
    for weights in WEIGHTS:
        for query in blobs[5000], extreme_blobs[0]:
            example = ExampleSet([query], parse_weights(weights), any_orientation=False)
            (distances,), _ = example.compute_distances({"channels": channels}, np.arange(len(channels)))
            for max_distance in np.sort(distances)[[0, 20, 100]]:
                full_mask = make_row_mask(np.arange(len(channels)), len(channels))
                rows = select_candidate_rows(
                    sums, full_mask, grouping.compute_example_sums(example.channels)[0], example.terms, 1 - max_distance
                )
                assert set(np.flatnonzero(distances <= max_distance)) <= set(rows)
                if query is blobs[5000]:
                    assert len(rows) < len(channels) / 2


def test_cache_is_invalidated_by_every_modification(connection, blobs):
    collection, query = sqlcbir.Collection(connection), blobs[7]
    assert_search_matches_sql(connection, collection, query)
    for change in [
        "DELETE FROM cbir_images WHERE id = 8",
        "UPDATE cbir_images SET features = :query WHERE id = 5000",
        "UPDATE cbir_images SET id = 900000 WHERE id = 5000",
        "INSERT OR IGNORE INTO cbir_images (id, path, features) VALUES (8, 'again', :query)",
        "INSERT OR REPLACE INTO cbir_images (path, features) VALUES ('again', :query)",
        "UPDATE OR REPLACE cbir_images SET path = 'again' WHERE id = 20",
        "DELETE FROM cbir_packed",
        "DELETE FROM cbir_chunks",
        "DELETE FROM cbir_images WHERE id = 900000",
        "DELETE FROM cbir_images",
    ]:
        connection.execute(change, {"query": query} if ":query" in change else ())
        assert_search_matches_sql(connection, collection, query)


def test_cache_is_invalidated_by_rollback(connection, blobs):
    collection = sqlcbir.Collection(connection)
    for image_id in 10, 11:  # After the rollback, a change counter would have the same value for both updates.
        connection.execute("BEGIN")
        connection.execute("UPDATE cbir_images SET features = ? WHERE id = ?", (blobs[7], image_id))
        assert image_id in [match.id for match in collection.search(blobs[7])]
        connection.execute("ROLLBACK")
    assert_search_matches_sql(connection, collection, blobs[7])


def test_cache_is_invalidated_by_external_process(connection, blobs, tmp_path):
    collection = sqlcbir.Collection(connection)
    top_id = collection.search(blobs[7])[0].id
    script = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).executescript(sys.argv[2])"
    delete_sql = f"DELETE FROM cbir_images WHERE id = {top_id}"
    subprocess.run([sys.executable, "-c", script, tmp_path / "large.db", delete_sql], check=True)
    assert top_id not in [match.id for match in collection.search(blobs[7])]
    assert_search_matches_sql(connection, collection, blobs[7])


def test_truncated_packed_chunk_is_ignored(connection, blobs):
    connection.execute("UPDATE cbir_packed SET data = substr(data, 1, 1000) WHERE section = 'channels'")
    assert_search_matches_sql(connection, sqlcbir.Collection(connection), blobs[7])


def test_corrupt_row_is_reported_and_does_not_block_writes(connection, blobs):
    connection.execute("UPDATE cbir_images SET features = substr(features, 1, 500), vq_code = NULL WHERE id = 77")
    collection = sqlcbir.Collection(connection)
    assert collection.add([("new", blobs[0])]) == [IMAGE_COUNT + 1]
    with pytest.raises(FeaturesError, match=r"Image 77 .*damaged"):
        collection.search(blobs[0])


def test_concurrent_searches_on_shared_index(template_database, blobs):
    def compare_with_sql(query):
        with closing(apsw.Connection(str(template_database))) as connection:
            collection = sqlcbir.Collection(connection)
            return get_id_score_pairs(collection.search(query, 20)) == rank_by_sql(
                connection, "cbir_sim(features, ?)", query
            )

    with ThreadPoolExecutor(4) as executor:
        assert all(executor.map(compare_with_sql, blobs[:8]))


@pytest.mark.parametrize(
    "options",
    [
        {"id": 3},
        {"id": 3, "k": IMAGE_COUNT, "min_score": 0.9},
        {"id": 3, "where": "path LIKE '%7'", "k": 1000},
        {"id": 3, "group_by": "id % 7"},
        {"id": 3, "group_by": "nullif(id % 2000, 3)", "k": 1500},
        {"id": 3, "method": "clusters"},
        {"id": [3, 4], "unlike_id": 5},
        {"color": "red,teal:30,white"},
    ],
    ids=str,
)
def test_threaded_scan_equals_serial_scan(connection, monkeypatch, options):
    collection, consumer_counts = sqlcbir.Collection(connection), []
    expected = get_id_score_pairs(collection.search(**options))

    def distribute_in_turn(consumers, items):
        consumer_counts.append(len(consumers))
        for consumer, item in zip(cycle(consumers), reversed(items), strict=False):
            consumer(item)

    monkeypatch.setattr(scan, "_MIN_ROWS_PER_THREAD", 1)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 3)
    assert get_id_score_pairs(collection.search(**options)) == expected
    monkeypatch.setattr(scan, "distribute_items", distribute_in_turn)
    assert get_id_score_pairs(collection.search(**options)) == expected
    assert set(consumer_counts) == {3}
