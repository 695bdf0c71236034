"""Runs the stages of an ingest in order, for an image column of a user's table."""

import logging
import sqlite3
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import batched, count

from sqlcbir.errors import DatabaseError
from sqlcbir.filesystem.content import compute_content_hash
from sqlcbir.filesystem.file_state import FileStat, ScannedFile
from sqlcbir.filesystem.paths import get_prefix_bounds
from sqlcbir.ingest.backfill.originals import LinkedImageReader, Original
from sqlcbir.ingest.context import ROWS_PER_TRANSACTION, IngestContext
from sqlcbir.ingest.extraction.spool import Spool
from sqlcbir.ingest.failures import record_failures
from sqlcbir.ingest.sync.removals import RemovalFilter
from sqlcbir.ingest.tables.change_detection import (
    NO_IMAGE_FAILURE,
    OUTSIDE_ROOTS_FAILURE,
    TableImageReader,
    TableImageRef,
)
from sqlcbir.ingest.writer import ExtractedBatch, extract_and_write
from sqlcbir.results import format_key
from sqlcbir.store.database import get_result_code
from sqlcbir.store.image_record import ImageRecord
from sqlcbir.store.images import parse_ids
from sqlcbir.store.linked_tables.records import is_source_dropped, read_records
from sqlcbir.store.linked_tables.setup import link_source
from sqlcbir.store.linked_tables.source import TableSource, read_sources
from sqlcbir.store.queries import load_query
from sqlcbir.store.secure_delete import delete_images
from sqlcbir.store.writer import write_records


def ingest_table(context: IngestContext, source: TableSource, allowed_directories: Sequence[str]) -> None:
    """Synchronize the stored images with the column `source`.

    `allowed_directories` lists the directories, besides the database's, in which the table's files may be read.
    """
    if is_source_dropped(context.database, source):
        logging.getLogger("sqlcbir").warning(
            "%s is gone, or has lost a column that was ingested, so its pictures are in no result. "
            "Put it back, or drop them with `sqlcbir remove DB --table %s`.",
            *[source.table] * 2,
        )
        return
    link_source(context.database, source)
    context = replace(context, stores_file_paths=False)
    table_ingest = _TableIngest(context, source, TableImageReader(context, source, allowed_directories))
    with (
        closing(Spool[TableImageRef]()) as candidate_refs,
        closing(Spool[TableImageRef]()) as changed_refs,
        closing(Spool[ScannedFile]()) as new_files,
    ):
        table_ingest.prepare_links()
        removals = RemovalFilter(context)
        candidate_refs.extend_in_batches(
            image_ref
            for image_ref in table_ingest.reader.scan_rows()
            if image_ref.image_id or removals.accepts_record(source, image_ref.key, image_ref.size)
        )
        removals.delete_cancelled()
        table_ingest.queue_sidecar_changes()
        changed_refs.extend_in_batches(table_ingest.verify_links(candidate_refs))
        new_files.extend_in_batches(table_ingest.link_stored_images(changed_refs))
        extract_and_write(
            context, new_files, table_ingest.write_batch, lambda file: table_ingest.reader.read_image(file.table_image)
        )
    table_ingest.delete_orphaned_images()


class _TableIngest:
    """The stages of a table ingest.

    A dirty link belongs to no table row until a stage relinks it. Images with dirty links are deleted at the end.
    """

    def __init__(self, context: IngestContext, source: TableSource, reader: TableImageReader) -> None:
        self.reader, self._context, self._database, self._source = reader, context, context.database, source
        self._data_version = context.database.fetch_value("PRAGMA data_version")

    def prepare_links(self) -> None:
        """Clear the table's failures and dangling links, and mark the links of deleted rows as dirty."""
        with self._database.transaction():
            self._database.execute(
                load_query("linked_tables", "delete_failures"), get_prefix_bounds(self._source.path_prefix)
            )
            self._database.execute(self._source.format_query("delete_dangling_links"))
            # No trigger fires for a row that OR REPLACE deletes.
            self._database.execute(self._source.format_query("mark_orphans_dirty"))

    def queue_sidecar_changes(self) -> None:
        """Queue the images whose sidecars differed in the scan for `refresh_headers`."""
        if ids := self.reader.changed_sidecar_ids:
            with self._database.transaction():
                self._database.execute_many(
                    load_query("metadata", "queue_image"), [(image_id, "headers") for image_id in ids]
                )

    def verify_links(self, image_refs: Spool[TableImageRef]) -> Iterator[TableImageRef]:
        """Confirm the links whose content is unchanged, mark the others dirty, and yield the rows needing an image."""
        for batch_index, batch in enumerate(batched(image_refs, ROWS_PER_TRANSACTION)):
            self._context.progress("Comparing", batch_index * ROWS_PER_TRANSACTION, len(image_refs))
            verified_refs = [
                image_ref for image_ref in batch if image_ref.stored_hash and self._is_content_unchanged(image_ref)
            ]
            verified_ids = {image_ref.image_id for image_ref in verified_refs}
            with self._database.transaction():
                dirty_ids = [
                    (image_ref.image_id,)
                    for image_ref in batch
                    if image_ref.image_id and image_ref.image_id not in verified_ids
                ]
                self._database.execute_many(self._source.format_query("mark_dirty"), dirty_ids)
                for image_ref in verified_refs:
                    if not image_ref.has_current_link:
                        self._write_link(image_ref, image_ref.image_id, image_ref.stored_hash)
            # A file outside the allowed directories is not a failure if its image is already stored.
            unchanged_keys = {
                image_ref.key for image_ref in verified_refs if image_ref.failure in (None, OUTSIDE_ROOTS_FAILURE)
            }
            self._context.report.unchanged += len(unchanged_keys)
            failed_refs = [
                image_ref
                for image_ref in batch
                if image_ref.failure not in (None, NO_IMAGE_FAILURE) and image_ref.key not in unchanged_keys
            ]
            record_failures(
                self._context,
                [
                    (FileStat(self._source.make_path(image_ref.key)), image_ref.failure)
                    for image_ref in failed_refs
                    if image_ref.failure
                ],
            )
            yield from (
                image_ref for image_ref in batch if not image_ref.failure and image_ref.key not in unchanged_keys
            )

    def link_stored_images(self, image_refs: Spool[TableImageRef]) -> Iterator[ScannedFile]:
        """Link the rows whose images are already stored, and yield the others as files to decode.

        Such an image has moved to another key, or `Collection.add` stored it under the row's key.
        """
        database, source = self._database, self._source
        has_dirty_links, sources = (
            database.fetch_value(source.format_query("select_dirty_ids")) is not None,
            read_sources(database),
        )
        for batch in batched(image_refs, ROWS_PER_TRANSACTION):
            new_files = []
            with database.transaction():
                for image_ref in batch:
                    added_rows = database.fetch_rows(
                        load_query("linked_tables", "select_added_image"), (format_key(image_ref.key),)
                    )
                    content = self.reader.read_image(image_ref) if has_dirty_links or added_rows else None
                    digest = compute_content_hash(content) if isinstance(content, bytes) else None
                    added_id, added_hash = added_rows[0] if added_rows else (0, None)
                    if digest and added_hash == digest and not self._is_linked(added_id, sources):
                        # The name is kept, because the user may join on it.
                        self._write_link(image_ref, added_id, digest)
                        self._context.report.unchanged += 1
                    elif digest and (
                        moved_id := database.fetch_value(
                            source.format_query("select_dirty_id_by_content"), (image_ref.size, digest)
                        )
                    ):
                        self._write_link(image_ref, moved_id, digest)
                        database.execute(
                            load_query("linked_tables", "update_image_path"),
                            (self._make_unique_name(image_ref), moved_id),
                        )
                        self._context.report.moved += 1
                    else:
                        path, sidecars = self.reader.locate_file(image_ref.file_path)
                        file_stat = FileStat(
                            self._source.make_path(image_ref.key), image_ref.size, sidecar_mtime_ns=sidecars.hash
                        )
                        new_files.append(ScannedFile(path or "", file_stat, sidecars.paths, table_image=image_ref))
            yield from new_files

    def write_batch(self, batch: ExtractedBatch) -> list[int]:
        """Store the images in `batch`, link them to their table rows, and return their ids."""
        with self._database.transaction():
            # A row whose image was replaced keeps its image id.
            old_paths = [
                self._database.fetch_value(self._source.format_query("select_dirty_path_by_key"), file.table_image.key)
                for file, _ in batch
            ]
            records, used_names = [], set[str]()
            for (file, image), old_path in zip(batch, old_paths, strict=True):
                used_names.add(path := old_path or self._make_unique_name(file.table_image, used_names))
                records.append(ImageRecord(file.file_stat._replace(path=path), image.attributes, image.features))
            ids = [image_id for image_id, _ in write_records(self._database, records)]
            for (file, image), image_id in zip(batch, ids, strict=True):
                self._write_link(file.table_image, image_id, image.attributes.hash)
        self._context.report.added += old_paths.count(None)
        self._context.report.changed += len(batch) - old_paths.count(None)
        return ids

    def delete_orphaned_images(self) -> None:
        """Delete the images with dirty links. Each is rechecked, as another process may just have marked it dirty."""
        for image_id in parse_ids(self._database.fetch_value(self._source.format_query("select_dirty_ids"))).tolist():
            if read_records(self._database, [image_id], [self._source]).by_id:
                continue
            self._context.report.missing += 1
            try:
                with self._database.transaction():
                    delete_images(self._database, [image_id], erases=self._context.prune)
                    self._database.execute(self._source.format_query("delete_link"), (image_id,))
                self._context.report.pruned += 1
            except DatabaseError as error:
                if get_result_code(error.__cause__) != sqlite3.SQLITE_CONSTRAINT:
                    raise
                self._context.report.referenced += 1

    def _is_content_unchanged(self, image_ref: TableImageRef) -> bool:
        if image_ref.failure:
            return True  # The file is unreadable now, but has the path from which the image was ingested.
        content = self.reader.read_image(image_ref)
        return isinstance(content, bytes) and compute_content_hash(content) == image_ref.stored_hash

    def _write_link(self, image_ref: TableImageRef, image_id: int | None, digest: bytes | None) -> None:
        """Link the row of `image_ref` to `image_id`. Call within a transaction.

        No trigger records a change to an unlinked row, so the value is rechecked if another connection has written.
        """
        self._database.execute(
            self._source.format_query("write_link"),
            (image_id, *image_ref.key, image_ref.file_path, image_ref.stat_signature),
        )
        if self._has_external_writes():
            value = self._database.fetch_value(self._source.format_query("select_value_by_key"), image_ref.key)
            if (compute_content_hash(value) if isinstance(value, bytes) else value) != (image_ref.file_path or digest):
                self._database.execute(self._source.format_query("mark_dirty"), (image_id,))

    def _has_external_writes(self) -> bool:
        return bool(self._database.fetch_value("PRAGMA data_version") != self._data_version)

    def _is_linked(self, image_id: int, sources: Iterable[TableSource]) -> bool:
        return any(
            self._database.fetch_rows(source.format_query("filter_linked_ids"), (f"[{image_id}]",))
            for source in sources
        )

    def _make_unique_name(self, image_ref: TableImageRef, used_names: Container[str] = ()) -> str:
        """Return an unused stored path for `image_ref`. An image whose row changed its key may have the default."""
        names = (self._source.make_path(image_ref.key) + f" ({number})" * (number > 1) for number in count(1))
        return next(
            name
            for name in names
            if name not in used_names
            and not self._database.fetch_rows(load_query("ingest", "select_image_by_path"), (name,))
        )


def make_linked_image_reader(context: IngestContext, allowed_directories: Sequence[str]) -> LinkedImageReader:
    """Return a function that maps an image id to the encoded image in its linked row, or to None if that is stale."""
    sources = read_sources(context.database)
    readers = {source: TableImageReader(context, source, allowed_directories) for source in sources}

    def read_linked_image(image_id: int) -> Original | None:
        if not (record := read_records(context.database, [image_id], sources).by_id.get(image_id)):
            return None
        value = context.database.fetch_value(record.source.format_query("select_value_by_key"), record.key)
        content = readers[record.source].read_column_value(value)
        return Original(content, *readers[record.source].locate_file(value)) if isinstance(content, bytes) else None

    return read_linked_image
