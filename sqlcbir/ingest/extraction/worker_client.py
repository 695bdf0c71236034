"""Client of the decoder subprocess, which limits a codec crash or hang to one file.

A library cannot use `multiprocessing` for this: it either forks or re-executes the caller's script.
"""

import pickle
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, cast

from sqlcbir.concurrency import start_python_process
from sqlcbir.errors import CbirError
from sqlcbir.filesystem.content import FileFailure
from sqlcbir.ingest.extraction.worker import READY_MESSAGE, ExtractionResult, ExtractionTask

# Several times the decode time of the slowest image within the pixel limit.
DECODE_TIMEOUT_SECONDS = 120.0
# Startup takes under a second, unless the libraries are loaded from a slow network share.
STARTUP_TIMEOUT_SECONDS = 60.0


class _WorkerProcess:
    """A running `worker.py`. It is killed by `terminate()` or when this object is garbage collected."""

    def __init__(self) -> None:
        process = start_python_process(ExtractionTask.__module__, "serve_requests")
        self.requests = cast(IO[bytes], process.stdin)
        self.responses = cast(IO[bytes], process.stdout)
        self.is_ready = False
        self.kill = process.kill
        self.terminate = weakref.finalize(self, _terminate_process, process)

    def send_request(self, request: object) -> list[ExtractionResult] | None:
        """Send `request` and return the response, or None if the process died."""
        if not self.is_ready:
            watchdog = threading.Timer(STARTUP_TIMEOUT_SECONDS, self.kill)
            watchdog.daemon = True
            watchdog.start()
            # Python's startup files may print before the worker redirects its stdout.
            self.is_ready = any(line.endswith(READY_MESSAGE) for line in self.responses)
            watchdog.cancel()
        try:
            pickle.dump(request, self.requests, protocol=5)
            self.requests.flush()
            return cast(list[ExtractionResult], pickle.load(self.responses))
        except OSError, EOFError, pickle.UnpicklingError:
            return None
        except BaseException:
            self.kill()  # A partly written request or a partly read response would deadlock the next call.
            raise


def _terminate_process(process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), process:  # Closing a broken pipe raises.
        process.kill()


class DecoderClient:
    """Manages one worker process for one thread. Only `interrupt` may be called from another thread.

    If `extracts_features` is true, the worker also runs `finish_extraction`.
    """

    def __init__(self, extracts_features: bool = False) -> None:
        self._extracts_features = extracts_features
        self._worker: _WorkerProcess | None = None
        self._is_interrupted = False
        self._lock = threading.Lock()

    def decode_batch(self, tasks: Sequence[ExtractionTask]) -> list[ExtractionResult]:
        """Return one result per element of `tasks`, restarting the worker after a crash or a timeout."""
        results = self._try_decode(tasks, DECODE_TIMEOUT_SECONDS / 4)
        if not isinstance(results, FileFailure):
            return results
        # Retrying individually isolates the faulty file, and clears files of a batch that was only slow or killed
        # externally.
        attempts = (self._try_decode([task], DECODE_TIMEOUT_SECONDS) for task in tasks)
        return [attempt if isinstance(attempt, FileFailure) else attempt[0] for attempt in attempts]

    def interrupt(self) -> None:
        """Make the running `decode_batch` call, and every later one, raise `InterruptedError` immediately."""
        with self._lock:
            self._is_interrupted = True
            if self._worker:
                self._worker.kill()

    def close(self) -> None:
        """Terminate the worker process, if there is one."""
        with self._lock:
            if self._worker:
                self._worker.terminate()
            self._worker = None

    def _try_decode(
        self, tasks: Sequence[ExtractionTask], timeout_seconds: float
    ) -> list[ExtractionResult] | FileFailure:
        """Send one request. Return a single failure if the worker crashes or exceeds `timeout_seconds`."""
        with self._lock:
            if self._is_interrupted:
                raise InterruptedError
            worker = self._worker = self._worker or _WorkerProcess()
        start_time = time.monotonic()
        results = worker.send_request((tasks, self._extracts_features, timeout_seconds))
        if results is not None:
            return results
        self.close()
        if not worker.is_ready:
            raise CbirError(
                f"A worker did not start within {STARTUP_TIMEOUT_SECONDS:g} seconds. "
                f"Check that {sys.executable} can import sqlcbir."
            )
        if time.monotonic() - start_time >= timeout_seconds:
            return FileFailure("hung", f"Decoding took over {timeout_seconds:g} seconds. The file may be damaged.")
        return FileFailure("crashed", "The decoder crashed. The file may be damaged, or too large for the memory.")
