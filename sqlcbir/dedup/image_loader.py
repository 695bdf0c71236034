"""Loads rows of `cbir_images` as image handles for `lookup` and `duplicates`, and caches their decodes."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache

from PIL import Image

from sqlcbir.descriptors.keypoints.tiles import is_long_image
from sqlcbir.descriptors.serialization import blob
from sqlcbir.errors import ImageError
from sqlcbir.filesystem.file_state import FileSignature, make_stat_signature
from sqlcbir.filesystem.source_files import (
    CHANGED,
    MISSING,
    NOT_A_FILE,
    TRASHED,
    UNREADABLE,
    SourceFile,
    SourceFileResolver,
    read_verified_content,
)
from sqlcbir.imaging.decode import read_image
from sqlcbir.imaging.full_resolution import HighResImage, load_high_res, load_thumbnail
from sqlcbir.matching.image_handles import ImageHandle
from sqlcbir.store.chunks import validate_feature_rows
from sqlcbir.store.database import Database
from sqlcbir.store.images import read_thumbnail
from sqlcbir.store.queries import load_query
from sqlcbir.store.schema import fetch_compatible_rows, read_format_version
from sqlcbir.store.trash import read_trashed_ids

_PREVIEW_SIDE = 256
# A keeper is compared with each of its copies in turn. A decoded photo takes up to 100 MB.
_FILE_CACHE_SIZE, _TASK_FILE_CACHE_SIZE = 6, 4
_THUMBNAIL_CACHE_SIZE = 32


@dataclass(eq=False)
class StoredImage(ImageHandle):
    """A row of `cbir_images`, with its source file if that is available."""

    id: int
    path: str
    mtime_ns: int | None
    file: SourceFile | None
    unavailable_reason: str | None  # Why `file` is None. A later read can also set it.
    _loader: ImageLoader = field(repr=False)
    thumbnail: bytes | None = field(default=None, repr=False)
    strip_jpeg: bytes | None = field(default=None, repr=False)
    _is_verified: bool = False
    _stored_signature: FileSignature | None = None

    @property
    def is_current(self) -> bool:
        """Whether the file is available, and had the stat signature of its row when the image was loaded."""
        return self.file is not None and make_stat_signature(self.file.stat_result) == self._stored_signature

    def load_preview(self) -> HighResImage | None:
        return self._loader.decode_thumbnail(self) or self.load_high_res(_PREVIEW_SIDE)

    def load_high_res(self, min_side: int) -> HighResImage | None:
        # Round up to a power of two, so that similar sizes share one cache entry.
        rounded_side = min(1 << (min_side - 1).bit_length(), max(self.width or min_side, self.height or min_side))
        return self._loader.decode_file(self, rounded_side) if self.file else None

    def _load_strip(self) -> Image.Image | None:
        with suppress(ImageError):
            if self.strip_jpeg:
                return read_image(self.strip_jpeg, lambda image: image.convert("L"))
        return self._decode_strip()

    def release_decodes(self) -> None:
        """Free the cached decodes of all images of this image's loader."""
        self._loader.close()

    def relocate(self, stored_path: str) -> None:
        """Use the file at `stored_path` as this image's file, as for an image in the trash."""
        result = self._loader.file_resolver.resolve_file(stored_path, self.size)
        self.path, self._is_verified = stored_path, False
        self.file, self.unavailable_reason = (None, result) if isinstance(result, str) else (result, None)

    def verify_file(self) -> bool:
        """Return True if the file has the stored content hash. The first call reads the file."""
        if self.file and not self._is_verified:
            self.read_content()
        return self.file is not None

    def check_file_status(self) -> str | None:
        """Return "missing" or "changed" if the file is allowed but no longer holds this image, or else None."""
        if self.file and self.file.stat_result.st_mtime_ns != self.mtime_ns:
            self.verify_file()
        return {MISSING: "missing", CHANGED: "changed"}.get(self.unavailable_reason or "")

    def is_file_unmodified(self) -> bool:
        """Return True if the file's `stat` signature is the same as when the image was loaded."""
        current_file = self._loader.file_resolver.resolve_file(self.path, self.size)
        return (
            self.file is not None
            and isinstance(current_file, SourceFile)
            and current_file.signature == self.file.signature
        )

    def read_content(self) -> bytes | None:
        """Return the hash-verified file content, or None. A failed read clears `file` and records the reason."""
        content = read_verified_content(self.file, self.hash) if self.file else None
        if isinstance(content, str):
            self.file, self.unavailable_reason = None, content
            return None
        self._is_verified = True
        return content


class ImageLoader:
    """Loads stored images and caches their decodes.

    Only the connection's thread may call `load_images`. Any thread may use the returned images.
    """

    def __init__(self, database: Database, file_resolver: SourceFileResolver) -> None:
        self.database, self.file_resolver = database, file_resolver
        self._trashed_ids, self._format_version = read_trashed_ids(database), read_format_version(database)
        self._create_caches(_FILE_CACHE_SIZE)

    def __getstate__(self) -> SourceFileResolver:
        """Omit the connection and the caches, so that a child process can decode a pickled image."""
        return self.file_resolver

    def __setstate__(self, file_resolver: SourceFileResolver) -> None:
        self.file_resolver = file_resolver
        self._create_caches(_TASK_FILE_CACHE_SIZE)

    def _create_caches(self, file_cache_size: int) -> None:
        self.decode_file = lru_cache(file_cache_size)(_decode_file)
        self.decode_thumbnail = lru_cache(_THUMBNAIL_CACHE_SIZE)(_decode_thumbnail)

    def fork(self) -> ImageLoader:
        """Return a loader with its own caches, so that concurrent tasks do not evict each other's decodes."""
        loader = object.__new__(ImageLoader)
        vars(loader).update(vars(self))
        loader._create_caches(_TASK_FILE_CACHE_SIZE)
        return loader

    def load_images(self, image_ids: Iterable[int], thumbnails: bool = True) -> list[StoredImage]:
        """Return the images of `image_ids` that exist, ordered by id.

        If `thumbnails` is False, a thumbnail is loaded only if the file is unavailable or has another mtime, and no
        strip is loaded.
        """
        sql, params = load_query("dedup", "select_images"), (json.dumps(list(image_ids)),)
        rows = fetch_compatible_rows(self.database, sql, params, self._format_version)
        _, blobs = validate_feature_rows([(image_id, features) for image_id, *_, features in rows])
        images = []
        for row, fingerprint in zip(rows, blob.stack_parts(blobs, blob.FINGERPRINT_SLICE), strict=True):
            image_id, path, width, height, size, mtime_ns, content_hash, taken_at, inode, ctime_ns, _ = row
            file_or_reason = NOT_A_FILE if mtime_ns is None else self.file_resolver.resolve_file(path, size)
            file_or_reason = TRASHED if image_id in self._trashed_ids else file_or_reason
            file, unavailable_reason = (
                (None, file_or_reason) if isinstance(file_or_reason, str) else (file_or_reason, None)
            )
            fields = width, height, size, content_hash, taken_at, fingerprint
            images.append(image := StoredImage(*fields, image_id, path, mtime_ns, file, unavailable_reason, self))
            image._stored_signature = size, mtime_ns, inode, ctime_ns
            # A file with another mtime may have other content, which leaves only the thumbnail to compare.
            if thumbnails or not file or file.stat_result.st_mtime_ns != mtime_ns:
                image.thumbnail = (read_thumbnail(self.database, image_id) or (None,))[0]
            if thumbnails and is_long_image(width, height):
                strip_rows = fetch_compatible_rows(self.database, load_query("dedup", "select_strip"), (image_id,))
                image.strip_jpeg = strip_rows[0][0] if strip_rows else None
        return images

    def close(self) -> None:
        """Clear the decode caches. They form reference cycles with the images, which would delay freeing them."""
        for cache in self.decode_file, self.decode_thumbnail:
            cache.cache_clear()


def _decode_file(image: StoredImage, min_side: int) -> HighResImage | None:
    content = image.read_content()
    try:
        return load_high_res(content, min_side) if content else None
    except ImageError:  # For example, its decoder is no longer installed.
        image.file, image.unavailable_reason = None, UNREADABLE
        return None


def _decode_thumbnail(image: StoredImage) -> HighResImage | None:
    with suppress(ImageError):
        if image.thumbnail:
            return load_thumbnail(
                image.thumbnail, (image.width, image.height) if image.width and image.height else None
            )
    return None
