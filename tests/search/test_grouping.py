"""The option `group_by`, and the default grouping by video."""

import asyncio
import json
from contextlib import closing
from urllib.parse import urlencode

import apsw
import numpy as np
import pytest
from datasette.app import Datasette
from hypothesis import given
from hypothesis import strategies as st

import sqlcbir
from sqlcbir.descriptors.serialization import blob
from sqlcbir.errors import OptionError
from tests.support.metadata_library import convert_to_video, write_metadata, write_video_file
from tests.support.synthetic_images import make_shapes_image

IMAGE_COUNT = 1300  # More than the candidates of `related`.
GROUPINGS = [
    *("id", "NULL", "1", "id % 3", "id / 4000", "id % 150", "vq_code", "rating", "nullif(id % 5, 0)"),
    *("iif(id % 400, id % 2, id)", "iif(id % 2, id % 7, id % 7 + 0.0)", "make COLLATE NOCASE", "random() * 0 + id % 4"),
]
QUERIES = [
    *({}, {"any_orientation": True}, {"unlike_id": 14}, {"color": "teal"}, {"weights": "own=1,color=1"}),
    *({"method": "related"}, {"method": "clusters"}, {"method": "centroid"}),
]
WINDOW_SQL = """
    SELECT id FROM (
        SELECT id, rank, ({0}) AS value, row_number() OVER (PARTITION BY ({0}) ORDER BY rank) AS rank_in_group
        FROM (SELECT key AS rank, value AS id FROM json_each(?)) JOIN cbir_images USING (id)
        LEFT JOIN cbir_metadata ON image_id = id
    ) WHERE rank_in_group = 1 OR value IS NULL ORDER BY rank LIMIT ? OFFSET ?
"""


@pytest.fixture(scope="module")
def large_connection():
    """Perturbed and exact copies of 20 images, whose ids are multiples of 14, so that they span five chunks."""
    generator = np.random.default_rng(0)
    originals = [sqlcbir.features(make_shapes_image(seed)) for seed in range(20)]

    def make_features(index):
        channels = np.frombuffer(originals[index % 20][blob.CHANNELS_SLICE], np.uint8)
        perturbed = (channels + generator.integers(-9, 10, len(channels)) * (index % 3)).clip(0, 255)
        return blob.replace_channels(originals[index % 20], perturbed.astype(np.uint8).tobytes())

    with closing(apsw.Connection("")) as connection:
        collection = sqlcbir.Collection(connection)
        collection.add({"0": originals[0]})
        connection.execute("DELETE FROM cbir_images")
        ids = [14 * (index + 1) for index in range(IMAGE_COUNT)]
        connection.executemany(
            "INSERT INTO cbir_images (id, path, features) VALUES (?1, ?1, ?2)",
            [(image_id, make_features(index)) for index, image_id in enumerate(ids)],
        )
        collection.train(size=8)
        collection.set_vectors("own", ids, generator.normal(size=(IMAGE_COUNT, 4)))
        write_metadata(connection, {key: {"rating": key % 5, "make": "aAb"[key % 3]} for key in ids[::2]})
        yield connection


@given(
    group_by=st.sampled_from(GROUPINGS),
    query=st.sampled_from(QUERIES),
    query_index=st.integers(1, IMAGE_COUNT),
    where=st.sampled_from([None, None, "id % 4", "rating = 2", "id < 100"]),
    min_score=st.sampled_from([None, None, 0.6]),
    k=st.sampled_from([1, 2, 5, 14, 200, 2000]),
    offset=st.sampled_from([0, 0, 1, 7]),
)
def test_grouped_search_equals_window_function(
    large_connection, group_by, query, query_index, where, min_score, k, offset
):
    collection = sqlcbir.Collection(large_connection, register=False)
    options = {"id": 14 * query_index, "where": where, "min_score": min_score, **query}
    ranking = {match.id: match for match in collection.search(k=IMAGE_COUNT, **options)}
    rows = large_connection.execute(WINDOW_SQL.format(group_by), (json.dumps(list(ranking)), k, offset)).fetchall()
    for _ in range(2):  # The second search may use the cached groups.
        assert collection.search(k=k, offset=offset, group_by=group_by, **options) == [ranking[key] for (key,) in rows]


@pytest.mark.parametrize("group_by", ["max(id)", "width, height", "nothing", "1); SELECT (1", "?", 3])
def test_invalid_grouping_is_rejected(large_connection, group_by):
    with pytest.raises(OptionError, match="group"):
        sqlcbir.Collection(large_connection).search(id=14, group_by=group_by)


def test_cached_groups_follow_a_change_of_a_linked_table(library, connect):
    collection = sqlcbir.Collection(connection := connect("photos.db"))
    connection.execute("CREATE TABLE shots (id INTEGER PRIMARY KEY, product_id, photo)")
    connection.execute("INSERT INTO shots SELECT image_id, image_id % 2, jpeg FROM cbir_thumbnails WHERE image_id < 13")
    collection.ingest(table="shots", column="photo", workers=1)
    options = {"key": 1, "table": "shots", "k": 2, "offset": 1, "group_by": "product_id * :n", "params": {"n": 2}}
    assert [match.key % 2 for match in collection.search(**options)] == [0]
    connection.execute("UPDATE shots SET product_id = iif(id = 5, 7, 1)")
    assert [match.key for match in collection.search(**options)] == [5]


@pytest.mark.parametrize(
    ("group_by", "group_count"),
    [("sku", 2), ("sku COLLATE BINARY", 3), ("sku COLLATE RTRIM", 2), ("(sku || height) COLLATE NOCASE", 2)],
)
def test_grouping_by_a_linked_table_keeps_the_collation(library, connect, group_by, group_count):
    collection = sqlcbir.Collection(connection := connect("photos.db"))
    connection.execute("CREATE TABLE shots (id INTEGER PRIMARY KEY, sku TEXT COLLATE NOCASE, photo)")
    for key, sku in enumerate(["a", "A", "a "], 1):
        connection.execute(
            "INSERT INTO shots SELECT ?, ?, jpeg FROM cbir_thumbnails WHERE image_id = ?", (key, sku, key)
        )
    collection.ingest(table="shots", column="photo", workers=1)
    assert len(collection.search(key=1, table="shots", group_by=group_by)) == group_count


@pytest.fixture
def video_library(library):
    """`library`, in which images 1 to 10 are frames of a.mp4, and 12 and 13 of the video of the Live Photo 11."""
    with closing(apsw.Connection("photos.db")) as connection:
        convert_to_video(connection, "a.mp4", range(1, 11))
        convert_to_video(connection, "live.mov", [12, 13], still_image_id=11)
    write_video_file(library / "a.mp4")
    return library


@pytest.mark.parametrize("k", [2, 99])
def test_frames_of_a_video_are_one_result_by_default(video_library, connect, k):
    collection = sqlcbir.Collection(connect("photos.db"))
    all_frames = collection.search(id=3, k=99, group_by="id")
    assert len(all_frames) == 40
    assert (all_frames[0].path, all_frames[0].video, all_frames[0].seconds) == ("a.mp4#t=5", "a.mp4", 5)
    best_by_group = {}
    for match in all_frames:
        best_by_group.setdefault(11 if match.video == "live.mov" else match.video or match.id, match)
    assert len(best_by_group) == 29
    assert collection.search(id=3, k=k) == list(best_by_group.values())[:k]


def test_frame_has_video_and_seconds_in_sql_and_command_line(video_library, run_cli, monkeypatch):
    sql = """SELECT video, seconds FROM cbir_search(NULL, 1, '{"id": 2}')"""
    assert json.loads(run_cli("sql", "photos.db", sql, "--json").stdout) == [{"video": "a.mp4", "seconds": 2.5}]
    monkeypatch.chdir("photos")
    arguments = "search", "../photos.db", "--id", 2, "--group-by", "id", "--where", "id < 11"
    assert json.loads(run_cli(*arguments, "--json").stdout)[0]["video"] == str(video_library / "a.mp4")
    assert run_cli(*arguments, "--paths").stdout == f"{video_library / 'a.mp4'}\n"


def fetch_page(datasette, path, **url_args):
    return asyncio.run(datasette.client.get(f"{path}?{urlencode(url_args)}"))


def test_grouping_in_a_url_needs_the_execute_sql_permission(video_library):
    datasette, path = Datasette(["photos.db"], settings={"default_allow_sql": False}), "/-/cbir/photos/search.json"
    assert fetch_page(datasette, path, id=1, group_by="id").status_code == 403
    assert len(fetch_page(datasette, path, id=1, k=99).json()["matches"]) == 29


def test_grouping_in_a_url_has_the_rules_and_time_limit_of_custom_sql(library):
    datasette, path = Datasette(["photos.db"], settings={"sql_time_limit_ms": 200}), "/-/cbir/photos/search.json"
    endless = "(WITH RECURSIVE n(i) AS (VALUES (1) UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n)"
    assert "sql_time_limit_ms" in fetch_page(datasette, path, id=1, group_by=endless).json()["error"]
    assert "not allow" in fetch_page(datasette, path, id=1, group_by="(SELECT 1 FROM pragma_module_list)").text


def test_grouping_in_a_canned_query_needs_the_execute_sql_permission():
    from datasette_sqlcbir.hooks.sql_functions import _check_options

    _check_options({"group_by": "width"}, may_filter=True)
    with pytest.raises(OptionError, match="execute-sql"):
        _check_options({"group_by": "width"}, may_filter=False)
