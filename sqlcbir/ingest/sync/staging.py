"""Stages the new and modified files that may relate to a stored row, in a temporary database that bounds memory use."""

import pickle
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from sqlcbir.filesystem.file_state import ScannedFile
from sqlcbir.filesystem.paths import get_prefix_bounds
from sqlcbir.imaging.formats import is_video_name
from sqlcbir.store.queries import load_query


class StagedFile(NamedTuple):
    """A new or modified file that has the path or the size of a stored row."""

    file: ScannedFile
    hash: bytes | None  # None if the file is unreadable, or was not read because no stored image has its size.
    path_row_id: int | None  # The id of the row that currently has this path.
    path_row_hash: bytes | None
    content_row_id: int | None = None  # The id of the row with the same content that is to be moved to this path.


class StagingTable:
    """The staged files of one ingest, keyed by stored path."""

    def __init__(self) -> None:
        self._connection = sqlite3.connect("")
        self._connection.executescript(load_query("staging", "create_schema"))

    def close(self) -> None:
        """Close and delete the temporary database."""
        self._connection.close()

    def add_files(self, staged_files: Iterable[StagedFile]) -> None:
        """Insert `staged_files`, ignoring paths that are already staged."""
        rows = ((staged.file.file_stat.path, pickle.dumps(staged.file), *staged[1:]) for staged in staged_files)
        self._connection.executemany(load_query("staging", "insert_file"), rows)

    def get_file(self, path: str) -> StagedFile | None:
        """Return the staged file with the stored `path`, or None."""
        return next(self._select_files("select_by_path", path), None)

    def group_by_hash(self) -> Iterator[list[StagedFile]]:
        """Yield each group of files with the same content hash. Videos and images are in separate groups."""
        for _, group in groupby(self._select_files("select_hashed"), lambda staged: staged.hash):
            files_by_kind = defaultdict(list)
            for staged in group:
                files_by_kind[is_video_name(staged.file.file_stat.path)].append(staged)
            yield from files_by_kind.values()

    def select_assigned(self) -> Iterator[StagedFile]:
        """Yield the files that have a `content_row_id`."""
        return self._select_files("select_assigned")

    def select_replacements(self) -> Iterator[StagedFile]:
        """Yield the files at the path of a row whose content was not found in any staged file."""
        return self._select_files("select_replacements")

    def select_path_conflicts(self) -> Iterator[StagedFile]:
        """Yield the files with new content at the path of a row whose content was found at another path."""
        return self._select_files("select_path_conflicts")

    def assign_row(self, path: str, image_id: int) -> None:
        """Record that the row `image_id` is to be moved to `path`."""
        self._connection.execute(load_query("staging", "assign_row"), (image_id, path))

    def unassign_row(self, image_id: int) -> None:
        """Cancel the pending move of the row `image_id`."""
        self._connection.execute(load_query("staging", "unassign_row"), (image_id,))

    def is_row_assigned(self, image_id: int) -> bool:
        """Return True if the row `image_id` is assigned to a staged file."""
        return self._has_row("is_row_assigned", image_id)

    def mark_done(self, path: str) -> None:
        """Exclude the file at `path` from all later stages."""
        self._connection.execute(load_query("staging", "mark_done"), (path,))

    def mark_suspected_replacement(self, path: str) -> None:
        """Flag that the file at `path` may not be an edit of the row with that path.

        This applies if it has the content of a stored image, or is in an unrecognized directory.
        """
        self._connection.execute(load_query("staging", "mark_suspected_replacement"), (path,))

    def is_suspected_replacement(self, path: str) -> bool:
        """Return True if `mark_suspected_replacement` was called for `path`."""
        return self._has_row("is_suspected_replacement", path)

    def is_handled(self, path: str) -> bool:
        """Return True if the file at `path` needs no new row, because it is assigned to a row or marked done."""
        return self._has_row("is_handled", path)

    def has_hash(self, content_hash: bytes | None, prefix: str | None) -> bool:
        """Return True if a staged file has `content_hash` and a stored path with `prefix` (None for any path)."""
        return self._has_row("has_hash", content_hash, *get_prefix_bounds(prefix))

    def _has_row(self, query_name: str, *params: str | bytes | int | None) -> bool:
        return self._connection.execute(load_query("staging", query_name), params).fetchone() is not None

    def _select_files(self, query_name: str, *params: str | bytes | int | None) -> Iterator[StagedFile]:
        for pickled_file, *columns in self._connection.execute(load_query("staging", query_name), params):
            yield StagedFile(pickle.loads(pickled_file), *columns)
