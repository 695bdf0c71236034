import sqlite3
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sqlcbir.errors import DatabaseError
from sqlcbir.store.database import Database
from sqlcbir.store.metadata_index import find_matching_ids, update_index
from sqlcbir.store.schema import ensure_collection, read_format_version

CAPTIONS = [
    "Grandma's CAFÉ in Łódź",
    "東京タワーの夜景",
    "ฉันกินข้าวที่บ้าน",
    "Αθήνα, Straße",
    'NEAR "cats" AND dogs* 🐈',
    "नमस्ते दुनिया",
]


def make_database(connection, captions=CAPTIONS):
    database = Database(connection)
    database.execute("PRAGMA trusted_schema = OFF")
    ensure_collection(database)
    for image_id, caption in enumerate(captions, start=1):
        database.execute("INSERT INTO cbir_images (path, features) VALUES (?, x'')", (f"trip/IMG_{image_id}.jpg",))
        database.execute("INSERT INTO cbir_metadata (image_id, caption) VALUES (?, ?)", (image_id, caption))
    return database


@pytest.mark.parametrize(
    ("text", "expected_ids"),
    [
        ("grandma", [1]),
        ("lodz, cafe\u0301", [1]),
        ("grand", []),
        ("grandma dogs", []),
        ("東京", [2]),
        ("タワー 夜景", [2]),
        ("京東", []),
        ("ข้าว", [3]),
        ("ขาว", []),
        ("ΑΘΗΝΑ strasse", [4]),
        ('near "cats', [5]),
        ("cats OR grandma", []),
        ("🐈", [5]),
        ("दुनिया", [6]),
        ("दिन", []),
        ("img_4", [4]),
        ("caption:grandma", []),
        ("*", []),
        ("", []),
    ],
)
def test_typed_text_matches_before_and_after_indexing(connect, text, expected_ids):
    database = make_database(connect())
    assert find_matching_ids(database, text, include_private=False) == expected_ids
    update_index(database)
    assert database.fetch_value("SELECT count(*) FROM cbir_unindexed") == 0
    assert find_matching_ids(database, text, include_private=False) == expected_ids


@given(st.text(), st.text())
def test_index_agrees_with_unindexed_match_for_any_text(caption, text):
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as connection:
        database = make_database(connection, [f"{caption} {text}", caption])
        expected_ids = find_matching_ids(database, text, include_private=True)
        update_index(database)
        assert find_matching_ids(database, text, include_private=True) == expected_ids


def test_people_places_and_private_keywords_match_only_if_included(connect):
    database = make_database(connect())
    database.execute("UPDATE cbir_metadata SET city = 'Arezzo' WHERE image_id = 2")
    database.execute(
        "INSERT INTO cbir_keywords VALUES (2, 'person', 'Zoë', 1), (2, 'keyword', 'Siena', 1), (2, 'keyword', 'ox', 0)"
    )
    for _ in range(2):
        for word in "arezzo", "zoe", "siena", "ox":
            assert find_matching_ids(database, word, include_private=True) == [2]
            assert find_matching_ids(database, word, include_private=False) == ([2] if word == "ox" else [])
        update_index(database)


def test_external_rename_and_delete_give_no_stale_match(connect):
    database = make_database(connect())
    update_index(database)
    database.execute("UPDATE cbir_images SET path = 'home/' || id WHERE id > 2")
    database.execute("DELETE FROM cbir_images WHERE id = 1")
    for _ in range(2):
        assert find_matching_ids(database, "trip", include_private=True) == [2]
        assert find_matching_ids(database, "home dogs", include_private=True) == [5]
        update_index(database)


def test_dropped_index_is_rebuilt_and_foreign_index_is_rejected(connect):
    database = make_database(connect())
    update_index(database)
    database.execute("DROP TABLE cbir_metadata_fts")
    ensure_collection(database)
    update_index(database)
    assert database.fetch_rows("SELECT rowid FROM cbir_metadata_fts('Café')") == [(1,)]
    database.execute("DROP TABLE cbir_metadata_fts")
    database.execute("CREATE VIRTUAL TABLE cbir_metadata_fts USING fts5 (path, content = 'other')")
    with pytest.raises(DatabaseError, match="cbir_metadata_fts"):
        read_format_version(database)


@pytest.mark.parametrize("is_keyword_first", [True, False])
def test_keyword_that_names_another_images_person_or_place_becomes_private(connect, is_keyword_first):
    database = make_database(connect())
    statements = [
        "INSERT INTO cbir_keywords VALUES (1, 'keyword', 'ann', 0), (1, 'keyword', 'Utah', 0), (1, 'keyword', 'ox', 0)",
        "INSERT INTO cbir_keywords VALUES (2, 'person', 'Ann Lee', 1)",
        "UPDATE cbir_metadata SET state = 'Utah' WHERE image_id = 3",
    ]
    for sql in statements if is_keyword_first else reversed(statements):
        database.execute(sql)
        update_index(database)
    assert database.fetch_rows("SELECT keyword FROM cbir_keywords WHERE NOT is_private") == [("ox",)]
    assert [find_matching_ids(database, text, False) for text in ("ann", "utah", "ox")] == [[], [], [1]]
