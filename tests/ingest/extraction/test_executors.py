import json
import multiprocessing
import subprocess
import sys
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from contextlib import ExitStack

import pytest

import sqlcbir
from sqlcbir.errors import CbirError
from tests.support.ingest_fixtures import (
    count_stored_images,
    dump_database,
    encode_block_image,
    start_ingest,
    wait_until,
    write_file,
    write_numbered_images,
)
from tests.support.synthetic_images import make_shapes_image


class RemoteExecutorStub(Executor):
    """Runs each task synchronously with `photo_directory` renamed, to emulate a worker without access to the files."""

    def __init__(self, photo_directory, executor):
        self.photo_directory, self.executor = photo_directory, executor

    def submit(self, task, *arguments):
        hidden_directory = self.photo_directory.rename(self.photo_directory.with_name("hidden"))
        future = self.executor.submit(task, *arguments)
        future.result()
        hidden_directory.rename(self.photo_directory)
        return future


class FailingExecutor(Executor):
    def submit(self, task, *arguments):
        future = Future()
        future.set_exception(ConnectionError("the cluster is gone"))
        return future


def test_executor_needs_no_file_access(library):
    write_numbered_images(library.photo_directory, 20)
    assert library.ingest(executor=RemoteExecutorStub(library.photo_directory, library.executor)) == {"added": 20}


def test_executor_error_is_raised_without_recording_file_failure(library):
    library.write_images(a=1)
    with pytest.raises(CbirError, match=r"the cluster is gone.*resume"):
        library.ingest(executor=FailingExecutor())
    assert library.ingest() == {"added": 1}


def test_decoder_crash_does_not_break_process_pool(library, faulty_decoder):
    library.write_images(a=1, b=encode_block_image(2) + b"CRASH", c=3)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert library.ingest(executor=pool) == {"added": 2, "failed": 1}


def test_dask_ingest_matches_local_ingest_after_worker_loss(library, tmp_path):
    distributed = pytest.importorskip("distributed", reason="needs the cluster extra")
    write_numbered_images(library.photo_directory, 700)
    write_file(library.photo_directory / "bad.jpg", b"not a picture")
    scheduler_file = tmp_path / "scheduler.json"
    remote_database = library.base_directory / "remote.db"

    with ExitStack() as stack:

        def start_dask(*arguments):
            options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
            command = [sys.executable, "-m", "dask", *arguments, *options, "--scheduler-file", scheduler_file]
            process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path))
            stack.callback(process.kill)
            return process

        start_dask("scheduler", "--port", "0")
        worker_options = ["--nthreads", "1", "--no-nanny", "--local-directory", tmp_path]
        workers = {name: start_dask("worker", "--name", name, *worker_options) for name in ("target", "survivor")}
        library.ingest()
        client = stack.enter_context(distributed.Client(scheduler_file=scheduler_file, set_as_default=False))
        client.wait_for_workers(2, timeout=120)

        def is_target_busy(dask_scheduler):
            return any(worker.processing for worker in dask_scheduler.workers.values() if worker.name == "target")

        address = client.scheduler.address
        ingest_process = stack.enter_context(
            start_ingest(remote_database, library.photo_directory, "--scheduler", address, "--json")
        )
        stack.callback(ingest_process.kill)
        wait_until(lambda: count_stored_images(remote_database) and client.run_on_scheduler(is_target_busy))
        workers["target"].kill()
        assert count_stored_images(remote_database) < 700
        stdout, stderr = ingest_process.communicate(timeout=120)

    assert (ingest_process.returncode, json.loads(stdout)["added"]) == (0, 700), stderr
    assert dump_database(remote_database) == dump_database(library.database_path)


def test_subprocess_features_equal_thread_features(tmp_path, connect, monkeypatch):
    from sqlcbir.descriptors import extract
    from sqlcbir.ingest.extraction import pool as pool_module

    for seed in range(20):
        make_shapes_image(seed).save(tmp_path / f"{seed}.png")

    def ingest_rows():
        connection = connect()
        sqlcbir.Collection(connection).ingest(tmp_path, workers=2)
        return connection.execute("SELECT id, path, features FROM cbir_images").fetchall()

    expected = ingest_rows()
    monkeypatch.setattr(pool_module, "_SUBPROCESS_EXTRACTION_THRESHOLD", 10)
    monkeypatch.setattr(extract, "extract_features", None)  # Makes extraction fail in this process.
    assert len(expected) == 20
    assert ingest_rows() == expected
