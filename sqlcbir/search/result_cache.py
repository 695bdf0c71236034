"""Keeps the results of filters and groupings for one connection, until the content of its database changes."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from sqlcbir.store.chunks import read_collection_version
from sqlcbir.store.database import Database, SqlParams
from sqlcbir.store.expressions.determinism import is_deterministic
from sqlcbir.store.queries import load_query

_MAX_ENTRY_COUNT = 16


@dataclass
class CacheEntry[Value]:
    """The slot for one result. `value` is None until it has been computed, and is not modified afterwards."""

    value: Value | None = None
    request_count: int = 0
    is_deterministic: bool | None = None

    @property
    def is_repeated(self) -> bool:
        """Whether an earlier search requested this result, so that computing all of it is likely to pay off."""
        return self.request_count > 1


class ResultCache:
    """The cached results that are valid in the current snapshot of `database`. Use it within that snapshot."""

    def __init__(self, database: Database) -> None:
        self._database = database

    @cached_property
    def _get_stored_entry(self) -> Callable[[Hashable], CacheEntry[Any]]:
        database = self._database
        # A rollback changes no counter, so no result may outlive a transaction that has written.
        if _may_have_uncommitted_writes(database) or not (collection_version := read_collection_version(database)):
            return _make_entry_getter()
        # `data_version` counts other connections' commits, and `total_changes` this connection's writes.
        version = collection_version, database.fetch_rows(load_query("images", "select_change_counters"))
        cached_version, get_entry = database.connection_state.result_cache
        if get_entry is None or cached_version != version:
            get_entry = _make_entry_getter()
            database.connection_state.result_cache = version, get_entry
        return get_entry

    def get_entry(self, key: Hashable, expression: str | None = None, params: SqlParams = ()) -> CacheEntry[Any]:
        """Return the entry for the result `key`, which also depends on the user's SQL `expression` with `params`.

        The entry is empty and private if the result could differ from an earlier one.
        """
        values = params.values() if isinstance(params, Mapping) else params
        if not all(type(value) in (int, float, str, bool) or value is None for value in values):
            return CacheEntry()
        entry = self._get_stored_entry((key, expression, repr(params), self._database.connection_state.include_private))
        entry.request_count += 1
        if expression and entry.is_repeated:
            if entry.is_deterministic is None:
                entry.is_deterministic = is_deterministic(self._database, expression)
            if not entry.is_deterministic:
                return CacheEntry()
        return entry


def _make_entry_getter() -> Callable[[Hashable], CacheEntry[Any]]:
    return lru_cache(_MAX_ENTRY_COUNT)(lambda key: CacheEntry[Any]())


def _may_have_uncommitted_writes(database: Database) -> bool:
    connection: Any = database.connection
    if database.is_apsw:
        return bool(connection.txn_state() == 2)  # SQLITE_TXN_WRITE
    return bool(connection.in_transaction and connection.total_changes)
