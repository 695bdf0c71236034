"""Validate a database path and choose its URI mode, for both apsw and `sqlite3`."""

import os
import sqlite3
from collections.abc import Callable
from pathlib import Path

from sqlcbir.errors import DatabaseError
from sqlcbir.store.database import Connection, get_result_code

READ_ONLY_MODE, IMMUTABLE_MODE = "mode=ro", "mode=ro&immutable=1"


def check_database_path(path: Path, allow_missing: bool = False) -> None:
    """Raise DatabaseError if `path` is a directory, lacks its parent, or is missing and `allow_missing` is false."""
    if path.is_dir():
        raise DatabaseError(f"{path} is a directory. Name the database file first, such as photos.db.")
    if not allow_missing and not path.exists():
        raise DatabaseError(f"There is no database at {path}. Make one with `sqlcbir ingest {path} DIRECTORY`.")
    if not path.parent.is_dir():
        raise DatabaseError(f"There is no directory {path.parent} for the database. Create it first.")


def make_database_uri(path: Path, mode: str) -> str:
    """Return the SQLite URI of `path` with the query string `mode`, such as "mode=ro".

    Unlike a file name, a URI is always valid UTF-8, and it controls whether a missing file is created.
    """
    uri = path.absolute().as_uri()
    # A UNC path gives "file://server/share". SQLite rejects a URI with a host, so move the host into the path.
    return f"{uri if uri.startswith('file:///') else uri.replace('file:', 'file://', 1)}?{mode}"


def detect_read_mode(path: Path, connect: Callable[[str], Connection]) -> str:
    """Return `READ_ONLY_MODE`, or `IMMUTABLE_MODE` if `path` requires it. `connect` must open and read a URI."""
    if os.path.exists(f"{path.resolve()}-journal"):
        # A hot journal from a killed writer must be rolled back first, which a read-only connection cannot do.
        connect(make_database_uri(path, "mode=rw")).close()
    try:
        connect(make_database_uri(path, READ_ONLY_MODE)).close()
    except Exception as error:
        has_journal = any(os.path.exists(f"{path.resolve()}-{suffix}") for suffix in ("wal", "journal"))
        if has_journal or get_result_code(error) not in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY):
            raise
        # A read-only directory prevents creating the -wal and -shm files. With no journal, the main file is complete.
        return IMMUTABLE_MODE
    return READ_ONLY_MODE
