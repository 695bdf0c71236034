"""Computes the extractor rows and the model channels that stored images lack, or have from another version."""

import json
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import batched
from typing import NamedTuple

from sqlcbir.extractors.registry import Extractor
from sqlcbir.filesystem.content import FileFailure
from sqlcbir.filesystem.file_state import FileStat
from sqlcbir.filesystem.walk import DirectoryWalk
from sqlcbir.ingest.backfill.embeddings import EnabledChannel, get_preprocessors, write_embeddings
from sqlcbir.ingest.backfill.headers import read_pending_ids, refresh_headers, repair_misdecoded_images
from sqlcbir.ingest.backfill.originals import LinkedImageReader, OriginalFinder
from sqlcbir.ingest.backfill.places import backfill_places
from sqlcbir.ingest.context import IngestContext
from sqlcbir.ingest.extraction.pool import run_tasks
from sqlcbir.ingest.extraction.worker import ExtractedImage, ExtractionResult, ExtractionTask
from sqlcbir.store.images import parse_ids
from sqlcbir.store.queries import load_query
from sqlcbir.store.writer import write_extracted_rows

_ROWS_PER_QUERY = 64


class _BackfillRow(NamedTuple):
    id: int
    features: bytes
    hash: bytes | None
    file_stat: FileStat
    is_file: bool  # True if the image is read from the file at `file_stat.path`.


def run_backfill(
    context: IngestContext,
    walk: DirectoryWalk | None = None,
    read_linked_image: LinkedImageReader = lambda image_id: None,
) -> None:
    """Backfill the extractors and the enabled channels of `context`, committing in batches, and update its report.

    An image's original is its file, if `walk` includes it and it is unchanged, or else `read_linked_image(id)`.
    """
    originals = OriginalFinder(context, walk, read_linked_image)
    if originals.has_sources:
        refresh_headers(context, originals)
        repair_misdecoded_images(context, originals)
    backfill_places(context)
    extractors = [extractor for extractor in context.extractors if extractor.needs_pixels]
    backfill = _Backfill(context, extractors, originals)
    # Extractors try the thumbnail first, which avoids a file read. Models try the original first.
    backfill.run_pass([extractor for extractor in extractors if extractor.accepts_thumbnail], [], uses_thumbnails=True)
    backfill.run_pass(extractors, context.enabled_channels, uses_thumbnails=False)
    backfill.run_pass([], context.enabled_channels, uses_thumbnails=True)
    for channel in context.enabled_channels:
        missing_ids = json.dumps(list(backfill.pending_ids[channel.name]))
        missing_count = context.database.fetch_value(load_query("channels", "count_untrashed"), (missing_ids,))
        context.report.count_channel(channel.name, missing=missing_count)


class _Backfill:
    """The state of one backfill. `pending_ids` has the unprocessed image ids by extractor name or channel name."""

    def __init__(self, context: IngestContext, extractors: Sequence[Extractor], originals: OriginalFinder) -> None:
        self._context, self._originals = context, originals
        self.pending_ids = {extractor.name: read_pending_ids(context.database, extractor) for extractor in extractors}
        for channel in context.enabled_channels:
            ids = context.database.fetch_value(load_query("channels", "select_pending_ids"), (channel.marker,))
            self.pending_ids[channel.name] = set(parse_ids(ids).tolist())

    def run_pass(
        self, extractors: Sequence[Extractor], channels: Sequence[EnabledChannel], uses_thumbnails: bool
    ) -> None:
        """Compute `extractors` and `channels` for their pending images, from the thumbnails or from the originals."""
        context = self._context
        names = [item.name for items in (extractors, channels) for item in items if self.pending_ids[item.name]]
        ids = sorted({image_id for name in names for image_id in self.pending_ids[name]})
        tasks = self._make_tasks(ids, extractors, channels, uses_thumbnails)
        progress = partial(context.progress, ", ".join(names).capitalize())
        with closing(run_tasks(tasks, len(ids), context, progress)) as batches:
            for batch in batches:
                self._write_batch(batch, extractors, channels, uses_thumbnails)

    def _make_tasks(
        self, ids: list[int], extractors: Sequence[Extractor], channels: Sequence[EnabledChannel], uses_thumbnails: bool
    ) -> Iterator[tuple[_BackfillRow, ExtractionTask]]:
        """Yield a task for each of `ids` whose thumbnail or original is available."""
        has_source = uses_thumbnails or self._originals.has_sources
        for page in batched(ids if has_source else (), _ROWS_PER_QUERY):
            rows = self._context.database.fetch_rows(
                load_query("extractors", "select_backfill_rows"),
                (json.dumps(page), uses_thumbnails, self._originals.has_linked_tables),
            )
            for image_id, features, content_hash, original_side, thumbnail, *file_columns in rows:
                file_stat = FileStat(*file_columns)
                original = None if uses_thumbnails else self._originals.find_original(image_id, file_stat)
                if source := original.source if original else thumbnail:
                    is_file = isinstance(source, str)
                    task = ExtractionTask(
                        source,
                        [extractor for extractor in extractors if image_id in self.pending_ids[extractor.name]],
                        get_preprocessors(
                            channel for channel in channels if image_id in self.pending_ids[channel.name]
                        ),
                        "thumbnail" if uses_thumbnails else "original",
                        original.format_hint if original else None,
                        file_stat.size or 0 if is_file else len(source),
                        original_side,
                    )
                    yield _BackfillRow(image_id, features, content_hash, file_stat, is_file), task

    def _write_batch(
        self,
        batch: list[tuple[_BackfillRow, ExtractionResult]],
        extractors: Sequence[Extractor],
        channels: Sequence[EnabledChannel],
        uses_thumbnails: bool,
    ) -> None:
        """Store the results in `batch`, except for an image that was changed or deleted since its row was read."""
        database, report = self._context.database, self._context.report
        self._originals.record_failures(
            [(row.file_stat, result) for row, result in batch if row.is_file and isinstance(result, FileFailure)],
        )
        images = [
            (row, image)
            for row, image in batch
            if isinstance(image, ExtractedImage) and (uses_thumbnails or image.attributes.hash == row.hash)
        ]
        with database.transaction():
            for row, image in images:
                if database.fetch_value(load_query("extractors", "has_features"), (row.id, row.features)):
                    write_extracted_rows(database, row.id, image.attributes.rows)
                    report.keypoints_added += uses_thumbnails and "cbir_keypoints" in image.attributes.rows
                for extractor in extractors:
                    self.pending_ids[extractor.name].discard(row.id)
        embedding_inputs = [(row.id, row.features, image.model_inputs) for row, image in images]
        for name, ids in write_embeddings(database, channels, embedding_inputs).items():
            self.pending_ids[name].difference_update(ids)
            report.count_channel(name, added=len(ids), from_thumbnails=len(ids) * uses_thumbnails)
