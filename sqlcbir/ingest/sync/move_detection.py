"""Detects moved and touched files by content hash, so that their rows keep their ids without a new decode.

A file that was both renamed and given new metadata has a different hash. It is first stored as a new row, and
`merge_metadata_edits` then matches it to its missing row by its pixels.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import batched

from sqlcbir.descriptors.serialization import blob
from sqlcbir.filesystem.content import compute_file_hash
from sqlcbir.filesystem.file_state import FileStat, ScannedFile, read_stat_signature
from sqlcbir.filesystem.paths import casefold_path
from sqlcbir.imaging.formats import is_video_name
from sqlcbir.ingest.context import ROWS_PER_TRANSACTION, IngestContext
from sqlcbir.ingest.extraction.spool import Spool
from sqlcbir.ingest.failures import replay_stored_failure
from sqlcbir.ingest.sync.availability import FileAvailability
from sqlcbir.ingest.sync.move_assignment import match_rows_to_files
from sqlcbir.ingest.sync.staging import StagedFile, StagingTable
from sqlcbir.store.database import MIN_ROW_ID
from sqlcbir.store.queries import load_query
from sqlcbir.store.videos import adapt_query, displace_file, execute_for_files


def stage_files(
    context: IngestContext, files: Spool[ScannedFile], staging: StagingTable, candidate_files: Spool[ScannedFile]
) -> None:
    """Stage the `files` that have the path or size of a stored row, and hash those with a stored size.

    Files without a stored failure are appended to `candidate_files`.
    """
    database, processed_count = context.database, 0
    has_rows = database.fetch_value(load_query("ingest", "has_rows"))
    for batch in batched(files, ROWS_PER_TRANSACTION):
        context.progress("Comparing", processed_count, len(files))
        processed_count += len(batch)
        failed_files = {file for file in batch if replay_stored_failure(context, file.file_stat)}
        candidate_files.extend([file for file in batch if file not in failed_files])
        for file in batch if has_rows else ():
            path, size = file.file_stat.path, file.file_stat.size
            path_rows = database.fetch_rows(
                adapt_query(load_query("ingest", "select_untrashed_image_by_path"), path), (path,)
            )
            path_row_id, path_row_hash = path_rows[0] if path_rows else (None, None)
            has_stored_size = database.fetch_value(adapt_query(load_query("ingest", "has_size"), path), (size,))
            if has_stored_size or path_row_id is not None:
                file_hash = compute_file_hash(file.absolute_path) if has_stored_size else None
                staging.add_files([StagedFile(file, file_hash, path_row_id, path_row_hash)])
            if file in failed_files:
                staging.mark_done(file.file_stat.path)


def assign_rows(context: IngestContext, staging: StagingTable, availability: FileAvailability) -> None:
    """Assign to each staged file the row that it was moved from, if there is one."""
    for identical_files in staging.group_by_hash():
        files = [staged.file for staged in identical_files]
        identities = _FileIdentities(context, files)
        stored_rows = context.database.fetch_rows(
            adapt_query(load_query("ingest", "select_files_by_hash"), files[0].file_stat.path),
            (files[0].file_stat.size, identical_files[0].hash),
        )
        for file in files if stored_rows else ():
            staging.mark_suspected_replacement(file.file_stat.path)
        rows = {}
        for image_id, status, *columns in stored_rows:
            row = FileStat(*columns)
            if _is_row_movable(context, row, status, staging.get_file(row.path), availability, identities):
                rows[image_id] = row
        assignments = match_rows_to_files(rows, [file.file_stat for file in files]) if rows else {}
        for image_id, file_stat in assignments.items():
            staging.assign_row(file_stat.path, image_id)
        if len(assignments) < len(files) and any(
            image_id not in rows and not os.path.exists(context.to_absolute_path(path))
            for image_id, _, path, *_ in stored_rows
        ):
            context.report.copies_of_offline += len(files) - len(assignments)


class _FileIdentities:
    """The inodes and timestamps of files with identical content, which distinguish a row's file from a copy of it."""

    def __init__(self, context: IngestContext, files: Iterable[ScannedFile]) -> None:
        self._context = context
        self._identity_keys: set[object] = set()
        self._path_signatures: set[object] = set()
        for absolute_path, file_stat, *_ in files:
            self._identity_keys |= _get_identity_keys(file_stat)
            self._path_signatures.add((casefold_path(file_stat.path), file_stat.signature))
            if file_stat.inode and not file_stat.is_link and _has_single_link(absolute_path):
                self._path_signatures.add(file_stat.signature)

    def matches_row(self, row: FileStat) -> bool:
        """Return True if one of the files has the stored mtime of `row`, and its stored inode or ctime."""
        return not self._identity_keys.isdisjoint(_get_identity_keys(row))

    def matches_row_path(self, row: FileStat) -> bool:
        """Return True if the path of `row` opens one of the files, as after a rename that changed only letter case."""
        signature = None if row.is_link else read_stat_signature(self._context.to_absolute_path(row.path))
        return signature in self._path_signatures or (
            not row.inode and (casefold_path(row.path), signature) in self._path_signatures
        )


def _is_row_movable(
    context: IngestContext,
    row: FileStat,
    status: str | None,
    staged: StagedFile | None,
    availability: FileAvailability,
    identities: _FileIdentities,
) -> bool:
    """Return True if `row` may be assigned to a file with its content. If its file is still there, those are copies.

    `status` is the row's `file_status`, and `staged` is the staged file at the row's path, if any.
    """
    absolute_path = context.to_absolute_path(row.path)
    if staged and staged.hash and staged.hash == staged.path_row_hash:
        return True
    is_replaced = staged and (staged.hash or staged.file.file_stat.size != row.size)
    if is_replaced or not availability.has_file(absolute_path, bool(row.is_link)):
        return identities.matches_row(row) or availability.may_have_moved(absolute_path, status)
    # The file at the row's path is outside the root paths, so it is not read.
    has_other_file = (read_stat_signature(absolute_path) or ())[:3] != row.signature[:3]
    return identities.matches_row_path(row) or (has_other_file and identities.matches_row(row))


def apply_moves(context: IngestContext, staging: StagingTable) -> None:
    """Update each assigned row to its file's path and stat signature.

    A row whose sidecars differ is queued for `refresh_headers` or `resample_videos`.
    """
    database = context.database
    for batch in batched(
        (staged for staged in staging.select_assigned() if staged.content_row_id == staged.path_row_id),
        ROWS_PER_TRANSACTION,
    ):
        with database.transaction():
            execute_for_files(database, load_query("ingest", "update_file_columns"), map(_make_move_params, batch))
        context.report.unchanged += len(batch)

    def select_moves() -> Iterable[StagedFile]:
        return (staged for staged in staging.select_assigned() if staged.content_row_id != staged.path_row_id)

    if any(select_moves()):
        # One transaction, because rows may swap paths.
        with database.transaction():
            execute_for_files(
                database, load_query("ingest", "set_temporary_path"), map(_make_move_params, select_moves())
            )
            for batch in batched(select_moves(), ROWS_PER_TRANSACTION):
                for staged in batch:
                    displace_file(database, staged.file.file_stat.path)
                execute_for_files(database, load_query("ingest", "update_file_columns"), map(_make_move_params, batch))
                context.report.moved += len(batch)
    for batch in batched(staging.select_assigned(), ROWS_PER_TRANSACTION):
        sql = load_query("ingest", "select_sidecar_mtime")
        outdated_rows = [
            (row_id, file_stat.path)
            for (_, file_stat, *_), *_, row_id in batch
            if file_stat.sidecar_mtime_ns != database.fetch_value(adapt_query(sql, file_stat.path), (row_id,))
        ]
        if outdated_rows:
            with database.transaction():
                for row_id, path in outdated_rows:
                    if is_video_name(path):
                        database.execute(load_query("videos", "mark_incomplete"), (row_id,))
                    else:
                        database.execute(load_query("metadata", "queue_image"), (row_id, "headers"))


def _make_move_params(staged: StagedFile) -> dict[str, object]:
    return {**staged.file.file_stat._asdict(), "id": staged.content_row_id, "hash": staged.hash}


def _get_identity_keys(file_stat: FileStat) -> set[object]:
    """Return keys that survive a rename: the inode, and the ctime for file systems without stable inodes.

    Moving a parent directory or remounting a volume preserves a file's ctime.
    """
    keys = ("inode", file_stat.inode), ("changed", file_stat.ctime_ns)
    return {(name, value, file_stat.mtime_ns) for name, value in keys if value}


def _has_single_link(path: str) -> bool:
    with suppress(OSError):
        return os.stat(path).st_nlink == 1
    return False


def merge_metadata_edits(context: IngestContext, last_existing_id: int) -> None:
    """Merge each new row into the missing row with the same pixel data, which keeps its id.

    Only rows with an id above `last_existing_id` are deleted. This ingest created them, so nothing references them yet.
    """
    database = context.database
    missing_ids = (
        dict(_read_pixel_digests(context, "select_missing_pixel_data_after", MIN_ROW_ID))
        if context.report.added
        else {}
    )
    new_rows = _read_pixel_digests(context, "select_pixel_data_after", last_existing_id) if missing_ids else ()
    id_pairs = (
        {"old": missing_ids.pop(digest), "new": image_id} for digest, image_id in new_rows if digest in missing_ids
    )
    for batch in batched(id_pairs, ROWS_PER_TRANSACTION):
        with database.transaction():
            for ids in batch:
                for file_columns in database.fetch_rows(load_query("ingest", "delete_merged_row"), ids):
                    database.execute(load_query("ingest", "update_merged_row"), (*file_columns, ids["old"]))
                    database.execute(load_query("metadata", "queue_image"), (ids["old"], "headers"))
        context.report.added -= len(batch)
        context.report.moved += len(batch)


def _read_pixel_digests(context: IngestContext, query_name: str, last_id: int) -> Iterator[tuple[bytes, int]]:
    """Yield (digest of the pixel-derived columns, image id) for each row of `query_name` after `last_id`."""
    start, length = blob.HEADER.size + 1, blob.FINGERPRINT_SLICE.stop - blob.HEADER.size
    for rows in context.database.iter_pages(load_query("ingest", query_name), last_id, start, length):
        yield from ((hashlib.sha256(repr(columns).encode()).digest()[:16], image_id) for image_id, *columns in rows)
