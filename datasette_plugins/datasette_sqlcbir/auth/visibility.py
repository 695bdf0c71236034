"""Determines which images an actor may view. A record's image inherits the permissions of its table."""

import asyncio
from collections.abc import Coroutine, Iterable
from contextvars import Context, ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from datasette import Request
from datasette.utils import tilde_decode

from datasette_sqlcbir.auth.location_guard import has_private_rows, is_guarded
from datasette_sqlcbir.auth.source_audit import SourceAudit, audit_sources, format_link_query
from datasette_sqlcbir.compat import Actor, is_allowed
from datasette_sqlcbir.database import is_image_database
from sqlcbir.errors import OptionError
from sqlcbir.search.query.parsers import parse_ids, parse_where
from sqlcbir.store.database import Database
from sqlcbir.store.images import select_ids_where
from sqlcbir.store.linked_tables.records import TableRecord, read_records
from sqlcbir.store.linked_tables.source import TableSource, select_table_sources
from sqlcbir.store.queries import load_query

if TYPE_CHECKING:
    from datasette.app import Datasette

# Every page shows paths, thumbnails and colours together, so an actor needs access to all three tables.
REQUIRED_TABLES = ("cbir_images", "cbir_thumbnails", "cbir_clusters")
# These hold paths, image ids and hashes, so they inherit the rules on `cbir_images` and `cbir_failures`.
PATH_TABLES = ("cbir_directories", "cbir_removals", "cbir_symlinks", "cbir_choices", "cbir_trash", "cbir_comparisons")
_METADATA_TABLES = ("cbir_metadata", "cbir_keywords")
# The tables whose rules a table inherits, by the prefix of its name. A strip shows the same picture as a thumbnail.
_PARENT_TABLES = dict.fromkeys(PATH_TABLES, ("cbir_images", "cbir_failures")) | {
    "cbir_strips": ("cbir_images", "cbir_thumbnails"),
    "cbir_videos": ("cbir_images",),
    "cbir_frames": ("cbir_images",),
    **dict.fromkeys(_METADATA_TABLES, ("cbir_images", "cbir_thumbnails")),
    "cbir_metadata_fts": _METADATA_TABLES,
}
# While this is true, `list_denied_tables` denies nothing, so only the site operator's rules apply.
_is_checking_operator_rules = ContextVar("is_checking_operator_rules", default=False)


@dataclass(frozen=True)
class Visibility:
    """The linked table sources that an actor may view, and the images that are hidden from it."""

    visible_sources: tuple[TableSource, ...] = ()
    hidden_conditions: tuple[str, ...] = ()
    """SQL conditions on `cbir_images`. An image that meets any of them is hidden."""

    @property
    def visible_conditions(self) -> list[str]:
        """The SQL conditions on `cbir_images` that exclude the hidden images."""
        return [f"NOT {condition}" for condition in self.hidden_conditions]

    def partition_ids(self, database: Database, ids: Iterable[int]) -> tuple[dict[int, TableRecord], set[int]]:
        """Return the visible records of `ids`, by id, and the set of ids that are hidden or stale."""
        records = read_records(database, ids := list(ids), self.visible_sources)
        if not (self.hidden_conditions and ids):
            return records.by_id, records.stale_ids
        hidden_ids = select_ids_where(database, " OR ".join(self.hidden_conditions), (), np.array(ids, np.int64))
        return records.by_id, records.stale_ids | set(hidden_ids.tolist())

    def require_visible(self, database: Database, ids: Iterable[int]) -> None:
        """Raise OptionError if one of `ids` is hidden, with the same message as for an id that does not exist."""
        if excluded_ids := self.partition_ids(database, ids)[1]:
            raise OptionError(f"There is no image with the id {min(excluded_ids)}. The ids are in cbir_images.")

    def apply_access_filter(self, database: Database, options: dict[str, Any]) -> dict[str, Any]:
        """Return the `options` of a search or lookup from SQL, restricted to the visible images."""
        if not self.hidden_conditions:
            return options
        self.require_visible(database, [*parse_ids(options.get("id")), *parse_ids(options.get("unlike_id"))])
        if "table" in options:
            select_table_sources(
                self.visible_sources, options["table"]
            )  # Raises the same error for hidden and unknown tables.
            return options
        if options.keys() & {"key", "unlike_key"}:
            raise OptionError("Some tables here are private, so give the option table beside a key.")
        where = parse_where(options.get("where")) or "1"
        return options | {"where": " AND ".join([f"({where}\n)", *self.visible_conditions])}


async def read_visibility(datasette: Datasette, actor: Actor, database_name: str) -> Visibility | None:
    """Return the visibility of `database_name` for `actor`, or None if it may not view the required tables."""

    async def check_permissions() -> Visibility | None:
        if not await _may_view_tables(datasette, actor, database_name, REQUIRED_TABLES):
            return None
        return await _compute_visibility(datasette, actor, database_name)

    return await _run_with_operator_rules(check_permissions())


async def read_source_visibility(datasette: Datasette, actor: Actor, database_name: str) -> Visibility:
    """Return the visibility without checking `REQUIRED_TABLES`, since a canned query needs no permission on them."""
    if database_name not in datasette.databases:
        return Visibility()
    return await _run_with_operator_rules(_compute_visibility(datasette, actor, database_name))


async def may_view_metadata(datasette: Datasette, actor: Actor, database_name: str) -> bool:
    """Return True if the operator's rules let `actor` view the metadata and the keywords."""
    return await _run_with_operator_rules(_may_view_tables(datasette, actor, database_name, _METADATA_TABLES))


async def list_denied_tables(
    datasette: Datasette, actor: Actor, database_name: str, table: str | None = None
) -> list[str]:
    """Return the `cbir_` tables that Datasette's own pages must not show `actor`, whatever their own rules allow.

    If `table` is given, only that table is checked, in any letter case.
    """

    async def check_permissions() -> list[str]:
        tables = [name for name in await _list_tables(datasette, database_name) if is_cbir_table(name)]
        if table is not None:
            tables = [name for name in tables if name.lower() == table.lower()]
        if not tables or (await _compute_visibility(datasette, actor, database_name)).hidden_conditions:
            return tables  # They include the rows of hidden images.
        is_location_private = is_guarded(datasette, datasette.databases[database_name])
        denied_tables = [name for name in tables if is_location_private and has_private_rows(name)]
        for prefix, parent_tables in _PARENT_TABLES.items():
            names = [name for name in tables if name.startswith(prefix)]
            if names and not await _may_view_tables(datasette, actor, database_name, parent_tables):
                denied_tables += names
        return list(dict.fromkeys(denied_tables))

    return [] if _is_checking_operator_rules.get() else await _run_with_operator_rules(check_permissions())


async def is_download_denied(datasette: Datasette, actor: Actor, database_name: str) -> bool:
    """Return True if `database_name` has sqlcbir tables and any data hidden from `actor`.

    Datasette serves the entire file without checking table permissions.
    """
    tables = await _list_tables(datasette, database_name)
    if not any(map(is_cbir_table, tables)):
        return False
    if is_guarded(datasette, datasette.databases[database_name]):
        return True
    if (await read_source_visibility(datasette, actor, database_name)).hidden_conditions:
        return True
    return not await _run_with_operator_rules(_may_view_tables(datasette, actor, database_name, tables))


async def is_denied_by_location_setting(datasette: Datasette, request: Request) -> bool:
    """Return True if the operator's rules allow the table or download in `request`, but the location guard does not."""
    route, table = (tilde_decode(request.url_vars.get(name) or "") for name in ("database", "table"))
    datasette_db = next((candidate for candidate in datasette.databases.values() if candidate.route == route), None)
    if datasette_db is None or not is_guarded(datasette, datasette_db):
        return False
    if table:
        return has_private_rows(table) and await may_view_table(datasette, request.actor, datasette_db.name, table)
    is_download = request.path.endswith(".db") and not datasette_db.is_mutable
    return (
        is_download
        and await read_visibility(datasette, request.actor, datasette_db.name) is not None
        and await is_image_database(datasette_db)
    )


async def may_view_table(datasette: Datasette, actor: Actor, database_name: str, table: str) -> bool:
    """Return True if the operator's rules let `actor` view `table`, whether or not the plugin closes its pages."""
    return await _run_with_operator_rules(_may_view_tables(datasette, actor, database_name, [table]))


def is_cbir_table(table: str) -> bool:
    """Return True if `table` has sqlcbir's name prefix, in any letter case."""
    return table.lower().startswith("cbir_")


async def _may_view_tables(datasette: Datasette, actor: Actor, database_name: str, tables: Iterable[str]) -> bool:
    """Return True if `actor` may view every table in `tables`."""
    for table in tables:
        if not await is_allowed(datasette, actor, "view-table", database_name, table):
            return False
    return True


async def _list_tables(datasette: Datasette, database_name: str) -> list[str]:
    """Return the names of the tables and views, except SQLite's own, which Datasette may deny to everyone."""
    if (datasette_db := datasette.databases.get(database_name)) is None:
        return []
    rows = (await datasette_db.execute(load_query("linked_tables", "select_schema_objects"))).rows
    return [name for kind, name, _ in rows if kind != "trigger" and not name.startswith("sqlite_")]


async def _compute_visibility(datasette: Datasette, actor: Actor, database_name: str) -> Visibility:
    """Compute the visibility. An image is visible only if its source is verified and its table is allowed."""
    audit: SourceAudit = await datasette.get_database(database_name).execute_fn(audit_sources)
    visible_sources = [
        source
        for source, table in audit.table_names.items()
        if await is_allowed(datasette, actor, "view-table", database_name, table)
    ]
    hidden_links = [
        *audit.unverified_links,
        *(source.link for source in audit.table_names if source not in visible_sources),
    ]
    hidden_conditions = [format_link_query("is_linked", link) for link in hidden_links]
    if audit.has_missing_link:
        is_claimed = " OR ".join(source.format_query("is_linked") for source in visible_sources) or "0"
        hidden_conditions.append(load_query("linked_tables", "is_unclaimed").format(is_claimed=is_claimed))
    return Visibility(tuple(visible_sources), tuple(hidden_conditions))


async def _run_with_operator_rules[Result](permission_check: Coroutine[Any, Any, Result]) -> Result:
    """Await `permission_check` with the plugin's permission hooks disabled.

    It runs in a new context, because Datasette 1.0 would cache its results for the rest of the request.
    """
    context = Context()
    context.run(_is_checking_operator_rules.set, True)
    return await asyncio.create_task(permission_check, context=context)
