"""Writes images with their clusters, centroids and extractor rows, and updates the derived data."""

import logging
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Literal

from sqlcbir.descriptors.ops.luv import format_luv_as_hex
from sqlcbir.descriptors.serialization import blob
from sqlcbir.descriptors.serialization.sections import read_sections, update_sections
from sqlcbir.errors import DatabaseError
from sqlcbir.extractors.registry import EXTRACTORS, ExtractedRows, Extractor
from sqlcbir.store.chunks import pack_chunks
from sqlcbir.store.codebook import update_codes
from sqlcbir.store.custom_channels import read_custom_channels
from sqlcbir.store.database import Database, get_result_code, install_busy_handler
from sqlcbir.store.image_record import ImageAttributes, ImageRecord
from sqlcbir.store.images import read_feature_rows
from sqlcbir.store.metadata_index import update_index
from sqlcbir.store.queries import load_query
from sqlcbir.store.schema import ensure_collection, read_meta, write_meta
from sqlcbir.store.secure_delete import detect_external_deletions, erase_deleted_data


def update_derived_data(database: Database) -> None:
    """Assign VQ codes to new rows, retraining the codebook if necessary, pack changed chunks, and index text."""
    detect_external_deletions(database)
    update_index(database)
    update_codes(database)
    pack_chunks(database)


WriteOutcome = Literal["added", "changed", "unchanged"]

_CHECKPOINT_TIMEOUT_MS = 200


@contextmanager
def write_session(database: Database) -> Iterator[None]:
    """Prepare `database` for a series of short write transactions, concurrent with other readers and writers.

    On entry, the tables are created or migrated. On exit, derived data is updated, deleted images are erased, and the
    write-ahead log (WAL) is checkpointed unless another connection is still reading an earlier snapshot.
    """
    with install_busy_handler(database):
        ensure_collection(database)
        _mark_outdated_rows(database)
        yield
        update_derived_data(database)
        has_erased = erase_deleted_data(database)
    if not _truncate_wal(database) and has_erased:
        logging.getLogger("sqlcbir").warning(
            "Another program is reading the database, so traces of the deleted images are still in its files. "
            "When that program has ended, run `sqlcbir ingest DB`."
        )


def _mark_outdated_rows(database: Database) -> None:
    """List in `cbir_outdated` the rows of each extractor whose version differs from the stored one, 1 by default."""
    for name, extractor in EXTRACTORS.items():
        if (read_meta(database, f"extractor:{name}") or 1) != extractor.version:
            with database.transaction():
                database.execute(load_query("extractors", "mark_outdated").format(table=extractor.main_table), (name,))
                write_meta(database, f"extractor:{name}", extractor.version)


def _truncate_wal(database: Database) -> bool:
    """Checkpoint and truncate the WAL, and return True on success.

    The timeout is short, because a reader may stay open for hours and the wait blocks all other writers.
    """
    try:
        with database.override_pragma("busy_timeout", _CHECKPOINT_TIMEOUT_MS):
            return not database.fetch_value("PRAGMA main.wal_checkpoint(TRUNCATE)")
    except DatabaseError as error:
        # SQLite rejects a checkpoint while this connection has a transaction or a query open. It runs one on close.
        if get_result_code(error.__cause__) not in (sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_BUSY):
            raise
        return False


def write_records(
    database: Database, records: Sequence[ImageRecord], are_frames: bool = False
) -> list[tuple[int, WriteOutcome]]:
    """Store `records` in one transaction, and return (id, outcome) for each. An existing path keeps its id.

    A frame at such a path is renamed instead of replaced, unless `are_frames` is true.
    """
    results = []
    features: dict[int, bytes] = {}
    with database.transaction():
        for record in records:
            if not are_frames and "#t=" in record.file_stat.path:
                database.execute(load_query("videos", "displace_frame"), (record.file_stat.path,))
            image_id, outcome = _write_image(database, record)
            results.append((image_id, outcome))
            if outcome != "unchanged":
                features[image_id] = record.features
            write_extracted_rows(database, image_id, record.attributes.rows, is_new=outcome == "added")
        if features:
            _write_feature_tables(database, features)
    return results


def write_extracted_rows(database: Database, image_id: int, rows: ExtractedRows, is_new: bool = False) -> None:
    """Replace the rows of `image_id` for each extractor whose main table is in `rows`. Call within a transaction.

    `is_new` means that the image was just inserted, so it has no rows to delete.
    """
    for extractor in EXTRACTORS.values():
        if extractor.main_table in rows and not is_new:
            _delete_extracted_rows(database, image_id, extractor)
    for table, table_rows in rows.items():
        for row in table_rows:
            sql = load_query("extractors", "insert_row").format(table=table, placeholders=", ?" * len(row))
            database.execute(sql, (image_id, *row))


def replace_features(database: Database, image_id: int, attributes: ImageAttributes, features: bytes) -> bool:
    """Store a new decoding of the unchanged original of `image_id`, and return True if the features differ.

    The custom channels are kept. The model channels are dropped if the pixels differ. Call within a transaction.
    """
    write_extracted_rows(database, image_id, attributes.rows)
    ((_, stored_features),) = read_feature_rows(database, [image_id])
    if _merge_stored_sections(database, image_id, features) == stored_features:
        return False
    if isinstance(stored_features, bytes) and blob.is_valid_blob(stored_features):
        sections = read_sections(stored_features)
        features = update_sections(features, {name: sections.get(name) for name in read_custom_channels(database)})
    database.execute(
        load_query("metadata", "replace_features"), (attributes.width, attributes.height, features, image_id)
    )
    database.execute(load_query("ingest", "delete_clusters"), (image_id,))
    _write_feature_tables(database, {image_id: features})
    return True


def _delete_extracted_rows(database: Database, image_id: int, extractor: Extractor) -> None:
    for table in extractor.tables:
        database.execute(load_query("extractors", "delete_rows").format(table=table), (image_id,))
    database.execute(load_query("extractors", "clear_outdated"), (image_id, extractor.name))


def _write_image(database: Database, record: ImageRecord) -> tuple[int, WriteOutcome]:
    file_stat, attributes, features = record
    columns = {**file_stat._asdict(), **attributes._asdict(), "features": features}
    # Not an upsert, which consumes an id even when it only updates.
    rows = database.fetch_rows(load_query("ingest", "select_untrashed_image_by_path"), (file_stat.path,))
    if not rows:
        if database.fetch_rows(load_query("ingest", "select_image_by_path"), (file_stat.path,)):
            database.execute(load_query("ingest", "displace_row"), (file_stat.path,))
        return database.fetch_value(load_query("ingest", "insert_image"), columns), "added"
    image_id, stored_hash = rows[0]
    columns["id"] = image_id
    if file_stat.mtime_ns is not None and stored_hash == attributes.hash:
        # Keep the stored features, which may have optional channels.
        database.execute(load_query("ingest", "update_file_columns"), columns)
        database.execute(load_query("ingest", "set_date"), columns)
        return image_id, "unchanged"
    columns["features"] = _merge_stored_sections(database, image_id, features)
    database.execute(load_query("ingest", "replace_image"), columns)
    database.execute(load_query("ingest", "delete_clusters"), (image_id,))
    for extractor in EXTRACTORS.values():
        _delete_extracted_rows(database, image_id, extractor)
    return image_id, "changed"


def _merge_stored_sections(database: Database, image_id: int, features: bytes) -> bytes:
    """Return `features` with the stored optional channels of `image_id` added, if the pixels are unchanged.

    This applies after a metadata edit, and when the same image is added again.
    """
    ((_, stored_features),) = read_feature_rows(database, [image_id])
    if not (isinstance(stored_features, bytes) and blob.is_valid_blob(stored_features)):
        return features
    merged = update_sections(stored_features, read_sections(features))
    # The features contain pixel counts per color, so equal features imply the same image.
    return merged if merged == update_sections(features, read_sections(merged)) else features


def _write_feature_tables(database: Database, features: Mapping[int, bytes]) -> None:
    """Write the clusters and centroids in `features` to their tables, for SQL clients without sqlcbir."""
    clusters = [
        (image_id, rank, *cluster)
        for image_id, image_features in features.items()
        for rank, cluster in enumerate(blob.read_clusters(image_features).tolist(), start=1)
    ]
    hex_colors = format_luv_as_hex([cluster[2:5] for cluster in clusters])
    database.execute_many(
        load_query("ingest", "insert_cluster"),
        [(*cluster, hex_color) for cluster, hex_color in zip(clusters, hex_colors, strict=True)],
    )
    database.execute_many(
        load_query("ingest", "write_centroids"),
        [
            (image_id, *blob.read_centroid_distances(image_features).tolist())
            for image_id, image_features in features.items()
        ],
    )
