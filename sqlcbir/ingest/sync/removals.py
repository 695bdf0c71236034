"""Keeps the files and records that `remove` took out from being stored again by an ingest without paths.

`cbir_removals` holds only 64-bit digests, so that no name can be read from it.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence

from sqlcbir.filesystem.file_state import FileStat
from sqlcbir.filesystem.paths import encode_stored_path
from sqlcbir.ingest.context import IngestContext
from sqlcbir.store.database import Database
from sqlcbir.store.linked_tables.records import read_records
from sqlcbir.store.linked_tables.source import RecordKey, TableSource
from sqlcbir.store.queries import load_query


def record_removals(database: Database, image_ids: Sequence[int], paths: Iterable[str]) -> None:
    """Store the digests of the sources of `image_ids`, and of the absolute `paths`. Call before deleting rows."""
    rows = database.iter_rows(load_query("directories", "select_removed_files"), (json.dumps(image_ids),))
    digests = {digest for row in rows for digest in _compute_file_digests(FileStat(*row))}
    digests.update(_compute_path_digest(database, path) for path in paths)
    records = read_records(database, image_ids).by_id
    for image_id, size, *_ in database.fetch_rows(
        load_query("images", "select_file_contents"), (json.dumps([*records]),)
    ):
        digests.add(_compute_record_digest(records[image_id].source, records[image_id].key, size))
    database.execute_many(load_query("directories", "insert_removal"), [(digest,) for digest in digests])


class RemovalFilter:
    """Applies the stored removals to one scan. A rescan honors them; an ingest of named paths cancels them."""

    def __init__(self, context: IngestContext) -> None:
        self._context = context
        self._digests = {row[0] for row in context.database.iter_rows(load_query("directories", "select_removals"))}
        self._cancelled_digests: set[int] = set()

    def accepts_file(self, file_stat: FileStat) -> bool:
        """Return True if the file of `file_stat`, which has no row, may be stored."""
        return not self._digests or self._accepts_digests(_compute_file_digests(file_stat))

    def accepts_directory(self, directory: str) -> bool:
        """Return True if the absolute path `directory` may be walked."""
        return not self._digests or self._accepts_digests([_compute_path_digest(self._context.database, directory)])

    def accepts_record(self, source: TableSource, key: RecordKey, size: int | None) -> bool:
        """Return True if the image of `size` bytes in the row `key` of `source`, which has no link, may be stored."""
        return not self._digests or self._accepts_digests([_compute_record_digest(source, key, size)])

    def _accepts_digests(self, digests: Iterable[int]) -> bool:
        if matching_digests := self._digests.intersection(digests):
            if self._context.is_rescan:
                self._context.report.removed_earlier += 1
                return False
            self._cancelled_digests |= matching_digests
        return True

    def delete_cancelled(self) -> None:
        """Delete the removals of the files and directories that this scan has covered."""
        if self._cancelled_digests:
            with self._context.database.transaction():
                self._context.database.execute_many(
                    load_query("directories", "delete_removal"), [(digest,) for digest in self._cancelled_digests]
                )


def _compute_path_digest(database: Database, path: str) -> int:
    return _compute_digest(encode_stored_path(path, database.directory))


def _compute_file_digests(file_stat: FileStat) -> tuple[int, int]:
    """Return the digest of the path, which survives an edit, and that of the inode, which survives a rename."""
    return _compute_digest(file_stat.path), _compute_digest((file_stat.size, file_stat.mtime_ns, file_stat.inode))


def _compute_record_digest(source: TableSource, key: RecordKey, size: int | None) -> int:
    """`size` is included because a table may give a deleted row's key to a new row."""
    return _compute_digest((source.path_prefix, repr(tuple(key)), size))


def _compute_digest(value: object) -> int:
    return int.from_bytes(hashlib.sha256(json.dumps(value).encode()).digest()[:8], signed=True)
