"""Reuses decoder subprocesses across ingests. Starting one takes 0.3 s, which is most of a small ingest's time."""

import sys
import threading

import pytest

from sqlcbir.ingest.extraction import worker_client

_WorkerProcess = worker_client._WorkerProcess


class PooledWorkerProcess:
    """A replacement for `_WorkerProcess` that takes a real one from `idle_processes` for each request."""

    def __init__(self, idle_processes):
        self._idle_processes, self._busy_process, self._lock = idle_processes, None, threading.Lock()
        self.is_ready = False

    def send_request(self, request):
        with self._lock:
            try:
                process = self._busy_process = self._idle_processes.pop()
            except IndexError:
                process = self._busy_process = _WorkerProcess()
        results = process.send_request(request)
        with self._lock:
            if results is not None and self._busy_process:
                self._idle_processes.append(process)
            self._busy_process, self.is_ready = None, process.is_ready
        return results

    def kill(self):
        with self._lock:
            if self._busy_process:
                self._busy_process.kill()
            self._busy_process = None

    terminate = kill


@pytest.fixture(scope="session", autouse=True)
def _pooled_decoders():
    """Pool the decoders, except while `sys.path` is patched: a decoder inherits it, with any `sitecustomize`."""
    idle_processes, initial_path = [], list(sys.path)

    def create_worker_process():
        return PooledWorkerProcess(idle_processes) if sys.path == initial_path else _WorkerProcess()

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(worker_client, "_WorkerProcess", create_worker_process)
        yield


@pytest.fixture
def unpooled_decoders(monkeypatch):
    """Make each ingest start and terminate its own decoders, as it does outside the tests."""
    monkeypatch.setattr(worker_client, "_WorkerProcess", _WorkerProcess)
