"""Calls functions in child processes, for comparisons of thumbnails, which hold the GIL for most of their time."""

import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from sqlcbir.concurrency import CPU_COUNT, start_python_process

# A worker holds the decodes of a few files, which take about 200 MB for 12-megapixel photos.
WORKER_COUNT = min(8, CPU_COUNT)


class ProcessPool:
    """Starts a child for each concurrent caller. Unlike `multiprocessing`, it does not import the main module again."""

    def __init__(self) -> None:
        self._is_enabled = WORKER_COUNT > 1
        self._children: list[subprocess.Popen[bytes]] = []
        self._idle_children = deque[subprocess.Popen[bytes]]()

    def call_function[*Arguments, Result](self, function: Callable[[*Arguments], Result], *args: *Arguments) -> Result:
        """Return `function(*args)`, which must have no side effects. Once a child fails, all calls run locally."""
        if self._is_enabled:
            try:
                child = self._acquire_child()
                assert child.stdin
                assert child.stdout
                child.stdin.write(pickle.dumps((function, args)))
                child.stdin.flush()
                result: Result = pickle.load(child.stdout)
                self._idle_children.append(child)
                return result
            except OSError, EOFError, ValueError, pickle.UnpicklingError:
                self._is_enabled = False
        return function(*args)

    def close(self) -> None:
        """Terminate the children."""
        self._is_enabled = False
        for child in self._children:
            with suppress(OSError), child:
                child.kill()

    def _acquire_child(self) -> subprocess.Popen[bytes]:
        with suppress(IndexError):
            return self._idle_children.pop()
        # If a call raises, the child exits, and the parent repeats the call and reports the error.
        self._children.append(child := start_python_process(__name__, "serve_calls", subprocess.DEVNULL))
        return child


def serve_calls() -> None:
    """Run the calls that the parent writes to standard input, until it closes the pipe."""
    with suppress(EOFError):
        while True:
            function, args = pickle.load(sys.stdin.buffer)
            sys.stdout.buffer.write(pickle.dumps(function(*args)))
            sys.stdout.buffer.flush()
