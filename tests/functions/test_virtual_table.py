import apsw
import pytest

import sqlcbir


@pytest.fixture
def connection(library):
    connection = apsw.Connection("photos.db")
    sqlcbir.register(connection)
    yield connection
    connection.close()


def test_correlated_join_returns_neighbors_per_image(connection):
    sql = "SELECT i.id, s.id, s.score FROM cbir_images AS i, cbir_search(i.features, 2, 0.3) AS s WHERE i.id < 6"
    reference_sql = (
        "SELECT ?1, id, cbir_sim(features, (SELECT features FROM cbir_images WHERE id = ?1), 0.3) FROM cbir_images"
    )
    expected = [
        row
        for image_id in range(1, 6)
        for row in connection.execute(f"{reference_sql} ORDER BY 3 DESC LIMIT 2", (image_id,))
    ]
    assert connection.execute(sql).fetchall() == expected


def test_outer_order_limit_and_filter_apply_after_top_k(connection):
    search_call = """cbir_search(NULL, 10, '{"id": 3}')"""
    ids = [image_id for (image_id,) in connection.execute(f"SELECT id FROM {search_call}")]
    assert len(ids) == 10
    assert connection.execute(f"SELECT id FROM {search_call} ORDER BY score LIMIT 1").get == ids[-1]
    assert connection.execute(f"SELECT id FROM {search_call} WHERE id = 3").fetchall() == [(3,)]
    assert connection.execute(f"SELECT id FROM {search_call} WHERE id IN (SELECT 1 WHERE 0)").fetchall() == []


def test_null_features_return_no_rows(connection):
    assert connection.execute("SELECT * FROM cbir_search(NULL, 5)").fetchall() == []


def test_search_inside_create_table_as_select(connection):
    connection.execute("""CREATE TABLE picks AS SELECT id FROM cbir_search(NULL, 4, '{"color": "red"}')""")
    assert connection.execute("SELECT count(*) FROM picks").get == 4
    assert not connection.execute("SELECT name FROM sqlite_schema WHERE sql LIKE '%VIRTUAL%cbir_search%'").fetchall()


def test_channels_is_hidden_column(connection):
    search_call = """cbir_search(NULL, 1, '{"id": 1, "explain": true, "weights": "color=1"}')"""
    assert connection.execute(f"SELECT * FROM {search_call}").fetchall() == [(1, 1, None, None)]
    assert connection.execute(f"SELECT channels ->> '$.color.weight' FROM {search_call}").get == 1
