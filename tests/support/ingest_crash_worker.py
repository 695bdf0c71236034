"""Subprocess of the SIGKILL test: for each number on stdin, runs an ingest that is killed at that SQLite step.

Each ingest is a fork of this process, so the kernels load once instead of twenty times. The output is the step count if
the ingest finished, and otherwise the negated signal number.
"""

import itertools
import os
import signal
import sys

import apsw
import numpy as np

import sqlcbir
from sqlcbir.ingest.extraction import pool


def run_ingest(kill_step):
    step_counter = itertools.count()
    connection = apsw.Connection("photos.db")
    connection.pragma("cache_size", 1)  # Makes uncommitted transactions spill to the file, as large transactions do.
    connection.set_progress_handler(lambda: next(step_counter) == kill_step and signal.raise_signal(signal.SIGKILL), 20)
    sqlcbir.Collection(connection).ingest("photos", workers=1)
    return next(step_counter)


if __name__ == "__main__":
    pool.ROWS_PER_TRANSACTION = 16
    sqlcbir.Collection(apsw.Connection(":memory:")).add([("loads the kernels", np.zeros((8, 8, 3), np.uint8))])
    for line in sys.stdin:
        if not os.fork():
            print(run_ingest(int(line)), flush=True)
            os._exit(0)
        if exit_code := os.waitstatus_to_exitcode(os.wait()[1]):
            print(exit_code, flush=True)
