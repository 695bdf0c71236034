"""Reads the dates and metadata of stored images again, without decoding them, and repairs wrongly decoded images.

The queues are in `cbir_outdated`, and `sql/metadata.sql` describes them. An image leaves a queue in the transaction
that stores its result, so an interrupted run resumes.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import batched
from typing import NamedTuple

from sqlcbir.extractors.registry import EXTRACTORS, Extractor
from sqlcbir.filesystem.content import FileFailure
from sqlcbir.filesystem.file_state import FileStat
from sqlcbir.ingest.backfill.originals import Original, OriginalFinder
from sqlcbir.ingest.context import ROWS_PER_TRANSACTION, IngestContext
from sqlcbir.ingest.extraction.pool import run_tasks
from sqlcbir.ingest.extraction.worker import ExtractedImage, ExtractionTask
from sqlcbir.ingest.sidecars import load_sidecars
from sqlcbir.store.database import Database
from sqlcbir.store.images import parse_ids
from sqlcbir.store.queries import load_query
from sqlcbir.store.writer import replace_features, write_extracted_rows


class _StoredImage(NamedTuple):
    id: int
    hash: bytes | None
    file_stat: FileStat
    updates_date: bool = False


def refresh_headers(context: IngestContext, originals: OriginalFinder) -> None:
    """Update the images in the queue "headers", and backfill the extractors of `context` that need no pixels."""
    database = context.database
    extractors = [extractor for extractor in context.extractors if not extractor.needs_pixels]
    queued_ids = read_queue(database, "headers")
    pending_ids = set[int]().union(*(read_pending_ids(database, extractor) for extractor in extractors))
    ids = queued_ids | pending_ids
    suspected_ids = read_queue(database, "features") if queued_ids else set()

    def make_tasks() -> Iterator[tuple[_StoredImage, ExtractionTask]]:
        for row, original in _find_originals(database, originals, ids):
            sidecars, file_stat = load_sidecars(
                original.sidecars.paths,
                row.file_stat._replace(sidecar_mtime_ns=original.sidecars.hash),
                original.file_path or "",
            )
            has_unreadable_sidecar = file_stat.sidecar_mtime_ns != original.sidecars.hash
            yield (
                row._replace(file_stat=file_stat, updates_date=row.id in queued_ids or has_unreadable_sidecar),
                _make_task(original, extractors)._replace(sidecars=sidecars, checks_decoding=row.id in suspected_ids),
            )

    def write_result(row: _StoredImage, image: ExtractedImage) -> None:
        write_extracted_rows(database, row.id, image.attributes.rows)
        context.report.metadata_added += row.id in pending_ids and "cbir_metadata" in image.attributes.rows
        if row.updates_date:
            columns = {**image.attributes._asdict(), **row.file_stat._asdict(), "id": row.id}
            database.execute(load_query("ingest", "set_date"), columns)
            database.execute(load_query("extractors", "clear_outdated"), (row.id, "headers"))
        if row.id in suspected_ids and not image.may_be_misdecoded:
            database.execute(load_query("extractors", "clear_outdated"), (row.id, "features"))

    _run_pass(context, originals, "Metadata", make_tasks(), len(ids), write_result, is_local=True)


def repair_misdecoded_images(context: IngestContext, originals: OriginalFinder) -> None:
    """Decode the images that `refresh_headers` left in the queue "features", and replace what came from the pixels."""
    database = context.database
    if not (ids := read_queue(database, "features")):
        return
    ids -= read_queue(database, "headers")

    def make_tasks() -> Iterator[tuple[_StoredImage, ExtractionTask]]:
        has_row_sql = load_query("extractors", "has_row")
        for row, original in _find_originals(database, originals, ids):
            extractors = [
                extractor
                for extractor in EXTRACTORS.values()
                if extractor.needs_pixels
                and database.fetch_value(has_row_sql.format(table=extractor.main_table), (row.id,))
            ]
            yield row, _make_task(original, extractors)._replace(kind="new", byte_count=row.file_stat.size or 0)

    def write_result(row: _StoredImage, image: ExtractedImage) -> None:
        context.report.repaired += replace_features(database, row.id, image.attributes, image.features)
        database.execute(load_query("extractors", "clear_outdated"), (row.id, "features"))

    _run_pass(context, originals, "Repairing", make_tasks(), len(ids), write_result)


def read_queue(database: Database, queue_name: str) -> set[int]:
    """Return the ids of the images that `cbir_outdated` lists under `queue_name`."""
    return set(parse_ids(database.fetch_value(load_query("metadata", "select_queued_ids"), (queue_name,))).tolist())


def read_pending_ids(database: Database, extractor: Extractor) -> set[int]:
    """Return the ids of the images whose rows of `extractor` are missing or outdated."""
    template = (
        load_query("extractors", "select_conditional_pending_ids")
        if extractor.condition
        else load_query("extractors", "select_pending_ids")
    )
    sql = template.format(table=extractor.main_table, condition=extractor.condition)
    return set(parse_ids(database.fetch_value(sql, (extractor.name,))).tolist())


def _find_originals(
    database: Database, originals: OriginalFinder, ids: set[int]
) -> Iterator[tuple[_StoredImage, Original]]:
    for page in batched(sorted(ids), ROWS_PER_TRANSACTION):
        params = json.dumps(page), originals.has_linked_tables
        for image_id, content_hash, *file_columns in database.fetch_rows(
            load_query("metadata", "select_originals"), params
        ):
            row = _StoredImage(image_id, content_hash, FileStat(*file_columns))
            if original := originals.find_original(image_id, row.file_stat):
                yield row, original


def _make_task(original: Original, extractors: list[Extractor]) -> ExtractionTask:
    byte_count = len(original.source) if isinstance(original.source, bytes) else 0
    return ExtractionTask(original.source, extractors, {}, "headers", original.format_hint, byte_count)


def _run_pass(
    context: IngestContext,
    originals: OriginalFinder,
    stage: str,
    tasks: Iterable[tuple[_StoredImage, ExtractionTask]],
    task_count: int,
    write_result: Callable[[_StoredImage, ExtractedImage], None],
    is_local: bool = False,
) -> None:
    """Run `tasks`, and call `write_result` within a transaction for each image that has not changed meanwhile.

    `is_local` bypasses the caller's executor, to which each file would be sent whole.
    """
    database, pass_context = context.database, replace(context, executor=None) if is_local else context
    with closing(run_tasks(tasks, task_count, pass_context, partial(context.progress, stage))) as batches:
        for batch in batches:
            originals.record_failures(
                [(row.file_stat, result) for row, result in batch if isinstance(result, FileFailure)]
            )
            with database.transaction():
                for row, result in batch:
                    # A file whose headers alone were read has no hash, but its stat signature was verified.
                    if isinstance(result, ExtractedImage) and database.fetch_value(
                        load_query("metadata", "has_hash"), (row.id, result.attributes.hash or row.hash)
                    ):
                        write_result(row, result)
