"""Custom embedding channels, compared with floating-point cosine similarity in NumPy."""

import asyncio
import json
from urllib.parse import urlencode

import apsw
import numpy as np
import pytest
from datasette.app import Datasette
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

import sqlcbir
from sqlcbir.descriptors.serialization import blob
from sqlcbir.descriptors.serialization.quantization import dequantize_vectors, make_custom_channel, quantize_vectors
from sqlcbir.descriptors.serialization.sections import read_sections, update_sections
from sqlcbir.errors import CbirError, FeaturesError, OptionError
from tests.support.synthetic_images import encode_to_bytes, make_shapes_image

IDS = np.arange(1, 41)
VECTORS = np.random.default_rng(0).normal(0.5, 1, (40, 21))
UNIT_VECTORS = VECTORS / np.linalg.norm(VECTORS, axis=1, keepdims=True)


@pytest.fixture
def connection(library, connect):
    return connect("photos.db")


@pytest.fixture
def collection(connection):
    collection = sqlcbir.Collection(connection)
    assert collection.set_vectors("clip", IDS, VECTORS * np.logspace(-200, 200, 40)[:, None]) == 40
    return collection


def get_id_score_pairs(matches):
    return [(match.id, match.score) for match in matches]


def test_score_is_rescaled_cosine_independent_of_norm(collection, connection):
    cosines = UNIT_VECTORS @ UNIT_VECTORS[6]
    expected = [(index + 1, pytest.approx((1 + cosines[index]) / 2, abs=1e-4)) for index in np.argsort(-cosines)]
    results = get_id_score_pairs(collection.search(id=7, k=40, weights="clip=1"))
    assert results == expected
    assert results[0] == (7, 1)
    assert get_id_score_pairs(collection.search(vectors={"clip": 3 * VECTORS[6]}, k=40)) == expected
    assert (
        get_id_score_pairs(collection.search(vectors={"CLIP": [VECTORS[6].tolist()]}, k=40, weights="clip")) == expected
    )


@pytest.mark.parametrize("weights", ["clip=3,color=1", "clip=1,other=2,texture=1", '{"other": 1}'])
def test_custom_channel_combines_with_other_weights(collection, connection, weights):
    collection.set_vectors("other", IDS, VECTORS[::-1, :9])
    matches = collection.search(id=3, weights=weights, explain=True, any_orientation=True)
    sql = "SELECT id, cbir_sim(features, (SELECT features FROM cbir_images WHERE id = 3), ?, 1) FROM cbir_images"
    assert (
        get_id_score_pairs(matches) == connection.execute(f"{sql} ORDER BY 2 DESC, 1 LIMIT 14", (weights,)).fetchall()
    )
    for match in matches:
        assert sum(component["score"] * component["weight"] for component in match.channels.values()) == pytest.approx(
            match.score
        )
    sql = "SELECT cbir_search_json((SELECT features FROM cbir_images WHERE id = 3), 1, ?)"
    assert json.loads(connection.execute(sql, (weights,)).fetchone()[0])[0]["id"] == 3


def test_vector_with_image_has_default_weight_of_half(collection):
    (match,) = collection.search("photos/amber/0.png", 1, vectors={"clip": VECTORS[0]}, explain=True)
    assert (match.id, match.score, match.channels["clip"]["weight"]) == (1, 1, pytest.approx(0.5))
    (match,) = collection.search(k=1, vectors={"clip": VECTORS[0]}, explain=True)
    assert match.channels == {"clip": {"score": 1, "weight": 1}}


def test_export_custom_and_built_in_channels(collection, connection):
    ids, array = collection.vectors("clip")
    assert (ids.tolist(), array.dtype) == (IDS.tolist(), np.float32)
    assert array == pytest.approx(UNIT_VECTORS, abs=1e-4)
    ids, array = collection.vectors("texture")
    distances = np.abs(array - array[0]).sum(axis=1) / 3600
    assert sorted(get_id_score_pairs(collection.search(id=1, k=40, weights="texture"))) == [
        (image_id, pytest.approx(1 - min(1, distance))) for image_id, distance in zip(ids, distances, strict=True)
    ]
    assert collection.info()["vectors"] == {"clip": 21}
    with pytest.raises(OptionError, match=r"no channel 'clap'.*clip"):
        collection.vectors("clap")


def test_set_vectors_upserts_by_id_or_path(connection, library):
    collection = sqlcbir.Collection(connection)
    collection.set_vectors("clip", [1, 2], [[1, 0], [0, 1]])
    collection.set_vectors("clip", ["photos/amber/1.png", library / "photos/amber/4.png"], [[-1, 0], [0, -2]])
    ids, array = collection.vectors("clip")
    assert (ids.tolist(), array.tolist()) == ([1, 2, 5], [[1, 0], [-1, 0], [0, -1]])
    matches = collection.search(id=1, weights="clip=1")
    assert (get_id_score_pairs(matches), matches.left_out) == ([(1, 1), (5, 0.5), (2, 0)], {"clip": 37})
    assert collection.evaluate(weights="clip=1", label="id = 5")[0].queries == 2
    with pytest.raises(FeaturesError, match="no clip vector"):
        collection.search(id=3, weights="clip=1")


@pytest.mark.parametrize(
    ("name", "ids", "array", "message"),
    [
        ("clip", [1, 2], [[1] * 21, [np.nan] * 21], "Row 1 .* NaN"),
        ("clip", [1, 2], [[1] * 21, [0] * 21], "Row 1 .* zeros"),
        ("clip", [1, 2], [[1] * 20] * 2, "21 values, and these have 20"),
        ("new", [1, 2], [1, 2], r"shape \(2,\)"),
        ("new", [1, 2], [[1], [1, 2]], "rows of equal length"),
        ("new", [1], [["a"]], "real numbers"),
        ("new", [1], np.ones((1, 16_385)), "1 to 16,384"),
        ("new", [1, 2], [[1]], "2 images and 1 vectors"),
        ("new", [1, 999], [[1], [2]], "id 999"),
        ("new", [1, "nowhere.jpg"], [[1], [2]], "nowhere.jpg"),
        ("new", [1, "photos/amber/0.png"], [[1], [2]], "twice"),
        ("new", {1, 2}, [[1], [2]], "list of ids"),
        ("new", [1.5], [[1]], "whole number"),
        *((name, [1], [[1]], "taken") for name in ("color", "Colour", "subject", "text", "palette", "offset")),
        *((name, [1], [[1]], "letters, digits") for name in ("", "a b", "clip-b32", "9", "x" * 25)),
    ],
)
def test_invalid_vectors_raise_and_leave_database_unchanged(collection, connection, name, ids, array, message):
    def dump_database():
        return connection.execute("SELECT features FROM cbir_images UNION ALL SELECT key FROM cbir_meta").fetchall()

    before = dump_database()
    with pytest.raises(OptionError, match=message):
        collection.set_vectors(name, ids, array)
    assert dump_database() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"query": query}, "vectors=") for query in (np.ones((1, 512)), np.ones(512), np.ones((512, 1)), [0.5, 0.2])),
        ({"vectors": VECTORS[0]}, "by their channels"),
        ({"vectors": {"clip": [1, 2]}}, "one vector of 21"),
        ({"vectors": {"clip": np.zeros(21)}}, "zeros"),
        ({"vectors": {"clap": [1]}}, "not a channel.*clip"),
        ({"vectors": {"color": [1]}}, "only for your own"),
        ({"vectors": {"clip": VECTORS[0]}, "weights": "clip=1,color=1"}, "only vectors"),
        ({"vectors": {"clip": VECTORS[0]}, "id": 1, "weights": 0.5}, "has no weight"),
        ({"vectors": {"clip": VECTORS[0]}, "id": 1, "method": "centroid"}, "does not take vectors"),
        ({"query": make_shapes_image(1), "weights": "clip=1"}, "vectors="),
    ],
)
def test_invalid_vector_query_raises_descriptive_error(collection, options, message):
    with pytest.raises(CbirError, match=message):
        collection.search(**options)


def test_vector_is_dropped_only_when_image_content_changes(collection, connection, library):
    collection.ingest("photos", workers=1)  # The library is a copy, so this ingest records its files' inodes.
    added_ids = collection.add(
        [
            ("same", make_shapes_image(50)),
            ("bytes", encode_to_bytes(make_shapes_image(51))),
            ("other", make_shapes_image(52)),
        ]
    )
    collection.set_vectors("clip", added_ids, VECTORS[:3])
    make_shapes_image(99).save("photos/amber/0.png")
    (library / "photos/amber/1.png").rename("photos/renamed.png")
    Image.open("photos/amber/2.png").copy().save("photos/amber/2.png", dpi=(300, 300))
    collection.ingest("photos", workers=1)
    collection.add(
        [
            ("same", make_shapes_image(50)),
            ("bytes", encode_to_bytes(make_shapes_image(51))),
            ("other", make_shapes_image(53)),
        ]
    )
    assert collection.missing_vectors("clip").tolist() == [1, added_ids[2]]
    missing_rows = connection.execute("SELECT id FROM cbir_images WHERE NOT cbir_has_channel(features, 'clip')")
    assert missing_rows.fetchall() == [(1,), (added_ids[2],)]


def test_drop_vectors_restores_original_features(collection, connection):
    assert collection.drop_vectors("clip") == 40
    assert connection.execute("SELECT features FROM cbir_images").fetchone()[0] == sqlcbir.features(
        "photos/amber/0.png"
    )
    assert collection.set_vectors("clip", [1], [[1, 2]]) == 1
    with pytest.raises(OptionError, match="cannot be dropped"):
        collection.drop_vectors("color")


def test_custom_vectors_in_cli_and_datasette(library, run_cli):
    np.savez("mine.npz", ids=IDS[1:], vectors=VECTORS[1:])
    np.save("query.npy", VECTORS[6])
    assert (
        "Stored 39 vectors as clip. Images without one: 1"
        in run_cli("vectors", "photos.db", "clip", "--import", "mine.npz").stderr
    )
    assert run_cli("vectors", "photos.db", "clip", "--missing", "--csv").stdout == "id,path\n1,photos/amber/0.png\n"
    search_result = run_cli("search", "photos.db", "--vectors", "clip=query.npy", "--json")
    assert (json.loads(search_result.stdout)[0]["id"], "no clip channel yet: 1." in search_result.stderr) == (7, True)
    client, query_string = (
        Datasette(["photos.db"]).client,
        urlencode({"vectors": json.dumps({"clip": VECTORS[6].tolist()})}),
    )
    response = asyncio.run(client.get(f"/-/cbir/photos/search.json?{query_string}")).json()
    assert (response["matches"], response["left_out"]) == (json.loads(search_result.stdout), {"clip": 1})
    page = asyncio.run(client.get("/-/cbir/photos/search?id=7&weights=clip%3D1")).text
    assert ('data-channel="clip"' in page, "no clip channel yet: 1." in page) == (True, True)

    assert "not an export of clip" in run_cli("vectors", "photos.db", "clip", "--export", "mine.npz").stderr
    for _ in range(2):
        assert run_cli("vectors", "photos.db", "clip", "--export", "out.npz").exit_code == 0
    assert np.load("out.npz")["vectors"] == pytest.approx(UNIT_VECTORS[1:], abs=1e-4)
    assert "from 39 images" in run_cli("vectors", "photos.db", "clip", "--drop").stderr
    assert "Stored 39" in run_cli("vectors", "photos.db", "again", "--import", "out.npz").stderr
    np.savez("objects.npz", paths=np.array(["a"], object), vectors=[[1]])
    (library / "cut.npz").write_bytes((library / "out.npz").read_bytes()[:999])
    for name, message in ("objects.npz", "Python objects"), ("cut.npz", "damaged"), ("query.npy", "ids=…"):
        result = run_cli("vectors", "photos.db", "bad", "--import", name)
        assert (result.exit_code, message in result.stderr) == (1, True)


def test_packed_and_pruned_chunks_match_cbir_sim_order():
    collection = sqlcbir.Collection(connection := apsw.Connection(":memory:"))
    blobs = [sqlcbir.features(make_shapes_image(seed)) for seed in range(30)]
    ids = np.array(collection.add((index, blobs[index % 30]) for index in range(13_000)))
    sql = (
        "SELECT id, cbir_sim(features, (SELECT features FROM cbir_images WHERE id = 2), 'v=1,color=2') FROM cbir_images"
    )
    for subset_ids in ids[1:9000:2], ids:
        collection.set_vectors("v", subset_ids, np.random.default_rng(1).normal(size=(len(subset_ids), 5)))
        expected = connection.execute(f"{sql} ORDER BY 2 DESC, 1 LIMIT 14").fetchall()
        assert get_id_score_pairs(collection.search(id=2, weights="v=1,color=2")) == expected


@given(arrays(np.float64, st.tuples(st.just(1), st.integers(1, 40)), elements=st.floats(-1e300, 1e300)).filter(np.any))
def test_quantization_preserves_direction(vector):
    channel, direction = make_custom_channel("v", vector.shape[1]), vector / np.abs(vector).max()
    assert dequantize_vectors(quantize_vectors(vector, channel), channel) == pytest.approx(
        direction / np.linalg.norm(direction), abs=2e-4
    )


def test_corrupt_named_sections_fail_validation():
    base_blob = sqlcbir.features(make_shapes_image(1))
    sections = {"subject": bytes(range(196)) * 2, "b": b"1" * 24, "a": b"2" * 40}
    extended_blob = update_sections(base_blob, sections)
    assert (read_sections(blob.validate_blob(extended_blob)), blob.read_histogram(extended_blob)) == (
        sections,
        blob.read_histogram(base_blob),
    )
    assert update_sections(extended_blob, dict.fromkeys(sections)) == base_blob
    for offset in range(len(base_blob), len(extended_blob)):
        assert not blob.is_valid_blob(extended_blob[:offset])
        assert not blob.is_valid_blob(
            extended_blob[:offset] + bytes([extended_blob[offset] ^ 16]) + extended_blob[offset + 1 :]
        )
    overrunning_blob = blob.join_parts(base_blob[12:752], b"", b"", blob.SECTION_HEADER.pack(b"a", 40) + bytes(24))
    assert not blob.is_valid_blob(overrunning_blob)
