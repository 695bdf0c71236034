import html
import time

import pytest
from PIL import Image

import sqlcbir
from tests.support.synthetic_images import encode_to_bytes

# Datasette enables sqlite3's callback tracebacks, so each exception in an SQL function is reported as unraisable.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

THUMBNAIL_FEATURES_SQL = "SELECT length(cbir_features(jpeg)) FROM cbir_thumbnails"


def test_order_by_cbir_sim_matches_python_api(site, connection):
    sql = """
        SELECT id, cbir_sim(features, (SELECT features FROM cbir_images WHERE id = :id), :w) AS score
        FROM cbir_images ORDER BY score DESC, id LIMIT 14
    """
    rows = site.get("/photos.json", sql=sql, id=5, w=0.3, _shape="array").json()
    assert rows == [
        {"id": match.id, "score": match.score} for match in sqlcbir.Collection(connection).search(id=5, weights=0.3)
    ]


def test_slow_function_calls_respect_time_limit(open_site, monkeypatch):
    """The 26 rows take fewer VM instructions than the interval of Datasette's progress handler."""
    site = open_site(settings={"sql_time_limit_ms": 300})
    calls = []

    def extract_slowly(*arguments):
        calls.append(time.sleep(0.16))
        return b""

    with monkeypatch.context() as patch:
        site.get("/photos", sql=THUMBNAIL_FEATURES_SQL)  # Waits for the warm-up, which extracts features too.
        patch.setattr("sqlcbir.functions.registry.compute_features", extract_slowly)
        assert "took too long" in site.get("/photos", sql=THUMBNAIL_FEATURES_SQL).text
    assert len(calls) <= 2
    assert site.get("/photos.json", sql=THUMBNAIL_FEATURES_SQL + " LIMIT 1").status_code == 200


@pytest.mark.parametrize(
    ("sql", "expected_message"),
    [
        ("SELECT cbir_features(:missing)", "takes an encoded image as a blob"),
        ("SELECT cbir_features(X'00')", "The image"),
        ("SELECT cbir_sim(features, features, 2) FROM cbir_images", "Expected weights"),
        ("SELECT cbir_search_json(NULL, 3, '{\"<b>\": 1}')", "no search option '<b>'"),
        ("SELECT cbir_search_json(features, 10001) FROM cbir_images", "from 0 to 10000"),
        ("SELECT cbir_sim(absent, 1)", "no such column"),
    ],
)
def test_query_page_shows_escaped_function_errors(site, sql, expected_message):
    response = site.get("/photos", sql=sql)
    assert expected_message in html.unescape(response.text)
    assert "user-defined function" not in response.text
    assert "<b>" not in response.text


def test_sql_functions_enforce_upload_pixel_limit(site):
    oversized_image = encode_to_bytes(Image.new("1", (9000, 8000)))
    assert "70 megapixels" in site.get("/photos", sql=f"SELECT cbir_features(X'{oversized_image.hex()}')").text


@pytest.mark.parametrize(("settings", "expected_status"), [({}, 200), ({"trusted_schema": False}, 400)])
def test_trusted_schema_setting_controls_functions_in_views(open_site, connection, settings, expected_status):
    connection.execute("CREATE VIEW searches AS SELECT cbir_search_json(features, 1) FROM cbir_images")
    site = open_site(metadata={"plugins": {"sqlcbir": settings}})
    assert site.get("/photos.json", sql="SELECT * FROM searches").status_code == expected_status


def test_unknown_setting_fails_startup(open_site):
    with pytest.raises(sqlcbir.CbirError, match="no setting 'subjet'"):
        open_site(metadata={"plugins": {"sqlcbir": {"subjet": True}}})
