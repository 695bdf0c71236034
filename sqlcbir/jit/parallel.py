"""Compiles a job's later kernels in child processes while the calling process compiles its first ones.

numba holds a process-wide lock while it compiles, so threads cannot do this. The results pass through the disk cache.
"""

import atexit
import gc
import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import IO, cast

from numba.core.registry import cpu_target

from sqlcbir.concurrency import CPU_COUNT, start_python_process
from sqlcbir.jit.manifest import KernelSignature, read_jobs

_SIGNATURES_PER_PROCESS = 4  # A process takes as long to start as this many kernels take to compile.
_READY_LINE = b"ready\n"


class CompileQueue:
    """Assigns each signature to one process. The children take signatures from the end of the queue."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._seen: set[KernelSignature] = set()
        self._pending: list[KernelSignature] = []
        self._in_progress: set[KernelSignature] = set()
        self._process_count = 0
        self.max_process_count = min(CPU_COUNT - 1, 5)  # Each takes 200 MB.
        self.jobs = list(read_jobs().values())

    def schedule(self, signatures: Iterable[KernelSignature]) -> None:
        """Queue those of `signatures` that were never queued or claimed, and start child processes for them."""
        with self._condition:
            self._pending += [signature for signature in signatures if signature not in self._seen]
            self._seen.update(self._pending)
            while self._process_count < min(self.max_process_count, len(self._pending) // _SIGNATURES_PER_PROCESS):
                self._process_count += 1
                threading.Thread(target=self._run_process, name="sqlcbir-compile", daemon=True).start()

    def claim(self, signature: KernelSignature) -> None:
        """Take `signature` for this process, and queue the rest of its job. If a child has taken it, wait for that."""
        with self._condition:
            self._seen.add(signature)
            with suppress(ValueError):
                self._pending.remove(signature)
            job = next((signatures for signatures in self.jobs if signature in signatures), None)
            self.schedule(job[job.index(signature) :] if job else ())
            self._condition.wait_for(lambda: signature not in self._in_progress)

    def _run_process(self) -> None:
        """Feed one child process until the queue is empty. If it fails, the calling process compiles on demand."""
        signature = None
        with suppress(OSError), start_python_process(__name__, "serve_requests", subprocess.DEVNULL) as process:
            requests, responses = cast(IO[bytes], process.stdin), cast(IO[bytes], process.stdout)
            atexit.register(process.kill)
            try:
                while _READY_LINE in responses and (signature := self._exchange_signature(signature)):
                    requests.write(json.dumps(signature).encode() + b"\n")
                    requests.flush()
            finally:
                with self._condition:
                    self._in_progress -= {signature}
                    self._condition.notify_all()
                process.kill()

    def _exchange_signature(self, finished: KernelSignature | None) -> KernelSignature | None:
        """Mark `finished` as done, and return a child's next signature, or None if the child is to exit."""
        with self._condition:
            self._in_progress -= {finished}
            self._condition.notify_all()
            if not self._pending:
                self._process_count -= 1
                return None
            self._in_progress.add(signature := self._pending.pop())
            return signature


compile_queue = CompileQueue()


def serve_requests() -> None:
    """Compile each signature that arrives on standard input. This is the main function of a child process."""
    gc.set_threshold(500_000)  # As in `__main__.py`: numba creates many long-lived objects.
    compile_queue.max_process_count = 0
    cpu_target.target_context.refresh()
    os.write(sys.stdout.fileno(), b"\n" + _READY_LINE)  # A startup file may have printed a partial line.
    for line in sys.stdin:
        KernelSignature(*json.loads(line)).compile()
        os.write(sys.stdout.fileno(), _READY_LINE)


def compile_all_kernels() -> None:
    """Load every kernel of the manifest, and compile those that are not cached."""
    signatures = [signature for job in read_jobs().values() for signature in job]
    compile_queue.jobs = [signatures]  # As one job, they keep the children busy to the end.
    for signature in signatures:
        signature.compile()
