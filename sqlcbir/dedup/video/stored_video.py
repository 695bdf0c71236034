"""Loads rows of `cbir_videos` as files that the retention rules and the trash treat as they treat a photo's."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from sqlcbir.dedup.image_loader import ImageLoader, StoredImage
from sqlcbir.descriptors.fingerprint import FINGERPRINT_SIZE
from sqlcbir.errors import ImageError
from sqlcbir.filesystem.content import compute_file_hash
from sqlcbir.filesystem.source_files import CHANGED, TRASHED, UNREADABLE
from sqlcbir.imaging.formats import has_video_decoder
from sqlcbir.store.queries import load_query
from sqlcbir.store.schema import fetch_compatible_rows

if TYPE_CHECKING:
    from sqlcbir.imaging.video.reader import DecodedFrame


@dataclass(eq=False, kw_only=True)
class StoredVideo(StoredImage):
    """A video's file. `id` is that of one of its frames. It has no pixels, so no comparison of images can match it."""

    video_id: int
    duration: float
    still_image_id: int | None

    def verify_file(self) -> bool:
        if self.file and not self._is_verified:
            content_hash = compute_file_hash(self.file.path)
            self._is_verified = content_hash is not None and content_hash == self.hash
            if not self._is_verified:
                self.file, self.unavailable_reason = None, CHANGED if content_hash else UNREADABLE
        return self.file is not None

    def read_content(self) -> None:
        """Return None, because a video may not fit in memory."""

    def decode_frames(
        self, start: float, end: float, max_side: int, on_packet: Callable[[], None] = lambda: None
    ) -> Iterator[DecodedFrame]:
        """Yield the frames from `start` to `end` seconds, as far as the file may be read and can be decoded."""
        if self.file and has_video_decoder():
            from sqlcbir.imaging.video.reader import VideoReader

            with suppress(ImageError, OSError), open(self.file.path, "rb") as file:
                yield from VideoReader(file, on_packet).decode_range(start, end, max_side)


def load_videos(loader: ImageLoader, image_ids: Iterable[int]) -> list[StoredVideo]:
    """Return the video of each of `image_ids` that is a frame, under that frame's id, ordered by id."""
    sql, videos = load_query("video_dedup", "select_videos_by_frame"), []
    for row in fetch_compatible_rows(loader.database, sql, (json.dumps(list(image_ids)),)):
        image_id, path, mtime_ns, status, video_id, duration, still_id, width, height, size, content_hash, date = row
        result = TRASHED if status == "trashed" else loader.file_resolver.resolve_file(path, size)
        file, unavailable_reason = (None, result) if isinstance(result, str) else (result, None)
        fields = width, height, size, content_hash, date, np.zeros(FINGERPRINT_SIZE, np.uint8), image_id, path, mtime_ns
        videos.append(
            StoredVideo(
                *fields, file, unavailable_reason, loader, video_id=video_id, duration=duration, still_image_id=still_id
            )
        )
    return videos


def load_videos_by_size(loader: ImageLoader, size: int) -> list[StoredVideo]:
    """Return the videos whose files had `size` bytes, each under the id of its first frame."""
    rows = fetch_compatible_rows(loader.database, load_query("video_dedup", "select_first_frame_ids_by_size"), (size,))
    return load_videos(loader, [image_id for image_id, _ in rows]) if rows else []


def load_files(loader: ImageLoader, image_ids: Iterable[int]) -> list[StoredImage]:
    """Return the images of `image_ids` without thumbnails, with its video in place of each frame."""
    unique_ids = set(image_ids)
    videos = load_videos(loader, unique_ids)
    return [*loader.load_images(unique_ids - {video.id for video in videos}, thumbnails=False), *videos]
