"""What holds for every older format: it is read as it is, and its migration is atomic and loses nothing."""

import asyncio
import os
import shlex
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import apsw
import pytest
from datasette import __version__ as datasette_version
from datasette.app import Datasette

import sqlcbir
from sqlcbir.errors import DatabaseError
from sqlcbir.store.database import Database
from sqlcbir.store.schema import FORMAT_VERSION
from sqlcbir.store.writer import write_session
from tests.support.frozen_databases import copy_data_directory, dump_database, read_new_schema, read_schema

USER_SCHEMA = """
PRAGMA user_version = 7;
CREATE TABLE tags (image_id REFERENCES cbir_images (id) ON DELETE CASCADE, tag);
INSERT INTO tags SELECT id, 'tag ' || id FROM cbir_images;
CREATE TABLE picks (image_id REFERENCES cbir_thumbnails (image_id) ON DELETE CASCADE, jpeg);
INSERT INTO picks SELECT * FROM cbir_thumbnails;
ALTER TABLE cbir_images ADD COLUMN caption DEFAULT 'mine';
CREATE INDEX images_by_width ON cbir_images (width);
CREATE VIEW red_images AS SELECT id FROM cbir_images WHERE cbir_color_sim(features, 'red') > 0.5;
CREATE TABLE log (image_id);
CREATE TRIGGER log_update AFTER UPDATE ON cbir_images BEGIN INSERT INTO log VALUES (old.id); END;
CREATE VIRTUAL TABLE cbir_images_fts USING fts5 (path, content = cbir_images);
INSERT INTO cbir_images_fts (cbir_images_fts) VALUES ('rebuild');
"""
READ_COMMANDS = [
    "search photos.db images/rose.jpg --group-by width --where 'size > 0' --json",
    "list photos.db --sort 'size DESC' --json",
    "lookup photos.db images/rose.jpg --json",
    "duplicates photos.db --json",
    "trash photos.db --json",
    "audit photos.db --json",
    "neighbors photos.db -k 1 --workers 1 --json",
    "sql photos.db \"SELECT id, score, video FROM cbir_search(NULL, 3, json_object('color', 'red'))\"",
]
READ_PAGES = [
    *("", "families", "search?id={id}&method=related", "search.json?id={id}&hide_trashed=1", "lookup.json?id={id}"),
    *("image/{id}", "thumbnail/{id}", "duplicates", "spares.txt", "trash", "audit"),
]
for_older_formats = pytest.mark.parametrize("version", range(1, FORMAT_VERSION))


@pytest.fixture
def file(version, tmp_path, monkeypatch):
    """photos.db in the working directory, which has the format `version`."""
    copy_data_directory(tmp_path, monkeypatch)
    return Path(shutil.copy(f"format-{version}.db", "photos.db")).absolute()


def execute_script(file, sql):
    with closing(apsw.Connection(str(file))) as connection:
        return connection.execute(sql).fetchall()


def migrate_database(file):
    """Do the smallest complete write on `file`, with foreign keys on, as the command line has them."""
    with closing(apsw.Connection(str(file))) as connection:
        connection.pragma("foreign_keys", True)
        with write_session(Database(connection)):
            pass


def fetch_pages(file, pages, **config):
    """Return the response for each of `pages`, which are relative to the gallery, from a read-only Datasette."""

    async def fetch_responses():
        options = {"config" if datasette_version >= "1" else "metadata": config}
        datasette = Datasette(immutables=[str(file)], settings={"sql_time_limit_ms": 600_000}, **options)
        responses = []
        for page in pages:
            url = page if page.startswith("/") else f"/-/cbir/photos/{page}"
            while b"data-poll-url" in (response := await datasette.client.get(url)).content:  # A job is running.
                await asyncio.sleep(0.01)
            responses.append(response)
        return responses

    return asyncio.run(fetch_responses())


@for_older_formats
def test_migrated_schema_equals_new_schema(file, connect):
    sqlcbir.Collection(connection := connect(file)).train()
    assert read_schema(connection) == read_new_schema()


@for_older_formats
def test_migration_preserves_rows_and_user_objects(file):
    execute_script(file, USER_SCHEMA)
    old_schema, old_rows = dump_database(file)
    migrate_database(file)
    new_schema, new_rows = dump_database(file)

    format_names = read_new_schema().keys()
    assert {item for item in old_schema if item[1] not in format_names} <= set(new_schema)
    assert execute_script(file, "PRAGMA user_version; PRAGMA foreign_key_check") == [(7,)]
    changed_keys = {key for key, _ in set(old_rows.pop("cbir_meta")) - set(new_rows["cbir_meta"])}
    assert changed_keys == {"format"}
    assert [row[:6] for row in new_rows["cbir_failures"]] == [row[:6] for row in old_rows.pop("cbir_failures")]
    del old_rows["cbir_packed"]  # Derived.
    for table, rows in old_rows.items():
        assert [new_row[: len(row)] for new_row, row in zip(new_rows[table], rows, strict=True)] == rows, table


@for_older_formats
@pytest.mark.parametrize("table", ["cbir_keywords", "CBIR_Trash"])
def test_user_table_with_a_new_name_blocks_migration(file, connect, table):
    execute_script(file, f"CREATE TABLE {table} (image_id, note); INSERT INTO {table} VALUES (-1, 'mine')")
    content, collection = file.read_bytes(), sqlcbir.Collection(connect(file))
    with pytest.raises(DatabaseError, match=f"your table {table.lower()}. Rename"):
        collection.train()
    assert len(collection.search(color="red", k=3)) == 3
    assert file.read_bytes() == content


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(("version", "journal_mode"), [(1, "delete"), (2, "wal")])
def test_migration_is_atomic_under_kill_and_full_disk(file, journal_mode):
    execute_script(file, f"PRAGMA journal_mode = {journal_mode}; {USER_SCHEMA}")
    content, old_dump = file.read_bytes(), dump_database(file)
    command = [sys.executable, Path(__file__).parent / "support/migration_crash_worker.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:

        def run_migration(fault):
            file.write_bytes(content)
            print(fault, file=worker.stdin, flush=True)
            response = worker.stdout.readline().strip()
            assert dump_database(file) == (old_dump if response == "failed" else new_dump), fault
            return response

        print("none 0", file=worker.stdin, flush=True)
        step_count, new_dump, size = int(worker.stdout.readline()), dump_database(file), file.stat().st_size
        assert ("format", FORMAT_VERSION) in new_dump[1]["cbir_meta"]
        assert {run_migration(f"kill {step_count * index // 20}") for index in range(20)} == {"failed"}
        assert {run_migration(f"full {size * index // 10}") == "failed" for index in range(12)} == {True, False}


@for_older_formats
def test_commands_give_the_same_output_before_and_after_migration(file, run_cli):
    def run_commands():
        results = [run_cli(*shlex.split(command)) for command in READ_COMMANDS]
        assert [result.stderr for result in results if result.exit_code] == []
        return [result.stdout for result in results]

    content, outputs = file.read_bytes(), run_commands()
    assert file.read_bytes() == content
    migrate_database(file)
    assert run_commands() == outputs


@pytest.mark.parametrize("version", [1])
@pytest.mark.parametrize(
    ("option", "remedy"),
    [
        ("--match=rose", "ingest DB DIR --metadata"),
        ("--near=1,2,3", "ingest DB DIR --metadata"),
        ("--where=iso > 100", "ingest DB DIR --metadata"),
        ("--sort=sharpness", "ingest DB`"),
    ],
)
def test_filter_on_absent_data_names_the_remedy(file, run_cli, option, remedy):
    result = run_cli("list", file, option)
    assert (result.exit_code, remedy in result.stderr) == (1, True)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_read_only_database_is_served_unmodified(file):
    ((image_id,),) = execute_script(file, "SELECT id FROM cbir_images WHERE path = 'images/sunset.jpg'")
    content, pages = file.read_bytes(), [page.format(id=image_id) for page in READ_PAGES]
    assert [response.status_code for response in fetch_pages(file, pages)] == [200] * len(pages)
    assert file.read_bytes() == content


@pytest.mark.parametrize("version", [2])
def test_private_table_stays_private_after_migration(file):
    """The images 12 and 13 belong to the table `objects`."""
    pages = ["search.json?id=3", "thumbnail/12", "/photos/cbir_images.json", "/photos/cbir_metadata_fts_content.json"]
    config = {"databases": {"photos": {"allow_sql": False, "tables": {"objects": {"allow": False}}}}}
    for is_migrated in False, True:
        if is_migrated:
            migrate_database(file)
        search, *other_responses = fetch_pages(file, pages, **config)
        assert sorted(match["id"] for match in search.json()["matches"]) == list(range(1, 12))
        assert [response.status_code for response in other_responses] == [404, 403, 403 if is_migrated else 404]


@pytest.mark.parametrize("version", [2])
def test_page_filter_on_absent_metadata_names_the_remedy_before_and_after_migration(file):
    pages = [f"search.json?id=3&{argument}" for argument in ("match=rose", "camera=One", "rating=3")]
    responses = fetch_pages(file, pages)
    migrate_database(file)
    for response in *responses, *fetch_pages(file, pages):
        assert (response.status_code, "ingest DB DIR --metadata" in response.json()["error"]) == (400, True)
