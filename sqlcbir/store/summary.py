"""Reads the summary of a collection that `info` reports."""

from typing import cast

from sqlcbir.extractors.registry import EXTRACTORS
from sqlcbir.filesystem.paths import to_local_path
from sqlcbir.models.registry import MODEL_CHANNELS
from sqlcbir.results import CollectionInfo
from sqlcbir.store.custom_channels import read_custom_channels
from sqlcbir.store.database import Database
from sqlcbir.store.directories import read_directories
from sqlcbir.store.linked_tables.source import read_sources
from sqlcbir.store.queries import load_query
from sqlcbir.store.schema import fetch_compatible_rows, read_meta, require_collection


def read_collection_info(database: Database) -> CollectionInfo:
    """Return the format version, row counts, channels and linked tables of `database`."""
    with database.snapshot():
        format_version = require_collection(database)
        status_counts: dict[str, int] = dict(fetch_compatible_rows(database, load_query("store", "count_by_status")))
        image_count, failure_count, codeword_count = database.fetch_rows(load_query("store", "count_table_rows"))[0]
        # An older format lacks the later tables.
        is_table_by_name: dict[str, int] = dict(database.fetch_rows(load_query("store", "select_cbir_table_names")))
        count_sql = load_query("extractors", "count_rows")
        counted_tables = {name: item.main_table for name, item in EXTRACTORS.items()} | {"videos": "cbir_videos"}
        info = {
            "format": format_version,
            "images": image_count,
            **{
                name: database.fetch_value(count_sql.format(table=table)) if is_table_by_name.get(table) else 0
                for name, table in counted_tables.items()
            },
            "failures": failure_count,
            "codebook_size": codeword_count,
            "codebook_bins": read_meta(database, "codebook_bins"),
            **{
                name: database.fetch_value(load_query("store", "select_model_name"), (name,)) for name in MODEL_CHANNELS
            },
            "directories": [to_local_path(path, database.directory) for path in read_directories(database)],
            "tables": [
                {
                    "table": source.table,
                    "column": source.column,
                    "key": list(source.keys),
                    "title": source.title,
                    "link": source.link,
                }
                for source in read_sources(database)
            ],
            "vectors": {name: channel.dimension for name, channel in read_custom_channels(database).items()},
            **{status: status_counts.get(status, 0) for status in ("missing", "offline", "excluded", "trashed")},
        }
    return cast(CollectionInfo, info)  # A type checker cannot verify the keys that come from registries.
