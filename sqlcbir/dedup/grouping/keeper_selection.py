"""Selects the keeper of a group of edits and shots. It only orders the group: no edit or shot is ever spare."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from sqlcbir.concurrency import map_in_threads
from sqlcbir.dedup.grouping.clustering import UnionFind
from sqlcbir.dedup.grouping.comparison_cache import ComparisonCache
from sqlcbir.dedup.image_loader import StoredImage
from sqlcbir.dedup.retention.decisions import RetentionDecision
from sqlcbir.dedup.retention.policy import RetentionPolicy, SortKey, get_name_sort_key
from sqlcbir.matching.partial_match import MatchResult
from sqlcbir.matching.quality.shot_quality import (
    MAX_MEASURED_PIXEL_COUNT,
    FrameMeasurements,
    compare_sharpness,
    measure_frame,
)

# The edges of a spanning forest: for each image id, each neighbor's id and how the neighbor relates to the image.
type AdjacencyLists = dict[int, list[tuple[int, MatchResult]]]

_THUMBNAIL_PIXEL_COUNT = 100_000
# Sharpness and scores are natural logarithms, so a difference of 0.03 is about 3%.
_MIN_SCORE_DIFFERENCE = 0.03
# Shots of a still scene can match as edits. Toning or a caption changes the sharpness by less than this.
_MIN_EDIT_SHARPNESS_DIFFERENCE = 0.25
_RESOLUTION_WEIGHT = 0.15
_EXPOSURE_WEIGHT = 0.2
# An exposure error that exceeds the best shot's by more than this costs `_POOR_EXPOSURE_WEIGHT` times the excess.
_EXPOSURE_TOLERANCE = 0.25
_POOR_EXPOSURE_WEIGHT = 4


class _ShotQuality(NamedTuple):
    sharpness: float  # Relative to the other images of its group.
    exposure_error: float
    is_damaged: bool


def select_keeper(
    images: dict[int, StoredImage],
    neighbors: AdjacencyLists,
    copy_sets: dict[int, list[RetentionDecision]],
    policy: RetentionPolicy,
    cache: ComparisonCache,
) -> RetentionDecision:
    """Return the decision for the keeper of `images`, which are one connected component of `neighbors`.

    An undamaged, available and preferred file comes first. Each exposure is then represented by its most likely
    original, and the sharpest well-exposed one is the keeper. `copy_sets` has the decisions of the copies of
    `images`, by the id of their keeper.
    """

    def get_precedence(image: StoredImage) -> SortKey:
        return image.file is None, policy.get_preference_rank(image)

    def get_sort_key(image: StoredImage) -> SortKey:
        is_dominated = any(
            _is_dominated(image, images[other_id], match_result) for other_id, match_result in neighbors[image.id]
        )
        return get_precedence(image), image.taken_at is None, is_dominated, get_name_sort_key(image)

    ranked_images = sorted(images.values(), key=get_sort_key)
    keeper = next((image for image in ranked_images if not _is_damaged(image, cache)), ranked_images[0])
    rivals = [image for image in ranked_images if get_precedence(image) == get_precedence(keeper)]
    reason = None
    if policy.is_user_selected_keeper(keeper):
        reason = "you chose it"
    elif any(policy.get_preference_rank(keeper) < policy.get_preference_rank(image) for image in ranked_images):
        reason = "it is preferred"
    if policy.options.kind == "shot" and len(rivals) > 1:
        qualities, exposures = _measure_shots(images, neighbors)
        shots_by_exposure = {exposures.find_root(keeper.id): keeper}
        for image in rivals:
            if image.id in qualities and not qualities[image.id].is_damaged:
                shots_by_exposure.setdefault(exposures.find_root(image.id), image)
        if len(shots_by_exposure) > 1 and keeper.id in qualities:
            keeper, reason = _select_best_shot(list(shots_by_exposure.values()), qualities)
    decision = RetentionDecision(keeper, keeper, "Keeper: it is most likely the original.", is_keeper=True)
    decision = copy_sets.get(keeper.id, [decision])[0]
    return replace(decision, reason=f"Keeper: {reason}.") if reason and decision.is_keeper else decision


def iterate_edges(root_id: int, neighbors: AdjacencyLists) -> Iterator[tuple[int, int, MatchResult]]:
    """Yield (parent id, child id, match result) for each edge of the tree at `root_id`, in breadth-first order."""
    queue, visited_ids = [root_id], {root_id}
    for parent_id in queue:
        for child_id, match_result in neighbors[parent_id]:
            if child_id not in visited_ids:
                visited_ids.add(child_id)
                queue.append(child_id)
                yield parent_id, child_id, match_result


def _measure_shots(
    images: dict[int, StoredImage], neighbors: AdjacencyLists
) -> tuple[dict[int, _ShotQuality], UnionFind[int]]:
    """Return the quality of each of `images` that has pixels, and the sets of ids that derive from one exposure.

    Sharpness differences are summed along the tree, so each image is decoded once.
    """
    pixel_count = max(image.pixel_count if image.file else _THUMBNAIL_PIXEL_COUNT for image in images.values())
    pixel_count = min(pixel_count, MAX_MEASURED_PIXEL_COUNT)

    def measure_image(image: StoredImage) -> FrameMeasurements | None:
        decoded = image.load_high_res(math.isqrt(pixel_count * 4 // 3)) or image.load_preview()
        return measure_frame(decoded, pixel_count) if decoded else None

    frames = dict(zip(images, map_in_threads(measure_image, images.values()), strict=True))
    sharpness_by_id, exposures = defaultdict[int, float](float), UnionFind[int]()
    for parent_id, child_id, match_result in iterate_edges(min(images), neighbors):
        parent, child = frames[parent_id], frames[child_id]
        difference = compare_sharpness(parent, child, match_result.homography) if parent and child else 0
        sharpness_by_id[child_id] = sharpness_by_id[parent_id] + difference
        if not _are_separate_exposures(images[parent_id], images[child_id], match_result, difference):
            exposures.merge_sets(parent_id, child_id)
    qualities = {
        image_id: _ShotQuality(sharpness_by_id[image_id], frame.exposure_error, frame.is_damaged)
        for image_id, frame in frames.items()
        if frame
    }
    return qualities, exposures


def _are_separate_exposures(
    first: StoredImage, second: StoredImage, match_result: MatchResult, sharpness_difference: float
) -> bool:
    """Return True for two shots, and for an edit of the same size and framing that differs much in sharpness."""
    return match_result.kind == "shot" or (
        abs(sharpness_difference) > _MIN_EDIT_SHARPNESS_DIFFERENCE
        and min(match_result.coverage) > 0.9
        and (first.pixel_count, first.taken_at is None) == (second.pixel_count, second.taken_at is None)
    )


def _select_best_shot(shots: list[StoredImage], qualities: dict[int, _ShotQuality]) -> tuple[StoredImage, str]:
    """Return the best of `shots` and the reason. The first wins unless another is measurably better."""
    max_exposure_error = min(qualities[shot.id].exposure_error for shot in shots) + _EXPOSURE_TOLERANCE

    def compute_score(shot: StoredImage) -> float:
        quality = qualities[shot.id]
        return (
            quality.sharpness
            + _RESOLUTION_WEIGHT * math.log(max(1, shot.pixel_count))
            - _EXPOSURE_WEIGHT * quality.exposure_error
            - _POOR_EXPOSURE_WEIGHT * max(0, quality.exposure_error - max_exposure_error)
            + _MIN_SCORE_DIFFERENCE * (shot is shots[0])
        )

    best_shot = max(shots, key=compute_score)
    best_quality = qualities[best_shot.id]
    sharpest_rival = max(
        (shot for shot in shots if shot is not best_shot), key=lambda shot: qualities[shot.id].sharpness
    )
    rival_quality = qualities[sharpest_rival.id]
    if best_quality.sharpness > rival_quality.sharpness + _MIN_SCORE_DIFFERENCE:
        return best_shot, "it is the sharpest of these shots"
    if best_shot.pixel_count > 1.1 * sharpest_rival.pixel_count:
        return best_shot, f"it has more pixels than image {sharpest_rival.id}, the sharpest other shot"
    if best_quality.exposure_error < rival_quality.exposure_error - _MIN_SCORE_DIFFERENCE:
        return best_shot, f"it is better exposed than image {sharpest_rival.id}, the sharpest other shot"
    return best_shot, "no other shot is clearly sharper"


def _is_damaged(image: StoredImage, cache: ComparisonCache) -> bool:
    def check_file() -> bool | None:
        decoded_image = image.load_high_res(256)
        return decoded_image.is_damaged if decoded_image else None

    return bool(cache.get_or_compute("damage", image, image, bool, check_file))


def _is_dominated(image: StoredImage, other: StoredImage, match_result: MatchResult) -> bool:
    """Return True if `other` has more pixels in the overlap than `image`, or about as many and a much wider view."""
    coverage, other_coverage = match_result.coverage
    overlap_pixels, other_overlap_pixels = coverage * image.pixel_count, other_coverage * other.pixel_count
    return overlap_pixels < 0.8 * other_overlap_pixels or (
        other_overlap_pixels > 0.8 * overlap_pixels and other_coverage < 0.75 * coverage
    )
