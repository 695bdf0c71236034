"""Decodes and stores files, and decides whether new content at a stored path is an edit or a different image."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from operator import attrgetter

from sqlcbir.filesystem.content import FileFailure
from sqlcbir.filesystem.file_state import ScannedFile
from sqlcbir.imaging.formats import detect_format_from_name, is_video_name
from sqlcbir.ingest.backfill.embeddings import get_preprocessors, write_embeddings
from sqlcbir.ingest.context import IngestContext
from sqlcbir.ingest.extraction.pool import run_tasks
from sqlcbir.ingest.extraction.spool import Spool
from sqlcbir.ingest.extraction.worker import ExtractedImage, ExtractionTask
from sqlcbir.ingest.failures import record_failures
from sqlcbir.ingest.sidecars import load_sidecars
from sqlcbir.ingest.sync.staging import StagingTable
from sqlcbir.ingest.videos import store_videos
from sqlcbir.store.image_record import ImageRecord
from sqlcbir.store.queries import load_query
from sqlcbir.store.writer import write_records

type ExtractedBatch = list[tuple[ScannedFile, ExtractedImage]]


def store_files(context: IngestContext, files: Spool[ScannedFile], staging: StagingTable) -> None:
    """Decode `files`, write their rows in batched transactions, and update the report."""
    if not context.video:
        extract_and_write(context, files, partial(_write_batch, context, staging))
        return
    with closing(Spool[ScannedFile]()) as images, closing(Spool[ScannedFile]()) as videos:
        images.extend_in_batches(file for file in files if not is_video_name(file.absolute_path))
        videos.extend_in_batches(file for file in files if is_video_name(file.absolute_path))
        extract_and_write(context, images, partial(_write_batch, context, staging))
        store_videos(context, videos, staging)


def extract_and_write(
    context: IngestContext,
    files: Spool[ScannedFile],
    write_batch: Callable[[ExtractedBatch], list[int]],
    get_source: Callable[[ScannedFile], str | bytes | FileFailure] = attrgetter("absolute_path"),
) -> None:
    """Extract `files`, record the failures, and store the images and then their embeddings, in batches.

    `write_batch` stores a batch in one transaction, and returns its image ids. `get_source` returns the path or the
    content of a file.
    """
    # Fail before any row is written: a row without an enabled channel is omitted from every search that uses it.
    preprocessors = get_preprocessors(context.enabled_channels) if files else {}

    def make_task(file: ScannedFile) -> tuple[ScannedFile, ExtractionTask]:
        sidecars, file_stat = load_sidecars(file.sidecar_paths, file.file_stat, file.absolute_path)
        return file._replace(file_stat=file_stat), ExtractionTask(
            get_source(file),
            context.extractors,
            preprocessors,
            format_hint=detect_format_from_name(file.absolute_path),
            byte_count=file_stat.size or 0,
            sidecars=sidecars,
        )

    tasks = map(make_task, files)
    progress = partial(context.progress, "Extracting")
    with closing(run_tasks(tasks, len(files), context, progress)) as batches:
        for results in batches:
            record_failures(
                context, [(file.file_stat, result) for file, result in results if isinstance(result, FileFailure)]
            )
            if batch := [(file, image) for file, image in results if isinstance(image, ExtractedImage)]:
                _embed_batch(context, write_batch(batch), batch)


def _embed_batch(context: IngestContext, ids: list[int], batch: ExtractedBatch) -> None:
    """Add the enabled channels to the images of `batch`, which are stored under `ids`."""
    sql = load_query("channels", "select_features_to_embed")
    rows = [
        (image_id, features, image.model_inputs)
        for image_id, (_, image) in zip(ids, batch, strict=True)
        if image.model_inputs and (features := context.database.fetch_value(sql, (image_id, image.attributes.hash)))
    ]
    for name, embedded_ids in write_embeddings(context.database, context.enabled_channels, rows).items():
        context.report.count_channel(name, added=len(embedded_ids))


def _write_batch(context: IngestContext, staging: StagingTable, batch: ExtractedBatch) -> list[int]:
    records = [ImageRecord(file.file_stat, image.attributes, image.features) for file, image in batch]
    # Compare the images before taking the write lock.
    replaced_paths = [(record.file_stat.path,) for record in records if _is_different_image(context, record, staging)]
    with context.database.transaction():
        context.database.execute_many(load_query("ingest", "displace_row"), replaced_paths)
        write_results = write_records(context.database, records)
    for image_id, change in write_results:
        if change == "changed":
            context.report.changed += 1
            staging.unassign_row(image_id)  # Cancel the move: the file with the old content is only a backup.
        elif change == "added":
            context.report.added += 1
        else:
            context.report.unchanged += 1
    return [image_id for image_id, _ in write_results]


def _is_different_image(context: IngestContext, new_record: ImageRecord, staging: StagingTable) -> bool:
    """Return True if `new_record` is unrelated to the row at its path.

    A file that was rewritten in place counts as an edit. The pixels are compared only if there is contrary evidence.
    """
    staged = staging.get_file(new_record.file_stat.path)
    rows = (
        context.database.fetch_rows(load_query("ingest", "select_record_by_path"), (new_record.file_stat.path,))
        if staged
        else []
    )
    if not rows:
        return False
    inode, features, width, height, content_hash, taken_at, thumbnail, keypoints = rows[0]
    attributes = new_record.attributes
    if content_hash == attributes.hash:
        return False
    dates = {taken_at, attributes.taken_at}
    is_suspected_replacement = (
        staging.has_hash(content_hash, None)  # The old content exists at another path.
        or staging.is_suspected_replacement(new_record.file_stat.path)
        or inode != new_record.file_stat.inode  # The file was replaced, not rewritten.
        or (len(dates) == 2 and None not in dates)
    )
    if not is_suspected_replacement:
        return False
    from sqlcbir.matching.verification import ImageEvidence, is_edit  # Most ingests never need this slow import.

    new_blobs = attributes.get_blob("cbir_thumbnails"), attributes.get_blob("cbir_keypoints")
    return not is_edit(
        ImageEvidence(features, width, height, thumbnail, keypoints),
        ImageEvidence(new_record.features, attributes.width, attributes.height, *new_blobs),
    )
