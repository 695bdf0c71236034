"""Reads and writes `cbir_comparisons`. It is a cache, so a database that cannot be written is no error."""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from sqlcbir.errors import DatabaseError
from sqlcbir.store.database import Database, limit_lock_wait
from sqlcbir.store.queries import load_query
from sqlcbir.store.repair import is_schema_complete
from sqlcbir.store.schema import FORMAT_VERSION, read_format_version

_LOCK_TIMEOUT_SECONDS = 0.1


class ComparisonRow(NamedTuple):
    """A row of `cbir_comparisons`."""

    first_hash: bytes
    second_hash: bytes
    kind: str
    version: bytes
    result: bytes  # JSON.


def read_comparisons(database: Database) -> list[ComparisonRow]:
    """Return all rows, or none if `database` has an older format or an incomplete schema."""
    with suppress(DatabaseError):
        if _has_current_schema(database):
            return list(map(ComparisonRow._make, database.fetch_rows(load_query("comparisons", "select_comparisons"))))
    return []


def write_comparisons(database: Database, rows: Iterable[tuple[int, int, ComparisonRow]]) -> bool:
    """Store each row if the two image ids before it still have its hashes. Return False if nothing was committed.

    It never migrates the database, and never joins the caller's transaction.
    """
    with suppress(DatabaseError), database.lock:
        if database.in_transaction or not _has_current_schema(database):
            return False
        with limit_lock_wait(database, _LOCK_TIMEOUT_SECONDS), database.transaction():
            database.execute_many(
                load_query("comparisons", "upsert_comparison"),
                [(first_id, second_id, *row) for first_id, second_id, row in rows],
            )
        return True
    return False


def _has_current_schema(database: Database) -> bool:
    """Return True if the table exists, with the triggers that erase its rows."""
    return read_format_version(database) == FORMAT_VERSION and is_schema_complete(database)
