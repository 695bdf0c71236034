"""Verifies that a file is spare at the moment when it is moved to the trash, or deleted from it."""

from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import dataclass

from sqlcbir.concurrency import map_in_threads
from sqlcbir.dedup.grouping.results import Duplicate
from sqlcbir.dedup.image_loader import ImageLoader, StoredImage
from sqlcbir.dedup.retention.decisions import find_file_keep_reason
from sqlcbir.dedup.retention.directory_roles import LibraryRoots
from sqlcbir.dedup.retention.file_context import ContextReader
from sqlcbir.dedup.retention.policy import RetentionPolicy
from sqlcbir.dedup.retention.references import PathReferences
from sqlcbir.dedup.video.stored_video import StoredVideo, load_files
from sqlcbir.filesystem.paths import encode_stored_path
from sqlcbir.filesystem.source_files import FileAllowlist, SourceFileResolver
from sqlcbir.store.database import Database
from sqlcbir.store.images import read_statuses
from sqlcbir.store.queries import load_query
from sqlcbir.store.trash import KeeperSelection, TrashEntry, read_entries


@dataclass
class FilePair:
    """An image and its keeper. Either is None if its row no longer exists."""

    image: StoredImage | None
    keeper: StoredImage | None
    selection: KeeperSelection | None
    original_path: str | None = None  # Absolute; set if the image's file is in the trash.
    keep_reason: str | None = None  # From the comparison of the two files' contents.


class PairVerifier:
    """Verification has two steps. `verify_spares` or `verify_entries` reads the files, which is slow and needs no lock.

    `refresh` and `find_keep_reason` then check everything else, and that neither file has changed since it was read.
    """

    def __init__(self, database: Database, originals: FileAllowlist) -> None:
        self._database, self._allowed = database, originals
        self._originals = SourceFileResolver(database.file, originals)
        self._path_references = PathReferences(database, self._originals)
        self.find_root = LibraryRoots(database).find_root
        self._policy: RetentionPolicy | None = None
        self._trashed_keeper_ids: set[int] = set()

    def verify_spares(self, spares: Sequence[Duplicate]) -> dict[int, FilePair]:
        """Hash both files of each of `spares`, and compare them unless this process has compared those contents."""
        with closing(ImageLoader(self._database, self._originals)) as loader:
            image_ids = {image_id for spare in spares for image_id in (spare.id, spare.compared_with)}
            images = {image.id: image for image in load_files(loader, image_ids)}
            list(map_in_threads(StoredImage.verify_file, images.values()))
            pairs, cached_pairs = {}, []
            for spare in spares:
                image, keeper, evidence = images.get(spare.id), images.get(spare.compared_with), spare.evidence
                pair = pairs[spare.id] = FilePair(image, keeper, evidence and evidence.keeper_selection)
                pair.keep_reason = _find_unavailable_reason(pair)
                if image and keeper and (evidence is None or evidence[:2] != (image.hash, keeper.hash)):
                    pair.keep_reason = "it or its keeper has changed since they were compared"
                elif evidence and evidence.is_cached:
                    cached_pairs.append(pair)
            list(map_in_threads(_compare_contents, cached_pairs))
        return pairs

    def verify_entries(self, entries: Sequence[TrashEntry]) -> dict[int, FilePair]:
        """Hash the trashed file of each of `entries` and its current keeper, and compare their contents."""
        base = self._originals.base_directory
        with closing(ImageLoader(self._database, self._originals)) as loader:
            pairs = {}
            for entry in entries:
                image = next(iter(load_files(loader, [entry.image_id])), None)
                if image:
                    image.relocate(encode_stored_path(entry.get_trash_path(base), base))
                keeper, selection = self._find_current_keeper(loader, entry)
                pairs[entry.image_id] = FilePair(image, keeper, selection, entry.get_original_path(base))
            list(map_in_threads(_compare_contents, pairs.values()))
        return pairs

    def refresh(self, pairs: Collection[FilePair]) -> None:
        """Read the choices, references and contexts of `pairs` again. Call it under the write lock."""
        images = [image for pair in pairs for image in (pair.keeper, pair.image) if image]
        original_paths = {pair.image.id: pair.original_path for pair in pairs if pair.image and pair.original_path}
        context_reader = ContextReader(self._database, self._allowed)
        self._policy = RetentionPolicy(
            self._database, [image.id for image in images], context_reader, self._path_references
        )
        self._policy.load_contexts(images, original_paths)
        statuses = read_statuses(self._database, [pair.keeper.id for pair in pairs if pair.keeper])
        self._trashed_keeper_ids = {image_id for image_id, status in statuses.items() if status == "trashed"}

    def find_keep_reason(self, pair: FilePair) -> str | None:
        """Return why the file of `pair.image` is not spare now, or None."""
        if pair.keep_reason or not (pair.image and pair.keeper and self._policy):
            return pair.keep_reason or "it has not been verified"
        if pair.keeper.id in self._trashed_keeper_ids:
            return "its keeper is in the trash"
        if keep_reason := self._policy.find_keep_reason(pair.image, pair.keeper, pair.selection):
            return keep_reason
        is_unchanged = _is_unchanged(pair.image) and _is_unchanged(pair.keeper)
        return None if is_unchanged else "it or its keeper changed while they were verified"

    def _find_current_keeper(
        self, loader: ImageLoader, entry: TrashEntry
    ) -> tuple[StoredImage | None, KeeperSelection | None]:
        """Follow the chain of keepers that were trashed in turn. If the last has no row, take the image at its path.

        The selection is the most permissive one in the chain.
        """
        visited_ids, selection = {entry.image_id}, entry.keeper_selection
        while entry.keeper_id not in visited_ids and (next_entries := read_entries(self._database, [entry.keeper_id])):
            visited_ids.add(entry.keeper_id)
            (entry,) = next_entries
            selection = selection if selection == "among" else entry.keeper_selection or selection
        keepers = load_files(loader, [entry.keeper_id])
        sql = (
            load_query("ingest", "select_image_by_path")
            if entry.video_id is None
            else load_query("trash", "select_frame_id_by_path")
        )
        if not keepers and (image_id := self._database.fetch_value(sql, (entry.keeper_path,))):
            keepers = load_files(loader, [image_id])
        return next(iter(keepers), None), selection


def _find_unavailable_reason(pair: FilePair) -> str | None:
    """Return why either file cannot be used, or None if both have their stored hashes."""
    if not (pair.image and pair.keeper):
        return f"{'its keeper' if pair.image else 'it'} is no longer in the database"
    if not pair.image.verify_file():
        return pair.image.unavailable_reason
    if not pair.keeper.verify_file():
        return f"its keeper, image {pair.keeper.id}, is not available: {pair.keeper.unavailable_reason}"
    return None


def _is_unchanged(image: StoredImage) -> bool:
    """Return True if the file of `image` is the one that was verified, with the same content."""
    if (file := image.file) and file.stat_result.st_nlink > 1 and not image.is_file_unmodified():
        # Moving or deleting another hard link to the file changes its ctime, so its content is hashed again.
        image.relocate(image.path)
        if not (image.verify_file() and image.file and image.file.may_be_same_file(file) and not image.file.is_symlink):
            return False
    return image.is_file_unmodified()


def _compare_contents(pair: FilePair) -> None:
    pair.keep_reason = _find_unavailable_reason(pair)
    if not pair.keep_reason and pair.image and pair.keeper and pair.image.hash != pair.keeper.hash:
        has_video = isinstance(pair.image, StoredVideo) or isinstance(pair.keeper, StoredVideo)
        content_reason = (
            "a video is spare only beside one with the same bytes"
            if has_video
            else find_file_keep_reason(pair.keeper, pair.image)
        )
        pair.keep_reason = _find_unavailable_reason(pair) or content_reason
