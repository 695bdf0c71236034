"""Remembers the video options, samples and stores videos, and samples again those whose frames lack something."""

import io
import json
import math
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import batched

from PIL import Image

from sqlcbir.errors import OptionError
from sqlcbir.filesystem.content import FileFailure
from sqlcbir.filesystem.file_state import FileStat, ScannedFile
from sqlcbir.filesystem.walk import DirectoryWalk
from sqlcbir.imaging.formats import has_video_decoder, require_video_decoder
from sqlcbir.ingest.backfill.embeddings import get_preprocessors, write_embeddings
from sqlcbir.ingest.backfill.originals import OriginalFinder
from sqlcbir.ingest.context import IngestContext
from sqlcbir.ingest.extraction.pool import run_tasks
from sqlcbir.ingest.extraction.spool import Spool
from sqlcbir.ingest.extraction.worker import ExtractedFrame, ExtractedVideo, ExtractionTask
from sqlcbir.ingest.failures import record_failures
from sqlcbir.ingest.sidecars import load_sidecars
from sqlcbir.ingest.sync.staging import StagingTable
from sqlcbir.store.images import read_feature_rows
from sqlcbir.store.queries import load_query
from sqlcbir.store.schema import read_meta, write_meta
from sqlcbir.store.videos import VideoRecord, displace_file, write_video
from sqlcbir.validation import parse_number

_FRAMES_PER_EMBEDDING_BATCH = 32
# In seconds. Times are stored in whole milliseconds.
_MIN_FRAME_INTERVAL = 0.01


def parse_video_options(video: bool | None, frame_interval: float | None) -> tuple[bool | None, float | None]:
    """Validate these keywords of `Collection.ingest`, and return them. An interval implies `video`."""
    if frame_interval is not None:
        if not (video or video is None):
            raise OptionError("--frame-interval and --no-video contradict each other. Give only one.")
        video, frame_interval = True, parse_number(frame_interval, "the frame interval", _MIN_FRAME_INTERVAL)
    if video:
        require_video_decoder()
    return video, frame_interval


def apply_video_options(context: IngestContext) -> None:
    """Remember the options `video` and `frame_interval` of `context` if they are set, and else restore them."""
    database = context.database
    if context.video is not None:
        with database.transaction():
            write_meta(database, "video", int(bool(context.video)))
            if context.frame_interval or not context.video:
                write_meta(database, "frame_interval", context.frame_interval)
    # On a machine without the decoder, the photos are still ingested.
    context.video = read_meta(database, "video") == 1 and has_video_decoder()
    interval = read_meta(database, "frame_interval")
    context.frame_interval = (
        interval if isinstance(interval, float) and _MIN_FRAME_INTERVAL <= interval < math.inf else None
    )


def store_videos(context: IngestContext, files: Spool[ScannedFile], staging: StagingTable | None) -> None:
    """Sample `files`, store each in one transaction, and update the report. `staging` has the pending moves."""
    preprocessors = get_preprocessors(context.enabled_channels) if files else {}

    def make_task(file: ScannedFile) -> tuple[ScannedFile, ExtractionTask]:
        sidecars, file_stat = load_sidecars(file.sidecar_paths, file.file_stat, file.absolute_path)
        return file._replace(file_stat=file_stat), ExtractionTask(
            file.absolute_path,
            context.extractors,
            preprocessors,
            "video",
            byte_count=file_stat.size or 0,
            sidecars=sidecars,
            frame_interval=context.frame_interval,
        )

    # The caller's executor is not used, because each file would be read into memory and sent to it.
    progress = partial(context.progress, "Sampling videos")
    with closing(run_tasks(map(make_task, files), len(files), replace(context, executor=None), progress)) as batches:
        for file, result in (item for batch in batches for item in batch):
            if isinstance(result, FileFailure):
                record_failures(context, [(file.file_stat, result)])
            elif isinstance(result, ExtractedVideo):
                _embed_frames(context, _store_video(context, file, result, staging), result.frames)


def resample_videos(context: IngestContext, walk: DirectoryWalk) -> None:
    """Sample again the unchanged videos of `walk` that are incomplete, have another interval, or need a backfill."""
    queries = [
        (load_query("videos", "select_outdated_video_ids"), context.frame_interval),
        *(
            (load_query("videos", "select_video_ids_without_rows").format(table=extractor.main_table), extractor.name)
            for extractor in context.extractors
            if not extractor.condition
        ),
        *((load_query("videos", "select_video_ids_without_channel"), item.marker) for item in context.enabled_channels),
    ]
    ids = {video_id for sql, param in queries for (video_id,) in context.database.fetch_rows(sql, (param,))}
    rows = context.database.fetch_rows(load_query("videos", "select_video_files"), (json.dumps(list(ids)),))
    originals = OriginalFinder(context, walk, lambda image_id: None)
    with closing(Spool[ScannedFile]()) as files:
        for video_id, *file_columns in rows:
            file_stat = FileStat(*file_columns)
            if (original := originals.find_original(video_id, file_stat)) and (path := original.file_path):
                file_stat = file_stat._replace(sidecar_mtime_ns=original.sidecars.hash)
                files.extend([ScannedFile(path, file_stat, original.sidecars.paths)])
        store_videos(context, files, None)


def _store_video(
    context: IngestContext, file: ScannedFile, video: ExtractedVideo, staging: StagingTable | None
) -> list[int]:
    """Write `video`, count it in the report, and return the ids of its frames."""
    database, report, attributes = context.database, context.report, video.attributes
    frames = {frame.seconds: (frame.image.attributes, frame.image.features) for frame in video.frames}
    with database.transaction():
        for video_id, stored_hash, taken_at in database.fetch_rows(
            load_query("videos", "select_video_by_path"), (file.file_stat.path,)
        ):
            # New content is an edit, unless the stored video has moved elsewhere or was taken at another time.
            has_other_date = taken_at and attributes.taken_at and taken_at != attributes.taken_at
            if stored_hash != attributes.hash and staging and (has_other_date or staging.is_row_assigned(video_id)):
                displace_file(database, file.file_stat.path)
        frame_ids, outcome = write_video(
            database, VideoRecord(file.file_stat, attributes, video.duration, context.frame_interval, frames)
        )
    report.added += outcome == "added"
    report.changed += outcome == "changed"
    report.unchanged += outcome == "unchanged" and staging is not None  # The scan has counted a resampled video.
    report.videos += 1
    report.frames += len(frame_ids)
    return frame_ids


def _embed_frames(context: IngestContext, frame_ids: list[int], frames: list[ExtractedFrame]) -> None:
    """Add the enabled channels to `frames`, which are stored under `frame_ids`."""
    preprocessors = get_preprocessors(context.enabled_channels)
    jpegs = {image_id: frame.model_jpeg for image_id, frame in zip(frame_ids, frames, strict=True)}
    for batch in batched(frame_ids if preprocessors else (), _FRAMES_PER_EMBEDDING_BATCH):
        rows = []
        for image_id, features in read_feature_rows(context.database, batch):
            image = Image.open(io.BytesIO(jpegs[image_id]))
            rows.append((image_id, features, {name: preprocess(image) for name, preprocess in preprocessors.items()}))
        for name, embedded_ids in write_embeddings(context.database, context.enabled_channels, rows).items():
            context.report.count_channel(name, added=len(embedded_ids))
