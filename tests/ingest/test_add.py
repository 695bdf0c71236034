import sqlite3
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

import sqlcbir
from sqlcbir.errors import FeaturesError, ImageError, OptionError
from tests.support.ingest_fixtures import encode_block_image, make_block_image, write_file


def test_all_input_types_store_identical_features(library):
    png = encode_block_image(1, "PNG")
    features = sqlcbir.features(png)
    inputs = [
        png,
        bytearray(png),
        write_file(library.base_directory / "a.png", png),
        make_block_image(1),
        np.asarray(make_block_image(1)),
        features,
    ]
    assert library.collection.add((f"form {index}", image) for index, image in enumerate(inputs)) == [1, 2, 3, 4, 5, 6]
    assert library.query("SELECT DISTINCT features, mtime_ns, vq_code FROM cbir_images") == [(features, None, 0)]
    assert library.query("SELECT width FROM cbir_images ORDER BY id") == [(48,)] * 5 + [(None,)]
    assert library.query("SELECT count(*) FROM cbir_thumbnails") == [(5,)]
    assert library.query("SELECT count(DISTINCT image_id) FROM cbir_clusters") == [(6,)]


def test_existing_name_keeps_id_and_replaces_image(library):
    white_features = sqlcbir.features(np.full((8, 8, 3), 255, np.uint8))
    assert library.collection.add([("a", make_block_image(1)), ("b", make_block_image(2))]) == [1, 2]
    assert library.collection.add([("a", make_block_image(3)), ("c", make_block_image(4)), ("a", white_features)]) == [
        1,
        3,
        1,
    ]
    assert library.query("SELECT features FROM cbir_images WHERE id = 1") == [(white_features,)]
    assert library.query("SELECT hex FROM cbir_clusters WHERE image_id = 1") == [("#ffffff",)]
    assert library.query("SELECT image_id FROM cbir_thumbnails") == [(2,), (3,)]


def test_add_streams_from_cursor_on_same_connection(tmp_path):
    with closing(sqlite3.connect(tmp_path / "shop.db")) as connection:
        connection.row_factory = sqlite3.Row
        connection.execute("CREATE TABLE shop (sku, features)")
        features = sqlcbir.features(make_block_image(1))
        with connection:
            connection.executemany(
                "INSERT INTO shop VALUES (?, ?)", [(f"sku {index}", features) for index in range(1200)]
            )
        assert sqlcbir.Collection(connection).add(connection.execute("SELECT * FROM shop")) == list(range(1, 1201))
        assert not connection.in_transaction


@pytest.mark.parametrize(
    ("item", "error_type", "message"),
    [
        (("bad", b"not a picture"), ImageError, "^bad: "),
        (("bad", b"CBIR damaged"), FeaturesError, "^bad: "),
        ((7.5, encode_block_image(1)), OptionError, "name"),
        (("", encode_block_image(1)), OptionError, "name"),
        (("caf\udce9", encode_block_image(1)), OptionError, "name"),
        ("ab", OptionError, "pairs"),
    ],
)
def test_invalid_item_error_names_the_item(library, item, error_type, message):
    with pytest.raises(error_type, match=message):
        library.collection.add([("good", make_block_image(1)), item])
    assert library.get_ids() == {"good": 1}


def test_valid_items_are_stored_and_all_failures_reported(library):
    items = {f"n{index}": b"junk" if index in (0, 7, 19) else encode_block_image(index) for index in range(20)}
    with pytest.raises(ImageError, match=r"(?s)^n0: .*\nn7: .*\nn19: .*Not stored: 3. Stored: 17") as error_info:
        library.collection.add(items)
    assert (list(error_info.value.failures), error_info.value.ids) == (["n0", "n7", "n19"], library.get_ids())
    assert len(library.collection.search(id=1, k=50, method="centroid")) == 17


def test_concurrent_adds_on_shared_connection_store_all_rows(tmp_path):
    features = [sqlcbir.features(make_block_image(index)) for index in range(8)]
    with closing(sqlite3.connect(tmp_path / "shared.db", check_same_thread=False)) as connection:
        connection.execute("PRAGMA synchronous = OFF")

        def add_image(index):
            (image_id,) = sqlcbir.Collection(connection, register=False).add([(str(index), features[index % 8])])
            assert collection.search(id=image_id, where=f"id = {image_id}")[0].path == str(index)
            return image_id, str(index)

        collection = sqlcbir.Collection(connection)
        with ThreadPoolExecutor(8) as executor:
            added = sorted(executor.map(add_image, range(200)))
        assert connection.execute("SELECT id, path FROM cbir_images ORDER BY id").fetchall() == added


def test_integer_names_join_to_user_table(library):
    assert library.collection.add({70: make_block_image(1), np.int64(80): make_block_image(2)}) == [1, 2]
    library.query("CREATE TABLE shop (key INTEGER PRIMARY KEY)")
    library.query("INSERT INTO shop VALUES (80)")
    assert library.query("SELECT id, path, key FROM cbir_images JOIN shop ON key = path") == [(2, "80", 80)]


def test_search_accepts_any_iterable_of_examples(library):
    ids = dict(zip("ab", library.collection.add({"a": make_block_image(1), "b": make_block_image(2)}), strict=True))
    expected = library.collection.search(id=[1, 2])
    assert (
        library.collection.search(id=ids.values())
        == library.collection.search(deque(map(make_block_image, (1, 2))))
        == expected
    )
