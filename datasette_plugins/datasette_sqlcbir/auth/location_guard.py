"""Keeps location and people out of every statement on Datasette's connections, unless the `location` setting is true.

An authorizer admits only the public columns. A temporary view shadows `cbir_keywords`, because an authorizer cannot
filter rows. A trace callback stops the syntax with which SQLite reads a column without consulting the authorizer.
"""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from sqlite3 import SQLITE_DENY, SQLITE_IGNORE, SQLITE_OK, SQLITE_READ
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from datasette_sqlcbir.compat import (
    Authorizer,
    ConnectionRole,
    get_connection_role,
    is_patched,
    pop_authorizer,
    sqlite3,
)
from datasette_sqlcbir.settings import read_settings
from sqlcbir.store.linked_tables.source import quote_identifier
from sqlcbir.store.queries import load_query

if TYPE_CHECKING:
    from datasette.app import Datasette
    from datasette.database import Database as DatasetteDatabase

LOCATION_HINT = "Location and people are private here. The sqlcbir plugin's setting `location: true` shows them."
SYNTAX_HINT = (
    "With cbir_metadata and cbir_keywords, join by ON or USING (image_id), and write no schema name or INDEXED BY. "
    + LOCATION_HINT
)
PUBLIC_METADATA_COLUMNS = frozenset(
    {"image_id", "make", "model", "lens", "focal_length", "focal_length_35mm", "f_number", "exposure_time", "iso"}
    | {"utc_offset", "rating", "title", "caption", "creator"}
)
# Every other column of a protected table reads as NULL, so that Datasette can still count the rows.
_PUBLIC_COLUMNS_BY_TABLE = {
    "cbir_metadata": PUBLIC_METADATA_COLUMNS,
    "cbir_keywords": frozenset({"image_id"}),  # The triggers that delete an image's keywords read it.
    "cbir_metadata_fts_config": frozenset({"k", "v"}),  # FTS5 reads it when Datasette lists the index's columns.
}
# Name prefixes. The first include the index's shadow tables. The second expose pages and index samples.
_METADATA_TABLES = ("cbir_metadata", "cbir_keywords")
_STORAGE_TABLES = ("sqlite_stat3", "sqlite_stat4", "sqlite_dbpage", "sqlite_dbdata")
_STATISTICS_TABLES = ("sqlite_stmt", "dbstat")  # These expose statements and sizes, but no stored value.
# Each alternative also matches if a comment follows its first token, so that no SQL tokenizer is needed.
_UNAUTHORIZED_READ_PATTERN = re.compile(
    r"""
    (?<![a-z])using\W*?(?:--|/\*|\((?!\s*"?image_id"?\s*\)))        # The columns of USING,
    | natural\W*?(?:(?:left|right|full|inner|outer|cross)\W*?){0,2}
      (?:--|/\*|join)                                               # and of a natural join.
    | indexed\W*?(?:--|/\*|by)                                      # The order of an index.
    | cbir_metadata_fts[^\w,)]*?(?:--|/\*|\()                       # The arguments of a table-valued function.
    """,
    re.VERBOSE,
)
# A CTE can imitate the view's name to the authorizer, but reaches the shadowed table only by a qualified name.
_QUALIFIED_KEYWORDS_PATTERN = re.compile(r"main\W*?(?:--|/\*|cbir_keywords)")
# The trace callback gets a statement with its parameters expanded, so "--1" need not be a comment, and a nested
# statement has "-- " before every line. These patterns accept only what is a literal or a comment despite that.
_LITERAL_OR_COMMENT_PATTERN = re.compile(r"'[^']*+'|\n-- .*+")
_PLAIN_PREFIX_PATTERN = re.compile(
    rf"""(?:{_LITERAL_OR_COMMENT_PATTERN.pattern}|[\w\s(),.*=<>!+|%]|-(?!-)|/(?!\*)|"\w++"|`\w++`)*+"""
)

_is_guarded_by_database: WeakKeyDictionary[object, bool] = WeakKeyDictionary()


class LocationGuard:
    """The restrictions on one connection."""

    def __init__(self, connection: sqlite3.Connection, datasette: Datasette, database: str) -> None:
        """Inspect the schema of `connection`, which must have no guard yet, and create the view if one is needed."""
        self._connection, datasette_db = connection, datasette.get_database(database)
        role = get_connection_role(datasette_db, connection)
        self._is_active = self._may_read_metadata = False
        self._plugin_authorizer: Authorizer | None = None
        if read_settings(datasette).location or role is ConnectionRole.OWNER:
            return
        tables = {name for (name,) in connection.execute(load_query("datasette", "select_table_names"))}
        has_metadata = any(table.startswith(_METADATA_TABLES) for table in tables)
        # A mutable database may gain private values at any time, and --crossdb attaches others to one in memory.
        may_change = datasette_db.is_mutable or datasette_db.is_memory
        self._is_active = may_change or (has_metadata and _has_private_values(connection))
        _is_guarded_by_database[datasette_db] = self._is_active
        is_crossdb = datasette.crossdb and database == "_memory"
        self._may_read_metadata = has_metadata or is_crossdb
        self._protected_prefixes: tuple[str, ...] = _METADATA_TABLES
        if "cbir_images" in tables or (is_crossdb and is_patched(datasette)):
            self._protected_prefixes += _STORAGE_TABLES + _STATISTICS_TABLES
        elif is_patched(datasette):
            self._protected_prefixes += _STORAGE_TABLES
        self._denied_views = _list_bypassing_views(connection)
        for attached_db in datasette.databases.values() if is_crossdb else ():
            if not attached_db.is_memory:
                with closing(attached_db.connect()) as attached_connection:
                    self._denied_views |= _list_bypassing_views(attached_connection)
        # A write that took a private value for NULL could change or delete the wrong rows.
        self._masks_values = role is ConnectionRole.READ
        (is_query_only,) = connection.execute("PRAGMA query_only").fetchone()
        self._has_view = self._is_active and self._masks_values and "cbir_keywords" in tables and not is_query_only
        if self._has_view:
            connection.execute(load_query("datasette", "create_public_keywords_view"))

    def install(self) -> None:
        """Set the connection's authorizer and trace callback. SQLite then authorizes its cached statements again."""
        if self._is_active:
            self._connection.set_authorizer(self._authorize)
            self._connection.set_trace_callback(self._check_statement)

    def chain_plugin_authorizer(self) -> None:
        """Install the guard again, combined with any authorizer with which another plugin has replaced it."""
        # pysqlite3 does not reveal an authorizer, so there the guard replaces one, but only to protect metadata.
        if self._is_active and (self._may_read_metadata or sqlite3.__name__ == "sqlite3"):
            authorizer = pop_authorizer(self._connection)
            self._plugin_authorizer = None if authorizer == self._authorize else authorizer
            self.install()

    @contextmanager
    def suspend(self) -> Iterator[None]:
        """Lift the restrictions for the block, which must run no user-supplied SQL."""
        if self._is_active:
            self._connection.set_authorizer(self._plugin_authorizer)
            self._connection.set_trace_callback(None)
        try:
            yield
        finally:
            self.install()

    def _authorize(
        self, action: int, table: str | None, column: str | None, schema: str | None, view: str | None
    ) -> int:
        """Return the stricter of this guard's verdict and that of another plugin's authorizer."""
        verdict = self._authorize_read(table, column, schema, view) if action == SQLITE_READ else SQLITE_OK
        if verdict == SQLITE_DENY or not self._plugin_authorizer:
            return verdict
        plugin_verdict = self._plugin_authorizer(action, table, column, schema, view)
        return verdict if plugin_verdict == SQLITE_OK else plugin_verdict

    def _authorize_read(self, table: str | None, column: str | None, schema: str | None, view: str | None) -> int:
        """Return SQLite's verdict on reading `column`, which is "" for a row count. `view` is the innermost view."""
        table = str(table).lower()
        if table in self._denied_views or str(view).lower() in self._denied_views:
            return SQLITE_DENY
        if not column or not table.startswith(self._protected_prefixes):
            return SQLITE_OK
        if self._has_view and table == "cbir_keywords" and (schema == "temp" or (schema, view) == ("main", table)):
            return SQLITE_OK
        if column in _PUBLIC_COLUMNS_BY_TABLE.get(table, ()):
            return SQLITE_OK
        is_full_text_query = column == table
        return SQLITE_IGNORE if self._masks_values and not is_full_text_query else SQLITE_DENY

    def _check_statement(self, sql: str) -> None:
        """Interrupt the statement `sql`, which is about to run, if it could bypass the authorizer."""
        if bypasses_authorizer(sql, self._protected_prefixes):
            self._connection.interrupt()


def bypasses_authorizer(sql: str, table_prefixes: tuple[str, ...] = _METADATA_TABLES) -> bool:
    """Return True if `sql` names a table with one of `table_prefixes`, and could read it without authorization."""
    sql = sql.lower()
    if not any(prefix in sql for prefix in table_prefixes):
        return False
    syntax = _blank_literals(sql)
    if "cbir_keywords" in sql and _QUALIFIED_KEYWORDS_PATTERN.search(syntax):
        return True
    return bool(_UNAUTHORIZED_READ_PATTERN.search(syntax))


def _blank_literals(sql: str) -> str:
    """Return `sql` with the literals and comments blanked, up to the first syntax that could disguise one."""
    prefix = next(_PLAIN_PREFIX_PATTERN.finditer(sql))[0]
    # SQLite accepts a literal as a name, so a single word stays.
    blanked = _LITERAL_OR_COMMENT_PATTERN.sub(lambda match: match[0] if match[0][1:-1].isidentifier() else " ", prefix)
    return blanked + sql[len(prefix) :]


def is_guarded(datasette: Datasette, datasette_db: DatasetteDatabase) -> bool:
    """Return False if `location` is set, or if `datasette_db` is immutable and was found to hold no private values."""
    return not read_settings(datasette).location and _is_guarded_by_database.get(datasette_db, True)


def has_private_rows(table: str) -> bool:
    """Return True if `table` is the keywords or a part of the full-text index, which no column mask makes public."""
    return table.lower().startswith(_METADATA_TABLES) and table.lower() != "cbir_metadata"


def _list_bypassing_views(connection: sqlite3.Connection) -> set[str]:
    """Return the lowercase names of the views whose SQL, which no trace callback sees, could bypass the authorizer."""
    return {
        name for name, sql in connection.execute(load_query("datasette", "select_views")) if bypasses_authorizer(sql)
    }


def _has_private_values(connection: sqlite3.Connection) -> bool:
    """Return True unless the metadata tables of `connection` are known to hold no location and no people."""
    try:
        columns = {name for _, name, *_ in connection.execute("PRAGMA table_xinfo(cbir_metadata)")}
        condition = " OR ".join(f"{quote_identifier(name)} IS NOT NULL" for name in columns - PUBLIC_METADATA_COLUMNS)
        sql = load_query("datasette", "has_private_values").format(condition=condition or "0")
        return bool(connection.execute(sql).fetchone()[0])
    except sqlite3.OperationalError:  # One of the tables was dropped or altered.
        return True
