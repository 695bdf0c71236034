"""Removes deleted and renamed rows of the `cbir_` tables from the user's FTS3, FTS4 and FTS5 indexes.

An index without triggers keeps the terms of a deleted row. An index with triggers only appends a deletion marker, which
repeats those terms, and VACUUM copies both.
"""

import re
from contextlib import suppress
from typing import NamedTuple

from sqlcbir.errors import DatabaseError
from sqlcbir.store.database import Database
from sqlcbir.store.linked_tables.source import quote_identifier
from sqlcbir.store.queries import load_query
from sqlcbir.store.schema import read_meta, write_meta

_FTS_MODULE = re.compile(r"""\busing\s+["'`\[]?fts([345])""", re.IGNORECASE)
_CONTENT_OPTION = re.compile(r"""[(,]\s*content\s*=\s*("[^"]*"|'[^']*'|`[^`]*`|\[[^\]]*\]|\w*)""", re.IGNORECASE)


class _FullTextIndex(NamedTuple):
    name: str
    sql: str
    is_fts5: bool
    content_table: str | None  # "" for a contentless index, and None for an index that stores its content.

    @property
    def source_key(self) -> str:
        """The key in `cbir_meta` that names the table from which this index is to be repopulated."""
        return f"index_source:{self.name}"


def record_index_sources(database: Database) -> None:
    """Record the `cbir_` source table of each index that declares no content table. Call before deleting rows."""
    for index in _list_indexes(database):
        if not index.content_table and read_meta(database, index.source_key) is None:
            with suppress(DatabaseError):  # This connection may lack the index's module or tokenizer.
                if source := _find_source_table(database, index):
                    write_meta(database, index.source_key, source)


def refresh_indexes(database: Database) -> list[str]:
    """Rebuild the indexes of `cbir_` tables, merge other indexes that triggers write to, and return error messages."""
    errors = []
    for index in _list_indexes(database):
        try:
            with database.transaction():
                _refresh_index(database, index)
        except DatabaseError as error:
            errors.append(f"The full-text index {index.name} cannot be rebuilt; repair or drop it. {error}")
    if not errors:
        with database.transaction():
            database.execute(load_query("full_text", "delete_source_keys"))
    return errors


def _list_indexes(database: Database) -> list[_FullTextIndex]:
    indexes = []
    for name, sql in database.fetch_rows(load_query("full_text", "select_virtual_tables")):
        if name != "cbir_metadata_fts" and (module := _FTS_MODULE.search(sql)):
            option = _CONTENT_OPTION.search(sql) if module[1] != "3" else None
            indexes.append(_FullTextIndex(name, sql, module[1] == "5", option[1].strip("\"'`[]") if option else None))
    return indexes


def _list_columns(database: Database, table: str) -> list[str]:
    return [name for (name,) in database.fetch_rows(load_query("full_text", "select_columns"), (table,))]


def _find_source_table(database: Database, index: _FullTextIndex) -> str | None:
    """Return the `cbir_` table that `index` copies, or None. An index with additional columns has none."""
    columns = set(_list_columns(database, index.name))
    tables = [
        table
        for (table,) in database.fetch_rows(load_query("full_text", "select_cbir_tables"))
        if columns <= set(_list_columns(database, table))
    ]
    for table in tables:
        if index.name.lower().startswith(f"{table}_"):
            return str(table)
    return next((table for table in tables if "path" in columns and _contains_paths(database, index, table)), None)


def _contains_paths(database: Database, index: _FullTextIndex, table: str) -> bool:
    names = {"index": quote_identifier(index.name), "table": quote_identifier(table)}
    if index.content_table is None:
        return bool(database.fetch_value(load_query("full_text", "has_mostly_stored_paths").format(**names)))
    return _has_rowid(database, table) and bool(
        database.fetch_value(load_query("full_text", "matches_paths").format(**names))
    )


def _has_rowid(database: Database, table: str) -> bool:
    return not database.fetch_value(load_query("full_text", "is_without_rowid"), (table,))


def _refresh_index(database: Database, index: _FullTextIndex) -> None:
    name = quote_identifier(index.name)
    # sqlite-utils leaves an empty index that cannot be rebuilt where the content table has no rowid.
    if not database.fetch_rows(
        f"SELECT 1 FROM {quote_identifier(index.name + ('_idx' if index.is_fts5 else '_segdir'))} LIMIT 1"
    ):
        return
    if source := read_meta(database, index.source_key):
        _repopulate_index(database, index, source)
    elif index.content_table and database.fetch_value(
        load_query("full_text", "may_read_cbir_tables"), (index.content_table,)
    ):
        database.execute(f"INSERT INTO {name} ({name}) VALUES ('rebuild')")
    elif database.fetch_value(load_query("full_text", "is_named_by_trigger"), (index.name,)):
        with suppress(DatabaseError):  # If this connection cannot open the index, no trigger has written to it.
            database.execute(f"INSERT INTO {name} ({name}) VALUES ('optimize')")


def _repopulate_index(database: Database, index: _FullTextIndex, source: str) -> None:
    name, columns = quote_identifier(index.name), list(map(quote_identifier, _list_columns(database, index.name)))
    if index.content_table is None:
        database.execute(f"DELETE FROM {name}")
        database.execute(f"INSERT INTO {name} ({name}) VALUES ('rebuild')")
    elif index.is_fts5:
        database.execute(f"INSERT INTO {name} ({name}) VALUES ('delete-all')")
    else:  # A contentless FTS4 table supports no deletion.
        database.execute(f"DROP TABLE {name}")
        database.execute(index.sql)
    column_list = ", ".join(["rowid", *columns] if _has_rowid(database, source) else columns)
    database.execute(f"INSERT INTO {name} ({column_list}) SELECT {column_list} FROM {quote_identifier(source)}")
