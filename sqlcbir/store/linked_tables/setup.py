"""Creates and drops the link table and the triggers that connect a user's table to its images.

The triggers mark a link as dirty (`image_id` is NULL) when its record changes. They use no custom function, so every
client runs them. They keep joins correct, but neither results nor ingest rely on them: see `records.py`.
"""

import json
import re
import reprlib
from collections import defaultdict
from itertools import count
from typing import Any, NamedTuple

from sqlcbir.errors import OptionError
from sqlcbir.filesystem.paths import get_prefix_bounds
from sqlcbir.store.database import Database
from sqlcbir.store.linked_tables.source import (
    LINK_PREFIX,
    TableSource,
    get_link_key_names,
    quote_identifier,
    read_sources,
)
from sqlcbir.store.queries import load_query
from sqlcbir.store.schema import has_collection, write_meta

_TRIGGER_EVENTS = "inserted", "updated", "deleted"
_ROWID_ALIASES = "rowid", "_rowid_", "oid"
# SQLite's rules for the affinity of a declared type, in their order. ANY has none in a strict table.
_AFFINITIES = {"INT": "INTEGER", "CHAR|CLOB|TEXT": "TEXT", "BLOB|^$|^ANY$": "", "REAL|FLOA|DOUB": "REAL", "": "NUMERIC"}


class TableOptions(NamedTuple):
    """The user's unvalidated table options. An omitted option is taken from an earlier ingest of the table."""

    table: str
    column: str | None = None
    title: str | None = None
    key_column: str | None = None


def resolve_sources(database: Database, options: TableOptions) -> list[TableSource]:
    """Validate `options` against the schema, and return the stored or new columns that they select.

    Nothing is written.
    """
    objects = database.fetch_rows(load_query("linked_tables", "select_table_or_view"), (str(options.table),))
    table, object_type = objects[0] if objects else ("", None)
    if not objects or table.lower().startswith(("cbir_", "sqlite_")):
        tables = (
            ", ".join(name for (name,) in database.fetch_rows(load_query("linked_tables", "select_user_table_names")))
            or "none"
        )
        raise OptionError(f"There is no table or view {reprlib.repr(options.table)} of yours. There are: {tables}.")
    columns = database.fetch_rows(load_query("linked_tables", "select_columns"), (table,))
    column_names = {name.lower(): name for name, _, _ in columns}

    def resolve_column(raw_name: object) -> Any:
        if raw_name is not None and str(raw_name).lower() not in column_names:
            raise OptionError(
                f"{table} has no column {reprlib.repr(raw_name)}. It has {', '.join(column_names.values())}."
            )
        return raw_name and column_names[str(raw_name).lower()]

    column, title, key = map(resolve_column, (options.column, options.title, options.key_column))
    stored_sources = read_sources(database) if has_collection(database) else []
    siblings = [source for source in stored_sources if source.table.lower() == table.lower()]
    if not (column or siblings):
        raise OptionError(f"Name the image column of {table} with --column. It has {', '.join(column_names.values())}.")
    primary_key = tuple(name for _, name in sorted((position, name) for name, _, position in columns if position))
    keys = (key,) if key else primary_key
    is_rowid = False
    if siblings:
        if key and (key,) != siblings[0].keys:
            raise OptionError(
                f"{table} was ingested with another key. Undo that first: sqlcbir remove DB --table {table}"
            )
        keys, is_rowid = siblings[0].keys, siblings[0].is_rowid
    elif not keys:
        if object_type == "view":
            raise OptionError(f"{table} is a view, which has no key. Name a unique column of it with --key-column.")
        keys, is_rowid = (next(name for name in _ROWID_ALIASES if name not in column_names),), True
    selected = [source for source in siblings if column in (None, source.column)]
    inherited_title = siblings[0].title if siblings else None
    if not selected:
        link = _choose_link_name(database, table, column)
        selected = [
            TableSource(
                table, column, keys, inherited_title, link, is_rowid, has_row_pages=is_rowid or keys == primary_key
            )
        ]
    if key and (duplicate := database.fetch_value(selected[0].format_query("select_duplicate_key"))) is not None:
        raise OptionError(f"{key} is not a key, since {reprlib.repr(duplicate)} occurs twice. Name a unique column.")
    return [source._replace(title=title or source.title) for source in selected]


def link_source(database: Database, source: TableSource) -> None:
    """Store `source` in `cbir_meta`, and create its link table, triggers and index if they are missing.

    A tool that rebuilds a table drops its triggers.
    """
    with database.transaction():
        stored_sources = read_sources(database)
        if source not in stored_sources:
            write_meta(database, source.meta_key, json.dumps(source._asdict()))
        if not database.fetch_value(load_query("linked_tables", "select_table_or_view"), (source.link,)):
            _create_link_table(database, source)
            if any(stored.link == source.link for stored in stored_sources):
                database.execute(source.format_query("relink_orphans"), get_prefix_bounds(source.path_prefix))
        if _supports_triggers(database, source) and not _has_triggers(database, source):
            _drop_triggers(database, source)
            for event in _TRIGGER_EVENTS:
                database.execute(source.format_query(f"on_{event}"))
            database.execute(
                source.format_query("mark_all_dirty")
            )  # Any record may have changed while they were missing.
            primary_key = [
                name
                for name, _, primary_key_position in database.fetch_rows(
                    load_query("linked_tables", "select_columns"), (source.table,)
                )
                if primary_key_position
            ]
            is_indexed = database.fetch_value(load_query("linked_tables", "is_indexed"), (source.table, source.keys[0]))
            if not (source.is_rowid or is_indexed or primary_key == list(source.keys)):
                database.execute(source.format_query("create_table_index"))


def is_change_tracked(database: Database, source: TableSource) -> bool:
    """Return True if triggers track every change to `source`, so that a link that is not dirty is valid."""
    return not source.is_rowid and _has_triggers(database, source)


def unlink_source(database: Database, source: TableSource) -> None:
    """Drop the triggers, index, link table and `cbir_meta` entry of `source`. Call it within a transaction.

    The caller deletes the images.
    """
    _drop_triggers(database, source)
    database.execute(f"DROP INDEX IF EXISTS {quote_identifier(source.link + '_table_index')}")
    database.execute(f"DROP TABLE IF EXISTS {quote_identifier(source.link)}")
    database.execute(load_query("channels", "delete_meta_key"), (source.meta_key,))


def _create_link_table(database: Database, source: TableSource) -> None:
    """Create the link table. Its keys have the affinities of the record's keys, or a join would use no index."""
    types = {
        name: declared
        for name, declared, _ in database.fetch_rows(load_query("linked_tables", "select_columns"), (source.table,))
    }
    key_types = [types.get(key, "INTEGER").upper() for key in source.keys]
    affinities = [
        next(affinity for pattern, affinity in _AFFINITIES.items() if re.search(pattern, declared_type))
        for declared_type in key_types
    ]
    collations = _read_key_collations(database, source)
    definitions = ", ".join(map(" ".join, zip(get_link_key_names(source), affinities, collations, strict=True)))
    database.execute(source.format_query("create_link_table", key_definitions=definitions))
    database.execute(source.format_query("create_keys_index"))
    database.execute(source.format_query("create_files_index"))


def _read_key_collations(database: Database, source: TableSource) -> list[str]:
    """Return a COLLATE clause or "" for each key, so that the triggers match the row that OR REPLACE removes."""
    indexes: dict[str, dict[str, str]] = defaultdict(dict)
    for index_name, column, collation in database.fetch_rows(
        load_query("linked_tables", "select_unique_index_columns"), (source.table,)
    ):
        indexes[index_name][column] = collation
    collations = next((columns for columns in indexes.values() if columns.keys() == set(source.keys)), {})
    # Other clients may lack a collation that is not built in.
    return [f"COLLATE {name}" if (name := collations.get(key)) in ("NOCASE", "RTRIM") else "" for key in source.keys]


def _supports_triggers(database: Database, source: TableSource) -> bool:
    """Return False if the table of `source` is a view or a virtual table."""
    return bool(database.fetch_value(load_query("linked_tables", "is_virtual"), (source.table,)) == 0)


def _has_triggers(database: Database, source: TableSource) -> bool:
    """Return True if the triggers of `source` have their exact text. Renaming a table or a column rewrites them."""
    definitions = {
        sql for _, sql in database.fetch_rows(load_query("linked_tables", "select_triggers"), (source.link,))
    }
    return definitions == {source.format_query(f"on_{event}") for event in _TRIGGER_EVENTS}


def _drop_triggers(database: Database, source: TableSource) -> None:
    for event in _TRIGGER_EVENTS:
        database.execute(f"DROP TRIGGER IF EXISTS {quote_identifier(f'{source.link}_{event}')}")


def _choose_link_name(database: Database, table: str, column: str) -> str:
    """Return an unused name for a link table. It needs no quoting in SQL, whatever `table` and `column` contain."""
    stem = LINK_PREFIX + re.sub(r"\W", "_", f"{table}_{column}")
    names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
    used_names = {source.link.lower() for source in read_sources(database)} if has_collection(database) else set()
    return next(
        name
        for name in names
        if name.lower() not in used_names
        and not database.fetch_value(load_query("linked_tables", "select_table_or_view"), (name,))
    )
