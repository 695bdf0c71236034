"""Registers the SQL functions on an apsw or sqlite3 connection."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from sqlcbir.dedup.lookup.results import LOOKUP_MATCH_FIELDS, VIDEO_FIELDS
from sqlcbir.errors import OptionError
from sqlcbir.functions.registry import compute_file_features, make_sql_functions
from sqlcbir.functions.retrieval import allow_all, run_sql_lookup, run_sql_search
from sqlcbir.functions.signatures import SIGNATURES, SqlValue
from sqlcbir.models.loader import ModelLoader, ModelPaths, make_model_loader
from sqlcbir.results import RECORD_FIELDS
from sqlcbir.search.feature_index import get_feature_index
from sqlcbir.search.query.methods import METHODS
from sqlcbir.store.database import Connection, Database
from sqlcbir.store.queries import load_query


def register(connection: Connection, files: bool = False, models: ModelPaths | ModelLoader = None) -> None:
    """Register the `cbir_` functions on `connection`.

    Args:
        files: Let SQL read files: register `cbir_file`, and accept paths in lookups. Requires apsw.
        models: One or more directories with model checkpoints, to use instead of the downloaded ones.
    """
    models = make_model_loader(models)
    database = Database(connection, in_statement=True)
    implementations = make_sql_functions(connection, models, originals=files, allow_paths=files)
    driver_connection: Any = database.connection  # The two drivers have different registration methods.
    if not database.is_apsw:
        if files:
            raise OptionError(
                "cbir_file needs apsw: sqlite3 cannot keep a database's views and triggers from calling it. "
                "Use apsw.Connection, or bind sqlcbir.features(path) as a parameter."
            )
        for name, signature in SIGNATURES.items():
            for arity in signature.arities:
                with _ignore_if_registered(connection, name):
                    driver_connection.create_function(
                        name, arity, implementations[name], deterministic=signature.deterministic
                    )
        return

    from sqlcbir.functions.virtual_table import DIRECT_ONLY, INNOCUOUS, FunctionTable  # Imports apsw.

    # A search runs its filter as a separate statement, through which a view in an untrusted database could call
    # cbir_file. So neither function may be called from a view or a trigger.
    for name, signature in SIGNATURES.items():
        flags = INNOCUOUS if signature.deterministic else DIRECT_ONLY
        for arity in signature.arities:
            with _ignore_if_registered(connection, name):
                driver_connection.create_scalar_function(
                    name, implementations[name], arity, deterministic=signature.deterministic, flags=flags
                )
    index = get_feature_index(database)

    def fetch_search_rows(*arguments: SqlValue) -> list[dict[str, Any]]:
        results = run_sql_search(database, index, models, allow_all, *arguments) or ()
        return [match.as_dict() for match in results]

    def fetch_lookup_rows(*arguments: SqlValue) -> list[dict[str, Any]]:
        return [
            match.format_cells()
            for match in run_sql_lookup(database, index, files, allow_all, *arguments, allow_paths=files) or ()
        ]

    # cbir_images has a "vq_code" column, so the same column here would be ambiguous in a join.
    columns = dict.fromkeys(name for method in METHODS.values() for name in method.columns if name != "vq_code")
    tables: list[Any] = [
        FunctionTable(
            "cbir_search",
            ("features", "k", "options"),
            ("id", "score", *columns),
            fetch_search_rows,
            ["channels", "video", "seconds", *RECORD_FIELDS],
        ),
        FunctionTable(
            "cbir_lookup", ("image", "options"), LOOKUP_MATCH_FIELDS, fetch_lookup_rows, [*RECORD_FIELDS, *VIDEO_FIELDS]
        ),
    ]
    for table in tables:
        driver_connection.create_module(table.name, table, use_bestindex_object=True, eponymous_only=True)
    if files:
        for arity in (1, 2):
            # Deterministic, or a constant path would be read and decoded again for every row.
            with _ignore_if_registered(connection, "cbir_file"):
                driver_connection.create_scalar_function(
                    "cbir_file", partial(compute_file_features, models), arity, deterministic=True, flags=DIRECT_ONLY
                )


@contextmanager
def _ignore_if_registered(connection: Connection, name: str) -> Iterator[None]:
    """Ignore a failure to register `name` if it exists: SQLite cannot replace a function while a statement is open."""
    try:
        yield
    except Exception:  # `sqlite3` does not report the cause, so query the function list.
        if not Database(connection).fetch_value(load_query("store", "has_function"), (name,)):
            raise
