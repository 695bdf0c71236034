"""Finds the stored images that a query image is a copy of, is cropped from, or contains.

Content hashes, fingerprints and keypoints only generate candidates. `classify_pair` verifies each candidate.
"""

import logging
import math
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

import numpy as np

from sqlcbir.arrays import BoolArray, Int64Array
from sqlcbir.dedup.grouping.random_projection import RandomProjector
from sqlcbir.dedup.image_loader import ImageLoader, StoredImage
from sqlcbir.dedup.index import DedupIndex
from sqlcbir.dedup.lookup.results import LookupMatch, LookupResult, PixelRegion, format_unchecked_warning
from sqlcbir.dedup.video.lookup import resolve_frame_matches
from sqlcbir.dedup.video.stored_video import StoredVideo, load_videos_by_size
from sqlcbir.descriptors.keypoints.tiles import TileBox
from sqlcbir.descriptors.orientation import ORIENTATIONS, invert_orientation
from sqlcbir.errors import ImageError, OptionError
from sqlcbir.filesystem.source_files import FileAllowlist, SourceFile, SourceFileResolver
from sqlcbir.imaging.decode import ImageSource
from sqlcbir.imaging.loader import read_image_bytes
from sqlcbir.matching.embedded_photos import find_photo_boxes
from sqlcbir.matching.image_handles import ImageHandle, QueryImage, build_stored_query, read_query_image
from sqlcbir.matching.keypoints.geometric_verification import KeypointCandidate
from sqlcbir.matching.keypoints.inverted_index import KeypointProbes
from sqlcbir.matching.keypoints.ransac import Matrix
from sqlcbir.matching.match_kind import MATCH_KINDS
from sqlcbir.matching.partial_match import MatchResult
from sqlcbir.matching.pixels.alignment import project_points
from sqlcbir.matching.verification import MIN_FINGERPRINT_SIMILARITY, classify_pair, compare_full_frames
from sqlcbir.search.feature_index import FeatureIndex
from sqlcbir.search.filter import select_matching_ids
from sqlcbir.store.database import Database
from sqlcbir.store.images import read_statuses
from sqlcbir.store.linked_tables.records import find_stale_ids, read_records, resolve_keys
from sqlcbir.store.linked_tables.source import read_sources
from sqlcbir.store.queries import load_query
from sqlcbir.store.videos import read_sibling_frames
from sqlcbir.validation import MAX_INTEGER, parse_integer

_MAX_FINGERPRINT_CANDIDATES = 5000
# Candidates are ranked best first, so the rest are skipped after this many failed comparisons.
_MAX_FAILED_COMPARISONS = 4
_MAX_SHOT_MATCHES = 8
_MAX_KEYPOINT_CANDIDATES = 50
_MIN_RELIABLE_INLIERS = 6  # Fewer inliers than this often occur by chance.
_MIN_BOX_INLIERS = 4  # For a part of the query. Each part is another chance of a false match.


class LookupSession:
    """Runs any number of lookups against one snapshot of the index."""

    def __init__(self, loader: ImageLoader, dedup_index: DedupIndex) -> None:
        self._loader, self._dedup_index = loader, dedup_index
        self._image_mask: BoolArray = ~np.isin(dedup_index.image_ids, find_stale_ids(loader.database))

    def restrict_to_ids(self, image_ids: Int64Array) -> None:
        """Restrict all later matches to the stored images in `image_ids`."""
        self._image_mask &= np.isin(self._dedup_index.image_ids, image_ids)

    def find_matches(self, query: QueryImage) -> LookupResult:
        """Return the stored images that match `query`."""
        return self._find_matches(query, self._image_mask)

    def find_matches_by_id(self, image_id: object) -> LookupResult:
        """Return the matches of the stored image `image_id`, except itself and its video, or raise `OptionError`."""
        image_id = parse_integer(image_id, "the id", -MAX_INTEGER)
        images = self._loader.load_images([image_id])
        if not images:
            raise OptionError(f"There is no image with the id {image_id}. The ids are in cbir_images.")
        own_ids = [image_id, *read_sibling_frames(self._loader.database, [image_id])]
        return self._find_matches(
            build_stored_query(images[0]), self._image_mask & ~np.isin(self._dedup_index.image_ids, own_ids)
        )

    def read_file(self, path: str) -> tuple[SourceFile, bytes]:
        """Return the file at `path` and its content. Raise `ImageError` if it is unreadable or is the database."""
        with suppress(OSError, ValueError):  # `read_image_bytes` reports these errors below.
            if self._loader.file_resolver.find_denial_reason(path, os.stat(path)) == "database":
                raise ImageError(f"{path} is the database.")
        content = read_image_bytes(path)
        try:
            return SourceFile.from_path(path), content
        except OSError:
            raise ImageError(f"{path} was moved or deleted while it was being read.") from None

    def find_identical(self, size: int, content_hash: bytes) -> list[StoredImage]:
        """Return the stored images whose files had this `size` and `content_hash`."""
        return self._load_by_content(size, content_hash, self._image_mask)

    def find_videos(self, size: int) -> list[StoredVideo]:
        """Return the stored videos whose files had this `size`."""
        videos = load_videos_by_size(self._loader, size)
        return [video for video in videos if self._dedup_index.is_selected(video.id, self._image_mask)]

    def find_copies(self, query: QueryImage) -> Iterator[StoredImage]:
        """Yield the stored images that are full-frame copies of `query`."""
        state = _LookupState(self._loader, query)
        state.verify_fingerprint_candidates(
            self._dedup_index.find_fingerprint_candidates(
                query.fingerprint, self._image_mask, MIN_FINGERPRINT_SIMILARITY
            )
        )
        for image, match_result in state.match_results:
            yield from self._load_identical(image, self._image_mask) if match_result.kind == "copy" else ()

    def _find_matches(self, query: QueryImage, image_mask: BoolArray) -> LookupResult:
        dedup_index, state = self._dedup_index, _LookupState(self._loader, query)
        for image in self._load_by_content(query.size, query.hash, image_mask)[:1]:
            state.record_match(image, MatchResult("identical", 1.0, 0))
        state.verify_fingerprint_candidates(
            dedup_index.find_fingerprint_candidates(query.fingerprint, image_mask, MIN_FINGERPRINT_SIMILARITY)
        )
        if dedup_index.has_keypoints.any() and query.probes:
            state.verify_keypoint_candidates(
                dedup_index.find_keypoint_candidates(query.probes, image_mask, min_inlier_count=3)
            )
            for box, window_probes in query.window_probes:
                state.verify_keypoint_candidates(self._find_box_candidates(box, window_probes, image_mask))
            self._match_embedded_photos(state, image_mask)
            if not state.has_photo and (probes := query.extract_crop_probes()):
                state.verify_keypoint_candidates(
                    dedup_index.find_keypoint_candidates(probes, image_mask, min_inlier_count=2)
                )
        photo_results, frame_matches = resolve_frame_matches(
            self._loader,
            state.query,
            state.match_results,
            state.candidates,
            lambda image_id: dedup_index.is_selected(image_id, image_mask),
        )
        frame_fields = {match.video.id: match.get_match_fields() for match in frame_matches}
        matched_images = [
            (identical_image, match_result)
            for image, match_result in photo_results
            for identical_image in self._load_identical(image, image_mask)
        ] + [(match.video, match.result) for match in frame_matches]
        image_ids = [image.id for image, _ in matched_images]
        statuses = read_statuses(self._loader.database, image_ids) if image_ids else {}
        records = read_records(self._loader.database, image_ids)
        matches = [
            replace(
                _build_match(image, query, match_result),
                file_status=_merge_file_status(statuses.get(image.id), image.check_file_status()),
                **records.get_match_fields(image.id) | frame_fields.get(image.id, {}),
            )
            for image, match_result in matched_images
            if image.id not in records.stale_ids
        ]
        result = LookupResult(
            sorted(matches, key=lambda match: (MATCH_KINDS.index(match.kind), -match.score, match.id))
        )
        # A query without pixels cannot be verified against any stored image.
        unchecked_mask = image_mask & ~dedup_index.is_indexed if query.load_preview() else image_mask
        result.unchecked = int(np.count_nonzero(unchecked_mask)) + state.unverifiable_count
        return result

    def _match_embedded_photos(self, state: _LookupState, image_mask: BoolArray) -> None:
        """Look up each unmatched photo in a screenshot or a collage on its own, at a higher resolution."""
        preview = state.query.load_preview()
        if not preview or state.query.window_probes or state.has_full_frame_match:
            return
        if state.query.pixel_count < 1.5 * math.prod(preview.grayscale.size):  # There is no finer detail to probe.
            return
        boxes = [box for box in find_photo_boxes(preview.grayscale) if not state.is_matched(box.center)]
        if boxes:
            state.query = state.query.load_detailed_query()
        for box in boxes:
            if probes := state.query.extract_box_probes(box):
                state.verify_keypoint_candidates(self._find_box_candidates(box, probes, image_mask))

    def _find_box_candidates(
        self, box: TileBox, probes: KeypointProbes, image_mask: BoolArray
    ) -> list[tuple[int, KeypointCandidate]]:
        """Return the candidates for the `probes` of the query's `box`, with homographies to the whole query."""
        candidates = self._dedup_index.find_keypoint_candidates(probes, image_mask, _MIN_BOX_INLIERS)
        return [
            (image_id, candidate._replace(homography=box.make_transform() @ candidate.homography))
            for image_id, candidate in candidates
        ]

    def _load_identical(self, image: StoredImage, image_mask: BoolArray) -> list[StoredImage]:
        """Return `image` and the other rows with its content hash. They share one match result."""
        return self._load_by_content(image.size, image.hash, image_mask, loaded_image=image) or [image]

    def _load_by_content(
        self,
        size: int | None,
        content_hash: bytes | None,
        image_mask: BoolArray,
        loaded_image: StoredImage | None = None,
    ) -> list[StoredImage]:
        """Load the rows in `image_mask` with `size` and `content_hash`. Reuse `loaded_image` if it is the only row."""
        rows = self._loader.database.fetch_rows(load_query("dedup", "select_ids_by_content"), (size, content_hash))
        image_ids = [image_id for (image_id,) in rows if self._dedup_index.is_selected(image_id, image_mask)]
        return (
            [loaded_image]
            if loaded_image and image_ids == [loaded_image.id]
            else self._loader.load_images(image_ids, thumbnails=False)
        )


def _merge_file_status(stored_status: str | None, current_status: str | None) -> str | None:
    """Prefer `current_status`, unless `stored_status` is "offline": only ingest can tell that from "missing"."""
    return stored_status if stored_status == "offline" else current_status or stored_status


class _LookupState:
    """Accumulates the match results of one query. Only one row per content hash is compared."""

    def __init__(self, loader: ImageLoader, query: QueryImage) -> None:
        self.match_results: list[tuple[StoredImage, MatchResult]] = []
        self.candidates: list[tuple[int, KeypointCandidate]] = []  # All that were offered, by image id.
        self.has_photo = False  # True after a match of any kind but "shot".
        self.unverifiable_count = 0  # Keypoint candidates that have no pixels to compare.
        self._loader, self.query = loader, query
        self._classified_content_keys: set[bytes | int] = set()  # Content hashes, or ids of rows without one.

    def record_match(self, image: StoredImage, match_result: MatchResult) -> None:
        self._classified_content_keys.add(image.hash or image.id)
        self.match_results.append((image, match_result))
        self.has_photo |= match_result.kind != "shot"

    @property
    def has_full_frame_match(self) -> bool:
        """True if a stored image is identical to the query, or a copy of it."""
        return any(match_result.kind in ("identical", "copy") for _, match_result in self.match_results)

    def is_matched(self, point: Matrix) -> bool:
        """Return True if `point`, in the query's normalized coordinates, lies within a match other than a shot."""
        outlines = (match_result.outlines[1] for _, match_result in self.match_results if match_result.kind != "shot")
        return any(((outline.min(axis=0) <= point) & (point <= outline.max(axis=0))).all() for outline in outlines)

    def verify_fingerprint_candidates(self, image_ids: list[int]) -> None:
        """Compare the query as a full frame with `image_ids`, which are ranked best first, and record the matches."""
        rank_by_id = {image_id: rank for rank, image_id in enumerate(image_ids[:_MAX_FINGERPRINT_CANDIDATES])}
        images = sorted(self._loader.load_images(rank_by_id), key=lambda image: rank_by_id[image.id])
        # Among rows with one content hash, prefer a row whose file is available.
        images_by_content_key = {
            image.hash or image.id: image for image in sorted(images, key=lambda image: (bool(image.file), -image.id))
        }
        images = [image for image in images if images_by_content_key[image.hash or image.id] is image]
        failure_count = 0
        for image in self._sort_by_distance(images) if len(images) > _MAX_FAILED_COMPARISONS else images:
            if (
                failure_count < _MAX_FAILED_COMPARISONS
                and (image.hash or image.id) not in self._classified_content_keys
            ):
                comparison = compare_full_frames(image, self.query)
                if match_result := classify_pair(image, self.query, full_frame=comparison):
                    self.record_match(image, match_result)
                elif comparison.relation == "different_content":
                    self._classified_content_keys.add(image.hash or image.id)
                failure_count += comparison.relation != "copy"

    def verify_keypoint_candidates(self, candidates: list[tuple[int, KeypointCandidate]]) -> None:
        """Verify the (image id, candidate) pairs in `candidates`, ranked best first, and record the matches."""
        self.candidates += candidates
        failure_count = shot_count = 0
        for image_id, candidate in candidates[:_MAX_KEYPOINT_CANDIDATES]:
            if failure_count == _MAX_FAILED_COMPARISONS or shot_count == _MAX_SHOT_MATCHES:
                break
            if candidate.inlier_count < _MIN_RELIABLE_INLIERS and self.has_photo and not self._is_other_part(candidate):
                continue
            for image in self._loader.load_images([image_id]):
                if (image.hash or image.id) in self._classified_content_keys:
                    continue
                match_result = classify_pair(image, self.query, candidate)
                if match_result:
                    self.record_match(image, match_result)
                    shot_count += match_result.kind == "shot"
                elif image.load_preview() is None:
                    self._classified_content_keys.add(image.hash or image.id)
                    self.unverifiable_count += candidate.inlier_count >= _MIN_RELIABLE_INLIERS
                else:
                    failure_count += 1

    def _is_other_part(self, candidate: KeypointCandidate) -> bool:
        """Return True if the weak `candidate` may be another photo of a collage: it lies in an unmatched region."""
        (center,) = project_points(candidate.homography, np.array([(0.5, 0.5)]))
        is_inside = bool(((center > 0) & (center < 1)).all())
        return candidate.inlier_count >= _MIN_BOX_INLIERS and is_inside and not self.is_matched(center)

    def _sort_by_distance(self, images: list[StoredImage]) -> list[StoredImage]:
        """Sort `images` by the random-projection distance of their pixels from the query.

        Forms from one template have nearly equal fingerprints, and white icons also have equal thumbnails.
        """
        query_preview = self.query.load_preview()
        if query_preview is None:
            return images
        projector = RandomProjector(query_preview)

        def compute_distance(image: StoredImage) -> float:
            decoded_image = (query_preview.alpha and image.load_high_res(256)) or image.load_preview()
            return float(np.square(projector.project_image(decoded_image)).sum()) if decoded_image else np.inf

        return sorted(images, key=compute_distance)


@contextmanager
def open_lookup_session(
    database: Database,
    index: FeatureIndex,
    originals: FileAllowlist,
    where: object = None,
    params: object = None,
    table: object = None,
) -> Iterator[LookupSession]:
    """Open a session over the images in `table` that satisfy `where` with `params`.

    `originals` specifies which source files may be read.
    """
    with closing(ImageLoader(database, SourceFileResolver(database.file, originals))) as loader:
        session = LookupSession(loader, DedupIndex(database, index))
        if (image_ids := select_matching_ids(database, table, where, params)) is not None:
            session.restrict_to_ids(image_ids)
        yield session


def look_up_image(
    database: Database,
    index: FeatureIndex,
    originals: FileAllowlist,
    image: ImageSource | None,
    id: object = None,
    key: object = None,
    **filter_options: object,
) -> LookupResult:
    """Look up exactly one of `image`, or the stored image with `id` or the record `key`.

    `filter_options` are passed to `open_lookup_session`. Log a warning if the photo is not found and some stored images
    could not be checked.
    """
    if sum(argument is not None for argument in (image, id, key)) != 1:
        raise OptionError("Give either an image to look up, or the id or the key of a stored one.")
    with open_lookup_session(database, index, originals, **filter_options) as session:
        if key is not None:
            result = session.find_matches_by_id(
                resolve_keys(database, read_sources(database), filter_options.get("table"), [key])[0]
            )
        elif image is None:
            result = session.find_matches_by_id(id)
        elif isinstance(image, str | os.PathLike):
            result = session.find_matches(
                read_query_image(session.read_file(os.fsdecode(image))[1], os.fsdecode(image))
            )
        else:
            result = session.find_matches(read_query_image(image))
    if result.unchecked and not result.has_photo:
        logging.getLogger("sqlcbir").warning(format_unchecked_warning(result.unchecked))
    return result


def _build_match(image: StoredImage, query: QueryImage, match_result: MatchResult) -> LookupMatch:
    stored_outline, query_outline = match_result.outlines
    return LookupMatch(
        image.id,
        image.path,
        match_result.kind,
        match_result.score,
        ORIENTATIONS[invert_orientation(match_result.orientation)],
        _compute_region(stored_outline, image),
        _compute_region(query_outline, query),
        tuple(map(tuple, stored_outline.tolist())),
        tuple(map(tuple, query_outline.tolist())),
    )


def _compute_region(outline: Matrix, image: ImageHandle) -> PixelRegion | None:
    """Return the pixel bounding box of the normalized `outline`, or None if the size of `image` is unknown."""
    if not (image.width and image.height):
        return None
    size = np.array([image.width, image.height])
    top_left = np.minimum(np.rint(outline.min(axis=0) * size), size - 1).astype(int)
    (x, y), (width, height) = (
        top_left.tolist(),
        np.maximum(np.rint(outline.max(axis=0) * size).astype(int) - top_left, 1).tolist(),
    )
    return x, y, width, height
