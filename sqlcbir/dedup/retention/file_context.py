"""What a file has outside its own bytes: companions, extended attributes and an enclosing bundle."""

import hashlib
import os
from functools import lru_cache
from typing import NamedTuple

from sqlcbir.dedup.retention.companions import DirectoryListing
from sqlcbir.dedup.retention.directory_roles import LibraryRoots, find_bundle
from sqlcbir.dedup.retention.extended_attributes import Attributes, has_apple_double_attributes, read_user_attributes
from sqlcbir.filesystem.paths import escape_file_name, to_absolute_path
from sqlcbir.filesystem.source_files import NOT_ALLOWED, FileAllowlist, SourceFileResolver
from sqlcbir.metadata.sidecars import read_takeout_content
from sqlcbir.store.database import Database

_CACHED_DIRECTORIES = 256
_CACHED_DIGESTS = 1024
# The directories of discs and camcorders, whose indexes name their clips.
_CLIP_DIRECTORIES = {"BDMV", "VIDEO_TS", "XDROOT", "BPAV"}


class Companion(NamedTuple):
    path: str
    signature: tuple[int | None, ...] | None  # `SourceFile.signature`, or None if the file may not or cannot be opened.


class FileContext(NamedTuple):
    """Two values for one file are equal if nothing around it has changed between them."""

    companions: tuple[Companion, ...] = ()
    attributes: Attributes = frozenset()
    keep_reason: str | None = None  # Why the file is retained whatever its keeper has.


class ContextReader:
    """Caches directory listings, so create one for each pass over the files. Read on the connection's thread."""

    def __init__(self, database: Database, originals: FileAllowlist) -> None:
        self.roots = LibraryRoots(database)
        self.list_directory = lru_cache(_CACHED_DIRECTORIES)(DirectoryListing)
        self._file_resolver = SourceFileResolver(database.file, originals)
        self._find_bundle = lru_cache(_CACHED_DIRECTORIES)(find_bundle)

    def read(self, stored_path: str) -> FileContext:
        """Return the context of the file at `stored_path`."""
        return self.read_path(to_absolute_path(stored_path, self._file_resolver.base_directory))

    def read_path(self, path: str, root: str | None = None, current_path: str | None = None) -> FileContext:
        """Return the context of the file at the absolute `path`.

        `root` is the top of its library, and by default the ingested directory that contains it. `current_path` is
        where the file is if it has been moved to the trash.
        """
        directory, name = os.path.split(path)
        try:
            if not self._file_resolver.is_allowed(path):
                return FileContext(keep_reason=NOT_ALLOWED)
            listing = self.list_directory(directory)
            companions = [self._stat_companion(directory, other) for other in sorted(listing.find_companions(name))]
            if f"._{name}" in listing:
                apple_double = self._stat_companion(directory, f"._{name}")
                if apple_double.signature is None or has_apple_double_attributes(apple_double.path):
                    companions.append(apple_double)
            bundle = self._find_bundle(directory, root or self.roots.find_root(path), self.list_directory)
            return FileContext(
                tuple(companions),
                read_user_attributes(current_path or path),
                bundle and f"it is inside {escape_file_name(bundle)}, which another program or document may depend on",
            )
        except OSError, ValueError:
            return FileContext(keep_reason="its directory or its extended attributes cannot be read")

    def find_video_keep_reason(self, path: str) -> str | None:
        """Return what the video at the absolute `path` is a part of, or None. Call `read_path` first."""
        directory, name = os.path.split(path)
        if owners := self.list_directory(directory).find_owners(name):
            return f"it is a companion of {escape_file_name(min(owners))}, as a Live Photo's video is"
        if names := _CLIP_DIRECTORIES.intersection(directory.upper().split(os.sep)):
            return f"it is inside {min(names)}, whose index refers to it"
        return None

    def _stat_companion(self, directory: str, name: str) -> Companion:
        path = os.path.join(directory, name)
        try:
            file = self._file_resolver.check_path(path)
        except OSError:
            return Companion(path, None)
        return Companion(path, None if isinstance(file, str) else file.signature)


def find_context_keep_reason(context: FileContext, keeper_context: FileContext) -> str | None:
    """Return why the file with `context` must be retained beside its keeper, or None if the keeper has all of it."""
    if context.keep_reason:
        return context.keep_reason
    if missing_attributes := context.attributes - keeper_context.attributes:
        return f"it has the extended attribute {escape_file_name(min(missing_attributes)[0])}, which the keeper lacks"
    for companion in context.companions:
        if not any(_are_equivalent(companion, other) for other in keeper_context.companions):
            name = escape_file_name(os.path.basename(companion.path))
            return f"it has the companion file {name}, and the keeper has none with that content"
    return None


def _are_equivalent(first: Companion, second: Companion) -> bool:
    if first.path == second.path:
        return True
    first_extension, second_extension = (os.path.splitext(path)[1].lower() for path, _ in (first, second))
    if first_extension != second_extension or first.signature is None or second.signature is None:
        return False
    try:
        has_equal_size = os.path.getsize(first.path) == os.path.getsize(second.path)
        return (has_equal_size or first_extension == ".json") and _hash_companion(first) == _hash_companion(second)
    except OSError:
        return False


@lru_cache(_CACHED_DIGESTS)
def _hash_companion(companion: Companion) -> bytes:
    """Return a digest of the content. The cache key has the stat signature, so an edited file is read again."""
    if content := read_takeout_content(companion.path):
        return hashlib.sha256(content.encode()).digest()
    with open(companion.path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
