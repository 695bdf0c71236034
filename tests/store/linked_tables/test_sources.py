"""Tests of the supported table definitions and column values."""

import json
from pathlib import Path

import pytest

from sqlcbir.errors import OptionError


def test_matches_include_record_fields_and_filter_uses_table_columns(ingested_museum):
    first = ingested_museum.collection.search(key=3)[0]
    assert (first.table, first.key, first.title, first.score) == ("objects", 3, "Vase 3", 1)
    assert ingested_museum.search_keys(table="objects", where="century = :c", params={"c": 18}) == [1, 3, 5]
    assert ingested_museum.search_keys(table="objects", where="id > 4 AND width > 0") == [5, 6]
    lookup_match = ingested_museum.collection.lookup(ingested_museum.make_jpeg(2))[0]
    assert (lookup_match.kind, lookup_match.key, lookup_match.title) == ("identical", 2, "Vase 2")
    (text,) = ingested_museum.connection.execute("""SELECT cbir_search_json(NULL, 1, '{"key": 4}')""").fetchall()[0]
    assert json.loads(text)[0] | {"id": 0} == {
        "id": 0,
        "path": "objects.photo/4",
        "score": 1.0,
        "table": "objects",
        "key": 4,
        "title": "Vase 4",
    }


def test_cli_ingest_search_and_info_support_tables(museum, run_cli):
    assert run_cli("ingest", "museum.db", "--table", "objects", "--column", "photo", "--title", "name").exit_code == 0
    result = run_cli("search", "museum.db", "--key", 3, "--table", "objects", "--where", "century = 18", "--json")
    assert json.loads(result.stdout)[0]["title"] == "Vase 3"
    assert sorted(match["key"] for match in json.loads(result.stdout)) == [1, 3, 5]
    assert "objects" in run_cli("info", "museum.db").stdout


def test_invalid_record_is_reported_by_key_and_others_are_ingested(museum):
    invalid_records = [
        (7, None),
        (8, b"not an image"),
        (9, "missing.jpg"),
        (10, "https://example.org/a.jpg"),
        (11, 5),
        (12, ""),
    ]
    museum.external_connection.executemany("INSERT INTO objects (id, photo) VALUES (?, ?)", invalid_records)
    report = museum.ingest(table="objects", column="photo")
    assert (report.added, report.urls) == (6, 1)
    failed_paths = sorted(path for (path,) in museum.fetch_rows("SELECT path FROM cbir_failures"))
    assert failed_paths == ["objects.photo/11", "objects.photo/8", "objects.photo/9"]


def test_external_path_is_read_only_if_its_directory_is_ingested(museum, tmp_path_factory):
    external_directory = tmp_path_factory.mktemp("outside")
    Path("inside.jpg").write_bytes(museum.make_jpeg(20))
    (external_directory / "a.jpg").write_bytes(museum.make_jpeg(21))
    Path("link.jpg").symlink_to(external_directory / "a.jpg")
    paths = [
        (20, "inside.jpg"),
        (21, str(external_directory / "a.jpg")),
        (22, f"../{external_directory.name}/a.jpg"),
        (23, "link.jpg"),
    ]
    museum.external_connection.executemany("INSERT INTO objects (id, photo) VALUES (?, ?)", paths)
    museum.ingest(table="objects", column="photo")
    assert museum.search_keys()[6:] == [20]
    assert museum.collection.search(key=20)[0].path == "inside.jpg"
    museum.ingest(external_directory, table="objects")
    museum.ingest()
    assert museum.search_keys()[6:] == [20, 21, 22, 23]


@pytest.mark.parametrize(
    ("definition", "keys", "key_text"),
    [
        ("(code TEXT PRIMARY KEY, {})", ["007", "7", "a,b"], "007"),
        ("(code TEXT PRIMARY KEY, {}) WITHOUT ROWID", ["x y", "é", "'"], "x y"),
        ("(code BLOB PRIMARY KEY, {})", [b"\x00\xff", b"a", b"b"], "00ff"),
        ("(code PRIMARY KEY, {})", [1, 2, 3], "1"),
        ("(a TEXT, b INTEGER, {}, PRIMARY KEY (a, b))", [["x", 1], ["x", 2], ["y", 1]], "x,1"),
    ],
)
def test_special_identifiers_and_key_types_are_supported(museum, definition, keys, key_text):
    table, column = 'order "by` it', "select, it's"
    museum.external_connection.execute(f'CREATE TABLE "order ""by` it" {definition.format(f"[{column}] BLOB")}')
    for seed, key in enumerate(keys, 30):
        values = [*(key if isinstance(key, list) else [key]), museum.make_jpeg(seed)]
        museum.external_connection.execute(f"INSERT INTO [{table}] VALUES ({','.join('?' * len(values))})", values)
    museum.ingest(table=table, column=column)
    assert [museum.find_key(seed) for seed in (30, 31, 32)] == keys
    assert museum.collection.search(key=key_text)[0].key == museum.collection.search(key=keys[0])[0].key == keys[0]


def test_view_requires_unique_key_column(museum):
    museum.external_connection.execute("CREATE VIEW recent AS SELECT * FROM objects WHERE century = 18")
    with pytest.raises(OptionError, match="--key-column"):
        museum.ingest(table="recent", column="photo")
    with pytest.raises(OptionError, match="occurs twice"):
        museum.ingest(table="recent", column="photo", key_column="century")
    museum.ingest(table="recent", column="photo", key_column="name")
    museum.external_connection.execute("UPDATE objects SET century = 17 WHERE id = 1")
    assert museum.search_keys() == ["Vase 3", "Vase 5"]


def test_same_key_in_two_tables_requires_table_option(ingested_museum):
    ingested_museum.external_connection.execute("CREATE TABLE coins (id INTEGER PRIMARY KEY, front BLOB, back BLOB)")
    ingested_museum.external_connection.execute(
        "INSERT INTO coins VALUES (1, ?, ?)", (ingested_museum.make_jpeg(41), ingested_museum.make_jpeg(42))
    )
    ingested_museum.ingest(table="coins", column="front")
    ingested_museum.ingest(table="coins", column="back")
    with pytest.raises(OptionError, match="coins and objects"):
        ingested_museum.collection.search(key=1)
    assert [(match.table, match.key) for match in ingested_museum.collection.search(key=1, table="coins")] == [
        ("coins", 1)
    ] * 2


def test_ingest_links_images_previously_added_under_keys(museum):
    ids = museum.collection.add(museum.fetch_rows("SELECT id, photo FROM objects ORDER BY id DESC"))
    assert museum.ingest(table="objects", column="photo").added == 0
    assert [museum.collection.search(key=key)[0].id for key in range(6, 0, -1)] == ids


def test_remove_table_restores_user_schema(museum):
    schema_query = "SELECT name FROM sqlite_schema WHERE tbl_name = 'objects' OR name GLOB 'cbir_of_*'"
    museum.ingest(table="objects", column="photo")
    assert museum.collection.remove(table="objects") == 6
    assert museum.fetch_rows(schema_query) == [("objects",)]
    assert (museum.ingest().added, museum.collection.info()["tables"]) == (0, [])


def test_link_join_uses_index_in_both_directions(ingested_museum):
    join = "objects JOIN cbir_of_objects_photo ON key = objects.id JOIN cbir_images ON cbir_images.id = image_id"
    for condition in "objects.id = 3", "cbir_images.id = 3":
        assert ingested_museum.fetch_rows(f"SELECT name, path FROM {join} WHERE {condition}") == [
            ("Vase 3", "objects.photo/3")
        ]
        assert "SCAN" not in str(
            ingested_museum.fetch_rows(f"EXPLAIN QUERY PLAN SELECT name, path FROM {join} WHERE {condition}")
        )


def test_file_referenced_by_record_is_never_spare(museum):
    Path("imgs").mkdir()
    for name in "a", "copy of a", "copy 2 of a":
        Path(f"imgs/{name}.jpg").write_bytes(museum.make_jpeg(50))
    museum.external_connection.execute(
        "INSERT INTO objects (id, photo) VALUES (7, 'imgs/copy of a.jpg'), (8, ?)", (museum.make_jpeg(1),)
    )
    museum.ingest("imgs")
    museum.ingest(table="objects", column="photo")
    groups = museum.collection.duplicates()
    assert "imgs/copy of a.jpg" not in (spares := [member.path for group in groups for member in group if member.spare])
    assert "imgs/copy 2 of a.jpg" in spares
    assert [1, 8] in [sorted(member.key or 0 for member in group) for group in groups]


def test_evaluate_accepts_table_column_as_label(ingested_museum):
    results = ingested_museum.collection.evaluate(table="objects", label="century")
    assert [(str(result.label), result.queries) for result in results[1:]] == [("17", 3), ("18", 3)]
