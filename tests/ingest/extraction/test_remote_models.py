"""An executor's workers run the models."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import apsw
import pytest

import sqlcbir
from sqlcbir.errors import ModelError
from sqlcbir.models import loader
from tests.support.model_fixtures import compute_max_difference, compute_subject_section, read_subject_section
from tests.support.synthetic_images import make_shapes_image


@pytest.fixture
def connection(model, tmp_path, monkeypatch):
    """An empty database in the working directory, next to photos/0.png to photos/3.png."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    for seed in range(4):
        make_shapes_image(seed).save(f"photos/{seed}.png")
    connection = apsw.Connection("photos.db")
    yield connection
    connection.close()


def start_worker(**variables):
    """Return an executor with one process, which has the environment `variables`."""
    initializer_script = f"import os; os.environ.update({variables!r})"
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), exec, (initializer_script, {}))


def read_subject_sections(connection):
    rows = connection.execute("SELECT path, features FROM cbir_images")
    return {path: read_subject_section(features) for path, features in rows}


def test_worker_embeds_new_and_stored_images(connection, model, copied_model, monkeypatch, tmp_path):
    collection = sqlcbir.Collection(connection)
    collection.ingest("photos/0.png")
    expected = {f"photos/{seed}.png": compute_subject_section(f"photos/{seed}.png") for seed in range(4)}
    monkeypatch.delattr(type(model), "embed")  # Makes the model fail in this process.
    with start_worker(HF_HUB_CACHE=str(tmp_path / "empty")) as executor:
        assert collection.ingest("photos", executor=executor, model=copied_model).subject_added == 4
    for path, section in read_subject_sections(connection).items():
        assert (section[:8], compute_max_difference(section, expected[path]) <= 1) == (model.tag, True)


@pytest.mark.parametrize("message", ["is not on this computer", "weights differ"])
def test_worker_without_same_weights_raises_and_stores_nothing(connection, other_model, tmp_path, message):
    model_directory = str(other_model) if message == "weights differ" else ""
    with (
        start_worker(HF_HUB_CACHE=str(tmp_path / "empty"), SQLCBIR_MODEL=model_directory) as executor,
        pytest.raises(ModelError, match=f"A worker on .* cannot run the subject model.*{message}"),
    ):
        sqlcbir.Collection(connection).ingest("photos", executor=executor, subject=True)
    assert read_subject_sections(connection) == {}


def test_worker_threads_share_one_loaded_model(connection, weights_file, tmp_path):
    (tmp_path / weights_file.name).symlink_to(weights_file)
    load_count = loader._load_encoder.cache_info().misses
    with ThreadPoolExecutor(3) as executor:
        assert sqlcbir.Collection(connection).ingest("photos", executor=executor, model=tmp_path).subject_added == 4
    assert loader._load_encoder.cache_info().misses == load_count + 1
