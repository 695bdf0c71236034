"""Runs reviews and audits in background jobs, because they can take minutes."""

import asyncio
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

from datasette_sqlcbir.database import FileStats, get_database_signature, run_read, stat_database_files
from datasette_sqlcbir.review.cache import ReviewCache, ReviewGroup, ReviewQuery
from datasette_sqlcbir.settings import read_settings
from datasette_sqlcbir.web.request_context import HttpError, RequestContext
from sqlcbir.ingest.report import ProgressCallback
from sqlcbir.store.database import Database

if TYPE_CHECKING:
    from datasette.database import Database as DatasetteDatabase

type JobFunction[Result] = Callable[[Database, object, ProgressCallback], Result]
"""The work of a job. Its second argument is the database's revision."""

MAX_CACHE_SIZE = 8  # The number of reviews, of audits, and of finished jobs, that are retained per database.
_MAX_UNFINISHED_JOBS = 16
_IDLE_TIMEOUT_SECONDS = 5  # Cancel a job that has not been polled for this long if another job is queued.


class _Revision(NamedTuple):
    file_stats: FileStats
    key: object


_after_last_choice: WeakKeyDictionary[object, _Revision] = WeakKeyDictionary()


@dataclass(eq=False)
class BackgroundJob[Result]:
    """A computation that a page polls by `id`. Jobs with an equal `key` have the same parameters."""

    key: object
    id: str = field(default_factory=lambda: secrets.token_hex(4))
    progress: tuple[str, int, int | None] = ("Waiting for another review or audit to finish", 0, None)
    last_poll_time: float = field(default_factory=time.monotonic)
    revision: object = None
    """The database's revision when the job started, or None while it is queued."""
    task: asyncio.Task[Result] = field(init=False)

    @property
    def is_idle(self) -> bool:
        return time.monotonic() - self.last_poll_time > _IDLE_TIMEOUT_SECONDS

    @property
    def has_succeeded(self) -> bool:
        return self.task.done() and not self.task.cancelled() and self.task.exception() is None

    async def wait(self, timeout_seconds: float) -> bool:
        """Record a poll, wait for up to `timeout_seconds`, and return True if the job has finished."""
        self.last_poll_time = time.monotonic()
        await asyncio.wait([self.task], timeout=timeout_seconds)
        return self.task.done()


class _JobQueue:
    """The jobs of one database. They run serially, so that Datasette's other SQL threads stay available."""

    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self.jobs: list[BackgroundJob[Any]] = []
        self.get_review_cache = lru_cache(MAX_CACHE_SIZE)(partial(ReviewCache, computed_rows={}))

    async def run_job[Result](
        self, datasette_db: DatasetteDatabase, job: BackgroundJob[Result], function: JobFunction[Result]
    ) -> Result:
        def report_progress(stage: str, done_count: int, total_count: int | None) -> None:
            is_blocking_queue = job.is_idle and any(
                other_job is not job and not other_job.task.done() for other_job in self.jobs
            )
            # Python waits for this thread before it exits, so Ctrl-C would otherwise seem to hang.
            if is_blocking_queue or not threading.main_thread().is_alive():
                raise HttpError(503, "The job was stopped, because its page had been left. Load it again.")
            job.progress = stage, done_count, total_count

        async with self.lock:
            job.revision = get_revision(datasette_db)
            return await run_read(datasette_db, lambda database: function(database, job.revision, report_progress))

    def make_room(self) -> None:
        """Discard the oldest finished jobs. In a full queue, cancel the idle queued ones, or else raise a 503 error."""
        self.jobs = [*(job for job in self.jobs[:-MAX_CACHE_SIZE] if not job.task.done()), *self.jobs[-MAX_CACHE_SIZE:]]
        if sum(not job.task.done() for job in self.jobs) < _MAX_UNFINISHED_JOBS:
            return
        if not (abandoned_jobs := [job for job in self.jobs if job.revision is None and job.is_idle]):
            raise HttpError(503, "Too many reviews and audits are waiting. Load this page again in a minute.")
        self.jobs = [job for job in self.jobs if job not in abandoned_jobs]
        for job in abandoned_jobs:
            job.task.cancel()


_queues: WeakKeyDictionary[object, _JobQueue] = WeakKeyDictionary()


def get_or_start_job[Result](
    context: RequestContext, key: object, function: JobFunction[Result], job_id: str
) -> BackgroundJob[Result]:
    """Return a job with `key`: the one with `job_id`, an unfinished one, or else a new one that calls `function`."""
    queue = _queues.setdefault(context.datasette_db, _JobQueue())
    for job in queue.jobs:
        if (job.id == job_id or not job.task.done()) and job.key == key:
            return job
    queue.make_room()
    job = BackgroundJob(key)
    job.task = asyncio.create_task(queue.run_job(context.datasette_db, job, function))
    # Retrieve the exception, which asyncio would log if no page polls for it.
    job.task.add_done_callback(lambda task: task.cancelled() or task.exception())
    queue.jobs = [*queue.jobs, job]
    return job


def get_review_job(
    context: RequestContext, review_query: ReviewQuery, choices: Mapping[int, str], job_id: str
) -> BackgroundJob[list[ReviewGroup]]:
    """Return a job that updates the review of `review_query` with `choices`, as `get_or_start_job` selects it."""
    queue, originals = _queues.setdefault(context.datasette_db, _JobQueue()), read_settings(context.datasette).originals

    def update_review(database: Database, revision: object, progress: ProgressCallback) -> list[ReviewGroup]:
        allowlist = originals if isinstance(originals, bool) else tuple(originals)
        return queue.get_review_cache(review_query, allowlist).update(database, revision, progress)

    return get_or_start_job(context, (review_query, choices), update_review, job_id)


def get_revision(datasette_db: DatasetteDatabase) -> object:
    """Return the cache key of the reviews and audits of `datasette_db`.

    Every write changes it, except a choice, after which only its group is evaluated again.
    """
    revision = _after_last_choice.get(datasette_db)
    return (
        revision.key
        if revision and revision.file_stats == stat_database_files(datasette_db)
        else get_database_signature(datasette_db)
    )


@contextmanager
def preserve_revision(datasette_db: DatasetteDatabase, database: Database) -> Iterator[None]:
    """Keep the revision across the enclosed writes to `database`, unless another connection commits meanwhile."""
    data_version, key = database.fetch_value("PRAGMA data_version"), get_revision(datasette_db)
    yield
    file_stats = stat_database_files(datasette_db)
    if database.fetch_value("PRAGMA data_version") == data_version:
        _after_last_choice[datasette_db] = _Revision(file_stats, key)
