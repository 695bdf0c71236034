"""Maps an image to its record in a user's table, and a record's key to its images.

Other programs may modify that table, and triggers miss some changes. A record is therefore returned only after
verifying that it currently holds the image. An image that fails this check is *stale*, and is excluded from results.
"""

import json
import os
import reprlib
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sqlcbir.arrays import Int64Array
from sqlcbir.errors import DatabaseError, OptionError
from sqlcbir.filesystem.content import compute_content_hash, read_content
from sqlcbir.filesystem.file_state import format_stat_signature, stat_with_change_time
from sqlcbir.filesystem.paths import encode_stored_path, unescape_file_name
from sqlcbir.filesystem.source_files import SourceFileResolver
from sqlcbir.results import format_record_caption
from sqlcbir.store.database import Database, get_result_code
from sqlcbir.store.images import parse_ids
from sqlcbir.store.linked_tables.setup import is_change_tracked
from sqlcbir.store.linked_tables.source import RecordKey, TableSource, read_sources, select_table_sources
from sqlcbir.store.queries import load_query


class TableRecord(NamedTuple):
    """A row of a linked table, verified to hold its image."""

    source: TableSource
    key: RecordKey
    title: Any
    path: str | None  # If the column holds a path: that path, encoded like `cbir_images.path`.

    def get_match_fields(self) -> dict[str, Any]:
        """Return the fields that this record adds to a match."""
        title = self.title.hex() if isinstance(self.title, bytes) else self.title
        fields = {"table": self.source.table, "key": self.source.to_result_key(self.key), "title": title}
        return fields | {"path": self.path} if self.path else fields

    @property
    def caption(self) -> str:
        """The caption of this record."""
        return format_record_caption(self.source.table, self.key, self.get_match_fields()["title"])


class VerifiedRecords(NamedTuple):
    """The verified records by image id, and the ids of the stale images."""

    by_id: dict[int, TableRecord]
    stale_ids: set[int]

    def get_match_fields(self, image_id: int) -> dict[str, Any]:
        """Return the match fields of the record of `image_id`, or an empty dict if it has no record."""
        return self.by_id[image_id].get_match_fields() if image_id in self.by_id else {}


def read_records(
    database: Database, image_ids: Sequence[int], sources: Sequence[TableSource] | None = None
) -> VerifiedRecords:
    """Return the records of those `image_ids` that are linked to `sources` (by default, to any source)."""
    records = VerifiedRecords({}, set())
    for source in read_sources(database) if sources is None else sources:
        params = {"ids": json.dumps(list(image_ids))}
        rows = None
        with suppress_missing_schema():
            rows = _verify_records(database, source, params)
        if rows is None:
            with suppress_missing_schema():
                records.stale_ids.update(
                    image_id
                    for (image_id,) in database.fetch_rows(source.format_query("filter_linked_ids"), (params["ids"],))
                )
        for image_id, record in rows or ():
            if record:
                records.by_id[image_id] = record
            else:
                records.stale_ids.add(image_id)
    return records


def _verify_records(
    database: Database, source: TableSource, params: dict[str, str]
) -> list[tuple[int, TableRecord | None]]:
    """Return (image id, record or None if stale) for the linked images in `params["ids"]`.

    Every blob is hashed, because incremental blob I/O changes a blob without firing a trigger.
    """
    verified = []
    # `value` is the column's current value. `file` is the path that it held at ingest, or None for a blob.
    for image_id, size, stored_hash, file, stored_signature, value, title, *key in database.iter_rows(
        source.format_query("select_records"), params
    ):
        if isinstance(value, bytes):
            is_current = file is None and compute_content_hash(value) == stored_hash
        elif isinstance(value, str):
            is_current = value == file and not _is_file_replaced(database, file, stored_signature, size, stored_hash)
        else:
            is_current = False
        path = (
            encode_stored_path(resolve_record_path(database, file), database.directory) if is_current and file else None
        )
        verified.append((image_id, TableRecord(source, tuple(key), title, path) if is_current else None))
    return verified


def find_stale_ids(database: Database, sources: Sequence[TableSource] | None = None) -> Int64Array:
    """Return the ids of the stale images that can be detected without reading a blob. `read_records` may find more."""
    id_arrays = [np.empty(0, np.int64)]
    for source in read_sources(database) if sources is None else sources:
        with suppress_missing_schema():
            joined_ids = (
                database.fetch_value(source.format_query("select_all_linked_ids"))
                if is_source_dropped(database, source)
                else None
            )
            joined_ids = joined_ids or database.fetch_value(
                source.format_query("select_stale_ids"), {"check_all": not is_change_tracked(database, source)}
            )
            id_arrays.append(parse_ids(joined_ids))
    return np.concatenate(id_arrays)


def is_source_dropped(database: Database, source: TableSource) -> bool:
    """Return True if the table of `source`, or a column that it uses, has been dropped or renamed."""
    with suppress_missing_schema():
        database.fetch_rows(source.format_query("probe_table"))
        return False
    return True


@contextmanager
def suppress_missing_schema() -> Iterator[None]:
    """Suppress the error of a statement that names a table or a column that no longer exists."""
    try:
        yield
    except DatabaseError as error:
        if get_result_code(error.__cause__) != sqlite3.SQLITE_ERROR:
            raise


def resolve_keys(
    database: Database, sources: Sequence[TableSource], table: object, keys: object, *, explain_failures: bool = True
) -> list[int]:
    """Return the image ids of the records with `keys`, which is one key or an iterable of keys.

    A record has one image per ingested column. If `table` is None, all `sources` are searched.
    With `explain_failures`, the error for a record without a stored image quotes its row in `cbir_failures`.
    """
    selected_sources = sources if table is None else select_table_sources(sources, table)
    if not selected_sources:
        raise OptionError("A key names a record, but no table has been ingested. Give an id, or ingest with --table.")
    resolve_key = partial(_resolve_key, database, selected_sources, explain_failures=explain_failures)
    if not isinstance(keys, Iterable) or isinstance(keys, str | bytes):
        return resolve_key(keys)
    key_list = [getattr(key, "item", lambda key=key: key)() for key in keys]
    may_be_composite = any(1 < len(source.keys) == len(key_list) for source in selected_sources)
    if may_be_composite and not any(isinstance(key, list | tuple) for key in key_list):
        with suppress(OptionError):  # The items may instead be separate keys, each written as text.
            return resolve_key(key_list)
    return [image_id for key in key_list for image_id in resolve_key(key)]


def _resolve_key(database: Database, sources: Sequence[TableSource], key: object, explain_failures: bool) -> list[int]:
    id_by_source: dict[TableSource, int] = {}
    for source in sources:
        for variant in _iter_key_variants(source, key):
            with suppress_missing_schema(), suppress(OverflowError, TypeError, UnicodeError):
                image_ids = [
                    image_id for (image_id,) in database.fetch_rows(source.format_query("select_ids_by_key"), variant)
                ]
                for image_id in read_records(database, image_ids, [source]).by_id:
                    id_by_source.setdefault(source, image_id)
    tables = sorted({source.table for source in id_by_source})
    if len(tables) > 1:
        raise OptionError(f"The key {reprlib.repr(key)} is in {' and '.join(tables)}. Select the table with --table.")
    if id_by_source:
        return list(id_by_source.values())
    if explain_failures and (reason := _read_failure_reason(database, sources, key)):
        raise OptionError(f"The image of the record with the key {reprlib.repr(key)} failed to ingest: {reason}")
    raise OptionError(
        f"No record with the key {reprlib.repr(key)} has a stored image. "
        "If the record is new or its image has changed, run `sqlcbir ingest DB`."
    )


def _read_failure_reason(database: Database, sources: Sequence[TableSource], key: object) -> str | None:
    """Return the error in `cbir_failures` for the record with `key`, or None if its last ingest did not fail."""
    for source in sources:
        for variant in _iter_key_variants(source, key):
            with suppress(UnicodeError):
                if rows := database.fetch_rows(load_query("ingest", "select_failure"), (source.make_path(variant),)):
                    return str(rows[0][1])
    return None


def _iter_key_variants(source: TableSource, key: object) -> Iterator[RecordKey]:
    """Yield the interpretations of `key` that have the number of values that `source` requires.

    A command line or a URL passes every key as text: a composite key as JSON or with commas, and a blob in hex.
    """
    key = key.item() if isinstance(key, np.generic) else key
    variants = [key]
    if isinstance(key, str):
        for parse in json.loads, bytes.fromhex, lambda text: text.split(","):
            with suppress(ValueError, RecursionError):
                variants.append(parse(key))
    for variant in variants:
        values = tuple(variant) if isinstance(variant, list | tuple) else (variant,)
        if len(values) == len(source.keys) and all(isinstance(value, int | float | str | bytes) for value in values):
            yield values


def resolve_record_path(database: Database, text: str) -> str:
    """Return the absolute path for the column value `text`. A table created on Windows may have backslashes."""
    path = os.path.normpath(os.path.join(database.directory, unescape_file_name(text)))
    if "\\" in text and not os.path.lexists(path):
        return os.path.normpath(os.path.join(database.directory, unescape_file_name(text).replace("\\", "/")))
    return path


def _is_file_replaced(database: Database, file: str, stored_signature: str, size: int, stored_hash: bytes) -> bool:
    """Return True if the content of `file` no longer matches `size` and `stored_hash`.

    A missing file does not count, since a database is often served without its files.
    """
    try:
        stat_result = stat_with_change_time(path := resolve_record_path(database, file))
    except OSError, ValueError:
        return False
    if format_stat_signature(stat_result) == stored_signature:
        return False
    if stat_result.st_size != size or SourceFileResolver(database.file, True).find_denial_reason(path, stat_result):
        return True
    content = read_content(path)
    return isinstance(content, bytes) and compute_content_hash(content) != stored_hash


def read_record_paths(database: Database) -> set[str]:
    """Return the real path of every file that a record currently names, whether or not it has been ingested."""
    files = set()
    for source in read_sources(database):
        with suppress_missing_schema():
            for (text,) in database.iter_rows(source.format_query("select_paths")):
                with suppress(ValueError):  # The path contains a NUL character.
                    files.add(os.path.realpath(resolve_record_path(database, text)))
    return files
