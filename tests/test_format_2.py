"""Format 2 is frozen. Release 0.2.0 wrote `data/format-2.db` from `data/images`; never regenerate it.

It has every optional channel, a linked table, a missing file and a failure.
"""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import sqlcbir
from benchmarks.support.augmentations import crop_center
from sqlcbir.descriptors.serialization.sections import read_sections
from sqlcbir.models.loader import ModelLoader
from sqlcbir.models.registry import TEXT_CHANNEL
from sqlcbir.store.database import Database
from sqlcbir.store.linked_tables.setup import is_change_tracked
from sqlcbir.store.linked_tables.source import read_sources
from sqlcbir.store.schema import ensure_collection
from tests.support.frozen_databases import DATA_DIRECTORY, assert_recorded_results, copy_data_directory


@pytest.fixture
def connection(tmp_path, monkeypatch, connect):
    copy_data_directory(tmp_path, monkeypatch)
    return connect("format-2.db")


def test_search_and_lookup_match_recorded_results_before_and_after_migration(connection):
    assert_recorded_results(connection, 12)
    assert Path("format-2.db").read_bytes() == (DATA_DIRECTORY / "format-2.db").read_bytes()
    ensure_collection(Database(connection))
    assert_recorded_results(connection, 12)


def test_new_keypoints_match_stored_keypoints(connection):
    with Image.open("images/jade.jpg") as jade:
        matches = sqlcbir.Collection(connection).lookup(crop_center(jade, 0.5))
    assert ("images/jade.jpg", "edit") in [(match.path, match.kind) for match in matches]


def test_new_text_channel_matches_stored_channel(connection):
    pytest.importorskip("sentencepiece", reason="needs the text extra")
    ModelLoader().load(TEXT_CHANNEL, download=True)
    path, stored_features = connection.execute("SELECT path, features FROM cbir_images").fetchone()
    stored_vector, new_vector = (
        np.frombuffer(read_sections(features)["text"], np.uint8)
        for features in (stored_features, sqlcbir.features(path, text=True))
    )
    assert np.count_nonzero(stored_vector != new_vector) <= 8


def test_database_accepts_writes(connection):
    collection = sqlcbir.Collection(connection)
    for channel in "subject", "text":
        collection.drop_vectors(channel)
    Path("images/sunset.jpg").rename("images/renamed.jpg")
    connection.execute("DELETE FROM objects WHERE code = 'R-1'")
    assert collection.ingest("images", prune=True).moved == 1
    assert [match.title for match in collection.search("images/renamed.jpg", table="objects")] == ["Jade"]
    assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_link_triggers_stay_valid_after_migration(connection):
    database, collection = Database(connection), sqlcbir.Collection(connection)
    (source,) = read_sources(database)
    assert is_change_tracked(database, source)
    links = connection.execute(f"SELECT * FROM {source.link}").fetchall()
    for channel in "subject", "text":
        collection.drop_vectors(channel)
    report = collection.ingest(table="objects")
    assert (collection.info()["format"], report.unchanged, report.added, report.changed) == (3, len(links), 0, 0)
    assert is_change_tracked(database, source)
    assert [link[:3] for link in connection.execute(f"SELECT * FROM {source.link}")] == [link[:3] for link in links]
