"""The `sqlcbir sql` command."""

import os
import re

import apsw
import click

import sqlcbir
from sqlcbir.cli.connection import open_database
from sqlcbir.cli.options import make_model_option, params_option
from sqlcbir.cli.output import add_format_options, print_rows
from sqlcbir.errors import DatabaseError, OptionError
from sqlcbir.store.database import Database, Row, make_database_error
from sqlcbir.store.schema import has_collection


@click.command("sql")
@click.argument("database_path", metavar="DB")
@click.argument("statements", metavar="SQL")
@params_option
@click.option("--write", is_flag=True, help="Let the SQL change the database.")
@make_model_option()
@add_format_options
def command(
    database_path: str,
    statements: str,
    params: dict[str, str],
    write: bool,
    models: tuple[str, ...],
    output_format: str,
) -> None:
    """Run SQL with the cbir_ functions, including cbir_file.

    Of several statements, the last one's rows are printed. The database need not contain images.
    """

    with open_database(database_path, write=write) as connection:
        has_collection(Database(connection))  # Raises an error for a newer format version.
        sqlcbir.register(connection, files=True, models=models)
        if not write:
            connection.authorizer = _deny_file_creation
        try:
            columns, rows = _execute_statements(connection, statements, params)
        except (apsw.ReadOnlyError, apsw.AuthError) as error:
            if write:
                raise make_database_error(error) from error
            raise DatabaseError("This SQL writes, and the database is open read-only. Add --write.") from error
        except (KeyError, apsw.BindingsError) as error:
            raise OptionError(f"A parameter has no value ({error}). Write :NAME, and give -p NAME VALUE.") from error
        except apsw.Error as error:
            raise _translate_error(error) from error
        except OptionError:
            raise
        except ValueError as error:
            raise OptionError(f"The SQL cannot be run: {error}") from None
        if write and connection.in_transaction:
            raise OptionError("The SQL left a transaction open, so its changes were undone. End it with COMMIT.")
    if columns or output_format == "json":
        print_rows(columns, rows, output_format)


def _execute_statements(
    connection: apsw.Connection, statements: str, params: dict[str, str]
) -> tuple[list[str], list[Row]]:
    """Run `statements`, and return the column names and rows (possibly none) of the last one that has columns."""
    columns: list[str] = []
    rows: list[Row] = []

    def trace_statement(cursor: apsw.Cursor, statement: str, bindings: object) -> bool:
        if description := cursor.get_description():
            columns[:] = [name for name, _ in description]
            rows.clear()
        return True

    cursor = connection.cursor()
    cursor.exec_trace = trace_statement
    for row in cursor.execute(statements, params):
        rows.append(row)
    return columns, rows


def _deny_file_creation(action: int, file_name: str | None, *context: str | None) -> int:
    """Deny ATTACH of a missing or empty file. This is an SQLite authorizer callback.

    VACUUM INTO writes a file even on a read-only connection, and it starts by attaching that file.
    """
    creates_file = action == apsw.SQLITE_ATTACH and not (
        file_name and os.path.isfile(file_name) and os.path.getsize(file_name)
    )
    return apsw.SQLITE_DENY if creates_file else apsw.SQLITE_OK


def _translate_error(error: apsw.Error) -> DatabaseError:
    if re.search(r"no such table: (main\.)?cbir_images", str(error)):
        return DatabaseError("This database has no images from sqlcbir. Add some with `sqlcbir ingest DB DIRECTORY`.")
    return make_database_error(error)
