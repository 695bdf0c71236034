"""The entry points of a comparison: `classify_pair`, `compare_full_frames` and `compare_files`.

The first two use the most detailed data that both images have: the files, else the thumbnails, else the fingerprints.
"""

from datetime import datetime
from typing import NamedTuple

import numpy as np

from sqlcbir.descriptors.fingerprint import ToneField
from sqlcbir.descriptors.keypoints import serialization
from sqlcbir.descriptors.keypoints.extract import extract_keypoints, prepare_detector_input
from sqlcbir.descriptors.serialization import blob
from sqlcbir.errors import CbirError
from sqlcbir.imaging.full_resolution import HighResImage, load_thumbnail
from sqlcbir.matching.fingerprint import MIN_COPY_SCORE, compare_fingerprints
from sqlcbir.matching.full_frame_match import FullFrameComparison, FullFrameRelation, compare_pixels, compare_previews
from sqlcbir.matching.image_handles import ImageHandle, QueryImage
from sqlcbir.matching.keypoints import inverted_index
from sqlcbir.matching.keypoints.geometric_verification import KeypointCandidate, find_keypoint_candidates
from sqlcbir.matching.match_kind import compute_match_score
from sqlcbir.matching.partial_match import (
    MatchResult,
    classify_partial_match,
    make_full_frame_homography,
    measure_corner_error,
)
from sqlcbir.matching.quality.comparison import compare_quality

# Pairs with a lower fingerprint score skip the full-frame comparison.
MIN_FINGERPRINT_SIMILARITY = 0.5

# Maximum corner displacement of a copy under its keypoint homography, as a fraction of a side.
_MAX_CORNER_ERROR = 0.04
_FINGERPRINT_INLIER_EQUIVALENT = 8
_MAX_LIGHTNESS_DIFFERENCE = 2  # In 8-bit levels.
_MAX_BURST_SECONDS = 600
# Without thumbnails there are no pixels to verify, so this many keypoint inliers count as a match.
_MIN_INLIERS_WITHOUT_PIXELS = 10


def classify_pair(
    first: ImageHandle,
    second: ImageHandle,
    candidate: KeypointCandidate | None = None,
    full_frame: FullFrameComparison | None = None,
    accepts_early: bool = False,
) -> MatchResult | None:
    """Return how `second` relates to `first`, or None if they are unrelated. Their bytes must differ.

    `candidate` is their keypoint match; without it, both are assumed to have about the same framing. `full_frame` is
    the result of `compare_full_frames`, if the caller already has it. For `accepts_early`, see
    `classify_partial_match`.
    """
    if full_frame is None and (candidate is None or measure_corner_error(candidate.homography) < _MAX_CORNER_ERROR):
        full_frame = compare_full_frames(first, second)
    if full_frame and full_frame.relation in ("copy", "different_content"):
        return MatchResult("copy", full_frame.score, full_frame.orientation) if full_frame.relation == "copy" else None
    first_luma, second_luma = first.load_grayscale(), second.load_grayscale()
    if not (first_luma and second_luma):
        # The fingerprints match, but their lightness differs.
        return (
            MatchResult("edit", compute_match_score("edit", 0.5), full_frame.orientation)
            if full_frame and candidate is None
            else None
        )
    if candidate:
        match_result = classify_partial_match(
            first_luma, second_luma, candidate.homography, candidate.inlier_count, accepts_early and not full_frame
        )
    else:
        assert full_frame
        match_result = classify_partial_match(
            first_luma, second_luma, make_full_frame_homography(full_frame.orientation), _FINGERPRINT_INLIER_EQUIVALENT
        )
    if match_result and full_frame is None and measure_corner_error(match_result.homography) < _MAX_CORNER_ERROR:
        # A homography from one part of an image is inexact at the corners, so only now is the framing known to agree.
        return classify_pair(first, second, candidate, compare_full_frames(first, second))
    if match_result and match_result.kind == "edit" and min(match_result.coverage) > 0.7:
        has_moved = (
            full_frame
            and full_frame.is_file_comparison
            and full_frame.relation == "different_exposure"
            and not match_result.has_structural_edit
        )
        if has_moved or _is_burst_pair(first, second):
            return match_result._replace(kind="shot", score=compute_match_score("shot", match_result.score))
    return match_result


def compare_full_frames(first: ImageHandle, second: ImageHandle) -> FullFrameComparison:
    """Compare `first` and `second` as uncropped images. The previews reject most pairs; the files decide the rest.

    The score comes from the previews, so it does not depend on the files being readable.
    """
    first_preview, second_preview = first.load_preview(), second.load_preview()
    if not (first_preview and second_preview):
        return _classify_by_fingerprints(first, second)
    preview_result = compare_previews(first_preview, second_preview)
    if preview_result.may_be_copy and (files := _decode_files(first, second)):
        return compare_pixels(*files)._replace(score=preview_result.score)
    # Only the files distinguish a dropped profile from a saturation edit.
    if preview_result.assumes_dropped_profile or not preview_result.may_be_copy:
        return preview_result._replace(relation="global_edit", score=0)
    relation = preview_result.relation
    if preview_result.is_document and (first.width, first.height) == (second.width, second.height):
        # Thumbnails from one pipeline are equal wherever the documents are, so a changed digit is detectable.
        relation = compare_pixels(
            first.load_thumbnail() or first_preview, second.load_thumbnail() or second_preview, is_file_comparison=False
        ).relation
    # A thumbnail omits white content on a transparent background, and every frame after the first.
    if preview_result.is_blank or second_preview.encoding.frame_count > 1:
        relation = "different_content"
    is_burst = relation == "copy" and _is_burst_pair(first, second)
    return preview_result._replace(relation="different_exposure" if is_burst else relation)


def compare_files(first: ImageHandle, second: ImageHandle) -> FullFrameComparison | None:
    """Compare the files of `first` and `second`, and their quality if they are copies.

    Return None unless both can be read.
    """
    files = _decode_files(first, second)
    if files is None:
        return None
    comparison = compare_pixels(*files)
    return comparison._replace(quality=compare_quality(*files, comparison) if comparison.relation == "copy" else None)


def _decode_files(first: ImageHandle, second: ImageHandle) -> tuple[HighResImage, HighResImage] | None:
    """Decode both files at high resolution. Return None unless both can be read."""
    # Decode the larger image at 1.3 times the size of the smaller, to detect whether it has more detail.
    side = 13 * min(max(image.width or 1, image.height or 1) for image in (first, second)) // 10
    first_image = first.load_high_res(side)
    second_image = first_image and second.load_high_res(side)
    return (first_image, second_image) if first_image and second_image else None


def _classify_by_fingerprints(first: ImageHandle, second: ImageHandle) -> FullFrameComparison:
    pair = np.stack([first.fingerprint, second.fingerprint])
    (score,), (orientation,) = compare_fingerprints(pair, np.array([0]), np.array([1]))
    first_lightness, second_lightness = pair[:, ToneField.BRIGHTNESS].view(np.int8).tolist()
    relation: FullFrameRelation = (
        "different_content"
        if score < MIN_COPY_SCORE
        else "copy"
        if abs(first_lightness - second_lightness) <= _MAX_LIGHTNESS_DIFFERENCE
        else "global_edit"
    )
    return FullFrameComparison(
        relation, compute_match_score("copy", (score - MIN_COPY_SCORE) / (1 - MIN_COPY_SCORE)), int(orientation)
    )


def _is_burst_pair(first: ImageHandle, second: ImageHandle) -> bool:
    """Return True if the capture times differ, by at most `_MAX_BURST_SECONDS`.

    A longer interval is no evidence, because an export may carry the time at which it was saved.
    """
    try:
        first_time, second_time = (datetime.fromisoformat(image.taken_at or "") for image in (first, second))
        return 0 < abs((first_time - second_time).total_seconds()) <= _MAX_BURST_SECONDS
    except TypeError, ValueError:
        return False


class ImageEvidence(NamedTuple):
    """The stored data of one image. `width` and `height` are those of the full image, in pixels."""

    features: bytes
    width: int | None
    height: int | None
    thumbnail: bytes | None
    keypoints: bytes | None


def is_edit(old: ImageEvidence, new: ImageEvidence) -> bool:
    """Return True if `new` is a copy or an edit of `old`. Another shot of the scene is neither."""
    try:
        old_image, new_image = _build_query(old), _build_query(new)
    except CbirError:  # The stored row is corrupt, so there is no evidence of a match.
        return False
    match_results = [classify_pair(old_image, new_image)]
    preview = old_image.load_preview()
    keypoints = extract_keypoints(prepare_detector_input(preview.pixels)) if preview else old.keypoints
    table = inverted_index.build_index_table([keypoints if serialization.is_valid_keypoint_blob(keypoints) else None])
    probe_sets = new_image.probes or inverted_index.decode_probes(new.keypoints), new_image.extract_crop_probes()
    for probes in filter(None, probe_sets):
        hits = inverted_index.find_hits([table], np.ones(1, np.bool_), probes)
        for candidate in find_keypoint_candidates(hits, probes, table["frames"], min_inlier_count=3):
            if not (preview and new_image.load_preview()) and candidate.inlier_count >= _MIN_INLIERS_WITHOUT_PIXELS:
                return True
            match_results.append(classify_pair(old_image, new_image, candidate))
    return any(match_result and match_result.kind != "shot" for match_result in match_results)


def _build_query(image: ImageEvidence) -> QueryImage:
    size = (image.width, image.height) if image.width and image.height else None
    preview = load_thumbnail(image.thumbnail, size) if image.thumbnail else None
    (fingerprint,) = blob.stack_parts([blob.validate_blob(image.features)], blob.FINGERPRINT_SLICE)
    # No file size, hash or capture time is passed. Correcting the capture time is also an edit.
    return QueryImage(image.width, image.height, None, None, None, fingerprint, image.thumbnail or b"", preview)
