"""A uniform interface to the caller's apsw or sqlite3 connection, and a busy handler for apsw."""

import logging
import os
import sqlite3
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from types import MethodType
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from sqlcbir.errors import DatabaseError
from sqlcbir.filesystem.paths import get_base_directory
from sqlcbir.store.queries import load_query
from sqlcbir.store.sqlalchemy_transactions import has_deferred_transaction, is_session, join_transaction

if TYPE_CHECKING:
    import apsw

type Connection = apsw.Connection | sqlite3.Connection
type SqlParams = Sequence[Any] | Mapping[str, Any]
type ContextFactory = Callable[[], AbstractContextManager[object]]
type Row = tuple[Any, ...]

MIN_SQLITE_VERSION = (3, 37)
MIN_ROW_ID = -(1 << 63)
# Datasette and sqlite-utils use pysqlite3, a build of the standard module with a newer SQLite, where it is installed.
_DRIVER_NAMES = ("apsw", "sqlite3", "pysqlite3")
# Keyed by the connection's `id`, because a sqlite3 connection supports neither attributes nor weak references.
_CONNECTION_LOCKS: WeakValueDictionary[int, threading.RLock] = WeakValueDictionary()
_CONNECTION_STATES: WeakValueDictionary[int, ConnectionState] = WeakValueDictionary()
_REGISTRY_LOCK = threading.Lock()
_RETRY_DELAY_SECONDS = 0.01
_RETRIES_BEFORE_LOGGING = 300
# Two minutes: longer than another ingest holds the write lock to replace a million VQ codes.
_MAX_RETRIES = 12_000
_retry_limit = ContextVar[int | None]("retry_limit", default=None)

# Keyed by SQLite's primary result code.
_ERROR_HINTS = {
    sqlite3.SQLITE_BUSY: "Another program is using it; try again when that is done.",
    sqlite3.SQLITE_READONLY: "Make the file and its directory writable, or work on a copy.",
    sqlite3.SQLITE_CORRUPT: "Restore it from a backup, or ingest into a new file.",
    sqlite3.SQLITE_FULL: "Free some space and run this again; nothing that was committed is lost.",
    sqlite3.SQLITE_IOERR: "Check the drive and its free space; nothing that was committed is lost.",
    sqlite3.SQLITE_CONSTRAINT: (
        "If a table of yours refers to cbir_images by anything but its id, declare ON UPDATE CASCADE there."
    ),
    sqlite3.SQLITE_NOTADB: "Name an SQLite file, such as one that `sqlcbir ingest` made.",
}


def get_result_code(error: BaseException | None) -> int | None:
    """Return SQLite's primary result code for an `error` of either driver, or None if it has no code."""
    code = getattr(error, "sqlite_errorcode", None) or getattr(error, "extendedresult", None)
    return None if code is None else code & 0xFF


def make_database_error(error: Exception) -> DatabaseError:
    """Convert a driver's `error` to a `DatabaseError`, with a hint that depends on its result code."""
    hint = _ERROR_HINTS.get(get_result_code(error) or 0, "")
    return DatabaseError(f"SQLite says: {str(error).rstrip('.')}. {hint}".strip())


def _unwrap_connection(wrapper: object) -> tuple[Connection, Any]:
    """Return the driver connection inside `wrapper`, and the driver's module.

    `wrapper` is a driver connection, a sqlite-utils database, or a SQLAlchemy session or connection.
    """
    # No driver is imported here: a program that has a driver's connection has already imported the driver.
    drivers: list[Any] = [module for name in _DRIVER_NAMES if (module := sys.modules.get(name))]
    inner: Any = wrapper
    # SQLAlchemy has up to three layers: a session, its connection, and the pool's.
    for attribute in "conn", *("driver_connection", "connection") * 3:
        for driver in drivers:
            if isinstance(inner, driver.Connection):
                return inner, driver
        if (member := getattr(inner, attribute, None)) is not None:
            inner = member() if isinstance(member, MethodType) else member  # `Session.connection` is a method.
    hint = (
        "engine.connect()" if hasattr(wrapper, "raw_connection") else "apsw.Connection(path) or sqlite3.connect(path)"
    )
    raise DatabaseError(f"Expected an open connection to SQLite, got {type(wrapper).__name__}. Pass {hint}.")


class ConnectionState:
    """What every `Database` on one driver connection shares. Each of those keeps the connection's `id` from reuse."""

    result_cache: tuple[object, Callable[[Any], Any] | None] = None, None
    """The version of the database's content, and the cache of `search/result_cache.py` for that version."""
    include_private = True
    """If it is False, a search refuses the option `near`, and `match` ignores people and places."""
    unlock_index: ContextFactory = nullcontext
    """`match` reads the full-text index within this context, for a host that denies it to other statements."""


def _get_connection_state(connection: Connection) -> ConnectionState:
    with _REGISTRY_LOCK:
        return _CONNECTION_STATES.setdefault(id(connection), ConnectionState())


class Database:
    """Wraps the caller's connection. It never opens the file itself: a second driver on the same file loses data."""

    def __init__(
        self,
        connection: Connection,
        in_statement: bool = False,
        on_reconnect: Callable[[Connection], None] | None = None,
    ) -> None:
        """Wrap `connection`.

        `in_statement` disables `lock`. It is for SQL functions, during which SQLite already excludes other threads.
        `on_reconnect` is called with each new driver connection that a SQLAlchemy session takes from its pool.
        """
        self._follows_session, self._on_reconnect = is_session(connection) and not in_statement, on_reconnect
        self._wrapper = connection  # Without a reference, SQLAlchemy would return its connection to the pool.
        connection, driver = _unwrap_connection(connection)
        self._connection, self.connection_state = connection, _get_connection_state(connection)
        self.is_apsw = driver.__name__ == "apsw"
        self._driver_error: type[Exception] = driver.Error
        self._version: str = driver.sqlite_lib_version() if self.is_apsw else driver.sqlite_version
        self._is_too_old = tuple(map(int, self._version.split(".")[:2])) < MIN_SQLITE_VERSION
        # One lock per connection: a ROLLBACK in one thread would discard another thread's uncommitted writes.
        with _REGISTRY_LOCK:
            lock = _CONNECTION_LOCKS.setdefault(
                id(self._wrapper if self._follows_session else connection), threading.RLock()
            )
        self.lock: AbstractContextManager[Any] = nullcontext() if in_statement else lock

    @property
    def connection(self) -> Connection:
        """The driver's connection. A session returns it to the pool at the end of each transaction."""
        if self._follows_session and (current := _unwrap_connection(self._wrapper)[0]) is not self._connection:
            self._connection, self.connection_state = current, _get_connection_state(current)
            if self._on_reconnect:
                self._on_reconnect(current)
        return self._connection

    @property
    def in_transaction(self) -> bool:
        """Whether a write would join an open transaction, of the driver or of SQLAlchemy."""
        return self.connection.in_transaction or has_deferred_transaction(self._wrapper, self.connection)

    @cached_property
    def file(self) -> Path | None:
        """The path of the database file, or None for an in-memory database."""
        name = self.fetch_value(load_query("store", "select_file_path"))
        return Path(os.fsdecode(name)) if name else None

    @property
    def directory(self) -> str:
        """The real path of the directory to which stored paths are relative."""
        return self._file_directory if self.file else get_base_directory(None)

    @cached_property
    def _file_directory(self) -> str:
        return get_base_directory(self.file)

    def fetch_rows(self, sql: str, params: SqlParams = ()) -> list[Row]:
        """Execute `sql` with `params`, and return all result rows as tuples."""
        with self.lock, self._open_cursor() as cursor:
            return list(cursor.execute(sql, params))

    def iter_rows(self, sql: str, params: SqlParams = ()) -> Iterator[Row]:
        """Yield the result rows of `sql`, for results that may not fit in memory. Exhaust it before any write."""
        with self.lock, self._open_cursor() as cursor:
            yield from cursor.execute(sql, params)

    def iter_pages(self, sql: str, after: object, *params: object, key_index: int = 0) -> Iterator[list[Row]]:
        """Yield the result of `sql` by keyset pagination. No query stays open, so the caller may write between pages.

        `sql` has a LIMIT and is ordered by the unique key in column `key_index`. Its first parameter is the exclusive
        lower bound of that key, which starts as `after`. `params` are its other parameters.
        """
        while rows := self.fetch_rows(sql, (after, *params)):
            after = rows[-1][key_index]
            yield rows

    def fetch_value(self, sql: str, params: SqlParams = ()) -> Any:
        """Return the first column of the first result row of `sql`, or None if there is no row."""
        rows = self.fetch_rows(sql, params)
        return rows[0][0] if rows else None

    def execute(self, sql: str, params: SqlParams = ()) -> None:
        """Execute `sql` with `params`, and discard any result."""
        self.fetch_rows(sql, params)

    def execute_many(self, sql: str, param_sets: Iterable[SqlParams]) -> None:
        """Execute `sql` once for each parameter set in `param_sets`."""
        with self.lock, self._open_cursor() as cursor:
            cursor.executemany(sql, param_sets)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Run the block atomically.

        Inside the caller's transaction, use a savepoint and leave the commit to the caller.
        """
        # Without `secure_delete`, the old thumbnail of an edited photo would stay in a free page.
        with self.override_pragma("secure_delete", 1):
            try:
                join_transaction(self._wrapper, self.connection)
            except self._driver_error as error:
                raise make_database_error(error) from error
            if self.connection.in_transaction:
                begin, commit, rollback_statements = (
                    "SAVEPOINT cbir",
                    "RELEASE cbir",
                    ["ROLLBACK TO cbir", "RELEASE cbir"],
                )
            else:
                begin, commit, rollback_statements = "BEGIN IMMEDIATE", "COMMIT", ["ROLLBACK"]
            try:
                self.execute(begin)
                yield
                self.execute(commit)
            except BaseException:
                # SQLite has already rolled back after some errors, such as a full disk.
                with suppress(DatabaseError):
                    for statement in rollback_statements:
                        self.execute(statement)
                raise

    @contextmanager
    def override_pragma(self, pragma: str, value: int) -> Iterator[None]:
        """Set `pragma` to `value` for the block, and then restore it. Other threads wait meanwhile."""
        with self.lock:
            old_value = self.fetch_value(f"PRAGMA main.{pragma}")
            self.execute(f"PRAGMA main.{pragma} = {value}")
            try:
                yield
            finally:
                # `secure_delete` reports FAST as 2, but interprets the value 2 as ON.
                self.execute(
                    f"PRAGMA main.{pragma} = {'FAST' if (pragma, old_value) == ('secure_delete', 2) else old_value}"
                )

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """Make all reads in the block see the same state of the database.

        It keeps a SELECT open, which also works inside an SQL function, where BEGIN may be rejected.
        """
        with self._open_cursor() as cursor:
            with self.lock:
                cursor.execute(load_query("store", "hold_snapshot"))
            yield

    @contextmanager
    def _open_cursor(self) -> Iterator[Any]:
        """Yield a cursor that returns tuples, regardless of the connection's row factory, and convert driver errors."""
        if self._is_too_old:
            raise DatabaseError(
                f"sqlcbir needs SQLite {'.'.join(map(str, MIN_SQLITE_VERSION))} or later, and this connection has "
                f"{self._version}. Use apsw, which bundles SQLite, or for Datasette: pip install pysqlite3-binary"
            )
        try:
            cursor: Any = self.connection.cursor()
            if not self.is_apsw:
                if cursor.connection.text_factory in (bytes, bytearray):
                    raise DatabaseError("This connection returns text as bytes. Set its text_factory to str.")
                cursor.row_factory = None
                close_arguments: tuple[bool, ...] = ()
            else:
                cursor.row_trace = None if cursor.connection.row_trace is None else lambda _, row: row
                close_arguments = (True,)
            try:
                yield cursor
            finally:
                cursor.close(*close_arguments)
        except self._driver_error as error:
            raise make_database_error(error) from error


def handle_busy(retry_count: int) -> bool:
    """Sleep briefly, and return True while `retry_count` is below the limit.

    Unlike SQLite's `busy_timeout`, this handler logs why it waits, and Ctrl-C can interrupt it.
    """
    if retry_count == _RETRIES_BEFORE_LOGGING:
        logging.getLogger("sqlcbir").info("Waiting for another program that is using the database.")
    time.sleep(_RETRY_DELAY_SECONDS)
    return retry_count < (_retry_limit.get() or _MAX_RETRIES)


@contextmanager
def limit_lock_wait(database: Database, timeout_seconds: float) -> Iterator[None]:
    """Shorten the wait of `handle_busy` and of a `busy_timeout` to `timeout_seconds` for the block."""
    # Setting the pragma would remove a busy handler, so it is set only if it is in use.
    timeout_ms = min(database.fetch_value("PRAGMA busy_timeout"), round(1000 * timeout_seconds))
    with (
        _retry_limit.set(round(timeout_seconds / _RETRY_DELAY_SECONDS)),
        database.override_pragma("busy_timeout", timeout_ms) if timeout_ms else nullcontext(),
    ):
        yield


@contextmanager
def install_busy_handler(database: Database) -> Iterator[None]:
    """Install `handle_busy` for the block, if `database` uses apsw and has no `busy_timeout`.

    By default apsw does not wait for a lock, so a single reader would abort a long write.
    """
    connection: Any = database.connection
    if not database.is_apsw or database.fetch_value("PRAGMA busy_timeout"):
        yield
        return
    connection.set_busy_handler(handle_busy)
    try:
        yield
    finally:
        connection.set_busy_handler(None)
