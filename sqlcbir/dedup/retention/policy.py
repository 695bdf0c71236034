"""The rules for deletion that do not depend on a file's bytes: its identity, location and dependants, and choices.

`duplicates`, `duplicates --trash` and `trash --empty` all apply them through `RetentionPolicy.find_keep_reason`.
"""

import os
from collections.abc import Mapping, Sequence
from operator import itemgetter

from sqlcbir.dedup.image_loader import StoredImage
from sqlcbir.dedup.options import DuplicateOptions
from sqlcbir.dedup.retention.directory_roles import count_backup_directories
from sqlcbir.dedup.retention.file_context import ContextReader, FileContext, find_context_keep_reason
from sqlcbir.dedup.retention.references import PathReferences, read_referencing_tables
from sqlcbir.dedup.video.stored_video import StoredVideo
from sqlcbir.ingest.sync.move_assignment import COPY_NAME_PATTERN
from sqlcbir.store.database import Database
from sqlcbir.store.trash import KeeperSelection, read_choices
from sqlcbir.store.videos import read_sibling_frames

type SortKey = tuple[object, ...]


class RetentionPolicy:
    """A snapshot of the choices and references for `image_ids`. Any thread may use it for images that are loaded."""

    def __init__(
        self,
        database: Database,
        image_ids: Sequence[int],
        context_reader: ContextReader,
        path_references: PathReferences,
        options: DuplicateOptions | None = None,
    ) -> None:
        self.options = options or DuplicateOptions()
        self._context_reader, self._path_references = context_reader, path_references
        video_ids = read_sibling_frames(database, image_ids)
        # "keeper" sorts last, so it overrides "keep" on another frame.
        choices = dict(sorted(read_choices(database).items(), key=itemgetter(1)))
        tables = read_referencing_tables(database, {*image_ids, *video_ids, *video_ids.values()})
        self._choices = _share_among_frames(choices, video_ids)
        self._referencing_tables = _share_among_frames(tables, video_ids)
        self._database_device = os.stat(database.directory).st_dev
        self._contexts: dict[int, FileContext] = {}

    def load_contexts(self, images: Sequence[StoredImage], original_paths: Mapping[int, str] | None = None) -> None:
        """Read the context of each image, on the connection's thread. `original_paths` has those of trashed files."""
        for image in images:
            context = FileContext()
            if image.file:
                path = (original_paths or {}).get(image.id, image.file.path)
                root = self._context_reader.roots.find_root(path)
                context = self._context_reader.read_path(path, root, image.file.path)
                table = self._referencing_tables.get(image.id)
                reference = table and f"a row of your table {table} refers to it"
                for referenced_path in dict.fromkeys([path, image.file.path]):
                    reference = reference or self._path_references.find_keep_reason(referenced_path, root)
                if isinstance(image, StoredVideo) and not context.keep_reason:
                    reference = reference or self._context_reader.find_video_keep_reason(path)
                context = context._replace(keep_reason=context.keep_reason or reference)
            self._contexts[image.id] = context

    def is_user_selected_keeper(self, image: StoredImage) -> bool:
        """Return True if the user chose `image` as a keeper in the review."""
        return self._choices.get(image.id) == "keeper"

    def get_preference_rank(self, image: StoredImage) -> int:
        """Return -1 for the user's chosen keeper, or else the rank of the `prefer` glob that matches."""
        return -1 if self.is_user_selected_keeper(image) else self.options.get_preference_rank(image.path)

    def get_precedence(self, image: StoredImage) -> SortKey:
        """Return the part of the keeper's sort key that overrides image quality. The lowest is the keeper."""
        return (
            image.file is None or image.file.is_symlink,
            not self.options.passes_among(image.id),
            self.get_preference_rank(image),
            count_backup_directories(image.file.path) if image.file else 0,
        )

    def get_sort_key(self, image: StoredImage) -> SortKey:
        """Return the key that orders files of equal quality. The lowest is the keeper."""
        context, stat_result = self._contexts[image.id], image.file and image.file.stat_result
        return (
            self.get_precedence(image),
            not (context.keep_reason or image.id in self._choices),
            -len(context.companions) - len(context.attributes),
            not (stat_result and stat_result.st_dev == self._database_device),
            not (stat_result and stat_result.st_nlink > 1),  # Deleting one of several hard links frees nothing.
            get_name_sort_key(image),
        )

    def get_selection(self, image: StoredImage, keeper: StoredImage) -> KeeperSelection | None:
        """Return the option, if any, by which the user selected `keeper` over `image`."""
        if self.options.among is not None:
            return "among"
        return "prefer" if self.get_preference_rank(keeper) < self.get_preference_rank(image) else None

    def find_keep_reason(
        self, image: StoredImage, keeper: StoredImage, selection: KeeperSelection | None
    ) -> str | None:
        """Return why the file of `image` must be retained beside `keeper` even if their bytes are equal, or None."""
        if image.file is None:
            return image.unavailable_reason
        if keeper.file is None:
            return f"the keeper is not available: {keeper.unavailable_reason}"
        if image.file.is_symlink:
            return "it is only a link"
        if image.file.may_be_same_file(keeper.file):
            return f"it is the same file as image {keeper.id}, under another name"
        if keeper.file.is_symlink:
            return "the keeper is only a link"
        if image.id in self._choices:
            return "you chose to keep it"
        if not self.options.passes_among(keeper.id):
            return "no copy of it passes --among"
        if self.get_preference_rank(image) < self.get_preference_rank(keeper):
            return "it is preferred"
        if reason := find_context_keep_reason(self._contexts[image.id], self._contexts[keeper.id]):
            return reason
        if selection != "among" and image.file.stat_result.st_dev != keeper.file.stat_result.st_dev:
            return "it is on another file system than the keeper, so it may be a backup; --among overrides this"
        if selection is None and count_backup_directories(keeper.file.path) > count_backup_directories(image.file.path):
            return "the keeper is in a backup directory"
        return None


def _share_among_frames[Value](values: dict[int, Value], video_ids: Mapping[int, int]) -> dict[int, Value]:
    """Return `values`, with that of a video or of any of its frames under each frame. `video_ids` is by frame id."""
    shared = {video_ids.get(image_id, image_id): value for image_id, value in values.items()}
    return values | {frame_id: shared[video_id] for frame_id, video_id in video_ids.items() if video_id in shared}


def get_name_sort_key(image: StoredImage) -> SortKey:
    """Order by fewest copy markers in the path, then outside a card's DCIM directory, then oldest, then shortest."""
    is_on_card = "/DCIM/" in f"/{image.path}"
    return len(COPY_NAME_PATTERN.findall(image.path)), is_on_card, image.mtime_ns or 0, len(image.path), image.path
