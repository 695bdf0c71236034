"""Deletes images, and then vacuums the database so that their data cannot be recovered from the file.

`PRAGMA secure_delete` is not sufficient. It misses the copies that SQLite leaves when it moves rows between pages, and
the pages that were freed while it was off.
"""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sqlcbir.errors import DatabaseError
from sqlcbir.store import codebook
from sqlcbir.store.database import Database
from sqlcbir.store.full_text import record_index_sources, refresh_indexes
from sqlcbir.store.metadata_index import update_index
from sqlcbir.store.queries import load_query
from sqlcbir.store.schema import read_meta


def delete_images(database: Database, ids: Sequence[int], erases: bool = True) -> None:
    """Delete the images `ids` in one transaction.

    If `erases` is true, also schedule `erase_deleted_data`, which runs after this write or after the next.
    """
    with database.transaction():
        if erases:
            record_index_sources(database)
        cells = database.fetch_rows(load_query("secure_delete", "select_cells"), (json.dumps(ids),))
        for query_name in "delete_image_failure", "delete_image_symlink", "delete_image":
            database.execute_many(load_query("secure_delete", query_name), [(image_id,) for image_id in ids])
        database.execute(load_query("metadata_index", "delete_entries"), (json.dumps(ids),))
        if erases:
            schedule_erasure(database)
        # The codeword of a cell with no other images is the histogram of the deleted images, so it must be retrained.
        if not all(database.fetch_value(load_query("secure_delete", "is_cell_used"), cell) for cell in cells):
            database.execute(load_query("secure_delete", "schedule_training"))


def schedule_erasure(database: Database) -> None:
    """Make `erase_deleted_data` run after this write or after the next. Call it within a transaction."""
    database.execute(load_query("secure_delete", "schedule_erasure"))


def detect_external_deletions(database: Database) -> None:
    """Schedule the erasure if another client has deleted images, whose text is then still in the full-text index."""
    if database.fetch_value(load_query("metadata_index", "has_entries_of_deleted_images")):
        with database.transaction():
            schedule_erasure(database)


def erase_deleted_data(database: Database) -> bool:
    """Run the scheduled erasure, if there is one. Return True if the database was vacuumed."""
    if (erasure_token := read_meta(database, "erasure_due")) is None:
        return False
    if read_meta(database, "codebook_images") == 0:
        codebook.retrain_or_clear_codebook(database)
    update_index(database)
    try:
        with database.lock:
            _require_idle(database)
            index_errors = refresh_indexes(database)
            with database.transaction():
                database.execute(load_query("metadata_index", "rebuild_index"))
                if database.fetch_value(load_query("secure_delete", "has_samples")):
                    database.execute(load_query("secure_delete", "delete_samples"))
            with _preserve_rowids(database):
                database.execute("VACUUM main")
        if index_errors:
            raise DatabaseError(" ".join(index_errors))
    except DatabaseError as error:
        logging.getLogger("sqlcbir").warning(
            "The images are deleted, but traces of them may stay in the file until a VACUUM succeeds. "
            "The next ingest tries again. %s",
            error,
        )
        return False
    with database.transaction():
        database.execute(load_query("secure_delete", "complete_erasure"), (erasure_token,))
    return True


def _require_idle(database: Database) -> None:
    """Raise `DatabaseError` if a transaction or a query is open. A schema change would abort that query."""
    try:
        database.execute("VACUUM main INTO NULL")  # SQLite checks for both before it rejects NULL as a file name.
    except DatabaseError as error:
        if "cannot VACUUM" in str(error):
            raise


@contextmanager
def _preserve_rowids(database: Database) -> Iterator[None]:
    """Add a temporary empty index to each user's table without a key or an index, or VACUUM would renumber its rows."""
    with database.transaction():
        for (table,) in database.fetch_rows(load_query("secure_delete", "select_unindexed_tables")):
            escaped_name = table.replace('"', '""')
            database.execute(f'CREATE INDEX "cbir_pin_{escaped_name}" ON "{escaped_name}" (0 + 0) WHERE 0')
    try:
        yield
    finally:
        with database.transaction():
            for (index_name,) in database.fetch_rows(load_query("secure_delete", "select_temporary_indexes")):
                escaped_name = index_name.replace('"', '""')
                database.execute(f'DROP INDEX "{escaped_name}"')
