"""Hypothesis profiles and fixtures for the entire test suite."""

import gc
import os
import shutil
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import apsw
import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

import sqlcbir
from sqlcbir.cli.main import main
from tests.support.synthetic_images import make_shapes_image

pytest_plugins = ["tests.support.decoder_pool", "tests.support.extraction_cache", "tests.support.model_fixtures"]

# The first call may compile a kernel, so the deadline and the `too_slow` health check are disabled.
settings.register_profile("quick", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.register_profile("fuzz", settings.get_profile("quick"), derandomize=False, max_examples=20_000)
settings.load_profile("quick")

# A shell's background job ignores SIGINT. Restore the handler, or the subprocesses under test would ignore it too.
signal.signal(signal.SIGINT, signal.default_int_handler)

# At the default threshold, the garbage collector keeps scanning the objects of numba and of the collected tests.
gc.set_threshold(50_000)


@pytest.fixture(scope="session")
def dataset_directory():
    """The directory of real photos: wang/, caltech/, cars/, camera/ and formats/."""
    directory = os.environ.get("SQLCBIR_DATA")
    if not directory:
        pytest.skip("set SQLCBIR_DATA to the directory of real photos")
    return Path(directory).resolve()


@pytest.fixture(params=["apsw", "sqlite3"])
def connect(request):
    """A function that opens a database in autocommit mode. It is parametrized over both drivers."""
    connections = []

    def connect(path=":memory:"):
        if request.param == "apsw":
            connections.append(apsw.Connection(str(path)))
        else:
            connections.append(sqlite3.connect(path, isolation_level=None))
        return connections[-1]

    yield connect
    for connection in connections:
        connection.close()


@pytest.fixture(scope="session")
def _library_template(tmp_path_factory):
    """The directory that `library` copies: four palettes of ten images each, ingested once per session."""
    directory = tmp_path_factory.mktemp("library")
    for palette_index, name in enumerate(["amber", "birch", "coral", "dune"]):
        (directory / "photos" / name).mkdir(parents=True)
        for number in range(10):
            image = make_shapes_image(100 * palette_index + number, (160 + 8 * number, 120), palette=palette_index)
            image.save(directory / "photos" / name / f"{number}.png")
    with closing(apsw.Connection(str(directory / "photos.db"))) as connection:
        sqlcbir.Collection(connection).ingest(directory / "photos")
    return directory


@pytest.fixture
def library(_library_template, tmp_path, monkeypatch):
    """The working directory, with photos.db and its 40 images: photos/amber/0.png (id 1) to photos/dune/9.png."""
    shutil.copytree(_library_template, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def run_cli():
    """A function that runs the command line in this process and returns click's `Result`."""
    return lambda *arguments: CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
