"""Sets the `file_status` of rows whose files are unavailable, and prunes the rows of deleted files."""

import os
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import batched

from sqlcbir.errors import DatabaseError
from sqlcbir.filesystem.paths import encode_stored_path, get_prefix_bounds, get_subtree_prefix, iterate_ancestors
from sqlcbir.filesystem.walk import DirectoryWalk
from sqlcbir.ingest.context import ROWS_PER_TRANSACTION, IngestContext
from sqlcbir.ingest.sync.availability import FileAvailability
from sqlcbir.ingest.sync.staging import StagingTable
from sqlcbir.store.database import MIN_ROW_ID, get_result_code
from sqlcbir.store.image_record import FileStatus
from sqlcbir.store.queries import load_query
from sqlcbir.store.secure_delete import delete_images
from sqlcbir.store.videos import adapt_query, execute_for_files, read_sibling_frames

# The id and the stored path of an image or a video, and its new `file_status`.
StatusUpdate = tuple[int, str, FileStatus | None]


def hold_back_replacements(
    context: IngestContext, staging: StagingTable, availability: FileAvailability
) -> Iterator[StatusUpdate]:
    """Prevent files on a different volume from replacing the rows with their paths, and yield those rows as offline.

    With `context.force`, the files are only marked as suspected replacements.
    """
    for file, _, path_row_id, *_ in staging.select_replacements():
        assert path_row_id is not None
        sql = adapt_query(load_query("ingest", "select_status"), file.file_stat.path)
        if availability.is_directory_replaced(file.absolute_path, context.database.fetch_value(sql, (path_row_id,))):
            if context.force:
                staging.mark_suspected_replacement(file.file_stat.path)
            else:
                staging.mark_done(file.file_stat.path)
                context.report.held_back += 1
                yield path_row_id, file.file_stat.path, "offline"


def find_status_updates(
    context: IngestContext,
    walk: DirectoryWalk,
    matched_row_counts: Mapping[str, int],
    staging: StagingTable,
    availability: FileAvailability,
) -> Iterator[StatusUpdate]:
    """Yield the status changes for the rows in the scope of `walk`. A row with a pending move counts as present.

    `matched_row_counts` maps each root to the number of rows that the scan matched with a file.
    """
    subtree_counts = Counter[str]()  # The walk of a root skips the roots inside it.
    for root, count in matched_row_counts.items():
        for ancestor in iterate_ancestors(root):
            subtree_counts[ancestor] += count
    for root in dict.fromkeys([*matched_row_counts, *walk.excluded_link_targets]):
        matched_count = subtree_counts[root] if root in matched_row_counts else 0
        for image_id, path, is_link, status in _select_rows_to_check(context, root, matched_count):
            # A stored path outside the root is untrusted, and is not even passed to `stat`.
            scope = walk.get_scope(absolute_path := context.to_absolute_path(path))
            if scope is None or scope.root != root:
                continue
            new_status: FileStatus | None = None
            if scope.skip_reason or (
                walk.exclusions and os.path.islink(absolute_path) and walk.is_link_target_excluded(absolute_path, root)
            ):
                new_status = "excluded"
            elif not (
                staging.get_file(path)
                or availability.has_file(absolute_path, bool(is_link))
                or staging.is_row_assigned(image_id)
            ):
                new_status = "offline" if availability.is_offline(absolute_path, status) else "missing"
            if new_status != status:
                yield image_id, path, new_status


def _select_rows_to_check(
    context: IngestContext, root: str, matched_count: int
) -> Iterator[tuple[int, str, int | None, str | None]]:
    """Yield (id, path, is_link, file_status) for the rows at or below `root`.

    Nothing is yielded if `matched_count` equals the row count, which saves a second `stat` per file.
    """
    if not os.path.isdir(root):
        if not matched_count:
            yield from context.database.fetch_rows(
                adapt_query(load_query("ingest", "select_file_by_path"), root),
                (encode_stored_path(root, context.base_directory),),
            )
        return
    lower_bound, upper_bound = get_prefix_bounds(get_subtree_prefix(root, context.base_directory))
    if (
        context.database.fetch_value(load_query("ingest", "count_rows_between"), (lower_bound, upper_bound))
        != matched_count
    ):
        for rows in context.database.iter_pages(
            load_query("ingest", "select_files_between"), lower_bound, upper_bound, key_index=1
        ):
            yield from rows


def write_statuses(context: IngestContext, updates: Iterable[StatusUpdate]) -> None:
    """Write `updates` to the column `file_status` in batched transactions."""
    for batch in batched(updates, ROWS_PER_TRANSACTION):
        with context.database.transaction():
            param_sets = [{"id": row_id, "path": path, "status": status} for row_id, path, status in batch]
            execute_for_files(context.database, load_query("ingest", "set_status"), param_sets)


def select_ids_by_status(
    context: IngestContext, walk: DirectoryWalk, status: FileStatus, in_scope: bool = True
) -> Iterator[int]:
    """Yield the ids of the rows with `status` inside the scope of `walk`, or outside it if `in_scope` is False."""
    for rows in context.database.iter_pages(load_query("ingest", "select_by_status"), MIN_ROW_ID, status):
        yield from (
            image_id for image_id, path in rows if bool(walk.get_scope(context.to_absolute_path(path))) == in_scope
        )


def prune_rows(context: IngestContext, ids: Iterable[int]) -> None:
    """Delete the rows in `ids` that are still missing, except those that a constraint on a user's table protects."""
    for batch in batched(ids, ROWS_PER_TRANSACTION):
        if not _delete_if_missing(context, batch):
            context.report.referenced += sum(not _delete_if_missing(context, [image_id]) for image_id in batch)


def _delete_if_missing(context: IngestContext, ids: Sequence[int]) -> bool:
    """Delete the missing rows among `ids` in one transaction. Return False on a constraint violation."""
    try:
        with context.database.transaction():
            deleted_ids = [
                image_id
                for image_id in ids
                if context.database.fetch_value(load_query("ingest", "is_prunable"), (image_id,))
            ]
            if deleted_ids:
                delete_images(
                    context.database, sorted({*deleted_ids, *read_sibling_frames(context.database, deleted_ids)})
                )
    except DatabaseError as error:
        if get_result_code(error.__cause__) != sqlite3.SQLITE_CONSTRAINT:
            raise
        return False
    context.report.pruned += len(deleted_ids)
    return True
