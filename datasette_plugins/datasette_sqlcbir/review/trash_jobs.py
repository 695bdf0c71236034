"""Moves files into and out of the trash in the background, while a page polls the progress."""

import asyncio
import secrets
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal
from weakref import WeakKeyDictionary

from datasette_sqlcbir.auth.write_access import run_write
from datasette_sqlcbir.web.request_context import HttpError, RequestContext
from sqlcbir.dedup.grouping.results import Duplicate
from sqlcbir.ingest.report import ProgressCallback
from sqlcbir.store.database import Database

if TYPE_CHECKING:
    from sqlcbir.dedup.trash.results import TrashReport

type Operation = Callable[[Database, ProgressCallback], TrashReport]
type Action = Literal["move", "restore"]

_MAX_SNAPSHOTS = 100
_MAX_JOBS = 20


class TrashJob:
    """A background task that runs `operation` on a write connection while it holds `lock`."""

    def __init__(
        self, context: RequestContext, job_id: str, action: Action, operation: Operation, lock: asyncio.Lock
    ) -> None:
        self.id, self.action = job_id, action
        self.progress: tuple[str, int, int | None] = ("Starting", 0, None)
        self._is_cancelled = threading.Event()
        self.task = asyncio.create_task(self._run_operation(context, operation, lock))
        # Retrieve the exception, which asyncio would log if no page asks for it.
        self.task.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def _run_operation(self, context: RequestContext, operation: Operation, lock: asyncio.Lock) -> TrashReport:
        try:
            async with lock:
                return await run_write(context, lambda database: operation(database, self._report_progress))
        finally:
            self._is_cancelled.set()  # At shutdown the task is cancelled, but Python waits for its thread.

    def _report_progress(self, stage: str, done_count: int, total_count: int | None) -> None:
        if self._is_cancelled.is_set():
            raise HttpError(503, "The server was stopped.")
        self.progress = stage, done_count, total_count


class TrashQueue:
    """The jobs of one database, which run one at a time, and the spares that recent review pages showed."""

    def __init__(self) -> None:
        self.snapshots: dict[str, Sequence[Duplicate]] = {}
        self.jobs: dict[str, TrashJob] = {}
        self._lock = asyncio.Lock()

    def save_snapshot(self, spares: Sequence[Duplicate]) -> str:
        """Return the id under which a page's form refers to exactly these `spares`."""
        if len(self.snapshots) >= _MAX_SNAPSHOTS:
            del self.snapshots[next(iter(self.snapshots))]
        snapshot_id = secrets.token_hex(8)
        self.snapshots[snapshot_id] = spares
        return snapshot_id

    def start_job(self, context: RequestContext, job_id: str, action: Action, operation: Operation) -> None:
        """Queue `operation` under `job_id`, and discard the finished jobs beyond `_MAX_JOBS`."""
        for expired_id in list(self.jobs)[:-_MAX_JOBS]:
            if self.jobs[expired_id].task.done():
                del self.jobs[expired_id]
        self.jobs[job_id] = TrashJob(context, job_id, action, operation, self._lock)

    def find_job(self, job_id: str) -> TrashJob | None:
        """Return the job with `job_id`, or else the one that is running."""
        return self.jobs.get(job_id) or next((job for job in self.jobs.values() if not job.task.done()), None)


_queues: WeakKeyDictionary[object, TrashQueue] = WeakKeyDictionary()


def get_trash_queue(context: RequestContext) -> TrashQueue:
    """Return the queue of the request's database."""
    return _queues.setdefault(context.datasette_db, TrashQueue())
