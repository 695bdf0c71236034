"""Reads and writes videos. A video is a row of `cbir_videos`, and each of its frames is a row of `cbir_images`."""

import json
import re
from collections.abc import Iterable, Mapping
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from sqlcbir.filesystem.file_state import FileStat
from sqlcbir.imaging.formats import is_still_image, is_video_name
from sqlcbir.store.database import Database
from sqlcbir.store.image_record import ImageAttributes, ImageRecord
from sqlcbir.store.queries import load_query
from sqlcbir.store.schema import fetch_compatible_rows
from sqlcbir.store.secure_delete import delete_images
from sqlcbir.store.writer import WriteOutcome, write_records

# What the statement `displace_row` appends to a path.
_DISPLACED_SUFFIX = re.compile(r" \(replaced, id \d+\)$")
# A Live Photo's video lasts about 3 s, and longer if several were taken in a row.
_MAX_LIVE_PHOTO_SECONDS = 6
# A video's date may be in UTC and its still's in local time. Time zones are multiples of 15 minutes, up to 14 hours.
_TIME_ZONE_STEP_SECONDS, _MAX_TIME_ZONE_SECONDS = 15 * 60, 14 * 3600


class VideoRecord(NamedTuple):
    """Everything that is written for one video. `attributes` has no rows."""

    file_stat: FileStat
    attributes: ImageAttributes
    duration: float
    frame_interval: float | None
    frames: Mapping[float, tuple[ImageAttributes, bytes]]  # The attributes and the features, by seconds. Not empty.


def adapt_query(sql: str, path: str) -> str:
    """Return `sql`, which names only the file columns of `cbir_images`, for the table that holds the file `path`."""
    return sql.replace("cbir_images", "cbir_videos") if is_video_name(_DISPLACED_SUFFIX.sub("", path)) else sql


def displace_file(database: Database, path: str) -> None:
    """Free `path` for another file. The image or video that has it keeps its id, and is marked as missing."""
    database.execute(adapt_query(load_query("ingest", "displace_row"), path), (path,))


def execute_for_files(database: Database, sql: str, param_sets: Iterable[Mapping[str, object]]) -> None:
    """Execute `sql` for each of `param_sets`, as `adapt_query` adapts it to the parameter `path`."""
    for adapted_sql, group in groupby(param_sets, lambda params: adapt_query(sql, str(params["path"]))):
        database.execute_many(adapted_sql, group)


def write_video(database: Database, record: VideoRecord) -> tuple[list[int], WriteOutcome]:
    """Store `record` in one transaction, and return the ids of its frames and the outcome.

    The video at the same path keeps its id, and so do its frames at the same times. Its other frames are deleted.
    """
    file_stat = record.file_stat
    with database.transaction():
        rows = database.fetch_rows(load_query("videos", "select_video_by_path"), (file_stat.path,))
        video_id, stored_hash, _ = rows[0] if rows else (None, None, None)
        old_frames = database.fetch_rows(load_query("videos", "select_frame_paths"), (video_id,))
        old_paths = {seconds: path for seconds, _, path in old_frames}
        # No file's path starts with three slashes. `update_video` replaces these temporary paths.
        frame_records = [
            ImageRecord(FileStat(old_paths.get(seconds, f"///{file_stat.path}#{seconds}")), attributes, features)
            for seconds, (attributes, features) in record.frames.items()
        ]
        frame_ids = [image_id for image_id, _ in write_records(database, frame_records, are_frames=True)]
        if video_id is None:
            video_id = frame_ids[0]
            displace_file(database, file_stat.path)
            database.execute(load_query("videos", "insert_video"), (video_id, file_stat.path))
        database.execute_many(
            load_query("videos", "write_frame"),
            [(image_id, video_id, seconds) for image_id, seconds in zip(frame_ids, record.frames, strict=True)],
        )
        if obsolete_ids := [image_id for seconds, image_id, _ in old_frames if seconds not in record.frames]:
            delete_images(database, obsolete_ids, erases=False)
        columns = {**record._asdict(), **record.attributes._asdict(), **file_stat._asdict(), "id": video_id}
        database.execute(load_query("videos", "update_video"), columns)
    return frame_ids, "added" if not rows else "unchanged" if stored_hash == record.attributes.hash else "changed"


def read_frame_ids(database: Database) -> set[int]:
    """Return the ids of all images that are frames."""
    return {image_id for (image_id,) in fetch_compatible_rows(database, load_query("videos", "select_frame_ids"))}


def read_sibling_frames(database: Database, image_ids: Iterable[int]) -> dict[int, int]:
    """Map every frame of the videos that have a frame in `image_ids` to the id of its video."""
    sql = load_query("videos", "select_sibling_frames")
    return dict(fetch_compatible_rows(database, sql, (json.dumps(list(image_ids)),)))


def link_live_photos(database: Database) -> None:
    """Set `still_image_id` of each short video to the still with its directory, stem and time, or else to NULL."""
    rows = database.fetch_rows(load_query("videos", "select_still_candidates"), (_MAX_LIVE_PHOTO_SECONDS,))
    changes = []
    for (video_id, stored_still_id), candidates in groupby(rows, itemgetter(0, 1)):
        still_ids = (
            image_id
            for _, _, image_id, path, stem, seconds in candidates
            if path and is_still_image(path) and path[len(stem) :].isalnum() and _is_same_moment(seconds)
        )
        if (still_id := next(still_ids, None)) != stored_still_id:
            changes.append((still_id, video_id))
    if changes:
        with database.transaction():
            database.execute_many(load_query("videos", "set_still"), changes)


def _is_same_moment(seconds: int | None) -> bool:
    """Return True if two dates that are `seconds` apart may be those of one Live Photo. None means unknown."""
    distance = abs(seconds or 0) + _MAX_LIVE_PHOTO_SECONDS
    tolerance = 2 * _MAX_LIVE_PHOTO_SECONDS
    return distance <= _MAX_TIME_ZONE_SECONDS + tolerance and distance % _TIME_ZONE_STEP_SECONDS <= tolerance
