"""Groups the copies in a collection, and decides which files are spare. It never moves or deletes a file."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np

from sqlcbir.concurrency import map_in_threads
from sqlcbir.dedup.grouping.clustering import CandidateClusters, find_candidate_clusters
from sqlcbir.dedup.grouping.comparison_cache import ComparisonCache, ComparisonRows
from sqlcbir.dedup.grouping.edit_graph import find_edit_edges, merge_copy_sets
from sqlcbir.dedup.grouping.partitioning import CopyGroup, CopyPartitioner
from sqlcbir.dedup.grouping.process_pool import WORKER_COUNT
from sqlcbir.dedup.grouping.results import Duplicate, SpareEvidence
from sqlcbir.dedup.image_loader import ImageLoader, StoredImage
from sqlcbir.dedup.index import DedupIndex
from sqlcbir.dedup.options import DuplicateOptions
from sqlcbir.dedup.retention.decisions import RetentionDecision, decide_retention
from sqlcbir.dedup.retention.file_context import ContextReader
from sqlcbir.dedup.retention.policy import RetentionPolicy
from sqlcbir.dedup.retention.references import PathReferences
from sqlcbir.dedup.video.duplicates import find_video_groups
from sqlcbir.descriptors.orientation import ORIENTATIONS
from sqlcbir.filesystem.source_files import CHANGED, MISSING, FileAllowlist, SourceFileResolver
from sqlcbir.ingest.report import ProgressCallback
from sqlcbir.matching.match_kind import is_kind_included
from sqlcbir.search.feature_index import FeatureIndex
from sqlcbir.store.database import Database
from sqlcbir.store.images import parse_ids
from sqlcbir.store.linked_tables.records import VerifiedRecords, read_records
from sqlcbir.store.queries import load_query


@dataclass
class GroupingState:
    """What a run leaves for the next, so that a run with a narrow `where` costs only what its groups need.

    `computed_rows` is always valid. The rest is valid for one kind and scope, while no image's row changes.
    """

    computed_rows: ComparisonRows | None = None
    candidates: CandidateClusters | None = None
    keeper_ids: dict[int, int] = field(default_factory=dict)  # Of each clustered image, when it was last decided.


def find_duplicates(
    database: Database,
    index: FeatureIndex,
    originals: FileAllowlist,
    progress: ProgressCallback,
    options: DuplicateOptions,
    state: GroupingState | None = None,
) -> list[list[Duplicate]]:
    """Return the duplicate groups that `options` selects, ordered by their first paths.

    `originals` specifies which source files may be read. No database lock is held while files are read. `state` is
    reused and updated.
    """
    state = state or GroupingState()
    cache = ComparisonCache(database if options.uses_cache else None, state.computed_rows)
    with closing(ImageLoader(database, SourceFileResolver(database.file, originals))) as loader, ExitStack() as stack:
        stack.callback(cache.write_pending)  # An interrupted run keeps its results too.
        candidates = state.candidates = state.candidates or (
            _find_identical(database, options)
            if options.kind == "identical"
            else find_candidate_clusters(loader, cache, options.scope_array, progress)
        )
        references = PathReferences(database, loader.file_resolver)
        grouper = _ImageGrouper(loader, cache, ContextReader(database, originals), references, options, progress)
        if is_kind_included("edit", options.kind):
            groups = grouper.group_edits(DedupIndex(database, index), candidates, state.keeper_ids)
        else:
            groups = grouper.group_copies(list(filter(options.is_group_selected, candidates.clusters)))
        if options.where is None or not options.where.isdisjoint(options.video_ids):
            groups += find_video_groups(loader, index, originals, references, options, progress)
    options = options.include_videos()
    records = read_records(database, [decision.image.id for group in groups for decision in group])
    results = (_build_members(_filter_group(group, options), records, cache) for group in groups)
    # A file and the single record that references it do not form a group.
    return sorted(
        (
            members
            for members in results
            if len({member.path for member in members}) > 1 or sum(bool(member.table) for member in members) > 1
            if options.is_group_selected([member.id for member in members])
        ),
        key=lambda members: members[0].path,
    )


@dataclass
class _ImageGrouper:
    """Turns the candidate clusters of one run into groups of decisions."""

    loader: ImageLoader
    cache: ComparisonCache
    context_reader: ContextReader
    references: PathReferences
    options: DuplicateOptions
    progress: ProgressCallback

    def group_copies(self, clusters: list[list[int]]) -> list[list[RetentionDecision]]:
        """Return the copy sets in `clusters`, each with its keeper first."""
        policy = self._read_policy(list(chain.from_iterable(clusters)))
        return list(_decide_clusters(self.loader, self.cache, clusters, policy, self.progress))

    def group_edits(
        self, dedup_index: DedupIndex, candidates: CandidateClusters, keeper_ids: dict[int, int]
    ) -> list[list[RetentionDecision]]:
        """Return the copy sets of `candidates`, merged by their edits and shots, and update `keeper_ids`.

        A cluster that is in `keeper_ids` is decided again only if `where` or an edge reaches it.
        """
        copy_sets: dict[int, list[RetentionDecision]] = {}
        decided_ids = set[int]()
        clusters = [
            ids for ids in candidates.clusters if ids[0] not in keeper_ids or any(map(self.options.passes_where, ids))
        ]
        while True:
            new_sets = {decisions[0].image.id: decisions for decisions in self.group_copies(clusters)}
            copy_sets |= new_sets
            decided_ids.update(*clusters)
            new_keeper_ids = {image_id: image_id for ids in clusters for image_id in ids}
            new_keeper_ids |= {
                member.image.id: keeper_id for keeper_id, copies in new_sets.items() for member in copies
            }
            keeper_ids |= new_keeper_ids
            edges = find_edit_edges(
                self.loader, self.cache, dedup_index, keeper_ids, candidates.similar_pairs, self.options, self.progress
            )
            reached_ids = {image_id for edge in edges for image_id in edge[:2]} - decided_ids
            if not (clusters := [ids for ids in candidates.clusters if not reached_ids.isdisjoint(ids)]):
                return list(merge_copy_sets(self.loader, copy_sets, edges, self._read_policy([]), self.cache))

    def _read_policy(self, image_ids: list[int]) -> RetentionPolicy:
        return RetentionPolicy(self.loader.database, image_ids, self.context_reader, self.references, self.options)


def _filter_group(group: list[RetentionDecision], options: DuplicateOptions) -> list[RetentionDecision]:
    """Drop the members that pass neither filter, unless a remaining member was compared with them."""
    required_ids = set()
    for decision in reversed(group):
        image_id = decision.image.id
        if image_id in required_ids or options.passes_where(image_id) or options.passes_among(image_id):
            required_ids |= {image_id, decision.reference.id}
    return [decision for decision in group if decision.image.id in required_ids]


def _build_members(group: list[RetentionDecision], records: VerifiedRecords, cache: ComparisonCache) -> list[Duplicate]:
    """Convert `group` to results, omitting stale records. They have no file, so they make no file spare."""
    members = [
        replace(_build_member(decision, cache), **records.get_match_fields(decision.image.id))
        for decision in group
        if decision.image.id not in records.stale_ids
    ]
    return [
        replace(member, compared_with=members[0].id) if member.compared_with in records.stale_ids else member
        for member in members
    ]


def _find_identical(database: Database, options: DuplicateOptions) -> CandidateClusters:
    """Return the clusters of in-scope images that have the same size and content hash."""
    clusters = [
        parse_ids(ids).tolist() for (ids,) in database.fetch_rows(load_query("dedup", "select_identical_id_groups"))
    ]
    return CandidateClusters([list(filter(options.is_in_scope, ids)) for ids in clusters], np.empty((0, 2), np.int64))


def _decide_clusters(
    loader: ImageLoader,
    cache: ComparisonCache,
    clusters: list[list[int]],
    policy: RetentionPolicy,
    progress: ProgressCallback,
) -> Iterator[list[RetentionDecision]]:
    """Partition `clusters` into copy sets, and yield the decisions of each set of two or more images."""

    def load_cluster(image_ids: list[int]) -> list[StoredImage]:
        images = loader.fork().load_images(image_ids, thumbnails=False)
        policy.load_contexts(images)
        return images

    def decide_cluster(images: list[StoredImage]) -> list[list[RetentionDecision]]:
        partitioner = CopyPartitioner(policy, cache)
        identical_groups = partitioner.group_identical_files(images)
        copy_sets = (
            partitioner.partition_copies(identical_groups)
            if len(identical_groups) > 1
            else [CopyGroup([identical_files]) for identical_files in identical_groups]
        )
        decisions = [decide_retention(copy_set, partitioner, policy) for copy_set in copy_sets]
        # The decisions hold the images until the run ends.
        for image in images:
            image.release_decodes()
            image.thumbnail = None
        return decisions

    done_count, total_count = 0, sum(map(len, clusters))
    results = map_in_threads(decide_cluster, map(load_cluster, clusters), WORKER_COUNT)
    for cluster in clusters:
        progress("Comparing files", done_count, total_count)
        yield from (decisions for decisions in next(results) if len(decisions) > 1)
        done_count += len(cluster)
        cache.write_periodically()


def _build_member(decision: RetentionDecision, cache: ComparisonCache) -> Duplicate:
    decision.retain_if_modified()
    image, reference = decision.image, decision.reference
    evidence = SpareEvidence(
        image.hash, reference.hash, decision.selection, cache.has_answered("files", reference, image)
    )
    return Duplicate(
        id=image.id,
        path=image.path,
        score=decision.score,
        width=image.width,
        height=image.height,
        size=image.size,
        orientation=ORIENTATIONS[decision.orientation],
        kind=decision.kind,
        spare=decision.spare,
        reason=decision.reason,
        compared_with=decision.reference.id,
        freed=decision.freed,
        is_keeper=decision.is_keeper,
        is_stale=image.unavailable_reason in (MISSING, CHANGED),
        evidence=evidence if decision.spare else None,
    )
