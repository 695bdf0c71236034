"""Registers the SQL functions on Datasette's connections, and enforces its time limit and permissions in them."""

import json
import re
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from sqlite3 import SQLITE_AUTH
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from datasette import Request
from datasette.utils import tilde_decode

from datasette_sqlcbir.auth.location_guard import LOCATION_HINT, LocationGuard
from datasette_sqlcbir.auth.visibility import Visibility, read_source_visibility
from datasette_sqlcbir.compat import (
    Actor,
    InvalidSql,
    is_allowed,
    is_patched,
    patch_datasette,
    sqlite3,
    sqlite_timelimit,
    validate_sql_select,
)
from datasette_sqlcbir.hooks.request_state import get_request_state
from datasette_sqlcbir.search.filters import is_builtin_condition, validate_custom_condition
from datasette_sqlcbir.search.parsed_search import MAX_EXAMPLES, MAX_OFFSET
from datasette_sqlcbir.settings import PluginSettings, read_settings
from datasette_sqlcbir.web.request_context import was_interrupted
from datasette_sqlcbir.web.uploads import SMALLEST_CROP, check_image_size
from sqlcbir.descriptors.serialization.blob import is_features
from sqlcbir.errors import CbirError, OptionError
from sqlcbir.functions.registry import make_sql_functions
from sqlcbir.functions.signatures import SIGNATURES, SqlValue
from sqlcbir.models.registry import MODEL_CHANNELS
from sqlcbir.search.metadata_filter import select_ids_by_metadata
from sqlcbir.search.query.parsers import GeoCircle, parse_match, parse_near
from sqlcbir.search.result_cache import ResultCache
from sqlcbir.store.database import Database, get_result_code
from sqlcbir.store.queries import load_query
from sqlcbir.validation import parse_integer

if TYPE_CHECKING:
    from datasette.app import Datasette

type SqlFunction = Callable[..., SqlValue]


class _CallerPermissions(NamedTuple):
    """The actor's permissions in one database. A canned query may pass user-supplied options to the functions."""

    may_run_sql: bool = False
    visibility: Visibility = Visibility()


_caller_permissions: ContextVar[Mapping[str, _CallerPermissions]] = ContextVar(
    "caller_permissions", default=MappingProxyType({})
)
_last_failure = threading.local()
_MAX_K = 10_000
_FTS_FUNCTIONS = {"bm25", "fts5", "highlight", "match", "matchinfo", "offsets", "optimize", "snippet"}
_ERROR_HINTS = {
    "no such function: cbir_file": (
        "Datasette lets no query read a file. For a stored image, write "
        "(SELECT features FROM cbir_images WHERE id = 12) in its place. "
        "For a file, choose Search by photo and then View this search as SQL, or run `sqlcbir sql`."
    ),
    "no such table: cbir_search": "In Datasette, write json_each(cbir_search_json(…)) in its place.",
    "no such table: cbir_lookup": "In Datasette, write json_each(cbir_lookup_json(…)) in its place.",
}


def reset_caller_permissions() -> AbstractContextManager[object]:
    """Return a context manager within which no caller permissions are recorded yet."""
    return _caller_permissions.set({})


async def record_caller_permissions(datasette: Datasette, request: Request, actor: Actor) -> None:
    """Record the permissions of `actor` for each database that the path of `request` names."""
    path_segments = [tilde_decode(segment.partition(".")[0]) for segment in request.path.split("/")]
    databases = {
        name: datasette_db for name, datasette_db in datasette.databases.items() if datasette_db.route in path_segments
    }
    # A database may be added, or get its first images, after startup. Without the patch, the record would be lost.
    if not is_patched(datasette) and any(
        [await datasette_db.table_exists("cbir_meta") for datasette_db in databases.values()]
    ):
        patch_datasette(datasette)
    # Permission checks are slow, and a page's many thumbnail requests run no user-supplied SQL.
    if "/-/cbir/" not in request.path or request.args.get("where") or request.args.get("group_by"):
        _caller_permissions.set({name: await _read_caller_permissions(datasette, actor, name) for name in databases})


async def _read_caller_permissions(datasette: Datasette, actor: Actor, database: str) -> _CallerPermissions:
    if await is_allowed(datasette, actor, "execute-sql", database):
        return _CallerPermissions(may_run_sql=True)  # Custom SQL can read every table anyway.
    return _CallerPermissions(visibility=await read_source_visibility(datasette, actor, database))


def is_schema_trusted(connection: sqlite3.Connection, settings: PluginSettings) -> bool:
    """Return the value of `PRAGMA trusted_schema` for `connection`.

    `sqlite3` cannot flag functions as innocuous, so a schema that calls sqlcbir's must be trusted entirely.
    """
    if isinstance(settings.trusted_schema, bool):
        return settings.trusted_schema
    (schema,) = connection.execute(load_query("datasette", "select_schema_text")).fetchone()
    tokens = set(re.findall(r"\w+", (schema or "").lower()))
    called_functions = tokens & {
        name.lower() for (name,) in connection.execute(load_query("datasette", "select_unsafe_extension_functions"))
    }
    # Full-text search also registers functions, whose names are common words.
    return bool(called_functions & SIGNATURES.keys()) and called_functions <= SIGNATURES.keys() | _FTS_FUNCTIONS


def register_sql_functions(
    connection: sqlite3.Connection, database: str, datasette: Datasette, guard: LocationGuard
) -> None:
    """Register sqlcbir's SQL functions on `connection`, a connection to the Datasette database named `database`."""
    settings = read_settings(datasette)
    guarded_database = Database(connection, in_statement=True)
    state = guarded_database.connection_state
    state.include_private, state.unlock_index = settings.location, guard.suspend
    _register_metadata_filters(guarded_database)

    def apply_access_filter(image_database: Database, options: dict[str, Any]) -> dict[str, Any]:
        if "near" in options and not settings.location:
            raise OptionError(LOCATION_HINT)
        caller = _caller_permissions.get().get(database, _CallerPermissions())
        _check_options(options, may_filter=caller.may_run_sql)
        return caller.visibility.apply_access_filter(image_database, options)

    for name, implementation in make_sql_functions(
        connection, settings.models, settings.originals, access_filter=apply_access_filter
    ).items():
        signature = SIGNATURES[name]
        is_slow = signature.decodes_image or not signature.deterministic
        limited_call = _wrap_enforcing_limits(name, implementation, connection)
        call = limited_call if is_slow else implementation
        call = _wrap_limiting_new_text(call, limited_call) if name == "cbir_text_sim" else call
        call = _wrap_recording_errors(name, call)
        for arity in signature.arities:
            connection.create_function(name, arity, call, deterministic=signature.deterministic)


def _register_metadata_filters(database: Database) -> None:
    """Register the functions through which the pages' `match` and `near` filters are SQL conditions like the others."""

    def select_ids(words: str | None, circle: GeoCircle | None) -> str:
        with database.snapshot():
            ids = select_ids_by_metadata(database, ResultCache(database), words, circle)
        return json.dumps([] if ids is None else ids.tolist())

    functions: dict[str, SqlFunction] = {
        "cbir_match_json": lambda words: select_ids(parse_match(words), None),
        "cbir_near_json": lambda circle: select_ids(None, parse_near(circle)),
    }
    connection: Any = database.connection
    for name, function in functions.items():
        connection.create_function(name, 1, _wrap_recording_errors(name, function))


async def explain_query_failure(datasette: Datasette, database: str, request: Request) -> str | None:
    """Return the error message of the SQL function that made the query in `request` fail, or None.

    `sqlite3` discards the message, and no hook maps a thread to a request, so the query is run a second time.
    """
    sql = request.args.get("sql", "")
    if "cbir_" not in sql.lower() or not await is_allowed(datasette, request.actor, "execute-sql", database):
        return None

    def rerun_query(connection: sqlite3.Connection) -> str | None:
        _last_failure.message = None
        try:
            validate_sql_select(sql)
            with sqlite_timelimit(connection, datasette.setting("sql_time_limit_ms")):
                connection.execute(sql, _UrlQueryParams(request)).fetchmany(datasette.setting("max_returned_rows") + 2)
        except (sqlite3.Error, InvalidSql) as error:
            hint = LOCATION_HINT if get_result_code(error) == SQLITE_AUTH else _ERROR_HINTS.get(str(error).lower())
            return f"{error}. {hint}" if hint else _last_failure.message
        return None

    message: str | None = await datasette.get_database(database).execute_fn(rerun_query)
    return message


def warn_about_null_operand(datasette: Datasette, request: Request) -> None:
    """Add a message to the page if a scoring function got NULL, since ORDER BY then silently keeps the stored order."""
    if name := get_request_state().function_with_null_operand:
        message = (
            f"The query image or another operand of {name} is NULL, so its result is NULL, and those rows are not "
            "ranked. A subquery gives NULL if it finds no row, so check its id or path."
        )
        datasette.add_message(request, message, datasette.WARNING)


class _UrlQueryParams(dict[str, str]):
    """Named SQL parameters as Datasette binds them: from the URL, with "" as the default."""

    def __init__(self, request: Request) -> None:
        super().__init__({name: request.args[name] for name in request.args})

    def __missing__(self, name: str) -> str:
        return ""


def _wrap_recording_errors(name: str, call: SqlFunction) -> SqlFunction:
    """Wrap `call`, the SQL function `name`, to record the message of a CbirError, and a score's NULL operand."""
    is_scoring_function = name.endswith(("_sim", "_distance"))

    def call_and_record_error(*args: SqlValue) -> SqlValue:
        try:
            result = call(*args)
        except CbirError as error:
            _last_failure.message = str(error)
            raise
        if result is None and is_scoring_function and None in args[:2]:
            get_request_state().function_with_null_operand = name
        return result

    return call_and_record_error


def _wrap_limiting_new_text(call: SqlFunction, limited_call: SqlFunction) -> SqlFunction:
    """Use `limited_call` only when the text differs from the last one, since only new text may need encoding."""
    last_text: SqlValue = None

    def dispatch_call(features: SqlValue, text: SqlValue) -> SqlValue:
        nonlocal last_text
        is_new, last_text = text != last_text, text
        return limited_call(features, text) if is_new else call(features, text)

    return dispatch_call


def _wrap_enforcing_limits(name: str, call: SqlFunction, connection: sqlite3.Connection) -> SqlFunction:
    """Wrap `call`, the SQL function `name`, to enforce the time limit and the limits on image size and `k`.

    Datasette checks the time only every 1,000 VM instructions, and a function call is one instruction, however slow.
    """

    def limited_call(*args: SqlValue) -> SqlValue:
        try:
            connection.execute(load_query("datasette", "trigger_progress_handler")).fetchall()
            if SIGNATURES[name].decodes_image and isinstance(args[0], bytes) and not is_features(args[0]):
                is_uncropped = name == "cbir_features" and set(args[1:]) <= MODEL_CHANNELS.keys()
                check_image_size(args[0], None if is_uncropped else SMALLEST_CROP)
            if name == "cbir_search_json":
                parse_integer(args[1] or 0, "k in Datasette", 0, _MAX_K)
            return call(*args)
        except (CbirError, sqlite3.Error) as error:
            if not was_interrupted(error):
                raise
            connection.interrupt()  # Ends the caller's statement as a timeout, not as a failed function.
            return None

    return limited_call


def _check_options(options: dict[str, Any], may_filter: bool) -> None:
    """Limit the size of a search, which cannot be interrupted. Reject custom SQL unless `may_filter` is true."""
    parse_integer(options.get("offset") or 0, "the offset in Datasette", 0, MAX_OFFSET)
    if any(isinstance(value, list) and len(value) > MAX_EXAMPLES for value in options.values()):
        raise OptionError(f"In Datasette, an option of cbir_search_json lists at most {MAX_EXAMPLES} values.")
    for name in "where", "group_by":
        if (sql := options.get(name)) is None or (name == "where" and is_builtin_condition(str(sql))):
            continue
        if not may_filter:
            raise OptionError(
                f'The "{name}" option needs the execute-sql permission. Sign in, or put its SQL in the query itself.'
            )
        validate_custom_condition(str(sql))
