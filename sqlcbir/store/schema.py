"""Creates the cbir_ tables, and reads and migrates older formats. No other module depends on a format's version.

An older format is read as it is, through `fetch_compatible_rows`. Every write first calls `ensure_collection`.
"""

import logging
import re
from typing import Any

from sqlcbir.errors import DatabaseError
from sqlcbir.extractors.registry import list_extractor_tables
from sqlcbir.store.database import Database, Row, SqlParams
from sqlcbir.store.queries import load_query, load_statements
from sqlcbir.store.repair import get_full_text_definition, is_schema_complete, repair_rows, repair_schema

FORMAT_VERSION = 3


def _prefix_names(names: str) -> frozenset[str]:
    return frozenset(f"cbir_{name}" for name in names.split())


_METADATA_TABLES = _prefix_names(
    "metadata keywords unindexed metadata_fts "
    "metadata_fts_config metadata_fts_content metadata_fts_data metadata_fts_idx"
)
# A database stays usable if one of these was dropped, and the next write recreates it.
_OPTIONAL_TABLES = _METADATA_TABLES | _prefix_names("chunks packed folders outdated removals comparisons")
_TABLES_BY_FORMAT = {1: _prefix_names("meta images clusters centroids thumbnails codebook failures chunks packed")}
_TABLES_BY_FORMAT[2] = _TABLES_BY_FORMAT[1] | _prefix_names("keypoints folders")
_TABLES_BY_FORMAT[3] = _TABLES_BY_FORMAT[2].union(
    _METADATA_TABLES,
    _prefix_names("directories symlinks removals choices trash comparisons"),
    _prefix_names("videos frames quality strips tiles outdated"),
)
# For each format, a pattern of the later columns of `cbir_images` that are read without a migration.
_MISSING_COLUMNS_BY_FORMAT = {1: r"\b(file_status|ctime_ns)\b"}


def read_format_version(database: Database) -> int | None:
    """Return the format version, or None if there are no cbir_ tables.

    Raises `DatabaseError` if the format is newer than `FORMAT_VERSION`, or the tables were not created by sqlcbir.
    """
    is_table_by_name: dict[str, int] = dict(database.fetch_rows(load_query("store", "select_cbir_table_names")))
    if not _TABLES_BY_FORMAT[FORMAT_VERSION] & is_table_by_name.keys():
        return None
    version: Any = read_meta(database, "format") if is_table_by_name.get("cbir_meta") else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise DatabaseError(
            f"This database has format {version}, and this sqlcbir reads formats up to {FORMAT_VERSION}. "
            "Upgrade sqlcbir; the file was not changed."
        )
    # A view or a virtual table with a cbir_ name would run untrusted SQL in our statements.
    if database.fetch_value(load_query("store", "has_full_text_index"), (get_full_text_definition(),)):
        is_table_by_name["cbir_metadata_fts"] = True
    elif "cbir_metadata_fts" in is_table_by_name:
        raise DatabaseError("cbir_metadata_fts is not sqlcbir's index. Drop it, and the next ingest rebuilds it.")
    required_names = _TABLES_BY_FORMAT.get(version, _TABLES_BY_FORMAT[1]) - _OPTIONAL_TABLES
    required_names |= _OPTIONAL_TABLES.union(list_extractor_tables()) & is_table_by_name.keys()
    invalid_names = sorted(name for name in required_names if not is_table_by_name.get(name))
    if invalid_names or version not in _TABLES_BY_FORMAT:
        reason = (
            f"{invalid_names[0]} is missing or not an ordinary table"
            if invalid_names
            else "cbir_meta has no valid format"
        )
        raise DatabaseError(f"This database's cbir_ tables are not sqlcbir's: {reason}. Ingest into a new file.")
    return int(version)


def has_collection(database: Database) -> bool:
    """Return True if `database` has the cbir_ tables."""
    return read_format_version(database) is not None


def fetch_compatible_rows(
    database: Database, sql: str, params: SqlParams = (), format_version: int | None = None
) -> list[Row]:
    """Execute the query `sql`, which is written for the current format, on a database of any format.

    A column that the format lacks reads as NULL, and must be unqualified in `sql`. If `sql` names a table that the
    format lacks, there are no rows, even for an aggregate. Passing `format_version` saves the queries that read it.
    """
    version = format_version or read_format_version(database) or 0
    if any(table in sql for table in _TABLES_BY_FORMAT[FORMAT_VERSION].difference(_TABLES_BY_FORMAT.get(version, ()))):
        return []
    missing_columns = _MISSING_COLUMNS_BY_FORMAT.get(version)
    return database.fetch_rows(re.sub(missing_columns, "NULL", sql) if missing_columns else sql, params)


def require_collection(database: Database) -> int:
    """Return the format version. Raise `DatabaseError` if there are no cbir_ tables."""
    if (version := read_format_version(database)) is None:
        name = database.file.name if database.file else "This database"
        raise DatabaseError(f"{name} has no images from sqlcbir. Add some with `sqlcbir ingest DB DIRECTORY`.")
    return version


def ensure_collection(database: Database) -> None:
    """Create the cbir_ tables, or migrate them to `FORMAT_VERSION` and repair them, in one transaction."""
    if read_format_version(database) == FORMAT_VERSION and is_schema_complete(database):
        return
    if not database.connection.in_transaction and not database.fetch_value("PRAGMA page_count"):
        # Rows are over 1 KB, so the default 4 KB pages would stay a quarter empty.
        database.execute("PRAGMA page_size = 16384")
    with database.transaction():
        version = read_format_version(database)  # Another process may have migrated it meanwhile.
        if version and version < FORMAT_VERSION:
            _run_upgrade_scripts(database, version)
        repaired_names = repair_schema(database)
        write_meta(database, "format", FORMAT_VERSION)
        if version and repaired_names:
            repair_rows(database)
        if version in (1, 2):  # Their releases decoded some formats wrongly, and read fewer dates.
            database.execute(load_query("metadata", "queue_migrated_images"))
    if version == FORMAT_VERSION and repaired_names:
        logging.getLogger("sqlcbir").info(
            "Another program dropped or changed these schema objects, which are now repaired: %s.",
            ", ".join(repaired_names),
        )


def _run_upgrade_scripts(database: Database, version: int) -> None:
    """Run `sql/upgrade_N.sql` for each N from `version`. Raise `DatabaseError` if a user's table has a new name."""
    new_names = _TABLES_BY_FORMAT[FORMAT_VERSION] - _TABLES_BY_FORMAT[version]
    for name in sorted(new_names):
        if database.fetch_rows(load_query("linked_tables", "select_table_or_view"), (name,)):
            raise DatabaseError(
                f"Format {FORMAT_VERSION} needs the name of your table {name}. Rename that table, and run this again; "
                "the file was not changed."
            )
    for old_version in range(version, FORMAT_VERSION):
        for statement in load_statements(f"upgrade_{old_version}"):
            database.execute(statement)


def read_meta(database: Database, key: str) -> Any:
    """Return the value of `key` in `cbir_meta`, or None."""
    return database.fetch_value(load_query("store", "read_meta"), (key,))


def write_meta(database: Database, key: str, value: object) -> None:
    """Insert or replace `key` in `cbir_meta`."""
    database.execute(load_query("store", "write_meta"), (key, value))
