import json
import sys

import apsw
import pytest

import sqlcbir
from sqlcbir.descriptors.serialization import blob
from sqlcbir.errors import DatabaseError, FeaturesError, ModelError
from sqlcbir.ingest.extraction import pool
from tests.support.model_fixtures import (
    MODEL_NAME,
    compute_max_difference,
    compute_subject_section,
    load_model,
    read_subject_section,
    replace_subject_section,
)
from tests.support.synthetic_images import encode_to_bytes, make_shapes_image


@pytest.fixture
def connection(model, tmp_path, monkeypatch):
    """An empty database in the working directory, next to photos/0.png to photos/2.png."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    for seed in range(3):
        make_shapes_image(seed, (300, 200)).save(f"photos/{seed}.png")
    connection = apsw.Connection("photos.db")
    yield connection
    connection.close()


@pytest.fixture
def collection(connection):
    return sqlcbir.Collection(connection)


@pytest.fixture
def ingest_runner(collection, shared_executor):
    return lambda path="photos", **options: collection.ingest(path, executor=shared_executor, **options)


def read_subject_sections(connection):
    rows = connection.execute("SELECT path, features FROM cbir_images")
    return {path: read_subject_section(blob.validate_blob(features)) for path, features in rows}


def assert_embeddings_match_files(connection):
    for path, section in read_subject_sections(connection).items():
        assert compute_max_difference(section, compute_subject_section(path)) <= 1


def test_backfilled_embeddings_match_query_embeddings(connection, collection, ingest_runner, model):
    ingest_runner()
    expected = collection.search(id=1)
    report = ingest_runner(subject=True)
    assert (report.unchanged, report.subject_added, report.subject_from_thumbnails) == (3, 3, 0)
    assert_embeddings_match_files(connection)
    assert collection.search(id=1) == expected
    top_match = collection.search("photos/1.png", weights="subject=1")[0]
    assert (top_match.path, top_match.score) == ("photos/1.png", pytest.approx(1, abs=1e-3))
    config = json.loads(connection.execute("SELECT value FROM cbir_meta WHERE key = 'subject'").get)
    assert config == {"model": MODEL_NAME, "tag": model.tag.hex(), "settings": model.settings}


def test_enabled_channel_applies_to_new_edited_and_added_images(connection, collection, ingest_runner):
    ingest_runner(subject=True)
    make_shapes_image(7).save("photos/0.png")
    make_shapes_image(8).save("photos/new.png")
    assert ingest_runner().subject_added == 2
    make_shapes_image(9).save("added.png")
    collection.add([("added.png", make_shapes_image(9))], thumbnails=False)
    assert_embeddings_match_files(connection)


def test_interrupted_backfill_resumes_without_subject_option(connection, collection, ingest_runner, monkeypatch):
    def raise_interrupt(stage, done, total):
        if stage == "Subject" and done:
            raise KeyboardInterrupt

    ingest_runner()
    monkeypatch.setattr(pool, "_MAX_BATCH_FILES", 2)
    monkeypatch.setattr(pool, "_MODEL_ROWS_PER_TRANSACTION", 2)
    with pytest.raises(KeyboardInterrupt):
        collection.ingest("photos", subject=True, device="cpu", workers=1, progress=raise_interrupt)
    assert [bool(section) for section in read_subject_sections(connection).values()] == [True, True, False]
    assert ingest_runner().subject_added == 1


def test_backfill_does_not_overwrite_concurrently_modified_row(connection, ingest_runner):
    new_features = sqlcbir.features(make_shapes_image(9))

    def update_row(stage, done, total):
        if stage == "Subject":
            connection.execute("UPDATE cbir_images SET features = ? WHERE id = 1", (new_features,))

    ingest_runner()
    ingest_runner(subject=True, progress=update_row)
    assert connection.execute("SELECT features FROM cbir_images WHERE id = 1").get == new_features


def test_missing_extra_rejects_only_new_images(connection, collection, ingest_runner, monkeypatch):
    ingest_runner(subject=True)
    monkeypatch.setitem(sys.modules, "safetensors", None)
    assert ingest_runner().unchanged == 3
    assert collection.search(id=2, weights="subject=3,color=1")[0].id == 2
    make_shapes_image(8).save("photos/new.png")
    for store_image in (ingest_runner, lambda: collection.add([("name", make_shapes_image(9))])):
        with pytest.raises(ModelError, match=r"sqlcbir\[subject\].*vectors DB subject --drop"):
            store_image()
    assert len(read_subject_sections(connection)) == 3
    connection.execute("DELETE FROM cbir_meta WHERE key = 'subject'")
    assert ingest_runner().added == 1


def test_different_model_is_rejected_until_config_is_deleted(connection, ingest_runner, other_model):
    ingest_runner(subject=True)
    expected = read_subject_sections(connection)
    with pytest.raises(ModelError, match="different model"):
        ingest_runner(model=other_model)
    assert read_subject_sections(connection) == expected
    connection.execute("DELETE FROM cbir_meta WHERE key = 'subject'")
    assert ingest_runner(model=other_model).subject_added == 3
    assert {section[:8] for section in read_subject_sections(connection).values()} == {load_model(other_model).tag}


def test_local_model_is_reused_without_download(collection, copied_model, downloads):
    collection.add([("first", make_shapes_image(1))], model=copied_model)
    collection.add([("second", make_shapes_image(2))])
    assert collection.search(make_shapes_image(2), weights="subject=1")[0].path == "second"
    assert not downloads


def test_stored_config_never_selects_or_downloads_model(connection, collection, ingest_runner, copied_model, downloads):
    ingest_runner()
    config = {"model": str(copied_model), "tag": load_model(copied_model).tag.hex()}
    connection.execute("INSERT INTO cbir_meta VALUES ('subject', ?)", (json.dumps(config),))
    with pytest.raises(ModelError, match="not on this computer"):
        ingest_runner()
    assert not downloads
    with pytest.raises(ModelError, match="Could not download"):
        ingest_runner(subject=True)
    assert downloads == [MODEL_NAME]


@pytest.mark.parametrize("config", ["not JSON", "[]", '{"tag": 3}', '{"tag": ""}', 7])
def test_corrupt_config_raises_database_error(connection, collection, config):
    collection.add([])
    connection.execute("INSERT INTO cbir_meta VALUES ('subject', ?)", (config,))
    with pytest.raises(DatabaseError, match="damaged"):
        collection.add([])


def test_backfill_does_not_read_files_outside_root_paths(connection, ingest_runner, tmp_path):
    ingest_runner()
    connection.execute("DELETE FROM cbir_thumbnails WHERE image_id = 2")
    connection.execute("UPDATE cbir_thumbnails SET jpeg = 'photos/2.png' WHERE image_id = 3")
    thumbnail = connection.execute("SELECT jpeg FROM cbir_thumbnails WHERE image_id = 1").get
    (tmp_path / "empty").mkdir()
    report = ingest_runner("empty", subject=True)
    assert (report.subject_added, report.subject_from_thumbnails, report.without_subject) == (1, 1, 2)
    assert (
        compute_max_difference(read_subject_sections(connection)["photos/0.png"], compute_subject_section(thumbnail))
        <= 1
    )
    report = ingest_runner()
    assert (report.subject_added, report.subject_from_thumbnails, report.without_subject) == (2, 0, 0)


def test_backfill_does_not_recompute_checksum_of_corrupt_features(connection, ingest_runner):
    ingest_runner()
    corrupt_features = bytearray(connection.execute("SELECT features FROM cbir_images WHERE id = 1").get)
    corrupt_features[100] ^= 1
    connection.execute("UPDATE cbir_images SET features = ? WHERE id = 1", (bytes(corrupt_features),))
    assert ingest_runner(subject=True).without_subject == 1
    assert connection.execute("SELECT features FROM cbir_images WHERE id = 1").get == corrupt_features


def test_add_backfills_rows_and_rejects_features_without_channel(model, connect):
    connection = connect()
    collection = sqlcbir.Collection(connection)
    collection.add([("earlier", make_shapes_image(0))])
    complete_features = sqlcbir.features(make_shapes_image(1), subject=True)
    collection.add([("features", complete_features), ("image", encode_to_bytes(make_shapes_image(2)))], subject=True)
    stored_sections = read_subject_sections(connection)
    assert stored_sections["earlier"]
    assert stored_sections["features"] == read_subject_section(complete_features)
    assert compute_max_difference(stored_sections["image"], compute_subject_section(make_shapes_image(2))) <= 1
    for invalid_features in (
        sqlcbir.features(make_shapes_image(3)),
        replace_subject_section(complete_features, b"stranger" + bytes(384)),
    ):
        with pytest.raises(FeaturesError, match=r"bare: .*subject=True"):
            collection.add([("bare", invalid_features)])


def test_cli_search_matches_sql_after_ingest_with_model(connection, run_cli, copied_model, downloads, tmp_path):
    failed_result = run_cli("ingest", "new.db", "photos", "--model", "nowhere")
    assert (failed_result.exit_code, "nowhere" in failed_result.stderr, (tmp_path / "new.db").exists()) == (
        1,
        True,
        False,
    )
    assert "Given the subject channel: 3." in run_cli("ingest", "new.db", "photos", "--model", copied_model).stdout
    search_result = run_cli(
        "search", "new.db", "photos/2.png", "--weights", "subject=3,color=1", "--model", copied_model, "--json"
    )
    sql_result = run_cli(
        *("sql", "new.db", "--model", copied_model, "--json"),
        "SELECT id, cbir_sim(features, cbir_file('photos/2.png', 'subject'), 'subject=3,color=1') AS score "
        "FROM cbir_images ORDER BY score DESC",
    )
    assert [{"id": match["id"], "score": match["score"]} for match in json.loads(search_result.stdout)] == json.loads(
        sql_result.stdout
    )


def test_invalid_model_path_is_not_cached(library, model):
    with pytest.raises(ModelError, match="nope"):
        library.collection.add([("a", make_shapes_image(1))], model="nope")
    assert library.collection.add([("a", make_shapes_image(1))], subject=True) == [1]


def test_collection_models_argument_applies_to_add_search_and_sql(connection, copied_model, downloads):
    collection = sqlcbir.Collection(connection, models=copied_model)
    collection.add([("first", make_shapes_image(1)), ("second", make_shapes_image(2))], subject=True)
    assert collection.search(make_shapes_image(2), weights="subject=1")[0].path == "second"
    assert read_subject_section(
        connection.execute("SELECT cbir_features(?, 'subject')", (encode_to_bytes(make_shapes_image(3)),)).get
    )
    assert not downloads


def test_rejected_model_is_not_cached(collection, other_model):
    collection.add([("first", make_shapes_image(1))], subject=True)
    with pytest.raises(ModelError, match="different model"):
        collection.add([("second", make_shapes_image(2))], model=other_model)
    assert collection.add([("second", make_shapes_image(2))]) == [2]
