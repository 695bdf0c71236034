"""In-memory cache of a collection's features, shared by all connections to its file in this process.

A chunk stays cached while its version token in the database is unchanged. Cached arrays are immutable, so threads need
no lock: at worst, two of them read the same chunk.
"""

from collections.abc import Callable, Set
from itertools import batched
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from sqlcbir.arrays import Int64Array
from sqlcbir.scoring.lower_bounds import ByteGrouping
from sqlcbir.store.chunks import read_chunk_arrays, read_collection_version, read_version_tokens
from sqlcbir.store.database import Database

FeatureChunk = dict[str, NDArray[Any]]  # Arrays by name. Most have one row per image.
ChunkReader = Callable[
    [Database, int, Set[str]], FeatureChunk
]  # Returns "ids" and at least the named arrays of a chunk.

# The sums of this many chunks share a buffer, which is freed when all of them have changed.
_CHUNKS_PER_BUFFER = 32
# Weak references free an index when the last connection that uses it is released.
_INDEX_CACHE: WeakValueDictionary[Path, FeatureIndex] = WeakValueDictionary()


class FeatureIndex:
    """The cached feature chunks of one database."""

    def __init__(self) -> None:
        self._chunks: dict[tuple[int, int | None], FeatureChunk] = {}
        # Keyed by the database state and the array names.
        self._chunk_list_cache: dict[tuple[str | None, frozenset[str]], list[FeatureChunk]] = {}
        self._groupings: list[ByteGrouping] = []

    def load_chunks(
        self, database: Database, arrays: Set[str], read: ChunkReader = read_chunk_arrays
    ) -> list[FeatureChunk]:
        """Return every nonempty chunk, with "ids" and the named `arrays`. Must be called within a snapshot.

        Arrays that are not cached are loaded with `read`.
        """
        state = read_collection_version(database)
        cache_key = state, frozenset(arrays)
        if state and (cached_chunks := self._chunk_list_cache.get(cache_key)):
            return cached_chunks
        current_chunks = {}
        for chunk_index, version_token in read_version_tokens(database):
            chunk = {} if version_token is None else self._chunks.setdefault((chunk_index, version_token), {})
            if not arrays <= chunk.keys():
                chunk.update(read(database, chunk_index, arrays - chunk.keys()))
            current_chunks[chunk_index, version_token] = chunk
        self._chunks = current_chunks
        chunks = [chunk for chunk in current_chunks.values() if len(chunk["ids"])]
        valid_entries = {
            key: cached_chunks for key, cached_chunks in self._chunk_list_cache.copy().items() if key[0] == state
        }
        self._chunk_list_cache = (
            {}
            if any(version_token is None for _, version_token in current_chunks)
            else valid_entries | {cache_key: chunks}
        )
        return chunks

    def ensure_grouping(self, chunks: list[FeatureChunk]) -> ByteGrouping:
        """Return the byte grouping for lower bounds, and add its "sums" to each of `chunks` that has none."""
        if not self._groupings:
            self._groupings.append(ByteGrouping([chunk["channels"] for chunk in chunks]))
        grouping = self._groupings[0]  # If two threads each appended a grouping, both use the first.
        for batch in batched([chunk for chunk in chunks if "sums" not in chunk], _CHUNKS_PER_BUFFER, strict=False):
            batch_sums = grouping.compute_sums([chunk["channels"] for chunk in batch])
            for chunk, sums in zip(batch, batch_sums, strict=True):
                chunk["sums"] = sums
        return grouping


def get_feature_index(database: Database) -> FeatureIndex:
    """Return the shared index of the file of `database`, or a new index if the database is in memory."""
    return _INDEX_CACHE.setdefault(database.file, FeatureIndex()) if database.file else FeatureIndex()


def gather_rows(chunks: list[FeatureChunk], ids: Int64Array, arrays: Set[str]) -> FeatureChunk:
    """Return the named `arrays` for `ids` as a single chunk. `ids` must be sorted, nonempty and present in `chunks`."""
    starts = ids.searchsorted([chunk["ids"][0] for chunk in chunks]).tolist()
    spans = zip(chunks, starts, [*starts[1:], len(ids)], strict=True)
    chunk_rows = [(chunk, chunk["ids"].searchsorted(ids[start:stop])) for chunk, start, stop in spans if start < stop]
    gathered = {name: np.concatenate([chunk[name][rows] for chunk, rows in chunk_rows]) for name in arrays}
    for name in gathered.keys() - {"ids"}:
        # Stored rows are read-only; a writable array would recompile the kernels.
        gathered[name].flags.writeable = False
    return gathered
