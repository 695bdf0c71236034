"""The in-memory index of a collection's keypoints and fingerprints, which generates candidate matches."""

from collections.abc import Callable, Iterator, Mapping, Set
from itertools import batched

import numpy as np

from sqlcbir.arrays import BoolArray, Int16Array, Int64Array, UInt8Array
from sqlcbir.descriptors.fingerprint import ToneField
from sqlcbir.descriptors.keypoints import serialization
from sqlcbir.descriptors.keypoints.tiles import TileBox, unpack_tiles
from sqlcbir.descriptors.serialization import blob
from sqlcbir.matching.fingerprint import MAX_COPY_TONE_DIFFERENCE, compare_fingerprints
from sqlcbir.matching.keypoints import inverted_index
from sqlcbir.matching.keypoints.geometric_verification import KeypointCandidate, find_keypoint_candidates
from sqlcbir.matching.keypoints.inverted_index import KeypointHits, KeypointProbes
from sqlcbir.search.feature_index import FeatureChunk, FeatureIndex
from sqlcbir.store.chunks import read_chunk_features
from sqlcbir.store.database import Database
from sqlcbir.store.queries import load_query
from sqlcbir.store.schema import fetch_compatible_rows, require_collection

_TILE_ARRAY_NAMES = {"tile_ids", "tile_boxes", "tile_tables", "untiled_ids"}
_ARRAY_NAMES = inverted_index.INDEX_ARRAY_NAMES | _TILE_ARRAY_NAMES | {"ids", "fingerprints", "tones"}


class DedupIndex:
    """A snapshot of the stored keypoints and fingerprints.

    `image_ids` is sorted. `has_keypoints`, `is_indexed` and every `image_mask` argument are boolean arrays with one
    element per id. An image is indexed if it has keypoints, and also tiles if it is long.

    The rows of the keypoint tables are the images in the order of `image_ids`, followed by the tiles of long images.
    """

    def __init__(self, database: Database, index: FeatureIndex) -> None:
        with database.snapshot():
            require_collection(database)
            self._chunks = index.load_chunks(database, _ARRAY_NAMES, _read_chunk)
        self.image_ids, self._tile_ids, untiled_ids = (
            np.concatenate([np.empty(0, np.int64), *(chunk[name] for chunk in self._chunks)])
            for name in ("ids", "tile_ids", "untiled_ids")
        )
        self._row_ids = np.concatenate([self.image_ids, self._tile_ids])
        self._tile_boxes = np.concatenate([np.empty((0, 4)), *(chunk["tile_boxes"] for chunk in self._chunks)])
        self._tables = [*self._chunks, *(table for chunk in self._chunks for table in chunk["tile_tables"])]
        self._row_sizes = np.concatenate([np.empty((0, 2), np.uint16), *(table["frames"] for table in self._tables)])
        self.has_keypoints: BoolArray = self._row_sizes[: len(self.image_ids), 0] > 0
        self.is_indexed = self.has_keypoints.copy()
        self.is_indexed[self.image_ids.searchsorted(untiled_ids)] = False

    def is_selected(self, image_id: int, image_mask: BoolArray) -> bool:
        """Return True if `image_id` is in the index and `image_mask` selects it."""
        index = self.image_ids.searchsorted(image_id)
        return bool(index < len(self.image_ids) and self.image_ids[index] == image_id and image_mask[index])

    def find_keypoint_candidates(
        self, probes: KeypointProbes, image_mask: BoolArray, min_inlier_count: int
    ) -> list[tuple[int, KeypointCandidate]]:
        """Return (image id, candidate) for the images that match `probes`, strongest first.

        Each is selected by `image_mask`, and has at least `min_inlier_count` geometrically consistent keypoints.
        """
        hits = inverted_index.find_hits(self._tables, self._make_row_mask(image_mask), probes)
        return self.verify_hits(hits, probes, min_inlier_count)

    def find_keypoint_candidates_batch(
        self, probes: Mapping[int, KeypointProbes], image_mask: BoolArray, min_inlier_count: int
    ) -> Iterator[tuple[int, list[tuple[int, KeypointCandidate]]]]:
        """Yield each image id in `probes` with its `find_keypoint_candidates` result, without self-matches."""
        for image_id, hits in self.find_hits_batch(probes, image_mask).items():
            yield image_id, self.verify_hits(hits, probes[image_id], min_inlier_count, image_id.__eq__)

    def find_hits_batch(self, probes: Mapping[int, KeypointProbes], image_mask: BoolArray) -> dict[int, KeypointHits]:
        """Map each image id in `probes` to its hits among the images that `image_mask` selects. It releases the GIL."""
        if not probes:
            return {}
        image_indexes = self.image_ids.searchsorted(list(probes)).tolist()
        row_mask = self._make_row_mask(image_mask)
        hits = inverted_index.find_hits_batch(self._tables, row_mask, list(probes.values()), image_indexes)
        return dict(zip(probes, hits, strict=True))

    def verify_hits(
        self,
        hits: KeypointHits,
        probes: KeypointProbes,
        min_inlier_count: int,
        is_excluded: Callable[[int], bool] | None = None,
    ) -> list[tuple[int, KeypointCandidate]]:
        """Return (image id, candidate) for the `hits` of `probes`, strongest first, unless the id `is_excluded`."""
        is_row_excluded = (lambda row: is_excluded(self._row_ids.item(row))) if is_excluded else None
        candidates = find_keypoint_candidates(hits, probes, self._row_sizes, min_inlier_count, is_row_excluded)
        return [(self._row_ids.item(candidate.image_index), self._resolve_tile(candidate)) for candidate in candidates]

    def _make_row_mask(self, image_mask: BoolArray) -> BoolArray:
        """Return `image_mask` extended to the rows of the tiles."""
        return np.concatenate([image_mask, image_mask[self.image_ids.searchsorted(self._tile_ids)]])

    def _resolve_tile(self, candidate: KeypointCandidate) -> KeypointCandidate:
        """Return `candidate` with a homography from its whole image, if it is that of a tile."""
        tile_index = candidate.image_index - len(self.image_ids)
        if tile_index < 0:
            return candidate
        image_to_tile = np.linalg.inv(TileBox(*self._tile_boxes[tile_index]).make_transform())
        return candidate._replace(homography=candidate.homography @ image_to_tile)

    def find_fingerprint_candidates(
        self, fingerprint: UInt8Array, image_mask: BoolArray, min_similarity: float
    ) -> list[int]:
        """Return the ids of the candidate full-frame copies of `fingerprint`, most similar first.

        Each is selected by `image_mask`, and has a fingerprint similarity of at least `min_similarity`.
        """
        tone, offset = _extract_tones(fingerprint[None]), 0
        ids, fingerprints = [self.image_ids[:0]], [fingerprint[None]]
        for chunk in self._chunks:
            brightness_mask, contrast_mask = np.abs(chunk["tones"] - tone) <= MAX_COPY_TONE_DIFFERENCE
            tone_indexes = np.flatnonzero(
                brightness_mask & contrast_mask & image_mask[offset : offset + len(brightness_mask)]
            )
            ids.append(chunk["ids"][tone_indexes])
            fingerprints.append(chunk["fingerprints"][tone_indexes])
            offset += len(brightness_mask)
        candidate_indexes = np.arange(1, sum(map(len, fingerprints)))
        scores, _ = compare_fingerprints(
            np.concatenate(fingerprints), np.zeros_like(candidate_indexes), candidate_indexes
        )
        similar_indexes = np.flatnonzero(scores >= min_similarity)
        return list(np.concatenate(ids)[similar_indexes[np.argsort(-scores[similar_indexes], kind="stable")]].tolist())


def _read_chunk(database: Database, chunk_number: int, array_names: Set[str]) -> FeatureChunk:
    """Read all index arrays of chunk `chunk_number`. An image with a corrupt keypoint blob is left unindexed."""
    ids, blobs = read_chunk_features(database, chunk_number)
    fingerprints = blob.stack_parts(blobs, blob.FINGERPRINT_SLICE)
    del blobs
    blobs_by_id: dict[int, bytes] = dict(
        fetch_compatible_rows(database, load_query("dedup", "select_chunk_keypoints"), {"chunk": chunk_number})
    )
    keypoint_blobs = [blobs_by_id.pop(image_id, None) for image_id in ids.tolist()]
    table = inverted_index.build_index_table(
        [data if serialization.is_valid_keypoint_blob(data) else None for data in keypoint_blobs]
    )
    tile_arrays = _read_tiles(database, chunk_number, ids)
    return {"ids": ids, "fingerprints": fingerprints, "tones": _extract_tones(fingerprints), **table, **tile_arrays}


def _read_tiles(database: Database, chunk_number: int, image_ids: Int64Array) -> FeatureChunk:
    """Read the arrays `_TILE_ARRAY_NAMES` of chunk `chunk_number`, which holds `image_ids`.

    "tile_ids" and "tile_boxes" have each tile's image id and box. "tile_tables" is an object array of their keypoint
    tables. "untiled_ids" has the long images without valid tiles.
    """
    params = {"chunk": chunk_number}
    id_rows = database.fetch_rows(load_query("dedup", "select_chunk_long_ids"), params)
    long_ids = np.intersect1d(image_ids, np.array(id_rows, np.int64))
    blobs_by_id: dict[int, object] = dict(
        fetch_compatible_rows(database, load_query("dedup", "select_chunk_tiles"), params)
    )
    tiles = [(image_id, *tile) for image_id in long_ids.tolist() for tile in unpack_tiles(blobs_by_id.get(image_id))]
    tile_ids = np.array([image_id for image_id, _, _ in tiles], np.int64)
    blob_batches = batched((keypoints for _, _, keypoints in tiles), inverted_index.MAX_TABLE_ROWS, strict=False)
    return {
        "tile_ids": tile_ids,
        "tile_boxes": np.reshape([box for _, box, _ in tiles], (-1, 4)),
        "tile_tables": np.array([inverted_index.build_index_table(blobs) for blobs in blob_batches], object),
        "untiled_ids": np.setdiff1d(long_ids, tile_ids),
    }


def _extract_tones(fingerprints: UInt8Array) -> Int16Array:
    """Return the brightness and contrast of `n` fingerprints, as an int16 array of shape (2, n)."""
    return np.ascontiguousarray(fingerprints.view(np.int8)[:, [ToneField.BRIGHTNESS, ToneField.CONTRAST]].T, np.int16)
