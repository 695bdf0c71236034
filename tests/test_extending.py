"""A channel, a method, an option and an extractor each need only an entry in their registry."""

import asyncio
import json
import os
import sqlite3
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlencode

import apsw
import numpy as np
import pytest
from datasette.app import Datasette
from PIL import Image

import sqlcbir
from sqlcbir.cli import commands
from sqlcbir.cli.main import COMMAND_SUMMARIES
from sqlcbir.extractors.registry import EXTRACTORS, Extractor
from sqlcbir.imaging.decode import decode_image
from sqlcbir.models.registry import MODEL_CHANNELS, ModelChannel
from sqlcbir.search.query.methods import METHODS, SearchMethod
from sqlcbir.search.query.options import OPTIONS, SearchOption
from sqlcbir.search.rankers.base import Ranker
from tests.support.toy_extractors import convert_to_grayscale

STEP_OPTION = SearchOption("step", int, 1, "N", "Keep every Nth id.")
PALETTE_EXTRACTOR = Extractor(
    "palette",
    version=1,
    tables={"cbir_palette": "process_id INTEGER, width INTEGER, height INTEGER", "cbir_palette_bands": "band TEXT"},
    extract="tests.support.toy_extractors:extract_palette",
)


class GrayscaleEncoder:
    """A toy model whose embedding is the image's 4 × 4 grayscale pixels."""

    tag, settings = b"toy tag.", None
    preprocess = staticmethod(convert_to_grayscale)

    def __init__(self, directory):
        pass

    def embed(self, model_inputs, backend=None):
        return [self.tag + model_input.tobytes() for model_input in model_inputs]


class NewestRanker(Ranker):
    """A toy ranker that returns every `step`th image, in descending order of id."""

    def rank(self, positive_examples, negative_examples, result_slice):
        ids = self.index.load_chunks(self.database, {"ids"})[0]["ids"][:: -self.request[STEP_OPTION]][result_slice]
        return {"id": ids, "score": ids / 100, "parity": ids % 2}


@pytest.fixture(autouse=True)
def toy_extensions(library, monkeypatch):
    """The channel "greys", the method "newest" and the option "step", registered for one test."""
    module = sys.modules[__name__]
    monkeypatch.setitem(sys.modules, "toys", module)
    model_fields = {"purpose": "greys", "libraries": (), "repository": "toy/greys", "revision": "0", "megabytes": 0}
    channel = ModelChannel(
        "greys",
        16,
        4080,
        display_color="#123456",
        encoder="toys:GrayscaleEncoder",
        signature_tensor="grey",
        **model_fields,
    )
    monkeypatch.setitem(MODEL_CHANNELS, "greys", channel)
    monkeypatch.setitem(
        METHODS, "newest", SearchMethod("newest", "Newest first", "toys:NewestRanker", ("step",), columns=("parity",))
    )
    monkeypatch.setitem(OPTIONS, "step", STEP_OPTION)
    (library / "model").mkdir()
    (library / "model/model.safetensors").write_bytes((11).to_bytes(8, "little") + b'{"grey": 1}')
    monkeypatch.setenv("SQLCBIR_MODEL", "model")
    # A command's options are built at import, so this test gets its own command modules. Both references to each
    # module are restored: the entry in `sys.modules`, and the attribute of its package.
    original_modules = unload_command_modules()
    yield
    unload_command_modules()
    for name, command_module in original_modules.items():
        sys.modules[f"{commands.__name__}.{name}"] = vars(commands)[name] = command_module


def unload_command_modules():
    """Remove the imported command modules from `sys.modules` and from their package, and return them by name."""
    names = [name for name in COMMAND_SUMMARIES if sys.modules.pop(f"{commands.__name__}.{name}", None)]
    return {name: vars(commands).pop(name) for name in names}


def get_page(path):
    return asyncio.run(Datasette(["photos.db"]).client.get(f"/-/cbir/photos/{path}"))


def search_all_interfaces(run_cli, **options):
    """Assert that Python, SQL, the command line and Datasette give equal matches for `options`, and return them."""
    with closing(apsw.Connection("photos.db")) as connection:
        collection = sqlcbir.Collection(connection)
        matches = json.loads(connection.execute("SELECT cbir_search_json(NULL, 5, ?)", (json.dumps(options),)).get)
        if STEP_OPTION.name not in options:  # In Python, an option also needs its keyword in `Collection.search`.
            assert [match.as_dict() for match in collection.search(k=5, **options)] == matches
    flags = [f"--{name}" + f"={value}" * (value is not True) for name, value in options.items()]
    assert json.loads(run_cli("search", "photos.db", "-k5", "--json", *flags).stdout) == matches
    assert get_page(f"search.json?k=5&{urlencode(options)}").json()["matches"] == matches
    return matches


def test_registered_channel_works_in_all_interfaces(run_cli):
    assert "Given the greys channel: 40." in run_cli("ingest", "photos.db", "photos", "--model", "model").stdout
    assert json.loads(run_cli("info", "photos.db", "--json").stdout)["greys"] == "toy/greys"
    matches = search_all_interfaces(run_cli, id=1, weights="greys=3,color=1", explain=True)
    query, second = (np.array(convert_to_grayscale(decode_image(match["path"]).preview), int) for match in matches[:2])
    expected = {"score": pytest.approx(1 - np.abs(query - second).sum() / 4080), "weight": 0.75}
    assert matches[1]["channels"]["greys"] == expected
    sql = "SELECT cbir_sim(features, cbir_file('photos/amber/0.png', 'greys'), 'greys=3,color=1') AS s FROM cbir_images"
    scores = json.loads(run_cli("sql", "photos.db", f"{sql} ORDER BY s DESC LIMIT 5", "--json").stdout)
    assert [row["s"] for row in scores] == [match["score"] for match in matches]
    page = get_page("search?id=1").text
    assert 'data-channel="greys"' in page
    assert ".cbir-channel-greys { --channel: #123456; }" in page
    assert "--greys" in run_cli("ingest", "--help").stdout
    assert "greys=1" in run_cli("evaluate", "photos.db", "--method", "blend").stdout
    with closing(apsw.Connection("photos.db")) as connection:
        assert sqlcbir.Collection(connection).ingest("photos", model="model").greys_added == 0


def test_registered_method_works_in_all_interfaces(run_cli):
    matches = search_all_interfaces(run_cli, id=1, method="newest")
    assert [(match["id"], match["parity"]) for match in matches] == [(40, 0), (39, 1), (38, 0), (37, 1), (36, 0)]
    sql = """SELECT parity FROM cbir_search(NULL, 2, '{"id": 1, "method": "newest"}')"""
    assert run_cli("sql", "photos.db", sql, "--csv").stdout.split() == ["parity", "0", "1"]
    page = get_page("search?id=1&method=newest")
    assert (page.status_code, "Newest first" in page.text) == (200, True)
    assert "newest" in run_cli("evaluate", "photos.db").stdout
    assert "does not take explain" in run_cli("search", "photos.db", "--id=1", "--method=newest", "--explain").stderr


def test_registered_option_works_in_all_interfaces(run_cli):
    assert [match["id"] for match in search_all_interfaces(run_cli, id=1, method="newest", step=7)] == [
        40,
        33,
        26,
        19,
        12,
    ]
    assert STEP_OPTION.help in run_cli("search", "--help").stdout
    assert "does not take step" in run_cli("search", "photos.db", "--id=1", "--step=7").stderr


@pytest.fixture
def connection(library):
    """A connection to the 40 photos, which were ingested before any toy extractor was registered."""
    with closing(apsw.Connection("photos.db")) as connection:
        yield connection


@pytest.fixture
def register_extractor(monkeypatch):
    """A function that registers `PALETTE_EXTRACTOR` for one test, with the given fields replaced."""
    return lambda **fields: monkeypatch.setitem(EXTRACTORS, "palette", replace(PALETTE_EXTRACTOR, **fields))


def count_bands(connection):
    return dict(connection.execute("SELECT band, count(*) FROM cbir_palette_bands GROUP BY band"))


@pytest.mark.usefixtures("unpooled_decoders")
def test_extractor_is_backfilled_in_worker_and_counted(connection, register_extractor, run_cli):
    register_extractor()
    collection = sqlcbir.Collection(connection)
    assert collection.info()["palette"] == 0
    assert collection.ingest("photos", workers=1).unchanged == 40
    assert json.loads(run_cli("info", "photos.db", "--json").stdout)["palette"] == 40
    assert count_bands(connection) == {"R": 40, "G": 40, "B": 40}
    rows = connection.execute("SELECT * FROM cbir_palette").fetchall()
    assert os.getpid() not in {process_id for _, process_id, _, _ in rows}
    collection.ingest("photos", workers=1)  # A new worker would write another process id.
    assert connection.execute("SELECT * FROM cbir_palette").fetchall() == rows


def test_extractor_writes_rows_for_new_edited_and_added_images(connection, register_extractor):
    register_extractor()
    collection = sqlcbir.Collection(connection)
    for size in (30, 20), (50, 10):
        Image.new("RGB", size).save("new.png")
        collection.ingest("new.png", workers=1)
        assert connection.execute("SELECT image_id, width, height FROM cbir_palette").fetchall() == [(41, *size)]
    collection.add({"array": np.zeros((5, 7, 3), np.uint8)})
    assert connection.execute("SELECT width, height FROM cbir_palette WHERE image_id = 42").get == (7, 5)
    assert count_bands(connection) == {"R": 2, "G": 2, "B": 2}


def test_raised_extractor_version_recomputes_available_images(connection, register_extractor):
    register_extractor()
    collection = sqlcbir.Collection(connection)
    collection.ingest("photos", workers=1)
    register_extractor(version=2, extract="tests.support.toy_extractors:extract_revised_palette")
    collection.ingest("photos/amber/0.png", workers=1)
    assert count_bands(connection) == {"revised": 1, "R": 39, "G": 39, "B": 39}
    collection.ingest("photos", workers=1)
    assert count_bands(connection) == {"revised": 40}
    assert connection.execute("SELECT count(*) FROM cbir_outdated").get == 0


@pytest.mark.parametrize("has_trigger", [True, False])
def test_deleting_images_without_foreign_keys_erases_extractor_rows(connection, register_extractor, has_trigger):
    register_extractor()
    collection = sqlcbir.Collection(connection)
    collection.ingest("photos", workers=1)
    connection.execute("DELETE FROM cbir_directories")  # Without a rescan, the rows stay outdated.
    register_extractor(version=2)
    collection.ingest()
    with closing(sqlite3.connect("photos.db", autocommit=True)) as other_client:
        if not has_trigger:
            other_client.execute("DROP TRIGGER cbir_images_cascade_cbir_palette_bands")
        other_client.execute("DELETE FROM cbir_images WHERE id != 7")
    if not has_trigger:
        collection.ingest()
    for table in *PALETTE_EXTRACTOR.tables, "cbir_outdated":
        assert connection.execute(f"SELECT DISTINCT image_id FROM {table}").fetchall() == [(7,)]


def test_extractor_that_accepts_thumbnail_is_backfilled_without_files(connection, register_extractor):
    register_extractor(accepts_thumbnail=True)
    collection = sqlcbir.Collection(connection)
    Path("photos").rename("offline")
    assert collection.ingest(workers=1).keypoints_added == 0
    assert collection.info()["palette"] == 40


def test_backfill_does_not_decode_for_extractor_of_encoded_bytes(connection, register_extractor):
    register_extractor(extract="tests.support.toy_extractors:extract_byte_count")
    sqlcbir.Collection(connection).ingest("photos", workers=1)
    expected = connection.execute("SELECT id, size, 0, NULL FROM cbir_images ORDER BY id").fetchall()
    assert connection.execute("SELECT * FROM cbir_palette ORDER BY image_id").fetchall() == expected


def test_model_embeds_new_files_without_reading_them_again(library):
    def delete_files(stage, done, total):
        if stage == "Extracting" and done == total:
            for path in Path("photos").rglob("*.png"):
                path.unlink()

    with closing(apsw.Connection("new.db")) as connection:
        report = sqlcbir.Collection(connection).ingest("photos", model="model", workers=1, progress=delete_files)
    assert (report.greys_added, report.greys_from_thumbnails, report.without_greys) == (40, 0, 0)
