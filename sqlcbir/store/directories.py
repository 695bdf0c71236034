"""Reads and writes `cbir_directories` and `cbir_symlinks`. Paths are stored paths, except where noted."""

import json
import os
from collections.abc import Mapping, Sequence

from sqlcbir.errors import DatabaseError
from sqlcbir.filesystem.globs import ExclusionRule
from sqlcbir.filesystem.paths import encode_stored_path, to_absolute_path
from sqlcbir.store.database import Database
from sqlcbir.store.queries import load_query
from sqlcbir.store.schema import fetch_compatible_rows


def read_directories(database: Database) -> list[str]:
    """Return the root directories of all ingests, sorted."""
    return list(read_directory_signatures(database))


def read_directory_signatures(database: Database) -> dict[str, str | None]:
    """Return the stored signature of each root directory, sorted by path."""
    return dict(fetch_compatible_rows(database, load_query("directories", "select_directories")))


def read_symlinks(database: Database) -> list[str]:
    """Return the symbolic links to files that ingest found, sorted."""
    return [path for (path,) in fetch_compatible_rows(database, load_query("directories", "select_symlinks"))]


def read_empty_directories(database: Database) -> set[str]:
    """Return the directories that have neither images nor exclusions."""
    return {path for (path,) in database.fetch_rows(load_query("directories", "select_empty_directories"))}


def read_exclusion_rules(database: Database) -> dict[str, list[ExclusionRule]]:
    """Return the rules of each directory that has any, by the directory's absolute path."""
    rules = {}
    for path, encoded in fetch_compatible_rows(database, load_query("directories", "select_exclusions")):
        try:
            rules[to_absolute_path(path, database.directory)] = [
                ExclusionRule(
                    os.fspath(rule["glob"]),
                    bool(rule["is_literal"]),
                    tuple(
                        (to_absolute_path(anchor, database.directory), os.fspath(suffix))
                        for anchor, suffix in rule["anchors"]
                    ),
                )
                for rule in json.loads(encoded)
            ]
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise DatabaseError(
                f"cbir_directories.exclusions is not valid for {path}: {encoded!r}. "
                "Set it to '[]', and ingest that directory with --exclude again."
            ) from error
    return rules


def write_exclusion_rules(database: Database, directory: str, rules: Sequence[ExclusionRule]) -> None:
    """Replace the rules of the absolute path `directory`. Anchors become stored paths, so a library can be moved."""
    encoded = [
        rule._asdict()
        | {"anchors": [(encode_stored_path(anchor, database.directory), suffix) for anchor, suffix in rule.anchors]}
        for rule in rules
    ]
    with database.transaction():
        database.execute(
            load_query("directories", "write_exclusions"),
            (encode_stored_path(directory, database.directory), json.dumps(encoded)),
        )
        database.execute(load_query("directories", "delete_unused_directories"))


def write_directories(database: Database, signatures: Mapping[str, str]) -> None:
    """Store root directories with their `signatures`. If none is new or changed, no write lock is taken."""
    if changed_rows := signatures.items() - read_directory_signatures(database).items():
        with database.transaction():
            database.execute_many(load_query("directories", "write_directory"), sorted(changed_rows))


def add_symlinks(database: Database, paths: Sequence[str]) -> None:
    """Insert the `paths` that are not stored yet. If there are none, no write lock is taken."""
    rows = database.fetch_rows(load_query("directories", "select_new_symlinks"), (json.dumps(paths),))
    _write_rows(database, "insert_symlink", [path for (path,) in rows])


def delete_directories(database: Database, paths: Sequence[str]) -> None:
    """Delete the rows of `cbir_directories` with these `paths`."""
    _write_rows(database, "delete_directory", paths)


def delete_symlinks(database: Database, paths: Sequence[str]) -> None:
    """Delete the rows of `cbir_symlinks` with these `paths`."""
    _write_rows(database, "delete_symlink", paths)


def _write_rows(database: Database, query_name: str, paths: Sequence[str]) -> None:
    if paths:
        with database.transaction():
            database.execute_many(load_query("directories", query_name), [(path,) for path in paths])
