"""The plugin's Datasette hooks."""

# Datasette's hookimpl has no type hints.
# mypy: allow-untyped-decorators

# Datasette inspects the signatures of hooks and routes, whose types are imported only for checking.
from __future__ import annotations

import sqlite3
from collections.abc import Awaitable, Callable, Generator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from datasette import Request, hookimpl
from datasette.utils import await_me_maybe

from datasette_sqlcbir.auth.location_guard import LOCATION_HINT, SYNTAX_HINT, LocationGuard, bypasses_authorizer
from datasette_sqlcbir.auth.visibility import (
    PATH_TABLES,
    is_cbir_table,
    is_denied_by_location_setting,
    is_download_denied,
    list_denied_tables,
    read_visibility,
)
from datasette_sqlcbir.compat import (
    Actor,
    Scope,
    await_in_except_block,
    build_deny_rules,
    hide_table,
    is_patched,
    patch_datasette,
    render_forbidden,
    replace_timeout_message,
    resolve_database_resource,
)
from datasette_sqlcbir.database import (
    build_collection_url,
    extend_busy_timeout,
    is_image_database,
    read_table_sources,
    reconnect_replaced_databases,
)
from datasette_sqlcbir.hooks.render_cell import LOCATION_COLUMNS, ResultRow, render_cell_html, render_masked_cell
from datasette_sqlcbir.hooks.request_state import get_request_state
from datasette_sqlcbir.hooks.sql_functions import (
    explain_query_failure,
    is_schema_trusted,
    record_caller_permissions,
    register_sql_functions,
    warn_about_null_operand,
)
from datasette_sqlcbir.settings import SettingError, read_settings
from datasette_sqlcbir.warmup import warm_up_server
from datasette_sqlcbir.web.middleware import AsgiApp, is_upload_route, requires_owner, wrap_requests
from datasette_sqlcbir.web.routes import get_routes
from sqlcbir.errors import CbirError, DatabaseError
from sqlcbir.results import format_timecode

if TYPE_CHECKING:  # datasette.app imports its plugins, so they cannot import it.
    from datasette.app import Datasette
    from jinja2 import Environment

MenuLinks = list[dict[str, str]]

_DERIVED_TABLES = (
    "cbir_chunks",
    "cbir_packed",
    "cbir_keypoints",
    "cbir_strips",
    "cbir_tiles",
    "cbir_folders",
    "cbir_outdated",
    "cbir_unindexed",
)


@hookimpl
async def startup(datasette: Datasette) -> None:
    """For an image database, patch Datasette and hide the internal tables. Warm up if `warm_up` is set."""
    reconnect_replaced_databases(datasette)
    try:
        settings = read_settings(datasette)
        for name, datasette_db in datasette.databases.items():
            if await is_image_database(datasette_db):
                if not is_patched(datasette):
                    patch_datasette(datasette)
                links = [source.link for source in await read_table_sources(datasette, name)]
                for table in (*_DERIVED_TABLES, *PATH_TABLES, *links):
                    hide_table(datasette, name, table)
        if settings.warm_up:
            await warm_up_server(datasette, settings)
    except CbirError as error:
        raise SettingError(str(error)) from None


@hookimpl(wrapper=True)
def prepare_connection(
    conn: sqlite3.Connection, database: str, datasette: Datasette
) -> Generator[None, list[object], list[object]]:
    """Install the location guard and the SQL functions on `conn`, and apply the `trusted_schema` setting."""
    if database == "_memory" and database not in datasette.databases:  # The empty connection of /-/versions.
        return (yield)
    if is_patched(datasette):
        extend_busy_timeout(conn)
    guard = LocationGuard(conn, datasette, database)
    guard.install()
    hook_results = yield
    guard.chain_plugin_authorizer()
    # If SQLite is too old, the plugin's pages report it, and Datasette's other pages must keep working.
    with suppress(DatabaseError):
        register_sql_functions(conn, database, datasette, guard)
    if not is_schema_trusted(conn, read_settings(datasette)):
        conn.execute("PRAGMA trusted_schema = OFF")
    return hook_results


@hookimpl(wrapper=True)
def actor_from_request(datasette: Datasette, request: Request) -> Generator[None, list[Any], list[Any]]:
    """Return the other plugins' actor unchanged, and record it for the table cells and the SQL functions."""
    hook_results = yield

    async def resolve_actor() -> Any:
        actor = next(filter(None, [await await_me_maybe(hook_result) for hook_result in hook_results]), None)
        get_request_state().actor = effective_actor = actor or request.scope.get("actor")
        await record_caller_permissions(datasette, request, effective_actor)
        return actor

    return [resolve_actor]


@hookimpl(wrapper=True)
def handle_exception(
    datasette: Datasette, request: Request, exception: Exception
) -> Generator[None, list[object], list[object]]:
    """Return the other plugins' responses unchanged, and keep rich, which sqlcbir installs, from failing on a 404."""
    # Datasette reports a statement that the location guard interrupted as a timeout.
    if bypasses_authorizer(request.args.get("sql", "")) and not read_settings(datasette).location:
        replace_timeout_message(exception, SYNTAX_HINT)
    return [partial(await_in_except_block, exception, hook_result) for hook_result in (yield)]


@hookimpl(wrapper=True)
def forbidden(datasette: Datasette, request: Request) -> Generator[None, list[object], list[object]]:
    """Name the `location` setting if it is the cause of the 403. Otherwise keep the other plugins' response."""
    hook_results = yield

    async def build_response() -> object:
        if await is_denied_by_location_setting(datasette, request):
            return await render_forbidden(datasette, request, LOCATION_HINT)
        return await await_me_maybe(hook_results[0])

    return [build_response]


@hookimpl
def prepare_jinja2_environment(env: Environment) -> None:
    env.filters["cbir_timecode"] = format_timecode


@hookimpl
def register_routes() -> list[tuple[str, Any]]:
    return get_routes()


@hookimpl
def asgi_wrapper(datasette: Datasette) -> Callable[[AsgiApp], AsgiApp]:
    return partial(wrap_requests, datasette)


@hookimpl(optionalhook=True)
def skip_csrf(scope: Scope) -> bool:
    """Exempt the POST routes from CSRF tokens, whose cookie would prevent all caching."""
    return is_upload_route(scope) or requires_owner(scope)


@hookimpl
def render_cell(
    row: ResultRow, value: object, column: str, table: str | None, database: str, datasette: Datasette
) -> Awaitable[str | None] | None:
    if value is None and table in (None, "cbir_metadata") and column in LOCATION_COLUMNS:
        return render_masked_cell(datasette, database)
    return render_cell_html(datasette, database, table, row, column, value) if isinstance(value, bytes | str) else None


# On 0.65 the last non-None result wins, so this runs after the operator's rules. 1.0 has no such hook.
@hookimpl(optionalhook=True, trylast=True)
async def permission_allowed(
    datasette: Datasette, actor: Actor, action: str, resource: str | tuple[str, str] | None
) -> bool | None:
    """Deny the downloads and `cbir_` tables that would expose data hidden from `actor` (Datasette 0.65)."""
    if action == "view-database-download":
        names = resolve_database_resource(datasette, resource)
        return False if any([await is_download_denied(datasette, actor, name) for name in names]) else None
    if action == "view-table" and resource and is_cbir_table(resource[1]):
        return False if await list_denied_tables(datasette, actor, resource[0], resource[1]) else None
    return None


@hookimpl(optionalhook=True)
async def permission_resources_sql(datasette: Datasette, actor: Actor, action: str) -> object:
    """Return the deny rules of `permission_allowed` in the form that Datasette 1.0 requires."""
    denied: list[tuple[str, str | None]] = []
    for name in list(datasette.databases):
        if action == "view-table":
            denied += [(name, table) for table in await list_denied_tables(datasette, actor, name)]
        elif action == "view-database-download" and await is_download_denied(datasette, actor, name):
            denied.append((name, None))
    return build_deny_rules(denied) if denied else None


@hookimpl
async def extra_template_vars(
    template: str, database: str | None, columns: list[str] | None, request: Request | None, datasette: Datasette
) -> dict[str, str]:
    """Replace the generic error on a query page with the message of the SQL function that failed.

    Also warn about a ranking by a NULL image.
    """
    if request:
        warn_about_null_operand(datasette, request)
    # A query page without columns is one whose query failed.
    if not (template and template.startswith("query") and database and request and not columns):
        return {}
    message = await explain_query_failure(datasette, database, request)
    return {"error": message} if message else {}


@hookimpl
async def menu_links(datasette: Datasette, actor: Actor) -> MenuLinks:
    return [
        link
        for name in list(datasette.databases)
        for link in await _build_collection_links(datasette, actor, name, f"Images in {name}")
    ]


@hookimpl
async def database_actions(datasette: Datasette, actor: Actor, database: str) -> MenuLinks:
    return await _build_collection_links(datasette, actor, database)


@hookimpl
async def table_actions(datasette: Datasette, actor: Actor, database: str, table: str) -> MenuLinks:
    if any(source.table == table for source in await read_table_sources(datasette, database)):
        return await _build_collection_links(datasette, actor, database, "Browse and search its pictures", table=table)
    return await _build_collection_links(datasette, actor, database) if table.startswith("cbir_") else []


async def _build_collection_links(
    datasette: Datasette, actor: Actor, database: str, label: str = "Browse and search the images", **url_args: str
) -> MenuLinks:
    """Return a list with a link to the gallery, or an empty list if `actor` may view no images in `database`."""
    datasette_db = datasette.get_database(database)
    if await is_image_database(datasette_db) and await read_visibility(datasette, actor, database):
        return [{"href": build_collection_url(datasette, datasette_db, **url_args), "label": label}]
    return []
