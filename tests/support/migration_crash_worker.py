"""A subprocess of the migration tests. For each line on stdin, it migrates photos.db with an injected fault.

"kill N" sends SIGKILL at step N of SQLite's progress handler, and "full N" limits every file to N bytes. It prints the
step count if the migration finished, and otherwise "failed". Each migration runs in a fork, to avoid Python's startup.
"""

import itertools
import os
import resource
import signal
import sys

import apsw

from sqlcbir.errors import DatabaseError
from sqlcbir.store.database import Database
from sqlcbir.store.schema import ensure_collection


def run_migration(fault, threshold):
    step_counter, connection = itertools.count(), apsw.Connection("photos.db")
    connection.pragma("cache_size", 1)  # Unfinished transactions spill into the file, as large ones do.
    if fault == "full":
        resource.setrlimit(resource.RLIMIT_FSIZE, (threshold, threshold))
    fatal_step = threshold if fault == "kill" else None
    connection.set_progress_handler(lambda: next(step_counter) == fatal_step and signal.raise_signal(signal.SIGKILL), 5)
    ensure_collection(Database(connection))
    return next(step_counter)


if __name__ == "__main__":
    for line in sys.stdin:
        if not os.fork():
            try:
                print(run_migration(line.split()[0], int(line.split()[1])), flush=True)
            except DatabaseError:
                os._exit(1)
            os._exit(0)
        if os.wait()[1]:
            print("failed", flush=True)
