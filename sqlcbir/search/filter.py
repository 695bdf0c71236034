"""Binds the user's SQL condition to the linked tables, and evaluates a request's filters as a predicate on ids."""

from collections.abc import Sequence

import numpy as np

from sqlcbir.arrays import BoolArray, Int64Array
from sqlcbir.search.metadata_filter import select_ids_by_metadata
from sqlcbir.search.query.options import KEY, MATCH, NEAR, PARAMS, TABLE, UNLIKE_KEY, WHERE
from sqlcbir.search.query.parsers import parse_condition
from sqlcbir.search.query.request import SearchRequest
from sqlcbir.search.result_cache import CacheEntry, ResultCache
from sqlcbir.store.database import Database, SqlParams
from sqlcbir.store.expressions.extension_columns import EXTENSION_COLUMNS
from sqlcbir.store.expressions.identifiers import parse_identifiers
from sqlcbir.store.images import fetch_expression_rows, is_filter_indexed, select_ids_where
from sqlcbir.store.linked_tables.records import resolve_keys
from sqlcbir.store.linked_tables.source import TableSource, bind_table_expression, read_sources, select_table_sources
from sqlcbir.store.queries import load_query

# This many lookups by id cost about as much as a full scan of 100,000 rows.
_MAX_LOOKUPS = 10_000
_COLLATIONS_BY_PROBE_RESULT = {5: "NOCASE", 4: "RTRIM"}


class ImageFilter:
    """Selects the images that pass the condition, `match` and `near` of `request`, and are not stale."""

    def __init__(self, database: Database, request: SearchRequest, cache: ResultCache) -> None:
        self._database, self._request = database, request
        self._params = request[PARAMS] if request.condition else ()
        self._full_scan_condition = request.full_scan_condition or request.condition or "1"
        self._lookup_count = 0
        self._metadata_ids = select_ids_by_metadata(database, cache, request[MATCH], request[NEAR])
        self._entry: CacheEntry[Int64Array] = (
            cache.get_entry(("filter", request[MATCH], request[NEAR]), request.condition, self._params)
            if request.condition
            else CacheEntry(self._metadata_ids)
        )

    @property
    def is_evaluated(self) -> bool:
        """Whether `get_matching_ids` needs no query."""
        return self._entry.value is not None

    @property
    def is_repeated(self) -> bool:
        """Whether an earlier search had this filter, and later ones could reuse the result of `get_matching_ids`."""
        return self._entry.is_repeated

    def has_index(self) -> bool:
        """Return True if `get_matching_ids` needs no full table scan."""
        return self._get_candidate_ids() is not None or is_filter_indexed(
            self._database, self._full_scan_condition, self._params, self._request.from_clause
        )

    def get_matching_ids(self) -> Int64Array:
        """Return the sorted ids of all matching images. The result is cached, and must not be modified."""
        if self._entry.value is None:
            self._entry.value = self._select_ids(self._get_candidate_ids())
        return self._exclude_stale_ids(self._entry.value)

    def compute_mask(self, ids: Int64Array) -> BoolArray:
        """Return a mask of the matching `ids`. Rows are looked up by id until a full scan becomes cheaper."""
        self._lookup_count += len(ids)
        use_lookups = not self.is_evaluated and self._lookup_count <= _MAX_LOOKUPS
        matching_ids = self._exclude_stale_ids(self._select_ids(ids)) if use_lookups else self.get_matching_ids()
        return _compute_membership(ids, matching_ids)

    def _get_candidate_ids(self) -> Int64Array | None:
        """Return the ids that pass `match` and `near`, if looking them up is cheaper than a full scan."""
        ids = self._metadata_ids
        return ids if ids is not None and len(ids) <= _MAX_LOOKUPS else None

    def _select_ids(self, candidate_ids: Int64Array | None) -> Int64Array:
        """Return those of `candidate_ids`, or of all ids, that pass the filters. They may be stale."""
        condition = self._full_scan_condition if candidate_ids is None else self._request.condition or "1"
        ids = select_ids_where(self._database, condition, self._params, candidate_ids, self._request.from_clause)
        return ids if self._metadata_ids is None else ids[_compute_membership(ids, self._metadata_ids)]

    def _exclude_stale_ids(self, ids: Int64Array) -> Int64Array:
        return ids[~np.isin(ids, list(self._request.stale_ids))] if self._request.stale_ids else ids


def make_image_filter(database: Database, request: SearchRequest, cache: ResultCache) -> ImageFilter | None:
    """Return the filter of `request`, which `bind_to_tables` has updated, or None if every image passes."""
    has_filter = request.condition or request.stale_ids or request[MATCH] is not None or request[NEAR]
    return ImageFilter(database, request, cache) if has_filter else None


def _compute_membership(ids: Int64Array, sorted_ids: Int64Array) -> BoolArray:
    """Return a mask of the `ids` that are in `sorted_ids`."""
    if not len(sorted_ids):
        return np.zeros(len(ids), np.bool_)
    mask: BoolArray = sorted_ids.take(sorted_ids.searchsorted(ids), mode="clip") == ids
    return mask


def select_matching_ids(database: Database, table: object, condition: object, params: object) -> Int64Array | None:
    """Return the ids of the images in the linked `table` that satisfy the SQL `condition` with `params`.

    The result is None if neither `table` nor `condition` is specified.
    """
    text, values = parse_condition(condition, params)
    scoped_condition = bind_table_expression(read_sources(database), table, text)
    return select_ids_where(database, scoped_condition, values if text else ()) if scoped_condition else None


def bind_table_value(
    database: Database, sources: Sequence[TableSource], table: object, expression: str, params: SqlParams, role: str
) -> str:
    """Like `bind_table_expression`, but keep the collation of `expression`, which a subquery would discard.

    An error refers to `expression` by its `role`.
    """
    if table is None:
        return expression
    probe = select_table_sources(sources, table)[0].format_query("probe_collation", expression=expression)
    rows = fetch_expression_rows(database, probe, expression, params, role)
    collation = _COLLATIONS_BY_PROBE_RESULT.get(rows[0][0] if rows else 0, "BINARY")
    return f"{bind_table_expression(sources, table, expression)} COLLATE {collation}"


def bind_to_tables(database: Database, request: SearchRequest, sources: Sequence[TableSource]) -> None:
    """Update `request` in place: replace its row keys with image ids, and bind its SQL to its table."""
    table, where = request[TABLE], request[WHERE]
    if table is not None:
        request.condition = bind_table_expression(sources, table, where)
        if request.group_expression:
            request.group_expression = bind_table_value(
                database, sources, table, request.group_expression, request.named_params, "grouping"
            )
        source, *other_sources = select_table_sources(sources, table)
        names = parse_identifiers(where or "").names
        image_columns = names & _read_column_names(database, "cbir_images") - {"id"}
        if extension_columns := names & EXTENSION_COLUMNS.keys():
            image_columns |= extension_columns - _read_column_names(database, source.table)
        if not (other_sources or image_columns):
            request.from_clause = source.format_query("linked_ids_subquery")
            request.full_scan_condition = where and source.format_query("filter_by_table", expression=where)
    for examples, keys in (request.positive_examples, request[KEY]), (request.negative_examples, request[UNLIKE_KEY]):
        if keys:
            examples[-1:] = resolve_keys(database, sources, table, keys)


def _read_column_names(database: Database, table: str) -> set[str]:
    return {name.lower() for name, _, _ in database.fetch_rows(load_query("linked_tables", "select_columns"), (table,))}
