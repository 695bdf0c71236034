"""Trains and stores the vector quantization (VQ) codebook, and maintains each image's `vq_code`."""

import hashlib
from dataclasses import dataclass

import numpy as np

from sqlcbir.arrays import Float32Array, Int64Array
from sqlcbir.descriptors.codebook import find_nearest_codes, train_codebook
from sqlcbir.descriptors.histogram import decode_histograms
from sqlcbir.descriptors.serialization import blob
from sqlcbir.errors import DatabaseError
from sqlcbir.results import CodebookInfo
from sqlcbir.store.chunks import read_version_tokens
from sqlcbir.store.database import Database, Row
from sqlcbir.store.images import parse_ids, read_feature_rows
from sqlcbir.store.queries import load_query
from sqlcbir.store.schema import read_meta, write_meta

DEFAULT_BIN_COUNT = 1024
DEFAULT_CODEWORD_COUNT = 256
MAX_CODEWORD_COUNT = 4096
# About 80 images per codeword. A larger sample barely changes the codewords, so this bounds the cost of training.
_MAX_TRAINING_SAMPLE_SIZE = 20_000


@dataclass(frozen=True)
class Codebook:
    """The codewords, and the SHA-256 digest that identifies them."""

    codewords: Float32Array  # (size, bins)
    digest: str

    def decode_histograms(self, blobs: list[bytes]) -> Float32Array:
        """Return the colour histograms of the feature `blobs`, as float32 (len(blobs), bin count)."""
        return _decode_blob_histograms(blobs, self.codewords.shape[1])

    def assign_codes(self, blobs: list[bytes]) -> list[int]:
        """Return the index of the nearest codeword for each of the feature `blobs`."""
        codes: list[int] = find_nearest_codes(self.decode_histograms(blobs), self.codewords).tolist()
        return codes


def read_codebook(database: Database, cached: Codebook | None = None) -> Codebook | None:
    """Return the stored codebook, or None. If its digest equals that of `cached`, return `cached` without a read."""
    digest = read_meta(database, "codebook_digest")
    if cached is not None and cached.digest == digest:
        return cached
    codewords = [codeword for (codeword,) in database.fetch_rows(load_query("codebook", "select_codewords"))]
    if not codewords:
        return None
    if {len(codeword) if isinstance(codeword, bytes) else 0 for codeword in codewords} not in ({1024}, {2048}, {4096}):
        raise DatabaseError("cbir_codebook is damaged. Make a new one with `sqlcbir train DB`.")
    # Column-major, which is the access order of the nearest-codeword kernel.
    return Codebook(np.frombuffer(b"".join(codewords), "<f4").reshape(len(codewords), -1).copy(order="F"), digest)


def train_and_store_codebook(
    database: Database, bin_count: int | None = None, codeword_count: int | None = None
) -> CodebookInfo:
    """Train a codebook, and replace the stored codebook and every image's code in one transaction.

    An explicit `bin_count` or `codeword_count` is stored and applies to later training. Return the "bins", "size" and
    "images" of the result.
    """
    bin_count = bin_count or read_meta(database, "codebook_bins") or DEFAULT_BIN_COUNT
    codeword_count = codeword_count or read_meta(database, "codebook_size")
    with database.snapshot():
        ids = parse_ids(database.fetch_value(load_query("codebook", "select_image_ids")))
        sample_ids = (
            ids
            if len(ids) <= _MAX_TRAINING_SAMPLE_SIZE
            else np.random.default_rng(0).choice(ids, _MAX_TRAINING_SAMPLE_SIZE, replace=False)
        )
        _, blobs = _filter_valid_features(read_feature_rows(database, sample_ids.tolist()))
    if not blobs:
        raise DatabaseError("There are no images to train on. Add some with `sqlcbir ingest DB DIRECTORY`.")
    codewords = train_codebook(
        _decode_blob_histograms(blobs, bin_count), codeword_count or _choose_codebook_size(len(ids))
    ).astype("<f4")
    codebook = Codebook(codewords, hashlib.sha256(codewords.tobytes()).hexdigest())

    # Encode before taking the write lock. Under the lock, only the chunks that have changed since are encoded again.
    codes_by_version = {
        (chunk_index, token): _encode_chunk(database, codebook, chunk_index)
        for chunk_index, token in read_version_tokens(database)
    }
    with database.transaction():
        database.execute(load_query("codebook", "delete_codewords"))
        database.execute_many(
            load_query("codebook", "insert_codeword"), enumerate(codeword.tobytes() for codeword in codewords)
        )
        for chunk_index, token in read_version_tokens(database):
            if (codes := codes_by_version.get((chunk_index, token))) is None:
                codes = _encode_chunk(database, codebook, chunk_index)
            database.execute_many(load_query("codebook", "set_code"), codes.tolist())
        for key, value in (
            ("bins", bin_count),
            ("size", codeword_count),
            ("images", len(ids)),
            ("digest", codebook.digest),
        ):
            write_meta(database, f"codebook_{key}", value)
    return {"bins": bin_count, "size": len(codewords), "images": len(ids)}


def retrain_or_clear_codebook(database: Database) -> None:
    """Retrain the codebook, or delete it if there are no images."""
    if database.fetch_value(load_query("store", "count_images")):
        train_and_store_codebook(database)
        return
    with database.transaction():
        database.execute(load_query("codebook", "delete_codewords"))
        write_meta(database, "codebook_digest", None)


def update_codes(database: Database) -> None:
    """Train if there is no codebook or the collection has doubled; otherwise assign codes to the new images."""
    if not database.fetch_value(load_query("codebook", "has_rows_without_code")):
        return
    codebook = read_codebook(database)
    trained_image_count = read_meta(database, "codebook_images") or 0
    if codebook is None or database.fetch_value(load_query("store", "count_images")) >= 2 * trained_image_count:
        train_and_store_codebook(database)
        return
    last_id = 0
    while True:
        with database.transaction():
            rows = database.fetch_rows(load_query("codebook", "select_rows_without_code"), (last_id,))
            codebook = read_codebook(database, codebook)  # Another process may have trained meanwhile.
            if not rows or codebook is None:
                return
            database.execute_many(load_query("codebook", "set_code"), _encode_rows(codebook, rows).tolist())
            last_id, _ = rows[-1]


def _choose_codebook_size(image_count: int) -> int:
    """Return Sun and Wu's codebook size, or the largest smaller power of two that leaves three images per cell."""
    return min(DEFAULT_CODEWORD_COUNT, 1 << max(0, (image_count // 3).bit_length() - 1))


def _encode_chunk(database: Database, codebook: Codebook, chunk_index: int) -> Int64Array:
    return _encode_rows(codebook, database.fetch_rows(load_query("chunks", "select_features"), {"chunk": chunk_index}))


def _encode_rows(codebook: Codebook, rows: list[Row]) -> Int64Array:
    """Return (code, id) for each valid row of the (id, features) `rows`, as int64 (row count, 2)."""
    ids, blobs = _filter_valid_features(rows)
    return np.array([codebook.assign_codes(blobs) if blobs else [], ids], np.int64).T


def _filter_valid_features(rows: list[Row]) -> tuple[list[int], list[bytes]]:
    """Return the ids and blobs of the valid `rows`. A search reports a corrupt row; it must not fail an ingest."""
    valid_rows = [
        (image_id, features)
        for image_id, features in rows
        if isinstance(features, bytes) and blob.is_valid_blob(features)
    ]
    return [image_id for image_id, _ in valid_rows], [features for _, features in valid_rows]


def _decode_blob_histograms(blobs: list[bytes], bin_count: int) -> Float32Array:
    return decode_histograms([blob.read_histogram(features) for features in blobs], bin_count)
