"""Compares each scoring function with its formula, computed independently from the stored tables or from pixels."""

import json
from itertools import product

import numpy as np
import pytest
from PIL import Image

import sqlcbir
from sqlcbir.descriptors.channels.registry import CHANNELS, DEFAULT_W
from sqlcbir.descriptors.orientation import ORIENTATIONS
from sqlcbir.descriptors.serialization import blob
from tests.support.model_fixtures import SUBJECT, read_subject_section, replace_subject_section
from tests.support.synthetic_images import encode_to_bytes, make_shapes_image

PAIRS = list(product([1, 2, 15], [1, 7, 33, 40]))
TRANSPOSE_BY_ORIENTATION = {
    "turned 90": Image.Transpose.ROTATE_270,
    "turned 180": Image.Transpose.ROTATE_180,
    "turned 270": Image.Transpose.ROTATE_90,
    "mirrored": Image.Transpose.FLIP_LEFT_RIGHT,
    "flipped": Image.Transpose.FLIP_TOP_BOTTOM,
    "mirrored and turned 90": Image.Transpose.TRANSVERSE,
    "mirrored and turned 270": Image.Transpose.TRANSPOSE,
}


@pytest.fixture
def connection(library, connect):
    connection = connect("photos.db")
    sqlcbir.register(connection)
    return connection


def call_function(connection, name, *arguments):
    return connection.execute(f"SELECT {name}({','.join('?' * len(arguments))})", arguments).fetchone()[0]


def read_features(connection, image_id):
    return connection.execute("SELECT features FROM cbir_images WHERE id = ?", (image_id,)).fetchone()[0]


@pytest.mark.parametrize(("w", "n"), [(0.5, 4), (0.8, 8), (0, 1), (1, 2)])
def test_cluster_sim_matches_adrc_adrp_formula(connection, w, n):
    def read_clusters(image_id):
        rows = connection.execute(
            "SELECT l, u, v, share FROM cbir_clusters WHERE image_id = ? AND rank <= ? ORDER BY rank",
            (image_id, n),
        ).fetchall()
        return np.array(rows + [(0, 0, 0, 0)] * (n - len(rows)))

    for first, second in PAIRS:
        a, b = read_clusters(first), read_clusters(second)
        norms = [np.linalg.norm(colors[:, :3], axis=1).sum() for colors in (a - b, a, b)]
        adrc = norms[0] / max(norms[1:])
        adrp = np.abs(a[:, 3] - b[:, 3]).sum() / max(a[:, 3].sum(), b[:, 3].sum())
        actual = call_function(
            connection, "cbir_cluster_sim", read_features(connection, first), read_features(connection, second), w, n
        )
        assert actual == pytest.approx(w * (1 - adrc) + (1 - w) * (1 - adrp), abs=1e-12)


def test_cluster_sim_of_black_and_opposite_colors(connection):
    black, red, blue = (sqlcbir.features(Image.new("RGB", (9, 9), name)) for name in ("black", "red", "blue"))
    assert call_function(connection, "cbir_cluster_sim", black, black) == 1  # 0/0 is 0
    # Red is (53.24, 175.01, 37.76) and blue (32.30, -9.40, -130.34): ADRC is 250.41 / 186.79, and is not clamped.
    assert call_function(connection, "cbir_cluster_sim", red, blue, 1) == pytest.approx(-0.3406, abs=1e-3)


def test_centroid_distance_matches_normalized_euclidean_distance(connection):
    rows = {
        image_id: np.array(distances) for image_id, *distances in connection.execute("SELECT * FROM cbir_centroids")
    }
    for first, second in PAIRS:
        actual = call_function(
            connection, "cbir_centroid_distance", read_features(connection, first), read_features(connection, second)
        )
        assert actual == pytest.approx(np.linalg.norm(rows[first] - rows[second]) / 18**0.5, abs=1e-12)


@pytest.mark.parametrize(("bins", "shape"), [(1024, (8, 16, 8)), (512, (8, 8, 8)), (256, (8, 8, 4))])
def test_histogram_distance_matches_numpy(connection, bins, shape):
    images = make_shapes_image(1), make_shapes_image(2, palette=1)
    counts = [np.histogramdd(np.reshape(image, (-1, 3)), shape, [(0, 256)] * 3)[0].ravel() for image in images]
    a, b = (histogram / np.linalg.norm(histogram) for histogram in counts)
    blobs = [sqlcbir.features(image) for image in images]
    assert call_function(connection, "cbir_histogram_distance", *blobs, "l1", bins) == pytest.approx(
        np.abs(a - b).sum()
    )
    assert call_function(connection, "cbir_histogram_distance", *blobs, "L2", bins) == pytest.approx(
        ((a - b) ** 2).sum()
    )


def test_sim_is_weighted_sum_of_scaled_l1_distances(connection):
    random = np.random.default_rng(0)
    weights = {"color": 3, "structure": 1, "texture": 2, "layout": 0.5, "subject": 1.5}
    for pair in PAIRS:
        subjects = random.integers(90, 160, (2, 384), np.uint8)
        blobs = [
            replace_subject_section(read_features(connection, image_id), b"test tag" + bytes(vector))
            for image_id, vector in zip(pair, subjects, strict=True)
        ]
        a, b = (
            np.frombuffer(features[blob.CHANNELS_SLICE] + read_subject_section(features)[8:], np.uint8).astype(int)
            for features in blobs
        )
        channels = (*CHANNELS, SUBJECT)
        differences = np.split(np.abs(a - b), np.cumsum([channel.size for channel in channels]))
        scores = {
            channel.name: 1 - min(1, difference.sum() / channel.scale)
            for channel, difference in zip(channels, differences, strict=False)
        }
        expected = sum(weights[name] / 8 * score for name, score in scores.items())
        assert call_function(connection, "cbir_sim", *blobs, json.dumps(weights)) == pytest.approx(expected, abs=1e-12)

        explanation = json.loads(call_function(connection, "cbir_explain", *blobs, json.dumps(weights)))
        assert explanation["score"] == pytest.approx(expected, abs=1e-12)
        for name, score in scores.items():
            assert explanation["channels"][name] == pytest.approx({"score": score, "weight": weights[name] / 8})


def test_self_similarity_is_exactly_1(connection):
    rows = connection.execute("SELECT DISTINCT cbir_sim(features, features, 0.37) FROM cbir_images")
    assert rows.fetchall() == [(1.0,)]


@pytest.mark.parametrize("name", ORIENTATIONS[1:])
def test_explain_reports_rotation_or_reflection(connection, name):
    query = make_shapes_image(5, (161, 119))
    blobs = sqlcbir.features(query.transpose(TRANSPOSE_BY_ORIENTATION[name])), sqlcbir.features(query)
    explanation = json.loads(call_function(connection, "cbir_explain", *blobs))
    assert explanation["orientation"] == name
    assert max(explanation["score"], 0.97) < explanation["oriented_score"]
    assert call_function(connection, "cbir_sim", *blobs, DEFAULT_W, 1) == explanation["oriented_score"]
    assert (
        call_function(connection, "cbir_centroid_distance", *blobs, 1)
        < 1e-4
        < call_function(connection, "cbir_centroid_distance", *blobs)
    )


def test_vq_code_matches_nearest_codeword_and_stored_code(connection):
    codewords = np.array(
        [np.frombuffer(word, "<f4") for (word,) in connection.execute("SELECT codeword FROM cbir_codebook")]
    )
    for path, code, computed in connection.execute(
        "SELECT path, vq_code, cbir_vq_code(features) FROM cbir_images"
    ).fetchall():
        image = Image.open(path)
        if image.width <= 192:
            counts = np.histogramdd(np.reshape(image, (-1, 3)), (8, 16, 8), [(0, 256)] * 3)[0].ravel()
            assert code == np.linalg.norm(codewords - counts / np.linalg.norm(counts), axis=1).argmin()
        assert code == computed


def test_numeric_arguments_accept_text(connection):
    first, second = read_features(connection, 1), read_features(connection, 20)
    assert call_function(connection, "cbir_sim", first, second, "0.25") == call_function(
        connection, "cbir_sim", first, second, 0.25
    )
    assert call_function(connection, "cbir_cluster_sim", first, second, "0.8", "3") == call_function(
        connection, "cbir_cluster_sim", first, second, 0.8, 3
    )
    assert call_function(connection, "cbir_centroid_distance", first, second, "0") == call_function(
        connection, "cbir_centroid_distance", first, second
    )


def test_null_argument_returns_null(connection):
    features = read_features(connection, 1)
    calls = {
        "cbir_features": [encode_to_bytes(make_shapes_image(1)), "{}"],
        "cbir_sim": [features, features, 0.5],
        "cbir_cluster_sim": [features, features, 0.5, 4],
        "cbir_centroid_distance": [features, features, 1],
        "cbir_histogram_distance": [features, features, "l1"],
        "cbir_vq_code": [features],
        "cbir_color_sim": [features, "red"],
        "cbir_explain": [features, features, 0.5],
        "cbir_search_json": [features, 3],
    }
    for name, arguments in calls.items():
        assert call_function(connection, name, *arguments) is not None
        for index in range(len(arguments)):
            assert call_function(connection, name, *arguments[:index], None, *arguments[index + 1 :]) is None, (
                name,
                index,
            )


def test_query_on_user_table_decodes_constant_image_once(connect, monkeypatch):
    from sqlcbir.models import features as features_module

    connection = connect()
    sqlcbir.register(connection)
    connection.execute("CREATE TABLE products (name, photo, features AS (cbir_features(photo)) STORED)")
    connection.executemany(
        "INSERT INTO products VALUES (?, ?)", [(f"p{n}", encode_to_bytes(make_shapes_image(n))) for n in range(5)]
    )
    decode_calls, decode = [], features_module.decode_image
    monkeypatch.setattr(
        features_module,
        "decode_image",
        lambda *arguments, **options: decode_calls.append(1) or decode(*arguments, **options),
    )
    sql = "SELECT name FROM products ORDER BY cbir_sim(features, cbir_features(?)) DESC"
    assert connection.execute(sql, (encode_to_bytes(make_shapes_image(3), "JPEG"),)).fetchall()[0] == ("p3",)
    assert len(decode_calls) == 1
