import pickle
import subprocess
import sys
from contextlib import closing

import pytest
import sqlalchemy
import sqlite_utils
from PIL import Image

import sqlcbir
from tests.support.synthetic_images import encode_to_bytes, make_shapes_image


@pytest.fixture
def shop_database(tmp_path):
    with closing(sqlite_utils.Database(tmp_path / "shop.db")) as database:
        rows = [
            {"id": key, "name": f"<b>椅子 {key}", "photo": encode_to_bytes(make_shapes_image(key))}
            for key in range(1, 5)
        ]
        database["products"].insert_all(rows, pk="id")
        sqlcbir.Collection(database).ingest(table="products", column="photo", title="name", workers=1)
        yield database


def test_sqlite_utils_transform_preserves_links(shop_database):
    collection = sqlcbir.Collection(shop_database)
    before = collection.search(key=2)
    shop_database["products"].transform(column_order=("name", "id"))
    assert collection.search(key=2) == before
    assert collection.ingest(workers=1).unchanged == 4
    shop_database["products"].delete(3)
    assert sorted(match.key for match in collection.search(key=2)) == [1, 2, 4]


def test_sqlite_utils_query_registers_sql_functions(shop_database, tmp_path):
    sql = "SELECT round(cbir_sim(features, cbir_features(photo)), 3) AS score FROM cbir_images, products LIMIT 1"
    command = [sys.executable, "-m", "sqlite_utils", "query", tmp_path / "shop.db", sql, "--raw"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip() == "1.0"


def test_sqlalchemy_connections_are_accepted(shop_database, tmp_path):
    engine = sqlalchemy.create_engine(f"sqlite:///{tmp_path}/shop.db")
    with engine.connect() as connection, closing(engine.raw_connection()) as raw_connection:
        assert (
            sqlcbir.Collection(connection).search(key=2)[0].key
            == sqlcbir.Collection(raw_connection).search(key=2)[0].key
            == 2
        )
        assert connection.exec_driver_sql("SELECT cbir_sim(features, features) FROM cbir_images").scalar() == 1
    engine.dispose()


def test_matches_render_as_html_pickle_and_save_as_sheet(shop_database, tmp_path):
    collection = sqlcbir.Collection(shop_database)
    matches = collection.search(key=2)
    html = matches._repr_html_()
    assert html.count("<img") == 4
    assert "&lt;b&gt;椅子 2" in html
    assert pickle.loads(pickle.dumps(matches)) == matches
    sheet = collection.sheet(matches, tmp_path / "sheet.png")
    with Image.open(tmp_path / "sheet.png") as saved:
        assert saved.tobytes() == sheet.tobytes()
