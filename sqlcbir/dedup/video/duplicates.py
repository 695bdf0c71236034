"""Groups whole videos. Only a file with its keeper's bytes can be spare."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from typing import cast

from sqlcbir.concurrency import map_in_threads
from sqlcbir.dedup.grouping.partitioning import CopyGroup, CopyPartitioner
from sqlcbir.dedup.image_loader import ImageLoader, StoredImage
from sqlcbir.dedup.index import DedupIndex
from sqlcbir.dedup.options import DuplicateOptions
from sqlcbir.dedup.retention.decisions import RetentionDecision, decide_retention
from sqlcbir.dedup.retention.file_context import ContextReader
from sqlcbir.dedup.retention.policy import RetentionPolicy, SortKey
from sqlcbir.dedup.retention.references import PathReferences
from sqlcbir.dedup.video.candidates import find_video_clusters, may_match
from sqlcbir.dedup.video.signature import GRID_SIDE, VideoMatch, VideoSignature, compare_signatures, compute_signature
from sqlcbir.dedup.video.stored_video import StoredVideo, load_videos
from sqlcbir.filesystem.source_files import FileAllowlist
from sqlcbir.ingest.report import ProgressCallback
from sqlcbir.matching.match_kind import is_kind_included
from sqlcbir.search.feature_index import FeatureIndex

# The scaler's rounding of a frame's size must not shift the cells of its grid.
_DECODED_SIDE = 8 * GRID_SIDE

# A content is a size and a hash. Each is represented by one of its videos, and maps to all of them.
type _Contents = dict[StoredVideo, list[StoredVideo]]
type _MatchGraph = defaultdict[StoredVideo, dict[StoredVideo, VideoMatch]]


def find_video_groups(
    loader: ImageLoader,
    index: FeatureIndex,
    originals: FileAllowlist,
    references: PathReferences,
    options: DuplicateOptions,
    progress: ProgressCallback,
) -> list[list[RetentionDecision]]:
    """Return the groups among `options.video_ids`, each with its keeper first. No video is decoded twice."""
    if len(options.video_ids) < 2:
        return []
    options, database = replace(options, scope=options.video_ids), loader.database
    videos_by_content = defaultdict(list)
    for video in load_videos(loader, options.video_ids):
        videos_by_content[video.size, video.hash or video.id].append(video)
    contents = {min(videos, key=lambda video: not video.file): videos for videos in videos_by_content.values()}
    graph: _MatchGraph = defaultdict(dict)
    if options.kind != "identical":
        graph = _match_contents(loader, DedupIndex(database, index), contents, options, progress)
    contents = {
        content: videos
        for content, videos in contents.items()
        if graph[content] or options.is_group_selected([video.id for video in videos])
    }
    members = [video for videos in contents.values() for video in videos]
    context_reader = ContextReader(database, originals)
    policy = RetentionPolicy(database, [video.id for video in members], context_reader, references, options)
    policy.load_contexts(members)

    def decide_content(videos: list[StoredVideo]) -> list[RetentionDecision]:
        partitioner = CopyPartitioner(policy)
        # A lone file makes nothing spare, so it is hashed only if its mtime has changed.
        if len(videos) == 1:
            videos[0].check_file_status()
        files: list[StoredImage] = list(videos)
        identical_groups = partitioner.group_identical_files(files) if len(files) > 1 else [files]
        return decide_retention(CopyGroup(identical_groups), partitioner, policy)

    decisions: dict[StoredVideo, list[RetentionDecision]] = {}
    for content, content_decisions in zip(contents, map_in_threads(decide_content, contents.values()), strict=True):
        progress("Verifying videos", len(decisions), len(contents))
        decisions[content] = content_decisions
    return list(_merge_contents(decisions, graph, policy))


def _match_contents(
    loader: ImageLoader,
    dedup_index: DedupIndex,
    contents: _Contents,
    options: DuplicateOptions,
    progress: ProgressCallback,
) -> _MatchGraph:
    """Decode the `contents` that have candidates, and return the matches that `options` includes."""
    includes_trims = is_kind_included("edit", options.kind)
    readable = [content for content in contents if content.file]
    clusters = [
        cluster
        for cluster in find_video_clusters(loader, dedup_index, readable, includes_trims)
        if options.is_group_selected([video.id for content in cluster for video in contents[content]])
    ]
    graph: _MatchGraph = defaultdict(dict)
    videos = [video for cluster in clusters for video in cluster]
    results = enumerate(map_in_threads(_read_signature, videos))
    for cluster in clusters:
        signatures: dict[StoredVideo, VideoSignature] = {}
        for video, (done_count, signature) in zip(cluster, results, strict=False):
            progress("Comparing videos", done_count, len(videos))
            signatures |= {video: signature} if signature else {}
        for first, second in combinations(signatures, 2):
            match = may_match(first, second, includes_trims) and compare_signatures(
                signatures[first], signatures[second]
            )
            if match and is_kind_included(match.kind, options.kind) and match.score >= options.min_score:
                graph[first][second] = graph[second][first] = match
    return graph


def _read_signature(video: StoredVideo) -> VideoSignature | None:
    """Return the signature of `video`, or None unless its file has the stored content and can be decoded."""
    video.check_file_status()
    return compute_signature((frame.seconds, frame.image) for frame in video.decode_frames(0, math.inf, _DECODED_SIDE))


def _merge_contents(
    decisions: dict[StoredVideo, list[RetentionDecision]], graph: _MatchGraph, policy: RetentionPolicy
) -> Iterator[list[RetentionDecision]]:
    """Yield the `decisions` of each component of `graph`, along its strongest matches from the best content."""

    def is_trim(content: StoredVideo) -> bool:
        return any(match.is_trim and other.duration > content.duration for other, match in graph[content].items())

    def get_sort_key(content: StoredVideo) -> SortKey:
        video = decisions[content][0].image
        quality = is_trim(content), -video.pixel_count, not video.taken_at, -(video.size or 0)
        return policy.get_precedence(video), quality, policy.get_sort_key(video)

    ordered: Sequence[StoredVideo] = sorted(decisions, key=get_sort_key)
    ranks, visited = {content: rank for rank, content in enumerate(ordered)}, set[StoredVideo]()
    for root in ordered:
        group, queue = list[RetentionDecision](), [(0.0, ranks[root], ranks[root])]
        while queue:
            _, rank, parent_rank = heapq.heappop(queue)
            content, parent = ordered[rank], ordered[parent_rank]
            if content in visited:
                continue
            visited.add(content)
            head, *others = decisions[content]
            if content is not root:
                head = _retain_variant(head, decisions[parent][0], graph[content][parent])
            elif (
                graph[root]
                and head.is_keeper
                and policy.get_preference_rank(head.image) >= len(policy.options.preferences)
            ):
                head.reason = "Keeper: it ranks first by location, length, resolution, date and size."
            group += [head, *others]
            for other, match in graph[content].items():
                heapq.heappush(queue, (-match.score, ranks[other], rank))
        if group:
            yield group


def _retain_variant(decision: RetentionDecision, reference: RetentionDecision, match: VideoMatch) -> RetentionDecision:
    """Return the decision on a video that has other bytes than that of `reference`."""
    video, other = cast(StoredVideo, decision.image), cast(StoredVideo, reference.image)
    if match.is_trim:
        relation = "is a part of" if video.duration < other.duration else "contains"
    else:
        relation = "is another encoding of" if match.kind == "copy" else "is an altered version of"
    reason = f"Kept: it {relation} image {other.id}, and a video is spare only beside one with the same bytes."
    return RetentionDecision(video, other, reason, match.kind, match.score)
