"""Runs the stages of an ingest in order, for directories, files and linked tables."""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import batched
from typing import Any

from sqlcbir.filesystem.path_resolution import resolve_root_paths
from sqlcbir.filesystem.paths import StrPath, format_local_path
from sqlcbir.filesystem.walk import DirectoryWalk, build_exclusion_matcher
from sqlcbir.ingest.backfill.embeddings import enable_channels
from sqlcbir.ingest.backfill.pipeline import run_backfill
from sqlcbir.ingest.context import ROWS_PER_TRANSACTION, IngestContext
from sqlcbir.ingest.extraction.spool import Spool
from sqlcbir.ingest.failures import delete_stale_failures, record_failures
from sqlcbir.ingest.metadata_option import apply_metadata_option, is_metadata_undecided
from sqlcbir.ingest.report import IngestReport
from sqlcbir.ingest.sync import file_status, move_detection
from sqlcbir.ingest.sync.availability import FileAvailability
from sqlcbir.ingest.sync.change_detection import ChangeScanner
from sqlcbir.ingest.sync.directories import (
    delete_pruned_directories,
    drop_exclusions,
    record_directories,
    update_symlinks,
)
from sqlcbir.ingest.sync.move_detection import merge_metadata_edits
from sqlcbir.ingest.sync.removals import RemovalFilter
from sqlcbir.ingest.sync.rescan import RescanBoundary, select_rescan_directories
from sqlcbir.ingest.sync.staging import StagingTable
from sqlcbir.ingest.tables.pipeline import ingest_table, make_linked_image_reader
from sqlcbir.ingest.videos import apply_video_options, resample_videos
from sqlcbir.ingest.writer import store_files
from sqlcbir.metadata.sidecar_index import is_sidecar_name
from sqlcbir.store.directories import read_exclusion_rules
from sqlcbir.store.linked_tables.setup import TableOptions, resolve_sources
from sqlcbir.store.linked_tables.source import read_sources
from sqlcbir.store.queries import load_query
from sqlcbir.store.schema import has_collection
from sqlcbir.store.trash import recover_trash
from sqlcbir.store.videos import adapt_query, link_live_photos
from sqlcbir.store.writer import write_session


def run_ingest(context: IngestContext, paths: Sequence[StrPath], table: TableOptions | None) -> IngestReport:
    """Ingest the directories and files in `paths`, or else the stored directories and linked tables.

    If `table` is set, ingest that table's images; `paths` then only lists the directories in which its files may be.
    """
    database = context.database
    # Validate the paths and the table before anything is written.
    root_paths = resolve_root_paths(paths) if paths or not (table or has_collection(database)) else []
    sources = resolve_sources(database, table) if table else []
    with write_session(database):
        recover_trash(database)
        context.extractors = apply_metadata_option(database, context.extractors, context.stores_metadata)
        context.report.is_metadata_undecided = is_metadata_undecided(database)
        apply_video_options(context)
        if not (table or paths):
            _configure_rescan(context)
        scan_paths = select_rescan_directories(context) if context.is_rescan else paths
        drop_exclusions(context, resolve_root_paths(scan_paths) if scan_paths else [])
        context.enabled_channels = enable_channels(database, context.channels, context.models, context.device)
        walk = None if table else _ingest_paths(context, scan_paths)
        recover_trash(database)  # A directory that was ingested under a new name may contain the trash.
        for source in sources if table or paths else read_sources(database):
            ingest_table(context, source, root_paths)
        if walk and context.video:
            resample_videos(context, walk)
        run_backfill(context, walk, make_linked_image_reader(context, root_paths))
        link_live_photos(database)
        context.progress("Indexing", 0, None)
    return context.report


def _configure_rescan(context: IngestContext) -> None:
    """Mark `context` as a rescan. It adds no thumbnails to a collection that was ingested without them."""
    context.is_rescan = True
    if context.database.fetch_value(load_query("directories", "lacks_thumbnails")):
        context.extractors = [extractor for extractor in context.extractors if extractor.name != "thumbnails"]


def _ingest_paths(context: IngestContext, paths: Sequence[StrPath]) -> DirectoryWalk:
    """Synchronize `paths`, prune if requested, and fill in the report's status counts."""
    report, walk = context.report, _sync_paths(context, paths)
    report.rejected_files = [format_local_path(path) for path in walk.rejected_roots if not is_sidecar_name(path)]
    if context.prune:
        _prune_missing(context, paths, walk)
    report.missing = report.pruned + sum(1 for _ in file_status.select_ids_by_status(context, walk, "missing"))
    report.offline = sum(1 for _ in file_status.select_ids_by_status(context, walk, "offline"))
    report.excluded_but_stored = sum(1 for _ in file_status.select_ids_by_status(context, walk, "excluded"))
    if report.excluded_but_stored:
        report.excluded_elsewhere = sum(
            1 for _ in file_status.select_ids_by_status(context, walk, "excluded", in_scope=False)
        )
    for directory, glob in sorted(walk.exclusions.matched_stored_globs):
        if glob not in context.exclude:
            report.remembered_exclusions.setdefault(directory, []).append(glob)
    return walk


def _sync_paths(context: IngestContext, paths: Sequence[StrPath]) -> DirectoryWalk:
    """Scan `paths` once, update the rows to match, and return the completed walk."""

    def is_stored_symlink(path: str) -> bool:
        return bool(context.database.fetch_value(adapt_query(load_query("ingest", "select_is_link"), path), (path,)))

    with ExitStack() as stack:

        def create_spool() -> Spool[Any]:
            return stack.enter_context(closing(Spool()))

        exclusions, symlinks = (
            build_exclusion_matcher(context.exclude, paths, read_exclusion_rules(context.database)),
            create_spool(),
        )
        walk = DirectoryWalk(
            paths,
            context.base_directory,
            exclusions,
            is_stored_symlink,
            lambda path: symlinks.extend([path]),
        )
        walk.accepts_videos = bool(context.video)
        record_directories(context, walk)
        removals = RemovalFilter(context)
        scanner = stack.enter_context(closing(ChangeScanner(context, removals)))
        staging = stack.enter_context(closing(StagingTable()))
        walk.directory_filters.append(removals.accepts_directory)
        if context.is_rescan:
            walk.directory_filters.append(RescanBoundary(context, walk, staging).accepts_directory)
        scanner.scan_roots(walk)
        for glob in () if context.is_quiet else sorted(exclusions.unmatched_globs):
            logging.getLogger("sqlcbir").warning("Nothing matched the exclusion '%s'. Check its spelling.", glob)
        delete_stale_failures(context, walk)
        for failures in batched(scanner.read_failures, ROWS_PER_TRANSACTION):
            record_failures(context, failures)

        # Make all decisions from the existing rows, before any of them is modified.
        availability, candidate_files, held_back_updates, status_updates = (
            FileAvailability(context, walk, staging),
            create_spool(),
            create_spool(),
            create_spool(),
        )
        move_detection.stage_files(context, scanner.changed_files, staging, candidate_files)
        move_detection.assign_rows(context, staging, availability)
        held_back_updates.extend_in_batches(file_status.hold_back_replacements(context, staging, availability))
        status_updates.extend_in_batches(
            file_status.find_status_updates(context, walk, scanner.matched_row_counts, staging, availability)
        )
        update_symlinks(context, walk, symlinks, availability)
        availability.record_directories(os.path.dirname(file.absolute_path) for file in candidate_files)
        file_status.write_statuses(context, status_updates)
        file_status.write_statuses(context, held_back_updates)

        # A new file at the old path of a moved file may be an edit of it, in which case the move is cancelled.
        conflicting_files, remaining_files, last_existing_id = (
            create_spool(),
            create_spool(),
            context.database.fetch_value(load_query("ingest", "select_max_id")),
        )
        conflicting_files.extend_in_batches(staged.file for staged in staging.select_path_conflicts())
        store_files(context, conflicting_files, staging)
        for file in conflicting_files:
            staging.mark_done(file.file_stat.path)
        move_detection.apply_moves(context, staging)
        remaining_files.extend_in_batches(
            file for file in candidate_files if not staging.is_handled(file.file_stat.path)
        )
        store_files(context, remaining_files, staging)
    merge_metadata_edits(context, last_existing_id)
    return walk


def _prune_missing(context: IngestContext, paths: Sequence[StrPath], walk: DirectoryWalk) -> None:
    """Delete the rows that are still missing after a second scan. A file renamed during the first looks missing."""
    with closing(Spool[int]()) as missing_ids:
        missing_ids.extend_in_batches(file_status.select_ids_by_status(context, walk, "missing"))
        if missing_ids:
            rescan_context = replace(context, report=IngestReport(), is_quiet=True)
            _sync_paths(rescan_context, paths)
            context.report.added += rescan_context.report.added
            context.report.changed += rescan_context.report.changed
            context.report.moved += rescan_context.report.moved
            context.report.videos += rescan_context.report.videos
            context.report.frames += rescan_context.report.frames
            file_status.prune_rows(context, missing_ids)
            delete_pruned_directories(context, walk)
