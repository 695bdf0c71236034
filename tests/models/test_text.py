"""Text search with the real model. These tests skip without the extra, and download the model once."""

import asyncio
import json
import platform
import shutil
import subprocess
import sys
import unicodedata
from contextlib import closing

import apsw
import numpy as np
import pytest
from datasette.app import Datasette
from PIL import Image, ImageDraw

import sqlcbir
from sqlcbir.descriptors.serialization.quantization import dequantize_vectors, quantize_vectors
from sqlcbir.descriptors.serialization.sections import read_sections, update_sections
from sqlcbir.errors import CbirError, FeaturesError, ModelError
from sqlcbir.models import devices
from sqlcbir.models.checkpoints import WEIGHTS_FILE_NAME, locate_hub_checkpoint
from sqlcbir.models.loader import ModelLoader
from sqlcbir.models.numpy_backend import NUMPY_BACKEND
from sqlcbir.models.registry import TEXT_CHANNEL
from sqlcbir.search.evaluation import compute_ranking_metrics
from tests.support.synthetic_images import encode_to_bytes, make_shapes_image

SHAPES = [(color, shape) for color in ("red", "green", "blue") for shape in ("circle", "triangle", "square")]


def draw_shape(color, shape):
    image = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(image).regular_polygon(
        (128, 128, 100), {"circle": 90, "triangle": 3, "square": 4}[shape], fill=color
    )
    return image


@pytest.fixture(scope="module")
def encoder():
    for module in TEXT_CHANNEL.libraries:
        pytest.importorskip(module, reason="needs the text extra")
    return ModelLoader().load(TEXT_CHANNEL, download=True)


@pytest.fixture(scope="module")
def shapes_directory(encoder, tmp_path_factory):
    directory = tmp_path_factory.mktemp("shapes")
    (directory / "shapes").mkdir()
    for color, shape in SHAPES:
        draw_shape(color, shape).save(directory / f"shapes/{color} {shape}.png")
    with closing(apsw.Connection(str(directory / "photos.db"))) as connection:
        assert sqlcbir.Collection(connection).ingest(directory / "shapes", text=True).text_added == 9
    return directory


@pytest.fixture
def working_directory(shapes_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(shapes_directory, tmp_path / "home"))


@pytest.fixture
def connection(working_directory):
    with closing(apsw.Connection("photos.db")) as connection:
        yield connection


@pytest.fixture
def collection(connection):
    return sqlcbir.Collection(connection)


def get_shape_names(matches):
    return [match.path.removeprefix("shapes/").removesuffix(".png") for match in matches]


def get_response(path, settings=None, **params):
    datasette = Datasette(["photos.db"], metadata={"plugins": {"sqlcbir": settings or {}}})
    return asyncio.run(datasette.client.get(path, params=params, follow_redirects=True))


def test_both_towers_match_transformers(encoder, transformers):
    from sqlcbir.models.siglip import SiglipEncoder

    directory, images = (
        locate_hub_checkpoint(TEXT_CHANNEL, False),
        [make_shapes_image(1, (224, 224)), draw_shape("red", "circle").resize((224, 224))],
    )
    texts = ["a red bus in the snow", "ein schöner bär, 2 köter", "雪の中の赤いバス"]
    processor = transformers.AutoProcessor.from_pretrained(TEXT_CHANNEL.repository)
    inputs = processor(text=texts, images=images, padding="max_length", max_length=64, return_tensors="pt")
    model = transformers.AutoModel.from_pretrained(TEXT_CHANNEL.repository).requires_grad_(False)
    expected = model.text_model(input_ids=inputs["input_ids"]).pooler_output.numpy()
    assert np.array([encoder.embed_text(text) for text in texts]) == pytest.approx(expected, abs=1e-3)
    expected = model.vision_model(pixel_values=inputs["pixel_values"]).pooler_output.numpy()
    assert SiglipEncoder(directory, tuple(range(14))).compute_image_vectors(images) == pytest.approx(expected, abs=1e-3)
    stored = np.frombuffer(
        b"".join(section[8:] for section in encoder.embed(list(map(encoder.preprocess, images)))), np.uint8
    )
    cosines = (dequantize_vectors(stored.reshape(2, -1), TEXT_CHANNEL) * expected).sum(axis=1) / np.linalg.norm(
        expected, axis=1
    )
    assert cosines.min() > 0.85


def test_embedding_matches_recorded_bytes(encoder):
    """Stored embeddings stay comparable only while this holds. A change to the bytes must also change the tag."""
    section = read_sections(sqlcbir.features(draw_shape("red", "circle"), text=True))["text"]
    assert section[:8].hex() == "948283dacc50c2e0"
    assert (np.frombuffer(section, np.uint8, 16, 8) & 15).tolist() == pytest.approx(
        [8, 6, 4, 1, 8, 10, 9, 8, 8, 7, 3, 8, 8, 12, 7, 6], abs=1
    )


@pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="int8 is used only on x86-64")
def test_cpu_ingest_uses_int8_close_to_float32(encoder):
    backend = devices.select_backend(TEXT_CHANNEL, encoder, "cpu")
    assert backend.description == "the CPU, in 8 bits"
    images = [Image.new("RGB", (9, 9), "red"), make_shapes_image(1), draw_shape("blue", "square")]
    model_inputs = list(map(encoder.preprocess, images))
    actual, expected = encoder.compute_image_vectors(model_inputs, backend), encoder.compute_image_vectors(model_inputs)
    cosines = np.vecdot(actual, expected) / np.linalg.norm(actual, axis=1) / np.linalg.norm(expected, axis=1)
    assert 0.99 < cosines.min() < 0.9999


def test_failed_int8_trial_selects_float32(encoder, monkeypatch):
    monkeypatch.setattr(devices, "_run_trial", lambda *_: 0.9)
    assert devices._select_backend.__wrapped__(TEXT_CHANNEL, encoder, "cpu") is NUMPY_BACKEND


def test_torch_backend_in_float16_matches_numpy_backend(encoder):
    pytest.importorskip("torch", reason="needs the gpu extra")
    from sqlcbir.models.torch_backend import TorchBackend

    model_inputs = [encoder.preprocess(make_shapes_image(1))]
    actual = encoder.compute_image_vectors(model_inputs, TorchBackend("cpu"))
    assert actual == pytest.approx(encoder.compute_image_vectors(model_inputs), abs=0.05)


def test_4_bit_quantization_preserves_direction_with_outliers():
    vectors = np.random.default_rng(0).normal(0, 0.03, (50, 768))
    vectors[:, :2] = 0.56
    cosines = (dequantize_vectors(quantize_vectors(vectors, TEXT_CHANNEL), TEXT_CHANNEL) * vectors).sum(
        axis=1
    ) / np.linalg.norm(vectors, axis=1)
    assert cosines.min() > 0.99


def test_score_matches_documented_function_of_cosine(collection, encoder):
    text_vector, (ids, vectors) = encoder.embed_text("a red circle"), collection.vectors("text")
    x = (vectors @ text_vector / np.linalg.norm(text_vector) + 0.025) / 0.2
    scores = {match.id: match.score for match in collection.search(text="a red circle")}
    assert [scores[image_id] for image_id in ids] == pytest.approx((1 + x / np.sqrt(1 + x * x)) / 2, abs=0.01)


def test_query_normalizes_case_whitespace_and_unicode(collection):
    expected = collection.search(text="ein grünes dreieck")
    assert get_shape_names(expected)[0] == "green triangle"
    for variant in (
        "Ein Grünes Dreieck",
        " EIN\tGRÜNES_DREIECK\n",
        unicodedata.normalize("NFD", "\ufeffein grünes dreieck"),
    ):
        assert collection.search(text=variant) == expected
    assert get_shape_names(collection.search(text="青い円"))[0] == "blue circle"
    assert all("square" in name for name in get_shape_names(collection.search(text="Square", k=3)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": " "}, "empty"),
        ({"text": "bus " * 64}, "too long.*63 tokens.*has 64"),
        ({"text": "a" * 10**7}, "too long"),
        ({"text": b"bus"}, "as text"),
        ({"text": "caf\udce9"}, "UTF-8"),
        ({"unlike_text": "a bus"}, "nothing to search by"),
        ({"text": "a bus", "id": 1, "method": "clusters"}, "does not take text"),
    ],
)
def test_invalid_text_raises_descriptive_error(collection, options, message):
    with pytest.raises(CbirError, match=message):
        collection.search(**options)


def test_text_combines_with_other_options_and_explain(collection):
    blue_square_id = collection.search(text="a blue square", k=1)[0].id
    assert get_shape_names(collection.search(text="a triangle", color="green", k=1)) == ["green triangle"]
    assert get_shape_names(collection.search(text="a circle", id=blue_square_id, weights="text=1,color=1", k=1)) == [
        "blue circle"
    ]
    assert get_shape_names(collection.search(text="a circle", where="path GLOB '*red*'", k=1)) == ["red circle"]
    assert get_shape_names(collection.search(text="a circle", unlike_text="a red circle", k=3))[0] != "red circle"
    assert (
        get_shape_names(collection.search(text="a circle", unlike_id=blue_square_id, weights="color=1", k=3))[0]
        != "blue circle"
    )
    assert get_shape_names(collection.search(id=blue_square_id, weights="text=1", k=1)) == ["blue square"]
    for options, expected_weight in [
        ({}, 1),
        ({"id": blue_square_id}, 1 / 2),
        ({"id": blue_square_id, "weights": 0.2}, 1 / 2),
        ({"id": blue_square_id, "weights": "text=3,layout=1"}, 3 / 4),
        ({"id": blue_square_id, "weights": "text=0,layout=1"}, 0),
        ({"id": blue_square_id, "weights": "text=1"}, 1),
        ({"id": blue_square_id, "color": "red"}, 1 / 3),
        ({"color": "red", "weights": "text=3,color=1"}, 3 / 4),
    ]:
        text_only_scores = {match.id: match.score for match in collection.search(text="a circle")}
        for match in collection.search(text="a circle", explain=True, **options):
            assert match.channels["text"] == {
                "score": text_only_scores[match.id],
                "weight": pytest.approx(expected_weight),
            }
            assert sum(part["score"] * part["weight"] for part in match.channels.values()) == pytest.approx(match.score)


def test_all_interfaces_match_cbir_text_sim(collection, connection, encoder, run_cli):
    sql = "SELECT id, cbir_text_sim(features, 'A Red Square!') AS score FROM cbir_images ORDER BY score DESC, id"
    cache_state_before = encoder.embed_text.cache_info()
    expected = [{"id": image_id, "score": score} for image_id, score in connection.execute(sql)]
    assert sum(encoder.embed_text.cache_info()[:2]) == sum(cache_state_before[:2]) + 1
    results_by_interface = [
        [match.as_dict() for match in collection.search(text="A Red Square!")],
        json.loads(connection.execute("""SELECT cbir_search_json(NULL, 9, '{"text": "A Red Square!"}')""").get),
        json.loads(run_cli("search", "photos.db", "--text", "A Red Square!", "--json", "--sheet", "sheet.png").stdout),
    ]
    connection.close()
    results_by_interface.append(get_response("/-/cbir/photos/search.json", text="A Red Square!").json()["matches"])
    results_by_interface.append(get_response("/photos.json", sql=sql, _shape="array").json())
    for matches in results_by_interface:
        assert [{"id": match["id"], "score": match["score"]} for match in matches] == expected


def test_new_rows_get_channel_and_rows_without_it_are_excluded(collection, connection):
    draw_shape("yellow", "circle").save("shapes/yellow circle.png")
    assert collection.ingest("shapes", workers=1).text_added == 1
    collection.add([("black triangle", draw_shape("black", "triangle"))])
    assert get_shape_names(collection.search(text="a black triangle", k=1)) == ["black triangle"]
    features_without_text = sqlcbir.features(make_shapes_image(1))
    connection.execute("UPDATE cbir_images SET features = ? WHERE id = 1", (features_without_text,))
    assert collection.search(text="a circle").left_out == {"text": 1}
    assert connection.execute("SELECT id FROM cbir_images WHERE cbir_text_sim(features, 'a circle') IS NULL").get == 1


def test_text_model_mismatch_raises(collection, connection):
    for image_id, features in connection.execute("SELECT id, features FROM cbir_images").fetchall():
        retagged_features = update_sections(features, {"text": b"othertag" + read_sections(features)["text"][8:]})
        connection.execute("UPDATE cbir_images SET features = ? WHERE id = ?", (retagged_features, image_id))
    connection.execute("UPDATE cbir_images SET features = ? WHERE id = 1", (sqlcbir.features(make_shapes_image(1)),))
    with pytest.raises(FeaturesError, match="different models"):
        collection.search(text="a circle")
    with pytest.raises(FeaturesError, match="different models"):
        connection.execute("SELECT cbir_text_sim(features, 'a circle') FROM cbir_images WHERE id > 1").fetchall()


def test_search_loads_neither_image_tower_nor_pytorch(working_directory):
    script = """
import sys, apsw, sqlcbir
from sqlcbir.models.loader import ModelLoader
sqlcbir.Collection(apsw.Connection("photos.db")).search(text="a circle")
assert ModelLoader().load_text_encoder()._image_tower is None
assert not {"torch", "transformers"} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_model_directory_is_identified_by_weights(collection, encoder, tmp_path, monkeypatch):
    (tmp_path / WEIGHTS_FILE_NAME).symlink_to(locate_hub_checkpoint(TEXT_CHANNEL, False) / WEIGHTS_FILE_NAME)
    vocabulary = (locate_hub_checkpoint(TEXT_CHANNEL, False) / "tokenizer.model").read_bytes()
    expected = collection.search(text="a circle")
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, revision: None)
    with pytest.raises(ModelError, match=r"not on this computer.*--text"):
        collection.search(text="a circle")
    with pytest.raises(ModelError, match=r"no tokenizer\.model"):
        collection.add([], model=tmp_path)
    (tmp_path / "tokenizer.model").write_bytes(vocabulary[:1000])
    with pytest.raises(ModelError, match=r"tokenizer\.model is damaged"):
        collection.add([], model=tmp_path)
    (tmp_path / "tokenizer.model").write_bytes(vocabulary)
    collection.add([], model=tmp_path)
    assert collection.search(text="a circle") == expected


def test_missing_channel_suggests_flag_without_loading_model(library, run_cli, monkeypatch):
    monkeypatch.delattr(ModelLoader, "load")
    expected_message = "This database has no text channel. Add it with `sqlcbir ingest DB DIRECTORY --text`."
    assert expected_message in run_cli("search", "photos.db", "--text", "a bus").stderr
    assert "--text" in run_cli("sql", "photos.db", "SELECT cbir_text_sim(features, 'a bus') FROM cbir_images").stderr
    assert 'name="text"' not in get_response("/-/cbir/photos").text
    assert "DIRECTORY --text" in get_response("/-/cbir/photos/search", tool="words").text


def test_pages_show_text_input_and_report_unavailable_model(working_directory, monkeypatch):
    assert all('name="text"' in get_response(f"/-/cbir/photos{page}").text for page in ("", "/search"))
    assert "cbir-bar cbir-channel-text" in get_response("/-/cbir/photos/search", text="a circle").text
    assert "`text` setting" in get_response("/-/cbir/photos/search", {"text": False}, text="a circle").text
    upload = Datasette(["photos.db"]).client.post(
        "/-/cbir/photos/search.json?text=a&weights=text=1,color=1", content=encode_to_bytes(make_shapes_image(1))
    )
    assert asyncio.run(upload).json()["ok"]
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    assert "sqlcbir[text]" in get_response("/-/cbir/photos/search", text="a circle").text


def test_per_row_text_query_stops_at_time_limit(working_directory):
    sql = "SELECT cbir_text_sim(a.features, 'new ' || a.id || b.id) FROM cbir_images a, cbir_images b"
    misses_before = ModelLoader().load_text_encoder().embed_text.cache_info().misses
    assert "took too long" in get_response("/photos", sql=sql).text
    assert ModelLoader().load_text_encoder().embed_text.cache_info().misses - misses_before < 40


def test_class_name_retrieves_real_photos(encoder, dataset_directory):
    paths = [
        path for directory in sorted((dataset_directory / "wang").iterdir()) for path in sorted(directory.iterdir())[:3]
    ]
    collection = sqlcbir.Collection(apsw.Connection(":memory:"))
    collection.add([(f"{path.parent.name}/{path.name}", path) for path in paths], text=True)
    for label in "buses", "dinosaurs", "elephants", "flowers", "horses":
        matches = collection.search(text=label, k=30)
        assert compute_ranking_metrics(np.array([match.path.startswith(label) for match in matches]), 3)[2] > 0.9
        assert np.median([match.score for match in matches]) == pytest.approx(0.62, abs=0.1)
