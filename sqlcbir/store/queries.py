"""Loads the SQL statements in `sql/`."""

import re
import sqlite3
from functools import cache
from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).parent.parent
# In a wheel the directory is inside the package; in a checkout it is beside the package.
_SQL_DIRECTORY = (
    _PACKAGE_DIRECTORY / "sql" if (_PACKAGE_DIRECTORY / "sql").is_dir() else _PACKAGE_DIRECTORY.parent / "sql"
)


@cache
def load_sql_file(file_stem: str) -> str:
    """Return the text of `sql/<file_stem>.sql`."""
    return (_SQL_DIRECTORY / f"{file_stem}.sql").read_text(encoding="utf-8")


@cache
def load_query(file_stem: str, query_name: str) -> str:
    """Return the statement under the line `-- name: <query_name>` in `sql/<file_stem>.sql`."""
    _, *parts = re.split(r"^-- name: (\w+)\n", load_sql_file(file_stem), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))[query_name].strip().removesuffix(";")


@cache
def load_statements(file_stem: str) -> list[str]:
    """Split `sql/<file_stem>.sql` into statements. `executescript` would commit the caller's transaction."""
    sql_texts = [""]
    for line in load_sql_file(file_stem).splitlines(keepends=True):
        if sql_texts[-1] or line.strip()[:2] not in ("", "--"):
            sql_texts[-1] += line
        if sqlite3.complete_statement(sql_texts[-1]):
            sql_texts.append("")
    return [statement.rstrip().removesuffix(";") for statement in sql_texts[:-1]]
