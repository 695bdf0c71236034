"""Compares the named statements in `sql/` with the names that the source uses."""

import ast
import re
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

import datasette_sqlcbir
import sqlcbir

ROOT_DIRECTORY = Path(__file__).parents[2]
DEFINED_QUERIES = [
    (path.stem, name)
    for path in (ROOT_DIRECTORY / "sql").glob("*.sql")
    for name in re.findall(r"^-- name: (\w+)$", path.read_text(encoding="utf-8"), re.MULTILINE)
]


def list_name_patterns(expression):
    """Return a glob for each string literal that `expression` can evaluate to. An f-string's fields become `*`."""
    match expression:
        case ast.Constant(value=str(value)):
            return [value]
        case ast.JoinedStr(values=parts):
            return ["".join(part.value if isinstance(part, ast.Constant) else "*" for part in parts)]
        case ast.IfExp(body=first, orelse=second):
            return list_name_patterns(first) + list_name_patterns(second)
    return []


@pytest.fixture(scope="module")
def query_references():
    """Two sets of (file stem, name) globs: the literal arguments of the loaders, and the possible variable ones."""
    literal_references, possible_references = set(), set()
    package_directories = [Path(package.__file__).parent for package in (sqlcbir, datasette_sqlcbir)]
    for path in [path for directory in package_directories for path in directory.rglob("*.py")]:
        source = path.read_text(encoding="utf-8")
        nodes = list(ast.walk(ast.parse(source))) if "_query(" in source else []
        strings = {node.value for node in nodes if isinstance(node, ast.Constant) and str(node.value).isidentifier()}
        for node in nodes:
            match node:
                case ast.Call(func=ast.Name(id="load_query"), args=[ast.Constant(value=stem), name]):
                    pass
                case ast.Call(
                    func=ast.Attribute(attr="format_query") | ast.Name(id="format_link_query"), args=[name, *_]
                ):
                    stem = "linked_tables"
                case _:
                    continue
            patterns = list_name_patterns(name)
            literal_references.update((stem, pattern) for pattern in patterns)
            if not patterns:  # A variable may hold any string of its module.
                possible_references.update((stem, str(string)) for string in strings)
    return literal_references, possible_references


def matches_query(reference, query):
    return reference[0] == query[0] and fnmatchcase(query[1], reference[1])


def test_query_names_are_unique_within_a_file():
    assert len(set(DEFINED_QUERIES)) == len(DEFINED_QUERIES) > 100


def test_every_defined_query_is_used(query_references):
    references = set.union(*query_references)
    assert [query for query in DEFINED_QUERIES if not any(matches_query(used, query) for used in references)] == []


def test_every_used_query_is_defined(query_references):
    references, _ = query_references
    assert [used for used in references if not any(matches_query(used, query) for query in DEFINED_QUERIES)] == []
