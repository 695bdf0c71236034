"""Applies and remembers the `metadata` option of `Collection.ingest` and `Collection.add`."""

from collections.abc import Sequence

from sqlcbir.extractors.registry import Extractor
from sqlcbir.store.database import Database
from sqlcbir.store.queries import load_query
from sqlcbir.store.schema import read_meta, write_meta
from sqlcbir.store.secure_delete import schedule_erasure

# Its value is 1 or 0, or "undecided" after a migration. A new database has no value, which counts as 1.
_META_KEY = "stores_metadata"


def apply_metadata_option(
    database: Database, extractors: Sequence[Extractor], stores_metadata: bool | None
) -> list[Extractor]:
    """Remember `stores_metadata` unless it is None, and return those of `extractors` that the database allows.

    False also deletes the stored metadata, and schedules its erasure from the file.
    """
    if stores_metadata is not None:
        with database.transaction():
            write_meta(database, _META_KEY, int(bool(stores_metadata)))
            if not stores_metadata and database.fetch_value(load_query("metadata", "has_metadata")):
                database.execute(load_query("metadata", "delete_metadata"))
                database.execute(load_query("metadata", "delete_keywords"))
                database.execute(load_query("metadata", "delete_queued_places"))
                schedule_erasure(database)
    is_enabled = read_meta(database, _META_KEY) in (None, 1)
    return [extractor for extractor in extractors if is_enabled or extractor.name != "metadata"]


def is_metadata_undecided(database: Database) -> bool:
    """Return True if `database` was migrated from a format without metadata, and the option was never given since."""
    return bool(read_meta(database, _META_KEY) == "undecided")
