"""Open the database file of a command."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import apsw

from sqlcbir.cli.database_uri import check_database_path, detect_read_mode, make_database_uri
from sqlcbir.errors import DatabaseError
from sqlcbir.store.database import handle_busy, make_database_error

# SQLite virtual machine instructions: a few tens of milliseconds of ordinary SQL.
_SIGNAL_CHECK_INTERVAL_STEPS = 1_000_000


@contextmanager
def open_database(path: str | Path, write: bool = False, create: bool = False) -> Iterator[apsw.Connection]:
    """Yield a connection to `path` with `trusted_schema` off, so the file's views and triggers are untrusted.

    The connection is read-only unless `write` or `create` is set. Only `create` creates a missing file.
    """
    file_path = Path(path)
    check_database_path(file_path, allow_missing=create)
    try:
        mode = "mode=rwc" if create else "mode=rw" if write else detect_read_mode(file_path, _connect_apsw)
        connection = _connect_apsw(make_database_uri(file_path, mode))
    except apsw.Error as error:
        raise DatabaseError(f"Cannot open {path}. {make_database_error(error)}") from error
    with closing(connection):
        yield connection


def _connect_apsw(uri: str) -> apsw.Connection:
    connection = apsw.Connection(uri, flags=apsw.SQLITE_OPEN_READWRITE | apsw.SQLITE_OPEN_CREATE | apsw.SQLITE_OPEN_URI)
    connection.set_busy_handler(handle_busy)
    # Python handles SIGINT only while it runs bytecode, so a long statement must call back into Python periodically.
    connection.set_progress_handler(lambda: False, _SIGNAL_CHECK_INTERVAL_STEPS)
    connection.pragma("trusted_schema", False)
    connection.pragma("foreign_keys", True)  # User tables may declare ON DELETE actions on `cbir_images`.
    connection.pragma("schema_version")  # The first read fails if the file is not a database.
    return connection
