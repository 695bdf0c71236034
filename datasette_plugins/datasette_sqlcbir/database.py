"""Reads a database through Datasette's connections, and detects changes to its file."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import TYPE_CHECKING
from urllib.parse import urlencode
from weakref import WeakKeyDictionary

from datasette.utils import tilde_encode

from datasette_sqlcbir.compat import is_patched, patch_datasette, sqlite3
from sqlcbir.errors import DatabaseError
from sqlcbir.store.database import Database
from sqlcbir.store.linked_tables.source import TableSource, parse_sources
from sqlcbir.store.queries import load_query
from sqlcbir.store.schema import fetch_compatible_rows, has_collection

if TYPE_CHECKING:
    from datasette.app import Datasette
    from datasette.database import Database as DatasetteDatabase

type FileStats = list[tuple[int, int, int]]

_MTIME_RESOLUTION_NS = 2 * 10**9  # The coarsest file systems have a timestamp resolution of two seconds.
_BUSY_TIMEOUT_MS = 60_000  # Also nginx's default timeout for a response.
_file_identities: WeakKeyDictionary[object, tuple[int, int | None]] = WeakKeyDictionary()


async def run_read[Result](datasette_db: DatasetteDatabase, reader: Callable[[Database], Result]) -> Result:
    """Run `reader` on a Datasette thread and connection. A second SQLite library on the file could lose data."""

    def run_reader(connection: sqlite3.Connection) -> Result:
        # SQLite validates its page cache by a change counter, which a file copied over this one may also have.
        connection.execute("PRAGMA shrink_memory")
        return reader(Database(connection))

    result: Result = await datasette_db.execute_fn(run_reader)
    return result


def extend_busy_timeout(connection: sqlite3.Connection) -> None:
    """Make `connection` wait for the lock of an ingest or a removal, which may outlast the driver's five seconds."""
    (timeout_ms,) = connection.execute("PRAGMA busy_timeout").fetchone()
    connection.execute(f"PRAGMA busy_timeout = {max(timeout_ms, _BUSY_TIMEOUT_MS)}")


def stat_database_files(datasette_db: DatasetteDatabase) -> FileStats:
    """Return the inode, size and modification time of the database file, and of its WAL unless that is empty."""
    file_stats = []
    for suffix in "", "-wal":
        with suppress(OSError):
            stat_result = os.stat(os.path.realpath(datasette_db.path or "") + suffix)
            if stat_result.st_size or not suffix:
                file_stats.append((stat_result.st_ino, stat_result.st_size, stat_result.st_mtime_ns))
    return file_stats


def get_database_signature(datasette_db: DatasetteDatabase) -> object:
    """Return a value that equals an earlier result only if the database has not been written since."""
    file_stats = stat_database_files(datasette_db)
    # A later write could get the same mtime as a very recent one.
    is_mtime_reliable = all(abs(time.time_ns() - mtime_ns) > _MTIME_RESOLUTION_NS for *_, mtime_ns in file_stats)
    return file_stats if datasette_db.path and is_mtime_reliable else object()


class DatabaseCache[Value]:
    """Keeps one value per database in memory, until the database's file changes."""

    def __init__(self, build_value: Callable[[Database], Value]) -> None:
        self._build_value, self._lock = build_value, threading.Lock()
        self._entries: WeakKeyDictionary[object, tuple[object, Value]] = WeakKeyDictionary()

    def read(self, datasette_db: DatasetteDatabase, database: Database) -> Value:
        """Return the cached value of `datasette_db`. Rebuild it from `database` if the file has changed."""
        with self._lock:
            signature = get_database_signature(datasette_db)
            if datasette_db not in self._entries or self._entries[datasette_db][0] != signature:
                self._entries[datasette_db] = signature, self._build_value(database)
            return self._entries[datasette_db][1]


def reconnect_replaced_databases(datasette: Datasette) -> None:
    """Replace the connections if a database's inode has changed, because they would keep reading the deleted file.

    Do so too if an immutable database was written, since it may now need a location guard.
    A Datasette that served no images is left unpatched, unless the new file is an image database.
    """
    for datasette_db in list(datasette.databases.values()):
        with suppress(OSError, DatabaseError, sqlite3.Error):
            stat_result = os.stat(datasette_db.path or "")
            identity = stat_result.st_ino, None if datasette_db.is_mutable else stat_result.st_mtime_ns
            if _file_identities.setdefault(datasette_db, identity) != identity:
                _file_identities[datasette_db] = identity
                if is_patched(datasette) or _has_collection_on_disk(datasette_db):
                    patch_datasette(datasette)


def _has_collection_on_disk(datasette_db: DatasetteDatabase) -> bool:
    with closing(datasette_db.connect()) as connection:
        return has_collection(Database(connection))


async def is_image_database(datasette_db: DatasetteDatabase) -> bool:
    """Return True if the database has the sqlcbir tables, in a format that this release reads."""
    try:
        return await run_read(datasette_db, has_collection)
    except DatabaseError, sqlite3.Error:  # Every page's menu calls this for every database.
        return False


async def read_table_sources(datasette: Datasette, database: str) -> list[TableSource]:
    """Return the linked table sources of `database`. Errors propagate, because permissions depend on the result."""
    datasette_db = datasette.databases.get(database)
    if datasette_db is None or not await datasette_db.table_exists("cbir_meta"):
        return []
    return parse_sources((await datasette_db.execute(load_query("linked_tables", "select_sources"))).rows)


def build_collection_url(
    datasette: Datasette, datasette_db: DatasetteDatabase, page: str = "", /, **url_args: object
) -> str:
    """Return the URL of the plugin's `page` for `datasette_db`, with the non-empty `url_args` as its query string."""
    path = datasette.urls.path(f"/-/cbir/{tilde_encode(datasette_db.route)}{'/' if page else ''}{page}")
    nonempty_args = {name: value for name, value in url_args.items() if value not in (None, "", [""], [])}
    return f"{path}?{urlencode(nonempty_args, doseq=True, safe=',')}" if nonempty_args else str(path)


def has_trashed_images(database: Database) -> bool:
    """Return True if any image has the file status `trashed`."""
    return bool(fetch_compatible_rows(database, load_query("datasette", "has_trashed_images")))


def get_trash_conditions(database: Database) -> list[str]:
    """Return the SQL conditions on `cbir_images` that exclude trashed images.

    The list is empty if none is trashed, because an unfiltered search is faster.
    """
    return [load_query("datasette", "where_not_trashed")] if has_trashed_images(database) else []
