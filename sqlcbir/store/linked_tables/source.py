"""Describes a source: a column of a user's table whose images are ingested. Each source is stored in `cbir_meta`."""

import json
import re
import reprlib
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from sqlcbir.errors import OptionError
from sqlcbir.results import format_key
from sqlcbir.store.database import Database
from sqlcbir.store.queries import load_query

LINK_PREFIX = "cbir_of_"
_URL_PATTERN = re.compile(r"\s*([a-z][a-z0-9+.-]+://|data:|www\.)", re.IGNORECASE)
RecordKey = tuple[Any, ...]  # A value for each key column.


class TableSource(NamedTuple):
    """An image column, with its table's key columns and title column. The field names are stored in `cbir_meta`."""

    table: str
    column: str
    keys: tuple[str, ...]
    title: str | None
    link: str
    """The name of the link table, which maps each record's key to its image's id."""
    is_rowid: bool
    """True if the key is a rowid, which VACUUM or a dump may change without firing a trigger."""
    has_row_pages: bool = True
    """True if the key is the primary key or the rowid, by which Datasette addresses a row's page."""

    @property
    def meta_key(self) -> str:
        """The key of this source in `cbir_meta`."""
        return f"table:{self.link}"

    @property
    def path_prefix(self) -> str:
        """The prefix of the stored paths of this source's images."""
        return f"{self.table}.{self.column}/"

    def make_path(self, key: RecordKey) -> str:
        """Return the default stored path of the image of the record with `key`, which is also its failure's path."""
        return self.path_prefix + format_key(key).replace("\0", "")

    def format_query(self, query_name: str, **fragments: str) -> str:
        """Return the statement `query_name` of `linked_tables.sql`, formatted for this source and with `fragments`."""
        return _format_query(self, query_name, *fragments.items())

    def to_result_key(self, key: RecordKey) -> Any:
        """Return `key` as results expose it: a single value, or a list for a composite key."""
        return key[0] if len(self.keys) == 1 else list(key)


def is_url(text: str) -> bool:
    """Return True if the column value `text` is a URL and not a path."""
    return _URL_PATTERN.match(text) is not None


def serialize_key(key: RecordKey) -> str:
    """Format `key` for a URL or a command line.

    A composite key becomes JSON, which delimits its values unambiguously.
    """
    if len(key) > 1:
        return json.dumps(key, ensure_ascii=False, separators=(",", ":"), default=bytes.hex)
    return key[0].hex() if isinstance(key[0], bytes) else str(key[0])


def quote_identifier(name: str) -> str:
    """Quote the identifier `name` with backticks. SQLite reads a double-quoted name as a string if no column has it."""
    return "`" + name.replace("`", "``") + "`"


@lru_cache(maxsize=256)
def _format_query(source: TableSource, query_name: str, *fragments: tuple[str, str]) -> str:
    table, keys = quote_identifier(source.table), list(map(quote_identifier, source.keys))
    link_keys = get_link_key_names(source)

    def join_names(prefix: str, names: Sequence[str]) -> str:
        return ", ".join(prefix + name for name in names)

    object_suffixes = "inserted", "updated", "deleted", "keys_index", "files_index", "table_index"
    return load_query("linked_tables", query_name).format(
        table=table,
        link=quote_identifier(source.link),
        column=f"{table}.{quote_identifier(source.column)}",
        bare_column=quote_identifier(source.column),
        title=f"{table}.{quote_identifier(source.title)}" if source.title else "NULL",
        keys=join_names(f"{table}.", keys),
        bare_keys=join_names("", keys),
        old_keys=join_names("old.", keys),
        new_keys=join_names("new.", keys),
        link_keys=join_names("link.", link_keys),
        other_keys=join_names("other.", link_keys),
        bare_link_keys=join_names("", link_keys),
        has_key=" AND ".join(f"{key} IS NOT NULL" for key in keys),
        key_placeholders=", ".join("?" * len(keys)),
        **{suffix: quote_identifier(f"{source.link}_{suffix}") for suffix in object_suffixes},
        **dict(fragments),
    )


def get_link_key_names(source: TableSource) -> list[str]:
    """Return the names of the key columns in the link table of `source`."""
    return ["key"] if len(source.keys) == 1 else [f"key{number}" for number in range(1, len(source.keys) + 1)]


def read_sources(database: Database) -> list[TableSource]:
    """Return the stored sources. `database` must have the cbir_ tables."""
    return parse_sources(database.fetch_rows(load_query("linked_tables", "select_sources")))


def parse_sources(rows: Sequence[Sequence[str]]) -> list[TableSource]:
    """Parse single-column `rows` of JSON from `cbir_meta`, skipping the invalid rows."""
    return [source for (encoded_source,) in rows if (source := _parse_source(encoded_source))]


@lru_cache(maxsize=64)
def _parse_source(encoded_source: str) -> TableSource | None:
    """Return the source in `encoded_source`, or None if it is invalid. The database is untrusted."""
    with suppress(KeyError, TypeError, ValueError, RecursionError):
        fields = json.loads(encoded_source)
        source = TableSource(**fields | {"keys": tuple(fields["keys"])})
        names = source.table, source.column, source.link, source.title or "", *source.keys
        if source.keys and all(isinstance(name, str) for name in names) and source.link.startswith(LINK_PREFIX):
            return source
    return None


def select_table_sources(sources: Sequence[TableSource], table: object) -> list[TableSource]:
    """Return the `sources` of `table`, ignoring case. Raise `OptionError` if there are none."""
    table_sources = [source for source in sources if source.table.lower() == str(table).lower()]
    if not table_sources:
        tables = ", ".join(dict.fromkeys(source.table for source in sources))
        hint = f"Ingested tables: {tables}." if tables else "Run `sqlcbir ingest DB --table NAME --column NAME`."
        raise OptionError(f"No table {reprlib.repr(table)} has been ingested. {hint}")
    return table_sources


def bind_table_expression(sources: Sequence[TableSource], table: object, expression: str | None) -> str | None:
    """Rewrite `expression`, which may name columns of `table`, as an expression over `cbir_images`.

    It is NULL for images from elsewhere. If `expression` is None, the result tests whether an image is from `table`.
    """
    if table is None:
        return expression
    table_sources = select_table_sources(sources, table)
    if expression is None:
        return "(" + " OR ".join(source.format_query("is_linked") for source in table_sources) + ")"
    image_key_query = " UNION ALL ".join(source.format_query("select_image_key") for source in table_sources)
    return table_sources[0].format_query("evaluate_in_record", expression=expression, image_key_query=image_key_query)
