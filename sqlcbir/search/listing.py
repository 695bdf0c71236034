"""Lists the images that pass a set of filters, with their metadata."""

import json
import re
import reprlib
from collections.abc import Iterator, Mapping
from itertools import batched, islice
from typing import Any

import numpy as np

from sqlcbir.arrays import Int64Array
from sqlcbir.errors import OptionError
from sqlcbir.search.filter import bind_table_value, bind_to_tables, make_image_filter
from sqlcbir.search.query.options import TABLE, K
from sqlcbir.search.query.request import SearchRequest
from sqlcbir.search.result_cache import ResultCache
from sqlcbir.search.results import ListedImage
from sqlcbir.store.database import Database
from sqlcbir.store.expressions.extension_columns import METADATA_TABLE
from sqlcbir.store.images import select_sorted_ids
from sqlcbir.store.linked_tables.records import read_records
from sqlcbir.store.linked_tables.source import read_sources
from sqlcbir.store.queries import load_query
from sqlcbir.store.schema import fetch_compatible_rows, require_collection
from sqlcbir.validation import parse_integer

METADATA_FIELDS = (*METADATA_TABLE.columns, "keywords", "people")
_BATCH_SIZE = 500
# Up to this many matching images are looked up by id, instead of sorting the whole table.
_MAX_RESTRICTED_COUNT = 10_000


def list_images(
    database: Database, filters: Mapping[str, object], sort: object, descending: bool, limit: object
) -> Iterator[ListedImage]:
    """Return an iterator over the images that pass `filters`, which are search options. See `Collection.list_images`.

    The ids are selected before this returns. The rows are read in batches, and no lock is held between them.
    """
    request = SearchRequest({**filters, K.name: 1}, is_batch=True)
    max_count = None if limit is None else parse_integer(limit, "the limit", 0)
    sort_expression, is_descending = _parse_sort(sort)
    with database.snapshot():
        require_collection(database)
        bind_to_tables(database, request, sources := read_sources(database))
        image_filter = make_image_filter(database, request, ResultCache(database))
        matching_ids = image_filter.get_matching_ids() if image_filter else None
        ids = select_sorted_ids(
            database,
            bind_table_value(database, sources, request[TABLE], sort_expression, request.named_params, "sort key"),
            request.named_params,
            descending or is_descending,
            matching_ids if matching_ids is not None and len(matching_ids) <= _MAX_RESTRICTED_COUNT else None,
        )
    return islice(_iter_images(database, ids if matching_ids is None else ids[np.isin(ids, matching_ids)]), max_count)


def _parse_sort(sort: object) -> tuple[str, bool]:
    """Return the SQL expression in `sort`, and whether it is descending, as in "rating DESC" or "-rating"."""
    if not isinstance(sort, str) or not (text := sort.strip()):
        raise OptionError(f"Expected a column or an SQL expression to sort by, got {reprlib.repr(sort)}.")
    if match := re.fullmatch(r"(.*\s)(asc|desc)", text, re.IGNORECASE | re.DOTALL):
        return match[1], match[2].lower() == "desc"
    return (text[1:], True) if re.fullmatch(r"-\w+", text) else (text, False)


def _iter_images(database: Database, ids: Int64Array) -> Iterator[ListedImage]:
    """Yield the images `ids` that are neither deleted, trashed nor stale. A video's first frame stands for it."""
    listed_video_paths = set[str]()
    for batch in batched(map(int, ids), _BATCH_SIZE, strict=False):
        with database.snapshot():
            fields_by_id, video_ids = _read_image_fields(database, batch)
            metadata_by_id, records = _read_metadata(database, batch), read_records(database, batch)
        for image_id in batch:
            fields = fields_by_id.get(image_id)
            if not fields or fields["file_status"] == "trashed" or image_id in records.stale_ids:
                continue
            if image_id in video_ids:
                if fields["path"] in listed_video_paths:
                    continue
                listed_video_paths.add(fields["path"])
            yield ListedImage(**fields | records.get_match_fields(image_id), metadata=metadata_by_id[image_id])


def _read_image_fields(database: Database, ids: tuple[int, ...]) -> tuple[dict[int, dict[str, Any]], set[int]]:
    """Return the fields of `ListedImage` by id, and the ids of the frames, whose fields describe their videos."""
    arguments = (json.dumps(ids),), require_collection(database)
    image_rows = fetch_compatible_rows(database, load_query("images", "select_listed_images"), *arguments)
    video_rows = fetch_compatible_rows(database, load_query("images", "select_listed_videos"), *arguments)
    names = "id", "path", "width", "height", "size", "taken_at", "file_status", "duration"
    fields_by_id = {row[0]: dict(zip(names, row, strict=True)) for row in image_rows + video_rows}
    return fields_by_id, {row[0] for row in video_rows}


def _read_metadata(database: Database, ids: tuple[int, ...]) -> dict[int, dict[str, Any]]:
    """Map each of `ids` to its `METADATA_FIELDS`."""
    metadata_by_id: dict[int, dict[str, Any]] = {
        image_id: dict.fromkeys(METADATA_TABLE.columns) | {"keywords": [], "people": []} for image_id in ids
    }
    if METADATA_TABLE.is_available(database):
        params = (json.dumps(ids),)
        sql = load_query("images", "select_metadata").format(columns=", ".join(METADATA_TABLE.columns))
        for image_id, *values in database.fetch_rows(sql, params):
            metadata_by_id[image_id].update(zip(METADATA_TABLE.columns, values, strict=True))
        for image_id, kind, keyword in database.fetch_rows(load_query("images", "select_keywords"), params):
            metadata_by_id[image_id]["people" if kind == "person" else "keywords"].append(keyword)
    return metadata_by_id
