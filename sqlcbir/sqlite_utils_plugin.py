"""The sqlite-utils plugin that registers the SQL functions.

sqlite-utils imports this module for every command, so the implementations are imported on the first call.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING

from sqlite_utils import hookimpl

from sqlcbir.functions.signatures import SIGNATURES, SqlValue

if TYPE_CHECKING:
    import sqlite3


@hookimpl  # type: ignore[untyped-decorator]
def prepare_connection(conn: sqlite3.Connection) -> None:
    """Register a lazily loaded wrapper of each SQL function on `conn`, unless they are already registered."""
    # Datasette wraps its connections in sqlite-utils. The functions registered there enforce per-request limits, and
    # must not be replaced.
    if conn.execute("SELECT 1 FROM pragma_function_list WHERE name = 'cbir_sim'").fetchall():
        return

    @cache
    def load_functions() -> dict[str, Callable[..., SqlValue]]:
        from sqlcbir.functions.registry import make_sql_functions

        return make_sql_functions(conn)

    def call_function(name: str, *arguments: SqlValue) -> SqlValue:
        return load_functions()[name](*arguments)

    for name, signature in SIGNATURES.items():
        for arity in signature.arities:
            conn.create_function(name, arity, partial(call_function, name), deterministic=signature.deterministic)
