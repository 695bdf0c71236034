import os
import subprocess
import sys
import threading

import pytest

from sqlcbir import concurrency
from sqlcbir.concurrency import distribute_items

TWO_THREAD_SCRIPT = """
import os, threading
from sqlcbir.concurrency import distribute_items

def run_on_two_threads():
    barrier = threading.Barrier(2, timeout=20)
    distribute_items([lambda _: barrier.wait()] * 2, range(2))

run_on_two_threads()
if not os.fork():
    run_on_two_threads()
    print("child", flush=True)
    os._exit(0)
os.wait()
threading.Thread(target=lambda: (threading.main_thread().join(), distribute_items([print] * 2, ["shutdown"]))).start()
"""


def test_each_item_is_consumed_once():
    results = [], [], []
    distribute_items([result.append for result in results], range(10_000))
    assert sorted(item for result in results for item in result) == list(range(10_000))


def test_caller_does_not_wait_for_busy_pool():
    release, consumed = threading.Event(), []
    blockers = [concurrency._get_shared_pool().submit(release.wait, 20) for _ in range(concurrency.CPU_COUNT)]
    distribute_items([consumed.append, pytest.fail], range(5))
    release.set()
    assert all(blocker.result() for blocker in blockers)
    assert consumed == list(range(5))


def test_pool_thread_exception_propagates():
    barrier = threading.Barrier(2, timeout=20)

    def raise_error(item):
        barrier.wait()
        raise ValueError(item)

    with pytest.raises(ValueError, match=r"\d"):
        distribute_items([lambda _: barrier.wait(), raise_error], range(2))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs os.fork")
def test_works_after_fork_and_at_shutdown():
    result = subprocess.run([sys.executable, "-c", TWO_THREAD_SCRIPT], capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["child", "shutdown"]
