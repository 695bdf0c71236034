"""Identifies the stored image that a value in a table or a query result refers to."""

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from datasette_sqlcbir.auth.visibility import Visibility
from datasette_sqlcbir.database import DatabaseCache
from sqlcbir.arrays import Int64Array
from sqlcbir.descriptors.serialization.blob import is_features
from sqlcbir.filesystem.content import compute_content_hash
from sqlcbir.store.database import Database
from sqlcbir.store.linked_tables.source import quote_identifier
from sqlcbir.store.queries import load_query

if TYPE_CHECKING:
    from datasette.database import Database as DatasetteDatabase

_JPEG_SIGNATURE = b"\xff\xd8\xff"
_MAX_THUMBNAIL_BYTES = 100_000  # A larger JPEG is assumed to be an original, and keeps its download link.


def is_thumbnail(value: bytes) -> bool:
    """Return True if `value` is a JPEG that is small enough to embed in a page."""
    return value.startswith(_JPEG_SIGNATURE) and len(value) <= _MAX_THUMBNAIL_BYTES


class CellImageResolver:
    """Resolves the cells of one request. It never returns the id of an image that is hidden from the actor."""

    def __init__(self, datasette_db: DatasetteDatabase, visibility: Visibility) -> None:
        self._datasette_db, self.visibility = datasette_db, visibility
        self._feature_hashes: Int64Array | None = None

    def find_id_by_path(self, database: Database, path: str) -> int | None:
        """Return the id of the image whose stored path is `path`, or whose record's column holds `path`."""
        return self._find_visible_id(database, self._select_ids_by_path(database, path))

    def find_id_by_blob(self, database: Database, value: bytes, row_values: Sequence[object]) -> int | None:
        """Return the id of the image whose features, thumbnail or content is `value`.

        Copies have equal blobs, so the image that one of `row_values` names, by id or by path, takes precedence.
        """
        row_ids = [row_value for row_value in row_values if isinstance(row_value, int)]
        for row_value in row_values:
            row_ids += self._select_ids_by_path(database, row_value) if isinstance(row_value, str) else []

        def verify_ids(query_name: str, ids: list[int]) -> int | None:
            rows = database.fetch_rows(load_query("datasette", query_name), {"ids": json.dumps(ids), "value": value})
            return self._find_visible_id(database, (image_id for (image_id,) in rows))

        if is_features(value):
            return verify_ids("select_id_by_features", row_ids) or verify_ids(
                "select_id_by_features", self._list_ids_by_features_hash(database, value)
            )
        if is_thumbnail(value) and (image_id := verify_ids("select_id_by_thumbnail", row_ids)):
            return image_id
        content_key = len(value), compute_content_hash(value)
        rows = database.fetch_rows(load_query("datasette", "select_id_by_content"), content_key)
        return self._find_visible_id(database, (image_id for (image_id,) in rows))

    def _select_ids_by_path(self, database: Database, path: str) -> list[int]:
        link_query = load_query("datasette_cells", "select_ids_by_linked_file")
        queries = [load_query("datasette_cells", "select_ids_by_path")]
        queries += [link_query.format(link=quote_identifier(source.link)) for source in self.visibility.visible_sources]
        return [image_id for sql in queries for (image_id,) in database.fetch_rows(sql, (path,))]

    def _list_ids_by_features_hash(self, database: Database, features: bytes) -> list[int]:
        # During an ingest, `DatabaseCache` would scan the table again for each cell.
        if self._feature_hashes is None:
            self._feature_hashes = _feature_hashes_cache.read(self._datasette_db, database)
        ids, hashes = self._feature_hashes.T
        return list(ids[hashes == hash(features)].tolist())

    def _find_visible_id(self, database: Database, ids: Iterable[int]) -> int | None:
        return next((image_id for image_id in ids if not self.visibility.partition_ids(database, [image_id])[1]), None)


def _read_feature_hashes(database: Database) -> Int64Array:
    """Return an (id, hash of the features) row for each image. No SQLite index covers the features."""
    rows = database.iter_rows(load_query("datasette_cells", "select_all_features"))
    return np.fromiter(((image_id, hash(features)) for image_id, features in rows), np.dtype((np.int64, 2)))


_feature_hashes_cache = DatabaseCache(_read_feature_hashes)
