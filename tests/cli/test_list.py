"""The `list` command and `Collection.list_images`."""

import csv
import io
import json
from contextlib import closing

import apsw
import pytest
from PIL import Image

import sqlcbir
from sqlcbir.errors import OptionError
from tests.support.metadata_library import convert_to_video, write_metadata, write_video_file


@pytest.fixture
def connection(library):
    with closing(apsw.Connection("photos.db")) as connection:
        rows_by_id = {
            3: {"rating": 2, "title": "=1+1", "latitude": -33.86, "longitude": -70.6},
            12: {"rating": 5, "title": "Grandma"},
            31: {"rating": 2},
        }
        write_metadata(connection, rows_by_id)
        connection.execute("INSERT INTO cbir_keywords (image_id, kind, keyword) VALUES (3, 'person', 'Grandma')")
        yield connection


def list_ids(connection, **options):
    return [image.id for image in sqlcbir.Collection(connection).list_images(**options)]


@pytest.mark.parametrize(
    ("options", "expected_ids"),
    [
        ({"sort": "rating"}, [3, 31, 12, 1]),
        ({"sort": "rating", "descending": True}, [12, 3, 31, 1]),
        ({"sort": "rating desc"}, [12, 3, 31, 1]),
        ({"sort": "-path"}, [40, 39, 38, 37]),
        ({"sort": "abs(id - :n)", "where": "id != :n", "params": {"n": 9}}, [8, 10, 7, 11]),
        ({"match": "grandma"}, [3, 12]),
        ({"match": "grandma", "near": "-34,-70.6,50"}, [3]),
        ({"where": "rating = ?", "params": [2]}, [3, 31]),
    ],
)
def test_filters_sort_and_limit(connection, options, expected_ids):
    assert list_ids(connection, limit=4, **options) == expected_ids


@pytest.mark.parametrize("options", [{"sort": "nothing"}, {"sort": ""}, {"limit": -1}, {"where": "id >"}])
def test_invalid_option_fails_before_iteration(connection, options):
    with pytest.raises(OptionError):
        sqlcbir.Collection(connection).list_images(**options)


def test_trashed_images_are_omitted_and_a_video_is_listed_once(connection, run_cli, library):
    connection.execute("UPDATE cbir_images SET file_status = 'trashed' WHERE id = 1")
    convert_to_video(connection, "clip.mp4", [4, 5, 6])
    write_video_file(library / "clip.mp4")
    images = list(sqlcbir.Collection(connection).list_images(limit=3))
    assert [(image.id, image.duration) for image in images] == [(4, 60), (2, None), (3, None)]
    assert (images[0].path, images[0].size) == ("clip.mp4", 1234)
    paths = run_cli("list", "photos.db", "--paths").stdout.splitlines()
    assert (len(paths), paths[0]) == (37, "clip.mp4")


def test_video_sorts_by_its_own_size_and_duration(connection):
    connection.execute("UPDATE cbir_images SET size = id * 1000")
    convert_to_video(connection, "clip.mp4", [4, 5, 6])
    assert list_ids(connection, sort="size", limit=3) == [1, 4, 2]
    assert list_ids(connection, sort="ifnull(duration, rating) DESC", limit=2) == [4, 12]


def test_video_is_filtered_by_its_own_size_and_duration(connection):
    convert_to_video(connection, "clip.mp4", [4, 5, 6])
    assert list_ids(connection, where="size = 1234") == [4]
    assert list_ids(connection, where="duration > 30 AND coalesce(rating, 0) >= 0") == [4]
    matches = sqlcbir.Collection(connection).search(id=1, where="cbir_images.size = 1234", group_by="id")
    assert {match.id for match in matches} == {4, 5, 6}


def test_json_and_csv_have_the_metadata_and_keep_text_and_numbers(connection, run_cli):
    (row,) = json.loads(run_cli("list", "photos.db", "--near", "-33.86,-70.6,1", "--json").stdout)
    assert (row["path"], row["title"], row["people"], row["make"]) == ("photos/amber/2.png", "=1+1", ["Grandma"], None)
    (csv_row,) = csv.DictReader(io.StringIO(run_cli("list", "photos.db", "--where", "id = 3", "--csv").stdout))
    assert list(csv_row) == list(row)
    assert (csv_row["title"], csv_row["longitude"], csv_row["keywords"]) == ("'=1+1", "-70.6", "")
    assert json.loads(run_cli("list", "photos.db", "--where", "0", "--json").stdout) == []


def test_table_shows_the_sort_column_and_a_sheet_is_drawn(connection, run_cli):
    lines = run_cli("list", "photos.db", "--sort", "longitude", "--limit", 2, "--sheet", "out.png").stdout.splitlines()
    assert lines[0].split() == ["id", "path", "width", "height", "rating", "title", "longitude"]
    assert len(lines) == 3
    with Image.open("out.png") as sheet:
        assert sheet.width > 300


def test_linked_table_is_filtered_and_sorted_by_its_own_columns(connection):
    connection.execute("CREATE TABLE items (id INTEGER PRIMARY KEY, name, rating, photo)")
    connection.execute("INSERT INTO items SELECT image_id, 'Vase', -image_id, jpeg FROM cbir_thumbnails LIMIT 4")
    collection = sqlcbir.Collection(connection)
    collection.ingest(table="items", column="photo", title="name", workers=1)
    connection.execute("DELETE FROM items WHERE id = 3")
    images = collection.list_images(table="items", where="rating < -1", sort="rating")
    assert [(image.key, image.as_dict()["title"]) for image in images] == [(4, "Vase"), (2, "Vase")]
