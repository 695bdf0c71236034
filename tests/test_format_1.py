"""Format 1 is frozen. Release 0.1.0 wrote `data/format-1.db` from `data/images`; never regenerate it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import sqlcbir
from benchmarks.support.augmentations import crop_center
from sqlcbir.descriptors.serialization import blob
from sqlcbir.errors import DatabaseError
from sqlcbir.store.database import Database
from sqlcbir.store.schema import ensure_collection, fetch_compatible_rows
from tests.support.frozen_databases import DATA_DIRECTORY, copy_data_directory, read_schema
from tests.support.model_fixtures import load_model


@pytest.fixture
def connection(tmp_path, monkeypatch, connect):
    copy_data_directory(tmp_path, monkeypatch)
    connection = connect("format-1.db")
    sqlcbir.register(connection)
    return connection


def read_stored_features(connection):
    rows = connection.execute("SELECT path, features FROM cbir_images").fetchall()
    assert len(rows) == 10
    return rows


def test_searches_match_recorded_results(connection):
    collection = sqlcbir.Collection(connection)
    recorded = connection.execute("SELECT options, matches FROM searches").fetchall()
    assert len(recorded) == 7
    for options, matches in recorded:
        actual = [(match.id, match.score) for match in collection.search(**json.loads(options))]
        assert actual == [(match["id"], pytest.approx(match["score"], abs=1e-4)) for match in json.loads(matches)]
    (group,) = collection.duplicates()
    assert {Path(copy.path).stem for copy in group} == {"sunset", "sunset-mirrored", "sunset-turned"}


def test_new_features_match_stored_features(connection):
    """The tolerances allow for rounding on other processors, and for no change of method."""
    for path, stored_features in read_stored_features(connection):
        new_features = sqlcbir.features(path)
        channels = blob.stack_parts([stored_features, new_features], blob.CHANNELS_SLICE).astype(int)
        assert np.abs(channels[0] - channels[1]).max() <= 1
        assert np.count_nonzero(channels[0] != channels[1]) <= 8
        assert blob.read_clusters(new_features) == pytest.approx(blob.read_clusters(stored_features), abs=0.05)
        assert blob.read_centroid_distances(new_features) == pytest.approx(
            blob.read_centroid_distances(stored_features), abs=1e-4
        )
        assert blob.read_histogram(new_features) == blob.read_histogram(stored_features)
        assert new_features[blob.PALETTE_SLICE] == stored_features[blob.PALETTE_SLICE]
        fingerprints = blob.stack_parts([stored_features, new_features], blob.FINGERPRINT_SLICE)
        assert np.count_nonzero(fingerprints[0] != fingerprints[1]) <= 2


def test_new_subject_channel_matches_stored_channel(connection):
    pytest.importorskip("transformers", reason="needs the subject extra")

    load_model(download=True)
    path, stored_features = read_stored_features(connection)[0]
    new_features = sqlcbir.features(path, subject=True)
    assert (
        connection.execute("SELECT cbir_sim(?, ?, 'subject=1')", (stored_features, new_features)).fetchone()[0] > 0.995
    )


def test_read_only_lookup_finds_full_frame_copies_and_reports_unchecked_count(connection, caplog):
    collection = sqlcbir.Collection(connection)
    connection.execute("PRAGMA query_only = ON")
    with Image.open("images/jade.jpg") as jade:
        assert [(match.path, match.kind) for match in collection.lookup(jade.reduce(2))] == [
            ("images/jade.jpg", "copy")
        ]
        assert not caplog.text
        result = collection.lookup(crop_center(jade, 0.6))
    assert (result, result.unchecked) == ([], 10)
    assert "sqlcbir ingest DB" in caplog.text
    assert collection.info()["format"] == 1
    assert Path("format-1.db").read_bytes() == (DATA_DIRECTORY / "format-1.db").read_bytes()


def test_first_write_migrates_and_backfills_keypoints_without_files(connection):
    collection, before = sqlcbir.Collection(connection), connection.execute("SELECT * FROM cbir_images").fetchall()
    with Image.open("images/jade.jpg") as jade:
        crop = crop_center(jade, 0.6)
    assert collection.lookup(crop) == []
    shutil.rmtree("images")

    assert collection.ingest().keypoints_added == 10

    assert [(match.path, match.kind) for match in collection.lookup(crop)] == [("images/jade.jpg", "edit")]
    assert [row[: len(before[0])] for row in connection.execute("SELECT * FROM cbir_images")] == before
    assert collection.info()["format"] == 3
    test_searches_match_recorded_results(connection)


@pytest.mark.parametrize(
    ("sql", "expected_rows"),
    [
        ("SELECT DISTINCT file_status FROM cbir_images", [(None,)]),
        ("SELECT id FROM cbir_images WHERE file_status IS NOT NULL", []),
        ("SELECT image_id FROM cbir_trash", []),
        ("SELECT image_id FROM cbir_keypoints", []),
    ],
)
def test_compatible_read_gives_the_same_rows_before_and_after_migration(connection, sql, expected_rows):
    database = Database(connection)
    assert fetch_compatible_rows(database, sql) == expected_rows
    ensure_collection(database)
    assert fetch_compatible_rows(database, sql) == database.fetch_rows(sql) == expected_rows


def test_failed_migration_is_rolled_back(connection):
    connection.execute("CREATE TRIGGER reject_insert BEFORE INSERT ON cbir_meta BEGIN SELECT RAISE(ABORT, 'no'); END")
    before = read_schema(connection)
    with pytest.raises(DatabaseError):
        sqlcbir.Collection(connection).ingest()
    assert (read_schema(connection), sqlcbir.Collection(connection).info()["format"]) == (before, 1)


def test_database_accepts_writes(connection):
    collection = sqlcbir.Collection(connection)
    Path("images/sunset.jpg").rename("images/renamed.jpg")
    Path("images/sunset-turned.jpg").unlink()
    report = collection.ingest("images", prune=True)
    assert (report.unchanged, report.moved, report.offline, report.added) == (8, 1, 1, 0)
    assert (
        collection.ingest("images", prune=True, force=True).pruned == 1
    )  # These files are copies of the ingested ones.
    assert collection.train(size=2)["size"] == 2
    assert collection.search("images/renamed.jpg")[0].path == "images/renamed.jpg"
    assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_files_moved_before_migration_are_detected(connection):
    shutil.copytree("images", "new", copy_function=shutil.copy)
    for file in Path("images").iterdir():
        file.unlink()
    assert sqlcbir.Collection(connection).ingest("new").moved == 10
