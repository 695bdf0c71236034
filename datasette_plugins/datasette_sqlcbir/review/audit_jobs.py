"""Runs audits as background jobs, and retains the finished ones until the database changes."""

from collections import deque
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from datasette_sqlcbir.review.jobs import MAX_CACHE_SIZE, BackgroundJob, get_or_start_job, get_revision
from datasette_sqlcbir.settings import read_settings
from datasette_sqlcbir.web.request_context import RequestContext
from sqlcbir.audit.checks import CHECK_DESCRIPTIONS
from sqlcbir.ingest.report import ProgressCallback
from sqlcbir.search.feature_index import get_feature_index
from sqlcbir.store.database import Database
from sqlcbir.store.display_paths import read_display_path_mapper

if TYPE_CHECKING:
    from sqlcbir.audit.results import AuditReport


class AuditQuery(NamedTuple):
    """The parameters of an audit, and its cache key. Actors share a report only if they may view the same data."""

    image_ids: bytes | None  # An int64 array of the visible images that pass the filter. None selects all images.
    may_view_failures: bool
    choices: Mapping[int, str]  # They decide which duplicate is retained, and do not change the revision.


_jobs_by_database: WeakKeyDictionary[object, deque[BackgroundJob[AuditReport]]] = WeakKeyDictionary()


def get_audit_job(context: RequestContext, query: AuditQuery, job_id: str) -> BackgroundJob[AuditReport]:
    """Return a finished job for `query` if its report is current, and otherwise that of `get_or_start_job`."""
    jobs = _jobs_by_database.setdefault(context.datasette_db, deque(maxlen=MAX_CACHE_SIZE))
    revision, originals = get_revision(context.datasette_db), read_settings(context.datasette).originals
    for job in jobs:
        if job.has_succeeded and (job.key, job.revision) == (query, revision):
            return job

    def compute_report(database: Database, _: object, progress: ProgressCallback) -> AuditReport:
        from sqlcbir.audit.pipeline import AuditOptions, run_audit

        progress("Reading the images", 0, None)
        options = AuditOptions(
            checks=[check for check in CHECK_DESCRIPTIONS if query.may_view_failures or check != "unreadable"],
            image_ids=None if query.image_ids is None else np.frombuffer(query.image_ids, np.int64),
            originals=originals,
            includes_links=query.may_view_failures,
            to_display_path=read_display_path_mapper(database).to_display_path,
        )
        report = run_audit(database, get_feature_index(database), options, progress)
        if not query.may_view_failures:
            report.skipped["unreadable"] = "You need permission to view the table cbir_failures."
        return report

    job = get_or_start_job(context, query, compute_report, job_id)
    if job not in jobs:
        jobs.append(job)
    return job
