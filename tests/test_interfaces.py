"""SQL on both drivers, Python, the command line and Datasette give the same ids and scores."""

import asyncio
import json
import sqlite3
from contextlib import closing
from urllib.parse import urlencode

import apsw
import pytest
from datasette.app import Datasette

import sqlcbir
from tests.support.synthetic_images import encode_to_bytes, make_textured_image

SEARCH_CASES = [
    {"id": 14},
    {"id": 14, "weights": 0.2},
    {"id": 14, "weights": "color=3,texture=1", "any_orientation": 1},
    {"id": 14, "method": "clusters", "weights": 0.8, "clusters": 4},
    {"id": 14, "method": "centroid"},
    {"id": [14, 3], "method": "related", "weights": 0.6, "where": "id % 3"},
    {"id": [14, 3], "unlike_id": [33], "offset": 2},
    {"id": 14, "crop": "10,10,100,80"},
    {"id": 14, "min_score": 0.5, "where": "width > 170"},
    {"color": "#c00:60,white:20"},
    {"color": "teal", "id": 5, "unlike_id": 6},
]
SEARCH_JSON_SQL = (
    "SELECT json_extract(value, '$.id'), json_extract(value, '$.score') FROM json_each(cbir_search_json(NULL, 9, ?))"
)


def extract_ids_and_scores(matches):
    return [(match["id"], match["score"]) for match in matches]


def format_cli_flags(options):
    for name, values in options.items():
        for value in values if isinstance(values, list) else [values]:
            yield f"--{name.replace('_', '-')}" + ("" if name == "any_orientation" else f"={value}")


@pytest.mark.parametrize("options", SEARCH_CASES, ids=str)
def test_search_results_equal_across_interfaces(library, run_cli, options):
    with closing(apsw.Connection("photos.db")) as connection:
        expected = [(match.id, match.score) for match in sqlcbir.Collection(connection).search(k=9, **options)]
        assert len(expected) > 1
        assert (
            connection.execute("SELECT id, score FROM cbir_search(NULL, 9, ?)", (json.dumps(options),)).fetchall()
            == expected
        )
    with closing(sqlite3.connect("photos.db")) as connection:
        sqlcbir.register(connection)
        rows = connection.execute(SEARCH_JSON_SQL, (json.dumps(options),)).fetchall()
        # SQLite's JSON parser may round the last digit of a float differently.
        assert rows == [(image_id, pytest.approx(score, abs=1e-15)) for image_id, score in expected]
    assert (
        extract_ids_and_scores(
            json.loads(run_cli("search", "photos.db", "-k", 9, "--json", *format_cli_flags(options)).stdout)
        )
        == expected
    )

    async def send_request():
        return await Datasette(["photos.db"]).client.get(
            f"/-/cbir/photos/search.json?k=9&{urlencode(options, doseq=True)}"
        )

    assert extract_ids_and_scores(asyncio.run(send_request()).json()["matches"]) == expected


def test_order_by_cbir_sim_matches_search(library, run_cli):
    sql = "SELECT id, cbir_sim(features, cbir_file(:query), 0.5) AS score FROM cbir_images ORDER BY 2 DESC LIMIT 14"
    sql_result = run_cli("sql", "photos.db", sql, "-p", "query", "photos/birch/3.png", "--json")
    search_result = run_cli("search", "photos.db", "photos/birch/3.png", "--weights", 0.5, "--json")
    assert extract_ids_and_scores(json.loads(sql_result.stdout)) == extract_ids_and_scores(
        json.loads(search_result.stdout)
    )


@pytest.mark.parametrize(
    "transform", [lambda image: image.crop((200, 60, 560, 330)), lambda image: image.reduce(2)], ids=["crop", "copy"]
)
def test_lookup_results_equal_across_interfaces(tmp_path, monkeypatch, run_cli, transform):
    monkeypatch.chdir(tmp_path)
    for seed in range(3):
        make_textured_image(seed).save(f"{seed}.jpg", quality=90)
    run_cli("ingest", "photos.db", ".")
    image = encode_to_bytes(transform(make_textured_image(1)), "JPEG")
    (tmp_path / "query").write_bytes(image)
    with closing(apsw.Connection("photos.db")) as connection:
        (match,) = sqlcbir.Collection(connection).lookup(image)
        assert connection.execute("SELECT * FROM cbir_lookup(?)", (image,)).fetchall() == [
            (*match.format_cells().values(), match.file_status)
        ]
    expected = json.loads(json.dumps([match.as_dict()]))
    with closing(sqlite3.connect("photos.db")) as connection:
        sqlcbir.register(connection)
        assert json.loads(connection.execute("SELECT cbir_lookup_json(?)", (image,)).fetchone()[0]) == expected
    assert json.loads(run_cli("lookup", "photos.db", "query", "--json").stdout) == [
        {"query": "query", "matches": expected}
    ]
    assert extract_ids_and_scores(
        json.loads(run_cli("sql", "photos.db", "SELECT * FROM cbir_lookup('query')", "--json").stdout)
    ) == extract_ids_and_scores(expected)

    async def send_request():
        return await Datasette(["photos.db"]).client.post("/-/cbir/photos/lookup.json", content=image)

    assert asyncio.run(send_request()).json() == {"ok": True, "matches": expected}
