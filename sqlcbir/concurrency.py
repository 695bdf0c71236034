"""Threads and child processes. Decoding and comparison scale with threads: Pillow and kernels release the GIL."""

import os
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

CPU_COUNT = os.process_cpu_count() or 1
_DEFAULT_WORKER_COUNT = min(4, CPU_COUNT)  # Limited because each thread holds one or two decoded photos.


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: int = _DEFAULT_WORKER_COUNT
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items` in order, computed on `workers` threads.

    `items` is consumed on the calling thread, at most 2 · `workers` ahead of the results, which bounds memory use.
    """
    if workers == 1:
        yield from map(function, items)
        return
    executor = ThreadPoolExecutor(workers, "sqlcbir")
    try:
        yield from executor.map(function, items, buffersize=2 * workers)
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


@cache
def _get_shared_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(1, CPU_COUNT - 1), "sqlcbir-shared")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_shared_pool.cache_clear)  # A child has none of the pool's threads.


def distribute_items[Item](consumers: Sequence[Callable[[Item], object]], items: Iterable[Item]) -> None:
    """Pass each of `items` to one of `consumers`. The first runs on the calling thread, the rest in a shared pool.

    The caller never waits for a free thread: if the pool is busy, the first consumer gets all the items.
    """
    pending_items = deque(items)

    def consume_items(consumer: Callable[[Item], object]) -> None:
        try:
            while True:
                try:
                    item = pending_items.popleft()
                except IndexError:
                    return
                consumer(item)
        finally:
            pending_items.clear()  # After an exception, this stops the other threads.

    futures = []
    try:
        for consumer in consumers[1:]:
            futures.append(_get_shared_pool().submit(consume_items, consumer))
    except RuntimeError:
        if threading.main_thread().is_alive():  # After the main thread has ended, a pool accepts no work.
            raise
    consume_items(consumers[0])
    for future in futures:
        if not future.cancel():
            future.result()


def start_python_process(module: str, function: str, stderr: int | None = None) -> subprocess.Popen[bytes]:
    """Start an interpreter that calls `function` of `module`, with pipes for its standard input and output."""
    return subprocess.Popen(
        # With -m, the module's classes would be pickled as those of `__main__`.
        [sys.executable, "-P", "-c", f"from {module} import {function}; {function}()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
        # NumPy would otherwise start one BLAS thread per core in each process.
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
        # Only the parent receives Ctrl-C, and it terminates its children. Windows needs `creationflags` for this.
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )
