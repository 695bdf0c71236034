"""The trash page, and the forms that move files into and out of the trash."""

import asyncio
import os
import secrets
import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING

from datasette import Response

from datasette_sqlcbir.auth.write_access import get_write_access, read_owner_form, render_form_page
from datasette_sqlcbir.gallery.sort_index import make_natural_sort_key
from datasette_sqlcbir.gallery.view_models import read_view_models, resolve_selection_tokens
from datasette_sqlcbir.review.trash_jobs import TrashJob, get_trash_queue
from datasette_sqlcbir.settings import read_settings
from datasette_sqlcbir.web.pagination import find_page, resolve_cursor_sort_key
from datasette_sqlcbir.web.request_context import HttpError, RequestContext, get_http_status
from sqlcbir.errors import CbirError, OptionError
from sqlcbir.filesystem.paths import escape_file_name
from sqlcbir.ingest.report import ProgressCallback
from sqlcbir.store.database import Database
from sqlcbir.store.display_paths import read_display_path_mapper
from sqlcbir.validation import parse_integer

if TYPE_CHECKING:
    from sqlcbir.dedup.trash.results import TrashReport

PAGE_SIZE = 60
_POLL_TIMEOUT_SECONDS = 0.5


async def show_trash(context: RequestContext) -> Response:
    is_owner = get_write_access(context) == "allowed"
    job = get_trash_queue(context).find_job(context.get_arg("job")) if is_owner else None
    if job and not (await asyncio.wait([job.task], timeout=_POLL_TIMEOUT_SECONDS))[0]:
        return await render_form_page(context, "trash", running_job=job)
    status, template_vars = 200, await context.read(lambda database: _read_page(context, database))
    try:
        if job:
            template_vars |= await context.read(lambda database: _read_report(database, job))
    except CbirError as error:
        status, template_vars["error"] = get_http_status(error), str(error)
    # The database's location is shown only to the owner.
    database_path = escape_file_name(os.path.abspath(context.datasette_db.path)) if is_owner else "DB"
    empty_command = shlex.join(["sqlcbir", "trash", database_path, "--empty"])
    return await render_form_page(context, "trash", status, empty_command=empty_command, **template_vars)


async def move_spares(context: RequestContext) -> Response:
    """Trash the spares that the posting page showed. Each pair is verified again before its move."""
    snapshot_id = (await read_owner_form(context)).get("snapshot", [""])[0]
    queue, originals = get_trash_queue(context), read_settings(context.datasette).originals

    def move_files(database: Database, progress: ProgressCallback) -> TrashReport:
        from sqlcbir.dedup.trash.operations import trash_files

        return trash_files(database, spares, originals, progress)

    # A snapshot is used once, so the second request of a double click leads to the job of the first.
    if spares := queue.snapshots.pop(snapshot_id, ()):
        queue.start_job(context, snapshot_id, "move", move_files)
    elif snapshot_id not in queue.jobs:
        raise HttpError(409, "Nothing was moved, because that page of the review has expired. Open Duplicates again.")
    return Response.redirect(context.build_url("trash", job=snapshot_id), status=303)


async def restore_images(context: RequestContext) -> Response:
    form = await read_owner_form(context)
    if ("image" in form) == ("all" in form):
        raise OptionError("Expected exactly one of the form fields image and all.")
    image_ids = await context.read(
        lambda database: resolve_selection_tokens(database, context.visibility, form.get("image", []))
    )

    def restore(database: Database, progress: ProgressCallback) -> TrashReport:
        from sqlcbir.dedup.trash.operations import restore_files

        return restore_files(database, ids=image_ids, progress=progress)

    job_id = secrets.token_hex(8)
    get_trash_queue(context).start_job(context, job_id, "restore", restore)
    return Response.redirect(context.build_updated_url("trash", job=job_id), status=303)


def _read_report(database: Database, job: TrashJob) -> dict[str, object]:
    report, path_mapper = job.task.result(), read_display_path_mapper(database)
    return {
        "action": job.action,
        "moved_count": len(report.files),
        "skipped_files": sorted((path_mapper.to_display_path(file.path), file.reason) for file in report.skipped),
    }


def _read_page(context: RequestContext, database: Database) -> dict[str, object]:
    from sqlcbir.dedup.trash.operations import list_trash

    files, path_mapper = list_trash(database), read_display_path_mapper(database)
    hidden_ids = context.visibility.partition_ids(database, [file.id for file in files])[1]
    files = sorted(
        (file for file in files if file.id not in hidden_ids), key=lambda file: make_natural_sort_key(file.path)
    )

    def get_cursor(index: int) -> str:
        return f"{files[index].id}:{path_mapper.to_display_path(files[index].path)}"

    def make_cursor_predicate(image_id: int, display_path: str) -> Callable[[int], bool]:
        key = resolve_cursor_sort_key(database, image_id, display_path)
        return lambda index: make_natural_sort_key(files[index].path) > key

    focus_id = parse_integer(context.get_arg("focus") or 0, "focus", 0)
    focus_index = next((index for index, file in enumerate(files) if file.id == focus_id), 0)
    page = find_page(context, len(files), PAGE_SIZE, get_cursor, make_cursor_predicate, default_index=focus_index)
    page_files = [files[index] for index in page.indexes]
    images = read_view_models(
        database, context.visibility, {file.id for file in page_files} | {file.keeper_id for file in page_files}
    )
    return {
        "page": page,
        "files": page_files,
        "images": {image.id: image for image in images},
        "total_size": sum(file.size or 0 for file in files),
        "focus_id": focus_id,
    }
