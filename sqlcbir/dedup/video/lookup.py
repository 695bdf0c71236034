"""Turns the stored frames that match a query into one match for each video, at the time that its file confirms."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from sqlcbir.dedup.image_loader import ImageLoader, StoredImage
from sqlcbir.dedup.video.frame_distance import FrameDistance, FrameRanker
from sqlcbir.dedup.video.stored_video import StoredVideo, load_videos
from sqlcbir.matching.image_handles import QueryImage, read_query_image
from sqlcbir.matching.keypoints.geometric_verification import KeypointCandidate
from sqlcbir.matching.keypoints.ransac import Matrix
from sqlcbir.matching.match_kind import compute_match_score
from sqlcbir.matching.partial_match import MatchResult, make_full_frame_homography
from sqlcbir.matching.verification import classify_pair
from sqlcbir.store.images import read_paths
from sqlcbir.store.queries import load_query

_MAX_SEED_CANDIDATES, _MIN_SEED_INLIERS = 50, 8
_MAX_DECODED_VIDEOS = 6
# For each video: about 290 frames of 1080p, within these bounds. The lower is 4 s at 30 frames a second.
_MAX_DECODED_PIXELS, _MIN_PACKET_BUDGET, _MAX_PACKET_BUDGET = 600_000_000, 120, 2000
_MAX_RANKED_SAMPLES = 200
_FRAME_SIDE = 480
_INLIER_EQUIVALENT = 20
# Distances are in 8-bit levels. A search ends at this one, or at a fraction of the nearest sample's distance.
_EXACT_DISTANCE, _DISTINCT_FRACTION = 0.7, 0.3
# Of two videos that show one part of the query, the farther is another shot if it exceeds this factor and margin.
_RIVAL_FACTOR, _RIVAL_MARGIN = 1.5, 1.0


@dataclass
class FrameMatch:
    """A match at `seconds` in `video`, whose id is that of the nearest stored frame. That frame has `frame_path`."""

    video: StoredVideo
    result: MatchResult
    seconds: float
    distance: float
    frame_path: str = ""

    def get_match_fields(self) -> dict[str, Any]:
        """Return the fields that make a `LookupMatch` one of a video."""
        return {"path": self.frame_path, "video": self.video.path, "seconds": self.seconds}


class _Sample(NamedTuple):
    distance: float
    is_not_seed: bool  # Breaks ties, as among samples without thumbnails.
    seconds: float


class _Seed(NamedTuple):
    """A sample, its homography to the query, and its match if it has one."""

    image_id: int
    homography: Matrix
    result: MatchResult | None


class _BudgetExceededError(Exception):
    """Ends the decoding of a video."""


def resolve_frame_matches(
    loader: ImageLoader,
    query: QueryImage,
    match_results: Sequence[tuple[StoredImage, MatchResult]],
    candidates: Sequence[tuple[int, KeypointCandidate]],
    is_selected: Callable[[int], bool],
) -> tuple[list[tuple[StoredImage, MatchResult]], list[FrameMatch]]:
    """Split `match_results` into those of photos, and one match for each video. `is_selected` filters frame ids.

    The videos of strong keypoint `candidates` are searched too, because no sample may be near enough to match.
    """
    seeds = [
        _Seed(image.id, _fit_homography(result), result)
        for image, result in sorted(match_results, key=lambda item: -item[1].score)
        if image.size is None
    ] + [
        _Seed(image_id, candidate.homography, None)
        for image_id, candidate in sorted(candidates, key=lambda item: -item[1].inlier_count)[:_MAX_SEED_CANDIDATES]
        if candidate.inlier_count >= _MIN_SEED_INLIERS
    ]
    videos_by_frame = (
        {video.id: video for video in load_videos(loader, (seed.image_id for seed in seeds))} if seeds else {}
    )
    photo_results = [(image, result) for image, result in match_results if image.id not in videos_by_frame]
    photo_kinds = {image.id: result.kind for image, result in photo_results}
    searches: dict[int, _FrameSearch] = {}
    for seed in seeds:
        video = videos_by_frame.get(seed.image_id)
        # A Live Photo's still stands for its video.
        if video and video.video_id not in searches and photo_kinds.get(video.still_image_id or 0, "shot") == "shot":
            searches[video.video_id] = _FrameSearch(loader, query, video, seed, is_selected)
    # A query that is a stored photo's file is not worth decoding the videos of its scene.
    max_decoded_count = 0 if "identical" in photo_kinds.values() else _MAX_DECODED_VIDEOS
    matches_by_content: dict[bytes | int, FrameMatch | None] = {}
    matches = []
    for search in sorted(searches.values(), key=lambda search: search.sample_distance):
        video = search.video
        content_key = video.hash or video.id
        if content_key not in matches_by_content and len(matches_by_content) < max_decoded_count and video.file:
            matches_by_content[content_key] = search.refine()
        match = matches_by_content.get(content_key, search.sample_match)
        if match and not (match.result.kind == "shot" and video.still_image_id in photo_kinds):
            matches.append(replace(match, video=replace(video, id=search.find_nearest_id(match.seconds))))
    paths = read_paths(loader.database, [match.video.id for match in matches]) if matches else {}
    return photo_results, [
        replace(match, result=_demote_rival(match, matches), frame_path=paths.get(match.video.id, match.video.path))
        for match in matches
    ]


def _fit_homography(result: MatchResult) -> Matrix:
    """Return the homography from a frame to the query that the outlines of `result` imply."""
    frame_outline, query_outline = result.outlines
    if np.array_equal(frame_outline, query_outline):
        return make_full_frame_homography(result.orientation)
    points = np.column_stack([frame_outline, np.ones(len(frame_outline))])
    equations = np.vstack(
        [
            np.hstack([points, 0 * points, -query_outline[:, :1] * frame_outline]),
            np.hstack([0 * points, points, -query_outline[:, 1:] * frame_outline]),
        ]
    )
    return np.append(np.linalg.lstsq(equations, query_outline.T.ravel())[0], 1).reshape(3, 3)


def _demote_rival(match: FrameMatch, matches: Sequence[FrameMatch]) -> MatchResult:
    """Return the result of `match`, as a shot if another of `matches` fits the same part of the query far better."""
    center = match.result.outlines[1].mean(axis=0)
    for other in matches if match.result.kind != "shot" else ():
        outline = other.result.outlines[1]
        is_same_part = ((outline.min(axis=0) <= center) & (center <= outline.max(axis=0))).all()
        if is_same_part and match.distance > _RIVAL_FACTOR * other.distance + _RIVAL_MARGIN:
            return _make_shot(match.result)
    return match.result


def _make_shot(result: MatchResult) -> MatchResult:
    return (
        result
        if result.kind == "shot"
        else result._replace(kind="shot", score=compute_match_score("shot", result.score))
    )


class _FrameSearch:
    """Searches `video` for the frame that `query` shows, starting from one of its samples, `seed`."""

    def __init__(
        self,
        loader: ImageLoader,
        query: QueryImage,
        video: StoredVideo,
        seed: _Seed,
        is_selected: Callable[[int], bool],
    ) -> None:
        self.video, self._query = video, query
        rows = loader.database.fetch_rows(load_query("video_dedup", "select_frame_times"), (video.video_id,))
        self._times: dict[int, float] = {image_id: seconds for image_id, seconds in rows if is_selected(image_id)}
        seed_time = self._times.setdefault(seed.image_id, 0.0)
        self._samples = list[_Sample]()
        self._ranker, result = self._make_ranker(seed.homography), seed.result
        if self._ranker:
            nearest_ids = sorted(self._times, key=lambda image_id: abs(self._times[image_id] - seed_time))
            for image in loader.load_images(nearest_ids[:_MAX_RANKED_SAMPLES]):
                thumbnail = image.load_preview()
                distance = self._ranker.measure_distance(thumbnail.grayscale).distance if thumbnail else math.inf
                self._samples.append(_Sample(distance, image.id != seed.image_id, self._times[image.id]))
                if result and thumbnail and image.id == seed.image_id:
                    result = self._verify_subject(result, thumbnail.grayscale)
        self.sample_distance, _, seconds = min(self._samples, default=(math.inf, False, seed_time))
        self.sample_match = result and FrameMatch(video, result, seconds, self.sample_distance)

    def find_nearest_id(self, seconds: float) -> int:
        """Return the id of the selected stored frame that is nearest to `seconds`."""
        return min(self._times, key=lambda image_id: abs(self._times[image_id] - seconds))

    def refine(self) -> FrameMatch | None:
        """Return the match of the nearest frame in the file, or `sample_match` if no frame is as near as a sample."""
        nearest = self._decode_nearest_frame()
        if nearest is None or nearest[2].distance > self.sample_distance + _RIVAL_MARGIN:
            return self.sample_match
        seconds, image, (distance, homography) = nearest
        candidate = KeypointCandidate(0, homography, _INLIER_EQUIVALENT, _INLIER_EQUIVALENT)
        result = classify_pair(read_query_image(image), self._query, candidate)
        if result is None:
            return self.sample_match
        return FrameMatch(self.video, self._verify_subject(result, image), seconds, distance)

    def _make_ranker(self, homography: Matrix) -> FrameRanker | None:
        preview, aspect_ratio = self._query.load_preview(), (self.video.width or 1) / (self.video.height or 1)
        return FrameRanker(preview.grayscale, homography, aspect_ratio) if preview else None

    def _verify_subject(self, result: MatchResult, frame: Image.Image) -> MatchResult:
        """Return the `result` of `frame`, as a shot if the query shows another moment of its scene."""
        ranker = None if result.kind == "shot" else self._make_ranker(_fit_homography(result))
        return _make_shot(result) if ranker and ranker.has_other_subject(frame) else result

    def _decode_nearest_frame(self) -> tuple[float, Image.Image, FrameDistance] | None:
        """Decode the intervals between samples, most promising first, until a frame fits or the budget is spent."""
        video, ranker = self.video, self._ranker
        if not (ranker and self._samples) or video.check_file_status():
            return None
        packet_budget = min(
            max(_MAX_DECODED_PIXELS // max(video.pixel_count, 1), _MIN_PACKET_BUDGET), _MAX_PACKET_BUDGET
        )

        def count_packet() -> None:
            nonlocal packet_budget
            if (packet_budget := packet_budget - 1) < 0:
                raise _BudgetExceededError

        nearest: tuple[float, Image.Image, FrameDistance] | None = None
        with suppress(_BudgetExceededError):
            for start, end in self._rank_intervals():
                for seconds, image, _ in video.decode_frames(start, end, _FRAME_SIDE, count_packet):
                    result = ranker.measure_distance(image)
                    if nearest is None or result.distance < nearest[2].distance:
                        nearest = seconds, image, result
                    elif self._is_conclusive(nearest[2].distance) and result.distance > 2 * nearest[2].distance:
                        return nearest
                if nearest and self._is_conclusive(nearest[2].distance):
                    break
        return nearest

    def _is_conclusive(self, distance: float) -> bool:
        return distance <= _EXACT_DISTANCE or distance <= _DISTINCT_FRACTION * self.sample_distance

    def _rank_intervals(self) -> list[tuple[float, float]]:
        """Return the intervals between samples, and those to the video's ends, by the distances of their samples."""
        samples = sorted(self._samples, key=lambda sample: sample.seconds)
        first, last = samples[0], samples[-1]
        bounds = [first._replace(seconds=0), *samples, last._replace(seconds=self.video.duration)]
        pairs = [(start, end) for start, end in pairwise(bounds) if end.seconds > start.seconds]
        pairs.sort(key=lambda pair: sorted(sample.distance for sample in pair))
        return [(start.seconds, end.seconds) for start, end in pairs]
