"""Decides whether an expression's value depends only on the ordinary tables of the main database."""

import re

from sqlcbir.store.database import Database
from sqlcbir.store.expressions.identifiers import parse_identifiers
from sqlcbir.store.queries import load_query

# The keywords that may precede a parenthesis, and the built-in functions that read neither a clock nor other state.
_DETERMINISTIC_CALLS = frozenset(
    """all and as between by case cast else exists from in is join not on or select then using values when where
    abs char coalesce concat format glob hex ifnull iif instr length like lower ltrim max min nullif printf replace
    round rtrim sign substr substring trim typeof unicode upper avg count sum total ceil floor ln log mod pow sqrt
    json_each json_extract""".split()  # noqa: SIM905 - a list would take a line for each name.
)
_CLOCK_KEYWORDS = frozenset({"current_date", "current_time", "current_timestamp"})
# A date function reads the clock unless it is given a time.
_STORED_DATE_CALL_PATTERN = re.compile(
    r"\b(?:(?:date|time|datetime|julianday|unixepoch)\(|strftime\('[^']*',)\s*taken_at\s*\)", re.IGNORECASE
)


def is_deterministic(database: Database, expression: str) -> bool:
    """Return True if `expression` is known to keep its value until the content of the main database changes."""
    names, called_names = parse_identifiers(_STORED_DATE_CALL_PATTERN.sub("taken_at", expression))
    if called_names - _DETERMINISTIC_CALLS or names & _CLOCK_KEYWORDS or any(n.startswith("pragma_") for n in names):
        return False
    volatile_relations = database.fetch_rows(load_query("images", "select_volatile_relations"))
    return names.isdisjoint(name for (name,) in volatile_relations)
