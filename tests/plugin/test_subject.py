"""Only the operator selects the model. The model is stubbed, so these tests need no extra."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from sqlcbir.cli.commands.serve import _make_datasette
from sqlcbir.descriptors.serialization.sections import update_sections
from sqlcbir.errors import ModelError
from sqlcbir.models.loader import ModelLoader

UPLOAD_SECTION = b"stand-in" + bytes([7] * 384)
SUBJECT_QUERIES = [
    "SELECT cbir_features(jpeg, 'subject') FROM cbir_thumbnails LIMIT 1",
    """SELECT cbir_features(jpeg, '{"\\u0073ubject": 1}') FROM cbir_thumbnails LIMIT 1""",
    """SELECT cbir_search_json(NULL, 3, '{"id": 1, "crop": "0,0,99,99", "weights": "subject=1"}')""",
]

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture
def subject_channel(connection):
    """Add a subject channel to each image, with every byte equal to the image id."""
    for image_id, features in connection.execute("SELECT id, features FROM cbir_images").fetchall():
        extended_features = update_sections(features, {"subject": b"stand-in" + bytes([image_id] * 384)})
        connection.execute("UPDATE cbir_images SET features = ? WHERE id = ?", (extended_features, image_id))
    channel_config = {"model": "a-stranger/a-model", "tag": b"stand-in".hex(), "settings": {}}
    connection.execute("INSERT INTO cbir_meta VALUES ('subject', ?)", (json.dumps(channel_config),))


@pytest.fixture
def loaded_directories(monkeypatch):
    """The model directories passed to each load of the stubbed model."""
    loaded_directories = []

    def load_stub_encoder(models, channel):
        loaded_directories.extend(models.directories)
        return SimpleNamespace(
            tag=b"stand-in", preprocess=lambda preview: None, embed=lambda model_inputs: [UPLOAD_SECTION]
        )

    monkeypatch.setattr(ModelLoader, "load", load_stub_encoder)
    return loaded_directories


def build_subject_config(model):
    return {"plugins": {"sqlcbir": {"subject": model}}}


def test_subject_controls_appear_only_with_subject_channel(site, request):
    assert "subject" not in site.get("search", id=1).text.lower().partition("<body")[2]
    request.getfixturevalue("subject_channel")
    text = site.get("search", id=1).text
    assert "Same subject" in text
    assert 'data-channel="subject"' in text


def test_search_by_stored_image_needs_no_model(site, subject_channel):
    matches = site.get("search.json", id=7, weights="subject=1", k=3).json()["matches"]
    assert [match["id"] for match in matches] == [7, 6, 8]
    assert "cbir-bar cbir-channel-subject" in site.get("search", id=7, weights="subject=1").text


def test_model_is_unavailable_unless_configured(site, subject_channel, query_jpeg):
    expected_hint = "sqlcbir serve --subject"
    features = site.post("features.json", query_jpeg).json()["features"]
    assert expected_hint in site.post("search.json", query_jpeg, weights="subject=1").text
    assert expected_hint in site.get("search.json", features=features, weights="subject=1").text
    assert expected_hint in site.get("search.json", id=1, crop="0,0,99,99", weights="subject=1").text
    for sql in SUBJECT_QUERIES:
        assert expected_hint in site.get("/photos", sql=sql).text


def test_all_entry_points_use_configured_model(open_site, subject_channel, loaded_directories, query_jpeg):
    site = open_site(metadata=build_subject_config("/models/dino"))
    for route in "features.json", "search.json":
        assert site.post(route, query_jpeg, model="/other").status_code == 400
    features = site.post("features.json", query_jpeg).json()["features"]
    for response in (
        site.get("search.json", features=features, weights="subject=1"),
        site.post("search.json", query_jpeg, weights="subject=1"),
    ):
        assert response.json()["matches"][0]["id"] == 7
    for sql in SUBJECT_QUERIES:
        assert site.get("/photos.json", sql=sql).status_code == 200
    assert loaded_directories == ["/models/dino"] * 5


def test_serve_loads_stored_channel_model_at_first_upload(database, subject_channel, monkeypatch, query_jpeg):
    loaded_names, is_installed = [], False

    def load_stub_encoder(models, channel):
        loaded_names.append(channel.name)
        if not is_installed:
            raise ModelError("The model is not on this computer.")
        return SimpleNamespace(tag=b"stand-in", preprocess=id, embed=lambda model_inputs: [UPLOAD_SECTION])

    async def search_by_upload():
        upload = await datasette.client.post("/-/cbir/photos/features.json", content=query_jpeg)
        params = {"features": upload.json()["features"], "weights": "subject=1"}
        return (await datasette.client.get("/-/cbir/photos/search.json", params=params)).json()

    monkeypatch.setattr(ModelLoader, "load", load_stub_encoder)
    datasette = _make_datasette({str(database): "ro"}, {})
    asyncio.run(datasette.invoke_startup())
    assert loaded_names == []
    assert "pip install 'sqlcbir[subject]'" in asyncio.run(search_by_upload())["error"]
    is_installed = True
    assert asyncio.run(search_by_upload())["matches"][0]["id"] == 7
    assert set(loaded_names) == {"subject"}


def test_model_load_error_does_not_expose_directory(open_site, subject_channel, query_jpeg):
    response = open_site(metadata=build_subject_config("/models/dino")).post(
        "search.json", query_jpeg, weights="subject=1"
    )
    assert "log says why" in response.json()["error"]
    assert "/models" not in response.text
