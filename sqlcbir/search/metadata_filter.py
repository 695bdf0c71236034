"""Evaluates the `match` and `near` options."""

import math
from typing import NamedTuple

import numpy as np

from sqlcbir.arrays import Float64Array, Int64Array
from sqlcbir.errors import OptionError
from sqlcbir.metadata.values import EARTH_RADIUS_KM
from sqlcbir.search.query.parsers import GeoCircle
from sqlcbir.search.result_cache import CacheEntry, ResultCache
from sqlcbir.store.database import Database
from sqlcbir.store.expressions.extension_columns import METADATA_TABLE
from sqlcbir.store.metadata_index import find_matching_ids
from sqlcbir.store.queries import load_query

# These absorb rounding, so that a radius of 0 includes its centre.
_COSINE_TOLERANCE, _LATITUDE_TOLERANCE = 1e-15, 1e-5


class _Positions(NamedTuple):
    ids: Int64Array  # Sorted.
    unit_vectors: Float64Array  # (3, len(ids))


def select_ids_by_metadata(
    database: Database, cache: ResultCache, words: str | None, circle: GeoCircle | None
) -> Int64Array | None:
    """Return the sorted ids of the images that have all `words` and lie in `circle`, or None if both are None."""
    if words is None and circle is None:
        return None
    state = database.connection_state
    if circle and not state.include_private:
        raise OptionError("The photos' locations are private here, so near cannot be used.")
    entry: CacheEntry[Int64Array] = cache.get_entry(("metadata", words, circle))
    if entry.value is None:
        if not METADATA_TABLE.is_available(database):
            raise METADATA_TABLE.make_unavailable_error("The option near" if words is None else "The option match")
        ids = _select_ids_in_circle(database, cache, circle) if circle else None
        if words is not None:
            with state.unlock_index():
                word_ids = np.sort(np.array(find_matching_ids(database, words, state.include_private), np.int64))
            ids = word_ids if ids is None else np.intersect1d(ids, word_ids, assume_unique=True)
        entry.value = ids
    return entry.value


def _select_ids_in_circle(database: Database, cache: ResultCache, circle: GeoCircle) -> Int64Array:
    """Compare unit vectors, which have no special case at the poles or the antimeridian."""
    angle = min(circle.radius_km / EARTH_RADIUS_KM, math.pi)
    entry: CacheEntry[_Positions] = cache.get_entry("positions")
    if entry.value is None and entry.is_repeated:
        entry.value = _read_positions(database, -90, 90)
    margin = math.degrees(angle) + _LATITUDE_TOLERANCE
    ids, unit_vectors = entry.value or _read_positions(database, circle.latitude - margin, circle.latitude + margin)
    center = _compute_unit_vectors(np.array([[circle.latitude, circle.longitude]]))[:, 0]
    # A matrix product would give the same, but BLAS would start threads for it.
    cosines: Float64Array = np.einsum("i,ij->j", center, unit_vectors)
    return ids[np.flatnonzero(cosines >= math.cos(angle) - _COSINE_TOLERANCE)]


def _read_positions(database: Database, min_latitude: float, max_latitude: float) -> _Positions:
    bounds = max(min_latitude, -90), min(max_latitude, 90)
    rows = np.fromiter(
        database.iter_rows(load_query("images", "select_positions"), bounds),
        [("id", np.int64), ("latitude", np.float64), ("longitude", np.float64)],
    )
    rows = rows[rows["id"].argsort()]
    return _Positions(rows["id"].copy(), _compute_unit_vectors(np.column_stack([rows["latitude"], rows["longitude"]])))


def _compute_unit_vectors(coordinates: Float64Array) -> Float64Array:
    """Convert (n, 2) latitudes and longitudes in degrees to (3, n) points on the unit sphere."""
    latitudes, longitudes = np.radians(coordinates).T
    return np.array([np.cos(latitudes) * np.cos(longitudes), np.cos(latitudes) * np.sin(longitudes), np.sin(latitudes)])
