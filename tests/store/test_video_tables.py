"""The triggers of `cbir_videos` and `cbir_frames`, as a client without sqlcbir sees them."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest

import sqlcbir


@pytest.fixture(params=["foreign_keys = 0", "foreign_keys = 1", "recursive_triggers = 1"])
def client(request):
    """A connection with the frames 1 and 2 of the video 1, whose still is the image 3."""
    with closing(sqlite3.connect(":memory:", autocommit=True)) as connection:
        connection.execute(f"PRAGMA {request.param}")
        collection = sqlcbir.Collection(connection)
        for name in "a.mp4#t=0", "a.mp4#t=3600.125", "b.mp4#t=0":
            collection.add({name: np.full((8, 8, 3), 90, np.uint8)})
        connection.execute("INSERT INTO cbir_videos (id, path, still_image_id) VALUES (1, 'a.mp4', 3)")
        connection.execute("INSERT INTO cbir_frames VALUES (1, 1, 0), (2, 1, 3600.125)")
        yield connection


def count_rows(client):
    tables = "videos", "frames", "images", "centroids", "thumbnails"
    return [client.execute(f"SELECT count(*) FROM cbir_{table}").fetchone()[0] for table in tables]


@pytest.mark.parametrize("rows", ["cbir_videos", "cbir_frames", "cbir_images WHERE id < 3"])
def test_video_and_frames_are_deleted_together(client, rows):
    client.execute(f"DELETE FROM {rows}")
    assert count_rows(client) == [0, 0, 1, 1, 1]


def test_deleting_one_frame_marks_video_incomplete(client):
    client.execute("DELETE FROM cbir_images WHERE id IN (1, 3)")
    assert client.execute("SELECT is_complete, still_image_id FROM cbir_videos").fetchall() == [(0, None)]
    assert count_rows(client) == [1, 1, 1, 1, 1]


def test_frames_follow_path_and_status_without_taking_another_name(client):
    client.execute("UPDATE cbir_videos SET path = 'b.mp4', file_status = 'offline'")
    assert client.execute("SELECT path, file_status FROM cbir_images ORDER BY id").fetchall() == [
        ("b.mp4#t=0&id=1", "offline"),
        ("b.mp4#t=3600.125", "offline"),
        ("b.mp4#t=0", None),
    ]


@pytest.mark.parametrize("rows", ["cbir_images WHERE id = 1", "cbir_frames WHERE image_id = 1"])
def test_next_frame_inherits_the_trash_entry_and_the_choice(client, rows):
    for image_id, keeper_id in (1, 9), (3, 1):
        client.execute("INSERT INTO cbir_trash VALUES (?, '', '', '', ?, '', NULL, '', '')", (image_id, keeper_id))
    client.execute("INSERT INTO cbir_choices VALUES (1, 'keep')")
    client.execute(f"DELETE FROM {rows}")
    assert client.execute("SELECT image_id, keeper_id FROM cbir_trash ORDER BY 1").fetchall() == [(2, 9), (3, 2)]
    assert client.execute("SELECT * FROM cbir_choices").fetchall() == [(2, "keep")]
    client.execute("DELETE FROM cbir_videos")
    assert client.execute("SELECT image_id FROM cbir_trash UNION SELECT image_id FROM cbir_choices").fetchall() == [
        (3,)
    ]
