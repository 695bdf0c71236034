"""Recreates the objects of `sql/schema.sql` and of the extractors that are missing from a database.

Tools such as `sqlite-utils transform` rebuild a table without its triggers, indexes and constraints.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from sqlcbir.extractors.registry import EXTRACTORS, list_extractor_tables
from sqlcbir.store.database import Database
from sqlcbir.store.queries import load_query, load_statements


class _SchemaObject(NamedTuple):
    object_type: str  # "TABLE", "INDEX" or "TRIGGER"
    name: str
    sql: str


def is_schema_complete(database: Database) -> bool:
    """Return True if no table, index or trigger of the schema is missing, and no trigger is altered."""
    return not any(_find_missing_objects(database))


@cache
def get_full_text_definition() -> str:
    """Return the statement that creates `cbir_metadata_fts`, the only virtual table of the schema."""
    return next(sql for sql in load_statements("schema") if sql.startswith("CREATE VIRTUAL TABLE"))


def repair_schema(database: Database) -> list[str]:
    """Create the missing schema objects, and return their names. Call it within a transaction."""
    created_names = []
    # Tables come first, because the check for the unique index on `path` needs `cbir_images` to exist.
    for is_table_pass in True, False:
        for object_type, name, sql in [
            definition
            for definition in _find_missing_objects(database)
            if (definition.object_type == "TABLE") == is_table_pass
        ]:
            database.execute(f"DROP {object_type} IF EXISTS {name}")
            database.execute(sql)
            created_names.append(name)
    return created_names


def repair_rows(database: Database) -> None:
    """Apply the changes that the triggers would have made while they were missing."""
    orphan_deletes = [load_query("extractors", "delete_orphans").format(table=name) for name in list_extractor_tables()]
    for statement in *load_statements("repair"), *orphan_deletes:
        database.execute(statement)


def _find_missing_objects(database: Database) -> Iterator[_SchemaObject]:
    """Yield the missing objects. A table may have extra columns; only a trigger must match its text exactly."""
    rows = database.fetch_rows(load_query("store", "select_cbir_schema_objects"))
    existing_sql = {
        (object_type.upper(), name): sql
        for object_type, name, sql, is_on_expected_table in rows
        if is_on_expected_table
    }
    extractor_statements = [
        load_query("extractors", query_name).format(
            table=table, columns=columns, constraint="PRIMARY KEY" if table == extractor.main_table else "NOT NULL"
        )
        for extractor in EXTRACTORS.values()
        for table, columns in extractor.tables.items()
        for query_name in ("create_table", "create_index", "create_trigger")
    ]
    for sql in *load_statements("schema"), *extractor_statements:
        _, object_type, name, _ = sql.replace("CREATE VIRTUAL", "CREATE", 1).split(maxsplit=3)
        if (object_type, name) not in existing_sql or (
            object_type == "TRIGGER" and existing_sql[object_type, name] != sql
        ):
            yield _SchemaObject(object_type, name, sql)
    if not database.fetch_value(load_query("store", "has_unique_path_index")):
        yield _SchemaObject("INDEX", "cbir_images_by_path", load_query("store", "create_unique_path_index"))
