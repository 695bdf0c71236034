"""The duplicate review page, the owner's choices in it, and the export of spare file paths."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from datasette import Response

from datasette_sqlcbir.auth.write_access import get_write_access, read_owner_form, render_form_page, run_write
from datasette_sqlcbir.gallery.sort_index import make_natural_sort_key
from datasette_sqlcbir.gallery.view_models import read_view_models, resolve_selection_tokens
from datasette_sqlcbir.review.cache import ReviewGroup, ReviewQuery
from datasette_sqlcbir.review.jobs import BackgroundJob, get_or_start_job, get_review_job, preserve_revision
from datasette_sqlcbir.review.trash_jobs import get_trash_queue
from datasette_sqlcbir.search.filter_form import read_unfiltered_form_vars
from datasette_sqlcbir.search.filters import RequestFilter, read_filter, read_matching_ids
from datasette_sqlcbir.settings import read_settings
from datasette_sqlcbir.views.original import find_original
from datasette_sqlcbir.web.pagination import find_page, resolve_cursor_sort_key
from datasette_sqlcbir.web.request_context import FILTER_ARG_NAMES, RequestContext, get_http_status
from sqlcbir.dedup.grouping.results import Duplicate, format_spare_summary
from sqlcbir.errors import CbirError, OptionError
from sqlcbir.filesystem.paths import to_absolute_path
from sqlcbir.ingest.report import ProgressCallback
from sqlcbir.matching.match_kind import parse_match_kind
from sqlcbir.store.database import Database
from sqlcbir.store.display_paths import read_display_path_mapper
from sqlcbir.store.queries import load_query
from sqlcbir.store.trash import read_choices, write_choices
from sqlcbir.validation import MAX_INTEGER, parse_integer

GROUPS_PER_PAGE = 30
# A small collection's review finishes quickly, so wait longer for it instead of flashing a progress page.
_SMALL_COLLECTION_SIZE, _LONG_TIMEOUT_SECONDS, _SHORT_TIMEOUT_SECONDS = 1000, 1.0, 0.05


async def show_duplicates(context: RequestContext) -> Response:
    """Render a page of duplicate groups, or a progress bar while the review job is running."""
    max_id = await _read_max_id(context)
    template_vars: dict[str, Any] = {"may_run_sql": await context.may_run_sql()}
    template_vars["may_read_files"] = bool(read_settings(context.datasette).originals)
    template_vars |= await read_unfiltered_form_vars(context)
    try:
        image_filter = await read_filter(context)
        choices = await context.read(read_choices)
        job = await _get_review_job(context, image_filter, choices, context.get_arg("run"))
        template_vars["filters"] = image_filter.url_args
        expects_result = max_id <= _SMALL_COLLECTION_SIZE or context.get_arg("run")
        if not await job.wait(_LONG_TIMEOUT_SECONDS if expects_result else _SHORT_TIMEOUT_SECONDS):
            return await render_form_page(context, "duplicates", running_job=job, **template_vars)
        groups = job.task.result()
        template_vars |= await context.read(lambda database: _read_page(context, database, groups))
        if not groups and (matching_ids := await read_matching_ids(context, image_filter)) is not None:
            template_vars["is_filter_empty"] = not len(matching_ids)
        spare_files = [member for group in groups for member in group.members if member.spare]
        template_vars |= {"choices": choices, "spare_count": len(spare_files)}
        if spare_files and get_write_access(context) == "allowed":
            template_vars["snapshot_id"] = get_trash_queue(context).save_snapshot(spare_files)
    except CbirError as error:
        return await render_form_page(context, "duplicates", get_http_status(error), error=str(error), **template_vars)
    return await render_form_page(context, "duplicates", **template_vars)


async def export_spare_paths(context: RequestContext) -> Response:
    """Return the absolute paths of the spare files as text. The files are always checked again first."""
    context.reject_unknown_args(*FILTER_ARG_NAMES, "kind", "upto", "null")
    image_filter = await read_filter(context)
    max_reviewed_id = parse_integer(context.get_arg("upto") or MAX_INTEGER, "upto", 0)
    # The first job may have started long ago, for a page. The second starts now, and is fast if nothing changed.
    for _ in range(2):
        job = await _get_review_job(context, image_filter, await context.read(read_choices))
        while not await job.wait(1):
            pass
    base_directory = await context.read(lambda database: database.directory)
    groups = sorted(job.task.result(), key=lambda group: group.members[0].path)  # The order of the command line.
    members = (member for group in groups for member in group.members)
    # Images ingested after the page was rendered have not been reviewed.
    reviewed_members = (member for member in members if max(member.id, member.compared_with) <= max_reviewed_id)
    spares = await _verify_spares(context, [member for member in reviewed_members if member.spare])
    paths = [os.fsencode(to_absolute_path(spare.path, base_directory)) for spare in spares]
    terminator = b"\0" if context.get_arg("null") else b"\n"
    if terminator != b"\0" and any(b"\n" in path or b"\r" in path for path in paths):
        raise OptionError("A name has a line break, so a list of lines would be misread. Add null=1 to this address.")
    headers = {"Content-Disposition": 'attachment; filename="spares.txt"', "Cache-Control": "no-store"}
    return Response(
        b"".join(path + terminator for path in paths), content_type="text/plain; charset=utf-8", headers=headers
    )


async def _verify_spares(context: RequestContext, spares: list[Duplicate]) -> list[Duplicate]:
    """Return the `spares` that pass the trash's checks. The review's caches do not see a new link or a corrupt file."""
    originals = read_settings(context.datasette).originals

    def select_spares(database: Database, _: object, progress: ProgressCallback) -> list[Duplicate]:
        from sqlcbir.dedup.trash.operations import select_verified_spares

        return select_verified_spares(database, spares, originals, progress)

    job = get_or_start_job(context, spares, select_spares, "")
    while not await job.wait(1):
        pass
    return job.task.result()


async def _read_max_id(context: RequestContext) -> int:
    return await context.read(lambda database: database.fetch_value(load_query("datasette", "select_max_id"))) or 0


async def _get_review_job(
    context: RequestContext, image_filter: RequestFilter, choices: Mapping[int, str], job_id: str = ""
) -> BackgroundJob[list[ReviewGroup]]:
    image_ids = await read_matching_ids(context, image_filter) if image_filter.url_args else None
    review_query = ReviewQuery(
        parse_match_kind(context.get_arg("kind") or "copy"),
        None if image_ids is None else frozenset(image_ids.tolist()),
        " AND ".join(context.visibility.visible_conditions) or None,
    )
    return get_review_job(context, review_query, choices, job_id)


def _read_page(context: RequestContext, database: Database, groups: list[ReviewGroup]) -> dict[str, Any]:
    """Return the template variables for one page of `groups`, or for the group that `compare` selects."""
    path_mapper = read_display_path_mapper(database)

    def get_cursor(index: int) -> str:
        return f"{groups[index].anchor_id}:{path_mapper.to_display_path(groups[index].anchor_path)}"

    def make_cursor_predicate(image_id: int, display_path: str) -> Callable[[int], bool]:
        key = resolve_cursor_sort_key(database, image_id, display_path)
        return lambda index: make_natural_sort_key(groups[index].anchor_path) > key

    def find_group_indexes(image_id: int) -> list[int]:
        return [index for index, group in enumerate(groups) if any(member.id == image_id for member in group.members)]

    focus_id = parse_integer(context.get_arg("focus") or 0, "focus", 0)
    page = find_page(
        context, len(groups), GROUPS_PER_PAGE, get_cursor, make_cursor_predicate, *find_group_indexes(focus_id)[:1]
    )
    group_indexes = list(page.indexes)
    if compare_id := parse_integer(context.get_arg("compare") or 0, "compare", 0):
        group_indexes = find_group_indexes(compare_id)
    member_lists = [groups[index].members for index in group_indexes]
    images = read_view_models(
        database, context.visibility, [member.id for members in member_lists for member in members]
    )
    adjacent_indexes = [index + offset for index in group_indexes[:1] for offset in (-1, 1)] if compare_id else []
    all_members = [member for group in groups for member in group.members]
    return {
        "page": page,
        "groups": member_lists,
        "images": {image.id: image for image in images},
        "originals": {image.id: find_original(context, database, image) for image in images} if compare_id else {},
        "adjacent_group_ids": [
            groups[index].members[0].id if 0 <= index < len(groups) else None for index in adjacent_indexes
        ],
        "max_reviewed_id": max((member.id for member in all_members), default=0),
        "focus_id": focus_id,
        "copy_sets": _assign_copy_sets([member for members in member_lists for member in members]),
        "spares_summary": format_spare_summary(all_members),
    }


def _assign_copy_sets(members: list[Duplicate]) -> dict[int, int]:
    """Map each member's id to that of the first of its copies. A group with edits has several copy sets."""
    copy_sets: dict[int, int] = {}
    for member in members:
        is_copy = member.kind in ("identical", "copy")
        copy_sets[member.id] = copy_sets.get(member.compared_with, member.id) if is_copy else member.id
    return copy_sets


async def store_choice(context: RequestContext) -> Response:
    """Apply a group's form, and redirect to the review with the focus on that group.

    The form has a `member` (a selection token) and a `copy_set` field for each image. Its `choice` is `keep_all`,
    `undo`, or the `member` that becomes the keeper of its copy set.
    """
    form = await read_owner_form(context)
    selection_tokens, copy_sets, choice = form.get("member", []), form.get("copy_set", []), form.get("choice", [""])[0]
    if (
        not selection_tokens
        or len(selection_tokens) != len(copy_sets)
        or choice not in ("keep_all", "undo", *selection_tokens)
    ):
        raise OptionError(f"Expected members with their copy sets, and keep_all, undo or a member, got {choice!r}.")
    image_ids = await context.read(
        lambda database: resolve_selection_tokens(database, context.visibility, selection_tokens)
    )

    def write_choice(database: Database) -> None:
        with preserve_revision(context.datasette_db, database):
            if choice == "undo":
                write_choices(database, dict.fromkeys(image_ids))
            elif choice == "keep_all":
                stored_choices = read_choices(database)
                write_choices(database, {image_id: stored_choices.get(image_id, "keep") for image_id in image_ids})
            else:
                keeper_index = selection_tokens.index(choice)
                copy_ids = [
                    image_id
                    for image_id, copy_set in zip(image_ids, copy_sets, strict=True)
                    if copy_set == copy_sets[keeper_index]
                ]
                write_choices(database, {**dict.fromkeys(copy_ids), image_ids[keeper_index]: "keeper"})

    await run_write(context, write_choice)
    return Response.redirect(context.build_updated_url("duplicates", focus=min(image_ids)), status=303)
