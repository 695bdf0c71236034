"""Lets an expression name the columns of `cbir_metadata` and `cbir_quality` as if they were in `cbir_images`.

These *extension columns* come from a common table expression that shadows `cbir_images`. SQLite's own name resolution
therefore applies: they work qualified and in subqueries, and a column of a user's table in an inner scope wins.
The same expression gives each frame the `size` and `duration` of its video.
"""

import re
from typing import NamedTuple

from sqlcbir.errors import OptionError
from sqlcbir.store.database import Database
from sqlcbir.store.expressions.identifiers import parse_identifiers
from sqlcbir.store.queries import load_query
from sqlcbir.store.schema import fetch_compatible_rows


class ExtensionTable(NamedTuple):
    """A table with at most one row for each image, keyed by `image_id`."""

    name: str
    columns: tuple[str, ...]
    description: str
    ingest_command: str
    """The command that fills it."""

    def is_available(self, database: Database) -> bool:
        """Return True if this table exists in `database` and has been filled, or there is no image to fill it for."""
        return bool(
            database.fetch_value(load_query("images", "is_ordinary_table"), (self.name,))
            and database.fetch_value(load_query("images", "is_table_filled").format(table=self.name))
        )

    def make_unavailable_error(self, requester: str) -> OptionError:
        """Return the error for a database in which this table is not available. `requester` is what needs it."""
        return OptionError(
            f"{requester} needs {self.description}, which this database does not have. Run `{self.ingest_command}`."
        )


METADATA_TABLE = ExtensionTable(
    "cbir_metadata",
    (
        *("make", "model", "lens", "focal_length", "focal_length_35mm", "f_number", "exposure_time", "iso"),
        *("utc_offset", "latitude", "longitude", "altitude", "rating", "title", "caption", "creator"),
        *("city", "state", "country"),
    ),
    "the photos' metadata",
    "sqlcbir ingest DB DIR --metadata",
)
QUALITY_TABLE = ExtensionTable(
    "cbir_quality", ("sharpness", "brightness", "contrast"), "the quality measurements", "sqlcbir ingest DB"
)
EXTENSION_COLUMNS = {column: table for table in (METADATA_TABLE, QUALITY_TABLE) for column in table.columns}
_VIDEO_COLUMNS = {"size", "duration"}
_DOUBLE_QUOTED_PATTERN = re.compile(f'"({"|".join(EXTENSION_COLUMNS)})"', re.IGNORECASE)


def bind_extension_columns(database: Database, sql: str, expression: str) -> str:
    """Return the SELECT statement `sql`, with the available extension columns that its `expression` names."""
    names = parse_identifiers(expression).names
    # Of two columns with one name, the first keeps it, so a column that the user added to `cbir_images` wins.
    columns, joins = ["image.*"], []
    for table in METADATA_TABLE, QUALITY_TABLE:
        if not names.isdisjoint(table.columns) and table.is_available(database):
            columns += [f"{table.name}.{name}" for name in table.columns if name in names]
            joins.append(load_query("images", "join_extension_table").format(table=table.name))
    if names & _VIDEO_COLUMNS and fetch_compatible_rows(database, load_query("images", "has_frames")):
        columns = [load_query("images", "video_size_column"), *columns, "video.duration"]
        joins.append(load_query("images", "join_videos"))
    if not joins:
        return sql
    with_clause = load_query("images", "with_extension_columns").format(
        columns=", ".join(columns), joins=" ".join(joins)
    )
    return f"{with_clause}\n{sql}"


def make_quoting_probe(sql: str) -> str | None:
    """Return a statement that fails if a double-quoted extension column in `sql` is unknown, or None if it has none.

    SQLite would read that name as a string, so `"rating" > 3` would be true for every image.
    """
    probe, count = _DOUBLE_QUOTED_PATTERN.subn(r"`\1`", sql) if '"' in sql else (sql, 0)
    return f"EXPLAIN {probe}" if count else None


def explain_unknown_column(database: Database, sqlite_message: str) -> OptionError | None:
    """Return an error with the remedy if `sqlite_message` reports a column of an unavailable extension table."""
    match = re.search(r"no such column: (?:cbir_images\.)?(\w+)$", sqlite_message)
    if match and (table := EXTENSION_COLUMNS.get(match[1].lower())) and not table.is_available(database):
        return table.make_unavailable_error(f"The column {match[1]}")
    return None
