"""Compares the recorded sources with the schema. A permission on a table's name protects nothing once they differ."""

from collections.abc import Mapping
from sqlite3 import SQLITE_ERROR
from typing import NamedTuple

from datasette_sqlcbir.compat import sqlite3
from sqlcbir.store.database import get_result_code
from sqlcbir.store.linked_tables.source import TableSource, parse_sources, quote_identifier
from sqlcbir.store.queries import load_query


class SourceAudit(NamedTuple):
    """The result of `audit_sources`."""

    table_names: dict[TableSource, str]
    """Each verified source, with its table's name as the schema and the permission rules spell it."""
    unverified_links: list[str]
    """The link tables whose source is unrecorded or unparsable, or has been renamed or dropped."""
    has_missing_link: bool
    """Whether a source has lost its link table, so that its images cannot be identified."""


def audit_sources(connection: sqlite3.Connection) -> SourceAudit:
    """Verify each recorded source against the schema.

    This uses the driver directly, because permissions are also checked on SQLite versions that `Database` rejects.
    """
    schema = connection.execute(load_query("linked_tables", "select_schema_objects")).fetchall()
    tables = {_fold_case(name): name for kind, name, _ in schema if kind != "trigger"}
    trigger_tables = {_fold_case(name): _fold_case(table) for kind, name, table in schema if kind == "trigger"}
    has_meta = "cbir_meta" in tables
    table_names: dict[TableSource, str] = {}
    expected_links = set()
    for key, value in (
        connection.execute(load_query("linked_tables", "select_source_entries")).fetchall() if has_meta else ()
    ):
        sources = parse_sources([(value,)])
        expected_links.add(sources[0].link if sources else str(key).removeprefix("table:"))
        for source in sources:
            if _is_intact(connection, source, tables, trigger_tables):
                table_names[source] = tables[_fold_case(source.table)]
    candidates = expected_links | {
        name for (name,) in connection.execute(load_query("linked_tables", "select_link_table_names"))
    }
    links = {name for name in candidates if _is_valid(connection, format_link_query("probe_link", name))}
    unverified_links = sorted(links - {source.link for source in table_names})
    return SourceAudit(table_names, unverified_links, has_missing_link=bool(expected_links - links))


def format_link_query(query_name: str, link: str) -> str:
    """Return a statement of `linked_tables.sql` that needs only the name of a link table."""
    return load_query("linked_tables", query_name).format(link=quote_identifier(link))


def _fold_case(identifier: str) -> str:
    """Lowercase the ASCII letters of `identifier`, the only ones whose case SQLite ignores."""
    return identifier.encode(errors="surrogatepass").lower().decode(errors="surrogatepass")


def _is_intact(
    connection: sqlite3.Connection, source: TableSource, tables: Mapping[str, str], trigger_tables: Mapping[str, str]
) -> bool:
    """Return False if the source's table was dropped, or if another table has taken its name."""
    table = _fold_case(source.table)
    if table not in tables or not all(
        _is_valid(connection, source.format_query(name)) for name in ("probe_table", "probe_link")
    ):
        return False
    # A trigger follows its table through a rename. A view has none, nor has a table that was dropped and created again.
    if trigger_table := trigger_tables.get(_fold_case(f"{source.link}_inserted")):
        return trigger_table == table
    return not connection.execute(source.format_query("has_lost_all_records")).fetchone()[0]


def _is_valid(connection: sqlite3.Connection, sql: str) -> bool:
    """Return False if `sql` names a table or column that does not exist. Other errors are raised."""
    try:
        connection.execute(sql).fetchall()
    except sqlite3.OperationalError as error:
        if get_result_code(error) not in (None, SQLITE_ERROR):
            raise
        return False
    return True
