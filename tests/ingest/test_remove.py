import sqlite3
from contextlib import closing

import apsw
import pytest

import sqlcbir
from sqlcbir.descriptors.serialization import blob
from sqlcbir.errors import DatabaseError, OptionError
from sqlcbir.store import chunks
from tests.support.ingest_fixtures import encode_block_image, make_block_image, write_file
from tests.support.synthetic_images import encode_to_bytes as encode_photo
from tests.support.synthetic_images import make_textured_image


@pytest.fixture
def ingested_library(library, monkeypatch):
    library.write_images(**{"a": 1, "trip/b": 2, "trip/c": 3, "trips/prive\u0301": 4})
    library.ingest()
    library.collection.add([("upload", make_block_image(5))])
    monkeypatch.chdir(library.base_directory)
    return library


@pytest.mark.parametrize(
    ("paths", "options", "expected_removed"),
    [
        (["photos/trip/"], {}, {2, 3}),
        (["photos/trips/priv\u00e9.jpg", "upload"], {}, {4, 5}),
        (["."], {}, {1, 2, 3, 4}),
        ([], {"id": 1}, {1}),
        ([], {"id": []}, set()),
        (["photos/a.jpg"], {"id": [3, 4]}, {1, 3, 4}),
        ([], {"where": "id > ?", "params": [3]}, {4, 5}),
        (["photos/trip"], {"where": "id > 2"}, {3}),
    ],
)
def test_remove_deletes_selected_rows_and_no_files(ingested_library, paths, options, expected_removed):
    assert ingested_library.collection.remove(*paths, **options) == len(expected_removed)
    assert {match.id for match in ingested_library.collection.search(make_block_image(1))} == {
        1,
        2,
        3,
        4,
        5,
    } - expected_removed
    assert len(list(ingested_library.photo_directory.rglob("*.jpg"))) == 4


@pytest.mark.parametrize(
    ("paths", "options", "message"),
    [
        ([], {}, "nothing to remove"),
        ([], {"where": " "}, "nothing to remove"),
        ([""], {}, "Expected the path"),
        ([3], {}, "Pass ids as id="),
        (["photos/a.jpg", "photos/tri"], {}, "at or below photos/tri,"),
        ([], {"id": [1, 99]}, "id 99"),
        ([], {"where": "no_such_column"}, "no such column"),
    ],
)
def test_invalid_arguments_remove_nothing(ingested_library, paths, options, message):
    with pytest.raises(OptionError, match=message):
        ingested_library.collection.remove(*paths, **options)
    assert len(ingested_library.get_ids()) == 5


def read_data_fragments(library, image_id):
    """Return short fragments of all stored data of `image_id`, so that a blob that spans pages is still detected."""
    [(path, content_hash, features, jpeg, points)] = library.query(
        "SELECT path, hash, features, jpeg, points FROM cbir_images "
        "JOIN cbir_thumbnails AS t ON t.image_id = id JOIN cbir_keypoints AS k ON k.image_id = id WHERE id = ?",
        (image_id,),
    )
    blobs = features[blob.CHANNELS_SLICE], features[blob.FINGERPRINT_SLICE], jpeg[700:], points
    return [
        path.encode(),
        content_hash,
        *(data[offset : offset + 48] for data in blobs for offset in range(0, len(data) - 48, 96)),
    ]


def find_in_database_files(library, fragments):
    content = b"".join(
        file.read_bytes() for file in library.base_directory.glob("photos.db*") if "shm" not in file.name
    )
    return [fragment for fragment in fragments if fragment in content]


@pytest.mark.parametrize("mode", ["delete", "wal"])
@pytest.mark.parametrize("operation", ["remove", "prune"])
def test_deleted_image_data_is_erased_from_database_files(library, operation, mode):
    library.connection.pragma("journal_mode", mode)
    secret_path = write_file(library.photo_directory / "secret.jpg", encode_photo(make_textured_image(1), "JPEG"))
    library.write_images(z=2)
    library.ingest()
    library.query("UPDATE sqlite_sequence SET seq = 1 << ?", (chunks.CHUNK_ID_BITS,))  # The first chunk is then packed.
    library.collection.add([("later", make_block_image(3))])
    # Emulate another client, which leaves copies in free pages and in the ANALYZE statistics.
    library.query("CREATE TABLE copied AS SELECT * FROM cbir_thumbnails; DROP TABLE copied; ANALYZE")
    fragments = read_data_fragments(library, 1)
    assert library.query("SELECT DISTINCT chunk FROM cbir_packed") == [(0,)]
    assert len(find_in_database_files(library, fragments)) > len(fragments) / 2

    secret_path.unlink()
    library.collection.remove(secret_path) if operation == "remove" else library.ingest(prune=True)
    assert find_in_database_files(library, fragments) == []


def test_codeword_is_deleted_with_last_image_of_cell(library):
    library.collection.add([("a", make_block_image(1))])
    library.collection.remove(id=1)
    assert library.query("SELECT * FROM cbir_codebook") == []
    assert library.collection.add([("b", make_block_image(2))]) == [2]
    assert library.query("SELECT vq_code FROM cbir_images") == [(0,)]


@pytest.mark.parametrize("lock_holder", ["a reader", "the caller's transaction"])
def test_blocked_erasure_completes_in_next_ingest(ingested_library, lock_holder):
    ingested_library.connection.pragma("journal_mode", "wal")
    ingested_library.query("CREATE TABLE copied AS SELECT * FROM cbir_images; DROP TABLE copied")
    fragments = read_data_fragments(ingested_library, 1)[:2]
    (ingested_library.photo_directory / "a.jpg").unlink()
    with closing(apsw.Connection(str(ingested_library.database_path))) as reader:
        connection = reader if lock_holder == "a reader" else ingested_library.connection
        connection.execute("BEGIN; SELECT count(*) FROM cbir_images").fetchall()
        ingested_library.collection.remove(id=1)
        connection.execute("COMMIT")
        ingested_library.ingest()
        assert find_in_database_files(ingested_library, fragments) == []


def test_vacuum_preserves_rowids_of_user_tables(connect, tmp_path):
    connection = connect(tmp_path / "shop.db")
    connection.execute('CREATE TABLE "my ""notes""" (text)')
    connection.execute('INSERT INTO "my ""notes""" (rowid, text) VALUES (5, 1), (9, 2)')
    collection = sqlcbir.Collection(connection)
    collection.add([("a", encode_block_image(1))])
    expected_schema = sorted(connection.execute("SELECT name, sql FROM sqlite_schema"))
    collection.remove(id=1)
    assert connection.execute('SELECT rowid FROM "my ""notes"""').fetchall() == [(5,), (9,)]
    assert sorted(connection.execute("SELECT name, sql FROM sqlite_schema")) == expected_schema
    assert connection.execute("SELECT * FROM cbir_meta WHERE key = 'erasure_due'").fetchall() == []


def test_cli_enforces_user_foreign_keys(ingested_library, run_cli):
    ingested_library.query(
        "CREATE TABLE tags (image REFERENCES cbir_images ON DELETE CASCADE); INSERT INTO tags VALUES (1), (2), (4);"
        "CREATE TABLE loans (image REFERENCES cbir_images); INSERT INTO loans VALUES (3)"
    )
    for name in "b", "c":
        (ingested_library.photo_directory / f"trip/{name}.jpg").unlink()
    summary = run_cli("ingest", "photos.db", "photos", "--prune").stdout
    assert "Pruned: 1.\nNot pruned, because a table of yours refers to them: 1." in summary
    result = run_cli("remove", "photos.db", "--id", 1, "--id", 3)
    assert (result.exit_code, "Nothing was removed, because a table of yours" in result.stderr) == (1, True)
    assert run_cli("remove", "photos.db", "photos/a.jpg").stdout.startswith("Removed from the database: 1.")
    assert ingested_library.query("SELECT image FROM tags") == [(4,)]


def test_remove_from_read_only_database_raises_error(ingested_library):
    with closing(sqlite3.connect(f"{ingested_library.database_path.as_uri()}?mode=ro", uri=True)) as connection:
        collection = sqlcbir.Collection(connection)
        with pytest.raises(DatabaseError, match="writable"):
            collection.remove(id=1)


def test_removing_symlink_keeps_target_row(ingested_library):
    (link := ingested_library.base_directory / "link.jpg").symlink_to(ingested_library.photo_directory / "a.jpg")
    ingested_library.ingest(link)
    assert (ingested_library.collection.remove(link), ingested_library.get_ids()["a"]) == (1, 1)


def test_remove_succeeds_with_open_cursor(connect, tmp_path):
    connection = connect(tmp_path / "shop.db")
    collection = sqlcbir.Collection(connection)
    collection.add({name: encode_block_image(name) for name in range(3)})
    connection.execute("CREATE TABLE unwanted AS SELECT id FROM cbir_images")
    assert [collection.remove(id=image_id) for (image_id,) in connection.execute("SELECT id FROM unwanted")] == [
        1,
        1,
        1,
    ]


@pytest.mark.parametrize("suffix", [".jpg", "/a.jpg"])
@pytest.mark.parametrize(("removed_name", "retained_name"), [("\u00e9", "e\u0301"), ("e\u0301", "\u00e9")])
def test_remove_distinguishes_unicode_normalizations(library, removed_name, retained_name, suffix):
    write_file(library.photo_directory / (removed_name + suffix), 1)
    if (library.photo_directory / (retained_name + suffix)).exists():
        pytest.skip("this file system does not distinguish normalizations")
    write_file(library.photo_directory / (retained_name + suffix), 2)
    library.ingest()
    argument = library.photo_directory / (removed_name + suffix).removesuffix("/a.jpg")
    assert library.collection.remove(argument) == 1
    with pytest.raises(OptionError, match="No image is stored"):
        library.collection.remove(argument)
    assert library.query("SELECT path FROM cbir_images") == [(f"photos/{retained_name}{suffix}",)]
