import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import apsw
import pytest

from tests.support.ingest_fixtures import PhotoLibrary, patch_stat

# Loaded by every new Python process as sitecustomize. It injects decoder faults for files that end in a marker.
FAULTY_DECODER_SOURCE = """
import faulthandler, os, pathlib, time
import sqlcbir.imaging.decode as module

marker_directory = pathlib.Path(__file__).parent
original_decode = module.decode_image

def decode(source, **options):
    if not isinstance(source, bytes):
        return original_decode(source, **options)
    (marker_directory / f"{os.getpid()}.pid").touch()
    if source.endswith(b"CRASH"):
        faulthandler._sigsegv()
    if source.endswith(b"HANG"):
        (marker_directory / "hanging").touch()
        time.sleep(600)
    if source.endswith(b"ONCE") and not (marker_directory / "crashed").exists():
        (marker_directory / "crashed").touch()
        os._exit(9)
    if source.endswith(b"NOISE"):
        os.write(1, b"warning from a C library")
    return original_decode(source, **options)

module.decode_image = decode
"""


@pytest.fixture(scope="session")
def shared_executor():
    """A one-thread executor that keeps one decoder subprocess alive, so that most tests need not start one."""
    with ThreadPoolExecutor(1) as executor:
        yield executor


@pytest.fixture
def library(tmp_path, shared_executor):
    base_directory = tmp_path / "home"
    (base_directory / "photos").mkdir(parents=True)
    with closing(apsw.Connection(str(base_directory / "photos.db"))) as connection:
        connection.pragma("synchronous", "off")
        photo_library = PhotoLibrary(base_directory, connection)
        photo_library.executor = shared_executor
        yield photo_library


@pytest.fixture(params=["with inodes", "without inodes"])
def has_inodes(request, monkeypatch):
    """Run with real inodes, and with inode 0 for every file, as on some network shares."""
    if request.param == "without inodes":
        patch_stat(monkeypatch, lambda path, stat_result: {"st_ino": 0})
    return request.param == "with inodes"


@pytest.fixture
def faulty_decoder(tmp_path, monkeypatch):
    """The directory in which the faulty decoder writes marker files. Only workers started later use that decoder."""
    marker_directory = tmp_path / "faulty"
    marker_directory.mkdir()
    (marker_directory / "sitecustomize.py").write_text(FAULTY_DECODER_SOURCE)
    monkeypatch.syspath_prepend(marker_directory)
    monkeypatch.setenv("PYTHONPATH", str(marker_directory), prepend=os.pathsep)
    return marker_directory
