"""The audit page, which embeds the HTML of `sqlcbir audit --report`."""

from typing import TYPE_CHECKING, Any

from datasette import Response
from markupsafe import Markup

from datasette_sqlcbir.compat import is_allowed
from datasette_sqlcbir.review.audit_jobs import AuditQuery, get_audit_job
from datasette_sqlcbir.search.filter_form import read_unfiltered_form_vars
from datasette_sqlcbir.search.filters import RequestFilter, read_filter, read_matching_ids
from datasette_sqlcbir.web.request_context import RequestContext, get_http_status
from sqlcbir.errors import CbirError
from sqlcbir.store.database import Database
from sqlcbir.store.display_paths import read_display_path_mapper
from sqlcbir.store.trash import read_choices

if TYPE_CHECKING:
    from sqlcbir.audit.results import AuditReport

_POLL_TIMEOUT_SECONDS, _FIRST_TIMEOUT_SECONDS = 1.0, 0.2


async def show_audit(context: RequestContext) -> Response:
    """Render the audit of the filtered images, or a progress bar while its job is running."""
    template_vars: dict[str, Any] = {"may_run_sql": await context.may_run_sql()}
    template_vars |= await read_unfiltered_form_vars(context)
    try:
        # The audit omits trashed images itself.
        image_filter = await read_filter(context, hide_trashed=False)
        template_vars["filters"] = image_filter.url_args
        job = get_audit_job(context, await _read_audit_query(context, image_filter), context.get_arg("run"))
        if not await job.wait(_POLL_TIMEOUT_SECONDS if context.get_arg("run") else _FIRST_TIMEOUT_SECONDS):
            return await context.render_page("audit", running_job=job, **template_vars)
        report = job.task.result()
        if report.image_count or len(report):
            template_vars["report_html"] = await context.read(
                lambda database: _render_report(context, database, report)
            )
    except CbirError as error:
        return await context.render_page("audit", get_http_status(error), error=str(error), **template_vars)
    return await context.render_page("audit", **template_vars)


async def _read_audit_query(context: RequestContext, image_filter: RequestFilter) -> AuditQuery:
    image_ids = await read_matching_ids(context, image_filter) if image_filter.condition else None
    actor, database_name = context.request.actor, context.datasette_db.name
    return AuditQuery(
        None if image_ids is None else image_ids.tobytes(),
        await is_allowed(context.datasette, actor, "view-table", database_name, "cbir_failures"),
        await context.read(read_choices),
    )


def _render_report(context: RequestContext, database: Database, report: AuditReport) -> Markup:
    from sqlcbir.drawing.audit_report import build_check_views, render_audit_fragment

    checks = build_check_views(
        report,
        lambda image_id: context.build_url(f"thumbnail/{image_id}"),
        lambda image_id: context.build_url(f"image/{image_id}"),
        read_display_path_mapper(database).to_display_path,
    )
    return Markup(render_audit_fragment(report, checks))
