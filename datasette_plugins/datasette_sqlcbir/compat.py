"""The only module that tells Datasette 0.65 from 1.0, or uses its undocumented APIs. Each use has a test."""

import gc
import json
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from enum import Enum, auto
from importlib import import_module
from typing import TYPE_CHECKING, Any

from datasette import Forbidden, Request, Response
from datasette.url_builder import Urls
from datasette.utils import (
    InvalidSql,
    PrefixedUrlString,
    add_cors_headers,
    await_me_maybe,
    sqlite_timelimit,
    validate_sql_select,
)
from datasette.utils.sqlite import sqlite3

from sqlcbir.store.queries import load_query

if TYPE_CHECKING:
    from datasette.app import Datasette
    from datasette.database import Database as DatasetteDatabase

__all__ = ["InvalidSql", "sqlite3", "sqlite_timelimit", "validate_sql_select"]

type Actor = dict[str, Any] | None
type Authorizer = Callable[[int, str | None, str | None, str | None, str | None], int]
type Scope = dict[str, Any]

_is_preparing_owner_connection = ContextVar("is_preparing_owner_connection", default=False)


class ConnectionRole(Enum):
    """What a connection is for: Datasette's reads, Datasette's writes, or the result of `open_write_connection`."""

    READ = auto()
    WRITE = auto()
    OWNER = auto()


async def is_allowed(datasette: Datasette, actor: Actor, action: str, *resource_names: str) -> bool:
    """Return True if `actor` may perform `action`. Datasette itself checks nothing for a plugin's routes.

    `resource_names` is empty for view-instance, a database for execute-sql, and a database and a table for view-table.
    """
    if hasattr(datasette, "allowed"):
        from datasette.resources import DatabaseResource, TableResource

        resource_class = TableResource if action == "view-table" else DatabaseResource
        resource = resource_class(*resource_names) if resource_names else None
        return bool(await datasette.allowed(action=action, resource=resource, actor=actor))
    # On 0.65, the first permission in the list that has a rule decides, and the default is to allow.
    permissions = [*(("view-database", database) for database in resource_names[:1]), "view-instance"]
    try:
        await datasette.ensure_permissions(
            actor, [(action, resource_names), *permissions] if action == "view-table" else permissions
        )
        if action == "execute-sql":
            await datasette.ensure_permissions(actor, [(action, *resource_names)])
    except Forbidden:
        return False
    return True


def resolve_database_resource(datasette: Datasette, resource: object) -> list[str]:
    """Return the names of the databases that `resource` may mean: a route on early releases of 0.65, then a name."""
    return [name for name, datasette_db in datasette.databases.items() if resource in (name, datasette_db.route)]


def build_deny_rules(resources: Sequence[tuple[str, str | None]]) -> object:
    """Return the result of 1.0's `permission_resources_sql` hook that denies each (database, table) in `resources`."""
    from datasette.permissions import PermissionSQL

    return PermissionSQL(load_query("datasette", "select_denied_tables"), {"sqlcbir_denied": json.dumps(resources)})


def exempt_from_csrf(scope: Scope) -> Scope:
    """Return `scope` with the header that passes the CSRF check of 1.0, which has no `skip_csrf` hook."""
    headers = [header for header in scope["headers"] if header[0] != b"sec-fetch-site"]
    return scope | {"headers": [*headers, (b"sec-fetch-site", b"none")]}


def get_cors_headers(datasette: Datasette, request: Request) -> dict[str, str]:
    """Return the CORS headers for `request`. They are empty unless CORS is enabled, as with `--cors`."""
    headers: dict[str, str] = {}
    if hasattr(datasette, "add_cors_headers"):
        datasette.add_cors_headers(request, headers)
    elif datasette.cors:
        add_cors_headers(headers)
    return headers


class _ContextPropagatingExecutor(ThreadPoolExecutor):
    def submit[Result](self, function: Callable[..., Result], /, *args: object, **kwargs: object) -> Future[Result]:
        return super().submit(lambda context: context.run(function, *args, **kwargs), copy_context())


class _PrefixAwareUrls(Urls):  # type: ignore[misc]
    """Adds `base_url` only once. 0.65 builds its export, sort and facet links from a path that already has it."""

    def path(self, path: str, format: str | None = None) -> Any:
        has_prefix = path.startswith(self.ds.setting("base_url"))
        return super().path(PrefixedUrlString(path) if has_prefix else path, format)


@contextmanager
def _start_timelimit_when_unlocked(connection: sqlite3.Connection, milliseconds: int) -> Iterator[None]:
    """Like `sqlite_timelimit`, but first wait for a writer's lock. That wait would otherwise time out any query."""
    connection.execute(load_query("store", "hold_snapshot")).close()
    with sqlite_timelimit(connection, milliseconds):
        yield


def is_patched(datasette: Datasette) -> bool:
    """Return True if `patch_datasette` has replaced the SQL thread pool of `datasette`."""
    return isinstance(datasette.executor, _ContextPropagatingExecutor)


def patch_datasette(datasette: Datasette) -> None:
    """Patch the tracebacks, the time limit and the links, and replace the SQL thread pool and its connections.

    Call it only if `datasette` serves an image database. With rich, a dependency of sqlcbir, Datasette logs local
    variables. Unlike the pool of 0.65, the new one propagates the context variables that hold the actor's permissions.
    """
    import_module("datasette.handle_exception").rich = None  # type: ignore[attr-defined]
    import_module("datasette.database").sqlite_timelimit = _start_timelimit_when_unlocked  # type: ignore[attr-defined]
    if not hasattr(datasette, "allowed"):
        import_module("datasette.app").Urls = _PrefixAwareUrls  # type: ignore[attr-defined]
    if old_executor := datasette.executor:
        datasette.executor = _ContextPropagatingExecutor(datasette.setting("num_sql_threads"))
        old_executor.shutdown(wait=False)


async def await_in_except_block(exception: Exception, hook_result: object) -> object:
    """Await `hook_result`, from a `handle_exception` hook, while `exception` is being handled.

    Datasette calls that hook outside an except block for an unknown URL. rich then fails, and the 404 becomes a 500.
    """
    try:
        raise exception
    except Exception:
        return await await_me_maybe(hook_result)


async def render_forbidden(datasette: Datasette, request: Request, message: str) -> Response:
    """Return Datasette's default 403 response with `message`, in the format that `request` asks for."""
    response: Response = await await_me_maybe(
        import_module("datasette.forbidden").forbidden(datasette, request, message)
    )
    return response


def replace_timeout_message(exception: Exception, message: str) -> None:
    """Set the `message` of `exception`, from a `handle_exception` hook, if it reports an interrupted query."""
    if getattr(exception, "title", None) == "SQL Interrupted":
        vars(exception).update(message=message, message_is_html=False, plain_message=message)


def open_write_connection(datasette: Datasette, datasette_db: DatasetteDatabase) -> Any:
    """Return a new connection of Datasette's, in autocommit mode and prepared by its plugins. The caller closes it.

    The shared write connection would be blocked by a long job, and would stay on a file that was since replaced.
    """
    connection = datasette_db.connect(write=True)
    connection.isolation_level = None
    with _is_preparing_owner_connection.set(True):
        datasette._prepare_connection(connection, datasette_db.name)
    return connection


def get_connection_role(datasette_db: DatasetteDatabase, connection: sqlite3.Connection) -> ConnectionRole:
    """Return the role of `connection`. Call it from the `prepare_connection` hook, which is not told the role."""
    if _is_preparing_owner_connection.get():
        return ConnectionRole.OWNER
    is_write = threading.current_thread() is datasette_db._write_thread or connection is datasette_db._write_connection
    return ConnectionRole.WRITE if is_write else ConnectionRole.READ


def pop_authorizer(connection: sqlite3.Connection) -> Authorizer | None:
    """Remove and return the authorizer of `connection`. It has no getter, but `sqlite3` reports it to the collector."""
    referents = gc.get_referents(connection)
    connection.set_authorizer(None)
    for referent in gc.get_referents(connection):
        referents.remove(referent)
    return referents[0] if referents else None


def hide_table(datasette: Datasette, database: str, table: str) -> None:
    """Hide `table` in the configuration, unless the operator set `hidden`. No hook does this in both versions."""
    configuration: Any = datasette.config if hasattr(datasette, "config") else datasette._metadata_local
    tables = configuration.setdefault("databases", {}).setdefault(database, {}).setdefault("tables", {})
    tables.setdefault(table, {}).setdefault("hidden", True)
