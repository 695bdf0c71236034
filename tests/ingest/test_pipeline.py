import hashlib
import io
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import apsw
import pytest
from PIL import Image

import sqlcbir
from sqlcbir.errors import DatabaseError, OptionError
from tests.support.ingest_fixtures import (
    PhotoLibrary,
    dump_database,
    encode_block_image,
    write_file,
    write_numbered_images,
)


def test_ingest_populates_all_image_tables(library):
    file = library.photo_directory / "flag.png"
    flag = Image.new("RGB", (80, 40), "#ff0000")
    flag.paste("#0000ff", (60, 0, 80, 40))
    flag.save(file)

    assert library.ingest(executor=None) == {"added": 1}

    content = file.read_bytes()
    assert library.query("SELECT path, width, height, size, hash, vq_code, features FROM cbir_images") == [
        ("photos/flag.png", 80, 40, len(content), hashlib.sha256(content).digest()[:16], 0, sqlcbir.features(file))
    ]
    assert library.query("SELECT image_id, rank, share, hex FROM cbir_clusters") == [
        (1, 1, 0.75, "#ff0000"),
        (1, 2, 0.25, "#0000ff"),
    ]
    # The green channel is zero, so its centroids are the quadrant centers, half the width apart.
    assert library.query("SELECT g12 FROM cbir_centroids") == [(pytest.approx(40 / (80**2 + 40**2) ** 0.5, 1e-3),)]
    [(thumbnail,)] = library.query("SELECT jpeg FROM cbir_thumbnails")
    assert Image.open(io.BytesIO(thumbnail)).size == (80, 40)


def test_ids_follow_sorted_paths_with_multiple_workers(library):
    names = [
        "a b.jpg",
        "a.jpg",
        "a/b/c.jpg",
        "a/z.jpg",
        "a0.jpg",
        *(f"m/{index:02}.jpg" for index in range(60)),
        "é.jpg",
    ]
    for seed, name in enumerate(reversed(names)):
        write_file(library.photo_directory / name, seed)
    library.ingest(executor=None, workers=3)
    rows = library.query("SELECT id, path, features FROM cbir_images ORDER BY id")
    assert rows == [
        (image_id, f"photos/{name}", sqlcbir.features(library.photo_directory / name))
        for image_id, name in enumerate(sorted(names), start=1)
    ]


def test_unchanged_rescan_writes_nothing_and_loads_no_kernels(library):
    library.write_images(a=1, b=2, bad=b"not a picture")
    library.ingest()
    expected_bytes = library.database_path.read_bytes()
    script = """if True:
        import sys, apsw, sqlcbir
        sys.addaudithook(lambda event, _: event == "subprocess.Popen" and sys.exit("a worker was started"))
        report = sqlcbir.Collection(apsw.Connection("photos.db")).ingest("photos")
        print(report.unchanged, report.failed, "numba" in sys.modules)"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=library.base_directory, text=True)
    assert output.split() == ["2", "1", "False"]
    assert library.database_path.read_bytes() == expected_bytes


def test_edited_file_keeps_id_and_replaces_all_derived_data(library, tmp_path):
    library.write_images(a=1, b=2)
    library.ingest()
    library.write_images(a=3)
    assert library.ingest() == {"changed": 1, "unchanged": 1}

    with closing(apsw.Connection(str(library.base_directory / "fresh.db"))) as connection:
        PhotoLibrary(library.base_directory, connection).ingest()
    assert dump_database(library.database_path) == dump_database(library.base_directory / "fresh.db")


def test_touched_file_is_not_decoded_again(library):
    library.write_images(a=1)
    library.ingest()
    library.write_images(a=1)
    stages = set()
    assert library.ingest(progress=lambda stage, done, total: stages.add(stage)) == {"unchanged": 1}
    assert "Comparing" in stages
    assert "Extracting" not in stages
    assert library.query("SELECT mtime_ns FROM cbir_images") == [
        ((library.photo_directory / "a.jpg").stat().st_mtime_ns,)
    ]


def test_thumbnails_are_backfilled_and_deleted_when_stale(library):
    library.write_images(a=1, b=2)
    library.ingest(thumbnails=False)
    assert library.query("SELECT image_id FROM cbir_thumbnails") == []
    assert library.ingest() == {"unchanged": 2}
    assert library.query("SELECT image_id FROM cbir_thumbnails") == [(1,), (2,)]
    library.write_images(a=3)
    assert library.ingest(thumbnails=False) == {"changed": 1, "unchanged": 1}
    assert library.query("SELECT image_id FROM cbir_thumbnails") == [(2,)]


@pytest.mark.parametrize(
    "relocate", [shutil.move, lambda old, new: shutil.copytree(old, new, copy_function=shutil.copy)]
)
def test_rows_are_unchanged_after_relocating_database_with_images(library, tmp_path, relocate):
    library.write_images(a=1, b=2)
    library.ingest()
    library.connection.close()
    relocate(library.base_directory, tmp_path / "elsewhere")
    with closing(apsw.Connection(str(tmp_path / "elsewhere/photos.db"))) as connection:
        assert PhotoLibrary(tmp_path / "elsewhere", connection).ingest() == {"unchanged": 2}


def test_progress_increases_from_zero_to_total(library):
    write_numbered_images(library.photo_directory, 40)
    calls = []
    library.ingest(progress=lambda *call: calls.append(call))
    progress_counts = [(done, total) for stage, done, total in calls if stage == "Extracting"]
    assert progress_counts == sorted(progress_counts)
    assert (progress_counts[0], progress_counts[-1]) == ((0, 40), (40, 40))


@pytest.mark.parametrize("connect", [apsw.Connection, sqlite3.connect])
def test_ingest_does_not_commit_caller_transaction(library, connect, monkeypatch):
    library.write_images(a=1, b=2)
    monkeypatch.chdir(library.base_directory)
    with closing(connect(":memory:")) as connection:
        memory_library = PhotoLibrary(library.base_directory, connection)
        memory_library.executor = library.executor
        connection.execute("BEGIN")
        assert memory_library.ingest() == {"added": 2}
        assert memory_library.get_ids() == {"a": 1, "b": 2}
        connection.execute("ROLLBACK")
        assert memory_library.query("SELECT name FROM sqlite_schema") == []


@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_ingest_preserves_journal_mode_and_checkpoints_wal(library, tmp_path, mode):
    library.connection.pragma("journal_mode", mode)
    library.write_images(a=1, b=2)
    library.ingest()
    assert library.connection.pragma("journal_mode") == mode
    assert len(dump_database(shutil.copy(library.database_path, tmp_path / "alone.db"))[0]) == 2


def test_ingest_succeeds_with_open_cursor(library):
    library.connection.pragma("journal_mode", "wal")
    library.write_images(a=1)
    library.connection.execute("CREATE TABLE folders AS SELECT 'photos' AS name UNION ALL SELECT 'photos'")
    reports = [
        library.ingest(library.base_directory / name) for (name,) in library.connection.execute("SELECT * FROM folders")
    ]
    assert reports == [{"added": 1}, {"unchanged": 1}]


def test_ingest_and_prune_in_utf16_database(library):
    library.connection.pragma("encoding", "UTF-16le")
    library.write_images(a=1, ā=2, 写=3)
    write_file(library.base_directory / "photosį/other.jpg", 4)
    library.ingest(library.base_directory / "photosį")
    library.ingest()
    (library.photo_directory / "ā.jpg").unlink()
    assert library.ingest(prune=True) == {"unchanged": 2, "missing": 1, "pruned": 1}


@pytest.mark.parametrize("launch_mode", ["script", "stdin"])
def test_ingest_runs_from_script_without_main_guard(library, launch_mode):
    library.write_images(a=1)
    program = 'import apsw, sqlcbir\nprint(sqlcbir.Collection(apsw.Connection("other.db")).ingest("photos").added)'
    script = write_file(library.base_directory / "script.py", program.encode())
    command = [sys.executable, str(script) if launch_mode == "script" else "-"]
    result = subprocess.run(command, input=program, cwd=library.base_directory, capture_output=True, text=True)
    assert (result.stdout, result.stderr, result.returncode) == ("1\n", "", 0)


def test_newer_format_is_rejected_without_modification(library):
    library.write_images(a=1)
    library.ingest()
    library.connection.execute("UPDATE cbir_meta SET value = 99 WHERE key = 'format'")
    expected_bytes = library.database_path.read_bytes()
    library.write_images(b=2)
    with pytest.raises(DatabaseError, match="format 99"):
        library.ingest()
    assert library.database_path.read_bytes() == expected_bytes


@pytest.mark.parametrize(
    ("paths", "options", "message"),
    [
        (["nowhere"], {}, "no directory or file nowhere"),
        ([""], {}, "no directory or file"),
        ([], {}, "at least one"),
        ([encode_block_image(1)], {}, "got bytes"),
        ([os.curdir], {"workers": 0}, "workers"),
    ],
)
def test_invalid_arguments_are_rejected_before_any_write(library, paths, options, message):
    with pytest.raises(OptionError, match=message):
        library.collection.ingest(*paths, **options)
    assert library.query("SELECT name FROM sqlite_schema") == []


def test_sample_files_are_ingested(library, dataset_directory):
    report = library.ingest(dataset_directory / "formats", dataset_directory / "camera")
    assert report["added"] > 200
    # This file is truncated before its first pixel.
    failed_rows = library.query("SELECT path FROM cbir_failures WHERE kind != 'unsupported'")
    assert [os.path.basename(path) for (path,) in failed_rows] == ["ultrahdr.jpg"]
