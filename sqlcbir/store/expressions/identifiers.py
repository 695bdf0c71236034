"""Finds the identifiers in an SQL expression."""

import re
from functools import lru_cache
from typing import NamedTuple

_COMMENT = r"--[^\n]*+|/\*.*?(?:\*/|$)"
# Strings, comments and parameters are matched only so that the words in them are skipped.
_TOKEN_PATTERN = re.compile(
    rf"""'[^']*'|{_COMMENT}|[:@$]\w+
    |(?P<name>"[^"]*"|`[^`]*`|\[[^][]*]|\w+)(?P<call>(?:\s|(?>{_COMMENT}))*+\()?""",
    re.DOTALL | re.VERBOSE,
)


class Identifiers(NamedTuple):
    """The identifiers and keywords of an expression, unquoted and in lower case."""

    names: frozenset[str]
    called_names: frozenset[str]
    """Those of `names` that precede an opening parenthesis."""


@lru_cache(maxsize=128)
def parse_identifiers(expression: str) -> Identifiers:
    """Return the identifiers in the SQL `expression`."""
    tokens = [
        (match["name"].strip('"`[]').lower(), match["call"])
        for match in _TOKEN_PATTERN.finditer(expression)
        if match["name"]
    ]
    return Identifiers(frozenset(name for name, _ in tokens), frozenset(name for name, call in tokens if call))
