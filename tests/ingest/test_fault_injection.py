import json
import os
import random
import signal
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import apsw
import pytest

from sqlcbir.errors import DatabaseError
from sqlcbir.ingest.extraction import pool
from tests.support.ingest_fixtures import (
    count_stored_images,
    dump_database,
    encode_block_image,
    start_ingest,
    wait_until,
    write_numbered_images,
)

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals")

PARTIAL_ROWS_SQL = """
    SELECT id FROM cbir_images WHERE id NOT IN (
        SELECT image_id FROM cbir_clusters
        INTERSECT SELECT image_id FROM cbir_centroids
        INTERSECT SELECT image_id FROM cbir_thumbnails
    )"""


def assert_database_consistent(database_path):
    with closing(sqlite3.connect(database_path)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert connection.execute("PRAGMA foreign_key_check").fetchall() == []
        if connection.execute("SELECT 1 FROM sqlite_schema").fetchall():
            assert connection.execute(PARTIAL_ROWS_SQL).fetchall() == []


def is_running(pid):
    """Return True if the process `pid` exists and is not a zombie."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@posix_only
def test_ingest_resumes_after_sigkill_without_data_loss(tmp_path):
    write_numbered_images(tmp_path / "photos", 48)
    database_path = tmp_path / "photos.db"
    command = [sys.executable, Path(__file__).parents[1] / "support/ingest_crash_worker.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as runner:

        def run_ingest(kill_step):
            print(kill_step, file=runner.stdin, flush=True)
            return int(runner.stdout.readline())

        step_count = run_ingest(-1)
        expected = dump_database(database_path)
        database_path.unlink()

        rng, counts_after_kill = random.Random(0), []
        while len(counts_after_kill) < 20:
            outcome = run_ingest(rng.randrange(step_count // 2))
            assert_database_consistent(database_path)
            if outcome < 0:
                assert outcome == -signal.SIGKILL
                counts_after_kill.append(count_stored_images(database_path))
            else:
                assert dump_database(database_path) == expected
                database_path.unlink()
        assert run_ingest(-1) > 0
    assert dump_database(database_path) == expected
    assert any(0 < count < 48 for count in counts_after_kill)


@pytest.mark.skipif(sys.platform != "linux", reason="looks for processes in /proc")
def test_sigint_terminates_hung_worker(library, faulty_decoder):
    write_numbered_images(library.photo_directory, 16)
    library.write_images(z=encode_block_image(99) + b"HANG")
    with start_ingest(library.database_path, library.photo_directory, "--workers", 2) as process:
        wait_until(lambda: (faulty_decoder / "hanging").exists() and count_stored_images(library.database_path) == 16)
        process.send_signal(signal.SIGINT)
        _, stderr = process.communicate(timeout=20)
    assert process.returncode == 130
    assert "resume" in stderr
    assert "Traceback" not in stderr
    worker_pids = [int(pid_file.stem) for pid_file in faulty_decoder.glob("*.pid")]
    assert worker_pids
    assert not any(map(is_running, worker_pids))
    assert library.query("SELECT * FROM cbir_failures") == []


@pytest.mark.skipif(sys.platform != "linux", reason="looks for processes in /proc")
def test_workers_exit_when_parent_is_killed(library, faulty_decoder):
    write_numbered_images(library.photo_directory, 300)
    with start_ingest(library.database_path, library.photo_directory) as process:
        wait_until(lambda: any(faulty_decoder.glob("*.pid")))
        process.kill()
    wait_until(lambda: not any(is_running(int(pid_file.stem)) for pid_file in faulty_decoder.glob("*.pid")))


def test_full_disk_raises_error_and_keeps_committed_rows(library, monkeypatch):
    monkeypatch.setattr(pool, "ROWS_PER_TRANSACTION", 16)
    write_numbered_images(library.photo_directory, 1)
    library.ingest()
    write_numbered_images(library.photo_directory, 200)
    library.connection.pragma("max_page_count", library.connection.pragma("page_count") + 12)
    with pytest.raises(DatabaseError, match=r"full\. Free some space"):
        library.ingest()
    assert_database_consistent(library.database_path)
    committed_count = count_stored_images(library.database_path)
    assert 1 < committed_count < 200

    library.connection.pragma("max_page_count", 10**6)
    assert library.ingest() == {"added": 200 - committed_count, "unchanged": committed_count}


def test_concurrent_ingests_store_each_file_once(library):
    write_numbered_images(library.photo_directory, 300)
    processes = [
        start_ingest(library.database_path, library.photo_directory, "--workers", 1, "--json") for _ in range(2)
    ]
    reports = [json.loads(process.communicate()[0]) for process in processes]
    assert [report["added"] + report["unchanged"] for report in reports] == [300, 300]
    assert sum(report["added"] for report in reports) == 300
    assert library.get_ids() == {f"{index:04}": index + 1 for index in range(300)}
    assert library.query("SELECT id FROM cbir_images WHERE vq_code IS NULL") == []
    assert_database_consistent(library.database_path)


def test_ingest_waits_for_reader_without_busy_timeout(library):
    library.write_images(a=1)
    library.ingest()
    library.write_images(b=2)
    with closing(apsw.Connection(str(library.database_path))) as reader:
        reader.execute("BEGIN; SELECT count(*) FROM cbir_images").fetchall()
        commit_timer = threading.Timer(0.3, reader.execute, ["COMMIT"])
        commit_timer.start()
        assert library.ingest() == {"added": 1, "unchanged": 1}
        commit_timer.join()
