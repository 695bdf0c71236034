"""`lookup --new`: accounts for every file on a card, and lists those that wiping the card would lose."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from sqlcbir.concurrency import map_in_threads
from sqlcbir.dedup.image_loader import StoredImage
from sqlcbir.dedup.lookup.pipeline import LookupSession
from sqlcbir.dedup.retention.catalogues import CatalogueIndex
from sqlcbir.dedup.retention.decisions import find_file_keep_reason
from sqlcbir.dedup.retention.directory_roles import count_backup_directories
from sqlcbir.dedup.retention.file_context import ContextReader, FileContext, find_context_keep_reason
from sqlcbir.dedup.retention.references import resolve_links
from sqlcbir.errors import ImageError
from sqlcbir.filesystem.content import compute_content_hash, compute_file_hash
from sqlcbir.filesystem.ignore_patterns import get_system_file_matcher
from sqlcbir.filesystem.path_resolution import resolve_root_paths
from sqlcbir.filesystem.paths import (
    StrPath,
    escape_file_name,
    escape_leading_symbol,
    expand_user_path,
    is_within_directory,
    iterate_ancestors,
)
from sqlcbir.filesystem.source_files import SourceFile, SourceFileResolver
from sqlcbir.imaging.formats import (
    detect_format_from_content,
    detect_format_from_name,
    is_video_name,
    is_video_or_audio_name,
)
from sqlcbir.ingest.report import ProgressCallback
from sqlcbir.matching.image_handles import QueryImage, read_query_image
from sqlcbir.store.database import Database
from sqlcbir.store.images import has_frames

# Ingest skips this directory, but it holds the only unedited versions of the photos beside it.
_ORIGINALS_DIRECTORY = ".picasaoriginals"
# The containers of video, sound and layered images: ISO boxes, RIFF, Matroska, Ogg, ASF, AIFF, CAF, MPEG streams, MXF,
# DV, FLV, RED, MP3, FLAC, AMR, GIMP and Affinity.
_MEDIA_SIGNATURE = re.compile(
    rb"....(ftyp|moov|mdat|wide|RED[12])|RIFF|RF64|\x1a\x45\xdf\xa3|OggS|0&\xb2u|FORM|caff|\0\0\1[\xb3\xba]"
    rb"|(G.{187}){4}|(....G.{187}){4}|\x06\x0e\+4|\x1f\x07\0|FLV\1|ID3[\2-\4]|fLaC|#!AMR|gimp xcf|\0\xffKA",
    re.DOTALL,
)
_MEDIA_SIGNATURE_BYTES = 768
# A camera derives these thumbnails and proxies from a video.
_PREVIEW_SUFFIXES = (".thm", ".lrv", ".lrf")


@dataclass
class NewFilesReport:
    """Each file on the card is in `paths`, or is counted in `stored_count`, `other_files` or `system_files`."""

    unreadable_directory_count: int
    paths: list[str] = field(default_factory=list)  # Each opens from the current directory.
    companions: list[str] = field(default_factory=list)  # Those of `paths` that are listed for another file's sake.
    unchecked: list[str] = field(default_factory=list)  # Those of `paths` that cannot be decoded.
    stored_count: int = 0
    other_files: Counter[str] = field(default_factory=Counter)  # By extension, as is `system_files`.
    system_files: Counter[str] = field(default_factory=Counter)


class _Card:
    """The files at or below the paths that the user gave, by absolute path."""

    def __init__(self, paths: Iterable[StrPath], file_resolver: SourceFileResolver) -> None:
        self.file_resolver = file_resolver
        self.display_paths: dict[str, str] = {}
        self.roots: dict[str, str] = {}  # The directory that was given, for each file.
        self.media: list[str] = []
        self.system_files: set[str] = set()
        self.unreadable_directory_count = 0
        self._extent: set[str] = set()
        self._visits: set[tuple[str, bool]] = set()  # A directory, and whether it was reached as a system directory.
        for path in paths:
            (top,) = resolve_root_paths([path])
            argument = expand_user_path(path)
            self._extent.add(_find_card_top(top))
            if os.path.isdir(top):
                self._walk(top, argument)
            elif self._add_file(top, argument, os.path.dirname(top), is_system=False):
                self.media.append(top)
        self.link_targets = set(resolve_links(self.display_paths))
        self.catalogues = CatalogueIndex(file_resolver)
        for path in self.display_paths:
            if path not in self.system_files:
                self.catalogues.add_file(path, os.path.basename(path))

    def __contains__(self, path: str) -> bool:
        return not self._extent.isdisjoint(iterate_ancestors(os.path.realpath(path)))

    def _walk(self, top: str, argument: str) -> None:
        stack = [(top, argument, False)]
        while stack:
            directory, display_directory, is_in_system_directory = stack.pop()
            if {(directory, False), (directory, is_in_system_directory)} & self._visits:
                continue
            self._visits.add((directory, is_in_system_directory))
            is_system_name, subdirectories = get_system_file_matcher(directory), []
            for name in self._list_names(directory, display_directory):
                path, display_path = os.path.join(directory, name), os.path.join(display_directory, name)
                is_system = is_in_system_directory or (bool(is_system_name(name)) and name != _ORIGINALS_DIRECTORY)
                if os.path.isdir(path):
                    if not is_within_directory(top, real_path := os.path.realpath(path)):
                        subdirectories.append((real_path, display_path, is_system))
                elif self._add_file(path, display_path, top, is_system) and self._may_be_media(path):
                    self.media.append(path)
            self._extent.add(directory)
            stack += reversed(subdirectories)

    def _add_file(self, path: str, display_path: str, root: str, is_system: bool) -> bool:
        """Return True if `path` is now to be checked. It is a system file only if every route to it says so."""
        if path in self.display_paths and (is_system or path not in self.system_files):
            return False
        self.display_paths[path], self.roots[path] = display_path, root
        (self.system_files.add if is_system else self.system_files.discard)(path)
        return not is_system

    def _may_be_media(self, path: str) -> bool:
        """Return True if the name or the content of `path` is that of a photo or a recording, or it is unreadable."""
        if detect_format_from_name(path) or is_video_or_audio_name(path):
            return True
        try:
            if path.lower().endswith(_PREVIEW_SUFFIXES) or isinstance(self.file_resolver.check_path(path), str):
                return False
            with open(path, "rb") as file:
                prefix = file.read(_MEDIA_SIGNATURE_BYTES)
        except OSError:  # It may even be a directory.
            return not os.path.islink(path)
        # TGA has no magic number, so a camera's index may resemble it.
        return detect_format_from_content(prefix) not in (None, "TGA") or bool(_MEDIA_SIGNATURE.match(prefix))

    def _list_names(self, directory: str, display_directory: str) -> list[str]:
        try:
            return sorted(os.listdir(directory))
        except OSError as error:
            self.unreadable_directory_count += 1
            logging.getLogger("sqlcbir").warning(
                "The directory %s cannot be read: %s.", display_directory, error.strerror
            )
            return []


def _find_card_top(path: str) -> str:
    """Return the mount point or the DCIM directory of the camera card that contains `path`, or else `path`."""
    top = path
    for directory in iterate_ancestors(path):
        if os.path.basename(directory).upper() == "DCIM":
            top = directory
        if os.path.ismount(directory):
            return directory if os.path.isdir(os.path.join(directory, "DCIM")) and os.path.basename(directory) else top
    return top


class _CardChecker:
    """Decides which files on a card would be spare beside a stored file."""

    def __init__(self, database: Database, lookup: LookupSession, card: _Card) -> None:
        self.context_reader = ContextReader(database, True)
        self.stored: set[str] = set()
        self.undecodable = set(filter(is_video_or_audio_name, card.media))
        self._lookup, self._card = lookup, card

    def check_photos(self, progress: ProgressCallback) -> None:
        """Fill `stored` and `undecodable`. A file that is stored byte for byte is not decoded."""
        for file, query in map_in_threads(_decode_file, self._read_unmatched_files(progress)):
            if query is None:
                self.undecodable.add(file.path)
            else:
                self._try_keepers(file, self._lookup.find_copies(query), query)

    def check_videos(self, progress: ProgressCallback) -> None:
        """Add the videos that are stored byte for byte to `stored`. Only a file of a stored video's size is read."""
        paths = [path for path in self._card.media if is_video_name(path) and path not in self.stored]
        for index, path in enumerate(paths):
            progress("Checking videos", index, len(paths))
            with suppress(OSError):
                if isinstance(file := self._card.file_resolver.check_path(path), str):
                    continue
                videos = self._lookup.find_videos(file.stat_result.st_size)
                if videos and (content_hash := compute_file_hash(path)) is None:
                    continue
                self.undecodable.discard(path)
                if videos and SourceFile.from_path(path).signature == file.signature:
                    self._try_keepers(file, (video for video in videos if video.hash == content_hash), None)

    def read_context(self, path: str) -> FileContext:
        return self.context_reader.read_path(path, self._card.roots.get(path, os.path.dirname(path)))

    def _read_unmatched_files(self, progress: ProgressCallback) -> Iterator[tuple[SourceFile, bytes]]:
        def read_file(path: str) -> tuple[SourceFile, bytes, bytes] | None:
            with suppress(ImageError):
                file, content = self._lookup.read_file(path)
                return file, content, compute_content_hash(content)
            return None

        paths = [path for path in self._card.media if not is_video_or_audio_name(path)]
        for index, (path, result) in enumerate(zip(paths, map_in_threads(read_file, paths), strict=True)):
            progress("Looking up", index, len(paths))
            if result is None:
                self.undecodable.add(path)
                continue
            file, content, digest = result
            if not self._try_keepers(file, self._lookup.find_identical(len(content), digest), None):
                yield file, content

    def _try_keepers(self, file: SourceFile, keepers: Iterable[StoredImage], query: QueryImage | None) -> bool:
        """Mark `file` as stored if it is spare beside one of `keepers`. `query` is None if they have its bytes."""
        card, context = self._card, self.read_context(file.path)
        for keeper in () if file.path in card.link_targets or card.catalogues.find_sources(file.path) else keepers:
            if not keeper.file or keeper.file.path in card or keeper.file.may_be_same_file(file):
                continue
            if self._is_backup(keeper.file.path, file.path):
                continue
            keeper_context = self.context_reader.read_path(keeper.file.path)
            companions = tuple(companion for companion in keeper_context.companions if companion.path not in card)
            if find_context_keep_reason(context, keeper_context._replace(companions=companions)):
                continue
            if keeper.verify_file() and (query is None or find_file_keep_reason(keeper, query) is None):
                self.stored.add(file.path)
                self.stored.update(path for path, _ in context.companions if not self._has_external_data(path))
                return True
        return False

    def _has_external_data(self, path: str) -> bool:
        """Return True if the file `path` has user attributes or a catalogue entry, which its equal copy may lack."""
        context, (directory, name) = self.read_context(path), os.path.split(path)
        has_apple_double = os.path.join(directory, f"._{name}") in dict(context.companions)
        return bool(context.attributes or has_apple_double or self._card.catalogues.find_sources(path))

    def _is_backup(self, stored_path: str, card_path: str) -> bool:
        """Return True if `stored_path` is below more backup directories than both `card_path` and the library."""
        count = count_backup_directories(stored_path)
        return count > count_backup_directories(card_path) and (
            count > self.context_reader.roots.count_library_backup_directories(stored_path)
        )


def _decode_file(item: tuple[SourceFile, bytes]) -> tuple[SourceFile, QueryImage | None]:
    file, content = item
    with suppress(ImageError):
        return file, read_query_image(content, file.path)
    return file, None


def find_new_files(
    database: Database, lookup: LookupSession, paths: Iterable[StrPath], progress: ProgressCallback
) -> NewFilesReport:
    """List each photo or recording at or below `paths` that is not known to be stored, and its companions."""
    card = _Card(paths, SourceFileResolver(database.file, True))
    checker, report = _CardChecker(database, lookup, card), NewFilesReport(card.unreadable_directory_count)
    checker.check_photos(progress)
    if has_frames(database):
        checker.check_videos(progress)
    new_media = dict.fromkeys(path for path in card.media if path not in checker.stored)
    listed: dict[str, str] = {}
    for path in new_media:
        directory, name = os.path.split(path)
        related = [companion.path for companion in checker.read_context(path).companions]
        with suppress(OSError):
            # A Live Photo's video is of little use without its still.
            stills = checker.context_reader.list_directory(directory).find_stills(name)
            related += [os.path.join(directory, still) for still in stills if is_video_or_audio_name(name)]
        for listed_path in path, *related:
            display_path = os.path.join(os.path.dirname(card.display_paths[path]), os.path.basename(listed_path))
            listed.setdefault(listed_path, escape_leading_symbol(display_path))
        for source in card.catalogues.find_sources(path):
            listed.setdefault(source, escape_leading_symbol(card.display_paths[source]))
    report.paths = list(listed.values())
    report.companions = [display_path for path, display_path in listed.items() if path not in new_media]
    report.unchecked = [listed[path] for path in new_media if path in checker.undecodable]
    for path in card.display_paths.keys() - listed.keys():
        if path in checker.stored:
            report.stored_count += 1
        else:
            (report.system_files if path in card.system_files else report.other_files)[get_extension(path)] += 1
    return report


def get_extension(path: str) -> str:
    return escape_file_name(os.path.splitext(path)[1].lower()) or "no extension"
